"""The result of a GLM fit, with the statistics of R's `summary.glm` and influence measures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from ...data.design.blocks import collect_by_row, encode_rows
from ...data.table.rows import RowSelection
from ...errors import format_names
from ...scoring.serialization import stored_field, stored_record
from ...solvers.families import FAMILIES, Family, NegativeBinomial
from ...solvers.glm.blocks import BlockedDesignMatrix, EncodedBlock
from ...solvers.linear.block_matrix import compute_standard_deviations
from ..base.fit_result import FitResult
from ..base.report import Check, ModelReport
from ..base.summary_text import format_number
from .coefficients import CoefficientFit
from .robust_covariance import LEVERAGE_TOLERANCE

# The `overdispersion` check fails if Pearson's chi-square over its degrees of freedom exceeds
# this ratio and is significant at this level. Both are judgements, to make false alarms rare.
MAX_PEARSON_RATIO = 1.25
OVERDISPERSION_ALPHA = 1e-3


@dataclass(frozen=True, kw_only=True)
class FitTotals:
    """Weighted sums over the training rows, at the fitted coefficients."""

    weight_sum: float
    response_sum: float
    deviance: float
    pearson_chi_square: float
    nonbinary_count: int  # the unweighted number of responses that are neither 0 nor 1
    column_sums: np.ndarray
    gram_diagonal: np.ndarray

    @classmethod
    def from_blocks(
        cls, blocks: BlockedDesignMatrix, family: Family, beta: np.ndarray
    ) -> FitTotals:
        """Compute the sums at the coefficients `beta`, in one pass over `blocks`."""

        def sum_block(block: EncodedBlock) -> tuple[float | np.ndarray, ...]:
            linear_predictor = block.x.multiply(beta)
            return (
                block.weights.sum(),
                block.weights @ block.y,
                block.evaluate_likelihood(family, linear_predictor).deviance.sum(),
                block.compute_pearson(family, linear_predictor),
                int(np.count_nonzero((block.y != 0) & (block.y != 1))),
                block.x.compute_column_sums(block.weights),
                block.x.compute_gram_diagonal(block.weights),
            )

        weight_sum, response_sum, deviance, pearson, nonbinary_count, column_sums, gram_diagonal = (
            blocks.sum_blocks(sum_block)
        )
        return cls(
            weight_sum=weight_sum,
            response_sum=response_sum,
            deviance=deviance,
            pearson_chi_square=pearson,
            nonbinary_count=nonbinary_count,
            column_sums=column_sums,
            gram_diagonal=gram_diagonal,
        )

    @property
    def column_sds(self) -> np.ndarray:
        """The weighted standard deviation of each column."""
        return compute_standard_deviations(self.weight_sum, self.column_sums, self.gram_diagonal)


@stored_record("family_fit", kw_only=True)
class FamilyFit(FitResult):
    """The fields and checks that GLM and GAM fits share."""

    family: str = stored_field("family")
    link: str = stored_field("link")
    shape: float | None = stored_field("shape")
    deviance: float = stored_field("deviance")
    null_deviance: float = stored_field("null_deviance")
    dispersion: float = stored_field("dispersion")
    # Pearson's chi-square over its degrees of freedom, or None if it cannot detect overdispersion.
    pearson_ratio: float | None = stored_field("pearson_ratio")
    # The levels and columns that have no finite estimate.
    separated: tuple[str, ...] = stored_field("separated")
    n_iter: int = stored_field("n_iter")

    @property
    def distribution(self) -> Family:
        """The response distribution, with the fitted shape."""
        return FAMILIES[self.family](self.link, self.shape)

    @property
    def theta(self) -> float | None:
        """The negative binomial shape, or None for another family."""
        return self.shape if self.family == NegativeBinomial.name else None

    @property
    def statistic_name(self) -> str:
        """The name of the coefficients' test statistic."""
        return "z" if self.distribution.has_fixed_dispersion else "t"

    def build_family_report(self) -> ModelReport:
        """Return the deviances, the dispersion, theta and the separation check."""
        names = ("deviance", "null_deviance", "dispersion", "theta")
        metrics = {name: getattr(self, name) for name in names}
        notes = []
        if self.theta == NegativeBinomial.MAX_THETA:
            notes.append(
                "Its counts are not overdispersed relative to a Poisson distribution, so theta "
                "has no finite estimate."
            )
        return ModelReport(
            metrics={name: value for name, value in metrics.items() if value is not None},
            checks=tuple(self.iter_warnings()),
            notes=tuple(notes),
        )

    def iter_warnings(self) -> Iterator[Check]:
        """Yield the `separation` check if some coefficient has no finite estimate."""
        if self.separated:
            outcome = "has only one outcome" if self.family == "binomial" else "is always 0"
            yield Check(
                "separation",
                f"There is no finite estimate for {format_names(self.separated)}: the response "
                f"{outcome} in the rows that each level or column separates. The coefficients "
                "that involve them (for a reference level, all of its factor's) and their "
                "standard errors are meaningless, and those rows are predicted with false "
                "certainty. Merge rare levels, or use Ridge or Lasso.",
            )

    def check_overdispersion(self) -> Iterator[Check]:
        """Yield the `overdispersion` check if Pearson's chi-square test detects it."""
        ratio = self.pearson_ratio
        df = self.n_rows - self.n_parameters - 1
        if ratio and ratio > MAX_PEARSON_RATIO and chdtrc(df, ratio * df) < OVERDISPERSION_ALPHA:
            alternatives = "a GLM with se='hc0'"
            if self.family == "poisson":
                alternatives = f"family='quasipoisson' or 'negative_binomial', or {alternatives}"
            yield Check(
                "overdispersion",
                f"The response varies {ratio:.3g} times as much as a {self.family} one would, so "
                f"the standard errors are too small. Use {alternatives}.",
            )

    def format_deviance_lines(
        self, df_null: int, df_residual: float, aic: float, bic: float
    ) -> Iterator[str]:
        """Yield the summary lines for the dispersion, deviances, AIC, BIC and failed checks."""
        dispersion = format_number(self.dispersion, 6)
        yield f"\n(Dispersion parameter for {self.family} family taken to be {dispersion})\n"
        for label, deviance, df in (
            ("    Null", self.null_deviance, df_null),
            ("Residual", self.deviance, df_residual),
        ):
            yield (
                f"{label} deviance: {format_number(deviance, 5)} on {format_number(df, 5)} "
                "degrees of freedom"
            )
        yield f"AIC: {aic:.2f},  BIC: {bic:.2f}".replace("nan", "NA")
        for check in (*self.iter_warnings(), *self.check_overdispersion()):
            yield f"\n{check.message}"


def compute_family_fields(
    family: Family, totals: FitTotals, df_residual: float
) -> dict[str, object]:
    """Return the values of the `FamilyFit` fields that `family` and `totals` determine."""
    pearson_ratio = float(totals.pearson_chi_square / df_residual) if df_residual > 0 else np.nan
    # A binary response cannot be overdispersed.
    is_grouped_binomial = family.name == "binomial" and totals.nonbinary_count > 0
    can_be_overdispersed = family.name == "poisson" or is_grouped_binomial
    return {
        "family": family.name,
        "link": family.link_name,
        "shape": family.shape,
        "deviance": float(max(totals.deviance, 0.0)),
        "dispersion": 1.0 if family.has_fixed_dispersion else pearson_ratio,
        "pearson_ratio": pearson_ratio if can_be_overdispersed else None,
    }


@stored_record("glm", kw_only=True)
class GLMFit(FamilyFit, CoefficientFit):
    """The fit of a generalised linear model."""

    def get_dispersion(self) -> float:
        """Return the dispersion parameter."""
        return self.dispersion

    def build_report(self) -> ModelReport:
        """Return the metrics and checks that need no training rows."""
        return self.build_family_report()

    def format_summary_header(self) -> Iterator[str]:
        """Yield the summary lines for the family, the link and the weights."""
        yield self.distribution.description
        yield from super().format_summary_header()

    def format_summary_footer(self) -> Iterator[str]:
        """Yield the summary lines after the coefficient table."""
        df_null = self.n_rows - self.design.intercept
        yield from self.format_deviance_lines(df_null, self.df_residual, self.aic, self.bic)
        if self.n_dropped:
            yield f"({self.n_dropped} observations deleted due to missingness)"

    def compute_influence(self, rows: RowSelection) -> pd.DataFrame:
        """Return R's influence measures. `fitted` is the mean, `residual` the deviance residual."""
        # Local variables, so that a task sent to a cluster does not include the entire fit.
        family = self.distribution
        beta = self.beta
        inverse_factor = self.inverse
        dispersion = self.dispersion
        rank = self.rank

        def compute_block_influence(block: EncodedBlock) -> Sequence[np.ndarray]:
            likelihood = block.evaluate_likelihood(family, block.x.multiply(beta))
            mean = likelihood.mean
            whitened = block.x.multiply(inverse_factor)
            leverage = likelihood.information * np.einsum("ij,ij->i", whitened, whitened)
            leverage[leverage > 1 - LEVERAGE_TOLERANCE] = 1.0
            one_minus_leverage = np.where(leverage < 1, 1 - leverage, np.nan)
            raw_residual = block.y - mean
            residual = np.sign(raw_residual) * np.sqrt(np.maximum(likelihood.deviance, 0))
            pearson = raw_residual * np.sqrt(block.weights / family.compute_variance(mean))
            with np.errstate(divide="ignore", invalid="ignore"):
                std_residual = residual / np.sqrt(dispersion * one_minus_leverage)
                cooks = (pearson / one_minus_leverage) ** 2 * leverage / (dispersion * rank)
            return mean, residual, std_residual, leverage, cooks, pearson, raw_residual

        columns = [
            "fitted",
            "residual",
            "std_residual",
            "leverage",
            "cooks_distance",
            "pearson_residual",
            "response_residual",
        ]
        blocks = encode_rows(self.design, rows, centered=False, single_pass=True).blocks
        values = collect_by_row(blocks, compute_block_influence)
        return pd.DataFrame(values, rows.get_row_numbers(), columns)
