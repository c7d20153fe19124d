"""Tests of the verdict that summarises a ranking."""

import pytest
from evaluating import evaluate_models, make_noise_data
from helpers import make_house_data

import regtrack as rt
from regtrack.evaluation.ranking import rank_models


@pytest.mark.parametrize("seed", range(3))
def test_no_model_is_significantly_better_than_the_baseline_on_pure_noise(seed):
    results = evaluate_models(make_noise_data(200, 8, seed), "y", None, cv=5, test_size=0)[1]
    ranking = rank_models(list(results.values()))
    assert ranking.leaderboard["tied"]["baseline"]
    assert "No model is significantly better than the baseline" in ranking.verdict


def test_verdict_names_the_simplest_non_inferior_model():
    frame = make_house_data(1000)
    frame["price"] += 1.5 * frame["noise"]
    models = {"all": rt.OLS(), "fewer": rt.OLS("price ~ . - noise"), "poor": rt.OLS("price ~ area")}
    ranking = rank_models(list(evaluate_models(frame, "price", models)[1].values()))
    assert (ranking.best, ranking.simplest) == ("all", "fewer")
    assert "shown to be nearly as good is fewer, at 11.9" in ranking.verdict
