"""Formatting of plain-text model summaries in R's style."""

import math
from collections.abc import Sequence

from ...formatting import get_display_width

# R's significance codes, each with the p-value below which it applies.
_SIGNIFICANCE_CODES = ((1e-3, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))


class SummaryText(str):
    """A string whose `repr` is its text, so that an interactive prompt needs no `print`."""

    def __repr__(self) -> str:
        return str(self)

    @classmethod
    def from_lines(cls, *lines: str | None) -> SummaryText:
        """Join the `lines` that are not None."""
        return cls("\n".join(line for line in lines if line is not None))


def align_columns(rows: Sequence[Sequence[str]]) -> str:
    """Format a table with its first column left-aligned and the others right-aligned."""
    widths = [max(map(get_display_width, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - get_display_width(cell))
            cells.append(cell + padding if index == 0 else padding + cell)
        lines.append(" ".join(cells).rstrip())
    return "\n".join(lines)


def format_number(value: float, digits: int = 4) -> str:
    """Format `value` to `digits` significant digits, but in full if it is large and below 1e12."""
    if math.isnan(value):
        return "NA"
    if 10**digits - 0.5 <= abs(value) < 1e12:
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def format_p_value(p_value: float) -> str:
    """Format `p_value` to three significant digits, with R's lower limit of 2e-16."""
    return "<2e-16" if p_value < 2e-16 else format_number(p_value, 3)


def format_significance_code(p_value: float) -> str:
    """Return R's significance code for `p_value`, padded to three characters."""
    codes = (code for threshold, code in _SIGNIFICANCE_CODES if p_value < threshold)
    return next(codes, "").ljust(3)
