"""The tags and the description that a promotion writes on a model version."""

import json
import time
from collections.abc import Sequence
from dataclasses import asdict

from ..evaluation.ranking import get_metric_column_names
from ..evaluation.results import ModelResult
from ..report.markdown import escape_markdown, format_cell
from ..tracking.runs.reader import StoredModel
from ..tracking.runs.urls import StudyUrls
from ..tracking.store.store import Store
from .candidates import Challenger
from .gate import Decision

# The metrics that a description lists after the ranking metric.
_DESCRIBED_METRICS = (
    "test_rmse",
    "test_mae",
    "test_r2",
    "test_coverage",
    "train_r2",
    "train_adj_r2",
)
# Characters of the formula in a description. A judgement, which leaves room for the inputs.
_MAX_FORMULA_LENGTH = 500


def format_current_time() -> str:
    """Return the current UTC time in ISO 8601 format."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def build_tags(challenger: Challenger, decision: Decision, force: bool) -> dict[str, str]:
    """Return a version's tags. There are few, because MLflow's list of versions shows them all."""
    result = challenger.model.result
    tags = {"model": result.name}
    if decision.refit:
        tags["refit"] = "true"
        tags["twin"] = f"models:/{challenger.model.model_id}"
        tags["twin_run"] = challenger.model.run_id
    for key in (f"cv_{result.metric.name}", f"test_{result.metric.name}"):
        if key in result.metrics:
            tags[key] = repr(result.metrics[key])
    evidence = {
        "promoted_at": format_current_time(),
        "replaced": decision.replaced,
        "data_digest": result.params["data_digest"],
        "checks": list(challenger.check_codes),
        "comparison": asdict(decision.comparison) if decision.comparison else None,
    }
    tags["forced"] = str(force).lower()
    tags["evidence"] = json.dumps(evidence)
    return tags


def format_holdout_link(store: Store, holdout_model: StoredModel) -> str:
    """Return a Markdown sentence that links a refit to the run of `holdout_model`."""
    experiment_id = store.client.get_run(holdout_model.run_id).info.experiment_id
    url = StudyUrls(experiment_id, holdout_model.study_id).get_run_url(holdout_model.run_id)
    return f"The metrics are those of [its held-out model]({url})."


def format_description(summary: str, result: ModelResult, input_names: Sequence[str]) -> str:
    """Return a version's description in Markdown. It remains after the run is deleted."""
    metric_keys = dict.fromkeys([*get_metric_column_names(result.metric.name), *_DESCRIBED_METRICS])
    formatted_metrics = [
        f"{key} {format_cell(result.metrics[key])}" for key in metric_keys if key in result.metrics
    ]
    paragraphs = [
        summary,
        f"Metrics: {'; '.join(formatted_metrics)}.",
        f"Formula: {result.params['formula'][:_MAX_FORMULA_LENGTH]}",
        f"Inputs ({len(input_names)}): {', '.join(input_names) or 'none'}.",
    ]
    return "\n\n".join(map(escape_markdown, paragraphs))
