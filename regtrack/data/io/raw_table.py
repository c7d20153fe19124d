"""A file's unparsed cells, and detection of the header row and of a final total row."""

import itertools
import re
import unicodedata
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ...errors import DataError, RegtrackWarning
from ...scoring.columns.arrays import TEXT_DTYPE, format_level, to_frame
from ...scoring.schema import InputSchema

# These limits are judgements.
MAX_SNIFFED_ROWS = 100  # the first rows, from which the delimiter and the header are detected
MIN_ROWS_ABOVE_TOTAL = 2  # for the last row to count as a total
_FULL_ROW_QUANTILE = 0.75  # of the rows' non-empty cell counts, which the header must reach

UNNAMED_PREFIX = "Unnamed: "  # as in pandas
_TOTAL_LABEL_PATTERN = r"(?:(grand |sub)?totals?:?|sum:?|summe|gesamt|합계|총계)"
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_YEAR = re.compile(r"(?:1[7-9]|2[01])\d\d")


@dataclass(frozen=True)
class RawTable:
    """A file's unparsed cells, by column name and by the row number that a spreadsheet shows."""

    cells: pd.DataFrame
    sep: str | None = None
    # Which of NA and "NA" occur, if the file quotes its header as R does.
    na_spellings: frozenset[str] = frozenset()
    encoding: str | None = None  # None for a Unicode encoding
    # The text of the first cells of each column that the fast path parsed directly as numbers.
    numeric_samples: dict[str, pd.Series] = field(default_factory=dict)
    # The remaining fields are for reading a file in chunks.
    header_bytes: bytes = b""  # the header and any lines above it
    record_count: int = 0  # the records below the header, including comments and blank lines
    is_chunk: bool = False  # whether the file has other rows
    is_text_file: bool = True  # False for Parquet, whose types and missing values are explicit

    @property
    def is_na_missing(self) -> bool | None:
        """Whether NA in a text column is missing, or None if the quoting does not show it."""
        return '"NA"' not in self.na_spellings if "NA" in self.na_spellings else None


def is_number(cell: str) -> bool:
    """Return whether `cell` is digits, with an optional sign and separators."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def to_column_name(cell: object) -> str:
    """Return a header cell as NFC text, without a byte order mark or surrounding whitespace."""
    return unicodedata.normalize("NFC", format_level(cell)).lstrip("\ufeff").strip()


def count_expected_names(row: Sequence[object], expected_names: Collection[str]) -> int:
    """Return how many of `expected_names` occur in `row`."""
    return len({name for name in map(to_column_name, row) if name in expected_names})


def find_header(
    rows: Sequence[Sequence[object]], header_row: int | None, expected_names: Collection[str]
) -> int:
    """Return the index of the header in `rows`.

    It is the 1-based `header_row`, or else the row with the most `expected_names`, or else the
    first row that names every column in use.
    """
    if header_row is not None:
        if header_row > len(rows):
            raise DataError(f"header_row is {header_row}, past the first {len(rows)} rows.")
        return header_row - 1
    if expected_names:
        match_counts = [count_expected_names(row, expected_names) for row in rows]
        if any(match_counts):
            return int(np.argmax(match_counts))
    text_rows = [[to_column_name(cell) for cell in row] for row in rows]
    cell_counts = [sum(map(bool, row)) for row in text_rows]
    if not any(cell_counts):
        raise DataError("the file is empty.")
    nonzero_counts = [count for count in cell_counts if count]
    full_count = np.quantile(nonzero_counts, _FULL_ROW_QUANTILE, method="lower")
    # R's write.csv and pandas leave the cell above the row numbers empty, so it counts as a name.
    name_counts = [
        count + 1 if count and not row[0] else count
        for row, count in zip(text_rows, cell_counts, strict=True)
    ]
    header_index = next(index for index, count in enumerate(name_counts) if count >= full_count)
    numbers = [name for name in text_rows[header_index] if is_number(name)]
    is_mostly_numeric = bool(numbers) and 2 * len(numbers) >= cell_counts[header_index]
    if is_mostly_numeric and not _are_column_labels(numbers):
        raise DataError(
            f"the row that should name the columns holds numbers, such as {numbers[0]!r}. "
            "Add a header, or set header_row to the row that has the names."
        )
    return header_index


def _are_column_labels(numbers: list[str]) -> bool:
    """Return whether `numbers` are sorted years, or pandas' default column names 0, 1, 2..."""
    if len(numbers) > 2 and numbers == [str(index) for index in range(len(numbers))]:
        return True
    is_increasing = all(left < right for left, right in itertools.pairwise(numbers))
    is_decreasing = all(left > right for left, right in itertools.pairwise(numbers))
    are_years = all(map(_YEAR.fullmatch, numbers))
    return len(numbers) > 1 and are_years and (is_increasing or is_decreasing)


def set_column_names(cells: pd.DataFrame, header: Sequence[object]) -> pd.DataFrame:
    """Return `cells` with the names in `header`. An empty name becomes "Unnamed: <index>"."""
    names = [
        to_column_name(cell) or f"{UNNAMED_PREFIX}{index}" for index, cell in enumerate(header)
    ]
    if not cells.shape[1]:
        return to_frame(pd.DataFrame(columns=names))
    return to_frame(cells.set_axis(names, axis=1))


def match_total_labels(values: pd.Series) -> pd.Series:
    """Return whether each value is a label such as "Total"."""
    text = values.astype(TEXT_DTYPE).str.strip()
    return text.str.fullmatch(_TOTAL_LABEL_PATTERN, case=False, na=False)


def find_total_row(cells: pd.DataFrame, schema: InputSchema) -> int | None:
    """Return the last row's number, with a warning, if it has a total label that is not a level."""
    if len(cells) <= MIN_ROWS_ABOVE_TOTAL:
        return None
    last_row = cells.iloc[-1:].astype(object).iloc[0]
    for name, label in last_row[match_total_labels(last_row)].items():
        training_levels = schema.columns[name].levels if name in schema.columns else ()
        is_level = label.strip() in training_levels or (cells[name].iloc[:-1] == label).any()
        if not is_level:
            warnings.warn(
                f"Row {cells.index[-1]} is labelled {label.strip()!r}, so it is not read as data.",
                RegtrackWarning,
                stacklevel=2,
            )
            return cells.index[-1]
    return None
