"""Loading data from frames or files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

import pandas as pd

from ..._typing import PathLike
from ...scoring.columns.arrays import to_frame
from ...scoring.formula.terms import is_target_only
from ...scoring.schema import InputSchema
from ..table.source import get_head, is_dask
from . import reader
from .options import ReadOptions
from .text_columns import parse_text_columns
from .training_schema import infer_frame_schema
from .type_inference import mask_missing_codes


def is_path(data: object) -> TypeGuard[PathLike]:
    """Return whether `data` is a path and not a frame."""
    return isinstance(data, str | os.PathLike)


def load_frame(
    data: Any, options: Mapping[str, object] | None, schema: InputSchema | None = None
) -> pd.DataFrame:
    """Return `data` as a pandas or Dask frame, with the columns in `schema` parsed by it."""
    read_options = ReadOptions.from_mapping(options)
    schema = schema or InputSchema()
    if is_path(data):
        return reader.read_with_schema(data, read_options, schema)

    def conform_frame(frame: object) -> pd.DataFrame:
        masked_frame = mask_missing_codes(to_frame(frame), read_options)
        return schema.conform(masked_frame, decimal=read_options.decimal)

    if not is_dask(data):
        return conform_frame(data)
    if not read_options.missing and not schema.columns:
        return data
    # Parsing may change a dtype. That is safe, as dtypes are read from each partition, not `meta`.
    return data.map_partitions(conform_frame, meta=data.head(0), enforce_metadata=False)


def load_in_memory(
    data: Any, options: Mapping[str, object] | None, schema: InputSchema
) -> pd.DataFrame:
    """Load `data` as `load_frame` does, and compute a Dask frame into memory."""
    frame = load_frame(data, options, schema)
    return to_frame(frame.compute()) if is_dask(frame) else frame


def load_study_frames(
    data: Any, test: object, options: Mapping[str, object] | None, formula: str
) -> list[pd.DataFrame]:
    """Return the training frame and, if there is one, the test frame parsed by the same schema."""
    if is_path(data):
        training = load_frame(data, options)
    elif is_dask(data):
        training = data
    else:
        training = to_frame(data)
    if is_target_only(formula, training.columns):
        training = parse_text_columns(training, ReadOptions.from_mapping(options), formula.strip())
    if not is_path(data):
        training = load_frame(training, options)
    if test is None:
        return [training]
    return [training, load_frame(test, options, infer_frame_schema(get_head(training)))]


def get_absolute_path(data: object) -> str | None:
    """Return the absolute path of `data`, or None if it is not a path."""
    return str(Path(data).expanduser().absolute()) if is_path(data) else None
