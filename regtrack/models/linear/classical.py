"""The base class of `OLS`, `GLM` and `Stepwise`."""

from typing import Literal

import pandas as pd

from ..._typing import Data
from ...data.design.builder import check_design_size
from ...data.table.memory import MAX_SOLVED_COLUMNS
from ...data.table.rows import RowSelection
from ...errors import LimitError, SettingError, check_choice
from ...scoring.design import Design
from ..base.capabilities import Capabilities
from ..base.estimator import Model
from ..base.report import ModelReport
from ..base.summary_text import SummaryText
from .checks import build_diagnostic_report
from .coefficient_plot import build_coefficient_plots
from .coefficients import CoefficientFit, format_coefficient_table

StandardErrors = Literal["classical", "hc0", "hc3"]


class ClassicalModel(Model):
    """An unpenalised linear model, with standard errors, intervals, diagnostics and R's summary."""

    se: StandardErrors
    cluster: str | None

    fit_: CoefficientFit
    coefficients_: pd.DataFrame
    terms_: list[str]
    aic_: float
    bic_: float
    rank_: int
    df_residual_: int

    def augment(self, data: Data | None = None) -> pd.DataFrame:
        """Compute each training row's fitted value, residual and influence measures.

        Parameters
        ----------
        data : DataFrame, optional
            The training frame. Only a saved or pickled model needs it.

        Returns
        -------
        DataFrame
            The columns `fitted`, `residual`, `std_residual`, `leverage` and `cooks_distance`, on
            the scale of the formula's response. Least squares adds the leave-one-out `sigma`. A
            GLM adds `pearson_residual` and `response_residual`.
        """
        return self.fit_.compute_influence(self.get_training_rows(data).with_user_index())

    def summary(self) -> SummaryText:
        """Describe the fit as R's `summary` does.

        Returns
        -------
        str
            The formula, the coefficient table and the goodness-of-fit statistics.
        """
        fit = self.fit_
        covariance_line = None
        if self.cluster:
            covariance_line = f"Standard errors: clustered on {self.cluster}."
        elif self.se != "classical":
            covariance_line = f"Standard errors: {self.se.upper()}."
        return SummaryText.from_lines(
            f"Formula: {fit.formula}",
            *fit.format_summary_header(),
            *format_coefficient_table(
                fit.coefficients, "t" if self.cluster else fit.statistic_name
            ),
            covariance_line,
            *fit.format_summary_footer(),
        )

    @property
    def capabilities(self) -> Capabilities:
        """Fitting needs few passes, and a Gaussian linear model has R's prediction intervals."""
        is_linear = self.family == "gaussian" and self.distribution.link_name == "identity"
        return Capabilities(supports_out_of_core=True, has_parametric_intervals=is_linear)

    def check_settings(self) -> None:
        """Raise SettingError if a constructor parameter is invalid."""
        super().check_settings()
        check_choice("se", self.se, ("classical", "hc0", "hc3"))
        if self.cluster is not None and self.se != "classical":
            raise SettingError(f"Set either se={self.se!r} or cluster={self.cluster!r}, not both.")

    def validate_design(self, design: Design, rows: RowSelection) -> None:
        """Raise if `design` is too large for a direct solver."""
        if design.column_count > MAX_SOLVED_COLUMNS:
            raise LimitError(
                f"The formula expands to {design.column_count:,} columns; the limit for least "
                f"squares and GLMs is {MAX_SOLVED_COLUMNS:,}. Use Lasso or Ridge, or fewer terms."
            )
        check_design_size(design, rows)

    def get_role_columns(self) -> dict[str, str | None]:
        """Return the `cluster` column."""
        return {"cluster": self.cluster}

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Return the fit's statistics, tables and plots, and its diagnostics on `rows` if any."""
        fit = self.fit_
        report = fit.build_report() + ModelReport(
            metrics={"aic": fit.aic, "bic": fit.bic, "n_coefficients": fit.rank},
            tables=self.tables(),
            plots=build_coefficient_plots(fit.scorer, fit.coefficients, rows),
        )
        if rows is None:
            return report
        has_robust_errors = self.se != "classical" or self.cluster is not None
        return report + build_diagnostic_report(fit, rows, has_robust_errors=has_robust_errors)
