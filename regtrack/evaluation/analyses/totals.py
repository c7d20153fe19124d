"""Comparing the predicted total with the actual total on held-out rows, overall and by decile.

The thresholds are judgements, set so that the checks are not raised on healthy data.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...formatting import format_significant
from ...models.base.report import Check, ModelReport, format_row_numbers
from ...plot_specs import LinePlot
from ...scoring.formula.parser import deparse
from ..error_sums import ErrorSums
from ..inference import estimate_variance_of_mean
from ..predictions import ModelEvaluation, collect_predictions
from ..results import EXPLOSIVE_PREDICTIONS, Study

_MAX_RELATIVE_BIAS = 0.05  # of the predicted total, which is never flagged
# The standard errors by which a larger bias must differ from zero: in general, and if the total is
# wrong by a factor of two or more.
_CRITICAL_Z = 3
_TWOFOLD_CRITICAL_Z = 2
_MAX_DECILE_ROWS = 100_000  # predicted for the decile plot of a model without cross-validation
# Upper bound on the held-out error or total, as a multiple of its reference, of a model that
# predicts outside the range of the response.
_MAX_INFLATION = 2


def analyze_totals(evaluation: ModelEvaluation) -> ModelReport:
    """Report the ratio of predicted to actual totals, with a decile plot and a check for bias."""
    errors_by_stage = {"cv": evaluation.cv_errors, "test": evaluation.test_errors}
    metrics = {
        f"{stage}_total_ratio": errors.compute_total_ratio(evaluation.study.response_center)
        for stage, errors in errors_by_stage.items()
        if errors
    }
    held_out_errors = evaluation.cv_errors or evaluation.test_errors
    plot = _build_decile_plot(evaluation, held_out_errors or evaluation.train_errors)
    checks: tuple[Check, ...] = ()
    if held_out_errors and evaluation.baseline:
        checks = tuple(_check_total_bias(evaluation, held_out_errors))
    return ModelReport(metrics=metrics, plots={"totals_by_decile": plot}, checks=checks)


def _is_response_one_signed(study: Study) -> bool:
    """Return whether a ratio of totals is meaningful. With both signs, a total can be near 0."""
    y = study.y[study.train.positions]
    return bool(y.min() >= 0 or y.max() <= 0)


def check_explosive_predictions(evaluation: ModelEvaluation) -> ModelReport:
    """Flag a model whose out-of-range predictions inflate its held-out error or total.

    This is a bound and not a significance test: one explosive prediction inflates a standard
    error as much as it does the estimate, so it is never significant.
    """
    if evaluation.baseline is None:
        return ModelReport()
    study = evaluation.study
    training_response = study.y[study.train.positions]
    stages = {
        "cv": ("cross-validation", evaluation.cv_errors, evaluation.held_out, study.train),
        "test": ("the test set", evaluation.test_errors, evaluation.test_predictions, study.test),
    }
    for stage, (label, errors, held_out, rows) in stages.items():
        if errors is None:
            continue
        observed = np.concatenate([training_response, study.y[rows.positions]])
        predicted = held_out["predicted"][held_out["weight"] > 0]
        overshoot = (predicted - predicted.clip(observed.min(), observed.max())).abs()
        if not overshoot.any():
            continue
        baseline_errors = {
            name: evaluation.baseline.metrics.get(f"{stage}_{name}", np.nan)
            for name in ("mae", "rmse")
        }
        inflation = _describe_inflation(evaluation, errors, baseline_errors)
        if inflation:
            worst_position = overshoot.idxmax()
            prediction = format_significant(predicted[worst_position])
            row_label = format_row_numbers([held_out["row"][worst_position]], rows)
            # The bounds are training values, so the message, which is stored, omits them.
            message = (
                f"In {label} {inflation}. It predicts {prediction} for {row_label}, outside the "
                f"range of {study.response!r}. Check that row's predictors for an error, or take "
                "the log of any that is skewed."
            )
            return ModelReport(checks=(Check(EXPLOSIVE_PREDICTIONS, message),))
    return ModelReport()


def _describe_inflation(
    evaluation: ModelEvaluation, errors: ErrorSums, baseline_errors: dict[str, float]
) -> str | None:
    """Describe the total, MAE or RMSE if it is over `_MAX_INFLATION` times its reference.

    Each reference is at least its value on the training rows, because a small sample of a
    heavy-tailed response usually has too small a mean and spread.
    """
    study = evaluation.study
    center = study.response_center
    training_mean = evaluation.train_errors.actual / evaluation.train_errors.weight_sum + center
    actual_mean = errors.actual / errors.weight_sum + center
    predicted_mean = actual_mean + errors.bias
    reference_mean = max(abs(actual_mean), abs(training_mean))
    if _is_response_one_signed(study) and abs(predicted_mean) > _MAX_INFLATION * reference_mean:
        ratio = errors.compute_total_ratio(center)
        if np.isfinite(ratio):
            return f"its predictions add up to {format_significant(ratio)} times the actual total"
    deviations = study.y[study.train.positions] - center
    training_spreads = {"mae": np.abs(deviations).mean(), "rmse": np.sqrt(np.mean(deviations**2))}
    for name, error in (("mae", errors.mae), ("rmse", errors.rmse)):
        if error > _MAX_INFLATION * max(baseline_errors[name], training_spreads[name]):
            return (
                f"its {name.upper()} is {format_significant(error)}, against "
                f"{format_significant(baseline_errors[name])} for the baseline"
            )
    return None


def _estimate_bias_variance(errors: ErrorSums, fold_errors: list[ErrorSums]) -> float:
    """Return the variance of the mean residual, at most that of the mean response.

    Without that bound, extreme predictions would inflate the variance and mask their own bias.
    """
    residual_variance = errors.mse / errors.row_count
    response_variance = errors.actual_squared / errors.weight_sum / errors.row_count
    if len(fold_errors) > 1:  # the rows of one group or period have correlated residuals
        weights = [fold.weight_sum for fold in fold_errors]
        biases = np.array([fold.bias for fold in fold_errors])
        means = np.array([fold.actual / fold.weight_sum for fold in fold_errors])
        residual_variance = max(residual_variance, estimate_variance_of_mean(biases, weights))
        response_variance = max(response_variance, estimate_variance_of_mean(means, weights))
    return min(residual_variance, response_variance)


def _check_total_bias(evaluation: ModelEvaluation, errors: ErrorSums) -> Iterator[Check]:
    study = evaluation.study
    variance = _estimate_bias_variance(errors, list(evaluation.fold_errors.values()))
    ratio = errors.compute_total_ratio(study.response_center)
    critical_z = _CRITICAL_Z if 0.5 < ratio < 2 else _TWOFOLD_CRITICAL_Z
    is_biased = abs(ratio - 1) > _MAX_RELATIVE_BIAS and errors.bias**2 > critical_z**2 * variance
    if not (is_biased and _is_response_one_signed(study)):
        return
    message = f"Its held-out predictions add up to {ratio:.1%} of the actual total."
    response_expr = evaluation.model.scorer_.design.response
    if response_expr.op != "name" and ratio < 1:  # retransformation bias
        y = study.y[study.train.positions]
        family = "'gamma'" if y.min() > 0 else "'poisson' for counts, or 'tweedie' for amounts"
        message += (
            f" Back-transformed predictions of {deparse(response_expr)} estimate a typical value, "
            f"and not the mean. For totals, model {study.response} itself with family={family}."
        )
    yield Check("totals_off", message)


def _build_decile_plot(evaluation: ModelEvaluation, errors: ErrorSums) -> LinePlot:
    """Plot the mean predicted and actual values in each decile of the prediction."""
    study = evaluation.study
    if evaluation.fold_errors:
        table = evaluation.held_out[evaluation.held_out["sampled"]]
        row_description = "cross-validation"
    else:
        rows = (study.test if evaluation.test_errors else study.train).sample(_MAX_DECILE_ROWS)
        actual, predicted = collect_predictions(evaluation.model.scorer_, rows, study.response)
        table = pd.DataFrame(
            {"actual": actual, "predicted": predicted, "weight": rows.get_weights()}
        )
        row_description = "test" if evaluation.test_errors else "training"
    order = np.argsort(table["predicted"].to_numpy(), kind="stable")
    weights = table["weight"].to_numpy()[order]
    deciles = np.arange(len(order)) * 10 // len(order)
    nonempty_deciles = np.unique(deciles)
    weight_sums = np.bincount(deciles, weights)[nonempty_deciles]
    means = {}
    for name in ("predicted", "actual"):
        sums = np.bincount(deciles, weights * table[name].to_numpy()[order])
        means[name] = sums[nonempty_deciles] / weight_sums
    title = "totals by decile"
    if _is_response_one_signed(study):
        title += f": {errors.compute_total_ratio(study.response_center):.1%} of actual overall"
    axis_labels = (f"Decile of the prediction ({row_description} rows)", f"Mean {study.response}")
    curves = pd.DataFrame(means, index=nonempty_deciles + 1)
    return LinePlot(title, axis_labels, curves, show_markers=True)
