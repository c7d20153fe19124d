"""Splitting text into cells, with `,`, `;`, tab, `|` or whitespace as the delimiter."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.csv as arrow_csv

from ...errors import DataError, SettingError
from ...scoring.columns.arrays import NUMBER
from ...scoring.columns.numbers import MISSING_TOKENS, UNIT_PATTERN
from ...scoring.schema import ColumnSchema, InputSchema
from .numeric_fast_path import sample_numeric_columns, try_fast_parse
from .options import ReadOptions
from .raw_table import (
    MAX_SNIFFED_ROWS,
    RawTable,
    count_expected_names,
    find_header,
    is_number,
    set_column_names,
    to_column_name,
)

_WHITESPACE = " "  # the delimiter that means any run of spaces and tabs
_SEPARATORS = ["\t", ";", "|", ","]  # a tie goes to the earlier one, which is rarer inside text
_NO_SEPARATOR = "\x1f"  # the delimiter of a single-column file
_SEPARATOR_ALIASES = {"\\t": "\t", "tab": "\t", "\\s+": _WHITESPACE, "space": _WHITESPACE}

# These limits are judgements.
_MAX_SNIFFED_CHARACTERS = 200_000  # bounds the time that detecting the layout takes
_MIN_SNIFFED_RECORDS = 10  # are read for the layout, however long they are
_MIN_FAST_PATH_BYTES = 100_000  # a smaller file is fast enough on the general path
_ARROW_BLOCK_BYTES = 2**24  # bounds the length of a row on the general path
_MAX_EXCERPT_CHARACTERS = 80  # of a row that an error message quotes

_RECORD = re.compile(r'((?:(?<![^\n,;\t| ])"(?:[^"]++|"")*+"(?=[\n,;\t| ])|[^\n"]++|")*+)\n')
_R_TABLE_HEADER = re.compile(rb'"[^"\n]*"(?: "[^"\n]*")+(?:\n|$)')  # as `write.table` writes it
_NA_PATTERNS = {"NA": re.compile(rb'NA(?<![\w"]NA)(?![\w"])'), '"NA"': re.compile(rb'"NA"')}
_COMMENT = re.compile(r"#+(?:\s+[^\d\s]|\s*$)|#[^\W\d]{3}\w*[: ]|```")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The delimiter and the header of a file, which its first rows determine."""

    sep: str
    header_index: int
    names: list[str]


def detect_layout(data: bytes, options: ReadOptions, schema: InputSchema) -> Layout:
    """Return the layout of the file that starts with `data`, which is UTF-8."""
    data, end = _normalize_text(data)
    records = _read_first_records(data, end)
    sep = _resolve_separator(records, options, schema.columns, bool(_R_TABLE_HEADER.match(data)))
    rows = _split_records(records, sep)
    if options.header_row is None and _has_row_names(records, rows, sep):
        return Layout(sep=sep, header_index=0, names=["", *rows[0]])
    header_index = find_header(rows, options.header_row, schema.columns)
    return Layout(sep=sep, header_index=header_index, names=rows[header_index])


def _normalize_text(data: bytes) -> tuple[bytes, int]:
    """Return `data` with line feeds and CSV's quote escapes, and the end of its last row."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if _R_TABLE_HEADER.match(data):
        data = data.replace(b'\\"', b'""')
    end = len(data)
    while data[end - 1 : end] == b"\n":
        end -= 1
    return data, end


def read_delimited(
    data: bytes,
    options: ReadOptions,
    schema: InputSchema,
    preceding_record_count: int = 0,
    layout: Layout | None = None,
) -> RawTable:
    """Split `data`, which is UTF-8 text that includes the header, into cells.

    For a chunk, `layout` is that of the file, and `preceding_record_count` is the number of
    records in earlier chunks.
    """
    data, end = _normalize_text(data)
    layout = layout or detect_layout(data, options, schema)
    sep = layout.sep
    column_count = len(layout.names)
    records = _read_first_records(data, end)
    body_index = layout.header_index + 1
    header_bytes = "".join(f"{record}\n" for record in records[:body_index]).encode()
    body = slice(len(header_bytes), end)
    first_row_number = body_index + 1 + preceding_record_count

    def can_parse_as_float(index: int) -> bool:
        name = to_column_name(layout.names[index]) if index < column_count else ""
        column = schema.columns.get(name, ColumnSchema())
        is_plain_number = column.column_type == NUMBER and not column.unit and column.decimal != ","
        is_overridden = name in options.text or options.decimal == "," or options.date_format
        return is_plain_number and not is_overridden

    cells = None
    samples = {}
    if end >= _MIN_FAST_PATH_BYTES and sep != _WHITESPACE:
        if sep == ",":
            first_rows = _split_records(records[body_index:], sep)
            samples = sample_numeric_columns(first_rows, can_parse_as_float)
        cells = try_fast_parse(data, body, sep, column_count, samples)
        if cells is None and samples:  # retry with every column as text
            samples = {}
            cells = try_fast_parse(data, body, sep, column_count, samples)
    if cells is None:
        text = data[body].decode()
        if end > len(header_bytes):
            text += "\n"
        cells, record_count = _parse_body(text, layout, first_row_number)
    else:
        record_count = len(cells)
        cells.index = pd.RangeIndex(first_row_number, first_row_number + record_count)
    # R quotes all text, so in its files an unquoted NA is missing and a quoted one is a level.
    na_patterns = _NA_PATTERNS if records[layout.header_index].startswith('"') else {}
    cells = set_column_names(cells, layout.names)
    return RawTable(
        cells=cells,
        sep=None if sep == _NO_SEPARATOR else sep,
        na_spellings=frozenset(
            spelling for spelling, pattern in na_patterns.items() if pattern.search(data)
        ),
        numeric_samples={cells.columns[index]: sample for index, sample in samples.items()},
        header_bytes=header_bytes,
        record_count=record_count,
    )


def _resolve_separator(
    records: list[str], options: ReadOptions, expected_names: Collection[str], is_r_table: bool
) -> str:
    """Return `options.sep` as one character or, if it is unset, the detected delimiter."""
    if options.sep:
        sep = _SEPARATOR_ALIASES.get(options.sep, options.sep)
    elif is_r_table:
        sep = _WHITESPACE
    else:
        sep = _detect_separator(records, expected_names)
    if len(sep) != 1:
        raise SettingError(f"sep must be one character, or '\\s+' for whitespace; got {sep!r}.")
    return sep


def find_unclosed_quote(text: str, sep: str, start: int = 0) -> int | None:
    """Return the offset of the quoted field inside which `text` ends, or None if there is none."""
    inner_quote = rf'(?<=[^\n{re.escape(sep)}])"'  # a quote that does not start a field
    balanced = re.compile(rf'(?:[^"]++|{inner_quote}|"(?:[^"]++|"")*+")*+').match(text, start)
    return balanced.end() if balanced and balanced.end() < len(text) else None


def _read_first_records(data: bytes, end: int) -> list[str]:
    """Return the first records of `data[:end]`, or fewer if they are long.

    A record is a line, or several lines if a quoted cell has a line break.
    """
    # Decode a prefix that suffices even at four bytes per character.
    stop = min(4 * _MAX_SNIFFED_CHARACTERS, end)
    for _ in range(2 * _MIN_SNIFFED_RECORDS):
        stop = data.find(b"\n", stop, end) + 1 or end
    text = data[:stop].decode()
    if stop == end:
        text += "\n"
    records = []
    for match in itertools.islice(_RECORD.finditer(text), MAX_SNIFFED_ROWS):
        records.append(match[1])
        if match.end() > _MAX_SNIFFED_CHARACTERS and len(records) >= _MIN_SNIFFED_RECORDS:
            break
    return records


def _collapse_whitespace(text: str) -> str:
    """Return `text` with one space between fields, and none at the ends of a line."""
    segments = re.split(r'((?<!\S)"(?:[^"]|"")*+")', text)  # the odd ones are quoted fields
    segments[::2] = [
        re.sub(r" ?\n ?", "\n", re.sub(r"[ \t]+", " ", segment)) for segment in segments[::2]
    ]
    return "".join(segments).strip(" ")


def _split_records(records: list[str], sep: str) -> list[list[str]]:
    """Return the unquoted fields of each record."""
    escaped_sep = re.escape(sep)
    field = re.compile(rf' *"((?:[^"]|"")*+)" *{escaped_sep}|([^{escaped_sep}]*){escaped_sep}')
    if sep == _WHITESPACE:
        records = [_collapse_whitespace(record) for record in records]
    return [
        [quoted.replace('""', '"') or unquoted for quoted, unquoted in field.findall(record + sep)]
        for record in records
    ]


def _select_regular_rows(rows: list[list[str]]) -> list[list[str]]:
    """Return the rows that have the most frequent field count above one."""
    frequencies = Counter(len(row) for row in rows if len(row) > 1)
    field_count = max(frequencies, key=frequencies.__getitem__, default=0)
    return [row for row in rows if len(row) == field_count]


def _detect_separator(records: list[str], expected_names: Collection[str]) -> str:
    """Return the delimiter that gives the most `expected_names`, or else the most regular rows."""
    records = [record for record in records if record.strip() and not _COMMENT.match(record)]
    rows_by_sep = {
        sep: _split_records(records, sep) for sep in (*_SEPARATORS, _WHITESPACE, _NO_SEPARATOR)
    }
    match_counts = dict.fromkeys(rows_by_sep, 0)
    if expected_names:
        for sep, rows in rows_by_sep.items():
            row_matches = (count_expected_names(row, expected_names) for row in rows)
            match_counts[sep] = max(row_matches, default=0)
    best_sep = max(
        _SEPARATORS,
        key=lambda sep: (match_counts[sep], len(_select_regular_rows(rows_by_sep[sep]))),
    )
    if match_counts[_NO_SEPARATOR] >= max(match_counts[best_sep], match_counts[_WHITESPACE], 1):
        return _NO_SEPARATOR  # the header is one name, so any commas below it are inside numbers
    if match_counts[_WHITESPACE] != match_counts[best_sep]:
        return _WHITESPACE if match_counts[_WHITESPACE] > match_counts[best_sep] else best_sep
    # Whitespace also occurs inside text, so it is chosen only if no other delimiter gives a header.
    regular_rows = _select_regular_rows(rows_by_sep[best_sep])
    if 2 * len(regular_rows) > len(records):
        header = regular_rows[0]
        has_numeric_cell = any(cell.strip()[:1].isdigit() for cell in header)
        if header == rows_by_sep[best_sep][0] or not has_numeric_cell:
            return best_sep
    rows = rows_by_sep[_WHITESPACE]
    regular_rows = _select_regular_rows(rows)
    if not regular_rows or not any(map(is_number, regular_rows[-1])):
        return best_sep
    has_header = regular_rows[0] == rows[0] or _has_row_names(records, rows, _WHITESPACE)
    return _WHITESPACE if has_header else best_sep


def _has_row_names(records: list[str], rows: list[list[str]], sep: str) -> bool:
    """Return whether each row starts with a name that the header omits, as in R's `write.table`."""
    if not any(records):
        return False
    header, *body = (row for row in rows if row != [""])
    if not body or not records[0]:
        return False
    is_quoted = records[0].startswith('"') and records[-1].startswith('"')
    if not is_quoted and not (sep == _WHITESPACE and len(header) > 2):
        return False
    if any(len(row) != len(header) + 1 for row in body) or not any(row[-1] for row in body):
        return False
    are_names_unique = len({row[0] for row in body}) == len(body)
    return are_names_unique and (is_quoted or any(map(is_number, body[0])))


def _build_quoted_field_pattern(sep: str) -> str:
    """Return a pattern that captures a quoted field's content, and its closing quote if any."""
    return rf'(?<![^\n{re.escape(sep)}])"((?:[^"]++|"")*+)("?)'


def _parse_body(text: str, layout: Layout, first_row_number: int) -> tuple[pd.DataFrame, int]:
    """Parse the `text` below the header on the general path, with every column as text.

    Return the cells by row number, and the record count including comments and blank lines.
    """
    sep = layout.sep
    column_count = len(layout.names)
    if sep == _WHITESPACE:
        text = _collapse_whitespace(text)
    if column_count > 1 and (text.startswith("\n") or "\n\n" in text):
        # A blank line is not a row, unlike a line of empty fields. Padding it makes Arrow report
        # it as an invalid row, which is then skipped.
        padding = "\t" if sep == _WHITESPACE else " "
        quoted_field_or_blank_line = rf"{_build_quoted_field_pattern(sep)}|(?<![^\n])(?=\n)"
        text = re.sub(quoted_field_or_blank_line, lambda match: match[0] or padding, text)
    skipped_row_numbers = []
    ragged_rows = []

    def handle_invalid_row(row: arrow_csv.InvalidRow) -> str:
        if not row.text.strip(sep + " \t") or _COMMENT.match(row.text):
            skipped_row_numbers.append(first_row_number + row.number - 1)
        else:
            ragged_rows.append(row)
        return "error" if ragged_rows else "skip"

    names = [str(index) for index in range(column_count)]
    if not text:
        return pd.DataFrame(columns=names), 0
    try:
        table = arrow_csv.read_csv(
            io.BytesIO(text.encode()),
            arrow_csv.ReadOptions(
                column_names=names, use_threads=False, block_size=_ARROW_BLOCK_BYTES
            ),
            arrow_csv.ParseOptions(
                delimiter=sep,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        _check_closed_quotes(text, sep, first_row_number, column_count)
        if not ragged_rows:
            raise
        row = ragged_rows[0]
        raise DataError(
            f"row {first_row_number + row.number - 1} has {row.actual_columns} fields, but the "
            f"header (row {layout.header_index + 1}) has {column_count}, with {sep!r} between "
            f"them: {row.text[:_MAX_EXCERPT_CHARACTERS]!r}. Correct the row, or set sep or "
            "header_row."
        ) from None
    record_count = len(table) + len(skipped_row_numbers)
    if '"' in text and record_count < text.count("\n"):
        _check_closed_quotes(text, sep, first_row_number, column_count)
    cells = table.to_pandas(types_mapper={pa.string(): pd.StringDtype("pyarrow")}.get)
    row_numbers = pd.RangeIndex(first_row_number, first_row_number + record_count)
    return cells.set_axis(row_numbers.difference(skipped_row_numbers)), record_count


def _check_closed_quotes(text: str, sep: str, first_row_number: int, column_count: int) -> None:
    """Raise DataError if a multi-line field is in fact rows that follow an unclosed quote."""
    quoted_line_breaks = 0
    for field in re.finditer(_build_quoted_field_pattern(sep), text):
        content, closing_quote = field.groups()
        if "\n" not in content:
            continue
        start = text.rfind("\n", 0, field.start()) + 1
        end = text.find("\n", field.end() - 1)
        remainder = text[field.end() : end + 1]
        is_closed = closing_quote and re.match(rf" *[\n{re.escape(sep)}]", remainder)
        if not is_closed or _are_complete_rows(text[start:end].split("\n"), sep, column_count):
            row_number = first_row_number + text.count("\n", 0, start) - quoted_line_breaks
            line = text[start : text.find("\n", start)]
            raise DataError(
                f"row {row_number} opens a quote that it does not close: "
                f"{line[:_MAX_EXCERPT_CHARACTERS]!r}. Close the quote, or remove it."
            )
        quoted_line_breaks += content.count("\n")


def _are_complete_rows(lines: list[str], sep: str, column_count: int) -> bool:
    """Return whether each of `lines` has `column_count` fields.

    Two lines may do so by coincidence, so they must also have a numeric column.
    """
    rows = [line.split(sep) for line in lines[:MAX_SNIFFED_ROWS] if line.strip()]
    if any(len(row) != column_count for row in rows):
        return False
    if len(rows) > 2 and column_count > 1:
        return True

    def is_number_or_missing(cell: str) -> bool:
        return is_number(re.sub(UNIT_PATTERN, "", cell)) or cell.strip().lower() in MISSING_TOKENS

    return any(all(map(is_number_or_missing, cells)) for cells in zip(*rows, strict=True))
