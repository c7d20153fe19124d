"""The default study on raw tables, against AutoGluon, CatBoost and LightGBM."""

from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor

from regtrack.study.results import fit_models, plan_study
from regtrack.study.settings import Settings

from ..peers.environments import run_peer
from ..timing import run_python
from . import tables

NOISE_STUDY_COUNT = 20
# As for AutoGluon, timing starts after the imports, in a new process. The studies share a store.
STUDY_SCRIPT = """
import sys, time, mlflow, numpy, pandas, regtrack.api.session, regtrack as rt

train, test = pandas.read_parquet("train.parquet"), pandas.read_parquet("test.parquet")
start = time.perf_counter()
run = rt.run(train, sys.argv[1], test_size=0, tracking_uri="../mlflow.db")
seconds = time.perf_counter() - start
assert not run.failed and not run.unlogged
best = run.leaderboard.iloc[0]
mlflow.set_tracking_uri("sqlite:///../mlflow.db")
numpy.save("predicted.npy", mlflow.pyfunc.load_model(best["model_uri"]).predict(test))
print(run.best, best["cv_rmse"], seconds)
"""


def predict_with_lightgbm(train, test, target):
    """Return the test predictions of LightGBM's defaults, with text as categories."""
    features = pd.concat([train.drop(columns=target), test], ignore_index=True)
    features.columns = [f"x{index}" for index in range(features.shape[1])]
    text_columns = [name for name in features if features[name].dtype.kind not in "fib"]
    features = features.astype(dict.fromkeys(text_columns, "category"))
    model = LGBMRegressor(verbosity=-1).fit(features[: len(train)], train[target])
    return model.predict(features[len(train) :])


def compare_on_table(table):
    """Print and return regtrack's RMSE relative to each peer's, and the fitting times."""
    train, test = table.load_train_test()
    actual = test.pop(table.target).to_numpy()
    directory = Path(table.name)
    directory.mkdir()
    train.to_parquet(directory / "train.parquet")
    test.to_parquet(directory / "test.parquet")
    output = run_python("-c", STUDY_SCRIPT, table.target, directory=directory).stdout
    best_model, cv_rmse, seconds = output.split()
    predictions = {"regtrack": np.load(directory / "predicted.npy")}
    assert np.isfinite(predictions["regtrack"]).all()
    autogluon_seconds = run_peer("autogluon", table.target, directory=directory)
    predictions["AutoGluon"] = np.load(directory / "predicted.npy")
    run_peer("catboost", table.target, directory=directory)
    predictions["CatBoost"] = np.load(directory / "predicted.npy")
    predictions["LightGBM"] = predict_with_lightgbm(train, test, table.target)

    rmse_by_name = {
        name: np.sqrt(np.mean((predicted - actual) ** 2)) for name, predicted in predictions.items()
    }
    regtrack_rmse = rmse_by_name.pop("regtrack")
    ratios = {name: regtrack_rmse / rmse for name, rmse in rmse_by_name.items()}
    ratios["cv"] = float(cv_rmse) / regtrack_rmse
    print(
        f"| {table.name} | {len(train):,} x {test.shape[1]:,} | {best_model} | "
        + "".join(f"{ratio:.3f} | " for ratio in ratios.values())
        + f"{float(seconds):.1f} s | {autogluon_seconds:.1f} s |",
        flush=True,
    )
    return ratios | {"regtrack_seconds": float(seconds), "autogluon_seconds": autogluon_seconds}


def count_false_positives():
    """Count the studies of pure noise in which a model significantly outperforms the baseline."""
    false_positive_count = 0
    for seed in range(NOISE_STUDY_COUNT):
        rng = np.random.default_rng(seed)
        row_count = int(rng.integers(100, 1000))
        frame = pd.DataFrame(rng.normal(size=(row_count, 11))).add_prefix("x")
        frame["kind"] = rng.choice(list("abcdefgh"), row_count)
        results, models = plan_study(Settings(frame, "x0", test_size=0))
        fit_models(results, models)
        if not results.ranking.leaderboard["tied"]["baseline"]:
            false_positive_count += 1
    return false_positive_count


def main():
    for table_group in (tables.DEVELOPMENT_TABLES, tables.HELD_OUT_TABLES):
        print(
            "| Table | Training size | Winner | AutoGluon | CatBoost | LightGBM | `cv_rmse` over "
            f"test | Time | AutoGluon's |\n{'| --- ' * 9}|"
        )
        results = pd.DataFrame([compare_on_table(table) for table in table_group])
        ratios = results.iloc[:, :4]
        total_seconds = results[["regtrack_seconds", "autogluon_seconds"]].sum()
        medians = "".join(f"{value:.3f} | " for value in ratios.median())
        times = " | ".join(f"{seconds:.0f} s" for seconds in total_seconds)
        wins = "".join(f"{count} of {len(results)} | " for count in (ratios < 1).sum()[:3])
        print(f"| **Median, and total time** | | | {medians}{times} |")
        print(f"| **regtrack's is lower** | | | {wins}| | |\n", flush=True)
    print(
        "On pure noise, a model was significantly better than the baseline in "
        f"{count_false_positives()} of {NOISE_STUDY_COUNT} studies."
    )
