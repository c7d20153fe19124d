"""The periodic effects of a date: its month, weekday and hour, each net of the trend.

All dates here are local wall-clock times, in days from 1970-01-01.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import fdtrc
from scipy.stats import rankdata

from .effect_model import MAX_STEPS, TAIL_FRACTION, Effect, EffectModel, sample_evenly
from .local_time import ROUNDING_DAYS, move_to_month, to_month_index, to_month_start

# Not from `calendar`, whose names follow the locale.
_MONTHS = [
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
]  # fmt: skip
_WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_HOURS = [f"{hour:02}:00" for hour in range(24)]

# These constants are judgements.
_PREDICTION_BUDGET = 1000  # the target number of predictions for one periodic effect
_MIN_ROWS_PER_YEAR = 4  # moved through each year's months, however many years there are
_MIN_SMOOTHED_YEARS = 5  # from which a trend can lose half a year at each end to smoothing
_MIN_PERIODS = 2  # weeks or days in the data, below which a cycle is part of the trend
_ALPHA = 0.01  # significance level of the test that a pattern repeats
_ROUNDING_ERROR = 1e-7  # relative to the predictions; a smaller cycle is no effect
_MIN_SEASONAL_FRACTION = 0.001  # of the monthly series' variance, below which it is not adjusted


@dataclass(frozen=True, kw_only=True)
class Cycle:
    """A calendar cycle of fixed length, divided into equal phases that `labels` name."""

    component: str
    period: int  # in days
    origin: int  # a day on which a period starts
    labels: list[str]


_CYCLES = (
    Cycle(component="weekday", period=7, origin=4, labels=_WEEKDAYS),  # 1970-01-05 was a Monday
    Cycle(component="hour", period=1, origin=0, labels=_HOURS),
)


@dataclass(frozen=True, kw_only=True)
class Decomposition:
    """A date's effect, as a yearly season and a trend."""

    season: Effect
    dates: np.ndarray
    trend: np.ndarray  # the seasonally adjusted effect at `dates`


def _find_cycles(days: np.ndarray) -> list[Cycle]:
    """Return the cycles, longest first, that `days` spans repeatedly and rows_by_year within."""
    distinct_days = np.unique(days[~np.isnan(days)])
    if len(distinct_days) < 2:
        return []
    spacing = np.median(np.diff(distinct_days))
    return [
        cycle
        for cycle in _CYCLES
        if np.ptp(distinct_days) >= _MIN_PERIODS * cycle.period
        and spacing < cycle.period - ROUNDING_DAYS
    ]


def compute_cycle_effects(
    model: EffectModel, names: Sequence[str], days: np.ndarray
) -> Iterator[tuple[Cycle, Effect]]:
    """Yield the weekday and hour effects that repeat. A row is predicted throughout its period."""
    converter = model.get_time_converter(names[0])
    shuffled = model.sample.shuffled_indices
    for cycle in _find_cycles(days):
        phase_count = len(cycle.labels)
        phase_length = cycle.period / phase_count
        phases = np.floor((days - cycle.origin + ROUNDING_DAYS) / phase_length) % phase_count
        observed_phases = np.unique(phases[~np.isnan(phases)])
        if len(observed_phases) < 2:
            continue
        # The last step completes the period, and so measures the trend.
        steps = np.append(observed_phases, observed_phases[0] + phase_count) - observed_phases[0]
        starts = days - phase_length * (phases - observed_phases[0])
        is_inside = (starts >= np.nanmin(days)) & (starts + cycle.period <= np.nanmax(days))
        rows = shuffled[is_inside[shuffled]][: _PREDICTION_BUDGET // len(steps)]
        if not rows.size:
            continue
        predictions = model.predict_at(names, rows, starts[rows] + phase_length * steps[:, None])
        changes = np.diff(predictions, axis=0)
        periods = (starts[rows] - cycle.origin + ROUNDING_DAYS) // cycle.period
        by_period = pd.DataFrame(changes.T).groupby(periods).mean().dropna().to_numpy()
        if not _is_stable_season(by_period.ravel(), np.tile(observed_phases, len(by_period))):
            continue
        mean_changes = np.array([model.average(change, rows) for change in changes])
        effects = _accumulate_detrended(mean_changes, np.diff(steps))
        if effects.std() <= _ROUNDING_ERROR * np.nanmax(np.abs(predictions)):
            continue
        is_utc = converter.zone == "UTC" and (cycle.component == "hour" or not converter.is_local)
        suffix = " UTC" if is_utc else ""
        labels = [cycle.labels[int(phase)] + suffix for phase in observed_phases]
        row_effects = np.interp(phases[model.rows], observed_phases, effects)
        yield cycle, model.build_effect(labels, effects, row_effects, cycle.component)


def decompose_by_month(
    model: EffectModel, names: Sequence[str], days: np.ndarray
) -> Decomposition | None:
    """Split the date's effect into a yearly season and a trend. Return None if it has no season.

    The model's monthly series is accumulated a year at a time, on that year's rows. The season is
    the median change into each calendar month, which a single level shift does not distort.
    """
    sorted_rows = model.sort_rows(days)
    if not sorted_rows.size:
        return None
    row_months = to_month_index(days[sorted_rows])
    observed_phases = np.unique(row_months % 12)
    probabilities = [TAIL_FRACTION, 1 - TAIL_FRACTION]
    first_month, last_month = np.quantile(row_months, probabilities, method="nearest")
    months = np.arange(first_month, last_month + 1)
    months = months[np.isin(months % 12, observed_phases)]
    # The test needs two residual degrees of freedom.
    if len(observed_phases) < 2 or len(months) < len(observed_phases) + 3:
        return None

    changes = _compute_monthly_changes(
        model, names, days, sorted_rows, months, len(observed_phases)
    )
    phases = observed_phases.searchsorted(months % 12)
    if not _is_stable_season(changes, phases[:-1]):
        return None
    median_changes = pd.Series(changes).groupby(phases[:-1]).median().to_numpy()
    season = _accumulate_detrended(
        median_changes, np.diff(observed_phases, append=observed_phases[0] + 12)
    )
    season -= season.mean()
    series = np.append(0, np.cumsum(changes))
    if season.var() <= _MIN_SEASONAL_FRACTION * series.var():
        return None

    row_effects = np.full(model.sample.row_count, np.nan)
    row_effects[sorted_rows] = season[observed_phases.searchsorted(row_months % 12)]
    labels = [_MONTHS[month] for month in observed_phases]
    midpoints = (to_month_start(months) + to_month_start(months + 1)) / 2
    # A moving average over a year also removes a season whose amplitude changes.
    window = (
        len(observed_phases) if len(months) >= _MIN_SMOOTHED_YEARS * len(observed_phases) else 1
    )
    kernel = np.ones(window) / window
    dates = sample_evenly(np.convolve(midpoints, kernel, "valid"), MAX_STEPS + 1)
    trend = sample_evenly(np.convolve(series - season[phases], kernel, "valid"), MAX_STEPS + 1)
    effect = model.build_effect(labels, season, row_effects[model.rows], "month")
    return Decomposition(season=effect, dates=dates, trend=trend)


def _compute_monthly_changes(
    model: EffectModel,
    names: Sequence[str],
    days: np.ndarray,
    sorted_rows: np.ndarray,
    months: np.ndarray,
    months_per_year: int,
) -> np.ndarray:
    """Return the mean change in the prediction from each of `months` to the next."""
    row_months = to_month_index(days[sorted_rows])
    row_count = max(_PREDICTION_BUDGET // len(months), _MIN_ROWS_PER_YEAR)
    # A row for each year, which ends on the next year's first month. The last year is padded.
    year_starts = np.arange(0, len(months) - 1, months_per_year)
    years = months.take(year_starts[:, None] + np.arange(months_per_year + 1), mode="clip")
    rows_by_year = []
    for year in years:
        start = row_months.searchsorted(year[0])
        stop = max(row_months.searchsorted(year[-1], "right"), start + 1)
        rows_by_year.append(sample_evenly(sorted_rows[start:stop], row_count))
    rows = np.concatenate(rows_by_year)
    row_years = np.repeat(np.arange(len(years)), [len(year_rows) for year_rows in rows_by_year])
    targets = move_to_month(days[rows], years[row_years].T, keep_weekday=bool(_find_cycles(days)))
    predictions = model.predict_at(names, rows, targets)
    changes = [
        model.average(change[row_years == index], year_rows)
        for index, year_rows in enumerate(rows_by_year)
        for change in np.diff(predictions, axis=0)
    ]
    return np.array(changes[: len(months) - 1])


def _accumulate_detrended(changes: np.ndarray, widths: np.ndarray) -> np.ndarray:
    """Return the effect at the start of each step of one period, net of a linear trend."""
    detrended = changes - widths * changes.sum() / widths.sum()
    return np.append(0, np.cumsum(detrended[:-1]))


def _is_stable_season(changes: np.ndarray, phases: np.ndarray) -> bool:
    """Return whether `changes` differs between `phases`, in a one-way analysis of variance.

    This is the F test for stable seasonality. It is also applied to the ranks, because one large
    level shift hides a season from the test on the values.
    """
    between_df = len(np.unique(phases)) - 1
    within_df = len(changes) - between_df - 1
    if within_df < 1:
        return False
    for values in (changes, rankdata(changes)):
        means = pd.Series(values).groupby(phases).transform("mean").to_numpy()
        with np.errstate(all="ignore"):
            statistic = means.var() / between_df / ((values - means).var() / within_df)
        if fdtrc(between_df, within_df, statistic) < _ALPHA:
            return True
    return False
