"""Turning SIGTERM into an exception, so that open runs are ended and temporary files deleted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def _raise_system_exit(signal_number: int, frame: object) -> None:
    raise SystemExit(128 + signal_number)  # the shell's exit code for a signal


@contextmanager
def raise_on_sigterm() -> Iterator[None]:
    """Raise SystemExit on SIGTERM inside the block, unless the program has set a handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _raise_system_exit)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
