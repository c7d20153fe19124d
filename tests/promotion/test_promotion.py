"""Promotion and rollback, on a SQLite file and on a server."""

import json
import uuid
from pathlib import Path

import mlflow
import numpy as np
import pytest
from helpers import assert_allclose, make_house_data
from mlflow import MlflowClient
from sklearn.linear_model import LinearRegression

import regtrack as rt

FRAME = make_house_data(400)
MODELS = {"good": rt.OLS(), "fair": rt.OLS("price ~ area + town"), "poor": rt.OLS("price ~ town")}


@pytest.fixture(scope="module", params=["sqlite", "server"])
def run_and_uri(request, create_store, serve):
    """A study and its store: a SQLite file, or a server that proxies artifacts."""
    uri = create_store()
    if request.param == "sqlite":
        yield rt.run(FRAME, "price", models=MODELS, tracking_uri=uri), uri
        return
    with serve("server", "--backend-store-uri", uri) as (url, _):
        run = rt.run(FRAME, "price", models=MODELS, tracking_uri=url)
        assert (
            MlflowClient(url).get_run(run.run_id).info.artifact_uri.startswith("mlflow-artifacts:")
        )
        yield run, url


@pytest.fixture
def name():
    return f"homes {uuid.uuid4().hex[:6]}"


def read_registry(uri, name):
    """Return the champion's version number, and all versions of `name` by number."""
    client = MlflowClient(uri, uri)
    versions = {
        str(version.version): version
        for version in client.search_model_versions()
        if version.name == name
    }
    champion_version = (
        client.get_registered_model(name).aliases.get("champion") if versions else None
    )
    return champion_version and str(champion_version), versions


def test_promote_refuse_force_and_roll_back(run_and_uri, name, set_tracking_uri):
    run, uri = run_and_uri
    leaderboard = run.leaderboard
    assert run.promote(name, "fair").outcome == "promoted"
    decision = run.promote(name)
    assert (decision.outcome, decision.version, decision.replaced) == ("promoted", "2", "1")
    comparison = decision.comparison
    assert_allclose(
        [comparison.champion_rmse, comparison.challenger_rmse],
        leaderboard["test_rmse"][["fair", "good"]],
    )
    assert run.promote(name).outcome == "unchanged"

    test_rmse = leaderboard["test_rmse"]
    expected_message = f"version 2.*{test_rmse['poor']:.6g} against {test_rmse['good']:.6g}"
    with pytest.raises(rt.PromotionRefused, match=expected_message):
        run.promote(name, "poor")
    champion_version, versions = read_registry(uri, name)
    assert (champion_version, len(versions)) == ("2", 2)
    tags = versions["2"].tags
    evidence = json.loads(tags["regtrack.evidence"])
    assert (evidence["replaced"], tags["regtrack.forced"], len(tags)) == ("1", "false", 7)
    assert float(tags["regtrack.test_rmse"]) == leaderboard["test_rmse"]["good"]
    assert evidence["comparison"]["rows"] == 80
    assert (evidence["checks"], len(evidence["data_digest"])) == ([], 16)

    assert run.promote(name, "poor", force=True).outcome == "forced"
    champion_version, versions = read_registry(uri, name)
    assert (champion_version, versions["3"].tags["regtrack.forced"]) == ("3", "true")
    assert [rt.rollback(name, tracking_uri=uri).version for _ in range(2)] == ["2", "1"]
    with pytest.raises(rt.TrackingError, match="no version to roll back to"):
        rt.rollback(name, tracking_uri=uri)
    assert run.promote(name).version == "2"
    expected = run.models["good"].predict(FRAME)
    assert_allclose(
        rt.load_model(f"models:/{name}@champion", tracking_uri=uri).predict(FRAME), expected
    )
    set_tracking_uri(uri)
    assert_allclose(mlflow.pyfunc.load_model(f"models:/{name}@champion").predict(FRAME), expected)


def test_margins_thresholds_and_dry_runs(run_and_uri, name):
    run, uri = run_and_uri
    assert run.promote(name, dry_run=True).outcome == "promoted"
    with pytest.raises(
        rt.PromotionRefused, match=r"test_rmse is .* at most 1\b.*train_r2 .* at least 0.999"
    ):
        run.promote(name, at_most={"test_rmse": 1}, at_least={"train_r2": 0.999})
    assert read_registry(uri, name) == (None, {})
    run.promote(name, "fair")
    assert run.promote(name, margin=0.9, dry_run=True).outcome == "refused"
    assert run.promote(name, "poor", margin=-5, dry_run=True).outcome == "promoted"
    assert read_registry(uri, name)[0] == "1"


def test_training_rows_of_either_model_are_excluded(run_and_uri, name):
    run, uri = run_and_uri
    run.promote(name, "fair")
    # The rows must match despite different column types, order and split.
    reshaped = FRAME.iloc[::-1, ::-1].astype({"rooms": float, "town": "category"})
    second_run = rt.run(reshaped, "price", models={"new": rt.OLS()}, seed=5, cv=0, tracking_uri=uri)
    with pytest.raises(rt.SettingError, match="name the model"):
        second_run.promote(name)
    is_new_to_both = (run._study.table.split_ids == -1) & (second_run._study.table.split_ids == -1)[
        ::-1
    ]
    error = second_run.models["new"].predict(FRAME[is_new_to_both]) - FRAME["price"][is_new_to_both]
    comparison = second_run.promote(name, "new", dry_run=True).comparison
    assert (comparison.rows, comparison.rows_left_out) == (
        is_new_to_both.sum(),
        400 - is_new_to_both.sum(),
    )
    assert_allclose(comparison.challenger_rmse, np.sqrt(np.mean(error**2)))
    with pytest.raises(
        rt.PromotionRefused, match=r"cannot be compared.*version 1.*not stored in MLflow"
    ):
        rt.promote(second_run.run_id, name, "new", tracking_uri=uri)
    with pytest.raises(rt.PromotionRefused, match="only 0 rows"):
        rt.promote(second_run.run_id, name, "new", data=FRAME[~is_new_to_both], tracking_uri=uri)
    assert (
        rt.promote(
            second_run.run_id, name, "new", data=make_house_data(99, 7), tracking_uri=uri
        ).comparison.rows
        == 99
    )


def test_third_party_champion_is_scored_with_a_caveat(run_and_uri, name, tmp_path):
    run, uri = run_and_uri
    client = MlflowClient(uri, uri)
    X = FRAME[["rooms", "area"]]
    estimator = LinearRegression().fit(X, FRAME["price"])
    signature = mlflow.models.infer_signature(X, FRAME["price"].to_numpy())
    mlflow.sklearn.save_model(
        estimator, tmp_path / "model", signature=signature, pip_requirements=[]
    )
    external_run = client.create_run(run.experiment_id).info
    client.log_artifacts(external_run.run_id, tmp_path / "model", "model")
    client.create_registered_model(name)
    client.create_model_version(name, f"{external_run.artifact_uri}/model", external_run.run_id)
    client.set_registered_model_alias(name, "champion", "1")
    new_rows = make_house_data(50, 3)
    decision = run.promote(name, data=new_rows.astype({"rooms": float}))
    assert_allclose(
        decision.comparison.champion_rmse**2,
        np.mean((estimator.predict(new_rows[X.columns]) - new_rows["price"]) ** 2),
    )
    assert "did not fit the champion" in decision.message
    rt.rollback(name, tracking_uri=uri)
    incomplete_rows = new_rows.assign(area=new_rows["area"].where(new_rows.index >= 10))
    assert run.promote(name, data=incomplete_rows, dry_run=True).comparison.rows == 40


def test_failure_during_promotion_leaves_the_alias_unchanged(run_and_uri, name, monkeypatch):
    run, uri = run_and_uri
    run.promote(name, "fair")

    def raise_connection_error(*_):
        raise ConnectionError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "set_registered_model_alias", raise_connection_error)
        with pytest.raises(rt.TrackingError, match="alias is unchanged"):
            run.promote(name)
    assert read_registry(uri, name)[0] == "1"
    assert run.promote(name).version == "2"


def test_corrupted_model_is_never_registered(store, client):
    run = rt.run(FRAME, "price", models={"good": rt.OLS()})
    model = client.get_logged_model(run.leaderboard["model_uri"]["good"].removeprefix("models:/"))
    path = Path(model.artifact_location.removeprefix("file://"), "data/arrays.npz")
    arrays = dict(np.load(path))
    np.savez(path, **arrays | {"coefficients": arrays["coefficients"] * 1.001})
    with pytest.raises(rt.TrackingError, match="predictions have changed"):
        run.promote("homes", force=True)
    for name, alias in (
        ("a/b", "champion"),
        ("why?", "champion"),
        ("homes", "latest"),
        ("homes", "v2"),
    ):
        with pytest.raises(rt.SettingError):
            run.promote(name, alias=alias)
    assert not client.search_registered_models()


def test_unknown_option_is_reported_with_a_suggestion(store):
    with pytest.raises(rt.SettingError, match=r"'dryrun'.*'dry_run'"):
        rt.promote("unused", "homes", dryrun=True)
