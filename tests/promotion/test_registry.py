"""Promotion in a registry with existing history, permissions or naming rules."""

import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, make_house_data
from mlflow import MlflowClient
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from mlflow.store.entities import PagedList

import regtrack as rt
from regtrack.promotion import api as promotion
from regtrack.tracking.store.store import Store

FRAME = make_house_data(300)
MODELS = {"1": rt.OLS("price ~ town"), "2": rt.OLS("price ~ area"), "3": rt.OLS()}


def run_study(data=FRAME, **settings):
    return rt.run(data, "price", **{"models": MODELS, "cv": 3, "n_jobs": 1} | settings)


def rollback_repeatedly(name):
    versions = []
    with pytest.raises(rt.TrackingError, match="no version to roll back to"):
        for _ in range(10):
            versions.append(rt.rollback(name).version)
    return "".join(versions)


def test_repeated_rollbacks_follow_the_history(client):
    run = run_study()
    for model in "12321":
        run.promote("m", model, force=True)
    run.promote("m", "3", alias="next")
    assert rt.rollback("m").version == "2"
    run.promote("m", "3")
    assert rollback_repeatedly("m") == "2321"
    for model in "23":
        run.promote("m", model)
    client.delete_model_version("m", "2")
    assert rollback_repeatedly("m") == "1"


def test_rollback_ignores_the_history_of_a_copied_version(client):
    run = run_study()
    for model in "123":
        run.promote("staging", model, force=True)
    for version in "213":
        client.copy_model_version(f"models:/staging/{version}", "production")
    client.set_registered_model_alias("production", "champion", "3")
    assert rollback_repeatedly("production") == ""

    # Promotions to copied versions create a history, which a further copy does not inherit.
    assert [run.promote("production", model, force=True).version for model in "21"] == ["1", "2"]
    for version in "132":
        client.copy_model_version(f"models:/production/{version}", "archive")
    client.set_registered_model_alias("archive", "champion", "3")
    assert rollback_repeatedly("archive") == ""
    client.rename_registered_model("production", "live")
    assert rollback_repeatedly("live") == "13"


def test_aliases_that_differ_in_case_are_distinct_on_sqlite(client):
    run = run_study()
    run.promote("m", "3")
    assert run.promote("m", "1", alias="Champion").replaced is None
    aliases = client.get_registered_model("m").aliases
    assert {alias: str(number) for alias, number in aliases.items()} == {
        "champion": "1",
        "Champion": "2",
    }


@pytest.mark.filterwarnings("ignore:.*transition_model_version_stage:FutureWarning")
def test_stage_and_latest_uris_resolve_as_in_mlflow(client):
    run = run_study()
    for model in "123":
        run.promote("m", model, force=True)
    for version in "12":
        client.transition_model_version_stage("m", version, "Production")
    expected_versions = {"Production": "2", "production": "2", "Latest": "3", "latest": "3"}
    for suffix, version in expected_versions.items():
        assert rt.load_model(f"models:/m/{suffix}").formula == run.models[version].formula
    assert rt.monitor("models:/m/Production", make_house_data(100, 1)).version == "2"
    with pytest.raises(rt.TrackingError, match="no version in the stage 'Staging'"):
        rt.load_model("models:/m/Staging")


def promote_as_format_1(client, leaderboard, name, models):
    """Create the versions, tags and alias that release 0.1.0 would have created."""
    client.create_registered_model(name)
    versions = {}
    champion_version = "none"
    for model in models:
        model_id = leaderboard["model_uri"][model].removeprefix("models:/")
        if model not in versions:
            source = client.get_logged_model(model_id).artifact_location
            tags = {"regtrack.model_id": model_id}
            versions[model] = client.create_model_version(
                name, source, leaderboard["run_id"][model], tags, model_id=model_id
            ).version
        for key in ("regtrack.replaced", "regtrack.replaced.champion"):
            client.set_model_version_tag(name, versions[model], key, champion_version)
        champion_version = str(versions[model])
        client.set_registered_model_alias(name, "champion", champion_version)


def test_a_format_1_champion_is_challenged_and_rolled_back_to(client):
    format1_run_id = rt.upload(shutil.copytree(ROOT / "tests/fixtures/format1", "copy"))
    leaderboard = rt.compare(format1_run_id)
    promote_as_format_1(client, leaderboard, "m", ["baseline", "forest", "tree"])
    assert rt.promote(format1_run_id, "m", "tree").outcome == "unchanged"
    run = run_study(make_house_data(300, 5), models=["ols"])
    format1_rows = make_house_data(80)
    assert run.promote("m", data=format1_rows, dry_run=True).comparison.rows_left_out == 64
    # Format 1 stored only exact hashes, so rounded training rows cannot be identified.
    with pytest.raises(rt.PromotionRefused, match="champion was trained on many of the rows"):
        run.promote("m", data=format1_rows.round(1))
    with pytest.raises(rt.PromotionRefused, match="challenger was trained on many of the rows"):
        rt.promote(format1_run_id, "m", "ridge", data=format1_rows.round(1))
    assert run.promote("m").replaced == "3"
    assert rollback_repeatedly("m") == "321"

    promote_as_format_1(client, leaderboard, "cycle", ["baseline", "forest", "tree", "forest"])
    assert rollback_repeatedly("cycle") == "32"


def test_champion_is_compared_after_its_run_is_purged(store, client):
    first_run = run_study(experiment="old")
    first_run.promote("recorded", "2")
    promote_as_format_1(client, first_run.leaderboard, "no record", ["1"])
    client.delete_experiment(first_run.experiment_id)
    gc_arguments = ["gc", "--backend-store-uri", store, "--tracking-uri", store]
    subprocess.run([sys.executable, "-m", "mlflow", *gc_arguments], check=True, capture_output=True)
    assert not client.search_runs([first_run.experiment_id], run_view_type=3)

    run = run_study(make_house_data(300, 1), models=["ols"])
    comparison = run.promote("recorded", data=FRAME.round({"noise": 3})).comparison
    assert (comparison.rows, comparison.caveats) == (60, [])
    assert "study no longer exists" in run.promote("no record").message
    assert rt.rollback("recorded").version == "1"
    renamed = rt.run(FRAME.rename(columns={"price": "cost"}), "cost", models=["ols"], cv=3)
    with pytest.raises(
        rt.PromotionRefused, match="predicts 'cost', but the champion predicts 'price'"
    ):
        renamed.promote("recorded")


@pytest.mark.slow
def test_promotion_with_basic_auth(serve, create_store, tmp_path, monkeypatch):
    pytest.importorskip("flask_wtf")
    from mlflow.server.auth.client import AuthServiceClient

    password = "only for this test"
    (tmp_path / "auth.ini").write_text(
        "[mlflow]\ndefault_permission = NO_PERMISSIONS\ndatabase_uri = sqlite:///auth.db\n"
        f"admin_username = admin\nadmin_password = {password}\n"
        "auth_cache_ttl_seconds = 600\n"  # or each request would hash the password
    )
    env = {
        "MLFLOW_AUTH_CONFIG_PATH": str(tmp_path / "auth.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": password,
    }
    command = ("server", "--app-name", "basic-auth", "--backend-store-uri", create_store())
    with serve(*command, env=env) as (url, _):
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", password)
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "admin")
        AuthServiceClient(url).create_user("ann", password)
        MlflowClient(url, url).create_registered_model("private")
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ann")
        run = run_study(models={name: MODELS[name] for name in "23"}, tracking_uri=url)
        assert "assumed to be new" in run.promote("m", "2", dry_run=True).message
        assert run.promote("m", "2").version == "1"
        assert run.promote("m", "3").comparison.rows == 60
        assert rt.rollback("m", tracking_uri=url).version == "1"
        with pytest.raises(rt.TrackingError, match="exists, and you have no permission"):
            run.promote("private")


class UnityClient(MlflowClient):
    """A real store that enforces the Unity Catalog rules in MLflow's source and Databricks docs."""

    def search_model_versions(self, filter_string, page_token):
        assert re.fullmatch(r"name = '[^']+'", filter_string)
        versions = [
            ModelVersionSearch(
                version.name, version.version, 0, run_id=version.run_id, status=version.status
            )
            for version in super().search_model_versions(filter_string)
        ]
        return PagedList(versions, "")

    def create_model_version(self, name, source, run_id, tags, **options):
        version = super().create_model_version(name, source, run_id, **options)
        for key, value in tags.items():
            self.set_model_version_tag(name, version.version, key, value)
        return version

    def set_model_version_tag(self, name, version, key, value):
        assert not re.search(r"[.,\-=/:]", key)
        assert len(value) <= 1000
        super().set_model_version_tag(name, version, key, value)
        assert len(self.get_model_version(name, version).tags) <= 50


def test_promotion_follows_unity_catalog_rules(store, monkeypatch):
    run = run_study()
    real_store = Store(store)
    unity_store = Store(store)
    unity_store.client = UnityClient(store, store)
    unity_store.download = real_store.download
    unity_store.registry_uri = "databricks-uc"
    monkeypatch.setattr(promotion, "Store", lambda _: unity_store)
    with pytest.raises(rt.SettingError, match=r"catalog\.schema\.model"):
        rt.promote(run.run_id, "homes")
    decisions = [
        rt.promote(run.run_id, "main.ml.homes", model, "in-use", data=FRAME, force=True)
        for model in "1221"
    ]
    assert [decision.outcome for decision in decisions] == [
        "promoted",
        "promoted",
        "unchanged",
        "forced",
    ]
    assert [decision.version for decision in decisions] == list("1221")
    assert [rt.rollback("main.ml.homes", "in-use").version for _ in range(2)] == ["2", "1"]
