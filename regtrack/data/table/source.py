"""A table's partitions, in memory or on a Dask cluster. Only the columns in use are read."""

import copy
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
lazy import dask
lazy import dask.dataframe as dd
lazy from dask.delayed import Delayed

from ...parallel import call_single_threaded
from ...scoring.columns.arrays import (
    NUMBER,
    Columns,
    find_numpy_numeric_columns,
    infer_column_type,
    normalize_column_name,
    to_frame,
)
from .cache import Cache

type Frame = pd.DataFrame | dd.DataFrame

_MAX_HEAD_ROWS = 10_000  # rows fetched from a cluster to infer column types; a judgement


def is_dask(data: object) -> bool:
    """Return whether `data` is a Dask DataFrame, without importing Dask."""
    module = sys.modules.get("dask.dataframe")
    return module is not None and isinstance(data, module.DataFrame)


def get_head(frame: Frame) -> pd.DataFrame:
    """Return the rows that determine column types: all in memory, or the first on a cluster."""
    return to_frame(frame.head(_MAX_HEAD_ROWS, npartitions=1)) if is_dask(frame) else frame


class DataSource:
    """The partitions of the training frame and, optionally, of a separate test frame.

    Each frame is a result of `to_frame` or a Dask DataFrame. The first determines column types.
    """

    def __init__(self, *frames: Frame) -> None:
        # With pandas' copy-on-write, a shallow copy is isolated from the user's later edits.
        self.frames = [frame if is_dask(frame) else frame.copy(deep=False) for frame in frames]
        self._partitions_by_frame = [
            frame.to_delayed() if is_dask(frame) else [Columns(frame)] for frame in self.frames
        ]
        self.partitions: list[Columns | Delayed] = []
        self.frame_indices: list[int] = []  # the frame that each partition belongs to
        for frame_index, partitions in enumerate(self._partitions_by_frame):
            self.partitions.extend(partitions)
            self.frame_indices.extend([frame_index] * len(partitions))
        self.is_in_memory = all(isinstance(partition, Columns) for partition in self.partitions)
        self.used_columns: set[str] = set()  # the columns that a cluster must read
        self.head = get_head(self.frames[0])
        self.column_names: list[str] = self.head.columns.tolist()
        self.has_test = len(frames) > 1  # whether a separate test set follows the data
        self.cache = Cache()
        # Columns with a NumPy numeric dtype need no type inference.
        self._column_types = dict.fromkeys(find_numpy_numeric_columns(self.head), NUMBER)

    def get_column_types(self, names: Collection[str]) -> dict[str, str]:
        """Return the type of each column in `names`, and add the columns to `used_columns`.

        Call this before reading a column: a cluster reads only `used_columns`.
        """
        if not self.is_in_memory:
            self.used_columns.update(names)
        for name in names:
            if name not in self._column_types:
                self._column_types[name] = infer_column_type(self.head[name])
        return {name: self._column_types[name] for name in names}

    def select_columns(self, names: Iterable[str]) -> Self:
        """Return a view that reads only the columns in `names`."""
        if self.is_in_memory:
            return self
        view = copy.copy(self)
        view.used_columns = set(names)
        return view

    def get_projected_partitions(self) -> list[Columns | Delayed]:
        """Return the partitions. Those on a cluster are restricted to `used_columns`."""
        if self.is_in_memory:
            return self.partitions
        names = frozenset(self.used_columns)

        def project_frames() -> list[Columns | Delayed]:
            projected = []
            for frame, partitions in zip(self.frames, self._partitions_by_frame, strict=True):
                projected.extend(_project_partitions(frame, partitions, names))
            return projected

        return self.cache.get_or_compute((_project_partitions, names), project_frames)

    def map_partitions[T](
        self, function: Callable[..., T], *partition_arguments: Sequence[object]
    ) -> list[T]:
        """Return `function(columns, *arguments)` for each partition.

        Each sequence in `partition_arguments` holds one argument for each partition.
        """
        calls = list(zip(self.get_projected_partitions(), *partition_arguments, strict=True))
        if self.is_in_memory:
            return [function(*arguments) for arguments in calls]
        # Wrapping keeps Dask from searching the arguments for collections, or copying `function`.
        shared_function = dask.delayed(partial(_call_on_partition, function), traverse=False)
        tasks = [dask.delayed(operator.call)(shared_function, *arguments) for arguments in calls]
        return list(dask.compute(*tasks))

    @cached_property
    def empty(self) -> Columns:
        """The columns with zero rows, for finding the type of an expression."""
        return Columns(self.head.iloc[:0])

    @cached_property
    def partition_starts(self) -> np.ndarray:
        """The position of each partition's first row, followed by the total row count."""
        row_counts = self.select_columns(()).map_partitions(operator.attrgetter("row_count"))
        return np.cumsum([0, *row_counts])

    @property
    def row_count(self) -> int:
        """The number of rows, including those of a separate test set."""
        return int(self.partition_starts[-1])

    @property
    def input_row_count(self) -> int:
        """The number of rows in the first frame, which precede any separate test set."""
        return int(self.partition_starts[self.frame_indices.count(0)])


def _project_partitions(frame: Frame, partitions: list[Any], names: Collection[str]) -> list[Any]:
    """Restrict a frame's `partitions` to `names`, or to its first column if it has none."""
    if not is_dask(frame):
        return partitions
    selected_names = [name for name in frame.columns if normalize_column_name(name) in names]
    if not selected_names:
        selected_names = [frame.columns[0]]
    if len(selected_names) == len(frame.columns):
        return partitions
    # Dask's graph optimization would fuse small partitions, and every pass needs the same ones.
    projected = frame[selected_names].simplify().to_delayed(optimize_graph=False)
    return projected if len(projected) == len(partitions) else partitions


def _call_on_partition[T](
    function: Callable[..., T], partition: Columns | pd.DataFrame, *arguments: object
) -> T:
    columns = partition if isinstance(partition, Columns) else Columns(to_frame(partition))
    # The cluster already runs one task per core.
    return call_single_threaded(function, columns, *arguments)
