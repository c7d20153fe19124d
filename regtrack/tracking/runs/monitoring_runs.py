"""Locating a monitored model in a store, and finding its earlier monitoring runs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities import LoggedModel, LoggedModelInput, Run
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from ..store.store import Store
from .writer import ROLE_TAG

MONITORED_MODEL_TAG = "regtrack.watched"  # a key that all monitoring runs of a model share
VERSION_TAG = "regtrack.model_version"
STATUS_TAG = "regtrack.status"
REGISTERED_MODEL_TAG = "regtrack.registered_model"
MODEL_ID_TAG = "regtrack.model_id"
# Earlier monitoring runs that a health report reads. A judgement, which bounds the search.
_MAX_EARLIER_RUNS = 200


@dataclass(frozen=True, kw_only=True)
class MonitoredModel:
    """The identifiers of a model in a store. Each is None if the model does not have it."""

    name: str | None  # of the registered model
    version: str | None
    run_id: str | None
    logged_model: LoggedModel | None

    @property
    def model_id(self) -> str | None:
        """The ID of the logged model, if the store has it."""
        return self.logged_model.model_id if self.logged_model else None


def locate_model(
    store: Store, model_directory: Path, name: str | None, version: str | None
) -> MonitoredModel:
    """Look up the run and the logged model that the directory's `MLmodel` file names."""
    metadata = Model.load(model_directory / "MLmodel")
    logged_model = None
    if metadata.model_id:
        with suppress(MlflowException):  # it was logged in another store, or has been purged
            logged_model = store.client.get_logged_model(metadata.model_id)
    return MonitoredModel(
        name=name, version=version, run_id=metadata.run_id, logged_model=logged_model
    )


def find_earlier_runs(store: Store, experiment_id: str, model_key: str) -> list[Run]:
    """Return the most recent finished monitoring runs of `model_key`, oldest first."""
    query = (
        f"tags.`{ROLE_TAG}` = 'health' and tags.`{MONITORED_MODEL_TAG}` = '{model_key}'"
        " and attributes.status = 'FINISHED'"
    )
    runs = store.client.search_runs([experiment_id], query, max_results=_MAX_EARLIER_RUNS)
    return list(runs)[::-1]


def log_model_input(store: Store, run_id: str, model: MonitoredModel) -> None:
    """Log `model` as an input of the monitoring run, so that their UI pages link to each other."""
    if model.model_id:
        store.client.log_inputs(run_id, models=[LoggedModelInput(model.model_id)])


def get_logged_metrics(model: MonitoredModel, run: Run | None) -> Mapping[str, float]:
    """Return the metrics of `run` and of the logged model, whose values take precedence."""
    metrics = dict(run.data.metrics) if run else {}
    if model.logged_model and model.logged_model.metrics:
        metrics |= {metric.key: metric.value for metric in model.logged_model.metrics}
    return metrics
