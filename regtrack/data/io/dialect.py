"""Making each chunk of a large file parse as it does when the file is read at once.

A column's decimal separator, unit, date format and missing-value codes are inferred from which
classes of value occur in it, and an error names the first value of a class. So the first row of
each class, a bounded set called the evidence rows, gives the same inference as the entire file.
A chunk whose parse could depend on other rows is parsed together with the evidence rows.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import pandas as pd

from ...scoring.columns.arrays import DATE, FACTOR, NUMBER, TEXT_DTYPE
from ...scoring.columns.cells import format_cells_as_text, trim_cells
from ...scoring.columns.dates import can_skip_format_inference, compute_date_format_flags
from ...scoring.columns.numbers import MISSING_TOKENS, NumericText, classify_numbers
from ...scoring.schema import ColumnSchema, InputSchema
from .numeric_fast_path import PLAIN_NUMBER
from .raw_table import MIN_ROWS_ABOVE_TOTAL, RawTable, match_total_labels
from .type_inference import find_missing_codes

# Values searched for one that rules out a thousands separator. The limit is a judgement, and
# affects only speed.
_MAX_DECIMAL_SAMPLE = 1000


def depends_on_other_chunks(chunk: RawTable, schema: InputSchema) -> bool:
    """Return whether rows outside `chunk` could change how the columns of `schema` parse."""
    if chunk.is_text_file and match_total_labels(chunk.cells.iloc[-1]).any():
        return True
    for name, column in _select_text_columns(chunk.cells, schema).items():
        values = chunk.cells[name]
        if column.column_type == NUMBER:
            is_trained_dialect = column.decimal == "." and chunk.sep == schema.sep
            is_independent = _are_plain_numbers(
                values.astype(TEXT_DTYPE), column, is_trained_dialect
            )
        elif column.column_type == DATE:
            dates = _drop_missing(values.drop_duplicates(), column)
            is_independent = can_skip_format_inference(dates, column.date_format)
        else:
            has_codes = chunk.is_text_file and find_missing_codes(
                trim_cells(values.drop_duplicates())
            )
            is_independent = not (column.column_type == FACTOR and has_codes)
        if not is_independent:
            return True
    return False


def collect_evidence(chunks: Iterable[RawTable], schema: InputSchema) -> RawTable:
    """Return the evidence rows of all `chunks`, for the columns of `schema`."""
    chunk_iterator = iter(chunks)
    evidence = _select_evidence(next(chunk_iterator), schema)
    for chunk in chunk_iterator:
        evidence = _select_evidence(add_evidence(chunk, evidence), schema)
    return evidence


def add_evidence(chunk: RawTable, evidence: RawTable) -> RawTable:
    """Return the rows of `chunk` and of `evidence`, in file order."""
    other_rows = evidence.cells[~evidence.cells.index.isin(chunk.cells.index)]
    cells = pd.concat([chunk.cells, other_rows]).sort_index()
    return replace(chunk, cells=cells, na_spellings=chunk.na_spellings | evidence.na_spellings)


def _select_evidence(chunk: RawTable, schema: InputSchema) -> RawTable:
    """Keep the first row of each class of value, and the rows that identify a closing total."""
    cells = chunk.cells
    row_numbers = {*cells.index[:MIN_ROWS_ABOVE_TOTAL], *cells.index[-1:]}
    for name, column in _select_text_columns(cells, schema).items():
        classes = _classify_values(cells[name].drop_duplicates(), column)
        row_numbers.update(classes.drop_duplicates().index)
    if chunk.is_text_file:
        for name in cells:
            total_labels = cells[name][match_total_labels(cells[name])]
            row_numbers.update(total_labels.drop_duplicates().index)
    return replace(chunk, cells=cells.loc[sorted(row_numbers)])


def _classify_values(values: pd.Series, column: ColumnSchema) -> pd.DataFrame:
    """Return, for each value, every property that the inference for `column` depends on."""
    text = trim_cells(format_cells_as_text(values))
    classes = text.where(text.str.lower().isin(MISSING_TOKENS)).to_frame("missing_code")
    if column.column_type == NUMBER:
        return classes.join(classify_numbers(_drop_missing(values, column)))
    if column.column_type == DATE:
        return classes.join(
            compute_date_format_flags(_drop_missing(values, column), column.date_format)
        )
    return classes


def _select_text_columns(cells: pd.DataFrame, schema: InputSchema) -> Mapping[str, ColumnSchema]:
    return {
        name: column
        for name, column in schema.columns.items()
        if name in cells.columns and cells[name].dtype.kind in "OU"
    }


def _drop_missing(values: pd.Series, column: ColumnSchema) -> pd.Series:
    """Return `values` as trimmed text, without missing values and their codes."""
    text = trim_cells(format_cells_as_text(values), column.missing_codes).dropna()
    tokens = [*MISSING_TOKENS, "nat"] if column.column_type == DATE else MISSING_TOKENS
    return text[~text.str.lower().isin(tokens)]


def _are_plain_numbers(text: pd.Series, column: ColumnSchema, is_trained_dialect: bool) -> bool:
    """Return whether `text` has only plain numbers, in which a point cannot mark thousands."""
    is_plain = text.str.fullmatch(f" *{PLAIN_NUMBER.pattern} *", na=True)
    if len(_drop_missing(text[~is_plain], column)):
        return False
    if is_trained_dialect:
        return True
    decimal_values = text[is_plain & text.str.contains(".", regex=False, na=False)]
    if decimal_values.empty:
        return True
    sample = _drop_missing(decimal_values[:_MAX_DECIMAL_SAMPLE], column)
    return column.decimal != "," and NumericText(sample).decimal_separators == ["."]
