"""`s` and `te`: the bases of a GAM's smooths, which are mgcv's cubic regression splines.

Each column is the natural or periodic cubic spline that is 1 at one knot and 0 at the others (a
cardinal basis), so the coefficients are the smooth's values at the knots. `te` is the tensor
product of such bases, in which the last variable varies fastest.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, override

import numpy as np

from ....errors import DataError, FormulaError, LimitError
from .base import VARIADIC, TrainingArgument, Transform, check_integer_argument, fitted_field
from .splines import MAX_DF, extend_linearly

if TYPE_CHECKING:
    from scipy.interpolate import PPoly

# The knots of each variable if `k` is omitted: mgcv's defaults.
_DEFAULT_KNOT_COUNTS = {"s": 10.0, "te": 5.0}
# The fewest knots of a natural cubic spline that is not a straight line.
_MIN_KNOTS = 3
# The columns of a tensor product. A judgement that bounds the fitting time.
_MAX_TENSOR_COLUMNS = 2000


def select_knots(distinct_values: np.ndarray, max_knots: int) -> np.ndarray:
    """Return knots at evenly spaced quantiles of the sorted `distinct_values`, as mgcv does.

    There are no more knots than values.
    """
    positions = np.linspace(0, len(distinct_values) - 1, min(max_knots, len(distinct_values)))
    lower_values = distinct_values[np.floor(positions).astype(int)]
    upper_values = distinct_values[np.ceil(positions).astype(int)]
    return lower_values + positions % 1 * (upper_values - lower_values)


@dataclass(frozen=True)
class Smooth(Transform):
    """`s(x)` and `te(x, ...)`.

    Attributes
    ----------
    k : tuple of float
        The number of knots: one value for all the variables, or one for each.
    bs : tuple of str
        The basis, "cr" (natural) or "cc" (cyclic): one for all the variables, or one for each.
    knots : tuple of float
        All the knots, or the two endpoints of a cyclic variable's period.
    flat : bool
        Whether extrapolation beyond the outer knots is constant. Otherwise it is linear.
    placed : tuple of tuple of float
        Each variable's fitted knots.
    """

    function_names = ("s", "te")
    data_parameters = ("x", VARIADIC)
    is_standalone_term = True
    fits_on_complete_rows = True
    k: tuple[float, ...] = ()
    bs: tuple[str, ...] = ("cr",)
    knots: tuple[float, ...] = ()
    flat: bool = False
    fitted_knots: tuple[tuple[float, ...], ...] = fitted_field("placed", default=())

    @override
    def check_arguments(self, label: str, input_count: int) -> None:
        if self.function_name == "s" and input_count > 1:
            raise FormulaError(f"{label}: s() smooths one variable. For a surface, write te().")
        if not {len(self.k), len(self.bs)} <= {0, 1, input_count}:
            raise FormulaError(f"{label}: k and bs each take one value, or one for each variable.")
        if not set(self.bs) <= {"cr", "cc"}:
            raise FormulaError(
                f"{label}: bs must be 'cr', a cubic spline, or 'cc', a cyclic one. "
                "Write a random intercept as (1 | g). There are no random slopes."
            )
        knot_counts = self._get_knot_counts(input_count)
        for knot_count in knot_counts:
            check_integer_argument(label, "k", knot_count, _MIN_KNOTS, MAX_DF)
        if math.prod(knot_counts) > _MAX_TENSOR_COLUMNS:
            raise LimitError(
                f"{label} has over {_MAX_TENSOR_COLUMNS:,} columns, which is the limit."
            )
        if self.knots and not self._has_valid_knots(input_count):
            raise FormulaError(
                f"{label}: knots must be the two endpoints of its one cyclic variable, or all the "
                "knots of s()."
            )

    def _has_valid_knots(self, input_count: int) -> bool:
        if len(set(self.knots)) < len(self.knots) or not np.isfinite(self.knots).all():
            return False
        if len(self.knots) == 2:
            return sum(map(self.is_cyclic, range(input_count))) == 1
        return input_count == 1 and _MIN_KNOTS <= len(self.knots) <= MAX_DF

    def _get_knot_counts(self, input_count: int) -> tuple[float, ...]:
        if len(self.k) == input_count:
            return self.k
        return (self.k or (_DEFAULT_KNOT_COUNTS[self.function_name],)) * input_count

    def is_cyclic(self, variable_index: int) -> bool:
        """Return whether this variable's basis is periodic."""
        return self.bs[variable_index % len(self.bs)] == "cc"

    def _count_basis_functions(self, variable_index: int) -> int:
        """Return a variable's basis size. A cyclic basis identifies its first and last knots."""
        knot_count = len(self.fitted_knots[variable_index])
        return knot_count - 1 if self.is_cyclic(variable_index) else knot_count

    @override
    def fit(self, label: str, *inputs: TrainingArgument) -> Self:
        if len(self.knots) > 2:
            return replace(self, fitted_knots=(tuple(sorted(self.knots)),))
        knot_counts = self._get_knot_counts(len(inputs))
        fitted_knots = []
        for index, (argument, knot_count) in enumerate(zip(inputs, knot_counts, strict=True)):
            x = argument.get_sorted_values()
            if self.knots and self.is_cyclic(index):
                lower, upper = sorted(self.knots)
                x = np.sort(np.append(x[(x > lower) & (x < upper)], self.knots))
            distinct_values = x[np.append(True, x[1:] != x[:-1])]
            min_knots = _MIN_KNOTS + 1 if self.is_cyclic(index) else _MIN_KNOTS
            if len(distinct_values) < min_knots:
                raise DataError(
                    f"{label} has too few distinct values for a smooth, which needs {min_knots}."
                )
            knots = select_knots(distinct_values, max(int(knot_count), min_knots))
            fitted_knots.append(tuple(knots.tolist()))
        return replace(self, fitted_knots=tuple(fitted_knots))

    @cached_property
    def marginal_bases(self) -> list[PPoly]:
        """Each variable's basis."""
        from scipy.interpolate import CubicSpline

        bases = []
        for index, knots in enumerate(self.fitted_knots):
            knot_values = np.eye(self._count_basis_functions(index))
            if self.is_cyclic(index):
                periodic_values = np.vstack([knot_values, knot_values[0]])
                bases.append(CubicSpline(knots, periodic_values, bc_type="periodic"))
            else:
                bases.append(extend_linearly(CubicSpline(knots, knot_values, bc_type="natural")))
        return bases

    @override
    def get_column_suffixes(self) -> tuple[str, ...]:
        column_count = math.prod(map(self._count_basis_functions, range(len(self.fitted_knots))))
        return tuple(f".{index + 1}" for index in range(column_count))

    @override
    def apply(self, *inputs: np.ndarray) -> np.ndarray:
        if self.flat:
            inputs = tuple(
                x.clip(knots[0], knots[-1])
                for x, knots in zip(inputs, self.fitted_knots, strict=True)
            )
        product, *other_margins = (
            basis(x).T for basis, x in zip(self.marginal_bases, inputs, strict=True)
        )
        for margin in other_margins:
            shape = (len(product) * len(margin), product.shape[1])
            product = (product[:, None] * margin[None]).reshape(shape)
        return product
