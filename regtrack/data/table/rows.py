"""A selection of a table's splits: the rows that a model is trained or scored on."""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from ...errors import DataError, SettingError, check_number
from .row_labels import PositionalSource
from .source import DataSource
from .splits import choose_folds, count_max_folds
from .table import DROPPED, EXCLUDED, TEST, Block, Table, is_in_splits

MAX_FOLDS = 10_000  # a round number that fits the int16 split ids
MAX_COLLECTED_ROWS = 100_000  # rows fetched from a cluster for diagnostics and plots; a judgement


@dataclass(frozen=True, kw_only=True)
class _RandomDraw:
    """Rows that were drawn without replacement."""

    positions: np.ndarray  # in the order of drawing
    frame: pd.DataFrame  # in the table's order


@dataclass(frozen=True)
class RowSelection:
    """The rows of `table` whose split id is in `split_ids`."""

    table: Table
    split_ids: tuple[int, ...]
    is_full_fit: bool = False  # whether these are all training rows, and not those of one fold

    @classmethod
    def from_training_splits(cls, table: Table) -> RowSelection:
        """Select all training rows of `table`."""
        return cls(table, tuple(range(int(table.split_ids.max()) + 1)), is_full_fit=True)

    @cached_property
    def positions(self) -> np.ndarray:
        """The positions of the selected rows in the table, in ascending order."""
        return np.flatnonzero(self.contains(self.table.split_ids))

    def contains(self, split_ids: np.ndarray) -> np.ndarray:
        """Return whether each element of `split_ids` is selected."""
        return is_in_splits(split_ids, self.split_ids)

    @property
    def row_count(self) -> int:
        """The number of selected rows."""
        return sum(self.table.split_sizes.get(split_id, 0) for split_id in self.split_ids)

    @property
    def cache_key(self) -> Hashable:
        """The key for a copy of the rows. A copy from a cluster has only the columns in use."""
        source = self.table.source
        used_columns = None if source.is_in_memory else frozenset(source.used_columns)
        return self.split_ids, used_columns

    def select_columns(self, names: Iterable[str]) -> RowSelection:
        """Return a view that reads only the columns in `names`, and the weights."""
        return replace(self, table=self.table.select_columns(names))

    def map[T](self, function: Callable[[Block], T], column_count: int = 0) -> list[T]:
        """Apply `function`, which builds `column_count` columns, to each block of the rows."""
        return self.table.map(function, self.split_ids, column_count)

    def collect(self, function: Callable[[Block], np.ndarray], column_count: int = 0) -> np.ndarray:
        """Concatenate the per-row results of `function` over all blocks, in the table's order."""
        results = self.map(lambda block: (block.positions, function(block)), column_count)
        dtype = np.result_type(*{values.dtype for _, values in results})
        collected = np.empty((self.row_count, *results[0][1].shape[1:]), dtype)
        while results:  # popping frees each block once it is copied
            positions, values = results.pop()
            collected[self.positions.searchsorted(positions)] = values
        return collected

    def to_frame(self) -> pd.DataFrame:
        """Return the selected rows with their original values and dtypes."""
        results = self.map(lambda block: (block.positions, block.columns.to_frame()))
        order = np.argsort(np.concatenate([positions for positions, _ in results]), kind="stable")
        return pd.concat([frame for _, frame in results]).iloc[order]

    def with_dropped_rows(self) -> RowSelection:
        """Add the dropped rows, if they are certainly training data.

        R fits `scale` and `poly` before it drops incomplete rows. Dropped rows are not added if
        they are in a separate test set, if the test set is split from the same frame, or if a
        group or a time could link them to the test set.
        """
        table = self.table
        if not self.is_full_fit or not RowSelection(table, (DROPPED,)).row_count:
            return self
        held_out_positions = RowSelection(table, (TEST, EXCLUDED)).positions
        if held_out_positions.size:
            input_row_count = table.source.input_row_count
            is_split_from_input = held_out_positions[0] < input_row_count
            if is_split_from_input or table.groups is not None or table.times is not None:
                return self
            split_ids = table.split_ids.copy()
            split_ids[input_row_count:] = EXCLUDED
            table = table.with_splits(split_ids, table.fold_count)
        return RowSelection(table, (*self.split_ids, DROPPED))

    def assign_folds(self, cv: Any, seed: int) -> RowSelection:
        """Return the same rows, with one split for each fold.

        `cv` is a fold count, a fold label for each row, or a list of (train, test) index pairs.
        Inside one of a study's folds the remaining folds are reused, which needs no new pass over
        the data.
        """
        table = self.table
        if is_list_like(cv):
            fold_ids = self._parse_explicit_folds(cv)
        else:
            check_number("cv", cv, 2, MAX_FOLDS, integer=True)
            if cv == table.fold_count and len(self.split_ids) > 2:
                return self
            fold_ids = self._choose_folds(cv, seed)
        split_ids = np.where(table.split_ids == DROPPED, DROPPED, EXCLUDED).astype(np.int16)
        split_ids[self.positions] = fold_ids
        # With a fold count of 0, a search nested in these folds draws new ones.
        folded = RowSelection.from_training_splits(table.with_splits(split_ids, fold_count=0))
        return replace(folded, is_full_fit=self.is_full_fit)

    def _choose_folds(self, max_folds: int, seed: int) -> np.ndarray:
        """Return each row's fold for a model's internal tuning.

        Groups and times are respected unless they leave nothing to hold out, as when an outer fold
        trains on one group. The outer fold's held-out rows are unaffected by that.
        """
        if self.row_count < 2:
            raise DataError(
                f"Cross-validation needs at least 2 training rows (n_samples={self.row_count})."
            )
        groups, times = self.table.get_groups_and_times(self.positions)
        min_folds = 2 if times is None else 1
        if count_max_folds(self.row_count, groups, times) < min_folds:
            return choose_folds(self.row_count, max_folds, seed, None, None)
        return choose_folds(self.row_count, max_folds, seed, groups, times)

    def _parse_explicit_folds(self, cv: Collection[Any]) -> np.ndarray:
        """Return each selected row's fold, from fold labels or (train, test) pairs."""
        row_count = self.table.source.input_row_count
        if len(cv) and is_list_like(next(iter(cv))):  # scikit-learn's (train, test) pairs
            labels = np.full(row_count, -1)
            for fold_id, (_, test_indices) in enumerate(cv):
                labels[test_indices] = fold_id
            if labels.min() < 0 or any(len(train) + len(test) != row_count for train, test in cv):
                raise SettingError("The (train, test) pairs in cv must hold each row out once.")
        else:
            labels = np.asarray(cv)
        if labels.shape != (row_count,):
            raise SettingError(
                f"cv has {len(labels):,} fold labels for {row_count:,} rows of data."
            )
        fold_ids = np.unique(labels[self.positions], return_inverse=True)[1]
        if not 1 <= fold_ids.max() < MAX_FOLDS:
            raise SettingError(f"cv must name from 2 to {MAX_FOLDS:,} folds.")
        return fold_ids

    def split_folds(self) -> list[tuple[RowSelection, RowSelection]]:
        """Return each fold's training rows and held-out rows.

        If the table has times, a fold trains only on earlier splits.
        """
        folds = []
        for index, held_out_id in enumerate(self.split_ids):
            training_ids = self.split_ids[:index]
            if self.table.times is None:
                training_ids += self.split_ids[index + 1 :]
            if training_ids:
                training_rows = RowSelection(self.table, training_ids)
                held_out_rows = RowSelection(self.table, (held_out_id,))
                folds.append((training_rows, held_out_rows))
        return folds

    def sample(self, max_rows: int) -> RowSelection:
        """Return at most `max_rows` randomly chosen rows, in memory.

        A smaller sample is a subset of every larger one, so a cluster is queried only once.
        """
        table = self.table
        if table.source.is_in_memory and self.row_count <= max_rows:
            return self
        draw_count = max_rows if table.source.is_in_memory else max(max_rows, MAX_COLLECTED_ROWS)
        draw = table.cache.get_or_compute(
            (RowSelection._draw_rows, self.cache_key),
            lambda: self._draw_rows(draw_count),
            is_reusable=lambda cached: len(cached.positions) >= min(max_rows, self.row_count),
        )
        positions = np.sort(draw.positions[:max_rows])
        groups, times = table.get_groups_and_times(positions)
        sampled_table = replace(
            table.with_splits(table.split_ids[positions], table.fold_count),
            source=DataSource(draw.frame.iloc[np.sort(draw.positions).searchsorted(positions)]),
            groups=groups,
            times=times,
        )
        return replace(self, table=sampled_table)

    def _draw_rows(self, count: int) -> _RandomDraw:
        table = self.table
        generator = np.random.default_rng([table.seed, 2])
        positions = generator.permutation(self.positions)[:count].copy()
        split_ids = np.full_like(table.split_ids, EXCLUDED)
        split_ids[positions] = table.split_ids[positions]
        frame = RowSelection(table.with_splits(split_ids, fold_count=0), self.split_ids).to_frame()
        if not table.source.is_in_memory:
            # Unread columns are added as missing values: a formula may name them to remove them.
            frame = frame.reindex(columns=table.source.column_names)
        return _RandomDraw(positions=positions, frame=frame)

    def check_in_memory(self, model_name: str) -> None:
        """Raise DataError, naming `model_name`, if the rows are on a Dask cluster."""
        if not self.table.source.is_in_memory:
            raise DataError(
                f"{model_name} needs all its rows in memory, but the data is on a Dask cluster. "
                "Pass sample=100_000 to run() to train it on a sample, or fit it on a pandas frame."
            )

    def with_user_index(self) -> RowSelection:
        """Return the same rows with the user's index labels, which must never be logged."""
        source = self.table.source
        if not isinstance(source, PositionalSource):
            return self
        return replace(self, table=replace(self.table, source=source.original_source))

    def get_index(self) -> pd.Index:
        """Return the rows' index labels in the user's frame."""
        return self.with_user_index().get_row_numbers()

    def get_row_numbers(self) -> pd.Index:
        """Return the labels that a study reports: row numbers in a file, or frame positions."""
        labels = self.collect(lambda block: block.columns.index.to_numpy())
        return pd.Index(labels, name="row", tupleize_cols=False)

    def get_weights(self) -> np.ndarray:
        """Return the row weights, or ones if the table is unweighted."""
        return self.collect(lambda block: block.weights_or_ones)
