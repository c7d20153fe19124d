"""A data frame's columns as arrays: floats for numbers and dates, integer codes for factors."""

import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, override

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ...errors import DataError, format_names, suggest_name

# The column types. These values are stored in saved models.
NUMBER = "number"
DATE = "date"
FACTOR = "factor"
LOGICAL = "logical"

TEXT_DTYPE = "string[pyarrow]"
# From this magnitude on, float64 cannot represent every integer.
MAX_EXACT_INTEGER = 2**53
# The significant digits of a number used as a level, as in R's `as.character`.
LEVEL_DIGITS = 15

_CODE_BY_LOGICAL_TEXT = {"false": 0, "true": 1, "0": 0, "1": 1}
# The results of `pd.api.types.infer_dtype` that denote numbers.
_NUMERIC_INFERRED_TYPES = ("floating", "integer", "mixed-integer-float", "decimal")
# The leading rows from which an object column's type is inferred. A judgement that bounds the cost.
_TYPE_INFERENCE_ROWS = 10_000
# Converting columns together pays only on short, wide frames. Both thresholds are empirical.
_MAX_PRELOAD_ROWS = 2000
_MIN_PRELOAD_COLUMNS = 5
# The characters of a value that an error message quotes. A judgement.
_MAX_QUOTED_LENGTH = 200
_SECONDS_PER_DAY = 86_400
_EPOCH = pd.Timestamp(0, unit="s", tz="UTC")


@dataclass(frozen=True)
class Levels:
    """A factor's values.

    Attributes
    ----------
    codes : numpy.ndarray
        Each row's index in `names`, or -1 for a missing value.
    names : tuple of str
        The levels.
    order : {"text", "number", "given", "logical"}
        How `names` is sorted: lexically, numerically, as the user declared, or FALSE before TRUE.
    """

    codes: np.ndarray
    names: tuple[str, ...]
    order: str

    def __getitem__(self, rows: np.ndarray | slice) -> Levels:
        return replace(self, codes=self.codes[rows])

    def lookup(self, level_values: ArrayLike, missing_value: object) -> np.ndarray:
        """Return each row's element of `level_values`, or `missing_value` where it is missing."""
        return np.append(level_values, np.array([missing_value]))[self.codes]


Column = np.ndarray | Levels
# Returns the column that has a given name and column type.
ColumnFactory = Callable[[str, str], Column]
_ColumnCache = dict[tuple[str, str], Column]  # by name and column type


def is_missing(column: Column) -> np.ndarray:
    """Return a mask of the missing values in `column`."""
    return column.codes < 0 if isinstance(column, Levels) else np.isnan(column)


def get_weights_or_ones(weights: np.ndarray | None, row_count: int) -> np.ndarray:
    """Return `weights`, or ones. Unweighted rows have None, so that fast paths can skip them."""
    return np.ones(row_count) if weights is None else weights


def make_logical(is_true: np.ndarray, missing_mask: np.ndarray | bool = False) -> Levels:
    """Return a logical column, which is a factor with the levels FALSE and TRUE."""
    codes = np.where(missing_mask, -1, is_true).astype(np.int8)
    return Levels(codes, ("FALSE", "TRUE"), "logical")


def format_level(value: object) -> str:
    """Return the level name that R gives `value`."""
    if isinstance(value, bool | np.bool_):
        return str(value).upper()
    if isinstance(value, float | np.floating):
        # 15 significant digits hide rounding error, as in R, but would merge long identifiers.
        is_long_identifier = 1e15 <= abs(float(value)) < MAX_EXACT_INTEGER
        # Adding 0.0 converts -0.0 to 0.0.
        return f"{value:.0f}" if is_long_identifier else f"{value + 0.0:.15g}"
    return str(value)


def normalize_level(level: str) -> str:
    """Return `level` without differences of case, surrounding whitespace or number format."""
    text = unicodedata.normalize("NFKC", level).strip().casefold()
    try:
        return format_level(float(text)) if len(text) <= LEVEL_DIGITS else text
    except ValueError:
        return text


def to_levels(values: pd.Series | np.ndarray) -> Levels:
    """Encode `values` as a factor. The levels are sorted, unless `values` is categorical."""
    if isinstance(values, pd.Series) and isinstance(values.dtype, pd.CategoricalDtype):
        codes = values.cat.codes.to_numpy()
        uniques = values.cat.categories
        order = "given"
    else:
        codes, uniques = pd.factorize(values)
        is_numeric = pd.api.types.infer_dtype(uniques) in _NUMERIC_INFERRED_TYPES
        order = "number" if is_numeric else "text"
    names = [format_level(value) for value in uniques.tolist()]
    distinct_names = list(dict.fromkeys(names))
    if order != "given":
        distinct_names.sort(key=Decimal if order == "number" else str)
    code_by_name = {name: code for code, name in enumerate(distinct_names)}
    new_codes = np.array([*(code_by_name[name] for name in names), -1], dtype=np.int32)
    return Levels(new_codes[codes], tuple(distinct_names), order)


def as_levels(value: Column | str) -> Levels:
    """Return `value` as a factor, encoding it only if it is not one."""
    return value if isinstance(value, Levels) else to_levels(np.atleast_1d(value))


def as_numbers(value: Column | str) -> np.ndarray | None:
    """Return `value` as floats, with a logical as 0 or 1, or None for text and other factors."""
    if isinstance(value, Levels) and value.order == "logical":
        return value.lookup([0.0, 1.0], np.nan)
    return None if isinstance(value, Levels | str) else value


def infer_column_type(values: pd.Series) -> str:
    """Return a training column's type, to which later data is converted."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return FACTOR
    if values.dtype.kind in "iufm":
        return NUMBER
    if values.dtype.kind == "M":
        return DATE
    if values.dtype.kind == "b":
        return LOGICAL
    sample = values.head(_TYPE_INFERENCE_ROWS).astype(object)
    inferred_type = pd.api.types.infer_dtype(sample, skipna=True)
    if inferred_type in _NUMERIC_INFERRED_TYPES:
        return NUMBER
    if inferred_type == "complex":
        raise DataError(f"Complex data not supported: column {values.name!r}.")
    return {"boolean": LOGICAL, "date": DATE, "datetime": DATE}.get(inferred_type, FACTOR)


def _convert_column(values: pd.Series, column_type: str) -> Column:
    """Convert `values` to `column_type`. Dates and durations are measured in days."""
    dtype = values.dtype
    if error := get_column_error(values):
        raise error
    if column_type == NUMBER and dtype.kind in "iufb":
        if isinstance(dtype, np.dtype):
            return np.asarray(values.array, dtype=float)
        return values.to_numpy(dtype=float, na_value=np.nan)
    if column_type == NUMBER and dtype.kind == "m":
        return _convert_column(values.dt.total_seconds() / _SECONDS_PER_DAY, NUMBER)
    if column_type in (FACTOR, LOGICAL):
        try:
            levels = to_levels(values)
        except TypeError, NotImplementedError:
            raise DataError(
                f"Column {values.name!r} holds lists or other objects, not single values."
            ) from None
        if column_type == FACTOR:
            return levels
        level_codes = [
            _CODE_BY_LOGICAL_TEXT.get(normalize_level(name), -1) for name in levels.names
        ]
        codes = levels.lookup(level_codes, -1)
        _check_all_converted(values, codes < 0, "TRUE or FALSE")
        return make_logical(codes)
    if column_type == DATE:
        source = values if dtype.kind == "M" else values.astype("string")
        dates = pd.to_datetime(source, errors="coerce", utc=True, format="ISO8601")
        numbers = (dates - _EPOCH) / pd.Timedelta(days=1)
        expected = "a date such as 2024-12-31"
    else:
        numbers = pd.to_numeric(values.astype(object), errors="coerce")
        expected = "a number"
    floats = numbers.to_numpy(dtype=float, na_value=np.nan)
    _check_all_converted(values, np.isnan(floats), expected)
    return floats


def _check_all_converted(values: pd.Series, is_unconverted: np.ndarray, expected: str) -> None:
    """Raise DataError if a value that is not missing failed to convert."""
    is_invalid = is_unconverted & values.notna().to_numpy()
    if is_invalid.any():
        raise make_cell_error(values, is_invalid, f"where {expected} is needed")


def make_cell_error(
    values: pd.Series, is_invalid: np.ndarray | pd.Series, reason: str
) -> DataError:
    """Return an error that names the column, and the first invalid value with its row."""
    position = np.flatnonzero(np.asarray(is_invalid, dtype=bool))[0]
    value = str(values.iloc[position])[:_MAX_QUOTED_LENGTH]
    row_label = values.index[position]
    return DataError(f"Column {values.name!r} has {value!r} in row {row_label}, {reason}.")


def get_column_error(values: pd.Series) -> DataError | None:
    """Return the error that `InputSchema.conform` stored in a column it could not parse, if any."""
    first_value = values.iloc[0] if values.dtype == object and len(values) else None
    return first_value if isinstance(first_value, DataError) else None


def _unwrap_scalars(value: object) -> object:
    """Undo the MLflow server's wrapping of each value of a JSON record in a 0-d array."""
    if not isinstance(value, np.ndarray):
        return value
    if value.ndim == 1 and value.dtype == object:
        return [_unwrap_scalars(item) for item in value]
    return value if value.ndim else value.item()


def normalize_column_name(name: object) -> str:
    """Return `name` as a string in Unicode normalization form C."""
    return unicodedata.normalize("NFC", str(name))


def to_frame(data: Any) -> pd.DataFrame:
    """Convert any library's frame, records or a single row to a pandas frame with string names."""
    if isinstance(data, pd.Series):
        data = data.to_dict()
    if isinstance(data, Mapping):
        data = {name: _unwrap_scalars(value) for name, value in data.items()}
        if all(np.ndim(value) == 0 for value in data.values()):
            data = [data]
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        data = [{name: _unwrap_scalars(value) for name, value in row.items()} for row in data]
    if hasattr(data, "collect_schema"):  # a polars frame, lazy or eager
        data = data.lazy().collect()
    if not isinstance(data, pd.DataFrame):
        try:
            data = data.to_pandas() if hasattr(data, "to_pandas") else pd.DataFrame(data)
        except (TypeError, ValueError) as error:
            raise DataError(f"A {type(data).__name__} cannot be read as a table: {error}") from None
    original_names = data.columns.tolist()
    names = list(map(normalize_column_name, original_names))
    if len(set(names)) < len(names):
        duplicate_names = pd.Index(names)[pd.Index(names).duplicated()].unique()
        raise DataError(
            f"More than one column is named {format_names(duplicate_names)}. Rename or drop one."
        )
    return data if names == original_names else data.set_axis(names, axis=1)


def find_numpy_numeric_columns(frame: pd.DataFrame) -> dict[str, int]:
    """Return the position of each column that has a numeric NumPy dtype, by name."""
    names_and_dtypes = zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True)
    return {
        name: position
        for position, (name, dtype) in enumerate(names_and_dtypes)
        if isinstance(dtype, np.dtype) and dtype.kind in "iuf"
    }


class Columns:
    """A selection of a frame's rows. Each column is converted on first access, and cached."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame
        self.row_count = len(frame)
        self.rows: np.ndarray | slice = slice(0, self.row_count)
        self.column_factory: ColumnFactory | None = None  # set only for synthetic rows
        self._converted: _ColumnCache = {}

    @classmethod
    def from_synthetic(cls, row_count: int, column_factory: ColumnFactory) -> Columns:
        """Return synthetic rows, whose columns come from `column_factory(name, column_type)`.

        An expression that is undefined in a synthetic row is a missing value, and not an error.
        """
        columns = cls(pd.DataFrame(index=pd.RangeIndex(row_count)))
        columns.column_factory = column_factory
        return columns

    def take(self, rows: np.ndarray) -> Columns:
        """Return the rows at these positions, sharing the cache of converted columns."""
        selection = Columns(self.frame)
        selection._converted = self._converted
        selection.row_count = len(rows)
        selection.column_factory = self.column_factory
        frame_rows = rows + self.rows.start if isinstance(self.rows, slice) else self.rows[rows]
        selection.rows = _as_slice_if_contiguous(frame_rows)
        return selection

    def materialize(self) -> Columns:
        """Return the same rows, with each column copied once for them and all their subsets."""
        if isinstance(self.rows, slice):
            return self
        return _MaterializedColumns(self, slice(None), {})

    def preload(self, names: Collection[str]) -> None:
        """Convert the numeric columns in `names` together, to avoid pandas' per-column overhead."""
        if len(self.frame) > _MAX_PRELOAD_ROWS or len(names) < _MIN_PRELOAD_COLUMNS:
            return
        position_by_name = find_numpy_numeric_columns(self.frame)
        numeric_names = [name for name in names if name in position_by_name]
        # Converting an all-numeric frame is faster than selecting half or more of its columns.
        if len(position_by_name) == self.frame.shape[1] <= 2 * len(numeric_names):
            numeric_names = list(position_by_name)
            numeric_frame = self.frame
        else:
            positions = [position_by_name[name] for name in numeric_names]
            numeric_frame = self.frame.take(positions, axis=1)
        arrays = np.ascontiguousarray(numeric_frame.to_numpy(dtype=float).T)
        for name, values in zip(numeric_names, arrays, strict=True):
            self._converted[name, NUMBER] = values

    def get(self, name: str, column_type: str) -> Any:
        """Return the selected rows of the column `name`, converted to `column_type`."""
        key = (name, column_type)
        if key not in self._converted:
            self._converted[key] = self._build_column(name, column_type)
        return self._converted[key][self.rows]

    def _build_column(self, name: str, column_type: str) -> Column:
        if self.column_factory:
            return self.column_factory(name, column_type)
        if name not in self.frame.columns:
            message = f"The data has no column {name!r}, which is needed."
            suggestion = suggest_name(name, self.frame.columns)
            has_close_match = suggestion.endswith("?")
            raise DataError(f"{message} {suggestion}" if has_close_match else message)
        return _convert_column(self.frame[name], column_type)

    def make_reader(self, column_types: Mapping[str, str]) -> Callable[[str], Column]:
        """Return a function from a column's name to its values, typed by `column_types`."""
        return lambda name: self.get(name, column_types[name])

    @property
    def index(self) -> pd.Index:
        """The labels of the selected rows."""
        return self.frame.index[self.rows]

    def to_frame(self) -> pd.DataFrame:
        """Return the selected rows, unconverted."""
        return self.frame.iloc[self.rows]


class _MaterializedColumns(Columns):
    """The rows at `positions` in `parent`, whose columns are each copied into `cache` once."""

    def __init__(self, parent: Columns, positions: np.ndarray | slice, cache: _ColumnCache) -> None:
        self.frame = parent.frame
        self.column_factory = parent.column_factory
        self.rows = np.asarray(parent.rows)[positions]
        self.row_count = len(self.rows)
        self._parent = parent
        self._positions = positions
        self._cache = cache

    @override
    def take(self, rows: np.ndarray) -> Columns:
        positions = np.arange(self._parent.row_count)[self._positions][rows]
        return _MaterializedColumns(self._parent, _as_slice_if_contiguous(positions), self._cache)

    @override
    def get(self, name: str, column_type: str) -> Any:
        key = (name, column_type)
        if key not in self._cache:
            self._cache[key] = self._parent.get(name, column_type)
        return self._cache[key][self._positions]


def _as_slice_if_contiguous(rows: np.ndarray) -> np.ndarray | slice:
    """Return consecutive `rows` as a slice, which indexes an array without a copy."""
    is_contiguous = len(rows) and (np.diff(rows) == 1).all()
    return slice(rows[0], rows[-1] + 1) if is_contiguous else rows
