"""Cleaning of cells before type conversion: whitespace, blanks and missing-value codes."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from .arrays import TEXT_DTYPE
from .numbers import PERCENT, NumericText

# A column is factorized only if it has more cells than this, and if at most
# `_MAX_DISTINCT_FRACTION` of that many leading cells are distinct. Both are empirical choices.
_MAX_UNFACTORIZED_CELLS = 10_000
_MAX_DISTINCT_FRACTION = 0.8


def trim_cells(cells: pd.Series, missing_codes: Collection[str] = ()) -> pd.Series:
    """Strip whitespace from `cells`, and mask those that are blank or in `missing_codes`."""
    if cells.dtype == object:
        stripped = [cell.strip() if isinstance(cell, str) else cell for cell in cells]
        cells = pd.Series(stripped, cells.index, object, cells.name)
    else:
        cells = cells.astype(TEXT_DTYPE)
        # The CSV parser does not recognize a quote that follows a space.
        if cells.str.startswith(' "').any():
            cells = cells.str.replace(r'^ +"(.*)" *$', r"\1", regex=True)
        cells = cells.str.strip()
    is_missing = cells.astype(TEXT_DTYPE).isin(["", *missing_codes])
    return cells.mask(is_missing) if is_missing.any() else cells


def factorize_cells(cells: pd.Series) -> tuple[pd.Series, np.ndarray | None]:
    """Return the distinct cells, each labelled with its first row, and each row's index in them.

    Only a long text column with repeated values is factorized. Any other gives `(cells, None)`.
    """
    if len(cells) <= _MAX_UNFACTORIZED_CELLS or cells.dtype == object:
        return cells, None
    if cells[:_MAX_UNFACTORIZED_CELLS].nunique() > _MAX_DISTINCT_FRACTION * _MAX_UNFACTORIZED_CELLS:
        return cells, None
    codes, distinct_cells = pd.factorize(cells, use_na_sentinel=False)
    first_rows = np.maximum.accumulate(codes).searchsorted(np.arange(len(distinct_cells)))
    return pd.Series(distinct_cells, cells.index[first_rows], name=cells.name), codes


def expand_distinct_values(
    values: pd.Series, codes: np.ndarray | None, index: pd.Index
) -> pd.Series:
    """Invert `factorize_cells`: expand one value per distinct cell to one value per row."""
    if codes is None:
        return values
    return pd.Series(values.array.take(codes), index, values.dtype, values.name, copy=False)


def format_cells_as_text(cells: pd.Series) -> pd.Series:
    """Convert `cells` to strings, writing an integer-valued float as 7 and not 7.0."""
    if cells.dtype == object or cells.dtype.kind == "f":
        formatted = [
            repr(float(cell)).removesuffix(".0") if isinstance(cell, float) else cell
            for cell in cells
        ]
        cells = pd.Series(formatted, cells.index, object, cells.name).mask(cells.isna())
    return cells.astype(TEXT_DTYPE)


def mask_codes(
    values: pd.Series, missing_codes: Collection[str], decimal: str | None = None, unit: str = ""
) -> pd.Series:
    """Mask the values in `missing_codes`. A numeric code matches any format: -999 is -999.0."""
    if not missing_codes or values.dtype.kind in "bmM":
        return values
    numeric_codes = _parse_numeric_codes(missing_codes, decimal)
    if unit == PERCENT:
        # The code -1 must not match the value -100%, but the code -999 matches -999 and -999%.
        percent_codes = [code for code in missing_codes if PERCENT in code]
        large_codes = [
            code / scale for code in numeric_codes if abs(code) > 100 for scale in (1, 100)
        ]
        numeric_codes = _parse_numeric_codes(percent_codes, decimal) + large_codes
    if values.dtype.kind == "f":
        # Compare at the column's precision.
        is_code = values.isin(pd.array(numeric_codes, dtype=values.dtype))
    elif values.dtype.kind in "iu":
        is_code = values.isin(numeric_codes)
    else:
        distinct_values = pd.Series(values.dropna().unique(), dtype=object)
        distinct_text = _strip_zero_decimals(format_cells_as_text(distinct_values).str.strip())
        code_text = _strip_zero_decimals(pd.Series([*missing_codes]))
        is_code = values.isin(distinct_values[distinct_text.isin(code_text)])
    return values.mask(is_code) if is_code.any() else values


def _strip_zero_decimals(text: pd.Series) -> pd.Series:
    return text.str.replace(r"^([-+]?\d+)[.,]0{0,2}$", r"\1", regex=True)


def _parse_numeric_codes(codes: Collection[str], decimal: str | None) -> list[float]:
    """Return the values of the numeric `codes`, with the separator `decimal` where it fits."""
    numbers: list[float] = []
    for code in codes:
        numeric_text = NumericText(pd.Series([code], dtype=TEXT_DTYPE))
        separators = numeric_text.decimal_separators
        if code and separators:
            separator = decimal if decimal in separators else separators[0]
            numbers += numeric_text.parse(separator).dropna().tolist()
    return numbers
