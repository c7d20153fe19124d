"""An active-set method for the elastic net, along a path of decreasing penalties.

It finds the exact minimizer of |y - β x|² / 2 + l1 |β|₁ + l2 |β|² / 2. Here, `gradient` means
x (y - β x), the negative gradient of the first term. By the Karush-Kuhn-Tucker (KKT) conditions,
a zero coefficient has |gradient| <= l1, and an active (nonzero) one has
gradient = l1 sign(β) + l2 β. For a fixed active set and fixed signs, those equations are linear.
The method therefore searches for the signs: it solves the equations, deactivates the columns that
would change sign, activates those that violate the KKT conditions, and repeats until there are
neither.

Coordinate descent would need thousands of passes per penalty on the correlated columns that
interactions produce.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import lapack

# The margin by which |gradient| must exceed l1 to activate a column. A judgement of rounding error.
KKT_TOLERANCE = 1e-11
# The number of penalties to which one lasso solution is extrapolated. An empirical choice.
_LASSO_LOOKAHEAD = 12
# Lower bound on l2 for the Woodbury identity, which divides by it. A judgement.
_MIN_WOODBURY_L2 = 1e-6
# The first jitter added to a Gram matrix's diagonal: a small multiple of machine epsilon.
_INITIAL_JITTER = 1e-14


class ActiveSet:
    """The state of the active-set solver.

    Parameters
    ----------
    gram, xy
        The products x x' and x y.
    beta
        The initial coefficients.
    x
        The transposed data, with one row per column. It speeds up problems with few samples.

    Attributes
    ----------
    signs
        The sign of each active coefficient, and 0 for an inactive one.
    segment
        The current linear segment of the path, as two rows so that one matrix product serves both:
        the coefficients, and their rate of increase as l1 decreases with `signs` fixed.
    """

    def __init__(
        self, gram: np.ndarray, xy: np.ndarray, beta: np.ndarray, x: np.ndarray | None = None
    ) -> None:
        self.gram = gram
        self.xy = xy
        self.x = x
        self.segment = np.array([beta, np.zeros_like(beta)])
        self.signs = np.sign(beta)

    def solve_path(
        self, l1_penalties: np.ndarray, l2_penalties: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Yield the minimizer for each pair of penalties, which must be in decreasing order.

        The lasso path is linear until the active set changes, so one solve serves several
        penalties. The elastic-net path is curved, but the segment still predicts which columns
        become active next.
        """
        predicted_gradient = self.xy - self.segment[0] @ self.gram
        index = 0
        while index < len(l1_penalties):
            l1 = l1_penalties[index]
            l2 = l2_penalties[index]
            self._activate_violators(predicted_gradient, l1)
            gradient, gradient_rate = self._minimize(l1, l2)
            lookahead = 2 if l2 else _LASSO_LOOKAHEAD
            next_l1_penalties = l1_penalties[index : index + lookahead, None]
            l1_decreases = l1 - next_l1_penalties
            betas = self.segment[0] + l1_decreases * self.segment[1]
            gradients = gradient - l1_decreases * gradient_rate
            solved_count = self._count_optimal_points(betas, gradients, next_l1_penalties)
            yield from betas[:solved_count]
            self.segment[0] = betas[solved_count - 1]
            predicted_gradient = gradients[min(solved_count, len(next_l1_penalties) - 1)]
            index += solved_count

    def solve(self, l1: float, l2: float) -> np.ndarray:
        """Return the minimizer for one pair of penalties."""
        self._minimize(l1, l2)
        return self.segment[0].copy()

    def _minimize(self, l1: float, l2: float) -> tuple[np.ndarray, np.ndarray]:
        """Alternate between solving on the active set and extending it.

        Each iteration decreases the objective, so an active set can recur only through rounding,
        which also ends the loop. Returns the final gradient and its derivative with respect to l1.
        """
        visited_sets = set()
        while True:
            set_key = self._minimize_on_active_set(l1, l2).tobytes() + self.signs.tobytes()
            gram_beta, gradient_rate = self.segment @ self.gram
            gradient = self.xy - gram_beta
            if set_key in visited_sets or not self._activate_violators(gradient, l1):
                return gradient, gradient_rate
            visited_sets.add(set_key)

    def _count_optimal_points(
        self, betas: np.ndarray, gradients: np.ndarray, l1_penalties: np.ndarray
    ) -> int:
        """Count the points on the segment before the first that violates the KKT conditions.

        The first point was just solved, so it counts. The last is only a lookahead, so it does not.
        """
        violations = np.where(
            self.signs, betas * self.signs < 0, np.abs(gradients) > l1_penalties + KKT_TOLERANCE
        )
        is_past_breakpoint = violations.any(axis=1)
        is_past_breakpoint[0] = False
        is_past_breakpoint[-1] = True
        return max(int(is_past_breakpoint.argmax()), 1)

    def _activate_violators(self, gradient: np.ndarray, l1: float) -> bool:
        """Activate the few worst violators of the KKT conditions, and return whether any exist."""
        magnitudes = np.abs(gradient)
        entering = ((magnitudes > l1 + KKT_TOLERANCE) & (self.signs == 0)).nonzero()[0]
        if not entering.size:
            return False
        max_entering = 8 + np.count_nonzero(self.signs) // 8
        if entering.size > max_entering:
            entering = entering[np.argsort(-magnitudes[entering], kind="stable")[:max_entering]]
        self.signs[entering] = np.sign(gradient[entering])
        return True

    def _minimize_on_active_set(self, l1: float, l2: float) -> np.ndarray:
        """Minimize over the active columns, and return the indices of those that stay active.

        If the solution would change a sign, step towards it only until the first coefficient
        reaches zero, deactivate that column, and solve again.
        """
        beta, beta_rate = self.segment
        beta_rate[:] = 0
        while (active := self.signs.nonzero()[0]).size:
            target, target_rate = self._solve_kkt_equations(active, l1, l2)
            feasible = self._project_onto_feasible_set(active, target)
            blocked = (feasible != target).nonzero()[0]
            if not blocked.size:
                beta[active] = target
                beta_rate[active] = target_rate
                break
            start = beta[active]
            max_step_sizes = (feasible - start)[blocked] / (target - start)[blocked]
            step_size = max_step_sizes.min()
            beta[active] = start + step_size * (target - start)
            leaving = blocked[max_step_sizes <= step_size]
            beta[active[leaving]] = feasible[leaving]
            self.signs[active[leaving]] = 0
        return active

    def _solve_kkt_equations(
        self, active: np.ndarray, l1: float, l2: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `active` coefficients for the current signs, and their rate as l1 falls."""
        signs = self.signs[active]
        right_sides = np.array([self.xy[active] - l1 * signs, signs]).T
        target, target_rate = self._solve_ridge(active, right_sides, l2).T
        return target, target_rate

    def _project_onto_feasible_set(self, active: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Return `target` with 0 for each coefficient that would change sign."""
        return target * (target * self.signs[active] >= 0)

    def _solve_ridge(self, active: np.ndarray, right_sides: np.ndarray, l2: float) -> np.ndarray:
        """Solve (x x' + l2 I) b = `right_sides` on the `active` columns.

        When they far outnumber the samples, the Woodbury identity gives a smaller system, with one
        equation per sample.
        """
        if self.x is not None and l2 > _MIN_WOODBURY_L2 and len(active) > 2 * self.x.shape[1]:
            x = self.x[active]
            return (right_sides - x @ solve_shifted(x.T @ x, x.T @ right_sides, l2)) / l2
        return solve_shifted(self.gram.take(active, 0).take(active, 1), right_sides, l2)


def solve_shifted(
    gram: np.ndarray, right_sides: np.ndarray, shift: np.ndarray | float
) -> np.ndarray:
    """Solve (`gram` + `shift` I) b = `right_sides` by Cholesky. `gram` is overwritten.

    A small jitter on the diagonal makes linearly dependent columns solvable. The solution is then
    large in their null direction, which changes a sign, so `ActiveSet` deactivates one of them.
    """
    jitter = _INITIAL_JITTER
    gram.ravel()[:: len(gram) + 1] += shift + jitter
    while True:
        _, solution, error_code = lapack.dposv(gram.T, right_sides, lower=True)
        if not error_code:
            return solution
        jitter *= 10
        gram.ravel()[:: len(gram) + 1] += jitter
