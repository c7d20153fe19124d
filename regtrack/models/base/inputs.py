"""Conversion of scikit-learn's `X`, `y` and `sample_weight` to frames with column names."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from sklearn.utils.validation import check_array, column_or_1d

from ...data.io.options import ReadOptions
from ...data.io.text_columns import parse_text_columns
from ...data.io.training_schema import WEIGHTS_COLUMN
from ...data.table.source import DataSource, is_dask
from ...errors import DataError, format_names
from ...scoring.columns.arrays import normalize_column_name, to_frame
from ...scoring.formula.parser import get_column_names, parse, quote
from ...scoring.formula.terms import is_target_only
from .fit_result import FitResult


def has_column_names(data: object) -> bool:
    """Return whether `data` is a frame whose column names are all strings."""
    columns = getattr(data, "columns", None)
    return columns is not None and all(isinstance(name, str) for name in columns)


def combine_fit_arguments(
    X: object, y: ArrayLike | None, sample_weight: ArrayLike | str | None, formula_text: str | None
) -> tuple[pd.DataFrame, str | None, str | None]:
    """Return one frame, the formula text with its response, and the weights column's name."""
    if _is_array(X):
        matrix = _to_matrix(X, copy=True)  # the diagnostics read these rows again later
        column_names = [f"x{index}" for index in range(matrix.shape[1])]
        X = pd.DataFrame(matrix, columns=column_names, copy=False)
    frame: pd.DataFrame = X if is_dask(X) else to_frame(X)
    if y is not None:
        response_name = _choose_response_name(formula_text, frame.columns)
        frame = _with_column(frame, response_name, _to_vector(y))
        formula_text = formula_text or "~ ."
        if formula_text.lstrip().startswith("~"):
            formula_text = quote(response_name) + formula_text
    if formula_text and is_target_only(formula_text, frame.columns):
        frame = parse_text_columns(frame, ReadOptions(), formula_text.strip())
    if sample_weight is None or isinstance(sample_weight, str):
        return frame, formula_text, sample_weight
    frame = _with_column(frame, WEIGHTS_COLUMN, _to_vector(sample_weight))
    return frame, formula_text, WEIGHTS_COLUMN


def assign_column_names(X: Any, fit: FitResult, estimator_name: str) -> Any:
    """Return `X`, with the training data's column names if it must be matched by position."""
    column_order = fit.scorer.schema.column_order
    if _is_array(X):
        frame = pd.DataFrame(_to_matrix(X), copy=False)
        if not column_order:
            return frame
        if frame.shape[1] != len(column_order):
            raise DataError(
                f"X has {frame.shape[1]} features, but {estimator_name} is expecting "
                f"{len(column_order)} features as input: {format_names(column_order, 12)}."
            )
        return frame.set_axis(column_order, axis=1)
    if fit.named or len(getattr(X, "columns", ())) != len(column_order):
        return X
    frame = to_frame(X)
    if set(fit.scorer.design.inputs) <= set(frame.columns):
        return frame
    return frame.set_axis(column_order, axis=1)


def map_partitions(
    function: Callable[[pd.DataFrame], Any], dask_frame: Any, column_names: Iterable[str]
) -> list[Any]:
    """Apply `function` to each partition of `dask_frame`, reading only `column_names`."""
    dask_frame = dask_frame[[name for name in column_names if name in dask_frame.columns]]
    source = DataSource(dask_frame).select_columns(map(normalize_column_name, dask_frame.columns))
    return source.map_partitions(lambda partition: function(partition.frame))


def _is_array(data: object) -> bool:
    """Return whether `data` is neither a frame nor records, and so has no column names."""
    first_row = data[0] if isinstance(data, list) and data else data
    is_records = isinstance(first_row, dict | pd.Series) and not issparse(first_row)
    return not hasattr(data, "columns") and not is_records


def _to_matrix(data: object, copy: bool = False) -> np.ndarray:
    return check_array(data, dtype=np.float64, ensure_all_finite="allow-nan", order="F", copy=copy)


def _to_vector(values: ArrayLike) -> Any:
    if hasattr(values, "dask"):
        return values
    vector = column_or_1d(np.asarray(values), warn=True)
    return pd.Series(vector).infer_objects().to_numpy(copy=True)


def _with_column(frame: pd.DataFrame, name: str, values: np.ndarray) -> pd.DataFrame:
    if not is_dask(frame) and len(values) != len(frame):
        raise DataError(f"There are {len(values):,} values of {name} for {len(frame):,} rows.")
    frame = frame.copy(deep=False)
    frame[name] = values
    return frame


def _choose_response_name(formula_text: str | None, columns: Collection[str]) -> str:
    """Return the column name for `y`: the formula's response, or a name not in `columns`."""
    if formula_text:
        if "~" not in formula_text:
            return formula_text
        response = parse(formula_text)[0]
        if response is not None and (response_columns := get_column_names(response)):
            return response_columns[0]
    name = "y"
    while name in columns:
        name += "_"
    return name
