"""Penalized GLMs, with smoothing parameters selected by Laplace-approximate REML.

Each iteration approximates the deviance by a quadratic at the current coefficients, selects the
smoothing parameters for that quadratic, and takes a penalized Newton step. A least-squares deviance
is quadratic, so it takes one pass. Otherwise the working weights depend on the coefficients, and
the criterion includes that derivative. The iterations therefore converge to the solution of mgcv's
`gam` (outer iteration), and not to that of its `bam` (performance iteration).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...errors import DataError
from ..families import Family
from ..glm.blocks import BlockedDesignMatrix, EncodedBlock
from ..glm.newton import (
    MAX_HALVINGS,
    MAX_ITERATIONS,
    NullModel,
    compute_initial_beta,
    is_diverging,
    make_convergence_error,
    make_initialization_error,
)
from ..glm.theta import estimate_theta
from ..linear.least_squares import find_independent_columns
from .reml import PenalizedFit, QuadraticDeviance, REMLCriterion

# The squared length of a step, in standard errors, below which the fit has converged. A judgement.
_CONVERGENCE_TOLERANCE = 1e-5
# The trust radius of a log λ in one iteration, and the iteration after which it halves every two
# iterations. Both are judgements.
_TRUST_RADIUS = 2.0
_MAX_UNDAMPED_ITERATIONS = 30
# The bounds of a log λ, relative to its initial value. A judgement.
_LOG_LAMBDA_BOUNDS = np.array([[-18.0], [28.0]])
# The rows, and the information, per column above which the derivative of the working weights is
# negligible. An empirical choice.
_LARGE_SAMPLE_ROWS_PER_COLUMN = 300
# The step in the linear predictor for a forward difference of the weights. A judgement.
_FINITE_DIFFERENCE_STEP = 1e-5


class Basis(NamedTuple):
    """A reparameterization of the coefficients in which every penalty is diagonal.

    The design's coefficients are `transform` times the leading coefficients of this basis,
    followed by the remaining ones unchanged. Those belong to a random intercept.
    """

    transform: np.ndarray
    penalties: np.ndarray  # one row per λ

    @property
    def is_unpenalized(self) -> np.ndarray:
        """A mask of the coefficients that no penalty applies to."""
        return self.penalties.sum(axis=0) == 0

    def to_design_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert `coefficients`, or a covariance factor, from this basis to the design's."""
        dense, random = np.split(coefficients, [self.transform.shape[1]])
        return np.concatenate([self.transform @ dense, random])

    def transform_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Convert a `gradient` from the design's coefficients to this basis."""
        dense, random = np.split(gradient, [len(self.transform)])
        return np.append(dense @ self.transform, random)


@dataclass(frozen=True, kw_only=True)
class GAMSolution:
    """The result of `fit_gam`.

    `is_estimable` and `edf` are indexed by the columns of the `Basis`, and the coefficient arrays
    by the columns of the design.
    """

    family: Family
    beta: np.ndarray
    covariance_factor: np.ndarray  # of the unscaled covariance, without `extra_diagonal`
    extra_diagonal: np.ndarray  # added to the diagonal of the last random intercept's block
    is_estimable: np.ndarray
    edf: np.ndarray  # effective degrees of freedom
    lambdas: np.ndarray
    iterations: int
    diverging: np.ndarray  # as in `GLMSolution`


def fit_gam(
    design_matrix: BlockedDesignMatrix,
    family: Family,
    null_model: NullModel,
    basis: Basis,
    row_count: int,
) -> GAMSolution:
    """Estimate the coefficients and the smoothing parameters, starting from `null_model`."""
    solver = _GAMSolver(design_matrix, family, basis, row_count)
    beta = np.zeros(basis.penalties.shape[1])
    if null_model.has_intercept:
        beta[0] = null_model.constant
    elif not family.is_least_squares:
        dense_count = len(basis.transform)
        is_dense = np.arange(len(basis.to_design_coefficients(beta))) < dense_count
        dense_matrix = design_matrix.select_columns(is_dense)
        design_beta = compute_initial_beta(dense_matrix, null_model, dense_count)
        beta[: basis.transform.shape[1]] = np.linalg.lstsq(basis.transform, design_beta)[0]
    quadratic = solver.compute_quadratic(beta)
    if not np.isfinite(quadratic.deviance):
        raise make_initialization_error(family)
    is_estimable = _find_estimable_columns(quadratic, basis.is_unpenalized)
    if not is_estimable.all():
        dense_mask = is_estimable[: len(quadratic.dense_block)]
        solver.basis = Basis(basis.transform[:, dense_mask], basis.penalties[:, is_estimable])
        if beta[~is_estimable].any():
            quadratic = solver.compute_quadratic(beta[is_estimable])
        else:
            quadratic = replace(
                quadratic,
                beta=beta[is_estimable],
                gradient=quadratic.gradient[is_estimable],
                dense_block=quadratic.dense_block[np.ix_(dense_mask, dense_mask)],
                cross_block=quadratic.cross_block[:, dense_mask],
            )
    return solver.solve(quadratic, is_estimable)


def _find_estimable_columns(quadratic: QuadraticDeviance, is_unpenalized: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that are not aliased. A penalized column is never aliased."""
    columns = np.flatnonzero(is_unpenalized)
    gram = quadratic.dense_block[np.ix_(columns, columns)]
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    eigenvalues, eigenvectors = np.linalg.eigh(gram / norms / norms[:, None])
    factor = (eigenvectors * np.sqrt(eigenvalues.clip(0))).T
    # A Gram matrix has half the precision, so the tolerance is 100 times that of least squares.
    independent, _ = find_independent_columns(factor, np.full(len(columns), 100.0))
    is_estimable = ~is_unpenalized
    is_estimable[columns[independent]] = True
    return is_estimable


class _GAMSolver:
    """The iteration over the coefficients, the smoothing parameters and an unknown theta."""

    def __init__(
        self, design_matrix: BlockedDesignMatrix, family: Family, basis: Basis, row_count: int
    ) -> None:
        self.design_matrix = design_matrix
        self.family = family
        self.basis = basis
        self.row_count = row_count
        self.estimates_theta = family.needs_shape
        self.effective_row_count = float(row_count)

    def compute_quadratic(self, beta: np.ndarray, observed: bool = True) -> QuadraticDeviance:
        """Approximate the deviance at `beta`, with the `observed` or the expected information."""
        family = self.family
        transform = self.basis.transform
        design_beta = self.basis.to_design_coefficients(beta)
        dense_count = len(transform)

        def evaluate_block(block: EncodedBlock) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
            x = block.x
            terms = block.evaluate_likelihood(family, x.multiply(design_beta), observed)
            with np.errstate(all="ignore"):
                diagonal = np.zeros(0)
                if x.column_count > dense_count:
                    diagonal = x.compute_column_sums(terms.information)[dense_count:]
                gram = x.compute_gram(terms.information, dense_count)
                return terms.deviance.sum(), x.compute_column_sums(terms.score), gram, diagonal

        deviance, gradient, gram, diagonal = self.design_matrix.sum_blocks(evaluate_block)
        with np.errstate(all="ignore"):
            gram = gram @ transform
            return QuadraticDeviance(
                beta=beta,
                deviance=deviance,
                gradient=self.basis.transform_gradient(gradient),
                dense_block=transform.T @ gram[:dense_count],
                cross_block=gram[dense_count:],
                diagonal_block=diagonal,
            )

    def solve(self, quadratic: QuadraticDeviance, is_estimable: np.ndarray) -> GAMSolution:
        """Iterate from `quadratic` until the coefficients and smoothing parameters converge."""
        penalties = self.basis.penalties
        unpenalized_count = int(self.basis.is_unpenalized.sum())
        if unpenalized_count >= self.row_count:
            raise DataError(
                f"The GAM has {unpenalized_count:,} unpenalized columns, and only "
                f"{self.row_count:,} rows (n_samples={self.row_count}). Use fewer terms, or Lasso."
            )
        criterion = REMLCriterion(
            quadratic=quadratic,
            penalties=penalties,
            residual_df=None,
            log_determinant_gradient=np.zeros(len(quadratic.beta)),
        )
        log_lambdas = criterion.compute_initial_log_lambdas()
        lower, upper = log_lambdas + _LOG_LAMBDA_BOUNDS
        is_least_squares = self.family.is_least_squares
        is_near_optimum = False
        for iteration in range(1, MAX_ITERATIONS + 1):
            residual_df = None
            if not self.family.has_fixed_dispersion:
                residual_df = max(self.effective_row_count - unpenalized_count, 1.0)
            criterion = replace(criterion, quadratic=quadratic, residual_df=residual_df)
            previous_log_lambdas = log_lambdas
            if is_least_squares:
                log_lambdas = criterion.minimize(log_lambdas, lower, upper)
            elif is_near_optimum:  # the quadratic is valid only near the current coefficients
                radius = _TRUST_RADIUS * 0.5 ** (max(iteration - _MAX_UNDAMPED_ITERATIONS, 0) / 2)
                trust_region = np.clip([log_lambdas - radius, log_lambdas + radius], lower, upper)
                log_lambdas = criterion.minimize(log_lambdas, *trust_region)
            fit = PenalizedFit(quadratic, np.exp(log_lambdas) @ penalties)
            dispersion = criterion.get_clipped_deviance(fit) / residual_df if residual_df else 1.0
            decrement = fit.gain / dispersion
            has_converged = (
                is_near_optimum
                and decrement < _CONVERGENCE_TOLERANCE
                and (log_lambdas > previous_log_lambdas - 1).all()
            )
            if is_least_squares or has_converged:
                return self._build_solution(fit, is_estimable, np.exp(log_lambdas), iteration)
            quadratic = self._search_line(quadratic, fit)
            is_near_optimum = decrement < max(self.row_count / 100, 1)
            if is_near_optimum:
                gradient = self._update_criterion_terms(quadratic, fit.penalty, dispersion)
                criterion = replace(criterion, log_determinant_gradient=gradient)
                if self.estimates_theta:
                    quadratic = self.compute_quadratic(quadratic.beta)
        raise make_convergence_error(self.family)

    def _search_line(self, quadratic: QuadraticDeviance, fit: PenalizedFit) -> QuadraticDeviance:
        """Halve `fit.step` until it does not increase the penalized deviance, and take it."""
        step = fit.step
        max_deviance = (quadratic.deviance + fit.penalty @ quadratic.beta**2) * (1 + 1e-10)
        for _ in range(MAX_HALVINGS):
            candidate = self.compute_quadratic(quadratic.beta + step)
            if candidate.deviance + fit.penalty @ candidate.beta**2 <= max_deviance:
                return candidate
            step = step / 2
        raise make_convergence_error(self.family)

    def _update_criterion_terms(
        self, quadratic: QuadraticDeviance, penalty: np.ndarray, dispersion: float
    ) -> np.ndarray:
        """Re-estimate theta and `effective_row_count`, and return the gradient of log |H|."""
        fit = PenalizedFit(quadratic, penalty)
        family = self.family
        basis = self.basis
        if not family.has_fixed_dispersion:
            [self.effective_row_count] = self.design_matrix.sum_blocks(
                lambda block: (
                    family.compute_effective_row_count(block.y, block.weights, dispersion),
                )
            )
        beta = basis.to_design_coefficients(quadratic.beta)
        covariance_factor = basis.to_design_coefficients(fit.covariance_factor)
        extra_diagonal = basis.to_design_coefficients(fit.extra_diagonal)
        sample_size = min(quadratic.gram_diagonal.max() / dispersion, self.row_count)
        is_large_sample = sample_size > _LARGE_SAMPLE_ROWS_PER_COLUMN * len(beta)
        if is_large_sample and not self.estimates_theta:
            return np.zeros(len(fit.beta))

        def evaluate_block(block: EncodedBlock) -> tuple[np.ndarray, ...]:
            linear_predictor = block.x.multiply(beta)
            variance = np.zeros(len(block.y))  # of each row's linear predictor, unscaled
            if not is_large_sample:
                whitened = block.x.multiply(covariance_factor)
                extra_variance = block.x.multiply(extra_diagonal)
                variance = np.einsum("ij,ij->i", whitened, whitened) + extra_variance
            terms = block.evaluate_likelihood(family, linear_predictor, observed=True)
            eta_scale = 1.0 if family.allows_separation else np.abs(terms.eta) + 1e-9
            step = _FINITE_DIFFERENCE_STEP * eta_scale
            shifted = block.evaluate_likelihood(family, linear_predictor + step, observed=True)
            weight_derivative = (shifted.information - terms.information) / step
            gradient = block.x.compute_column_sums(variance * weight_derivative)
            return gradient[None], block.y, block.weights, terms.mean, variance * terms.information

        gradients, y, weights, mean, leverage = self.design_matrix.concatenate_blocks(
            evaluate_block
        )
        if self.estimates_theta:
            theta = estimate_theta(y, weights, mean, family.shape, leverage)
            self.family = replace(family, shape=theta)
        return basis.transform_gradient(gradients.sum(axis=0))

    def _build_solution(
        self, fit: PenalizedFit, is_estimable: np.ndarray, lambdas: np.ndarray, iterations: int
    ) -> GAMSolution:
        """Return the converged `fit`, with a covariance from the expected information."""
        family = self.family
        basis = self.basis
        beta = fit.beta
        step = basis.to_design_coefficients(fit.step)
        is_separated = family.allows_separation and is_diverging(self.design_matrix, step)
        if family.link_name != family.canonical_link:
            fit = PenalizedFit(self.compute_quadratic(beta, observed=False), fit.penalty)
        edf = np.zeros(len(is_estimable))
        edf[is_estimable] = 1 - fit.variances * fit.penalty
        return GAMSolution(
            family=family,
            beta=basis.to_design_coefficients(beta),
            covariance_factor=basis.to_design_coefficients(fit.covariance_factor),
            extra_diagonal=fit.extra_diagonal[basis.transform.shape[1] :],
            is_estimable=is_estimable,
            edf=edf,
            lambdas=lambdas,
            iterations=iterations,
            diverging=step * is_separated,
        )
