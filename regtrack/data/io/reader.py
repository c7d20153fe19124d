"""Reading a data file into a frame, whose index is the row number that a spreadsheet shows."""

import io
import json
import os
import re
import zipfile
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal, Never, Self

import pandas as pd
lazy import chardet
lazy import pyarrow as pa
lazy import pyarrow.parquet as arrow_parquet
lazy from python_calamine import CalamineWorkbook, CellError

from ...errors import (
    DataError,
    LimitError,
    SettingError,
    find_similar_name,
    format_exception,
    format_names,
    suggest_name,
)
from ...scoring.columns.arrays import to_frame
from ...scoring.schema import InputSchema
from ..table.memory import check_memory, get_memory_limit
from ..table.row_labels import FILE_ROW_INDEX_NAME, has_file_row_index
from .delimited import read_delimited
from .options import ReadOptions
from .raw_table import MAX_SNIFFED_ROWS, RawTable, find_header, set_column_names
from .type_inference import mask_missing_codes, parse_table

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_COMPRESSION_MODULES = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}
_UNICODE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
_LEGACY_ENCODINGS = ["cp1252", "cp949"]
# Members of a zip archive that hold no data: directories, hidden files and documentation.
_NON_DATA_MEMBER = re.compile(
    r"(?i)(.*/)?(__MACOSX/.*|\.[^/]*|(readme|licen[cs]e)[^/]*|[^/]*\.(md|pdf|html?|docx?|names)|)"
)

# An estimate of peak memory over file size: a file is held as bytes, text, cells and columns.
_MEMORY_PER_FILE_BYTE = 6
# Tables have few words, so chardet's confidence is low even when it is right. The value is
# empirical: its wrong guesses on tables have all been below it.
_MIN_ENCODING_CONFIDENCE = 0.015
# These limits are judgements.
_MAX_ENCODING_SAMPLE_BYTES = 2**24  # bounds the memory that detecting an encoding takes
_ASCII_SAMPLE_BYTES = 100_000  # enough to distinguish ASCII from UTF-16
_MIN_DATA_SHEET_ROWS = 4  # rows of several cells; a sheet of notes has one column or fewer rows


def read(
    path: str | os.PathLike[str],
    *,
    sep: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    header_row: int | None = None,
    sheet: str | None = None,
    missing: str | float | Iterable[str | float] | None = None,
    date_format: str | None = None,
    text: str | Iterable[str] | None = None,
    **unknown_options: Never,
) -> pd.DataFrame:
    """Read a CSV, TSV, whitespace-delimited, Excel, Parquet or JSON Lines file.

    The file may be compressed. A model that is fitted on the frame parses later files in the same
    way. An option is needed only if the file is ambiguous, and the error then names the option.

    Parameters
    ----------
    path : str or path-like
        A local file, or a directory of Parquet files.
    sep : str, optional
        The delimiter, a single character. " " means any run of spaces and tabs.
    decimal : {".", ","}, optional
        The decimal separator.
    encoding : str, optional
        The name of a Python codec, such as "cp1252".
    header_row : int, optional
        The number of the row that holds the column names, from 1 to 100.
    sheet : str, optional
        The name of a workbook's sheet, or of a file in a zip archive.
    missing : str, number or list of them, optional
        Additional missing-value codes. A number matches by value, however it is formatted.
    date_format : str, optional
        A `strptime` format, such as "%d/%m/%Y".
    text : str or list of str, optional
        Columns to keep as text.
    **unknown_options
        Any other keyword raises SettingError, which suggests the closest option.

    Returns
    -------
    pandas.DataFrame
        The rows of data. For a delimited file or a workbook, the index is the row number that a
        spreadsheet shows.
    """
    options = ReadOptions.from_mapping(
        {
            "sep": sep,
            "decimal": decimal,
            "encoding": encoding,
            "header_row": header_row,
            "sheet": sheet,
            "missing": missing,
            "date_format": date_format,
            "text": text,
            **unknown_options,
        }
    )
    frame = read_with_schema(path, options, InputSchema())
    # A named index would be mistaken for a predictor if the frame were saved and read again.
    return frame.rename_axis(None) if has_file_row_index(frame) else frame


def read_with_schema(
    path: str | os.PathLike[str], options: ReadOptions, schema: InputSchema
) -> pd.DataFrame:
    """Return a file's rows of data, with the columns in `schema` parsed by it."""
    content = read_raw_file(path, options, schema)
    if isinstance(content, RawTable):
        frame = parse_table(content, options, schema).rename_axis(FILE_ROW_INDEX_NAME)
    else:
        frame = schema.conform(mask_missing_codes(content, options))
    if frame.empty:
        raise DataError(f"{Path(path).name} has no rows of data.")
    return frame


@dataclass(frozen=True, kw_only=True)
class _MissingFile:
    """A path that does not exist, with the most similar name in its directory if there is one."""

    path: Path
    similar_name: str | None

    @classmethod
    def from_path(cls, path: Path) -> Self:
        sibling_names = [sibling.name for sibling in path.parent.glob("*")]
        return cls(path=path, similar_name=find_similar_name(path.name, sibling_names))

    def format_message(self) -> str:
        """Return the error message. Unlike `suggest_name`, it never lists unrelated names."""
        if self.similar_name is None:
            return f"There is no file {self.path}."
        return f"There is no file {self.path}. Did you mean {self.similar_name!r}?"


def read_raw_file(
    path: str | os.PathLike[str], options: ReadOptions, schema: InputSchema
) -> RawTable | pd.DataFrame:
    """Return a file's unparsed cells or, if its format has column types, its frame."""
    if "://" in str(path):  # the URL is not repeated, as it may contain a password
        raise DataError("Data is read from local files, not URLs. Download it, or pass a frame.")
    path = Path(path).expanduser()
    if not path.exists():
        raise DataError(_MissingFile.from_path(path).format_message())
    with translate_file_errors(path):
        return _read_parquet(path) if path.is_dir() else _read_file(path, options, schema)


@contextmanager
def translate_file_errors(path: Path) -> Iterator[None]:
    """Turn an error in reading `path` into a DataError that names the file."""
    try:
        yield
    except LimitError, SettingError:
        raise
    except DataError as error:
        raise DataError(f"{path.name}: {error}") from None
    except Exception as error:  # each format's library raises different ones for a corrupt file
        raise DataError(f"{path.name} cannot be read. {format_exception(error)}") from error


def _read_file(path: Path, options: ReadOptions, schema: InputSchema) -> RawTable | pd.DataFrame:
    check_memory(_MEMORY_PER_FILE_BYTE * path.stat().st_size, f"Reading {path.name}")
    with path.open("rb") as file:
        stream, inner_path = open_decompressed(file, path, options)
        if stream is file:
            data = stream.read()
        else:  # stop decompressing as soon as the memory limit is exceeded
            data = stream.read(int(get_memory_limit() / _MEMORY_PER_FILE_BYTE) + 1)
    check_memory(_MEMORY_PER_FILE_BYTE * len(data), f"Decompressing just the start of {path.name}")
    suffix = inner_path.suffix.lower()
    if suffix in PARQUET_SUFFIXES:
        return _read_parquet(io.BytesIO(data))
    if suffix in WORKBOOK_SUFFIXES:
        return _read_workbook(data, options, schema.columns)
    if not data or data.isspace():
        raise DataError("the file is empty.")
    encoding = options.encoding or detect_encoding(io.BytesIO(data), schema.encoding)
    if options.encoding or encoding != "ascii":
        byte_count = len(data)
        with translate_decoding_errors(encoding, lambda: byte_count):
            data = data.decode(encoding).removeprefix("\ufeff").encode()
    if suffix in JSON_SUFFIXES:
        table = _read_json(data.decode())
    else:
        table = read_delimited(data, options, schema)
    is_unicode = encoding.lower().startswith(("utf", "ascii"))
    return table if is_unicode else replace(table, encoding=encoding)


@contextmanager
def translate_decoding_errors(encoding: str, count_bytes_read: Callable[[], int]) -> Iterator[None]:
    """Turn a decoding error into a DataError that gives the byte's offset in the file."""
    try:
        yield
    except (UnicodeError, LookupError) as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            offset = count_bytes_read() - len(error.object) + error.start
            cause = f"byte {error.object[error.start]:#x} at offset {offset:,}: {error.reason}"
        raise DataError(f"this is not {encoding} text ({cause}). Set encoding.") from None


def open_decompressed(
    file: IO[bytes], path: Path, options: ReadOptions
) -> tuple[IO[bytes], PurePosixPath]:
    """Return the decompressed stream of `file`, and a name whose suffix gives its format."""
    suffix = path.suffix.lower()
    if suffix in _COMPRESSION_MODULES:
        return import_module(_COMPRESSION_MODULES[suffix]).open(file), PurePosixPath(path.stem)
    if suffix != ".zip":
        return file, PurePosixPath(path.name)
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not _NON_DATA_MEMBER.fullmatch(name)]
    if not names:
        raise DataError("the archive holds no table.")
    if len(names) > 1 and options.sheet not in names:
        raise DataError(
            f"the archive holds {format_names(names, 12)}. Extract it, or set sheet to the file "
            "to read."
        )
    name = names[0] if len(names) == 1 else str(options.sheet)
    return archive.open(name), PurePosixPath(name)


def _sample_bytes(stream: IO[bytes]) -> bytes:
    """Return all of a small file, or the first non-ASCII lines of a large one if it has any."""
    stream.seek(0)
    limit = _MAX_ENCODING_SAMPLE_BYTES
    prefix = stream.read(limit) + stream.readline(limit)
    has_utf16_bom = prefix.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
    is_utf16 = has_utf16_bom or b"\0" in prefix[:_ASCII_SAMPLE_BYTES]
    if len(prefix) < limit or is_utf16:
        return prefix
    sample = bytearray()
    block = prefix
    while block and len(sample) < limit:
        if not block.isascii():
            lines = block.splitlines(keepends=True)
            sample += b"".join(line for line in lines if not line.isascii())
        block = stream.read(limit) + stream.readline(limit)
    return bytes(sample) or prefix


def detect_encoding(stream: IO[bytes], training_encoding: str | None) -> str:
    """Return the encoding of `stream`, or raise DataError if it is uncertain.

    If the training file had a `training_encoding`, that is the only non-Unicode candidate.
    """
    sample = _sample_bytes(stream)
    legacy_encodings = [training_encoding] if training_encoding else _LEGACY_ENCODINGS
    result = chardet.detect(
        sample,
        max_bytes=_ASCII_SAMPLE_BYTES if sample.isascii() else len(sample),
        include_encodings=_UNICODE_ENCODINGS + legacy_encodings,
        no_match_encoding=legacy_encodings[0],
    )
    is_confident = training_encoding or result["confidence"] >= _MIN_ENCODING_CONFIDENCE
    if not result["encoding"] or not is_confident:
        raise DataError(
            "it is not UTF-8, and its encoding cannot be detected. Save it as UTF-8, or set "
            "encoding: 'cp1252' for Western Windows, 'cp949' for Korean, and so on."
        )
    return result["encoding"]


def _read_parquet(source: Path | IO[bytes]) -> pd.DataFrame:
    return convert_arrow_table(arrow_parquet.read_table(source, use_pandas_metadata=True))


def convert_arrow_table(table: Any) -> pd.DataFrame:
    """Return an Arrow `table` as a frame, keeping integers exact."""
    frame = to_frame(table.to_pandas())
    for name, column in zip(table.column_names, table.columns, strict=True):
        # pandas converts integers with missing values to floats, which merges long codes.
        if pa.types.is_integer(column.type) and column.null_count and name in frame.columns:
            frame[name] = pd.arrays.ArrowExtensionArray(column)
    return frame


def _is_data_sheet(rows: list[list[Any]]) -> bool:
    """Return whether a sheet's `rows` hold a table and not notes."""
    cell_counts = [sum(cell != "" for cell in row) for row in rows[:MAX_SNIFFED_ROWS]]
    return sum(count > 1 for count in cell_counts) >= _MIN_DATA_SHEET_ROWS


def _read_workbook(data: bytes, options: ReadOptions, expected_names: Collection[str]) -> RawTable:
    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    if options.sheet is not None and options.sheet not in workbook.sheet_names:
        hint = suggest_name(options.sheet, workbook.sheet_names)
        raise DataError(f"there is no sheet {options.sheet!r}. {hint}")
    sheet_names = [options.sheet] if options.sheet else workbook.sheet_names
    rows_by_sheet = {}
    for name in sheet_names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        rows_by_sheet[name] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    candidates = [name for name, rows in rows_by_sheet.items() if _is_data_sheet(rows)]
    if not candidates:
        candidates = [name for name, rows in rows_by_sheet.items() if rows]
    if len(candidates) > 1:
        raise DataError(f"more than one sheet may hold the data. Set sheet to one of {candidates}.")
    # An error cell is read as in a CSV export: as #DIV/0!, and not as a missing value.
    rows = [
        [cell.value if isinstance(cell, CellError) else cell for cell in row]
        for name in candidates
        for row in rows_by_sheet[name]
    ]
    header_index = find_header(rows[:MAX_SNIFFED_ROWS], options.header_row, expected_names)
    row_numbers = range(header_index + 2, len(rows) + 1)
    cells = pd.DataFrame(rows[header_index + 1 :], index=row_numbers, dtype=object)
    return RawTable(set_column_names(cells, rows[header_index]))


def _read_json(text: str) -> RawTable:
    """Parse a JSON array of records, or JSON Lines."""
    records: dict[int, object] = {}
    if text.lstrip().startswith("["):
        records = dict(enumerate(json.loads(text), 1))
    else:
        for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
            if not line.strip():
                continue
            try:
                records[line_number] = json.loads(line)
            except ValueError as error:
                raise DataError(f"line {line_number} is not JSON ({error}).") from None
    cells = pd.DataFrame(list(records.values()), index=list(records), dtype=object)
    return RawTable(set_column_names(cells, list(cells.columns)), sep=",")
