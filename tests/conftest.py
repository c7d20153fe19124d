"""Fixtures for real MLflow stores and servers."""

import os
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest
from helpers import find_free_port
from hypothesis import HealthCheck, settings

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME"):
    os.environ.pop(name, None)
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def disable_plots(request):
    """Drawing is most of a small study's time, so only the files marked `plots` do it."""
    from regtrack.report.plots import worker

    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("plots"):
            patch.setattr(worker, "start_workers", lambda cores: None)
            patch.setattr(worker, "draw_plots", lambda cores, name, plots: {})
        yield


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def create_store(tmp_path_factory):
    """A function that creates a SQLite store. Copying an empty one skips the migrations."""
    from regtrack.tracking.store.database import create_sqlite_store

    empty_store = tmp_path_factory.mktemp("empty") / "mlflow.db"
    create_sqlite_store(empty_store)

    def copy_empty_store(directory=None):
        path = shutil.copy(empty_store, directory or tmp_path_factory.mktemp("store"))
        return f"sqlite:///{path}"

    return copy_empty_store


@pytest.fixture
def store(create_store, tmp_path):
    """The default store of the test's working directory."""
    return create_store(tmp_path)


@pytest.fixture
def client(store):
    from mlflow import MlflowClient

    return MlflowClient(store, store)


@pytest.fixture
def set_tracking_uri(monkeypatch):
    """A function that sets MLflow's tracking URI for one test."""
    import mlflow

    yield mlflow.set_tracking_uri
    mlflow.set_tracking_uri(None)


def kill_process_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@pytest.fixture(scope="session")
def serve(tmp_path_factory):
    """Run an `mlflow` command on a free loopback port. Yield its URL and a kill function."""

    @contextmanager
    def start_server(*arguments, env=(), health_path="/health"):
        directory, port = tmp_path_factory.mktemp("server"), find_free_port()
        command = [sys.executable, "-m", "mlflow", *arguments, "--host", "127.0.0.1"]
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # noqa: PTH120
        env = {
            **os.environ,
            "PATH": path,
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            **dict(env),
        }
        with (directory / "log").open("w") as log:
            options = {"cwd": directory, "env": env, "stdout": log, "stderr": log}
            process = subprocess.Popen([*command, "--port", str(port), "--workers", "1"], **options)
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 150
        try:
            while True:
                with suppress(OSError), urllib.request.urlopen(url + health_path, timeout=2):
                    break
                is_running = process.poll() is None and time.monotonic() < deadline
                assert is_running, (directory / "log").read_text()
                time.sleep(0.2)
            yield url, lambda: kill_process_tree(process)
        finally:
            kill_process_tree(process)

    return start_server
