"""Rendering each type of plot specification as a PNG image."""

from collections.abc import Mapping
from functools import singledispatch

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ...plot_specs import CategoryPlot, EffectPlot, LinePlot, Plot, PredictionPlot, ResidualPlot
from .canvas import (
    BLUE,
    GREY,
    ORANGE,
    Canvas,
    create_category_axes,
    get_text_style,
    set_date_ticks,
    set_number_ticks,
    shorten_distinctly,
    truncate_middle,
)
from .panels import render_panel_grid
from .tree_plot import render_tree_diagram

# The lines of a line plot that are drawn, and those in its legend. Judgements, for legibility.
_MAX_LINES = 200
_MAX_LEGEND_LINES = 8
# Above this many points, markers are smaller and more transparent. A judgement, for legibility.
_MAX_LARGE_MARKERS = 1000
# Inches. At 100 dpi, this fits the screen of a phone without scrolling.
_EFFECT_PLOT_WIDTH = 3.5
# Points above this Cook's distance are highlighted. It is the lower contour of R's `plot.lm`.
_COOKS_DISTANCE_THRESHOLD = 0.5
# Fitted values with a smaller relative range differ only by rounding error. A judgement.
_CONSTANT_TOLERANCE = 1e-9


def render_plots(model_name: str, plots: Mapping[str, Plot]) -> dict[str, bytes]:
    """Render `plots` as PNG, with `model_name` as the prefix of each title unless it is empty."""
    prefix = f"{truncate_middle(model_name, 30)}: " if model_name else ""
    return {key: render_plot(plot, prefix + plot.title) for key, plot in plots.items()}


@singledispatch
def render_plot(plot: Plot, title: str) -> bytes:
    """Render `plot` as PNG, with the function that is registered for its type."""
    raise TypeError(f"No renderer is registered for {type(plot).__name__}.")


render_plot.register(render_panel_grid)
render_plot.register(render_tree_diagram)


def _draw_points(axes: Axes, x: np.ndarray | pd.Series, y: pd.Series) -> None:
    if len(x) <= _MAX_LARGE_MARKERS:
        marker_size = 4
        alpha = 0.55
    else:
        marker_size = 2
        alpha = 0.35
    axes.plot(np.asarray(x), np.asarray(y), "o", ms=marker_size, alpha=alpha, mew=0, color=BLUE)


@render_plot.register
def _render_residual_plot(plot: ResidualPlot, title: str) -> bytes:
    """Render the panels of R's `plot.lm`: residuals, Q-Q, scale-location and leverage."""
    points = plot.points
    has_leverage = "leverage" in points
    if has_leverage:
        canvas = Canvas(title, 9, 7, row_count=2, column_count=2)
    else:
        canvas = Canvas(title, 12, 3.9, column_count=3)
    fitted_label = f"Fitted {truncate_middle(plot.response, 30)}"

    axes = canvas.reset_axes(fitted_label, "Residual", index=0)
    _draw_against_fitted(axes, plot, "residual")
    axes.axhline(0, color=GREY, lw=0.8)

    axes = canvas.reset_axes("Normal quantile", "Standardised residual", index=1)
    _draw_points(axes, points["quantile"], points["std_residual"])
    first_quartile, third_quartile = plot.quartiles.to_numpy()
    if np.isfinite(first_quartile).all():
        axes.axline(tuple(first_quartile), tuple(third_quartile), color=GREY, lw=0.8)

    axes = canvas.reset_axes(fitted_label, "√|standardised residual|", index=2)
    _draw_against_fitted(axes, plot, "root_residual")

    if has_leverage:
        leverage_label = f"Leverage (orange: Cook's distance over {_COOKS_DISTANCE_THRESHOLD})"
        _draw_leverage(canvas.reset_axes(leverage_label, "Standardised residual", index=3), points)
    return canvas.to_png()


def _draw_against_fitted(axes: Axes, plot: ResidualPlot, column_name: str) -> None:
    """Draw `column_name` against the fitted values, with its trend line."""
    fitted = plot.points["fitted"]
    _draw_points(axes, fitted, plot.points[column_name])
    axes.plot(plot.trend["fitted"].to_numpy(), plot.trend[column_name].to_numpy(), color=ORANGE)
    if np.ptp(fitted) <= _CONSTANT_TOLERANCE * fitted.abs().max():
        half_width = plot.points["residual"].std() or 1
        axes.set_xlim(fitted.iloc[0] - half_width, fitted.iloc[0] + half_width)


def _draw_leverage(axes: Axes, points: pd.DataFrame) -> None:
    """Draw standardised residuals against leverage, and highlight the influential points."""
    leverage = points["leverage"]
    residuals = points["std_residual"]
    is_influential = points["cooks_distance"] > _COOKS_DISTANCE_THRESHOLD
    _draw_points(axes, leverage, residuals)
    axes.plot(
        leverage[is_influential].to_numpy(), residuals[is_influential].to_numpy(), "o", color=ORANGE
    )
    axes.axhline(0, color=GREY, lw=0.8)
    axes.set_xlim(0, 1.08 * leverage.max() or 1)


@render_plot.register
def _render_prediction_plot(plot: PredictionPlot, title: str) -> bytes:
    points = plot.points
    response = truncate_middle(plot.response, 30)
    canvas = Canvas(title, 7.5 if plot.is_against_rank else 6, 5)
    if plot.is_against_rank:
        axes = canvas.reset_axes(f"{plot.row_description}, sorted by actual value", response)
        ranks = np.arange(1, len(points) + 1)
        _draw_points(axes, ranks, points["predicted"])
        axes.plot(ranks, points["actual"].to_numpy(), color=ORANGE)
    else:
        x_label = f"Actual {response} ({plot.row_description})"
        axes = canvas.reset_axes(x_label, f"Predicted {response}")
        limits = [points.min().min(), points.max().max()]
        axes.plot(limits, limits, color=GREY, lw=0.8)
        _draw_points(axes, points["actual"], points["predicted"])
    return canvas.to_png()


@render_plot.register
def _render_category_plot(plot: CategoryPlot, title: str) -> bytes:
    table = plot.table
    canvas, axes = create_category_axes(title, list(table.index), plot.axis_label)
    rows = np.arange(len(table))
    values = table["value"].to_numpy()
    if plot.style == "bars":
        axes.hlines(rows, 0, values, BLUE, lw=8)
        axes.set_xlim(left=min(values.min(), 0))
    elif plot.style == "line":
        axes.plot(values, rows, "o-", ms=4, color=BLUE)
    else:
        is_faint = table["faint"].to_numpy(bool) if "faint" in table else np.zeros(len(rows), bool)
        axes.axvline(0, color=GREY, lw=0.8)
        for mask, color in ((~is_faint, BLUE), (is_faint, GREY)):
            if "low" in table and mask.any():
                lower, upper = table[["low", "high"]].to_numpy()[mask].T
                axes.hlines(rows[mask], lower, upper, color)
            axes.plot(values[mask], rows[mask], "o", ms=4, color=color)
    return canvas.to_png()


@render_plot.register
def _render_effect_plot(plot: EffectPlot, title: str) -> bytes:
    values = plot.table["value"]
    predictions = plot.table["prediction"].to_numpy()
    is_date = values.dtype.kind == "M"
    title = truncate_middle(plot.title, 34)  # this plot is too narrow for the model's name
    prediction_label = f"Predicted {truncate_middle(plot.response, 20)}"
    if plot.qualifier:
        prediction_label += f"\n{truncate_middle(plot.qualifier, 28)}"
    if is_date or values.dtype.kind == "f":
        left_margin = 1.1 if plot.qualifier else 0.95
        canvas = Canvas(title, _EFFECT_PLOT_WIDTH, 2.8, left_margin=left_margin)
        axes = canvas.reset_axes(y_label=prediction_label)
        x = (values - pd.Timestamp(0)) / pd.Timedelta(days=1) if is_date else values
        axes.plot(x.to_numpy(), predictions, "o-", ms=3, color=BLUE)
    else:
        levels = shorten_distinctly(values, 18)
        canvas, axes = create_category_axes(title, levels, prediction_label, _EFFECT_PLOT_WIDTH)
        axes.plot(predictions, np.arange(len(predictions)), "o", ms=5, color=BLUE)
    set_number_ticks(axes.xaxis, max_intervals=3)
    if is_date:
        set_date_ticks(axes.xaxis)
    return canvas.to_png()


@render_plot.register
def _render_line_plot(plot: LinePlot, title: str) -> bytes:
    x = plot.lines.index.to_numpy()
    lines = plot.lines.to_numpy()
    has_few_lines = plot.show_markers or lines.shape[1] <= 2
    if plot.half_width is not None:
        legend_width = 0.0
    elif has_few_lines:
        legend_width = 1.0
    else:
        legend_width = 2.2
    canvas = Canvas(title, 6.5 + legend_width, 4.6, right_margin=0.3 + legend_width)
    axes = canvas.reset_axes(*plot.axis_labels)
    if plot.has_date_index:
        set_date_ticks(axes.xaxis, max_ticks=9)
    if plot.reference_line is not None:
        axes.axvline(plot.reference_line, color=GREY, ls="--", lw=1)
    if plot.half_width is not None:
        line = lines[:, 0]
        axes.fill_between(
            x, line - plot.half_width, line + plot.half_width, color=BLUE, alpha=0.15, lw=0
        )
        axes.plot(x, line, color=BLUE)
        return canvas.to_png()

    if has_few_lines:  # unsorted, so that a line has the same colour in every plot
        order = np.arange(lines.shape[1])
    else:
        order = np.argsort(-np.abs(lines).max(axis=0, initial=0), kind="stable")[:_MAX_LINES]
    legend_indices = order[:_MAX_LEGEND_LINES]
    axes.plot(x, lines[:, order[_MAX_LEGEND_LINES:]], color="#c8c8c8", lw=0.7)
    line_format = "o-" if plot.show_markers else "-"
    if handles := axes.plot(x, lines[:, legend_indices], line_format, lw=1.4, ms=4):
        legend = axes.legend(
            handles,
            ["-"] * len(handles),
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            fontsize=8,
        )
        # The labels are set afterwards, because a legend skips any that starts with an underscore.
        labels = shorten_distinctly(plot.lines.columns[legend_indices], 28)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set(text=label, **get_text_style(8))
    return canvas.to_png()
