"""Large studies: the seconds inside `run()`, and the peak memory of the process and its workers."""

import subprocess
import sys
from pathlib import Path

from . import shapes
from .timing import ROOT, run_python

FIRST_RELEASE_COMMIT = "14cea26"
STUDY_SCRIPT = """
import json, sys, time, regtrack as rt
from benchmarks import shapes

frame = getattr(shapes, sys.argv[1])(*map(json.loads, sys.argv[2:4]))
options = {"impute": True} if frame.isna().any(axis=None) else {}
start = time.perf_counter()
cpu_start = time.process_time()
run = rt.run(frame, "y ~ .", models=sys.argv[4:] or None, **options)
assert not run.failed and not run.unlogged
print(time.perf_counter() - start, time.process_time() - cpu_start)
"""
LINEAR_MODELS = ["ols", "stepwise", "ridge", "lasso"]


def measure_study(task, generator, generator_arguments, model_names=(), package_root=ROOT):
    """Run a study in a new process, on data from the `shapes` function `generator`."""
    directory = "".join(filter(str.isalnum, task))
    arguments = [generator.__name__, *map(str, generator_arguments), *model_names]
    result = run_python(
        "-c", STUDY_SCRIPT, *arguments, directory=directory, package_root=package_root
    )
    seconds, cpu_seconds = map(float, result.stdout.split())
    peak_gigabytes = result.peak_bytes / 1e9
    print(
        f"| {task} | {seconds:.1f} s | {cpu_seconds:.1f} s | {peak_gigabytes:.2f} GB |", flush=True
    )


def install_first_release():
    """Check out the first release, install its former dependencies, and return its directory."""
    directory = Path("release").absolute()
    subprocess.run(["git", "clone", "-q", ROOT, directory], check=True)
    subprocess.run(["git", "-C", directory, "checkout", "-q", FIRST_RELEASE_COMMIT], check=True)
    subprocess.run(["git", "-C", directory, "rm", "-qr", "benchmarks"], check=True)
    install = ["pip", "install", "--no-deps", "--target", directory, "loky", "clevercsv", "regex"]
    subprocess.run([sys.executable, "-m", "uv", "-q", *install], check=True)
    return directory


def main():
    print("| Study | Time | CPU | Peak memory |\n| --- | --- | --- | --- |")
    for row_count in (100_000, 1_000_000):
        task = f"Linear models, {row_count:,} x 50"
        measure_study(task, shapes.make_numeric_data, (row_count, 50), LINEAR_MODELS)
    measure_study("Default models, 11,000 x 28", shapes.make_incomplete_data, (11_000, 0))
    task = "The same with a tenth of each column missing, and `impute`"
    measure_study(task, shapes.make_incomplete_data, (11_000, 0.1))
    measure_study("Default models, 100,000 x 30", shapes.make_nonlinear_data, (100_000, 30))
    task = "The same in 0.1.0, which has no boosting, blend, conformal intervals or explanations"
    measure_study(
        task, shapes.make_nonlinear_data, (100_000, 30), package_root=install_first_release()
    )
