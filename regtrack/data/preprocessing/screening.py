"""Removal of redundant numeric columns, matching caret's findCorrelation and findLinearCombos."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ...errors import DataError, check_number
from ...scoring.columns.arrays import NUMBER, Columns, infer_column_type, to_frame
from ...scoring.formula.terms import Formula
from ...solvers.linear.gram_factor import GramFactor
from ...solvers.linear.least_squares import find_dependencies
from ..design.builder import compute_gram_factor, fit_design
from ..table.rows import RowSelection

# Up to this column count, caret recomputes mean correlations after each removal (`exact=TRUE`).
_MAX_EXACT_COLUMNS = 99


class LinearCombos(NamedTuple):
    """The result of `find_linear_combos`.

    Attributes
    ----------
    remove : list of str
        The columns that are linear combinations of earlier ones.
    equations : dict of str to dict of str to float
        For each of those columns, its coefficients on the retained columns.
    """

    remove: list[str]
    equations: dict[str, dict[str, float]]


def format_linear_dependency(name: str, coefficients: Mapping[str, float]) -> str:
    """Return the equation for the column `name`, such as `a = b - 2 * c`."""
    terms = []
    for other_name, coefficient in coefficients.items():
        sign = "-" if coefficient < 0 else "+"
        multiplier = f"{abs(coefficient):.6g} * ".removeprefix("1 * ")
        terms.append(f"{sign} {multiplier}{other_name}")
    right_side = " ".join(terms).removeprefix("+ ") or "0"
    return f"{name} = {right_side}"


def find_correlation(data: object, cutoff: float = 0.9) -> list[str]:
    """Find the numeric columns to remove so that no pairwise correlation exceeds `cutoff`.

    The result matches that of caret's `findCorrelation`.

    Parameters
    ----------
    data : pandas or Polars DataFrame
        Non-numeric columns are ignored, as are rows with a missing value in a numeric column.
    cutoff : float, default 0.9
        The largest absolute correlation that is allowed, from 0 to 1.

    Returns
    -------
    list of str
        The names of the columns to remove.
    """
    check_number("cutoff", cutoff, 0, 1)
    factor, names = _factorize_numeric_columns(data)
    return list(_find_correlated_columns(factor, names, cutoff))


def find_linear_combos(data: object) -> LinearCombos:
    """Find the numeric columns that are exact linear combinations of earlier ones.

    The combinations have no intercept, as in caret's `findLinearCombos`.

    Parameters
    ----------
    data : pandas or Polars DataFrame
        Non-numeric columns are ignored, as are rows with a missing value in a numeric column.

    Returns
    -------
    LinearCombos
        `remove` lists those columns, and `equations` holds their coefficients on the retained
        columns.
    """
    factor, names = _factorize_numeric_columns(data)
    equations = _find_dependent_columns(factor, names)
    return LinearCombos(remove=list(equations), equations=equations)


def _factorize_numeric_columns(data: object) -> tuple[GramFactor, list[str]]:
    """Return the Gram factor of the numeric columns over complete rows, and the column names."""
    frame = to_frame(data)
    names = [name for name in frame.columns if infer_column_type(frame[name]) == NUMBER]
    matrix = np.array([Columns(frame).get(name, NUMBER) for name in names], ndmin=2).T
    matrix = matrix[np.isfinite(matrix).all(axis=1)]
    if len(matrix) < 2:
        raise DataError("Screening needs numeric columns, and at least 2 complete rows in data.")
    return GramFactor.from_matrix(matrix), names


def _find_dependent_columns(factor: GramFactor, names: list[str]) -> dict[str, dict[str, float]]:
    """Return each linearly dependent column's coefficients on earlier columns."""
    dependencies = find_dependencies(factor.build_uncentered_factor()[:, 1:])
    return {
        names[index]: {names[other_index]: value for other_index, value in coefficients.items()}
        for index, coefficients in dependencies.items()
    }


def _find_correlated_columns(factor: GramFactor, names: list[str], cutoff: float) -> dict[str, str]:
    """Return the columns to remove, each with the reason.

    Of each pair above `cutoff`, the column with the higher mean absolute correlation is removed.
    """
    nonconstant = np.flatnonzero(factor.compute_standard_deviations())
    column_count = len(nonconstant)
    norms = np.linalg.norm(factor.r_factor[:, nonconstant], axis=0)
    normalized = factor.r_factor[:, nonconstant] / norms
    correlations = np.abs(normalized.T @ normalized)
    correlation_sums = correlations.sum(axis=0)
    is_active_pair = ~np.eye(column_count, dtype=bool)
    is_exact = len(names) <= _MAX_EXACT_COLUMNS
    if is_exact:
        order = np.argsort(-correlation_sums.round(12), kind="stable")
    else:
        order = np.arange(column_count)
    reasons: dict[str, str] = {}
    for pair in np.argwhere(np.triu(correlations[np.ix_(order, order)] > cutoff, 1)):
        first, second = order[pair]
        if not is_active_pair[first, second]:
            continue
        if is_exact:
            # As in caret, the second mean is over every row except that of `second`.
            is_other_row = np.arange(column_count) != second
            first_mean = correlations[first][is_active_pair[first]].mean()
            second_mean = correlations[is_other_row][is_active_pair[is_other_row]].mean()
            should_remove_first = first_mean > second_mean
        else:
            should_remove_first = correlation_sums[first] >= correlation_sums[second]
        removed = first if should_remove_first else second
        retained = second if should_remove_first else first
        reasons.setdefault(
            names[nonconstant[removed]],
            f"correlation of {correlations[removed, retained]:.3f} with "
            f"{names[nonconstant[retained]]}",
        )
        if is_exact:
            is_active_pair[removed] = False
            is_active_pair[:, removed] = False
    return reasons


def find_screened_variables(
    rows: RowSelection, formula: Formula, protected_labels: Collection[str] = ()
) -> dict[str, str]:
    """Return the variables that the table's screen removes on `rows`, each with the reason."""
    screen = rows.table.screen
    if screen is None:
        return {}
    design = fit_design(rows, formula.with_terms((label,) for label in formula.variables))
    numeric_labels = {  # by column index
        column_range.start: label
        for (label, variable), column_range in zip(
            design.variables.items(), design.term_ranges, strict=True
        )
        if variable.levels is None and len(column_range) == 1
    }
    factor = compute_gram_factor(design, rows)
    reasons = {}
    # With more columns than rows, the later columns are always dependent, which is uninformative.
    if screen.linear_combos and 0 < len(numeric_labels) < rows.row_count:
        equations = _find_dependent_columns(
            factor.select(list(numeric_labels)), list(numeric_labels.values())
        )
        reasons = {
            label: format_linear_dependency(label, coefficients)
            for label, coefficients in equations.items()
        }
    remaining = {index: label for index, label in numeric_labels.items() if label not in reasons}
    if screen.correlation is not None and remaining:
        reasons |= _find_correlated_columns(
            factor.select(list(remaining)), list(remaining.values()), screen.correlation
        )
    return {label: reason for label, reason in reasons.items() if label not in protected_labels}


def drop_variables(formula: Formula, labels: Collection[str]) -> Formula:
    """Return `formula` without the terms that contain a variable in `labels`."""
    if not labels:
        return formula
    return formula.with_terms(
        term for term in formula.terms if not any(label in labels for label in term)
    )
