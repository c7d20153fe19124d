"""Parsing a raw table's cells into typed columns, by inference or by a model's input schema.

An ambiguous column stays text. If a formula then uses it, `profiling.validation` names the row,
the value and the option that resolves the ambiguity.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ...errors import DataError, RegtrackWarning, format_names
from ...parallel import Executor
from ...scoring.columns.arrays import DATE, FACTOR, LOGICAL, NUMBER, TEXT_DTYPE
from ...scoring.columns.cells import (
    expand_distinct_values,
    factorize_cells,
    format_cells_as_text,
    mask_codes,
    trim_cells,
)
from ...scoring.columns.dates import (
    ISO_FORMAT,
    MIXED_TIME_ZONES,
    find_date_formats,
    infer_date_format,
    infer_time_zone,
    parse_dates,
    parse_timestamps,
)
from ...scoring.columns.numbers import (
    AMBIGUOUS_MISSING_TOKENS,
    NumericText,
    find_agreed_decimal_separator,
    normalize_unicode,
)
from ...scoring.schema import ColumnSchema, InputSchema
from .options import ReadOptions
from .raw_table import UNNAMED_PREFIX, RawTable, find_total_row
from .time_zones import find_matching_zone

_COMPACT_DATE = re.compile(r"(?:19|20|21)\d\d[01]\d[0-3]\d", re.ASCII)
_AMBIGUOUS_MISSING_PATTERN = f"(?:{'|'.join(map(re.escape, AMBIGUOUS_MISSING_TOKENS))})"
# These limits are judgements.
_MIN_COMPACT_DATES = 3  # fewer distinct numbers may look like 20240131 by coincidence
_COMPACT_DATE_SAMPLE_CELLS = 100  # the first cells, which are tested before any date is parsed


@dataclass(frozen=True, kw_only=True)
class _TrimmedColumn:
    """A column's cells without surrounding whitespace. Repeated cells are parsed only once."""

    values: pd.Series  # the distinct cells or, if `codes` is None, all cells
    codes: np.ndarray | None  # each row's index in `values`

    @classmethod
    def from_cells(cls, cells: pd.Series, missing_codes: Collection[str]) -> _TrimmedColumn:
        if cells.dtype.kind == "f":
            return cls(values=mask_codes(cells, missing_codes), codes=None)
        distinct_cells, codes = factorize_cells(cells)
        return cls(values=trim_cells(distinct_cells, missing_codes), codes=codes)

    @property
    def has_value(self) -> np.ndarray:
        """Whether each row is non-missing."""
        has_value = self.values.notna().to_numpy()
        return has_value if self.codes is None else has_value[self.codes]

    def expand_to_rows(self, parsed_values: pd.Series, index: pd.Index) -> pd.Series:
        """Expand `parsed_values`, which are aligned with `values`, to one value for each row."""
        return expand_distinct_values(parsed_values, self.codes, index)


def parse_table(table: RawTable, options: ReadOptions, schema: InputSchema) -> pd.DataFrame:
    """Parse `table`, without its empty rows, its empty unnamed columns and a final total.

    The inferred schema of the columns that are not in `schema` is attached to the frame.
    """
    cells = table.cells
    columns = _trim_columns(cells, options)
    is_nonempty_row = np.zeros(len(cells), dtype=bool)
    for name, column in list(columns.items()):
        if name.startswith(UNNAMED_PREFIX) and not column.has_value.any():
            del columns[name]
        elif not is_nonempty_row.all():
            is_nonempty_row |= column.has_value
    rows = cells if is_nonempty_row.all() else cells[is_nonempty_row]
    total_row = find_total_row(rows, schema)
    if total_row is not None:
        rows = rows.drop(index=[total_row])
    if len(rows) < len(cells):
        columns = _trim_columns(rows[list(columns)], options)
    return _parse_columns(table, columns, rows.index, options, schema)


def parse_all_rows(
    table: RawTable, options: ReadOptions, schema: InputSchema, names: Collection[str]
) -> pd.DataFrame:
    """Parse the columns in `names` by `schema`. Empty rows are kept, and a final total is not."""
    rows = table.cells[[name for name in table.cells if name in names]]
    total_row = find_total_row(table.cells, schema)
    if total_row is not None:
        rows = rows.drop(index=[total_row])
    return _parse_columns(table, _trim_columns(rows, options), rows.index, options, schema)


def mask_missing_codes(frame: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    """Return an already typed `frame` with the codes in `options.missing` as missing values."""
    if not options.missing:
        return frame
    schema = InputSchema.from_frame(frame)
    columns = {name: schema.columns.get(name, ColumnSchema(FACTOR)) for name in frame}
    schema = replace(schema, columns=columns).with_overrides(options.missing, None)
    masked_columns = {name: mask_codes(frame[name], options.missing) for name in frame}
    return schema.attach(pd.DataFrame(masked_columns, frame.index, copy=False))


def _trim_columns(cells: pd.DataFrame, options: ReadOptions) -> dict[str, _TrimmedColumn]:
    trimmed_columns = Executor.get_current().map(
        lambda column: _TrimmedColumn.from_cells(column, options.missing or ()),
        [cells[name] for name in cells],
        len(cells),
    )
    return dict(zip(cells.columns, trimmed_columns, strict=True))


def _parse_columns(
    table: RawTable,
    columns: dict[str, _TrimmedColumn],
    index: pd.Index,
    options: ReadOptions,
    schema: InputSchema,
) -> pd.DataFrame:
    """Return `columns` as a typed frame: by `schema` if it has them, and otherwise by inference."""
    cells = {name: column.values for name, column in columns.items()}
    new_cells = {name: values for name, values in cells.items() if name not in schema.columns}
    parsed, inferred_schemas = _infer_columns(table, new_cells, options)
    for name in schema.columns.keys() & columns.keys():
        is_factor = schema.columns[name].column_type == FACTOR
        parsed[name] = _to_level_names(cells[name]) if is_factor else cells[name]

    if options.missing is None:
        all_schemas = inferred_schemas | schema.columns
        column_schemas = {name: all_schemas[name] for name in columns if name not in options.text}
        for name, codes in _infer_text_missing_codes(table, cells, column_schemas).items():
            if codes:
                parsed[name] = parsed[name].mask(parsed[name].isin(codes))
            if name in inferred_schemas:
                inferred_schemas[name] = replace(inferred_schemas[name], missing_codes=codes)
    expanded_columns = Executor.get_current().map(
        lambda name: columns[name].expand_to_rows(parsed[name], index), list(columns), len(index)
    )
    frame = pd.DataFrame(dict(zip(columns, expanded_columns, strict=True)), index, copy=False)
    schema = schema.with_overrides(options.missing or (), options.date_format)
    frame = schema.conform(frame, sep=table.sep, decimal=options.decimal)
    return InputSchema(inferred_schemas, sep=table.sep, encoding=table.encoding).attach(frame)


def _infer_columns(
    table: RawTable, cells: dict[str, pd.Series], options: ReadOptions
) -> tuple[dict[str, pd.Series], dict[str, ColumnSchema]]:
    """Return the parsed values and the inferred schema of each column in `cells`."""
    missing_codes = options.missing or ()
    inferred_names = [name for name in cells if name not in options.text]
    samples = [table.numeric_samples.get(name, cells[name]) for name in inferred_names]
    max_length = max(map(len, samples), default=0)
    numeric_texts = Executor.get_current().map(NumericText, samples, max_length)
    numeric_text_by_name = dict(zip(inferred_names, numeric_texts, strict=True))
    file_decimal = find_agreed_decimal_separator(list(numeric_texts))
    parsed = {}
    schemas = {}
    for name in cells:
        result = None
        if name in numeric_text_by_name:
            result = infer_column(numeric_text_by_name[name], options, file_decimal, table.sep)
        values, column = result or (_to_level_names(cells[name]), ColumnSchema(FACTOR))
        if name in table.numeric_samples:  # the fast path has already parsed the entire column
            values = cells[name]
        schemas[name] = replace(column, missing_codes=missing_codes)
        parsed[name] = mask_codes(values, missing_codes, column.decimal, column.unit)
    return parsed, schemas


def _to_level_names(cells: pd.Series) -> pd.Series:
    return normalize_unicode(format_cells_as_text(cells), "NFC")


def infer_column(
    numeric_text: NumericText, options: ReadOptions, file_decimal: str | None, sep: str | None
) -> tuple[pd.Series, ColumnSchema] | None:
    """Parse a column as numbers, logicals or dates. Return None if it is text or ambiguous.

    `file_decimal` is the decimal separator that the file's columns agree on, if any, and `sep` is
    the file's delimiter.
    """
    decimal = options.decimal or numeric_text.infer_decimal_separator(file_decimal, sep)
    confirmed_decimal = options.decimal or file_decimal
    is_numeric = decimal in numeric_text.decimal_separators
    if decimal is not None and is_numeric and not _are_compact_dates(numeric_text):
        return _parse_numbers(numeric_text, decimal, confirmed_decimal)
    text = format_cells_as_text(numeric_text.cells)
    text = mask_codes(text.mask(text.isin(numeric_text.missing_tokens)), options.missing or ())
    if text.dropna().str.lower().isin(["true", "false"]).all():
        return text.str.lower() == "true", ColumnSchema(LOGICAL)
    if date_format := _choose_date_format(text, options):
        zone = infer_time_zone(text)
        with suppress(DataError):  # raised if only some of the times have a UTC offset
            times = parse_timestamps(text, date_format, zone)
            if zone is not None:
                local_zone = find_matching_zone(text, times) if zone == MIXED_TIME_ZONES else zone
                times = times.dt.tz_convert(local_zone)
            # Dates such as 01/01/2024 fit several formats, and so fix none for later files.
            is_certain = date_format == options.date_format or len(find_date_formats(text)) == 1
            return times, ColumnSchema(
                DATE,
                date_format=date_format if is_certain else None,
                has_compact_dates=is_numeric,
                time_zone=zone,
            )
    if decimal is not None and is_numeric:
        return _parse_numbers(numeric_text, decimal, confirmed_decimal)
    return None


def _choose_date_format(text: pd.Series, options: ReadOptions) -> str | None:
    """Return `options.date_format` if it parses all of `text`, or else the inferred format."""
    if options.date_format and parse_dates(text, options.date_format).count() >= text.count():
        return options.date_format
    date_format = infer_date_format(text)
    if options.date_format and date_format not in (ISO_FORMAT, "mixed"):
        return None  # its order of day and month contradicts `options.date_format`
    return date_format


def _parse_numbers(
    numeric_text: NumericText, decimal: str, confirmed_decimal: str | None
) -> tuple[pd.Series, ColumnSchema]:
    """Parse with `decimal`. `confirmed_decimal` comes from the options or from other columns."""
    is_ambiguous = (
        confirmed_decimal is None
        and len(numeric_text.decimal_separators) == 2
        and numeric_text.has_separators
    )
    column = ColumnSchema(
        NUMBER,
        decimal=decimal if numeric_text.has_separators else confirmed_decimal,
        is_decimal_ambiguous=is_ambiguous,
        unit=numeric_text.unit,
    )
    return numeric_text.parse(decimal), column


def _are_compact_dates(numeric_text: NumericText) -> bool:
    """Return whether the first numbers all look like 20240131."""
    sample = [
        cell
        for cell in format_cells_as_text(numeric_text.cells[:_COMPACT_DATE_SAMPLE_CELLS]).tolist()
        if isinstance(cell, str) and cell not in numeric_text.missing_tokens
    ]
    if not sample or not all(map(_COMPACT_DATE.fullmatch, sample)):
        return False
    return numeric_text.cells.nunique() >= _MIN_COMPACT_DATES


def _infer_text_missing_codes(
    table: RawTable, cells: dict[str, pd.Series], schemas: dict[str, ColumnSchema]
) -> dict[str, tuple[str, ...]]:
    """Return each text column's missing-value codes, and warn of each ambiguous token.

    A token such as NA is missing in a text column if a non-text column also uses it.
    """
    text_names = [name for name, column in schemas.items() if column.column_type == FACTOR]
    if not text_names:
        return {}
    tokens_by_name = {name: find_missing_codes(cells[name]) for name in schemas}
    missing_tokens = {
        token for name in schemas.keys() - set(text_names) for token in tokens_by_name[name]
    }
    if table.is_na_missing:
        missing_tokens.add("NA")
    elif table.is_na_missing is not None:
        missing_tokens.discard("NA")
    codes_by_name = {}
    names_by_token = defaultdict(list)
    for name in text_names:
        column = schemas[name]
        codes_by_name[name] = tuple(sorted(missing_tokens - set(column.levels)))
        for token in sorted(tokens_by_name[name] - {*column.levels, *column.missing_codes}):
            names_by_token[token].append(name)
    for token, names in names_by_token.items():
        noun = "columns" if len(names) > 1 else "column"
        meaning = "missing, as elsewhere in the file" if token in missing_tokens else "a level"
        warnings.warn(
            f"In the {noun} {format_names(names, 12)}, {token!r} is read as {meaning}. Set missing "
            f"to {token!r} to make it a missing value, or to '' to keep it as a level.",
            RegtrackWarning,
            stacklevel=2,
        )
    return codes_by_name


def find_missing_codes(cells: pd.Series) -> set[str]:
    """Return the strings in `cells`, such as NA, that may be either missing values or levels."""
    if cells.dtype.kind == "f":
        return set()
    text = cells.astype(TEXT_DTYPE)
    is_token = text.str.fullmatch(_AMBIGUOUS_MISSING_PATTERN, case=False, na=False).array
    return set(text.array[is_token].unique())
