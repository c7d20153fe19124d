"""Predictions far outside the response's range are flagged, reported and refused."""

import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models
from helpers import make_house_data

import regtrack as rt
from regtrack.evaluation.ranking import rank_models

CHECK_CODE = "explosive_predictions"


def make_claims(seed=0, row_count=1000):
    """Return claims whose cost is a power of `sum_insured`, so that a log link on it explodes."""
    generator = np.random.default_rng(seed)
    sum_insured = np.exp(generator.normal(12, 1.5, row_count))
    tier = generator.choice(list("abc"), row_count)
    cost = generator.gamma(2, sum_insured**0.4 * np.exp(2 * (tier == "a")) / 2)
    return pd.DataFrame({"sum_insured": sum_insured, "tier": tier, "cost": cost})


def get_check_codes(result):
    return {check.code for check in result.checks}


def test_explosive_best_model_is_reported_and_refused(store):
    run = rt.run(make_claims(), "cost", family="gamma", models=["glm"], cv=3, n_jobs=1)
    total_ratio = run.leaderboard.loc["glm", "cv_total_ratio"]
    messages = {check.code: check.message for check in run.checks}
    assert (run.best, total_ratio > 50) == ("glm", True)
    assert f"{total_ratio:.1f} times the actual total" in messages[CHECK_CODE]
    assert "totals_off" in messages
    assert "not safe to use" in run.verdict
    assert rt.compare(run).attrs["verdict"] == run.verdict
    for run_id in (run.run_id, run.leaderboard.loc["glm", "run_id"]):
        with pytest.raises(rt.PromotionRefused, match=CHECK_CODE):
            rt.promote(run_id, "cost")
    assert run.promote("cost", force=True).outcome == "forced"


@pytest.mark.parametrize("cv", [0, 3])
@pytest.mark.parametrize(
    ("formula", "family", "area"),
    [
        ("price ~ area", "gamma", 2500),
        ("price ~ area", "quasipoisson", 2500),
        ("price ~ area", "tweedie", 2500),
        ("log(price) ~ area", "gaussian", 2500),
        ("sqrt(price) ~ area", "gaussian", 10_000),
        ("price ~ area", "gaussian", -100_000),
        ("change ~ poly(area, 3)", "gaussian", 2500),
    ],
)
def test_explosion_on_test_rows_alone_is_flagged(formula, family, area, cv):
    rows = make_house_data(400).eval("change = price - 300")
    rows.loc[350, "area"] = area
    model = "ols" if family == "gaussian" else "glm"
    results = evaluate_models(rows[:300], formula, [model], test=rows[300:], family=family, cv=cv)[
        1
    ]
    [message] = [check.message for check in results[model].checks if check.code == CHECK_CODE]
    assert message.startswith("In the test set")
    assert "for row 50 (by position, from 0)" in message
    assert ("not safe to use" in rank_models(list(results.values())).verdict) == bool(cv)


def test_log_response_with_a_low_total_is_promoted(store):
    generator = np.random.default_rng(1)
    x = generator.normal(size=1000)
    rows = pd.DataFrame({"x": x, "y": generator.lognormal(x, 0.93)})
    run = rt.run(rows, "log(y) ~ x", models=["ols"], cv=5, n_jobs=1)
    assert run.leaderboard.loc["ols", "cv_total_ratio"] == pytest.approx(0.65, abs=0.07)
    assert {"totals_off", CHECK_CODE} & {check.code for check in run.checks} == {"totals_off"}
    assert run.promote("y").outcome == "promoted"


@pytest.mark.parametrize("seed", range(10))
def test_correct_model_of_a_heavy_tailed_response_is_not_flagged(seed):
    formula = "cost ~ log(sum_insured) + tier"
    result = evaluate_models(make_claims(seed, 300), formula, ["glm"], family="gamma", cv=3)[1][
        "glm"
    ]
    assert not {CHECK_CODE, "totals_off"} & get_check_codes(result)


def test_correct_extrapolation_is_not_flagged():
    rows = make_house_data(300).assign(day=range(300)).eval("price = price * exp(day / 30)")
    result = evaluate_models(rows, "log(price) ~ day + area", ["ols"], time="day", cv=3)[1]["ols"]
    assert CHECK_CODE not in get_check_codes(result)


def test_one_explosive_prediction_is_not_diluted_by_a_large_test_set(store):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"x": generator.uniform(0, 1, 3000)})
    frame["y"] = generator.gamma(50, np.exp(3 * frame["x"]) / 50)
    frame.loc[2999, "x"] = 2.6
    settings = {"family": "gamma", "models": ["glm"], "cv": 3, "n_jobs": 1}
    run = rt.run(frame[:500], "y ~ x", test=frame[500:], **settings)
    assert run.leaderboard.loc["glm", "test_total_ratio"] < 1.2
    (message,) = (check.message for check in run.checks if check.code == CHECK_CODE)
    assert "its RMSE is" in message
