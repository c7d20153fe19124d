"""Promoting a model that is refitted on all the rows."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, assert_allclose, make_hourly_data, make_house_data
from pytest import approx
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import regtrack as rt

FRAME = make_house_data(400)
NEW_ROWS = make_house_data(3000, seed=1)
CHAMPION_URI = "models:/homes@champion"
DEMAND_FORMULA = "demand ~ counter + warmth + price + weekday"


def run_study(data=FRAME, formula="price ~ .", models=("ols",), **settings):
    return rt.run(data, formula, models=models, **{"cv": 3} | settings)


def run_time_study(days, formula=DEMAND_FORMULA):
    return run_study(make_hourly_data(150).head(24 * days), formula, time="when")


def test_refit_is_trained_on_all_rows_and_links_to_its_holdout_model(client):
    run = run_study()
    assert not run.promote("plain").refit
    decision = run.promote("homes", refit=True)
    assert (decision.outcome, decision.refit) == ("promoted", True)
    assert_allclose(
        rt.load_model(CHAMPION_URI).predict(NEW_ROWS),
        rt.OLS("price ~ .").fit(FRAME).predict(NEW_ROWS),
    )

    version = client.get_model_version("homes", "1")
    holdout_entry = run.leaderboard.loc["ols"]
    assert version.tags["regtrack.refit"] == "true"
    assert version.tags["regtrack.twin"] == holdout_entry["model_uri"]
    assert f"/runs/{holdout_entry['run_id']}" in version.description
    logged = client.get_run(version.run_id).data
    assert (logged.metrics["test_rmse"], logged.params["rows_used"]) == (
        holdout_entry["test_rmse"],
        "400",
    )
    assert list(rt.compare().index) == ["ols", "baseline"]
    with pytest.raises(rt.SettingError, match=holdout_entry["run_id"]):
        rt.promote(version.run_id, "other")

    assert run.promote("homes", refit=True).outcome == "unchanged"
    assert run.promote("homes", alias="spare", refit=True).version == "1"


def test_refitted_blend_has_calibrated_prediction_intervals(store):
    models = {"lm": rt.OLS("price ~ area"), "rf": rt.Forest(n_estimators=30), "blend": rt.Blend()}
    run_study(models=models).promote("homes", "blend", refit=True)
    model = rt.load_model(CHAMPION_URI)
    assert (model.n_rows_, model.scorer_.predictor.scorers[0].design.inputs[0]) == (400, "area")
    intervals = model.predict(NEW_ROWS, "prediction", 0.9)
    assert NEW_ROWS["price"].between(intervals["lower"], intervals["upper"]).mean() == approx(
        0.92, abs=0.04
    )


def test_a_refit_keeps_the_family_the_weights_and_a_separate_test_set(store):
    frame = FRAME.assign(n=FRAME["price"] // 40, town=FRAME["town"].astype("category"))
    formula = "n ~ town + offset(log(area))"
    settings = {"family": "poisson", "weights": "rooms"}
    run = run_study(frame[:300], formula, test=frame[300:], **settings)
    run.promote("homes", refit=True, force=True)
    expected_model = rt.GLM(formula, "poisson").fit(frame, sample_weight="rooms")
    assert_allclose(
        rt.load_model(CHAMPION_URI).coefficients_["estimate"],
        expected_model.coefficients_["estimate"],
    )

    unweighted = run_study(frame[:300], formula, test=frame[300:].drop(columns="rooms"), **settings)
    with pytest.raises(rt.DataError, match="has no weights"):
        unweighted.promote("other", refit=True)


def test_third_party_estimators_are_refitted_unless_prefitted(store):
    run = run_study(formula="price ~ area", models={"knn": KNeighborsRegressor(20)})
    run.log("mine", LinearRegression().fit(FRAME[["area"]], FRAME["price"]))
    rt.promote(run.run_id, "homes", refit=True, data=FRAME)
    assert rt.load_model(CHAMPION_URI).estimator_.n_samples_fit_ == 400
    with pytest.raises(rt.SettingError, match="fitted outside regtrack"):
        run.promote("other", "mine", refit=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame.assign(area=frame["area"].mask(frame.index == 7, 99.0)),
        lambda frame: frame.assign(rooms=frame["rooms"][::-1].to_numpy()),  # the weights
        lambda frame: frame.assign(answer=frame["price"]),
        lambda frame: frame.drop(columns="town"),
        lambda frame: pd.concat([frame, NEW_ROWS[:5]]),
    ],
)
def test_from_a_run_id_the_studys_data_must_be_unchanged(client, change):
    FRAME.to_csv("homes.csv", index=False)
    run_id = run_study("homes.csv", weights="rooms").run_id
    assert rt.promote(run_id, "homes", refit=True, dry_run=True).refit
    change(FRAME).to_csv("homes.csv", index=False)
    with pytest.raises(rt.DataError, match="have changed"):
        rt.promote(run_id, "homes", refit=True)
    assert not client.search_model_versions()
    assert rt.promote(run_id, "homes", refit=True, data=FRAME).refit


def test_time_study_is_refitted_by_default_if_its_data_is_available(store):
    run = run_time_study(60)
    with pytest.warns(rt.RegtrackWarning, match="not refitted") as warnings:
        assert not rt.promote(run.run_id, "no rows").refit
    assert warnings.pop(rt.RegtrackWarning).filename == __file__
    assert not run.promote("held out", refit=False).refit
    assert run.promote("homes").refit
    assert rt.load_model(CHAMPION_URI).n_rows_ == 24 * 60


def test_holdout_model_is_compared_only_if_the_refit_cannot_be(store):
    run = run_study(models={"good": rt.OLS(), "poor": rt.OLS("price ~ area")})
    run.promote("homes", "good", refit=True)
    comparison = run.promote("homes", "poor", dry_run=True).comparison
    assert comparison.champion_rmse == approx(run.leaderboard.loc["good", "test_rmse"])
    assert "held-out model was compared" in comparison.caveats[0]

    comparison = run.promote("homes", "poor", data=NEW_ROWS, dry_run=True).comparison
    errors = NEW_ROWS["price"] - rt.load_model(CHAMPION_URI).predict(NEW_ROWS)
    assert (comparison.champion_rmse, comparison.caveats) == (
        approx(np.sqrt((errors**2).mean())),
        [],
    )


def test_champions_later_training_rows_do_not_block_retraining(store):
    formula_without_trend = (
        "demand ~ price + weekday"  # so that later rows always make the better model
    )
    first_run = run_time_study(120, formula_without_trend)
    first_run.promote("homes")
    with pytest.raises(rt.PromotionRefused):
        run_time_study(130, formula_without_trend).promote("homes", refit=False)
    decision = run_time_study(130, formula_without_trend).promote("homes")
    assert (decision.version, decision.refit) == ("2", True)
    assert "later rows" in decision.comparison.caveats[0]
    assert rt.rollback("homes").version == "1"


def test_format_1_study_is_refitted_without_automatic_preprocessing(store):
    run_id = rt.upload(shutil.copytree(ROOT / "tests/fixtures/format1", "old"))
    rt.promote(run_id, "homes", "stepwise", refit=True, data=make_house_data(80))
    expected = rt.Stepwise("price ~ .").fit(make_house_data(80))
    assert_allclose(rt.load_model(CHAMPION_URI).predict(NEW_ROWS), expected.predict(NEW_ROWS))
