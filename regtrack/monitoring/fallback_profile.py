"""Partial reference profiles for models that were saved without one."""

from collections.abc import Mapping

import numpy as np

from ..data.profiling.reference_profile import (
    Estimate,
    FeatureProfile,
    ReferenceProfile,
    hash_levels,
)
from ..evaluation.metrics import METRICS
from ..models.base.estimator import Model
from ..overlap.matching import TrainingRecord
from ..scoring.columns.arrays import FACTOR, Levels
from ..scoring.formula.parser import get_column_names

# The keys under which other training code and `mlflow.models.evaluate` log a held-out error.
_LOGGED_KEYS_BY_METRIC = {
    "rmse": ("test_rmse", "val_rmse", "root_mean_squared_error"),
    "mae": ("test_mae", "val_mae", "mean_absolute_error"),
}
# The sample size that is assumed for an error whose sample size was not logged. A judgement.
_ASSUMED_ROW_COUNT = 100


def build_third_party_profile(
    response: str | None, logged_metrics: Mapping[str, float]
) -> tuple[ReferenceProfile, list[str]]:
    """Return a profile with the model's logged errors, and messages about the skipped checks."""
    expected_metrics = {}
    for metric_name, keys in _LOGGED_KEYS_BY_METRIC.items():
        if key := next((key for key in keys if logged_metrics.get(key, 0) > 0), None):
            expected_metrics[metric_name] = _make_loss_estimate(
                metric_name, logged_metrics[key], _ASSUMED_ROW_COUNT
            )
    message = (
        "Drift was not checked, because regtrack did not fit the model, so it has no reference "
        "profile."
    )
    return ReferenceProfile(response=response, expected_metrics=expected_metrics), [message]


def build_format1_profile(
    model: Model, logged_metrics: Mapping[str, float], training: TrainingRecord | None
) -> tuple[ReferenceProfile, list[str]]:
    """Return a profile for a model in format 1, and messages about the skipped checks.

    The errors come from the model's run, and the factors' level fractions from its design.
    """
    design = model.scorer_.design
    row_count = model.fit_.n_rows or _ASSUMED_ROW_COUNT
    group_column = training.roles.group_column if training else None
    time_column = training.roles.time_column if training else None

    features = {}
    # The intraclass correlations were not stored. Without them, any batch of grouped or
    # time-ordered rows could appear to have drifted.
    if not (group_column or time_column):
        for variable in design.variables.values():
            if variable.levels and variable.expr.op == "name" and variable.fill_values is None:
                features[variable.expr.value] = FeatureProfile(
                    column_type=FACTOR,
                    row_count=row_count,
                    missing_fraction=0.0,
                    bin_fractions=(*variable.level_fractions, 0.0),
                    levels=variable.levels,
                    level_hashes=hash_levels(Levels(np.zeros(0), variable.levels, "text")),
                )

    if "cv_rmse" in logged_metrics:
        prefix = "cv"
        held_out_row_count = row_count
    else:
        prefix = "test"
        held_out_row_count = max(row_count // 4, 1)  # assumes an 80/20 split
    expected_metrics = {
        name: _make_loss_estimate(name, logged_metrics[f"{prefix}_{name}"], held_out_row_count)
        for name in _LOGGED_KEYS_BY_METRIC
        if f"{prefix}_{name}" in logged_metrics
    }
    profile = ReferenceProfile(
        response=get_column_names(design.response)[0],
        weights_column=model.fit_.weights,
        group_column=group_column,
        time_column=time_column,
        row_count=row_count,
        inputs=features,
        expected_metrics=expected_metrics,
    )
    subject = "Drift in numeric inputs and in predictions" if features else "Drift"
    message = f"{subject} was not checked, because the model was saved without a reference profile."
    return profile, [message]


def _make_loss_estimate(metric_name: str, error: float, row_count: int) -> Estimate:
    """Convert a logged error to a mean loss of independent rows, with no standard error."""
    return Estimate(
        value=error**2 if METRICS[metric_name].is_root else error,
        standard_error=np.nan,
        row_count=row_count,
        cluster_count=row_count,
    )
