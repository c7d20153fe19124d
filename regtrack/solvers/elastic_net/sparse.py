"""The least-squares elastic net on a sparse Gram matrix, for factors with many levels.

Centering would make the Gram matrix dense, so it is applied implicitly, as a rank-one correction.
`sparse_kernels` minimizes the objective by coordinate descent and conjugate gradients.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import block_array, csr_array, diags_array

from ...errors import DataError
from ..linear.block_matrix import compute_standard_deviations
from .gaussian import PathProblem
from .sparse_arrays import SparseQuadraticForm
lazy from .sparse_kernels import solve_sparse_path

# Values of λ per kernel call, which bounds the work that early stopping discards. A judgement.
_LAMBDAS_PER_CALL = 10
# Upper bound on the change in a standardized coefficient at convergence: in a final fit, and in a
# cross-validation fold. Empirical choices.
FINAL_TOLERANCE = 1e-10
FOLD_TOLERANCE = 1e-8


@dataclass(frozen=True)
class SparseGram:
    """The weighted Gram matrix of `[1 X y]`, after subtracting `center` from each row."""

    row_count: int
    gram: csr_array
    center: np.ndarray

    @classmethod
    def merge(cls, blocks: Sequence[SparseGram]) -> SparseGram:
        """Combine the Gram matrices of disjoint row `blocks` that have the same `center`."""
        gram = sum((block.gram for block in blocks[1:]), blocks[0].gram)
        return cls(sum(block.row_count for block in blocks), gram, blocks[0].center)

    @property
    def weight_sum(self) -> float:
        """The sum of the sample weights."""
        return float(self.gram[0, 0])

    def compute_rss(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the RSS of the last column for each row of `coefficients` (intercept first)."""
        augmented = np.vstack([coefficients.T, -np.ones(len(coefficients))])
        augmented[0] += self.center @ augmented
        return np.einsum("ij,ij->j", augmented, self.gram @ augmented).clip(0)


class SparseProblem(PathProblem):
    """The elastic-net problem on a `SparseGram`.

    `disjoint_columns` are columns of X with at most one nonzero value per row, such as the
    indicators of the largest factor.
    """

    def __init__(
        self,
        sparse_gram: SparseGram,
        l1_ratio: float,
        intercept: bool,
        disjoint_columns: range,
        tolerance: float,
    ) -> None:
        self.l1_ratio = l1_ratio
        self.row_count = sparse_gram.row_count
        self.tolerance = tolerance
        moments = sparse_gram.gram / sparse_gram.weight_sum
        means = moments[[0]].toarray()[0, 1:]
        mean_squares = moments.diagonal()[1:]
        deviations = compute_standard_deviations(1.0, means, mean_squares)
        means = means * intercept
        self.mean = means + sparse_gram.center[1:]
        columns = np.flatnonzero(deviations[:-1])
        self.nonconstant_columns = columns
        self.scale = deviations[columns]
        y_scale = deviations[-1] if intercept else np.sqrt(mean_squares[-1])
        self.y_scale = y_scale or 1.0
        y_covariances = moments[[-1]].toarray()[0, 1:] - means * means[-1]
        self.xy = y_covariances[columns] / (self.scale * self.y_scale)
        self.is_disjoint = (disjoint_columns.start <= columns) & (columns < disjoint_columns.stop)

        gram = moments[1 + columns][:, 1 + columns]
        gram.data /= self.scale.repeat(np.diff(gram.indptr)) * self.scale[gram.indices]
        self.gram = gram  # scaled, but not centered
        scaled_means = means[columns] / self.scale
        self.form = SparseQuadraticForm(
            indptr=gram.indptr.astype(np.uint32),
            indices=gram.indices.astype(np.uint32),
            values=gram.data,
            means=scaled_means,
            xy=self.xy,
            diagonal=gram.diagonal() - scaled_means**2,
        )

    def _iterate_solutions(self, beta: np.ndarray, penalties: np.ndarray) -> Iterator[np.ndarray]:
        betas = np.array([beta, beta])
        workspace = np.empty((5, len(beta)))
        for start in range(0, len(penalties), _LAMBDAS_PER_CALL):
            batch = penalties[start : start + _LAMBDAS_PER_CALL]
            betas = np.vstack([betas[-2:], np.empty((len(batch), len(beta)))])
            l1_penalties = batch * self.l1_ratio
            l2_penalties = batch * (1 - self.l1_ratio)
            has_converged = solve_sparse_path(
                self.form, betas, l1_penalties, l2_penalties, self.tolerance, workspace
            )
            if not has_converged:
                raise DataError(
                    "The elastic net did not converge, because some columns are nearly collinear. "
                    "Remove those columns, or pass larger lambdas."
                )
            yield from betas[2:]

    def _compute_r2(self, beta: np.ndarray) -> float:
        return float(beta @ (2 * self.xy - self.gram @ beta) + (self.form.means @ beta) ** 2)

    def _compute_ridge_df(self, is_active: np.ndarray, l2: float) -> float:
        """Return the active column count minus l2 tr((A + l2 I)⁻¹), for the centered Gram matrix A.

        The uncentered matrix is bordered by the intercept's column, the means. The block of the
        disjoint columns is diagonal, so it is eliminated by a Schur complement.
        """
        means = csr_array(self.form.means[is_active][:, None])
        active_count = means.shape[0]
        shifted = self.gram[is_active][:, is_active] + l2 * diags_array(np.ones(active_count))
        bordered = block_array([[shifted, means], [means.T, csr_array([[1.0]])]], format="csr")
        is_disjoint = np.append(self.is_disjoint[is_active], False)
        diagonal = bordered.diagonal()[is_disjoint]
        cross_block = bordered[is_disjoint][:, ~is_disjoint]
        multipliers = diags_array(1 / diagonal) @ cross_block
        schur_complement = bordered[~is_disjoint][:, ~is_disjoint] - cross_block.T @ multipliers
        inverse = np.linalg.inv(schur_complement.toarray())
        correction = (multipliers.T @ multipliers).multiply(inverse).sum()
        disjoint_trace = (1 / diagonal).sum() + correction
        return float(active_count - l2 * (disjoint_trace + inverse.diagonal()[:-1].sum()))
