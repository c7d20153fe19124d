"""Coordinate descent and conjugate gradients for the elastic net on a sparse Gram matrix.

The objective is β'Aβ / 2 - c'β + l1 |β|₁ + l2 |β|² / 2, where A = Q - u u' and Q is sparse.

A sweep of coordinate descent finds the signs. It converges slowly in the values, because a factor's
columns nearly sum to the intercept's column, so a Newton step by conjugate gradients follows each
sweep. That takes one iteration per such direction, and there are few of them.
"""

import numpy as np

from ..jit import jit_helper, jit_kernel
from .sparse_arrays import SparseQuadraticForm

# Limits on the sweeps per λ, and on the conjugate gradient iterations and backtracking steps per
# sweep. All are judgements.
_MAX_SWEEPS = 1000
_MAX_CG_ITERATIONS = 50
_MAX_BACKTRACKS = 20
# The Rayleigh quotient below which a direction is treated as a null direction. A judgement.
_MIN_CURVATURE = 1e-9


@jit_helper
def _multiply(form: SparseQuadraticForm, vector: np.ndarray, out: np.ndarray) -> None:
    """Set `out` to A times `vector`."""
    indptr = form.indptr
    indices = form.indices
    values = form.values
    means = form.means
    mean_product = 0.0
    for j in range(len(means)):
        mean_product += means[j] * vector[j]
    for j in range(len(means)):
        total = -means[j] * mean_product
        for entry in range(indptr[j], indptr[j + 1]):
            total += values[entry] * vector[indices[entry]]
        out[j] = total


@jit_helper
def _compute_objective(
    form: SparseQuadraticForm, beta: np.ndarray, product: np.ndarray, l1: float, l2: float
) -> float:
    """Return the objective at `beta`, and set `product` to A β."""
    _multiply(form, beta, product)
    objective = 0.0
    for j in range(len(beta)):
        objective += beta[j] * ((product[j] + l2 * beta[j]) / 2 - form.xy[j]) + l1 * abs(beta[j])
    return objective


@jit_helper
def _sweep_coordinates(
    form: SparseQuadraticForm, beta: np.ndarray, product: np.ndarray, l1: float, l2: float
) -> float:
    """Minimize over each coefficient in turn, and return the largest change.

    `product` must be A β, and is updated with `beta`.
    """
    indptr = form.indptr
    indices = form.indices
    values = form.values
    means = form.means
    max_change = 0.0
    mean_change = 0.0  # u' times the change in β, which is applied to `product` at the end
    for j in range(len(beta)):
        correlation = form.xy[j] - product[j] + means[j] * mean_change + form.diagonal[j] * beta[j]
        soft_thresholded = correlation - min(max(correlation, -l1), l1)
        change = soft_thresholded / (form.diagonal[j] + l2) - beta[j]
        if change:
            beta[j] += change
            max_change = max(max_change, abs(change))
            mean_change += means[j] * change
            for entry in range(indptr[j], indptr[j + 1]):
                product[indices[entry]] += values[entry] * change
    for j in range(len(beta)):
        product[j] -= means[j] * mean_change
    return max_change


@jit_helper
def _compute_newton_step(
    form: SparseQuadraticForm,
    beta: np.ndarray,
    workspace: np.ndarray,
    l1: float,
    l2: float,
    tolerance: float,
) -> float:
    """Set `workspace[1]` to the optimal step with the signs fixed, by conjugate gradients.

    `workspace[0]` must be A β. Returns the objective at `beta`.
    """
    product = workspace[0]
    step = workspace[1]
    residual = workspace[2]
    direction = workspace[3]
    direction_product = workspace[4]
    squared_residual = 0.0
    objective = 0.0
    for j in range(len(beta)):
        gradient = form.xy[j] - product[j] - l2 * beta[j] - (l1 if beta[j] > 0 else -l1)
        residual[j] = gradient if beta[j] else 0.0
        direction[j] = residual[j]
        step[j] = 0
        squared_residual += residual[j] ** 2
        objective += beta[j] * ((product[j] + l2 * beta[j]) / 2 - form.xy[j]) + l1 * abs(beta[j])
    squared_tolerance = max(tolerance**2, 1e-8 * squared_residual)
    for _ in range(_MAX_CG_ITERATIONS):
        if squared_residual <= squared_tolerance:
            break
        _multiply(form, direction, direction_product)
        curvature = 0.0
        squared_length = 0.0
        for j in range(len(beta)):
            direction_product[j] = direction_product[j] + l2 * direction[j] if beta[j] else 0.0
            curvature += direction[j] * direction_product[j]
            squared_length += direction[j] ** 2
        min_curvature = _MIN_CURVATURE * squared_length
        step_size = squared_residual / max(curvature, min_curvature)
        previous_squared_residual = squared_residual
        squared_residual = 0.0
        for j in range(len(beta)):
            step[j] += step_size * direction[j]
            residual[j] -= step_size * direction_product[j]
            squared_residual += residual[j] ** 2
        if curvature < min_curvature:  # the active columns are dependent, so one must leave
            break
        for j in range(len(beta)):
            direction[j] = residual[j] + squared_residual / previous_squared_residual * direction[j]
    return objective


@jit_kernel
def solve_sparse_path(
    form: SparseQuadraticForm,
    betas: np.ndarray,
    l1_penalties: np.ndarray,
    l2_penalties: np.ndarray,
    tolerance: float,
    workspace: np.ndarray,
) -> bool:
    """Fill one row of `betas` per pair of penalties, and return whether all of them converged.

    The first two rows of `betas` are inputs: the solutions for the two preceding penalties.
    `workspace` has five rows of the same length.
    """
    product = workspace[0]
    step = workspace[1]
    candidate = workspace[2]
    candidate_product = workspace[3]
    for k in range(len(l1_penalties)):
        beta = betas[k + 2]
        l1 = l1_penalties[k]
        l2 = l2_penalties[k]
        for j in range(len(beta)):
            # Each step of a geometric grid is shorter, so extrapolate by 0.9 of the last one.
            extrapolated = 1.9 * betas[k + 1, j] - 0.9 * betas[k, j]
            beta[j] = extrapolated if extrapolated * betas[k + 1, j] > 0 else 0.0
        _multiply(form, beta, product)
        sweep_count = 0
        while _sweep_coordinates(form, beta, product, l1, l2) > tolerance:
            sweep_count += 1
            if sweep_count > _MAX_SWEEPS:
                return False
            objective = _compute_newton_step(form, beta, workspace, l1, l2, tolerance)
            step_size = 1.0
            for _ in range(_MAX_BACKTRACKS):
                for j in range(len(beta)):
                    updated = beta[j] + step_size * step[j]
                    candidate[j] = updated if updated * beta[j] > 0 or not l1 else 0.0
                candidate_objective = _compute_objective(form, candidate, candidate_product, l1, l2)
                if candidate_objective <= objective + 1e-14:
                    for j in range(len(beta)):
                        beta[j] = candidate[j]
                        product[j] = candidate_product[j]
                    break
                step_size /= 3
    return True
