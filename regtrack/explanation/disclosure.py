"""Rounding the points of an effect curve, which is logged, so that none identifies a row."""

import numpy as np

from ..scoring.rounding import MIN_SHARED_ROWS, round_knots, round_to_grid

_DATE_UNITS = np.array([1 / 86_400, 1 / 1440, 1 / 24, 1])  # second, minute, hour and day, in days
_DATE_DECIMALS = 6  # of a unit; further digits of a date are floating-point error


def mask_rare_values(points: np.ndarray, sorted_values: np.ndarray, is_date: bool) -> np.ndarray:
    """Return increasing values near `points`, none of which is rare in `sorted_values`.

    The points are first top- and bottom-coded at the `MIN_SHARED_ROWS`-th value from each end,
    because a rounded maximum still discloses the maximum.
    """
    if len(sorted_values) < 2 * MIN_SHARED_ROWS - 1:
        return points[:0]
    lower = sorted_values[MIN_SHARED_ROWS - 1]
    upper = sorted_values[-MIN_SHARED_ROWS]
    points = np.unique(points.clip(lower, upper))
    round_points = _round_dates if is_date and len(points) > 1 else round_knots
    return np.unique(round_points(points, sorted_values))


def _round_dates(days: np.ndarray, sorted_days: np.ndarray) -> np.ndarray:
    """Round increasing `days` to the largest calendar unit below half their median spacing."""
    spacing = np.median(np.diff(days))
    unit = _DATE_UNITS[max(int(_DATE_UNITS.searchsorted(spacing / 2)) - 1, 0)]
    directions = np.zeros(len(days))
    # The endpoints are rounded inward.
    directions[0] = 1
    directions[-1] = -1
    positions = np.round(days / unit, _DATE_DECIMALS)
    sorted_positions = np.round(sorted_days / unit, _DATE_DECIMALS)
    return round_to_grid(positions, sorted_positions, 1, directions) * unit
