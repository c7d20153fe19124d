"""A monitoring result as a one-page HTML report, and as JSON."""

import json
import math

import pandas as pd

from ..formatting import format_significant
from ..plot_specs import LinePlot, Plot
from ..report.html import render_template
from ..report.plots import worker
from .health import Health

# Rows in the report's tables; the run's CSV files have them all. Judgements of what fits a page.
_MAX_TABLE_ROWS = 12
_MAX_DRIFTED_ROWS = 60  # the table of inputs grows to show this many drifted inputs
_MAX_HISTORY_ROWS = 10
_METRIC_LABELS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "total_ratio": "Predicted over actual total",
    "coverage": "Coverage of the 90% prediction intervals",
}


def render_health_report(
    title: str, data_name: str | None, start_time: float, health: Health, history: pd.DataFrame
) -> str:
    """Return the HTML report. `history` has the model's monitoring runs, ending with this one."""
    drifted_count = int(health.drift["drifted"].sum())
    input_row_count = max(_MAX_TABLE_ROWS, min(drifted_count, _MAX_DRIFTED_ROWS))
    sorted_drift = health.drift.sort_values("drifted", ascending=False, kind="stable")
    plots = _build_plots(health, history)
    return render_template(
        "health.html",
        title=f"Health of {title}",
        data_name=data_name or "A DataFrame",
        start_time=start_time,
        health=health,
        metric_rows=_format_metric_rows(health),
        drift=sorted_drift.head(input_row_count),
        levels=health.by_level.head(_MAX_TABLE_ROWS),
        history=history.tail(_MAX_HISTORY_ROWS)[::-1].to_dict("records"),
        images=worker.draw_plots(1, "", plots) if plots else {},
    )


def health_to_dict(health: Health) -> dict[str, object]:
    """Return the dictionary that `--json` prints, in which each table is a list of rows."""

    def to_json_value(value: object) -> object:
        if not isinstance(value, pd.DataFrame):
            return value
        text = value.reset_index().to_json(orient="records", date_format="iso", double_precision=15)
        return json.loads(text)

    return {key: to_json_value(value) for key, value in vars(health).items() if key != "verdicts"}


def _format_metric_rows(health: Health) -> list[dict[str, object]]:
    """Return the rows of the report's table of errors."""

    def format_value(value: float) -> str:
        return "" if math.isnan(value) else format_significant(value, 4)

    rows: list[dict[str, object]] = []
    for name, comparison in health.verdicts.items():
        interval = f"{format_value(comparison.low)} to {format_value(comparison.high)}"
        rows.append(
            {
                "label": _METRIC_LABELS.get(name, name),
                "value": format_value(comparison.value),
                "interval": "" if math.isnan(comparison.low) else interval,
                "expected": format_value(comparison.expected),
                "is_worse": comparison.worse,
            }
        )
    return rows


def _build_plots(health: Health, history: pd.DataFrame) -> dict[str, Plot]:
    """Return plots of the error by period and by monitoring run, if they have several points."""
    plots: dict[str, Plot] = {}
    periods = health.by_period
    if len(periods) > 1:
        metric_name = periods.columns[1]
        has_dates = periods.index.dtype.kind == "M"
        start_times = periods.index
        if has_dates:
            start_times = (start_times - pd.Timestamp(0)) / pd.Timedelta(days=1)
        lines = periods[[metric_name, "expected"]].set_axis(start_times).dropna(axis=1, how="all")
        axis_labels = ("Start of the period", _METRIC_LABELS.get(metric_name, metric_name))
        plots["by_period"] = LinePlot(
            "Error by period", axis_labels, lines, show_markers=True, has_date_index=has_dates
        )
    error_ratios = history.set_index("run_number")["error_ratio"].astype(float).dropna()
    if len(error_ratios) > 1:
        lines = pd.DataFrame({"error": error_ratios, "expected": 1.0})
        axis_labels = ("Monitoring run", "Error / expected error")
        plots["history"] = LinePlot(
            "Error by monitoring run", axis_labels, lines, show_markers=True
        )
    return plots
