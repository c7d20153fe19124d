"""Ordinary and weighted least squares, as R's `lm`."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd
lazy from statsmodels.regression import linear_model

from .._typing import Data
from ..data.design.builder import build_model_matrix, compute_gram_factor, fit_design
from ..data.table.rows import RowSelection
from ..data.table.table import DROPPED
from ..errors import SettingError
from ..scoring.formula.terms import Formula
from ..scoring.predictors.linear import LinearIntervals
from ..scoring.runtime.scorer import Scorer, UnseenPolicy
from ..solvers.families import GAUSSIAN
from .linear.classical import ClassicalModel, StandardErrors
from .linear.coefficients import CoefficientFit, build_coefficient_table
from .linear.ols_result import LeastSquaresFit, OLSSolution
from .linear.refinement import refine_coefficients
from .linear.robust_covariance import compute_robust_factor
from .linear.scorer import build_linear_scorer, find_aliases


class OLS(ClassicalModel):
    """Ordinary or weighted least squares.

    Parameters
    ----------
    formula : str, optional
        An R formula, or the name of the target column, which selects automatic preprocessing of
        the other columns. None uses the study's formula, or all the columns of `X`.
    se : {"classical", "hc0", "hc3"}, default "classical"
        "hc0" and "hc3" make standard errors, intervals and tests robust to heteroscedasticity.
    cluster : str, optional
        The column on which to cluster standard errors, intervals and tests.
    impute : bool, default False
        Keep rows with missing values in predictors. In a factor, they become a level. In a numeric
        column, they are imputed with the mean and get a missing indicator, or a tree routes them.
    unseen : {"error", "average"}, default "error"
        Whether a level that was not in the training data raises an error, or is predicted as the
        average level.

    Attributes
    ----------
    coefficients_ : DataFrame
        For each coefficient: estimate, std_error, statistic, p_value, conf_low, conf_high and
        column_sd.
    r2_, adj_r2_, sigma_ : float
        R², adjusted R² and the residual standard error, as in R's `summary`.
    f_statistic_ : float
        The F statistic against the null model. With `se` or `cluster`, it is the Wald statistic.
    aic_, bic_ : float
        As R's `AIC` and `BIC`.
    rank_, df_residual_ : int
        The number of estimable coefficients, and the residual degrees of freedom.
    terms_ : list of str
        The term labels.
    """

    short_name = "ols"
    fit_type: ClassVar[type[LeastSquaresFit]] = LeastSquaresFit

    r2_: float
    adj_r2_: float
    sigma_: float
    f_statistic_: float

    def __init__(
        self,
        formula: str | None = None,
        *,
        se: StandardErrors = "classical",
        cluster: str | None = None,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.formula = formula
        self.se = se
        self.cluster = cluster
        self.impute = impute
        self.unseen = unseen

    def to_statsmodels(self, data: Data | None = None) -> linear_model.RegressionResults:
        """Refit the model with statsmodels, without the aliased columns.

        Parameters
        ----------
        data : DataFrame, optional
            The training frame. Only a saved or pickled model needs it.

        Returns
        -------
        statsmodels.regression.linear_model.RegressionResults
            The results, with the same weights and covariance type.
        """
        if not isinstance(self.fit_, LeastSquaresFit):
            raise SettingError("to_statsmodels() supports only least-squares fits.")
        rows = self.get_training_rows(data)
        rows.check_in_memory("to_statsmodels()")
        design = self.fit_.design
        matrix = rows.collect(
            lambda block: build_model_matrix(design, block.columns), design.column_count
        )
        first_column = int(not design.intercept)
        x = np.column_stack([np.ones(len(matrix)), matrix[:, :-1]])[:, first_column:]
        x = pd.DataFrame(x, rows.get_index(), list(self.coefficients_.index))
        x = x.loc[:, self.coefficients_["estimate"].notna().to_numpy()]
        y = pd.Series(matrix[:, -1], x.index, name=self.formula_.split(" ~ ")[0])
        if self.fit_.weights is None:
            model = linear_model.OLS(y, x)
        else:
            model = linear_model.WLS(y, x, rows.to_frame()[self.fit_.weights])
        if self.cluster is not None:
            groups = pd.factorize(rows.to_frame()[self.cluster])[0]
            return model.fit(
                method="qr", cov_type="cluster", cov_kwds={"groups": groups}, use_t=True
            )
        cov_type = "nonrobust" if self.se == "classical" else self.se.upper()
        return model.fit(method="qr", cov_type=cov_type, use_t=True)

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> CoefficientFit:
        return build_ols_fit(self, rows, formulas[0], _solve_ols(self, rows, formulas[0]))

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        solution = _solve_ols(self, rows, formulas[0])
        return build_linear_scorer(solution.design, solution.beta, self.unseen)


def _solve_ols(model: OLS, rows: RowSelection, formula: Formula) -> OLSSolution:
    design = fit_design(rows, formula)
    model.validate_design(design, rows)
    return OLSSolution.from_gram_factor(design, compute_gram_factor(design, rows))


def build_ols_fit(
    model: OLS, rows: RowSelection, formula: Formula, solution: OLSSolution
) -> LeastSquaresFit:
    """Refine `solution`, and add the standard errors and statistics of R's `summary.lm`."""
    design = solution.design
    gram = solution.gram_factor
    row_count = gram.row_count
    rank = solution.estimable_columns.size
    r_factor = gram.r_factor if design.intercept else gram.build_uncentered_factor()[:, 1:]
    column_norms = np.linalg.norm(r_factor[:, :-1], axis=0)
    beta = refine_coefficients(design, rows, solution.beta, solution.inverse_factor, column_norms)
    intervals = _build_intervals(model, rows, replace(solution, beta=beta))
    is_estimable = np.isin(np.arange(design.column_count + 1), solution.estimable_columns)
    aliases, aliasing = find_aliases(design, rows, is_estimable, gram)
    scorer = build_linear_scorer(design, beta, model.unseen, intervals)
    column_sds = np.append(0.0, gram.compute_standard_deviations()[:-1])
    with np.errstate(divide="ignore"):
        log_scale = np.log(2 * np.pi * solution.rss / row_count)
    neg2_loglik = row_count * (log_scale + 1) - gram.log_weight_sum
    parameter_count = rank + 1  # the coefficients and the residual variance
    return LeastSquaresFit(
        scorer=replace(scorer, aliasing=aliasing),
        formula=str(formula),
        n_parameters=float(rank - design.intercept),
        design=design,
        coefficients=build_coefficient_table(design, beta, is_estimable, intervals, column_sds),
        inverse=solution.inverse_factor,
        aliases=aliases,
        rank=rank,
        df_residual=row_count - rank,
        rss=solution.rss,
        tss=solution.explained_sum_of_squares + solution.rss,
        aic=float(neg2_loglik + 2 * parameter_count),
        bic=float(neg2_loglik + np.log(row_count) * parameter_count),
        response_mean=float(gram.mean[-1]),
        n_dropped=RowSelection(rows.table, (DROPPED,)).row_count,
    )


def _build_intervals(model: OLS, rows: RowSelection, solution: OLSSolution) -> LinearIntervals:
    residual_df = float(rows.row_count - solution.estimable_columns.size or np.nan)
    sigma = (solution.rss / residual_df) ** 0.5
    covariance_factor, cluster_df = compute_robust_factor(
        rows,
        solution.design,
        GAUSSIAN,
        solution.beta,
        solution.inverse_factor,
        se=model.se,
        cluster=model.cluster,
    )
    if covariance_factor is None:
        covariance_factor = sigma * solution.inverse_factor
    if cluster_df is None:
        return LinearIntervals(covariance_factor, sigma, residual_df, None)
    return LinearIntervals(covariance_factor, sigma, cluster_df, residual_df)
