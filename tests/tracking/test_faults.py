"""Fault injection with real processes: concurrency, signals and store failures."""

import glob
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import sqlalchemy
from helpers import find_free_port, make_house_data, start_python
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from sklearn.dummy import DummyRegressor

import regtrack as rt

DATA = make_house_data(80)
STUDY_SCRIPT = """
import pathlib, sys, time
import regtrack as rt
from sklearn.dummy import DummyRegressor

class SlowRegressor(DummyRegressor):
    def fit(self, X, y):
        pathlib.Path("fitting").touch()
        time.sleep(120)

models = {"ols": rt.OLS(), **({"slow": SlowRegressor()} if "slow" in sys.argv else {})}
job_count = len(models)
run = rt.run("houses.csv", "price", models=models, cv=2, tracking_uri=sys.argv[1], n_jobs=job_count)
assert run.leaderboard["run_id"].notna().all(), run.where
"""


@pytest.fixture(autouse=True)
def training_file(tmp_path):
    DATA.to_csv(tmp_path / "houses.csv", index=False)


def get_run_statuses(uri):
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("regtrack").experiment_id])
    return sorted((run.info.run_name.split(":")[0], run.info.status) for run in runs)


def wait_for_file(pattern, process):
    deadline = time.monotonic() + 120
    while not any(Path().glob(pattern)):
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def run_in_eight_processes(uri):
    for process in [start_python(STUDY_SCRIPT, uri) for _ in range(8)]:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors


def run_in_eight_threads(uri):
    def run_study(_):
        return rt.run("houses.csv", "price", models=["ols"], cv=2, tracking_uri=uri)

    with ThreadPoolExecutor(8) as pool:
        for run in pool.map(run_study, range(8)):
            assert run.unlogged is None, run.where
            assert not run.failed


def make_finished_statuses(study_count):
    return sorted([(name, "FINISHED") for name in ("baseline", "houses.csv", "ols")] * study_count)


@pytest.mark.parametrize("run_studies", [run_in_eight_processes, run_in_eight_threads])
@pytest.mark.slow
def test_eight_studies_on_a_new_sqlite_store(tmp_path, run_studies):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    run_studies(uri)
    assert get_run_statuses(uri) == make_finished_statuses(8)


@pytest.fixture
def postgres():
    initdb_paths = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]  # noqa: PTH207
    if not initdb_paths[-1]:
        assert not os.environ.get("CI"), "CI must install PostgreSQL"
        pytest.skip("PostgreSQL is not installed")
    bin_directory = Path(initdb_paths[-1]).parent
    port = find_free_port()
    user = "postgres" if os.geteuid() == 0 else None  # PostgreSQL does not run as root
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_program(program, *arguments):
            command = [bin_directory / program, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        run_program("initdb", "-U", "tester", "-A", "trust", "--no-sync", "-E", "UTF8")
        run_program(
            "pg_ctl", "-w", "-l", "log", "-o", f"-p {port} -h 127.0.0.1 -k {directory} -F", "start"
        )
        yield f"postgresql://tester@127.0.0.1:{port}/postgres"
        run_program("pg_ctl", "-m", "immediate", "stop")


@pytest.mark.slow
def test_eight_studies_on_a_postgres_server(postgres, serve):
    with serve("server", "--backend-store-uri", postgres) as (url, _):
        run_in_eight_processes(url)
        run_in_eight_threads(url)
        assert get_run_statuses(url) == make_finished_statuses(16)


@pytest.mark.slow
def test_promotion_and_rollback_directly_on_postgres(postgres):
    assert sqlalchemy.make_url(postgres).get_driver_name() == "psycopg"
    models = {"area": rt.OLS("price ~ area"), "full": rt.OLS()}
    run = rt.run(DATA, "price ~ .", models=models, cv=2, tracking_uri=postgres, n_jobs=1)
    assert [run.promote("m", model).version for model in models] == ["1", "2"]
    assert rt.rollback("m", tracking_uri=postgres).version == "1"


SIGNAL_DURING_LOGGING_SCRIPT = """
import os, signal, sys, mlflow, regtrack as rt

log_batch = mlflow.MlflowClient.log_batch

def log_batch_and_terminate(*args, **kwargs):
    log_batch(*args, **kwargs)
    os.kill(os.getpid(), signal.SIGTERM)

mlflow.MlflowClient.log_batch = log_batch_and_terminate
run_id, model_uri = sys.argv[1:]
"""


@pytest.mark.parametrize(
    "call",
    [
        "rt.promote(run_id, 'm', refit=True)",
        "rt.monitor(model_uri, 'new.csv')",
        "rt.upload('saved')",
    ],
)
def test_sigterm_ends_open_runs_and_deletes_temporary_files(store, client, tmp_path, call):
    run = rt.run("houses.csv", "price", models=["ols"], cv=2, n_jobs=1)
    run.save("saved")
    make_house_data(80, 1).to_csv("new.csv", index=False)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    process = start_python(
        SIGNAL_DURING_LOGGING_SCRIPT + call,
        run.run_id,
        run.leaderboard["model_uri"]["ols"],
        env=os.environ | {"TMPDIR": str(temporary_directory)},
    )
    assert process.wait() == 128 + signal.SIGTERM, process.stderr.read()
    assert {status for _, status in get_run_statuses(store)} == {"FINISHED", "KILLED"}
    assert [path for path in temporary_directory.iterdir() if path.is_dir()] == []
    assert client.search_registered_models() == []


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM], ids=lambda value: value.name
)
def test_an_interrupt_keeps_the_finished_models(store, signal_number):
    # A terminal sends Ctrl-C to the process group. A shell's background job starts ignoring it.
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + STUDY_SCRIPT
    )
    process = start_python(script, store, "slow", start_new_session=True)
    wait_for_file("fitting", process)
    os.killpg(process.pid, signal_number)
    process.communicate(timeout=60)
    assert process.returncode != 0
    expected = [
        ("baseline", "FINISHED"),
        ("houses.csv", "KILLED"),
        ("ols", "FINISHED"),
        ("slow", "KILLED"),
    ]
    assert get_run_statuses(store) == expected
    assert rt.promote(rt.compare()["run_id"]["ols"], "kept").version == "1"


@pytest.mark.slow
def test_the_next_study_works_after_sigkill(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    for pattern in ("mlflow.db.lock", "mlflow.db", "mlartifacts/*/models/*/artifacts/*"):
        process = start_python(STUDY_SCRIPT, uri)
        wait_for_file(pattern, process)
        process.kill()
        process.communicate()
    client = MlflowClient(uri)
    [partial_model] = client.search_logged_models(
        [client.get_experiment_by_name("regtrack").experiment_id]
    )
    assert str(partial_model.status) == "PENDING"
    with pytest.raises(rt.TrackingError, match="no complete model"):
        rt.promote(partial_model.source_run_id, "partial", force=True)
    assert rt.run(DATA, "price", models=["ols"]).promote("complete").version == "1"


class FaultInjector(DummyRegressor):
    """An estimator that calls `action` once when fitted, to inject a fault during a study."""

    action = None

    def fit(self, X, y):
        action = FaultInjector.action
        FaultInjector.action = None
        if action:
            action()
        return super().fit(X, y)


@pytest.mark.parametrize("failure_mode", ["refusing", "unresponsive"])
def test_an_unreachable_server_is_reported_before_fitting(failure_mode, capfd):
    FaultInjector.action = lambda: pytest.fail("The model must not be fitted.")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1] if failure_mode == "unresponsive" else find_free_port()
        with pytest.raises(
            rt.TrackingError, match=f"http://127.0.0.1:{port} cannot be opened"
        ) as exception_info:
            rt.run(
                DATA,
                "price",
                models={"m": FaultInjector()},
                tracking_uri=f"http://me:hunter%402@127.0.0.1:{port}",
            )
    message = str(exception_info.getrepr(style="native")).split("TrackingError")[-1]
    assert "hunter" not in message + "".join(capfd.readouterr())


@pytest.mark.slow
def test_a_study_can_be_uploaded_after_a_server_crash(create_store, serve, store, tmp_path, capfd):
    with serve("server", "--backend-store-uri", create_store()) as (url, stop):
        uri = url.replace("//", "//me:hunter2@")
        healthy = rt.run(DATA, "price", models=["ols"], cv=2, tracking_uri=uri, verbose=True)
        assert healthy.url.startswith(url)
        FaultInjector.action = stop
        with pytest.warns(rt.RegtrackWarning, match=r"safe.*regtrack upload") as recorded_warnings:
            run = rt.run(
                DATA,
                "price",
                models={"ols": rt.OLS(), "m": FaultInjector()},
                cv=2,
                tracking_uri=uri,
            )
    assert run.best == "ols"
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    messages = str([warning.message for warning in recorded_warnings])
    assert "hunter2" not in messages + "".join(capfd.readouterr()) + str(stored)
    leaderboard = rt.compare(rt.upload(run.unlogged))
    assert dict(leaderboard["cv_rmse"]) == dict(run.leaderboard["cv_rmse"])


def test_a_study_can_be_uploaded_after_a_disk_failure(store, tmp_path):
    blocking_file = tmp_path / "mlartifacts"
    blocking_file.touch()  # nothing can be written beneath a file
    with pytest.warns(rt.RegtrackWarning, match="run.upload"):
        run = rt.run("houses.csv", "price", models=["ols"], cv=2)
    assert {status for _, status in get_run_statuses(store)} == {"FAILED"}
    blocking_file.unlink()
    run.upload()
    assert run.promote("homes").version == "1"


def test_an_existing_file_store_is_not_modified(tmp_path):
    legacy_file = tmp_path / "mlruns/0/meta.yaml"
    legacy_file.parent.mkdir(parents=True)
    legacy_file.write_text("name: Default\n")
    assert rt.run(DATA, "price", models=["ols"], cv=2).promote("homes").version == "1"
    assert [path for path in tmp_path.glob("mlruns/**/*") if path.is_file()] == [legacy_file]


def test_a_deleted_experiment_raises_with_the_restore_command(store, client):
    client.delete_experiment(client.create_experiment("regtrack"))
    with pytest.raises(rt.TrackingError, match=r"was deleted.*mlflow experiments restore -x 1"):
        rt.run(DATA, "price")


def test_an_older_database_is_not_migrated(store, tmp_path):
    with sqlite3.connect("mlflow.db") as connection:
        connection.execute("UPDATE alembic_version SET version_num = '451aebb31d03'")
        connection.execute("DROP TABLE logged_model_tags")
    before = (tmp_path / "mlflow.db").read_bytes()
    with pytest.raises(rt.TrackingError, match=r"older MLflow.*mlflow db upgrade"):
        rt.run(DATA, "price")
    assert (tmp_path / "mlflow.db").read_bytes() == before


@pytest.mark.parametrize("method_name", ["log_inputs", "set_experiment_tag"])
def test_a_conflicting_write_is_retried(store, monkeypatch, method_name):
    original_method = getattr(MlflowClient, method_name)
    failed_calls = []

    def fail_once(*arguments):
        if not failed_calls:
            failed_calls.append(method_name)
            raise MlflowException("UNIQUE constraint failed")
        return original_method(*arguments)

    monkeypatch.setattr(MlflowClient, method_name, fail_once)
    rt.run("houses.csv", "price", models=["ols"], cv=2)
    assert (failed_calls, get_run_statuses(store)) == ([method_name], make_finished_statuses(1))
