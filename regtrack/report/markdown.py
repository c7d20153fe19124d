"""Markdown for run descriptions, and the display format of the leaderboard."""

import re
from collections.abc import Sequence

import pandas as pd

from ..evaluation.ranking import DIFFERENCE_COLUMNS, get_metric_column_names
from ..formatting import format_significant
from ..models.base.report import Check

# Leaderboard rows in a run's description. A judgement: the description is a tag of limited length.
_MAX_DESCRIBED_MODELS = 30
# Smaller integers have no thousands separator, so that a year is shown without one.
_MIN_GROUPED_NUMBER = 10_000
# Markdown's special characters, and the characters that would make a URL or an email a link.
_MARKUP_PATTERN = re.compile(r"[\\`*_\[\]<>|&#!~$]|:(?=//)|@|(?<=www)\.")


def format_cell(value: object) -> str:
    """Format a table value for display: a float to four significant digits, and NA as empty."""
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, int) and abs(value) >= _MIN_GROUPED_NUMBER:
        return f"{value:,}"
    return format_significant(value, 4) if isinstance(value, float) else str(value)


def escape_markdown(text: object) -> str:
    """Return `text` on one line, with its markup characters replaced by HTML entities.

    Entities, unlike backslash escapes, also prevent automatic links.
    """
    line = " ".join(str(text).split())
    return _MARKUP_PATTERN.sub(lambda match: f"&#{ord(match[0])};", line)


def format_run_description(
    heading: str,
    checks: Sequence[Check],
    notes: Sequence[str],
    leaderboard: pd.DataFrame | None = None,
) -> str:
    """Return the Markdown description of a run in the MLflow UI."""
    lines = [f"**{escape_markdown(heading)}**", ""]
    if leaderboard is not None and len(leaderboard):
        table = format_main_columns(leaderboard).head(_MAX_DESCRIBED_MODELS).reset_index()
        header = [escape_markdown(name) for name in table.columns]
        alignments = ["---"] + ["--:"] * (len(header) - 1)
        rows = [[escape_markdown(value) for value in row] for row in table.to_numpy()]
        lines += [f"| {' | '.join(row)} |" for row in (header, alignments, *rows)]
        lines.append("")
    for check in checks:
        model_prefix = f"{escape_markdown(check.model)}: " if check.model else ""
        lines.append(f"- `{check.code}` {model_prefix}{escape_markdown(check.message)}")
    lines += [f"- {escape_markdown(note)}" for note in notes]
    return "\n".join(lines)


def format_main_columns(leaderboard: pd.DataFrame) -> pd.DataFrame:
    """Return the leaderboard's main columns as strings, without the columns that are empty."""
    column_names = [*get_metric_column_names(leaderboard.attrs["metric"]), "test_rmse", "test_mae"]
    if "test_deviance" in leaderboard:
        column_names.append("test_total_ratio")
    table = (
        leaderboard.reindex(columns=[*dict.fromkeys(column_names), "train_r2", "train_adj_r2"])
        .dropna(axis=1, how="all")
        .map(format_cell)
    )
    if leaderboard["diff"].notna().any():
        differences = [
            _format_difference(difference, lower, upper)
            for difference, lower, upper in leaderboard[DIFFERENCE_COLUMNS].to_numpy()
        ]
        table.insert(2, "vs best (95%)", ["best", *differences[1:]])
    if (leaderboard["status"] != "FINISHED").any():
        table["status"] = leaderboard["status"]
    return table


def _format_difference(difference: float, lower: float, upper: float) -> str:
    """Format a difference from the best model, with its confidence interval."""
    if pd.isna(difference):
        return ""
    interval = f"{format_significant(lower)} to {format_significant(upper)}"
    return f"+{format_significant(difference)} ({interval})"
