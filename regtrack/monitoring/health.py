"""Comparing a scored batch with a model's reference profile, and describing the result."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pandas as pd

from ..data.profiling.feature_profile import compute_group_collision_probability
from ..data.profiling.reference_profile import Estimate, ReferenceProfile
from ..errors import format_names
from ..evaluation.analyses.conformal import is_covered
from ..evaluation.error_sums import ErrorSums
from ..evaluation.estimates import (
    COVERAGE,
    ScoredRows,
    encode_clusters,
    estimate_metrics,
    get_monitored_metrics,
)
from ..evaluation.inference import estimate_ratio
from ..evaluation.results import assign_clusters
from ..scoring.columns.arrays import NUMBER, Columns
from ..scoring.columns.levels import MISSING_LEVEL, OTHER_LEVEL
from ..solvers.families import parse_family
from . import degradation, drift
from .degradation import MetricComparison

Status = Literal["ok", "drifted", "degraded"]

# The fewest rows on which errors are checked. A judgement.
_MIN_ROWS = 5
# The drifted inputs that a message describes; the others are only named. A judgement.
_MAX_DESCRIBED_INPUTS = 3
# A message names a level if its error ratio exceeds the average by this factor. A judgement.
_MIN_RELATIVE_ERROR_RATIO = 1.2
# Cohen's conventional threshold for a large h.
_LARGE_EFFECT_SIZE = 0.8
_PSEUDO_LEVEL_LABELS = {MISSING_LEVEL: "missing", OTHER_LEVEL: "a rare or new level"}


@dataclass(frozen=True)
class Health:
    """The result of `regtrack.monitor`.

    Attributes
    ----------
    status : {"ok", "drifted", "degraded"}
        "degraded" if the errors have increased, else "drifted" if the inputs or the predictions
        have changed, else "ok".
    message : str
        A description of the status.
    metrics : dict of str to float
        Row counts, and each error metric with its `_low`, `_high` and `_expected` values.
    drift : pandas.DataFrame
        One row per input, in descending order of the model's `dependence` on it, with whether it
        has `drifted` and a description of the `change`.
    by_period, by_level : pandas.DataFrame
        The error in each period and at each factor level. `grown` is whether it has increased.
    skipped : tuple of str
        The checks that could not be made, with their causes.
    verdicts : dict of str to MetricComparison
        For each metric: its `value`, its confidence interval (`low`, `high`), its `expected` value
        and whether it is `worse`.
    model : str
        The model's URI or directory, as it was passed.
    version : str or None
        The model's version in the registry.
    run_id : str or None
        The id of the monitoring run, if it was logged.
    url : str or None
        The address of that run's report in the MLflow UI.
    """

    status: Status
    message: str
    metrics: dict[str, float]
    drift: pd.DataFrame
    by_period: pd.DataFrame = field(default_factory=pd.DataFrame)
    by_level: pd.DataFrame = field(default_factory=pd.DataFrame)
    skipped: tuple[str, ...] = ()
    verdicts: dict[str, MetricComparison] = field(default_factory=dict)
    model: str = ""
    version: str | None = None
    run_id: str | None = None
    url: str | None = None

    def __repr__(self) -> str:
        skipped_lines = [f"- {cause}" for cause in self.skipped]
        return "\n".join([f"{self.status}: {self.message}", *skipped_lines])


@dataclass(frozen=True, kw_only=True)
class ScoredBatch:
    """New rows, with a model's predictions for them."""

    columns: Columns
    predicted: np.ndarray  # NaN where the model has no prediction
    interval_bounds: np.ndarray | None  # lower and upper bounds of the 90% prediction intervals
    has_unseen_level: np.ndarray | None  # None if that is not known
    weights: np.ndarray | None
    groups: np.ndarray | None
    times: np.ndarray | None  # the study's time column or, if it had none, the first date column
    has_dates: bool  # whether `times` are dates
    time_zone: str | None


def evaluate_batch(
    batch: ScoredBatch, profile: ReferenceProfile, dependence: dict[str, float]
) -> Health:
    """Test `batch` for drift and degradation. `dependence` is the importance of each input."""
    row_count = batch.columns.row_count
    is_scored = np.isfinite(batch.predicted)
    weights = np.ones(row_count) if batch.weights is None else batch.weights
    structure = _compute_batch_structure(batch, profile)
    drift_table = drift.compute_input_drift(
        batch.columns, is_scored, profile, structure, dependence
    )
    drifted_inputs = drift_table[drift_table["drifted"]]
    metrics: dict[str, float] = {
        "rows": row_count,
        "rows_unscored": int(row_count - is_scored.sum()),
        "columns_drifted": len(drifted_inputs),
    }
    if batch.has_unseen_level is not None:
        metrics["rows_unseen_level"] = int(batch.has_unseen_level.sum())

    described_changes = drifted_inputs["change"].head(_MAX_DESCRIBED_INPUTS)
    sentences = [f"In {name!r}, {change}." for name, change in described_changes.items()]
    if len(drifted_inputs) > _MAX_DESCRIBED_INPUTS:
        other_names = drifted_inputs.index[_MAX_DESCRIBED_INPUTS:]
        sentences.append(f"Also drifted: {format_names(other_names)}.")
    has_drifted = len(drifted_inputs) > 0
    is_usable = is_scored & (weights > 0)
    if profile.prediction_moments and is_usable.any():
        shift, is_drift = drift.detect_prediction_shift(
            batch.predicted[is_usable], weights[is_usable], profile, structure
        )
        metrics["prediction_shift"] = shift
        if is_drift:
            has_drifted = True
            sentences.append(f"The mean prediction has moved by {shift:+.2f} standard deviations.")
    if profile.inputs and not has_drifted:
        sentences.append(_describe_no_drift(drift_table, profile))
    if unscored_count := metrics["rows_unscored"]:
        sentences.append(
            f"It returns no finite prediction for {unscored_count:,} of the {row_count:,} rows."
        )
    if unseen_count := metrics.get("rows_unseen_level"):
        subject = "1 row has" if unseen_count == 1 else f"{unseen_count:,} rows have"
        sentences.append(f"{subject} a level that is not in the training data.")

    health = Health(
        status="drifted" if has_drifted else "ok",
        message="Its errors are not known.",
        metrics=metrics,
        drift=drift_table,
    )
    health = _add_error_checks(health, batch, profile, is_usable, weights)
    return replace(health, message=" ".join([health.message, *sentences]))


def _describe_no_drift(drift_table: pd.DataFrame, profile: ReferenceProfile) -> str:
    """Return the sentence that no input has drifted, with any qualification."""
    changed_names = drift_table.index[drift_table["distance"] >= _LARGE_EFFECT_SIZE]
    if profile.time_column and len(changed_names):
        return (
            "No input has drifted, if seasonality explains the change in "
            f"{format_names(changed_names)}."
        )
    if not profile.prediction_moments:
        # A model in format 1 has no profile of its predictions or of its numeric inputs.
        return f"No input has drifted among those checked ({format_names(profile.inputs)})."
    return "No input has drifted."


def _compute_batch_structure(batch: ScoredBatch, profile: ReferenceProfile) -> drift.BatchStructure:
    """Measure `batch`'s duration and grouping.

    If it has no times or no groups, assume the training data's rows per unit time or per group.
    """
    row_count = batch.columns.row_count
    if profile.period and batch.times is not None and np.isfinite(batch.times).any():
        duration = np.nanmax(batch.times) - np.nanmin(batch.times)
        relative_duration = duration / (np.ptp(profile.period) or 1)
    else:
        relative_duration = row_count / (profile.row_count or row_count)
    if batch.groups is None:
        group_size = profile.group_collision_probability * profile.row_count
        collision_probability = min(group_size / row_count, 1)
    else:
        collision_probability = compute_group_collision_probability(batch.groups)
    return drift.BatchStructure(
        group_collision_probability=collision_probability, relative_duration=relative_duration
    )


def _add_error_checks(
    health: Health,
    batch: ScoredBatch,
    profile: ReferenceProfile,
    is_usable: np.ndarray,
    weights: np.ndarray,
) -> Health:
    """Add the errors on the rows in `is_usable`, and replace the message if they can be checked."""
    family = parse_family(profile.family)
    response = profile.response
    if response is None or response not in batch.columns.frame.columns:
        cause = f"the data has no column {response!r}" if response else "target= was not passed"
        return _add_skipped(health, f"Errors were not checked, because {cause}.")
    actual = batch.columns.get(response, NUMBER)
    is_valid = np.isfinite(actual) & family.is_valid_response(actual)
    if invalid_count := int((~is_valid & ~np.isnan(actual)).sum()):
        health = _add_skipped(
            health,
            f"Responses were excluded ({invalid_count:,}), because they are infinite or outside "
            f"the {family.name} family's range.",
        )
    rows = np.flatnonzero(is_usable & is_valid)
    if len(rows) < _MIN_ROWS:
        cause = f"fewer than {_MIN_ROWS} rows have both a valid response and a prediction"
        if batch.weights is not None:
            cause += ", with a positive weight"
        return _add_skipped(health, f"Errors were not checked, because {cause}.")

    metrics = get_monitored_metrics(profile.metric, family)
    primary_metric = metrics[0]
    if primary_metric.name != profile.metric:
        health = _add_skipped(
            health, f"The study's metric {profile.metric} is a function, and was not saved."
        )
    groups = None if batch.groups is None else batch.groups[rows]
    times = None if batch.times is None else batch.times[rows]
    clusters = encode_clusters(
        assign_clusters(len(rows), groups, times if profile.time_column else None)
    )
    scored = ScoredRows(actual[rows], batch.predicted[rows], weights[rows], clusters)
    observed = estimate_metrics(scored, metrics)
    if batch.interval_bounds is None:
        health = _add_skipped(
            health, "Coverage was not checked, because the model has no 90% prediction intervals."
        )
    else:
        is_inside = is_covered(scored.actual, *batch.interval_bounds[:, rows])
        observed[COVERAGE] = estimate_ratio(is_inside, np.ones(len(rows)), clusters)
    expected = profile.expected_metrics
    if batch.weights is None and profile.unweighted_metrics:
        expected = profile.unweighted_metrics
    if not expected:
        health = _add_skipped(
            health, "Degradation was not checked, because the model's held-out error is not known."
        )
    comparisons = degradation.compare_metrics(observed, expected, metrics)

    unknown_loss = Estimate(value=np.nan, standard_error=np.nan, row_count=1, cluster_count=1)
    expected_loss = expected.get(primary_metric.name, unknown_loss)
    by_level = degradation.compute_errors_by_level(
        scored, primary_metric, expected_loss, batch.columns.take(rows), profile
    )
    by_period = pd.DataFrame()
    if times is not None and np.isfinite(times).any():
        by_period = degradation.compute_errors_by_period(
            scored, primary_metric, expected_loss, times, batch.has_dates, batch.time_zone
        )
    sentences = [
        *degradation.describe_comparisons(comparisons, metrics),
        *_describe_degraded_segments(by_period, by_level, primary_metric.name),
    ]

    error_sums = ErrorSums.from_predictions(scored.actual, scored.predicted, scored.weights)
    error_metrics = {
        "rows_judged": len(rows),
        **_flatten_comparisons(comparisons),
        "mse": error_sums.mse,
        "r2": error_sums.r2,
    }
    if expected_loss.value:
        primary_comparison = comparisons[primary_metric.name]
        error_metrics["error_ratio"] = primary_comparison.value / primary_comparison.expected
    finite_metrics = {key: value for key, value in error_metrics.items() if np.isfinite(value)}
    is_degraded = any(comparison.worse for comparison in comparisons.values())
    return replace(
        health,
        status="degraded" if is_degraded else health.status,
        message=" ".join(sentences),
        metrics=health.metrics | finite_metrics,
        by_period=by_period,
        by_level=by_level,
        verdicts=comparisons,
    )


def _add_skipped(health: Health, message: str) -> Health:
    return replace(health, skipped=(*health.skipped, message))


def _flatten_comparisons(comparisons: dict[str, MetricComparison]) -> dict[str, float]:
    """Return the values of `comparisons` by their keys in `Health.metrics`."""
    values = {}
    for name, comparison in comparisons.items():
        values[name] = float(comparison.value)
        values[f"{name}_low"] = float(comparison.low)
        values[f"{name}_high"] = float(comparison.high)
        values[f"{name}_expected"] = float(comparison.expected)
    return values


def _describe_degraded_segments(
    by_period: pd.DataFrame, by_level: pd.DataFrame, metric_name: str
) -> list[str]:
    """Return sentences on where the error has increased, unless it has increased everywhere."""
    sentences = []
    if len(by_period) and 0 < by_period["grown"].sum() < len(by_period):
        degraded_periods = by_period.index[by_period["grown"]]
        first_period = str(degraded_periods[0]).removesuffix(" 00:00:00").removesuffix(".0")
        sentences.append(
            f"The error is significantly higher than expected in {len(degraded_periods)} of "
            f"{len(by_period)} periods, first from {first_period}."
        )
    if len(by_level):
        error_ratios = (by_level[metric_name] / by_level["expected"]).to_numpy()
        mean_ratio = np.average(error_ratios, weights=by_level["rows"])
        is_above_average = error_ratios > _MIN_RELATIVE_ERROR_RATIO * mean_ratio
        degraded_levels = by_level.loc[by_level["grown"] & is_above_average, "level"]
        if len(degraded_levels):
            column_name, level = next(iter(degraded_levels.items()))
            label = _PSEUDO_LEVEL_LABELS.get(level, repr(level))
            sentences.append(
                f"The error has increased more than average where {column_name!r} is {label}."
            )
    return sentences
