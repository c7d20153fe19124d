"""The effect of one variable on predictions: accumulated local effects (Apley and Zhu, 2020).

A row is moved only a short distance from its own value, so that the model is not evaluated on
combinations that the data lacks. Where a step cannot be short, `support` decides whether it counts.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..scoring.columns.arrays import DATE, Levels
from ..scoring.columns.levels import MISSING_LEVEL
from ..scoring.rounding import MIN_SHARED_ROWS
from .disclosure import mask_rare_values
from .effect_model import (
    MAX_MOVED_ROWS,
    MAX_STEPS,
    TAIL_FRACTION,
    Effect,
    EffectModel,
    ExcludedRows,
    sample_evenly,
)
from .local_time import to_timestamps
from .seasonality import compute_cycle_effects, decompose_by_month
from .support import (
    find_confounder,
    find_empty_intervals,
    select_largest_run,
    select_neighbors,
    trim_to_bounds,
)

# These constants are judgements.
_MAX_LEVELS = 20  # in a factor's table
_MIN_ROWS_PER_LEVEL = 4  # moved to the other levels, however many levels there are
_MAX_ROWS_PER_SIDE = 50  # moved across an empty interval from each side, to validate the step
# In standard deviations of the predictions: how far two estimates of a step may differ.
_MAX_DISAGREEMENT = 0.25


def compute_effects(model: EffectModel, names: Sequence[str]) -> list[Effect]:
    """Return the main effect of `names[0]`, then any of calendar cycles and of missing values."""
    column = model.sample.get_column(names[0])
    if isinstance(column, Levels):
        return [_compute_level_effect(model, names, column)]
    curve = _CurveBuilder(model, names, model.get_time_converter(names[0]).to_local(column))
    cycles = []
    decomposition = None
    if curve.is_date:
        cycles = list(compute_cycle_effects(model, names, curve.values))
        decomposition = decompose_by_month(model, names, curve.values)
    if decomposition:
        trend = curve.build_effect(decomposition.dates, decomposition.trend)
        effects = [trend, decomposition.season]
    else:
        period = max((cycle.period for cycle, _ in cycles), default=0)
        effects = [curve.accumulate_steps(period)]
    effects += [effect for _, effect in cycles]
    is_missing = np.isnan(column)
    if is_missing.any() and not is_missing.all():
        indicator = Levels(is_missing.astype(int), ("given", "missing"), "given")
        effects.append(_compute_level_effect(model, names, indicator, "missing"))
    return effects


def _compute_tolerance(model: EffectModel) -> float:
    return _MAX_DISAGREEMENT * model.compute_variance(model.predictions) ** 0.5


class _CurveBuilder:
    """Computes the effect of a number, or of a date whose `values` are in local time."""

    def __init__(self, model: EffectModel, names: Sequence[str], values: np.ndarray) -> None:
        self.model = model
        self.names = names
        self.values = values
        self.sorted_rows = model.sort_rows(values)
        self.sorted_values = values[self.sorted_rows]
        self.is_date = model.sample.get_column_type(names[0]) == DATE
        self.is_continuous = len(np.unique(self.sorted_values)) > MAX_STEPS + 1
        self.period = 0  # in days; a moved row keeps its phase within it

    def accumulate_steps(self, period: int) -> Effect:
        """Return the effect as the cumulative sum of the mean changes across its steps.

        If `period` is not 0, steps are multiples of that many days, so that a cycle does not leak
        into the trend.
        """
        sorted_values = self.sorted_values
        points = _choose_points(sorted_values) if self.is_continuous else np.unique(sorted_values)
        if len(points) < 2:
            return self.build_effect(points, np.zeros(len(points)))
        empty_intervals = find_empty_intervals(sorted_values, points[0], points[-1])
        points = np.union1d(points, empty_intervals)
        if 0 < period <= np.ptp(points):
            points = np.unique(points[0] + (points - points[0]) // period * period)
            self.period = period
        # By step index: the rows on each side of the step's empty interval.
        neighbors = {}
        for start, end in empty_intervals:
            step_index = int(points.searchsorted((start + end) / 2)) - 1
            if step_index < len(points) - 1:
                sides = select_neighbors(sorted_values, start, end)
                neighbors[step_index] = [self.sorted_rows[side] for side in sides]
        changes = self._compute_changes(points, neighbors)
        effects = np.append(0, np.cumsum(changes))
        confounders = self._find_confounded_steps(points, changes, neighbors)
        if not confounders:
            return self.build_effect(points, effects)
        is_joined = ~np.isin(np.arange(len(changes)), list(confounders))
        run = select_largest_run(points, is_joined, sorted_values)
        return self._build_partial_effect(points, effects, run, confounders)

    def build_effect(
        self, points: np.ndarray, effects: np.ndarray, is_included: np.ndarray | bool = True
    ) -> Effect:
        """Return the effect that interpolates `effects`, averaged over the rows `is_included`."""
        model = self.model
        row_effects = np.full(len(model.rows), np.nan)
        reported_points = points
        if len(points):
            row_effects = np.interp(self.values[model.rows], points, effects)
            row_effects = np.where(is_included, row_effects, np.nan)
            means = model.compute_means(effects, row_effects)
            trimmed_points = trim_to_bounds(
                points, means, model.bounds, self.sorted_values, self.is_continuous
            )
            reported_points = mask_rare_values(trimmed_points, self.sorted_values, self.is_date)
            effects = np.interp(reported_points, points, effects)
        values = to_timestamps(reported_points) if self.is_date else reported_points
        return model.build_effect(values, effects, row_effects)

    def _build_partial_effect(
        self, points: np.ndarray, effects: np.ndarray, run: slice, confounders: dict[int, str]
    ) -> Effect:
        """Return the effect over `points[run]`, and a comparison with the larger excluded side."""
        model = self.model
        values = self.values[model.rows]
        is_below = (values < points[run.start]) & (run.start > 0)
        is_above = (values > points[run.stop - 1]) & (run.stop < len(points))
        effect = self.build_effect(points[run], effects[run], ~is_below & ~is_above)
        is_upper_side = bool(run.start == 0 or is_above.sum() > is_below.sum())
        is_excluded = is_above if is_upper_side else is_below
        excluded = ExcludedRows(
            is_above=is_upper_side,
            confounder=confounders[run.stop - 1 if is_upper_side else run.start - 1],
            difference=model.average_subset(is_excluded) - model.average_subset(~is_excluded),
        )
        return replace(effect, excluded=excluded)

    def _predict_changes(self, rows: np.ndarray, endpoints: np.ndarray) -> np.ndarray:
        """Return the change in each row's prediction from `endpoints[0]` to `endpoints[1]`."""
        targets = np.broadcast_to(endpoints, (2, len(rows)))
        if self.period:
            phase = self.values[rows] - targets[0]
            targets = targets + phase - self.period * np.round(phase / self.period)
        start_predictions, end_predictions = self.model.predict_at(self.names, rows, targets)
        return end_predictions - start_predictions

    def _compute_changes(
        self, points: np.ndarray, neighbors: dict[int, list[np.ndarray]]
    ) -> np.ndarray:
        """Return the mean change across each step, for the rows that are in it or next to it."""
        starts = self.sorted_values.searchsorted(points[:-1])
        stops = np.maximum(self.sorted_values.searchsorted(points[1:], "right"), starts + 1)
        rows_by_step = []
        for step_index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            rows = np.concatenate(neighbors.get(step_index, [self.sorted_rows[start:stop]]))
            rows_by_step.append(sample_evenly(rows, MAX_MOVED_ROWS // len(starts)))
        row_steps = np.repeat(np.arange(len(rows_by_step)), [len(rows) for rows in rows_by_step])
        endpoints = points[[row_steps, row_steps + 1]]
        changes = self._predict_changes(np.concatenate(rows_by_step), endpoints)
        mean_changes = [
            self.model.average(changes[row_steps == step_index], rows)
            for step_index, rows in enumerate(rows_by_step)
        ]
        return np.array(mean_changes)

    def _find_confounded_steps(
        self, points: np.ndarray, changes: np.ndarray, neighbors: dict[int, list[np.ndarray]]
    ) -> dict[int, str]:
        """Return, by step index, the variable that makes a step an extrapolation.

        If another variable separates the rows on the two sides of an empty interval, no row shows
        the effect of crossing it alone. The step still counts if the model is linear there: the
        rows of both sides change by the slope of the rest of the curve.
        """
        model = self.model
        widths = np.diff(points)
        is_reference = ~np.isin(np.arange(len(changes)), list(neighbors))
        if not is_reference.any():
            is_reference[:] = True
        slope = changes[is_reference].sum() / widths[is_reference].sum()
        candidates = [name for name in model.design.inputs if name not in self.names]
        confounders = {}
        for step_index, sides in neighbors.items():
            lower_rows, upper_rows = (sample_evenly(rows, _MAX_ROWS_PER_SIDE) for rows in sides)
            confounder = find_confounder(model.sample, candidates, lower_rows, upper_rows)
            if not confounder:
                continue
            endpoints = points[step_index : step_index + 2, None]
            row_changes = self._predict_changes(np.append(lower_rows, upper_rows), endpoints)
            deviations = row_changes - slope * widths[step_index]
            lower_deviation = model.average(deviations[: len(lower_rows)], lower_rows)
            upper_deviation = model.average(deviations[len(lower_rows) :], upper_rows)
            if max(abs(lower_deviation), abs(upper_deviation)) > _compute_tolerance(model):
                confounders[step_index] = confounder
        return confounders


def _choose_points(sorted_values: np.ndarray) -> np.ndarray:
    """Return quantiles of `sorted_values`, and more points where a long tail would be one step."""
    probabilities = np.linspace(TAIL_FRACTION, 1 - TAIL_FRACTION, MAX_STEPS + 1)
    quantiles = np.quantile(sorted_values, probabilities, method="nearest")
    grid, spacing = np.linspace(quantiles[0], quantiles[-1], MAX_STEPS // 2, retstep=True)
    is_isolated = np.abs(grid[:, None] - quantiles).min(axis=1) > spacing / 2
    return np.union1d(quantiles, sorted_values[sorted_values.searchsorted(grid[is_isolated])])


def _compute_level_effect(
    model: EffectModel, names: Sequence[str], column: Levels, component: str = ""
) -> Effect:
    """Compare each pair of levels on the rows of those two, and combine the comparisons.

    With a `component`, `column` is derived from the variable, which varies within a level.
    """
    shuffled = model.sample.shuffled_indices
    codes = _select_levels(model, names, column)
    labels = np.array([*column.names, MISSING_LEVEL], object)[codes]
    row_codes = column.codes[model.rows]
    if not codes.size:
        return model.build_effect(labels, np.zeros(0), np.zeros(len(row_codes)), component)
    level_count = len(codes)
    fractions = np.array([model.weights[column.codes == code].sum() for code in codes])
    fractions /= fractions.sum()
    max_rows = max(2 * MAX_MOVED_ROWS // level_count**2, _MIN_ROWS_PER_LEVEL)
    rows_by_level = [shuffled[column.codes[shuffled] == code][:max_rows] for code in codes]
    rows = np.concatenate(rows_by_level)
    donors = [
        np.resize(level_rows if component else level_rows[:1], len(rows))
        for level_rows in rows_by_level
    ]
    predictions = model.predict_from_donors(
        names, np.tile(rows, level_count), np.concatenate(donors)
    ).reshape(level_count, -1)
    # changes[i, j] is the mean change when the rows of level i take level j.
    changes = np.empty((level_count, level_count))
    for index, level_rows in enumerate(rows_by_level):
        level_predictions = predictions[:, column.codes[rows] == codes[index]]
        row_changes = level_predictions - level_predictions[index]
        changes[index] = [model.average(change, level_rows) for change in row_changes]
    weighted_changes = fractions[:, None] * changes
    contrasts = (weighted_changes - weighted_changes.T) / (fractions[:, None] + fractions)
    effects = fractions @ contrasts
    row_effects = pd.Series(effects, codes).reindex(row_codes).to_numpy()
    effect = model.build_effect(labels, effects, row_effects, component)

    is_additive = np.abs(changes + changes.T).max() <= _compute_tolerance(model)
    if is_additive or np.ptp(effect.table["prediction"]) <= np.ptp(model.bounds):
        return effect
    # The model extrapolates when a row takes another level, so compare the levels' observed rows.
    means = [model.average_subset(row_codes == code) for code in codes]
    table = effect.table.assign(prediction=means)[np.isin(codes, row_codes)]
    return replace(effect, table=table.reset_index(drop=True), is_marginal=True)


def _select_levels(model: EffectModel, names: Sequence[str], column: Levels) -> np.ndarray:
    """Return the codes of the most frequent levels and, of many, those with extreme effects."""
    counts = pd.Series(column.codes).value_counts()
    selected = counts.index[counts >= MIN_SHARED_ROWS]
    if len(selected) > _MAX_LEVELS:
        changes = pd.Series(model.compute_permutation_changes(names, len(model.rows)))
        by_level = changes.groupby(column.codes[model.rows])
        ranked = by_level.mean()[by_level.count() >= MIN_SHARED_ROWS].sort_values().index
        extreme_count = _MAX_LEVELS // 4
        selected = ranked[:extreme_count].append([ranked[-extreme_count:], selected]).unique()
    return np.sort(selected[:_MAX_LEVELS])
