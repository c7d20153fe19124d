"""A partitioned table, in memory or on a Dask cluster, with each row assigned to a split.

A split is a fold, the test set or the dropped rows. Every pass over the data goes through
`Table.map`, so the same code reduces a DataFrame and a cluster's partitions.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...parallel import Executor
from ...scoring.columns.arrays import NUMBER, Columns, get_weights_or_ones
from .cache import Cache
from .screen import Screen
from .source import DataSource

# The split ids of rows that are in no fold. Folds count from 0. These values are stored.
TEST = -1
DROPPED = -2
EXCLUDED = -3

# Bounds on the size of a block. They are empirical trade-offs between memory and overhead.
_MIN_BLOCK_ELEMENTS = 2**20  # 8 MiB of float64
_MAX_BLOCK_ELEMENTS = 2**25  # 256 MiB of float64
_MAX_BLOCK_ROWS = 65_536
_BLOCK_ROWS_PER_COLUMN = 8  # so that a wide block's Gram factor is much smaller than the block


def is_in_splits(split_ids: np.ndarray, selected_ids: Collection[int]) -> np.ndarray:
    """Return `np.isin(split_ids, selected_ids)`, using a faster lookup table.

    Negative ids index the lookup table from its end.
    """
    max_id = max(int(split_ids.max(initial=0)), *selected_ids, 0)
    is_selected = np.zeros(max_id + 1 - EXCLUDED, dtype=bool)
    is_selected[list(selected_ids)] = True
    return is_selected.take(split_ids)


class Block(NamedTuple):
    """A batch of rows from one partition, sorted by split id."""

    columns: Columns
    split_ids: np.ndarray
    positions: np.ndarray  # row positions in the table
    weights: np.ndarray | None

    @property
    def weights_or_ones(self) -> np.ndarray:
        """The row weights, or ones if the table is unweighted."""
        return get_weights_or_ones(self.weights, len(self.split_ids))

    def iter_splits(self) -> Iterator[tuple[int, slice]]:
        """Yield each split id in the block, with the slice of its rows."""
        boundaries = [0, *(np.flatnonzero(np.diff(self.split_ids)) + 1), len(self.split_ids)]
        for start, stop in itertools.pairwise(boundaries):
            yield int(self.split_ids[start]), slice(start, stop)

    def take(self, rows: slice) -> Block:
        """Return a block that holds only `rows`."""
        return Block(
            columns=self.columns.take(np.arange(self.columns.row_count)[rows]),
            split_ids=self.split_ids[rows],
            positions=self.positions[rows],
            weights=None if self.weights is None else self.weights[rows],
        )


@dataclass(frozen=True)
class RoleColumns:
    """The columns that `.` excludes because they have a role other than predictor."""

    group: str | None = None
    time: str | None = None  # automatic preprocessing does use it, as a trend
    other_columns: tuple[str, ...] = ()

    def __iter__(self) -> Iterator[str]:
        return filter(None, (self.group, self.time, *self.other_columns))


@dataclass(frozen=True, kw_only=True)
class Table:
    """A data source with a split id, and optionally a group and a time, for each row."""

    source: DataSource
    split_ids: np.ndarray
    weights_column: str | None = None
    fold_count: int = 0  # the number of folds that the splits form
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    role_columns: RoleColumns = field(default_factory=RoleColumns)
    screen: Screen | None = None
    seed: int = 0
    cache: Cache = field(default_factory=Cache)

    @cached_property
    def split_sizes(self) -> dict[int, int]:
        """The row count of each split."""
        split_ids, row_counts = np.unique(self.split_ids, return_counts=True)
        return dict(zip(split_ids.tolist(), row_counts.tolist(), strict=True))

    def get_groups_and_times(
        self, positions: np.ndarray
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the groups and the times of the rows at `positions`, or None where unset."""
        groups = None if self.groups is None else self.groups[positions]
        times = None if self.times is None else self.times[positions]
        return groups, times

    def with_splits(self, split_ids: np.ndarray, fold_count: int) -> Table:
        """Return a copy with new `split_ids` and an empty cache."""
        return replace(self, split_ids=split_ids, fold_count=fold_count, cache=Cache())

    def select_columns(self, names: Iterable[str]) -> Table:
        """Return a view that reads only the columns in `names`, and the weights."""
        selected_names = list(names)
        if self.weights_column:
            selected_names.append(self.weights_column)
        return replace(self, source=self.source.select_columns(selected_names))

    def map[T](
        self,
        function: Callable[[Block], T],
        split_ids: Collection[int],
        column_count: int,
        merge: Callable[[list[T]], list[T]] = list,
    ) -> list[T]:
        """Apply `function` to each block of the rows in `split_ids`.

        Parameters
        ----------
        function : callable
            Maps a block to a result. On a cluster it is serialized and sent to the workers.
        split_ids : collection of int
            The splits whose rows are visited.
        column_count : int
            The number of columns that `function` builds, which determines the block size.
        merge : callable, default list
            Reduces the results of one partition before they are sent back.
        """
        block_rows = _choose_block_rows(column_count)
        starts = self.source.partition_starts
        partition_results = self.source.map_partitions(
            partial(
                _map_partition, function, merge, list(split_ids), block_rows, self.weights_column
            ),
            np.split(self.split_ids, starts[1:-1]),
            starts[:-1].tolist(),
        )
        return [result for results in partition_results for result in results]


def _choose_block_rows(column_count: int) -> int:
    """Return the maximum row count of a block from which `column_count` columns are built."""
    preferred_elements = _BLOCK_ROWS_PER_COLUMN * column_count * (column_count + 1)
    element_count = max(_MIN_BLOCK_ELEMENTS, min(preferred_elements, _MAX_BLOCK_ELEMENTS))
    return min(_MAX_BLOCK_ROWS, element_count // (column_count + 1))


def _map_partition[T](
    function: Callable[[Block], T],
    merge: Callable[[list[T]], list[T]],
    selected_ids: list[int],
    block_rows: int,
    weights_column: str | None,
    partition: Columns,
    split_ids: np.ndarray,
    partition_start: int,
) -> list[T]:
    """Apply `function` to each block of one partition, and merge the results."""
    indices = np.flatnonzero(is_in_splits(split_ids, selected_ids))
    indices = indices[np.argsort(split_ids[indices], kind="stable")]

    def map_block(block_indices: np.ndarray) -> T:
        columns = partition.take(block_indices)
        weights = None
        # A separate test set may lack the weights column.
        if weights_column and weights_column in columns.frame.columns:
            weights = columns.get(weights_column, NUMBER)
        block = Block(
            columns=columns,
            split_ids=split_ids[block_indices],
            positions=partition_start + block_indices,
            weights=weights,
        )
        return function(block)

    batches = [indices[start : start + block_rows] for start in range(0, len(indices), block_rows)]
    results = Executor.get_current().map(map_block, batches)
    return merge(results) if results else []
