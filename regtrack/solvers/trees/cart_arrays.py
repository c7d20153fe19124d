"""The records of arrays that `cart` passes to `cart_kernels`."""

from typing import NamedTuple

import numpy as np

from ...scoring.predictors.trees import Trees


class TreeTrainingData(NamedTuple):
    """The data and the stopping rules, which the kernel only reads."""

    columns: np.ndarray  # columns x rows
    y: np.ndarray
    weights: np.ndarray
    level_counts: np.ndarray  # 0 for a numeric column
    row_orders: np.ndarray  # the row indices: unsorted, and then sorted by each numeric column
    order_indices: np.ndarray  # each column's index in `row_orders`, which is 0 for a factor
    min_split: int
    min_leaf: int
    max_depth: int


class TreeWorkspace(NamedTuple):
    """Scratch arrays for growing one tree."""

    node_rows: np.ndarray  # like `row_orders`, partitioned so that each node's rows are contiguous
    node_starts: np.ndarray  # each node's first position in `node_rows`
    partition_buffer: np.ndarray
    residuals: np.ndarray  # by row: the weighted residual in the current node
    goes_right: np.ndarray  # by row: whether it goes to the current node's right child
    level_statistics: np.ndarray  # by level: residual sum, weight sum, row count and mean residual
    sorted_levels: np.ndarray  # by ascending mean residual
    level_sides: np.ndarray  # the best split of the current factor, as in `TreeNodes.sides`


class TreeNodes(NamedTuple):
    """The nodes of a tree in breadth-first order. The root is node 0, and a leaf's `child` is 0."""

    parent: np.ndarray
    child: np.ndarray  # the left child; the next node is the right child
    depth: np.ndarray
    rows: np.ndarray  # the number of training rows
    feature: np.ndarray
    value: np.ndarray  # the weighted mean
    deviance: np.ndarray
    threshold: np.ndarray  # a row goes right if its value is greater
    strength: np.ndarray  # the split is retained by pruning at any lower cost
    losses: np.ndarray  # the sums of the validation rows' squared errors, and of their squares
    # By level: 0 for left and 1 for right. A level without training rows in the node, and the
    # extra code for unseen levels, go to the side with more weight, and have 2 added.
    sides: np.ndarray

    def prune(self, cost: float) -> TreeNodes:
        """Return the subtree of the splits whose strength exceeds `cost`."""
        is_split = (self.strength > cost) & (self.child > 0)
        is_retained = is_split[self.parent]
        is_retained[0] = True
        new_indices = is_retained.cumsum() - 1
        child = np.where(is_split, new_indices[self.child], 0)
        parent = new_indices[self.parent]
        parent[0] = -1
        reindexed = self._replace(child=child, parent=parent)
        return TreeNodes._make(array[is_retained] for array in reindexed)

    def sum_over_leaves(self, values: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Sum the per-node `values` over the leaves, after pruning at each of decreasing costs."""
        split_nodes = np.flatnonzero(self.child)
        left_children = self.child[split_nodes]
        order = np.argsort(-self.strength[split_nodes], kind="stable")
        changes = (values[left_children] + values[left_children + 1] - values[split_nodes])[order]
        split_counts = (-self.strength[split_nodes[order]]).searchsorted(-costs)
        return np.concatenate([values[:1], changes]).cumsum(axis=0)[split_counts]

    def to_predictor(self, level_counts: list[int]) -> Trees:
        """Convert to `Trees`, in which each split of a factor is a feature with 0/1 scores."""
        is_split = self.child > 0
        feature = np.where(is_split, self.feature, 0).astype(np.int32)
        threshold = np.where(is_split, self.threshold, np.inf)
        factor_splits = np.flatnonzero(is_split & (np.array([*level_counts, 0])[feature] > 0))
        factor_columns = self.feature[factor_splits]
        level_scores = self.sides[None, factor_splits] % 2.0
        feature[factor_splits] = len(level_counts) + np.arange(factor_splits.size)
        threshold[factor_splits] = 0.5
        child = np.where(is_split, self.child, np.arange(len(is_split))).astype(np.int32)
        roots = np.zeros(1, int)
        return Trees(roots, feature, threshold, child, self.value, factor_columns, level_scores)
