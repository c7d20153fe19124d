"""Test data and brute-force reference solutions for the solver tests."""

import numpy as np
import pytest

parametrize_seed = pytest.mark.parametrize("seed", range(3))


def make_regression_data(seed, row_count=60, column_count=6):
    """Return correlated columns, a response that depends on the first three, and weights."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1)) + 3
    y = x[:, :3] @ [2, -1, 0.5] + rng.normal(size=row_count)
    return x, y, rng.uniform(0.5, 2, row_count)


def compute_rss(x, y):
    return np.sum((y - x @ np.linalg.lstsq(x, y)[0]) ** 2)


def compute_split_rss(y, weights, goes_right):
    return sum(
        weights[side] @ (y[side] - np.average(y[side], weights=weights[side])) ** 2
        for side in (goes_right, ~goes_right)
    )
