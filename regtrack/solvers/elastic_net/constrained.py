"""The active-set method with a penalty factor and box constraints for each coefficient."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .active_set import KKT_TOLERANCE, ActiveSet, solve_shifted


class Constraints(NamedTuple):
    """Each column's penalty factor and coefficient bounds, with lower <= 0 <= upper."""

    penalty_factors: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def make_unconstrained(cls, column_count: int) -> Constraints:
        """Return penalty factors of 1 and infinite bounds."""
        return cls(
            penalty_factors=np.ones(column_count),
            lower=np.full(column_count, -np.inf),
            upper=np.full(column_count, np.inf),
        )

    def select_columns(self, columns: np.ndarray, scale: np.ndarray | float = 1.0) -> Constraints:
        """Return the constraints of `columns`, for coefficients that are multiplied by `scale`."""
        return Constraints(
            penalty_factors=self.penalty_factors[columns],
            lower=self.lower[columns] * scale,
            upper=self.upper[columns] * scale,
        )

    def compute_max_l1(self, gradient: np.ndarray) -> float:
        """Return the smallest l1 at which every penalized coefficient is zero, at `gradient`."""
        is_penalized = (self.penalty_factors > 0) & (self.lower < self.upper)
        thresholds = np.abs(gradient[is_penalized]) / self.penalty_factors[is_penalized]
        return float(thresholds.max(initial=0))


class ConstrainedActiveSet(ActiveSet):
    """An `ActiveSet` in which a coefficient at a bound is inactive, like one at zero.

    It stays at the bound until its gradient points into the feasible interval.
    """

    def __init__(
        self, gram: np.ndarray, xy: np.ndarray, beta: np.ndarray, constraints: Constraints
    ) -> None:
        super().__init__(gram, xy, beta)
        self.constraints = constraints
        self.l2 = 0.0
        self.signs[(beta <= constraints.lower) | (beta >= constraints.upper)] = 0

    def solve_path(
        self, l1_penalties: np.ndarray, l2_penalties: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield the minimizer for each pair of penalties, warm-started from the previous one."""
        return map(self.solve, l1_penalties, l2_penalties, strict=True)

    def solve(self, l1: float, l2: float) -> np.ndarray:
        """Return the minimizer for one pair of penalties."""
        self.l2 = l2
        return super().solve(l1, l2)

    def _activate_violators(self, gradient: np.ndarray, l1: float) -> bool:
        penalty_factors, lower, upper = self.constraints
        beta = self.segment[0]
        signs = np.sign(np.where(beta, beta, gradient))
        # The rate at which the objective decreases as a coefficient moves away from zero.
        outward_gain = signs * (gradient - self.l2 * penalty_factors * beta) - l1 * penalty_factors
        is_sign_allowed = np.where(signs > 0, upper, -lower) > 0
        violation = np.where(beta, -outward_gain, outward_gain)
        is_entering = (self.signs == 0) & is_sign_allowed & (violation > KKT_TOLERANCE)
        self.signs[is_entering] = signs[is_entering]
        return bool(is_entering.any())

    def _solve_kkt_equations(
        self, active: np.ndarray, l1: float, l2: float
    ) -> tuple[np.ndarray, np.ndarray]:
        fixed_beta = self.segment[0] * (self.signs == 0)
        penalty_factors = self.constraints.penalty_factors[active]
        gram_rows = self.gram.take(active, 0)
        l1_gradient = l1 * penalty_factors * self.signs[active]
        right_side = self.xy[active] - gram_rows @ fixed_beta - l1_gradient
        target = solve_shifted(gram_rows.take(active, 1), right_side, l2 * penalty_factors)
        return target, np.zeros(len(active))

    def _project_onto_feasible_set(self, active: np.ndarray, target: np.ndarray) -> np.ndarray:
        projected = super()._project_onto_feasible_set(active, target)
        return np.clip(projected, self.constraints.lower[active], self.constraints.upper[active])
