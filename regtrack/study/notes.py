"""A study's notes on preprocessing, screening and dropped rows."""

from dataclasses import replace

from ..data.preprocessing.assignment import get_required_columns, get_required_expressions
from ..data.preprocessing.automatic import (
    AS_DATE,
    AS_FACTOR,
    EXCLUDED_COLUMN,
    GROUPED_LEVELS,
    MERGED_LEVELS,
    MISSING_VALUES,
    Preprocessing,
)
from ..data.preprocessing.screening import find_screened_variables
from ..data.profiling.validation import profile_columns
from ..errors import format_names
from ..evaluation.results import Study
from ..scoring.formula.parser import deparse

_ACTION_DESCRIPTIONS = {
    MERGED_LEVELS: "merged spellings in",
    GROUPED_LEVELS: "pooled rare levels of",
    MISSING_VALUES: "kept the rows with missing values in",
    AS_FACTOR: "made a factor of",
    AS_DATE: "took a trend and any calendar parts from",
}
_MAX_LISTED_COLUMNS = 3  # for each action, so that the note stays one short paragraph


def build_data_notes(study: Study) -> list[str]:
    """Return the notes that apply to all the models of `study`."""
    notes = []
    if study.preprocessing.steps:
        notes.append(_describe_preprocessing(study.preprocessing))
    for name, reason in find_screened_variables(study.train, study.formula).items():
        notes.append(f"Screening removed {name}: {reason}.")
    if study.dropped.row_count:
        notes.append(describe_dropped_rows(study))
    return notes


def _describe_preprocessing(preprocessing: Preprocessing) -> str:
    excluded_by_reason: dict[str, list[str]] = {}
    changed_by_action: dict[str, list[str]] = {}
    for column_name, action, detail in preprocessing.steps:
        if action == EXCLUDED_COLUMN:
            excluded_by_reason.setdefault(detail, []).append(column_name)
        else:
            changed_by_action.setdefault(action, []).append(column_name)
    exclusions = [
        f"{format_names(names, _MAX_LISTED_COLUMNS)} ({reason})"
        for reason, names in excluded_by_reason.items()
    ]
    clauses = [f"left out {', '.join(exclusions)}"] if exclusions else []
    for action, names in changed_by_action.items():
        clauses.append(f"{_ACTION_DESCRIPTIONS[action]} {format_names(names, _MAX_LISTED_COLUMNS)}")
    return f"Prepared the table: {'; '.join(clauses)}."


def describe_dropped_rows(study: Study) -> str:
    """Say how many rows were dropped, and which columns caused it."""
    source = study.table.source
    formula = study.formula
    profiles = profile_columns(source, get_required_columns([formula]))
    incomplete_columns = sorted(
        (name for name, profile in profiles.items() if profile.missing_count),
        key=lambda name: -profiles[name].missing_count,
    )
    expressions = [deparse(expr) for expr in get_required_expressions([formula]) if expr.args]

    message = (
        f"{study.dropped.row_count:,} of {source.row_count:,} rows were dropped for missing values"
    )
    if study.table.weights_column:
        message += " or zero weights"
    if causes := incomplete_columns + expressions:
        message += f" (in {format_names(causes)})"
    message += "."
    if set(incomplete_columns) - set(get_required_columns([replace(formula, imputes=True)])):
        message += " impute=True keeps rows with missing predictors."
    return message
