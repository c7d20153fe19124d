"""Automatic preprocessing of text columns that hold dates or numbers."""

import re
import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ...errors import RegtrackWarning, format_names
from ...scoring.columns.arrays import DATE, FACTOR, NUMBER, infer_column_type, to_frame
from ...scoring.columns.cells import format_cells_as_text, trim_cells
from ...scoring.columns.numbers import MISSING_TOKENS, NumericText, find_agreed_decimal_separator
from ...scoring.schema import ColumnSchema, InputSchema
from ..profiling.identifiers import are_integer_codes, has_few_levels
from ..table.source import Frame, get_head, is_dask
from .options import ReadOptions
from .type_inference import infer_column

_NUMBER_OR_DATE_PREFIX = re.compile(r"\W*\d|[A-Za-z]{3,9}\.? \d")
_NON_NUMERIC_PATTERN = "\\D+|[<>\u2264\u2265].*"  # such as T for a trace amount, or <0.5
# Date formats that the reader does not try, by the pattern of their values.
_EXTRA_DATE_FORMATS = {
    r"\d\d?/\d\d?/\d\d": ["%m/%d/%y", "%d/%m/%y", "%y/%m/%d"],
    r"\d\d?/\d\d?/\d{4}(?: .*[AaPp][Mm])": ["%m/%d/%Y", "%d/%m/%Y"],
    r"\d\d?-[A-Za-z]{3}-\d\d": ["%d-%b-%y"],
    r"(?:19|20)\d\d-\d\d": ["%Y-%m"],
    r"[A-Za-z]{3} \d{4}": ["%b %Y"],
    r"\d{4} [A-Za-z]{3}": ["%Y %b"],
}
_TIME_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_OPTIONAL_TIME_PATTERN = r"(?: \d\d?:.*)?"

# These thresholds are judgements.
_MIN_CODE_OCCURRENCES = 3  # a recurring word is a missing-value code; a rare one is an error
_MAX_MISSING_CODES = 5  # distinct words among the numbers of one column
_MAX_TWO_DIGIT_YEAR_RANGE = 70  # a wider range of years indicates a wrong century
_SAMPLE_CELLS = 200  # cells that are tested before a column is parsed
_DATE_SAMPLE_CELLS = 20  # cells on which a date format is tried before the entire column


@dataclass(frozen=True, kw_only=True)
class _CandidateColumn:
    """A text column that may hold numbers or dates."""

    numeric_text: NumericText
    date_format: str | None
    declared_codes: tuple[str, ...]  # missing-value codes from the options or the reader
    inferred_codes: tuple[str, ...]


def parse_text_columns(frame: Frame, options: ReadOptions, response: str) -> Frame:
    """Parse the text columns of `frame` that hold numbers or dates, as the reader would.

    Words that recur among numbers are treated as missing-value codes, except in `response`.
    """
    head = get_head(frame)
    parsed, schemas = _infer_text_columns(head, options, response)
    if is_dask(frame):  # the first partition represents the others, but not their time zones
        schemas = {name: column for name, column in schemas.items() if column.time_zone is None}
    if not schemas:
        return frame
    reader_schema = InputSchema.from_frame(head)
    full_schema = replace(reader_schema, columns=reader_schema.columns | schemas)
    if not is_dask(frame):
        return full_schema.attach(frame.assign(**parsed))
    inferred_schema = InputSchema(schemas)
    return frame.map_partitions(
        lambda partition: full_schema.attach(inferred_schema.conform(to_frame(partition))),
        meta=frame.head(0),
        enforce_metadata=False,
    )


def _infer_text_columns(
    frame: pd.DataFrame, options: ReadOptions, response: str
) -> tuple[dict[str, pd.Series], dict[str, ColumnSchema]]:
    """Return the parsed values and the schema of each text column of numbers or dates."""
    reader_schema = InputSchema.from_frame(frame)
    candidates = _find_candidate_columns(frame, options, response, reader_schema)
    file_decimal = find_agreed_decimal_separator(
        [candidate.numeric_text for candidate in candidates.values()]
    )
    parsed = {}
    schemas = {}
    for name, candidate in candidates.items():
        numeric_text = candidate.numeric_text
        column_options = replace(options, date_format=candidate.date_format)
        result = infer_column(numeric_text, column_options, file_decimal, reader_schema.sep)
        if result is None:
            continue
        values, column = result
        if column.column_type not in (DATE, NUMBER):
            continue
        if column.column_type == NUMBER and name != response and _are_levels(numeric_text, values):
            continue
        parsed[name] = values
        missing_codes = (*candidate.declared_codes, *candidate.inferred_codes)
        schemas[name] = replace(column, missing_codes=missing_codes)
        if candidate.inferred_codes:
            warnings.warn(
                f"In the column {name!r}, {format_names(candidate.inferred_codes)} is read as a "
                "missing value, and marked as such.",
                RegtrackWarning,
                stacklevel=2,
            )
    return parsed, schemas


def _find_candidate_columns(
    frame: pd.DataFrame, options: ReadOptions, response: str, reader_schema: InputSchema
) -> dict[str, _CandidateColumn]:
    candidates = {}
    for name, dtype in frame.dtypes.items():
        is_text = dtype.kind in "OU" and dtype != "category"
        if not is_text or name in options.text or not _has_number_or_date_text(frame[name]):
            continue
        reader_codes = reader_schema.columns.get(name, ColumnSchema()).missing_codes
        declared_codes = (*(options.missing or ()), *reader_codes)
        cells = trim_cells(frame[name], declared_codes)
        inferred_codes = () if name == response else _infer_missing_codes(cells)
        extra_format = None if options.date_format else _infer_extra_date_format(cells)
        # A column that the reader left as text is retried only with a new code or format.
        if inferred_codes or extra_format or name not in reader_schema.columns:
            candidates[name] = _CandidateColumn(
                numeric_text=NumericText(trim_cells(cells, inferred_codes)),
                date_format=extra_format or options.date_format,
                declared_codes=declared_codes,
                inferred_codes=inferred_codes,
            )
    return candidates


def _has_number_or_date_text(values: pd.Series) -> bool:
    """Return whether `values` are text, and one of the first starts like a number or a date."""
    sample = values.iloc[:_SAMPLE_CELLS].dropna()
    if len(sample) <= _SAMPLE_CELLS // 2:
        sample = values.dropna().iloc[:_SAMPLE_CELLS]
    has_prefix = any(_NUMBER_OR_DATE_PREFIX.match(str(cell)) for cell in sample)
    return has_prefix and infer_column_type(values) == FACTOR


def _infer_missing_codes(cells: pd.Series) -> tuple[str, ...]:
    """Return the few non-numeric words that recur among the numbers in `cells`."""
    counts = format_cells_as_text(cells).value_counts()
    strings = counts.index.to_series()
    is_standard_token = strings.str.lower().isin(MISSING_TOKENS)
    word_counts = counts[strings.str.fullmatch(_NON_NUMERIC_PATTERN) & ~is_standard_token]
    if len(word_counts) > _MAX_MISSING_CODES or (word_counts < _MIN_CODE_OCCURRENCES).any():
        return ()
    is_mostly_words = word_counts.sum() >= counts.sum() / 2
    if is_mostly_words or has_few_levels(counts.to_numpy()):
        return ()
    return tuple(sorted(word_counts.index))


def _infer_extra_date_format(cells: pd.Series) -> str | None:
    """Return the format in `_EXTRA_DATE_FORMATS` that parses all `cells`, if exactly one does."""
    strings = format_cells_as_text(cells).dropna().drop_duplicates()
    strings = strings[strings.str.contains(r"\d")]
    if len(strings) <= 2:
        return None
    sample = strings[:_DATE_SAMPLE_CELLS]
    for pattern, day_formats in _EXTRA_DATE_FORMATS.items():
        if strings.str.fullmatch(pattern + _OPTIONAL_TIME_PATTERN).all():
            formats = [day + time for day in day_formats for time in _TIME_FORMATS]
            valid_formats = [
                date_format
                for date_format in formats
                if _are_valid_dates(sample, date_format) and _are_valid_dates(strings, date_format)
            ]
            return valid_formats[0] if len(valid_formats) == 1 else None
    return None


def _are_valid_dates(strings: pd.Series, date_format: str) -> bool:
    """Return whether `date_format` parses all `strings`, and no two-digit year wraps around.

    `%y` covers 1969 to 2068, so earlier dates of birth would be put in the future.
    """
    dates = pd.to_datetime(strings, format=date_format, errors="coerce")
    if dates.hasnans:
        return False
    return "%y" not in date_format or np.ptp(dates.dt.year) < _MAX_TWO_DIGIT_YEAR_RANGE


def _are_levels(numeric_text: NumericText, values: pd.Series) -> bool:
    """Return whether numeric text is meant as levels: few integers, codes, or 1.1 beside 1.10."""
    counts = (
        format_cells_as_text(numeric_text.cells)
        .value_counts()
        .drop(list(numeric_text.missing_tokens))
    )
    if has_few_levels(counts.to_numpy()) and not numeric_text.unit:
        return not numeric_text.has_separators or values.nunique() < len(counts)
    return are_integer_codes(counts.index.to_series(), counts.to_numpy())
