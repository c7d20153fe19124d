"""A forest's trees against exhaustive search on their bootstrap samples."""

import itertools

import numpy as np
from helpers import assert_allclose
from solver_helpers import compute_split_rss, make_regression_data, parametrize_seed

from regtrack.solvers.trees.forest import ForestBuilder, concatenate_forests


@parametrize_seed
def test_a_stump_takes_the_optimal_split_of_its_bootstrap_sample(seed):
    x, y, _ = make_regression_data(seed)
    builder = ForestBuilder(x, y, None, [0] * 6, max_features=6, node_size=1, max_depth=1)
    batch = builder.grow(1, np.random.default_rng(seed))
    draw_counts = np.bincount(np.random.default_rng(seed).choice(60, 60), minlength=60)
    assert np.array_equal(batch.oob_counts, draw_counts == 0)
    is_sampled = draw_counts > 0
    predictions = batch.trees.predict_mean(x)
    splits = [column > value for column in x[is_sampled].T for value in np.sort(column)[:-1]]
    min_rss = min(
        compute_split_rss(y[is_sampled], draw_counts[is_sampled], goes_right)
        for goes_right in splits
    )
    assert_allclose(draw_counts @ (y - predictions) ** 2, min_rss)
    assert_allclose(batch.oob_sums, np.where(is_sampled, 0, predictions))


@parametrize_seed
def test_a_tree_sorts_factor_levels_by_their_means_in_its_bootstrap_sample(seed):
    _, y, weights = make_regression_data(seed)
    codes = np.arange(60) % 5
    builder = ForestBuilder(
        codes[:, None] * 1.0, y, weights, [6], max_features=1, node_size=1, max_depth=1
    )
    trees = builder.grow(4, np.random.default_rng(seed)).trees
    samples = np.random.default_rng(seed).choice(60, (4, 60), p=weights / weights.sum())
    predictions = trees.value[trees.find_leaves(builder.x)]
    level_subsets = [subset for size in (1, 2) for subset in itertools.combinations(range(5), size)]
    for rows, [scores], predicted in zip(samples, trees.level_scores, predictions, strict=True):
        means = [y[rows][codes[rows] == level].mean() for level in range(5)]
        # The last two scores are for a level that no row has, and for unseen levels.
        assert_allclose(scores, [*means, y[rows].mean(), y[rows].mean()])
        min_rss = min(
            compute_split_rss(y[rows], np.ones(60), np.isin(codes[rows], subset))
            for subset in level_subsets
        )
        assert_allclose(np.sum((y - predicted)[rows] ** 2), min_rss)


@parametrize_seed
def test_fully_grown_trees_interpolate_their_samples_and_can_be_concatenated(seed):
    x, y, _ = make_regression_data(seed)
    x[:, 0] = np.arange(60) % 5
    builder = ForestBuilder(
        x, y, None, [5, 0, 0, 0, 0, 0], max_features=2, node_size=1, max_depth=None
    )
    first_batch = builder.grow(3, np.random.default_rng(seed))
    second_batch = builder.grow(3, np.random.default_rng(seed + 1))
    samples = np.random.default_rng(seed).choice(60, (3, 60))
    predictions = first_batch.trees.value[first_batch.trees.find_leaves(x)]
    assert_allclose(np.take_along_axis(predictions, samples, axis=1), y[samples])
    assert_allclose(first_batch.gains.sum(), 60 * y[samples].var(axis=1).sum())
    expected = (first_batch.trees.predict_mean(x) + second_batch.trees.predict_mean(x)) / 2
    forest = concatenate_forests([first_batch.trees, second_batch.trees])
    assert_allclose(forest.predict_mean(x), expected)


def test_deeper_splits_have_a_finer_resolution_than_the_root_histogram():
    x = np.random.default_rng(0).random((20_000, 1))
    y = (x[:, 0] > 0.31415) * 1.0
    builder = ForestBuilder(x, y, None, [0], max_features=1, node_size=1, max_depth=None)
    batch = builder.grow(1, np.random.default_rng(0))
    is_sampled = batch.oob_counts == 0
    assert np.array_equal(batch.trees.predict_mean(x)[is_sampled], y[is_sampled])
    assert len(batch.trees.child) < 12
