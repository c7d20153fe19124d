"""Plot specifications, which models and analyses create and `report.plots` renders."""

import itertools
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd
lazy from scipy.special import ndtri

# Judgements of what one image can show legibly.
MAX_PLOTTED_ROWS = 5000
_MAX_PANELS = 12
_MAX_IMPORTANCE_BARS = 30
_EXTREME_ROW_COUNT = 25  # rows with the largest value of each diagnostic, which are always drawn
_MIN_ROWS_PER_TREND_BIN = 30
_MAX_TREND_BINS = 20


@dataclass(frozen=True)
class Plot:
    """The base class of the specifications."""

    title: str  # which follows the model's name


@dataclass(frozen=True)
class CategoryPlot(Plot):
    """A dot, bar or point for each row of `table`: its `value`, and optional `low` and `high`."""

    axis_label: str
    table: pd.DataFrame  # rows that are `faint` are drawn in grey
    style: Literal["dots", "bars", "line"] = "dots"


@dataclass(frozen=True)
class LinePlot(Plot):
    """A line for each column against the index. Only the largest lines are labelled."""

    axis_labels: tuple[str, str]
    lines: pd.DataFrame
    half_width: np.ndarray | None = None  # around a single line
    reference_line: float | None = None  # on the horizontal axis
    show_markers: bool = False  # whether each point is marked
    has_date_index: bool = False  # whether the index is of dates, in days


@dataclass(frozen=True)
class EffectPlot(Plot):
    """The mean `prediction` at each `value` of the variable in the title."""

    response: str
    table: pd.DataFrame
    qualifier: str = ""  # follows the response's name in the label, as in "per unit of years"


@dataclass(frozen=True)
class Panel:
    """A curve, as `x`, `value`, `low` and `high`; or a surface, as `x`, `z` and `value`."""

    title: str
    axis_labels: tuple[str, ...]  # the names of x and of any z
    table: pd.DataFrame
    is_date_axis: tuple[bool, ...] = ()  # whether each is a date, in days


@dataclass(frozen=True)
class PanelGrid(Plot):
    """Several panels with a common vertical axis label."""

    axis_label: str
    panels: tuple[Panel, ...]


@dataclass(frozen=True)
class TreeDiagram(Plot):
    """The nodes of a regression tree."""

    nodes: pd.DataFrame  # breadth first: parent, rule, depth, rows, value, leaf


@dataclass(frozen=True)
class ResidualPlot(Plot):
    """The diagnostic panels of R's `plot.lm`."""

    response: str
    points: pd.DataFrame
    trend: pd.DataFrame
    quartiles: pd.DataFrame


@dataclass(frozen=True)
class PredictionPlot(Plot):
    """Predicted against actual values."""

    response: str
    row_description: str  # such as "120 test rows"
    points: pd.DataFrame  # actual and predicted, in order of actual
    is_against_rank: bool  # whether both are drawn against the rank of the actual value


def select_largest_rows(
    table: pd.DataFrame, magnitudes: pd.Series, max_rows: int
) -> tuple[pd.DataFrame, str]:
    """Return the `max_rows` largest rows in their order, and a title suffix if any were omitted."""
    if len(table) <= max_rows:
        return table, ""
    indices = np.sort(np.argsort(-magnitudes.abs().to_numpy(), kind="stable")[:max_rows])
    return table.iloc[indices], f" (the strongest {max_rows} of {len(table):,})"


def build_importance_plots(table: pd.DataFrame | None) -> dict[str, Plot]:
    """Return a bar chart of a model's built-in importances, if it has any."""
    if table is None or table.empty:
        return {}
    fractions = table["importance"] / (table["importance"].abs().sum() or 1.0)
    bars, suffix = select_largest_rows(fractions.to_frame("value"), fractions, _MAX_IMPORTANCE_BARS)
    title = f"built-in importances, from training{suffix}"
    return {"importances": CategoryPlot(title, "Fraction of the total", bars, "bars")}


def build_panel_plots(
    name: str, title: str, axis_label: str, panels: list[Panel]
) -> dict[str, Plot]:
    """Split `panels` over as many images as they need, named `name`, `name_2` and so on."""
    pages = list(itertools.batched(panels, _MAX_PANELS, strict=False))
    plots: dict[str, Plot] = {}
    for page_number, page in enumerate(pages, 1):
        key = name if page_number == 1 else f"{name}_{page_number}"
        suffix = f" ({page_number} of {len(pages)})" if len(pages) > 1 else ""
        plots[key] = PanelGrid(title + suffix, axis_label, page)
    return plots


def _describe_rows(plotted_count: int, total_count: int, row_set_name: str) -> str:
    description = f"{total_count:,} {row_set_name} rows"
    return f"{plotted_count:,} of {description}" if plotted_count < total_count else description


def sample_plot_rows(table: pd.DataFrame, max_rows: int) -> pd.DataFrame:
    """Return a seeded sample of `table` that includes the largest residuals and leverages."""
    if len(table) <= max_rows:
        return table.iloc[np.arange(len(table))]
    priorities = np.random.default_rng(0).random(len(table))
    for name in table.columns.intersection(["residual", "leverage", "cooks_distance"]):
        magnitudes = np.nan_to_num(np.abs(table[name].to_numpy()))
        priorities[np.argpartition(-magnitudes, _EXTREME_ROW_COUNT)[:_EXTREME_ROW_COUNT]] = -1
    return table.iloc[np.sort(np.argpartition(priorities, max_rows)[:max_rows])]


def build_residual_plot(
    table: pd.DataFrame,
    response: str,
    total_count: int,
    row_set_name: str,
    residual_name: str = "residuals",
) -> ResidualPlot:
    """Build the diagnostic plot from the columns `fitted`, `residual` and `std_residual`.

    The points are a sample of `table`, but the quantiles and the trends use all its rows.
    """
    standardized = table["std_residual"].to_numpy()
    sorted_residuals = np.sort(standardized[~np.isnan(standardized)])
    points = sample_plot_rows(table, MAX_PLOTTED_ROWS).reset_index(drop=True)
    points = points.assign(
        quantile=_compute_normal_quantiles(points["std_residual"], sorted_residuals),
        root_residual=points["std_residual"].abs() ** 0.5,
    )
    quartiles = {
        "quantile": ndtri([0.25, 0.75]),
        "std_residual": pd.Series(sorted_residuals).quantile([0.25, 0.75]),
    }
    title = f"{residual_name} ({_describe_rows(len(points), total_count, row_set_name)})"
    return ResidualPlot(title, response, points, _compute_trend(table), pd.DataFrame(quartiles))


def _compute_normal_quantiles(residuals: pd.Series, sorted_residuals: np.ndarray) -> pd.Series:
    """Return the Q-Q plot positions of `residuals` among all of `sorted_residuals`."""
    first_rank = sorted_residuals.searchsorted(residuals, "left")
    last_rank = sorted_residuals.searchsorted(residuals, "right")
    # Tied residuals are spread over the ranks that they share.
    ties = residuals.groupby(residuals)
    ranks = first_rank + 1 + ties.cumcount() * (last_rank - first_rank) / ties.transform("size")
    offset = 0.375 if len(sorted_residuals) <= 10 else 0.5  # as R's ppoints
    return ndtri((ranks - offset) / (len(sorted_residuals) + 1 - 2 * offset))


def _compute_trend(table: pd.DataFrame) -> pd.DataFrame:
    """Return the mean residuals in quantile bins of the fitted values."""
    fitted = table["fitted"].to_numpy()
    bin_count = np.clip(len(table) // _MIN_ROWS_PER_TREND_BIN, 2, _MAX_TREND_BINS)
    bins = np.quantile(fitted, np.linspace(0, 1, bin_count + 1)[1:-1]).searchsorted(fitted)
    values = {
        "fitted": fitted,
        "residual": table["residual"].to_numpy(),
        "root_residual": np.abs(table["std_residual"].to_numpy()) ** 0.5,
    }
    return pd.DataFrame(values).groupby(bins).mean()


def build_prediction_plots(
    actual: np.ndarray, predicted: np.ndarray, response: str, total_count: int, row_set_name: str
) -> dict[str, Plot]:
    """Return plots of `predicted` against `actual`, and of both against the actual rank."""
    table = pd.DataFrame({"actual": actual, "predicted": predicted})
    points = sample_plot_rows(table, MAX_PLOTTED_ROWS).sort_values("actual", kind="stable")
    scatter_plot = PredictionPlot(
        title="predicted against actual",
        response=response,
        row_description=_describe_rows(len(points), total_count, row_set_name),
        points=points,
        is_against_rank=False,
    )
    rank_plot = replace(
        scatter_plot, title="actual (line) and predicted (dots)", is_against_rank=True
    )
    return {"predicted_vs_actual": scatter_plot, "actual_and_predicted": rank_plot}
