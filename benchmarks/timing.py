"""Timers for Python calls, R calls and processes, and the Markdown table of their results."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
# A call is repeated within these bounds, and its minimum time is reported, for regtrack and for
# its peers alike. The values are judgements that trade precision against total running time.
REPEAT_BUDGET_SECONDS = 3.0
MAX_REPEATED_CALL_SECONDS = 3 * REPEAT_BUDGET_SECONDS  # a slower call is not repeated
MIN_REPEATS = 2
MAX_REPEATS = 200
MEMORY_POLL_SECONDS = 0.05


def time_call(function):
    """Return the minimum number of seconds that repeated calls of `function` take."""
    durations = []
    while len(durations) < MIN_REPEATS or (
        sum(durations) < REPEAT_BUDGET_SECONDS and len(durations) < MAX_REPEATS
    ):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
        if durations[-1] > MAX_REPEATED_CALL_SECONDS:
            break
    return min(durations)


def time_fit(model, frame):
    """Return the minimum number of seconds that `model.fit(frame)` takes."""
    return time_call(lambda: model.fit(frame))


def time_r_call(frame, call, library="stats", repeats=1, sparse=False):
    """Return the minimum number of seconds that the R code `call` takes, or None without R.

    The code can use `frame` as `d`, its response as `y` and, for glmnet, its model matrix as `x`.
    A call that is too fast for R's timer must contain a loop of `repeats` iterations.
    """
    if not shutil.which("Rscript"):
        return None
    numbers = frame.select_dtypes("number").astype(float)
    numbers.to_numpy().T.tofile("numbers.bin")
    frame.drop(columns=numbers.columns).assign(row=0).to_csv("factors.csv", index=False)
    Path("names.txt").write_text("\n".join(numbers.columns) + "\n")
    matrix_function = "sparse.model.matrix" if sparse else "model.matrix"
    script = f"""
        suppressMessages(library({library}))
        library(Matrix)
        d <- as.data.frame(matrix(readBin("numbers.bin", "double", {numbers.size}), {len(frame)}))
        names(d) <- readLines("names.txt")
        d <- cbind(d, subset(read.csv("factors.csv", stringsAsFactors = TRUE), select = -row))
        y <- d$y
        if ("{library}" == "glmnet") x <- {matrix_function}(y ~ ., d)[, -1]
        times <- c()
        while (length(times) < {MIN_REPEATS} || sum(times) < {REPEAT_BUDGET_SECONDS}) {{
            times <- c(times, system.time({call})[["elapsed"]])
            if (max(times) > {MAX_REPEATED_CALL_SECONDS}) break
        }}
        cat(min(times))"""
    Path("peer.R").write_text(script)
    return float(subprocess.check_output(["Rscript", "peer.R"], text=True)) / repeats


@dataclass(frozen=True, kw_only=True)
class ProcessResult:
    """The measurements and the output of a finished process."""

    seconds: float
    peak_bytes: int  # resident memory, including that of child processes
    stdout: str


def run_python(*arguments, directory=".", package_root=ROOT):
    """Run Python with `arguments` in `directory`, importing regtrack from `package_root`."""
    Path(directory).mkdir(exist_ok=True)
    stdout_path = Path(directory, "out")
    stderr_path = Path(directory, "err")
    peak_bytes = 0
    start = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (package_root, ROOT)))}
    with stdout_path.open("w+") as stdout, stderr_path.open("w+") as stderr:
        process = psutil.Popen(
            [sys.executable, *arguments],
            cwd=directory,
            env=environment,
            stdout=stdout,
            stderr=stderr,
        )
        while True:
            try:
                process.wait(MEMORY_POLL_SECONDS)
                break
            except psutil.TimeoutExpired:
                peak_bytes = max(peak_bytes, _measure_resident_bytes(process))
        seconds = time.perf_counter() - start
    if process.returncode:
        raise RuntimeError(stderr_path.read_text())
    return ProcessResult(seconds=seconds, peak_bytes=peak_bytes, stdout=stdout_path.read_text())


def _measure_resident_bytes(parent):
    try:
        processes = [parent, *parent.children(recursive=True)]
        return sum(process.memory_info().rss for process in processes)
    except psutil.NoSuchProcess:
        return 0


def _format_duration(seconds):
    if seconds is None:
        return "absent"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def format_row_count(row_count):
    return "1 row" if row_count == 1 else f"{row_count:,} rows"


def print_header():
    print("| Work | regtrack | Peers | Ratio |\n| --- | --- | --- | --- |")


def print_row(task, regtrack_seconds, peer_seconds):
    """Print the times of `task`, and the ratio of the fastest peer's time to regtrack's.

    `peer_seconds` maps the name of each peer to its time, or to None if it is not installed.
    """
    peer_text = "; ".join(
        f"{name} {_format_duration(seconds)}" for name, seconds in peer_seconds.items()
    )
    measured_seconds = [seconds for seconds in peer_seconds.values() if seconds is not None]
    ratio = min(measured_seconds, default=float("nan")) / regtrack_seconds
    regtrack_text = _format_duration(regtrack_seconds)
    print(f"| {task} | {regtrack_text} | {peer_text} | {ratio:.3g}x |", flush=True)
