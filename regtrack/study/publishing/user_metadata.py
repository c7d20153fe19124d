"""The params, metrics and tags that a user adds to a run."""

from dataclasses import replace
from typing import Any

from ...errors import SettingError, check_parameter_names
from ...tracking.runs import writer
from ...tracking.runs.writer import RunRecord


def build_user_record(**metadata: Any) -> RunRecord:
    """Return a record of the `params`, `metrics` and `tags` in `metadata`, validated for MLflow."""
    check_parameter_names("A run", metadata, ("params", "metrics", "tags"))
    params = dict(metadata.get("params") or {})
    metrics = dict(metadata.get("metrics") or {})
    tags = dict(metadata.get("tags") or {})
    for entity_name, values in (("param", params), ("metric", metrics), ("tag", tags)):
        for key in values:
            writer.check_mlflow_key(key, entity_name)
    for key, value in metrics.items():
        if not hasattr(value, "__float__"):
            raise SettingError(f"The metric {key!r} must be a number; got {value!r}.")
    return RunRecord(
        name="",
        status="",
        start_time=0,
        params=writer.to_mlflow_strings(params),
        metrics={key: float(value) for key, value in metrics.items()},
        tags=writer.to_mlflow_strings(tags),
    )


def merge_records(record: RunRecord, user_record: RunRecord) -> RunRecord:
    """Add `user_record` to `record`. It overrides metrics and tags, but not params."""
    return replace(
        record,
        params=user_record.params | record.params,
        metrics=record.metrics | user_record.metrics,
        tags=record.tags | user_record.tags,
    )
