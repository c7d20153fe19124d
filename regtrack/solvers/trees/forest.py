"""Random forest regression (Breiman, 2001) with histogram split search, in batches of trees.

Each tree is grown on a bootstrap sample. Each node tries a random subset of the columns, and takes
the split that most decreases the RSS. A factor is split like a numeric column: each tree scores its
levels by their mean response in that tree's sample (target encoding).

A row that is drawn several times is stored once, with its bootstrap count as its weight. Splits are
searched on a row's dense rank among the column's distinct values or scores. A node divides its
range of ranks into four bins per row (from 64 to 1,024 bins), and splits between bins, so the
resolution increases as the nodes get smaller.
"""

from dataclasses import dataclass

import numpy as np

from ...scoring.predictors.trees import Trees
from .forest_arrays import (
    BITS_PER_WORD,
    MAX_BINS,
    ForestOutput,
    ForestTrainingData,
    ForestWorkspace,
)
lazy from .forest_kernels import grow_trees

# Rows x trees in one batch, which spreads the overhead of a call over small trees. A judgement.
_BATCH_ROWS = 2**15


@dataclass(frozen=True, kw_only=True)
class ForestBatch:
    """Some trees of a forest, with their out-of-bag predictions."""

    trees: Trees
    oob_sums: np.ndarray  # by row: the sum of the predictions of the trees that did not sample it
    oob_counts: np.ndarray  # by row: the number of those trees
    gains: np.ndarray  # by column: the decrease in RSS due to its splits


class ForestBuilder:
    """Grows batches of trees on one data set. Several threads may call `grow` at once.

    Parameters
    ----------
    x
        The predictors, with a factor as level codes.
    y
        The response.
    weights
        Rows are sampled in proportion to these weights, or uniformly if they are None.
    level_counts
        The number of levels of each column, or 0 for a numeric column.
    max_features
        The number of columns that each node tries.
    node_size
        A node with at most this many bootstrap draws is a leaf.
    max_depth
        The maximum number of splits above a leaf, or None for no limit.

    Attributes
    ----------
    batch_size
        The recommended number of trees per call of `grow`, which is large for small data.
    """

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        level_counts: list[int],
        *,
        max_features: int,
        node_size: int,
        max_depth: int | None,
    ) -> None:
        # The arrays are copied, since Numba would compile a second signature for read-only ones.
        # A model without predictors gets one constant column.
        self.x = np.array(x if level_counts else y[:, None] * 0, order="C")
        self.y = np.array(y)
        self.probabilities = None if weights is None else weights / weights.sum()
        self.code_count = max(level_counts, default=0) + 1  # one more for unseen levels
        self.ranks = np.empty(self.x.shape, np.int32)
        for column, values in enumerate(self.x.T):
            self.ranks[:, column] = np.unique(values, return_inverse=True)[1]
        column_count = self.x.shape[1]
        factor_columns = np.flatnonzero(level_counts)
        feature_indices = np.arange(column_count)
        feature_indices[factor_columns] = column_count + np.arange(factor_columns.size)
        self.data = ForestTrainingData(
            x=self.x,
            y=self.y,
            factor_columns=factor_columns,
            feature_indices=feature_indices,
            max_features=int(max_features),
            node_size=int(node_size),
            max_depth=int(max_depth or len(y)),
        )
        self.batch_size = max(1, _BATCH_ROWS // len(y))

    def grow(self, tree_count: int, rng: np.random.Generator) -> ForestBatch:
        """Grow `tree_count` trees with `rng`, and predict the out-of-bag rows of each."""
        bootstrap_counts = self._draw_bootstrap_counts(tree_count, rng)
        level_scores, level_ranks = self._score_levels(bootstrap_counts)
        output = self._allocate_output(tree_count, 2 * np.count_nonzero(bootstrap_counts))
        seeds = rng.integers(2**63, size=tree_count, dtype=np.uint64)
        workspace = self._allocate_workspace()
        node_count = grow_trees(
            self.data, workspace, output, bootstrap_counts, level_scores, level_ranks, seeds
        )
        trees = Trees(
            output.roots,
            output.feature[:node_count].copy(),
            output.threshold[:node_count].copy(),
            output.child[:node_count].copy(),
            output.value[:node_count].copy(),
            self.data.factor_columns,
            level_scores,
        )
        return ForestBatch(
            trees=trees,
            oob_sums=output.oob_sums,
            oob_counts=(bootstrap_counts == 0).sum(axis=0, dtype=np.int32),
            gains=output.gains,
        )

    def _draw_bootstrap_counts(self, tree_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return how many times each row is in each tree's sample, as trees x rows."""
        row_count = len(self.x)
        sampled_rows = rng.choice(row_count, (tree_count, row_count), p=self.probabilities)
        flat_indices = sampled_rows + row_count * np.arange(tree_count)[:, None]
        counts = np.bincount(flat_indices.ravel(), minlength=tree_count * row_count)
        return counts.reshape(tree_count, row_count)

    def _allocate_output(self, tree_count: int, max_nodes: int | np.integer) -> ForestOutput:
        row_count, column_count = self.x.shape
        return ForestOutput(
            roots=np.empty(tree_count, int),
            feature=np.empty(max_nodes, np.int32),
            threshold=np.empty(max_nodes),
            child=np.empty(max_nodes, np.int32),
            value=np.empty(max_nodes),
            oob_sums=np.zeros(row_count),
            gains=np.zeros(column_count),
        )

    def _allocate_workspace(self) -> ForestWorkspace:
        row_count, column_count = self.x.shape
        return ForestWorkspace(
            ranks=self.ranks.copy() if self.data.factor_columns.size else self.ranks,
            sample_rows=np.empty(row_count, np.uint32),
            partition_buffer=np.empty(row_count, np.uint32),
            column_order=np.empty(column_count, np.uint32),
            stack=np.empty((row_count + 1, 4), int),
            candidate_ranks=np.empty(self.data.max_features * row_count, np.int32),
            weights=np.empty(row_count),
            residuals=np.empty(row_count),
            histogram=np.zeros((MAX_BINS, 2)),
            occupied_bins=np.zeros(MAX_BINS // BITS_PER_WORD, np.uint64),
        )

    def _score_levels(self, bootstrap_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each level's mean response and its dense rank, as trees x factors x levels.

        A level that is not in a tree's sample gets the mean of that sample.
        """
        tree_count = len(bootstrap_counts)
        shape = (tree_count, self.code_count)
        bin_count = tree_count * self.code_count
        scores = np.zeros((tree_count, self.data.factor_columns.size, self.code_count))
        for factor_index, column in enumerate(self.data.factor_columns.tolist()):
            codes = self.x[:, column].astype(int)
            bins = (self.code_count * np.arange(tree_count)[:, None] + codes).ravel()
            counts = np.bincount(bins, bootstrap_counts.ravel(), bin_count).reshape(shape)
            sums = np.bincount(bins, (bootstrap_counts * self.y).ravel(), bin_count).reshape(shape)
            sample_mean = sums.sum(axis=1, keepdims=True) / len(self.y)
            level_means = sums / np.maximum(counts, 1)
            scores[:, factor_index] = np.where(counts > 0, level_means, sample_mean)
        order = scores.argsort()
        sorted_scores = np.take_along_axis(scores, order, 2)
        is_new_value = np.diff(sorted_scores, prepend=sorted_scores[..., :1]) > 0
        ranks = np.empty(scores.shape, np.int32)
        np.put_along_axis(ranks, order, is_new_value.cumsum(axis=2), 2)
        return scores, ranks


def concatenate_forests(forests: list[Trees]) -> Trees:
    """Return one forest with the trees of all `forests`, whose arrays are overwritten."""
    node_offsets = np.cumsum([0, *(len(forest.child) for forest in forests[:-1])])
    for forest, node_offset in zip(forests, node_offsets, strict=True):
        forest.child[:] += node_offset
        forest.roots[:] += node_offset
    return Trees(
        roots=np.concatenate([forest.roots for forest in forests]),
        feature=np.concatenate([forest.feature for forest in forests]),
        threshold=np.concatenate([forest.threshold for forest in forests]),
        child=np.concatenate([forest.child for forest in forests]),
        value=np.concatenate([forest.value for forest in forests]),
        factor_features=forests[0].factor_features,
        level_scores=np.concatenate([forest.level_scores for forest in forests]),
    )
