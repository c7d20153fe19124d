"""Analysis-of-variance tables of fitted models."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc

from .coefficients import CoefficientFit
from .glm_result import GLMFit
from .ols_result import LeastSquaresFit


@dataclass(frozen=True, kw_only=True)
class WaldTest:
    """A Wald statistic, with the denominator degrees of freedom of its F test."""

    chi_square: float
    df_denominator: float  # infinite for a chi-square test


def get_residual_deviance(fit: CoefficientFit) -> float:
    """Return the deviance of `fit`, which for least squares is the residual sum of squares."""
    if isinstance(fit, GLMFit):
        return fit.deviance
    assert isinstance(fit, LeastSquaresFit)
    return fit.rss


def _get_null_deviance(fit: CoefficientFit) -> float:
    if isinstance(fit, GLMFit):
        return fit.null_deviance
    assert isinstance(fit, LeastSquaresFit)
    return fit.tss


def build_test_columns(
    fit: CoefficientFit,
    df: pd.Series,
    deviance_reduction: pd.Series,
    wald_tests: Sequence[WaldTest] | None,
) -> dict[str, pd.Series]:
    """Return the F or chi-square test of each `deviance_reduction`, on the dispersion of `fit`.

    `wald_tests`, one for each row, replace the classical tests.
    """
    has_test = df > 0
    if wald_tests is None:
        chi_square = deviance_reduction / fit.get_dispersion()
        has_fixed_dispersion = isinstance(fit, GLMFit) and fit.distribution.has_fixed_dispersion
        df_denominator = pd.Series(np.inf if has_fixed_dispersion else fit.df_residual, df.index)
    else:
        chi_square = pd.Series([test.chi_square for test in wald_tests], df.index, float)
        df_denominator = pd.Series([test.df_denominator for test in wald_tests], df.index, float)
        df_denominator = df_denominator.where(has_test)
    is_f_test = np.isfinite(df_denominator)
    statistic = chi_square.where(has_test) / df.where(is_f_test, 1)
    clipped_statistic = statistic.clip(lower=0)
    f_p_value = fdtrc(df, df_denominator, clipped_statistic)
    reduction_column = "deviance" if isinstance(fit, GLMFit) else "sum_sq"
    columns = {
        "df": df,
        reduction_column: deviance_reduction,
        "statistic": statistic,
        "p_value": f_p_value.where(is_f_test, chdtrc(df, clipped_statistic)),
    }
    if wald_tests is not None:
        columns["df_denominator"] = df_denominator
    return columns


def build_anova_table(fit: CoefficientFit) -> pd.DataFrame:
    """Return the test of `fit` against the null model."""
    estimates = fit.get_robust_estimates()
    if estimates is None:
        return build_model_table([fit], None)
    test = WaldTest(chi_square=fit.compute_overall_wald(estimates), df_denominator=estimates.df)
    return build_model_table([fit], [test])


def build_model_table(
    fits: Sequence[CoefficientFit], wald_tests: Sequence[WaldTest] | None
) -> pd.DataFrame:
    """Return a row for each of `fits`. `wald_tests` are those of the rows after the first."""
    largest = fits[-1]
    deviance_column = "residual_deviance" if isinstance(fits[0], GLMFit) else "rss"
    rows = [(fit.formula, fit.df_residual, get_residual_deviance(fit)) for fit in fits]
    if len(fits) == 1:
        df_null = largest.n_rows - largest.design.intercept
        rows.insert(0, ("null model", df_null, _get_null_deviance(largest)))
    table = pd.DataFrame(rows, columns=["model", "df_residual", deviance_column])
    df = -table["df_residual"].diff()
    deviance_reduction = -table[deviance_column].diff()
    if len(fits) > 1 and getattr(largest, "theta", None):
        # Negative binomial deviances with different thetas are not comparable, so use the
        # likelihood-ratio statistic.
        deviance_reduction = -pd.Series([fit.aic - 2 * fit.rank for fit in fits]).diff()
    if wald_tests is not None:
        wald_tests = [WaldTest(chi_square=np.nan, df_denominator=np.nan), *wald_tests]
    test_columns = build_test_columns(largest, df, deviance_reduction, wald_tests)
    return table.assign(**test_columns).set_index("model")
