"""Exceptions, and validation of arguments. Each message names the cause and the remedy."""

import difflib
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

# Judgements of what one message can hold and stay readable.
_MAX_LISTED_PROBLEMS = 50
_MAX_LISTED_CHOICES = 12
_MAX_MATCHED_LENGTH = 200  # characters of an unknown name, as fuzzy matching is quadratic


class RegtrackError(Exception):
    """The base class of every error that a user can correct."""


class FormulaError(RegtrackError, ValueError):
    """A formula cannot be parsed, or uses an unsupported construct."""


class DataError(RegtrackError, ValueError):
    """A file, column or value is invalid."""


class SettingError(RegtrackError, ValueError):
    """An argument or a study-file setting is invalid."""


class LimitError(RegtrackError, ValueError):
    """The requested work exceeds a documented limit."""


class TrackingError(RegtrackError):
    """The MLflow store is unreachable, or lacks the requested run or model."""


class PromotionRefused(RegtrackError):
    """The challenger did not pass the promotion gate.

    Attributes
    ----------
    decision
        The objections and the comparison with the champion.
    """

    def __init__(self, message: str, decision: Any = None) -> None:
        super().__init__(message)
        self.decision = decision


class RegtrackWarning(UserWarning):
    """The base class of regtrack's warnings."""


class StudyOutcomeWarning(RegtrackWarning):
    """Dropped rows, a failed model or a failed store, which the printed summary also reports."""


def find_similar_name(name: str, valid_names: Iterable[str]) -> str | None:
    """Return the closest of `valid_names`, ignoring case, or None if none is close."""
    name_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    query = name.lower()[:_MAX_MATCHED_LENGTH]
    matches = difflib.get_close_matches(query, name_by_lowercase, n=1)
    return name_by_lowercase[matches[0]] if matches else None


def suggest_name(name: object, valid_names: Iterable[object]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or else lists them."""
    names = [str(valid_name) for valid_name in valid_names]
    similar_name = find_similar_name(str(name), names)
    if similar_name is not None:
        return f"Did you mean {similar_name!r}?"
    return f"Choose from {format_names(names, _MAX_LISTED_CHOICES)}." if names else ""


def format_names(items: Iterable[object], max_count: int = 5) -> str:
    """Return the first `max_count` of `items`, quoted, and the number of the others."""
    names = [repr(str(item)) for item in items]
    text = ", ".join(names[:max_count])
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text


def raise_data_errors(problems: Sequence[str], hint: str = "") -> None:
    """Raise one DataError that lists all of `problems`, if there are any."""
    if not problems:
        return
    if len(problems) == 1:
        raise DataError(problems[0])
    lines = [f"The data has {len(problems):,} problems:"]
    lines += [f"- {problem}" for problem in problems[:_MAX_LISTED_PROBLEMS]]
    if len(problems) > _MAX_LISTED_PROBLEMS:
        lines.append(f"- and {len(problems) - _MAX_LISTED_PROBLEMS:,} more.")
    raise DataError("\n".join([*lines, hint]).strip())


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise SettingError unless the setting `name` has one of `choices` as its `value`."""
    for choice in choices:
        if value is choice or (isinstance(value, str) and value == choice):
            return
    raise SettingError(f"{name} cannot be {value!r}. {suggest_name(value, choices)}")


def check_parameter_names(
    owner: str, names: Iterable[object], valid_names: Collection[str]
) -> None:
    """Raise SettingError if any of `names` is not one of `owner`'s `valid_names`."""
    for name in names:
        if name not in valid_names:
            raise SettingError(
                f"{owner} has no setting {name!r}. {suggest_name(name, valid_names)}"
            )


def check_number(
    name: str, value: Any, minimum: float, maximum: float = math.inf, *, integer: bool = False
) -> None:
    """Raise SettingError unless `value` is a number from `minimum` to `maximum`, inclusive."""
    conversion_method = "__index__" if integer else "__float__"
    is_number = hasattr(value, conversion_method) and not isinstance(value, bool)
    if is_number and minimum <= value <= maximum:
        return
    bounds = f"at least {minimum:g}" if maximum == math.inf else f"from {minimum:g} to {maximum:g}"
    type_name = "a whole number" if integer else "a number"
    raise SettingError(f"{name} must be {type_name}, {bounds}; got {value!r}.")


def format_exception(error: BaseException) -> str:
    """Return `error`'s message, preceded by its type unless it is a RegtrackError."""
    return str(error) if isinstance(error, RegtrackError) else f"{type(error).__name__}: {error}"
