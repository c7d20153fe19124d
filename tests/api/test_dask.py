"""A two-process cluster gives the same results as an in-memory fit."""

import os
import sys
from pathlib import Path

import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from helpers import assert_allclose, make_house_data
from sklearn.base import clone

import regtrack as rt
from regtrack.cli.commands import main

# Sorted by town, so that the partitions hold different levels.
FRAME = make_house_data(900).sort_values("town", ascending=False, ignore_index=True)
FRAME = FRAME.assign(
    w=np.linspace(1, 3, 900),
    street=np.arange(900) % 40,
    area=FRAME["area"].mask(FRAME.index % 50 == 0),
)
FORMULA = "log(price) ~ town * scale(area) + poly(noise, 2) + factor(rooms) + garden"
METRIC_COLUMNS = ["cv_rmse", "cv_mae", "test_rmse", "test_cor", "train_adj_r2", "diff_high"]


@pytest.fixture(scope="module")
def cluster():
    with Client(
        n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"
    ) as client:
        yield client


@pytest.mark.parametrize(
    "model",
    [
        rt.OLS(se="hc3"),
        rt.OLS(cluster="street", impute=True),
        rt.Stepwise(),
        rt.Ridge(),
        rt.Lasso(),
        rt.ElasticNet(),
    ],
    ids=str,
)
def test_linear_models_match_in_memory_fits(cluster, model):
    dask_frame = dd.from_pandas(FRAME, npartitions=5)
    local, remote = (
        clone(model).set_params(formula=FORMULA).fit(data, sample_weight="w")
        for data in (FRAME, dask_frame)
    )
    pd.testing.assert_frame_equal(remote.coefficients_, local.coefficients_, rtol=1e-8)
    assert_allclose(remote.predict(dask_frame), local.predict(FRAME), rtol=1e-8)


@pytest.mark.parametrize(
    "model",
    [
        rt.GLM("rooms ~ ns(area, 3) * town + offset(log(w))", "poisson", cluster="street"),
        rt.GLM("I(floor(price / 9)^2) ~ cut(noise, 3) + factor(street)", "negative_binomial"),
        rt.GAM("price ~ s(area, by = town) + town + (1 | street)", "gamma", "log"),
    ],
    ids=["poisson", "negative_binomial", "gam"],
)
def test_glms_and_gams_match_in_memory_fits(cluster, model):
    dask_frame = dd.from_pandas(FRAME, npartitions=3)
    local, remote = (clone(model).fit(data) for data in (FRAME, dask_frame))
    pd.testing.assert_frame_equal(remote.coefficients_, local.coefficients_, rtol=1e-6)
    assert_allclose(remote.predict(dask_frame), local.predict(FRAME))


def test_a_study_with_a_family(cluster, store):
    dask_frame = dd.from_pandas(FRAME, npartitions=2)
    remote = rt.run(dask_frame, "price ~ area + town", family="gamma", cv=2)
    local = rt.run(FRAME, "price ~ area + town", family="gamma", cv=2, models=["glm"])
    assert_allclose(*(run.leaderboard[["cv_deviance", *METRIC_COLUMNS]] for run in (remote, local)))


@pytest.mark.parametrize(
    "settings", [{}, {"group": "street", "weights": "w", "cv": 4}], ids=["plain", "grouped"]
)
def test_a_study_matches_an_in_memory_study(cluster, store, settings):
    dask_frame = dd.from_pandas(FRAME, npartitions=4)
    dask_frame = dask_frame[dask_frame["rooms"] > 0].clear_divisions()
    formula = "price ~ town * area + rooms + garden"
    remote = rt.run(dask_frame, formula, **settings)
    local = rt.run(FRAME, formula, models=["ols", "stepwise", "ridge", "lasso"], **settings)
    pd.testing.assert_frame_equal(
        remote.leaderboard[METRIC_COLUMNS], local.leaderboard[METRIC_COLUMNS], rtol=1e-8
    )
    assert "Set sample" in remote.notes[0]
    assert len(rt.compare()) == 10


def test_an_in_memory_model_raises_or_takes_a_sample(cluster, store):
    dask_frame = dd.from_pandas(FRAME, npartitions=3)
    with pytest.raises(rt.DataError, match=r"Tree needs all its rows in memory.*sample"):
        rt.Tree("price").fit(dask_frame)
    runs = [
        rt.run(data, "price", models=["tree"], sample=300, cv=3) for data in (dask_frame, FRAME)
    ]
    assert_allclose(*(run.leaderboard[METRIC_COLUMNS] for run in runs), rtol=1e-8)
    assert "tree: It was trained on a sample of 300 rows." in runs[0].notes


def test_rows_are_named_by_position_across_partitions(cluster, store):
    frame = FRAME.assign(price=FRAME["price"].mask(FRAME.index == 777, 1e5))
    frame.index = [f"user{i:03}@example.org" for i in range(900)]
    dask_frame = dd.from_pandas(frame, npartitions=3)
    run = rt.run(dask_frame, "price ~ area", models=["ols"], test_size=0, cv=3)
    assert any("comes from row 777 " in check.message for check in run.checks)
    for path in Path().rglob("observations.csv"):
        assert pd.read_csv(path)["row"].tolist() == FRAME["area"].dropna().index.tolist()
    assert run.models["ols"].augment().index[0] == "user001@example.org"


def test_models_and_folds_run_on_the_workers(cluster, store):
    from sklearn.linear_model import LinearRegression

    class ProcessRecorder(LinearRegression):
        def fit(self, X, y):
            self.process_ = os.getpid()
            return super().fit(X, y)

    models = {
        "tree": rt.Tree(),
        "ols": rt.OLS(),
        "rf": rt.Forest(n_estimators=50),
        "own": ProcessRecorder(),
    }
    with joblib.parallel_config(backend="dask"):
        remote = rt.run(FRAME, "price", models=models, cv=3)
    assert remote.models["own"].estimator_.process_ in cluster.run(os.getpid).values()
    assert_allclose(
        remote.leaderboard[METRIC_COLUMNS],
        rt.run(FRAME, "price", models=models, cv=3).leaderboard[METRIC_COLUMNS],
        rtol=1e-8,
    )


@pytest.mark.parametrize("has_scheduler", [True, False], ids=["scheduler", "too big for memory"])
@pytest.mark.slow
def test_command_line_takes_a_parquet_directory(cluster, store, monkeypatch, capsys, has_scheduler):
    dd.from_pandas(FRAME, npartitions=3).to_parquet("parts", write_index=False)
    monkeypatch.setenv("REGTRACK_MEMORY_GB", "100" if has_scheduler else "0.0001")
    scheduler_options = ["--scheduler", cluster.scheduler.address] if has_scheduler else []
    monkeypatch.setattr(
        sys,
        "argv",
        ["regtrack", "run", "parts", "--target", "price", "--cv", "3", *scheduler_options],
    )
    with pytest.raises(SystemExit, match="0"):
        main()
    assert "need rows in memory" in capsys.readouterr().out
    local = rt.run(FRAME, "price", models=["ols"], cv=3).leaderboard
    assert_allclose(rt.compare()["cv_rmse"].filter(like="ols"), local["cv_rmse"]["ols"], rtol=1e-8)
