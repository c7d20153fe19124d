"""A saved model reproduces the fitted model's predictions, in any environment and input format."""

import json
import pickle
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from helpers import (
    ROOT,
    assert_allclose,
    make_house_data,
    remove_input_schema,
    start_python,
    to_float_array,
)
from mlflow.exceptions import MlflowException
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor

import regtrack as rt
from regtrack.scoring.serialization import FORMAT_VERSIONS

FIXTURE_DIRECTORIES = sorted((ROOT / "tests/fixtures").glob("format*"))
NEW_DATA = make_house_data(30, 1).drop(columns="price")
BUILTIN_MODELS = {
    "ols": rt.OLS("log(price) ~ poly(area, 2) * town + factor(rooms) + garden", se="hc3"),
    "stepwise": rt.Stepwise("price ~ area + town + I(noise^2)", criterion="bic"),
    "ridge": rt.Ridge(),
    "lasso": rt.Lasso(impute=True),
    "tree": rt.Tree(),
    "forest": rt.Forest(n_estimators=15),
    "boost": rt.Boost(),
}
THIRD_PARTY_MODELS = {
    "boosted": HistGradientBoostingRegressor(max_iter=10),
    "lambda": make_pipeline(
        FunctionTransformer(lambda frame: frame[["area"]] ** 2), DecisionTreeRegressor()
    ),
}


@pytest.fixture(scope="module")
def saved(create_store):
    """The study's `Run`, and each model's directory by name."""
    uri = create_store()
    run = rt.run(
        make_house_data(),
        "price ~ .",
        models=BUILTIN_MODELS | THIRD_PARTY_MODELS,
        cv=3,
        tracking_uri=uri,
    )
    assert not run.failed
    client = mlflow.MlflowClient(uri)
    artifact_uris = {
        name: client.get_logged_model(model.removeprefix("models:/")).artifact_location
        for name, model in run.leaderboard["model_uri"].items()
    }
    return run, {
        name: Path(artifact_uri.removeprefix("file://"))
        for name, artifact_uri in artifact_uris.items()
    }


@pytest.mark.parametrize("name", ["baseline", *BUILTIN_MODELS, *THIRD_PARTY_MODELS])
def test_every_input_format_gives_the_same_predictions(saved, name):
    run, directories = saved
    served = mlflow.pyfunc.load_model(directories[name])
    expected = run.models[name].predict(NEW_DATA)
    assert np.array_equal(served.predict(NEW_DATA), expected)
    payloads = [
        NEW_DATA.astype({"rooms": float, "town": "category", "garden": int}),
        NEW_DATA.iloc[:, ::-1].assign(extra="x"),
        json.loads(NEW_DATA.to_json(orient="records")),
        NEW_DATA.to_dict("list"),
        NEW_DATA.astype(str),
    ]
    for payload in payloads:
        assert_allclose(served.predict(payload), expected, rtol=1e-12)
    assert_allclose(served.predict(NEW_DATA.iloc[3].to_dict()), expected[3:4], rtol=1e-12)
    rounded = NEW_DATA.assign(area=NEW_DATA["area"].round())
    assert_allclose(
        served.predict(rounded.astype({"area": int})), run.models[name].predict(rounded), rtol=1e-12
    )
    predictions = served.predict(NEW_DATA.assign(area=NEW_DATA["area"].mask(NEW_DATA.index == 2)))
    accepts_missing = name in ("baseline", "lasso", "boost", *THIRD_PARTY_MODELS)
    assert list(np.flatnonzero(np.isnan(predictions))) == ([] if accepts_missing else [2])


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_save_and_load_preserves_the_estimator(saved, name):
    run, directories = saved
    fitted = run.models[name]
    loaded = rt.load_model(directories[name])
    assert (type(loaded), loaded.get_params()) == (type(fitted), fitted.get_params())
    assert loaded.summary() == fitted.summary()
    assert loaded.tables().keys() == fitted.tables().keys()
    for key, table in fitted.tables().items():
        pd.testing.assert_frame_equal(
            loaded.tables()[key], table, check_exact=True, check_index_type=False
        )
    assert np.array_equal(loaded.predict(NEW_DATA), fitted.predict(NEW_DATA))
    files = {path.name for path in directories[name].glob("data/*")}
    assert files == {"model.json", "arrays.npz"}
    json.loads((directories[name] / "data/model.json").read_text(), parse_constant=pytest.fail)


def test_intervals_are_requested_through_params(saved):
    run, directories = saved
    expected = run.models["ols"].predict(NEW_DATA, "prediction", 0.8)
    served = mlflow.pyfunc.load_model(directories["ols"])
    pd.testing.assert_frame_equal(
        served.predict(NEW_DATA, {"interval": "prediction", "level": 0.8}), expected
    )
    pd.testing.assert_frame_equal(
        rt.load_model(directories["ols"]).predict(NEW_DATA, "prediction", 0.8), expected
    )
    with pytest.raises(MlflowException, match="come only from OLS"):
        mlflow.pyfunc.load_model(directories["tree"]).predict(NEW_DATA, {"interval": "confidence"})


def test_only_the_columns_used_are_required(saved):
    served = mlflow.pyfunc.load_model(saved[1]["stepwise"])
    assert served.metadata.metadata["inputs"] == {"area": "number", "town": "factor"}
    assert_allclose(
        served.predict(NEW_DATA[["town", "area"]]), saved[0].models["stepwise"].predict(NEW_DATA)
    )
    with pytest.raises(MlflowException, match=r"missing inputs \['area'\]"):
        served.predict(NEW_DATA[["town"]])
    with pytest.raises(MlflowException, match="town has the level 'Jeju'"):
        served.predict(NEW_DATA.assign(town="Jeju"))
    assert np.isfinite(served.predict(NEW_DATA.assign(town="Jeju"), {"unseen": "average"})).all()


def test_a_newer_format_is_rejected(saved, tmp_path):
    directory = shutil.copytree(saved[1]["ols"], tmp_path / "model")
    path = directory / "data/model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(rt.RegtrackError, match="format 99, which is newer"):
        rt.load_model(directory)


def test_models_of_two_versions_work_in_one_process(saved, tmp_path, store):
    shutil.copytree(ROOT / "regtrack", tmp_path / "regtrack")
    shutil.copytree(ROOT / "mlruns_template", tmp_path / "mlruns_template")
    source = tmp_path / "regtrack/scoring/runtime/scorer.py"
    source.write_text(source.read_text().replace("values) + offset", "values) + offset + 1000"))
    make_house_data().to_csv("houses.csv", index=False)
    code = """import regtrack as rt
rt.run("houses.csv", "price", models=["ols"], cv=0, test_size=0, n_jobs=1).save("other")"""
    assert start_python(code).wait() == 0
    first = mlflow.pyfunc.load_model(saved[1]["ridge"])
    second = mlflow.pyfunc.load_model("other/models/0001/model")
    assert_allclose(
        second.predict(NEW_DATA), rt.OLS("price").fit(make_house_data()).predict(NEW_DATA) + 1000
    )
    assert_allclose(first.predict(NEW_DATA), saved[0].models["ridge"].predict(NEW_DATA))


@pytest.mark.parametrize("has_input_schema", [True, False])
def test_serves_over_http(saved, serve, has_input_schema):
    run, directories = saved
    directory = shutil.copytree(directories["ols"], Path("model").absolute())
    if not has_input_schema:
        remove_input_schema(directory)
    frame = NEW_DATA.assign(area=NEW_DATA["area"].mask(NEW_DATA.index == 2))
    with serve("models", "serve", "-m", str(directory), "--env-manager", "local") as (url, _):

        def send_request(body, content_type="application/json"):
            request = urllib.request.Request(
                f"{url}/invocations", body.encode(), {"Content-Type": content_type}
            )
            with urllib.request.urlopen(request) as response:
                return json.load(response, parse_constant=pytest.fail)["predictions"]

        def post_frame(rows, **extra_fields):
            records = json.loads(rows.to_json(orient="records"))
            return send_request(json.dumps({"dataframe_records": records, **extra_fields}))

        expected = run.models["ols"].predict(frame)
        records = json.loads(frame.to_json(orient="records"))
        split = json.loads(frame.to_json(orient="split"))
        columns = {name: [record[name] for record in records] for name in frame}
        payloads = [{"dataframe_split": split}, {"inputs": columns}]
        payloads += [{key: records} for key in ("inputs", "instances")]
        unnamed_payloads = [{"dataframe_split": {"data": split["data"]}}]
        unnamed_payloads += [{key: split["data"]} for key in ("inputs", "instances")]
        if has_input_schema:
            for payload in unnamed_payloads:
                with pytest.raises(urllib.error.HTTPError) as exception_info:
                    send_request(json.dumps(payload))
                assert "missing inputs" in exception_info.value.read().decode()
        else:
            payloads += unnamed_payloads
        assert np.isfinite(
            send_request((directory / "serving_input_example.json").read_text())
        ).all()
        assert post_frame(frame)[2] is None
        for payload in payloads:
            assert_allclose(to_float_array(send_request(json.dumps(payload))), expected)
        assert_allclose(send_request(json.dumps({"inputs": records[0]})), expected[:1])
        assert send_request(json.dumps({"instances": records[2:3]})) == [None]
        assert_allclose(
            to_float_array(send_request(frame.to_csv(index=False), "text/csv")), expected
        )
        bounds = pd.DataFrame(post_frame(frame, params={"interval": "confidence"}), dtype=float)
        assert_allclose(bounds, run.models["ols"].predict(frame, "confidence"))
        with pytest.raises(urllib.error.HTTPError) as exception_info:
            post_frame(frame.assign(town="Jeju"))
        assert exception_info.value.code == 400
        assert "town has the level 'Jeju'" in exception_info.value.read().decode()


@pytest.mark.slow
def test_loads_in_an_environment_built_from_its_requirements(saved, tmp_path):
    run, directories = saved
    requirements = directories["ols"] / "requirements.txt"
    assert [line.split("==")[0] for line in requirements.read_text().split()] == [
        "mlflow",
        "numpy",
        "pandas",
        "scipy",
    ]
    requirement_options = ["-r", requirements, "-r", directories["boost"] / "requirements.txt"]
    uv = [sys.executable, "-m", "uv", "-q"]
    python_path = tmp_path / "clean/bin/python"
    subprocess.run([*uv, "venv", "--python", sys.executable, "clean"], check=True)
    subprocess.run(
        [*uv, "pip", "install", "--python", python_path, *requirement_options], check=True
    )
    NEW_DATA.to_csv("new.csv")
    code = """
import importlib.util, json, sys, mlflow, pandas
assert importlib.util.find_spec("regtrack") is None
new = pandas.read_csv("new.csv")
print(json.dumps([mlflow.pyfunc.load_model(p).predict(new).tolist() for p in sys.argv[1:]]))"""
    names = ["ols", "forest", "boost"]
    output = subprocess.check_output(
        [python_path, "-c", code, *(directories[name] for name in names)]
    )
    assert_allclose(json.loads(output), [run.models[name].predict(NEW_DATA) for name in names])


@pytest.mark.parametrize("directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)
def test_studies_saved_by_earlier_releases_load(directory, store, set_tracking_uri):
    expected = pd.read_csv(directory / "expected.csv")
    run_id = rt.upload(shutil.copytree(directory, "copy"))
    leaderboard = rt.compare(run_id)
    stored = pd.read_csv(directory / "artifacts/leaderboard.csv", index_col="model")
    assert_allclose(leaderboard[["cv_rmse", "diff_high"]], stored[["cv_rmse", "diff_high"]])
    set_tracking_uri(store)
    for name, uri in leaderboard["model_uri"].items():
        assert_allclose(rt.load_model(uri).predict(expected), expected[name], rtol=1e-12)
        assert_allclose(mlflow.pyfunc.load_model(uri).predict(expected), expected[name], rtol=1e-12)
    for summary in directory.glob("models/*/artifacts/summary.txt"):
        assert rt.load_model(summary.parents[1] / "model").summary() == summary.read_text()
    rt.promote(run_id, "old", "baseline", force=True)
    assert rt.promote(run_id, "old", data=make_house_data(80)).comparison.rows_left_out == 64


@pytest.mark.parametrize("directory", FIXTURE_DIRECTORIES, ids=lambda path: path.name)
def test_estimators_pickled_by_earlier_releases_load(directory):
    """A saved `Pipeline` contains regtrack estimators in this form."""
    expected = pd.read_csv(directory / "expected.csv")
    models = pickle.loads((directory / "models.pickle").read_bytes())
    for index, (name, model) in enumerate(models.items()):
        assert_allclose(model.predict(expected), expected[name], rtol=1e-9)
        saved = rt.load_model(directory / f"models/{index:04}/model")
        assert (model.summary(), model.get_params()) == (saved.summary(), saved.get_params())
    saved_ols = rt.load_model(directory / "models/0001/model")
    assert_allclose(
        models["ols"].predict(expected, "prediction"), saved_ols.predict(expected, "prediction")
    )


def test_stored_keys_change_only_with_the_format_version(saved, store):
    def iter_record_keys(value):
        """Yield a (record name, key) pair for every field of every record in `value`."""
        if isinstance(value, dict) and "record" in value:
            yield from ((value["record"], key) for key in value["fields"])
        if isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from iter_record_keys(item)

    def collect_record_keys(directories):
        documents = [json.loads((path / "data/model.json").read_text()) for path in directories]
        return set(iter_record_keys(documents))

    newest = FIXTURE_DIRECTORIES[-1]
    assert newest.name == f"format{FORMAT_VERSIONS['model']}"
    models = {"glm": rt.GLM(family="poisson"), "step": rt.Stepwise(family="quasipoisson")}
    models |= {"gam": rt.GAM(), "blend": rt.Blend()}
    study_directory = rt.run(make_house_data().round(), "price", models=models, cv=2).save("study")
    current_directories = [
        *(saved[1][name] for name in BUILTIN_MODELS),
        *study_directory.glob("models/*/model"),
    ]
    assert collect_record_keys(current_directories) == collect_record_keys(
        newest.glob("models/*/model")
    )
