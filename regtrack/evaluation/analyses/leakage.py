"""Detecting target leakage: predictors that determine the response, alone or in combination.

The thresholds are judgements, set so that a strong but noisy signal is not flagged.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ...data.preprocessing.screening import format_linear_dependency
from ...scoring.columns.arrays import FACTOR, LOGICAL, NUMBER
from ..results import Study

_MIN_ROWS = 20  # below which no leak is searched for
_MIN_LEAK_R2 = 0.99  # for a single column
_MIN_TRIMMED_R2 = 0.9  # for that column, once the most extreme responses are trimmed
_MIN_TRIMMED_ROWS = 3  # otherwise 1% of the rows are trimmed

# Residuals as fractions of the response's standard deviation.
EXACT_FIT_TOLERANCE = 1e-6  # below which they are floating-point error
_MAX_ROUNDING_FRACTION = 0.02  # above which they are never attributed to rounding in the data

# The search for a linear combination.
_MAX_COMBINED_COLUMNS = 200  # bounds its run time
_MIN_PRESENT_FRACTION = 0.8  # of a column's values that must not be missing
_SPARE_ROWS = 10  # required beyond two rows per column, so that an exact fit is no coincidence
_MAX_OUTLIER_FRACTION = 0.05  # of the rows that may violate it, as data-entry errors do
_TRIMMING_ITERATIONS = 4
_SINGULAR_VALUE_CUTOFF = 1e-9  # relative, for collinear columns
_MAX_DECIMALS = 6  # beyond which values are treated as unrounded
_MAX_EQUATION_LENGTH = 200  # characters in a message


@dataclass(frozen=True, kw_only=True)
class Leak:
    """Columns that determine the response, and the message that reports them."""

    columns: list[str]
    message: str


def find_leaks(study: Study, inputs: Sequence[str]) -> list[Leak]:
    """Return the leaks among the columns `inputs`, in a sample of the training rows."""
    table = study.table

    def compute_leaks() -> list[Leak]:
        # A time trend or a group effect is what a study with `time` or `group` is meant to model.
        exempt_names = {*table.role_columns, study.response} - {table.weights_column}
        names = [name for name in inputs if name not in exempt_names]
        column_types = table.source.get_column_types(names)
        sample = study.sample_training_columns([study.response, *column_types])
        y = sample.pop(study.response)
        return list(_iter_leaks(sample, y, column_types))

    return table.cache.get_or_compute((find_leaks, frozenset(inputs)), compute_leaks)


def _iter_leaks(sample: pd.DataFrame, y: pd.Series, column_types: dict[str, str]) -> Iterator[Leak]:
    if len(y) < _MIN_ROWS:
        return
    numeric = sample[[name for name in column_types if column_types[name] == NUMBER]]
    factors = sample[[name for name in column_types if column_types[name] in (FACTOR, LOGICAL)]]
    leaking_r2 = _find_leaking_columns(numeric, factors, y)
    for name, r2 in leaking_r2.items():
        yield Leak(
            columns=[name],
            message=f"{name!r} alone explains {r2:.1%} of the variance of {y.name!r}. If it is "
            "derived from the response, or unknown at prediction time, remove it.",
        )

    numeric = numeric.drop(columns=leaking_r2.index, errors="ignore")
    coefficients = _find_linear_combination(numeric, y, use_logs=False)
    term_template = "{}"
    if not coefficients and y.min() > 0:  # a product or a ratio is a sum of logs
        coefficients = _find_linear_combination(numeric.loc[:, numeric.min() > 0], y, use_logs=True)
        term_template = "log({})"
    if coefficients:
        terms = {term_template.format(name): value for name, value in coefficients.items()}
        equation = format_linear_dependency(term_template.format(y.name), terms)
        yield Leak(
            columns=list(coefficients),
            message=f"The fit is essentially perfect: {equation[:_MAX_EQUATION_LENGTH]}, up to "
            "rounding and a constant. Remove those columns, unless all are known at prediction "
            "time.",
        )


def _find_leaking_columns(numeric: pd.DataFrame, factors: pd.DataFrame, y: pd.Series) -> pd.Series:
    """Return the R² of the columns that each explain `y` alone, by value, by rank or by level."""
    # A few extreme rows make any two columns correlate, so the remaining rows must agree too.
    trimmed_count = max(_MIN_TRIMMED_ROWS, len(y) // 100)
    is_inlier = (y - y.median()).abs().rank(method="first") <= len(y) - trimmed_count
    with np.errstate(invalid="ignore", divide="ignore"):
        trimmed_r2 = _compute_univariate_r2(numeric[is_inlier], factors[is_inlier], y[is_inlier])
        value_r2 = _compute_univariate_r2(numeric, factors, y).where(trimmed_r2 > _MIN_TRIMMED_R2)
        rank_r2 = _compute_squared_correlations(numeric.rank(), y.rank())
        r2 = np.fmax(value_r2, rank_r2.reindex(value_r2.index))
    return r2[r2 >= _MIN_LEAK_R2]


def _compute_univariate_r2(numeric: pd.DataFrame, factors: pd.DataFrame, y: pd.Series) -> pd.Series:
    """Return the R² of `y` on each column alone. For a factor it is the adjusted R²."""
    r2 = _compute_squared_correlations(numeric, y)
    for name in factors:
        y_by_level = y.groupby(factors[name])
        residual_df = len(y) - y_by_level.ngroups
        within_variance = ((y - y_by_level.transform("mean")) ** 2).sum() / (residual_df or np.nan)
        r2[name] = 1 - within_variance / y.var()
    return r2


def _compute_squared_correlations(columns: pd.DataFrame, y: pd.Series) -> pd.Series:
    """Return each column's squared correlation with `y` on its non-missing rows, if enough."""
    centered_x = columns.to_numpy() - columns.mean().to_numpy()
    centered_y = (y - y.mean()).to_numpy()
    is_present = ~np.isnan(centered_x)
    centered_x = np.nan_to_num(centered_x)
    row_counts = is_present.sum(axis=0)
    x_squares = (centered_x * centered_x).sum(axis=0)
    y_squares = centered_y**2 @ is_present - (centered_y @ is_present) ** 2 / row_counts
    r2 = (centered_y @ centered_x) ** 2 / (x_squares * y_squares)
    return pd.Series(r2, columns.columns).where(row_counts >= min(_MIN_ROWS, len(y)))


def _infer_rounding_unit(values: pd.Series) -> float:
    """Return 1 for integers, 0.01 for two decimals and so on, or 0 for unrounded `values`."""
    for decimals in range(_MAX_DECIMALS + 1):
        if np.allclose(values, values.round(decimals), rtol=1e-12, atol=0):
            return 10.0**-decimals
    return 0.0


def _find_linear_combination(x: pd.DataFrame, y: pd.Series, use_logs: bool) -> dict[str, float]:
    """Return the coefficients of two or more columns of `x` that give `y` up to its rounding.

    The fit is least trimmed squares, by a few concentration steps from the least-squares solution.
    The result is empty if there is no such combination.
    """
    x = x.loc[:, (x.count() >= _MIN_PRESENT_FRACTION * len(y)) & (x.std() > 0)].dropna()
    if not 2 <= x.shape[1] <= min(_MAX_COMBINED_COLUMNS, (len(x) - _SPARE_ROWS) / 2):
        return {}
    values = np.column_stack([x, y[x.index]])
    # Rounding adds a uniform error of variance unit² / 12, which a log makes relative.
    rounding_variance = _infer_rounding_unit(y) ** 2 / 12
    if use_logs:
        rounding_variances = rounding_variance / values**2
        values = np.log(values)
    else:
        rounding_variances = np.full_like(values, rounding_variance)
    target = values[:, -1]
    scales = values.std(axis=0)
    design_matrix = (values - values.mean(axis=0)) / np.where(scales > 0, scales, 1)
    design_matrix[:, -1] = 1  # the intercept replaces the response

    is_inlier = np.ones(len(x), dtype=bool)
    for _ in range(_TRIMMING_ITERATIONS):
        coefficients = np.linalg.lstsq(
            design_matrix[is_inlier], target[is_inlier], rcond=_SINGULAR_VALUE_CUTOFF
        )[0]
        absolute_residuals = np.abs(target - design_matrix @ coefficients)
        is_inlier = absolute_residuals <= np.quantile(absolute_residuals, 1 - _MAX_OUTLIER_FRACTION)

    target_scale = target[is_inlier].std()
    rmse = np.sqrt(np.mean(absolute_residuals[is_inlier] ** 2))
    exact_rmse = EXACT_FIT_TOLERANCE * target_scale
    selected = np.flatnonzero(np.abs(coefficients[:-1]) > max(rmse, exact_rmse))
    rounding_rmse = rounding_variances[:, [*selected, -1]].sum(axis=1).mean() ** 0.5
    max_rmse = np.clip(rounding_rmse, exact_rmse, _MAX_ROUNDING_FRACTION * target_scale)
    if len(selected) < 2 or not rmse < max_rmse:
        return {}
    return {
        x.columns[index]: float(f"{coefficients[index] / scales[index]:.3g}") for index in selected
    }
