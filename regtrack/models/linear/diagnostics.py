"""Collinearity diagnostics and residual tests of a fitted linear model."""

import numpy as np
import pandas as pd
from scipy.special import chdtrc
lazy from scipy import stats

from ..._typing import Data
from ...data.design.builder import build_model_matrix
from ...data.preprocessing.screening import format_linear_dependency
from ...data.table.rows import RowSelection
from ...data.table.table import Block
from ...errors import SettingError
from ...solvers.linear.gram_factor import GramFactor
from ...solvers.linear.least_squares import solve_least_squares
from ..base.estimator import Model
from .coefficients import CoefficientFit
from .ols_result import LeastSquaresFit

# The Shapiro-Wilk p-value is valid up to this many rows. It is the limit of R's `shapiro.test`.
MAX_SHAPIRO_ROWS = 5000
# At or below this RSS / TSS the residuals are rounding error (1e-12 of the response's standard
# deviation), and are not tested. A judgement.
_EXACT_FIT_TOLERANCE = 1e-24


def get_coefficient_fit(model: Model, caller_name: str) -> CoefficientFit:
    """Return `model.fit_`, or raise SettingError if it is not a `CoefficientFit`."""
    fit = getattr(model, "fit_", None)
    if not isinstance(fit, CoefficientFit):
        raise SettingError(f"{caller_name} needs a fitted OLS, GLM or Stepwise; got {model!r}.")
    return fit


def alias(model: Model) -> pd.DataFrame:
    """Express each aliased column as a linear combination of the other columns.

    Parameters
    ----------
    model : OLS, GLM or Stepwise
        A fitted model.

    Returns
    -------
    DataFrame
        The column `equation`, with a row for each aliased coefficient.
    """
    return build_alias_table(get_coefficient_fit(model, "alias()"))


def build_alias_table(fit: CoefficientFit) -> pd.DataFrame:
    """Return the table of `alias` for `fit`."""
    equations = [format_linear_dependency(name, weights) for name, weights in fit.aliases.items()]
    return pd.DataFrame({"equation": equations}, pd.Index(list(fit.aliases), name="term"))


def vif(model: Model) -> pd.DataFrame:
    """Compute each term's generalised variance inflation factor (Fox and Monette), as `car::vif`.

    Parameters
    ----------
    model : OLS, GLM or Stepwise
        A fitted model.

    Returns
    -------
    DataFrame
        For each term: `gvif`, `df` and `gvif_adjusted`, which is gvif ** (1 / (2 * df)).
    """
    return build_vif_table(get_coefficient_fit(model, "vif()"))


def build_vif_table(fit: CoefficientFit) -> pd.DataFrame:
    """Return the table of `vif` for `fit`."""
    slope_factor = fit.inverse[1:]
    estimable_columns = np.flatnonzero(slope_factor.any(axis=1))
    slope_factor = slope_factor[estimable_columns]
    # Factors of the slopes' correlation matrix C, and of its inverse.
    correlation_factor = slope_factor / np.linalg.norm(slope_factor, axis=1, keepdims=True)
    precision_factor = correlation_factor
    if estimable_columns.size:
        precision_factor = np.linalg.pinv(correlation_factor, rcond=1e-15).T
    table = []
    for columns in fit.design.term_ranges:
        start, stop = np.searchsorted(estimable_columns, [columns.start, columns.stop])
        df = stop - start
        if not df:
            table.append((np.nan, 0, np.nan))
            continue
        # det(C_jj) det(C_rest) / det(C) equals det(C_jj) det((C^-1)_jj).
        term_factors = (correlation_factor[start:stop], precision_factor[start:stop])
        log_gvif = sum(np.linalg.slogdet(factor @ factor.T)[1] for factor in term_factors)
        table.append((np.exp(log_gvif), df, np.exp(log_gvif / (2 * df))))
    index = pd.Index(fit.design.term_labels, name="term")
    return pd.DataFrame(table, index, ["gvif", "df", "gvif_adjusted"])


def residual_tests(model: Model, data: Data | None = None) -> pd.DataFrame:
    """Test the residuals for normality, constant variance and autocorrelation.

    The tests are Shapiro-Wilk (D'Agostino-Pearson above 5,000 rows), studentised Breusch-Pagan
    and Durbin-Watson, which has no p-value.

    Parameters
    ----------
    model : OLS or Stepwise
        A fitted least-squares model.
    data : DataFrame, optional
        The training frame. Only a saved or pickled model needs it.

    Returns
    -------
    DataFrame
        For each test: `statistic`, `p_value` and `df`.
    """
    fit = getattr(model, "fit_", None)
    if not isinstance(fit, LeastSquaresFit):
        raise SettingError(f"residual_tests() needs a least-squares fit; got {model!r}.")
    rows = model.get_training_rows(data)
    return build_residual_test_table(fit, rows, fit.compute_influence(rows)["residual"].to_numpy())


def build_residual_test_table(
    fit: LeastSquaresFit, rows: RowSelection, residuals: np.ndarray, *, are_consecutive: bool = True
) -> pd.DataFrame:
    """Return the table of `residual_tests` for the `residuals` of `rows`.

    Durbin-Watson is omitted unless the rows `are_consecutive`, which a random sample is not.
    """
    if rows.table.weights_column:
        residuals = residuals * np.sqrt(rows.get_weights())
    tests = {}
    if fit.df_residual > 1 and fit.rss > _EXACT_FIT_TOLERANCE * fit.tss:
        residuals = residuals / fit.sigma
        if len(residuals) <= MAX_SHAPIRO_ROWS:
            tests["shapiro_wilk"] = (*stats.shapiro(residuals), np.nan)
        else:
            tests["dagostino_pearson"] = (*stats.normaltest(residuals), 2)
        if breusch_pagan := _compute_breusch_pagan(fit, rows, len(residuals)):
            tests["breusch_pagan"] = breusch_pagan
        if are_consecutive:
            tests["durbin_watson"] = (_compute_durbin_watson(residuals, rows), np.nan, np.nan)
    columns = ["statistic", "p_value", "df"]
    return pd.DataFrame(list(tests.values()), pd.Index(list(tests), name="test"), columns)


def _compute_breusch_pagan(
    fit: LeastSquaresFit, rows: RowSelection, row_count: int
) -> tuple[float, float, int] | None:
    """Return Koenker's studentised statistic, its p-value and its df, or None if it is undefined.

    The squared residuals are regressed on the design block by block. statsmodels would need the
    full model matrix in memory, and an SVD of it.
    """
    design = fit.design
    beta = fit.beta

    def compute_block_factor(block: Block) -> GramFactor:
        matrix = build_model_matrix(design, block.columns)
        squared_residuals = (matrix[:, -1] - matrix[:, :-1] @ beta[1:] - beta[0]) ** 2
        matrix[:, -1] = squared_residuals * block.weights_or_ones
        return GramFactor.from_matrix(matrix)

    gram = GramFactor.merge(rows.map(compute_block_factor, design.column_count))
    auxiliary_fit = solve_least_squares(gram.build_uncentered_factor())
    explained_sum_of_squares = np.sum(auxiliary_fit.effects[1:] ** 2)
    total_sum_of_squares = explained_sum_of_squares + auxiliary_fit.rss
    df = auxiliary_fit.estimable_columns.size - 1
    if not df or not total_sum_of_squares:
        return None
    statistic = row_count * explained_sum_of_squares / total_sum_of_squares
    return statistic, chdtrc(df, statistic), df


def _compute_durbin_watson(residuals: np.ndarray, rows: RowSelection) -> float:
    """Return the Durbin-Watson statistic, in time order if `rows` have times."""
    if rows.table.times is not None:
        residuals = residuals[np.argsort(rows.table.times[rows.positions], kind="stable")]
    return np.sum(np.diff(residuals) ** 2) / (residuals @ residuals)
