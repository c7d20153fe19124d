"""Temporary changes to MLflow's process-wide settings."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from mlflow.utils.autologging_utils import disable_autologging

from ...parallel import SharedContext

# By default MLflow retries an unreachable server for four minutes, draws its own progress bars,
# and prints links that contain the password.
_DEFAULT_VARIABLES = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@contextmanager
def override_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables inside the block. A value of None unsets the variable."""
    previous_values = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(previous_values)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def _suppress_mlflow_output() -> Iterator[None]:
    """Apply `_DEFAULT_VARIABLES`, disable autologging and raise MLflow's log level to ERROR."""
    defaults = {name: value for name, value in _DEFAULT_VARIABLES.items() if name not in os.environ}
    # With autologging enabled, each internal fit would be logged as a run.
    with ExitStack() as cleanup, override_environment(defaults), disable_autologging():
        for logger in map(logging.getLogger, ("mlflow", "alembic")):
            if logger.level != logging.DEBUG:
                cleanup.callback(logger.setLevel, logger.level)
                logger.setLevel(max(logger.level, logging.ERROR))
        yield


quiet_mlflow = SharedContext(_suppress_mlflow_output)
