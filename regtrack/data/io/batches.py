"""Reading a file in chunks, so that memory use does not grow with the file's size."""

import io
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO

import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.dataset as arrow_dataset

from ...errors import LimitError
from ...scoring.schema import InputSchema
from .delimited import detect_layout, find_unclosed_quote, read_delimited
from .options import ReadOptions
from .raw_table import RawTable
from .reader import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    convert_arrow_table,
    detect_encoding,
    open_decompressed,
    read_raw_file,
    translate_decoding_errors,
    translate_file_errors,
)

# These limits are judgements.
_CHUNK_BYTES = 2**24  # the size of a chunk of text, which bounds memory use
_CHUNK_CELLS = 2**21  # the size of a chunk of Parquet: the same 16 MiB, as float64
_LAYOUT_CHARACTERS = 2**21  # the start of a file, from which its layout is detected
_MIN_LAYOUT_LINES = 10  # are read for the layout, however long they are
_MAX_CELL_LINES = 1000  # beyond this, an open quote is assumed to be a data-entry error


def read_batches(
    path: Path, options: ReadOptions, schema: InputSchema, selected_columns: Collection[str]
) -> Iterator[RawTable | pd.DataFrame]:
    """Yield a large file as tables marked `is_chunk`, and any other as `read_raw_file` returns it.

    Workbooks and JSON are never chunked. Only Parquet is limited to `selected_columns`.
    """
    path = path.expanduser()
    if not path.exists():
        yield read_raw_file(path, options, schema)  # raises the error for a missing file or a URL
    with translate_file_errors(path):
        if path.is_dir() or path.suffix.lower() in PARQUET_SUFFIXES:
            yield from _read_parquet_chunks(path, selected_columns)
            return
        with path.open("rb") as file:
            stream, inner_path = open_decompressed(file, path, options)
            suffix = inner_path.suffix.lower()
            is_delimited = suffix not in (*PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES, *JSON_SUFFIXES)
            if is_delimited and len(stream.read(_CHUNK_BYTES + 1)) > _CHUNK_BYTES:
                yield from _read_text_chunks(stream, options, schema)
                return
    yield read_raw_file(path, options, schema)


def _read_parquet_chunks(
    path: Path, selected_columns: Collection[str]
) -> Iterator[RawTable | pd.DataFrame]:
    dataset = arrow_dataset.dataset(path, format="parquet", partitioning="hive")
    if dataset.count_rows() * len(dataset.schema) <= _CHUNK_CELLS:
        yield convert_arrow_table(dataset.to_table())
        return
    names = [name for name in dataset.schema.names if name in selected_columns]
    attributes = convert_arrow_table(dataset.schema.empty_table()).attrs
    batches = dataset.to_batches(
        names,
        batch_size=_CHUNK_CELLS // max(len(names), 1),
        batch_readahead=0,
        fragment_readahead=0,
        use_threads=False,
    )
    first_position = 0
    for batch in batches:
        frame = convert_arrow_table(pa.Table.from_batches([batch]).replace_schema_metadata())
        frame.attrs = attributes
        frame.index = pd.RangeIndex(first_position, first_position + len(frame))
        yield RawTable(frame, is_chunk=True, is_text_file=False)
        first_position += len(frame)


def _read_text_chunks(
    stream: IO[bytes], options: ReadOptions, schema: InputSchema
) -> Iterator[RawTable]:
    encoding = options.encoding or detect_encoding(stream, schema.encoding)
    stream.seek(0)
    header_bytes = b""
    record_count = 0
    with translate_decoding_errors(encoding, stream.tell), ExitStack() as stack:
        text = io.TextIOWrapper(stream, encoding)
        stack.callback(text.detach)  # `translate_decoding_errors` needs `stream` to stay open
        prefix = text.read(_LAYOUT_CHARACTERS).removeprefix("\ufeff")
        prefix += "".join(text.readline(_CHUNK_BYTES) for _ in range(_MIN_LAYOUT_LINES))
        layout = detect_layout(prefix.encode(), options, schema)
        text.seek(0)
        for chunk in _split_into_chunks(text, layout.sep):
            table = read_delimited(header_bytes + chunk, options, schema, record_count, layout)
            header_bytes = table.header_bytes
            record_count += table.record_count
            yield replace(table, is_chunk=True)


def _split_into_chunks(text: IO[str], sep: str) -> Iterator[bytes]:
    """Yield UTF-8 chunks of `text`. Each ends with a non-blank row, outside any quoted field."""

    def read_line() -> str:
        line = text.readline(_CHUNK_BYTES)
        if len(line) == _CHUNK_BYTES:
            raise LimitError(f"A line has over {_CHUNK_BYTES:,} characters, which is the limit.")
        return line

    chunk = text.read(_CHUNK_BYTES).removeprefix("\ufeff")
    while chunk:
        chunk += read_line()
        quote_offset = find_unclosed_quote(chunk, sep) if '"' in chunk else None
        extra_lines = 0
        while chunk.endswith("\n\n") or (
            quote_offset is not None and extra_lines < _MAX_CELL_LINES
        ):
            search_start = len(chunk) if quote_offset is None else quote_offset
            line = read_line()
            if not line:
                break
            chunk += line
            extra_lines += 1
            quote_offset = find_unclosed_quote(chunk, sep, search_start)
        yield chunk.encode()
        chunk = text.read(_CHUNK_BYTES)
