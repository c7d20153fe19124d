"""A Parquet data set of four times the workers' memory, with a worker killed during the study."""

import os
import signal
import threading
import time
from pathlib import Path

import dask.dataframe as dd
import numpy as np
from distributed import Client

import regtrack as rt

from . import shapes

WORKER_COUNT = 2
WORKER_MEMORY_BYTES = 750e6
ROWS_PER_FILE = 60_000
COLUMN_COUNT = 100


def time_task(task, function):
    """Call `function`, print its duration as a table row, and return its result."""
    start = time.perf_counter()
    result = function()
    print(f"| {task} | {time.perf_counter() - start:.0f} s |", flush=True)
    return result


def main():
    file_bytes = ROWS_PER_FILE * (COLUMN_COUNT + 1) * 8
    file_count = int(np.ceil(4 * WORKER_COUNT * WORKER_MEMORY_BYTES / file_bytes))
    Path("parts").mkdir()
    for index in range(file_count):
        shapes.make_numeric_data(ROWS_PER_FILE, COLUMN_COUNT, seed=index).to_parquet(
            f"parts/{index}.parquet", use_dictionary=False
        )
    print(
        f"{file_count * ROWS_PER_FILE:,} x {COLUMN_COUNT}: {file_count * file_bytes / 1e9:.1f} GB, "
        f"on {WORKER_COUNT} workers of {WORKER_MEMORY_BYTES / 1e9} GB each.\n"
    )
    cluster_options = {"dashboard_address": None, "host": "127.0.0.1", "silence_logs": 50}
    with Client(
        n_workers=WORKER_COUNT,
        threads_per_worker=1,
        memory_limit=WORKER_MEMORY_BYTES,
        **cluster_options,
    ) as client:
        frame = dd.read_parquet(Path("parts").absolute())

        print("| Work | Time |\n| --- | --- |")
        reference_model = time_task("OLS", lambda: rt.OLS("y").fit(frame))
        time_task("OLS on two of the columns", lambda: rt.OLS("y ~ x0 + x1").fit(frame))
        time_task("Default linear models, whole study", lambda: rt.run(frame, "y", test_size=0))
        worker_pid = next(iter(client.run(os.getpid).values()))
        threading.Timer(5, os.kill, (worker_pid, signal.SIGKILL)).start()
        run = time_task(
            "The same with one worker killed after 5 s", lambda: rt.run(frame, "y", test_size=0)
        )
        assert not run.failed
        assert worker_pid not in client.run(os.getpid).values()
        estimates = run.models["ols"].coefficients_["estimate"]
        max_difference = (estimates - reference_model.coefficients_["estimate"]).abs().max()
        assert max_difference < 1e-8
        print(
            "\nIts OLS coefficients differ from the uninterrupted fit's by at most "
            f"{max_difference:.0e}."
        )
