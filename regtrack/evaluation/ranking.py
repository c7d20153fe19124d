"""Ranking models on shared folds, with a confidence interval for each difference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..formatting import format_significant
from .inference import estimate_difference
from .metrics import RMSE, Metric
from .results import EXPLOSIVE_PREDICTIONS, FINISHED, ModelResult

# Two errors are equal if they differ by less than the sum of these fractions of the best error and
# of the baseline's error. Both are judgements that allow for floating-point error.
_TIE_TOLERANCE = 1e-9
_BASELINE_TIE_TOLERANCE = 1e-13
# Upper bounds on the non-inferiority margin: a fraction of the best model's error and, as in the
# fixed-margin method of clinical trials, a fraction of its gain over the baseline. Both values are
# judgements.
_MAX_ERROR_FRACTION = 0.05
_MAX_GAIN_FRACTION = 0.5
LEADERBOARD_COLUMNS = [
    "cv_rmse", "cv_rmse_se", "cv_mae", "test_rmse", "test_mae", "test_mse", "test_r2", "test_cor",
    "train_r2", "train_adj_r2", "train_cor2", "train_rmse",
]  # fmt: skip
DIFFERENCE_COLUMNS = ["diff", "diff_low", "diff_high"]
_TRAILING_COLUMNS = ["type", "status", "error"]


def get_metric_column_names(metric_name: str) -> list[str]:
    """Return the leaderboard's columns for the ranking metric `metric_name`."""
    return [f"cv_{metric_name}", f"cv_{metric_name}_se", f"test_{metric_name}"]


@dataclass(frozen=True, kw_only=True)
class Ranking:
    """The leaderboard, the names of the selected models, and a summary in words."""

    leaderboard: pd.DataFrame
    best: str | None
    verdict: str
    metric: Metric
    simplest: str | None  # of the best model and those shown to be non-inferior to it


def rank_models(results: Sequence[ModelResult]) -> Ranking:
    """Rank `results` by their shared cross-validated metric. The test rows are not used."""
    metric = results[0].metric if results else RMSE
    cv_errors = {
        result.name: result.fold_losses.error
        for result in results
        if result.fold_losses
        and result.status == FINISHED
        and np.isfinite(result.fold_losses.error)
    }
    ranked = [result for result in results if result.name in cv_errors]
    min_error = min(cv_errors.values(), default=0)
    # An exact fit's error is rounding error, so the tolerance also scales with the baseline's.
    baseline_error = min(
        (cv_errors[result.name] for result in ranked if not result.complexity), default=0
    )
    tolerance = _TIE_TOLERANCE * abs(min_error) + _BASELINE_TIE_TOLERANCE * abs(baseline_error)
    tied = [result for result in ranked if cv_errors[result.name] <= min_error + tolerance]
    best = min(tied, key=lambda result: result.complexity, default=None)
    leaderboard = _build_leaderboard(results, cv_errors, best, tolerance, metric)
    if best is None:
        return Ranking(
            leaderboard=leaderboard,
            best=None,
            verdict="No model was cross-validated, so none is named best.",
            metric=metric,
            simplest=None,
        )

    result_by_name = {result.name: result for result in results}
    paired = [result_by_name[name] for name in leaderboard.index[leaderboard["diff"].notna()]]
    baseline = next((result for result in paired if result.is_baseline), None)
    margin = _compute_non_inferiority_margin(leaderboard, cv_errors[best.name], baseline)
    non_inferior = [
        result
        for result in paired
        if leaderboard.loc[result.name, "diff_high"] <= margin
        and not result.is_explosive
        and not (baseline and cv_errors[result.name] > cv_errors[baseline.name])
    ]
    simplest = min([best, *non_inferior], key=lambda result: result.complexity)
    sentences = [
        *_describe_best(leaderboard, best, metric),
        *_describe_no_gain_over_baseline(paired, baseline, tolerance),
        *_describe_simplest(leaderboard, paired, simplest, margin, metric),
    ]
    return Ranking(
        leaderboard=leaderboard,
        best=best.name,
        verdict=" ".join(sentences),
        metric=metric,
        simplest=simplest.name,
    )


def _build_leaderboard(
    results: Sequence[ModelResult],
    cv_errors: Mapping[str, float],
    best: ModelResult | None,
    tolerance: float,
    metric: Metric,
) -> pd.DataFrame:
    """Return a row for each model, with its difference from `best` if they share their folds.

    `cv_errors` holds the ranked models' errors. A difference within `tolerance` is shown as 0.
    """

    def get_sort_key(result: ModelResult) -> tuple[bool, bool, float]:
        return result is not best, result.status != FINISHED, cv_errors.get(result.name, np.inf)

    best_losses = best.fold_losses if best else None
    rows = {}
    for result in sorted(results, key=get_sort_key):
        row: dict[str, object] = {
            **result.metrics,
            "type": result.type_name,
            "status": result.status,
        }
        losses = result.fold_losses if result.name in cv_errors else None
        if losses and best_losses and losses.digest == best_losses.digest:
            estimate = estimate_difference(losses, best_losses)
            difference, lower, upper = (
                0.0 if abs(value) <= tolerance else value for value in estimate
            )
            row |= {"diff": difference, "diff_low": lower, "diff_high": upper}
            row["tied"] = not lower > 0
        rows[result.name] = row | {"error": result.error}
    leaderboard = pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")

    metric_columns = [] if metric.name == RMSE.name else get_metric_column_names(metric.name)
    leading_columns = list(
        dict.fromkeys([*metric_columns, *LEADERBOARD_COLUMNS, *DIFFERENCE_COLUMNS, "tied"])
    )
    other_columns = [
        column for column in leaderboard if column not in leading_columns + _TRAILING_COLUMNS
    ]
    leaderboard = leaderboard.reindex(columns=leading_columns + other_columns + _TRAILING_COLUMNS)
    leaderboard["tied"] = leaderboard["tied"].astype("boolean")
    leaderboard.attrs["metric"] = metric.name
    return leaderboard


def _compute_non_inferiority_margin(
    leaderboard: pd.DataFrame, best_error: float, baseline: ModelResult | None
) -> float:
    """Return the largest excess over `best_error` that counts as nearly as good."""
    gain = float(leaderboard.loc[baseline.name, "diff"]) if baseline else 0.0
    if best_error >= 0:
        reducible_error = best_error
    elif best_error >= -1:  # a score such as R², whose perfect value is 1
        reducible_error = 1 + best_error
    else:  # a score whose perfect value is unknown
        reducible_error = gain
    # The second term allows for the rounding error of an exact fit.
    margin = max(_MAX_ERROR_FRACTION * reducible_error, _TIE_TOLERANCE * gain)
    if baseline and not leaderboard.loc[baseline.name, "tied"]:
        return min(margin, _MAX_GAIN_FRACTION * gain)
    return margin


def _describe_best(leaderboard: pd.DataFrame, best: ModelResult, metric: Metric) -> Iterator[str]:
    """Yield sentences on `best`, and on whether it differs significantly from the other models."""
    cv_values = leaderboard[f"cv_{metric.name}"].astype(float)
    sentence = (
        f"{best.name} is best, with a cross-validated {metric.label} of "
        f"{format_significant(cv_values.iloc[0], 4)}"
    )
    if best.is_explosive:
        sentence += (
            ", but it is not safe to use: some of its held-out predictions are far outside the "
            f"range of the response (see the check {EXPLOSIVE_PREDICTIONS})"
        )
    yield f"{sentence}."

    other_rows = leaderboard.iloc[1:]
    paired_rows = other_rows.dropna(subset="diff")
    worse_rows = paired_rows.loc[paired_rows["diff"] > 0, DIFFERENCE_COLUMNS]
    if not worse_rows.empty:
        runner_up, *estimate = next(worse_rows.itertuples())
        difference, lower, upper = map(format_significant, estimate)
        yield f"It leads {runner_up} by {difference} (95% interval {lower} to {upper})."
    tied_names = ", ".join(paired_rows.index[paired_rows["tied"]])
    is_scored = (other_rows["status"] == FINISHED) & np.isfinite(cv_values.iloc[1:])
    unpaired_names = ", ".join(other_rows.index[is_scored & other_rows["diff"].isna()])
    if tied_names:
        yield f"Its difference from {tied_names} is not statistically significant."
    if unpaired_names:
        yield f"It has no paired interval against {unpaired_names}, so that difference is untested."
    if len(paired_rows) and not tied_names and not unpaired_names and not best.is_baseline:
        yield "The lead is statistically significant."


def _describe_no_gain_over_baseline(
    paired: list[ModelResult], baseline: ModelResult | None, tolerance: float
) -> Iterator[str]:
    """Yield a sentence if no model in `paired` has a significantly lower error than `baseline`."""
    model_losses = [
        result.fold_losses for result in paired if result.fold_losses and not result.is_baseline
    ]
    if not (baseline and baseline.fold_losses and model_losses):
        return
    lower_bounds = (estimate_difference(baseline.fold_losses, losses)[1] for losses in model_losses)
    if not any(lower_bound > tolerance for lower_bound in lower_bounds):
        yield "No model is significantly better than the baseline, which predicts the mean."


def _describe_simplest(
    leaderboard: pd.DataFrame,
    paired: list[ModelResult],
    simplest: ModelResult,
    margin: float,
    metric: Metric,
) -> Iterator[str]:
    """Yield a sentence on `simplest`, or on why a simpler model that is tied was not selected."""
    row = leaderboard.loc[simplest.name]
    if simplest.name != leaderboard.index[0]:
        yield (
            f"The simplest model shown to be nearly as good is {simplest.name}, at "
            f"{format_significant(row[f'cv_{metric.name}'], 4)}: it is worse by at most "
            f"{format_significant(row['diff_high'])} (95% interval), within the non-inferiority "
            f"margin of {format_significant(margin)}."
        )
    elif any(
        leaderboard.loc[result.name, "tied"] and result.complexity < simplest.complexity
        for result in paired
    ):
        yield (
            "No simpler model is shown to be nearly as good "
            f"(non-inferiority margin {format_significant(margin)})."
        )
