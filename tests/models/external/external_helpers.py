"""Data and helpers for the tests of third-party estimators."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from helpers import make_house_data
from sklearn.ensemble import HistGradientBoostingRegressor

import regtrack as rt


def make_policy_data(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"x": rng.normal(size=row_count), "years": rng.uniform(0.05, 1, row_count)}
    )
    frame["load"] = rng.normal(0, 0.2, row_count)
    mean = frame["years"] * np.exp(1 + frame["x"] / 2)
    return frame.assign(claims=rng.poisson(mean), cost=rng.gamma(4, mean / 4))


POLICIES = make_policy_data()
NEW_POLICIES = make_policy_data(50, 1)
TRAIN = make_house_data()
TEST = make_house_data(60, 1)
BOOSTER = HistGradientBoostingRegressor(max_iter=15, learning_rate=0.5, random_state=0)


def run_study(data, formula, **settings):
    return rt.run(data, formula, **{"models": {}, "cv": 0, "n_jobs": 1, **settings})


def get_default_client():
    return mlflow.MlflowClient(f"sqlite:///{Path.cwd()}/mlflow.db")


def get_model_directory(run, name):
    client = get_default_client()
    model = client.get_logged_model(run.leaderboard["model_uri"][name].removeprefix("models:/"))
    return model.artifact_location.removeprefix("file://")


def load_pyfunc(run, name):
    return mlflow.pyfunc.load_model(get_model_directory(run, name))


def download_artifact(run, name, path):
    client = get_default_client()
    return client.download_artifacts(run.leaderboard["run_id"][name], path, ".")
