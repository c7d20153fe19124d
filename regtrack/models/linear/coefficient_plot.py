"""The coefficient plot of a linear model, as contrasts that can be interpreted individually."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ...data.table.rows import RowSelection
from ...data.table.sample import RowSample
from ...plot_specs import CategoryPlot, Plot, select_largest_rows
from ...scoring.design import Design, VariableValues
from ...scoring.formula.parser import get_column_names
from ...scoring.predictors.linear import Linear, LinearIntervals
from ...scoring.runtime.scorer import Scorer

# Rows over which an interacting variable's effect is averaged. A judgement about run time.
_MAX_AVERAGED_ROWS = 2000
# An interacting factor with more levels is omitted, because each level costs one evaluation of
# its terms. A judgement.
_MAX_INTERACTING_LEVELS = 30
_MAX_PLOTTED_CONTRASTS = 100  # chosen for legibility


@dataclass(frozen=True, kw_only=True)
class _Contrast:
    """A named linear combination of coefficients."""

    name: str
    columns: list[int]  # the intercept is column 0
    weights: np.ndarray


def build_coefficient_plots(
    scorer: Scorer, coefficients: pd.DataFrame, rows: RowSelection | None
) -> dict[str, Plot]:
    """Return the coefficient plot by name, or an empty dict if every contrast is zero.

    `coefficients` must have the column `column_sd`. If `rows` is None, variables that are in
    interactions are omitted.
    """
    assert isinstance(scorer.predictor, Linear)
    beta = scorer.predictor.coefficients
    intervals = scorer.intervals
    effects = {}
    for contrast in _iter_contrasts(scorer.design, coefficients["column_sd"], rows):
        value = contrast.weights @ beta[contrast.columns]
        half_width = np.nan
        if isinstance(intervals, LinearIntervals):
            contrast_factor = contrast.weights @ intervals.covariance_factor[contrast.columns]
            half_width = stdtrit(intervals.df, 0.975) * np.linalg.norm(contrast_factor)
        if value:
            effects[contrast.name] = (value, value - half_width, value + half_width)
    if not effects:
        return {}
    table = pd.DataFrame.from_dict(effects, orient="index", columns=["value", "low", "high"])
    if intervals:
        title = "coefficients with 95% intervals"
        priority = table["value"] / (table["high"] - table["value"])
    else:
        title = "coefficients"
        table = table[["value"]]
        priority = table["value"]
    table, truncation_note = select_largest_rows(table, priority, _MAX_PLOTTED_CONTRASTS)
    title += truncation_note
    if any(name.endswith(" *") for name in table.index):
        title += "; * is averaged over its interactions"
    axis_label = "Effect of one standard deviation, or of a level against its reference"
    return {"coefficients": CategoryPlot(title, axis_label, table)}


def _iter_contrasts(
    design: Design, column_sds: pd.Series, rows: RowSelection | None
) -> Iterator[_Contrast]:
    """Yield the contrasts of each factor and each numeric variable that enters linearly.

    A nonlinear variable has no single slope. The effect plots show it instead.
    """
    numeric_use_counts = Counter(
        name
        for variable in design.variables.values()
        if variable.levels is None
        for name in get_column_names(variable.expr)
    )
    terms_by_label: dict[str, list[int]] = {}
    for index, term in enumerate(design.terms):
        for label, _ in term:
            terms_by_label.setdefault(label, []).append(index)
    sd_by_column = column_sds.to_dict()
    sample = None
    for label, term_indices in terms_by_label.items():
        variable = design.variables[label]
        is_nonlinear = len(variable.column_suffixes) > 1 or any(
            numeric_use_counts[name] > 1 for name in get_column_names(variable.expr)
        )
        if variable.expr.op == "group" or (variable.levels is None and is_nonlinear):
            continue
        if all(len(design.terms[index]) == 1 for index in term_indices):
            yield from _iter_main_effect_contrasts(design, label, term_indices[0], sd_by_column)
        elif rows is not None and len(variable.column_suffixes) <= _MAX_INTERACTING_LEVELS:
            if sample is None:
                sample = _sample_variable_values(design, rows)
            values, weights = sample
            yield from _iter_averaged_contrasts(design, label, term_indices, values, weights)


def _sample_variable_values(
    design: Design, rows: RowSelection
) -> tuple[VariableValues, np.ndarray]:
    """Return the variables' values on a sample of `rows`, and row weights that sum to 1."""
    sample = RowSample.from_rows(rows)
    indices = sample.shuffled_indices[:_MAX_AVERAGED_ROWS]
    values = design.evaluate(sample.block.columns.take(indices), "average")
    weights = sample.block.weights_or_ones[indices]
    return values, weights / weights.sum()


def _iter_main_effect_contrasts(
    design: Design, label: str, term_index: int, sd_by_column: dict[str, float]
) -> Iterator[_Contrast]:
    """Yield the effect of one standard deviation, or of each level, of the variable `label`."""
    levels = design.variables[label].levels
    columns = design.term_ranges[term_index]
    if levels is None:
        column_sd = sd_by_column.get(design.column_names[columns.start], 0.0)
        yield _Contrast(name=label, columns=[columns.start + 1], weights=np.array([column_sd]))
        return
    dropped_level_count = len(levels) - len(columns)
    suffix = f" vs {levels[0]}" if dropped_level_count else ""
    for level, column in zip(levels[dropped_level_count:], columns, strict=True):
        yield _Contrast(name=f"{label}: {level}{suffix}", columns=[column + 1], weights=np.ones(1))


def _iter_averaged_contrasts(
    design: Design,
    label: str,
    term_indices: list[int],
    values: VariableValues,
    row_weights: np.ndarray,
) -> Iterator[_Contrast]:
    """Yield average marginal effects of `label`, with other variables at their observed values."""
    observed = values.by_label[label]
    levels = design.variables[label].levels
    columns = [column + 1 for index in term_indices for column in design.term_ranges[index]]

    def compute_column_means(value: float) -> np.ndarray:
        by_label = values.by_label | {label: np.full_like(observed, value)}
        modified = values._replace(by_label=by_label)
        blocks = (design.build_term_block(design.terms[index], modified) for index in term_indices)
        return np.concatenate([block @ row_weights for block in blocks])

    baseline = compute_column_means(0)
    if levels is None:
        weights = compute_column_means(observed.std(ddof=1)) - baseline
        yield _Contrast(name=f"{label} *", columns=columns, weights=weights)
        return
    for code, level in enumerate(levels[1:], 1):
        weights = compute_column_means(code) - baseline
        yield _Contrast(name=f"{label}: {level} vs {levels[0]} *", columns=columns, weights=weights)
