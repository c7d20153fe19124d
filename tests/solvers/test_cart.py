"""CART's splits and pruning against exhaustive search."""

import itertools

import numpy as np
import pytest
from helpers import assert_allclose
from solver_helpers import compute_split_rss, make_regression_data, parametrize_seed

from regtrack.solvers.trees.cart import TreeBuilder


def grow_stump(x, y, weights, level_counts, min_leaf=1):
    builder = TreeBuilder(x, y, weights, level_counts, min_split=2, min_leaf=min_leaf, max_depth=1)
    return builder.grow(0)


@parametrize_seed
def test_the_root_split_is_optimal(seed):
    x, y, weights = make_regression_data(seed, column_count=3)
    codes = np.arange(60) % 5
    y = y + 3 * seed * np.isin(codes, [1, 3])
    nodes = grow_stump(np.column_stack([x, codes]), y, weights, [0, 0, 0, 5])
    splits = [column > value for column in x.T for value in np.sort(column)[:-1]]
    level_subsets = [subset for size in (1, 2) for subset in itertools.combinations(range(5), size)]
    splits += [np.isin(codes, subset) for subset in level_subsets]
    min_rss = min(compute_split_rss(y, weights, goes_right) for goes_right in splits)
    assert_allclose(nodes.deviance[1:].sum(), min_rss)


@pytest.mark.parametrize("heavier_level", [0, 2])
def test_an_unseen_level_goes_to_the_side_with_more_weight(heavier_level):
    codes = np.tile([0.0, 2.0], 5)
    weights = np.where(codes == heavier_level, 2.0, 1.0)
    nodes = grow_stump(codes[:, None], codes, weights, [3])
    unseen_side = 2 + heavier_level / 2
    assert nodes.sides[0].tolist() == [0, unseen_side, 1, unseen_side]


@pytest.mark.parametrize("level_count", [0, 2], ids=["numeric", "factor"])
def test_no_leaf_is_smaller_than_min_leaf(level_count):
    x = (np.arange(10.0) < 3)[:, None] * 1.0
    for min_leaf, expected_sizes in ((3, [7, 3]), (4, [])):
        nodes = grow_stump(x, x[:, 0], None, [level_count], min_leaf)
        assert nodes.rows[1:].tolist() == expected_sizes


@parametrize_seed
def test_pruning_returns_the_minimum_cost_subtree_and_its_validation_loss(seed):
    x, y, _ = make_regression_data(seed)
    is_validation = np.arange(60) % 6 == 0
    cp_values = np.array([0.1, 0.03, 0.01, 0.001])
    builder = TreeBuilder(x, y, None, [0] * 6, min_split=2, min_leaf=2, max_depth=30)
    nodes = builder.grow(0, ~is_validation)

    def compute_min_cost(node, leaf_cost):
        cost_as_leaf = nodes.deviance[node] + leaf_cost
        left = nodes.child[node]
        if not left:
            return cost_as_leaf
        cost_as_split = compute_min_cost(left, leaf_cost) + compute_min_cost(left + 1, leaf_cost)
        return min(cost_as_leaf, cost_as_split)

    losses = nodes.sum_over_leaves(nodes.losses, cp_values)
    for cp, (loss, _) in zip(cp_values, losses, strict=True):
        pruned = nodes.prune(cp)
        leaf_cost = cp * nodes.deviance[0]
        cost = (pruned.deviance + leaf_cost)[pruned.child == 0].sum()
        assert_allclose(cost, compute_min_cost(0, leaf_cost))
        predictions = pruned.to_predictor([0] * 6).predict_mean(x[is_validation])
        assert_allclose(loss, np.sum((y[is_validation] - predictions) ** 2))
