"""Range, mean and missing values of numeric columns, cached by split so that folds share a pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ...scoring.formula.evaluation import evaluate
from ...scoring.formula.parser import Expr, get_column_names
from ..table.rows import RowSelection
from ..table.table import Block, Table, is_in_splits

# Indices along the statistic axis of `_PartialAggregates.statistics`. The last three are additive.
_STATISTIC_COUNT = 5
_MINIMUM, _MAXIMUM, _SUM, _MISSING_COUNT, _MISSING_PATTERN = range(_STATISTIC_COUNT)


class NumericSummary(NamedTuple):
    """The statistics of one numeric column."""

    low: float  # NaN if all values are missing
    high: float
    mean: float  # 0 if all values are missing
    missing_count: int
    missing_pattern: int  # a checksum that is equal for columns that are missing in the same rows


@dataclass(frozen=True, kw_only=True, eq=False)
class _PartialAggregates:
    """The statistics of several columns in each segment, which is one split of one block."""

    split_ids: np.ndarray
    row_counts: np.ndarray
    statistics: np.ndarray  # shape (segments, statistics, columns)


def summarize_columns(rows: RowSelection, names: Iterable[str]) -> dict[str, NumericSummary]:
    """Return the summary in `rows` of each numeric or date column in `names`."""
    exprs = [Expr("name", name) for name in names]
    column_types = rows.table.source.get_column_types([expr.value for expr in exprs])
    summaries = summarize_expressions(rows, exprs, column_types)
    return {expr.value: summary for expr, [summary] in summaries.items()}


def summarize_expressions(
    rows: RowSelection, exprs: Sequence[Expr], column_types: dict[str, str]
) -> dict[Expr, list[NumericSummary]]:
    """Return a summary in `rows` for each column of each expression. `poly` has several columns."""
    aggregates_by_expr = rows.table.cache.get_or_compute_many(
        (_aggregate_by_split,),
        exprs,
        lambda uncached_exprs: _aggregate_by_split(rows.table, uncached_exprs, column_types),
    )
    # Expressions that were scanned in one pass share their aggregates, which are reduced once.
    reduced: dict[_PartialAggregates, list[NumericSummary]] = {}
    summaries = {}
    for expr, (aggregates, column_slice) in aggregates_by_expr.items():
        if aggregates not in reduced:
            reduced[aggregates] = _reduce_aggregates(aggregates, rows.split_ids)
        summaries[expr] = reduced[aggregates][column_slice]
    return summaries


def _aggregate_by_split(
    table: Table, exprs: list[Expr], column_types: dict[str, str]
) -> dict[Expr, tuple[_PartialAggregates, slice]]:
    """Scan the training rows. Return the shared aggregates, and each expression's columns."""
    rows = RowSelection.from_training_splits(table.select_columns(get_column_names(*exprs)))
    results = rows.map(partial(_aggregate_block, exprs, column_types), len(exprs))
    aggregates = _PartialAggregates(
        split_ids=np.concatenate([block.split_ids for block, _ in results]),
        row_counts=np.concatenate([block.row_counts for block, _ in results]),
        statistics=np.concatenate([block.statistics for block, _ in results]),
    )
    _, column_counts = results[0]
    boundaries = np.cumsum([0, *column_counts]).tolist()
    return {
        expr: (aggregates, slice(boundaries[index], boundaries[index + 1]))
        for index, expr in enumerate(exprs)
    }


def _aggregate_block(
    exprs: list[Expr], column_types: dict[str, str], block: Block
) -> tuple[_PartialAggregates, list[int]]:
    """Return the aggregates of `exprs` in `block`, and the column count of each expression."""
    read_column = block.columns.make_reader(column_types)
    values = [evaluate(expr, read_column).reshape(-1, block.columns.row_count) for expr in exprs]
    matrix = np.concatenate(values)  # shape (columns, rows)
    split_ids, split_slices = zip(*block.iter_splits(), strict=True)
    starts = [split_slice.start for split_slice in split_slices]
    statistics = np.zeros((_STATISTIC_COUNT, len(matrix), len(starts)))
    with np.errstate(all="ignore"):
        statistics[_MINIMUM] = np.fmin.reduceat(matrix, starts, axis=1)
        statistics[_MAXIMUM] = np.fmax.reduceat(matrix, starts, axis=1)
        statistics[_SUM] = np.add.reduceat(matrix, starts, axis=1)
    incomplete_columns = np.flatnonzero(np.isnan(statistics[_SUM]).any(axis=1))
    if incomplete_columns.size:
        is_missing = np.isnan(matrix[incomplete_columns])
        # Pseudorandom integers, so that two different sets of rows rarely have the same sum.
        row_hashes = np.floor(np.sin(block.positions + 0.5) * 1e13) % 2**24
        summands = {
            _SUM: np.where(is_missing, 0, matrix[incomplete_columns]),
            _MISSING_COUNT: is_missing.astype(float),
            _MISSING_PATTERN: is_missing * row_hashes,
        }
        for statistic, summand in summands.items():
            statistics[statistic, incomplete_columns] = np.add.reduceat(summand, starts, axis=1)
    aggregates = _PartialAggregates(
        split_ids=np.array(split_ids),
        row_counts=np.diff([*starts, len(block.split_ids)]),
        statistics=statistics.transpose(2, 0, 1),
    )
    return aggregates, list(map(len, values))


def _reduce_aggregates(
    aggregates: _PartialAggregates, split_ids: tuple[int, ...]
) -> list[NumericSummary]:
    """Return each column's summary over the segments that belong to `split_ids`."""
    is_selected = is_in_splits(aggregates.split_ids, split_ids)
    statistics = aggregates.statistics[is_selected]
    sums, missing_counts, missing_patterns = statistics[:, _SUM:].sum(axis=0)
    means = sums / np.maximum(aggregates.row_counts[is_selected].sum() - missing_counts, 1)
    minima = np.fmin.reduce(statistics[:, _MINIMUM])
    maxima = np.fmax.reduce(statistics[:, _MAXIMUM])
    fields = (minima, maxima, means, missing_counts.astype(int), missing_patterns.astype(int))
    return list(map(NumericSummary, *(field.tolist() for field in fields), strict=True))
