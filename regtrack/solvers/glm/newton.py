"""Maximum likelihood for generalized linear models, by Newton's method with step halving.

Each iteration is one pass over the rows, which computes the deviance, the gradient and the
information matrix X'WX. A step that increases the deviance is halved. Iteration continues until
a step is a millionth of a standard error, which is stricter than R's default.

Convergence is measured by the squared Newton decrement, called `decrement` here: the squared
length of the step in standard errors.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack, solve_triangular

from ...errors import DataError
from ..families import Family, NegativeBinomial
from ..linear.gram_factor import check_no_overflow, compute_r_factor
from ..linear.least_squares import find_independent_columns
from .blocks import BlockedDesignMatrix, EncodedBlock
from .theta import estimate_theta

# Limits on the iterations of a fit and on the halvings of one step. Both are judgements.
MAX_ITERATIONS = 100
MAX_HALVINGS = 40
# The decrement below which the fit has converged: a step of 1e-6 standard errors.
_CONVERGENCE_TOLERANCE = 1e-12
# The decrement below which a lack of progress is attributed to rounding or separation. A judgement.
_STALL_TOLERANCE = 1e-7
# A stalled step indicates separation if it changes a linear predictor by more. A judgement.
DIVERGENCE_STEP_SIZE = 0.05
# Lower bound on the reciprocal condition number of a Cholesky factor, which leaves seven digits.
_MIN_CHOLESKY_RCOND = 2e-5
# Eigenvalues, relative to the largest, that are certainly zero and certainly nonzero. Judgements.
_MAX_ZERO_EIGENVALUE = 1e-13
_MIN_NONZERO_EIGENVALUE = 1e-8


@dataclass(frozen=True, kw_only=True)
class NewtonState:
    """The deviance and its derivatives at the coefficients `beta`."""

    beta: np.ndarray
    deviance: float  # NaN if a mean is outside the family's support
    gradient: np.ndarray  # of minus half the deviance
    information: np.ndarray  # X'WX


@dataclass(frozen=True, kw_only=True)
class GLMSolution:
    """The result of `fit_glm`."""

    family: Family  # with its theta, if that was estimated
    beta: np.ndarray  # 0 for an aliased column
    is_estimable: np.ndarray  # a mask of the columns that are not aliased
    deviance: float
    iterations: int
    r_factor: np.ndarray  # triangular, of the observed information on the estimable columns
    diverging: np.ndarray  # the last step if the optimal coefficients are infinite, or else zeros


def compute_newton_state(
    design_matrix: BlockedDesignMatrix, family: Family, beta: np.ndarray, observed: bool = True
) -> NewtonState:
    """Compute the deviance, the gradient and the `observed` or expected information at `beta`."""

    def evaluate_block(block: EncodedBlock) -> tuple[float, np.ndarray, np.ndarray]:
        terms = block.evaluate_likelihood(family, block.x.multiply(beta), observed)
        with np.errstate(all="ignore"):
            return (
                terms.deviance.sum(),
                block.x.compute_column_sums(terms.score),
                block.x.compute_gram(terms.information),
            )

    deviance, gradient, information = design_matrix.sum_blocks(evaluate_block)
    return NewtonState(beta=beta, deviance=deviance, gradient=gradient, information=information)


def factorize_information(
    design_matrix: BlockedDesignMatrix, family: Family, state: NewtonState, observed: bool = True
) -> np.ndarray:
    """Return R with R'R equal to `state.information`. R need not be triangular.

    Cholesky is used if the matrix is well-conditioned, and an eigendecomposition if its rank is
    deficient but unambiguous. Otherwise another pass computes the QR of the weighted rows.
    """
    norms = np.sqrt(state.information.diagonal())
    check_no_overflow(norms)
    if not norms.size:
        return state.information
    divisors = np.where(norms > 0, norms, 1.0)
    scaled = state.information / divisors / divisors[:, None]
    cholesky_factor, error_code = lapack.dpotrf(scaled)
    if not error_code and lapack.dtrcon(cholesky_factor)[0] > _MIN_CHOLESKY_RCOND:
        return cholesky_factor * norms
    eigenvalues, eigenvectors = np.linalg.eigh(scaled)
    is_zero = eigenvalues < _MAX_ZERO_EIGENVALUE * eigenvalues[-1]
    is_nonzero = eigenvalues > _MIN_NONZERO_EIGENVALUE * eigenvalues[-1]
    if is_zero.any() and (is_zero | is_nonzero).all():
        return (eigenvectors * np.sqrt(np.where(is_zero, 0, eigenvalues))).T * norms
    beta = state.beta

    def factorize_block(block: EncodedBlock) -> np.ndarray:
        terms = block.evaluate_likelihood(family, block.x.multiply(beta), observed)
        return compute_r_factor(block.x.to_dense() * np.sqrt(terms.information)[:, None])

    return compute_r_factor(np.vstack(design_matrix.map_blocks(factorize_block)))


@dataclass(frozen=True, kw_only=True)
class NullModel:
    """The model with no terms, which gives other fits their initial coefficients."""

    family: Family
    has_intercept: bool
    constant: float  # the optimal intercept, even if `has_intercept` is false
    response_mean: float
    mean_deviance: float  # per row, at `constant`; the scale for convergence tolerances

    def compute_deviance(self, design_matrix: BlockedDesignMatrix, family: Family) -> float:
        """Return the null deviance under `family`, whose theta may have been estimated since."""
        null_model = self
        if family != self.family:
            null_model = fit_null_model(design_matrix, family, self.has_intercept)
        constant = null_model.constant * self.has_intercept
        [deviance] = design_matrix.sum_blocks(
            lambda block: (block.evaluate_likelihood(family, constant).deviance.sum(),)
        )
        return float(deviance)


def fit_null_model(
    design_matrix: BlockedDesignMatrix, family: Family, intercept: bool
) -> NullModel:
    """Fit the intercept-only model. Column 0 of `design_matrix` must be the column of ones."""
    has_log_link = family.link_name == "log"

    def sum_block(block: EncodedBlock) -> tuple[float, ...]:
        with np.errstate(over="ignore"):
            offset = np.exp(block.offset) if has_log_link else block.offset
        return len(block.y), block.weights.sum(), block.weights @ block.y, block.weights @ offset

    row_count, weight_sum, response_sum, offset_sum = design_matrix.sum_blocks(sum_block)
    mean = response_sum / weight_sum
    if mean in family.support:
        raise DataError(
            f"The response is always {mean:g}, so no {family.name} model can be fitted."
        )
    with np.errstate(all="ignore"):
        if has_log_link:
            initial_constant = np.log(response_sum / offset_sum)
        else:
            initial_constant = family.link.apply(mean) - offset_sum / weight_sum
    intercept_matrix = design_matrix.transform_blocks(
        lambda block: block.select_columns(np.arange(block.x.column_count) == 0)
    )
    fixed_family = family
    if family.needs_shape:
        fixed_family = replace(family, shape=NegativeBinomial.MAX_THETA)
    state = compute_newton_state(intercept_matrix, fixed_family, np.array([initial_constant]))
    if not np.isfinite(state.deviance):
        raise make_initialization_error(family)
    solver = _NewtonSolver(intercept_matrix, fixed_family, state.deviance / row_count)
    solution = solver.solve(state, state.information**0.5)
    return NullModel(
        family=family,
        has_intercept=intercept,
        constant=float(solution.beta[0]),
        response_mean=mean,
        mean_deviance=solution.deviance / row_count,
    )


def fit_glm(
    design_matrix: BlockedDesignMatrix,
    family: Family,
    null_model: NullModel,
    column_mask: np.ndarray,
    initial_beta: np.ndarray | None = None,
) -> GLMSolution:
    """Fit a GLM on the columns where `column_mask` is true.

    `initial_beta` is a warm start, such as the coefficients of a similar model. If it is None, or
    the fit from it fails, the fit starts from `null_model`.
    """
    selected_matrix = design_matrix.select_columns(column_mask)
    solution = None
    if initial_beta is not None:
        with suppress(DataError):
            solution = _fit_from(selected_matrix, family, null_model, initial_beta[column_mask])
    if solution is None:
        null_beta = compute_initial_beta(selected_matrix, null_model, int(column_mask.sum()))
        solution = _fit_from(selected_matrix, family, null_model, null_beta)
    is_estimable = column_mask.copy()
    is_estimable[column_mask] = solution.is_estimable
    beta, diverging = np.zeros((2, len(column_mask)))
    beta[is_estimable] = solution.beta
    diverging[is_estimable] = solution.diverging
    return replace(solution, beta=beta, is_estimable=is_estimable, diverging=diverging)


def estimate_family_theta(
    design_matrix: BlockedDesignMatrix, family: Family, column_mask: np.ndarray, row_count: int
) -> Family:
    """Return `family` with the theta of a GLM on the columns in `column_mask`.

    With three rows per column or fewer, theta is that of the intercept-only model.
    """
    if column_mask.sum() >= row_count / 3:
        column_mask = np.arange(len(column_mask)) == 0
    null_model = fit_null_model(design_matrix, family, bool(column_mask[0]))
    return fit_glm(design_matrix, family, null_model, column_mask).family


def compute_initial_beta(
    design_matrix: BlockedDesignMatrix, null_model: NullModel, column_count: int
) -> np.ndarray:
    """Return the null model's coefficients or, without an intercept, its least-squares fit."""
    if null_model.has_intercept:
        return np.append(null_model.constant, np.zeros(column_count - 1))
    gram, sums = design_matrix.sum_blocks(
        lambda block: (
            block.x.compute_gram(block.weights),
            block.x.compute_column_sums(block.weights),
        )
    )
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    scaled_beta = np.linalg.lstsq(gram / norms / norms[:, None], sums / norms, rcond=1e-10)[0]
    return null_model.constant * scaled_beta / norms


def _fit_from(
    design_matrix: BlockedDesignMatrix,
    family: Family,
    null_model: NullModel,
    initial_beta: np.ndarray,
) -> GLMSolution:
    """Fit from `initial_beta`. The result has coefficients for the estimable columns only."""
    state = compute_newton_state(design_matrix, family, initial_beta)
    if not np.isfinite(state.deviance):
        raise make_initialization_error(family)
    factor = factorize_information(design_matrix, family, state)
    estimable_columns, r_factor = find_independent_columns(factor, np.linalg.norm(factor, axis=0))
    is_estimable = np.isin(np.arange(len(initial_beta)), estimable_columns)
    r_factor = r_factor[: len(estimable_columns)]
    if not is_estimable.all():
        design_matrix = design_matrix.select_columns(is_estimable)
        # Express the same linear predictor in the estimable columns.
        if initial_beta[~is_estimable].any():
            beta = _solve_cholesky(r_factor, state.information[is_estimable] @ initial_beta)
        else:
            beta = initial_beta[is_estimable]
        state = compute_newton_state(design_matrix, family, beta)
    solution = _NewtonSolver(design_matrix, family, null_model.mean_deviance).solve(state, r_factor)
    return replace(solution, is_estimable=is_estimable)


def compute_covariance_factor(
    design_matrix: BlockedDesignMatrix, solution: GLMSolution
) -> np.ndarray:
    """Return W, with W W' the inverse expected information. An aliased column's row is zero."""
    family = solution.family
    is_estimable = solution.is_estimable
    r_factor = solution.r_factor
    if family.link_name != family.canonical_link:
        estimable_matrix = design_matrix.select_columns(is_estimable)
        beta = solution.beta[is_estimable]
        state = compute_newton_state(estimable_matrix, family, beta, observed=False)
        factor = factorize_information(estimable_matrix, family, state, observed=False)
        r_factor = _ensure_triangular(factor)
    rank = len(r_factor)
    covariance_factor = np.zeros((len(is_estimable), rank))
    if rank:
        inverse = solve_triangular(r_factor, np.eye(rank), check_finite=False)
        covariance_factor[is_estimable] = inverse
    return covariance_factor


def compute_neg2_loglik(
    design_matrix: BlockedDesignMatrix, family: Family, deviance: float
) -> float:
    """Return minus twice the log-likelihood, as in R's AIC, or NaN if `family` has none."""
    if not family.has_likelihood:
        return np.nan
    row_count, weight_sum = _count_rows_and_weight(design_matrix)
    dispersion = family.compute_aic_dispersion(deviance, row_count, weight_sum)
    if dispersion <= 0:
        return -np.inf
    [saturated_loglik] = design_matrix.sum_blocks(
        lambda block: (family.compute_saturated_loglik(block.y, block.weights, dispersion),)
    )
    return float(deviance / dispersion - 2 * saturated_loglik)


def _count_rows_and_weight(design_matrix: BlockedDesignMatrix) -> tuple[int, float]:
    """Return the number of rows and the sum of their weights."""
    return design_matrix.sum_blocks(lambda block: (len(block.y), block.weights.sum()))


def _ensure_triangular(factor: np.ndarray) -> np.ndarray:
    """Return `factor` if it is upper triangular and nonsingular, or else a regularized R factor."""
    if not np.tril(factor, -1).any() and factor.diagonal().all():
        return factor
    # Some weights have vanished, so that some columns differ only by rounding error.
    return compute_r_factor(np.vstack([factor, np.diag(1e-7 * np.linalg.norm(factor, axis=0))]))


def _solve_cholesky(r_factor: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    """Return (R'R)⁻¹ `right_side`, for an upper triangular R."""
    return lapack.dpotrs(r_factor, right_side)[0] if len(r_factor) else right_side


def is_diverging(design_matrix: BlockedDesignMatrix, step: np.ndarray) -> bool:
    """Return whether a stalled `step` would still change some row's linear predictor."""
    changes = design_matrix.map_blocks(lambda block: float(np.abs(block.x.multiply(step)).max()))
    return max(changes) > DIVERGENCE_STEP_SIZE


def make_initialization_error(family: Family) -> DataError:
    """Return the error for initial coefficients whose deviance is not finite."""
    return DataError(
        f"The {family.name} fit cannot start: with link={family.link_name!r}, the response and "
        "offset give initial means outside the family's support. An offset must be on the link "
        "scale."
    )


def make_convergence_error(family: Family) -> DataError:
    """Return the error for a fit that did not converge."""
    safe_link = family.with_safe_link().link_name
    if family.link_name == safe_link:
        hint = "Check the data for extreme values, or use fewer terms."
    else:
        hint = (
            "The optimal means may be on the boundary of the family's support. "
            f"Try link={safe_link!r}."
        )
    return DataError(
        f"The {family.name} fit with the {family.link_name} link did not converge. {hint}"
    )


class _NewtonSolver:
    """Newton's method on full-rank columns, alternating with estimation of an unknown theta."""

    def __init__(
        self, design_matrix: BlockedDesignMatrix, family: Family, null_mean_deviance: float
    ) -> None:
        self.design_matrix = design_matrix
        self.family = family
        self.null_mean_deviance = null_mean_deviance
        self.estimates_theta = family.needs_shape
        self.row_count, self.weight_sum = _count_rows_and_weight(design_matrix)

    def solve(self, state: NewtonState, r_factor: np.ndarray) -> GLMSolution:
        """Iterate from `state`, whose information matrix has the triangular factor `r_factor`."""
        previous_decrement = np.inf
        for iteration in range(1, MAX_ITERATIONS + 1):
            step = _solve_cholesky(r_factor, state.gradient)
            decrement = float(step @ state.gradient) / self._estimate_dispersion(state)
            is_stalled = previous_decrement <= decrement < _STALL_TOLERANCE
            has_converged = decrement < _CONVERGENCE_TOLERANCE or is_stalled
            is_slow = 0.1 * previous_decrement < decrement < _STALL_TOLERANCE
            is_separated = (
                is_slow and self.family.allows_separation and is_diverging(self.design_matrix, step)
            )
            diverging = step * is_separated
            is_done = has_converged or is_separated
            if self.estimates_theta and (is_done or decrement < self.row_count / 100):
                has_theta_changed = self._update_theta(state.beta + step * (not is_separated))
                if has_theta_changed or not is_done:
                    is_done = False
                    state = compute_newton_state(self.design_matrix, self.family, state.beta)
                    r_factor = self._compute_r_factor(state)
                    step = _solve_cholesky(r_factor, state.gradient)
            if is_done:
                return GLMSolution(
                    family=self.family,
                    beta=state.beta + step - diverging,
                    is_estimable=np.ones(len(step), dtype=bool),
                    deviance=state.deviance,
                    iterations=iteration,
                    r_factor=r_factor,
                    diverging=diverging,
                )
            state = self._search_line(state, step)
            previous_decrement = decrement
            r_factor = self._compute_r_factor(state)
        raise make_convergence_error(self.family)

    def _estimate_dispersion(self, state: NewtonState) -> float:
        """Return the positive scale that converts a change in deviance into a decrement."""
        if self.family.has_fixed_dispersion:
            return min(self.weight_sum / self.row_count, max(self.null_mean_deviance, 1e-300))
        return max(state.deviance / self.row_count, 1e-12 * self.null_mean_deviance, 1e-300)

    def _compute_r_factor(self, state: NewtonState) -> np.ndarray:
        return _ensure_triangular(factorize_information(self.design_matrix, self.family, state))

    def _search_line(self, state: NewtonState, step: np.ndarray) -> NewtonState:
        """Halve `step` until it does not increase the deviance, and return the state after it."""
        max_deviance = state.deviance + 1e-11 * self.row_count * self.null_mean_deviance
        for _ in range(MAX_HALVINGS):
            candidate = compute_newton_state(self.design_matrix, self.family, state.beta + step)
            if candidate.deviance <= max_deviance:
                return candidate
            step = step / 2
        raise make_convergence_error(self.family)

    def _update_theta(self, beta: np.ndarray) -> bool:
        """Re-estimate theta at `beta`, and return whether it has yet to converge."""
        link = self.family.link
        previous_theta = self.family.shape
        y, weights, mean = self.design_matrix.concatenate_blocks(
            lambda block: (block.y, block.weights, link.mean(block.x.multiply(beta) + block.offset))
        )
        if not mean.min() > 0:
            return True
        theta = estimate_theta(y, weights, mean, previous_theta)
        self.family = replace(self.family, shape=theta)
        if previous_theta is None:
            return True
        # The second term allows a change whose effect on the variance is negligible.
        tolerance = 1e-9 / previous_theta + 1e-9 / mean.max()
        return abs(1 / previous_theta - 1 / theta) > tolerance
