"""Parsing of numbers with decimal and thousands separators, currency symbols or percent signs."""

import re
from contextlib import suppress
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from ...errors import DataError
from .arrays import MAX_EXACT_INTEGER, TEXT_DTYPE, make_cell_error

# In a numeric column, all of `MISSING_TOKENS` are missing values. In a text column, the ambiguous
# tokens may be missing values, and the others are always levels.
AMBIGUOUS_MISSING_TOKENS = ["na", "n/a", "#n/a", "nan", "null", "<na>", "?", "\\n"]
MISSING_TOKENS = [
    *AMBIGUOUS_MISSING_TOKENS,
    "none",
    "nil",
    "missing",
    "n.a.",
    "-",
    "--",
    "\u2013",
    "\u2014",
    ".",
]
PERCENT = "%"
UNIT_PATTERN = "[$€£¥₩₹%]"
# A number such as 1,234, whose separator may mark either decimals or thousands.
_AMBIGUOUS_NUMBER_PATTERN = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
# In a column of more than `_MAX_UNSAMPLED_CELLS`, the first `_SAMPLE_CELLS` are tested first.
# Both are judgements, and affect only speed.
_SAMPLE_CELLS = 50
_MAX_UNSAMPLED_CELLS = 1000


def build_number_pattern(decimal: str) -> str:
    """Return a regular expression for a number whose decimal separator is `decimal`."""
    point = re.escape(decimal)
    thousands = "[, ']" if decimal == "." else "[. ']"
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:{thousands}\d{{3}})+)"
    return rf"[-+]?(?:(?:{integer}(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?|(?i:inf(?:inity)?))"


def normalize_unicode(text: pd.Series, form: Literal["NFC", "NFKC"]) -> pd.Series:
    """Normalize `text` to `form`. ASCII skips pandas' slow, cell-by-cell normalization."""
    return text.str.normalize(form) if text.str.contains(r"[^\x00-\x7f]").any() else text


def strip_units(cells: pd.Series) -> pd.Series:
    """Remove units, convert digits and spaces to ASCII, and write `(1)` and `1-` as `-1`."""
    cells = normalize_unicode(cells, "NFKC").str.replace("\u2212", "-").str.replace("\u2019", "'")
    cells = cells.str.replace(rf"^([-+(]?) *{UNIT_PATTERN} *", r"\1", regex=True)
    cells = cells.str.replace(rf" *{UNIT_PATTERN}([-)]?)$", r"\1", regex=True)
    return cells.str.replace(r"^(?:\((.+)\)|(.*\d)-)$", r"-\1\2", regex=True)


class NumericText:
    """A column of cells that may be numbers, with the formats in which it parses.

    Attributes
    ----------
    cells : pandas.Series
        The original cells.
    text : pandas.Series
        The cells as strings, missing where a cell is already a number.
    decimal_separators : list of str
        The separators with which every cell parses. Empty if the column is not numeric.
    missing_tokens : set of str
        The strings in the column that denote a missing value.
    units : set of str
        The unit symbols of the nonzero cells, with "" for a cell that has none.
    """

    def __init__(self, cells: pd.Series) -> None:
        self.cells = cells
        # A workbook's numeric cells are already numbers, so only its text is parsed.
        is_number = cells.map(_is_native_number) if cells.dtype == object else False
        self.text = (cells.mask(is_number) if np.any(is_number) else cells).astype(TEXT_DTYPE)
        self.units: set[str] = set()
        self.decimal_separators: list[str]
        self._floats = _parse_floats(self.text)
        if self._floats is not None:
            # Every cell parses, so the only ambiguity is whether each point separates thousands.
            self.missing_tokens = set(self.text[np.isnan(self._floats)].dropna())
            has_point = self.text.str.contains(".", regex=False).fillna(False)
            self._text_with_separators = self.text[has_point]
            allows_comma = _are_all_numbers(self._text_with_separators, ",", may_have_units=False)
            self.decimal_separators = [".", ","] if allows_comma else ["."]
            return
        distinct_text = pd.Series(self.text.dropna().unique(), dtype=TEXT_DTYPE)
        is_missing_token = distinct_text.str.lower().isin(MISSING_TOKENS)
        self.missing_tokens = set(distinct_text[is_missing_token])
        distinct_text = distinct_text[~is_missing_token]
        self.decimal_separators = [
            separator for separator in ".," if _are_all_numbers(distinct_text, separator)
        ]
        if self.decimal_separators:
            self._text_with_separators = distinct_text[distinct_text.str.contains("[.,]")]
            # Zero is the same in every unit, so it may omit the unit.
            is_nonzero = distinct_text.str.contains("[1-9]")
            self.units = set(_extract_units(distinct_text)[is_nonzero])
            if len(self.units - {""}) > 1 or {PERCENT, ""} <= self.units:
                self.decimal_separators = []

    @property
    def unit(self) -> str:
        """The column's unit symbol, or an empty string."""
        return max(self.units, default="")

    @property
    def has_separators(self) -> bool:
        """Whether any number contains a point or a comma."""
        return not self._text_with_separators.empty

    @cached_property
    def ambiguous_text(self) -> pd.Series:
        """The strings, such as 1,234, whose value depends on the decimal separator."""
        digits = strip_units(self._text_with_separators)
        return self._text_with_separators[digits.str.fullmatch(_AMBIGUOUS_NUMBER_PATTERN)]

    def infer_decimal_separator(self, agreed_separator: str | None, sep: str | None) -> str | None:
        """Return the column's decimal separator, or None if it is ambiguous.

        An ambiguity may be resolved by the other columns' `agreed_separator`, or by the file's
        field separator `sep`.
        """
        if len(self.decimal_separators) < 2:
            return self.decimal_separators[0] if self.decimal_separators else None
        if not self.has_separators:
            return agreed_separator or "."
        if sep == ",":  # a comma-separated file is unlikely to have decimal commas
            return None if agreed_separator == "," else "."
        if agreed_separator:
            return agreed_separator
        has_commas = self._text_with_separators.str.contains(",", regex=False).any()
        return None if has_commas or sep == ";" else "."

    def parse(self, decimal: str) -> pd.Series:
        """Parse the cells with the decimal separator `decimal`. Percentages become fractions."""
        values = self._floats
        if values is None or (decimal == "," and self.has_separators):
            digits = strip_units(self._mask_missing_tokens())
            digits = digits.str.replace("[, ']" if decimal == "." else "[. ']", "", regex=True)
            values = _parse_floats(digits.str.replace(",", "."))
            assert values is not None
        if self.unit == PERCENT:
            values = values / 100
        if self.cells.dtype == object:
            native_numbers = self.cells.where(self.text.isna() & self.cells.notna(), np.nan)
            values = np.where(self.text.isna(), native_numbers.astype(float), values)
        numbers = pd.Series(values, self.cells.index, name=self.cells.name, copy=False)
        return self._restore_large_integers(numbers)

    def _mask_missing_tokens(self) -> pd.Series:
        return self.text.mask(self.text.isin(self.missing_tokens))

    def _restore_large_integers(self, values: pd.Series) -> pd.Series:
        """Keep integers that float64 would merge as Python ints, since they may be identifiers."""
        is_large = np.abs(values.to_numpy()) >= MAX_EXACT_INTEGER
        if is_large.any() and self.text[is_large].str.fullmatch(r"-?\d+").fillna(False).all():
            values = values.astype(object)
            integers = [int(digits) for digits in self.text[is_large]]
            values[is_large] = np.array(integers, dtype=object)
        return values

    def make_parse_error(self, decimal: str) -> DataError:
        """Return the error that explains why the cells do not parse with `decimal`."""
        text = self._mask_missing_tokens()
        is_invalid = ~strip_units(text).str.fullmatch(build_number_pattern(decimal)).fillna(True)
        if not is_invalid.any():
            has_unit = text.str.contains(UNIT_PATTERN).fillna(False)
            return make_cell_error(self.cells, has_unit, "but not all its numbers have that unit")
        other_separator = ".,".replace(decimal, "")
        if _are_all_numbers(text[is_invalid][:1], other_separator):
            expected = f"a number with the decimal separator {decimal!r}"
        else:
            expected = "a number"
        return make_cell_error(self.cells, is_invalid, f"where {expected} is needed")

    def check_unit(self, training_unit: str) -> None:
        """Raise DataError if a nonzero cell's unit conflicts with `training_unit`."""
        if not are_units_conflicting(self.unit, training_unit):
            return
        is_nonzero = self.text.str.contains("[1-9]").fillna(False)
        if is_nonzero.any():
            description = repr(training_unit) if training_unit else "no unit"
            reason = f"but in training its numbers had {description}"
            raise make_cell_error(self.cells, is_nonzero, reason)


def classify_numbers(text: pd.Series) -> pd.DataFrame:
    """Return, for each string, the properties from which `NumericText` infers a format."""
    digits = strip_units(text)
    properties = {
        "parses_with_point": digits.str.fullmatch(build_number_pattern(".")),
        "parses_with_comma": digits.str.fullmatch(build_number_pattern(",")),
        "is_ambiguous": digits.str.fullmatch(_AMBIGUOUS_NUMBER_PATTERN),
        "is_nonzero": text.str.contains("[1-9]"),
        "has_point": text.str.contains(".", regex=False),
        "has_comma": text.str.contains(",", regex=False),
        "unit": _extract_units(text),
    }
    return pd.DataFrame(properties)


def _extract_units(text: pd.Series) -> pd.Series:
    """Return the first unit symbol in each string, or an empty string if it has none."""
    normalized_text = normalize_unicode(text, "NFKC")
    return normalized_text.str.replace(f"(?s)^.*?({UNIT_PATTERN}|$).*", r"\1", regex=True)


def are_units_conflicting(*units: str) -> bool:
    """Return whether numbers written with these units are incomparable.

    A currency symbol may be omitted but not changed. A percent sign may not be omitted, since 12
    could mean 12% or 1200%.
    """
    return len(set(units)) > 1 and (PERCENT in units or "" not in units)


def find_agreed_decimal_separator(columns: list[NumericText]) -> str | None:
    """Return the decimal separator that all the unambiguous `columns` share, or None."""
    separators = {
        column.decimal_separators[0] for column in columns if len(column.decimal_separators) == 1
    }
    return separators.pop() if len(separators) == 1 else None


def _is_native_number(cell: object) -> bool:
    return isinstance(cell, float) or (type(cell) is int and abs(cell) < MAX_EXACT_INTEGER)


def _are_all_numbers(text: pd.Series, decimal: str, may_have_units: bool = True) -> bool:
    for cells in _list_sample_then_all(text):
        digits = strip_units(cells) if may_have_units else cells
        if not digits.str.fullmatch(build_number_pattern(decimal)).all():
            return False
    return True


def _parse_floats(text: pd.Series) -> np.ndarray | None:
    """Return `text` as floats, or None if Arrow cannot parse some cell."""
    with suppress(ValueError):
        for cells in _list_sample_then_all(text):
            floats = cells.astype("float64[pyarrow]")
        return floats.to_numpy(dtype=float, na_value=np.nan)
    return None


def _list_sample_then_all(cells: pd.Series) -> list[pd.Series]:
    """Return a long column's first cells, which reject most formats cheaply, then all its cells."""
    return [cells[:_SAMPLE_CELLS], cells] if len(cells) > _MAX_UNSAMPLED_CELLS else [cells]
