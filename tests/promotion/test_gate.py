"""Challengers that the gate must refuse, and valid ones that it must accept."""

import json
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
from evaluating import make_study
from helpers import assert_allclose, make_house_data

import regtrack as rt
from regtrack.overlap.scale import ResponseScale
from regtrack.persistence.smoke_test import build_smoke_test
from regtrack.promotion import holdout
from regtrack.promotion.comparison import PairedPredictions
from regtrack.promotion.gate import describe_unit_mismatch

FRAME = make_house_data(400)
WEAK_FORMULA = "price ~ area"


def run_study(data, formula="price ~ .", **settings):
    return rt.run(data, formula, **{"models": ["ols"], "cv": 3, "n_jobs": 1} | settings)


@pytest.fixture(scope="module")
def tracking_uri(create_store):
    """A store in which "homes" has a weak champion."""
    tracking_uri = create_store()
    run_study(FRAME, WEAK_FORMULA, tracking_uri=tracking_uri).promote("homes")
    return tracking_uri


@pytest.fixture(scope="module")
def good_run(tracking_uri):
    return run_study(FRAME, tracking_uri=tracking_uri)


def test_resaved_file_is_matched_and_edited_file_is_refused(store):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 3)), columns=list("abc"))
    frame["y"] = 2 * frame["a"] + frame["b"] + rng.normal(size=400)
    frame.to_csv("rows.csv", index=False)
    run_study("rows.csv", "y").promote("m")
    forest = run_study("rows.csv", "y", models={"forest": rt.Forest(n_estimators=20)})
    frame[::-1].to_csv("rows.csv", index=False, float_format="%.3f")
    frame.round(4).to_excel("rows.xlsx", index=False)
    for data in (None, "rows.csv", "rows.xlsx"):
        decision = rt.promote(forest.run_id, "m", data=data, dry_run=True)
        assert (decision.outcome, decision.comparison.rows) == ("refused", 80)
        expected = forest.leaderboard["test_rmse"]["forest"]
        assert_allclose(decision.comparison.challenger_rmse, expected, rtol=0.01)
    frame.assign(y=frame["y"] + 0.01234).to_csv("rows.csv", index=False)
    with pytest.raises(rt.PromotionRefused, match=r"rows\.csv has changed"):
        rt.promote(forest.run_id, "m")


def test_rows_of_training_groups_are_excluded(store):
    frame = FRAME.assign(street=np.arange(400) % 40)
    run_study(frame, WEAK_FORMULA, group="street").promote("m")
    run = run_study(frame, group="street", seed=1)
    new_rows = make_house_data(500, 1).assign(street=np.arange(500) % 50)
    challenger_splits = run._study.table.split_ids
    champion_splits = run_study(frame, group="street", models=[])._study.table.split_ids
    training_groups = frame["street"][(challenger_splits >= 0) | (champion_splits >= 0)]
    comparison = run.promote("m", data=new_rows, dry_run=True).comparison
    assert comparison.rows == (~new_rows["street"].isin(training_groups)).sum()
    with pytest.raises(rt.PromotionRefused, match="only 0 rows"):
        run.promote("m", data=new_rows[new_rows["street"].isin(training_groups)])
    with pytest.raises(rt.PromotionRefused, match="no column 'street'"):
        run.promote("m", data=make_house_data(50, 2))
    with pytest.raises(rt.PromotionRefused, match="again with group='street'"):
        run_study(frame, "price ~ . - street").promote("m", data=new_rows)


def test_duplicate_of_a_training_row_does_not_exclude_its_group(store):
    frame = FRAME.assign(street=np.arange(400) % 40)
    frame.iloc[:40, :-1] = frame.iloc[[0] * 40, :-1]
    run = run_study(frame, models={"weak": rt.OLS(WEAK_FORMULA), "good": rt.OLS()}, group="street")
    run.promote("m", "weak")
    assert run.promote("m", data=frame[::-1], dry_run=True).comparison.rows == 72
    assert run.promote("m").comparison.rows == 80


def test_rows_from_the_training_period_are_excluded(store):
    frame = FRAME.assign(day=pd.date_range("2024-01-01", periods=400))
    run_study(frame[:300], WEAK_FORMULA, time="day").promote("m")
    run = run_study(frame, time="day")
    new_rows = make_house_data(400, 1).assign(day=frame["day"].astype(str))
    assert run.promote("m", data=new_rows, dry_run=True).comparison.rows == 80
    assert run.promote("m").outcome == "promoted"


def test_rows_that_only_the_challenger_cannot_score_count_against_it(good_run):
    new_rows = make_house_data(200, 1)

    def try_promotion(column, missing_count):
        rows = new_rows.assign(**{column: new_rows[column].where(new_rows.index >= missing_count)})
        return good_run.promote("homes", data=rows, dry_run=True)

    assert "no prediction for 194 of the 200 rows" in try_promotion("rooms", 194).objections[0]
    complete = try_promotion("rooms", 0)
    incomplete = try_promotion("rooms", 6)
    assert (
        incomplete.outcome,
        incomplete.comparison.rows,
        incomplete.comparison.rows_unscored,
    ) == ("promoted", 200, 6)
    assert incomplete.comparison.champion_rmse == complete.comparison.champion_rmse
    assert incomplete.comparison.challenger_rmse > complete.comparison.challenger_rmse
    assert try_promotion("area", 100).comparison.rows == 100  # neither scores the others


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda price: price / 1000, "refused"),
        (lambda price: price * 2.2, "refused"),
        (np.log, "refused"),
        (lambda price: price * 1.3, "promoted"),
        (lambda price: price + 1000, "promoted"),
        (lambda price: price - 290, "promoted"),
    ],
)
def test_unit_change_is_refused_and_drift_is_not(tracking_uri, change, outcome):
    new_rows = make_house_data(300, 1)
    run = run_study(new_rows.assign(price=change(new_rows["price"])), tracking_uri=tracking_uri)
    decision = run.promote("homes", dry_run=True)
    assert decision.outcome == outcome
    assert ("different scale" in decision.message) == (outcome == "refused")


def test_unit_change_is_detected_from_a_third_party_champions_predictions():
    frame = make_house_data(100)
    actual = frame["price"].to_numpy()
    predictions = PairedPredictions(
        actual=actual,
        champion=actual + 12 * frame["noise"].to_numpy(),
        challenger=actual,
        weights=np.ones(100),
        clusters=np.ones(100),
    )
    for factor, is_mismatch in ((1000, True), (0.001, True), (0, False), (1.5, False)):
        scaled = replace(predictions, champion=predictions.champion * factor)
        description = describe_unit_mismatch(scaled, None, ResponseScale.from_values(actual))
        assert ("different scale" in description) == is_mismatch


def test_rows_in_other_units_than_both_models_are_refused(good_run):
    new_rows = make_house_data(100, 1)
    with pytest.raises(rt.PromotionRefused, match=r"different scale.*in the rows compared"):
        good_run.promote("homes", data=new_rows.assign(price=new_rows["price"] / 1000))


@pytest.mark.parametrize("cv", [3, 0])
def test_model_no_better_than_the_mean_is_refused_without_a_champion(tracking_uri, cv):
    run = run_study(FRAME, "price ~ noise", cv=cv, tracking_uri=tracking_uri)
    for model in ("ols", "baseline"):
        with pytest.raises(
            rt.PromotionRefused, match="not significantly better than predicting the mean"
        ):
            run.promote(f"mean {cv}", model)
    assert run.promote(f"mean {cv}", "ols", force=True).outcome == "forced"


def test_leak_is_refused_without_a_champion(tracking_uri):
    run = run_study(
        FRAME.assign(tax=FRAME["price"] * 0.1 + FRAME["noise"] / 10), tracking_uri=tracking_uri
    )
    with pytest.raises(rt.PromotionRefused, match="leak check"):
        run.promote("leaky")
    run.fit("sound", rt.OLS("price ~ area + town"))
    assert run.promote("leaky", "sound", dry_run=True).outcome == "promoted"
    assert run.promote("leaky", force=True).outcome == "forced"


def test_decision_reports_the_confidence_interval(good_run):
    decision = good_run.promote("homes", dry_run=True)
    record = json.loads(json.dumps(asdict(decision), allow_nan=False))["comparison"]
    assert_allclose(record["diff"], record["challenger_rmse"] - record["champion_rmse"])
    assert -record["champion_rmse"] < record["diff_low"] < record["diff"] < record["diff_high"] < 0
    assert f"interval {record['diff_low']:+.3g} to {record['diff_high']:+.3g}" in decision.message


def test_missing_value_differs_from_the_level_none(tracking_uri):
    frame = FRAME.assign(town=FRAME["town"].replace("Daegu", "None").mask(FRAME.index % 20 == 0))
    run = run_study(frame, impute=True, tracking_uri=tracking_uri)
    new_rows = make_house_data(60, 1).assign(town=["None", None, "Seoul"] * 20)
    comparison = run.promote("homes", data=new_rows, dry_run=True).comparison
    error = run.models["ols"].predict(new_rows) - new_rows["price"]
    assert_allclose(comparison.challenger_rmse, np.sqrt(np.mean(error**2)))


def promote_from_run_and_id(run, name):
    """Return the decision of `Run.promote`, which must equal that of `rt.promote`."""
    decision = run.promote(name, "ols", dry_run=True)
    assert decision == rt.promote(run.run_id, name, "ols", dry_run=True)
    return decision


@pytest.mark.parametrize(("missing_fraction", "outcome"), [(0.4, "refused"), (0.02, "promoted")])
@pytest.mark.parametrize("has_test_file", [False, True])
def test_dropped_rows_are_compared_in_proportion_to_their_frequency(
    store, missing_fraction, outcome, has_test_file
):
    run_study(FRAME, WEAK_FORMULA).promote("m")
    new_rows = make_house_data(1000, 1)
    new_rows["rooms"] = new_rows["rooms"].mask(new_rows.index % 50 < 50 * missing_fraction)
    new_rows[: 800 if has_test_file else None].to_csv("rows.csv", index=False)
    new_rows[800:].to_csv("test.csv", index=False)
    with pytest.warns(rt.RegtrackWarning, match="dropped"):
        run = run_study("rows.csv", test="test.csv" if has_test_file else None)
    decision = promote_from_run_and_id(run, "m")
    assert decision.outcome == outcome
    assert_allclose(
        decision.comparison.rows_unscored / decision.comparison.rows, missing_fraction, rtol=0.25
    )


@pytest.mark.filterwarnings("ignore:Insufficient elements")
@pytest.mark.parametrize("max_rows", [1000, 300])
@pytest.mark.parametrize("partition_count", [0, 3])
def test_large_table_supplies_only_held_out_rows(monkeypatch, max_rows, partition_count):
    monkeypatch.setattr(holdout, "MAX_COMPARISON_ROWS", max_rows)
    frame = make_house_data(1000, 1)
    frame["rooms"] = frame["rooms"].mask(frame.index % 2 == 0)
    data = frame
    if partition_count:
        data = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=partition_count)
    table = make_study(data, "price ~ .", {}, cv=3)[0].table
    rows = holdout.get_comparison_rows(table)
    assert (len(rows), rows["rooms"].isna().mean()) == (1000 if max_rows == 1000 else 200, 0.5)
    assert (table.split_ids[rows.index] >= 0).any() == (max_rows == 1000)
    assert_allclose(rows["price"], frame["price"][rows.index])


def test_invalid_value_in_a_zero_weight_row_is_ignored(store):
    run_study(FRAME, "price ~ town").promote("m")
    new_rows = make_house_data(300, 1).assign(weight=np.arange(300) % 10)
    new_rows["area"] = new_rows["area"].where(new_rows["weight"] > 0, 0)
    with pytest.warns(rt.RegtrackWarning, match="dropped"):
        run = run_study(new_rows, "price ~ log(area) + town", weights="weight")
    assert run.promote("m").comparison.rows == run._study.test.row_count


def test_discrete_champions_training_rows_are_excluded_from_run_and_id(store):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(3, size=(600, 2)), columns=["a", "b"])
    frame["y"] = rng.poisson(1 + 3 * frame["a"])
    champion_run = run_study(frame[:500], "y")
    champion_run.promote("m")
    frame.to_csv("rows.csv", index=False)
    run = run_study("rows.csv", "y")
    new_positions = np.setdiff1d(run._study.test.positions, champion_run._study.train.positions)
    assert promote_from_run_and_id(run, "m").comparison.rows == len(new_positions)


def test_champions_time_column_applies_to_a_challenger_without_one(store):
    frame = FRAME.assign(day=np.arange(400))
    run_study(frame[:200], WEAK_FORMULA, time="day").promote("m")
    run = run_study(frame[:300], "price ~ . - day")
    for data in (None, frame[300:]):
        with pytest.raises(rt.PromotionRefused, match="again with time='day'"):
            run.promote("m", data=data)
    last_training_day = run._study.train.positions.max()
    assert run.promote("m", data=frame).comparison.rows == 399 - last_training_day


def test_a_row_that_an_error_quotes_is_shown_and_not_stored(store, client):
    run_study(FRAME, "price ~ log(area)").promote("m")
    run = run_study(FRAME)
    new_rows = make_house_data(50, 1).rename(index="person{}@mail.org".format)
    for value in (-12345.0, "ask Jane"):
        new_rows["area"] = [value, *FRAME["area"][1:50]]
        decision = run.promote("m", data=new_rows, force=True)
        version = client.get_model_version("m", decision.version)
        stored = str([version.tags, version.description])
        assert "could not be read or scored" in stored
        for private_value in ("person0", str(value)):
            assert private_value in decision.message
            assert private_value not in stored
        rt.rollback("m")


def test_levels_that_only_the_served_challenger_rejects_count_against_it(store):
    run_study(FRAME, "price ~ town").promote("m")
    models = {"strict": rt.OLS(), "lenient": rt.OLS(unseen="average")}
    run = run_study(FRAME[FRAME["town"] != "Daegu"], models=models)
    new_rows = make_house_data(200, 1)

    def try_promotion(model, rows):
        decision = run.promote("m", model, data=rows, dry_run=True)
        return decision.outcome, decision.comparison.rows_unscored

    is_unseen = new_rows["town"] == "Daegu"
    assert try_promotion("strict", new_rows) == ("refused", is_unseen.sum())
    assert try_promotion("lenient", new_rows) == ("promoted", 0)
    assert try_promotion(
        "strict", pd.concat([new_rows[~is_unseen][:20], new_rows[is_unseen][:2]])
    ) == ("promoted", 2)
    assert try_promotion("strict", new_rows.replace("Daegu", "Jeju")) == (
        "promoted",
        0,
    )  # new to both


def test_growth_is_not_treated_as_a_unit_change(store):
    rng = np.random.default_rng(0)
    day = np.arange(480)
    frame = pd.DataFrame({"day": day, "y": 100 * np.exp(day / 150 + rng.normal(0, 0.1, 480))})
    run_study(frame[:240], "y ~ day", time="day").promote("m")
    run = run_study(frame, "log(y) ~ day", time="day")
    for data in (None, frame[384:]):
        assert run.promote("m", data=data, dry_run=True).outcome == "promoted"
    rescaled = run_study(frame.assign(y=frame["y"] * 1000), "log(y) ~ day", time="day")
    assert rescaled.promote("m", dry_run=True).outcome == "refused"


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Asia/Seoul"])
def test_model_with_time_zone_aware_input_is_saved_and_verified(store, zone):
    times = pd.date_range("2024-01-01", periods=400, tz=zone)
    FRAME.assign(sold=times).to_csv("rows.csv", index=False)
    run = run_study("rows.csv", "price ~ area + sold", test_size=0)
    assert run.promote("m").outcome == "promoted"
    model = run.models["ols"]
    smoke_test_times = pd.to_datetime(
        build_smoke_test(model.scorer_, model.get_background())["columns"]["sold"]
    )
    days = (smoke_test_times - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    assert days.tolist() == pytest.approx(model.get_background()["sold"][:12], abs=1e-4, rel=0)
