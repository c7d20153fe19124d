"""Roughness penalties of a smooth, ∫ f''² along each variable, in a basis that diagonalizes them.

Each marginal penalty is integrated by Gauss-Legendre quadrature and diagonalized by a singular
value decomposition. A tensor product smooth takes Kronecker products of the results.
"""

from functools import reduce

import numpy as np
from scipy.interpolate import PPoly

from ...scoring.formula.transforms.smooths import Smooth


def diagonalize_penalties(smooth: Smooth) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis for the coefficients of `smooth`, and its diagonal penalties.

    The first basis vector is the constant function. The penalties have one row per variable.
    """
    margins = zip(smooth.marginal_bases, smooth.fitted_knots, strict=True)
    decompositions = [
        _diagonalize_marginal_penalty(marginal_basis, np.array(knots), smooth.is_cyclic(index))
        for index, (marginal_basis, knots) in enumerate(margins)
    ]
    eigenvectors, eigenvalues = zip(*decompositions, strict=True)
    penalties = []
    for index, marginal_penalty in enumerate(eigenvalues):
        diagonals: list[np.ndarray] = [np.ones(len(values)) for values in eigenvalues]
        diagonals[index] = marginal_penalty
        penalties.append(reduce(np.kron, diagonals))
    return reduce(np.kron, eigenvectors), np.array(penalties)


def _diagonalize_marginal_penalty(
    marginal_basis: PPoly, knots: np.ndarray, is_cyclic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvectors and eigenvalues of one variable's penalty, null space first."""
    # The second derivative is linear between knots, so two Gauss points integrate its square.
    knot_range = knots[-1] - knots[0]
    widths = np.diff(knots)
    points = knots[:-1, None] + widths[:, None] * (0.5 + np.array([-1, 1]) / 12**0.5)
    sqrt_weights = np.sqrt(np.repeat(widths / knot_range, 2) / 2)
    factor = marginal_basis(points.ravel(), 2) * knot_range**2 * sqrt_weights[:, None]
    # The null space is known, so it is constructed exactly instead of being found numerically.
    null_dimension = 1 if is_cyclic else 2
    scaled_knots = (knots - knots[0])[: factor.shape[1]] / knot_range
    polynomials = np.vander(scaled_knots, null_dimension, increasing=True)
    orthogonal, _ = np.linalg.qr(polynomials, "complete")
    null_space, range_space = np.split(orthogonal, [null_dimension], axis=1)
    _, singular_values, right_vectors = np.linalg.svd(factor @ range_space, full_matrices=False)
    eigenvectors = np.hstack([null_space, range_space @ right_vectors.T])
    return eigenvectors, np.append(np.zeros(null_dimension), singular_values**2)
