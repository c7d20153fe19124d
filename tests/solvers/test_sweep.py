"""The moves that `Sweep` evaluates, against refitting."""

import numpy as np
from helpers import assert_allclose
from solver_helpers import compute_rss, make_regression_data, parametrize_seed

from regtrack.solvers.stepwise.sweep import Sweep


def compute_rank(x):
    return np.linalg.matrix_rank(x) if x.size else 0


def assert_moves_match_refits(sweep, x, y, column_terms, is_in_model):
    """Fit the terms where `is_in_model` is true, and check every drop and addition from there."""
    terms = np.arange(len(is_in_model))
    column_mask = np.isin(column_terms, terms[is_in_model])
    sweep.set_columns(column_mask)
    rank = compute_rank(x[:, column_mask[:-1]])
    assert sweep.rank == rank
    for evaluate_moves, move_terms in (
        (sweep.evaluate_drops, terms[is_in_model]),
        (sweep.evaluate_additions, terms[~is_in_model]),
    ):
        results = evaluate_moves(column_terms, move_terms)
        for term, df, rss in zip(move_terms, *results, strict=True):
            new_x = x[:, (column_mask ^ (column_terms == term))[:-1]]
            assert_allclose(rss, compute_rss(new_x, y))
            assert df == abs(compute_rank(new_x) - rank)


@parametrize_seed
def test_every_move_matches_a_refit(seed):
    x, y, _ = make_regression_data(seed, column_count=9)
    x[:, 4] = x[:, 0] + x[:, 1]
    column_terms = np.array([0, 1, 1, 2, 3, 4, 4, 4, 5, -1])
    sweep = Sweep(np.column_stack([x, y]))
    for is_in_model in np.random.default_rng(seed).random((6, 6)) < 0.6:
        assert_moves_match_refits(sweep, x, y, column_terms, is_in_model)


@parametrize_seed
def test_an_aliased_column_becomes_estimable_when_a_term_is_dropped(seed):
    x, y, _ = make_regression_data(seed, column_count=11)
    x[:, 4] = x[:, 0] + x[:, 1]
    x[:, 7] = x[:, 5] - x[:, 6]
    column_terms = np.array([0, 1, 1, 2, 3, 4, 4, 4, 5, 5, 6, -1])
    sweep = Sweep(np.column_stack([x, y]))
    for excluded_terms, expected_aliased in (([], [4, 7]), ([1], [7]), ([], [1, 7]), ([3, 4], [])):
        assert_moves_match_refits(sweep, x, y, column_terms, ~np.isin(range(7), excluded_terms))
        assert sweep.aliased_columns.tolist() == expected_aliased
