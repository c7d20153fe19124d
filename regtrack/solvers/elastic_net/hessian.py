"""The Hessian of half a GLM's mean deviance in the standardized slopes.

The intercept is profiled out, by centering the columns at their means under the working weights.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..glm.blocks import BlockedDesignMatrix, EncodedBlock
from .active_set import solve_shifted
from .gaussian import MIN_RELATIVE_EIGENVALUE

type WeightFunction = Callable[[EncodedBlock], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Hessian:
    """The Hessian as a dense matrix, `gram`."""

    weight_sum: float  # of the working weights: the second derivative in the intercept
    means: np.ndarray  # the weighted column means, or zeros without an intercept
    gram: np.ndarray

    @classmethod
    def from_design_matrix(
        cls,
        design_matrix: BlockedDesignMatrix,
        compute_weights: WeightFunction,
        scale: np.ndarray,
        has_intercept: bool,
    ) -> Hessian:
        """Compute the Hessian. Column 0 is the ones, and `scale` standardizes the other columns."""
        [gram] = design_matrix.sum_blocks(
            lambda block: (block.x.compute_gram(compute_weights(block)),)
        )
        weight_sum = gram[0, 0]
        means = gram[0, 1:] / scale / weight_sum * has_intercept
        centered_gram = gram[1:, 1:] / np.outer(scale, scale) - weight_sum * np.outer(means, means)
        return cls(weight_sum=weight_sum, means=means, gram=centered_gram)

    def multiply(self, slopes: np.ndarray) -> np.ndarray:
        """Return the product of the Hessian and `slopes`."""
        return self.gram @ slopes

    def solve_ridge(self, xy: np.ndarray, l2: float) -> np.ndarray:
        """Return (H + `l2` I)⁻¹ `xy`."""
        return solve_shifted(self.gram.copy(), xy, l2) if len(xy) else xy

    def compute_eigenvalues(self, column_mask: np.ndarray) -> np.ndarray:
        """Return the eigenvalues of the submatrix that `column_mask` selects."""
        return np.linalg.eigvalsh(self.gram[np.ix_(column_mask, column_mask)]).clip(0)


@dataclass(frozen=True, kw_only=True)
class EigendecomposedHessian(Hessian):
    """The Hessian as an eigendecomposition, for ridge regression with more columns than rows.

    `gram` is the Hessian in the basis of `eigenvectors`: the vector of its nonzero eigenvalues.
    """

    eigenvectors: np.ndarray  # one per row

    @classmethod
    def from_design_matrix(
        cls,
        design_matrix: BlockedDesignMatrix,
        compute_weights: WeightFunction,
        scale: np.ndarray,
        has_intercept: bool,
    ) -> Hessian:
        """Compute the eigendecomposition from the smaller, rows x rows, Gram matrix."""
        x, weights = design_matrix.concatenate_blocks(
            lambda block: (block.x.to_dense()[:, 1:] / scale, compute_weights(block))
        )
        means = weights @ x / weights.sum() * has_intercept
        factor = (x - means) * np.sqrt(weights)[:, None]
        eigenvalues, left_vectors = np.linalg.eigh(factor @ factor.T)
        is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
        eigenvalues = eigenvalues[is_nonzero]
        return cls(
            weight_sum=weights.sum(),
            means=means,
            gram=eigenvalues,
            eigenvectors=(left_vectors[:, is_nonzero] / eigenvalues**0.5).T @ factor,
        )

    def multiply(self, slopes: np.ndarray) -> np.ndarray:
        """Return the product of the Hessian and `slopes`."""
        return self.gram * (self.eigenvectors @ slopes) @ self.eigenvectors

    def solve_ridge(self, xy: np.ndarray, l2: float) -> np.ndarray:
        """Return (H + `l2` I)⁻¹ `xy`, within the span of `eigenvectors`."""
        return self.eigenvectors @ xy / (self.gram + l2) @ self.eigenvectors

    def compute_eigenvalues(self, column_mask: np.ndarray) -> np.ndarray:
        """Return all nonzero eigenvalues, since every column is active in ridge regression."""
        return self.gram
