"""Reading a large CSV file, and scoring one from the command line."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import regtrack as rt

from . import shapes
from .timing import print_header, print_row, run_python, time_call

FORMULA = "y ~ x0 + x1 + x2 + x3 + x4 + x5 + x6 + x7 + x8 + n + town + kind"
PEER_SCRIPT = """
import sys, mlflow, pandas

mlflow.set_tracking_uri("sqlite:///mlflow.db")
predicted = mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.read_csv("mixed.csv"))
pandas.DataFrame({"prediction": predicted}).to_csv("peer.csv")
"""


def make_mixed_data(row_count):
    rng = np.random.default_rng(0)
    frame = shapes.make_numeric_data(row_count, 9).round(4)
    return frame.assign(
        n=rng.integers(0, 1000, row_count),
        town=rng.choice(["Busan", "Seoul", "Daegu", "Incheon"], row_count),
        kind=rng.choice([f"kind {code}" for code in range(40)], row_count),
        day=np.datetime64("2020-01-01") + rng.integers(0, 1500, row_count),
        sold=rng.random(row_count) < 0.5,
    )


def compare_reading():
    shapes.make_numeric_data(262_000, 20).to_csv("numbers.csv", index=False)
    descriptions = {"numbers": "21 numbers", "mixed": "numbers, text, dates and logicals"}
    for name, description in descriptions.items():
        path = Path(f"{name}.csv")
        peers = {"`pandas.read_csv`": time_call(lambda path=path: pd.read_csv(path))}
        task = f"`rt.read`, {path.stat().st_size / 1e6:.0f} MB of {description}"
        print_row(task, time_call(lambda path=path: rt.read(path)), peers)


def run_predict_command(model_location, input_path):
    output_options = ("-o", "regtrack.csv", "--force")
    return run_python("-m", "regtrack", "predict", str(model_location), input_path, *output_options)


def compare_scoring(frame):
    run = rt.run(frame, FORMULA, models=["ols"], cv=0)
    mlflow.set_tracking_uri(f"sqlite:///{Path.cwd()}/mlflow.db")
    peer_model = smf.ols(FORMULA, frame).fit()
    peer_uri = mlflow.statsmodels.log_model(peer_model, name="m", pip_requirements=[]).model_uri
    peer_directory = mlflow.artifacts.download_artifacts(peer_uri, dst_path="peer")
    model_directory = run.save("study") / "models/0001/model"
    locations = {
        "the store": (run.leaderboard["model_uri"]["ols"], peer_uri),
        "a directory": (model_directory, peer_directory),
    }
    for description, (location, peer_location) in locations.items():
        peer_seconds = min(run_python("-c", PEER_SCRIPT, peer_location).seconds for _ in range(2))
        results = [run_predict_command(location, "mixed.csv") for _ in range(2)]
        fastest = min(results, key=lambda result: result.seconds)
        print_row(
            f"`regtrack predict`, 1,000,000 rows, a model in {description}",
            fastest.seconds,
            {"pandas and the statsmodels flavor": peer_seconds},
        )

    header_line, body = Path("mixed.csv").read_bytes().split(b"\n", 1)
    Path("longer.csv").write_bytes(header_line + b"\n" + body * 5)
    longer_result = run_predict_command(model_directory, "longer.csv")
    print(
        f"\nIts peak memory is {fastest.peak_bytes / 1e9:.2f} GB, and "
        f"{longer_result.peak_bytes / 1e9:.2f} GB on five times the rows."
    )


def main():
    frame = make_mixed_data(1_000_000)
    frame.to_csv("mixed.csv", index=False)
    print_header()
    compare_reading()
    compare_scoring(frame[:5000])
