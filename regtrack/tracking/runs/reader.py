"""Reading studies, models and artifacts from a store, and the tags that describe a result."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlflow.entities import Run

from ...errors import TrackingError, suggest_name
from ...evaluation.inference import FoldLosses
from ...evaluation.metrics import DEVIANCE, METRICS, RMSE, Metric, make_deviance_metric
from ...evaluation.results import Check, ModelResult
from ...solvers.families import parse_family
from ..store.store import Store, iter_search_results
from .writer import MODEL_DIRECTORY, PARENT_RUN_TAG, ROLE_TAG, ROW_DIGEST_TAG, sanitize_model_name

BEST_TAG = "regtrack.best"
CHECKS_TAG = "regtrack.checks"
COMPLEXITY_TAG = "regtrack.complexity"
ERROR_TAG = "regtrack.error"
FOLDS_TAG = "regtrack.folds"
HOLDOUT_RUN_TAG = "regtrack.twin"  # on a refit's run: the run ID of its held-out model
METRIC_TAG = "regtrack.metric"
MODEL_NAME_TAG = "regtrack.model"
VERDICT_TAG = "regtrack.verdict"
# Metrics that are logged step by step. Their last value does not belong on a leaderboard.
_SERIES_METRICS = ("step_aic", "learning_curve")


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    """A model's result and identifiers, as read from its run."""

    result: ModelResult
    run_id: str
    study_id: str
    model_id: str | None
    row_digest: str  # of the rows that it was evaluated on
    holdout_run_id: str | None = None  # for a refit: the run ID of its held-out model

    @property
    def has_verified_rows(self) -> bool:
        """False if the model was fitted outside the study, on rows that are unknown."""
        return all(check.code != "unverified_rows" for check in self.result.checks)


def build_metric_tags(metric: Metric) -> dict[str, str]:
    """Return the tag that identifies `metric`. RMSE, the only metric of format 1, has none."""
    if metric is RMSE:
        return {}
    # This order is part of the stored format, and `read_metric_tag` depends on it.
    fields = [metric.name, metric.is_root, metric.higher_is_better, metric.fingerprint]
    return {METRIC_TAG: json.dumps(fields)}


def read_metric_tag(tags: Mapping[str, str]) -> Metric:
    """Return the ranking metric that `build_metric_tags` recorded in `tags`."""
    metric = RMSE
    if METRIC_TAG in tags:
        name, is_root, higher_is_better, fingerprint = json.loads(tags[METRIC_TAG])
        metric = Metric(
            name=name, is_root=is_root, higher_is_better=higher_is_better, fingerprint=fingerprint
        )
    if metric.name == DEVIANCE.name:
        return make_deviance_metric(parse_family(metric.fingerprint))
    return METRICS.get(metric.name, metric)


def _format_folds_tag(fold_losses: FoldLosses) -> str:
    # Rounded to 13 significant digits, so that many folds fit within the length limit of a tag.
    losses = [float(f"{loss:.13g}") for loss in fold_losses.loss]
    weights = [float(f"{weight:.13g}") for weight in fold_losses.weight]
    # This order is part of the stored format, and `_read_folds_tag` depends on it.
    fields = [losses, weights, fold_losses.overlap, fold_losses.digest]
    return json.dumps(fields, separators=(",", ":"))


def _read_folds_tag(tags: Mapping[str, str], metric: Metric) -> FoldLosses | None:
    """Return the fold losses in `tags`, or None if the tag is missing or was truncated."""
    if not tags.get(FOLDS_TAG, "").endswith("]"):
        return None
    losses, weights, overlap, digest = json.loads(tags[FOLDS_TAG])
    return FoldLosses(loss=losses, weight=weights, overlap=overlap, digest=digest, metric=metric)


def build_result_tags(result: ModelResult) -> dict[str, str]:
    """Return the tags from which `read_stored_model` rebuilds `result` without a download."""
    tags = {
        ROLE_TAG: "model",
        MODEL_NAME_TAG: result.name,
        COMPLEXITY_TAG: str(result.complexity),
        CHECKS_TAG: ", ".join(check.code for check in result.checks),
        **build_metric_tags(result.metric),
    }
    if result.fold_losses:
        tags[FOLDS_TAG] = _format_folds_tag(result.fold_losses)
    if result.error:
        tags[ERROR_TAG] = result.error
    return tags


def read_stored_model(run: Run) -> StoredModel:
    """Rebuild a model's result from the tags, params and metrics of its run."""
    tags = run.data.tags
    params = run.data.params
    metric = read_metric_tag(tags)
    result = ModelResult(
        name=tags[MODEL_NAME_TAG],
        type_name=params.get("type", params.get("family", "")),  # format 1 logged it as "family"
        status=run.info.status,
        error=tags.get(ERROR_TAG, ""),
        params=dict(params),
        metric=metric,
        fold_losses=_read_folds_tag(tags, metric),
        complexity=float(tags[COMPLEXITY_TAG]),
        metrics={
            key: value for key, value in run.data.metrics.items() if key not in _SERIES_METRICS
        },
        checks=tuple(Check(code, "") for code in tags.get(CHECKS_TAG, "").split(", ") if code),
    )
    outputs = run.outputs.model_outputs if run.outputs else []
    return StoredModel(
        result=result,
        run_id=run.info.run_id,
        study_id=tags[PARENT_RUN_TAG],
        model_id=outputs[0].model_id if outputs else None,
        row_digest=tags[ROW_DIGEST_TAG],
        holdout_run_id=tags.get(HOLDOUT_RUN_TAG),
    )


def is_model_run(run: Run) -> bool:
    """Return whether `run` records one of a study's models, or a refit of one."""
    return run.data.tags.get(ROLE_TAG) in ("model", "refit")


def find_refit(store: Store, study: Run, holdout_model: StoredModel) -> StoredModel | None:
    """Return the finished refit of `holdout_model`, if there is one."""
    query = (
        f"tags.`{HOLDOUT_RUN_TAG}` = '{holdout_model.run_id}' and attributes.status = 'FINISHED'"
    )
    runs = store.client.search_runs([study.info.experiment_id], query, max_results=1)
    return read_stored_model(runs[0]) if runs else None


def get_run(store: Store, run_id: str) -> Run:
    """Return the run, or raise TrackingError if it is missing or was not created by regtrack."""
    run = store.find_run(run_id)
    if run is None:
        raise TrackingError(f"There is no run {run_id!r} in {store.redacted_uri}.")
    if ROLE_TAG not in run.data.tags:
        raise TrackingError(f"Run {run_id} was not created by regtrack.")
    return run


def list_models(store: Store, run: Run) -> list[StoredModel]:
    """Return the models of a study's run in order of start time, or the model of a model's run."""
    if is_model_run(run):
        return [read_stored_model(run)]
    query = f"tags.`{PARENT_RUN_TAG}` = '{run.info.run_id}' and tags.`{ROLE_TAG}` = 'model'"
    model_runs = iter_search_results(
        store.client.search_runs, [run.info.experiment_id], query, order_by=["start_time"]
    )
    return [read_stored_model(model_run) for model_run in model_runs]


def resolve_model_uri(store: Store, uri: str) -> str:
    """Convert `runs:/ID/NAME` of a regtrack run to a `models:/` URI. Return other URIs unchanged.

    If ID is a model's run, NAME may also be `model` or be omitted.
    """
    match = re.fullmatch(r"runs:/+(\w+)/?(.*?)/?", uri)
    if not match:
        return uri
    run_id, name = match.groups()
    run = store.find_run(run_id)
    if run is None or ROLE_TAG not in run.data.tags:
        return uri
    models = {model.result.name: model for model in list_models(store, run)}
    model_by_name = {sanitize_model_name(key): model for key, model in models.items()} | models
    if is_model_run(run):
        model_by_name |= dict.fromkeys(("", MODEL_DIRECTORY), read_stored_model(run))
    if name not in model_by_name:
        if not is_model_run(run) and run.outputs and run.outputs.model_outputs:
            return uri  # the user has logged models on the study's run
        raise TrackingError(
            f"{uri} does not name a model of that run. Use runs:/{run_id}/NAME. "
            f"{suggest_name(name, models)}"
        )
    model = model_by_name[name]
    if model.model_id is None:
        raise TrackingError(f"{uri} has no model: the status of its run is {model.result.status}.")
    return f"models:/{model.model_id}"


def download_model(store: Store, uri: str, output_directory: str) -> Path:
    """Download the model at `uri` into `output_directory`, and return the model's directory."""
    with store.translate_errors(f"cannot supply {uri}"):
        return store.download(resolve_model_uri(store, uri), output_directory)


def search_studies(store: Store, experiment_ids: Sequence[str]) -> Iterator[Run]:
    """Return an iterator over the study runs in `experiment_ids`, newest first."""
    query = f"tags.`{ROLE_TAG}` = 'study'"
    return iter_search_results(store.client.search_runs, list(experiment_ids), query)


@contextmanager
def download_temporarily(store: Store, uri: str) -> Iterator[Path]:
    """Yield the local path of the artifact at `uri`, and delete the download on exit."""
    with tempfile.TemporaryDirectory() as directory:
        yield store.download(uri, directory)
