"""The memory limit, which is checked before a large allocation."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from ...errors import LimitError, SettingError

# Least squares and stepwise search hold several square matrices of this order, 0.8 GB each.
MAX_SOLVED_COLUMNS = 10_000
_DEFAULT_MEMORY_FRACTION = 0.75  # a judgement that leaves memory for the data and other processes
_MAX_UNCHECKED_BYTES = 1e7  # smaller allocations do not justify the cost of reading the limit
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit() -> float:
    """Return the number of bytes that one model may use.

    This is REGTRACK_MEMORY_GB, or three quarters of what the machine or its container allows.
    """
    gigabytes = os.environ.get("REGTRACK_MEMORY_GB")
    if not gigabytes:
        total_bytes = min([psutil.virtual_memory().total, *_read_cgroup_limits()])
        return _DEFAULT_MEMORY_FRACTION * total_bytes
    try:
        return float(gigabytes) * 1e9
    except ValueError:
        raise SettingError(f"REGTRACK_MEMORY_GB must be a number; got {gigabytes!r}.") from None


def _read_cgroup_limits() -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of its ancestors, which also apply.

    A container often sees its cgroup mounted as the root, while the path is that on the host.
    """
    try:
        memberships = _CGROUP_MEMBERSHIP_PATH.read_text().splitlines()
    except OSError:  # not Linux
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            root = _CGROUP_ROOT
            file_name = "memory.max"
        elif "memory" in controllers.split(","):
            root = _CGROUP_ROOT / "memory"
            file_name = "memory.limit_in_bytes"
        else:
            continue
        cgroup = Path(path.lstrip("/"))
        for directory in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # the cgroup is not mounted, or its limit is "max"
                yield int((root / directory / file_name).read_text())


def check_memory(byte_count: float, description: str) -> None:
    """Raise LimitError if `byte_count` exceeds the limit. `description` starts the message."""
    if byte_count > _MAX_UNCHECKED_BYTES and byte_count > (limit := get_memory_limit()):
        raise LimitError(
            f"{description} needs about {byte_count / 1e9:,.2f} GB; the limit is "
            f"{limit / 1e9:,.2f} GB. Use fewer rows or columns, or raise REGTRACK_MEMORY_GB."
        )
