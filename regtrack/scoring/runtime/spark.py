"""Checks on the rows that `mlflow.pyfunc.spark_udf` passes to a saved model."""

import sys

import pandas as pd

from ...errors import DataError, format_names
from ..columns.dates import MIXED_TIME_ZONES
from .scorer import Scorer

_TIME_ZONE_SETTING = "spark.sql.session.timeZone"
_SYSTEM_TIME_ZONE = "tzlocal()"  # Spark's default, by its name in pandas


def check_spark_input(data: object, scorer: Scorer) -> None:
    """Raise DataError if Spark changed the meaning of `data`. Outside Spark, do nothing."""
    pyspark = sys.modules.get("pyspark")
    task = pyspark and pyspark.TaskContext.get()
    if task and isinstance(data, pd.DataFrame):
        _check_positional_arguments(data, scorer)
        session_zone = task.getLocalProperty(_TIME_ZONE_SETTING) or _SYSTEM_TIME_ZONE
        _check_time_zones(data, scorer, session_zone)


def _check_positional_arguments(frame: pd.DataFrame, scorer: Scorer) -> None:
    """Reject a call that gave only the required columns, by position.

    MLflow names the arguments after the signature's first columns, optional ones included, and
    fills the trailing columns with NaN.
    """
    if frame.columns.tolist() != scorer.table_columns:
        return
    required_names = scorer.design.inputs
    trailing_names = scorer.table_columns[len(required_names) :]
    missing_names = [name for name in trailing_names if name in required_names]
    if missing_names and frame[trailing_names].isna().all(axis=None):
        raise DataError(
            f"The UDF received no values for {format_names(missing_names)}. Positional arguments "
            f"must be all of {format_names(scorer.table_columns, 12)}, in that order. To match "
            "columns by name, call udf(struct(*columns))."
        )


def _convert_to_utc(naive_times: pd.Series, time_zone: str | None) -> pd.Series:
    local_times = naive_times.dt.tz_localize(time_zone, ambiguous="NaT", nonexistent="NaT")
    return local_times.dt.tz_convert("UTC")


def _check_time_zones(frame: pd.DataFrame, scorer: Scorer, session_zone: str) -> None:
    """Reject timestamps that would be read in another zone than Spark wrote them in.

    Spark passes timestamps without a zone, as local times in `session_zone`. The model reads a
    time without a zone in the training data's zone.
    """
    for name in frame.columns.intersection(scorer.design.inputs):
        training_zone = scorer.schema.columns[name].time_zone
        is_naive_timestamp = pd.api.types.is_datetime64_dtype(frame[name])
        if training_zone in (None, MIXED_TIME_ZONES) or not is_naive_timestamp:
            continue
        spark_times = _convert_to_utc(frame[name], session_zone)
        model_times = _convert_to_utc(frame[name], training_zone)
        if not spark_times.equals(model_times):
            raise DataError(
                f"Spark passes the timestamps of {name!r} in its session's time zone, but the "
                f"model reads them in {training_zone}. "
                f"Set {_TIME_ZONE_SETTING} to {training_zone!r}."
            )
