"""Prediction through `mlflow.pyfunc`, against MLflow's flavors with their default settings."""

from functools import partial
from pathlib import Path

import mlflow
import statsmodels.formula.api as smf
from lightgbm import LGBMRegressor

import regtrack as rt

from . import shapes
from .timing import format_row_count, print_header, print_row, time_call
from .trees import make_sklearn_forest

FORMULAS = {
    "Formula with a factor": "y ~ (crim + rm + lstat + dis) * river + I(rm ** 2) + nox + tax",
    "Formula of 13 columns": "y ~ " + " + ".join(shapes.load_boston().columns.drop("y")),
}


def save_and_load(flavor, model, directory, **options):
    # Without a signature to enforce, the peers are at their fastest.
    flavor.save_model(model, directory, pip_requirements=[], **options)
    return mlflow.pyfunc.load_model(directory)


def compare_prediction(run, model_name, peer_name, peer, features):
    uri = run.leaderboard["model_uri"][model_name]
    model = mlflow.pyfunc.load_model(uri)
    model_without_schema = mlflow.pyfunc.load_model(uri)
    model_without_schema.metadata.signature.inputs = None
    for row_count in (1, 100_000):
        batch = features.sample(row_count, replace=True, random_state=0, ignore_index=True)
        peers = {peer_name: time_call(partial(peer.predict, batch))}
        seconds = time_call(partial(model.predict, batch))
        print_row(f"{model_name}, {format_row_count(row_count)}", seconds, peers)
        seconds = time_call(partial(model_without_schema.predict, batch))
        print_row("The same without the input schema", seconds, peers)


def main():
    boston = shapes.load_boston()
    frame = boston.assign(river=boston["chas"].map({0: "no", 1: "yes"}))
    models = {name: rt.OLS(formula) for name, formula in FORMULAS.items()}
    models |= {"Forest": rt.Forest(), "Boost": rt.Boost()}
    run = rt.run(frame, "y ~ . - river", models=models, cv=0, test_size=0)
    mlflow.set_tracking_uri(f"sqlite:///{Path.cwd()}/mlflow.db")
    x = boston.drop(columns="y")
    y = boston["y"]

    print_header()
    for index, (name, formula) in enumerate(FORMULAS.items()):
        fitted = smf.ols(formula, frame).fit()
        peer = save_and_load(mlflow.statsmodels, fitted, f"statsmodels{index}")
        compare_prediction(run, name, "statsmodels flavor", peer, frame.drop(columns="y"))

    # The peer has as many trees as `Boost`, of the size that `Boost` grows on so few rows.
    lightgbm = LGBMRegressor(
        n_estimators=run.models["Boost"].n_rounds_, num_leaves=12, verbosity=-1
    )
    peer = save_and_load(mlflow.lightgbm, lightgbm.fit(x, y).booster_, "lightgbm")
    compare_prediction(run, "Boost", "lightgbm flavor", peer, x)

    for peer_name, n_jobs in (("sklearn flavor", None), ("sklearn flavor, `n_jobs=-1`", -1)):
        forest = make_sklearn_forest(x.shape[1], 500, n_jobs=n_jobs).fit(x, y)
        peer = save_and_load(
            mlflow.sklearn, forest, f"sklearn{n_jobs}", serialization_format="cloudpickle"
        )
        compare_prediction(run, "Forest", peer_name, peer, x)
