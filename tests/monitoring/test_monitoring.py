"""Monitoring a saved model on new rows."""

import shutil
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, make_hourly_data, make_house_data
from mlflow import MlflowClient
from pytest import approx
from sklearn.linear_model import LinearRegression

import regtrack as rt
from regtrack.monitoring.api import check_health

FRAME = make_house_data(1500)
NEW_ROWS = make_house_data(1000, seed=1)
CHAMPION_URI = "models:/homes@champion"


@pytest.fixture(scope="module")
def tracking_uri(create_store):
    return create_store()


@pytest.fixture(scope="module")
def champion_run(tracking_uri):
    run = rt.run(FRAME, "price", models=["lasso"], cv=5, tracking_uri=tracking_uri)
    run.promote("homes")
    return run


@pytest.fixture
def monitor(champion_run, tracking_uri):
    return lambda rows, **options: rt.monitor(
        CHAMPION_URI, rows, tracking_uri=tracking_uri, **options
    )


@pytest.fixture
def check_rows(champion_run):
    return lambda rows: check_health(champion_run.models["lasso"], rows, None, {})


def test_metrics_match_the_rows_and_exclude_training_rows(champion_run, monitor):
    intervals = champion_run.models["lasso"].predict(NEW_ROWS, "prediction", 0.9)
    errors = NEW_ROWS["price"] - intervals["fit"]
    health = monitor(NEW_ROWS)
    assert (health.status, health.skipped, health.version) == ("ok", (), "1")
    expected = {
        "rmse": np.sqrt((errors**2).mean()),
        "mae": errors.abs().mean(),
        "total_ratio": intervals["fit"].sum() / NEW_ROWS["price"].sum(),
        "coverage": NEW_ROWS["price"].between(intervals["lower"], intervals["upper"]).mean(),
    }
    for name, value in expected.items():
        assert health.metrics[name] == approx(value)
        assert health.metrics[f"{name}_low"] < value < health.metrics[f"{name}_high"]
    assert health.metrics["rmse_expected"] == approx(12, rel=0.05)
    assert health.metrics["rmse_high"] / expected["rmse"] == approx(1 + 1.96 / 2000**0.5, abs=0.01)

    study_row_metrics = monitor(FRAME.sample(frac=1, random_state=0)).metrics
    assert study_row_metrics["rows_left_out"] == champion_run.models["lasso"].n_rows_
    assert study_row_metrics["rmse"] == approx(champion_run.leaderboard.loc["lasso", "test_rmse"])


@pytest.mark.parametrize(
    ("row_count", "batch_count"), [(1, 20), (30, 60), (1000, 10), (300_000, 1)]
)
def test_false_alarms_are_rare_at_any_batch_size(check_rows, row_count, batch_count):
    alarm_count = sum(
        check_rows(make_house_data(row_count, seed)).status != "ok"
        for seed in range(2, 2 + batch_count)
    )
    assert alarm_count <= batch_count // 20


def test_small_significant_change_is_not_an_alarm(check_rows):
    large_batch = make_house_data(200_000, seed=2)
    assert (
        check_rows(
            large_batch.assign(area=large_batch["area"] + 0.5, price=large_batch["price"] + 3)
        ).status
        == "ok"
    )


@pytest.mark.parametrize(
    ("column", "change", "expected_text", "fraction_column"),
    [
        ("area", lambda values: np.minimum(values + 17, 160), "above", None),
        (
            "area",
            lambda values: values.mask(values.index < 100, 900),
            "outside the range",
            "out_of_range",
        ),
        ("rooms", lambda values: values.mask(values.index < 100), "have a missing value", "gaps"),
        (
            "town",
            lambda values: values.mask(values.index < 100, "Jeju"),
            "new levels",
            "new_levels",
        ),
        ("town", lambda values: values.mask(values.index < 300, "Seoul"), "'Seoul'", None),
        (
            "garden",
            lambda values: values | (values.index < 400),
            "37% of the values are 'FALSE', against 60% in training",
            None,
        ),
    ],
)
def test_every_type_of_drift_is_detected_without_a_response(
    check_rows, column, change, expected_text, fraction_column
):
    health = check_rows(NEW_ROWS.drop(columns="price").assign(**{column: change(NEW_ROWS[column])}))
    assert health.status == "drifted"
    assert list(health.drift.index[health.drift["drifted"]]) == [column]
    assert expected_text in health.drift.loc[column, "change"]
    assert fraction_column is None or health.drift.loc[column, fraction_column] == approx(0.1)
    assert list(health.drift.index[:2]) == ["area", "town"]
    assert "no column 'price'" in health.skipped[0]


def test_predictions_drift_when_inputs_shift_slightly_together(check_rows):
    rows = make_house_data(20_000, seed=3).drop(columns="price")
    expected_price = 1.5 * rows["area"] + 6 * rows["rooms"] + 45 * (rows["town"] == "Seoul")
    resampled = rows.sample(
        8000, weights=np.exp(expected_price / 190), replace=True, random_state=0
    )
    health = check_rows(resampled)
    assert health.metrics["prediction_shift"] == approx(0.3, abs=0.06)
    assert "mean prediction has moved" in health.message


def test_increased_error_is_located_by_period_and_level(check_rows):
    days = pd.Timestamp("2025-10-01") + pd.to_timedelta(NEW_ROWS.index // 50, "D")
    is_affected = (NEW_ROWS["town"] == "Daegu") & (days >= "2025-10-11")
    health = check_rows(NEW_ROWS.assign(sold=days, price=NEW_ROWS["price"] + 45 * is_affected))
    assert health.status == "degraded"
    assert health.by_level.iloc[0][["level", "grown"]].tolist() == ["Daegu", True]
    assert not health.by_level.loc["town"].query("level != 'Daegu'")["grown"].any()
    assert health.by_period.index[health.by_period["grown"]][0] == pd.Timestamp("2025-10-11")
    assert "'town' is 'Daegu'" in health.message


def test_total_ratio_can_degrade_while_the_error_does_not(store):
    def make_claim_data(row_count, seed, rate):
        rng = np.random.default_rng(seed)
        age = rng.normal(size=row_count)
        return pd.DataFrame({"age": age, "n": rng.poisson(rate * np.exp(0.4 * age))})

    run = rt.run(make_claim_data(8000, 0, 0.5), "n ~ age", family="poisson", models=["glm"], cv=3)
    health = check_health(run.models["glm"], make_claim_data(8000, 1, 0.42), None, {})
    assert [name for name, comparison in health.verdicts.items() if comparison.worse] == [
        "total_ratio"
    ]
    assert health.metrics["total_ratio"] == approx(0.5 / 0.42, rel=0.05)
    assert health.metrics["error_ratio"] == approx(1, abs=0.1)


def test_later_time_period_is_not_drift(store):
    rt.run(make_hourly_data(), "demand ~ .", models=["lasso"], time="when", cv=4).promote("demand")
    model = rt.load_model("models:/demand@champion")
    for days, start in ((1, 120), (1, 123), (7, 125), (30, 120)):
        health = check_health(model, make_hourly_data(days, start), None, {})
        assert not health.drift["drifted"].any(), health.drift
    rows = make_hourly_data(30, 120).drop(columns="demand")
    shifted = rows.assign(price=rows["price"] + 0.5, warmth=rows["warmth"] * 1.8 + 32)
    drift = check_health(model, shifted, None, {}).drift
    assert set(drift.index[drift["drifted"]]) == {"price", "warmth"}
    for training_rows in (make_hourly_data(), make_hourly_data().drop(columns="demand")):
        with pytest.raises(rt.DataError, match="trained on all"):
            rt.monitor("models:/demand@champion", training_rows)


def test_a_few_new_groups_are_not_drift(store):
    def make_visit_data(person_count, seed):
        rng = np.random.default_rng(seed)
        person = np.arange(person_count).repeat(50)
        age, person_effect = rng.normal(size=(2, person_count))[:, person]
        y = age + person_effect + rng.normal(size=len(person))
        return pd.DataFrame({"person": person + 1000 * seed, "age": age, "y": y})

    model = rt.run(make_visit_data(100, 0), "y ~ age", models=["ols"], group="person", cv=3).models[
        "ols"
    ]
    assert (
        sum(
            check_health(model, make_visit_data(6, seed), None, {}).status != "ok"
            for seed in range(1, 41)
        )
        <= 2
    )


def test_value_outside_a_transforms_domain_leaves_only_its_row_unscored(store):
    model = rt.run(FRAME, "price ~ log(area)", models=["ols"], cv=3).models["ols"]
    health = check_health(
        model, NEW_ROWS.assign(area=NEW_ROWS["area"].mask(NEW_ROWS.index < 200, -1)), None, {}
    )
    assert (health.status, health.metrics["rows_unscored"]) == ("drifted", 200)


def test_reference_profile_contains_no_row_values(store):
    frame = FRAME.assign(
        area=FRAME["area"] + 0.000123,
        town=FRAME["town"].mask(FRAME.index < 9, "P" + FRAME.index.astype(str) + "ark"),
    )
    study_directory = rt.run(frame, "price", models=["ols"], cv=3).save("saved")
    saved = (study_directory / "models/0001/model/data/model.json").read_text()
    assert '"summary"' in saved
    assert "ark" not in saved
    assert not any(repr(value) in saved for value in frame["area"])


def test_monitoring_run_is_linked_to_the_model_version(champion_run, tracking_uri, monitor):
    client = MlflowClient(tracking_uri, tracking_uri)
    name = "<b>late.csv"
    NEW_ROWS.assign(price=NEW_ROWS["price"] * 1.2, town=NEW_ROWS["town"] + "<i>").to_csv(
        name, index=False
    )
    first = monitor(NEW_ROWS)
    second = monitor(name)
    runs = [client.get_run(health.run_id) for health in (first, second)]
    assert [run.data.tags["regtrack.status"] for run in runs] == ["ok", "degraded"]
    assert runs[1].data.metrics["check"] == runs[0].data.metrics["check"] + 1
    assert runs[1].data.metrics["rmse"] == second.metrics["rmse"]
    assert runs[1].data.tags["regtrack.model_version"] == "1"
    assert runs[1].info.experiment_id == champion_run.experiment_id
    model_id = client.get_model_version("homes", "1").tags["regtrack.model_id"]
    assert [model_input.model_id for model_input in runs[1].inputs.model_inputs] == [model_id]
    page = Path(client.download_artifacts(second.run_id, "report.html", ".")).read_text()
    assert "&lt;b&gt;late.csv" in page
    assert "<i>" not in page
    assert "Monitoring history" in page


def test_invalid_arguments_are_reported(champion_run, tracking_uri, monitor):
    with pytest.raises(rt.DataError, match="'area'"):
        monitor(NEW_ROWS.drop(columns="area"))
    with pytest.raises(rt.DataError, match="no rows"):
        monitor(NEW_ROWS[:0])
    with pytest.raises(rt.SettingError, match="predicts 'price'"):
        monitor(NEW_ROWS, target="area")
    with pytest.raises(rt.SettingError, match="model_uri"):
        rt.monitor(champion_run.models["lasso"], NEW_ROWS)
    with pytest.raises(rt.TrackingError, match="cannot supply"):
        rt.monitor("models:/absent@champion", NEW_ROWS, tracking_uri=tracking_uri)


def test_result_is_returned_if_logging_fails(tracking_uri, monitor):
    client = MlflowClient(tracking_uri, tracking_uri)
    client.delete_experiment(client.create_experiment("gone"))
    with pytest.warns(rt.RegtrackWarning, match="not logged"):
        health = monitor(NEW_ROWS, experiment="gone")
    assert (health.status, health.run_id) == ("ok", None)


def test_format_1_model_is_partially_checked(store):
    run_id = rt.upload(shutil.copytree(ROOT / "tests/fixtures/format1", "old"))
    health = rt.monitor(f"runs:/{run_id}/stepwise", pd.concat([make_house_data(80), NEW_ROWS]))
    assert (health.status, health.metrics["rows_left_out"]) == ("ok", 64)
    assert any("without a reference profile" in cause for cause in health.skipped)
    health = rt.monitor(f"runs:/{run_id}/stepwise", NEW_ROWS.assign(town="Jeju"))
    assert (health.status, health.drift.loc["town", "new_levels"]) == ("degraded", 1)


def test_third_party_model_is_partially_checked(store, set_tracking_uri):
    inputs = ["area", "rooms"]
    fitted = LinearRegression().fit(FRAME[inputs], FRAME["price"])
    set_tracking_uri(store)
    with mlflow.start_run():
        uri = mlflow.sklearn.log_model(fitted, name="third_party", pip_requirements=[]).model_uri
        mlflow.log_metric("test_rmse", 27)
    health = rt.monitor(uri, NEW_ROWS, target="price")
    errors = NEW_ROWS["price"] - fitted.predict(NEW_ROWS[inputs])
    assert (health.status, health.metrics["mae"]) == ("ok", approx(errors.abs().mean()))
    assert "rows_unseen_level" not in health.metrics
    assert any("did not fit" in cause for cause in health.skipped)
    assert (
        rt.monitor(uri, NEW_ROWS.assign(price=NEW_ROWS["price"] + 40), target="price").status
        == "degraded"
    )
    with pytest.raises(rt.DataError, match="target= was not passed"):
        rt.monitor(uri, NEW_ROWS)


def test_batch_with_few_distinct_times_is_tested_for_degradation(store):
    def make_panel_data(first, last):
        frame = make_house_data(40 * (last - first), seed=first)
        return frame.assign(month=first + frame.index // 40)

    run = rt.run(make_panel_data(0, 60), "price ~ area + town", models=["ols"], time="month", cv=3)
    for months in (1, 2, 3):
        rows = make_panel_data(60, 60 + months)
        assert check_health(run.models["ols"], rows, None, {}).status == "ok"
        doubled = rows.assign(price=2 * rows["price"])
        assert check_health(run.models["ols"], doubled, None, {}).status == "degraded"


def test_missing_values_in_dropped_training_rows_are_not_drift(store):
    def add_missing_values(frame):
        # Only large houses have missing values, so the complete rows are a biased sample.
        return frame.assign(rooms=frame["rooms"].mask(frame["area"] > 130))

    rt.run(add_missing_values(FRAME), "price ~ area + rooms", models=["ols"], cv=3).promote(
        "homes", refit=True
    )
    health = rt.monitor(CHAMPION_URI, add_missing_values(NEW_ROWS))
    assert (health.status, health.drift.loc["rooms", "gaps"]) == ("ok", approx(0.25, abs=0.03))
    with pytest.raises(rt.DataError, match="trained on all"):
        rt.monitor(CHAMPION_URI, add_missing_values(FRAME))


def test_constant_input_is_drift_and_not_seasonality(store):
    run = rt.run(make_hourly_data(), "demand ~ warmth + price", models=["ols"], time="when", cv=3)
    health = check_health(run.models["ols"], make_hourly_data(3, 120).assign(warmth=9.0), None, {})
    assert health.drift.loc["warmth", "change"] == "every value is the same"


def test_total_ratio_keeps_its_sign(champion_run, check_rows):
    rows = NEW_ROWS.assign(area=NEW_ROWS["area"].mask(NEW_ROWS.index % 2 == 0, -999))
    expected = champion_run.models["lasso"].predict(rows).sum() / rows["price"].sum()
    health = check_rows(rows)
    total_ratio = health.verdicts["total_ratio"]
    assert total_ratio.low < total_ratio.value == approx(expected)
    assert total_ratio.value < total_ratio.high < 0
    assert f"add up to {expected:.0%} of the actual total" in health.message
    assert "The actual total is zero." in check_rows(NEW_ROWS.assign(price=0)).message


@pytest.mark.parametrize("rare_level_count", [0, 40])
@pytest.mark.parametrize("formula", ["price", "price ~ area + rooms + factor(town)"])
def test_unseen_levels_are_counted(store, formula, rare_level_count):
    def add_rare_levels(frame):
        rare_levels = "village " + frame.index.astype(str)
        return frame.assign(town=frame["town"].mask(frame.index < rare_level_count, rare_levels))

    models = ["ols", "tree", "blend"]
    run = rt.run(add_rare_levels(FRAME), formula, models=models, cv=3, test_size=0, n_jobs=1)
    rows = add_rare_levels(NEW_ROWS)
    rows.loc[100:124, "town"] = "Jeju"
    for name in models:
        health = check_health(run.models[name], rows, None, {})
        assert health.metrics["rows_unseen_level"] == 25
        assert "25 rows have a level that is not in the training data." in health.message
        assert "taken as the average" not in health.message


def test_blank_rows_are_unscored_as_in_predict(champion_run, check_rows):
    rows = NEW_ROWS.assign(
        **{name: NEW_ROWS[name].mask(NEW_ROWS.index < 7) for name in NEW_ROWS if name != "price"}
    )
    assert np.isnan(champion_run.models["lasso"].predict(rows)).sum() == 7
    assert check_rows(rows).metrics["rows_unscored"] == 7


def test_periods_follow_the_local_calendar(check_rows):
    times = pd.date_range("2025-10-01", periods=len(NEW_ROWS), freq="20min", tz="Asia/Seoul")
    health = check_rows(
        NEW_ROWS.assign(sold=times, price=NEW_ROWS["price"] + 60 * (times.day >= 11))
    )
    assert health.by_period["rows"].iloc[0] == 72
    assert "first from 2025-10-11." in health.message


def test_a_column_that_was_always_constant_has_not_drifted(store):
    run = rt.run(FRAME[:200].assign(rate=1.0), "price ~ area + offset(rate)", models=["ols"], cv=3)
    health = check_health(run.models["ols"], NEW_ROWS.assign(rate=1.0), None, {})
    assert not health.drift.loc["rate", "drifted"]


def test_percentages_are_not_rounded_to_all_or_none(check_rows):
    health = check_rows(NEW_ROWS.assign(town=NEW_ROWS["town"].mask(NEW_ROWS.index > 1, "Jeju")))
    assert "99.8% of the values are new levels" in health.message
