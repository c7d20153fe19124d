"""Finding the challenger in a store, and verifying its stored model."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ..errors import SettingError, TrackingError, format_exception, suggest_name
from ..evaluation.ranking import rank_models
from ..evaluation.results import FINISHED
from ..persistence.training_record import find_baseline
from ..tracking.models.loaded_model import LoadedModel
from ..tracking.runs import reader
from ..tracking.runs.reader import StoredModel
from ..tracking.runs.writer import ROLE_TAG
from ..tracking.store.dependencies import MissingPackageError, translate_import_errors
from ..tracking.store.store import Store


@dataclass(frozen=True, kw_only=True)
class Challenger:
    """The model to promote, with what the gate needs from its study."""

    model: StoredModel
    baseline: StoredModel | None
    check_codes: list[str]  # the model's checks, then the checks of the study's data


def choose_model_name(
    model: str | None, best: str | None, names: Collection[str], action: str = "promote"
) -> str:
    """Return `model`, or `best` if it is None, after checking that it is in `names`.

    `action` is the verb for the error message.
    """
    chosen_name = best if model is None else model
    if chosen_name is None:
        raise SettingError(
            f"No model was cross-validated, so name the model to {action}. "
            f"{suggest_name('', names)}"
        )
    if chosen_name not in names:
        raise SettingError(
            f"The study has no model {chosen_name!r}. {suggest_name(chosen_name, names)}"
        )
    return chosen_name


def find_challenger(store: Store, run_id: str, model_name: str | None) -> Challenger:
    """Return the model `model_name`, by default the best, of a study run or a model run."""
    run = reader.get_run(store, run_id)
    run_role = run.data.tags[ROLE_TAG]
    if run_role not in ("study", "model"):
        message = f"Run {run_id} is neither a study nor one of a study's models."
        if holdout_run_id := run.data.tags.get(reader.HOLDOUT_RUN_TAG):
            message += f" Pass the run id of its held-out model, {holdout_run_id}, with refit=True."
        raise SettingError(message)

    models = {model.result.name: model for model in reader.list_models(store, run)}
    best_name: str | None
    if run_role == "model":
        best_name = next(iter(models))
    else:
        best_name = rank_models([model.result for model in models.values()]).best
        if model_name is None and run.info.status != FINISHED:
            raise SettingError(
                f"The study's status is {run.info.status}, so its best model is not known. "
                "Pass a model's name as model=."
            )
    model = models[choose_model_name(model_name, best_name, models)]
    is_ready = (
        model.model_id and str(store.client.get_logged_model(model.model_id).status) == "READY"
    )
    if model.result.status != FINISHED or not is_ready:
        raise TrackingError(
            f"{model.result.name!r} cannot be promoted: its run is {model.result.status}, "
            f"and it has no complete model. {model.result.error}".strip()
        )

    study_run = store.client.get_run(model.study_id)
    check_codes = _collect_check_codes(store, study_run, model)
    return Challenger(
        model=model, baseline=find_baseline(store, study_run), check_codes=check_codes
    )


def _collect_check_codes(store: Store, study_run: reader.Run, model: StoredModel) -> list[str]:
    """Return the distinct codes of `model`'s checks, then those of the study's data checks."""
    study_codes = study_run.data.tags.get(reader.CHECKS_TAG, "").split(", ")
    all_model_codes = {
        check.code
        for study_model in reader.list_models(store, study_run)
        for check in study_model.result.checks
    }
    # A check that belongs to no model is about the data, so it applies to every model.
    data_codes = [code for code in study_codes if code and code not in all_model_codes]
    model_codes = [check.code for check in model.result.checks]
    return list(dict.fromkeys([*model_codes, *data_codes]))


def download_and_verify(store: Store, model: StoredModel, output_directory: str) -> LoadedModel:
    """Load `model` as a server would, and check that it reproduces its smoke-test predictions."""
    try:
        artifact_location = store.client.get_logged_model(model.model_id).artifact_location
        model_directory = store.download(artifact_location, output_directory)
        with translate_import_errors("The stored model"):
            loaded_model = LoadedModel(model_directory)
        rows, expected = loaded_model.get_smoke_test()
        with warnings.catch_warnings(action="ignore"):  # they would be about synthetic rows
            np.testing.assert_allclose(loaded_model.predict(rows), expected, rtol=1e-7)
    except MissingPackageError:
        raise
    except Exception as error:
        is_mismatch = isinstance(error, AssertionError)
        cause = "Its predictions have changed." if is_mismatch else format_exception(error)
        raise TrackingError(
            f"The stored model of {model.result.name!r} failed verification, so nothing was "
            f"registered. {cause}"
        ) from None
    return loaded_model
