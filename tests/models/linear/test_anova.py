"""Hypothesis tests use `se` and `cluster`, and each `anova` error names its cause."""

import json
import pickle

import numpy as np
import pytest
from helpers import ROOT, load_dataset
from numpy.testing import assert_allclose

import regtrack as rt

CASES = json.loads((ROOT / "tests/reference/wald_answers.json").read_text())
CHICKS = load_dataset("chicks")
parametrize_cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def fit_case(case, term_count=None):
    formula = f"{case['response']} ~ {' + '.join(['1', *case['terms'][:term_count]])}"
    options = {"se": case["se"], "cluster": case["cluster"]}
    model = rt.OLS(formula, **options)
    if case["family"]:
        link = "log" if case["family"] == "gamma" else None
        model = rt.GLM(formula, case["family"], link, **options)
    return model.fit(load_dataset(case["data"]), sample_weight=case["weights"])


def fit_chicks(terms, cluster="Chick", **options):
    return rt.OLS(f"weight ~ {terms}", cluster=cluster, **options).fit(CHICKS)


def assert_matches_r(table, expected):
    chi_square = table["statistic"] * table["df"].where(np.isfinite(table["df_denominator"]), 1)
    assert_allclose(np.column_stack([table["df"], chi_square, table["p_value"]]), expected, 1e-6)


@parametrize_cases
@pytest.mark.parametrize("anova_type", [1, 2])
def test_terms_match_r(case, anova_type):
    assert_matches_r(rt.anova(fit_case(case), type=anova_type)[:-1], case[f"type{anova_type}"])


@parametrize_cases
def test_nested_models_match_r_without_their_rows(case):
    models = [fit_case(case, count) for count in range(len(case["terms"]) + 1)]
    models = pickle.loads(pickle.dumps(models))
    assert_matches_r(rt.anova(*models)[1:], case["type1"])
    assert_matches_r(rt.anova(models[-1])[1:], [case["overall"]])


@pytest.mark.parametrize("estimator", [rt.OLS, rt.Stepwise])
def test_summary_and_logged_results_use_the_robust_covariance(estimator):
    df, chi_square, p_value = CASES["cluster"]["overall"]
    model = estimator("weight ~ Time * factor(Diet)", cluster="Chick").fit(CHICKS)
    report = model.build_report(model.get_training_rows())
    assert_allclose([model.f_statistic_, report.metrics["f_statistic"]], chi_square / df)
    assert_allclose([model.f_p_value_, report.tables["anova"]["p_value"].iloc[1]], p_value, 1e-6)
    assert f"Wald F-statistic: {chi_square / df:.4g} on 7 and 49 DF" in model.summary()


@pytest.mark.parametrize(
    ("small", "large"),
    [
        ("Time", "poly(Time, 2)"),
        ("poly(Time, 1)", "Time + I(Time^2)"),
        ("Time + I(2 * Time)", "Time + I(2 * Time) + I(Time^2)"),
        ("I(2 * Time)", "Time + I(2 * Time) + I(Time^2)"),
    ],
)
def test_the_hypothesis_does_not_depend_on_the_parameterisation(small, large):
    expected = fit_chicks("Time + I(Time^2)").coefficients_["p_value"].iloc[-1]
    assert_allclose(rt.anova(fit_chicks(small), fit_chicks(large))["p_value"].iloc[1], expected)


def test_an_offset_tests_a_nonzero_coefficient():
    large = fit_chicks("Time")
    estimate, error = large.coefficients_.loc["Time", ["estimate", "std_error"]]
    table = rt.anova(fit_chicks("offset(8 * Time)"), large)
    assert_allclose(table["statistic"].iloc[1], ((estimate - 8) / error) ** 2)


@pytest.mark.parametrize("intercept", ["1", "0"])
def test_aliased_terms_have_no_test_and_do_not_affect_other_terms(intercept):
    model = fit_chicks(f"{intercept} + Time + I(2 * Time) + Chick")
    table = rt.anova(model, type=2)
    assert list(table["df"][:3]) == [0, 0, 1]
    assert_allclose(table["p_value"][:3], [np.nan, np.nan, model.coefficients_["p_value"]["Chick"]])


def test_a_singular_cluster_covariance_gives_no_statistic():
    model = fit_chicks("factor(Time) + Chick", cluster="Diet")  # 11 + 1 slopes on 4 clusters
    with pytest.warns(rt.RegtrackWarning, match=r"no Wald test for 'factor\(Time\)':"):
        table = rt.anova(model, type=2)
    assert_allclose(table["p_value"][:2], [np.nan, model.coefficients_["p_value"]["Chick"]])
    assert np.isnan(model.f_statistic_)
    assert "robust covariance is singular" in model.summary()
    with pytest.warns(rt.RegtrackWarning, match="no Wald test"):
        assert rt.anova(fit_chicks("factor(Diet)", cluster="Diet"))["p_value"].isna().all()


def test_the_smallest_model_may_be_classical():
    large = fit_chicks("Time + Chick")
    table = rt.anova(fit_chicks("Time", cluster=None), large)
    assert_allclose(table["p_value"].iloc[1], large.coefficients_["p_value"]["Chick"])


def test_errors_name_their_cause():
    base = fit_chicks("Time", cluster=None)
    formula = "weight ~ Time + Diet"
    others = {
        r"same response; got weight and log\(weight\)": rt.OLS("log(weight) ~ Time + Diet"),
        r"OLS and GLM\(family='poisson', link='log'\)": rt.GLM(formula, "poisson"),
    }
    for message, other in others.items():
        with pytest.raises(rt.SettingError, match=message):
            rt.anova(base, other.fit(CHICKS))
    with pytest.raises(rt.SettingError, match="same sample_weight; got None and 'Chick'"):
        rt.anova(base, rt.OLS(formula).fit(CHICKS, sample_weight="Chick"))
    with pytest.raises(rt.SettingError, match=r"578 and 500 rows\. Use one table"):
        rt.anova(base, rt.OLS(formula).fit(CHICKS[:500]))
    with pytest.warns(rt.RegtrackWarning, match="dropped"):
        incomplete = rt.OLS(formula).fit(CHICKS.assign(Diet=CHICKS["Diet"].shift()))
    with pytest.raises(rt.SettingError, match="Drop incomplete rows"):
        rt.anova(base, incomplete)
    with pytest.raises(rt.SettingError, match=r"has cluster='Chick', and .* has se='classical'"):
        rt.anova(fit_chicks("Time"), rt.OLS(formula).fit(CHICKS))
    with pytest.raises(rt.SettingError, match="got type=3"):
        rt.anova(base, type=3)
    with pytest.raises(rt.SettingError, match="got 2 models"):
        rt.anova(base, base, type=1)
