"""Private instances of LightGBM, whose thread counts no other caller can change.

LightGBM keeps its thread count in a global variable of its native library. Nearly every call sets
it, sizes per-thread buffers from it, and reads it again to start threads. Concurrent calls with
different `num_threads` therefore write past those buffers. A lock cannot cover the application's
own calls, so regtrack loads a copy of the library, which has its own global variables.
"""

import ctypes
import importlib
import shutil
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

from ...errors import RegtrackError, RegtrackWarning

_LOAD_LOCK = threading.Lock()
_MFD_CLOEXEC = 1  # from <sys/mman.h>


def load_lightgbm(thread_count: int = 1) -> ModuleType:
    """Return a module with `Booster` and `Dataset`. Its calls must pass this `thread_count`."""
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise RegtrackError(
            "LightGBM cannot be loaded. Install it with 'pip install lightgbm', and the OpenMP "
            "library that it needs with 'brew install libomp' on macOS or 'apt install libgomp1' "
            f"on Debian and Ubuntu. The cause: {str(error)[:300]}"
        ) from None
    with _LOAD_LOCK:
        return _import_private_instance(lightgbm, thread_count)


@cache
def _import_private_instance(lightgbm: ModuleType, thread_count: int) -> ModuleType:
    """Import `lightgbm.basic` again under another package name, bound to a copy of the library."""
    try:
        shared_library = lightgbm.libpath._LIB
        library = _load_library_copy(Path(shared_library._name))
    except (AttributeError, OSError) as error:
        warnings.warn(
            "A private copy of LightGBM's library cannot be loaded, so Boost must not run while "
            "another thread calls LightGBM. Set TMPDIR to a writable directory that allows "
            f"execution. The cause: {error}",
            RegtrackWarning,
            stacklevel=2,
        )
        return lightgbm
    library.LGBM_SetMaxThreads(thread_count)  # for calls that take no `num_threads`

    # `__package__` differs in each bundled scorer, so no two instances have the same name.
    package = ModuleType(f"{__package__}._lightgbm_{thread_count}")
    package.__path__ = lightgbm.__path__
    libpath = ModuleType(f"{package.__name__}.libpath")
    vars(libpath).update(_LIB=library)
    sys.modules[package.__name__] = package
    sys.modules[libpath.__name__] = libpath
    module = importlib.import_module(f"{package.__name__}.basic")
    # The import registered a log callback, in a variable that glibc shares between the copies.
    library.LGBM_RegisterLogCallback(shared_library.callback)
    return module


def _load_library_copy(path: Path) -> ctypes.CDLL:
    """Load `path` from a new file, which the dynamic loader treats as another library."""
    if sys.platform == "linux":
        with suppress(AttributeError, OSError):  # the C library or a sandbox may lack memfd_create
            return _load_from_memory(path)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        return ctypes.CDLL(shutil.copy(path, directory), ctypes.RTLD_LOCAL)


def _load_from_memory(path: Path) -> ctypes.CDLL:
    """Load a copy without a temporary directory, which a container may lack or mount `noexec`."""
    # Some builds of Python lack `os.memfd_create`. The descriptor stays open: the loader caches
    # libraries by path, so its number must not be reused.
    descriptor = ctypes.CDLL(None).memfd_create(b"lib_lightgbm", _MFD_CLOEXEC)
    descriptor_path = Path(f"/proc/self/fd/{descriptor}")
    descriptor_path.write_bytes(path.read_bytes())  # FileNotFoundError if the descriptor is -1
    return ctypes.CDLL(descriptor_path, ctypes.RTLD_LOCAL)
