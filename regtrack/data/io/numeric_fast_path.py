"""The fast path for a large delimited file, which returns None on any irregularity.

A column whose first cells are plain numbers is parsed directly as float64. The text of those cells
is kept as its sample, and determines its decimal separator as the entire column would.
"""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.csv as arrow_csv

from ...scoring.columns.arrays import MAX_EXACT_INTEGER, TEXT_DTYPE

PLAIN_NUMBER = re.compile(r"(?:-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)?")
# A number whose point cannot be a thousands separator.
_UNAMBIGUOUS_DECIMAL = re.compile(r"-?(?:0|\d{4,})\.\d+|-?\d+\.(?:\d\d?|\d{4,})")
_SHORT_INTEGER = re.compile(r"-?\d{0,7}")  # too short for a date such as 20240131
_COMMA_BETWEEN_DIGITS = re.compile(r"\d,\d")
_ARROW_BLOCK_BYTES = 2**20  # the unit of work of Arrow's parser threads, at Arrow's default


def sample_numeric_columns(
    rows: list[list[str]], is_eligible: Callable[[int], bool]
) -> dict[int, pd.Series]:
    """Return, by column index, the non-empty cells of each column of plain numbers in `rows`.

    `rows` are the first rows of a comma-separated file. `is_eligible` receives a column index.
    """
    if len(set(map(len, rows))) != 1:
        return {}
    if any(_COMMA_BETWEEN_DIGITS.search(cell) for row in rows for cell in row):
        return {}
    return {
        index: pd.Series([cell for cell in cells if cell], dtype=TEXT_DTYPE)
        for index, cells in enumerate(zip(*rows, strict=True))
        if is_eligible(index) and _are_unambiguous_numbers(cells)
    }


def _are_unambiguous_numbers(cells: tuple[str, ...]) -> bool:
    if not any(cells) or not all(map(PLAIN_NUMBER.fullmatch, cells)):
        return False
    has_decimal = any(map(_UNAMBIGUOUS_DECIMAL.fullmatch, cells))
    return has_decimal or all(map(_SHORT_INTEGER.fullmatch, cells))


def try_fast_parse(
    data: bytes, body: slice, sep: str, column_count: int, samples: dict[int, pd.Series]
) -> pd.DataFrame | None:
    """Parse `data[body]`, with the columns in `samples` as numbers and the others as text.

    Return None unless each line is one complete row, and each numeric column matches its sample.
    """
    names = [str(index) for index in range(column_count)]
    has_quotes = data.find(b'"', body.start) >= 0
    arrow_types = {
        name: pa.float64() if index in samples else pa.large_string()
        for index, name in enumerate(names)
    }
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[body]),
            arrow_csv.ReadOptions(column_names=names, block_size=_ARROW_BLOCK_BYTES),
            arrow_csv.ParseOptions(
                delimiter=sep, newlines_in_values=has_quotes, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(column_types=arrow_types, null_values=[""]),
        )
    except pa.ArrowInvalid:
        return None
    if has_quotes and len(table) <= data.count(b"\n", body.start, body.stop):
        return None  # a quoted field contains a line break
    dtypes = {pa.large_string(): pd.StringDtype("pyarrow")}
    cells = table.to_pandas(types_mapper=dtypes.get, split_blocks=True)
    for index, sample in samples.items():
        if not _matches_sample(cells[names[index]].to_numpy(), table[index].null_count, sample):
            return None
    first_column = cells[names[0]]
    has_empty_cell = first_column.hasnans if 0 in samples else (first_column == "").any()
    if has_empty_cell and data.find(b"\n\n", body.start - 1, body.stop) >= 0:
        return None  # a blank line was parsed as a row
    return cells


def _matches_sample(values: np.ndarray, empty_count: int, sample: pd.Series) -> bool:
    """Return whether a column has no literal NaN, no long code, and no unexpected fraction."""
    observed = values[~np.isnan(values)] if empty_count else values
    if len(observed) + empty_count < len(values):
        return False
    is_exact = max(observed.max(), -observed.min()) < MAX_EXACT_INTEGER  # False for NaN
    if not is_exact:
        return False
    return any("." in cell for cell in sample) or np.array_equal(observed, np.rint(observed))
