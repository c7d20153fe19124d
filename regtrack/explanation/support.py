"""Where an effect curve leaves the joint support of the data, so that the model extrapolates."""

from collections.abc import Iterable

import numpy as np
from scipy.stats import rankdata

from ..data.table.sample import RowSample
from ..scoring.columns.arrays import Column, Levels

# These constants are judgements.
_MIN_EMPTY_FRACTION = 0.2  # of a curve's range, for an interval without rows to count as wide
_MIN_NEIGHBOR_ROWS = 30  # taken from each side of a wide empty interval
_MIN_COMPARED_ROWS = 5  # on each side, below which separation may be coincidental
_MIN_SEPARATION = 0.9  # on a scale from 0 (the same distribution) to 1 (no overlap)
_BOUNDS_TOLERANCE = 1e-6  # of the response's range; allows for floating-point error


def find_empty_intervals(sorted_values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the (start, end) of each wide interval in [low, high] that has no value."""
    distinct_values = np.unique(sorted_values[(sorted_values >= low) & (sorted_values <= high)])
    starts = np.flatnonzero(np.diff(distinct_values) >= _MIN_EMPTY_FRACTION * (high - low))
    return np.column_stack([distinct_values[starts], distinct_values[starts + 1]])


def select_neighbors(sorted_values: np.ndarray, start: float, end: float) -> tuple[slice, slice]:
    """Return the slices of `sorted_values` just below and above the empty interval (start, end)."""
    split = sorted_values.searchsorted(end)
    first = min(sorted_values.searchsorted(start), max(split - _MIN_NEIGHBOR_ROWS, 0))
    stop = max(sorted_values.searchsorted(end, "right"), split + _MIN_NEIGHBOR_ROWS)
    return slice(first, split), slice(split, stop)


def find_confounder(
    sample: RowSample, candidates: Iterable[str], first_rows: np.ndarray, second_rows: np.ndarray
) -> str | None:
    """Return the column that best separates two sets of rows, if they barely overlap in it."""
    if min(len(first_rows), len(second_rows)) < _MIN_COMPARED_ROWS:
        return None
    separations = {
        name: _measure_separation(sample.get_column(name), first_rows, second_rows)
        for name in candidates
    }
    best_name = max(separations, key=separations.__getitem__, default=None)
    if best_name is not None and separations[best_name] >= _MIN_SEPARATION:
        return best_name
    return None


def _measure_separation(column: Column, first_rows: np.ndarray, second_rows: np.ndarray) -> float:
    """Return the total variation distance of a factor, or a number's absolute Cliff's delta."""
    if isinstance(column, Levels):
        first_counts, second_counts = (
            np.bincount(column.codes[rows] + 1, minlength=len(column.names) + 1)
            for rows in (first_rows, second_rows)
        )
        # A level that occurs once is on one side by necessity.
        differences = np.abs(
            first_counts / first_counts.sum() - second_counts / second_counts.sum()
        )
        return differences[first_counts + second_counts > 1].sum() / 2
    first, second = (column[rows][~np.isnan(column[rows])] for rows in (first_rows, second_rows))
    if min(len(first), len(second)) < _MIN_COMPARED_ROWS:
        return 0.0
    mean_rank = rankdata(np.append(first, second))[: len(first)].mean()
    return abs(2 * (mean_rank - (len(first) + 1) / 2) / len(second) - 1)


def select_largest_run(
    points: np.ndarray, is_joined: np.ndarray, sorted_values: np.ndarray
) -> slice:
    """Return the run of `points` that covers the most values of `sorted_values`.

    `is_joined[i]` is whether points i and i + 1 are in the same run.
    """
    starts = np.append(0, np.flatnonzero(~is_joined) + 1)
    stops = np.append(starts[1:], len(points))
    first_indices = sorted_values.searchsorted(points[starts])
    value_counts = sorted_values.searchsorted(points[stops - 1], "right") - first_indices
    largest = value_counts.argmax()
    return slice(starts[largest], stops[largest])


def trim_to_bounds(
    points: np.ndarray,
    means: np.ndarray,
    bounds: tuple[float, float],
    sorted_values: np.ndarray,
    is_continuous: bool,
) -> np.ndarray:
    """Return the part of a curve whose `means` are within `bounds`, or all of it if none is.

    Local steps accumulate to a mean prediction beyond every observed response when a correlated
    variable is held fixed over a range in which it never is.
    """
    tolerance = _BOUNDS_TOLERANCE * (bounds[1] - bounds[0])
    candidates = points
    if is_continuous:
        with np.errstate(all="ignore"):
            fractions = (np.array(bounds)[:, None] - means[:-1]) / np.diff(means)
        crossings = points[:-1] + fractions * np.diff(points)
        candidates = np.union1d(points, crossings[(fractions > 0) & (fractions < 1)])
    values = np.interp(candidates, points, means)
    is_inside = (values >= bounds[0] - tolerance) & (values <= bounds[1] + tolerance)
    run_ids = np.cumsum(~is_inside)
    is_in_step = is_inside & (np.bincount(run_ids, is_inside)[run_ids] > 1)
    if not is_in_step.any():
        return points
    candidates = candidates[is_in_step]
    is_joined = np.diff(run_ids[is_in_step]) == 0
    return candidates[select_largest_run(candidates, is_joined, sorted_values)]
