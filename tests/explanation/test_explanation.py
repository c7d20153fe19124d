"""Known effects and importances, recovered from simulated data."""

import re
import subprocess
import sys
from io import StringIO

import numpy as np
import pandas as pd
import pytest
from evaluating import fit_study
from helpers import ROOT, load_dataset, make_house_data
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression

import regtrack as rt
from regtrack.report.plots.canvas import shorten_distinctly

pytestmark = pytest.mark.plots


def make_simulated_data(row_count=3000, seed=0):
    """Return data in which b is correlated with a, and scaled_c nearly duplicates c.

    The slope of d is 1 or 3, depending on kind. The noise has variance 1.
    """
    generator = np.random.default_rng(seed)
    a, other, c, d, irrelevant, noise = generator.normal(size=(6, row_count))
    kind = generator.choice(["p", "q"], row_count)
    frame = pd.DataFrame(
        {"a": a, "b": 0.8 * a + 0.6 * other, "c": c, "d": d, "irrelevant": irrelevant}
    )
    y = 3 * a + 2 * c + d * np.where(kind == "q", 3, 1) + 2 * (kind == "q") + noise
    return frame.assign(scaled_c=10 * c + 0.1 * generator.normal(size=row_count), kind=kind, y=y)


@pytest.fixture(scope="module")
def study_results():
    models = {
        "lm": rt.OLS("y ~ a + b + c + d * kind + irrelevant + scaled_c"),
        "boost": rt.Boost(),
        "forest": rt.Forest(n_estimators=50, max_features=5),
        "external": HistGradientBoostingRegressor(max_iter=60),
        "blend": rt.Blend(),
    }
    return fit_study(make_simulated_data(), "y ~ .", models)


def estimate_slope(effect):
    inner = effect[effect["value"].abs() < 1.5]
    return np.polyfit(inner["value"], inner["prediction"], 1)[0]


@pytest.mark.parametrize("name", ["lm", "boost", "forest", "external", "blend"])
def test_effects_and_importances_are_recovered(study_results, name):
    explanation = study_results.explain(name)
    tolerance = {"forest": 0.25, "external": 0.15}.get(name, 0.1)
    for variable, expected in {"a": 3, "b": 0, "c": 2, "d": 2, "irrelevant": 0}.items():
        assert estimate_slope(explanation.effects[variable]) == pytest.approx(
            expected, abs=3 * tolerance
        )
    levels = explanation.effects["kind"].set_index("value")["prediction"]
    assert levels["q"] - levels["p"] == pytest.approx(2, rel=2 * tolerance)
    # Permutation adds twice the variance of what the variable explains to the squared error.
    table = explanation.importance
    error = study_results.outcomes[name].result.fold_losses.error
    for variable, variance in {"a": 9, "c": 4, "d": 5, "kind": 2}.items():
        expected = (error**2 + 2 * variance) ** 0.5 - error
        assert table["importance"][variable] == pytest.approx(expected, rel=2 * tolerance)
    assert table["importance"][["b", "irrelevant"]].abs().max() < tolerance
    assert table.loc["scaled_c"].tolist() == [*table.loc["c"].tolist()[:3], "c"]
    assert table["importance"].is_monotonic_decreasing
    assert (table["low"] <= table["importance"]).all()
    assert explanation.drivers[0].sentence.startswith("As a goes from -2.")
    assert "predicted y rises by 1" in explanation.drivers[0].sentence


def test_importance_ignores_the_test_rows_and_overfitting():
    train = make_simulated_data(300)
    test_sets = [make_simulated_data(100, seed) for seed in (1, 2)]
    models = {"deep": rt.Tree(cp=0, min_samples_split=2)}
    first, second = (
        fit_study(train, "y ~ .", models, test=test).explain("deep") for test in test_sets
    )
    pd.testing.assert_frame_equal(first.importance, second.importance)
    assert first.importance["low"]["irrelevant"] <= 0


@pytest.mark.parametrize("settings", [{"cv": 0}, {"group": "site"}, {"time": "day"}])
def test_effects_under_an_exposure_are_rates_whatever_the_folds(settings):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": generator.uniform(0, 2, 4000), "years": generator.uniform(1, 3, 4000)}
    )
    frame = frame.assign(site=np.arange(4000) % 40, day=np.arange(4000))
    frame["n"] = generator.poisson(frame["years"] * np.exp(frame["x"]))
    results = fit_study(frame, "n ~ x + offset(log(years))", ["glm"], family="poisson", **settings)
    explanation = results.explain("glm")
    assert (explanation.metric, list(explanation.importance.index)) == ("deviance", ["x"])
    effect = explanation.effects["x"]
    assert effect["prediction"].tolist() == pytest.approx(np.exp(effect["value"]), rel=0.05)


def test_recoded_factors_are_grouped_and_a_trend_excludes_weekday_effects():
    generator = np.random.default_rng(0)
    days = np.arange(1000)
    code = generator.integers(5, size=1000)
    frame = pd.DataFrame({"day": pd.Timestamp("2020-01-06") + pd.to_timedelta(days, "D")})
    frame = frame.assign(code=np.array([3, 1, 4, 0, 2])[code], label=np.array(list("abcde"))[code])
    frame["y"] = days / 100 + 50 * (days % 7 == 5) + code + generator.normal(size=1000) / 10
    explanation = fit_study(frame, "y", ["ols"]).explain("ols")
    assert explanation.importance["shuffled_with"]["code"] == "label"
    trend = explanation.effects["day"]
    steps = trend["prediction"].diff() / trend["value"].diff().dt.days
    assert steps[1:].tolist() == pytest.approx([0.01] * (len(trend) - 1), abs=0.004)


def make_mixed_type_data(row_count=900):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(row_count, 3)), columns=["x", "z", "e"])
    return frame.assign(
        incomplete=frame["z"].mask(generator.random(row_count) < 0.3),
        day=pd.date_range("2020-01-01", periods=row_count),
        hour=pd.date_range("2020-01-01", periods=row_count, freq="h"),
        city=[f"c{i}" for i in np.r_[np.arange(row_count - 60) % 20, 20 + np.arange(60) % 6]],
        lat=generator.uniform(47.601, 47.639, row_count),
        w=np.where(np.arange(row_count) % 3, 1.0, 100.0),
    )


@pytest.mark.parametrize(
    ("column", "signal", "expected_pattern"),
    [
        (
            "incomplete",
            lambda data: 10 * data["incomplete"].isna(),
            r"incomplete is missing, and (9\.9|10)",
        ),
        ("day", lambda data: 10 * (data["day"].dt.day_of_week == 5), r"day is a Saturday, and 10"),
        ("hour", lambda data: 10 * (data["hour"].dt.hour == 8), r"hour is at 08:00, and 10"),
        ("city", lambda data: 20 * (data["city"] == "c25"), r"city is c25, and 20"),
        ("lat", lambda data: 100 * data["lat"], r"from 47\.60\d+ to 47\.63\d+, predicted y rises"),
        ("x", lambda data: data["x"].where(data["x"] < 2.6, 900), "x has no consistent direction"),
    ],
)
def test_a_sentence_describes_the_source_of_the_importance(column, signal, expected_pattern):
    frame = make_mixed_type_data()
    frame["y"] = signal(frame) + frame["e"] / 10
    frame["x"] = signal(frame) if column == "x" else frame["x"]
    explanation = fit_study(frame[[column, "y"]], "y", ["ols"], test_size=0).explain("ols")
    assert re.search(expected_pattern, explanation.drivers[0].sentence)


def test_a_pure_interaction_has_no_direction_and_effects_are_weighted():
    frame = make_mixed_type_data().assign(y=lambda data: 3 * data["x"] * data["z"] + data["e"])
    explanation = fit_study(frame, "y ~ x * z", ["ols"]).explain("ols")
    assert ["no consistent direction" in driver.sentence for driver in explanation.drivers] == [
        True,
        True,
    ]
    frame = frame.assign(heavy=frame["w"] > 1, y=np.where(frame["w"] > 1, 2, -2) * frame["x"])
    explanation = fit_study(frame, "y ~ x * heavy", ["ols"], weights="w").explain("ols")
    assert estimate_slope(explanation.effects["x"]) == pytest.approx(1.92, abs=0.1)


def test_an_unseen_group_has_no_importance():
    frame = make_mixed_type_data().assign(site=np.arange(900) % 30)
    frame["y"] = frame["x"] + 3 * frame["z"][frame["site"]].to_numpy() + frame["e"]
    explanation = fit_study(frame, "y ~ x + (1 | site)", ["gam"], group="site").explain("gam")
    assert explanation.importance["importance"]["site"] == 0


def test_explanations_disclose_no_row_value_or_unique_level():
    frame = make_mixed_type_data(300).assign(
        who=[f"person {i}" if i % 2 else "ab"[i % 4 // 2] for i in range(300)]
    )
    frame["y"] = frame["x"] + 3 * (frame["who"] == "a")
    results = fit_study(frame[["x", "who", "y"]], "y ~ x + who", ["tree"], test_size=0)
    explanation = results.explain("tree")
    assert not explanation.effects["x"]["value"].isin(frame["x"]).any()
    assert explanation.effects["x"]["value"].is_monotonic_increasing
    assert (
        set(explanation.effects["who"]["value"])
        == set(results.models["tree"].get_background()["who"])
        == {*"ab"}
    )


def test_a_rare_levels_contribution_is_measured_from_the_mean():
    frame = make_mixed_type_data().assign(y=lambda data: 20 * (data["city"] == "c25") + data["e"])
    contributions = rt.OLS("y ~ city").fit(frame).contributions(frame)
    assert contributions["base"].to_numpy() == pytest.approx(frame["y"].mean())


def test_a_linear_models_contributions_are_its_centred_terms():
    frame = make_simulated_data(320)
    model = rt.OLS("y ~ a + b").fit(frame)
    contributions = model.contributions(frame)
    beta = model.coefficients_["estimate"]
    assert contributions.attrs["method"] == "exact"
    assert contributions["a"].to_numpy() == pytest.approx(
        beta["a"] * (frame["a"] - frame["a"].mean())
    )
    assert contributions["base"].to_numpy() == pytest.approx(frame["y"].mean())
    # Sampled Shapley values are exact for an additive model, so a third-party one must agree.
    formula = "y ~ a + b + c + d"
    results = fit_study(frame, formula, {"native": rt.OLS(), "external": LinearRegression()}, cv=0)
    native, external = (
        results.models[name].contributions(frame) for name in ("native", "external")
    )
    assert external.attrs["method"] == "approximate"
    pd.testing.assert_frame_equal(native, external)


@pytest.mark.parametrize("name", ["lm", "boost", "forest", "external", "blend"])
def test_contributions_sum_to_the_prediction_and_are_attributed_correctly(study_results, name):
    model = study_results.models[name]
    new_rows = make_simulated_data(40, seed=1)
    contributions = model.contributions(new_rows)
    assert contributions.sum(axis=1).to_numpy() == pytest.approx(model.predict(new_rows))
    assert np.polyfit(new_rows["a"], contributions["a"], 1)[0] == pytest.approx(3, abs=0.6)
    assert contributions["irrelevant"].abs().mean() < 0.15
    assert model.contributions(new_rows[7:8]).iloc[0].tolist() == pytest.approx(
        contributions.iloc[7].tolist()
    )


@pytest.mark.parametrize(
    ("model", "link"),
    [
        (rt.OLS("log(y) ~ ns(a, 3) * kind + I(b * c) + a:b:c:d"), np.log),
        (rt.GAM("y ~ te(a, b) + s(c) + (1 | kind) + offset(d / 9)", family="poisson"), np.log),
        (rt.Boost("y ~ a + kind + offset(d / 9)", family="poisson"), np.log),
        (rt.Lasso("y ~ .", impute=True), np.asarray),
        (rt.OLS("y ~ 1"), np.asarray),
    ],
)
def test_contributions_sum_on_the_links_scale(model, link):
    frame = make_simulated_data(300).assign(y=lambda data: np.exp(data["y"] / 5).round() + 1)
    new_rows = frame[:20].assign(a=lambda data: data["a"].mask(data.index == 3))
    contributions = model.fit(frame).contributions(new_rows)
    total = contributions.sum(axis=1, skipna=False).to_numpy()
    assert total == pytest.approx(link(model.predict(new_rows)), nan_ok=True)


def test_a_format_1_model_requires_its_training_rows():
    model = rt.load_model(min((ROOT / "tests/fixtures/format1/models").glob("*/model")))
    with pytest.raises(rt.SettingError, match="Pass its training frame"):
        model.contributions(make_house_data())


def test_explanations_are_logged_and_the_command_adds_contributions(store, client):
    frame = make_simulated_data(300)
    run = rt.run(frame, "y ~ .", models=["lasso", "stepwise", "tree"], cv=5)

    def list_explanation_paths():
        return {artifact.path for artifact in client.list_artifacts(run.run_id, "explanations")}

    assert list_explanation_paths() == {f"explanations/{name}" for name in (run.best, run.simplest)}
    assert run.explain("tree").importance.index[0] == "a"
    assert "explanations/tree" in list_explanation_paths()
    with pytest.raises(rt.SettingError, match="no model 'tre'"):
        run.explain("tre")
    for name in ("lasso", "stepwise"):
        path = client.download_artifacts(run.leaderboard["run_id"][name], "tables/selection.csv")
        assert pd.read_csv(path, index_col="term")["share_of_folds"]["a"] == 1

    frame[:5].to_csv("new.csv", index=False)
    command = ["predict", run.leaderboard["model_uri"]["tree"], "new.csv", "--contributions"]
    process = subprocess.run(
        [sys.executable, "-m", "regtrack", *command, "--interval", "prediction"],
        capture_output=True,
        text=True,
        check=True,
    )
    table = pd.read_csv(StringIO(process.stdout))
    tree = run.models["tree"]
    assert table["contribution_a"].tolist() == pytest.approx(tree.contributions(frame[:5])["a"])
    assert table["upper"].tolist() == pytest.approx(tree.predict(frame[:5], "prediction")["upper"])


def test_a_coefficient_plot_averages_interactions_and_names_the_reference():
    def get_coefficient_plot_table(model, frame):
        return model.fit(frame).build_report(model.get_training_rows()).plots["coefficients"].table

    frame = make_simulated_data().assign(d=lambda data: data["d"] + 10)
    table = get_coefficient_plot_table(rt.OLS("y ~ a + poly(c, 2) + d * kind"), frame)
    assert list(table.index) == ["a", "d *", "kind: q vs p *"]
    assert table["value"].tolist() == pytest.approx([3, 2, 2], abs=0.15)
    boston = get_coefficient_plot_table(rt.Stepwise("medv ~ .^2"), load_dataset("boston"))["value"]
    assert boston["lstat *"] < 0 < boston["rm *"]


def test_long_names_that_differ_stay_different():
    names = [f"monthly_spend_{part}_in_euros_total" for part in ("north", "south", "northeast")]
    shortened = shorten_distinctly([*names, names[0]], 18)
    assert (len(set(shortened)), shortened[0]) == (3, shortened[3])
    assert max(map(len, shortened)) < 22
