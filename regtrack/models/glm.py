"""Generalised linear models, as R's `glm` and `MASS::glm.nb`."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from .._typing import Data, FamilyName
from ..data.design.blocks import EncodedData, encode_rows
from ..data.design.builder import fit_design
from ..data.table.rows import RowSelection
from ..data.table.table import DROPPED
from ..errors import check_number
from ..scoring.formula.terms import Formula
from ..scoring.predictors.linear import LinearIntervals
from ..scoring.runtime.scorer import Scorer, UnseenPolicy
from ..solvers.glm.newton import (
    GLMSolution,
    NullModel,
    compute_covariance_factor,
    compute_neg2_loglik,
    fit_glm,
    fit_null_model,
)
from ..solvers.glm.profile_likelihood import compute_profile_intervals
from .linear.classical import ClassicalModel, StandardErrors
from .linear.coefficients import build_coefficient_table
from .linear.glm_result import FitTotals, GLMFit, compute_family_fields
from .linear.refinement import refine_coefficients
from .linear.robust_covariance import compute_robust_factor
from .linear.scorer import build_linear_scorer, find_aliases
from .linear.separation import find_separated


class GLM(ClassicalModel):
    """A generalised linear model, fitted by maximum likelihood.

    Parameters
    ----------
    formula : str, optional
        As in `OLS`.
    family : str, default "gaussian"
        "gaussian", "poisson", "quasipoisson", "negative_binomial", "gamma", "tweedie" or
        "binomial". A binomial response is 0 or 1, or a proportion whose weight is the number of
        trials.
    link : str, optional
        The link function. None uses R's default, which for "gamma" is "inverse". For costs, "log"
        is usually more suitable.
    power : float, optional
        The Tweedie variance power, between 1 and 2: the variance is proportional to the mean to
        this power. None uses 1.5.
    theta : float, optional
        The negative binomial shape: the variance is mean + mean² / theta. None estimates it.
    se, cluster, impute, unseen
        As in `OLS`.

    Attributes
    ----------
    coefficients_ : DataFrame
        As in `OLS`, on the link scale, with Wald intervals.
    deviance_, null_deviance_, dispersion_ : float
        As in R's `summary`.
    theta_ : float or None
        The negative binomial shape, or None for another family.
    aic_, bic_, rank_, df_residual_, terms_
        As in `OLS`.
    """

    short_name = "glm"
    fit_type = GLMFit

    fit_: GLMFit
    deviance_: float
    null_deviance_: float
    dispersion_: float
    theta_: float | None

    def __init__(
        self,
        formula: str | None = None,
        family: FamilyName = "gaussian",
        link: str | None = None,
        *,
        power: float | None = None,
        theta: float | None = None,
        se: StandardErrors = "classical",
        cluster: str | None = None,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.formula = formula
        self.family = family
        self.link = link
        self.power = power
        self.theta = theta
        self.se = se
        self.cluster = cluster
        self.impute = impute
        self.unseen = unseen

    def confint(self, level: float = 0.95, data: Data | None = None) -> pd.DataFrame:
        """Compute profile-likelihood confidence intervals, as R's `confint`.

        Parameters
        ----------
        level : float, default 0.95
            The confidence level.
        data : DataFrame, optional
            The training frame. Only a saved or pickled model needs it.

        Returns
        -------
        DataFrame
            The columns `conf_low` and `conf_high`, with a row for each coefficient.
        """
        check_number("level", level, 1e-6, 1 - 1e-9)
        fit = self.fit_
        blocks = encode_rows(fit.design, self.get_training_rows(data), centered=False).blocks
        bounds = compute_profile_intervals(
            blocks, fit.distribution, fit.beta, fit.inverse, fit.dispersion, level
        )
        first_row = int(not fit.design.intercept)
        return pd.DataFrame(bounds[first_row:], fit.coefficients.index, ["conf_low", "conf_high"])

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> GLMFit:
        return build_glm_fit(self, rows, formulas[0])

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        return fit_glm_scorer(self, rows, formulas[0])


@dataclass(frozen=True, kw_only=True)
class _SolverResult:
    """The solver's solution, with the encoded rows and the null model that it started from."""

    encoded: EncodedData
    null_model: NullModel
    solution: GLMSolution


def _solve_glm(model: ClassicalModel, rows: RowSelection, formula: Formula) -> _SolverResult:
    design = fit_design(rows, formula)
    family = model.distribution
    model.validate_design(design, rows)
    encoded = encode_rows(design, rows)
    null_model = fit_null_model(encoded.blocks, family, design.intercept)
    solution = fit_glm(encoded.blocks, family, null_model, encoded.column_mask)
    return _SolverResult(encoded=encoded, null_model=null_model, solution=solution)


def fit_glm_scorer(model: ClassicalModel, rows: RowSelection, formula: Formula) -> Scorer:
    """Fit `formula` with `model`'s family, and return only a scorer for point predictions."""
    result = _solve_glm(model, rows, formula)
    beta = result.encoded.uncenter(result.solution.beta)
    return build_linear_scorer(result.encoded.design, beta, model.unseen)


def build_glm_fit(model: ClassicalModel, rows: RowSelection, formula: Formula) -> GLMFit:
    """Fit `formula` with `model`'s family, with the statistics of R's `summary.glm`."""
    result = _solve_glm(model, rows, formula)
    encoded = result.encoded
    solution = result.solution
    design = encoded.design
    blocks = encoded.blocks
    family = solution.family
    is_estimable = solution.is_estimable
    rank = int(is_estimable.sum())
    totals = FitTotals.from_blocks(blocks, family, solution.beta)
    field_values = compute_family_fields(family, totals, rows.row_count - rank)
    beta = encoded.uncenter(solution.beta)
    inverse_factor = encoded.uncenter(compute_covariance_factor(blocks, solution))
    if family.is_least_squares:
        column_norms = np.sqrt(totals.gram_diagonal[1:])
        beta = refine_coefficients(design, rows, beta, inverse_factor, column_norms)

    scale = np.sqrt(field_values["dispersion"])  # type: ignore[call-overload]
    sigma = float(scale) if family.is_least_squares else None
    residual_df = float(rows.row_count - rank or np.nan)
    covariance_factor, cluster_df = compute_robust_factor(
        rows, design, family, beta, inverse_factor, se=model.se, cluster=model.cluster
    )
    if covariance_factor is None:
        covariance_factor = scale * inverse_factor
    if cluster_df is None:
        test_df = np.inf if family.has_fixed_dispersion else residual_df
        intervals = LinearIntervals(covariance_factor, sigma, test_df, None)
    else:
        intervals = LinearIntervals(covariance_factor, sigma, cluster_df, residual_df)

    aliases, aliasing = find_aliases(design, rows, is_estimable)
    scorer = build_linear_scorer(design, beta, model.unseen, intervals)
    # The coefficients, and the dispersion and the shape if they are estimated.
    parameter_count = rank + (not family.has_fixed_dispersion) + model.distribution.needs_shape
    neg2_loglik = compute_neg2_loglik(blocks, family, totals.deviance)
    return GLMFit(
        scorer=replace(scorer, aliasing=aliasing),
        formula=str(formula),
        n_parameters=float(rank - design.intercept),
        design=design,
        coefficients=build_coefficient_table(
            design, beta, is_estimable, intervals, totals.column_sds
        ),
        inverse=inverse_factor,
        aliases=aliases,
        rank=rank,
        df_residual=rows.row_count - rank,
        aic=neg2_loglik + 2 * parameter_count,
        bic=float(neg2_loglik + np.log(rows.row_count) * parameter_count),
        response_mean=float(totals.response_sum / totals.weight_sum),
        n_dropped=RowSelection(rows.table, (DROPPED,)).row_count,
        null_deviance=result.null_model.compute_deviance(blocks, family),
        separated=find_separated(encoded, solution.diverging, totals.column_sds),
        n_iter=solution.iterations,
        **field_values,  # type: ignore[arg-type]
    )
