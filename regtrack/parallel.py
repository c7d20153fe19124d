"""Running row blocks and folds in threads, with BLAS limited to one thread in each.

Blocks do not depend on the number of threads, so neither do results. Every process-wide setting
that is made here is restored when the work ends.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module

lazy import joblib
lazy from threadpoolctl import ThreadpoolController

from .core_limit import core_limit
from .errors import check_number

# Array elements in one item, below which a thread's overhead exceeds its gain. An empirical choice.
_MIN_PARALLEL_ELEMENTS = 100_000


class SharedContext:
    """A process-wide setting that the first thread to enter applies, and the last one undoes."""

    def __init__(self, make_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make_context = make_context
        self._lock = threading.Lock()
        self._reference_count = 0
        self._exit_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._exit_stack.enter_context(self._make_context())
            self._reference_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._exit_stack.close()


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    import_module("scipy.linalg")  # the controller finds only the BLAS libraries that are loaded
    return ThreadpoolController()


@cache
def _count_cores() -> int:
    return joblib.cpu_count()


_blas_limit_lock = threading.Lock()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread inside the block.

    The first block to enter sets the limit and restores it, because threadpoolctl does not allow
    another thread to restore it.
    """
    with ExitStack() as exit_stack:
        if _blas_limit_lock.acquire(blocking=False):
            exit_stack.callback(_blas_limit_lock.release)
            exit_stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        yield


@dataclass(frozen=True)
class Executor:
    """A number of cores, and a parallel map over them."""

    core_count: int

    @classmethod
    def from_n_jobs(cls, n_jobs: int | None) -> Executor:
        """Return the executor for `n_jobs`: -1 is every core, and None is the current executor."""
        check_number("n_jobs", n_jobs or -1, -1, integer=True)
        if not n_jobs:
            return cls.get_current()
        return cls(n_jobs if n_jobs > 0 else _count_cores())

    @classmethod
    def get_current(cls) -> Executor:
        """Return the active executor, or one with every core if none is active."""
        return cls(core_limit.get() or _count_cores())

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current executor inside the block."""
        token = core_limit.set(self.core_count)
        try:
            yield
        finally:
            core_limit.reset(token)

    def map[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        element_count: float = math.inf,
    ) -> list[Result]:
        """Apply `function` to each of `items`, in threads unless `element_count` is small.

        `element_count` is the size of one item's arrays. An interrupt cancels pending items.
        """
        if min(self.core_count, len(items)) <= 1 or element_count < _MIN_PARALLEL_ELEMENTS:
            return [function(item) for item in items]
        with limit_blas_threads(), ThreadPoolExecutor(self.core_count) as thread_pool:
            return list(thread_pool.map(lambda item: call_single_threaded(function, item), items))

    @staticmethod
    def has_cluster() -> bool:
        """Return whether joblib's active backend is a Dask cluster."""
        backend, _ = joblib.parallel.get_active_backend()
        return "Dask" in type(backend).__name__

    @staticmethod
    def map_on_cluster[Item, Result](
        function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Submit all of `items` to joblib at once, and yield the results in order."""
        calls = [joblib.delayed(call_single_threaded)(function, item) for item in items]
        return joblib.Parallel(n_jobs=-1, return_as="generator")(calls)


def call_single_threaded[Result](function: Callable[..., Result], *arguments: object) -> Result:
    """Call `function` with one core, because other tasks are using the others."""
    with limit_blas_threads(), Executor(1).activate():
        return function(*arguments)
