"""Permutation importance: the increase in held-out error when a variable is permuted."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ..data.table.sample import RowSample
from ..evaluation.inference import compute_t_margin, estimate_error_increase
from ..evaluation.metrics import Metric
from ..evaluation.results import assign_equal_blocks
from ..parallel import Executor
from ..scoring.columns.arrays import DATE, NUMBER, Column, Levels
from ..scoring.runtime.scorer import Scorer

type FeatureGroup = tuple[str, ...]  # the names of columns that are permuted together

# These constants are judgements. All but `_ALPHA` trade precision for run time or memory.
_MIN_FOLDS = 2  # that are used
_MIN_HELD_OUT_ROWS = 1000  # that those folds should have in total
_BASE_ROW_BUDGET = 12_000  # predicted rows in total, unless the study is large
_MAX_PREDICTED_VALUES = 8_000_000  # predicted rows times input columns
_MIN_ROWS_PER_GROUP = 20
_MAX_PERMUTATIONS = 3  # of each row
_REMEASURED_GROUP_COUNT = 12  # the groups of a wide table that are measured again on more rows
_MAX_BLOCKS = 30  # the clusters of rows from which a standard error is estimated
_ALPHA = 0.005  # one-sided significance level of `has_incremental_information`


def select_folds(row_counts: Mapping[int, int]) -> list[int]:
    """Return the split ids of the last folds, which in a time series are closest to future data.

    `row_counts` has each fold's number of validation rows, by split id.
    """
    selected: list[int] = []
    selected_row_count = 0
    for split_id in sorted(row_counts, reverse=True):
        if len(selected) >= _MIN_FOLDS and selected_row_count >= _MIN_HELD_OUT_ROWS:
            break
        selected.append(split_id)
        selected_row_count += row_counts[split_id]
    return selected


def _get_array(column: Column) -> np.ndarray:
    return column.codes if isinstance(column, Levels) else column


@dataclass(frozen=True, kw_only=True)
class _GroupImportance:
    """The importance of a feature group. The defaults are those of a group that no model uses."""

    error_increase: float = 0.0
    lower: float = 0.0  # of its 95% confidence interval
    upper: float = 0.0
    prediction_change: float = 0.0  # the mean absolute change


@dataclass(frozen=True, kw_only=True)
class PermutationEvaluator:
    """Evaluates fold models on their held-out rows, with some columns permuted or replaced."""

    sample: RowSample
    scorers: Mapping[int, Scorer]  # by held-out split id
    response: str
    metric: Metric

    @cached_property
    def used_names(self) -> set[str]:
        """The columns that any of `scorers` reads."""
        return {name for scorer in self.scorers.values() for name in scorer.design.inputs}

    @property
    def row_budget(self) -> int:
        """The total number of rows to predict, for one measurement of every variable."""
        row_budget = max(_BASE_ROW_BUDGET, self.sample.rows.row_count // 2)
        return min(row_budget, _MAX_PREDICTED_VALUES // max(len(self.used_names), 1))

    def compute_importance(self, groups: Sequence[FeatureGroup]) -> pd.DataFrame:
        """Return a row for each variable, largest first. A group's variables share its values."""
        used_groups = [group for group in groups if self.used_names.intersection(group)]
        if len(used_groups) > 2 * _REMEASURED_GROUP_COUNT:
            results = self._measure_groups(used_groups, self.row_budget // 2)
            ranked = sorted(used_groups, key=lambda group: -results[group].prediction_change)
            results |= self._measure_groups(ranked[:_REMEASURED_GROUP_COUNT], self.row_budget // 2)
        else:
            results = self._measure_groups(used_groups, self.row_budget)

        def get_sort_key(name: str) -> tuple[bool, bool]:
            # The first variable names the group. A date is preferred, for its calendar effects.
            return name not in self.used_names, self.sample.get_column_type(name) != DATE

        rows = {}
        for group in groups:
            result = results.get(group, _GroupImportance())
            for name in sorted(group, key=get_sort_key):
                other_names = ", ".join(other for other in group if other != name)
                rows[name] = (result.error_increase, result.lower, result.upper, other_names)
        table = pd.DataFrame(
            list(rows.values()),
            index=pd.Index(list(rows), name="variable"),
            columns=["importance", "low", "high", "shuffled_with"],
        )
        return table.sort_values("importance", ascending=False, kind="stable")

    def sample_held_out(self, row_count: int) -> np.ndarray:
        """Return about `row_count` rows that `scorers` hold out, in order of fold."""
        shuffled = self.sample.shuffled_indices
        held_out = shuffled[np.isin(self.sample.block.split_ids[shuffled], list(self.scorers))]
        return np.sort(held_out[: max(row_count, _MIN_ROWS_PER_GROUP)])

    def predict_held_out(
        self, rows: np.ndarray, replacements: Sequence[Mapping[str, Column]]
    ) -> np.ndarray:
        """Return a row of predictions for each replacement, which has new columns for `rows`."""
        row_folds = self.sample.block.split_ids[rows]

        def predict_fold(split_id: int) -> np.ndarray:
            indices = np.flatnonzero(row_folds == split_id)
            scorer = self.scorers[split_id]
            value_count = len(indices) * max(len(scorer.design.inputs), 1)
            batch_size = max(_MAX_PREDICTED_VALUES // value_count, 1)
            batches = itertools.batched(replacements, batch_size, strict=False)
            return np.vstack(
                [self._predict_batch(scorer, rows, indices, batch) for batch in batches]
            )

        return np.hstack(Executor.get_current().map(predict_fold, np.unique(row_folds).tolist()))

    def has_incremental_information(
        self, rows: np.ndarray, full: np.ndarray, reduced: np.ndarray
    ) -> bool:
        """Return whether `full - reduced` predicts the errors of the predictions `reduced`.

        This is the forecast encompassing test of Harvey, Leybourne and Newbold (1998), on blocks.
        """
        actual = self.sample.block.columns.get(self.response, NUMBER)[rows]
        products = (actual - reduced) * (full - reduced)
        products = np.where(np.isfinite(products), products, 0)
        weights = self.sample.block.weights_or_ones[rows]
        blocks = self._assign_blocks(rows)
        block_weights = np.bincount(blocks, weights)
        has_weight = block_weights > 0
        block_weights = block_weights[has_weight]
        if len(block_weights) < 2:
            return False
        block_means = np.bincount(blocks, weights * products)[has_weight] / block_weights
        margin = compute_t_margin(block_means, block_weights, 1 - _ALPHA)
        return bool(np.average(block_means, weights=block_weights) > margin)

    def _measure_groups(
        self, groups: Sequence[FeatureGroup], row_budget: int
    ) -> dict[FeatureGroup, _GroupImportance]:
        """Return the importance of each of `groups`, predicting about `row_budget` rows in all."""
        if not groups:
            return {}
        block = self.sample.block
        row_count = max(row_budget // len(groups), _MIN_ROWS_PER_GROUP)
        rows = self.sample_held_out(row_count)
        rows = rows.repeat(min(row_count // len(rows), _MAX_PERMUTATIONS))
        replacements = self._permute_groups(groups, rows)
        original, *permuted_by_group = self.predict_held_out(rows, [{}, *replacements])
        actual = block.columns.get(self.response, NUMBER)[rows]
        weights = None if block.weights is None else block.weights[rows]
        blocks = self._assign_blocks(rows)
        original_losses, block_weights = self.metric.compute_block_losses(
            actual, original, weights, blocks
        )
        results = {}
        for group, permuted in zip(groups, permuted_by_group, strict=True):
            permuted = np.where(np.isfinite(permuted), permuted, original)
            permuted_losses, _ = self.metric.compute_block_losses(actual, permuted, weights, blocks)
            error_increase, lower, upper = estimate_error_increase(
                original_losses, permuted_losses, block_weights, self.metric
            )
            results[group] = _GroupImportance(
                error_increase=error_increase,
                lower=lower,
                upper=upper,
                prediction_change=np.abs(permuted - original).mean(),
            )
        return results

    def _permute_groups(
        self, groups: Sequence[FeatureGroup], rows: np.ndarray
    ) -> list[dict[str, Column]]:
        """Return, for each of `groups`, its columns with other rows' values in place of `rows`."""
        sample = self.sample
        # Any other row may be the donor, so that a column that is constant in a fold changes too.
        shifts = np.random.default_rng(0).integers(1, max(sample.row_count, 2), len(rows))
        donors = (rows + shifts) % sample.row_count
        # Every held-out level of the study's `group` column is unseen by its fold's model, so that
        # column is permuted only within a fold.
        fold_starts = np.flatnonzero(np.diff(sample.block.split_ids[rows])) + 1
        fold_donors = np.concatenate(
            [np.roll(fold_rows, len(fold_rows) // 2) for fold_rows in np.split(rows, fold_starts)]
        )
        group_column = sample.rows.table.role_columns.group
        replacements = []
        for group in groups:
            group_donors = fold_donors if group_column in group else donors
            replacements.append({name: sample.get_column(name)[group_donors] for name in group})
        return replacements

    def _predict_batch(
        self,
        scorer: Scorer,
        rows: np.ndarray,
        indices: np.ndarray,
        replacements: Sequence[Mapping[str, Column]],
    ) -> np.ndarray:
        """Return a row of predictions of `rows[indices]` for each of `replacements`."""
        repeated_rows = np.tile(rows[indices], len(replacements))
        replaced_names = set().union(*replacements)
        stacked = {name: self.sample.get_column(name)[repeated_rows] for name in replaced_names}
        for position, replacement in enumerate(replacements):
            row_slice = slice(position * len(indices), (position + 1) * len(indices))
            for name, column in replacement.items():
                _get_array(stacked[name])[row_slice] = _get_array(column)[indices]
        with np.errstate(all="ignore"):
            columns = self.sample.replace_columns(repeated_rows, stacked)
            predictions = scorer.to_response_scale(scorer.predict_link_from_columns(columns))
        return predictions.reshape(len(replacements), len(indices))

    def _assign_blocks(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's block index. A group or a time interval stays within one block."""
        positions = self.sample.block.positions[rows]
        groups, times = self.sample.rows.table.get_groups_and_times(positions)
        if groups is not None:
            return assign_equal_blocks(groups, _MAX_BLOCKS)
        return assign_equal_blocks(rows if times is None else times, _MAX_BLOCKS)
