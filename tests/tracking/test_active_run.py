"""Inside `with rt.run(...)`, the study's run is MLflow's active run."""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

import mlflow
import pytest
from helpers import EXAMPLES, ROOT, make_house_data, start_python
from sklearn.linear_model import Ridge

import regtrack as rt

DATA = make_house_data(60)


def run_study(**settings):
    return rt.run(DATA, "price ~ area", models=["ols"], cv=2, n_jobs=1, **settings)


def get_fluent_state():
    active_run = mlflow.active_run()
    return {
        "run_id": active_run and active_run.info.run_id,
        "tracking_uri": mlflow.is_tracking_uri_set() and mlflow.get_tracking_uri(),
        "variables": {key: value for key, value in os.environ.items() if key.startswith("MLFLOW")},
    }


def test_fluent_calls_and_nested_runs_go_to_the_study(create_store):
    tracking_uri = create_store()
    client = mlflow.MlflowClient(tracking_uri)
    state_before = get_fluent_state()
    with run_study(tracking_uri=tracking_uri, experiment="houses") as run:
        mlflow.log_metric("budget", 3)
        mlflow.log_text("reviewed", "note.txt")
        with mlflow.start_run(nested=True) as nested_run:
            mlflow.log_param("depth", 2)
        run.fit("lasso", "lasso")
        assert client.get_run(run.run_id).info.status == "RUNNING"
        assert mlflow.active_run().info.run_id == run.run_id
    assert get_fluent_state() == state_before
    study = client.get_run(run.run_id)
    assert (study.info.status, study.data.metrics["budget"]) == ("FINISHED", 3)
    assert {"note.txt", "report.html"} <= {file.path for file in client.list_artifacts(run.run_id)}
    nested = client.get_run(nested_run.info.run_id)
    assert nested.info.experiment_id == run.experiment_id
    assert nested.data.tags["mlflow.parentRunId"] == run.run_id
    leaderboard = rt.compare(run.run_id, tracking_uri=tracking_uri)
    assert set(leaderboard.index) == {"baseline", "ols", "lasso"}


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [(None, "FINISHED"), (ValueError, "FAILED"), (KeyboardInterrupt, "KILLED")],
)
@pytest.mark.parametrize("is_same_store", [True, False])
def test_previous_run_and_store_are_restored(
    store, create_store, set_tracking_uri, is_same_store, error, expected_status
):
    set_tracking_uri(store)
    study_uri = store if is_same_store else create_store()
    with mlflow.start_run() as outer_run:
        state_before = get_fluent_state()
        with suppress(ValueError, KeyboardInterrupt), run_study(tracking_uri=study_uri) as run:
            unclosed_run = mlflow.start_run(nested=True)
            if error:
                raise error
        assert get_fluent_state() == state_before
        assert mlflow.get_run(outer_run.info.run_id).info.status == "RUNNING"
    client = mlflow.MlflowClient(study_uri)
    for run_id in (run.run_id, unclosed_run.info.run_id):
        assert client.get_run(run_id).info.status == expected_status


def test_end_run_inside_the_block_leaves_the_outer_run_active(store, set_tracking_uri):
    set_tracking_uri(store)
    with mlflow.start_run() as outer_run:
        with run_study():
            mlflow.end_run()
        assert mlflow.active_run().info.run_id == outer_run.info.run_id


def test_environment_variables_are_restored(store, client, create_store, monkeypatch):
    outer_run_id = client.create_run("0").info.run_id
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "other")
    monkeypatch.setenv("MLFLOW_RUN_ID", outer_run_id)
    state_before = get_fluent_state()
    with run_study(experiment="houses") as run, mlflow.start_run(nested=True) as nested_run:
        assert nested_run.info.experiment_id == run.experiment_id
    assert get_fluent_state() == state_before
    other_store = create_store()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", other_store)
    assert mlflow.get_tracking_uri() == other_store


def test_experiment_set_in_code_is_restored(store, create_store):
    """Runs in a subprocess, because MLflow cannot unset an experiment."""
    DATA.to_csv("houses.csv", index=False)
    script = """
import sys, mlflow, regtrack as rt
mlflow.set_tracking_uri(sys.argv[1])
with rt.run("houses.csv", "price ~ area", models=[], tracking_uri=sys.argv[2], n_jobs=1):
    mlflow.set_experiment("inner")
with mlflow.start_run() as later_run:
    assert later_run.info.experiment_id == "0"
for name in "abc":  # so that the two stores have no experiment id in common
    mlflow.create_experiment(name)
experiment_id = mlflow.set_experiment("mine").experiment_id
for uri in sys.argv[1:]:
    settings = {"models": [], "experiment": "houses", "tracking_uri": uri, "n_jobs": 1}
    with rt.run("houses.csv", "price ~ area", **settings) as run:
        assert mlflow.active_run().info.run_id == run.run_id
        with mlflow.start_run(nested=True) as nested_run:
            assert nested_run.info.experiment_id == run.experiment_id != experiment_id
    with mlflow.start_run() as later_run:
        assert later_run.info.experiment_id == experiment_id
    assert mlflow.get_tracking_uri() == sys.argv[1]
"""
    process = start_python(script, store, create_store())
    assert process.wait() == 0, process.stderr.read()


def test_autologging_records_only_the_users_fits(store, client):
    mlflow.sklearn.autolog(log_models=False, log_datasets=False, silent=True)
    try:
        with run_study() as run:
            Ridge(alpha=7).fit(DATA[["area"]], DATA["price"])
            run.fit("ridge", Ridge(alpha=2))
            run.explain("ridge")
    finally:
        mlflow.sklearn.autolog(disable=True)
    assert client.get_run(run.run_id).data.params["alpha"] == "7"
    assert len(client.search_runs(["0", run.experiment_id])) == 1 + len(run.leaderboard)


def test_blocks_in_two_threads_can_end_in_any_order(store, client):
    first_run = run_study(experiment="first")
    second_run = run_study(experiment="second")
    state_before = get_fluent_state()
    has_entered = threading.Event()
    can_exit = threading.Event()

    def run_first_block():
        with first_run:
            has_entered.set()
            can_exit.wait(60)

    thread = threading.Thread(target=run_first_block)
    thread.start()
    assert has_entered.wait(60)
    with second_run:
        can_exit.set()
        thread.join()
        with mlflow.start_run(nested=True) as nested_run:
            assert nested_run.info.experiment_id == second_run.experiment_id
    assert get_fluent_state() == state_before


def test_the_readme_example_runs(store, client):
    Path("examples").symlink_to(EXAMPLES)
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())
    namespace = {}
    exec(example, namespace)
    assert client.get_run(namespace["run"].run_id).data.tags["team"] == "pricing"
