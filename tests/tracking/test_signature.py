"""A saved model names its inputs, has a synthetic example, and works in Docker and Spark."""

import decimal
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, make_house_data
from lightgbm import LGBMRegressor
from mlflow.models import Model

import regtrack as rt

DATA = make_house_data()[["rooms", "noise", "town", "price", "area", "garden"]]
DATA["sold"] = pd.date_range("2024-01-01", periods=len(DATA), tz="Asia/Seoul")
NEW = DATA.drop(columns="price").head(20)
MODELS = {
    "ols": rt.OLS(),
    "subset": rt.OLS("price ~ area + rooms"),
    "towns": rt.OLS("price ~ town"),
    "boost": rt.Boost(),
    "lightgbm": LGBMRegressor(n_estimators=5, verbosity=-1),
}


@pytest.fixture(scope="module")
def run(create_store):
    run = rt.run(DATA, "price", models=MODELS, cv=2, tracking_uri=create_store(), n_jobs=1)
    assert not run.failed
    return run


@pytest.fixture(scope="module")
def directories(run, tmp_path_factory):
    study_directory = run.save(tmp_path_factory.mktemp("study"))
    return dict(zip(run.models, sorted(study_directory.glob("models/*/model")), strict=True))


def test_signature_lists_the_table_in_its_order(directories):
    model = Model.load(directories["subset"])
    assert model.get_input_schema().input_names() == list(NEW.columns)
    assert model.get_input_schema().required_input_names() == ["rooms", "area"]


@pytest.mark.parametrize("name", ["baseline", *MODELS])
def test_input_example_is_synthetic_and_can_be_scored(run, directories, name):
    served = mlflow.pyfunc.load_model(directories[name])
    example = served.input_example
    assert set(example.columns) == set(served.metadata.metadata["inputs"])
    predictions = served.predict(example)
    assert len(predictions) and np.isfinite(predictions).all()
    assert_allclose(predictions, run.models[name].predict(example))
    for column in example.columns.intersection(["area", "noise"]):
        assert not example[column].isin(DATA[column]).any()


@pytest.mark.parametrize("name", ["ols", "boost"])
def test_signature_does_not_change_predictions(run, directories, name):
    served = mlflow.pyfunc.load_model(directories[name])
    incomplete = NEW.mask(np.eye(*NEW.shape, dtype=bool)).astype({"garden": "boolean"})
    frames = [
        NEW.astype({"rooms": "int8", "area": "float32", "town": "category", "garden": int}),
        NEW.assign(area=NEW["area"].map(lambda area: decimal.Decimal(str(area)))),
        NEW.assign(sold=NEW["sold"].dt.tz_convert("UTC")),
        NEW.set_axis([7] * len(NEW)),
        NEW.astype(str),
        incomplete,
        incomplete.convert_dtypes(),
        incomplete.convert_dtypes(dtype_backend="pyarrow"),
    ]
    for frame in frames:
        for rows in (frame, frame.head(1), frame.head(0)):
            assert_allclose(served.predict(rows), run.models[name].predict(rows), rtol=1e-12)


@pytest.mark.parametrize("formula", ["price ~ log(area - floor)", "price ~ area + twice"])
def test_input_example_respects_relations_between_columns(store, set_tracking_uri, formula):
    """Independent synthetic columns would be outside the log's domain, or not estimable."""
    data = DATA.assign(floor=DATA["area"] - DATA["rooms"], twice=2 * DATA["area"])
    run = rt.run(data, formula, models=["ols"], cv=2, n_jobs=1)
    assert not run.failed
    run.promote("m", "ols", force=True)
    set_tracking_uri(store)
    served = mlflow.pyfunc.load_model("models:/m@champion")
    assert np.isfinite(served.predict(served.input_example)).tolist() == [True] * 3


def test_a_dict_of_string_lists_is_a_table(run, directories):
    served = mlflow.pyfunc.load_model(directories["towns"])
    for towns in (["Seoul"], ["Seoul", "Busan"]):
        assert_allclose(
            served.predict({"town": towns}), run.models["towns"].predict({"town": towns})
        )


@pytest.mark.parametrize(
    ("name", "needs_libgomp"), [("boost", True), ("lightgbm", True), ("ols", False)]
)
@pytest.mark.slow
def test_dockerfile_installs_libgomp_for_lightgbm(directories, name, needs_libgomp):
    command = ["models", "generate-dockerfile", "-m", directories[name], "-d", "image"]
    subprocess.run([sys.executable, "-m", "mlflow", *command], check=True, capture_output=True)
    assert ("libgomp1" in Path("image/Dockerfile").read_text()) == needs_libgomp


@pytest.fixture
def spark(monkeypatch):
    if not os.environ.get("CI"):
        pytest.importorskip("pyspark")
        if not shutil.which("java"):
            pytest.skip("Java is not installed")
    from pyspark.sql import SparkSession

    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    monkeypatch.setenv("TZ", "UTC")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    with builder.config("spark.driver.host", "127.0.0.1").getOrCreate() as session:
        yield session


@pytest.mark.slow
def test_spark_udf_matches_columns(run, directories, spark):
    from pyspark.errors import PythonException
    from pyspark.sql.functions import struct

    table = spark.createDataFrame(NEW)

    def predict(column):
        return table.select(column.alias("prediction")).toPandas()["prediction"]

    spark.conf.set("spark.sql.session.timeZone", "UTC")
    udf = mlflow.pyfunc.spark_udf(spark, str(directories["ols"]), env_manager="local")
    with pytest.raises(PythonException, match=r"timeZone to 'Asia/Seoul'"):
        predict(udf(struct(*table.columns)))
    spark.conf.unset("spark.sql.session.timeZone")
    with pytest.raises(PythonException, match=r"timeZone to 'Asia/Seoul'"):
        predict(udf(struct(*table.columns)))

    spark.conf.set("spark.sql.session.timeZone", "Asia/Seoul")
    for name in ("subset", "boost"):
        udf = mlflow.pyfunc.spark_udf(spark, str(directories[name]), env_manager="local")
        expected = run.models[name].predict(NEW)
        assert_allclose(predict(udf(struct(*reversed(table.columns)))), expected)
        assert_allclose(predict(udf(*table.columns)), expected)
    assert_allclose(predict(udf()), expected)

    # By position, these would be read as the signature's first two columns, rooms and noise.
    udf = mlflow.pyfunc.spark_udf(spark, str(directories["subset"]), env_manager="local")
    with pytest.raises(PythonException, match=r"no values for 'area'.*udf\(struct"):
        predict(udf("rooms", "area"))
