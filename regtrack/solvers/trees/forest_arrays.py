"""The records of arrays that `forest` passes to `forest_kernels`."""

from typing import NamedTuple

import numpy as np

# Upper bound on the bins of a node's histogram. An empirical choice. Numba compiles these values
# into the kernels, and refreshes its cache only when `forest_kernels.py` changes.
MAX_BINS = 1024
BITS_PER_WORD = 64  # of `ForestWorkspace.occupied_bins`


class ForestTrainingData(NamedTuple):
    """The data and the hyperparameters, which the kernel only reads."""

    x: np.ndarray
    y: np.ndarray
    factor_columns: np.ndarray
    feature_indices: np.ndarray  # by column: its feature in `Trees`, which for a factor is a score
    max_features: int
    node_size: int
    max_depth: int


class ForestWorkspace(NamedTuple):
    """Scratch arrays for growing one tree at a time."""

    ranks: np.ndarray  # rows x columns; a factor's ranks are rewritten for each tree
    sample_rows: np.ndarray  # the distinct sampled rows, with each node's rows contiguous
    partition_buffer: np.ndarray
    column_order: np.ndarray  # a permutation that starts with the current node's candidates
    stack: np.ndarray  # by pending node: its index, start in `sample_rows`, row count and depth
    candidate_ranks: np.ndarray  # the ranks of the current node's rows in the candidate columns
    weights: np.ndarray  # the bootstrap counts of those rows
    residuals: np.ndarray  # their residuals from the node's mean, times `weights`
    histogram: np.ndarray  # by bin: the sums of `residuals` and of `weights`
    occupied_bins: np.ndarray  # a bitset of the bins that are not empty


class ForestOutput(NamedTuple):
    """The arrays that the kernel fills, as described in `Trees` and `ForestBatch`."""

    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    child: np.ndarray
    value: np.ndarray
    oob_sums: np.ndarray
    gains: np.ndarray
