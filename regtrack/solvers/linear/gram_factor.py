"""Sufficient statistics of a linear fit: column means and a factor of the centered Gram matrix.

A Gram factor of a matrix M is any R with R'R = M'M. Then |R b| = |M b| for every b, so least
squares on R gives the same solution as on M, and R needs no more rows than M has columns. The
stacked factors of row blocks are a factor of the full matrix, so the data can be read one block at
a time, as in tall-skinny QR. Each block is centered first, because a large mean loses precision.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack

from ...errors import DataError

# Lower bound on the reciprocal condition number of a Cholesky factor with unit-norm columns. The
# Gram matrix squares the condition number, which at this bound still leaves nine digits.
_MIN_CHOLESKY_RCOND = 3e-4
# Rows x columns², up to which QR is too cheap to be worth avoiding. A judgement.
_MAX_QR_WORK = 1e6
# Upper bound on the block size of LAPACK's blocked QR. A conventional value.
_MAX_QR_BLOCK_SIZE = 32
# A standard deviation below this fraction of the mean is rounding error. A judgement.
_MIN_RELATIVE_DEVIATION = 1e-12


def compute_r_factor(matrix: np.ndarray) -> np.ndarray:
    """Return R of the Householder QR decomposition of `matrix`, without pivoting."""
    size = min(matrix.shape)
    if not size:
        return matrix[:0]
    return np.triu(lapack.dgeqrt(min(size, _MAX_QR_BLOCK_SIZE), matrix)[0][:size])


def check_no_overflow(column_norms: np.ndarray) -> None:
    """Raise DataError if a column's sum of squares has overflowed."""
    if not np.isfinite(column_norms).all():
        raise DataError(
            "Some values are too large to square (magnitude above 1e150). Rescale their columns."
        )


def _compress_rows(matrix: np.ndarray) -> np.ndarray:
    """Return a Gram factor of `matrix` with no more rows than columns.

    It is the Cholesky factor of the Gram matrix, unless `matrix` is small or ill-conditioned.
    Then it comes from Householder QR, which is slower and more accurate.
    """
    row_count, column_count = matrix.shape
    if row_count <= column_count:
        return matrix.copy(order="K")
    with np.errstate(over="ignore", invalid="ignore"):
        gram = matrix.T @ matrix
    norms = np.sqrt(gram.diagonal())
    check_no_overflow(norms)
    nonzero_columns = np.flatnonzero(norms)
    if not nonzero_columns.size:
        return np.zeros((0, column_count))
    if row_count * column_count**2 <= _MAX_QR_WORK:
        return compute_r_factor(matrix)
    if nonzero_columns.size < column_count:
        gram = gram[np.ix_(nonzero_columns, nonzero_columns)]
        norms = norms[nonzero_columns]
    cholesky_factor, error_code = lapack.dpotrf(gram / norms / norms[:, None])
    if error_code or lapack.dtrcon(cholesky_factor)[0] < _MIN_CHOLESKY_RCOND:
        return compute_r_factor(matrix)
    r_factor = np.zeros((nonzero_columns.size, column_count))
    r_factor[:, nonzero_columns] = cholesky_factor * norms
    return r_factor


@dataclass(frozen=True)
class GramFactor:
    """The weighted `mean` of each column, and a Gram factor of the centered, weighted rows.

    Rely only on the cross-product of `r_factor`. It is not triangular after `select`, or when
    there are no more rows than columns.
    """

    row_count: int
    weight_sum: float
    log_weight_sum: float  # the sum of the logs of the weights, for the likelihood
    mean: np.ndarray
    r_factor: np.ndarray

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, weights: np.ndarray | None = None) -> GramFactor:
        """Summarize the rows of `matrix`, which is overwritten, with optional `weights`."""
        row_count = len(matrix)
        if weights is None:
            mean = matrix.mean(axis=0)
            matrix -= mean
            return cls(row_count, row_count, 0.0, mean, _compress_rows(matrix))
        mean = weights @ matrix / weights.sum()
        matrix -= mean
        matrix *= np.sqrt(weights)[:, None]
        return cls(row_count, weights.sum(), np.log(weights).sum(), mean, _compress_rows(matrix))

    @classmethod
    def merge(cls, factors: Sequence[GramFactor]) -> GramFactor:
        """Combine the `factors` of disjoint row blocks.

        Their R factors are stacked, with one more row per block for its difference from the mean.
        """
        if len(factors) == 1:
            return factors[0]
        weight_sums = np.array([factor.weight_sum for factor in factors])
        means = np.array([factor.mean for factor in factors])
        mean = weight_sums @ means / weight_sums.sum()
        between_blocks = (means - mean) * np.sqrt(weight_sums)[:, None]
        stacked = np.vstack([*(factor.r_factor for factor in factors), between_blocks])
        return cls(
            row_count=sum(factor.row_count for factor in factors),
            weight_sum=weight_sums.sum(),
            log_weight_sum=sum(factor.log_weight_sum for factor in factors),
            mean=mean,
            r_factor=_compress_rows(stacked),
        )

    def select(self, columns: Sequence[int]) -> GramFactor:
        """Return the statistics of `columns` only, in that order."""
        return replace(self, mean=self.mean[columns], r_factor=self.r_factor[:, columns])

    def build_uncentered_factor(self) -> np.ndarray:
        """Return a Gram factor of the uncentered matrix `[1 matrix]`."""
        factor = np.zeros((len(self.r_factor) + 1, len(self.mean) + 1), order="F")
        factor[0] = np.sqrt(self.weight_sum) * np.append(1.0, self.mean)
        factor[1:, 1:] = self.r_factor
        return factor

    def compute_standard_deviations(self) -> np.ndarray:
        """Return standard deviations with divisor n, or 0 where the variation is rounding error."""
        deviations = np.sqrt(np.einsum("ij,ij->j", self.r_factor, self.r_factor) / self.weight_sum)
        return np.where(deviations > _MIN_RELATIVE_DEVIATION * np.abs(self.mean), deviations, 0.0)

    def compute_rss(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the RSS of the last column for each row of `coefficients` (intercept first).

        It is the residuals' sum of squares about their mean, plus the contribution of that mean.
        """
        active_columns = np.flatnonzero(coefficients[:, 1:].any(axis=0))
        slopes = coefficients[:, 1 + active_columns]
        centered = slopes @ self.r_factor[:, active_columns].T - self.r_factor[:, -1]
        bias = coefficients[:, 0] + slopes @ self.mean[active_columns] - self.mean[-1]
        return np.einsum("ij,ij->i", centered, centered) + self.weight_sum * bias**2
