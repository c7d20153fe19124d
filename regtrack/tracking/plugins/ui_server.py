"""Running the MLflow server with regtrack's pages on the loopback interface, for a local store."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from ...errors import TrackingError
from ..runs.reader import search_studies
from ..runs.urls import StudyUrls
from ..store.database import is_database_uri
from ..store.store import Store, iter_search_results, redact

DEFAULT_PORT = 5000  # MLflow's default
# Time for the server to start. A judgement, which allows for slow imports on a busy machine.
_STARTUP_TIMEOUT_SECONDS = 120
# The timeout of one health check, and the delay between two. Both are judgements.
_HEALTH_TIMEOUT_SECONDS = 2
_POLL_INTERVAL_SECONDS = 0.2
# Characters from the end of the server's log that an error quotes. A judgement, for readability.
_MAX_LOG_LENGTH = 1500


def get_ui_address(store: Store, port: int = DEFAULT_PORT) -> str:
    """Return the base URL of the UI: a remote store's URL, or else `port` on loopback."""
    return store.redacted_uri.rstrip("/") if store.is_remote else f"http://127.0.0.1:{port}"


def get_latest_study_path(store: Store, experiment_name: str | None) -> str:
    """Return the URL path of the newest study's leaderboard, or "/" if there is no study."""
    with store.translate_errors("cannot be searched"):
        if experiment_name:
            experiments = [store.get_experiment(experiment_name, create=False)]
        else:
            experiments = list(iter_search_results(store.client.search_experiments))
        experiment_ids = [experiment.experiment_id for experiment in experiments]
        study = next(search_studies(store, experiment_ids), None)
    return StudyUrls(study.info.experiment_id, study.info.run_id).study_page_url if study else "/"


def find_free_port(requested_port: int | None) -> int:
    """Return `requested_port` if it is free. With None, return `DEFAULT_PORT` or any free port."""
    candidate_ports = [requested_port] if requested_port else [DEFAULT_PORT, 0]
    for port in candidate_ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)) as listener:
            return listener.getsockname()[1]
    raise TrackingError(f"Port {requested_port} is in use. Choose another with --port.")


@contextmanager
def serve_ui(store: Store, port: int) -> Iterator[subprocess.Popen[str]]:
    """Start the server, yield its process once it responds, and terminate it on exit."""
    options = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command = [sys.executable, "-m", "mlflow", "server", "--app-name", "regtrack", *options]
    has_database_registry = is_database_uri(store.registry_uri)
    if has_database_registry:
        store.check_registry()
    # The URIs are passed in the environment, since other users can read a process's arguments.
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": store.uri,
        "MLFLOW_REGISTRY_STORE_URI": store.registry_uri if has_database_registry else store.uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    working_directory = store.sqlite_path.parent if store.sqlite_path else None
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(
            command, env=environment, cwd=working_directory, stdout=log, stderr=log, text=True
        )
        try:
            if not _wait_until_healthy(server, f"{get_ui_address(store, port)}/health"):
                log.seek(0)
                output = redact(log.read(), store.uri)[-_MAX_LOG_LENGTH:]
                raise TrackingError(f"The MLflow server did not start.\n{output}")
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(server.pid).children(recursive=True), server]:
                    process.terminate()
            server.wait()


def _wait_until_healthy(server: subprocess.Popen[str], health_url: str) -> bool:
    """Poll `health_url` until it responds. Return False if `server` exits or times out first."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # uses no HTTP proxy
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while True:
        with suppress(OSError), opener.open(health_url, timeout=_HEALTH_TIMEOUT_SECONDS):
            return True
        if server.poll() is not None or time.monotonic() > deadline:
            return False
        time.sleep(_POLL_INTERVAL_SECONDS)
