"""Behaviour of GLMs, GAMs and a study's `family` that has no reference result in R."""

import pickle
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models
from helpers import assert_allclose, make_house_data
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.metrics import mean_tweedie_deviance
from statsmodels.genmod.families import NegativeBinomial

import regtrack as rt
from regtrack.solvers.linear.block_matrix import BlockMatrix, IndicatorBlock


def make_claim_data(row_count=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, row_count).round(1),
            "power": rng.normal(size=row_count).round(3),
            "area": rng.choice(["city", "rural", "town"], row_count),
            "broker": rng.choice([f"b{i}" for i in range(12)], row_count),
            "years": rng.uniform(0.2, 3, row_count).round(2),
        }
    )
    rate = np.exp(
        ((frame["age"] - 50) / 30) ** 2 + 0.3 * frame["power"] - (frame["area"] == "rural")
    )
    frame["n"] = rng.poisson(rate * frame["years"])
    frame["cost"] = rng.gamma(2 * frame["n"], 50).round(2)
    return frame.assign(size=rng.gamma(3, rate), any=frame["n"] > 1, rate=rate)


CLAIMS = make_claim_data()
SMOOTH_TERMS = "s(age) + power + area + offset(log(years))"
LINEAR_TERMS = "age + power + area + offset(log(years))"


@given(st.integers(0, 10**6))
def test_block_matrix_products_match_the_dense_matrix(seed):
    rng = np.random.default_rng(seed)
    indicators = (
        IndicatorBlock(1, 3, rng.integers(4, size=30), rng.normal(size=30)),
        IndicatorBlock(5, 4, rng.integers(5, size=30)),
    )
    x = BlockMatrix(9, np.array([0, 4]), rng.normal(size=(30, 2)), indicators)
    dense = x.to_dense()
    weights = rng.random(30)
    column_mask = rng.random(9) < 0.7
    assert_allclose(dense[:, 5:], indicators[1].codes[:, None] == np.arange(4))
    assert_allclose(x.compute_gram(weights, 5), dense.T * weights @ dense[:, :5])
    x = x.select_columns(column_mask).take(slice(4, 20))
    dense = dense[4:20, column_mask]
    assert_allclose(x.compute_gram(weights[:16]), dense.T * weights[:16] @ dense)
    assert_allclose(x.compute_gram_diagonal(weights[:16]), weights[:16] @ dense**2)
    assert_allclose(x.compute_column_sums(weights[:16]), weights[:16] @ dense)
    assert_allclose(x.multiply(weights[: x.column_count]), dense @ weights[: x.column_count])


@pytest.mark.parametrize("estimator_class", [rt.GLM, rt.GAM, rt.Stepwise, rt.Lasso, rt.Boost])
@pytest.mark.parametrize(
    ("formula", "family", "message"),
    [
        ("power ~ age", "poisson", r"power is -[\d.]+ in row \d+, outside .* zero or more"),
        ("cost ~ age", "gamma", "cost is 0 in row .* use family='tweedie'"),
        ("n ~ age", "binomial", "from 0 to 1. For counts, give the proportion"),
    ],
)
def test_response_outside_the_support_raises(estimator_class, formula, family, message):
    with pytest.raises(rt.DataError, match=message):
        estimator_class(formula, family=family).fit(CLAIMS)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (rt.GLM("n ~ age", "poison"), "Did you mean 'poisson'"),
        (rt.GLM("n ~ age", "poisson", "logit"), "no link 'logit'"),
        (rt.GLM("n ~ age", "poisson", power=1.5), "power is for family='tweedie'"),
        (rt.GLM("n ~ age", "tweedie", power=2), "2 'gamma'"),
        (rt.GLM("any ~ age", "quasibinomial"), "se='hc0'"),
        (rt.GLM(f"size ~ {LINEAR_TERMS}", "gamma"), "Set link='log'"),
        (rt.GLM("I(n * 0) ~ age", "poisson"), "always 0"),
        (rt.GLM("I(years > 1) ~ I(n / rate)", "binomial", "log"), "did not converge.*link='logit'"),
        (rt.GLM("cbind(n, 9 - n) ~ age", "binomial"), "trials as the weights"),
        (rt.OLS("log(cost) ~ age"), "family='poisson' or family='tweedie'"),
        (rt.GAM("n ~ s(age):area"), r"s\(x, by = g\)"),
        (rt.GAM("n ~ s(age, power)"), r"write te\(\)"),
        (rt.GAM("n ~ s(age, bs = 'tp')"), "bs must be"),
        (rt.GAM("n ~ s(any)"), "too few distinct values"),
        (rt.GAM("n ~ te(age, power, k = 100)"), "which is the limit"),
        (rt.Lasso("n ~ age + area", penalty_factor={"aera": 0}), "Did you mean 'area'"),
        (rt.Lasso("n ~ age + area", penalty_factor=[1, 2]), "2 values for 3 columns"),
        (rt.Lasso("n ~ age + area", lower_limits=1), "zero or less"),
    ],
    ids=range(18),
)
def test_errors_name_their_cause(model, message):
    with pytest.raises(rt.RegtrackError, match=message):
        model.fit(CLAIMS)


@pytest.mark.parametrize("estimator_class", [rt.GLM, rt.GAM, rt.Stepwise])
@pytest.mark.parametrize(
    ("response", "family"),
    [("any", "binomial"), ("n", "poisson"), ("n", "negative_binomial"), ("cost", "tweedie")],
)
def test_separation_is_always_reported(estimator_class, response, family):
    frame = CLAIMS.assign(**{response: CLAIMS[response] * (CLAIMS["area"] != "town")})
    with pytest.warns(rt.RegtrackWarning, match="no finite estimate for 'areatown':"):
        model = estimator_class(f"{response} ~ power + area", family=family).fit(frame)
    assert "no finite estimate" in model.summary()
    assert "separation" in [check.code for check in model.build_report(None).checks]
    unseparated = rt.GLM(f"{response} ~ power + area", family).fit(frame[frame["area"] != "town"])
    expected = unseparated.coefficients_["estimate"]["power"]
    assert_allclose(model.coefficients_["estimate"]["power"], expected, rtol=1e-3)
    assert not unseparated.separated_


def test_overdispersion_is_reported_only_when_present():
    def get_check_codes(frame, **options):
        formula = "n ~ poly(age, 2) + power + area + offset(log(years))"
        result = evaluate_models(frame, formula, {"m": rt.GLM(**options)}, family="poisson", cv=0)[
            1
        ]["m"]
        return [check.code for check in result.checks]

    overdispersed = CLAIMS.assign(n=3 * CLAIMS["n"])
    assert (
        get_check_codes(CLAIMS)
        == get_check_codes(overdispersed, se="hc0")
        == get_check_codes(overdispersed, family="quasipoisson")
        == []
    )
    assert get_check_codes(overdispersed) == ["overdispersion"]


def test_nested_glms_are_compared_by_deviance():
    small, large = (rt.GLM(f"n ~ {x}", "poisson").fit(CLAIMS) for x in ("age", "ns(age, 3)"))
    row = rt.anova(large, small).iloc[1]
    assert (row["df"], row["statistic"]) == (2, approx(small.deviance_ - large.deviance_))
    with pytest.raises(rt.SettingError, match="same family"):
        rt.anova(small, rt.OLS("n ~ age + power").fit(CLAIMS))
    with pytest.raises(rt.SettingError, match="not nested"):
        rt.anova(rt.GLM("n ~ power", "poisson").fit(CLAIMS), large)
    assert list(rt.anova(rt.GLM("n ~ 1", "poisson").fit(CLAIMS), type=1).index) == ["Residuals"]
    assert (
        len(rt.anova(rt.GLM("size ~ 0 + age + years", "gamma", "identity").fit(CLAIMS), type=1))
        == 3
    )


def test_inverse_link_warns_where_the_mean_is_undefined():
    model = rt.GLM("size ~ power", "gamma").fit(CLAIMS)
    with pytest.warns(rt.RegtrackWarning, match="Row '1' is outside"):
        intervals = model.predict(pd.DataFrame({"power": [0, 50]}), "confidence")
    assert intervals["lower"][0] < intervals["fit"][0] < intervals["upper"][0]
    assert intervals.loc[1, ["lower", "upper"]].isna().all()


def test_limits_are_matched_by_name():
    factors = pd.Series({"power": np.inf, "age": 0, "area": 1})
    model = rt.Lasso("n ~ age + power + area", 9, family="poisson", penalty_factor=factors)
    estimates = model.fit(CLAIMS).coefficients_["estimate"]
    assert_allclose(
        estimates[estimates != 0],
        rt.GLM("n ~ age", "poisson").fit(CLAIMS).coefficients_["estimate"],
    )
    bounded = rt.Ridge("n ~ age + area", 0, lower_limits={"area": 0, "arearural": -0.1}).fit(CLAIMS)
    assert bounded.coefficients_["estimate"]["arearural"] == approx(-0.1)


def test_a_new_group_gets_zero_and_a_wider_interval():
    frame = make_house_data(300).assign(street=np.arange(300) % 30)
    frame["price"] += 20 * np.sin(frame["street"])
    model = rt.GAM("price ~ area + (1 | town/street)").fit(frame)
    new = frame[:2].assign(town=[frame["town"][0], "Jeju"], street=[0, 77])
    intervals = model.predict(new, "confidence")
    assert_allclose(intervals["fit"][1], model.coefficients_["estimate"] @ [1, new["area"][1]])
    assert (intervals["upper"] - intervals["lower"]).diff()[1] > 50
    assert model.smooths_["sd"].iloc[1] == approx(20 / 2**0.5, rel=0.3)
    assert len(model.random_effects_) == 3 + len(frame.groupby(["town", "street"]))


def test_confidence_band_covers_the_true_curve():
    curve = rt.GAM(f"n ~ {SMOOTH_TERMS}", "poisson").fit(make_claim_data(3000)).curves_
    truth = ((curve["x"] - 50) / 30) ** 2
    assert (truth - truth.mean()).between(curve["low"], curve["high"]).mean() > 0.85
    assert (curve["high"] - curve["low"]).mean() < 0.15


def test_target_only_gam_selects_terms_and_extrapolates_a_constant():
    frame = CLAIMS[["size", "age", "area", "broker"]].assign(doors=np.arange(600) % 4)
    frame.loc[::9, "age"] = np.nan
    model = rt.GAM("size", "gamma", "log").fit(frame)
    assert model.formula_ == "size ~ s(age) + area + (1 | broker) + doors + is.na(age)"
    new = frame.iloc[[1, 1, 1]].assign(age=[frame["age"].max(), 8000, np.nan], broker="new")
    at_maximum, beyond_maximum, at_missing = model.predict(new)
    assert at_maximum == approx(beyond_maximum)
    assert 0 < at_missing < at_maximum


@pytest.mark.parametrize(
    ("response", "family"),
    [("n", "poisson"), ("n", "negative_binomial"), ("cost", "tweedie"), ("size", "gamma")],
)
def test_boost_estimates_the_rate_on_the_link_scale(response, family):
    frame = make_claim_data(3000).eval("size = size * years / 3").eval("cost = cost / 100")
    model = rt.Boost(f"{response} ~ {LINEAR_TERMS}", family).fit(frame)
    rates = model.predict(CLAIMS.assign(years=1))
    assert np.log(rates / CLAIMS["rate"]).abs().mean() < 0.09
    assert_allclose(model.predict(CLAIMS.assign(years=3)), 3 * rates)


def test_boost_gives_probabilities():
    frame = make_claim_data(3000)
    probabilities = (
        rt.Boost("any ~ age + power + area + years", "binomial").fit(frame).predict(CLAIMS)
    )
    mean = CLAIMS["rate"] * CLAIMS["years"]
    assert np.abs(probabilities - (1 - np.exp(-mean) * (1 + mean))).mean() < 0.05


@pytest.fixture(scope="module")
def poisson_run(create_store):
    return rt.run(
        CLAIMS[:450], f"n ~ {SMOOTH_TERMS}", test=CLAIMS[450:], family="poisson", cv=3,
        tracking_uri=create_store(),
    )  # fmt: skip


def test_study_family_applies_to_all_default_models(poisson_run):
    leaderboard = poisson_run.leaderboard
    test = CLAIMS[450:]
    assert not poisson_run.failed
    assert set(leaderboard.index) == {*"baseline glm stepwise ridge lasso gam boost blend".split()}  # noqa: SIM905
    assert poisson_run.notes[0] == "Left out tree and forest, which cannot fit the poisson family."
    assert leaderboard["cv_deviance"].is_monotonic_increasing
    assert leaderboard.loc["gam", "cv_deviance"] < leaderboard.loc["glm", "cv_deviance"] - 0.1
    assert poisson_run.models["glm"].formula == f"n ~ {LINEAR_TERMS}"
    rate = CLAIMS[:450]["n"].sum() / CLAIMS[:450]["years"].sum()
    assert_allclose(poisson_run.models["baseline"].predict(test), rate * test["years"])
    for name, model in poisson_run.models.items():
        predicted = model.predict(test)
        assert_allclose(model.predict(test.eval("years = 2 * years")), 2 * predicted)
        assert_allclose(
            leaderboard.loc[name, "test_deviance"],
            mean_tweedie_deviance(test["n"], predicted, power=1),
        )
        assert_allclose(
            leaderboard.loc[name, "test_total_ratio"], predicted.sum() / test["n"].sum()
        )


def test_every_family_model_is_saved_and_served(poisson_run):
    directories = sorted(poisson_run.save("saved").glob("models/*/model"))
    for directory, model in zip(directories, poisson_run.models.values(), strict=True):
        expected = model.predict(CLAIMS)
        assert_allclose(mlflow.pyfunc.load_model(directory).predict(CLAIMS), expected, rtol=1e-12)
        assert_allclose(pickle.loads(pickle.dumps(model)).predict(CLAIMS), expected, rtol=1e-12)
        assert rt.load_model(directory).summary() == model.summary()


def test_promotion_and_compare_use_deviance(poisson_run):
    uri = poisson_run._publisher.store.uri
    deviance = poisson_run.leaderboard["test_deviance"]
    poisson_run.promote("claims", "gam")
    with pytest.raises(rt.PromotionRefused, match=f"deviance {deviance['glm']:.6g} against"):
        rt.promote(poisson_run.run_id, "claims", "glm", tracking_uri=uri, data=CLAIMS[450:])
    with pytest.raises(rt.PromotionRefused, match="outside the poisson family's range"):
        poisson_run.promote("claims", "boost", data=make_claim_data(seed=1).eval("n = n - 1"))
    assert rt.compare(poisson_run, tracking_uri=uri).attrs["verdict"] == poisson_run.verdict


def test_a_logical_response_in_a_file(store):
    columns = CLAIMS[["any", "age", "years", "power"]]
    columns[:400].to_csv("a.csv", index=False)
    columns[400:].to_csv("b.csv", index=False)
    models = {"few": rt.GLM("any ~ power"), "probit": rt.GLM(link="probit")}
    run = rt.run("a.csv", "any", test="b.csv", family="binomial", models=models, cv=3)
    run.promote("any", "few", force=True)
    decision = rt.promote(run.run_id, "any")
    assert_allclose(
        decision.comparison.challenger_value, run.leaderboard.loc["probit", "test_deviance"]
    )
    with pytest.raises(rt.SettingError, match="is a classifier"):
        run.fit("labels", LogisticRegression())


def test_models_that_set_a_family_or_link_keep_it():
    models = {
        "ols": "ols",
        "normal": rt.GLM("cost ~ years", link="identity"),
        "heavier": rt.GLM(power=1.7),
        "logged": rt.OLS("log1p(cost) ~ age + years"),
        "straight": LinearRegression(),
        "counts": PoissonRegressor(),
    }
    results = evaluate_models(CLAIMS, f"cost ~ {LINEAR_TERMS}", models, family="tweedie", cv=3)[1]
    assert list(results) == ["baseline", "glm", "normal", "heavier", "logged", "counts"]
    settings = [
        (results[name].params["family"], results[name].params["power"])
        for name in list(results)[1:4]
    ]
    assert settings == [("tweedie", 1.5), ("gaussian", None), ("tweedie", 1.7)]
    totals_checks = [
        (check.model, check.message)
        for result in results.values()
        for check in result.checks
        if check.code == "totals_off"
    ]
    assert [name for name, _ in totals_checks] == ["logged"]
    assert "'tweedie' for amounts" in totals_checks[0][1]


def test_one_theta_ranks_a_negative_binomial_study():
    frame = CLAIMS.assign(n=(CLAIMS["size"] * CLAIMS["years"]).round())
    study, results = evaluate_models(
        frame, f"n ~ {LINEAR_TERMS}", ["glm"], family="negative_binomial", cv=3, metric="mae"
    )
    assert study.family.shape == approx(results["glm"].metrics["theta"], rel=1e-3)
    rows = results["glm"].held_out
    reference_family = NegativeBinomial(alpha=1 / study.family.shape)
    expected = reference_family.deviance(rows["actual"], rows["predicted"]) / len(rows)
    assert_allclose(results["glm"].metrics["cv_deviance"], expected)


@pytest.mark.parametrize(
    ("formula", "message"), [("log1p(n) ~ age", "must be a column"), ("power ~ age", "outside")]
)
def test_study_rejects_a_response_that_is_invalid_for_its_family(formula, message):
    with pytest.raises(rt.RegtrackError, match=message):
        rt.run(CLAIMS, formula, family="poisson")
    assert not Path("mlflow.db").exists()


def test_totals_check_fails_only_for_the_log_transformed_response():
    def has_totals_warning(formula, seed):
        frame = make_claim_data(400, seed).eval("size = size ** 2 / rate")
        [_, result] = evaluate_models(frame, formula, ["ols"], cv=5)[1].values()
        return any(check.code == "totals_off" for check in result.checks)

    assert not any(has_totals_warning("size ~ age + power", seed) for seed in range(10))
    assert all(has_totals_warning("log(size) ~ age + power", seed) for seed in range(10))
