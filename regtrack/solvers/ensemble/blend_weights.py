"""Stacking weights: nonnegative, summing to 1, and minimizing the squared error of the blend.

With such weights w the blend's errors are E w, where E holds the members' errors. Its squared error
is therefore w'Gw, and the Gram matrix G = E'E is a sufficient statistic. The weights are found by
nonnegative least squares, and members that add little are removed by backward elimination.
"""

import numpy as np
from scipy.optimize import nnls

# A member is retained if removing it increases the squared error by a larger fraction. A judgement.
MIN_RELATIVE_GAIN = 1e-3


def fit_blend_weights(error_gram: np.ndarray) -> np.ndarray:
    """Return each member's weight, from the Gram matrix of the members' errors."""
    weights, _ = _minimize_on_simplex(error_gram, np.arange(len(error_gram)))
    members = np.flatnonzero(weights)
    weights, error = _minimize_on_simplex(error_gram, members)
    while len(members) > 1:
        reduced_fits = [
            _minimize_on_simplex(error_gram, np.delete(members, index))
            for index in range(len(members))
        ]
        reduced_weights, reduced_error = min(reduced_fits, key=lambda fit: fit[1])
        if reduced_error > (1 + MIN_RELATIVE_GAIN) * error:
            break
        weights = reduced_weights
        error = reduced_error
        members = np.flatnonzero(weights)
    return weights


def _minimize_on_simplex(error_gram: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the optimal weights that use only `members`, and their squared error.

    The v >= 0 that minimizes v'Gv + (1 - sum(v))² is proportional to those weights, and is the
    solution of a nonnegative least-squares problem. The columns are normalized, because one
    member's errors may be much larger than the others'.
    """
    norms = np.sqrt(error_gram.diagonal()[members])
    weights = np.zeros(len(error_gram))
    if not norms.all():  # a member has no error
        weights[members[norms.argmin()]] = 1.0
        return weights, 0.0
    normalized_gram = error_gram[np.ix_(members, members)] / np.outer(norms, norms)
    eigenvalues, eigenvectors = np.linalg.eigh(normalized_gram)
    factor = (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))).T
    right_side = np.append(np.zeros(len(members)), 1.0)
    weights[members] = nnls(np.vstack([factor, norms.min() / norms]), right_side)[0] / norms
    weights /= weights.sum()
    return weights, float(weights @ error_gram @ weights)
