"""The time of `monitor`, against Evidently."""

import numpy as np

import regtrack as rt

from .peers.environments import run_peer
from .quality.alarms import make_monitoring_data
from .timing import print_header, print_row, run_python, time_call


def main():
    print_header()
    rng = np.random.default_rng(0)
    train = make_monitoring_data(10_000, rng)
    model_names = ["lasso", "boost"]
    run = rt.run(train, "y", models=model_names)
    row_count = 1_000_000
    for name in model_names:
        model = run.models[name]
        uri = run.leaderboard.loc[name, "model_uri"]
        batch = make_monitoring_data(row_count, rng)
        batch.to_parquet("new.parquet")
        for file_stem, frame in (("scored", batch), ("reference", train)):
            frame.assign(prediction=model.predict(frame)).to_parquet(f"{file_stem}.parquet")
        peers = {"Evidently": run_peer("evidently")}
        seconds = time_call(lambda uri=uri, batch=batch: rt.monitor(uri, batch))
        print_row(f"`rt.monitor`, {name}, {row_count:,} x 50", seconds, peers)
        process_seconds = run_python("-m", "regtrack", "monitor", uri, "new.parquet").seconds
        print_row("The same by `regtrack monitor`, as a whole process", process_seconds, peers)
