"""Writing tables as CSV, with protection against spreadsheet formula injection."""

import io
import re
from contextlib import suppress

import pandas as pd
lazy import pyarrow as pa
lazy from pyarrow import csv as arrow_csv

# Formatted numbers, and the dashes that denote a missing value. They start with a sign, as a
# formula can, but need no escaping.
_SIGNED_NUMBER_PATTERN = re.compile(
    r" *(?:[-+] ?[$€£¥₩₹]?[\d.,][\d.,' \u00a0]*(?:[eE][-+]?\d+)?[$€£¥₩₹%]?|--?) *"
)
# Above this many cells, Arrow writes faster than pandas. An empirical threshold.
_MAX_PANDAS_CELLS = 5000


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return value if _SIGNED_NUMBER_PATTERN.fullmatch(value) else "'" + value
    return value


def to_csv(table: pd.DataFrame, header: bool = True) -> str:
    """Return `table` as CSV at full precision. A named index becomes the first column."""
    if table.index.name:
        table = table.reset_index(allow_duplicates=True)
    table = table.rename(columns=_escape_formula)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind not in "fiub" and _can_contain_formula(column := table.iloc[:, index]):
            table.isetitem(index, column.astype(object).map(_escape_formula))
    is_large = table.size > _MAX_PANDAS_CELLS and table.shape[1] > 1
    if is_large and (body := _format_rows_with_arrow(table)):
        return table.head(0).to_csv(index=False, header=header, lineterminator="\n") + body
    return table.to_csv(index=False, header=header, lineterminator="\n")


def _can_contain_formula(column: pd.Series) -> bool:
    return not isinstance(column.dtype, pd.StringDtype) or column.str.match(r"\W").any()


def _format_rows_with_arrow(table: pd.DataFrame) -> str | None:
    """Return the CSV rows, or None unless every value is a number or needs no quoting."""
    if not all(dtype.kind in "fiu" or isinstance(dtype, pd.StringDtype) for dtype in table.dtypes):
        return None
    columns = [pa.array(column) for _, column in table.items()]
    options = arrow_csv.WriteOptions(include_header=False, quoting_style="none")
    buffer = io.BytesIO()
    with suppress(pa.ArrowInvalid):
        arrow_csv.write_csv(pa.table(columns, [""] * len(columns)), buffer, options)
        return buffer.getvalue().decode()
    return None
