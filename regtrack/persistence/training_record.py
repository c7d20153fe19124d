"""Reading and storing the record of which rows a model was trained on."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from ..overlap.fingerprint import ROWS_FILE, Fingerprint
from ..overlap.matching import ModelRole, StudyRoles, TrainingRecord
from ..scoring.serialization import Json, make_document, read_document
from ..tracking.runs import reader, registry
from ..tracking.runs.reader import StoredModel, download_temporarily
from ..tracking.store.store import Store

# Paths in the directory of a promoted model.
_FINGERPRINT_PATH = "training/rows.npz"
_SETTINGS_PATH = "training/training.json"
# A path in the artifacts of a model run.
_OBSERVATIONS_PATH = "tables/observations.csv"
# Rows whose hashes are copied to a model's directory. A judgement of size: they take 18 bytes per
# row, and every server downloads that directory.
_MAX_STORED_ROWS = 250_000


def find_baseline(store: Store, study_run: reader.Run) -> StoredModel | None:
    """Return the study's intercept-only model (with any offsets), if it was fitted."""
    models = reader.list_models(store, study_run)
    return next((model for model in models if model.result.is_baseline), None)


def read_study_settings(store: Store, model: StoredModel) -> dict[str, Json]:
    """Download and parse the `study.json` of `model`'s study."""
    artifact_uri = store.client.get_run(model.study_id).info.artifact_uri
    with download_temporarily(store, f"{artifact_uri}/study.json") as path:
        return read_document(path, "study")


def read_training_record(
    store: Store, model: StoredModel, baseline: StoredModel | None, model_role: ModelRole
) -> TrainingRecord:
    """Read `model`'s training record from its study. Without `baseline` it has no responses."""
    # A refit has a fingerprint in its run, because it was trained on the study's test rows too.
    run_id = model.run_id if model.holdout_run_id else model.study_id
    artifact_uri = store.client.get_run(run_id).info.artifact_uri
    with download_temporarily(store, f"{artifact_uri}/{ROWS_FILE}") as path:
        fingerprint = Fingerprint.load(path)
    return TrainingRecord(
        model_role=model_role,
        roles=StudyRoles.from_dict(read_study_settings(store, model)),
        fingerprint=fingerprint,
        has_verified_rows=model.has_verified_rows,
        responses=_read_training_responses(store, baseline),
    )


def _read_training_responses(store: Store, baseline: StoredModel | None) -> np.ndarray:
    """Reconstruct the training responses from the baseline's fitted values and residuals."""
    if baseline is None:
        return np.zeros(0)
    artifacts = store.client.list_artifacts(baseline.run_id, "tables")
    if all(artifact.path != _OBSERVATIONS_PATH for artifact in artifacts):
        return np.zeros(0)
    artifact_uri = store.client.get_run(baseline.run_id).info.artifact_uri
    with download_temporarily(store, f"{artifact_uri}/{_OBSERVATIONS_PATH}") as path:
        observations = pd.read_csv(path)
    residuals = observations.get("response_residual", observations["residual"])
    return (observations["fitted"] + residuals).to_numpy()


def find_training_record(
    store: Store, run_id: str | None, model_directory: Path, model_role: ModelRole
) -> TrainingRecord | None:
    """Return the training record of the model that run `run_id` logged, if there is one.

    It is read from the model's study if that still exists, and otherwise from the copy that
    `store_training_record` wrote to `model_directory`.
    """
    run = registry.find_run(store, run_id)
    if run and reader.is_model_run(run):
        model = reader.read_stored_model(run)
        if study_run := registry.find_run(store, model.study_id):
            return read_training_record(store, model, find_baseline(store, study_run), model_role)
    if not (model_directory / _SETTINGS_PATH).is_file():
        return None
    settings = read_document(model_directory / _SETTINGS_PATH, "training")
    return TrainingRecord(
        model_role=model_role,
        roles=StudyRoles.from_dict(settings),
        fingerprint=Fingerprint.load(model_directory / _FINGERPRINT_PATH),
        has_verified_rows=settings["verified"],
    )


def store_training_record(store: Store, model: StoredModel) -> None:
    """Copy `model`'s training record to its artifacts, which remain after its run is purged."""
    training = read_training_record(store, model, None, ModelRole.STANDALONE)
    if len(training.fingerprint.hashes) > _MAX_STORED_ROWS:
        return
    settings = make_document(
        "training", {**training.roles.to_dict(), "verified": training.has_verified_rows}
    )
    with tempfile.TemporaryDirectory() as directory:
        fingerprint_path = Path(directory, _FINGERPRINT_PATH)
        fingerprint_path.parent.mkdir()
        fingerprint_path.write_bytes(training.fingerprint.to_bytes())
        Path(directory, _SETTINGS_PATH).write_text(json.dumps(settings), encoding="utf-8")
        store.client.log_model_artifacts(model.model_id, directory)
