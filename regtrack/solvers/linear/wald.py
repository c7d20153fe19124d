"""Wald tests of linear hypotheses about a fit's coefficients."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr, solve_triangular

from .gram_factor import compute_r_factor

# A contrast whose standard error is below this fraction of its classical one has no variance.
# Factoring a singular covariance leaves rounding errors of about sqrt(eps) = 1.5e-8.
_SINGULAR_TOLERANCE = 1e-6


@dataclass(frozen=True)
class CoefficientEstimates:
    """Coefficients, none of them aliased, with factors S such that S S' is a covariance."""

    coefficients: np.ndarray
    covariance_factor: np.ndarray
    classical_factor: np.ndarray  # has full rank, and is the scale for detecting singularity
    df: float  # of the coefficients' t tests; infinite for z tests

    def compute_wald(self, basis: np.ndarray, origin: np.ndarray | float = 0.0) -> float:
        """Return the chi-square statistic for `coefficients - origin` being in `basis`'s span.

        The columns of `basis` must be independent. The result is NaN if the covariance of the
        restrictions is singular, as it is when they outnumber the clusters minus one.
        """
        coefficient_count, free_count = basis.shape
        if free_count >= coefficient_count:
            return 0.0
        scale = np.linalg.norm(self.classical_factor, axis=1, keepdims=True)
        if not (scale > 0).all():  # the fit is exact, or has no residual degrees of freedom
            return np.nan
        restrictions = (qr(basis / scale)[0][:, free_count:] / scale).T
        # Transform the restrictions so that their classical covariance is the identity.
        whitening = compute_r_factor((restrictions @ self.classical_factor).T)
        restrictions = solve_triangular(whitening, restrictions, trans="T")
        factor = restrictions @ self.covariance_factor
        left_vectors, deviations, _ = np.linalg.svd(factor, full_matrices=False)
        if deviations[-1] < _SINGULAR_TOLERANCE * max(deviations[0], 1.0):
            return np.nan
        scores = left_vectors.T @ (restrictions @ (self.coefficients - origin)) / deviations
        return float(scores @ scores)
