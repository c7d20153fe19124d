"""Decorators that compile functions with Numba, with a checksummed cache on disk.

Numba is slow to import, so callers import the `*_kernels` modules with `lazy import`.
"""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

# No wrapper for C callers, which would only add compilation time.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _has_valid_checksum(path: str) -> bool:
    """Return whether the file at `path` ends with the SHA-256 digest of its other bytes."""
    try:
        content = Path(path).read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


class _ChecksummedCacheFile(IndexDataCacheFile):
    """Numba's index and data files, each followed by its SHA-256 digest, which pickle ignores.

    A file with a wrong digest is a cache miss, so Numba recompiles and overwrites it. Catching
    unpickling errors would not suffice: corrupt machine code unpickles, and crashes the process.
    """

    @contextmanager
    def _open_for_write(self, filepath: str) -> Iterator[io.BytesIO]:
        buffer = io.BytesIO()
        yield buffer
        content = buffer.getvalue()
        with super()._open_for_write(filepath) as file:
            file.write(content + hashlib.sha256(content).digest())

    def _load_index(self) -> dict[Any, str]:
        return super()._load_index() if _has_valid_checksum(self._index_path) else {}

    def _load_data(self, name: str) -> Any:
        return super()._load_data(name) if _has_valid_checksum(self._data_path(name)) else None


class _ChecksummedCache(FunctionCache):
    """Numba's function cache, with checksummed files and with write errors ignored."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _ChecksummedCacheFile(
            self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp()
        )

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):  # a full disk costs the next process a compilation, not this fit
            super().save_overload(signature, compile_result)


def jit_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` at its first call, and cache it on disk. Calls release the GIL."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # neither the package's directory nor the user's cache is writable
        dispatcher._cache = _ChecksummedCache(function)
    return dispatcher


def jit_helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a `function` that only compiled code calls. It is cached as part of its callers."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)
