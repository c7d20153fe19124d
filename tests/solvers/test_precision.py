"""Least squares on ill-conditioned problems, against exact rational solutions."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from helpers import load_dataset
from numpy.testing import assert_allclose

import regtrack as rt
from regtrack.models.linear import refinement

# NIST StRD Wampler3's residuals, which are orthogonal to every quintic in 0, 1, ..., 20.
FIRST_RESIDUALS = [759, -2048, 2048, -2048, 2523, -2048, 2048, -2048, 1838, -2048]
RESIDUALS = np.array([*FIRST_RESIDUALS, 2048, *FIRST_RESIDUALS[::-1]])
QUINTIC = "y ~ poly(x, 5, raw = TRUE)"


def make_wampler_data(residual_scale):
    x = np.arange(21)
    y = sum(x**degree for degree in range(6)) + residual_scale * RESIDUALS
    return pd.DataFrame({"x": x, "y": y})


def solve_exactly(x, y, weights):
    """Solve the normal equations by Gauss-Jordan elimination in fractions."""
    to_fractions = np.frompyfunc(Fraction, 1, 1)
    augmented = to_fractions(np.column_stack([x, y]).astype(float))
    system = (augmented[:, :-1].T * to_fractions(weights)) @ augmented
    for index in range(len(system)):
        pivot_row = system[index] / system[index, index]
        system -= np.outer(system[:, index], pivot_row)
        system[index] = pivot_row
    return system[:, -1].astype(float)


@pytest.mark.parametrize("estimator", [rt.OLS, rt.GLM])
@pytest.mark.parametrize(
    ("residual_scale", "tolerance"),
    [(0, 1e-12), (1, 1e-12), (100, 1e-10), (10_000, 1e-8)],
    ids=["Wampler1", "Wampler3", "Wampler4", "Wampler5"],
)
@pytest.mark.parametrize("copy_count", [1, 4000], ids=["small", "several blocks"])
def test_wampler_coefficients(estimator, residual_scale, tolerance, copy_count):
    data = pd.concat([make_wampler_data(residual_scale)] * copy_count, ignore_index=True)
    assert_allclose(estimator(QUINTIC).fit(data).coefficients_["estimate"], 1, tolerance)


def test_wampler3_standard_errors():
    data = make_wampler_data(1)
    x = np.vander(data["x"], 6, increasing=True)
    # The square of coefficient j's standard error is sigma² / RSS of column j on the others.
    expected = []
    for index in range(6):
        other_columns = np.delete(x, index, axis=1)
        residual = x[:, index] - other_columns @ solve_exactly(
            other_columns, x[:, index], np.ones(21)
        )
        expected.append(np.sqrt(RESIDUALS @ RESIDUALS / 15 / (residual @ residual)))
    assert_allclose(rt.OLS(QUINTIC).fit(data).coefficients_["std_error"], expected, 1e-12)


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("is_weighted", [True, False])
def test_longley_coefficients(intercept, is_weighted):
    data = load_dataset("longley")
    weights = np.arange(1.0, 17) if is_weighted else np.ones(16)
    x = data.drop(columns="Employed").to_numpy()
    x = np.column_stack([np.ones(16), x]) if intercept else x
    model = rt.OLS(f"Employed ~ {int(intercept)} + .").fit(data, sample_weight=weights)
    expected = solve_exactly(x, data["Employed"], weights)
    assert_allclose(model.coefficients_["estimate"], expected, 1e-13)


def test_a_polynomial_of_degree_eight_far_from_the_origin():
    rng = np.random.default_rng(0)
    x = rng.uniform(-9, -3, 82)
    y = np.sin(x) + rng.normal(0, 0.01, 82)
    model = rt.OLS("y ~ poly(x, 8, raw = TRUE)").fit(pd.DataFrame({"x": x, "y": y}))
    expected = solve_exactly(np.array([x**degree for degree in range(9)]).T, y, np.ones(82))
    assert_allclose(model.coefficients_["estimate"], expected, 1e-11)


def test_a_large_well_conditioned_fit_takes_no_extra_pass(monkeypatch):
    values = np.random.default_rng(0).normal(2000, 1, size=(30_000, 6))
    monkeypatch.setattr(refinement, "compute_gradient_terms", lambda *_: pytest.fail("refined"))
    rt.OLS("y ~ .").fit(pd.DataFrame(values, columns=list("yabcde")))
