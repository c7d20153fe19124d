"""Building a model's reference profile: the inputs and errors that monitoring expects."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from ...data.profiling.feature_profile import (
    add_dropped_missing_fraction,
    compute_feature_profile,
    compute_group_collision_probability,
)
from ...data.profiling.reference_profile import Estimate, FeatureProfile, ReferenceProfile
from ...data.profiling.validation import profile_columns
from ...data.table.sample import RowSample
from ...scoring.columns.arrays import FACTOR, NUMBER
from ...scoring.design import Design
from ..estimates import (
    COVERAGE,
    ScoredRows,
    encode_clusters,
    estimate_metrics,
    get_monitored_metrics,
)
from ..metrics import Metric
from ..predictions import ModelEvaluation
from ..results import assign_clusters
from .conformal import LOGGED_LEVEL, predict_calibration_rows

# The most recent held-out rows of a time series give its expected errors. These are judgements.
_RECENT_FRACTION = 0.2  # of the held-out rows, if there is no test set
_MIN_RECENT_ROWS = 200
_MIN_RECENT_TIMES = 8  # distinct times
_PRIOR_ROWS = 20  # pseudo-observations at the mean loss, added to each level; a judgement
_FACTOR_FUNCTIONS = ("factor", "as.factor", "relevel")


def get_monitored_column_types(design: Design) -> dict[str, str]:
    """Return each input's column type. A number that the model uses as a factor is a factor."""
    column_types = {name: design.column_types[name] for name in design.inputs}
    for variable in design.variables.values():
        expr = variable.expr
        is_factor = expr.op == "group" or (expr.op == "call" and expr.value in _FACTOR_FUNCTIONS)
        if is_factor and expr.args[0].op == "name" and column_types[expr.args[0].value] == NUMBER:
            column_types[expr.args[0].value] = FACTOR
    return column_types


def build_reference_profile(
    evaluation: ModelEvaluation, metrics: Mapping[str, float]
) -> ReferenceProfile:
    """Return the reference profile to save with a model. `metrics` are the analyses' results."""
    study = evaluation.study
    table = study.table
    sample = RowSample.from_rows(study.train)
    feature_profiles = _profile_inputs(evaluation, sample)
    groups, times = table.get_groups_and_times(study.train.positions)
    train_errors = evaluation.train_errors
    centered_mean = train_errors.predicted / train_errors.weight_sum
    variance = max(train_errors.predicted_squared / train_errors.weight_sum - centered_mean**2, 0.0)
    collision_probability = 0.0 if groups is None else compute_group_collision_probability(groups)
    profile = ReferenceProfile(
        response=study.response,
        weights_column=table.weights_column,
        group_column=table.role_columns.group,
        time_column=table.role_columns.time,
        metric=study.metric.name,
        family=str(study.family),
        row_count=study.train.row_count,
        period=() if times is None else (float(times.min()), float(times.max())),
        group_collision_probability=collision_probability,
        inputs=feature_profiles,
        prediction_moments=(float(centered_mean + study.response_center), float(variance**0.5)),
    )
    scored = _select_reference_rows(evaluation)
    if scored is None:
        return profile

    monitored_metrics = get_monitored_metrics(study.metric.name, study.family)
    coverage = {COVERAGE: _estimate_coverage(evaluation, metrics, scored)}
    expected_metrics = estimate_metrics(scored, monitored_metrics) | coverage
    unweighted_metrics = {}
    if table.weights_column:
        unweighted = scored._replace(weights=np.ones(len(scored.actual)))
        unweighted_metrics = estimate_metrics(unweighted, monitored_metrics) | coverage
    level_losses = {}
    if evaluation.fold_errors:
        level_losses = _compute_relative_level_losses(
            evaluation, sample, feature_profiles, monitored_metrics[0]
        )
    return replace(
        profile,
        expected_metrics=expected_metrics,
        unweighted_metrics=unweighted_metrics,
        by_level=level_losses,
    )


def _profile_inputs(evaluation: ModelEvaluation, sample: RowSample) -> dict[str, FeatureProfile]:
    """Return each input's profile, counting the missing values of dropped rows too."""
    source = evaluation.study.table.source
    column_types = get_monitored_column_types(evaluation.model.scorer_.design)
    profiles = {
        name: compute_feature_profile(sample, name, column_type)
        for name, column_type in column_types.items()
    }
    rescanned_names = list(profiles) if evaluation.study.dropped.row_count else []
    for name, column_profile in profile_columns(source, rescanned_names).items():
        missing_fraction = column_profile.missing_count / source.input_row_count
        profiles[name] = add_dropped_missing_fraction(profiles[name], missing_fraction)
    return profiles


def _select_reference_rows(evaluation: ModelEvaluation) -> ScoredRows | None:
    """Return the sampled validation and test rows, or None if there are fewer than two.

    For a time series, only the most recent rows represent future data.
    """
    table = evaluation.study.table
    rows = pd.concat([evaluation.held_out, evaluation.test_predictions])
    rows = rows[rows["sampled"]]
    if len(rows) < 2:
        return None
    if table.times is not None:
        times = table.times[rows.index]
        test_row_count = evaluation.test_predictions["sampled"].sum()
        recent_count = max(test_row_count or int(_RECENT_FRACTION * len(rows)), _MIN_RECENT_ROWS)
        start_by_rows = np.sort(times)[-recent_count:][0]
        start_by_times = np.unique(times)[-_MIN_RECENT_TIMES:][0]
        rows = rows[times >= min(start_by_rows, start_by_times)]
    clusters = assign_clusters(len(rows), *table.get_groups_and_times(rows.index.to_numpy()))
    actual, predicted, weights = rows[["actual", "predicted", "weight"]].to_numpy().T
    return ScoredRows(
        actual=actual, predicted=predicted, weights=weights, clusters=encode_clusters(clusters)
    )


def _estimate_coverage(
    evaluation: ModelEvaluation, metrics: Mapping[str, float], scored: ScoredRows
) -> Estimate:
    """Return the test coverage of the prediction intervals or, without it, their nominal level."""
    coverage = metrics.get("test_coverage")
    if coverage is None:
        coverage = LOGGED_LEVEL
        row_count = len(scored.actual)
    else:
        row_count = evaluation.study.test.row_count
    cluster_count = min(row_count, int(scored.clusters.max()) + 1)
    return Estimate(
        value=coverage,
        standard_error=(LOGGED_LEVEL * (1 - LOGGED_LEVEL) / cluster_count) ** 0.5,
        row_count=row_count,
        cluster_count=cluster_count,
    )


def _compute_relative_level_losses(
    evaluation: ModelEvaluation,
    sample: RowSample,
    feature_profiles: Mapping[str, FeatureProfile],
    metric: Metric,
) -> dict[str, tuple[float, ...]]:
    """Return, by factor, each bin's mean loss over the overall mean loss, shrunk towards 1."""
    factor_profiles = {
        name: profile for name, profile in feature_profiles.items() if profile.levels
    }
    if not factor_profiles:
        return {}
    assert metric.loss is not None
    rows, predicted = predict_calibration_rows(evaluation, sample)
    columns = sample.block.columns
    weights = sample.block.weights_or_ones[rows]
    losses = metric.loss(columns.get(evaluation.study.response, NUMBER)[rows], predicted)
    relative_losses = losses / (np.average(losses, weights=weights) or 1)
    relative_weights = weights / weights.mean()
    level_losses = {}
    for name, profile in factor_profiles.items():
        # The shift moves bin -1 to index 0, which is then discarded.
        bins = profile.assign_bins(columns.get(name, profile.column_type)[rows]) + 1
        bin_count = len(profile.bin_fractions) + 1
        loss_sums = np.bincount(bins, relative_weights * relative_losses, bin_count)[1:]
        weight_sums = np.bincount(bins, relative_weights, bin_count)[1:]
        shrunk_means = (loss_sums + _PRIOR_ROWS) / (weight_sums + _PRIOR_ROWS)
        level_losses[name] = tuple(shrunk_means.round(4).tolist())
    return level_losses
