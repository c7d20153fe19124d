"""Numba kernels for random forests: depth-first tree growth with histogram split search.

`forest` describes the algorithm and allocates the arrays.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from ...scoring.rounding import get_decimal_exponent
from ..jit import jit_helper, jit_kernel
from .forest_arrays import (
    BITS_PER_WORD,
    MAX_BINS,
    ForestOutput,
    ForestTrainingData,
    ForestWorkspace,
)

# Gains within this relative difference are tied, so that rounding never decides. A judgement.
_TIE_TOLERANCE = 1e-7
_MAX_WORDS = MAX_BINS // BITS_PER_WORD
# Lower bound on the rounding units between the values on either side of a threshold, so that
# rounding moves the threshold by at most 1/40 of that interval. A judgement.
_MIN_UNITS_IN_INTERVAL = 20
# The linear congruential generator of Knuth's MMIX.
_LCG_MULTIPLIER = 6364136223846793005
_LCG_INCREMENT = 1442695040888963407

_get_decimal_exponent = jit_helper(get_decimal_exponent)


@jit_helper
def _find_best_split(
    ranks: np.ndarray, row_count: int, weight_sum: float, workspace: ForestWorkspace
) -> tuple[float, np.int64]:
    """Return the best gain divided by `weight_sum`, and the largest rank that goes left.

    If the left residuals sum to s, and the sides have weights l and r, that gain is s² / (l r).
    Nothing is sorted: rows are accumulated in a histogram of `ranks`, whose occupied bins are
    scanned.
    """
    min_rank = ranks[0]
    max_rank = ranks[0]
    for i in range(row_count):
        min_rank = min(min_rank, ranks[i])
        max_rank = max(max_rank, ranks[i])
    word_count = min(row_count // 16 + 1, _MAX_WORDS)
    shift = 0
    while (max_rank - min_rank) >> shift >= BITS_PER_WORD * word_count:
        shift += 1

    histogram = workspace.histogram
    occupied_bins = workspace.occupied_bins
    for i in range(row_count):
        # An unsigned index skips Numba's check for a negative one.
        bin_index = np.uint64((ranks[i] - min_rank) >> shift)
        histogram[bin_index, 0] += workspace.residuals[i]
        histogram[bin_index, 1] += workspace.weights[i]
        occupied_bins[bin_index >> np.uint64(6)] |= np.uint64(1) << (bin_index & np.uint64(63))

    best_gain = 0.0
    best_bin = np.int64(0)
    left_sum = 0.0
    left_weight = 0.0
    for word in range(word_count):
        bits = occupied_bins[word]
        occupied_bins[word] = 0
        while bits:
            bin_index = np.uint64(BITS_PER_WORD * word) + trailing_zeros(bits)
            bits &= bits - np.uint64(1)
            left_sum += histogram[bin_index, 0]
            left_weight += histogram[bin_index, 1]
            histogram[bin_index, 0] = 0
            histogram[bin_index, 1] = 0
            weight_product = left_weight * (weight_sum - left_weight)
            gain = left_sum * left_sum / weight_product if left_weight < weight_sum else 0.0
            is_better = gain > best_gain * (1 + _TIE_TOLERANCE)
            best_gain = gain if is_better else best_gain
            best_bin = np.int64(bin_index) if is_better else best_bin
    return best_gain, min_rank + ((best_bin + 1) << shift) - 1


@jit_helper
def _get_feature_value(
    data: ForestTrainingData, level_scores: np.ndarray, row: int, feature: int
) -> float:
    """Return the numeric value of `feature` in `row` or, for a factor, its level's score."""
    column_count = data.x.shape[1]
    if feature < column_count:
        return data.x[row, feature]
    factor_index = feature - column_count
    return level_scores[factor_index, int(data.x[row, data.factor_columns[factor_index]])]


@jit_helper
def _choose_threshold(lower: float, upper: float, is_numeric: bool) -> float:
    """Return the midpoint, rounded for a numeric column, whose values exact midpoints disclose.

    A small margin is added, so that a value on the threshold goes left however it was rounded.
    """
    threshold = lower + (upper - lower) * (0.5 + 1e-9)
    if is_numeric:
        unit = 10.0 ** _get_decimal_exponent((upper - lower) / _MIN_UNITS_IN_INTERVAL)
        threshold = (np.floor(threshold / unit + 0.5) + 1e-7) * unit
    return threshold if lower <= threshold < upper else lower


@jit_kernel
def grow_trees(
    data: ForestTrainingData,
    workspace: ForestWorkspace,
    output: ForestOutput,
    bootstrap_counts: np.ndarray,
    level_scores: np.ndarray,
    level_ranks: np.ndarray,
    seeds: np.ndarray,
) -> int:
    """Fill `output` with one tree per row of `bootstrap_counts`, and return the number of nodes.

    `level_scores` and `level_ranks` have the shape trees x factors x levels.
    """
    total_row_count, column_count = data.x.shape
    ranks = workspace.ranks
    sample_rows = workspace.sample_rows
    column_order = workspace.column_order
    stack = workspace.stack
    node_count = 0
    for tree in range(len(bootstrap_counts)):
        # Collect the tree's sample, and push its root.
        rng_state = seeds[tree]
        draw_counts = bootstrap_counts[tree]
        row_count = 0
        for row in range(total_row_count):
            sample_rows[row_count] = row
            row_count += draw_counts[row] > 0
            for factor_index in range(len(data.factor_columns)):
                factor_column = data.factor_columns[factor_index]
                level = int(data.x[row, factor_column])
                ranks[row, factor_column] = level_ranks[tree, factor_index, level]
        for column in range(column_count):
            column_order[column] = column
        output.roots[tree] = node_count
        stack[0, 0] = node_count
        stack[0, 1] = 0
        stack[0, 2] = row_count
        stack[0, 3] = 0
        node_count += 1
        stack_size = 1

        while stack_size:
            # Pop a node, compute its mean, and apply the stopping rules.
            stack_size -= 1
            node = stack[stack_size, 0]
            start = stack[stack_size, 1]
            row_count = stack[stack_size, 2]
            depth = stack[stack_size, 3]
            rows = sample_rows[start : start + row_count]
            weight_sum = 0.0
            y_sum = 0.0
            is_y_varying = False
            for i in range(row_count):
                workspace.weights[i] = draw_counts[rows[i]]
                workspace.residuals[i] = data.y[rows[i]]
                weight_sum += workspace.weights[i]
                y_sum += workspace.weights[i] * workspace.residuals[i]
                is_y_varying |= workspace.residuals[i] != workspace.residuals[0]
            mean = y_sum / weight_sum
            output.value[node] = mean
            output.feature[node] = 0
            output.threshold[node] = np.inf
            output.child[node] = node
            if not is_y_varying or weight_sum <= data.node_size or depth >= data.max_depth:
                continue

            # Sample the candidate columns by a partial Fisher-Yates shuffle.
            for candidate in range(data.max_features):
                rng_state = rng_state * np.uint64(_LCG_MULTIPLIER) + np.uint64(_LCG_INCREMENT)
                random_bits = np.int64(rng_state >> np.uint64(33))
                swap_index = candidate + (random_bits * (column_count - candidate) >> 31)
                swapped_column = column_order[swap_index]
                column_order[swap_index] = column_order[candidate]
                column_order[candidate] = swapped_column

            # Find the best split over the candidates.
            flat_ranks = workspace.candidate_ranks[: data.max_features * row_count]
            candidate_ranks = flat_ranks.reshape(data.max_features, row_count)
            for i in range(row_count):
                workspace.residuals[i] = workspace.weights[i] * (workspace.residuals[i] - mean)
                for candidate in range(data.max_features):
                    candidate_ranks[candidate, i] = ranks[rows[i], column_order[candidate]]
            best_gain = 0.0
            best_candidate = 0
            best_split_rank = np.int64(0)
            for candidate in range(data.max_features):
                gain, split_rank = _find_best_split(
                    candidate_ranks[candidate], row_count, weight_sum, workspace
                )
                if gain > best_gain * (1 + _TIE_TOLERANCE):
                    best_gain = gain
                    best_candidate = candidate
                    best_split_rank = split_rank
            if not best_gain:
                continue

            # Partition the rows, and find the nearest row to the split on each side. A key has a
            # row's rank in its high 32 bits, and its index in the low 32 bits.
            left_count = 0
            right_count = 0
            max_left_key = 0
            min_right_key = 2**62
            for i in range(row_count):
                row = rows[i]
                rank = candidate_ranks[best_candidate, i]
                rows[left_count] = row
                workspace.partition_buffer[right_count] = row
                goes_right = rank > best_split_rank
                key = int(rank) * 2**32 + int(row)
                left_count += not goes_right
                right_count += goes_right
                max_left_key = max(max_left_key, 0 if goes_right else key)
                min_right_key = min(min_right_key, key if goes_right else min_right_key)
            for i in range(right_count):
                rows[left_count + i] = workspace.partition_buffer[i]

            # Store the split, and push the children.
            feature = data.feature_indices[column_order[best_candidate]]
            lower = _get_feature_value(data, level_scores[tree], max_left_key & 0xFFFFFFFF, feature)
            upper = _get_feature_value(
                data, level_scores[tree], min_right_key & 0xFFFFFFFF, feature
            )
            output.feature[node] = feature
            output.threshold[node] = _choose_threshold(lower, upper, feature < column_count)
            output.child[node] = node_count
            output.gains[column_order[best_candidate]] += best_gain * weight_sum
            for side in range(2):
                stack[stack_size, 0] = node_count
                stack[stack_size, 1] = start + side * left_count
                stack[stack_size, 2] = right_count if side else left_count
                stack[stack_size, 3] = depth + 1
                node_count += 1
                stack_size += 1

        # Predict the out-of-bag rows.
        for row in range(total_row_count):
            if not draw_counts[row]:
                node = output.roots[tree]
                while output.child[node] != node:
                    value = _get_feature_value(data, level_scores[tree], row, output.feature[node])
                    node = output.child[node] + (value > output.threshold[node])
                output.oob_sums[row] += output.value[node]
    return node_count
