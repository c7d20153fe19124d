"""Smoothing parameters by restricted maximum likelihood (REML), for a quadratic deviance.

With diagonal penalties D = Σ λ_j d_j, H = X'WX + D and the penalized deviance P, it minimizes

    P / 2φ + (log |H| - log |D|₊) / 2

over log λ by Newton's method (Wood, 2011). An unknown dispersion φ is profiled out. The rows enter
only through X'WX. The last columns may belong to a random intercept, whose block of H is diagonal.
That block is eliminated by a Schur complement, and is never formed as a matrix.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import lapack

from ...errors import DataError

# Limits on the Newton iterations, the halvings of one step, and the length of a step in log λ along
# one eigenvector of the Hessian. All are judgements.
_MAX_ITERATIONS = 100
_MAX_HALVINGS = 12
_MAX_STEP_LENGTH = 2.0
# A smaller derivative of the criterion is rounding error. A judgement.
_MIN_GRADIENT = 1e-8
# The derivative below which a log λ has converged. A judgement: for a large λ, the derivative is
# about half of the degrees of freedom that the penalty has yet to remove.
_GRADIENT_TOLERANCE = 2e-4


@dataclass(frozen=True, kw_only=True)
class QuadraticDeviance:
    """The second-order approximation of a deviance at `beta`.

    X'WX is [[dense_block, cross_block'], [cross_block, diag(diagonal_block)]].
    """

    beta: np.ndarray
    deviance: float
    gradient: np.ndarray  # of minus half the deviance
    dense_block: np.ndarray
    cross_block: np.ndarray
    diagonal_block: np.ndarray

    @property
    def gram_diagonal(self) -> np.ndarray:
        """The diagonal of X'WX."""
        return np.append(self.dense_block.diagonal(), self.diagonal_block)


class PenalizedFit:
    """The minimum of a `QuadraticDeviance` plus β'Dβ, where `penalty` is the diagonal of D.

    H⁻¹ is `covariance_factor @ covariance_factor.T`, plus `extra_diagonal` on its diagonal.
    `deviance` includes the penalty, and `gain` is its decrease over `step`.
    """

    def __init__(self, quadratic: QuadraticDeviance, penalty: np.ndarray) -> None:
        dense_count = len(quadratic.dense_block)
        self.penalty = penalty
        self._dense_count = dense_count
        diagonal = quadratic.diagonal_block + penalty[dense_count:]
        self.extra_diagonal = np.append(np.zeros(dense_count), 1 / diagonal)
        self._multipliers = quadratic.cross_block / diagonal[:, None]
        schur_complement = quadratic.dense_block - quadratic.cross_block.T @ self._multipliers
        # The jitter keeps the matrix positive definite if a tiny penalty is lost to rounding.
        jitter = 1e-13 * quadratic.dense_block.diagonal()
        schur_complement[np.diag_indices(dense_count)] += penalty[:dense_count] + jitter
        self._cholesky_factor, error_code = (
            lapack.dpotrf(schur_complement) if dense_count else (schur_complement, 0)
        )
        pivots = self._cholesky_factor.diagonal()
        if error_code or not np.isfinite(pivots).all():
            raise DataError(
                "The GAM's penalized normal equations cannot be solved. "
                "Check the data for extreme values."
            )
        self.log_determinant = 2 * np.log(pivots).sum() + np.log(diagonal).sum()
        gradient = quadratic.gradient - penalty * quadratic.beta
        self.step = self.solve(gradient)
        self.beta = quadratic.beta + self.step
        self.gain = float(self.step @ gradient)
        self.deviance = quadratic.deviance + float(penalty @ quadratic.beta**2) - self.gain

    def solve(self, right_side: np.ndarray) -> np.ndarray:
        """Return H⁻¹ `right_side`, for a vector or for each row of a matrix."""
        dense_count = self._dense_count
        random_side = right_side[..., dense_count:]
        dense_solution = right_side[..., :dense_count] - random_side @ self._multipliers
        if dense_count:
            dense_solution = lapack.dpotrs(self._cholesky_factor, dense_solution.T)[0].T
        random_solution = (
            random_side * self.extra_diagonal[dense_count:] - dense_solution @ self._multipliers.T
        )
        return np.concatenate([dense_solution, random_solution], -1)

    @cached_property
    def covariance_factor(self) -> np.ndarray:
        """A factor of H⁻¹ without `extra_diagonal`."""
        factor = self._cholesky_factor
        inverse = lapack.dtrtri(factor)[0] if self._dense_count else factor
        return np.vstack([inverse, -self._multipliers @ inverse])

    @cached_property
    def variances(self) -> np.ndarray:
        """The diagonal of H⁻¹."""
        factor = self.covariance_factor
        return np.einsum("ij,ij->i", factor, factor) + self.extra_diagonal

    def compute_traces(self, diagonals: np.ndarray) -> np.ndarray:
        """Return tr(H⁻¹ A H⁻¹ B) for each pair A, B of diagonal matrices, given as rows."""
        dense_count = self._dense_count
        dense_factor = self.covariance_factor[:dense_count]
        random_factor = self.covariance_factor[dense_count:]
        dense_diagonals = diagonals[:, :dense_count]
        traces = dense_diagonals @ (dense_factor @ dense_factor.T) ** 2 @ dense_diagonals.T
        if len(random_factor):
            random_penalties = diagonals[:, dense_count]  # the same for all of its columns
            random_gram = random_factor.T @ random_factor
            extra = self.extra_diagonal[dense_count:]
            cross_squares = np.einsum("ij,ij->i", dense_factor @ random_gram, dense_factor)
            cross_term = np.outer(dense_diagonals @ cross_squares, random_penalties)
            variances = self.variances[dense_count:]
            random_squares = np.sum(random_gram**2) + extra @ (2 * variances - extra)
            random_term = random_squares * np.outer(random_penalties, random_penalties)
            traces += cross_term + cross_term.T + random_term
        return traces


@dataclass(frozen=True, kw_only=True)
class REMLCriterion:
    """The REML criterion as a function of the log smoothing parameters."""

    quadratic: QuadraticDeviance
    penalties: np.ndarray  # one row per λ
    # The rows minus the unpenalized columns, or None if the dispersion is fixed at 1.
    residual_df: float | None
    # The gradient of log |H| in the coefficients, through the working weights; 0 for least squares.
    log_determinant_gradient: np.ndarray

    def compute_initial_log_lambdas(self) -> np.ndarray:
        """Return log λs that make each penalty comparable to the diagonal of X'WX, as in mgcv."""
        diagonal = self.quadratic.gram_diagonal
        diagonal = np.maximum(diagonal, 1e-10 * diagonal.max(initial=0))
        return np.array(
            [np.log(diagonal[penalty > 0].sum() / penalty.sum()) for penalty in self.penalties]
        )

    def minimize(self, start: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Return the optimal log λs between `lower` and `upper`, by projected Newton steps."""
        log_lambdas = start
        fit, value = self._evaluate(log_lambdas)
        for _ in range(_MAX_ITERATIONS):
            gradient, hessian = self._compute_derivatives(log_lambdas, fit)
            is_at_bound = np.where(gradient > 0, log_lambdas <= lower, log_lambdas >= upper)
            # A step can overshoot onto the plateau where λ is too large to affect the fit. The
            # gradient there is small, although the criterion is not at a minimum.
            is_on_plateau = (gradient > _MIN_GRADIENT) & (hessian.diagonal() < 0)
            is_free = ~is_at_bound & (is_on_plateau | (np.abs(gradient) > _GRADIENT_TOLERANCE / 10))
            is_unconverged = is_on_plateau | (np.abs(gradient) > _GRADIENT_TOLERANCE)
            if not (is_free & is_unconverged).any():
                break
            eigenvalues, eigenvectors = np.linalg.eigh(hessian[np.ix_(is_free, is_free)])
            lengths = gradient[is_free] @ eigenvectors / np.maximum(np.abs(eigenvalues), 1e-9)
            step = np.zeros(len(log_lambdas))
            step[is_free] = -eigenvectors @ np.clip(lengths, -_MAX_STEP_LENGTH, _MAX_STEP_LENGTH)
            for _ in range(_MAX_HALVINGS):
                candidate = np.clip(log_lambdas + step, lower, upper)
                candidate_fit, candidate_value = self._evaluate(candidate)
                if candidate_value < value:
                    break
                step /= 2
            else:
                break
            log_lambdas = candidate
            fit = candidate_fit
            value = candidate_value
        return log_lambdas

    def get_clipped_deviance(self, fit: PenalizedFit) -> float:
        """Return the penalized deviance, raised to the rounding error of an exact fit."""
        return max(fit.deviance, 1e-13 * self.quadratic.deviance, 1e-300)

    def _evaluate(self, log_lambdas: np.ndarray) -> tuple[PenalizedFit, float]:
        """Return the fit at `log_lambdas`, and the value of the criterion."""
        fit = PenalizedFit(self.quadratic, np.exp(log_lambdas) @ self.penalties)
        if self.residual_df is None:
            deviance_term = fit.deviance
        else:
            deviance_term = self.residual_df * np.log(self.get_clipped_deviance(fit))
        determinant_term = fit.log_determinant - np.log(fit.penalty[fit.penalty > 0]).sum()
        weight_term = self.log_determinant_gradient @ fit.step
        return fit, float(deviance_term + determinant_term + weight_term) / 2

    def _compute_derivatives(
        self, log_lambdas: np.ndarray, fit: PenalizedFit
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the Hessian of the criterion in `log_lambdas`."""
        scaled_penalties = np.exp(log_lambdas)[:, None] * self.penalties
        penalty_gradients = scaled_penalties * fit.beta
        shrinkage_rates = fit.solve(penalty_gradients)  # -dβ / d(log λ), one row per λ
        gradient = penalty_gradients @ fit.beta
        hessian = np.diag(gradient) - 2 * penalty_gradients @ shrinkage_rates.T
        if self.residual_df is not None:
            deviance = self.get_clipped_deviance(fit)
            log_gradient = gradient / deviance
            gradient = self.residual_df * log_gradient
            hessian = self.residual_df * (hessian / deviance - np.outer(log_gradient, log_gradient))
        fractions = scaled_penalties / np.where(fit.penalty > 0, fit.penalty, 1)
        determinant_gradient = scaled_penalties @ fit.variances - fractions.sum(axis=1)
        traces = fit.compute_traces(scaled_penalties)
        hessian += np.diag(determinant_gradient) - traces + fractions @ fractions.T
        weight_gradient = shrinkage_rates @ self.log_determinant_gradient
        return (gradient + determinant_gradient - weight_gradient) / 2, hessian / 2
