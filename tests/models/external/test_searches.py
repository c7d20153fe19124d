"""Tests of the logging of hyperparameter searches."""

import pandas as pd
from external_helpers import (
    TRAIN,
    download_artifact,
    get_model_directory,
    run_study,
)
from helpers import assert_allclose
from scipy.stats import randint
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.linear_model import (
    ElasticNetCV,
    RidgeCV,
)
from sklearn.model_selection import GridSearchCV, HalvingGridSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import regtrack as rt


def test_search_logs_its_selected_params_and_candidate_table(store, client):
    tree = DecisionTreeRegressor(min_samples_leaf=2)
    leaf_grid = {"min_samples_leaf": [1, 37]}
    forest = RandomForestRegressor(3)
    searches = {
        "grid": GridSearchCV(tree, [leaf_grid, {**leaf_grid, "max_depth": [None, 40]}], cv=3),
        "random": RandomizedSearchCV(forest, {"min_samples_leaf": randint(3, 40)}, n_iter=3, cv=2),
        "halving": HalvingGridSearchCV(tree, leaf_grid, cv=2),
        "net": make_pipeline(StandardScaler(), ElasticNetCV(l1_ratio=[0.5, 1], cv=3)),
        "ridge": RidgeCV([0.1, 1e6]),
    }
    with run_study(TRAIN, "price ~ area", models=searches) as run:
        run.log("logged", clone(searches["grid"]).fit(TRAIN[["area"]], TRAIN["price"]))
    assert not run.failed
    params = {
        name: client.get_run(run_id).data.params
        for name, run_id in run.leaderboard["run_id"].items()
    }
    for name in ("grid", "random", "halving", "logged"):
        search = getattr(run.models[name], "estimator_", run.models[name])
        selected_leaf_size = search.best_params_["min_samples_leaf"]
        assert params[name]["estimator__min_samples_leaf"] == str(selected_leaf_size) != "2"
        table = pd.read_csv(download_artifact(run, name, "tables/search.csv"))
        assert_allclose(table["mean_test_score"], search.cv_results_["mean_test_score"])
        assert table["min_samples_leaf"][search.best_index_] == selected_leaf_size
    assert params["ridge"]["alpha"] == "0.1"
    table = rt.load_model(get_model_directory(run, "net")).search_
    best = table.loc[table["mean_test_mse"].idxmin()]
    for parameter in ("alpha", "l1_ratio"):
        assert_allclose(float(params["net"][f"elasticnetcv__{parameter}"]), best[parameter])
