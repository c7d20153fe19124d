"""Selecting rows that are new to both the champion and the challenger, and scoring both on them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from .._typing import MetricChoice
from ..data.io import loading
from ..data.table.rows import RowSelection
from ..data.table.table import DROPPED, EXCLUDED, TEST, Table
from ..errors import SettingError, format_exception, format_names
from ..evaluation.metrics import METRICS, Metric, choose_metric
from ..overlap.matching import (
    ComparisonError,
    ModelRole,
    RowMatches,
    StudyRoles,
    TrainingRecord,
    find_excess_dropped_rows,
    get_times,
)
from ..persistence.training_record import (
    find_training_record,
    read_study_settings,
    read_training_record,
)
from ..scoring.columns.arrays import NUMBER, Columns
from ..scoring.schema import InputSchema
from ..solvers.families import parse_family
from ..tracking.models.loaded_model import LoadedModel
from ..tracking.runs.reader import StoredModel, download_temporarily
from ..tracking.runs.registry import ModelVersion
from ..tracking.store.store import Store, redact
from . import gate
from .candidates import Challenger
from .comparison import MIN_ROWS, ModelComparison, PairedPredictions, compare_predictions

# The rows that a study in memory supplies to a comparison. A judgement of memory and time.
MAX_COMPARISON_ROWS = 1_000_000
# With fewer new rows than this, a refitted champion's held-out model is compared instead, because
# more rows are new to it. A judgement.
_MIN_REFIT_ROWS = 30
# Characters of an exception's text that a decision's message shows. A judgement.
_MAX_ERROR_LENGTH = 500


@dataclass(frozen=True, kw_only=True)
class HoldoutResult:
    """A comparison with the champion, and the metric that it used."""

    comparison: ModelComparison
    metric: Metric
    # The text of an unexpected exception. It may quote a row, so it is shown but never stored.
    error_detail: str | None = None


def get_comparison_rows(table: Table) -> pd.DataFrame:
    """Return the rows that the study's file would supply: its table, or its separate test set.

    Discrete training rows can be distinguished from new rows only in the complete table. If that
    has over `MAX_COMPARISON_ROWS` rows, a sample of its held-out rows is returned.
    """
    source = table.source
    split_ids = table.split_ids.copy()
    has_separate_test_set = bool(source.frame_indices[-1])
    if has_separate_test_set:
        test_start = source.partition_starts[source.frame_indices.count(0)]
        split_ids[:test_start] = EXCLUDED
    elif source.row_count > MAX_COMPARISON_ROWS:
        if table.groups is None and table.times is None:
            split_ids[find_excess_dropped_rows(split_ids)] = EXCLUDED
        split_ids[split_ids >= 0] = EXCLUDED
    selected_split_ids = (DROPPED, TEST, *range(split_ids.max() + 1))
    rows = RowSelection(table.with_splits(split_ids, 0), selected_split_ids)
    return rows.sample(MAX_COMPARISON_ROWS).to_frame()


def compare_with_champion(
    store: Store,
    champion_version: ModelVersion,
    challenger: Challenger,
    challenger_model: LoadedModel,
    *,
    frame: pd.DataFrame | None,
    metric_choice: MetricChoice | None,
    will_refit: bool,
) -> HoldoutResult:
    """Compare the challenger with the champion on the rows that are new to both.

    Parameters
    ----------
    store : Store
        The store that has both models.
    champion_version : ModelVersion
        The version that has the alias.
    challenger : Challenger
        The challenger's run and study.
    challenger_model : LoadedModel
        The challenger, loaded from the store.
    frame : pandas.DataFrame or None
        The candidate rows. If None, the data file of the challenger's study is read.
    metric_choice : str or callable or None
        The metric. If None, the study's metric is used.
    will_refit : bool
        Whether the challenger will be refitted on all its rows if it wins.
    """
    challenger_training = read_training_record(
        store, challenger.model, challenger.baseline, ModelRole.CHALLENGER
    )
    metric = _resolve_metric(store, challenger.model, challenger_training, metric_choice)

    def compare_with_version(version: ModelVersion) -> tuple[HoldoutResult, TrainingRecord | None]:
        champion_training = None
        error_detail = None
        try:
            with download_temporarily(store, version.uri) as model_directory:
                champion_model = LoadedModel(model_directory)
                champion_training = find_training_record(
                    store, version.run_id, model_directory, ModelRole.CHAMPION
                )
                comparison = _compare_models(
                    store,
                    champion_number=version.number,
                    champion_model=champion_model,
                    champion_training=champion_training,
                    challenger=challenger,
                    challenger_model=challenger_model,
                    challenger_training=challenger_training,
                    frame=frame,
                    metric=metric,
                )
                return HoldoutResult(comparison=comparison, metric=metric), champion_training
        except ComparisonError as error:
            reason = str(error)
        except Exception as error:  # whatever the cause, an uncompared challenger has not won
            reason = "the champion could not be loaded, or the rows could not be read or scored"
            error_text = redact(format_exception(error), store.uri)[:_MAX_ERROR_LENGTH]
            error_detail = f"The cause: {error_text.rstrip('.')}."
        comparison = ModelComparison(
            champion_version=version.number, obstacle=reason, metric=metric.name
        )
        failure = HoldoutResult(comparison=comparison, metric=metric, error_detail=error_detail)
        return failure, champion_training

    result, champion_training = compare_with_version(champion_version)
    fallback_reason = _find_fallback_reason(
        result, challenger_training, champion_training, will_refit
    )
    if champion_version.holdout_model is None or fallback_reason is None:
        return result
    fallback, _ = compare_with_version(champion_version.holdout_model)
    if fallback.comparison.rows <= result.comparison.rows:
        return result
    caveat = (
        "The champion was refitted on all rows, so its held-out model was compared instead: "
        f"{fallback_reason}."
    )
    caveats = [caveat, *fallback.comparison.caveats]
    return replace(fallback, comparison=replace(fallback.comparison, caveats=caveats))


def _resolve_metric(
    store: Store, model: StoredModel, training: TrainingRecord, metric_choice: MetricChoice | None
) -> Metric:
    """Return the metric `metric_choice` or, if that is None, the metric of `model`'s study."""
    if metric_choice is not None:
        family = parse_family(read_study_settings(store, model).get("family", "gaussian"))
        # A function is called on example responses, to find whether higher values are better.
        example_responses = training.responses if len(training.responses) else np.arange(1.0, 9)
        return choose_metric(metric_choice, example_responses, family=family)
    metric = model.result.metric
    if metric.loss is None:
        raise SettingError(
            f"The study was ranked by the function {metric.name}, which is not stored in MLflow. "
            f"Give it again as metric=, or choose from {format_names(METRICS)}."
        )
    return metric


def _find_fallback_reason(
    result: HoldoutResult,
    challenger_training: TrainingRecord,
    champion_training: TrainingRecord | None,
    will_refit: bool,
) -> str | None:
    """Return why a refitted champion's held-out model should be compared instead, or None."""
    if result.error_detail is not None or champion_training is None:
        return None
    if result.comparison.rows < _MIN_REFIT_ROWS:
        return "too few rows are new to the refit"
    # Later training data must not decide for the champion if the challenger's refit will have
    # data that is later still.
    challenger_end = challenger_training.fingerprint.last_training_time
    champion_end = champion_training.fingerprint.last_training_time
    refit_end = challenger_training.fingerprint.last_time
    if challenger_end is None or champion_end is None or refit_end is None:
        return None
    is_challenger_worse = (result.comparison.diff or 0) > 0
    if will_refit and challenger_end < champion_end < refit_end and is_challenger_worse:
        return "the refit was trained on later rows than the challenger's held-out model"
    return None


def _compare_models(
    store: Store,
    *,
    champion_number: str,
    champion_model: LoadedModel,
    champion_training: TrainingRecord | None,
    challenger: Challenger,
    challenger_model: LoadedModel,
    challenger_training: TrainingRecord,
    frame: pd.DataFrame | None,
    metric: Metric,
) -> ModelComparison:
    """Exclude the rows that either model has seen, and compare the models on the others."""
    response = challenger_training.roles.response
    if champion_model.response not in (None, response):
        raise ComparisonError(
            f"it predicts {response!r}, but the champion predicts {champion_model.response!r}"
        )
    training_path = None
    if frame is None:
        frame, training_path = _load_study_file(store, challenger.model, challenger_model.schema)

    # A champion that was evaluated on new groups or later times must be beaten on such rows.
    roles = challenger_training.roles
    champion_types = champion_model.schema.column_types
    if champion_training:
        roles = replace(
            roles,
            group_column=roles.group_column or champion_training.roles.group_column,
            time_column=roles.time_column or champion_training.roles.time_column,
        )
        champion_types = champion_types | champion_training.fingerprint.column_types
    # The challenger's schema may have parsed as dates a column that either model reads as numbers.
    schema = InputSchema(InputSchema.from_frame(frame).columns | challenger_model.schema.columns)
    champion_frame = schema.convert_compact_dates(frame, champion_types)
    frame = schema.convert_compact_dates(frame, challenger_training.fingerprint.column_types)
    columns = Columns(frame)
    champion_columns = Columns(champion_frame)

    matches = challenger_training.match_rows(columns)
    if training_path and not challenger_training.has_all_training_rows(matches.is_training):
        raise ComparisonError(
            f"{Path(training_path).name} has changed since the study, and no longer contains all "
            "the training rows. Pass held-out rows in the data argument"
        )
    is_seen, caveats = _find_seen_rows(challenger_training, columns, matches, roles)
    is_excluded = is_seen | matches.is_excess_dropped
    has_same_units = False
    if champion_training:
        champion_matches = champion_training.match_rows(champion_columns)
        is_seen_by_champion, champion_caveats = _find_seen_rows(
            champion_training, champion_columns, champion_matches, champion_training.roles
        )
        is_excluded |= is_seen_by_champion
        caveats += champion_caveats
        # The units agree if the champion's training responses recur in these rows or among the
        # challenger's training responses. Zeros are ignored, as they are equal in all units.
        is_recurring = champion_matches.is_training & (columns.get(response, NUMBER) != 0)
        min_recurring_count = len(champion_training.fingerprint.training_hashes) / 10
        has_same_units = is_recurring.sum() > min_recurring_count or (
            champion_training.has_response_overlap(challenger_training.responses)
        )
    elif champion_model.response:
        caveats.append(
            "The champion's study no longer exists, so it may have been trained on these rows."
        )
    else:
        caveats.append(
            "regtrack did not fit the champion, which may have been trained on these rows."
        )

    # A row without a response or a positive weight may have values that neither model can read.
    is_excluded |= np.isnan(columns.get(response, NUMBER)) | ~(roles.get_weights(columns) > 0)
    challenger_rows = frame[~is_excluded]
    champion_rows = champion_frame[~is_excluded]
    compared_columns = Columns(challenger_rows)
    predictions = PairedPredictions(
        actual=compared_columns.get(response, NUMBER),
        champion=champion_model.predict(champion_rows, response),
        challenger=challenger_model.predict(challenger_rows, response),
        weights=roles.get_weights(compared_columns),
        clusters=roles.assign_clusters(compared_columns),
    )
    champion_scale = champion_training.response_scale if champion_training else None
    if mismatch := gate.describe_unit_mismatch(
        predictions, champion_scale, challenger_training.response_scale, has_same_units
    ):
        return ModelComparison(
            champion_version=champion_number, obstacle=mismatch, caveats=caveats, metric=metric.name
        )
    challenger_rejects = challenger_model.find_rejected_rows(challenger_rows)
    champion_rejects = champion_model.find_rejected_rows(champion_rows)
    return compare_predictions(
        champion_number,
        predictions,
        int(is_excluded.sum()),
        caveats,
        metric,
        is_rejected=challenger_rejects & ~champion_rejects,
    )


def _load_study_file(
    store: Store, model: StoredModel, schema: InputSchema
) -> tuple[pd.DataFrame, str | None]:
    """Read the test file of `model`'s study, or else its data file.

    Return the rows, and the file's path if it is the one that contains the training rows.
    """
    settings = read_study_settings(store, model)
    path = settings["test"] or settings["data"]
    if not path or not Path(path).exists():
        raise ComparisonError(
            "training data is not stored in MLflow. Pass held-out rows in the data argument"
        )
    frame = loading.load_in_memory(path, settings["read"], schema)
    return frame, None if settings["test"] else path


def _find_seen_rows(
    training: TrainingRecord, columns: Columns, matches: RowMatches, roles: StudyRoles
) -> tuple[np.ndarray, list[str]]:
    """Return a mask of a model's training rows, groups and period, and any caveats about it."""
    is_seen = matches.is_training.copy()
    caveats = []
    if not training.has_verified_rows:
        caveats.append(
            f"The {training.model_role} was fitted outside regtrack, and may have been trained on "
            "these rows."
        )
    if matches.is_coincidental.any():
        caveats.append(
            f"{matches.is_coincidental.sum():,} rows equal training rows of the "
            f"{training.model_role}. They were treated as new, because that overlap is not "
            "statistically significant in such discrete data."
        )
    if roles.time_column:
        times = get_times(columns, roles.time_column)
        is_seen |= ~_find_later_rows(training, times, matches, roles.time_column)
    group_column = roles.group_column
    if not group_column:
        return is_seen, caveats

    is_in_training_group, is_unknown = training.match_groups(columns, group_column, matches)
    if training.model_role is ModelRole.CHAMPION:
        # Rows that only the champion may have seen cannot favour the challenger, so they remain.
        if is_unknown.any():
            caveats.append(
                f"The champion may have been trained on other rows with the same {group_column!r}."
            )
        return is_seen | is_in_training_group, caveats
    if is_unknown.any() and (is_in_training_group | is_unknown).all():
        raise ComparisonError(
            f"it is not known which values of {group_column!r} the challenger was trained on. Run "
            f"its study again with group={group_column!r}, and give every row a group"
        )
    return is_seen | is_in_training_group | is_unknown, caveats


def _find_later_rows(
    training: TrainingRecord, times: np.ndarray, matches: RowMatches, time_column: str
) -> np.ndarray:
    """Return a mask of the rows that are later than a model's training period."""
    if training.roles.time_column:
        end_time = training.fingerprint.last_training_time
        if end_time is None:  # format 1 did not store it
            return np.ones(len(times), dtype=bool)
        return times > end_time
    is_later = times > np.nanmax(times[matches.is_training], initial=-np.inf)
    if not training.has_all_training_rows(matches.is_training) or is_later.sum() < MIN_ROWS:
        raise ComparisonError(
            f"the champion was evaluated on later values of {time_column!r}, and too few rows are "
            "known to be later than the challenger's training rows. Run its study again with "
            f"time={time_column!r}"
        )
    return is_later
