"""Logging a monitoring result as an MLflow run, with its report."""

import hashlib
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ..evaluation.results import FINISHED
from ..report import markdown
from ..report.csv_export import to_csv
from ..tracking.plugins.ui_server import get_ui_address
from ..tracking.runs import monitoring_runs, writer
from ..tracking.runs.datasets import DatasetRecord
from ..tracking.runs.monitoring_runs import MonitoredModel
from ..tracking.runs.urls import StudyUrls
from ..tracking.runs.views import add_health_view
from ..tracking.runs.writer import RunRecord
from ..tracking.store.store import Store, redact
from ..version import __version__
from .health import Health
from .health_report import render_health_report

# The stored metric that numbers a model's monitoring runs.
_RUN_NUMBER_METRIC = "check"


def log_health(
    store: Store,
    experiment_name: str | None,
    model: MonitoredModel,
    health: Health,
    dataset: DatasetRecord,
    start_time: float,
) -> Health:
    """Log `health` as a run with `dataset` as its input, and return it with the run's id."""
    data_name = dataset.name if dataset.path else None
    if experiment_name is None and model.logged_model:
        experiment_name = store.client.get_experiment(model.logged_model.experiment_id).name
    experiment = store.get_experiment(experiment_name)
    experiment_id = experiment.experiment_id
    # All the versions of a registered model share one history.
    model_identity = model.name or model.model_id or redact(health.model)
    history_key = hashlib.sha256(model_identity.encode()).hexdigest()[:16]
    if model.name:
        display_name = model.name
    elif model.logged_model:
        display_name = model.logged_model.name
    else:
        display_name = Path(model_identity).name
    title = f"{display_name} v{model.version}" if model.version else display_name

    earlier_runs = monitoring_runs.find_earlier_runs(store, experiment_id, history_key)
    last_number = earlier_runs[-1].data.metrics.get(_RUN_NUMBER_METRIC, 0) if earlier_runs else 0
    metrics = {name: float(value) for name, value in health.metrics.items()}
    metrics[_RUN_NUMBER_METRIC] = last_number + 1
    tags = {
        writer.ROLE_TAG: "health",
        monitoring_runs.MONITORED_MODEL_TAG: history_key,
        monitoring_runs.STATUS_TAG: health.status,
        monitoring_runs.REGISTERED_MODEL_TAG: model.name,
        monitoring_runs.VERSION_TAG: model.version,
        monitoring_runs.MODEL_ID_TAG: model.model_id,
        "regtrack.version": __version__,
    }
    record = RunRecord(
        f"{title}: {health.status}",
        FINISHED,
        start_time,
        writer.to_mlflow_strings({"model": health.model, "data": data_name or "a frame"}),
        metrics,
        tags={name: value for name, value in tags.items() if value},
        datasets=[dataset],
        provenance_tags=writer.get_provenance_tags(),
    )

    history = [
        _build_history_row(
            run.info.start_time / 1000, run.data.tags, run.data.params, run.data.metrics
        )
        for run in earlier_runs
    ]
    history.append(_build_history_row(start_time, record.tags, record.params, record.metrics))
    tables = {"drift": health.drift, "by_period": health.by_period, "by_level": health.by_level}
    artifacts = {f"{name}.csv": to_csv(table) for name, table in tables.items() if len(table)}
    artifacts["report.html"] = render_health_report(
        title, data_name, start_time, health, pd.DataFrame(history)
    )

    run_id = writer.create_run(store, experiment_id, record, None)
    urls = StudyUrls(experiment_id, run_id)
    with writer.end_run_on_error(store, run_id), tempfile.TemporaryDirectory() as run_directory:
        view = add_health_view(store, experiment, history_key, display_name)
        links = urls.format_health_links(view, model.name, model.version)
        summary = markdown.format_run_description(
            f"{health.status}: {health.message}", [], health.skipped
        )
        description = writer.truncate_text(f"{links}\n\n{summary}")
        store.client.set_tag(run_id, writer.DESCRIPTION_TAG, description)
        monitoring_runs.log_model_input(store, run_id, model)
        writer.write_run_record(Path(run_directory), record, artifacts)
        writer.log_run_directory(store, experiment_id, Path(run_directory), None, run_id)
    url = f"{get_ui_address(store)}/{urls.get_run_url(run_id, '/artifacts/report.html')}"
    return replace(health, run_id=run_id, url=url)


def _build_history_row(
    start_time: float, tags: dict[str, str], params: dict[str, str], metrics: dict[str, float]
) -> dict[str, object]:
    """Return one monitoring run's row in the report's history table."""
    return {
        "run_number": int(metrics.get(_RUN_NUMBER_METRIC, 0)),
        "start_time": start_time,
        "version": tags.get(monitoring_runs.VERSION_TAG, ""),
        "data": params.get("data", ""),
        "status": tags.get(monitoring_runs.STATUS_TAG, ""),
        "error_ratio": metrics.get("error_ratio"),
        "rows": int(metrics.get("rows", 0)),
        "columns_drifted": int(metrics.get("columns_drifted", 0)),
    }
