"""Construction of a linear model's scorer, and of its estimability check for aliased columns."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...data.design.builder import compute_gram_factor
from ...data.table.rows import RowSelection
from ...scoring.design import Design
from ...scoring.predictors.estimability import Aliasing
from ...scoring.predictors.linear import Linear, LinearIntervals
from ...scoring.runtime.scorer import Scorer, UnseenPolicy
from ...solvers.linear.gram_factor import GramFactor
from ...solvers.linear.least_squares import find_dependencies

INTERCEPT = "(Intercept)"
# A new row may violate an alias equation by this multiple of the training rows' bound, plus this
# fraction of each column's standard deviation, which allows for rounding in a file. Judgements.
_ALIAS_RESIDUAL_MULTIPLE = 10
_ALIAS_ROUNDING_TOLERANCE = 1e-4


def build_linear_scorer(
    design: Design, beta: np.ndarray, unseen: UnseenPolicy, intervals: LinearIntervals | None = None
) -> Scorer:
    """Return a scorer that reads only the terms that affect its predictions or `intervals`.

    `beta` has the intercept first, and then a coefficient for each column of `design`.
    """
    is_used = beta != 0
    if intervals is not None:
        is_used |= intervals.covariance_factor.any(axis=1)
    subdesign, columns = _select_terms(
        design, lambda term_columns: bool(is_used[term_columns.start : term_columns.stop].any())
    )
    if intervals is not None and subdesign is not design:
        intervals = replace(intervals, covariance_factor=intervals.covariance_factor[columns])
    return Scorer(subdesign, Linear(beta[columns]), unseen, intervals=intervals)


def _select_terms(design: Design, predicate: Callable[[range], bool]) -> tuple[Design, list[int]]:
    """Return the design of the terms whose columns satisfy `predicate`, and its column indices.

    The intercept has index 0, and is always included.
    """
    term_ranges = [range(columns.start + 1, columns.stop + 1) for columns in design.term_ranges]
    term_indices = [index for index, columns in enumerate(term_ranges) if predicate(columns)]
    selected_columns = [0, *(column for index in term_indices for column in term_ranges[index])]
    if len(term_indices) < len(design.terms):
        design = design.with_terms(design.terms[index] for index in term_indices)
    return design, selected_columns


def find_aliases(
    design: Design, rows: RowSelection, is_estimable: np.ndarray, gram: GramFactor | None = None
) -> tuple[dict[str, dict[str, float]], Aliasing | None]:
    """Find the linear dependencies among the columns of `design`.

    `is_estimable` is a mask of the intercept and the columns. `gram` is the Gram factor of `rows`,
    if it has been computed.

    Returns
    -------
    aliases : dict
        Each aliased column's weights on the other columns, by name.
    aliasing : Aliasing or None
        The check for new rows whose predictions are not estimable, or None if none is needed.
    """
    first_column = int(not design.intercept)
    if is_estimable[first_column:].all() and all(design.term_ranges):
        return {}, None
    if gram is None:
        gram = compute_gram_factor(design, rows)
    names = [INTERCEPT, *design.column_names][first_column:]
    norms = np.sqrt(gram.weight_sum) * np.append(1.0, gram.compute_standard_deviations()[:-1])
    r_factor = gram.build_uncentered_factor()[:, first_column:-1]
    estimable_columns = np.flatnonzero(is_estimable[first_column:])
    aliases = find_dependencies(r_factor, norms[first_column:], estimable_columns)
    aliases_by_name = {
        names[column]: {names[other]: weight for other, weight in weights.items()}
        for column, weights in aliases.items()
    }
    return aliases_by_name, _build_aliasing(design, aliases, gram)


def _build_aliasing(
    design: Design, aliases: dict[int, dict[int, float]], gram: GramFactor
) -> Aliasing:
    """Return the estimability check. In `aliases`, index 0 is the intercept if there is one."""
    first_column = int(not design.intercept)
    equations = np.zeros((design.column_count + 1, len(aliases)))
    for index, (column, weights) in enumerate(aliases.items()):
        equations[first_column + column, index] = -1
        equations[[first_column + other for other in weights], index] = list(weights.values())
    # The norm of an equation's training residuals bounds the residual of each training row.
    residual_norms = np.linalg.norm(gram.build_uncentered_factor()[:, :-1] @ equations, axis=0)
    mean_weight = gram.weight_sum / gram.row_count
    column_sds = gram.compute_standard_deviations()[:-1]
    tolerances = _ALIAS_RESIDUAL_MULTIPLE * residual_norms / np.sqrt(mean_weight)
    tolerances += _ALIAS_ROUNDING_TOLERANCE * column_sds @ np.abs(equations[1:])
    # A factor with one level has no column, but is included because a second level is inestimable.
    subdesign, columns = _select_terms(
        design, lambda term_columns: not term_columns or bool(equations[term_columns].any())
    )
    return Aliasing(subdesign, equations[columns], tolerances)
