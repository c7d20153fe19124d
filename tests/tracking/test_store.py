"""Outdated, rate-limited and separately configured stores, and MLflow's conventions for runs."""

import getpass
import gzip
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import mlflow
import psutil
import pytest
from helpers import assert_allclose, make_house_data, start_python
from mlflow import MlflowClient
from sklearn.dummy import DummyRegressor

import regtrack as rt
from regtrack.data.table import memory
from regtrack.tracking.plugins import ui_server
from regtrack.tracking.store import client as client_module
from regtrack.tracking.store import database
from regtrack.tracking.store.store import Store

DATA = make_house_data(80)


def run_study(**settings):
    return rt.run(DATA, "price", **{"models": ["ols"], "cv": 2, "n_jobs": 1, **settings})


class FailOnFit(DummyRegressor):
    def fit(self, X, y):
        pytest.fail("The model must not be fitted.")


def downgrade_schema(uri):
    """Give the SQLite store at `uri` an older schema revision, and return its path."""
    path = Path(uri.removeprefix("sqlite:///"))
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")
        connection.execute("DROP TABLE logged_model_tags")
    return path


def test_an_older_registry_is_never_migrated(store, create_store, monkeypatch):
    registry = create_store()
    path = downgrade_schema(registry)
    before = path.read_bytes()
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    run = run_study()  # a study does not use the registry
    rt.load_model(run.leaderboard["model_uri"]["ols"])
    for operation in (
        lambda: run.promote("homes", dry_run=True),
        lambda: rt.promote(run.run_id, "homes"),
        lambda: rt.rollback("homes"),
        lambda: rt.load_model("models:/homes@champion"),
        lambda: rt.load_model("models:/homes/1"),
        lambda: ui_server.serve_ui(Store(), 0).__enter__(),
    ):
        with pytest.raises(rt.TrackingError, match=f"{path} is from an older MLflow"):
            operation()
    assert path.read_bytes() == before


@pytest.mark.parametrize("cache_state", ["absent", "truncated", "unwritable"])
def test_schema_is_determined_without_a_valid_cache(store, tmp_path, monkeypatch, cache_state):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "regtrack" / f"mlflow-{mlflow.__version__}.db.gz"
    if cache_state == "unwritable":
        path.parent.touch()
    elif cache_state == "truncated":
        path.parent.mkdir()
        path.write_bytes(gzip.compress(Path("mlflow.db").read_bytes())[:500])
    database._get_current_schema.cache_clear()
    Store(store)
    if cache_state != "unwritable":  # the next process must use the cache
        database._get_current_schema.cache_clear()
        monkeypatch.delattr(database, "_build_empty_database")
        Store(store)
    with closing(sqlite3.connect("mlflow.db")) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'from_next_year'")
    with pytest.raises(rt.TrackingError, match="is from another MLflow than"):
        Store(store)


def test_default_store_is_not_opened_when_another_is_specified(create_store, tmp_path):
    path = downgrade_schema(create_store(tmp_path))  # MLflow's default, ./mlflow.db
    before = path.read_bytes()
    uri = create_store()
    run = run_study(models={"ols": rt.OLS(), "mean": DummyRegressor()}, tracking_uri=uri)
    run.promote("homes", "mean", force=True)
    run.promote("homes")
    rt.load_model("models:/homes/1", tracking_uri=uri)
    assert path.read_bytes() == before


def test_versions_are_created_in_a_separate_registry(store, client, create_store, monkeypatch):
    registry = create_store()
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry)
    run = run_study()
    run.promote("homes")
    assert not client.search_registered_models()
    assert MlflowClient(store, registry).get_registered_model("homes").aliases == {"champion": 1}
    assert_allclose(
        rt.load_model("models:/homes@champion").predict(DATA), run.models["ols"].predict(DATA)
    )


def test_a_new_store_is_closed_before_its_temporary_file_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_SQLALCHEMYSTORE_POOL_SIZE", "3")
    original_copyfile = shutil.copyfile
    was_open = []

    def record_and_copy(source, target):
        was_open.append(str(source) in [file.path for file in psutil.Process().open_files()])
        return original_copyfile(source, target)

    monkeypatch.setattr(database.shutil, "copyfile", record_and_copy)
    database.create_sqlite_store(tmp_path / "mlflow.db")
    assert was_open == [False]


@pytest.fixture(scope="module")
def server(create_store, serve):
    with serve("server", "--backend-store-uri", create_store()) as (url, _):
        yield url


@contextmanager
def serve_proxy(server, get_error_status):
    """Run a proxy that forwards a request unless `get_error_status` returns a status for it."""

    class Handler(BaseHTTPRequestHandler):
        def forward_request(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            status = get_error_status(self.command, self.path)
            response_body = b"<html>No.</html>"
            if not status:
                headers = {"Content-Type": self.headers.get("Content-Type", "text/plain")}
                request = urllib.request.Request(
                    server + self.path, body, headers, method=self.command
                )
                try:
                    response = urllib.request.urlopen(request)
                except urllib.error.HTTPError as error:
                    response = error
                with response:
                    status = response.status
                    response_body = response.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(response_body)))
            self.end_headers()
            self.wfile.write(response_body)

        # `BaseHTTPRequestHandler` requires these names.
        do_GET = do_POST = do_PUT = do_PATCH = forward_request  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


@pytest.fixture
def clock(monkeypatch):
    """A fake monotonic clock for the client, which `sleep` advances without waiting."""
    sleep_durations = []
    fake_time = SimpleNamespace(
        sleep=sleep_durations.append, monotonic=lambda: sum(sleep_durations)
    )
    monkeypatch.setattr(client_module, "time", fake_time)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    return fake_time.monotonic


def test_requests_are_retried_through_rate_limits_of_over_a_minute(server, clock):
    trigger_requests = [
        ("GET", "experiments/search"),
        ("POST", "runs/create"),
        ("POST", "log-batch"),
        ("PUT", "report.html"),
        ("POST", "model-versions/create"),
        ("GET", "model.json"),
    ]
    limited_until = 0

    def get_error_status(method, path):
        nonlocal limited_until
        if trigger_requests and method == trigger_requests[0][0] and trigger_requests[0][1] in path:
            trigger_requests.pop(0)
            limited_until = clock() + 90
        return 429 if clock() < limited_until else None

    with serve_proxy(server, get_error_status) as uri:
        run = run_study(tracking_uri=uri, experiment="busy")
        assert run.promote("busy").version == "1"
        loaded = rt.load_model("models:/busy@champion", tracking_uri=uri)
    assert (trigger_requests, run.unlogged) == ([], None)
    assert_allclose(loaded.predict(DATA), run.models["ols"].predict(DATA))
    runs = MlflowClient(server).search_runs([run.experiment_id])
    assert [logged_run.info.status for logged_run in runs] == ["FINISHED"] * 3


def test_a_permanent_rate_limit_times_out_only_once(server, clock):
    is_limited = False

    def get_error_status(_, path):
        nonlocal is_limited
        if "log-batch" in path:
            is_limited = True
        return 429 if is_limited else None

    with (
        serve_proxy(server, get_error_status) as uri,
        pytest.warns(rt.RegtrackWarning, match="429"),
    ):
        run = run_study(tracking_uri=uri, experiment="shut")
    assert (run.unlogged / "entry.json").is_file()
    assert client_module.RATE_LIMIT_SECONDS <= clock() < 1.1 * client_module.RATE_LIMIT_SECONDS


def test_an_interrupt_cancels_rate_limit_retries(server, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    limited = threading.Event()

    def get_error_status(_, path):
        if "log-batch" in path:
            limited.set()
        return 429 if limited.is_set() else None

    class InterruptOnFit(DummyRegressor):
        def fit(self, X, y):
            limited.wait(60)
            raise KeyboardInterrupt

    start_time = time.monotonic()
    with serve_proxy(server, get_error_status) as uri, pytest.raises(KeyboardInterrupt):
        run_study(models={"m": InterruptOnFit()}, tracking_uri=uri, experiment="stopped")
    assert time.monotonic() - start_time < client_module.RATE_LIMIT_SECONDS / 5
    assert list(Path().glob("regtrack-unlogged/*/entry.json"))


def test_an_unresponsive_or_unreachable_server_fails_fast(clock, monkeypatch):
    monkeypatch.setattr("regtrack.tracking.store.connectivity.CONNECT_TIMEOUT_SECONDS", 0.2)
    thread_count = threading.active_count()
    start_time = time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        uri = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(rt.TrackingError, match="No response"):
            Store(uri)
    with pytest.raises(rt.TrackingError, match="refused"):
        Store(uri)
    assert (clock(), threading.active_count()) == (0, thread_count)
    assert time.monotonic() - start_time < 30  # MLflow alone takes four minutes


def test_an_mlflow_2_server_is_rejected_before_fitting(server):
    with (
        serve_proxy(server, lambda _, path: 404 if "logged-models" in path else None) as uri,
        pytest.raises(rt.TrackingError, match="older than MLflow 3"),
    ):
        run_study(models={"m": FailOnFit()}, tracking_uri=uri, experiment="old")
    assert MlflowClient(server).get_experiment_by_name("old") is None


def test_a_missing_driver_or_cloud_client_is_named(store, client, monkeypatch):
    for module in ("pymysql", "boto3"):
        monkeypatch.setitem(sys.modules, module, None)
    client.create_experiment("cloud", "s3://bucket/runs")
    for module, settings in {
        "pymysql": {"tracking_uri": "mysql+pymysql://me:hunter2@127.0.0.1/runs"},
        "boto3": {"experiment": "cloud"},
    }.items():
        with pytest.raises(
            rt.RegtrackError, match=f"'{module}', which is not installed"
        ) as exception_info:
            run_study(models={"m": FailOnFit()}, **settings)
        assert not isinstance(exception_info.value, rt.TrackingError)
        assert "hunter2" not in str(exception_info.value)


def test_the_missing_library_of_a_saved_model_is_named(store, tmp_path, monkeypatch):
    Path("in_house.py").write_text(
        "from sklearn.dummy import DummyRegressor\nclass CustomRegressor(DummyRegressor): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = run_study(models={"m": __import__("in_house").CustomRegressor()})
    uris = run.leaderboard["model_uri"]["m"], run.save("saved") / "models/0001/model"
    monkeypatch.setitem(sys.modules, "in_house", None)
    for uri in uris:
        with pytest.raises(rt.RegtrackError, match=r"The model .* 'in_house', which is not inst"):
            rt.load_model(uri)


def test_runs_uris_name_a_model(store, set_tracking_uri):
    run = run_study(models={"ols": rt.OLS(), "lm: 2": rt.OLS("price ~ area")})
    run_ids = run.leaderboard["run_id"]
    study_id = run.run_id
    for name, uris in {
        "ols": [
            f"{run_ids['ols']}/model",
            f"{run_ids['ols']}/ols/",
            run_ids["ols"],
            f"{study_id}/ols",
        ],
        "lm: 2": [f"{study_id}/lm: 2", f"{run_ids['lm: 2']}/lm_ 2"],
    }.items():
        for uri in uris:
            assert_allclose(
                rt.load_model(f"runs:/{uri}").predict(DATA), run.models[name].predict(DATA)
            )
    with pytest.raises(rt.TrackingError, match="Choose from 'baseline', 'ols', 'lm: 2'"):
        rt.load_model(f"runs:/{study_id}/model")
    set_tracking_uri(store)
    served = mlflow.pyfunc.load_model(f"runs:/{run_ids['ols']}/ols")
    assert_allclose(served.predict(DATA), run.models["ols"].predict(DATA))


def test_a_study_nests_under_the_run_in_the_environment(store, client, create_store, monkeypatch):
    project = client.create_run(client.create_experiment("project")).info
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    monkeypatch.setenv("MLFLOW_RUN_ID", project.run_id)
    study = client.get_run(run_study(models={}).run_id)
    assert study.info.experiment_id == project.experiment_id
    assert study.data.tags["mlflow.parentRunId"] == project.run_id
    assert client.get_run(project.run_id).info.status == "RUNNING"
    assert run_study(models={}, tracking_uri=create_store()).unlogged is None
    monkeypatch.setenv("MLFLOW_RUN_ID", "0" * 32)
    with pytest.raises(rt.TrackingError, match=r"MLFLOW_RUN_ID .* no such run"):
        run_study()


def test_runs_record_the_user_and_git_commit(store, client):
    def run_git(*arguments):
        author = ["-c", "user.name=Kim", "-c", "user.email=kim@example.com"]
        return subprocess.check_output(["git", *author, *arguments], text=True).strip()

    DATA.to_csv("houses.csv", index=False)
    Path("train.py").write_text(
        "import regtrack as rt\nrt.run('houses.csv', 'price', models='ols', cv=2, n_jobs=1)"
    )
    run_git("init", "-q")
    run_git("remote", "add", "origin", "https://kim:hunter2@example.com/homes.git")
    run_git("add", "train.py")
    run_git("commit", "-qm", "Train")
    script = start_python("import runpy; runpy.run_path('train.py')")
    assert script.wait() == 0, script.stderr.read()
    expected = {
        "mlflow.user": getpass.getuser(),
        "mlflow.source.name": "train.py",
        "mlflow.source.type": "LOCAL",
        "mlflow.source.git.commit": run_git("rev-parse", "HEAD"),
        "mlflow.source.git.branch": run_git("branch", "--show-current"),
        "mlflow.source.git.repoURL": "https://example.com/homes.git",
    }
    experiment_ids = [client.get_experiment_by_name("regtrack").experiment_id]
    entities = [
        run.data for run in client.search_runs(experiment_ids)
    ] + client.search_logged_models(experiment_ids)
    assert [{key: entity.tags.get(key) for key in expected} for entity in entities] == [
        expected
    ] * 5


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 400_000_000}),
        ("0::/pod/job", {"pod/memory.max": 400_000_000, "pod/job/memory.max": "max"}),
        ("4:memory:/docker/on-the-host\n0::/", {"memory/memory.limit_in_bytes": 400_000_000}),
        (
            "5:cpu,cpuacct:/\n4:memory:/job",
            {
                "memory/memory.limit_in_bytes": 9223372036854771712,
                "memory/job/memory.limit_in_bytes": 400_000_000,
            },
        ),
    ],
    ids=["v2", "v2 above", "v1 container", "v1 host"],
)
def test_memory_limit_is_read_from_the_cgroup(tmp_path, monkeypatch, membership, files):
    monkeypatch.delenv("REGTRACK_MEMORY_GB", raising=False)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit() == 0.75 * psutil.virtual_memory().total
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    with pytest.raises(rt.LimitError, match=r"the limit is 0\.30 GB"):
        memory.check_memory(3.1e8, "A model")
