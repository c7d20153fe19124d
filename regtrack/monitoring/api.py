"""`monitor()`: evaluating a saved model on new rows."""

import os
import tempfile
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from .._typing import Data, PathLike
from ..data.io import loading
from ..errors import (
    DataError,
    RegtrackWarning,
    SettingError,
    TrackingError,
    format_exception,
    suggest_name,
)
from ..models.base.estimator import Model
from ..overlap.matching import ModelRole, TrainingRecord
from ..parallel import limit_blas_threads
from ..persistence import load
from ..persistence.datasets import describe_monitoring_dataset
from ..persistence.load_scorer import is_directory_uri
from ..persistence.training_record import find_training_record
from ..scoring.schema import InputSchema
from ..signals import raise_on_sigterm
from ..tracking.models.loaded_model import LoadedModel
from ..tracking.runs import monitoring_runs, reader, registry
from ..tracking.store.dependencies import translate_import_errors
from ..tracking.store.environment import quiet_mlflow
from ..tracking.store.store import Store
from .drift import compute_dependence
from .fallback_profile import build_format1_profile, build_third_party_profile
from .health import Health, evaluate_batch
from .health_run import log_health
from .predictions import find_dropped_rows, find_training_rows, score_batch


@raise_on_sigterm()
def monitor(
    model: PathLike,
    data: Data | PathLike,
    *,
    target: str | None = None,
    read: Mapping[str, object] | None = None,
    experiment: str | None = None,
    tracking_uri: PathLike | None = None,
) -> Health:
    """Check a saved model for drift and degradation on new rows, and log the result as a run.

    Parameters
    ----------
    model : str or path
        A `models:/` or `runs:/` URI, or a model directory.
    data : DataFrame or path
        The new rows. Without the response column, only drift is checked.
    target : str, optional
        The name of the response column, for a model that regtrack did not fit.
    read : mapping, optional
        Options for reading an ambiguous file, as for `read`.
    experiment : str, optional
        The experiment in which the run is logged. The default is the model's experiment.
    tracking_uri : str or path, optional
        The MLflow store, as for `run`.

    Returns
    -------
    Health
        The status, the metrics and the drift of the inputs. If the run cannot be logged, a
        warning is issued and `run_id` is None.
    """
    if not isinstance(model, str | os.PathLike):
        raise SettingError(
            f"model must be a saved model's URI or directory, not a {type(model).__name__}. The "
            "URIs of a study's models are in run.leaderboard['model_uri']."
        )
    start_time = time.time()
    uri = str(model)
    if is_directory_uri(uri) and not Path(uri, "MLmodel").is_file():
        raise SettingError(
            f"{uri} is not a model. Pass a model directory, or a models:/ or runs:/ URI."
        )
    store = Store(tracking_uri, create=is_directory_uri(uri))
    registered_name = None
    version = None
    with tempfile.TemporaryDirectory() as download_directory:
        model_directory = Path(uri)
        with store.translate_errors(f"cannot supply {uri}"):
            if not is_directory_uri(uri):
                registered_name, version = store.resolve_registry_uri(uri) or (None, None)
                # Download by version number, because an alias may move in the meantime.
                pinned_uri = f"models:/{registered_name}/{version}" if registered_name else uri
                model_directory = reader.download_model(store, pinned_uri, download_directory)
            monitored_model = monitoring_runs.locate_model(
                store, model_directory, registered_name, version
            )
            training = find_training_record(
                store, monitored_model.run_id, model_directory, ModelRole.STANDALONE
            )
            logged_metrics = monitoring_runs.get_logged_metrics(
                monitored_model, registry.find_run(store, monitored_model.run_id)
            )
        loaded_model = _load_model(model_directory, uri)
        schema = loaded_model.scorer_.schema if isinstance(loaded_model, Model) else InputSchema()
        frame = loading.load_in_memory(data, read, schema)
        health = check_health(loaded_model, frame, training, logged_metrics, target)
    health = replace(health, model=uri, version=version)
    column_names = schema.columns or frame.columns
    dataset = describe_monitoring_dataset(frame, column_names, loading.get_absolute_path(data))
    try:
        with store.translate_errors("failed to log the monitoring run"):
            return log_health(store, experiment, monitored_model, health, dataset, start_time)
    except TrackingError as error:  # the result is still useful without its run
        warnings.warn(f"The result was not logged. {error}", RegtrackWarning, stacklevel=2)
        return health


def _load_model(model_directory: Path, uri: str) -> Model | LoadedModel:
    """Load a regtrack model as an estimator, and any other model through MLflow."""
    if (model_directory / "data" / "model.json").is_file():
        return load.load_model_directory(model_directory, uri)
    with translate_import_errors(f"The model {uri}"), quiet_mlflow:
        try:
            return LoadedModel(model_directory)
        except ImportError:
            raise
        except Exception as error:
            raise TrackingError(
                f"The model {uri} cannot be loaded. {format_exception(error)}"
            ) from error


def check_health(
    model: Model | LoadedModel,
    frame: pd.DataFrame,
    training: TrainingRecord | None,
    logged_metrics: Mapping[str, float],
    target: str | None = None,
) -> Health:
    """Compute the result of `monitor`, without a store.

    Parameters
    ----------
    model : Model or LoadedModel
        A regtrack estimator, or a third-party model.
    frame : pandas.DataFrame
        The new rows.
    training : TrainingRecord or None
        The record with which training rows are excluded, if there is one.
    logged_metrics : mapping of str to float
        The metrics of the model's run, which are used if it has no reference profile.
    target : str, optional
        The name of the response column, for a third-party model.
    """
    if not len(frame):
        raise DataError("The data has no rows to check.")
    if target is not None and target not in frame.columns:
        raise DataError(f"The data has no column {target!r}. {suggest_name(target, frame.columns)}")
    if isinstance(model, LoadedModel):
        profile, skipped = build_third_party_profile(target, logged_metrics)
    elif model.fit_.reference_profile is None:
        profile, skipped = build_format1_profile(model, logged_metrics, training)
    else:
        profile = model.fit_.reference_profile
        skipped = []
    if target not in (None, profile.response):
        raise SettingError(f"The model predicts {profile.response!r}, not target={target!r}.")

    with limit_blas_threads():
        is_training, caveats = find_training_rows(frame, training)
        is_excluded = is_training
        if training and is_training.any():
            is_excluded = is_training | find_dropped_rows(frame, training)
        if is_excluded.all():
            raise DataError(
                f"The model was trained on all {len(frame):,} of these rows, or on their period, "
                "so they cannot be used to monitor it. Pass newer rows as data=."
            )
        dependence = {}
        if isinstance(model, Model) and model.fit_.background:
            dependence = compute_dependence(model.scorer_, model.fit_.background)
        scorer = model.scorer_ if isinstance(model, Model) else model
        new_rows = frame[~is_excluded] if is_excluded.any() else frame
        health = evaluate_batch(score_batch(scorer, new_rows, profile), profile, dependence)
    if not health.verdicts and not profile.inputs and not profile.prediction_moments:
        raise DataError(f"Nothing could be checked. {' '.join([*health.skipped, *skipped])}")

    training_row_count = int(is_training.sum())
    message = health.message
    if training_row_count:
        message += f" {training_row_count:,} rows from its training data or period were excluded."
    return replace(
        health,
        message=message,
        metrics=health.metrics | {"rows_left_out": training_row_count},
        skipped=(*health.skipped, *skipped, *caveats),
    )
