"""The formats of a model's training columns, and parsing of new data in the same formats."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from ..errors import DataError, format_names, raise_data_errors
from .columns.arrays import DATE, FACTOR, NUMBER, TEXT_DTYPE, get_column_error, make_cell_error
from .columns.cells import (
    expand_distinct_values,
    factorize_cells,
    format_cells_as_text,
    mask_codes,
    trim_cells,
)
from .columns.dates import parse_timestamps
from .columns.numbers import (
    MISSING_TOKENS,
    NumericText,
    are_units_conflicting,
    find_agreed_decimal_separator,
)
from .design import Design
from .formula.parser import get_column_names
from .serialization import decode, encode, stored_field, stored_record

# The schema's key in `DataFrame.attrs`. It is stored in Parquet files, so it must not change.
_ATTRS_KEY = "regtrack.contract"


@stored_record("column")
class ColumnSchema:
    """The type and text format of one column.

    Attributes
    ----------
    column_type : {"number", "date", "factor", "logical"}
        The type to which the column is converted.
    missing_codes : tuple of str
        The codes for a missing value, besides the standard tokens.
    decimal : str or None
        The decimal separator, or None if the training data did not determine it.
    is_decimal_ambiguous : bool
        Whether the column would also have parsed with the other decimal separator.
    unit : str
        A currency symbol, "%" or an empty string.
    date_format : str or None
        The format of the dates, if they were text.
    has_compact_dates : bool
        Whether the dates were written as 20240131.
    time_zone : str or None
        The time zone in which a naive time is interpreted.
    levels : tuple of str
        A factor's training levels.
    """

    column_type: str = stored_field("kind", default=NUMBER)
    missing_codes: tuple[str, ...] = stored_field("gaps", default=())
    decimal: str | None = stored_field("decimal", default=None)
    is_decimal_ambiguous: bool = stored_field("guessed", default=False)
    unit: str = stored_field("unit", default="")
    date_format: str | None = stored_field("date_format", default=None)
    has_compact_dates: bool = stored_field("compact", default=False)
    time_zone: str | None = stored_field("zone", default=None)
    levels: tuple[str, ...] = stored_field("levels", default=())


@stored_record("contract")
class InputSchema:
    """The column formats and file dialect of a model's training data.

    Attributes
    ----------
    columns : dict of str to ColumnSchema
        Each column's schema, by name.
    column_order : tuple of str
        The names of an array's columns, in order. Empty if the order is unknown.
    sep : str or None
        The training file's field separator.
    encoding : str or None
        The training file's encoding, unless it was Unicode.
    """

    columns: dict[str, ColumnSchema] = stored_field("columns", default_factory=dict)
    column_order: tuple[str, ...] = stored_field("order", default=())
    sep: str | None = stored_field("sep", default=None)
    encoding: str | None = stored_field("encoding", default=None)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> InputSchema:
        """Return the schema that the file reader attached to `frame`, or an empty schema."""
        return _parse_schema(frame.attrs[_ATTRS_KEY]) if _ATTRS_KEY in frame.attrs else cls()

    def attach(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Store the schema in `frame.attrs`, and return `frame`."""
        # A string, because pandas copies `attrs` in every operation and writes them to Parquet.
        frame.attrs[_ATTRS_KEY] = json.dumps(encode(self, {}))
        return frame

    @property
    def column_types(self) -> dict[str, str]:
        """Each column's type, by name."""
        return {name: column.column_type for name, column in self.columns.items()}

    def convert_compact_dates(
        self, frame: pd.DataFrame, column_types: Mapping[str, str]
    ) -> pd.DataFrame:
        """Convert dates parsed from 20240131 back to numbers, where `column_types` expects one."""
        for name, column in self.columns.items():
            expects_number = column.has_compact_dates and column_types.get(name) == NUMBER
            if expects_number and name in frame.columns and frame[name].dtype.kind == "M":
                frame = frame.copy(deep=False)
                frame[name] = frame[name].dt.strftime("%Y%m%d").astype(float)
        return frame

    def with_levels(self, designs: Sequence[Design]) -> InputSchema:
        """Return the schema with each factor column's training levels in `designs` added."""
        columns = dict(self.columns)
        for design in designs:
            for variable in design.variables.values():
                if not variable.levels:
                    continue
                name, *other_names = get_column_names(variable.expr)
                if not other_names and columns[name].column_type == FACTOR:
                    levels = dict.fromkeys((*columns[name].levels, *variable.levels))
                    columns[name] = replace(columns[name], levels=tuple(levels))
        return replace(self, columns=columns)

    def assign_column_names(
        self, frame: pd.DataFrame, required_names: Collection[str]
    ) -> pd.DataFrame:
        """Return `frame`, with the training data's names if its columns are named 0, 1, 2..."""
        names = frame.columns.tolist()
        if not required_names or names[:1] != ["0"] or set(required_names) <= set(names):
            return frame
        if names != [str(position) for position in range(len(names))]:
            return frame
        if len(names) != len(self.column_order):
            hint = f"Name them (the model needs {format_names(required_names, 12)})"
            if self.column_order:
                hint += f", or pass all of {format_names(self.column_order, 12)}, in that order"
            raise DataError(f"The data has {len(names)} columns with no names. {hint}.")
        return frame.set_axis(list(self.column_order), axis=1)

    def conform(
        self,
        frame: pd.DataFrame,
        names: Collection[str] | None = None,
        sep: str | None = None,
        decimal: str | None = None,
    ) -> pd.DataFrame:
        """Return `frame` with its columns parsed as they were in training.

        A column that cannot be parsed is filled with its DataError, which is raised only if the
        column is used.

        Parameters
        ----------
        frame : pandas.DataFrame
            The new data.
        names : collection of str, optional
            The columns to parse. By default, all that are in the schema.
        sep : str, optional
            The field separator of the file that `frame` came from.
        decimal : str, optional
            The decimal separator, if the user specified it.
        """
        frame = self._flag_conflicting_columns(frame)
        selected_names = self.columns if names is None else set(names) & self.columns.keys()
        pending_names = [
            name
            for name, dtype in zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True)
            if name in selected_names
            and _needs_parsing(self.columns[name], dtype)
            and not get_column_error(frame[name])
        ]
        if not pending_names:
            return frame
        numeric_texts = {
            name: NumericText(trim_cells(frame[name], self.columns[name].missing_codes))
            for name in pending_names
            if self.columns[name].column_type == NUMBER and frame[name].dtype.kind in "OU"
        }
        frame = frame.copy(deep=False)
        for name in pending_names:
            values = frame[name]
            try:
                if name in numeric_texts:
                    values = self._parse_numbers(name, numeric_texts, sep, decimal)
                frame[name] = _parse_column(values, self.columns[name])
            except DataError as error:
                frame[name] = error
        return frame

    def _flag_conflicting_columns(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Fill a column with a DataError if `read` parsed it in a format that conflicts with this.

        `read` infers formats from the file alone, without the model's schema.
        """
        if _ATTRS_KEY not in frame.attrs:
            return frame
        file_schema = InputSchema.from_frame(frame)
        frame = file_schema.convert_compact_dates(frame, self.column_types)
        errors = {}
        for name in file_schema.columns.keys() & self.columns.keys() & set(frame.columns):
            parsed = file_schema.columns[name]
            trained = self.columns[name]
            if parsed.column_type != NUMBER or trained.column_type != NUMBER:
                continue
            is_unit_known = parsed.unit or file_schema.sep
            if parsed.is_decimal_ambiguous and trained.decimal not in (None, parsed.decimal):
                errors[name] = DataError(
                    f"Column {name!r} is ambiguous, and was read with the decimal separator "
                    f"{parsed.decimal!r}, but was trained with {trained.decimal!r}. Read the file "
                    "with decimal set."
                )
            elif is_unit_known and are_units_conflicting(parsed.unit, trained.unit):
                errors[name] = DataError(
                    f"Column {name!r} has {parsed.unit or 'no unit'} in its file, but had "
                    f"{trained.unit or 'no unit'} in training."
                )
        if errors:
            frame = frame.copy(deep=False)
            for name, error in errors.items():
                frame[name] = error
        return frame

    def _parse_numbers(
        self, name: str, numeric_texts: dict[str, NumericText], sep: str | None, decimal: str | None
    ) -> pd.Series:
        column = self.columns[name]
        numeric_text = numeric_texts[name]
        separators = numeric_text.decimal_separators
        if not separators or (decimal and decimal not in separators):
            raise numeric_text.make_parse_error(decimal or column.decimal or ".")
        numeric_text.check_unit(column.unit)
        if decimal or not len(numeric_text.ambiguous_text):
            return numeric_text.parse(decimal or separators[0])
        if separator := self._resolve_decimal_separator(name, numeric_texts, sep):
            return numeric_text.parse(separator)
        raise make_cell_error(
            numeric_text.cells,
            numeric_text.text.isin(numeric_text.ambiguous_text),
            "which may have decimals or thousands. Set decimal, or pass it as a number",
        )

    def _resolve_decimal_separator(
        self, name: str, numeric_texts: dict[str, NumericText], sep: str | None
    ) -> str | None:
        """Return the decimal separator for an ambiguous cell such as 1.250, or None.

        It is the training data's, unless the new data's columns or field separator contradict it.
        """
        training_separator = self.columns[name].decimal
        agreed_separator = find_agreed_decimal_separator(list(numeric_texts.values()))
        is_contradicted = any(
            self.columns[other_name].decimal not in (None, *numeric_text.decimal_separators)
            for other_name, numeric_text in numeric_texts.items()
            if numeric_text.decimal_separators
        )
        if is_contradicted and sep is not None and sep == self.sep:
            # In the training dialect, the other separator may be a data-entry error or mixed in.
            return None
        if training_separator is None or is_contradicted:
            return numeric_texts[name].infer_decimal_separator(agreed_separator, sep)
        if sep != self.sep and (sep, training_separator) in ((",", ","), (";", ".")):
            return agreed_separator
        return training_separator

    def with_overrides(
        self, missing_codes: Collection[str], date_format: str | None
    ) -> InputSchema:
        """Return the schema with one file's user-supplied `missing_codes` and `date_format`."""
        columns = {
            name: replace(
                column,
                missing_codes=(*column.missing_codes, *missing_codes),
                date_format=date_format or column.date_format,
            )
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns)


@lru_cache(maxsize=8)
def _parse_schema(text: str) -> InputSchema:
    return decode(json.loads(text), {})


def check_columns_parsed(frame: pd.DataFrame, names: Collection[str]) -> None:
    """Raise one DataError for all the columns in `names` that `InputSchema.conform` rejected."""
    object_columns = [
        name
        for name, dtype in zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True)
        if dtype == object and name in names  # noqa: E721
    ]
    raise_data_errors(
        [str(error) for name in object_columns if (error := get_column_error(frame[name]))]
    )


def _needs_parsing(column: ColumnSchema, dtype: np.dtype) -> bool:
    if column.missing_codes or column.column_type == DATE:
        return True
    if column.column_type == FACTOR:  # the caller's parser may have converted levels to numbers
        return dtype.kind in "iufb"
    return dtype.kind in "OU"


def _check_unambiguous_levels(values: pd.Series, levels: Collection[str]) -> None:
    """Raise DataError if a number in `values` matches several `levels`, such as 1.1 and 1.10."""
    if values.dtype.kind not in "iufb":
        return
    parse_number = float if values.dtype.kind == "f" else int
    levels_by_value: dict[float, list[str]] = {}
    for level in levels:
        with suppress(ValueError):
            text = {"true": "1", "false": "0"}.get(level.strip().lower(), level)
            levels_by_value.setdefault(parse_number(text), []).append(level)
    for value, matching_levels in levels_by_value.items():
        if len(matching_levels) > 1 and (is_ambiguous := values.isin([value])).any():
            reason = f"which may be {format_names(matching_levels)}. Send it as text"
            raise make_cell_error(values, is_ambiguous, reason)


def _parse_column(values: pd.Series, column: ColumnSchema) -> pd.Series:
    values = mask_codes(values, column.missing_codes, column.decimal, column.unit)
    if column.column_type == FACTOR:
        _check_unambiguous_levels(values, column.levels)
        return values
    if column.column_type == NUMBER or values.dtype.kind == "b":
        return values
    if values.dtype.kind == "M":
        return _parse_dates_or_logicals(values, column)
    distinct_values, codes = factorize_cells(values)
    parsed_values = _parse_dates_or_logicals(distinct_values, column)
    return expand_distinct_values(parsed_values, codes, values.index)


def _parse_dates_or_logicals(values: pd.Series, column: ColumnSchema) -> pd.Series:
    if values.dtype.kind != "M":
        text = trim_cells(format_cells_as_text(values))
        values = text.mask(text.str.lower().isin([*MISSING_TOKENS, "nat"]))
    if column.column_type == DATE:
        return parse_timestamps(values, column.date_format, column.time_zone)
    logicals = values.astype(TEXT_DTYPE).str.lower().map({"true": True, "false": False})
    return logicals.astype("boolean") if logicals.count() == values.count() else values
