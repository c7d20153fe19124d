"""Heuristics that detect identifiers, row numbers and categorical codes."""

import re

import numpy as np
import pandas as pd

from ...scoring.columns.arrays import NUMBER
from ..table.rows import RowSelection
from .levels import LevelCounts
from .numeric import NumericSummary

# Patterns of column names.
ROW_NUMBER_NAME = re.compile(
    r"(?i:id|index|level_0|obs|no\.?|#|row([ _.]?(id|names?|num(ber)?))?)|X|\.{3}1"
)
_CODE_NAME = re.compile(r"(?i:(.*[ _.])?(id|uid|key|serial)|id[ _.].*)|.*[a-z]I[Dd]|[CPS]ID")
# Such a name is as likely to be a count, so it indicates an identifier only if no value repeats.
_NUMBER_NAME = re.compile(r"(?i).*[ _.](no\.?|nr|num|number|code)|unnamed: \d+")
_TIME_NAME = re.compile(
    r"(?i)t|x|.*(time|trend|period|step|year|quarter|month|week|day|hour|age).*"
)

# These thresholds are judgements.
MAX_FEW_LEVELS = 20  # up to this many distinct values are plausible as the levels of a factor
MIN_IDENTIFIER_ROWS = 6  # fewer values may all be distinct by coincidence
_MIN_ROWS_PER_LEVEL = 3  # on average, for values to count as repeating
_MIN_CODE_DIGITS = 5  # the length of a postal code; shorter numbers may be years or quantities
_MAX_SEQUENCE_START = 20  # the first value of a row sequence, plus a tenth of the row count
_MIN_SEQUENCE_ROWS = 21  # for an unnamed increasing sequence to count as row numbers
_MAX_SEQUENCE_SPARSITY = 3  # the last value of a row sequence, over the row count
_MIN_UNIT_STEP_FRACTION = 0.55  # of the steps in a row sequence, which may have been filtered


def is_text_identifier(counts: LevelCounts) -> bool:
    """Return whether most rows have a unique level, as in an identifier or free text."""
    row_count = sum(counts.levels.values())
    unique_count = sum(count == 1 for count in counts.levels.values())
    are_all_unique = unique_count == row_count and row_count >= MIN_IDENTIFIER_ROWS
    return unique_count > row_count / 2 and (unique_count > MAX_FEW_LEVELS or are_all_unique)


def is_numeric_identifier(rows: RowSelection, name: str, summary: NumericSummary) -> bool:
    """Return whether a column has unique integers, and an identifier's name or a row sequence."""
    value_count = rows.row_count - summary.missing_count
    if not _has_integer_bounds(summary) or value_count < MIN_IDENTIFIER_ROWS:
        return False
    if summary.high - summary.low + 1 < value_count:  # a value must repeat
        return False
    has_identifier_name = any(
        pattern.fullmatch(name) for pattern in (ROW_NUMBER_NAME, _CODE_NAME, _NUMBER_NAME)
    )
    # Folds and earlier filters remove values from a row sequence.
    has_sequence_range = (
        0 <= summary.low < _MAX_SEQUENCE_START + value_count / 10
        and summary.high < _MAX_SEQUENCE_SPARSITY * value_count
        and value_count >= _MIN_SEQUENCE_ROWS
    )
    if has_identifier_name:
        # X is R's name for saved row numbers, but it is also a common name for a predictor.
        is_candidate = name != "X" or has_sequence_range
    else:
        # A sequence that is named like a time is a trend.
        is_candidate = has_sequence_range and not _TIME_NAME.fullmatch(name)
    if not is_candidate:
        return False
    values, positions = _get_observed_values(rows, name)
    if has_identifier_name:
        steps = np.diff(np.sort(values))
    else:
        steps = np.diff(values)
        # Doses of 10, 12, 14... also increase, but not by one per row.
        if np.mean(steps == np.diff(positions)) < _MIN_UNIT_STEP_FRACTION:
            return False
    return bool((steps > 0).all() and (steps % 1 == 0).all())


def is_categorical_code(rows: RowSelection, name: str, summary: NumericSummary) -> bool:
    """Return whether a column's integers label groups of rows, as those of `store_id` do."""
    if not _CODE_NAME.fullmatch(name) or not _has_integer_bounds(summary):
        return False
    values, _ = _get_observed_values(rows, name)
    return not any(values % 1)


def has_few_levels(counts: np.ndarray) -> bool:
    """Return whether the values with these `counts` are few and repeat, as 1, 2, 3 and 4+ do."""
    return len(counts) <= min(MAX_FEW_LEVELS, counts.sum() / _MIN_ROWS_PER_LEVEL)


def are_integer_codes(strings: pd.Series, counts: np.ndarray) -> bool:
    """Return whether distinct `strings` are codes: zero-padded, or long, fixed-width and repeated.

    `counts` holds the row count of each string.
    """
    if not strings.str.fullmatch(r"\d+").all():
        return False
    lengths = strings.str.len()
    is_fixed_width = lengths.min() == lengths.max() >= _MIN_CODE_DIGITS
    is_repeated = len(counts) <= counts.sum() / 2
    return bool((is_fixed_width and is_repeated) or strings.str.match(r"0\d").any())


def _has_integer_bounds(summary: NumericSummary) -> bool:
    return summary.low.is_integer() and summary.high.is_integer()


def _get_observed_values(rows: RowSelection, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a column's non-missing values in `rows`, in the table's order, and their positions."""
    table = rows.table
    training_rows = RowSelection.from_training_splits(table.select_columns([name]))
    training_values = table.cache.get_or_compute(
        (_get_observed_values, name),
        lambda: training_rows.collect(lambda block: block.columns.get(name, NUMBER)),
    )
    values = training_values[rows.contains(table.split_ids[training_rows.positions])]
    is_observed = ~np.isnan(values)
    return values[is_observed], rows.positions[is_observed]
