"""Prediction from a tree or a forest that is stored as flat arrays."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import override

import numpy as np

from ...core_limit import core_limit
from ..design import Design, VariableValues
from ..serialization import stored_field, stored_record
from .base import Predictor

# Replaces a missing feature. It exceeds any realistic value, but is below a leaf's threshold.
MISSING_SENTINEL = 1e300

# The remaining constants are empirical choices that affect only speed.
# The rows in one thread's task, and the threads of one prediction.
_BLOCK_ROWS = 2048
_MAX_THREADS = 8
# The (tree, row) pairs that are traversed together, to amortize the overhead of each NumPy call.
_MAX_TRAVERSAL_PAIRS = 49_152
# The tree levels descended between checks for pairs that have reached a leaf.
_LEVELS_PER_CHECK = 3
# Such pairs are removed once at most this fraction of the pairs is still active.
_MAX_ACTIVE_FRACTION = 0.75


def build_tree_features(
    design: Design, values: VariableValues, duplicate_missing: bool = True
) -> np.ndarray:
    """Return the feature matrix: one column per number (several for `poly`) or factor's codes.

    With `duplicate_missing`, a variable that passes missing values appears twice, with them first
    below and then above every value, so that a split can send them to either side.
    """
    features = [np.empty((0, len(values.offset)))]
    for label, variable in design.variables.items():
        value = np.atleast_2d(values.by_label[label])
        if duplicate_missing and variable.passes_missing:
            is_missing = np.isnan(value)
            features.append(np.where(is_missing, -MISSING_SENTINEL, value))
            features.append(np.where(is_missing, MISSING_SENTINEL, value))
        else:
            features.append(value)
    return np.concatenate(features).T


def predict_in_blocks(
    predict: Callable[[np.ndarray], np.ndarray], x: np.ndarray, block_rows: int = _BLOCK_ROWS
) -> np.ndarray:
    """Call `predict` on blocks of the rows of `x` in a thread pool, and concatenate the results."""
    blocks = [x[start : start + block_rows] for start in range(0, len(x), block_rows)]
    if len(blocks) <= 1:
        return predict(x)
    thread_count = min(core_limit.get() or os.process_cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as executor:
        return np.concatenate(list(executor.map(predict, blocks)))


@stored_record("trees")
class Trees(Predictor):
    """Regression trees, whose predictions are averaged.

    Node i sends a row to node `child[i]`, or to `child[i] + 1` if the row's `feature[i]` exceeds
    `threshold[i]`. A leaf is its own child, and has an infinite threshold.

    A factor is split on a score for each level. With p input features, feature `p + s` of tree t
    is `level_scores[t, s, code]`, where `code` is the row's value of feature `factor_features[s]`.
    """

    roots: np.ndarray = stored_field("roots")
    feature: np.ndarray = stored_field("feature")
    threshold: np.ndarray = stored_field("threshold")
    child: np.ndarray = stored_field("child")
    value: np.ndarray = stored_field("value")
    factor_features: np.ndarray = stored_field("scored")
    level_scores: np.ndarray = stored_field("scores")

    @override
    def predict(self, design: Design, values: VariableValues) -> np.ndarray:
        return predict_in_blocks(self.predict_mean, build_tree_features(design, values))

    def predict_mean(self, x: np.ndarray) -> np.ndarray:
        """Return the mean of the trees' predictions for each row of the feature matrix `x`."""
        total = np.zeros(len(x))
        x = np.ascontiguousarray(x) if x.shape[1] else np.zeros((len(x), 1))
        trees_per_batch = max(1, _MAX_TRAVERSAL_PAIRS // max(len(x), 1))
        for first_tree in range(0, len(self.roots), trees_per_batch):
            leaves = self.find_leaves(x, slice(first_tree, first_tree + trees_per_batch))
            leaf_values = self.value.take(leaves)
            # Summing in tree order makes a row's result independent of the number of rows.
            leaf_values[0] += total
            total = leaf_values.sum(axis=0) if len(x) > 1 else leaf_values.cumsum(axis=0)[-1]
        return total / len(self.roots)

    def find_leaves(self, x: np.ndarray, trees: slice = slice(None)) -> np.ndarray:
        """Return the leaf that each row reaches, as an array of shape (tree count, row count)."""
        roots = self.roots[trees]
        tree_count = len(roots)
        row_count, feature_count = x.shape
        # The features of each (tree, row) pair start at its element of `row_starts`.
        if self.factor_features.size:
            extended_count = feature_count + self.factor_features.size
            extended_features = np.empty((tree_count, row_count, extended_count))
            extended_features[:, :, :feature_count] = x
            for factor_index, column in enumerate(self.factor_features):
                scores = self.level_scores[trees, factor_index][:, x[:, column].astype(int)]
                extended_features[:, :, feature_count + factor_index] = scores
            flat_features = extended_features.ravel()
            row_starts = np.arange(tree_count * row_count) * extended_count
        else:
            flat_features = x.ravel()
            row_starts = np.tile(np.arange(row_count) * feature_count, tree_count)

        nodes = np.repeat(roots, row_count).astype(np.intp)
        leaves = nodes.copy()
        pair_indices = np.arange(nodes.size)
        while nodes.size:
            # Every index is in range; "wrap" is only the fastest mode of `take`.
            for _ in range(_LEVELS_PER_CHECK):
                split_values = flat_features.take(
                    row_starts + self.feature.take(nodes, mode="wrap"), mode="wrap"
                )
                thresholds = self.threshold.take(nodes, mode="wrap")
                np.add(self.child.take(nodes, mode="wrap"), split_values > thresholds, out=nodes)
            is_active = thresholds < np.inf
            if np.count_nonzero(is_active) <= _MAX_ACTIVE_FRACTION * nodes.size:
                leaves[pair_indices] = nodes
                active_indices = np.flatnonzero(is_active)
                nodes = nodes.take(active_indices)
                row_starts = row_starts.take(active_indices)
                pair_indices = pair_indices.take(active_indices)
        return leaves.reshape(tree_count, row_count)
