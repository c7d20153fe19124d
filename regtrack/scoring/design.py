"""A fitted encoding from raw columns to the model matrix that R would build."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ..errors import DataError
from .columns.arrays import Column, Columns, Levels, is_missing
from .columns.levels import encode_levels, make_unseen_level_error
from .formula.calls import bind_call
from .formula.evaluation import evaluate, evaluate_as_numbers, find_required_expressions
from .formula.parser import Expr, deparse, get_column_names
from .formula.terms import Term
from .serialization import stored_field, stored_record

# With more levels than this, prediction looks up a factor's coefficients by code, and does not
# build its indicator columns. An empirical choice for speed.
_MAX_DENSE_LEVELS = 4

Interval = Literal["confidence", "prediction"]
# A term's variable labels, each with whether it is a factor that drops its base level in that term.
CodedTerm = tuple[tuple[str, bool], ...]


@stored_record("variable")
class Variable:
    """A formula variable, with its fitted levels and its handling of missing values.

    Attributes
    ----------
    expr : Expr
        The expression, with the fitted state of its calls.
    levels : tuple of str or None
        A factor's training levels, or None for a numeric variable.
    level_fractions : tuple of float
        The fraction of the training rows at each level. These weights define the average level.
    fill_values : tuple of float or None
        The imputed value of each column. A factor's is a code, and `len(levels)` is the average.
    merges_spellings : bool
        Whether levels match regardless of case and whitespace, and an unseen level is no error.
    passes_missing : bool
        Whether the predictor handles missing values, which then remain NaN or the code -1.
    passes_unseen_levels : bool
        Whether the predictor handles unseen levels, through `VariableValues.unseen_levels`.
    """

    expr: Expr = stored_field("expr")
    levels: tuple[str, ...] | None = stored_field("levels", default=None)
    level_fractions: tuple[float, ...] = stored_field("shares", default=())
    fill_values: tuple[float, ...] | None = stored_field("fill", default=None)
    merges_spellings: bool = stored_field("merges", default=False)
    passes_missing: bool = stored_field("passes_gaps", default=False)
    passes_unseen_levels: bool = stored_field("passes_levels", default=False)

    @property
    def accepts_unseen_levels(self) -> bool:
        """Whether an unseen level is valid even with `unseen="error"`."""
        return self.merges_spellings or self.expr.op == "group"

    @property
    def column_suffixes(self) -> tuple[str, ...]:
        """The suffix that each of the variable's columns appends to its label."""
        if self.levels is not None:
            return self.levels
        return bind_call(self.expr)[0].get_column_suffixes() if self.expr.op == "call" else ("",)


class VariableValues(NamedTuple):
    """A design's variables, evaluated on a selection of rows.

    Attributes
    ----------
    by_label : dict of str to numpy.ndarray
        Each variable's numbers or codes. An unseen level has the code `len(levels)`.
    offset : numpy.ndarray
        The sum of the offsets.
    is_missing : numpy.ndarray
        The rows with a missing value that is neither imputed nor passed through.
    is_unseen : numpy.ndarray
        The rows with an unseen level.
    unseen_levels : dict of str to pandas.Series
        By label, each row's level if it is unseen, and otherwise a missing value.
    raises_on_unseen : bool
        Whether an unseen level that the estimator rejects is an error, or is the average level.
    columns : Columns
        The rows on which the variables were evaluated.
    """

    by_label: dict[str, np.ndarray]
    offset: np.ndarray
    is_missing: np.ndarray
    is_unseen: np.ndarray
    unseen_levels: dict[str, pd.Series]
    raises_on_unseen: bool
    columns: Columns

    def take(self, rows: np.ndarray | slice) -> VariableValues:
        """Return the values of the rows at these positions."""
        if isinstance(rows, slice):
            positions = np.arange(*rows.indices(self.columns.row_count))
        else:
            positions = rows
        return self._replace(
            columns=self.columns.take(positions),
            by_label={label: value[..., rows] for label, value in self.by_label.items()},
            offset=self.offset[rows],
            is_missing=self.is_missing[rows],
            is_unseen=self.is_unseen[rows],
            unseen_levels={label: names.iloc[rows] for label, names in self.unseen_levels.items()},
        )


def encode_terms(
    terms: Sequence[Term], variables: Mapping[str, Variable], intercept: bool
) -> tuple[CodedTerm, ...]:
    """Choose treatment contrasts or full indicator coding for each factor in each term.

    By R's marginality rule, a factor drops its base level if an earlier term contains the
    remainder of its term.
    """
    earlier_terms: dict[str, list[frozenset[str]]] = {}  # by each label that they contain
    spans_constant = intercept
    coded_terms = []
    for term in terms:
        drops_base = []
        for label in term:
            if variables[label].levels is None or variables[label].expr.op == "group":
                drops_base.append(False)
                continue
            margin = frozenset(term) - {label}
            has_margin = not margin or any(
                margin <= earlier_term for earlier_term in earlier_terms.get(min(margin), ())
            )
            drops_base.append(has_margin and spans_constant)
            spans_constant = True  # without an intercept, the first factor retains every level
        coded_terms.append(tuple(zip(term, drops_base, strict=True)))
        for label in term:
            earlier_terms.setdefault(label, []).append(frozenset(term))
    return tuple(coded_terms)


@dataclass(frozen=True, kw_only=True)
class DesignPartition:
    """A design, split into its high-cardinality factors' main effects and its other terms.

    Attributes
    ----------
    dense_design : Design
        The design of the other terms.
    dense_indices : list of int
        The indices of their coefficients, where the intercept has index 0.
    factor_ranges : dict of (str, bool) to range
        Each factor's columns in the full design, by its element of a `CodedTerm`.
    """

    dense_design: Design
    dense_indices: list[int]
    factor_ranges: dict[tuple[str, bool], range]


@stored_record("design")
class Design:
    """A fitted encoding of a formula. Its columns exclude the intercept, which solvers add."""

    response: Expr = stored_field("response")
    # The type of each raw column, including those of the response.
    column_types: dict[str, str] = stored_field("kinds")
    variables: dict[str, Variable] = stored_field("variables")
    terms: tuple[CodedTerm, ...] = stored_field("terms")
    intercept: bool = stored_field("intercept")
    offsets: tuple[Expr, ...] = stored_field("offsets")

    @cached_property
    def inputs(self) -> list[str]:
        """The raw columns that prediction needs."""
        exprs = [variable.expr for variable in self.variables.values()]
        return get_column_names(*exprs, *self.offsets)

    @property
    def term_labels(self) -> list[str]:
        """Each term's label, as in R."""
        return [":".join(label for label, _ in term) for term in self.terms]

    @cached_property
    def term_ranges(self) -> list[range]:
        """Each term's column indices."""
        column_counts = map(self._count_term_columns, self.terms)
        edges = itertools.accumulate(column_counts, initial=0)
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def _count_term_columns(self, term: CodedTerm) -> int:
        return math.prod(
            len(self.variables[label].column_suffixes) - int(drops_base)
            for label, drops_base in term
        )

    @property
    def column_count(self) -> int:
        """The number of columns in the model matrix."""
        return self.term_ranges[-1].stop if self.term_ranges else 0

    def get_column_keys(self, term: CodedTerm) -> list[tuple[tuple[str, str], ...]]:
        """Return each column's (label, suffix) pairs. The first variable varies fastest."""
        pairs_by_variable = [
            [(label, suffix) for suffix in self.variables[label].column_suffixes[int(drops_base) :]]
            for label, drops_base in term
        ]
        return [key[::-1] for key in itertools.product(*pairs_by_variable[::-1])]

    @cached_property
    def column_names(self) -> list[str]:
        """The names of the model matrix's columns, as in R."""
        return [
            ":".join(map("".join, key)) for term in self.terms for key in self.get_column_keys(term)
        ]

    def with_terms(self, terms: Iterable[CodedTerm]) -> Design:
        """Return the design with only these terms and their variables."""
        terms = tuple(terms)
        variables = {label: self.variables[label] for term in terms for label, _ in term}
        return replace(self, variables=variables, terms=terms)

    @cached_property
    def partition(self) -> DesignPartition:
        """The design, split into its high-cardinality factors and its other terms."""
        dense_terms = []
        dense_indices: list[int] = []
        factor_ranges = {}
        for term, column_range in zip(self.terms, self.term_ranges, strict=True):
            first_label, _ = term[0]
            level_count = len(self.variables[first_label].levels or ())
            if len(term) == 1 and level_count > _MAX_DENSE_LEVELS:
                factor_ranges[term[0]] = column_range
            else:
                dense_terms.append(term)
                dense_indices += [index + 1 for index in column_range]
        return DesignPartition(
            dense_design=self.with_terms(dense_terms),
            dense_indices=dense_indices,
            factor_ranges=factor_ranges,
        )

    def with_missing_passthrough(self, labels: Collection[str]) -> Design:
        """Return a design that passes missing values to the predictor for only these variables."""
        variables = {
            label: replace(variable, passes_missing=label in labels)
            for label, variable in self.variables.items()
        }
        return replace(self, variables=variables)

    def with_unseen_passthrough(self) -> Design:
        """Return a design that passes every unseen level to the predictor."""
        variables = {
            label: replace(variable, passes_unseen_levels=True)
            for label, variable in self.variables.items()
        }
        return replace(self, variables=variables)

    def evaluate_numeric(self, expr: Expr, columns: Columns) -> np.ndarray:
        """Evaluate the response or an offset, which must be finite unless an input is missing."""
        value = evaluate_as_numbers(expr, columns.make_reader(self.column_types))
        self._find_missing_rows(expr, value, columns)
        return value

    def evaluate(self, columns: Columns, unseen: str = "error") -> VariableValues:
        """Evaluate the variables and offsets. `unseen` is "error" or "average"."""
        has_missing, has_unseen = np.zeros((2, columns.row_count), dtype=bool)
        by_label = {}
        unseen_levels = {}
        read_column = columns.make_reader(self.column_types)
        for label, variable in self.variables.items():
            value = evaluate(variable.expr, read_column)
            missing_mask = self._find_missing_rows(variable.expr, value, columns)
            if variable.levels is not None:
                factor = value
                value = encode_levels(factor, variable.levels, variable.merges_spellings)
                if variable.merges_spellings:  # a blank level is then missing too
                    missing_mask = value < 0
                is_unseen = value == len(variable.levels)
                has_unseen |= is_unseen
                if variable.passes_unseen_levels and is_unseen.any():
                    names = factor.lookup(np.array(factor.names, dtype=object), None)
                    unseen_levels[label] = pd.Series(names, columns.index, object).where(is_unseen)
                elif unseen == "error" and not variable.accepts_unseen_levels and is_unseen.any():
                    row = int(is_unseen.argmax())
                    level = factor.names[factor.codes[row]]
                    raise make_unseen_level_error(label, level, columns.index[row], variable.levels)
            if missing_mask is not None and not variable.passes_missing:
                fill_values = np.array(variable.fill_values or (0,), dtype=value.dtype)
                if value.ndim > 1:
                    fill_values = fill_values[:, None]
                value = np.where(missing_mask, fill_values, value)
                if variable.fill_values is None:
                    has_missing |= missing_mask
            by_label[label] = value
        offset = np.zeros(columns.row_count)
        for expr in self.offsets:
            offset = offset + self.evaluate_numeric(expr, columns)
        has_missing |= np.isnan(offset)
        return VariableValues(
            by_label=by_label,
            offset=offset,
            is_missing=has_missing,
            is_unseen=has_unseen,
            unseen_levels=unseen_levels,
            raises_on_unseen=unseen == "error",
            columns=columns,
        )

    def _find_missing_rows(self, expr: Expr, value: Column, columns: Columns) -> np.ndarray | None:
        """Return a mask of the rows in which `value` is missing, or None if there are none.

        Raise DataError if `value` is not finite in a row whose inputs are all present.
        """
        if isinstance(value, Levels):
            is_undefined = is_missing(value)
        elif math.isfinite(value.sum()):
            return None
        else:
            is_undefined = ~np.isfinite(np.atleast_2d(value)).all(axis=0)
        if not is_undefined.any():
            return None
        if columns.column_factory:  # in synthetic rows, an undefined value counts as missing
            return is_undefined
        read_column = columns.make_reader(self.column_types)
        input_masks = [
            is_missing(evaluate(required, read_column))
            for required in find_required_expressions(expr)
        ]
        invalid_rows = np.flatnonzero(is_undefined & ~np.any(input_masks, axis=0))
        if invalid_rows.size:
            row = columns.take(invalid_rows[:1]).to_frame()
            input_values = ", ".join(
                f"{name!r} is {row[name].iloc[0]}" for name in get_column_names(expr)
            )
            raise DataError(
                f"{deparse(expr)} is infinite or undefined in row {row.index[0]}, where "
                f"{input_values}. Correct the value or make it missing.{self._get_log_hint(expr)}"
            )
        return is_undefined

    def _get_log_hint(self, expr: Expr) -> str:
        """Return a hint on zeros if `expr` takes a logarithm, and otherwise an empty string."""
        if "log" not in deparse(expr):
            return ""
        if expr == self.response:
            return (
                " For counts or costs with zeros, remove the log and set family='poisson' or "
                "family='tweedie'."
            )
        if expr in self.offsets:
            return " A row with no exposure carries no information, and can be dropped."
        return " In a predictor, log1p() allows zeros."

    def build_matrix(self, values: VariableValues, extra_columns: int = 0) -> np.ndarray:
        """Return the column-major model matrix, followed by `extra_columns` uninitialized ones."""
        transposed = np.empty((self.column_count + extra_columns, len(values.offset)))
        for term, column_range in zip(self.terms, self.term_ranges, strict=True):
            transposed[column_range.start : column_range.stop] = self.build_term_block(term, values)
        return transposed.T

    def build_term_block(self, term: CodedTerm, values: VariableValues) -> np.ndarray:
        """Return a term's columns, as an array of shape (column count, row count)."""
        block = self._build_variable_block(*term[0], values)
        for label, drops_base in term[1:]:
            variable_block = self._build_variable_block(label, drops_base, values)
            shape = (len(variable_block) * len(block), block.shape[1])
            block = (variable_block[:, None] * block[None]).reshape(shape)
        return block

    def _build_variable_block(
        self, label: str, drops_base: bool, values: VariableValues
    ) -> np.ndarray:
        variable = self.variables[label]
        value = values.by_label[label]
        if variable.levels is None:
            return value if value.ndim > 1 else value[None]
        first_code = int(drops_base)
        level_count = len(variable.levels)
        block = value == np.arange(first_code, level_count)[:, None]
        is_average = value == level_count
        if is_average.any():
            fractions = np.array(variable.level_fractions[first_code:])
            block = np.where(is_average, fractions[:, None], block)
        return np.where(value < 0, np.nan, block) if variable.passes_missing else block

    def compute_target(self, columns: Columns, values: VariableValues) -> np.ndarray:
        """Return the response minus the offset, which is what least squares and trees fit."""
        return self.evaluate_numeric(self.response, columns) - values.offset
