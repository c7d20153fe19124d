"""LightGBM's process-wide thread count."""

import ctypes
import pickle
from pathlib import Path

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import pytest
from helpers import start_python
from numpy.testing import assert_array_equal

import regtrack as rt
from regtrack.scoring.predictors import lightgbm_runtime

CONCURRENT_CALLS = """
import threading, time
import lightgbm, numpy as np, pandas as pd, regtrack as rt

frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=list("abc"))
x = frame.to_numpy()
frame["y"] = np.sign(frame.a) * np.sign(frame.b)
boost = rt.Boost("y ~ .", n_jobs=1).fit(frame)
expected = boost.predict(frame)
other = lightgbm.LGBMRegressor(n_estimators=5, n_jobs=4, verbose=-1).fit(x, frame.y)
deadline = time.monotonic() + 20

def check_fit():
    assert np.array_equal(rt.Boost("y ~ .", n_jobs=1).fit(frame).predict(frame), expected)

def repeat_call(call):
    while time.monotonic() < deadline:
        call()

calls = [lambda: boost.predict(frame[:8]), lambda: other.predict(x[:8])] * 2
for call in [*calls, lambda: boost.contributions(frame[:2]), check_fit]:
    threading.Thread(target=repeat_call, args=[call]).start()
"""


def make_interaction_data():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
    return frame.assign(y=np.sign(frame["a"]) * np.sign(frame["b"]))


def get_thread_count_variable(module):
    return ctypes.c_int.in_dll(module._LIB, "LGBM_DEFAULT_NUM_THREADS")


def test_boost_does_not_change_the_applications_lightgbm_thread_count(store):
    frame = make_interaction_data()
    lightgbm.LGBMRegressor(n_estimators=1, n_jobs=3, verbose=-1).fit(frame[["a"]], frame["y"])
    run = rt.run(frame, "y", models=["boost"], cv=2, n_jobs=1)
    model = run.models["boost"]
    served_model = mlflow.pyfunc.load_model(run.save("study") / "models/0001/model")
    assert model.n_rounds_
    assert_array_equal(served_model.predict(frame[["a", "b"]]), model.predict(frame))
    model.contributions(frame[:3])
    assert get_thread_count_variable(lightgbm.basic).value == 3
    assert get_thread_count_variable(lightgbm_runtime.load_lightgbm()).value == 1


def test_multithreaded_training_uses_a_separate_instance_with_the_same_result(monkeypatch):
    frame = make_interaction_data()
    expected = rt.Boost("y", n_jobs=1).fit(frame).predict(frame)
    monkeypatch.setattr("regtrack.solvers.ensemble.boosting._MIN_THREADED_ELEMENTS", 0)
    model = rt.Boost("y", n_jobs=6).fit(frame)
    assert get_thread_count_variable(lightgbm_runtime.load_lightgbm(2)).value == 2
    assert get_thread_count_variable(lightgbm_runtime.load_lightgbm()).value == 1
    assert_array_equal(model.predict(frame), expected)


def test_without_memfd_the_library_is_copied_through_a_temporary_file(monkeypatch):
    def raise_os_error(path):
        raise OSError("memfd_create is not permitted")

    monkeypatch.setattr(lightgbm_runtime, "_load_from_memory", raise_os_error)
    module = lightgbm_runtime.load_lightgbm(101)
    variables = map(get_thread_count_variable, (module, lightgbm.basic))
    assert len(set(map(ctypes.addressof, variables))) == 2


def test_a_scorer_that_has_predicted_unpickles_in_another_process():
    frame = make_interaction_data()
    scorer = rt.Boost("y").fit(frame).scorer_
    expected = scorer.predict_link_from_columns(scorer.read_columns(frame))
    Path("scorer.pkl").write_bytes(pickle.dumps((scorer, frame)))
    code = (
        "import pickle; scorer, frame = pickle.load(open('scorer.pkl', 'rb'))\n"
        "print(scorer.predict_link_from_columns(scorer.read_columns(frame)).tolist())"
    )
    assert start_python(code).communicate() == (f"{expected.tolist()}\n", "")


@pytest.mark.slow
def test_boost_runs_concurrently_with_lightgbm_calls_with_another_thread_count():
    process = start_python(CONCURRENT_CALLS)
    assert (process.communicate()[1], process.returncode) == ("", 0)
