"""The result of least squares, with the statistics of R's `summary.lm` and influence measures."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from ...data.design.builder import build_model_matrix
from ...data.table.rows import RowSelection
from ...data.table.table import Block
from ...scoring.design import Design
from ...scoring.serialization import stored_field, stored_record
from ...solvers.linear.gram_factor import GramFactor
from ...solvers.linear.least_squares import solve_least_squares
from ..base.report import ModelReport
from ..base.summary_text import format_number, format_p_value
from .coefficients import CoefficientFit
from .robust_covariance import LEVERAGE_TOLERANCE


@dataclass(frozen=True, kw_only=True)
class OLSSolution:
    """A least-squares solution, indexed by the intercept (0) and every column, aliased or not."""

    design: Design
    gram_factor: GramFactor
    estimable_columns: np.ndarray  # the indices that are not aliased
    beta: np.ndarray  # 0 at the other indices
    inverse_factor: np.ndarray  # W, with W W' the inverse of X'X
    explained_sum_of_squares: float
    rss: float

    @classmethod
    def from_gram_factor(cls, design: Design, gram_factor: GramFactor) -> OLSSolution:
        """Solve least squares from the Gram factor of `design`'s columns and the response."""
        first_column = int(not design.intercept)
        solution = solve_least_squares(gram_factor.build_uncentered_factor()[:, first_column:])
        estimable_columns = solution.estimable_columns + first_column
        beta = np.zeros(design.column_count + 1)
        beta[estimable_columns] = solution.coefficients
        inverse_factor = np.zeros((design.column_count + 1, estimable_columns.size))
        inverse_factor[estimable_columns] = solution.covariance_factor
        slope_effects = solution.effects[int(design.intercept) :]
        return cls(
            design=design,
            gram_factor=gram_factor,
            estimable_columns=estimable_columns,
            beta=beta,
            inverse_factor=inverse_factor,
            explained_sum_of_squares=float(np.sum(slope_effects**2)),
            rss=solution.rss,
        )


@stored_record("least_squares", kw_only=True)
class LeastSquaresFit(CoefficientFit):
    """An ordinary or weighted least-squares fit."""

    rss: float = stored_field("rss")  # the residual sum of squares
    tss: float = stored_field("tss")  # the total sum of squares

    @property
    def sigma(self) -> float:
        """The residual standard error."""
        return (self.rss / (self.df_residual or np.nan)) ** 0.5

    @property
    def r2(self) -> float:
        """R², which is uncentred if there is no intercept, as in R."""
        return (self.tss - self.rss) / (self.tss or np.nan)

    @property
    def adj_r2(self) -> float:
        """R² adjusted for the number of coefficients."""
        df_total = self.rank + self.df_residual - self.design.intercept
        return 1 - (1 - self.r2) * df_total / (self.df_residual or np.nan)

    @property
    def f_statistic(self) -> float:
        """The F statistic against the null model; a Wald F if the covariance is robust."""
        if (estimates := self.get_robust_estimates()) is not None:
            return self.compute_overall_wald(estimates) / (self.n_parameters or np.nan)
        explained_mean_square = np.float64(self.tss - self.rss) / (self.n_parameters or np.nan)
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(explained_mean_square / self.sigma**2)

    @property
    def f_p_value(self) -> float:
        """The p-value of `f_statistic`."""
        df_denominator = self._get_denominator_df() or np.nan
        return float(fdtrc(self.n_parameters, df_denominator, self.f_statistic))

    def get_dispersion(self) -> float:
        """Return the residual variance."""
        return self.sigma**2

    def build_report(self) -> ModelReport:
        """Return the metrics that need no training rows."""
        return ModelReport(metrics={"sigma": self.sigma, "f_statistic": self.f_statistic})

    def format_summary_footer(self) -> Iterator[str]:
        """Yield the summary lines after the coefficient table."""
        sigma = format_number(self.sigma)
        yield f"\nResidual standard error: {sigma} on {self.df_residual} degrees of freedom"
        if self.n_dropped:
            yield f"  ({self.n_dropped} observations deleted due to missingness)"
        yield (
            f"Multiple R-squared: {format_number(self.r2)},  "
            f"Adjusted R-squared: {format_number(self.adj_r2)}"
        )
        if self.n_parameters:
            yield self._format_f_test()
        yield f"AIC: {self.aic:.2f},  BIC: {self.bic:.2f}"

    def compute_influence(self, rows: RowSelection) -> pd.DataFrame:
        """Return R's influence measures, on the scale of the formula's response."""
        # Local variables, so that a task sent to a cluster does not include the entire fit.
        design = self.design
        beta = self.beta
        inverse_factor = self.inverse
        sigma = self.sigma
        rss = self.rss
        df_residual = self.df_residual
        rank = self.rank

        def compute_block_influence(block: Block) -> np.ndarray:
            matrix = build_model_matrix(design, block.columns)
            x = matrix[:, :-1]
            y = matrix[:, -1]  # the response minus any offset
            weights = block.weights_or_ones
            linear_predictor = x @ beta[1:] + beta[0]
            residual = y - linear_predictor
            whitened = x @ inverse_factor[1:] + inverse_factor[0]
            leverage = weights * np.einsum("ij,ij->i", whitened, whitened)
            # A row that alone determines a coefficient has no standardised residual.
            leverage[leverage > 1 - LEVERAGE_TOLERANCE] = 1.0
            one_minus_leverage = np.where(leverage < 1, 1 - leverage, np.nan)
            with np.errstate(divide="ignore", invalid="ignore"):
                scaled_residual = residual * np.sqrt(weights / one_minus_leverage)
                # The residual sum of squares and standard error with each row left out.
                loo_rss = np.maximum(rss - np.nan_to_num(scaled_residual**2), 0)
                loo_sigma = np.sqrt(loo_rss / (df_residual - 1))
                std_residual = scaled_residual / sigma
                cooks = std_residual**2 * leverage / (one_minus_leverage * rank)
            offset = design.evaluate_numeric(design.response, block.columns) - y
            fitted = linear_predictor + offset
            return np.column_stack([fitted, residual, std_residual, leverage, loo_sigma, cooks])

        columns = ["fitted", "residual", "std_residual", "leverage", "sigma", "cooks_distance"]
        values = rows.collect(compute_block_influence, design.column_count)
        return pd.DataFrame(values, rows.get_row_numbers(), columns, copy=False)

    def _get_denominator_df(self) -> float:
        estimates = self.get_robust_estimates()
        return self.df_residual if estimates is None else estimates.df

    def _format_f_test(self) -> str:
        statistic = self.f_statistic
        is_robust = self.get_robust_estimates() is not None
        if is_robust and np.isnan(statistic):
            return "Wald F-statistic: NA, as the coefficients' robust covariance is singular"
        label = "Wald F-statistic" if is_robust else "F-statistic"
        return (
            f"{label}: {format_number(statistic)} on "
            f"{self.n_parameters:.0f} and {self._get_denominator_df():.0f} DF,  "
            f"p-value: {format_p_value(self.f_p_value)}"
        )
