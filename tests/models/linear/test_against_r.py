"""Comparisons with stored reference results from R."""

import numpy as np
import pytest
from helpers import ANSWERS, assert_allclose, load_dataset, to_float_array

import regtrack as rt

INVERSES = {"log(": np.exp, "log1p(": np.expm1, "log10(": lambda y: 10**y, "sqrt(": np.square}


def parametrize_cases(section):
    cases = ANSWERS[section]
    ids = [f"{case['data']}: {case.get('formula', case.get('cutoff'))}" for case in cases]
    return pytest.mark.parametrize("case", cases, ids=ids)


def assert_predictions_match(model, case, **tolerance):
    """Compare with R's predictions, which are on the scale of the transformed response."""
    expected = to_float_array(case["prediction"])
    for prefix, invert in INVERSES.items():
        if case["formula"].startswith(prefix):
            expected = invert(expected)
    assert_allclose(model.predict(load_dataset(case["data"], "test")), expected, **tolerance)


@parametrize_cases("ols")
def test_ols(case):
    model = rt.OLS(case["formula"]).fit(load_dataset(case["data"]), sample_weight=case["weights"])
    table = model.coefficients_
    assert list(table.index) == case["names"]
    assert list(table["estimate"].isna()) == case["aliased"]
    assert (model.n_rows_, model.rank_) == (case["n"], case["rank"])
    columns = ["estimate", "std_error", "statistic", "p_value"]
    assert_allclose(table[columns].dropna(), case["table"])
    assert_allclose(table["p_value"].dropna(), to_float_array(case["table"])[:, 3], atol=0)
    assert_allclose(
        [model.sigma_, model.aic_, model.bic_], [case["sigma"], case["aic"], case["bic"]]
    )
    if "offset" not in case["formula"]:  # R 4.2 counts the offset as explained; see docs/from-r.md
        assert_allclose([model.r2_, model.adj_r2_], [case["r2"], case["adj_r2"]])
        is_null_model = not model.terms_  # has no F statistic
        assert_allclose(model.f_statistic_, to_float_array(case["f"]), allow_all_nan=is_null_model)
    assert_allclose(model.augment()["cooks_distance"].max(), case["max_cooks"])
    assert_allclose(rt.residual_tests(model).loc["shapiro_wilk", "statistic"], case["shapiro_w"])
    assert_predictions_match(model, case)
    start = rt.Stepwise(case["formula"], max_steps=0).fit(
        load_dataset(case["data"]), sample_weight=case["weights"]
    )
    assert_allclose(start.trace_["aic"], [case["step_aic"]])


@parametrize_cases("step")
def test_stepwise(case):
    settings = {key: case[key] for key in ("lower", "upper", "direction", "criterion", "max_steps")}
    model = rt.Stepwise(case["formula"], **settings).fit(
        load_dataset(case["data"]), sample_weight=case["weights"]
    )
    signs = model.trace_["action"].map({"start": "", "drop": "- ", "add": "+ "})
    assert list(signs + model.trace_["term"]) == case["moves"]
    assert model.terms_ == case["terms"]
    assert list(model.coefficients_.index) == case["names"]
    assert_allclose(model.trace_["aic"], case["aic"])
    assert_allclose(model.trace_["rss"], case["rss"])
    assert_allclose(model.coefficients_["estimate"], to_float_array(case["estimate"]))
    assert_predictions_match(model, case)


@parametrize_cases("net")
def test_elastic_net(case):
    model = rt.ElasticNet(
        case["formula"], case["l1_ratio"], lambdas=case["lambda"], cv=case["folds"]
    )
    model.fit(load_dataset(case["data"]), sample_weight=case["weights"])
    assert_allclose(model.path_["cv_mse"], case["cv_mse"], rtol=1e-4)
    assert_allclose(model.path_["cv_se"], case["cv_se"], rtol=1e-4)
    assert (model.lambda_, model.lambda_1se_) == (case["lambda_min"], case["lambda_1se"])
    assert_predictions_match(model, case, rtol=1e-4)


@parametrize_cases("net")
def test_default_grid_matches_glmnet(case):
    model = rt.ElasticNet(case["formula"], case["l1_ratio"], cv=case["folds"])
    grid = model.fit(load_dataset(case["data"]), sample_weight=case["weights"]).path_["lambda"]
    # Exclude any extension of the grid, which has a different ratio between values.
    grid = grid[np.isclose(grid.shift() / grid, grid[0] / grid[1]) | (grid.index == 0)]
    common_length = min(len(grid), len(case["lambda"]))
    assert_allclose(grid[:common_length], case["lambda"][:common_length])
    # glmnet decides where to stop from fits that it has converged to about three digits.
    assert abs(len(grid) - len(case["lambda"])) <= 4


@parametrize_cases("tree")
def test_tree(case):
    model = rt.Tree(case["formula"], case["cp"], cv=case["folds"])
    model.fit(load_dataset(case["data"]), sample_weight=case["weights"])
    assert model.n_leaves_ == case["leaves"]
    assert_predictions_match(model, case)
    assert_allclose(
        model.pruning_[["cp", "splits", "error"]], to_float_array(case["pruning"])[:, :3]
    )


@pytest.mark.parametrize("case", [case for case in ANSWERS["tree"] if case["data"] == "cars"])
def test_cross_validated_pruning_table(case):
    model = rt.Tree(case["formula"], case["cp"], cv=case["folds"]).fit(load_dataset(case["data"]))
    assert_allclose(model.pruning_[["cv_error", "cv_se"]], to_float_array(case["pruning"])[:, 3:])


def test_forest_error_matches_randomforest():
    models = [
        rt.Forest("medv ~ .", random_state=seed).fit(load_dataset("boston")) for seed in range(4)
    ]
    test = load_dataset("boston", "test")
    errors = [np.sqrt(np.mean((model.predict(test) - test["medv"]) ** 2)) for model in models]
    # randomForest gives 2.55 to 2.67 over 20 seeds, and a mean out-of-bag RMSE of 3.45.
    assert 2.55 <= np.mean(errors) <= 2.67
    assert np.mean([model.oob_rmse_ for model in models]) == pytest.approx(3.45, rel=0.02)
    assert set(models[0].importances_.index[:2]) == {"rm", "lstat"}


@parametrize_cases("diagnostics")
def test_diagnostics(case):
    frame = load_dataset(case["data"])

    def fit_ols(formula=case["formula"], **settings):
        return rt.OLS(formula, **settings).fit(frame, sample_weight=case["weights"])

    model = fit_ols()
    assert_allclose(model.augment(), case["rows"])
    assert_allclose(model.coefficients_[["conf_low", "conf_high"]], case["conf"])
    tests = rt.residual_tests(model)[["statistic", "p_value"]]
    assert_allclose(tests.loc["shapiro_wilk"], case["shapiro"], rtol=1e-5)
    assert_allclose(tests.loc["durbin_watson", "statistic"], case["dw"])
    if case["bp"]:
        assert_allclose(tests.loc["breusch_pagan"], case["bp"])
    assert_allclose(rt.vif(model)["gvif"], case["gvif"])
    assert_allclose(
        rt.anova(fit_ols(case["smaller"]), model).iloc[-1][["statistic", "p_value"]], case["anova"]
    )
    assert_allclose(model.predict(frame[:20], interval="confidence"), case["confidence"])
    assert_allclose(model.predict(frame[:20], interval="prediction", level=0.9), case["prediction"])
    for robust, errors in (
        (fit_ols(se="hc3"), case["hc3"]),
        (fit_ols(cluster=case["cluster"]), case["clustered"]),
    ):
        assert_allclose(robust.coefficients_["std_error"], errors)
        assert_allclose(robust.to_statsmodels().bse, errors)
    assert_allclose(model.to_statsmodels().params, model.coefficients_["estimate"])


@parametrize_cases("screening")
def test_screening(case):
    frame = load_dataset(case["data"])
    assert sorted(rt.find_correlation(frame, case["cutoff"])) == sorted(case["correlated"])
    assert rt.find_linear_combos(frame).remove == case["combos"]
