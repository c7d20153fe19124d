"""A grid of small charts: curves with confidence bands, and contour plots of surfaces."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from ...plot_specs import Panel, PanelGrid
from .canvas import (
    BLUE,
    GREY,
    TEXT_COLOR,
    Canvas,
    get_text_style,
    set_date_ticks,
    set_number_ticks,
    truncate_middle,
)

# Panels in a row of the grid. A judgement: three fit the width of the report.
_MAX_COLUMNS = 3


def render_panel_grid(plot: PanelGrid, title: str) -> bytes:
    """Render the panels of `plot` in a grid, as PNG."""
    panel_count = len(plot.panels)
    column_count = 2 if panel_count == 4 else min(panel_count, _MAX_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    width = max(3.7 * column_count + 0.6, 6.5)
    height = 3 * row_count + 0.8
    canvas = Canvas(
        title, width, height, row_count=row_count, column_count=column_count, reuse_figure=False
    )
    canvas.figure.subplots_adjust(top=1 - 0.8 / height, hspace=0.45)
    curve_tables = [panel.table for panel in plot.panels if len(panel.axis_labels) == 1]
    for index, panel in enumerate(plot.panels):
        labels = [truncate_middle(label, 36) for label in panel.axis_labels]
        is_surface = len(labels) > 1
        if is_surface:
            y_label = labels[1]
        elif index % column_count == 0:
            y_label = plot.axis_label
        else:
            y_label = ""
        axes = canvas.reset_axes(labels[0], y_label, index)
        axes.set_title(truncate_middle(panel.title, 42), loc="left", **get_text_style())
        if is_surface:
            _draw_surface(axes, panel)
        else:
            _draw_curve(axes, panel, pd.concat(curve_tables))
        for axis, is_date in zip((axes.xaxis, axes.yaxis), panel.is_date_axis, strict=False):
            set_number_ticks(axis, max_intervals=4)
            if is_date:
                set_date_ticks(axis)
    for unused_axes in canvas.figure.axes[panel_count:]:
        unused_axes.set_axis_off()
    return canvas.to_png()


def _draw_curve(axes: Axes, panel: Panel, all_curves: pd.DataFrame) -> None:
    """Draw a curve and its band, on a y-axis shared by `all_curves` so that effects compare."""
    table = panel.table
    x = table["x"].to_numpy()
    axes.axhline(0, color=GREY, lw=0.8)
    axes.fill_between(
        x, table["low"].to_numpy(), table["high"].to_numpy(), color=BLUE, alpha=0.15, lw=0
    )
    axes.plot(x, table["value"].to_numpy(), color=BLUE)

    # The limits stay within a margin of the curves, so that one very wide band cannot set them.
    values = all_curves["value"]
    margin = max(np.ptp(values) / 2, (all_curves["high"] - values).median() * 2)
    y_min = max(all_curves["low"].min(), values.min() - margin)
    y_max = min(all_curves["high"].max(), values.max() + margin)
    if y_max > y_min:
        padding = 0.08 * (y_max - y_min)
        axes.set_ylim(y_min - padding, y_max + padding)


def _draw_surface(axes: Axes, panel: Panel) -> None:
    """Draw labelled contours, on a diverging colour scale centred at zero."""
    grid = panel.table.pivot(index="z", columns="x", values="value")
    x = grid.columns.to_numpy()
    y = grid.index.to_numpy()
    values = grid.to_numpy()
    max_magnitude = np.abs(values).max() or 1.0
    levels = np.linspace(-max_magnitude, max_magnitude, 22)
    axes.contourf(x, y, values, levels, cmap="RdBu_r", alpha=0.75)
    if np.ptp(values):
        contours = axes.contour(x, y, values, 7, colors=TEXT_COLOR, linewidths=0.5)
        axes.clabel(contours, fontsize=7, fmt="%.3g")
