"""Generalised additive models, as mgcv's `gam(method = "REML")` with cubic regression splines."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..._typing import FamilyName
from ...data.design.blocks import EncodedData, encode_rows
from ...data.design.builder import fit_design
from ...data.table.memory import check_memory
from ...data.table.rows import RowSelection
from ...errors import LimitError
from ...scoring.design import Design
from ...scoring.formula.terms import Formula, LevelGrouping
from ...scoring.predictors.linear import Linear, LinearIntervals
from ...scoring.runtime.scorer import Scorer, UnseenPolicy
from ...solvers.gam.outer_iteration import GAMSolution, fit_gam
from ...solvers.glm.newton import NullModel, compute_neg2_loglik, fit_null_model
from ..base.capabilities import Capabilities
from ..base.estimator import Model
from ..base.report import ModelReport
from ..base.summary_text import SummaryText, align_columns, format_number
from ..linear.coefficient_plot import build_coefficient_plots
from ..linear.coefficients import build_coefficient_table, format_coefficient_table
from ..linear.glm_result import FitTotals, compute_family_fields
from ..linear.scorer import find_aliases
from ..linear.separation import find_separated
from .result import GAMFit, build_curve_table, build_random_effect_table, describe_curve_axes
from .terms import (
    PenalizedTerm,
    add_automatic_terms,
    build_basis,
    select_parametric_terms,
    sort_terms_for_solver,
)

# Bounds the columns outside the largest random intercept, in whose number the fitting time is
# cubic (a judgement).
MAX_COLUMNS = 4000
# Estimated peak memory per pair of such a column and any design column (a judgement).
_BYTES_PER_COLUMN_PAIR = 100.0


@dataclass(frozen=True, kw_only=True)
class _SolverOutput:
    """The solution of a GAM, with the inputs that are needed to interpret it."""

    formula: Formula  # including any automatically selected terms
    encoded: EncodedData
    null_model: NullModel
    penalized_terms: list[PenalizedTerm]
    solution: GAMSolution


class GAM(Model):
    """A GLM with smooth terms and random intercepts, whose smoothness is selected by REML.

    Parameters
    ----------
    formula : str, optional
        It may contain `s(x, k = 10)`, `s(x, by = g)`, `s(x, bs = "cc")`, `te(x, z)` and `(1 | g)`.
        With automatic preprocessing (a target without a formula), numeric columns get smooths,
        and factors with many levels become random intercepts.
    family : str, default "gaussian"
        As in `GLM`.
    link : str, optional
        As in `GLM`.
    power, theta : float, optional
        As in `GLM`.
    impute : bool, default False
        As in `OLS`.
    unseen : str, default "error"
        As in `OLS`. An unseen level of a random intercept is never an error: its effect is zero.

    Attributes
    ----------
    coefficients_ : pandas.DataFrame
        The coefficients of the parametric terms, as in `GLM`.
    smooths_ : pandas.DataFrame
        One row per smooth and random intercept: its effective degrees of freedom `edf`, their
        maximum `most_df`, and for a random intercept its standard deviation `sd`.
    curves_ : pandas.DataFrame
        Each smooth on a grid, with a 95% band, on the link scale.
    random_effects_ : pandas.DataFrame
        The intercept of each group, on the link scale.
    edf_ : float
        The effective degrees of freedom of the model.
    deviance_, null_deviance_, deviance_explained_ : float
        The residual deviance, the null deviance, and the fraction of the latter that is explained.
    dispersion_, aic_, bic_ : float
        The dispersion and the information criteria.
    theta_ : float or None
        The shape parameter of a negative binomial family.
    """

    short_name = "gam"
    fit_type = GAMFit

    fit_: GAMFit
    coefficients_: pd.DataFrame
    smooths_: pd.DataFrame
    curves_: pd.DataFrame
    random_effects_: pd.DataFrame
    edf_: float
    deviance_: float
    null_deviance_: float
    deviance_explained_: float
    dispersion_: float
    aic_: float
    bic_: float
    theta_: float | None

    def __init__(
        self,
        formula: str | None = None,
        family: FamilyName = "gaussian",
        link: str | None = None,
        *,
        power: float | None = None,
        theta: float | None = None,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.formula = formula
        self.family = family
        self.link = link
        self.power = power
        self.theta = theta
        self.impute = impute
        self.unseen = unseen

    @property
    def capabilities(self) -> Capabilities:
        """A factor of many levels is a random intercept, so few levels are grouped."""
        level_grouping = LevelGrouping(max_levels=10_000, min_frequency=2)
        return Capabilities(supports_smooths=True, level_grouping=level_grouping)

    def _check_column_count(self, design: Design) -> None:
        """Raise `LimitError` if `design` exceeds `MAX_COLUMNS` or the memory limit."""
        level_counts = [
            len(variable.levels or ())
            for variable in design.variables.values()
            if variable.expr.op == "group"
        ]
        dense_column_count = design.column_count - max(level_counts, default=0)
        if dense_column_count > MAX_COLUMNS:
            raise LimitError(
                f"The GAM has {dense_column_count:,} columns, excluding those of its largest "
                f"random intercept; the limit is {MAX_COLUMNS:,}. Use fewer terms, or a smaller k."
            )
        check_memory(
            _BYTES_PER_COLUMN_PAIR * dense_column_count * design.column_count,
            f"A GAM of {design.column_count:,} columns",
        )

    def validate_design(self, design: Design, rows: RowSelection) -> None:
        """Raise `LimitError` if the design has too many columns.

        Parameters
        ----------
        design : Design
            The fitted design.
        rows : RowSelection
            The training rows. Unused.
        """
        # With automatic preprocessing, the terms are selected and checked only during the fit.
        is_automatic = any(variable.merges_spellings for variable in design.variables.values())
        if not is_automatic:
            self._check_column_count(design)

    def _run_solver(self, rows: RowSelection, formula: Formula) -> _SolverOutput:
        if formula.auto_preprocess:
            formula = add_automatic_terms(rows, formula)
        design = sort_terms_for_solver(fit_design(rows, formula))
        family = self.distribution
        self._check_column_count(design)
        encoded = encode_rows(design, rows)
        [column_sums] = encoded.blocks.sum_blocks(
            lambda block: (block.x.compute_column_sums(np.ones(len(block.y))),)
        )
        basis, penalized_terms = build_basis(design, column_sums / rows.row_count)
        null_model = fit_null_model(encoded.blocks, family, design.intercept)
        return _SolverOutput(
            formula=formula,
            encoded=encoded,
            null_model=null_model,
            penalized_terms=penalized_terms,
            solution=fit_gam(encoded.blocks, family, null_model, basis, rows.row_count),
        )

    def _build_scorer(self, output: _SolverOutput) -> Scorer:
        beta = output.encoded.uncenter(output.solution.beta)
        return Scorer(output.encoded.design, Linear(beta), self.unseen)

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        return self._build_scorer(self._run_solver(rows, formulas[0]))

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> GAMFit:
        output = self._run_solver(rows, formulas[0])
        encoded = output.encoded
        design = encoded.design
        terms = output.penalized_terms
        solution = output.solution
        family = solution.family
        beta = encoded.uncenter(solution.beta)
        edf = solution.edf.sum()
        residual_df = rows.row_count - edf

        totals = FitTotals.from_blocks(encoded.blocks, family, solution.beta)
        fields = compute_family_fields(family, totals, residual_df)
        dispersion = float(fields["dispersion"])  # type: ignore[arg-type]
        # A random intercept is a ridge penalty, with lambda = dispersion / variance.
        random_effect_sds = {
            term.name: (dispersion / solution.lambdas[term.lambda_indices[0]]) ** 0.5
            for term in terms
            if not term.smooth
        }
        intervals = _build_intervals(output, dispersion, random_effect_sds, residual_df)

        parametric_design = select_parametric_terms(design)
        parametric_columns = slice(parametric_design.column_count + 1)
        is_estimable = solution.is_estimable
        if not design.intercept:
            is_estimable = np.append(False, is_estimable)
        is_estimable = is_estimable[parametric_columns].astype(bool)
        _, aliasing = find_aliases(parametric_design, rows, is_estimable)
        coefficients = build_coefficient_table(
            parametric_design,
            beta[parametric_columns],
            is_estimable,
            replace(intervals, covariance_factor=intervals.covariance_factor[parametric_columns]),
            totals.column_sds[parametric_columns],
        )

        neg2_loglik = compute_neg2_loglik(encoded.blocks, family, totals.deviance)
        parameter_count = edf + (not family.has_fixed_dispersion) + self.distribution.needs_shape
        return GAMFit(
            scorer=replace(self._build_scorer(output), intervals=intervals, aliasing=aliasing),
            formula=str(output.formula),
            n_parameters=float(edf - design.intercept),
            coefficients=coefficients,
            smooths=_build_smooth_table(output, random_effect_sds),
            curves=build_curve_table(design, rows, terms, beta, intervals.covariance_factor),
            random_effects=build_random_effect_table(design, terms, beta, intervals),
            axes=describe_curve_axes(design, terms),
            edf=float(edf),
            aic=float(neg2_loglik + 2 * parameter_count),
            bic=float(neg2_loglik + np.log(rows.row_count) * parameter_count),
            null_deviance=output.null_model.compute_deviance(encoded.blocks, family),
            separated=find_separated(encoded, solution.diverging, totals.column_sds),
            n_iter=solution.iterations,
            **fields,  # type: ignore[arg-type]
        )

    def get_resolved_params(self) -> dict[str, object]:
        """Return the parameters that a study logs.

        Returns
        -------
        dict
            The parameters, and the fitted formula under "terms".
        """
        return {**super().get_resolved_params(), "terms": self.formula_}

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Build the metrics, tables, plots and checks that a study logs for this model.

        The fit statistics, the tables, plots of the smooths and of the coefficients, and the
        overdispersion check.
        """
        fit = self.fit_
        coefficient_plots = build_coefficient_plots(fit.scorer, fit.coefficients, rows)
        return fit.build_family_report() + ModelReport(
            metrics={"edf": fit.edf, "aic": fit.aic, "bic": fit.bic},
            tables=self.tables(),
            long_tables=("curves", "random_effects"),
            plots=fit.build_curve_plots() | coefficient_plots,
            checks=tuple(fit.check_overdispersion()),
        )

    def summary(self) -> SummaryText:
        """Summarise the fit in the style of mgcv's `summary.gam`.

        Returns
        -------
        SummaryText
            The parametric coefficients, the smooth terms and the fit statistics.
        """
        fit = self.fit_
        null_df = fit.n_rows - fit.scorer.design.intercept
        return SummaryText.from_lines(
            f"Formula: {fit.formula}",
            fit.distribution.description,
            f"Weights: {fit.weights}" if fit.weights else None,
            *format_coefficient_table(fit.coefficients, fit.statistic_name),
            *_format_smooth_table(fit.smooths),
            *fit.format_deviance_lines(null_df, fit.n_rows - fit.edf, fit.aic, fit.bic),
        )


def _build_smooth_table(output: _SolverOutput, random_effect_sds: dict[str, float]) -> pd.DataFrame:
    """Build the table `smooths_`."""
    terms = output.penalized_terms
    table = {
        "edf": [output.solution.edf[term.basis_columns].sum() for term in terms],
        "most_df": [len(term.basis_columns) for term in terms],
        "sd": [random_effect_sds.get(term.name, np.nan) for term in terms],
    }
    return pd.DataFrame(table, pd.Index([term.name for term in terms], name="term"))


def _format_smooth_table(smooths: pd.DataFrame) -> list[str]:
    """Format `smooths` as a section of the summary, which is empty if there are no smooths."""
    if smooths.empty:
        return []
    table = [["", "edf", "Most df", "Std. Dev."]]
    for name, edf, max_df, sd in smooths.itertuples():
        sd_text = "" if np.isnan(sd) else format_number(sd)
        table.append([name, f"{edf:.3f}", f"{max_df:.0f}", sd_text])
    return ["\nSmooth terms, by REML:", align_columns(table)]


def _build_intervals(
    output: _SolverOutput,
    dispersion: float,
    random_effect_sds: dict[str, float],
    residual_df: float,
) -> LinearIntervals:
    """Build intervals from the Bayesian posterior covariance, as mgcv does.

    An unseen level of a random intercept adds the full variance of that term.
    """
    solution = output.solution
    variances_by_label = {}
    for term in output.penalized_terms:
        if term.smooth:
            continue
        if term is output.penalized_terms[-1]:
            # The covariance factor omits a diagonal component of the largest random intercept.
            level_variances = dispersion * solution.extra_diagonal
        else:
            level_variances = np.zeros(len(term.design_columns))
        unseen_level_variance = random_effect_sds[term.name] ** 2
        variances_by_label[term.label] = np.append(level_variances, unseen_level_variance)
    return LinearIntervals(
        dispersion**0.5 * output.encoded.uncenter(solution.covariance_factor),
        dispersion**0.5 if solution.family.is_least_squares else None,
        np.inf if solution.family.has_fixed_dispersion else float(residual_df),
        by_level=variances_by_label,
    )
