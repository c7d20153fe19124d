"""Checks for leakage, overfitting and unreliable cross-validated errors.

The thresholds are judgements, set so that the checks are not raised on healthy data.
"""

from collections.abc import Iterator

import numpy as np

from ...errors import format_names
from ...formatting import format_significant
from ...models.base.report import MAX_LISTED_ROWS, Check, ModelReport, format_row_numbers
from ..error_sums import ErrorSums
from ..inference import estimate_difference
from ..predictions import ModelEvaluation
from .leakage import EXACT_FIT_TOLERANCE, find_leaks

_MAX_CV_TO_TRAIN_RATIO = 1.5  # cross-validated RMSE over training RMSE
# The fraction of a flexible model's RMSE that shrinking its predictions may remove.
_MAX_SHRINKAGE_GAIN = 0.1
# The relative gain over the baseline that passes even if it is not statistically significant.
_MIN_RELATIVE_GAIN = 0.05
_OUTLIER_ERROR_RATIO = 6  # a row's error over that of the other rows, above which it is an outlier
_ROWS_PER_OUTLIER = 20  # at most one row in this many is treated as an outlier


def check_leakage(evaluation: ModelEvaluation) -> ModelReport:
    """Flag the leaks among a model's candidate columns that involve a column that it uses.

    Exact held-out predictions are flagged as a leak, whatever their cause.
    """
    study = evaluation.study
    model = evaluation.model
    used_columns = model.scorer_.design.inputs
    messages = []
    if used_columns:
        leaks = find_leaks(study, model.get_candidate_columns(study.train, study.formula_text))
        messages = [leak.message for leak in leaks if set(leak.columns) & set(used_columns)]
    if _is_exact_fit(evaluation) and not messages:
        messages = [
            f"The fit is essentially perfect: {study.response!r} is determined by "
            f"{format_names(used_columns)}. Remove any column that is derived from the response, "
            "or unknown at prediction time."
        ]
    return ModelReport(checks=tuple(Check("leak", message) for message in messages))


def _is_exact_fit(evaluation: ModelEvaluation) -> bool:
    if not evaluation.cv_errors or not evaluation.baseline:
        return False
    baseline_rmse = evaluation.baseline.metrics.get("cv_rmse", 0)
    return evaluation.cv_errors.rmse < EXACT_FIT_TOLERANCE * baseline_rmse


def check_cross_validation(evaluation: ModelEvaluation) -> ModelReport:
    """Flag overfitting, no gain over the baseline, dominant rows and impossible predictions."""
    cv_errors = evaluation.cv_errors
    # The residuals of an exact fit are rounding error, which these checks cannot interpret.
    if not cv_errors or not evaluation.baseline or _is_exact_fit(evaluation):
        return ModelReport()
    checks = (
        *_check_overfitting(evaluation, cv_errors),
        *_check_gain_over_baseline(evaluation),
        *_check_dominant_rows(evaluation, cv_errors),
        *_check_family_support(evaluation),
    )
    return ModelReport(checks=checks)


def _check_family_support(evaluation: ModelEvaluation) -> Iterator[Check]:
    family = evaluation.study.family
    is_inside = evaluation.held_out["predicted"].between(*family.support, inclusive="neither")
    outside_count = int((~is_inside).sum())
    if outside_count:
        yield Check(
            "impossible_predictions",
            f"{outside_count:,} of its held-out predictions are on or outside the boundary of the "
            f"{family.name} family's support, where the deviance is unbounded.",
        )


def _check_overfitting(evaluation: ModelEvaluation, cv_errors: ErrorSums) -> Iterator[Check]:
    model = evaluation.model
    train_rmse = evaluation.train_errors.rmse
    # The median fold must agree: one extreme prediction, or a short first period, is not
    # overfitting.
    median_rmse = np.median([errors.mse for errors in evaluation.fold_errors.values()]) ** 0.5
    is_optimistic = min(cv_errors.rmse, median_rmse) > _MAX_CV_TO_TRAIN_RATIO * train_rmse
    # Boosting, forests and nearest neighbors fit their training rows closely by design. They are
    # overfitted only if their held-out predictions are overdispersed as a result.
    is_harmful = (
        model.capabilities.supports_out_of_core
        or cv_errors.recalibrated_rmse < (1 - _MAX_SHRINKAGE_GAIN) * cv_errors.rmse
    )
    if is_optimistic and is_harmful and model.n_parameters_:
        yield Check(
            "overfit",
            f"RMSE is {format_significant(train_rmse, 4)} in training but "
            f"{format_significant(cv_errors.rmse, 4)} in cross-validation. Its training metrics "
            "are optimistically biased.",
        )


def _check_gain_over_baseline(evaluation: ModelEvaluation) -> Iterator[Check]:
    model_losses = evaluation.fold_losses
    baseline_losses = evaluation.baseline.fold_losses if evaluation.baseline else None
    if not (model_losses and baseline_losses):
        return
    gain, lower_bound, _ = estimate_difference(baseline_losses, model_losses)
    is_small = gain < _MIN_RELATIVE_GAIN * max(abs(baseline_losses.error), abs(model_losses.error))
    if gain <= 0 or (lower_bound <= 0 and is_small):
        metric = evaluation.study.metric
        model_value = format_significant(metric.to_reported_value(model_losses.error), 4)
        baseline_value = format_significant(metric.to_reported_value(baseline_losses.error), 4)
        yield Check(
            "no_better_than_mean",
            f"Its cross-validated {metric.label}, {model_value}, is no better than predicting the "
            f"mean ({baseline_value}).",
        )


def _check_dominant_rows(evaluation: ModelEvaluation, cv_errors: ErrorSums) -> Iterator[Check]:
    metric = evaluation.study.metric
    if metric.loss is None:
        return
    held_out = evaluation.held_out
    row_losses = metric.loss(held_out["actual"].to_numpy(), held_out["predicted"].to_numpy())
    max_outliers = int(np.clip(cv_errors.row_count // _ROWS_PER_OUTLIER, 1, MAX_LISTED_ROWS))
    largest_losses = (held_out["weight"] * row_losses).nlargest(max_outliers)
    remaining_count = max(cv_errors.row_count - len(largest_losses), 1)
    remaining_mean_loss = (cv_errors.loss - largest_losses.sum()) / remaining_count
    loss_ratio = _OUTLIER_ERROR_RATIO**2 if metric.is_root else _OUTLIER_ERROR_RATIO
    outlier_losses = largest_losses[largest_losses > loss_ratio * remaining_mean_loss]
    if outlier_losses.sum() > cv_errors.loss / 2:
        row_numbers = sorted(held_out["row"][outlier_losses.index])
        loss_name = "squared error" if metric.is_root else "error"
        yield Check(
            "dominant_rows",
            f"Over half of the cross-validated {loss_name} comes from "
            f"{format_row_numbers(row_numbers, evaluation.study.train)}, so the model's rank "
            "depends mainly on that part of the data.",
        )
