"""Least squares with aliased columns, against NumPy."""

import numpy as np
import pytest
from helpers import assert_allclose
from solver_helpers import compute_rss, make_regression_data, parametrize_seed

from regtrack.solvers.linear.least_squares import find_dependencies, solve_least_squares


def test_the_rank_does_not_exceed_the_row_count():
    x, y, _ = make_regression_data(0, row_count=4)
    x[:, 1] = 0
    solution = solve_least_squares(np.column_stack([x, y]))
    assert solution.estimable_columns.tolist() == [0, 2, 3, 4]
    assert_allclose(x[:, solution.estimable_columns] @ solution.coefficients, y)
    assert solution.rss == 0


@parametrize_seed
def test_the_last_of_linearly_dependent_columns_is_aliased(seed):
    x, y, _ = make_regression_data(seed)
    x[:, 3] = x[:, 0] - 2 * x[:, 2]
    solution = solve_least_squares(np.column_stack([x, y]))
    expected_columns = [0, 1, 2, 4, 5]
    estimable_x = x[:, expected_columns]
    assert solution.estimable_columns.tolist() == expected_columns
    assert_allclose(solution.coefficients, np.linalg.lstsq(estimable_x, y)[0])
    assert_allclose(
        solution.covariance_factor @ solution.covariance_factor.T,
        np.linalg.inv(estimable_x.T @ estimable_x),
    )
    assert_allclose(solution.rss, compute_rss(x, y))
    assert find_dependencies(x) == {3: pytest.approx({0: 1, 2: -2})}
