"""A study has no side effects on the user's process, and is isolated from later mutations."""

import copy
import dataclasses
import inspect
import os
import signal
import threading
import time
from typing import ClassVar

import psutil
import pytest
from helpers import assert_allclose, make_house_data, start_python
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression
from threadpoolctl import threadpool_info, threadpool_limits

import regtrack as rt
from regtrack.parallel import limit_blas_threads
from regtrack.plot_specs import Plot
from regtrack.report.plots import worker
from regtrack.study.results import fit_models, plan_study
from regtrack.study.settings import Settings

pytestmark = pytest.mark.plots
FRAME = make_house_data(80)
PROCESS_STATE_SCRIPT = """
import contextlib, gc, logging, os, signal, threading
import mlflow, psutil, sklearn.linear_model, threadpoolctl
import regtrack as rt

def get_state():
    return {
        "processes": [child.cmdline() for child in psutil.Process().children(recursive=True)],
        "threads": threading.enumerate(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": (logging.getLogger("mlflow").level, logging.getLogger().handlers[:]),
        "variables": dict(os.environ),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "blas": {pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
    }

def check_state(after):
    state = get_state()
    changed = {key: (before[key], state[key]) for key in state if state[key] != before[key]}
    assert not changed, (after, changed)

before = get_state()
with contextlib.suppress(rt.SettingError):
    rt.run_file("absent.toml", n_jobs=2)
check_state("invalid input")
run = rt.run("houses.csv", "price", models=["ols", "tree"], cv=2, n_jobs=2)
check_state("run")
with run:
    run.fit("linear", sklearn.linear_model.LinearRegression())
check_state("fit")
run.upload()
run.promote("homes")
check_state("promote")
rt.load_model("models:/homes@champion")
rt.compare()
check_state("load")
"""


def test_a_library_call_restores_the_process_state(store):
    FRAME.to_csv("houses.csv", index=False)
    process = start_python(PROCESS_STATE_SCRIPT)
    assert (process.communicate()[1], process.returncode) == ("", 0)


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


class ThreadCountRecorder(DummyRegressor):
    seen: ClassVar = {}

    def fit(self, X, y):
        self.seen.setdefault("fit", get_blas_thread_counts())
        return super().fit(X, y)

    def predict(self, X):
        self.seen.setdefault("predict", get_blas_thread_counts())
        return super().predict(X)


def test_a_study_does_not_limit_the_threads_of_a_users_estimator(store):
    with threadpool_limits(2, "blas"):
        thread_counts = get_blas_thread_counts()
        rt.run(FRAME, "price", models={"mine": ThreadCountRecorder()}, cv=0)
    assert ThreadCountRecorder.seen == {"fit": thread_counts, "predict": thread_counts}


@pytest.fixture
def plot_worker():
    """A worker process that is ready to draw."""
    with worker.use_workers(2):
        deadline = time.monotonic() + 120
        while not worker._worker_pool.is_ready:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        yield psutil.Process(worker._worker_pool.workers[0].process.pid)


def test_plots_are_identical_with_a_worker_and_after_it_is_killed(store, plot_worker, monkeypatch):
    def draw_plots():
        run = rt.run(FRAME, "price", models=["ols"], cv=2, n_jobs=2)
        return [path.read_bytes() for path in sorted(run.save(run.run_id).rglob("*.png"))]

    with monkeypatch.context() as patch:
        # Only the worker can draw now.
        patch.setattr("regtrack.report.plots.renderers.render_plots", None)
        drawn = draw_plots()
    assert len(drawn) > 6
    os.kill(plot_worker.pid, signal.SIGKILL)
    assert draw_plots() == drawn


def test_a_plot_that_fails_in_a_worker_raises_the_original_error(plot_worker):
    with pytest.raises(TypeError, match="No renderer is registered for Plot"):
        worker.draw_plots(2, "empty", {"base": Plot("base")})


def test_an_early_exit_prints_only_its_error(tmp_path):
    process = start_python(
        "from regtrack.cli.commands import main; main()", "run", "absent.toml", "--n-jobs=2"
    )
    errors = process.communicate()[1]
    assert (process.returncode, errors[:7], errors.count("\n")) == (2, "error: ", 1)


def mutate_models(run, user_model):
    run.models["ols"].fit(FRAME.assign(price=FRAME["price"] + 1000))
    run.models["ridge"].scorer_.predictor.coefficients[:] = 0
    run.models["ridge"].coefficients_.iloc[:] = 0
    run.models["ridge"].set_params(formula="price ~ 1")
    user_model.coef_[:] = 0
    del run.models["baseline"]


def raise_disk_full(*_):
    raise OSError("No space left on device")


@pytest.mark.parametrize("disk", ["healthy", "full"])
def test_later_mutations_do_not_change_the_saved_models(store, monkeypatch, disk):
    user_model = LinearRegression().fit(FRAME[["area", "rooms"]], FRAME["price"])
    expected = {"own": user_model.predict(FRAME[["area", "rooms"]])}
    with monkeypatch.context() as patch:
        if disk == "full":
            patch.setattr("regtrack.study.publishing.model_run.save_model", raise_disk_full)
        with rt.run(FRAME, "price", models=["ols", "ridge"], cv=2, n_jobs=1) as run:
            run.log("own", user_model)
    models = copy.deepcopy(run.models)
    expected |= {name: models[name].predict(FRAME) for name in ("ols", "ridge")}
    mutate_models(run, user_model)
    run.upload()
    saved = rt.upload(run.save("saved"))
    for name, predictions in expected.items():
        for study in (run.run_id, saved):
            assert_allclose(rt.load_model(f"runs:/{study}/{name}").predict(FRAME), predictions)
    ridge = rt.load_model(f"runs:/{saved}/ridge")
    assert ridge.coefficients_.equals(models["ridge"].coefficients_)
    assert ridge.formula == models["ridge"].formula
    run.promote("homes", "ols")
    assert_allclose(rt.load_model("models:/homes@champion").predict(FRAME), expected["ols"])


def test_results_need_no_store(tmp_path):
    results, candidates = plan_study(Settings(FRAME, "price", models=["ols", "tree"], cv=3))
    fit_models(results, candidates)
    assert list(results.ranking.leaderboard.index) == ["ols", "tree", "baseline"]
    assert not list(tmp_path.iterdir())


def test_run_takes_exactly_the_settings():
    *parameters, _ = inspect.signature(rt.run).parameters.values()
    fields = dataclasses.fields(Settings)
    assert [parameter.name for parameter in parameters] == [field.name for field in fields]
    assert [parameter.default for parameter in parameters[2:]] == [
        field.default for field in fields[2:]
    ]
    with pytest.raises(rt.SettingError, match="tags must be a dict, not list"):
        rt.run(FRAME, "price", tags=["a"])


def test_blas_threads_are_restored_when_an_overlapping_limit_ends_in_another_thread():
    before, entered, done = threadpool_info(), threading.Event(), threading.Event()

    def hold_limit():
        with limit_blas_threads():
            entered.set()
            done.wait()

    other = threading.Thread(target=hold_limit)
    with limit_blas_threads():
        other.start()
        entered.wait()
    done.set()
    other.join()
    assert threadpool_info() == before
