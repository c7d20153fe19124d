"""Virtual environments for the peers that cannot be installed together with regtrack."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from ..timing import ROOT

PEER_PYTHON_VERSION = "3.13"  # the latest that all of these peers support
REQUIREMENTS = {
    "autogluon": ["autogluon.tabular[lightgbm,catboost,xgboost]"],
    "catboost": ["catboost"],
    "evidently": ["evidently", "pandas<3"],
    "glum": ["glum"],
}


@cache
def get_peer_python(peer):
    """Return the interpreter named in `<PEER>_PYTHON`, or that of a new environment for `peer`."""
    if python := os.environ.get(f"{peer.upper()}_PYTHON"):
        return python
    directory = Path(f"{peer}-environment").absolute()
    python = directory / "bin/python"
    uv = [sys.executable, "-m", "uv", "-q"]
    subprocess.run([*uv, "venv", "--python", PEER_PYTHON_VERSION, directory], check=True)
    install = ["pip", "install", "--compile-bytecode", "--python", python]
    subprocess.run([*uv, *install, *REQUIREMENTS[peer], "psutil", "pyarrow"], check=True)
    return python


def run_peer(peer, *arguments, directory="."):
    """Run `<peer>_peer.py` in the peer's environment, and return the seconds that it prints."""
    command = [get_peer_python(peer), "-m", f"benchmarks.peers.{peer}_peer", *arguments]
    environment = os.environ | {"DO_NOT_TRACK": "1", "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output(command, cwd=directory, env=environment, text=True)
    return float(output.split()[-1])
