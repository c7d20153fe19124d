"""`metric=` determines the ranking, the intervals, the MLflow views and the promotion gate."""

import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models
from helpers import assert_allclose, make_house_data
from sklearn.linear_model import QuantileRegressor
from sklearn.metrics import (
    mean_absolute_error,
    mean_pinball_loss,
    mean_poisson_deviance,
    median_absolute_error,
    r2_score,
)

import regtrack as rt
from regtrack.evaluation.metrics import Metric, choose_metric, register
from regtrack.evaluation.ranking import rank_models

MODELS = {"mean": rt.OLS(), "median": QuantileRegressor(alpha=0, solver="highs")}


def make_skewed_data(row_count, seed):
    """Return data on which the conditional mean is best by RMSE, and the median by MAE."""
    generator = np.random.default_rng(seed)
    x = generator.normal(size=row_count)
    return pd.DataFrame(
        {
            "x": x,
            "y": 9 * x + 20 * (generator.random(row_count) < 0.2) + generator.random(row_count),
        }
    )


def rank_by_metric(metric, frame=None, **settings):
    frame = make_skewed_data(400, 0) if frame is None else frame
    return rank_models(
        list(evaluate_models(frame, "y ~ x", MODELS, metric=metric, cv=5, **settings)[1].values())
    )


@pytest.mark.parametrize(
    ("metric", "best", "label"),
    [
        ("rmse", "mean", "RMSE"),
        ("mae", "median", "MAE"),
        (median_absolute_error, "median", "median_absolute_error"),
        (r2_score, "mean", "r2_score"),
    ],
)
def test_the_metric_selects_the_best_model(metric, best, label):
    ranking = rank_by_metric(metric)
    assert ranking.verdict.startswith(f"{best} is best, with a cross-validated {label} of")
    values = ranking.leaderboard[f"cv_{ranking.metric.name}"]
    assert_allclose(ranking.leaderboard["diff"], (values - values[best]).abs())
    assert ranking.leaderboard.columns[0] == values.name
    assert not ranking.leaderboard.loc["baseline", "tied"]


@pytest.mark.parametrize("weights", [None, "w"])
def test_a_function_matches_the_equivalent_builtin_metric(weights):
    frame = make_skewed_data(400, 0).assign(w=np.linspace(1, 3, 400))
    builtin_leaderboard, function_leaderboard = (
        rank_by_metric(metric, frame, weights=weights).leaderboard
        for metric in ("mae", mean_absolute_error)
    )
    names = ["cv_{}", "cv_{}_se", "test_{}", "diff", "diff_low", "diff_high"]
    assert_allclose(
        function_leaderboard[[name.format("mean_absolute_error") for name in names]],
        builtin_leaderboard[[name.format("mae") for name in names]],
    )


def test_a_function_receives_all_held_out_rows_at_once(monkeypatch):
    monkeypatch.setattr("regtrack.evaluation.predictions.MAX_COLLECTED_ROWS", 20)
    frame = make_house_data(100)
    study, results = evaluate_models(
        frame, "price", {"m": rt.OLS()}, metric=r2_score, cv=4, test_size=0
    )
    predicted = np.zeros(100)
    folds = study.table.split_ids
    for fold in range(4):
        predicted[folds == fold] = (
            rt.OLS("price").fit(frame[folds != fold]).predict(frame[folds == fold])
        )
    assert_allclose(results["m"].metrics["cv_r2_score"], r2_score(frame["price"], predicted))


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("mea", "Did you mean 'mae'"),
        (lambda actual, predicted: np.mean(predicted - actual), "cannot rank models"),
        (lambda actual: 0, "must return a number"),
        (lambda actual, predicted: actual - predicted, "must return a number"),
    ],
)
def test_a_metric_that_cannot_rank_is_refused(tmp_path, metric, message):
    with pytest.raises(rt.SettingError, match=message):
        rt.run(make_house_data(), "price", metric=metric)
    assert not list(tmp_path.iterdir())


def compute_hit_rate(actual, predicted):
    return np.mean(np.abs(actual - predicted) <= 10)


@pytest.mark.parametrize("seed", range(20))
def test_metric_direction_is_inferred_on_skewed_and_zero_inflated_responses(seed):
    generator = np.random.default_rng(seed)
    sizes = generator.lognormal(3, 3, 60)
    counts = generator.poisson(9, 60) * (generator.random(60) < 0.2)
    assert choose_metric(compute_hit_rate, sizes).higher_is_better
    for loss in (median_absolute_error, mean_poisson_deviance):
        assert not choose_metric(loss, counts.astype(float)).higher_is_better


def test_a_loss_cannot_be_registered_as_a_score():
    with pytest.raises(rt.SettingError, match="lower is better"):
        register(Metric("close", higher_is_better=True, loss=np.isclose))


def test_functions_that_share_a_name_are_compared_only_if_they_agree(store):
    low, low_repeat, high = (
        rt.run(make_skewed_data(100, 0), "y", models={"ols": rt.OLS()}, cv=3, metric=metric)
        for metric in [partial(mean_pinball_loss, alpha=alpha) for alpha in (0.1, 0.1, 0.9)]
    )
    assert len(rt.compare([low, low_repeat])) == 4
    with pytest.raises(rt.DataError, match="different metrics"):
        rt.compare([low, high])


def test_a_metric_that_is_nan_for_the_baseline_does_not_block_promotion(store):
    def compute_correlation(actual, predicted):
        return np.corrcoef(actual, predicted)[0, 1] if np.ptp(predicted) else np.nan

    run = rt.run(
        make_skewed_data(200, 0), "y", models={"ols": rt.OLS()}, cv=0, metric=compute_correlation
    )
    with pytest.raises(rt.SettingError, match="metric"):
        run.promote("first", "ols", metric="nonsense")
    assert run.promote("first", "ols").outcome == "promoted"


def test_views_comparisons_and_the_gate_follow_the_metric(store, client):
    frame = make_skewed_data(400, 0)
    new_rows = make_skewed_data(900, 1)
    runs = {
        name: rt.run(frame, "y", models=MODELS, metric=metric, cv=3, n_jobs=1)
        for name, metric in {"rmse": "rmse", "mae": "mae", "r2_score": r2_score}.items()
    }
    tags = client.get_experiment(runs["mae"].experiment_id).tags
    for name, run in runs.items():
        view = json.loads(json.loads(tags[f"mlflow.sharedViewState.study-{run.run_id}"])["state"])
        assert view["orderByKey"] == view["selectedColumns"][0] == f"metrics.`cv_{name}`"
        assert view["orderByAsc"] == (name != "r2_score")
        stored = rt.compare(run)
        assert stored.attrs["verdict"] == run.verdict
        assert_allclose(stored["diff_high"], run.leaderboard["diff_high"])

        run.promote(name, "median")
        decision = run.promote(name, "mean", data=new_rows, dry_run=True)
        assert decision.outcome == ("refused" if name == "mae" else "promoted")
        comparison = decision.comparison
        assert comparison.diff_low < comparison.diff < comparison.diff_high
        assert (comparison.metric, comparison.diff_low > 0) == (name, name == "mae")
    assert_allclose(
        comparison.challenger_value, r2_score(new_rows["y"], run.models["mean"].predict(new_rows))
    )
    with pytest.raises(rt.DataError, match="different metrics"):
        rt.compare()
    with pytest.raises(rt.SettingError, match=r"function r2_score.*Give it again"):
        rt.promote(run.run_id, name, "mean", data=new_rows)
    assert (
        rt.promote(run.run_id, name, "mean", data=new_rows, metric="mae", dry_run=True).outcome
        == "refused"
    )
    assert (
        rt.promote(run.run_id, name, "mean", data=new_rows, metric=r2_score).outcome == "promoted"
    )
