"""`ifelse` and `cut`, whose missing values may differ from those of their arguments."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self, override

import numpy as np

from ....errors import DataError, FormulaError
from ...columns.arrays import Column, Levels, as_levels, as_numbers
from .base import TrainingArgument, Transform, argument_field, check_integer_argument, fitted_field
from .factors import make_labelled_factor

# The intervals that `cut` may create. A judgement.
MAX_INTERVALS = 10_000
# The significant digits in an interval's label: 17 distinguish any two float64 values.
_MAX_LABEL_DIGITS = 17


@dataclass(frozen=True)
class IfElse(Transform):
    """`ifelse(test, yes, no)`. A missing value in the unused branch does not affect the result."""

    function_names = ("ifelse",)
    data_parameters = ("test", "yes", "no")
    accepts_factors = True

    @property
    @override
    def determines_missingness(self) -> bool:
        return True

    @override
    def apply(self, test: Column | str, yes: Column | str, no: Column | str) -> Column:
        condition, yes_numbers, no_numbers = map(as_numbers, (test, yes, no))
        if condition is None:
            raise DataError("The test in ifelse() is text or a factor, and not TRUE or FALSE.")
        if yes_numbers is not None and no_numbers is not None:
            numbers = np.where(condition != 0, yes_numbers, no_numbers)
            return np.where(np.isnan(condition), np.nan, numbers)
        yes_factor = as_levels(yes)
        no_factor = as_levels(no)
        levels = sorted({*yes_factor.names, *no_factor.names})
        code_by_level = {level: code for code, level in enumerate(levels)}
        yes_codes, no_codes = (
            factor.lookup(np.array([code_by_level[level] for level in factor.names], int), -1)
            for factor in (yes_factor, no_factor)
        )
        codes = np.where(condition != 0, yes_codes, no_codes)
        return Levels(np.where(np.isnan(condition), -1, codes), tuple(levels), "text")


@dataclass(frozen=True)
class Cut(Transform):
    """`cut(x, breaks)`, which bins a number into a factor.

    A value outside explicit breaks is missing. A value outside fitted breaks is assigned to the
    nearest interval.
    """

    function_names = ("cut",)
    breaks: float | tuple[float, ...]  # a number of equal-width intervals, or their edges
    labels: tuple[str, ...] | tuple[float, ...] = ()
    include_lowest: bool = argument_field("include.lowest", default=False)
    right: bool = True
    label_digits: float = argument_field("dig.lab", default=3.0)
    fitted_breaks: tuple[float, ...] = fitted_field("ends", default=())

    @property
    @override
    def is_stateful(self) -> bool:
        return isinstance(self.breaks, float)

    @property
    @override
    def determines_missingness(self) -> bool:
        return not self.is_stateful

    @override
    def check_arguments(self, label: str, input_count: int) -> None:
        check_integer_argument(label, "dig.lab", self.label_digits, 1, _MAX_LABEL_DIGITS)
        if isinstance(self.breaks, float):
            check_integer_argument(label, "the number of intervals", self.breaks, 2, MAX_INTERVALS)
            interval_count = self.breaks
        elif len(set(self.breaks)) < max(len(self.breaks), 2) or np.isnan(self.breaks).any():
            raise FormulaError(f"{label}: the breaks must be two or more different numbers.")
        else:
            interval_count = len(self.breaks) - 1
        if self.labels and len(self.labels) != interval_count:
            raise FormulaError(
                f"{label}: labels needs one label for each of the {interval_count:g} intervals; "
                f"got {len(self.labels)}."
            )

    @override
    def fit(self, label: str, *inputs: TrainingArgument) -> Self:
        assert isinstance(self.breaks, float)
        minimum, maximum = inputs[0].get_sorted_values()[[0, -1]]
        if minimum == maximum:
            raise DataError(f"{label} needs two distinct values or more.")
        edges = np.linspace(minimum, maximum, int(self.breaks) + 1)
        # As in R, move the outer edges outward by 0.1% of the range.
        edges[[0, -1]] += np.array([-1, 1]) * (maximum - minimum) / 1000
        return replace(self, fitted_breaks=tuple(edges.tolist()))

    @override
    def apply(self, x: np.ndarray) -> Levels:
        edges = np.sort(self.fitted_breaks or self.breaks)
        codes = edges[1:-1].searchsorted(x, "left" if self.right else "right")
        if self.is_stateful:
            is_binned = ~np.isnan(x)
        else:
            is_binned = (x >= edges[0]) & (x <= edges[-1])
            if not self.include_lowest:
                is_binned &= x != edges[0 if self.right else -1]
        labels = self.labels or self._format_intervals(edges)
        return make_labelled_factor(np.where(is_binned, codes, -1), labels)

    def _format_intervals(self, edges: np.ndarray) -> tuple[str, ...]:
        """Return R's interval labels, with enough digits to distinguish the `edges`."""
        for digits in range(int(self.label_digits), _MAX_LABEL_DIGITS + 1):
            edge_texts = [f"{edge + 0.0:.{digits}g}".replace("inf", "Inf") for edge in edges]
            if len(set(edge_texts)) == len(edge_texts):
                break
        if edge_texts[0] == "-Inf":  # R pads Inf to the width of -Inf
            edge_texts[-1] = edge_texts[-1].replace("Inf", " Inf")
        template = "({},{}]" if self.right else "[{},{})"
        labels = [template.format(lower, upper) for lower, upper in pairwise(edge_texts)]
        if self.include_lowest:
            labels[0] = "[" + labels[0][1:]
            labels[-1] = labels[-1][:-1] + "]"
        return tuple(labels)
