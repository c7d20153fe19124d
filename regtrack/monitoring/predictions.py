"""Scoring new rows with a saved model, and finding the rows of its study among them."""

from contextlib import suppress

import numpy as np
import pandas as pd

from ..data.profiling.reference_profile import ReferenceProfile
from ..data.table.hashing import hash_rows
from ..data.table.table import DROPPED
from ..errors import DataError, SettingError
from ..evaluation.analyses.conformal import LOGGED_LEVEL
from ..overlap.exact import find_exact_copies
from ..overlap.fingerprint import hash_groups
from ..overlap.matching import ComparisonError, TrainingRecord, get_times
from ..parallel import Executor
from ..scoring.columns.arrays import FACTOR, NUMBER, Columns, infer_column_type
from ..scoring.columns.dates import MIXED_TIME_ZONES, infer_time_zone
from ..scoring.columns.levels import OTHER_LEVEL
from ..scoring.formula.parser import get_column_names
from ..scoring.runtime.scorer import Scorer
from ..scoring.schema import InputSchema
from ..tracking.models.loaded_model import LoadedModel
from .health import ScoredBatch

# The rows that one task scores, which bounds the memory of its design matrix. A judgement.
_BLOCK_ROWS = 65_536


def find_training_rows(
    frame: pd.DataFrame, training: TrainingRecord | None
) -> tuple[np.ndarray, list[str]]:
    """Return a mask of the model's training rows in `frame`, and any caveats about it."""
    columns = Columns(frame)
    no_rows = np.zeros(len(frame), dtype=bool)
    caveat_prefix = "Training rows could not be excluded, because"
    if training is None or not training.has_verified_rows:
        return no_rows, [f"{caveat_prefix} they are not known."]
    fingerprint = training.fingerprint
    if training.roles.response not in frame.columns:
        # The hashes include the response, so only the time can identify training rows.
        time_column = training.roles.time_column
        if time_column in frame.columns and fingerprint.last_training_time is not None:
            return get_times(columns, str(time_column)) <= fingerprint.last_training_time, []
        return no_rows, []
    if absent_names := [name for name in fingerprint.column_types if name not in frame.columns]:
        return no_rows, [f"{caveat_prefix} the data lacks the study's column {absent_names[0]!r}."]
    try:
        return training.match_rows(columns).is_training, []
    except ComparisonError:
        hashes = hash_rows(columns, fingerprint.column_types)
        is_copy = find_exact_copies(
            columns, fingerprint.column_types, hashes, fingerprint.training_hashes
        )
        return is_copy, ["Training rows were excluded only if they are exact copies."]
    except DataError:  # in a column that the model itself does not read
        return no_rows, [f"{caveat_prefix} one of the study's columns cannot be read."]


def find_dropped_rows(frame: pd.DataFrame, training: TrainingRecord) -> np.ndarray:
    """Return a mask of the rows that the model's study dropped.

    If only the training rows were excluded, the missing values in these would appear to be drift.
    """
    fingerprint = training.fingerprint
    dropped_hashes = fingerprint.hashes[fingerprint.split_ids == DROPPED]
    if not dropped_hashes.size or not set(fingerprint.column_types) <= set(frame.columns):
        return np.zeros(len(frame), dtype=bool)
    return np.isin(hash_rows(Columns(frame), fingerprint.column_types), dropped_hashes)


def score_batch(
    model: Scorer | LoadedModel, frame: pd.DataFrame, profile: ReferenceProfile
) -> ScoredBatch:
    """Predict the rows of `frame`, and read the weights, groups and times that it has."""
    interval_bounds = None
    has_unseen_level = None
    if isinstance(model, LoadedModel):
        columns = Columns(frame)
        predicted = model.predict(frame, profile.response)
    else:
        columns = model.read_columns(frame)
        predicted, unseen_flags, *bounds = _predict_in_blocks(model, columns)
        predicted[model.find_blank_rows(columns.frame)] = np.nan  # as in `Scorer.predict`
        has_grouped_level = _find_grouped_unseen_levels(model, columns, profile)
        has_unseen_level = unseen_flags.astype(bool) | has_grouped_level
        interval_bounds = np.array(bounds) if bounds else None

    def get_if_present(name: str | None) -> str | None:
        return name if name in frame.columns else None

    weights_column = get_if_present(profile.weights_column)
    group_column = get_if_present(profile.group_column)
    if profile.time_column:
        time_column = get_if_present(profile.time_column)
    else:
        time_column = next((name for name in frame.columns if frame[name].dtype.kind == "M"), None)
    return ScoredBatch(
        columns=columns,
        predicted=predicted,
        interval_bounds=interval_bounds,
        has_unseen_level=has_unseen_level,
        weights=columns.get(weights_column, NUMBER) if weights_column else None,
        groups=hash_groups(columns, group_column) if group_column else None,
        times=get_times(columns, time_column) if time_column else None,
        has_dates=time_column is not None and infer_column_type(frame[time_column]) != NUMBER,
        time_zone=_get_time_zone(frame[time_column], model.schema) if time_column else None,
    )


def _get_time_zone(times: pd.Series, schema: InputSchema) -> str | None:
    """Return the zone that `times` had in training, or else its current zone. None means UTC."""
    column_schema = schema.columns.get(str(times.name))
    time_zone = column_schema.time_zone if column_schema else infer_time_zone(times)
    return None if time_zone == MIXED_TIME_ZONES else time_zone


def _find_grouped_unseen_levels(
    scorer: Scorer, columns: Columns, profile: ReferenceProfile
) -> np.ndarray:
    """Return a mask of the rows with an unseen level that is grouped with the infrequent levels."""
    grouped_expressions = [
        variable.expr
        for component in scorer.components
        for variable in component.design.variables.values()
        if variable.merges_spellings and OTHER_LEVEL in map(str.lower, variable.levels or ())
    ]
    has_unseen_level = np.zeros(columns.row_count, dtype=bool)
    for name in get_column_names(*grouped_expressions):
        feature = profile.inputs.get(name)
        if feature and feature.column_type == FACTOR:
            has_unseen_level |= feature.is_novel(columns.get(name, FACTOR))
    return has_unseen_level


def _predict_in_blocks(scorer: Scorer, columns: Columns) -> np.ndarray:
    """Return an array whose rows are the predictions, unseen-level flags and interval bounds.

    The two rows of bounds are absent if the model has no prediction intervals.
    """

    def predict_block(start: int) -> np.ndarray:
        block = columns.take(np.arange(start, min(start + _BLOCK_ROWS, columns.row_count)))
        with np.errstate(all="ignore"):
            # In synthetic rows, a value outside a transform's domain gives NaN instead of an error.
            synthetic_block = Columns.from_synthetic(block.row_count, block.get)
            values = scorer.design.evaluate(synthetic_block, "average")
            link_predictions = scorer.predict_link(values)
            bounds = []
            with suppress(SettingError):  # the model has no prediction intervals
                bounds = list(
                    scorer.compute_bounds(values, link_predictions, "prediction", LOGGED_LEVEL)
                )
            return np.array([scorer.to_response_scale(link_predictions), values.is_unseen, *bounds])

    executor = Executor(1) if scorer.estimators else Executor.get_current()
    return np.hstack(executor.map(predict_block, range(0, columns.row_count, _BLOCK_ROWS)))
