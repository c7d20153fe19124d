"""The sparse elastic-net solver, which is used for a factor with many levels."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose

import regtrack as rt
from regtrack.data.design import sparse_gram


def make_shop_data(seed, row_count=1200, shop_count=230):
    rng = np.random.default_rng(seed)
    shop_ids = rng.integers(shop_count, size=row_count)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["x", "z"]).assign(
        shop=[f"shop {shop_id}" for shop_id in shop_ids],
        chain=[f"chain {shop_id % 9}" for shop_id in shop_ids],  # shops are nested in chains
        day=rng.choice(list("abcdefg"), row_count),
        weight=rng.uniform(0.1, 2, row_count),
    )
    effects = rng.normal(size=shop_count)[shop_ids] + rng.normal(size=row_count)
    return frame.assign(shifted=1e5 + frame["z"] + 0.01 * frame["x"], y=1e3 + frame["x"] + effects)


@pytest.mark.parametrize(
    ("estimator", "formula"),
    [
        (rt.Lasso, "y ~ x + shop + day + offset(z)"),
        (rt.Ridge, "y ~ x + z + shifted + shop + chain"),
        (rt.ElasticNet, "y ~ x + shop + day - 1"),
        (rt.ElasticNet, "y ~ shop + x:shop"),
    ],
)
def test_the_sparse_solver_matches_the_dense_solver(estimator, formula, monkeypatch):
    frame = make_shop_data(0)
    sparse = estimator(formula, cv=3).fit(frame, sample_weight="weight")
    assert sparse_gram.should_use_sparse_gram(sparse.fit_.design)
    monkeypatch.setattr(sparse_gram, "_MIN_INDICATOR_COLUMNS", np.inf)
    dense = estimator(formula, cv=3).fit(frame, sample_weight="weight")
    assert_allclose(sparse.predict(frame), dense.predict(frame))
    assert_allclose(sparse.n_parameters_, dense.n_parameters_)
    assert_allclose(sparse.path_["lambda"], dense.path_["lambda"])
    assert_allclose(sparse.path_["cv_mse"], dense.path_["cv_mse"], rtol=1e-4)


@pytest.mark.parametrize(("seed", "row_count"), [(1, 1200), (2, 330), (3, 600)])
def test_the_lasso_satisfies_the_kkt_conditions_on_collinear_columns(seed, row_count):
    frame = make_shop_data(seed, row_count, 400)
    model = rt.Lasso("y ~ x + shop + chain", cv=3).fit(frame)
    dummies = pd.get_dummies(frame[["x", "shop", "chain"]], prefix_sep="").astype(float)
    for lam, beta in model.coefficient_path_.iloc[::10].iterrows():
        x = dummies[beta.index[1:]]
        slopes = beta.iloc[1:]
        residuals = frame["y"] - beta.iloc[0] - x @ slopes
        scaled_gradient = (x.T @ residuals / row_count / x.std(ddof=0)) / lam
        assert scaled_gradient.abs().max() < 1 + 1e-4
        assert_allclose(scaled_gradient[slopes != 0], np.sign(slopes[slopes != 0]), rtol=1e-4)
