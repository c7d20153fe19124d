"""The text that summarises a study in its report, for readers who are not statisticians."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import format_names
from ..evaluation.cross_validation import OUT_OF_BAG
from ..evaluation.ranking import Ranking
from ..evaluation.results import Check, ModelResult, merge_checks
from ..formatting import format_significant

_CHECK_CODES_BY_HEADING = {
    "The error estimates may be misleading": (
        "leak",
        "duplicate_rows",
        "unverified_rows",
        "dominant_rows",
        "not_resampled",
    ),
    "The predictions may be unreliable": (
        "no_better_than_mean",
        "overfit",
        "totals_off",
        "impossible_predictions",
        "explosive_predictions",
        "ranges_too_narrow",
    ),
    "Coefficients and p-values may be unreliable": (
        "aliased_columns",
        "high_vif",
        "unequal_variance",
        "overdispersion",
        "separation",
        "influential_rows",
    ),
}
_DEFAULT_HEADING = "Other warnings"


@dataclass(frozen=True, kw_only=True)
class CheckGroup:
    """The checks that the report lists under one heading."""

    heading: str
    checks: list[Check]
    subjects: str  # the models that the checks concern, or "the data"
    is_expanded: bool  # whether any check concerns the data or the best model


def group_checks(checks: Sequence[Check], best_name: str | None) -> list[CheckGroup]:
    """Group `checks` by their consequence for the reader, and omit the empty groups."""
    heading_by_code = {
        code: heading for heading, codes in _CHECK_CODES_BY_HEADING.items() for code in codes
    }
    groups = []
    for heading in (*_CHECK_CODES_BY_HEADING, _DEFAULT_HEADING):
        members = [
            check
            for check in checks
            if heading_by_code.get(check.code, _DEFAULT_HEADING) == heading
        ]
        if not members:
            continue
        subjects = dict.fromkeys(check.model or "the data" for check in members)
        group = CheckGroup(
            heading=heading,
            checks=merge_checks(members),
            subjects=", ".join(subjects),
            is_expanded=any(check.model in (None, best_name) for check in members),
        )
        groups.append(group)
    return groups


def describe_accuracy(best: ModelResult, baseline: ModelResult | None, response: str) -> str:
    """Describe the mean absolute error of `best` and `baseline`, and the prediction intervals."""
    metrics = best.metrics
    if "test_mae" in metrics:
        metric_name = "test_mae"
        context = "On the test rows"
    else:
        metric_name = "cv_mae"
        context = "In cross-validation"
    sentences = [
        f"{context}, the best model's predictions of {response} are off by "
        f"{format_significant(metrics[metric_name])} on average (mean absolute error)."
    ]
    if baseline and baseline is not best and metric_name in baseline.metrics:
        baseline_error = format_significant(baseline.metrics[metric_name])
        sentences.append(f"A baseline with no predictors is off by {baseline_error}.")
    if "test_coverage" in metrics:
        width = format_significant(metrics["test_interval_width"])
        sentences.append(
            f"The 90% prediction intervals cover {metrics['test_coverage']:.0%} of the test rows. "
            f"Their average width is {width}."
        )
    return " ".join(sentences)


def describe_ranking(
    ranking: Ranking, results: Mapping[str, ModelResult], settings: Mapping[str, str]
) -> str:
    """Describe the metric and the cross-validation by which the leaderboard is ordered."""
    if ranking.best is None:
        return "No model was cross-validated, so the models are unranked, in the order of fitting."
    sentences = [f"Models are ranked by cross-validated {ranking.metric.label} on shared folds."]
    if "time" in settings:
        sentences.append(f"Each fold is predicted from the rows before it in {settings['time']}.")
    elif "group" in settings:
        sentences.append(f"Rows with the same {settings['group']} are in the same fold.")

    names_by_method: dict[str, list[str]] = {}
    for name, result in results.items():
        if not result.error:
            names_by_method.setdefault(result.params.get("cv_method", "none"), []).append(name)
    if out_of_bag_names := names_by_method.get(OUT_OF_BAG):
        sentences.append(
            f"For {format_names(out_of_bag_names)}, the error is estimated out of bag, without "
            "refitting in each fold: each row is predicted by the trees not trained on it."
        )
    if unranked_names := names_by_method.get("none"):
        sentences.append(f"Not cross-validated, and so not ranked: {format_names(unranked_names)}.")
    if settings.get("rows_test", "0") != "0":
        sentences.append("The test rows do not affect the ranking.")
    return " ".join(sentences)
