"""A least-squares fit that adds and drops columns, and evaluates all such moves at once.

This is the sweep operator in square-root (QR) form. `[X y]` is stored after an orthogonal
transformation, such that its first `rank` rows are each column's projection on the model and the
other rows are its residual. Adding a column applies a Householder reflection that maps its residual
onto one row, which joins the model. Dropping a column maps the direction that only it spans onto
one row, which leaves the model. Either update costs O(p²) and, unlike sweeping the Gram matrix,
does not square the condition number.
"""

import math

import numpy as np
from scipy.linalg import blas, lapack

from ..linear.gram_factor import compute_r_factor
from ..linear.least_squares import ALIASING_TOLERANCE, find_independent_columns

# Above this many columns, an empty model is filled by one QR instead of by updates. A judgement.
_MAX_INITIAL_UPDATES = 8


class Sweep:
    """A regression of the last column of `factor` on a subset of the others, initially empty.

    Attributes
    ----------
    rotated
        Q'[X y].
    is_active, aliased_columns
        A mask of the model's estimable columns, and the indices of its aliased columns.
    dual
        The dual basis. For an active column j, `dual[:rank, j]` is the direction in the model that
        is orthogonal to all other active columns, scaled so that its product with
        `rotated[:rank, -1]` is the coefficient of j.
    """

    def __init__(self, factor: np.ndarray) -> None:
        self.rotated = np.array(factor, order="C")
        self.norms = np.linalg.norm(factor, axis=0)
        self.max_aliased_rss = (ALIASING_TOLERANCE * self.norms) ** 2  # by column
        self.dual = np.zeros_like(self.rotated)
        self.is_active = np.zeros(factor.shape[1], dtype=bool)
        self.aliased_columns = np.zeros(0, dtype=int)
        self.rank = 0

    @property
    def rss(self) -> float:
        """The residual sum of squares of the current model."""
        residual = self.rotated[self.rank :, -1]
        return float(residual @ residual)

    def set_columns(self, column_mask: np.ndarray) -> None:
        """Update the fit to the columns where `column_mask` is true."""
        if not self.rank and column_mask.sum() > _MAX_INITIAL_UPDATES:
            self._initialize_by_qr(column_mask.nonzero()[0])
        for column in (self.is_active > column_mask).nonzero()[0].tolist():
            self._drop_column(column)
        for column in (column_mask > self.is_active).nonzero()[0].tolist():
            self._add_column(column)
        self.aliased_columns = (column_mask > self.is_active).nonzero()[0]

    def evaluate_drops(
        self, column_terms: np.ndarray, terms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the decrease in rank and the RSS after dropping each of `terms`.

        `column_terms` is each column's term. Single-column terms are evaluated together, unless
        an aliased column could replace one.
        """
        df = np.ones(len(terms), dtype=int)
        rss_increase = np.zeros(len(terms))
        is_single, columns = _find_single_column_terms(column_terms, terms)
        if self.aliased_columns.size:
            is_single[:] = False
        else:
            duals = self.dual[: self.rank].take(columns, axis=1)
            coefficients = self.rotated[: self.rank, -1] @ duals
            rss_increase[is_single] = coefficients**2 / np.einsum("ij,ij->j", duals, duals)
        for index in (~is_single).nonzero()[0]:
            df[index], rss_increase[index] = self._evaluate_drop(column_terms, terms[index])
        return df, self.rss + rss_increase

    def evaluate_additions(
        self, column_terms: np.ndarray, terms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the increase in rank and the RSS after adding each of `terms`.

        `column_terms` is each column's term. The RSS decreases by the sum of squares of the
        response's residual that the residuals of the term's columns explain.
        """
        residuals = self.rotated[self.rank :]
        y_residual = residuals[:, -1]
        df = np.zeros(len(terms), dtype=int)
        rss_decrease = np.zeros(len(terms))
        is_single, columns = _find_single_column_terms(column_terms, terms)
        column_residuals = residuals.take(columns, axis=1)
        column_rss = np.einsum("ij,ij->j", column_residuals, column_residuals)
        is_estimable = column_rss > self.max_aliased_rss[columns]
        df[is_single] = is_estimable
        divisors = np.where(is_estimable, column_rss, np.inf)
        rss_decrease[is_single] = (y_residual @ column_residuals) ** 2 / divisors
        for index in (~is_single).nonzero()[0]:
            is_in_term = column_terms == terms[index]
            df[index], rss_decrease[index] = _compute_explained_squares(
                residuals[:, is_in_term], y_residual, self.norms[is_in_term]
            )
        return df, self.rss - rss_decrease

    def _evaluate_drop(self, column_terms: np.ndarray, term: int) -> tuple[int, float]:
        """Return the decrease in rank and the increase in RSS from dropping `term`.

        The model loses the span of the term's dual vectors, and the RSS increases by the response's
        sum of squares in that span. Aliased columns of other terms may recover a part of it.
        """
        projections = self.rotated[: self.rank]
        leaving = np.flatnonzero((column_terms == term) & self.is_active)
        substitutes = self.aliased_columns[column_terms[self.aliased_columns] != term]
        stacked = np.hstack(
            [self.dual[: self.rank, leaving], projections[:, substitutes], projections[:, -1:]]
        )
        # The coordinates of [substitutes y] in the span that is lost.
        lost = compute_r_factor(stacked)[: leaving.size, leaving.size :]
        recovered_rank = 0
        recovered_squares = 0.0
        if substitutes.size and leaving.size:
            recovered_rank, recovered_squares = _compute_explained_squares(
                lost[:, :-1], lost[:, -1], self.norms[substitutes]
            )
        return leaving.size - recovered_rank, max(lost[:, -1] @ lost[:, -1] - recovered_squares, 0)

    def _initialize_by_qr(self, columns: np.ndarray) -> None:
        """Add `columns` to an empty model. The dual vectors are the rows of R's inverse."""
        independent, _ = find_independent_columns(self.rotated[:, columns], self.norms[columns])
        active_columns = columns[independent]
        self.is_active[active_columns] = True
        self.rank = active_columns.size
        column_order = np.argsort(~self.is_active, kind="stable")
        r_factor = compute_r_factor(self.rotated[:, column_order])
        self.rotated[:] = 0.0
        self.rotated[: len(r_factor), column_order] = r_factor
        if self.rank:
            inverse, _ = lapack.dtrtri(r_factor[: self.rank, : self.rank])
            self.dual[: self.rank, active_columns] = inverse.T

    def _drop_column(self, column: int) -> None:
        """Reflect the column's dual vector onto the model's last row, and remove that row."""
        normal = _compute_householder_vector(self.dual[: self.rank, column], -1)
        _apply_reflection(self.rotated[: self.rank], normal)
        _apply_reflection(self.dual[: self.rank], normal)
        self.rank -= 1
        self.dual[self.rank] = 0.0
        self.dual[:, column] = 0.0
        self.is_active[column] = False

    def _add_column(self, column: int) -> None:
        """Reflect the column's residual onto the first residual row, which joins the model."""
        rank = self.rank
        residual = self.rotated[rank:, column]
        if residual @ residual <= self.max_aliased_rss[column]:
            return
        _apply_reflection(self.rotated[rank:], _compute_householder_vector(residual, 0))
        self.dual[rank] = -(self.rotated[:rank, column] @ self.dual[:rank])
        self.dual[rank, column] = 1.0
        self.dual[rank] /= self.rotated[rank, column]
        self.is_active[column] = True
        self.rank += 1


def _compute_householder_vector(vector: np.ndarray, axis: int) -> np.ndarray:
    """Return u such that the reflection I - u u' maps `vector` onto the coordinate `axis`."""
    normal = vector / math.sqrt(vector @ vector)
    normal[axis] += 1.0 if normal[axis] >= 0 else -1.0
    return normal / math.sqrt(abs(normal[axis]))


def _apply_reflection(rows: np.ndarray, normal: np.ndarray) -> None:
    """Multiply `rows`, which must be C-contiguous, by I - u u' in place."""
    blas.dger(-1.0, normal @ rows, normal, a=rows.T, overwrite_a=True)


def _compute_explained_squares(
    x: np.ndarray, y: np.ndarray, norms: np.ndarray
) -> tuple[int, float]:
    """Return the rank of `x`, and the sum of squares of `y` that it explains."""
    columns, r_factor = find_independent_columns(np.column_stack([x, y]), norms)
    effects = r_factor[: columns.size, -1]
    return columns.size, float(effects @ effects)


def _find_single_column_terms(
    column_terms: np.ndarray, terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the `terms` that have exactly one column, and those columns' indices."""
    column_order = column_terms.argsort(kind="stable")
    sorted_terms = column_terms[column_order]
    starts = sorted_terms.searchsorted(terms)
    is_single = sorted_terms.searchsorted(terms, "right") - starts == 1
    return is_single, column_order[starts[is_single]]
