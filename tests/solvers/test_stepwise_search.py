"""The stepwise search against brute-force information criteria and R's rules for moves."""

import itertools

import numpy as np
import pytest
from helpers import assert_allclose
from solver_helpers import compute_rss, make_regression_data, parametrize_seed

from regtrack.errors import DataError
from regtrack.solvers.stepwise.search import LeastSquaresSearch, Scope, run_search


def search_columns(
    x, y, initial_terms, direction="both", criterion="aic", required_terms=(), term_variables=None
):
    """Run a search with an intercept, in which each column of `x` is a term."""
    term_count = x.shape[1]
    column_terms = np.array([-1, *range(term_count), -1])
    scope = Scope(
        term_variables=np.eye(term_count, dtype=bool) if term_variables is None else term_variables,
        initial_terms=list(initial_terms),
        required_terms=list(required_terms),
        has_intercept=True,
        assign_columns=lambda _: column_terms,
        has_variable_coding=False,
    )
    factor = np.column_stack([np.ones(len(y)), x, y])
    return run_search(LeastSquaresSearch(factor, len(y), scope, criterion), direction, 100)


def make_variable_coding_scope(initial_terms, assign_columns):
    """Return a scope of two main effects without an intercept, coded by `assign_columns`."""
    return Scope(
        term_variables=np.eye(2, dtype=bool),
        initial_terms=initial_terms,
        required_terms=[],
        has_intercept=False,
        assign_columns=assign_columns,
        has_variable_coding=True,
    )


@parametrize_seed
@pytest.mark.parametrize("criterion", ["aic", "bic", "aicc"])
def test_the_search_ends_at_a_local_minimum(seed, criterion):
    x, y, _ = make_regression_data(seed)
    steps, _ = search_columns(x, y, range(6), criterion=criterion)

    def compute_score(terms):
        rank = len(terms) + 1
        correction = 2 * (rank + 1) * (rank + 2) / (60 - rank - 2)
        penalties = {"aic": 2 * rank, "bic": np.log(60) * rank, "aicc": 2 * rank + correction}
        rss = compute_rss(np.column_stack([np.ones(60), x[:, list(terms)]]), y)
        return 60 * np.log(rss / 60) + penalties[criterion]

    assert_allclose([step.score for step in steps], [compute_score(step.model) for step in steps])
    assert all(compute_score(set(steps[-1].model) ^ {term}) > steps[-1].score for term in range(6))


@pytest.mark.parametrize(
    ("direction", "initial_terms"),
    [("forward", [2]), ("backward", range(7)), ("both", [0, 1, 2, 5])],
)
def test_the_candidates_are_the_moves_that_respect_marginality_and_scope(direction, initial_terms):
    x, main_effect_y, _ = make_regression_data(0, column_count=3)
    terms = [set(term) for degree in (1, 2, 3) for term in itertools.combinations(range(3), degree)]
    term_variables = np.array([[variable in term for variable in range(3)] for term in terms])
    products = np.column_stack([x[:, mask].prod(axis=1) for mask in term_variables])
    y = 5 * products[:, 3] + main_effect_y - x @ [2, -1, 0.5]
    steps, candidates = search_columns(
        products, y, initial_terms, direction, required_terms=[2], term_variables=term_variables
    )
    assert len(steps) > 2 and 3 in steps[-1].model
    for step, moves in zip(steps, candidates, strict=True):
        included = set(step.model)
        excluded = set(range(7)) - included
        drops = {i for i in included - {2} if not any(terms[i] < terms[j] for j in included)}
        additions = {i for i in excluded if not any(terms[j] < terms[i] for j in excluded)}
        assert set(moves.term[moves.sign < 0]) == (set() if direction == "forward" else drops)
        assert set(moves.term[moves.sign > 0]) == (set() if direction == "backward" else additions)


def test_the_last_term_that_adds_no_rank_is_dropped_first():
    x, y, _ = make_regression_data(0)
    x[:, 2] = x[:, 0] + x[:, 1]
    steps, _ = search_columns(x, y, range(6))
    assert (steps[1].sign, steps[1].term, steps[1].df) == (-1, 2, 0)


def test_additions_are_evaluated_in_the_coding_of_the_model_with_all_of_them():
    """In `y ~ 0 + f + g`, f has a column for every level, and g has one fewer. Alone, g has all."""
    _, noise, _ = make_regression_data(0)
    f_indicators = np.eye(2)[np.arange(60) % 2]
    g_indicators = np.eye(2)[np.arange(60) // 30]
    y = noise + 10 * g_indicators[:, 1]
    factor = np.column_stack([np.ones(60), f_indicators, g_indicators, y])

    def assign_columns(model):
        return np.array([-1, 0, 0, -1 if 0 in model else 1, 1, -1])

    scope = make_variable_coding_scope([], assign_columns)
    _, candidates = run_search(LeastSquaresSearch(factor, 60, scope, "aic"), "forward", 100)
    expected_rss = [y @ y, compute_rss(f_indicators, y), compute_rss(g_indicators[:, 1:], y)]
    assert_allclose(candidates[0].rss, expected_rss)
    assert candidates[0].df.tolist() == [0, 2, 1]


def test_a_drop_is_rejected_if_recoding_increases_the_score():
    x, y, _ = make_regression_data(0)

    def assign_columns(model):
        """Term 1 explains nothing, but without it term 0 is coded with two more columns."""
        return np.array([-1, 0, 0, 0, *([1, -1] if 1 in model else [0, 0]), -1, -1])

    scope = make_variable_coding_scope([0, 1], assign_columns)
    factor = np.column_stack([np.ones(60), x, y])
    steps, [moves] = run_search(LeastSquaresSearch(factor, 60, scope, "bic"), "backward", 100)
    assert moves.term[moves.score.argmin()] == 1
    assert [step.model for step in steps] == [[0, 1]]


def test_the_search_always_leaves_a_residual_degree_of_freedom():
    x, y, _ = make_regression_data(0, row_count=6, column_count=20)
    steps, _ = search_columns(x, y, [], "forward")
    assert steps[-1].rank == 5
    with pytest.raises(DataError, match="from 21 columns on 6 rows"):
        search_columns(x, y, range(20))
