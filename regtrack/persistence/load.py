"""Loading a saved model as an estimator, and uploading a saved study to a store."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ..errors import DataError, TrackingError
from ..evaluation.results import FAILED
from ..models import serialization
from ..models.base.estimator import Model
from ..scoring.runtime import pyfunc
from ..scoring.serialization import read_document
from ..signals import raise_on_sigterm
from ..tracking.runs import reader, writer
from ..tracking.runs.views import apply_template, read_template
from ..tracking.store.environment import quiet_mlflow
from ..tracking.store.store import Store
from .load_scorer import open_model_directory, translate_load_errors


def load_model(uri: str | os.PathLike[str], *, tracking_uri: str | None = None) -> Model:
    """Load a saved model as a fitted estimator.

    Parameters
    ----------
    uri : str or path-like
        A model directory, a `models:/` URI, or `runs:/ID/NAME`, where ID is the run of a study or
        of a model and NAME is the model's name.
    tracking_uri : str, optional
        The MLflow store in which to resolve `uri`. The default is the store that `run` would use.

    Returns
    -------
    estimator
        The fitted estimator.

    Raises
    ------
    TrackingError
        If `uri` cannot be resolved, or does not refer to a model saved by regtrack.
    RegtrackError
        If the model's files cannot be read, or a package that it needs is not installed.
    """
    with open_model_directory(uri, tracking_uri) as directory:
        return load_model_directory(directory, str(uri))


def fetch_model(store: Store, uri: str) -> Model:
    """Download the model at `uri` from `store`, and load it as a fitted estimator."""
    with tempfile.TemporaryDirectory() as directory:
        return load_model_directory(reader.download_model(store, uri, directory), uri)


def load_model_directory(directory: Path, display_name: str) -> Model:
    """Load the estimator in `directory`. Error messages refer to it as `display_name`."""
    with translate_load_errors(directory, display_name), quiet_mlflow:
        content, arrays, scorer = pyfunc.load_model(directory / "data")
        return serialization.restore_estimator(content["estimator"], arrays, scorer)


def upload(folder: str | os.PathLike[str], *, tracking_uri: str | None = None) -> str:
    """Log a saved study to an MLflow store, as a new run with a child run for each model.

    Parameters
    ----------
    folder : str or path-like
        A directory written by `Run.save`, or the directory `Run.unlogged`, to which a study is
        saved if its store fails.
    tracking_uri : str, optional
        The MLflow store to log to. The default is the store that `run` would use.

    Returns
    -------
    str
        The run ID of the study.

    Raises
    ------
    DataError
        If `folder` does not contain a saved study.
    TrackingError
        If the store cannot be opened or written to.
    """
    _, _, run_id, _ = upload_directory(Path(folder), tracking_uri)
    return run_id


@raise_on_sigterm()
def upload_directory(
    directory: Path, tracking_uri: str | None
) -> tuple[Store, str, str, list[writer.LoggedRun]]:
    """Log a saved study. Return the store, the experiment ID, its run ID and its models' runs."""
    if not (directory / writer.RECORD_FILE).is_file():
        raise DataError(f"{directory} does not contain a saved study: it has no entry.json.")
    settings = read_document(directory / "artifacts" / "study.json", "study")
    store = Store(tracking_uri, create=True)
    with store.translate_errors("failed during the upload"):
        experiment = store.get_experiment(settings["experiment"])
        experiment_id = experiment.experiment_id
        study_record = writer.read_run_record(directory)
        run_id = writer.create_run(store, experiment_id, study_record, None)
        with writer.end_run_on_error(store, run_id):
            apply_template(store, experiment, read_template(None), study_record, run_id)
            model_runs = [
                writer.log_run_directory(store, experiment_id, run_directory, run_id)
                for run_directory in sorted(directory.glob("models/*"))
            ]
        writer.log_run_directory(store, experiment_id, directory, None, run_id)
        with suppress(TrackingError):  # the original study is not in this store
            _fail_unfinished_runs(store, settings["run_id"])
    return store, experiment_id, run_id, model_runs


def _fail_unfinished_runs(store: Store, study_id: str) -> None:
    """Set to FAILED the runs of `study_id` that a failure of the store left RUNNING."""
    study = reader.get_run(store, study_id)
    for model in reader.list_models(store, study):
        if model.result.status == "RUNNING":
            store.client.set_terminated(model.run_id, FAILED)
    if study.info.status == "RUNNING":
        store.client.set_terminated(study.info.run_id, FAILED)
