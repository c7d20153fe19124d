"""Sentences that describe a variable's effects."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..formatting import format_significant
from .effect_model import Effect, ExcludedRows

# These constants are judgements.
# Numbers in this range may be years, and are formatted without a thousands separator.
_MIN_YEAR = 1800
_MAX_YEAR = 2200
_MIN_DATE_ONLY_DISTANCE = pd.Timedelta(days=10)  # closer timestamps are shown with their times
_MIN_DIGITS = 3  # significant digits of a value
_MAX_DIGITS = 15  # the precision of float64
_MAX_NAMED_FEATURES = 3  # correlated features that a sentence names
_MAX_EFFECTS = 3  # described for one variable
_MIN_NET_CHANGE = 0.75  # of a curve's range, between its ends, for it to be said to rise or fall
# Fractions of a variable's total variance: that its effects must explain between them for any to
# be described, and that each one must explain.
_MIN_TOTAL_FRACTION = 0.15
_MIN_EFFECT_FRACTION = 0.02
_PREFIXES = {"month": "in ", "weekday": "a ", "hour": "at "}


def format_subject(names: Sequence[str]) -> str:
    """Return the variable `names[0]`, with the correlated features that move with it."""
    name, *correlated_names = names
    if not correlated_names:
        return name
    unnamed_count = len(correlated_names) - _MAX_NAMED_FEATURES
    remainder = f" and {unnamed_count} more" if unnamed_count > 0 else ""
    return f"{name} (with {', '.join(correlated_names[:_MAX_NAMED_FEATURES])}{remainder})"


def select_effects(effects: Sequence[Effect], total_variance: float) -> list[Effect]:
    """Return the effects that account for a variable's `total_variance`, largest first."""
    # Permutation extrapolates where these effects do not, so `total_variance` does not apply.
    confounded = [
        effect
        for effect in effects
        if (effect.excluded or effect.is_marginal) and len(effect.table)
    ]
    if confounded:
        return confounded
    selected = [
        effect
        for effect in sorted(effects, key=lambda effect: -effect.variance)
        if effect.variance > _MIN_EFFECT_FRACTION * total_variance and _has_variation(effect)
    ][:_MAX_EFFECTS]
    explained = sum(effect.variance for effect in selected)
    return selected if explained > _MIN_TOTAL_FRACTION * total_variance else []


def describe_effects(
    names: Sequence[str], effects: Sequence[Effect], quantity: str, fixed_names: Sequence[str]
) -> str:
    """Return a sentence for each of `effects`. `fixed_names` are said to be held fixed."""
    sentences: list[str] = []
    for effect in effects:
        if effect.is_marginal:
            condition = ", but other variables differ there too"
        elif fixed_names and not sentences:
            condition = f", at the same {' and '.join(fixed_names)}"
        else:
            condition = ""
        if _has_variation(effect):
            subject = names[0] if sentences else format_subject(names)
            sentences.append(f"{_describe_table(effect, subject, names[0], quantity)}{condition}.")
        if effect.excluded:
            sentences.append(_describe_excluded(effect.table, effect.excluded, names[0], quantity))
    return " ".join(sentences)


def describe_no_effect(names: Sequence[str], main_effect: Effect) -> str:
    """Return the sentence for a variable that matters, but has no effect to describe."""
    subject = format_subject(names)
    if len(main_effect.table) < 2:
        return f"{subject} matters, but too few rows share its values to describe how."
    return (
        f"{subject} has no consistent direction: it matters through interactions with other "
        "variables, or in a few rows."
    )


def _has_variation(effect: Effect) -> bool:
    return effect.table["prediction"].nunique() > 1


def _describe_table(effect: Effect, subject: str, name: str, quantity: str) -> str:
    values = effect.table["value"]
    means = effect.table["prediction"]
    prediction_range = np.ptp(means)
    change = means.iloc[-1] - means.iloc[0]
    if values.dtype.kind in "fM" and abs(change) >= _MIN_NET_CHANGE * prediction_range:
        start, end = _format_distinctly(values.iloc[0], values.iloc[-1])
        direction = "rises" if change > 0 else "falls"
        return (
            f"As {subject} goes from {start} to {end}, predicted {quantity} {direction} by "
            f"{format_significant(abs(change))}"
        )
    highest, lowest = _format_distinctly(values[means.idxmax()], values[means.idxmin()])
    prefix = _PREFIXES.get(effect.component, "")
    return (
        f"Predicted {quantity} is highest where {subject} is {prefix}{highest}, and "
        f"{format_significant(prediction_range)} lower where {name} is {prefix}{lowest}"
    )


def _describe_excluded(
    table: pd.DataFrame, excluded: ExcludedRows, name: str, quantity: str
) -> str:
    start, end = _format_distinctly(table["value"].iloc[0], table["value"].iloc[-1])
    is_date = table["value"].dtype.kind == "M"
    if excluded.is_above:
        side = f"after {end}" if is_date else f"above {end}"
    else:
        side = f"before {start}" if is_date else f"below {start}"
    magnitude = format_significant(abs(excluded.difference))
    direction = "higher" if excluded.difference > 0 else "lower"
    return (
        f"Where {name} is {side}, predicted {quantity} is {magnitude} {direction} than elsewhere, "
        f"but {excluded.confounder} differs there too."
    )


def _format_distinctly(first: object, second: object) -> tuple[str, str]:
    """Format `first` and `second` with enough precision to distinguish them."""
    if isinstance(first, pd.Timestamp) and isinstance(second, pd.Timestamp):
        needs_time = abs(first - second) < _MIN_DATE_ONLY_DISTANCE
        date_format = "%Y-%m-%d %H:%M" if needs_time else "%Y-%m-%d"
        return first.strftime(date_format), second.strftime(date_format)
    if not (isinstance(first, float) and isinstance(second, float)):
        return str(first), str(second)
    magnitude = max(abs(first), abs(second))
    distance = abs(first - second) or magnitude
    digits = _MIN_DIGITS
    while digits < _MAX_DIGITS and not distance >= magnitude * 10.0 ** (2 - digits):
        digits += 1
    if all(_MIN_YEAR <= value < _MAX_YEAR for value in (first, second)):
        return f"{first:.{max(digits, 5)}g}", f"{second:.{max(digits, 5)}g}"
    return format_significant(first, digits), format_significant(second, digits)
