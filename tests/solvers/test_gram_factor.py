"""`GramFactor` against the cross-products of the full matrix."""

import numpy as np
import pytest
from helpers import assert_allclose
from solver_helpers import make_regression_data, parametrize_seed

from regtrack.solvers.linear.gram_factor import GramFactor


@parametrize_seed
@pytest.mark.parametrize("perturbation", [1, 1e-6])
def test_merged_blocks_have_the_gram_matrix_of_all_rows(seed, perturbation):
    x, _, weights = make_regression_data(seed)
    x[:, 1] = x[:, 0] + perturbation * x[:, 1]
    blocks = [slice(0, 3), slice(3, 40), slice(40, 60)]
    merged = GramFactor.merge(
        [GramFactor.from_matrix(x[rows].copy(), weights[rows]) for rows in blocks]
    )
    factor = merged.build_uncentered_factor()
    weighted_x = np.column_stack([np.ones(60), x]) * np.sqrt(weights)[:, None]
    # Forming the Gram matrix directly would lose the smallest singular value.
    assert_allclose(np.linalg.svdvals(factor), np.linalg.svdvals(weighted_x), atol=0)
    assert_allclose(factor.T @ factor, weighted_x.T @ weighted_x)


def test_compute_rss_returns_the_weighted_rss_of_any_coefficients():
    x, y, weights = make_regression_data(0)
    x[:, 2] = 0
    gram_factor = GramFactor.from_matrix(np.column_stack([x, y]), weights).select([4, 2, 0, -1])
    coefficients = np.array([[1, 2, 3, 4], [-1, 0, 1, 0.5]])
    residuals = y - coefficients[:, :1] - coefficients[:, 1:] @ x[:, [4, 2, 0]].T
    assert_allclose(gram_factor.compute_rss(coefficients), residuals**2 @ weights)
