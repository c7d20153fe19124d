"""The input schema that a model, or a separate test set, takes from the training data."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import pandas as pd

from ...errors import DataError
from ...scoring.columns.arrays import DATE, FACTOR, infer_column_type, to_levels
from ...scoring.columns.dates import MIXED_TIME_ZONES, infer_time_zone
from ...scoring.formula.parser import get_column_names
from ...scoring.runtime.scorer import Scorer
from ...scoring.schema import ColumnSchema, InputSchema
from ..table.table import Table

WEIGHTS_COLUMN = "(weights)"  # the column that holds weights which were passed as an array


def build_input_schema(
    table: Table, scorer: Scorer, candidate_columns: Sequence[str]
) -> InputSchema:
    """Return a fitted model's schema, for its response, `candidate_columns` and role columns."""
    source = table.source
    response_columns = get_column_names(scorer.design.response)
    names = [*response_columns, *candidate_columns, *table.role_columns]
    column_types = source.get_column_types(names) | scorer.design.column_types
    schema = _build_schema_with_types(source.head, column_types)
    column_order = tuple(
        name
        for name in source.column_names
        if name not in response_columns and name != WEIGHTS_COLUMN
    )
    designs = [scorer.design]
    if scorer.aliasing:
        designs.append(scorer.aliasing.design)
    return replace(schema.with_levels(designs), column_order=column_order)


def infer_frame_schema(frame: pd.DataFrame) -> InputSchema:
    """Return the types and the levels of the columns of `frame`, before any model is fitted."""
    column_types = {}
    levels = {}
    for name in frame.columns:
        with suppress(DataError, TypeError):  # such a column is rejected only if a formula uses it
            column_types[name] = infer_column_type(frame[name])
            if column_types[name] == FACTOR:
                levels[name] = to_levels(frame[name].drop_duplicates()).names
    schema = _build_schema_with_types(frame, column_types)
    columns = {
        name: replace(schema.columns[name], levels=levels.get(name, ())) for name in column_types
    }
    return replace(schema, columns=columns)


def _build_schema_with_types(frame: pd.DataFrame, column_types: Mapping[str, str]) -> InputSchema:
    """Return the schema that the reader attached to `frame`, updated to `column_types`."""
    schema = InputSchema.from_frame(frame)
    default_column = ColumnSchema()
    columns = dict(schema.columns)
    for name, column_type in column_types.items():
        column = columns.get(name, default_column)
        if column_type == DATE and column.time_zone != MIXED_TIME_ZONES:
            column = replace(column, time_zone=infer_time_zone(frame[name]))
        if column.column_type != column_type:
            column = replace(column, column_type=column_type)
        columns[name] = column
    return replace(schema, columns=columns)
