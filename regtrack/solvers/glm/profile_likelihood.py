"""Profile-likelihood confidence intervals for the coefficients of a GLM.

A coefficient is fixed by moving it into the offset, and the others are refitted. Each limit is
bracketed by doubling its distance from the estimate, and then located by Brent's method.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from ...errors import DataError
from ..families import Family
from .blocks import BlockedDesignMatrix
from .newton import fit_glm, fit_null_model

# The distance, in Wald half-widths, beyond which a limit is reported as infinite. A judgement.
_MAX_DISTANCE = 30


def compute_profile_intervals(
    design_matrix: BlockedDesignMatrix,
    family: Family,
    beta: np.ndarray,
    covariance_factor: np.ndarray,
    dispersion: float,
    level: float,
) -> np.ndarray:
    """Return the lower and upper limit of each coefficient, at the confidence `level`.

    At a limit, the scaled profile deviance exceeds its minimum by the chi-square quantile.
    `covariance_factor` is a factor of the unscaled covariance, with a row of zeros for an aliased
    column. A limit is NaN if its column is aliased, or if a constrained fit fails.
    """
    is_estimable = np.abs(covariance_factor).sum(axis=1) > 0
    critical_value = ndtri((1 + level) / 2) * dispersion**0.5
    null_model = fit_null_model(design_matrix, family, intercept=False)
    min_deviance = fit_glm(design_matrix, family, null_model, is_estimable, beta).deviance

    def compute_excess(distance: float, column: int, direction: np.ndarray) -> float:
        """Return the root of the increase in profile deviance, minus the critical value."""
        initial_beta = beta + distance * direction
        is_fixed = np.arange(len(beta)) == column
        fixed_beta = is_fixed * initial_beta
        offset_matrix = design_matrix.transform_blocks(
            lambda block: replace(block, offset=block.offset + block.x.multiply(fixed_beta))
        )
        is_free = is_estimable & ~is_fixed
        deviance = fit_glm(offset_matrix, family, null_model, is_free, initial_beta).deviance
        return float(max(deviance - min_deviance, 0) ** 0.5 - critical_value)

    def find_distance(column: int, direction: np.ndarray) -> float:
        """Return the multiple of `direction` at which the limit lies."""
        lower = 0.0
        upper = 1.1
        while upper < _MAX_DISTANCE and compute_excess(upper, column, direction) < 0:
            lower = upper
            upper = 2 * upper
        if upper >= _MAX_DISTANCE:
            return np.inf
        return brentq(compute_excess, lower, upper, args=(column, direction), xtol=1e-8)

    limits = np.full((len(beta), 2), np.nan)
    for column in np.flatnonzero(is_estimable).tolist():
        # In the quadratic approximation, the deviance increases least along this direction.
        factor_row = covariance_factor[column]
        wald_step = critical_value * covariance_factor @ factor_row / np.linalg.norm(factor_row)
        for side, direction in enumerate((-wald_step, wald_step)):
            try:
                distance = find_distance(column, direction)
            except DataError:  # the constrained model cannot be fitted at that distance
                continue
            limits[column, side] = beta[column] + distance * direction[column]
    return limits
