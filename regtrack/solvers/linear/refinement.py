"""The gradient of a least-squares fit in extended precision, for iterative refinement.

One step of the corrected seminormal equations (Björck, 1987) adds (X'WX)⁻¹ X'W(y - Xβ) to β. It
gains digits only if the two products, which cancel almost completely, carry more digits than a
float. Each is therefore split into a leading part that BLAS computes exactly and a small remainder
(Ozaki, Ogita, Oishi and Rump, 2012), which needs no `long double`.
"""

import math
from collections.abc import Sequence

import numpy as np

# Products of two leading parts have 36 bits, so sums of up to 2**17 of them are exact.
_LEADING_BITS = 18


def _get_binary_scale(values: np.ndarray) -> np.ndarray:
    """Return a power of two above the magnitudes in each column of `values`."""
    return np.ldexp(1.0, np.frexp(np.abs(values).max(axis=0))[1])


def _split_leading_bits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading `_LEADING_BITS` bits on each column's scale, and the exact remainder."""
    shift = _get_binary_scale(values) * 2.0 ** (53 - _LEADING_BITS)
    leading = (values + shift) - shift
    return leading, values - leading


def compute_gradient_terms(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, beta: np.ndarray
) -> np.ndarray:
    """Return two rows whose sum is X'W(y - Xβ), for one block of rows."""
    scale = _get_binary_scale(x)
    x_leading, x_remainder = _split_leading_bits(x / scale)
    scaled_beta = beta * scale
    beta_leading, beta_remainder = _split_leading_bits(scaled_beta)
    fitted_remainder = x_leading @ beta_remainder + x_remainder @ scaled_beta
    residual = weights * ((y - x_leading @ beta_leading) - fitted_remainder)
    residual_leading, residual_remainder = _split_leading_bits(residual)
    gradient_remainder = residual_remainder @ x_leading + residual @ x_remainder
    return np.array([residual_leading @ x_leading, gradient_remainder]) * scale


def sum_gradient_terms(blocks: Sequence[np.ndarray]) -> np.ndarray:
    """Return the correctly rounded sum of every block's `compute_gradient_terms`."""
    return np.array([math.fsum(column) for column in np.vstack(blocks).T])
