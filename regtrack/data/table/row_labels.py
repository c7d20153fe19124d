"""Row numbers that replace a frame's index labels, which may be private and must not be logged."""

import copy
from typing import Any

import pandas as pd
lazy import dask

from ...scoring.columns.arrays import Columns
from .source import DataSource

FILE_ROW_INDEX_NAME = "file row"  # the name of an index that holds a file's row numbers


class PositionalSource(DataSource):
    """A view of a source in which each row is labelled by its frame position or file row number.

    Nothing that is computed from it, including an error message, can contain an index label.
    """

    def __init__(self, original_source: DataSource) -> None:
        vars(self).update(vars(original_source))
        self.original_source = original_source
        self.partition_starts = original_source.partition_starts
        self.partitions = self._reindex_partitions(original_source.partitions)

    def get_projected_partitions(self) -> list[Any]:
        """Return the reindexed partitions. Those on a cluster are restricted to `used_columns`."""
        if self.is_in_memory:
            return self.partitions
        return self._reindex_partitions(super().get_projected_partitions())

    def _reindex_partitions(self, partitions: list[Any]) -> list[Any]:
        starts = self.partition_starts
        reindexed_partitions = []
        for partition, frame_index, start in zip(
            partitions, self.frame_indices, starts, strict=False
        ):
            frame_start = starts[self.frame_indices.index(frame_index)]
            first_position = int(start - frame_start)
            if isinstance(partition, Columns):
                reindexed = copy.copy(partition)  # shares the columns that are already converted
                reindexed.frame = _set_positional_index(partition.frame, first_position)
            else:
                reindexed = dask.delayed(_set_positional_index)(partition, first_position)
            reindexed_partitions.append(reindexed)
        return reindexed_partitions


def has_file_row_index(frame: pd.DataFrame) -> bool:
    """Return whether the index of `frame` holds the row numbers of a file."""
    return frame.index.name == FILE_ROW_INDEX_NAME and frame.index.dtype.kind == "i"


def _set_positional_index(frame: pd.DataFrame, first_position: int) -> pd.DataFrame:
    """Return `frame` indexed from `first_position`, unless it has a file's row numbers."""
    if has_file_row_index(frame):
        return frame
    reindexed = frame.copy(deep=False)
    reindexed.index = pd.RangeIndex(first_position, first_position + len(frame))
    return reindexed
