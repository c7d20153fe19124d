"""Numba kernels for CART: exact split search on presorted rows, and weakest-link pruning.

`cart` describes the algorithm and allocates the arrays.
"""

import numpy as np

from ...scoring.rounding import get_decimal_exponent
from ..jit import jit_helper, jit_kernel
from .cart_arrays import TreeNodes, TreeTrainingData, TreeWorkspace

# Gains within this relative difference are tied, and the first is taken. A judgement of rounding.
_TIE_TOLERANCE = 1e-10
# The columns of `TreeWorkspace.level_statistics`.
_RESIDUAL_SUM = 0
_WEIGHT_SUM = 1
_ROW_COUNT = 2
_MEAN = 3

_get_decimal_exponent = jit_helper(get_decimal_exponent)


@jit_helper
def _find_numeric_split(
    data: TreeTrainingData,
    workspace: TreeWorkspace,
    rows: np.ndarray,
    column: int,
    weight_sum: float,
) -> tuple[float, int]:
    """Return the best gain divided by `weight_sum`, and how many of the sorted `rows` go left.

    If the left residuals sum to s, and the sides have weights l and r, that gain is s² / (l r).
    """
    values = data.columns[column]
    residuals = workspace.residuals
    weights = data.weights
    best_gain = 0.0
    best_left_count = 0
    left_sum = 0.0
    left_weight = 0.0
    value = values[rows[0]]
    for i in range(1, len(rows) - data.min_leaf + 1):
        left_sum += residuals[rows[i - 1]]
        left_weight += weights[rows[i - 1]]
        previous_value = value
        value = values[rows[i]]
        right_weight = max(weight_sum - left_weight, 1e-15 * weight_sum)
        gain = left_sum * left_sum / (left_weight * right_weight)
        # `&` and conditional expressions avoid unpredictable branches.
        is_valid = (value > previous_value) & (i >= data.min_leaf)
        is_better = (gain > best_gain * (1 + _TIE_TOLERANCE)) & is_valid
        best_gain = gain if is_better else best_gain
        best_left_count = i if is_better else best_left_count
    return best_gain, best_left_count


@jit_helper
def _find_factor_split(
    data: TreeTrainingData,
    workspace: TreeWorkspace,
    rows: np.ndarray,
    column: int,
    weight_sum: float,
) -> tuple[float, int]:
    """Return the same as `_find_numeric_split`, for levels sorted by mean residual.

    The split is written to `workspace.level_sides`.
    """
    statistics = workspace.level_statistics
    sorted_levels = workspace.sorted_levels
    code_count = data.level_counts[column] + 1
    for level in range(code_count):
        statistics[level, _RESIDUAL_SUM] = 0
        statistics[level, _WEIGHT_SUM] = 0
        statistics[level, _ROW_COUNT] = 0
    for row in rows:
        level = int(data.columns[column, row])
        statistics[level, _RESIDUAL_SUM] += workspace.residuals[row]
        statistics[level, _WEIGHT_SUM] += data.weights[row]
        statistics[level, _ROW_COUNT] += 1

    observed_count = 0
    for level in range(code_count):  # insertion sort of the levels that have rows
        if statistics[level, _ROW_COUNT]:
            position = observed_count
            mean = statistics[level, _RESIDUAL_SUM] / statistics[level, _WEIGHT_SUM]
            while position and statistics[sorted_levels[position - 1], _MEAN] > mean:
                sorted_levels[position] = sorted_levels[position - 1]
                position -= 1
            sorted_levels[position] = level
            statistics[level, _MEAN] = mean
            observed_count += 1

    best_gain = 0.0
    best_left_count = 0
    best_position = 0
    is_right_heavier = False
    left_sum = 0.0
    left_weight = 0.0
    left_count = 0
    for position in range(observed_count):
        level = sorted_levels[position]
        left_sum += statistics[level, _RESIDUAL_SUM]
        left_weight += statistics[level, _WEIGHT_SUM]
        left_count += int(statistics[level, _ROW_COUNT])
        right_weight = max(weight_sum - left_weight, 1e-15 * weight_sum)
        gain = left_sum * left_sum / (left_weight * right_weight)
        is_valid = data.min_leaf <= left_count <= len(rows) - data.min_leaf
        if is_valid and gain > best_gain * (1 + _TIE_TOLERANCE):
            best_gain = gain
            best_left_count = left_count
            best_position = position
            is_right_heavier = left_weight < weight_sum / 2
    for level in range(code_count):
        workspace.level_sides[level] = 2 + is_right_heavier
    for position in range(observed_count):
        workspace.level_sides[sorted_levels[position]] = position > best_position
    return best_gain, best_left_count


@jit_helper
def _should_go_right(data: TreeTrainingData, nodes: TreeNodes, node: int, row: int) -> bool:
    """Return whether the split at `node` sends `row` to the right child."""
    value = data.columns[nodes.feature[node], row]
    if data.level_counts[nodes.feature[node]]:
        return nodes.sides[node, int(value)] % 2 == 1
    return value > nodes.threshold[node]


@jit_helper
def _compute_strengths(nodes: TreeNodes, node_count: int, stack: np.ndarray) -> None:
    """Set each split's strength: the cost at which weakest-link pruning removes it.

    Bottom-up, a weak split is merged with its stronger descendants, and they are pruned together
    at their mean gain. Top-down, each strength is then limited to that of the parent.
    """
    for root in range(node_count - 1, -1, -1):
        strength = -1.0
        # Start with the split alone, and then include the descendants that are at least as strong.
        mean_gain = np.inf
        while nodes.child[root]:
            stack[0] = root
            stack_size = 1
            leaf_deviance = 0.0
            split_count = 0
            while stack_size:
                stack_size -= 1
                node = stack[stack_size]
                if node == root or (nodes.child[node] and nodes.strength[node] >= mean_gain):
                    stack[stack_size] = nodes.child[node]
                    stack[stack_size + 1] = nodes.child[node] + 1
                    stack_size += 2
                    split_count += 1
                else:
                    leaf_deviance += nodes.deviance[node]
            mean_gain = (nodes.deviance[root] - leaf_deviance) / nodes.deviance[0] / split_count
            if mean_gain <= strength:
                break
            strength = mean_gain
        nodes.strength[root] = max(strength, 0.0)
    for node in range(1, node_count):
        nodes.strength[node] = min(nodes.strength[node], nodes.strength[nodes.parent[node]])


@jit_kernel
def grow_tree(
    data: TreeTrainingData,
    workspace: TreeWorkspace,
    nodes: TreeNodes,
    train_mask: np.ndarray,
    validation_mask: np.ndarray,
    cp: float,
) -> int:
    """Fill `nodes` with a tree on the rows in `train_mask`, and return the number of nodes."""
    node_rows = workspace.node_rows
    row_count = 0
    for order_index in range(len(node_rows)):
        row_count = 0
        for row in data.row_orders[order_index]:
            node_rows[order_index, row_count] = row
            row_count += train_mask[row]
    workspace.node_starts[0] = 0
    nodes.rows[0] = row_count
    nodes.depth[0] = 0
    nodes.parent[0] = -1
    min_deviance = 0.0
    node = -1
    node_count = 1
    while node + 1 < node_count:
        # Compute the node's statistics, and apply the stopping rules.
        node += 1
        start = workspace.node_starts[node]
        row_count = nodes.rows[node]
        rows = node_rows[0, start : start + row_count]
        weight_sum = 0.0
        y_sum = 0.0
        for row in rows:
            weight_sum += data.weights[row]
            y_sum += data.weights[row] * data.y[row]
        mean = y_sum / weight_sum
        deviance = 0.0
        for row in rows:
            workspace.residuals[row] = data.weights[row] * (data.y[row] - mean)
            deviance += workspace.residuals[row] * (data.y[row] - mean)
        nodes.value[node] = mean
        nodes.deviance[node] = deviance
        nodes.child[node] = 0
        nodes.losses[node, 0] = 0
        nodes.losses[node, 1] = 0
        if node == 0:  # no split below a node can gain more than the node's deviance
            min_deviance = max(cp * deviance, 1e-24 * (deviance + weight_sum * mean**2))
        is_at_limit = row_count < data.min_split or nodes.depth[node] >= data.max_depth
        if deviance <= min_deviance or is_at_limit:
            continue

        # Find the best split over all columns.
        best_gain = _TIE_TOLERANCE * deviance / weight_sum
        best_left_count = 0
        for column in range(len(data.level_counts)):
            rows = node_rows[data.order_indices[column], start : start + row_count]
            if data.level_counts[column]:
                gain, left_count = _find_factor_split(data, workspace, rows, column, weight_sum)
            else:
                gain, left_count = _find_numeric_split(data, workspace, rows, column, weight_sum)
            if gain > best_gain * (1 + _TIE_TOLERANCE):
                best_gain = gain
                best_left_count = left_count
                nodes.feature[node] = column
                for level in range(data.level_counts[column] + 1):
                    nodes.sides[node, level] = workspace.level_sides[level]
                # rpart splits at the midpoint, and sends a value equal to it right. This threshold
                # is slightly lower, so that rounding does not decide that. The margin is a power
                # of ten: one in proportion to upper - lower would disclose both values.
                lower = data.columns[column, rows[left_count - 1]]
                upper = data.columns[column, rows[left_count]]
                margin = 1e-8 * 10.0 ** _get_decimal_exponent(upper - lower)
                threshold = lower + (upper - lower) / 2 - margin
                nodes.threshold[node] = threshold if threshold < upper else lower
        if not best_left_count:
            continue

        # Partition every row order stably and without branches, and append the children.
        for row in node_rows[0, start : start + row_count]:
            workspace.goes_right[row] = _should_go_right(data, nodes, node, row)
        for order_index in range(len(node_rows)):
            rows = node_rows[order_index, start : start + row_count]
            left_end = 0
            right_end = 0
            for row in rows:
                rows[left_end] = row
                workspace.partition_buffer[right_end] = row
                goes_right = workspace.goes_right[row]
                left_end += 1 - goes_right
                right_end += goes_right
            for i in range(right_end):
                rows[left_end + i] = workspace.partition_buffer[i]
        nodes.child[node] = node_count
        for side in range(2):
            workspace.node_starts[node_count] = start + side * best_left_count
            nodes.rows[node_count] = row_count - best_left_count if side else best_left_count
            nodes.parent[node_count] = node
            nodes.depth[node_count] = nodes.depth[node] + 1
            node_count += 1

    _compute_strengths(nodes, node_count, workspace.node_starts)

    # Add each validation row's loss to every node on its path.
    for row in range(len(validation_mask)):
        if not validation_mask[row]:
            continue
        node = 0
        while True:
            loss = data.weights[row] * (data.y[row] - nodes.value[node]) ** 2
            nodes.losses[node, 0] += loss
            nodes.losses[node, 1] += loss * loss
            if not nodes.child[node]:
                break
            node = nodes.child[node] + _should_go_right(data, nodes, node, row)
    return node_count
