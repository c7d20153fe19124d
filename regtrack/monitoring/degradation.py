"""Tests of whether a model's errors on new rows exceed its held-out errors, and where they do.

A metric is degraded only if its change is both large and statistically significant.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from ..data.profiling.reference_profile import Estimate, ReferenceProfile
from ..evaluation.estimates import COVERAGE, TOTALS, ScoredRows, format_percent
from ..evaluation.metrics import Metric
from ..evaluation.results import assign_equal_blocks
from ..formatting import format_significant
from ..scoring.columns.arrays import Columns
from ..scoring.columns.levels import MISSING_LEVEL, OTHER_LEVEL

# The smallest changes that count as degradation. All are judgements of practical importance.
_MIN_ERROR_INCREASE = 0.1  # relative to the expected error; doubled for a period or a level
_MIN_TOTAL_RATIO_CHANGE = 0.1
_MIN_COVERAGE_LOSS = 0.1
# The one-sided significance level of each metric's test. A judgement, to keep false alarms rare.
_ALPHA = 0.004
# With fewer clusters, a batch's between-cluster variance is unreliable. A judgement.
_MIN_CLUSTERS = 10
# Bounds the logarithm of an interval's factor, so that `math.exp` cannot overflow.
_MAX_LOG_FACTOR = 50
# The calendar periods that a batch may span before a longer unit is used: a month of days.
_MAX_PERIODS = 31
# The number of periods for a numeric time column. A judgement.
_NUMERIC_PERIOD_COUNT = 12
# The fewest rows with which a period or a level can be flagged. A judgement.
_MIN_SEGMENT_ROWS = 10
_DAYS_BY_PERIOD_UNIT = {"h": 1 / 24, "D": 1, "W": 7, "M": 30, "Q": 91, "Y": 365}
_SECONDS_PER_DAY = 86_400


class MetricComparison(NamedTuple):
    """One metric on new rows, compared with its expected value.

    Attributes
    ----------
    value : float
        The value on the new rows.
    low, high : float
        The 95% confidence interval of `value`.
    expected : float
        The value on the study's held-out rows, or NaN if it is not known.
    worse : bool
        Whether the metric has degraded.
    """

    value: float
    low: float
    high: float
    expected: float
    worse: bool


def _compute_critical_difference(observed: Estimate, expected: Estimate, is_ratio: bool) -> float:
    """Return the critical value of a one-sided two-sample t test at level `_ALPHA`.

    It applies to the difference of the estimates or, if `is_ratio`, to their log ratio. A small
    sample may lack the rare large errors, so both samples are given the larger standard deviation.
    """
    observed_se = observed.standard_error / (observed.value if is_ratio else 1)
    expected_se = expected.standard_error / (expected.value if is_ratio else 1)
    row_std = np.fmax(observed_se * observed.row_count**0.5, expected_se * expected.row_count**0.5)
    difference_se = row_std * (1 / observed.row_count + 1 / expected.row_count) ** 0.5
    if observed.cluster_count < _MIN_CLUSTERS:
        # Use the study's between-cluster variance as a lower bound.
        cluster_ratio = expected.cluster_count / observed.cluster_count
        difference_se = np.fmax(difference_se, expected_se * (1 + cluster_ratio) ** 0.5)
    degrees_of_freedom = max(observed.cluster_count + expected.cluster_count - 2, 1)
    return float(difference_se * stdtrit(degrees_of_freedom, 1 - _ALPHA))


def _compute_half_width(estimate: Estimate) -> float:
    """Return the half-width of `estimate`'s 95% t interval."""
    return float(stdtrit(estimate.cluster_count - 1, 0.975) * estimate.standard_error)


def _compare_losses(
    observed: Estimate, expected: Estimate | None, metric: Metric
) -> MetricComparison:
    """Compare two mean losses on the log scale, and report them in the units of `metric`."""
    log_factor = _compute_half_width(observed) / (observed.value or 1)
    factor = math.exp(min(log_factor, _MAX_LOG_FACTOR))
    error = metric.compute_error(observed.value)
    low = metric.compute_error(observed.value * (1 / factor))
    high = metric.compute_error(observed.value * factor)
    if expected is None:
        return MetricComparison(value=error, low=low, high=high, expected=np.nan, worse=False)
    expected_error = metric.compute_error(expected.value)
    is_worse = error >= (1 + _MIN_ERROR_INCREASE) * expected_error and error > 0
    if is_worse and expected.value > 0 and math.isfinite(observed.value):
        log_ratio = math.log(observed.value / expected.value)
        is_worse = log_ratio > _compute_critical_difference(observed, expected, is_ratio=True)
    return MetricComparison(
        value=error, low=low, high=high, expected=expected_error, worse=is_worse
    )


def _compare_fractions(
    observed: Estimate, expected: Estimate | None, worse_signs: list[int], min_change: float
) -> MetricComparison:
    """Compare two fractions by their difference, which is bad if its sign is in `worse_signs`."""
    half_width = _compute_half_width(observed)
    comparison = MetricComparison(
        value=observed.value,
        low=observed.value - half_width,
        high=observed.value + half_width,
        expected=np.nan,
        worse=False,
    )
    if expected is None:
        return comparison
    change = max(sign * (observed.value - expected.value) for sign in worse_signs)
    is_worse = change >= min_change and change > _compute_critical_difference(
        observed, expected, is_ratio=False
    )
    return comparison._replace(expected=expected.value, worse=is_worse)


def _invert_ratio(ratio: MetricComparison) -> MetricComparison:
    """Convert actual over predicted totals to predicted over actual, as a study reports them."""
    values = np.array([ratio.value, ratio.low, ratio.high, ratio.expected])
    with np.errstate(divide="ignore"):
        value, high, low, expected = 1 / values
    if ratio.low <= 0 <= ratio.high:  # the reciprocal is unbounded on the side of the estimate
        if value < 0:
            low = -np.inf
        else:
            high = np.inf
    return MetricComparison(value=value, low=low, high=high, expected=expected, worse=ratio.worse)


def compare_metrics(
    observed: Mapping[str, Estimate], expected: Mapping[str, Estimate], metrics: Sequence[Metric]
) -> dict[str, MetricComparison]:
    """Compare `metrics`, the total ratio and the coverage. The keys are the logged metric names."""
    comparisons = {
        metric.name: _compare_losses(observed[metric.name], expected.get(metric.name), metric)
        for metric in metrics
    }
    if TOTALS in observed:
        totals = _compare_fractions(
            observed[TOTALS], expected.get(TOTALS), [-1, 1], _MIN_TOTAL_RATIO_CHANGE
        )
        # A ratio that is closer to 1 than the study's is not degradation.
        is_worse = totals.worse and abs(totals.value - 1) > abs(totals.expected - 1)
        comparisons["total_ratio"] = _invert_ratio(totals)._replace(worse=is_worse)
    if COVERAGE in observed:
        coverage = _compare_fractions(
            observed[COVERAGE], expected.get(COVERAGE), [-1], _MIN_COVERAGE_LOSS
        )
        comparisons[COVERAGE] = coverage._replace(
            low=max(coverage.low, 0.0), high=min(coverage.high, 1.0)
        )
    return comparisons


def describe_comparisons(
    comparisons: Mapping[str, MetricComparison], metrics: Sequence[Metric]
) -> Iterator[str]:
    """Yield a sentence for the first comparison, and for every other one that is worse."""
    labels = {metric.name: metric.label for metric in metrics}
    for index, (name, comparison) in enumerate(comparisons.items()):
        if index > 0 and not comparison.worse:
            continue
        if name == COVERAGE:
            yield (
                f"Its 90% prediction intervals cover {format_percent(comparison.value)} of the "
                f"rows, against {format_percent(comparison.expected)} expected."
            )
        elif name in labels:
            yield _describe_error(labels[name], comparison)
        elif np.isinf(comparison.value):
            yield "The actual total is zero."
        else:
            yield (
                f"Its predictions add up to {format_percent(comparison.value)} of the actual "
                f"total, against {comparison.expected:.0%} expected."
            )


def _describe_error(label: str, comparison: MetricComparison) -> str:
    text = f"Its {label} is {format_significant(comparison.value)}"
    if np.isnan(comparison.expected):
        return f"{text}."
    text += f", against {format_significant(comparison.expected)} expected"
    if comparison.expected:
        text += f" ({comparison.value / comparison.expected - 1:+.0%})"
    is_large = comparison.value >= (1 + _MIN_ERROR_INCREASE) * comparison.expected > 0
    if is_large and not comparison.worse:
        text += ", which is not statistically significant"
    return f"{text}."


def _compute_segment_errors(
    scored: ScoredRows,
    metric: Metric,
    segment_ids: np.ndarray,
    expected_losses: np.ndarray,
    reference_row_counts: np.ndarray,
    test_count: int,
) -> pd.DataFrame:
    """Compare each segment's error with its expected error, by a z test on the log ratio.

    Parameters
    ----------
    scored : ScoredRows
        The responses, predictions and weights.
    metric : Metric
        The metric to report.
    segment_ids : numpy.ndarray
        Each row's period or level, numbered from 0.
    expected_losses : numpy.ndarray
        Each segment's expected mean loss.
    reference_row_counts : numpy.ndarray
        The number of rows from which each expected loss was estimated.
    test_count : int
        The number of tests, for the Bonferroni correction.
    """
    segment_count = len(expected_losses)
    weights = scored.weights
    losses = scored.compute_losses(metric)

    def sum_by_segment(values: np.ndarray) -> np.ndarray:
        return np.bincount(segment_ids, values, segment_count)

    weight_sums = sum_by_segment(weights)
    squared_weight_sums = sum_by_segment(weights**2)
    loss_sums = sum_by_segment(weights * losses)
    actual_totals = sum_by_segment(weights * scored.actual)
    predicted_totals = sum_by_segment(weights * scored.predicted)
    row_counts = np.bincount(segment_ids, minlength=segment_count)
    with np.errstate(all="ignore"):
        mean_losses = loss_sums / weight_sums
        # The coefficient of variation of a row's loss is pooled, because most segments are small.
        loss_variation = np.nanstd(losses / mean_losses[segment_ids])
        inverse_sizes = squared_weight_sums / weight_sums**2 + 1 / reference_row_counts
        z_scores = np.log(mean_losses / expected_losses) / (loss_variation * np.sqrt(inverse_sizes))
        errors = np.sqrt(mean_losses) if metric.is_root else mean_losses
        expected_errors = np.sqrt(expected_losses) if metric.is_root else expected_losses
        is_large = errors >= (1 + 2 * _MIN_ERROR_INCREASE) * expected_errors
        is_significant = z_scores > -ndtri(_ALPHA / test_count)
        columns = {
            "rows": row_counts,
            metric.name: errors,
            "expected": expected_errors,
            "total_ratio": predicted_totals / actual_totals,
            "grown": is_large & is_significant & (row_counts >= _MIN_SEGMENT_ROWS),
            "excess": np.nan_to_num((mean_losses - expected_losses) * weight_sums),
        }
    return pd.DataFrame(columns)


def compute_errors_by_period(
    scored: ScoredRows,
    metric: Metric,
    expected_loss: Estimate,
    times: np.ndarray,
    has_dates: bool,
    time_zone: str | None,
) -> pd.DataFrame:
    """Return the error in each period: calendar periods for dates, or else equal blocks."""
    has_time = np.isfinite(times)
    scored = scored.take(has_time)
    times = times[has_time]
    if has_dates:
        period_ids, start_times = _assign_calendar_periods(times, time_zone)
    else:
        period_ids = assign_equal_blocks(times, _NUMERIC_PERIOD_COUNT)
        start_times = pd.Series(times).groupby(period_ids).min()
    period_count = len(start_times)
    table = _compute_segment_errors(
        scored,
        metric,
        period_ids,
        expected_losses=np.full(period_count, expected_loss.value, dtype=float),
        reference_row_counts=np.full(period_count, expected_loss.row_count, dtype=float),
        test_count=period_count,
    )
    return table.drop(columns="excess").set_axis(pd.Index(start_times, name="from"))


def _assign_calendar_periods(
    days: np.ndarray, time_zone: str | None
) -> tuple[np.ndarray, pd.Series]:
    """Return each row's period in `time_zone`, and the first hour or day of each period's rows."""
    duration = np.ptp(days)
    suitable_units = (
        unit for unit, length in _DAYS_BY_PERIOD_UNIT.items() if duration / length < _MAX_PERIODS
    )
    unit = next(suitable_units, "Y")
    seconds = np.round(days * _SECONDS_PER_DAY).astype("int64")
    utc_times = pd.to_datetime(seconds, unit="s", utc=True)
    local_times = utc_times.tz_convert(time_zone or "UTC").tz_localize(None)
    if unit == "h" and local_times.is_normalized:
        unit = "D"
    period_ids = local_times.to_period(unit).factorize(sort=True)[0]
    first_times = pd.Series(local_times).groupby(period_ids).min()
    return period_ids, first_times.dt.floor("h" if unit == "h" else "D")


def compute_errors_by_level(
    scored: ScoredRows,
    metric: Metric,
    expected_loss: Estimate,
    columns: Columns,
    profile: ReferenceProfile,
) -> pd.DataFrame:
    """Return the error at each frequent level of each factor, largest excess error first."""
    factors = {name: feature for name, feature in profile.inputs.items() if feature.levels}
    test_count = sum(len(feature.bin_fractions) + 1 for feature in factors.values())
    tables = []
    for name, feature in factors.items():
        # Segment 0 is for missing values.
        level_ids = feature.assign_bins(columns.get(name, feature.column_type)) + 1
        level_loss_ratios = profile.by_level.get(name, np.ones(len(feature.bin_fractions)))
        loss_ratios = np.array([1.0, *level_loss_ratios])
        fractions = np.array([feature.missing_fraction, *feature.bin_fractions])
        table = _compute_segment_errors(
            scored,
            metric,
            level_ids,
            expected_losses=expected_loss.value * loss_ratios,
            reference_row_counts=1 + min(expected_loss.row_count, feature.row_count) * fractions,
            test_count=test_count,
        )
        table.insert(0, "level", [MISSING_LEVEL, *feature.levels, OTHER_LEVEL])
        tables.append(table[table["rows"] > 0].assign(column=name).set_index("column"))
    if not tables:
        return pd.DataFrame()
    ranked = pd.concat(tables).sort_values(["grown", "excess"], ascending=False, kind="stable")
    return ranked.drop(columns="excess")
