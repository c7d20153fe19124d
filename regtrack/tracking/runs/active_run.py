"""Making a run the active run of MLflow's fluent API, inside a `with` block."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import mlflow
from mlflow.exceptions import MlflowException

from ...errors import RegtrackWarning, TrackingError
from ...parallel import SharedContext
from ..store.environment import override_environment
from ..store.store import Store

_TRACKING_URI = "MLFLOW_TRACKING_URI"
_EXPERIMENT_ID = "MLFLOW_EXPERIMENT_ID"
_DEFAULT_EXPERIMENT_ID = "0"
# If these were set, a nested run would go to another experiment or resume another run.
_UNSET_VARIABLES = ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_RUN_ID")


@dataclass(frozen=True, kw_only=True, eq=False)
class _Destination:
    """The store and the experiment in which the fluent API creates runs."""

    tracking_uri: str
    experiment_id: str

    def apply(self) -> None:
        mlflow.set_tracking_uri(self.tracking_uri)
        # Unlike `mlflow.set_experiment`, the environment variable can be unset again.
        os.environ[_EXPERIMENT_ID] = self.experiment_id
        if _user_experiment_id is not None:
            # The user may have called `set_experiment`, which overrides the variable.
            with suppress(MlflowException):  # an unreachable store is reported by `start_run`
                mlflow.set_experiment(experiment_id=self.experiment_id)


# MLflow's destination is process-wide, and blocks in different threads can end in any order.
_lock = threading.Lock()
_destinations: list[_Destination] = []
_user_experiment_id: str | None = None


@contextmanager
def _preserve_user_settings() -> Iterator[None]:
    """Restore the tracking URI, the experiment and MLflow's environment variables on exit."""
    global _user_experiment_id
    _user_experiment_id = os.environ.get(_EXPERIMENT_ID)
    user_tracking_uri = mlflow.get_tracking_uri()
    with override_environment(dict.fromkeys([_TRACKING_URI, _EXPERIMENT_ID, *_UNSET_VARIABLES])):
        is_set_in_code = mlflow.is_tracking_uri_set()
        try:
            yield
        finally:
            if _user_experiment_id is not None:
                mlflow.set_tracking_uri(user_tracking_uri)
                with suppress(MlflowException):  # the user's store may no longer have it
                    mlflow.set_experiment(experiment_id=_user_experiment_id)
            mlflow.set_tracking_uri(user_tracking_uri if is_set_in_code else None)


_user_settings = SharedContext(_preserve_user_settings)


def _record_experiment_change() -> None:
    """Note a call of `mlflow.set_experiment` inside a block, which only another call can undo."""
    global _user_experiment_id
    if (
        _user_experiment_id is None
        and os.environ.get(_EXPERIMENT_ID) != _destinations[-1].experiment_id
    ):
        _user_experiment_id = _DEFAULT_EXPERIMENT_ID


@contextmanager
def _use_destination(destination: _Destination) -> Iterator[None]:
    with _user_settings:
        with _lock:
            _destinations.append(destination)
            destination.apply()
        try:
            yield
        finally:
            with _lock:
                _record_experiment_change()
                _destinations.remove(destination)
                if _destinations:
                    _destinations[-1].apply()


@contextmanager
def activate_run(
    store: Store, experiment_id: str, run_id: str, get_status: Callable[[], str]
) -> Iterator[None]:
    """Make `run_id` the active run, then restore the previous run, store and experiment.

    On exit, the run and any nested runs that are still open end with the status `get_status()`.
    """
    previous_run = mlflow.active_run()
    with _use_destination(_Destination(tracking_uri=store.uri, experiment_id=experiment_id)):
        try:
            with store.translate_errors(f"cannot resume run {run_id}"):
                mlflow.start_run(run_id, nested=True)
        except TrackingError as error:  # the block can still fit models, which are saved to disk
            message = f"The study is not MLflow's active run in this block. {error}"
            warnings.warn(message, RegtrackWarning, stacklevel=4)
        try:
            yield
        finally:
            while mlflow.active_run() not in (previous_run, None):
                # `end_run` deactivates the run before it contacts the store, which may be down.
                with suppress(TrackingError), store.translate_errors("cannot end a run"):
                    mlflow.end_run(get_status())
