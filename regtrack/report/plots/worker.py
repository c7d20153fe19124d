"""Rendering plots in worker processes, because Matplotlib holds the GIL while the next model fits.

A worker is a subprocess that reads requests from a pipe. A `multiprocessing` pool would leave its
resource trackers running until the user's program exits.
"""

import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from queue import SimpleQueue

lazy from ...plot_specs import Plot
lazy from . import renderers

type _Request = tuple[str, Mapping[str, Plot]]  # the arguments of `render_plots`

# Worker processes. A judgement: each one costs the time and memory of importing Matplotlib.
_MAX_WORKERS = 4
# Allocations between garbage collections in a worker. A judgement: Matplotlib allocates many
# objects, and the default threshold makes collection frequent.
_GC_THRESHOLD = 100_000
_WORKER_SCRIPT = (
    f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import run_worker; run_worker()"
)


def run_worker() -> None:
    """Serve requests from stdin until the parent process closes the pipe or exits."""
    response_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that printed output cannot corrupt a response
    gc.set_threshold(_GC_THRESHOLD)
    render_plots = renderers.render_plots  # triggers the lazy import, before signalling readiness
    response_pipe.write(b"\n")
    while True:
        response_pipe.flush()
        model_name, plots = pickle.load(sys.stdin.buffer)
        pickle.dump(render_plots(model_name, plots), response_pipe)


class _Worker:
    """The parent's handle to one worker process."""

    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-c", _WORKER_SCRIPT, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must reach only the parent, which still needs plots
        )
        assert self.process.stdin and self.process.stdout
        self.request_pipe = self.process.stdin
        self.response_pipe = self.process.stdout

    def send_request(self, request: _Request) -> dict[str, bytes]:
        try:
            pickle.dump(request, self.request_pipe)
            self.request_pipe.flush()
            return pickle.load(self.response_pipe)
        except BaseException:
            self.stop()  # or a late response would be read as that of the next request
            raise

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError), self.process:  # closes the pipes, and waits for the process
            pass


class _WorkerPool:
    """Worker processes, which the studies in all threads share."""

    def __init__(self, worker_count: int) -> None:
        self.workers: list[_Worker] = []
        with suppress(OSError):  # the limit on processes has been reached
            for _ in range(worker_count):
                self.workers.append(_Worker())
        self.is_ready = False  # whether at least one worker has finished its imports
        self._idle_workers: SimpleQueue[_Worker] = SimpleQueue()
        self._readiness_thread = threading.Thread(target=self._wait_for_workers, daemon=True)
        self._readiness_thread.start()

    def _wait_for_workers(self) -> None:
        for worker in self.workers:
            # Unlike a buffered read, `os.read` holds no lock that interpreter shutdown needs.
            if os.read(worker.response_pipe.fileno(), 1):
                self._idle_workers.put(worker)
                self.is_ready = True

    def send_request(self, request: _Request) -> dict[str, bytes]:
        worker = self._idle_workers.get()
        try:
            return worker.send_request(request)
        finally:
            self._idle_workers.put(worker)

    def stop(self) -> None:
        for worker in self.workers:
            worker.process.kill()
        self._readiness_thread.join()
        for worker in self.workers:
            worker.stop()


_worker_pool: _WorkerPool | None = None
_reference_count = 0  # the number of open `use_workers` blocks
_pool_lock = threading.Lock()
_render_lock = threading.Lock()  # this process's figures are cached, and so shared


def start_workers(core_count: int) -> None:
    """Start the workers early, so they can import. The next `use_workers` block stops them."""
    global _worker_pool
    # In a frozen application, `sys.executable` is the application and not an interpreter.
    if core_count > 1 and sys.executable and not getattr(sys, "frozen", False):
        with _pool_lock:
            if _worker_pool is None:
                _worker_pool = _WorkerPool(min(core_count - 1, _MAX_WORKERS))


@contextmanager
def use_workers(core_count: int) -> Iterator[None]:
    """Keep workers running inside the block, if `core_count` is more than one."""
    global _worker_pool, _reference_count
    with _pool_lock:
        _reference_count += 1
    try:
        start_workers(core_count)
        yield
    finally:
        with _pool_lock:
            _reference_count -= 1
            if _worker_pool and not _reference_count:
                pool = _worker_pool
                _worker_pool = None
                pool.stop()


def draw_plots(core_count: int, model_name: str, plots: Mapping[str, Plot]) -> dict[str, bytes]:
    """Render `plots` as PNG: in a worker if one is ready, and otherwise in this process."""
    with _render_lock:
        pool = _worker_pool
        if core_count <= 1 or pool is None or not pool.is_ready:
            return renderers.render_plots(model_name, plots)
    try:
        return pool.send_request((model_name, plots))
    except Exception:  # the worker died; if a plot was the cause, it raises its error here
        return draw_plots(1, model_name, plots)
