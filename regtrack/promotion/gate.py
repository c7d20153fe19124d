"""The rules that decide whether a challenger may replace the champion."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..errors import SettingError, check_number, suggest_name
from ..evaluation.metrics import RMSE, Metric
from ..evaluation.results import EXPLOSIVE_PREDICTIONS, ModelResult
from ..formatting import format_signed, format_significant
from ..overlap.scale import ResponseScale
from .comparison import ModelComparison, PairedPredictions

Outcome = Literal["promoted", "forced", "unchanged", "refused", "rolled_back"]

# The improvement on the baseline that is required without cross-validation, where the improvement
# has no confidence interval. A judgement.
_MIN_RELATIVE_GAIN = 0.01
# Relative differences in a metric below this are treated as rounding error.
_RELATIVE_TOLERANCE = 1e-9
# The ratios of scale that suggest different units. Both are judgements: two training sets have
# stable scales, whereas predictions and small samples vary far more.
_TRAINING_SCALE_FACTOR = 2
_SAMPLE_SCALE_FACTOR = 10
# A model is inaccurate if its MAE exceeds this fraction of the mean's MAE. A judgement.
_MAX_RELATIVE_MAE = 0.8
# The correlation with the response above which predictions show a model's scale. A judgement.
_MIN_CORRELATION = 0.5


@dataclass(frozen=True)
class Decision:
    """The result of a promotion or a rollback, with its evidence.

    Attributes
    ----------
    outcome : {"promoted", "forced", "unchanged", "refused", "rolled_back"}
        What was done or, in a dry run, would be done.
    name : str
        The name of the registered model.
    alias : str
        The alias that was requested.
    message : str
        A description of the outcome and its reasons.
    version : str or None
        The version that now has the alias. None for a refusal, or for a promotion in a dry run.
    replaced : str or None
        The version that had the alias before. None if there was none, or if it is "unchanged".
    dry_run : bool
        Whether this was a dry run, which does not change the store.
    comparison : ModelComparison or None
        The comparison with the champion, if there was one.
    objections : list of str
        The reasons to refuse the model, including any that `force` overrode.
    refit : bool
        Whether the version is the model refitted on all the rows.
    """

    outcome: Outcome
    name: str
    alias: str
    message: str
    version: str | None = None
    replaced: str | None = None
    dry_run: bool = False
    comparison: ModelComparison | None = None
    objections: list[str] = field(default_factory=list)
    refit: bool = False


def describe_unit_mismatch(
    predictions: PairedPredictions,
    champion_scale: ResponseScale | None,
    challenger_scale: ResponseScale | None,
    has_same_units: bool = False,
) -> str:
    """Describe an apparent difference in units between the two models and the rows.

    A model that still predicts the rows better than their mean does is in their units, whatever
    its training scale.

    Parameters
    ----------
    predictions : PairedPredictions
        The responses and both models' predictions.
    champion_scale, challenger_scale : ResponseScale or None
        The scale of each model's training responses, if it is known.
    has_same_units : bool
        Whether the champion's units are known to be correct, so that a different scale is growth.

    Returns
    -------
    str
        The description, or an empty string if the units appear to agree.
    """
    is_finite = np.isfinite(predictions.actual + predictions.champion + predictions.challenger)
    predictions = predictions.take(is_finite)
    actual = predictions.actual
    if len(actual) < 2 or not np.ptp(actual):
        return ""
    actual_scale = ResponseScale.from_values(actual)

    def is_inaccurate(predicted: np.ndarray) -> bool:
        return bool(np.abs(actual - predicted).mean() > _MAX_RELATIVE_MAE * actual_scale.spread)

    factor = _TRAINING_SCALE_FACTOR if champion_scale and challenger_scale else _SAMPLE_SCALE_FACTOR
    champion_scale = champion_scale or _infer_scale(predictions.champion, actual)
    challenger_scale = challenger_scale or actual_scale
    is_challenger_inaccurate = is_inaccurate(predictions.challenger)
    if (
        champion_scale
        and champion_scale.is_different_from(challenger_scale, factor)
        and (is_challenger_inaccurate or is_inaccurate(predictions.champion))
        and not has_same_units
    ):
        reference = f"{format_significant(champion_scale.magnitude)} for the champion"
    elif is_challenger_inaccurate and actual_scale.is_different_from(
        challenger_scale, _SAMPLE_SCALE_FACTOR
    ):
        reference = f"{format_significant(actual_scale.magnitude)} in the rows compared"
    else:
        return ""
    return (
        "its response is on a different scale, with a mean absolute value of "
        f"{format_significant(challenger_scale.magnitude)} against {reference}. Use the same "
        "units, or a new registered model name"
    )


def _infer_scale(predicted: np.ndarray, actual: np.ndarray) -> ResponseScale | None:
    """Return the scale of `predicted`, or None if it may be small only due to a weak model."""
    scale = ResponseScale.from_values(predicted)
    is_correlated = (
        np.ptp(predicted) > 0 and np.corrcoef(predicted, actual)[0, 1] > _MIN_CORRELATION
    )
    if is_correlated or scale.magnitude > ResponseScale.from_values(actual).magnitude:
        return scale
    return None


def find_model_objections(
    result: ModelResult, baseline: ModelResult | None, check_codes: Collection[str]
) -> Iterator[str]:
    """Yield the objections to a challenger that do not depend on the champion.

    `check_codes` includes the checks of the study's data.
    """
    if "leak" in check_codes:
        yield (
            "It has a leak check: a predictor reveals the response (target leakage), so its "
            "error estimates are unreliable."
        )
    if EXPLOSIVE_PREDICTIONS in check_codes:
        yield (
            f"It has an {EXPLOSIVE_PREDICTIONS} check: some of its held-out predictions are far "
            "outside the range of the response."
        )

    is_no_better = "no_better_than_mean" in check_codes
    evidence = ""
    baseline_metrics = baseline.metrics if baseline else {}
    # The first of these that both models have is compared.
    criteria = (
        (f"cv_{result.metric.name}", result.metric, _RELATIVE_TOLERANCE),
        (f"test_{result.metric.name}", result.metric, _MIN_RELATIVE_GAIN),
        ("train_rmse", RMSE, _MIN_RELATIVE_GAIN),
    )
    for key, metric, min_gain in criteria:
        # A metric such as a correlation is undefined for the baseline.
        if key not in result.metrics or np.isnan(baseline_metrics.get(key, np.nan)):
            continue
        # The conversion is a change of sign for scores, so it also maps values to errors.
        model_error = metric.to_reported_value(result.metrics[key])
        baseline_error = metric.to_reported_value(baseline_metrics[key])
        is_no_better |= not model_error < baseline_error - abs(baseline_error) * min_gain
        evidence = (
            f": its {key} is {format_significant(result.metrics[key], 6)} against "
            f"{format_significant(baseline_metrics[key], 6)}"
        )
        break
    if is_no_better:
        yield f"It is not significantly better than predicting the mean{evidence}."


def find_limit_violations(
    metrics: Mapping[str, float], at_most: Mapping[str, float], at_least: Mapping[str, float]
) -> Iterator[str]:
    """Yield an objection for each limit that `metrics` violates. NaN violates every limit."""
    for limits, sign, relation in ((at_most, 1, "at most"), (at_least, -1, "at least")):
        for key, limit in limits.items():
            check_number(f"The threshold on {key}", limit, -np.inf)
            if key not in metrics:
                raise SettingError(f"The model has no metric {key!r}. {suggest_name(key, metrics)}")
            if not sign * metrics[key] <= sign * limit:
                value = format_significant(metrics[key], 6)
                yield f"Its {key} is {value}, and must be {relation} {limit:g}."


def find_rejection_reason(comparison: ModelComparison, margin: float, metric: Metric) -> str | None:
    """Return why the challenger lost, or None if it is better by the fraction `margin`."""
    champion = f"the champion (version {comparison.champion_version})"
    if comparison.champion_value is None or comparison.diff is None:
        return f"It cannot be compared with {champion}: {comparison.obstacle}."
    if comparison.diff <= abs(comparison.champion_value) * (_RELATIVE_TOLERANCE - margin):
        return None
    relation = f"is not {margin:.1%} better" if margin > 0 else "is worse"
    return f"It {relation} than {champion}: {format_comparison(comparison, metric)}"


def format_comparison(comparison: ModelComparison, metric: Metric) -> str:
    """Format both models' values and their difference. The comparison must have succeeded."""
    assert comparison.challenger_value is not None
    assert comparison.champion_value is not None
    assert comparison.diff is not None
    difference_label = "shortfall" if metric.higher_is_better else "difference"
    text = (
        f"{metric.label} {format_significant(comparison.challenger_value, 6)} against "
        f"{format_significant(comparison.champion_value, 6)}, on {comparison.rows:,} rows that "
        f"neither model was trained on. The {difference_label} is {format_signed(comparison.diff)}"
    )
    low = comparison.diff_low
    high = comparison.diff_high
    if low is not None and high is not None:
        text += f" (95% confidence interval {format_signed(low)} to {format_signed(high)})"
        if low < 0 < high:
            text += ", which is not statistically significant"
    return f"{text}."
