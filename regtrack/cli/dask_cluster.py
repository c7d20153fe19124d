"""Choosing between memory and a Dask cluster for the command line."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import pyarrow.dataset

from ..data.table.memory import get_memory_limit
from ..errors import SettingError

_MEMORY_FACTOR = 4  # a study in memory was measured to peak at about three times its data
_BYTES_PER_VALUE = 8
_CONNECT_TIMEOUT_SECONDS = 8  # a judgement: long enough for a busy scheduler


def _is_parquet(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in (".parquet", ".pq")


def _is_too_large_for_memory(path: Path) -> bool:
    try:
        dataset = pyarrow.dataset.dataset(path, format="parquet")
        value_count = dataset.count_rows() * len(dataset.schema)
    except OSError, ValueError:
        return False  # the reader reports the error
    return _MEMORY_FACTOR * _BYTES_PER_VALUE * value_count > get_memory_limit()


@contextmanager
def use_cluster_if_needed(
    settings: dict[str, Any], scheduler: str | None
) -> Iterator[dict[str, Any]]:
    """Yield `settings`, with Parquet data on Dask if there is a `scheduler` or it is too large."""
    paths = {key: Path(settings[key]) for key in ("data", "test") if settings.get(key) is not None}
    parquet_paths = {key: path for key, path in paths.items() if _is_parquet(path)}
    data_path = parquet_paths.get("data")
    if scheduler is None and not (data_path and _is_too_large_for_memory(data_path)):
        yield settings
        return
    try:
        import dask.dataframe as dd
        import joblib
        from distributed import Client
    except ImportError:
        raise SettingError("This needs Dask. Install regtrack with its 'dask' extra.") from None
    try:
        if scheduler:
            client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS)
        else:
            client = Client(dashboard_address=None, host="127.0.0.1", silence_logs=logging.ERROR)
    except (OSError, ValueError) as error:
        raise SettingError(f"The Dask scheduler cannot be reached: {error}") from None
    with client, joblib.parallel_config(backend="dask"):
        defaults = {"name": data_path.name} if data_path else {}
        frames = {key: dd.read_parquet(path.absolute()) for key, path in parquet_paths.items()}
        yield defaults | settings | frames
