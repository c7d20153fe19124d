"""Writing a run to a directory, and logging that directory to a store.

Every run is written to a directory first, so a run that the store failed to record can be logged
later without change.
"""

import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag
lazy from mlflow.models import Model

from ...errors import SettingError
from ...evaluation.results import FAILED, KILLED
from ...scoring.serialization import Json, make_document, read_document
from ..store.store import Store, redact, retry_on_conflict
from .datasets import DatasetRecord
from .provenance import resolve_provenance_tags
from .urls import StudyUrls

DESCRIPTION_TAG = "mlflow.note.content"
PARENT_RUN_TAG = "mlflow.parentRunId"
ROLE_TAG = "regtrack.role"  # "study", "model", "refit" or "health"
ROW_DIGEST_TAG = "regtrack.rows"  # the digest of the rows that a run was evaluated on
STUDY_TAG = "regtrack.study"  # on a model's run: the name of its study
MODEL_DIRECTORY = "model"
RECORD_FILE = Path("entry.json")

# MLflow's limits on the length of a value.
_MAX_PARAM_LENGTH = 6000
_MAX_TAG_LENGTH = 8000
# Lengths of names, each chosen to be within MLflow's limit.
_MAX_KEY_LENGTH = 240
_MAX_MODEL_NAME_LENGTH = 200
_MAX_RUN_NAME_LENGTH = 250
_KEY_PATTERN = re.compile(r"[\w\-. ]+(/[\w\-. ]+)*")


@dataclass(frozen=True)
class RunRecord:
    """Everything that a run logs, other than its artifacts and its model."""

    name: str
    status: str
    start_time: float  # seconds since the epoch
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    series: dict[str, list[float]] = field(default_factory=dict)  # metrics with several steps
    tags: dict[str, str] = field(default_factory=dict)
    datasets: list[DatasetRecord] = field(default_factory=list)
    provenance_tags: dict[str, str] = field(
        default_factory=dict
    )  # tags set only when a run is created
    strides: dict[str, int] = field(default_factory=dict)  # the step interval of each series

    def to_dict(self) -> dict[str, Json]:
        """Return the record under the keys that `entry.json` stores."""
        return {
            "name": self.name,
            "status": self.status,
            "started": self.start_time,
            "params": self.params,
            "metrics": self.metrics,
            "series": self.series,
            "tags": self.tags,
            "datasets": [dataset.to_dict() for dataset in self.datasets],
            "origin": self.provenance_tags,
            "strides": self.strides,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Json]) -> RunRecord:
        """Return the record that `to_dict` stored, in the current format or an earlier one."""
        datasets = [DatasetRecord.from_dict(dataset) for dataset in stored.get("datasets", [])]
        if training_dataset := stored.get("dataset"):  # formats 1 and 2: a name and a digest
            datasets.append(DatasetRecord.from_dict(training_dataset | {"context": "training"}))
        return cls(
            name=stored["name"],
            status=stored["status"],
            start_time=stored["started"],
            params=stored.get("params", {}),
            metrics=stored.get("metrics", {}),
            series=stored.get("series", {}),
            tags=stored.get("tags", {}),
            datasets=datasets,
            provenance_tags=stored.get("origin", {}),
            strides=stored.get("strides", {}),
        )


@dataclass(frozen=True, kw_only=True)
class LoggedRun:
    """The ID of a logged run, and the URI of its model if it has one."""

    run_id: str
    model_uri: str | None


def check_mlflow_key(key: object, key_type: str) -> None:
    """Raise SettingError if MLflow would reject `key`, which would fail an entire batch.

    `key_type` is "param", "metric" or "tag".
    """
    is_valid = (
        isinstance(key, str)
        and _KEY_PATTERN.fullmatch(key)
        and len(key) <= _MAX_KEY_LENGTH
        and not re.search(r"(^|/)\.", key)
    )
    if not is_valid:
        raise SettingError(
            f"MLflow cannot store a {key_type} named {key!r}. Use up to {_MAX_KEY_LENGTH} letters, "
            "digits, spaces and '_ - . /'."
        )


def to_mlflow_strings(values: Mapping[str, object]) -> dict[str, str]:
    """Return `values` as strings without credentials, under keys that MLflow accepts."""
    strings = {}
    for key, value in values.items():
        valid_key = re.sub(r"[^\w\-. /]", "_", key)[:_MAX_KEY_LENGTH]
        strings[valid_key] = redact(str(value.tolist() if isinstance(value, np.ndarray) else value))
    return strings


def get_provenance_tags() -> dict[str, str]:
    """Return the user, source and Git tags that `mlflow.start_run` sets, without credentials."""
    return {key: truncate_text(redact(value)) for key, value in resolve_provenance_tags().items()}


def sanitize_model_name(name: str) -> str:
    """Return `name` restricted to the characters and length that a logged model's name allows."""
    return re.sub(r"[^\w\- ]", "_", name)[:_MAX_MODEL_NAME_LENGTH]


def truncate_text(text: str, max_length: int = _MAX_TAG_LENGTH) -> str:
    """Return `text`, truncated to `max_length` characters with a suffix that says so."""
    suffix = "... (cut at MLflow's limit)"
    return text if len(text) <= max_length else text[: max_length - len(suffix)] + suffix


def write_run_record(
    directory: Path, record: RunRecord, artifacts: Mapping[str, bytes | str]
) -> None:
    """Write `record` and `artifacts`. A param too long for MLflow is also written as a file."""
    files = {Path("artifacts", name): content for name, content in artifacts.items()}
    for key, value in record.params.items():
        if len(value) > _MAX_PARAM_LENGTH:
            files[Path("artifacts", f"params/{key}.txt")] = value
    files[RECORD_FILE] = json.dumps(make_document("entry", {"entry": record.to_dict()}))
    write_files(directory, files)


def write_files(directory: Path, files: Mapping[Path, bytes | str]) -> None:
    """Write `files` by relative path. `entry.json` is last, so it marks a complete directory."""
    for relative_path in sorted(files, key=lambda path: path == RECORD_FILE):
        content = files[relative_path]
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode(errors="replace") if isinstance(content, str) else content)


def read_files(directory: Path) -> dict[Path, bytes]:
    """Return the content of every file under `directory`, by relative path."""
    paths = filter(Path.is_file, directory.rglob("*"))
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def read_run_record(directory: Path) -> RunRecord:
    """Read the record that `write_run_record` wrote to `directory`."""
    return RunRecord.from_dict(read_document(directory / RECORD_FILE, "entry")["entry"])


def create_run(
    store: Store, experiment_id: str, record: RunRecord, parent_run_id: str | None
) -> str:
    """Create a run with the name, start time and tags of `record`, and return its ID."""
    tags = record.provenance_tags | {
        key: truncate_text(value) for key, value in record.tags.items()
    }
    if parent_run_id:
        tags[PARENT_RUN_TAG] = parent_run_id
    timestamp = int(record.start_time * 1000)
    run = store.client.create_run(
        experiment_id, timestamp, tags, record.name[:_MAX_RUN_NAME_LENGTH]
    )
    return run.info.run_id


def get_status_after(error: BaseException) -> str:
    """Return the status of a run that `error` ended: KILLED for an interrupt or a signal."""
    return FAILED if isinstance(error, Exception) else KILLED


@contextmanager
def end_run_on_error(store: Store, run_id: str) -> Iterator[None]:
    """End the run if the block raises an exception."""
    try:
        yield
    except BaseException as error:
        with suppress(Exception):  # the store itself may have failed
            store.client.set_terminated(run_id, get_status_after(error))
        raise


def log_run_directory(
    store: Store,
    experiment_id: str,
    directory: Path,
    parent_run_id: str | None,
    run_id: str | None = None,
) -> LoggedRun:
    """Log `directory` to the run `run_id`, or to a new run, and end that run.

    The run's model becomes READY only after everything else has been logged.
    """
    client = store.client
    record = read_run_record(directory)
    tags = []
    if run_id:
        if DESCRIPTION_TAG in record.tags:  # a study's links depend on its IDs in this store
            urls = StudyUrls(experiment_id, run_id)
            record.tags[DESCRIPTION_TAG] = urls.prepend_links(record.tags[DESCRIPTION_TAG])
        tags = [RunTag(key, truncate_text(value)) for key, value in record.tags.items()]
    else:
        run_id = create_run(store, experiment_id, record, parent_run_id)
    params = {key: truncate_text(value, _MAX_PARAM_LENGTH) for key, value in record.params.items()}
    model_id = None
    model_directory = directory / MODEL_DIRECTORY
    with end_run_on_error(store, run_id), ExitStack() as on_failure:
        if model_directory.is_dir():
            model_id = client.create_logged_model(
                experiment_id,
                sanitize_model_name(record.name),
                run_id,
                record.provenance_tags,
                params,
                "regressor",
            ).model_id
            on_failure.callback(_mark_model_failed, store, model_id)
            _write_model_ids(model_directory, run_id, model_id)
            client.log_model_artifacts(model_id, str(model_directory))
            client.log_outputs(run_id, [LoggedModelOutput(model_id, 0)])
        client.log_batch(
            run_id,
            _build_metrics(record, model_id),
            [Param(key, value) for key, value in params.items()],
            tags,
            synchronous=True,
        )
        if record.datasets:
            inputs = [dataset.to_mlflow() for dataset in record.datasets]
            retry_on_conflict(client.log_inputs, run_id, inputs)
        if (directory / "artifacts").is_dir():
            client.log_artifacts(run_id, str(directory / "artifacts"))
        if model_id:
            client.finalize_logged_model(model_id, "READY")
        on_failure.pop_all()
        client.set_terminated(run_id, record.status)
    return LoggedRun(run_id=run_id, model_uri=f"models:/{model_id}" if model_id else None)


def _build_metrics(record: RunRecord, model_id: str | None) -> list[Metric]:
    """Return the record's scalar metrics, linked to `model_id`, and each step of its series."""
    timestamp = int(time.time() * 1000)
    metrics = [
        Metric(key, value, timestamp, 0, model_id=model_id) for key, value in record.metrics.items()
    ]
    for key, values in record.series.items():
        stride = record.strides.get(key, 1)
        metrics += [
            Metric(key, value, timestamp, index * stride) for index, value in enumerate(values)
        ]
    return metrics


def _mark_model_failed(store: Store, model_id: str) -> None:
    with suppress(Exception):  # the store itself may have failed
        store.client.finalize_logged_model(model_id, "FAILED")


def _write_model_ids(model_directory: Path, run_id: str, model_id: str) -> None:
    """Record `run_id` and `model_id` in the `MLmodel` file."""
    metadata = Model.load(model_directory / "MLmodel")
    metadata.run_id = run_id
    metadata.model_id = model_id
    metadata.save(model_directory / "MLmodel")
