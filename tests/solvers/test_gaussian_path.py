"""`GaussianProblem` and `ActiveSet` against the elastic net's KKT conditions."""

import numpy as np
import pytest
from helpers import assert_allclose
from solver_helpers import make_regression_data, parametrize_seed

from regtrack.solvers.elastic_net.active_set import ActiveSet
from regtrack.solvers.elastic_net.gaussian import GaussianProblem
from regtrack.solvers.linear.gram_factor import GramFactor


def make_problem(x, y, l1_ratio):
    gram_factor = GramFactor.from_matrix(np.column_stack([x, y]))
    return GaussianProblem(gram_factor, l1_ratio, intercept=True)


def assert_kkt_conditions(gradient, beta, l1, l2):
    """Assert the necessary and sufficient conditions for the elastic net's minimum."""
    is_active = beta != 0
    expected_gradient = l1 * np.sign(beta[is_active]) + l2 * beta[is_active]
    assert_allclose(gradient[is_active], expected_gradient, atol=1e-8)
    assert (np.abs(gradient[~is_active]) <= l1 + 1e-8).all()


def assert_path_is_optimal(x, y, l1_ratio, lambdas, path):
    standardized = (x - x.mean(axis=0)) / x.std(axis=0)
    for penalty, (intercept, *slopes) in zip(lambdas / y.std(), path, strict=True):
        residual = (y - intercept - x @ slopes) / y.std()
        gradient = standardized.T @ residual / len(y)
        beta = slopes * x.std(axis=0) / y.std()
        assert_allclose(residual.mean(), 0)
        assert_kkt_conditions(gradient, beta, penalty * l1_ratio, penalty * (1 - l1_ratio))


@parametrize_seed
@pytest.mark.parametrize("l1_ratio", [0, 0.3, 1])
@pytest.mark.parametrize("column_count", [8, 400])
def test_the_path_satisfies_the_kkt_conditions(seed, l1_ratio, column_count):
    x, y, _ = make_regression_data(seed, 40, column_count)
    problem = make_problem(x, y, l1_ratio)
    lambdas = problem.build_grid()
    assert_path_is_optimal(x, y, l1_ratio, lambdas, problem.solve_path(lambdas))


@parametrize_seed
def test_a_wide_path_activates_columns_outside_its_working_set(seed):
    x, y, _ = make_regression_data(seed, 15, 600)
    problem = make_problem(x, y, 0.005)
    lambdas = problem.build_grid()[::33]
    path = problem.solve_path(lambdas)
    # One batch of penalties activates more columns than its initial working set has.
    assert np.count_nonzero(path[-1, 1:]) > 200
    assert_path_is_optimal(x, y, 0.005, lambdas, path)


@pytest.mark.parametrize("l2", [1e-6, 0.5], ids=["direct", "woodbury"])
def test_an_active_set_may_have_many_more_columns_than_rows(l2):
    x, y, _ = make_regression_data(0, 5, 40)
    x = x / np.linalg.norm(x, axis=0)
    y = y / np.linalg.norm(y)
    l1_penalties = l2 * np.array([0.1, 0.01, 0.001])
    solver = ActiveSet(x.T @ x, y @ x, np.zeros(40), x.T)
    betas = list(solver.solve_path(l1_penalties, np.full(3, l2)))
    assert np.count_nonzero(betas[-1]) > 2 * 5
    for l1, beta in zip(l1_penalties, betas, strict=True):
        assert_kkt_conditions(x.T @ (y - x @ beta) / l2, beta, l1 / l2, 1)


@parametrize_seed
def test_the_lasso_converges_on_dependent_columns_from_wrong_initial_signs(seed):
    x, y, _ = make_regression_data(seed)
    x[:, 3] = x[:, 0]
    x[:, 4] = x[:, 0] - x[:, 1]
    l1_penalties = np.geomspace(100, 0.01, 30)
    betas = ActiveSet(x.T @ x, y @ x, -np.ones(6), x.T).solve_path(l1_penalties, np.zeros(30))
    for l1, beta in zip(l1_penalties, betas, strict=True):
        assert_kkt_conditions(x.T @ (y - x @ beta), beta, l1, 0)


def test_early_stopping_ends_the_path_at_the_first_negligible_r2_gain():
    x, y, _ = make_regression_data(0)
    problem = make_problem(x, y, 1)
    lambdas = problem.build_grid()
    full_path = problem.solve_path(lambdas)
    r2 = 1 - np.mean((y - full_path[:, :1] - full_path[:, 1:] @ x.T) ** 2, axis=1) / y.var()
    last_index = np.flatnonzero(np.diff(r2) < 1e-5 * r2[1:])[0] + 1
    assert np.array_equal(problem.solve_path(lambdas, stop_early=True), full_path[: last_index + 1])


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
def test_the_degrees_of_freedom_are_the_trace_of_the_hat_matrix(l1_ratio):
    x, y, _ = make_regression_data(0)
    problem = make_problem(x, y, l1_ratio)
    [coefficients] = problem.solve_path(np.array([0.5]))
    correlations = np.corrcoef(x[:, coefficients[1:] != 0].T)
    ridge = 0.5 / y.std() * (1 - l1_ratio) * np.eye(len(correlations))
    expected = np.linalg.solve(correlations + ridge, correlations).trace()
    assert_allclose(problem.compute_degrees_of_freedom(0.5, coefficients), expected)
