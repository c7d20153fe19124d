"""The coefficient table, and the base class of least-squares and GLM fit results."""

from collections.abc import Collection, Iterator

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from ...data.table.rows import RowSelection
from ...scoring.design import CodedTerm, Design
from ...scoring.predictors.linear import LinearIntervals
from ...scoring.serialization import stored_field, stored_record
from ...solvers.linear.wald import CoefficientEstimates
from ..base.fit_result import FitResult
from ..base.report import ModelReport
from ..base.summary_text import (
    align_columns,
    format_number,
    format_p_value,
    format_significance_code,
)
from .scorer import INTERCEPT


@stored_record("coefficients", kw_only=True)
class CoefficientFit(FitResult):
    """A fit that has coefficients with standard errors."""

    design: Design = stored_field("design")  # includes the terms that the scorer omits
    coefficients: pd.DataFrame = stored_field("coefficients")
    # W, with W W' the inverse of the weighted X'X. Its first row is the intercept's, or zeros.
    inverse: np.ndarray = stored_field("inverse")
    # Each aliased column as a linear combination of the other columns.
    aliases: dict[str, dict[str, float]] = stored_field("aliases")
    rank: int = stored_field("rank")
    df_residual: int = stored_field("df_residual")
    aic: float = stored_field("aic")
    bic: float = stored_field("bic")
    response_mean: float = stored_field("response_mean")
    n_dropped: int = stored_field("n_dropped")

    @property
    def terms(self) -> list[str]:
        """The term labels."""
        return self.design.term_labels

    @property
    def beta(self) -> np.ndarray:
        """The coefficients of the intercept and every column, with 0 if absent or aliased."""
        estimates = self.coefficients["estimate"].fillna(0).to_numpy()
        return estimates if self.design.intercept else np.append(0.0, estimates)

    @property
    def statistic_name(self) -> str:
        """The name of the coefficients' test statistic."""
        return "t"

    def get_dispersion(self) -> float:
        """Return the multiplier of the inverse of the weighted X'X in the classical covariance."""
        raise NotImplementedError

    def get_estimable_mask(self) -> np.ndarray:
        """Return whether the intercept and each column has a coefficient."""
        return self.inverse.any(axis=1)

    def get_robust_estimates(self) -> CoefficientEstimates | None:
        """Return the estimates with their robust covariance, or None if it is classical.

        This compares stored covariances, so it works for a model saved in any format.
        """
        intervals = self.scorer.intervals
        assert isinstance(intervals, LinearIntervals)
        is_estimable = self.get_estimable_mask()
        # The scorer omits the terms whose columns are all aliased.
        is_in_scorer = self.get_column_mask(self.scorer.design.terms)
        is_in_scorer[0] = True
        factor = intervals.covariance_factor[is_estimable[is_in_scorer]]
        classical_factor = self.get_dispersion() ** 0.5 * self.inverse[is_estimable]
        if np.allclose(factor, classical_factor, rtol=1e-12, atol=0, equal_nan=True):
            return None
        return CoefficientEstimates(self.beta[is_estimable], factor, classical_factor, intervals.df)

    def get_column_mask(self, terms: Collection[CodedTerm]) -> np.ndarray:
        """Return whether the intercept and each column is in the submodel with these `terms`."""
        design = self.design
        selected_terms = set(terms)
        is_selected = np.array([term in selected_terms for term in design.terms], dtype=bool)
        column_counts = [len(columns) for columns in design.term_ranges]
        return np.append(design.intercept, is_selected.repeat(column_counts))

    def compute_overall_wald(self, estimates: CoefficientEstimates) -> float:
        """Return the chi-square statistic for all coefficients but the intercept being zero."""
        return estimates.compute_wald(np.eye(self.rank, int(self.design.intercept)))

    def compute_influence(self, rows: RowSelection) -> pd.DataFrame:
        """Return each row's fitted value, residual and influence measures."""
        raise NotImplementedError

    def build_report(self) -> ModelReport:
        """Return the metrics and checks that need no training rows."""
        raise NotImplementedError

    def format_summary_header(self) -> Iterator[str]:
        """Yield the summary lines between the formula and the coefficient table."""
        if self.weights:
            yield f"Weights: {self.weights}"

    def format_summary_footer(self) -> Iterator[str]:
        """Yield the summary lines after the coefficient table."""
        raise NotImplementedError


def build_coefficient_table(
    design: Design,
    beta: np.ndarray,
    is_estimable: np.ndarray,
    intervals: LinearIntervals,
    column_sds: np.ndarray,
) -> pd.DataFrame:
    """Return the estimates with their standard errors, Wald tests and 95% confidence intervals.

    Index 0 of each array is the intercept's, even if `design` has none. Coefficients that are not
    estimable are NaN.
    """
    estimates = np.where(is_estimable, beta, np.nan)
    standard_errors = np.full(len(beta), np.nan)
    covariance_factor = intervals.covariance_factor[is_estimable]
    standard_errors[is_estimable] = np.linalg.norm(covariance_factor, axis=1)
    half_widths = stdtrit(intervals.df, 0.975) * standard_errors
    with np.errstate(divide="ignore", invalid="ignore"):
        statistics = estimates / standard_errors
    columns = {
        "estimate": estimates,
        "std_error": standard_errors,
        "statistic": statistics,
        "p_value": 2 * stdtr(intervals.df, -np.abs(statistics)),
        "conf_low": estimates - half_widths,
        "conf_high": estimates + half_widths,
        "column_sd": column_sds,
    }
    first_row = int(not design.intercept)
    index = pd.Index([INTERCEPT, *design.column_names][first_row:], name="term")
    return pd.DataFrame(np.array(list(columns.values())).T[first_row:], index, list(columns))


def format_coefficient_table(coefficients: pd.DataFrame, statistic_name: str) -> Iterator[str]:
    """Yield the lines of the coefficient table as R prints it."""
    table = [
        ["", "Estimate", "Std. Error", f"{statistic_name} value", f"Pr(>|{statistic_name}|)", ""]
    ]
    for term, estimate, standard_error, statistic, p_value, *_ in coefficients.itertuples():
        table.append(
            [
                term,
                format_number(estimate, 5),
                format_number(standard_error),
                f"{statistic:.3f}".replace("nan", "NA"),
                format_p_value(p_value),
                format_significance_code(p_value),
            ]
        )
    heading = "\nCoefficients:"
    if aliased_count := coefficients["estimate"].isna().sum():
        heading += f" ({aliased_count} not defined because of singularities)"
    yield heading
    yield align_columns(table)
    yield "---\nSignif. codes:  0 '***' 0.001 '**' 0.01 '*' 0.05 '.' 0.1 ' ' 1"
