"""The least-squares elastic-net path, with glmnet's objective.

With the columns and the response standardized (divisor n), λ' = λ / sd(y) and a = `l1_ratio`, it
minimizes

    RSS / 2n + λ' (a |β|₁ + (1 - a) / 2 |β|²).

Ridge regression (a = 0) has a closed form, which one eigendecomposition gives for every λ.
Otherwise `ActiveSet` computes the path. On wide data it runs on a working set of columns, and the
KKT conditions of the others are checked afterwards.
"""

from collections.abc import Iterator

import numpy as np

from ..linear.gram_factor import GramFactor
from .active_set import KKT_TOLERANCE, ActiveSet
from .constrained import ConstrainedActiveSet, Constraints

# Represents an infinite penalty, which makes every penalized coefficient zero.
SATURATING_PENALTY = 1e12
# An eigenvalue below this fraction of the largest is rounding error. A judgement.
MIN_RELATIVE_EIGENVALUE = 1e-13
# Upper bound on the error of a standardized gradient in single precision. A judgement.
_FLOAT32_TOLERANCE = 1e-4
# Inactive columns in the working set, for GLMs and for wide least squares. Empirical choices.
_INACTIVE_COLUMN_COUNT = 200
_WIDE_INACTIVE_COLUMN_COUNT = 120
# Values of λ between KKT checks of all columns. An empirical choice.
_LAMBDAS_PER_CHECK = 12
# glmnet's early stopping rule, with the defaults `mnlam`, `fdev` and `devmax` of `glmnet.control`.
_MIN_PATH_LENGTH = 5
_MIN_RELATIVE_R2_GAIN = 1e-5
_MAX_R2 = 0.999


class PathProblem:
    """The elastic-net problem on a set of rows. Without an intercept, nothing is centered."""

    l1_ratio: float
    row_count: int
    mean: np.ndarray  # of each column of `[X y]`
    nonconstant_columns: np.ndarray  # indices into X; the other columns get no coefficient
    scale: np.ndarray  # the standard deviations of those columns
    y_scale: float
    xy: np.ndarray  # their standardized products with y

    def build_grid(self) -> np.ndarray:
        """Return glmnet's default values of λ."""
        is_wide = self.row_count < len(self.mean) - 1
        return build_lambda_grid(self._compute_max_l1() * self.y_scale, self.l1_ratio, is_wide)

    def solve_path(
        self, lambdas: np.ndarray, stop_early: bool = False, start: np.ndarray | None = None
    ) -> np.ndarray:
        """Return one row of coefficients per λ, on the original scale, with the intercept first.

        Parameters
        ----------
        lambdas
            The penalties, in decreasing order.
        stop_early
            Whether to end the path once the fit stops improving.
        start
            A warm start: the row of coefficients for a λ just above `lambdas`.
        """
        coefficient_scale = self.y_scale / self.scale
        if start is None:
            initial_beta = np.zeros(len(coefficient_scale))
        else:
            initial_beta = start[1 + self.nonconstant_columns] / coefficient_scale
        solutions = self._iterate_solutions(initial_beta, lambdas / self.y_scale)
        if stop_early:
            solutions = self._apply_early_stopping(solutions)
        betas = np.array(list(solutions))
        path = np.zeros((len(betas), len(self.mean)))
        if len(coefficient_scale) == len(self.mean) - 1:  # a slice is faster than an index array
            path[:, 1:] = betas * coefficient_scale
        else:
            path[:, 1 + self.nonconstant_columns] = betas * coefficient_scale
        path[:, 0] = self.mean[-1] - path[:, 1:] @ self.mean[:-1]
        return path

    def compute_degrees_of_freedom(self, lam: float, coefficients: np.ndarray) -> float:
        """Return the trace of the hat matrix on the active columns: their count, for the lasso.

        `coefficients` is the row that `solve_path` returned for the penalty `lam`.
        """
        is_active = coefficients[1 + self.nonconstant_columns] != 0
        l2 = lam / self.y_scale * (1 - self.l1_ratio)
        if l2 and is_active.any():
            return self._compute_ridge_df(is_active, l2)
        return float(is_active.sum())

    def _apply_early_stopping(self, betas: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield `betas` until `should_stop_path` is true."""
        previous_r2 = 0.0
        for path_length, beta in enumerate(betas, 1):
            yield beta
            r2 = self._compute_r2(beta)
            if should_stop_path(path_length, r2, previous_r2):
                return
            previous_r2 = r2

    # The remaining methods work on the standardized scale.

    def _compute_max_l1(self) -> float:
        """Return the smallest l1 at which every penalized coefficient is zero."""
        return float(np.abs(self.xy).max(initial=0))

    def _iterate_solutions(self, beta: np.ndarray, penalties: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the minimizer for each λ' in `penalties`, starting from `beta`."""
        raise NotImplementedError

    def _compute_r2(self, beta: np.ndarray) -> float:
        """Return the R² of `beta`."""
        raise NotImplementedError

    def _compute_ridge_df(self, is_active: np.ndarray, l2: float) -> float:
        """Return the effective degrees of freedom of ridge regression on the active columns."""
        raise NotImplementedError


class GaussianProblem(PathProblem):
    """The elastic-net problem on a `GramFactor` of `[X y]`.

    `x` (one row per nonconstant column) and `y` are that factor, scaled so that |y - β x|² is
    RSS / n on the standardized data.
    """

    def __init__(
        self,
        gram_factor: GramFactor,
        l1_ratio: float,
        intercept: bool,
        constraints: Constraints | None = None,
    ) -> None:
        self.l1_ratio = l1_ratio
        self.row_count = gram_factor.row_count
        self.mean = gram_factor.mean * intercept
        deviations = gram_factor.compute_standard_deviations()
        self.nonconstant_columns = np.flatnonzero(deviations[:-1])
        self.scale = deviations[self.nonconstant_columns]
        sqrt_weight_sum = np.sqrt(gram_factor.weight_sum)
        if intercept:
            factor = gram_factor.r_factor
            y_scale = deviations[-1]
        else:
            factor = gram_factor.build_uncentered_factor()[:, 1:]
            y_scale = np.linalg.norm(factor[:, -1]) / sqrt_weight_sum
        self.y_scale = y_scale or 1.0
        self.x = factor.T[self.nonconstant_columns] / (self.scale * sqrt_weight_sum)[:, None]
        self.y = factor[:, -1] / (self.y_scale * sqrt_weight_sum)
        self.xy = self.x @ self.y
        if constraints is not None:
            bound_scale = self.scale / self.y_scale
            constraints = constraints.select_columns(self.nonconstant_columns, bound_scale)
        self.constraints = constraints

    def _compute_max_l1(self) -> float:
        gradient = self.xy
        constraints = self.constraints or Constraints.make_unconstrained(len(self.x))
        if not constraints.penalty_factors.all():  # unpenalized columns are always active
            penalties = np.array([SATURATING_PENALTY])
            beta = next(self._run_active_set(self.x, np.zeros(len(self.x)), penalties))
            gradient = self.x @ (self.y - beta @ self.x)
        return constraints.compute_max_l1(gradient)

    def _iterate_solutions(self, beta: np.ndarray, penalties: np.ndarray) -> Iterator[np.ndarray]:
        if self.constraints is None:
            if self.l1_ratio == 0:
                return iter(solve_ridge_path(self.x, self.y, penalties))
            if len(self.x) > 2 * len(self.y):
                return self._solve_with_working_sets(beta, penalties)
        return self._run_active_set(self.x, beta, penalties)

    def _compute_r2(self, beta: np.ndarray) -> float:
        active = beta.nonzero()[0]
        return float(1 - np.sum((self.y - beta[active] @ self.x[active]) ** 2))

    def _compute_ridge_df(self, is_active: np.ndarray, l2: float) -> float:
        eigenvalues = np.linalg.svd(self.x[is_active], compute_uv=False) ** 2
        return float(np.sum(eigenvalues / (eigenvalues + l2)))

    def _run_active_set(
        self, x: np.ndarray, initial_beta: np.ndarray, penalties: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield the minimizer on the columns `x` only, for each λ' in `penalties`."""
        gram = x @ x.T
        xy = x @ self.y
        if self.constraints is None:
            solver = ActiveSet(gram, xy, initial_beta, x)
        else:
            solver = ConstrainedActiveSet(gram, xy, initial_beta, self.constraints)
        return solver.solve_path(penalties * self.l1_ratio, penalties * (1 - self.l1_ratio))

    def _solve_with_working_sets(
        self, beta: np.ndarray, penalties: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Solve each batch of penalties on a working set, then check the other columns together.

        The solutions are valid up to the first penalty at which a column outside the working set
        violates the KKT conditions. The next batch solves that penalty again, warm-started from
        its approximate solution, with that column included.
        """
        abs_gradient = np.abs(self.x @ (self.y - beta @ self.x))
        x_float32 = self.x.astype(np.float32)
        while penalties.size:
            batch = penalties[:_LAMBDAS_PER_CHECK]
            working_set = select_working_set(beta, abs_gradient, _WIDE_INACTIVE_COLUMN_COUNT)
            x_working = self.x[working_set]
            betas = np.array(list(self._run_active_set(x_working, beta[working_set], batch)))
            residuals = self.y - betas @ x_working
            l1_penalties = batch * self.l1_ratio

            # Single precision is twice as fast, and rules out all but a few columns.
            abs_gradients = np.abs(x_float32 @ residuals.T.astype(np.float32))
            abs_gradients[working_set] = -1
            thresholds = (l1_penalties - _FLOAT32_TOLERANCE).astype(np.float32)
            candidates = np.unique(np.flatnonzero(abs_gradients > thresholds) // len(batch))
            violations = np.abs(self.x[candidates] @ residuals.T) > l1_penalties + KKT_TOLERANCE
            has_violation = violations.any(axis=0)
            solved_count = has_violation.argmax() if has_violation.any() else len(batch)

            for index, working_beta in enumerate(betas[: solved_count + 1]):
                beta = np.zeros(len(self.x))
                beta[working_set] = working_beta
                if index < solved_count:
                    yield beta
            penalties = penalties[solved_count:]
            last_index = min(solved_count, len(batch) - 1)
            abs_gradient = abs_gradients[:, last_index].astype(float)
            abs_gradient[working_set] = np.abs(x_working @ residuals[last_index])
            abs_gradient[candidates] = np.abs(self.x[candidates] @ residuals[last_index])


def build_lambda_grid(max_l1: float, l1_ratio: float, is_wide: bool) -> np.ndarray:
    """Return glmnet's default grid: 100 values down from the λ that zeroes every coefficient."""
    max_lambda = max_l1 / max(l1_ratio, 1e-3) or 1.0
    min_ratio = 0.01 if is_wide else 1e-4
    return max_lambda * np.geomspace(1, min_ratio, 100)


def should_stop_path(path_length: int, r2: float, previous_r2: float) -> bool:
    """Return whether glmnet ends a path here, as the explained deviance has stopped increasing."""
    if path_length < _MIN_PATH_LENGTH:
        return False
    return r2 - previous_r2 < _MIN_RELATIVE_R2_GAIN * r2 or r2 > _MAX_R2


def solve_ridge_path(x: np.ndarray, y: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return a row of ridge coefficients, (x x' + λ I)⁻¹ x y, for each λ in `penalties`.

    `x` has one row per column of the data. For wide data, the equal dual form x (x' x + λ I)⁻¹ y
    is used.
    """
    is_tall = len(x) <= len(y)
    eigenvalues, eigenvectors = np.linalg.eigh(x @ x.T if is_tall else x.T @ x)
    is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues.max(initial=0)
    eigenvalues = eigenvalues[is_nonzero]
    eigenvectors = eigenvectors[:, is_nonzero]
    right_side = x @ y if is_tall else y
    coordinates = right_side @ eigenvectors / (eigenvalues + penalties[:, None])
    solutions = coordinates @ eigenvectors.T
    return solutions if is_tall else solutions @ x.T


def select_working_set(
    beta: np.ndarray, abs_gradient: np.ndarray, inactive_count: int = _INACTIVE_COLUMN_COUNT
) -> np.ndarray:
    """Return the active columns, and the `inactive_count` others with the largest gradients.

    `abs_gradient` is overwritten.
    """
    abs_gradient[beta != 0] = np.inf
    size = min(int(np.count_nonzero(beta)) + inactive_count, len(beta))
    return np.sort(np.argpartition(-abs_gradient, size - 1)[:size])
