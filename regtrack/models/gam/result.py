"""The fit result of a GAM, and its tables of smooth curves and random effects."""

import itertools
from functools import cache

import numpy as np
import pandas as pd

from ...data.design.transform_state import TransformArgument
from ...data.table.rows import RowSelection
from ...plot_specs import Panel, Plot, build_panel_plots
from ...scoring.columns.arrays import DATE
from ...scoring.design import Design
from ...scoring.formula.calls import get_operands
from ...scoring.formula.parser import Expr, deparse
from ...scoring.predictors.linear import LinearIntervals
from ...scoring.rounding import round_rare_knots
from ...scoring.serialization import stored_field, stored_record
from ..linear.glm_result import FamilyFit
from .terms import PenalizedTerm

# Grid points per axis, by the number of variables in the smooth (a judgement, for plots).
_GRID_SIZE_BY_DIMENSION = {1: 100, 2: 25}
_CRITICAL_VALUE = 1.959963984540054  # the 0.975 quantile of the normal distribution

# By curve name, a pair for each axis: the variable's name, and whether it is a date.
CurveAxes = dict[str, tuple[tuple[str, bool], ...]]


@stored_record("gam", kw_only=True)
class GAMFit(FamilyFit):
    """The fit result of a `GAM`."""

    coefficients: pd.DataFrame = stored_field("coefficients")
    smooths: pd.DataFrame = stored_field("smooths")
    curves: pd.DataFrame = stored_field("curves")
    random_effects: pd.DataFrame = stored_field("random_effects")
    axes: CurveAxes = stored_field("axes")
    edf: float = stored_field("edf")
    aic: float = stored_field("aic")
    bic: float = stored_field("bic")

    @property
    def deviance_explained(self) -> float:
        """The fraction of the null deviance that the model explains."""
        return 1 - self.deviance / (self.null_deviance or np.nan)

    def build_curve_plots(self) -> dict[str, Plot]:
        """Build plots with one panel per smooth curve or surface."""
        panels = []
        for name, curve in self.curves.groupby("term", sort=False):
            axis_labels, is_date_axis = zip(*self.axes[name], strict=True)
            title = f"{name}, edf {self.smooths['edf'][name]:.2f}"
            table = curve.rename(columns={"estimate": "value"})
            panels.append(Panel(title, axis_labels, table, is_date_axis))
        scale = "" if self.link == "identity" else f", on the {self.link} scale"
        return build_panel_plots("smooths", f"smooths with 95% bands{scale}", "Effect", panels)


def describe_curve_axes(design: Design, terms: list[PenalizedTerm]) -> CurveAxes:
    """Describe the axes of each smooth in `terms`."""
    return {
        term.name: tuple(
            (deparse(expr), expr.op == "name" and design.column_types[expr.value] == DATE)
            for expr in get_operands(design.variables[term.label].expr)
        )
        for term in terms
        if term.smooth
    }


def build_curve_table(
    design: Design,
    rows: RowSelection,
    terms: list[PenalizedTerm],
    beta: np.ndarray,
    covariance_factor: np.ndarray,
) -> pd.DataFrame:
    """Evaluate each smooth of one or two variables, with a 95% band, on a grid over its knots."""

    @cache  # the curves of a smooth with `by` share their bounds
    def get_bounds(operand: Expr, knots: tuple[float, ...]) -> np.ndarray:
        sorted_values = TransformArgument(operand, rows, design.column_types).get_sorted_values()
        return round_rare_knots(np.array(knots), sorted_values)[[0, -1]]

    tables = []
    for term in terms:
        if term.smooth is None:
            continue
        knots_by_axis = term.smooth.fitted_knots
        grid_size = _GRID_SIZE_BY_DIMENSION.get(len(knots_by_axis))
        if grid_size is None:
            continue
        operands = get_operands(design.variables[term.label].expr)
        bounds = map(get_bounds, operands, knots_by_axis, strict=True)
        axis_points = [np.linspace(low, high, grid_size) for low, high in bounds]
        grid = np.array(list(itertools.product(*axis_points))).T
        basis = term.smooth.apply(*grid).T
        estimates = basis @ beta[term.design_columns]
        standard_errors = _compute_standard_errors(basis @ covariance_factor[term.design_columns])
        half_widths = _CRITICAL_VALUE * standard_errors
        table = {
            "term": term.name,
            "x": grid[0],
            "z": grid[1] if len(grid) > 1 else np.nan,
            "estimate": estimates,
            "low": estimates - half_widths,
            "high": estimates + half_widths,
        }
        tables.append(pd.DataFrame(table))
    return _concatenate_tables(tables, ["term", "x", "z", "estimate", "low", "high"])


def build_random_effect_table(
    design: Design, terms: list[PenalizedTerm], beta: np.ndarray, intervals: LinearIntervals
) -> pd.DataFrame:
    """Build one row per level of each random intercept, with its estimate and standard error."""
    tables = []
    for term in terms:
        if term.smooth:
            continue
        shared_errors = _compute_standard_errors(intervals.covariance_factor[term.design_columns])
        level_variances = intervals.by_level[term.label][:-1]  # the last is for unseen levels
        table = {
            "term": term.name,
            "level": design.variables[term.label].levels,
            "estimate": beta[term.design_columns],
            "std_error": np.hypot(shared_errors, level_variances**0.5),
        }
        tables.append(pd.DataFrame(table))
    return _concatenate_tables(tables, ["term", "level", "estimate", "std_error"])


def _compute_standard_errors(covariance_factor: np.ndarray) -> np.ndarray:
    return np.linalg.norm(covariance_factor, axis=1)


def _concatenate_tables(tables: list[pd.DataFrame], columns: list[str]) -> pd.DataFrame:
    """Concatenate `tables`. If there are none, return an empty table with `columns`."""
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=columns)
