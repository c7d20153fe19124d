"""Conformal prediction intervals have their nominal coverage, at low and high noise levels."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from evaluating import fit_study

import regtrack as rt


def make_heteroscedastic_data(row_count, seed):
    """Return data whose noise is skewed, grows with the mean, and is tripled where kind is b."""
    generator = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"x": generator.uniform(1, 10, row_count), "kind": generator.choice([*"ab"], row_count)}
    )
    scale = frame["x"] * np.where(frame["kind"] == "b", 3, 1)
    mean = 10 * frame["x"] + 8 * (frame["kind"] == "b")
    return frame.assign(y=mean + scale * (generator.gamma(4, size=row_count) - 4) / 2)


def is_covered(model, new_rows, level=0.9):
    intervals = model.predict(new_rows, interval="prediction", level=level)
    return new_rows["y"].between(intervals["lower"], intervals["upper"])


@pytest.mark.parametrize("name", ["lasso", "gam", "forest", "boost", "blend"])
def test_intervals_have_conditional_coverage(study_results, name):
    new_rows = make_heteroscedastic_data(8000, 1)
    model = study_results.models[name]
    covered = is_covered(model, new_rows)
    assert covered.mean() == pytest.approx(0.9, abs=0.02)
    assert (
        covered.groupby([pd.qcut(new_rows["x"], 4), new_rows["kind"]], observed=True).mean().min()
        > 0.8
    )
    # This forest is biased in the tails, where a narrow interval widens to include its prediction.
    assert 0.47 < is_covered(model, new_rows, 0.5).mean() < (0.6 if name == "forest" else 0.53)
    assert study_results.outcomes[name].result.metrics["test_coverage"] == pytest.approx(
        0.9, abs=0.04
    )


@pytest.fixture(scope="module")
def study_results():
    models = {"lasso": rt.Lasso(), "gam": rt.GAM(), "forest": rt.Forest(n_estimators=200)}
    return fit_study(
        make_heteroscedastic_data(3000, 0), "y", models | {"boost": rt.Boost(), "blend": rt.Blend()}
    )


def test_small_studies_cover_on_average_and_reject_unattainable_levels():
    models = [
        fit_study(
            make_heteroscedastic_data(30, seed), "y ~ .", ["ridge"], test_size=0, cv=5
        ).models["ridge"]
        for seed in range(30)
    ]
    new_rows = make_heteroscedastic_data(1000, 99)
    assert 0.87 < np.mean([is_covered(model, new_rows).mean() for model in models]) < 0.95
    with pytest.raises(rt.SettingError, match=r"30 held-out errors.*at most 0\.9677"):
        is_covered(models[0], new_rows, 0.99)


def test_ols_keeps_parametric_intervals_and_a_standalone_tree_raises():
    frame = make_heteroscedastic_data(200, 0)
    study_model = fit_study(frame, "y ~ .", ["ols"], test_size=0).models["ols"]
    pd.testing.assert_frame_equal(
        study_model.predict(frame, "prediction"),
        rt.OLS("y ~ .").fit(frame).predict(frame, "prediction"),
    )
    with pytest.raises(rt.SettingError, match="Fit it in a study"):
        rt.Tree("y ~ .").fit(frame).predict(frame, "prediction")


@pytest.mark.parametrize(("family", "upper_bound"), [("poisson", np.inf), ("binomial", 1)])
def test_intervals_stay_within_the_family_support(family, upper_bound):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"x": generator.normal(size=3000)})
    frame["y"] = np.minimum(generator.poisson(np.exp(frame["x"])), upper_bound)
    results = fit_study(frame[:1500], "y ~ x", ["glm"], family=family)
    assert results.outcomes["baseline"].result.metrics["test_coverage"] > 0.87
    model = results.models["glm"]
    intervals = model.predict(frame, "prediction", 0.9)
    assert (intervals["lower"].min(), intervals["upper"].max() <= upper_bound) == (0, True)
    assert is_covered(model, frame[1500:]).mean() > 0.87


def test_intervals_cover_unseen_groups_and_increased_noise():
    generator = np.random.default_rng(0)
    site = np.arange(6000) // 20
    frame = pd.DataFrame({"site": site, "mark": generator.normal(size=300)[site]})
    frame["y"] = 5 * generator.normal(size=300)[site] + generator.normal(size=6000)
    model = fit_study(frame[:3000], "y ~ mark", ["forest"], group="site", cv=5).models["forest"]
    assert is_covered(model, frame[3000:]).mean() > 0.8

    frame = pd.DataFrame({"day": np.arange(3000), "x": generator.normal(size=3000)})
    frame["y"] = frame["x"] + generator.normal(size=3000) * np.where(frame["day"] < 900, 1, 5)
    model = fit_study(frame[:2000], "y ~ x", ["ridge"], time="day", test_size=0).models["ridge"]
    assert is_covered(model, frame[2000:]).mean() == pytest.approx(0.9, abs=0.025)


def test_undercoverage_of_test_rows_raises_a_check(study_results):
    drifted = make_heteroscedastic_data(300, 1).assign(y=lambda data: data["y"] + 30)
    results = fit_study(make_heteroscedastic_data(300, 0), "y ~ .", ["ridge"], test=drifted)
    assert "ranges_too_narrow" in {check.code for check in results.checks}
    assert "ranges_too_narrow" not in {check.code for check in study_results.checks}


def test_a_served_model_returns_the_same_intervals(store, set_tracking_uri):
    frame = make_heteroscedastic_data(600, 0)
    run = rt.run(frame, "y", models=["tree"])
    set_tracking_uri(store)
    served = mlflow.pyfunc.load_model(run.leaderboard["model_uri"]["tree"])
    pd.testing.assert_frame_equal(
        served.predict(frame, params={"interval": "prediction", "level": 0.8}),
        run.models["tree"].predict(frame, "prediction", 0.8),
    )
