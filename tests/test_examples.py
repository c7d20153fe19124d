"""The published cars figures, and the examples as users run them."""

import runpy

import pandas as pd
import pytest
from helpers import EXAMPLES, load_dataset
from pytest import approx

import regtrack as rt


def test_cars_screening():
    cars = pd.concat([load_dataset("cars"), load_dataset("cars", "test")])
    assert cars.shape == (804, 18)
    assert rt.find_correlation(cars, 0.9) == []
    assert rt.find_correlation(cars, 0.75) == ["Doors"]
    assert rt.find_linear_combos(cars).remove == ["coupe", "wagon"]
    aliased = rt.alias(rt.OLS("Price ~ . - coupe - wagon").fit(load_dataset("cars")))
    assert list(aliased["equation"]) == [
        "Saturn = (Intercept) - Buick - Cadillac - Chevy - Pontiac - Saab"
    ]


def test_cars_script_gives_the_published_figures(store):
    run = runpy.run_path(str(EXAMPLES / "cars.py"))["run"]
    ols, mse = run.models["ols"], run.leaderboard["test_mse"]
    assert (round(ols.r2_, 5), round(ols.adj_r2_, 7)) == (0.91723, 0.9154979)
    assert (round(ols.sigma_), ols.df_residual_, round(mse["ols"])) == (2924, 669, 8019592)
    w, p, _ = rt.residual_tests(ols).loc["shapiro_wilk"]
    assert (round(w, 4), p) == (0.9595, approx(8.544e-13, rel=1e-4, abs=0))
    first = ols.augment().iloc[0][["leverage", "cooks_distance", "std_residual"]]
    assert list(first) == approx([0.01921885, 0.0008680549, 0.8151576], rel=1e-6)
    assert list(rt.anova(ols).iloc[1][["statistic", "df", "df_residual"]].round(2)) == [
        529.55,
        14,
        669,
    ]
    backward = rt.Stepwise(ols.formula, direction="backward").fit(load_dataset("cars"))
    for trace in (run.models["stepwise"].trace_, backward.trace_):
        assert list(trace["term"]) == ["", "Chevy", "Cruise"]
        assert list(trace["aic"].round(2)) == [10932.66, 10932.18, 10931.57]
    path_row = run.models["ridge_wide_grid"].coefficient_path_.iloc[99]
    # The published fit was converged to about three digits, and its folds were random.
    assert list(path_row[:3]) == approx([6336.647, -0.1552561, 2725.233], rel=2e-3)
    published = {"ridge_glmnet_grid": 8661437, "lasso": 8017329, "lasso_all_columns": 8037115}
    assert dict(mse[list(published)]) == approx(published, rel=0.01)
    assert mse["ridge"] == approx(mse["ridge_wide_grid"], rel=0.001)


def test_claims_script_finds_the_smooth_and_the_biased_totals(store):
    script = runpy.run_path(str(EXAMPLES / "claims.py"))
    counts, costs = script["counts"], script["costs"]
    assert counts.simplest == costs.best == "gam"
    assert counts.models["gam"].smooths_["sd"]["(1 | broker)"] == approx(0.2, rel=0.2)
    assert [check.model for check in costs.checks if check.code == "totals_off"] == ["logged"]


@pytest.mark.parametrize(
    ("study", "model", "test_rmse"),
    [("cars", "ols", 8019592**0.5), ("boston", "stepwise", 2.963786)],
)
def test_study_files(store, study, model, test_rmse):
    run = rt.run_file(EXAMPLES / f"{study}.toml")
    assert not run.failed
    assert run.best == "forest"
    assert run.leaderboard.loc[model, "test_rmse"] == approx(test_rmse, rel=1e-6)


def test_lifecycle_script_promotes_monitors_and_rolls_back(store):
    script = runpy.run_path(str(EXAMPLES / "lifecycle.py"))
    results = [script[month] for month in ("september", "october", "december")]
    assert [(health.version, health.status) for health in results] == [
        ("1", "ok"),
        ("1", "degraded"),
        ("2", "ok"),
    ]
    assert script["october"].metrics["total_ratio"] == approx(0.84, abs=0.02)
    assert (
        script["second_decision"].refit,
        script["second_decision"].replaced,
        script["rollback_decision"].version,
    ) == (
        True,
        "1",
        "1",
    )
