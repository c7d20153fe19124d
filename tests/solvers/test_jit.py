"""The checksummed Numba cache, and the lazy import of Numba."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import start_python

COMPILED_MODULE = """
from regtrack.solvers.jit import jit_kernel

@jit_kernel
def triple(value):
    return 3 * value
"""


def call_compiled_function():
    """Return the result and the number of cache hits, in a module that is imported again."""
    sys.modules.pop("cached_kernel", None)
    triple = importlib.import_module("cached_kernel").triple
    return triple(14), sum(triple.stats.cache_hits.values())


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: np.random.default_rng(0).bytes(len(content)),
        lambda content: content[:200] + bytes(100) + content[300:],
    ],
    ids=["empty", "truncated", "garbage", "zeroed block"],
)
def test_a_corrupt_numba_cache_is_recompiled_and_repaired(monkeypatch, tmp_path, suffix, corrupt):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    Path("cached_kernel.py").write_text(COMPILED_MODULE)
    assert call_compiled_function() == (42, 0)
    [cache_file] = Path("cache").rglob(f"*.{suffix}")
    cache_file.write_bytes(corrupt(cache_file.read_bytes()))
    assert call_compiled_function() == (42, 0)
    assert call_compiled_function() == (42, 1)


def test_importing_the_callers_of_kernels_does_not_import_numba():
    code = (
        "import sys\n"
        "from regtrack.solvers.elastic_net import sparse\n"
        "from regtrack.solvers.trees import cart, forest\n"
        "print('numba' in sys.modules)"
    )
    assert start_python(code).communicate() == ("False\n", "")
