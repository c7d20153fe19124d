"""Building a fitted model's result from its own report and from every analysis."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...data.table.rows import RowSelection
from ...data.table.sample import RowSample
from ...models.base.estimator import Model
from ...models.base.report import Check, ModelReport
from ...plot_specs import MAX_PLOTTED_ROWS, build_prediction_plots, build_residual_plot
from ..cross_validation import CrossValidatedFit
from ..metrics import MAE, RMSE, Metric, call_metric_function, make_deviance_metric
from ..predictions import ModelEvaluation, collect_predictions, compute_fold_losses, measure_errors
from ..results import ModelResult, Study
from .checks import check_cross_validation, check_leakage
from .conformal import calibrate_intervals, measure_coverage
from .expected_errors import build_reference_profile
from .term_selection import analyze_term_selection
from .time_series import analyze_time_series
from .totals import analyze_totals, check_explosive_predictions


def compute_error_metrics(evaluation: ModelEvaluation) -> ModelReport:
    """Report the training, cross-validation and test metrics."""
    family = evaluation.study.family
    deviance_metrics = [] if family.name == "gaussian" else [make_deviance_metric(family)]
    metrics = evaluation.train_errors.to_train_metrics(evaluation.model.n_parameters_)
    metrics |= _compute_cv_metrics(evaluation, deviance_metrics)
    metrics |= _compute_test_metrics(evaluation, deviance_metrics)
    return ModelReport(metrics=metrics)


def _compute_cv_metrics(
    evaluation: ModelEvaluation, deviance_metrics: list[Metric]
) -> dict[str, float]:
    if not evaluation.fold_losses:
        return {}
    study_metric = evaluation.study.metric
    metric_by_name = {
        metric.name: metric for metric in (RMSE, MAE, *deviance_metrics, study_metric)
    }
    values = {}
    for name, metric in metric_by_name.items():
        if metric is study_metric:
            fold_losses = evaluation.fold_losses
        else:
            fold_losses = compute_fold_losses(evaluation, metric)
        values[f"cv_{name}"] = metric.to_reported_value(fold_losses.error)
        if metric in (RMSE, study_metric):
            values[f"cv_{name}_se"] = fold_losses.standard_error
    return values


def _compute_test_metrics(
    evaluation: ModelEvaluation, deviance_metrics: list[Metric]
) -> dict[str, float]:
    errors = evaluation.test_errors
    if errors is None:
        return {}
    study = evaluation.study
    values = errors.to_test_metrics()
    for metric in deviance_metrics:
        values[f"test_{metric.name}"] = errors.compute_mean_loss(metric)
    functions = dict(study.metrics)
    if study.metric.function:
        functions[study.metric.name] = study.metric.function
    else:
        mean_loss = errors.compute_mean_loss(study.metric)
        values[f"test_{study.metric.name}"] = study.metric.compute_error(mean_loss)
    if functions:
        scorer = evaluation.model.scorer_
        actual, predicted = collect_predictions(scorer, study.test, study.response)
        weights = study.test.get_weights() if study.table.weights_column else None
        for name, function in functions.items():
            values[f"test_{name}"] = call_metric_function(function, actual, predicted, weights)
    return values


def report_caveats(evaluation: ModelEvaluation) -> ModelReport:
    """Report what qualifies the metrics: unseen levels, training on a sample, or a failed fold."""
    fit = evaluation.fit
    notes = []
    checks = []
    cv_unseen_count = sum(errors.unseen_row_count for errors in evaluation.fold_errors.values())
    test_unseen_count = evaluation.test_errors.unseen_row_count if evaluation.test_errors else 0
    if cv_unseen_count or test_unseen_count:
        variables = evaluation.model.scorer_.design.variables.values()
        if any(variable.passes_unseen_levels for variable in variables):
            treatment = "with that level, or with the most common one if the estimator rejects it"
        else:
            treatment = "as the average level"
        notes.append(
            f"{cv_unseen_count:,.0f} cross-validation rows and {test_unseen_count:,.0f} test rows "
            f"had a level unseen in training, and were scored {treatment}."
        )
    if fit.rows is not evaluation.study.train:
        notes.append(f"It was trained on a sample of {fit.rows.row_count:,} rows.")
    if fit.fold_error:
        message = f"It is not ranked, because it failed in a fold. {fit.fold_error}"
        checks.append(Check("not_resampled", message))
    metrics = {"unseen_level_rows": cv_unseen_count + test_unseen_count}
    return ModelReport(metrics=metrics, notes=tuple(notes), checks=tuple(checks))


def build_diagnostic_plots(evaluation: ModelEvaluation) -> ModelReport:
    """Plot the training residuals, and the predictions for the test (or else training) rows."""
    study = evaluation.study
    model = evaluation.model

    def sample_predictions(rows: RowSelection) -> tuple[np.ndarray, np.ndarray]:
        return collect_predictions(model.scorer_, rows.sample(MAX_PLOTTED_ROWS), study.response)

    has_test_rows = evaluation.test_errors is not None
    plotted_rows = study.test if has_test_rows else study.train
    row_description = "test" if has_test_rows else "training"
    plotted_values = sample_predictions(plotted_rows)
    residual_plot = evaluation.model_report.plots.get("residuals")
    if residual_plot is None:
        family = study.family if model.family == "gaussian" else model.distribution
        training_values = sample_predictions(study.train) if has_test_rows else plotted_values
        residual_table = family.compute_residuals(*training_values)
        residual_name = "residuals" if family.name == "gaussian" else "deviance residuals"
        residual_plot = build_residual_plot(
            residual_table, study.response, study.train.row_count, "training", residual_name
        )
    prediction_plots = build_prediction_plots(
        *plotted_values, study.response, plotted_rows.row_count, row_description
    )
    return ModelReport(plots={"residuals": residual_plot, **prediction_plots})


# Every analysis runs on every model. Their results are logged and displayed in this order.
ANALYSES: list[Callable[[ModelEvaluation], ModelReport]] = [
    compute_error_metrics,
    measure_coverage,
    check_leakage,
    check_explosive_predictions,
    check_cross_validation,
    report_caveats,
    build_diagnostic_plots,
    analyze_totals,
    analyze_time_series,
    analyze_term_selection,
]


def _attach_intervals_and_background(evaluation: ModelEvaluation) -> Model:
    """Return the model with what only a study can add: conformal intervals and background data."""
    model = evaluation.model
    scorer = model.scorer_
    if evaluation.fold_errors and not model.capabilities.has_parametric_intervals:
        scorer = replace(scorer, conformal_intervals=calibrate_intervals(evaluation))
    background = model.fit_.background
    if not background:
        background = RowSample.from_rows(evaluation.study.train).build_background(scorer)
    return model.with_fit(scorer=scorer, background=background)


def evaluate_model(
    name: str, fit: CrossValidatedFit, study: Study, baseline: ModelResult | None
) -> tuple[ModelResult, Model]:
    """Run every analysis on `fit`, and return the combined result and the model to save.

    That is a copy of `fit.model` with its conformal intervals, background data and reference
    profile. `baseline` is None when `fit` is the baseline itself.
    """
    evaluation = measure_errors(fit, study, baseline)
    model = _attach_intervals_and_background(evaluation)
    evaluation = replace(evaluation, fit=replace(fit, model=model))
    estimator = model.unwrapped
    params = {
        "formula": estimator.formula or study.formula_text,
        "type": estimator.type_name,
        "cv_method": fit.method if evaluation.fold_losses else "none",
        "rows_used": fit.rows.row_count,
    }
    result = ModelResult(
        name,
        estimator.type_name,
        params=estimator.get_resolved_params() | params,
        metric=study.metric,
        fold_losses=evaluation.fold_losses,
        complexity=estimator.complexity,
        summary=str(estimator.summary()),
        held_out=evaluation.held_out if evaluation.fold_losses else None,
        fold_predictors=evaluation.fold_predictors,
    )
    for analyze in ANALYSES:
        result += analyze(evaluation)
    reference_profile = build_reference_profile(evaluation, result.metrics)
    # The HTML report shows the preprocessing table once, and not for each model.
    result += evaluation.model_report + ModelReport(long_tables=("preparation",))
    result = replace(
        result,
        # Copied, because some tables are attributes of the model, which the user may edit.
        tables={key: table.copy() for key, table in result.tables.items() if len(table)},
        checks=tuple(check._replace(model=name) for check in result.checks),
    )
    return result, model.with_fit(reference_profile=reference_profile)
