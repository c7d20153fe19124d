"""For a study with `time`: the held-out predictions over time, and the error in each fold."""

import numpy as np
import pandas as pd

from ...models.base.report import ModelReport
from ...plot_specs import LinePlot
from ...scoring.columns.arrays import DATE
from ..predictions import ModelEvaluation
from ..results import assign_equal_blocks

_MAX_PLOTTED_POINTS = 200  # beyond which adjacent times are averaged; a judgement of legibility


def analyze_time_series(evaluation: ModelEvaluation) -> ModelReport:
    """Plot the held-out predictions over time, and report the error in each fold."""
    study = evaluation.study
    table = study.table
    time_column = table.role_columns.time
    if table.times is None or not time_column:
        return ModelReport()
    is_date = table.source.get_column_types([time_column])[time_column] == DATE
    rows = pd.concat([evaluation.held_out, evaluation.test_predictions])
    rows = rows.loc[rows["sampled"], ["predicted", "actual"]]
    if rows.empty:
        return ModelReport()
    times = table.times[rows.index]
    means = rows.assign(time=times).groupby(assign_equal_blocks(times, _MAX_PLOTTED_POINTS)).mean()
    title = "held-out predictions over time"
    test_start = None
    if evaluation.test_errors:
        test_start = table.times[evaluation.test_predictions.index].min()
        title += " (test rows after the dashed line)"
    y_label = study.response if len(means) == len(rows) else f"Mean {study.response}"
    plot = LinePlot(
        title,
        (time_column, y_label),
        means.set_index("time"),
        reference_line=test_start,
        has_date_index=is_date,
    )
    return ModelReport(plots={"over_time": plot}) + _report_fold_errors(evaluation, is_date)


def _report_fold_errors(evaluation: ModelEvaluation, is_date: bool) -> ModelReport:
    table = evaluation.study.table
    metric = evaluation.study.metric
    if not evaluation.fold_losses or table.times is None:
        return ModelReport()
    fold_errors = evaluation.fold_errors
    periods = pd.Series(table.times).groupby(table.split_ids).agg(["min", "max"])
    periods = periods.loc[list(fold_errors)]
    if is_date:
        periods = periods.map(lambda day: str(np.datetime64(int(np.floor(day)), "D")))
    metric_values = [
        metric.to_reported_value(metric.compute_error(loss)) for loss in evaluation.fold_losses.loss
    ]
    fold_table = pd.DataFrame(
        {
            "from": periods["min"],
            "to": periods["max"],
            "rows": [int(errors.row_count) for errors in fold_errors.values()],
            metric.name: metric_values,
            "bias": [errors.bias for errors in fold_errors.values()],
        }
    ).rename_axis("fold")
    axis_labels = ("Fold, in order of time", metric.label)
    plot = LinePlot("error by fold", axis_labels, fold_table[[metric.name]], show_markers=True)
    return ModelReport(tables={"by_fold": fold_table}, plots={"by_fold": plot})
