"""Rounding of stored knots and bounds, so that they disclose no individual training value.

This is statistical disclosure control with a threshold rule: a value that enough rows share
identifies none of them and is stored exactly. Any other is rounded to a multiple of a power of ten.
Every `sorted_values` argument is a column's training values in ascending order.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# The fewest rows that must share a value for it to be stored exactly. A judgement: 3 is a
# common threshold in disclosure control.
MIN_SHARED_ROWS = 3
# The fewest grid units between adjacent knots. A knot moves by at most two, so the order is kept.
_MIN_UNITS_BETWEEN_KNOTS = 5
# Offsets from the first choice of grid point, in units, tried in order until one is not a rare
# value. The fractions serve dense columns, such as row numbers, that occupy every grid point.
_CANDIDATE_OFFSETS = np.array([0, 1, 1 / 2, 1 / np.pi])
# Bounds the floating-point error by which a difference may fall short of a power of ten.
# A judgement.
_LOG_TOLERANCE = 1e-6


def count_occurrences(points: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return the number of rows whose value equals each point."""
    return sorted_values.searchsorted(points, "right") - sorted_values.searchsorted(points)


def is_shared(points: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return whether each point is the value of at least `MIN_SHARED_ROWS` rows."""
    return count_occurrences(points, sorted_values) >= MIN_SHARED_ROWS


def is_rare(points: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Return whether each point occurs, but in fewer than `MIN_SHARED_ROWS` rows."""
    counts = count_occurrences(points, sorted_values)
    return (counts > 0) & (counts < MIN_SHARED_ROWS)


def get_decimal_exponent(max_unit: Any) -> Any:
    """Return the exponent of the largest power of ten within `max_unit`. Numba also compiles it."""
    return np.floor(np.log10(max_unit) + _LOG_TOLERANCE)


def round_to_grid(
    points: np.ndarray, sorted_values: np.ndarray, max_units: ArrayLike, directions: ArrayLike = 0
) -> np.ndarray:
    """Round each point that is not a shared value. No result equals a rare value.

    A point's grid unit is the largest power of ten within `max_units`. Its direction is 1 for the
    next grid point strictly above, -1 for that strictly below, and 0 for the nearest.
    """
    with np.errstate(all="ignore"):
        exponents = get_decimal_exponent(max_units)
        # Negative powers of ten are inexact, so a unit is the ratio of two that are not negative.
        numerators = 10.0 ** np.maximum(exponents, 0)
        denominators = 10.0 ** np.maximum(-exponents, 0)
        positions = np.round(points * denominators / numerators, 6)
        signs = np.asarray(directions)
        indices = np.where(signs, signs * (np.floor(signs * positions) + 1), np.round(positions))
        steps = np.where(signs, signs, np.where(positions < indices, -1, 1))
        candidates = (indices + steps * _CANDIDATE_OFFSETS[:, None]) * numerators / denominators
    rounded = np.choose(is_rare(candidates, sorted_values).argmin(axis=0), candidates)
    return np.where(is_shared(points, sorted_values) | ~np.isfinite(rounded), points, rounded)


def round_knots(knots: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Round ascending `knots`, each on a grid that is finer than the distance to its neighbours.

    The first and last are rounded inward (bottom- and top-coding), so a curve that is clamped to
    them is constant beyond the training range. A single knot is rounded by its magnitude.
    """
    if len(knots) < 2:
        return round_to_grid(knots, sorted_values, np.abs(knots) / _MIN_UNITS_BETWEEN_KNOTS)
    distances = np.diff(knots, prepend=-np.inf, append=np.inf)
    max_units = np.minimum(distances[:-1], distances[1:]) / _MIN_UNITS_BETWEEN_KNOTS
    # An end's unit spans at most the outermost `MIN_SHARED_ROWS` rows, so that few are clamped.
    inner_indices = (
        sorted_values.searchsorted(knots[0]) + MIN_SHARED_ROWS - 1,
        sorted_values.searchsorted(knots[-1], "right") - MIN_SHARED_ROWS,
    )
    tail_widths = np.abs(sorted_values.take(inner_indices, mode="clip") - knots[[0, -1]])
    max_units[[0, -1]] = np.minimum(max_units[[0, -1]], tail_widths)
    directions = np.zeros(len(knots))
    directions[0] = 1
    directions[-1] = -1
    return round_to_grid(knots, sorted_values, max_units, directions)


def round_rare_knots(knots: np.ndarray, sorted_values: np.ndarray) -> np.ndarray:
    """Apply `round_knots` only to the knots that equal a rare value, which most means do not."""
    return np.where(is_rare(knots, sorted_values), round_knots(knots, sorted_values), knots)
