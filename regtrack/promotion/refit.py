"""Refitting a stored model on all of its study's rows, and logging it under that study.

A refit is a study of one model with no test set. It is cross-validated, so its prediction
intervals are calibrated on held-out errors like those of any other model.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
from sklearn.base import clone

from .._typing import Data, PathLike
from ..data.table.screen import Screen
from ..errors import DataError, SettingError
from ..evaluation.estimates import COVERAGE
from ..evaluation.metrics import METRICS
from ..evaluation.results import FINISHED
from ..models.base.estimator import Model
from ..models.blend import Blend
from ..overlap.fingerprint import ROWS_FILE
from ..overlap.matching import ModelRole
from ..persistence.datasets import describe_study_datasets
from ..persistence.load import fetch_model
from ..persistence.training_record import read_study_settings, read_training_record
from ..scoring.formula.parser import quote
from ..scoring.formula.terms import is_target_only
from ..scoring.serialization import Json
from ..solvers.families import parse_family
from ..study.publishing.model_run import ModelRun
from ..study.results import StudyResults, fit_models, plan_study
from ..study.settings import Settings
from ..tracking.runs import reader, writer
from ..tracking.runs.reader import StoredModel
from ..tracking.runs.writer import RunRecord
from ..tracking.store.store import Store
from .original_data import concatenate_frames, load_original_frames

_INHERITED_SETTINGS = ("cv", "seed", "weights", "group", "time", "impute", "sample")


def load_refit_rows(
    store: Store,
    model: StoredModel,
    frames: list[pd.DataFrame] | None,
    data: Data | PathLike | None,
    read_options: Mapping[str, object] | None,
) -> pd.DataFrame:
    """Return the training rows of `model`'s refit.

    They are the study's `frames` or, if that is None, are read from the study's files or `data`.
    """
    if not model.has_verified_rows:
        raise SettingError(
            f"{model.result.name!r} was fitted outside regtrack, so it cannot be refitted."
        )
    study_settings = read_study_settings(store, model)
    if not frames:
        training = read_training_record(store, model, None, ModelRole.STANDALONE)
        frames = load_original_frames(study_settings, training, data, read_options)
    return concatenate_frames(frames, study_settings["weights"])


def get_or_create_refit(
    store: Store, holdout_model: StoredModel, frame: pd.DataFrame
) -> StoredModel:
    """Return the refit of `holdout_model`, fitting it on `frame` unless the store has one."""
    study_settings = read_study_settings(store, holdout_model)
    study_run = store.client.get_run(holdout_model.study_id)
    if existing_refit := reader.find_refit(store, study_run, holdout_model):
        return existing_refit

    model_name = holdout_model.result.name
    fitted_models = _load_model_and_members(store, study_run, holdout_model)
    unfitted_models = {}
    for name, model in fitted_models.items():
        formula = _migrate_formula(model.formula, study_settings["format"])
        unfitted_models[name] = clone(model).set_params(formula=formula)
    refit_settings = _build_refit_settings(study_settings, frame, unfitted_models)
    results, planned_models = plan_study(refit_settings, [frame])
    fit_models(results, planned_models)
    if results.failed:
        failed_name, cause = next(iter(results.failed.items()))
        raise DataError(
            f"{failed_name!r} could not be refitted on all the rows, so nothing was registered. "
            f"{cause}"
        )

    outcome = results.outcomes[model_name]
    assert outcome.fitted is not None
    refit_estimator = _copy_expected_metrics(outcome.fitted.model, fitted_models[model_name])
    outcome.fitted = replace(outcome.fitted, model=refit_estimator)
    run_id = _log_refit(
        store, study_run.info.experiment_id, holdout_model, results, study_settings["data"]
    )
    refit = reader.read_stored_model(store.client.get_run(run_id))
    if refit.result.status != FINISHED:
        raise DataError(f"The refit of {model_name!r} was not registered. {refit.result.error}")
    return refit


def _load_model_and_members(
    store: Store, study_run: reader.Run, holdout_model: StoredModel
) -> dict[str, Model]:
    """Load `holdout_model` and, if it is a blend, its members. The keys are the model names."""

    def load_estimator(model: StoredModel) -> Model:
        return fetch_model(store, f"models:/{model.model_id}")

    estimator = load_estimator(holdout_model)
    estimators = {holdout_model.result.name: estimator}
    if isinstance(estimator, Blend):
        study_models = {model.result.name: model for model in reader.list_models(store, study_run)}
        for name in estimator.blend_.index:
            if name not in study_models or study_models[name].model_id is None:
                raise DataError(
                    f"The blend cannot be refitted, because its member {name!r} is not in the "
                    "store."
                )
            estimators[name] = load_estimator(study_models[name])
    return estimators


def _copy_expected_metrics(refit: Model, holdout_estimator: Model) -> Model:
    """Return a copy of `refit` that monitoring compares with the errors of `holdout_estimator`.

    Those are the errors that passed the gate. The expected coverage remains that of the refit's
    prediction intervals.
    """
    refit_profile = refit.fit_.reference_profile
    holdout_profile = holdout_estimator.fit_.reference_profile
    if not (refit_profile and holdout_profile and holdout_profile.expected_metrics):
        return refit
    coverage = {
        key: estimate for key, estimate in refit_profile.expected_metrics.items() if key == COVERAGE
    }
    unweighted_metrics = holdout_profile.unweighted_metrics
    if unweighted_metrics:
        unweighted_metrics = unweighted_metrics | coverage
    refit_profile = replace(
        refit_profile,
        expected_metrics=holdout_profile.expected_metrics | coverage,
        unweighted_metrics=unweighted_metrics,
    )
    return refit.with_fit(reference_profile=refit_profile)


def _migrate_formula(formula: str | None, format_version: int) -> str | None:
    """Return a formula that means today what `formula` meant in `format_version`.

    In format 1, a target without a formula did not enable automatic preprocessing.
    """
    if format_version == 1 and formula and is_target_only(formula, ()):
        return f"{quote(formula)} ~ ."
    return formula


def _build_refit_settings(
    study_settings: Mapping[str, Json], frame: pd.DataFrame, models: dict[str, Model]
) -> Settings:
    """Return the original study's settings, applied to `frame` with no test set."""
    family = parse_family(study_settings.get("family", "gaussian"))
    is_tweedie = family.name == "tweedie"
    metric_name = study_settings.get("metric")
    screen_options = study_settings["screen"]
    return Settings(
        frame,
        str(_migrate_formula(study_settings["formula"], study_settings["format"])),
        models,
        test_size=0,
        metric=metric_name if metric_name in METRICS else None,
        family=family.name,
        power=family.shape if is_tweedie else None,
        theta=None if is_tweedie else family.shape,
        screen=screen_options and Screen(**screen_options),
        **{key: study_settings[key] for key in _INHERITED_SETTINGS},
    )


def _log_refit(
    store: Store,
    experiment_id: str,
    holdout_model: StoredModel,
    results: StudyResults,
    data_path: str | None,
) -> str:
    """Log the refit with the `cv_` and `test_` metrics of `holdout_model`, and return its run id.

    Those are the metrics that passed the gate.
    """
    name = holdout_model.result.name
    outcome = results.outcomes[name]
    holdout_metrics = {
        key: value
        for key, value in holdout_model.result.metrics.items()
        if key.startswith(("cv_", "test_"))
    }
    refit_metrics = {
        key: value for key, value in outcome.result.metrics.items() if not key.startswith("cv_")
    }
    note = (
        f"This is {name!r} refitted on all {results.study.train.row_count:,} rows. Its cv_ and "
        f"test_ metrics are those of its held-out model, run {holdout_model.run_id}."
    )
    outcome.result = replace(
        outcome.result,
        metric=holdout_model.result.metric,
        fold_losses=None,
        metrics=refit_metrics | holdout_metrics,
        notes=(note, *outcome.result.notes),
    )
    params = {"data_digest": results.fingerprint.digest}
    datasets = describe_study_datasets(results.fingerprint, data_path, None)
    base_record = RunRecord(
        name, FINISHED, 0, params, datasets=datasets, provenance_tags=writer.get_provenance_tags()
    )
    model_run = ModelRun(outcome, base_record)
    model_run.draw(1)
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = Path(temporary_directory)
        model_run.write(run_directory, store)
        record = writer.read_run_record(run_directory)
        refit_tags = {
            writer.ROLE_TAG: "refit",
            writer.ROW_DIGEST_TAG: holdout_model.row_digest,
            reader.HOLDOUT_RUN_TAG: holdout_model.run_id,
        }
        record = replace(record, name=f"{name} (refit)", tags=record.tags | refit_tags)
        writer.write_run_record(run_directory, record, {ROWS_FILE: results.fingerprint.to_bytes()})
        logged_run = writer.log_run_directory(
            store, experiment_id, run_directory, holdout_model.study_id
        )
        return logged_run.run_id
