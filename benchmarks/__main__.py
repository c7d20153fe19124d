"""`python -m benchmarks [GROUP ...]` times regtrack against its peers, and prints the ratios."""

import compileall
import os
import platform
import sys
import tempfile
import warnings
from importlib import import_module
from pathlib import Path

GROUPS = [
    "accuracy",
    "ranges",
    "contributions",
    "linear",
    "wide",
    "families",
    "trees",
    "files",
    "serving",
    "process",
    "latency",
    "studies",
    "cluster",
    "coverage",
    "alarms",
    "monitoring",
]
QUALITY_GROUPS = {"accuracy", "ranges", "coverage", "alarms"}  # in the package `quality`


def import_group(group):
    package = "benchmarks.quality" if group in QUALITY_GROUPS else "benchmarks"
    return import_module(f"{package}.{group}")


if __name__ == "__main__":
    selected_groups = sys.argv[1:] or GROUPS
    if set(selected_groups) - set(GROUPS):
        sys.exit(f"GROUP must be one of: {' '.join(GROUPS)}")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    warnings.simplefilter("ignore")
    # Uncompiled source would add seconds to every import, including those of the peers.
    for package in ("regtrack", "mlflow", "sklearn", "scipy", "pandas", "matplotlib", "numba"):
        compileall.compile_dir(Path(str(import_module(package).__file__)).parent, quiet=2)
    modules = [import_group(group) for group in selected_groups]
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for group, module in zip(selected_groups, modules, strict=True):
        print(f"\n## {group}\n", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            module.main()
            import_module("mlflow").set_tracking_uri(None)
            os.chdir(tempfile.gettempdir())
