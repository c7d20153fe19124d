"""The elastic-net path of a GLM, by a proximal Newton method with glmnet's objective.

With the columns standardized (divisor n) and a = `l1_ratio`, it minimizes

    deviance / 2n + λ (a |β|₁ + (1 - a) / 2 |β|²).

Each step minimizes this exactly for a quadratic approximation of the deviance. The gradient is
recomputed at every step, and the Hessian only when convergence slows. A gradient costs a tenth as
much as a Hessian, and each λ needs one or two.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..families import Family
from ..glm.blocks import BlockedDesignMatrix, EncodedBlock
from ..glm.newton import MAX_HALVINGS, make_convergence_error
from ..linear.block_matrix import compute_standard_deviations
from .active_set import KKT_TOLERANCE, ActiveSet
from .constrained import ConstrainedActiveSet, Constraints
from .gaussian import SATURATING_PENALTY, build_lambda_grid, select_working_set, should_stop_path
from .hessian import EigendecomposedHessian, Hessian

# Upper bound on the steps for one λ. A judgement.
_MAX_STEPS = 300
# The ratio of successive steps' gains above which the Hessian is recomputed. An empirical choice.
_MAX_GAIN_RATIO = 0.02
# A λ has converged when a step would gain less than this fraction of the null deviance: in a final
# fit, and in a cross-validation fold. Empirical choices.
FINAL_TOLERANCE = 1e-17
FOLD_TOLERANCE = 1e-5


@dataclass(frozen=True, kw_only=True)
class _Iterate:
    """Coefficients, with the mean deviance there and the gradient of minus half of it."""

    constant: float
    slopes: np.ndarray  # standardized
    mean_deviance: float
    constant_gradient: float
    gradient: np.ndarray


class GLMProblem:
    """The elastic-net problem of a GLM on a set of rows. Column 0 is the column of ones.

    `constant` is the null model's intercept, or None for a model without one.
    `nonconstant_columns` and `scale` are as in `PathProblem`. `hessian` covers only `working_set`,
    which indexes the nonconstant columns.
    """

    def __init__(
        self,
        design_matrix: BlockedDesignMatrix,
        family: Family,
        l1_ratio: float,
        constraints: Constraints | None,
        constant: float | None,
    ) -> None:
        self.design_matrix = design_matrix
        self.family = family
        self.l1_ratio = l1_ratio
        self.row_count, self.weight_sum, sums, sums_of_squares = design_matrix.sum_blocks(
            lambda block: (
                len(block.y),
                block.weights.sum(),
                block.x.compute_column_sums(block.weights),
                block.x.compute_gram_diagonal(block.weights),
            )
        )
        deviations = compute_standard_deviations(self.weight_sum, sums, sums_of_squares)[1:]
        self.column_count = len(deviations)
        self.nonconstant_columns = np.flatnonzero(deviations)
        self.scale = deviations[self.nonconstant_columns]
        self.has_intercept = constant is not None
        if constraints is not None:
            constraints = constraints.select_columns(self.nonconstant_columns, self.scale)
        self.constraints = constraints
        self.hessian: Hessian | None = None
        self.working_set = np.arange(len(self.nonconstant_columns))
        self.current = self._evaluate(constant or 0.0, np.zeros(len(self.nonconstant_columns)))
        self.null_deviance = self.current.mean_deviance

    def build_grid(self) -> np.ndarray:
        """Return glmnet's default values of λ. The problem must still be at the null model."""
        constraints = self.constraints or Constraints.make_unconstrained(len(self.scale))
        if not constraints.penalty_factors.all():
            self._minimize(SATURATING_PENALTY, 0.0, FINAL_TOLERANCE)
        max_l1 = constraints.compute_max_l1(self.current.gradient)
        return build_lambda_grid(max_l1, self.l1_ratio, self.row_count < self.column_count)

    def solve_path(self, lambdas: np.ndarray, tolerance: float) -> Iterator[np.ndarray]:
        """Yield the coefficients for each λ, warm-started from the current iterate."""
        for lam in lambdas:
            yield self._minimize(lam * self.l1_ratio, lam * (1 - self.l1_ratio), tolerance)

    def solve_path_with_early_stopping(
        self, lambdas: np.ndarray, tolerance: float
    ) -> Iterator[np.ndarray]:
        """Yield from `solve_path` until the fit stops improving, by glmnet's rule."""
        previous_r2 = 0.0
        for path_length, beta in enumerate(self.solve_path(lambdas, tolerance), 1):
            yield beta
            r2 = 1 - self.current.mean_deviance / self.null_deviance
            if should_stop_path(path_length, r2, previous_r2):
                return
            previous_r2 = r2

    def compute_degrees_of_freedom(self, lam: float, beta: np.ndarray) -> float:
        """Return the trace of the hat matrix on the active columns: their count, for the lasso.

        `beta` is what `solve_path` yielded for the penalty `lam`.
        """
        l2 = lam * (1 - self.l1_ratio)
        slopes = beta[1 + self.nonconstant_columns] * self.scale
        if not l2 or not slopes.any():
            return float(np.count_nonzero(slopes))
        self.current = self._evaluate(beta[0], slopes)
        hessian = self._compute_hessian()
        eigenvalues = hessian.compute_eigenvalues(slopes[self.working_set] != 0)
        return float(np.sum(eigenvalues / (eigenvalues + l2)))

    def _to_original_scale(self, constant: float, slopes: np.ndarray) -> np.ndarray:
        """Return the coefficients of the unstandardized columns, with the intercept first."""
        beta = np.zeros(self.column_count + 1)
        beta[0] = constant
        beta[1 + self.nonconstant_columns] = slopes / self.scale
        return beta

    def _evaluate(self, constant: float, slopes: np.ndarray) -> _Iterate:
        """Compute the deviance and the gradient, in one pass over the rows."""
        family = self.family
        beta = self._to_original_scale(constant, slopes)

        def evaluate_block(block: EncodedBlock) -> tuple[float, np.ndarray]:
            terms = block.evaluate_likelihood(family, block.x.multiply(beta))
            with np.errstate(all="ignore"):
                return terms.deviance.sum(), block.x.compute_column_sums(terms.score)

        deviance, score = self.design_matrix.sum_blocks(evaluate_block)
        return _Iterate(
            constant=constant,
            slopes=slopes,
            mean_deviance=deviance / self.weight_sum,
            constant_gradient=score[0] / self.weight_sum * self.has_intercept,
            gradient=score[1 + self.nonconstant_columns] / (self.scale * self.weight_sum),
        )

    def _compute_hessian(self) -> Hessian:
        """Update `working_set`, and return the Hessian on it at the current iterate."""
        current = self.current
        cls: type[Hessian] = Hessian
        if self.constraints is None:
            if self.l1_ratio:
                self.working_set = select_working_set(current.slopes, np.abs(current.gradient))
            elif len(self.nonconstant_columns) > self.row_count:
                cls = EigendecomposedHessian
        columns = [0, *1 + self.nonconstant_columns[self.working_set]]
        column_mask = np.isin(np.arange(self.column_count + 1), columns)
        beta = self._to_original_scale(current.constant, current.slopes)[column_mask]

        def compute_weights(block: EncodedBlock) -> np.ndarray:
            terms = block.evaluate_likelihood(self.family, block.x.multiply(beta), observed=True)
            return terms.information / self.weight_sum

        return cls.from_design_matrix(
            self.design_matrix.select_columns(column_mask),
            compute_weights,
            self.scale[self.working_set],
            self.has_intercept,
        )

    def _compute_step(self, l1: float, l2: float) -> tuple[float, np.ndarray, float]:
        """Minimize the penalized quadratic approximation.

        Returns the step in the constant, the step in the slopes, and the gain: the squared length
        of the step in the Hessian norm.
        """
        if self.hessian is None:
            self.hessian = self._compute_hessian()
        hessian = self.hessian
        constant_gradient = self.current.constant_gradient
        start = self.current.slopes[self.working_set]
        gradient = self.current.gradient[self.working_set] - hessian.means * constant_gradient
        xy = gradient + hessian.multiply(start)
        if self.constraints is not None:
            end = ConstrainedActiveSet(hessian.gram, xy, start, self.constraints).solve(l1, l2)
        elif self.l1_ratio:
            end = ActiveSet(hessian.gram, xy, start).solve(l1, l2)
        else:
            end = hessian.solve_ridge(xy, l2)
        working_step = end - start
        slope_step = np.zeros(len(self.nonconstant_columns))
        slope_step[self.working_set] = working_step
        constant_step = constant_gradient / hessian.weight_sum - hessian.means @ working_step
        slope_gain = working_step @ hessian.multiply(working_step)
        gain = slope_gain + constant_gradient**2 / hessian.weight_sum
        return constant_step, slope_step, float(gain)

    def _compute_objective(self, l1: float, l2: float) -> float:
        """Return the penalized objective at the current iterate."""
        magnitudes = np.abs(self.current.slopes)
        penalty_factors = 1.0 if self.constraints is None else self.constraints.penalty_factors
        penalty = np.sum(penalty_factors * magnitudes * (l1 + l2 / 2 * magnitudes))
        return self.current.mean_deviance / 2 + float(penalty)

    def _is_working_set_sufficient(self, l1: float) -> bool:
        """Return whether every column outside `working_set` satisfies the KKT conditions."""
        abs_gradient = np.delete(np.abs(self.current.gradient), self.working_set)
        return abs_gradient.max(initial=0) <= l1 + KKT_TOLERANCE

    def _minimize(self, l1: float, l2: float, tolerance: float) -> np.ndarray:
        """Return the minimizer on the original scale. `current` is left one step before it."""
        previous_gain = np.inf
        for _ in range(_MAX_STEPS):
            start = self.current
            is_hessian_current = self.hessian is None
            constant_step, slope_step, gain = self._compute_step(l1, l2)
            gain /= self.null_deviance or 1.0
            is_at_precision_limit = is_hessian_current and 0.9 * previous_gain <= gain < 1e-8
            has_converged = gain <= tolerance or is_at_precision_limit
            if has_converged and self._is_working_set_sufficient(l1):
                return self._to_original_scale(
                    start.constant + constant_step, start.slopes + slope_step
                )
            if has_converged or gain > _MAX_GAIN_RATIO * previous_gain:
                self.hessian = None
            previous_gain = gain
            max_objective = self._compute_objective(l1, l2) + 1e-12 * self.null_deviance
            for step_size in 0.5 ** np.arange(MAX_HALVINGS):
                self.current = self._evaluate(
                    start.constant + step_size * constant_step,
                    start.slopes + step_size * slope_step,
                )
                if self._compute_objective(l1, l2) <= max_objective:
                    break
                self.hessian = None
            else:
                break
        raise make_convergence_error(self.family)
