"""Least squares by Householder QR, with R's rule for aliased columns.

Columns are processed from left to right. One that is nearly a linear combination of the earlier
ones is aliased, and gets no coefficient. Pivoting by column norm would be as accurate, but would
alias different columns from those that `lm` aliases.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr_delete, solve_triangular

from .gram_factor import compute_r_factor

# A column is aliased if its residual on the earlier columns is below this fraction of its norm.
# It is the default `tol` of R's `lm.fit`.
ALIASING_TOLERANCE = 1e-7


@dataclass(frozen=True, kw_only=True)
class LeastSquaresSolution:
    """The result of `solve_least_squares`."""

    estimable_columns: np.ndarray  # the indices of the columns that are not aliased
    coefficients: np.ndarray  # one per estimable column
    covariance_factor: np.ndarray  # W, with W W' the inverse of X'X on the estimable columns
    effects: np.ndarray  # their squares are the sequential sums of squares
    rss: float


def find_independent_columns(x: np.ndarray, norms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the estimable columns, and R of `x` without its aliased columns.

    Only the first `len(norms)` columns are tested, each relative to its entry in `norms`. Later
    columns, such as a response, become the last columns of R.
    """
    columns = np.flatnonzero(norms)
    r_factor = compute_r_factor(x[:, np.append(columns, np.arange(len(norms), x.shape[1]))])
    while True:
        rank = min(len(r_factor), columns.size)
        residual_norms = np.abs(r_factor.diagonal()[:rank])
        negligible = np.flatnonzero(residual_norms < ALIASING_TOLERANCE * norms[columns[:rank]])
        if not negligible.size:
            return columns[:rank], np.delete(r_factor, np.s_[rank : columns.size], axis=1)
        if r_factor.shape[1] == 1:
            return columns[:0], r_factor[:, :0]
        # Only the first is certainly aliased: without it, later columns may have larger residuals.
        _, r_factor = qr_delete(
            np.eye(len(r_factor)), r_factor, negligible[0], which="col", check_finite=False
        )
        columns = np.delete(columns, negligible[0])


def solve_least_squares(factor: np.ndarray) -> LeastSquaresSolution:
    """Minimize |y - X b|², where `factor` is any matrix with the cross-product of `[X y]`."""
    norms = np.linalg.norm(factor[:, :-1], axis=0)
    estimable_columns, r_factor = find_independent_columns(factor, norms)
    rank = estimable_columns.size
    effects = r_factor[:rank, -1]
    residual = r_factor[rank:, -1]
    solutions = np.column_stack([effects, np.eye(rank)])
    if rank:
        solutions = solve_triangular(r_factor[:rank, :rank], solutions, check_finite=False)
    return LeastSquaresSolution(
        estimable_columns=estimable_columns,
        coefficients=solutions[:, 0],
        covariance_factor=solutions[:, 1:],
        effects=effects,
        rss=float(residual @ residual),
    )


def find_dependencies(
    factor: np.ndarray,
    scales: np.ndarray | None = None,
    estimable_columns: np.ndarray | None = None,
) -> dict[int, dict[int, float]]:
    """Express each aliased column as a linear combination of the estimable columns.

    Parameters
    ----------
    factor
        Any matrix with the cross-product of the columns.
    scales
        The scale of each column, by default its norm. A component that is negligible relative to
        the scale of the aliased column is omitted.
    estimable_columns
        The indices of the columns that are not aliased, if they are already known.

    Returns
    -------
    dict
        For each aliased column's index, the coefficients by estimable column index.
    """
    norms = np.linalg.norm(factor, axis=0)
    if estimable_columns is None:
        estimable_columns, _ = find_independent_columns(factor, norms)
    aliased_columns = np.setdiff1d(np.arange(factor.shape[1]), estimable_columns)
    rank = estimable_columns.size
    if not aliased_columns.size or not rank:
        return {int(column): {} for column in aliased_columns}
    r_factor = compute_r_factor(factor[:, np.append(estimable_columns, aliased_columns)])[:rank]
    coefficients = solve_triangular(r_factor[:, :rank], r_factor[:, rank:])
    tolerance = 10 * ALIASING_TOLERANCE
    scales = norms if scales is None else np.maximum(scales, tolerance * norms)
    component_sizes = np.abs(coefficients) * scales[estimable_columns, None]
    is_included = component_sizes > tolerance * scales[aliased_columns]
    return {
        int(column): {
            int(estimable_columns[i]): float(coefficients[i, j])
            for i in np.flatnonzero(is_included[:, j])
        }
        for j, column in enumerate(aliased_columns)
    }
