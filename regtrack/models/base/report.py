"""The results of a model or an analysis, in one form that logging and rendering can consume."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import pandas as pd

from ...data.table.row_labels import has_file_row_index
from ...data.table.rows import RowSelection
from ...plot_specs import Plot

MAX_LISTED_ROWS = 10  # row numbers in one message; chosen for readability


class Check(NamedTuple):
    """A failed diagnostic check. Codes are stable, and docs/checks.md gives the fix for each."""

    code: str
    message: str
    model: str | None = None

    def __str__(self) -> str:
        model_prefix = f"{self.model}: " if self.model else ""
        return f"[{self.code}] {model_prefix}{self.message}"


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """Metrics, tables, plots, checks and notes about one model. `+` merges two reports."""

    metrics: dict[str, float] = field(default_factory=dict)
    series: dict[str, list[float]] = field(default_factory=dict)  # metrics with a value per step
    strides: dict[str, int] = field(default_factory=dict)  # a series' step interval, if not 1
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    long_tables: tuple[str, ...] = ()  # names of tables that are logged but not in the HTML report
    plots: dict[str, Plot] = field(default_factory=dict)
    captions: tuple[str, ...] = ()  # explanations of the plots, for the HTML report
    checks: tuple[Check, ...] = ()
    notes: tuple[str, ...] = ()

    def __add__(self, other: ModelReport) -> Self:
        merged: dict[str, Any] = {}
        for report_field in fields(ModelReport):
            left = getattr(self, report_field.name)
            right = getattr(other, report_field.name)
            merged[report_field.name] = left | right if type(left) is dict else left + right
        return replace(self, **merged)


def format_row_numbers(numbers: Iterable[int], rows: RowSelection) -> str:
    """Format row `numbers` for a message. The source of `rows` determines how they are counted."""
    labels = [str(number) for number in numbers]
    noun = "rows" if len(labels) > 1 else "row"
    text = f"{noun} {', '.join(labels[:MAX_LISTED_ROWS])}"
    if len(labels) > MAX_LISTED_ROWS:
        text += f" and {len(labels) - MAX_LISTED_ROWS:,} more"
    if not has_file_row_index(rows.table.source.head):
        text += " (by position, from 0)"
    return text
