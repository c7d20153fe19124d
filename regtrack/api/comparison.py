"""One leaderboard for runs that are already in a store."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from ..errors import DataError, TrackingError, format_names
from ..evaluation.cross_validation import OUT_OF_BAG, is_out_of_bag_comparable
from ..evaluation.ranking import rank_models
from ..evaluation.results import ModelResult
from ..study.row_digest import get_row_digest
from ..tracking.runs import reader
from ..tracking.runs.reader import StoredModel
from ..tracking.store.store import Store
lazy from .session import Run

_MAX_LISTED_GROUPS = 5  # of studies in one error message, so that it stays readable

type _StudyParams = Mapping[str, str] | None  # None if the study's run was deleted


def compare(
    runs: Run | str | Sequence[Run | str] | None = None,
    *,
    experiment: str | None = None,
    tracking_uri: str | None = None,
) -> pd.DataFrame:
    """Rank stored studies or models together.

    Runs that differ in their rows, their metric, or their type or number of folds are rejected.

    Parameters
    ----------
    runs
        A `Run`, a run id, or a list of them. None means all the studies of `experiment`.
    experiment
        The MLflow experiment, by default that of `run()`.
    tracking_uri
        The store, by default that of `run()`.

    Returns
    -------
    DataFrame
        The leaderboard. Its `attrs` hold the `verdict` and the `best` model.
    """
    store = Store(tracking_uri)
    with store.translate_errors("cannot be searched"):
        models = _find_models(store, _list_run_ids(runs), experiment)
        study_ids = {model.study_id for model in models}
        study_params = {study_id: _get_study_params(store, study_id) for study_id in study_ids}
    if not models:
        raise TrackingError(
            f"There are no regtrack models to compare there, in {store.redacted_uri}."
        )
    _check_comparable(models, study_params)

    models_by_name = _assign_unique_names(models)
    results = []
    unranked_names = []
    for name, model in models_by_name.items():
        result = replace(model.result, name=name)
        if _has_optimistic_oob_error(result, study_params[model.study_id]):
            unranked_names.append(name)
            result = _drop_cross_validation(result)
        results.append(result)
    ranking = rank_models(results)
    verdict = ranking.verdict
    if unranked_names:
        verdict += (
            f" Not ranked: {', '.join(unranked_names)}, whose out-of-bag error is not comparable "
            "with these folds. Run the study again to cross-validate it."
        )
    ranked_models = [models_by_name[name] for name in ranking.leaderboard.index]
    leaderboard = ranking.leaderboard.assign(
        run_id=[model.run_id for model in ranked_models],
        model_uri=[model.model_id and f"models:/{model.model_id}" for model in ranked_models],
        study_id=[model.study_id for model in ranked_models],
    )
    leaderboard.attrs.update(verdict=verdict, best=ranking.best)
    return leaderboard


def _list_run_ids(runs: Run | str | Sequence[Run | str] | None) -> list[str]:
    if not runs:
        return []
    if isinstance(runs, str) or not isinstance(runs, Sequence):
        runs = [runs]
    return [str(getattr(run, "run_id", run)) for run in runs]


def _find_models(store: Store, run_ids: list[str], experiment: str | None) -> list[StoredModel]:
    """Return the distinct models of `run_ids` or, if it is empty, of `experiment`."""
    if run_ids:
        runs = [reader.get_run(store, run_id) for run_id in run_ids]
    else:
        experiment_id = store.get_experiment(experiment, create=False).experiment_id
        runs = list(reader.search_studies(store, [experiment_id]))
    models_by_run_id = {
        model.run_id: model for run in runs for model in reader.list_models(store, run)
    }
    return list(models_by_run_id.values())


def _assign_unique_names(models: list[StoredModel]) -> dict[str, StoredModel]:
    """Key `models` by name, adding the start of the study's id to a name that repeats."""
    name_counts = Counter(model.result.name for model in models)
    models_by_name = {}
    for model in models:
        name = model.result.name
        if name_counts[name] > 1:
            name += f" ({model.study_id[:8]})"
        models_by_name[name] = model
    return models_by_name


def _get_study_params(store: Store, study_id: str) -> _StudyParams:
    try:
        return reader.get_run(store, study_id).data.params
    except TrackingError:
        return None


def _check_comparable(models: list[StoredModel], study_params: dict[str, _StudyParams]) -> None:
    row_digests = [get_row_digest(model.row_digest) for model in models]
    _check_equal_keys(models, row_digests, "rows", "data, split and weights")
    metrics = [(model.result.metric.name, model.result.metric.fingerprint) for model in models]
    _check_equal_keys(models, metrics, "metrics", "metric")
    cross_validated = [model for model in models if model.result.fold_losses]
    fold_keys = [
        _get_fold_key(model.result, study_params[model.study_id]) for model in cross_validated
    ]
    _check_equal_keys(cross_validated, fold_keys, "folds", "cv, group and time")


def _get_fold_key(result: ModelResult, study_params: _StudyParams) -> Hashable:
    """Return the fold count for random folds, which alone must agree, or else their digest."""
    assert result.fold_losses is not None
    has_random_folds = study_params is not None and not study_params.keys() & {"group", "time"}
    return len(result.fold_losses.loss) if has_random_folds else result.fold_losses.digest


def _check_equal_keys(
    models: Sequence[StoredModel], keys: Sequence[Hashable], key_name: str, setting_names: str
) -> None:
    study_ids_by_key: dict[Hashable, dict[str, None]] = {}
    for model, key in zip(models, keys, strict=True):
        study_ids_by_key.setdefault(key, {})[model.study_id] = None
    if len(study_ids_by_key) > 1:
        groups = [format_names(study_ids) for study_ids in study_ids_by_key.values()]
        raise DataError(
            f"These runs were scored on different {key_name}, so their errors cannot be ranked "
            f"together. Give the ids of studies that share their {setting_names}: "
            f"{'; '.join(groups[:_MAX_LISTED_GROUPS])}."
        )


def _has_optimistic_oob_error(result: ModelResult, study_params: _StudyParams) -> bool:
    """Return whether a forest of format 1 used out-of-bag errors where they are not comparable."""
    if result.fold_losses is None or result.params.get("cv_method") != OUT_OF_BAG:
        return False
    may_be_weighted = study_params is None or "weights" in study_params
    return not is_out_of_bag_comparable(len(result.fold_losses.loss), may_be_weighted)


def _drop_cross_validation(result: ModelResult) -> ModelResult:
    metrics = {key: value for key, value in result.metrics.items() if not key.startswith("cv_")}
    return replace(result, fold_losses=None, metrics=metrics)
