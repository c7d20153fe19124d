"""Formula functions, GLMs and GAMs against R's stored reference results."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_allclose, load_dataset, to_float_array
from scipy import stats

import regtrack as rt
from regtrack.models.stepwise import estimator

ANSWERS = json.loads((ROOT / "tests/reference/family_answers.json").read_text())


def parametrize_cases(section):
    ids = [
        f"{i}-{case['data']}-{case.get('family', '')}" for i, case in enumerate(ANSWERS[section])
    ]
    return pytest.mark.parametrize("case", ANSWERS[section], ids=ids)


def fit_case(estimator_class, case, **options):
    settings = {key: case[key] for key in ("family", "link", "power") if case.get(key)}
    model = estimator_class(case["formula"], unseen="average", **settings | options)
    return model.fit(load_dataset(case["data"]), sample_weight=case.get("weights"))


@parametrize_cases("formulas")
def test_formula_functions(case):
    model = fit_case(rt.OLS, case)
    assert (list(model.coefficients_.index), model.n_rows_) == (case["names"], case["n"])
    assert_allclose(model.coefficients_["estimate"], to_float_array(case["estimate"]))
    assert_allclose(model.predict(pd.DataFrame(case["new"])), to_float_array(case["prediction"]))


@parametrize_cases("frozen")
def test_column_statistics_are_fixed_at_fit_time(case):
    model = fit_case(rt.OLS, case)
    frame = load_dataset(case["data"])
    assert list(model.coefficients_.index) == case["names"]
    assert_allclose(model.coefficients_["estimate"], case["estimate"])
    assert_allclose(model.predict(frame[:3]), model.predict(frame)[:3])


@parametrize_cases("anova")
@pytest.mark.parametrize("anova_type", [1, 2])
def test_anova_by_term(case, anova_type):
    table = rt.anova(fit_case(rt.OLS, case), type=anova_type)
    assert_allclose(
        table[table["df"] > 0], [row for row in to_float_array(case[f"type{anova_type}"]) if row[0]]
    )


@parametrize_cases("glm")
def test_glm(case):
    model = fit_case(rt.GLM, case)
    frame = load_dataset(case["data"])
    table = model.coefficients_
    assert list(table.index) == case["names"]
    assert list(table["estimate"].isna()) == case["aliased"]
    assert_allclose(table.dropna().iloc[:, :3], to_float_array(case["table"])[:, :3])
    assert_allclose(table.dropna()["p_value"], to_float_array(case["table"])[:, 3], rtol=1e-5)
    undefined_names = set() if case["family"] == "negative_binomial" else {"theta"}
    if case["family"] in ("quasipoisson", "tweedie"):  # R has no likelihood for these
        undefined_names |= {"aic", "bic"}
    for name in ("deviance", "null_deviance", "dispersion", "aic", "bic", "df_residual", "theta"):
        actual = to_float_array(getattr(model, f"{name}_"))
        expected = to_float_array(case[name])
        assert_allclose(actual, expected, allow_all_nan=name in undefined_names, err_msg=name)
    assert_allclose(model.predict(frame), case["prediction"])
    rows = model.augment()[["residual", "std_residual", "leverage", "cooks_distance"]]
    assert_allclose(rows[:15], case["rows"], atol=1e-7)

    eta, error = to_float_array(case["link_scale"]).T
    df = np.inf if model.fit_.statistic_name == "z" else model.df_residual_
    bounds = eta[:, None] + np.outer(error, stats.t.ppf([0.05, 0.95], df))
    expected = np.sort(model.distribution.link.mean(bounds), axis=1)
    assert_allclose(model.predict(frame[:10], "confidence", 0.9)[["lower", "upper"]], expected)
    if case["profile"]:  # R interpolates between a few points of the profile
        assert_allclose(
            (model.confint() - to_float_array(case["profile"])).div(table["std_error"], axis=0),
            0,
            atol=0.01,
        )


@parametrize_cases("glm")
def test_glm_robust_errors(case):
    choices = {
        "hc0": {"se": "hc0"},
        "hc3": {"se": "hc3"},
        "clustered": {"cluster": case["cluster"]},
    }
    for name, options in choices.items():
        if case[name]:
            errors = fit_case(rt.GLM, case, **options).coefficients_["std_error"]
            assert_allclose(errors.dropna(), case[name], err_msg=name)


@parametrize_cases("glm")
def test_analysis_of_deviance(case):
    model = fit_case(rt.GLM, case)
    assert_allclose(
        rt.anova(model, type=1)[["df", "deviance", "p_value"]][:-1], case["type1"], rtol=1e-5
    )
    if case["type2"]:
        assert_allclose(rt.anova(model, type="II")["p_value"][:-1], case["type2"], rtol=1e-5)


@parametrize_cases("step")
@pytest.mark.parametrize("max_cost", [1e9, 0], ids=["exhaustive", "screened"])
def test_stepwise(case, max_cost, monkeypatch):
    monkeypatch.setattr(estimator, "_MAX_EXHAUSTIVE_SEARCH_COST", max_cost)
    model = fit_case(
        rt.Stepwise, case, **{key: case[key] for key in ("direction", "upper", "criterion")}
    )
    signs = model.trace_["action"].map({"start": "", "drop": "- ", "add": "+ "})
    assert list(signs + model.trace_["term"]) == case["moves"]
    assert_allclose(model.trace_["aic"], case["aic"])
    assert list(model.coefficients_.index) == case["names"]
    assert_allclose(model.coefficients_["estimate"], to_float_array(case["estimate"]))


@parametrize_cases("net")
def test_elastic_net(case):
    limits = {
        name.replace(".", "_"): to_float_array(value)
        for name, value in dict(case["limits"]).items()
    }
    link = {"link": "log"} if case["family"] == "gamma" else {}
    fit = partial(fit_case, rt.ElasticNet, case, l1_ratio=case["l1_ratio"], **limits, **link)
    model = fit(lambdas=case["lambda"], cv=case["folds"])
    assert_allclose(model.coefficient_path_.iloc[case["shown"]], case["path"], rtol=1e-4, atol=1e-6)
    assert_allclose(model.path_.iloc[:, 1], case["cv"], rtol=1e-4)
    assert_allclose(model.lambda_min_, case["lambda_min"])
    assert_allclose(fit(cv=2).path_["lambda"][:5], case["lambda"][:5], rtol=1e-4)


@parametrize_cases("gam")
def test_gam(case):
    model = fit_case(rt.GAM, case)
    frame = load_dataset(case["data"])
    expected = to_float_array(case["prediction"])
    assert np.nanmax(np.abs(model.predict(frame) - expected)) < 0.01 * np.nanstd(expected)
    assert_allclose(np.sort(model.smooths_["edf"]), np.sort(case["edf"]), rtol=0.02, atol=0.02)
    estimate, error = to_float_array(case["plain"]).T
    assert_allclose((model.coefficients_["estimate"] - estimate) / error, 0, atol=0.02)
    assert_allclose(model.coefficients_["std_error"], error, rtol=0.04)
    has_theta = case["family"] == "negative_binomial"
    assert_allclose(
        to_float_array(model.theta_),
        to_float_array(case["theta"]),
        rtol=0.01,
        allow_all_nan=not has_theta,
    )
    intervals = model.predict(frame[:20], "confidence", 0.5)
    link = model.distribution.link
    width = np.abs(link.apply(intervals["upper"]) - link.apply(intervals["lower"]))
    assert_allclose(width / (2 * stats.norm.ppf(0.75)), to_float_array(case["errors"]), rtol=0.05)
