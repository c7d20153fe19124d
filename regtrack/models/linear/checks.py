"""The diagnostics that a study reports for a classical fit: tests, influence and checks."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...data.table.rows import MAX_COLLECTED_ROWS, RowSelection
from ...errors import format_names
from ...plot_specs import build_residual_plot, sample_plot_rows
from ...scoring.design import Design
from ...scoring.formula.parser import deparse, get_column_names
from ..base.report import Check, ModelReport, format_row_numbers
from .anova_table import build_anova_table
from .coefficients import CoefficientFit
from .diagnostics import build_alias_table, build_residual_test_table, build_vif_table
from .glm_result import GLMFit
from .ols_result import LeastSquaresFit

# The `high_vif` check fails above this. It is the conventional rule of thumb.
MAX_VIF = 10
# The `influential_rows` check fails above this. It is the conventional rule of thumb.
MAX_COOKS_DISTANCE = 1.0
# The significance level of the `unequal_variance` check. A judgement, to make false alarms rare.
BREUSCH_PAGAN_ALPHA = 1e-3
# Rows in the logged `observations` table. A judgement about artifact size.
MAX_OBSERVATION_ROWS = 10_000
# Characters of an alias equation in a message; chosen for readability.
_MAX_EQUATION_LENGTH = 200


def build_diagnostic_report(
    fit: CoefficientFit, training_rows: RowSelection, *, has_robust_errors: bool
) -> ModelReport:
    """Return the diagnostic tables, metrics, residual plot and checks of `fit`.

    With `has_robust_errors`, the heteroscedasticity and overdispersion checks are skipped.
    """
    rows = training_rows
    if not training_rows.table.source.is_in_memory:
        rows = training_rows.sample(MAX_COLLECTED_ROWS)
    is_sampled = rows is not training_rows
    influence = fit.compute_influence(rows)
    residual_tests = pd.DataFrame(columns=["statistic", "p_value", "df"])
    if isinstance(fit, LeastSquaresFit):
        residuals = influence["residual"].to_numpy()
        residual_tests = build_residual_test_table(
            fit, rows, residuals, are_consecutive=not is_sampled
        )
    tables = {
        "residual_tests": residual_tests,
        "vif": build_vif_table(fit),
        "anova": build_anova_table(fit),
        "alias": build_alias_table(fit),
        "observations": sample_plot_rows(influence, MAX_OBSERVATION_ROWS),
    }
    metrics = {
        "max_vif": (tables["vif"]["gvif_adjusted"] ** 2).max(),
        "max_cooks_distance": influence["cooks_distance"].max(),
    }
    for test_name, statistic, p_value, _ in residual_tests.itertuples():
        metrics |= {test_name: statistic, f"{test_name}_p": p_value}

    row_count = training_rows.row_count
    notes = []
    if row_count > MAX_OBSERVATION_ROWS:
        notes.append(f"Its observations table has {MAX_OBSERVATION_ROWS:,} of {row_count:,} rows.")
    if is_sampled:
        notes.append(f"Its residual tests use a sample of {rows.row_count:,} rows.")

    checks: list[Check] = []
    if fit.n_parameters:
        checks += _check_aliased_columns(fit, tables["alias"])
        checks += _check_variance_inflation(fit.design, tables["vif"])
        if not has_robust_errors:
            checks += _check_constant_variance(fit.design, residual_tests, influence)
            if isinstance(fit, GLMFit):
                checks += fit.check_overdispersion()
        checks += _check_influential_rows(influence, training_rows)

    response = deparse(fit.design.response)
    residual_type = "deviance residuals" if isinstance(fit, GLMFit) else "residuals"
    plot = build_residual_plot(influence, response, row_count, "training", residual_type)
    return ModelReport(
        metrics={name: float(value) for name, value in metrics.items() if pd.notna(value)},
        tables=tables,
        long_tables=("observations",),
        plots={"residuals": plot},
        checks=tuple(checks),
        notes=tuple(notes),
    )


def _check_aliased_columns(fit: CoefficientFit, alias_table: pd.DataFrame) -> Iterator[Check]:
    if fit.aliases:
        equation = alias_table["equation"].iloc[0][:_MAX_EQUATION_LENGTH]
        yield Check(
            "aliased_columns",
            f"No coefficient for {format_names(fit.aliases)}, because of an exact linear "
            f"dependence on other columns: {equation}.",
        )


def _check_variance_inflation(design: Design, vif_table: pd.DataFrame) -> Iterator[Check]:
    # Interactions and powers have high VIFs by construction, so terms that share an input column
    # with another term are exempt.
    inputs_by_term = [
        get_column_names(*(design.variables[label].expr for label, _ in term))
        for term in design.terms
    ]
    term_counts = Counter(name for names in inputs_by_term for name in names)
    is_checked = np.array(
        [all(term_counts[name] == 1 for name in names) for names in inputs_by_term], dtype=bool
    )
    vifs = vif_table["gvif_adjusted"][is_checked] ** 2
    high_vifs = vifs[vifs > MAX_VIF].sort_values(ascending=False)
    if len(high_vifs):
        yield Check(
            "high_vif",
            f"VIF is over {MAX_VIF} (up to {high_vifs.iloc[0]:.3g}) for "
            f"{format_names(high_vifs.index)}, so their individual coefficients are unstable.",
        )


def _check_constant_variance(
    design: Design, residual_tests: pd.DataFrame, influence: pd.DataFrame
) -> Iterator[Check]:
    p_value = residual_tests["p_value"].get("breusch_pagan", 1.0)
    if p_value < BREUSCH_PAGAN_ALPHA:
        min_response = (influence["fitted"] + influence["residual"]).min()
        is_positive = min_response > 1e-9 * influence["residual"].std()  # beyond rounding error
        hint = "Try se='hc3'"
        if design.response.op == "name" and is_positive:
            hint += ", or family='gamma' if the variance increases with the mean"
        yield Check(
            "unequal_variance",
            f"The residual variance is not constant (Breusch-Pagan p = {p_value:.2g}), so standard "
            f"errors and intervals are unreliable. {hint}.",
        )


def _check_influential_rows(influence: pd.DataFrame, rows: RowSelection) -> Iterator[Check]:
    distances = influence["cooks_distance"]
    high_distances = distances[distances > MAX_COOKS_DISTANCE].sort_values(ascending=False)
    if len(high_distances):
        yield Check(
            "influential_rows",
            f"Cook's distance is over {MAX_COOKS_DISTANCE:g} (up to {high_distances.iloc[0]:.3g}) "
            f"in {format_row_numbers(high_distances.index, rows)}.",
        )
