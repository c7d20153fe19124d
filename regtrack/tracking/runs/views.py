"""An experiment's description, tags and saved views, from a template directory of JSON files."""

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException

from ...errors import SettingError
from ...evaluation.metrics import RMSE, Metric
from ..store.store import Store, retry_on_conflict
from .monitoring_runs import MONITORED_MODEL_TAG
from .reader import read_metric_tag
from .urls import StudyUrls
from .writer import DESCRIPTION_TAG, PARENT_RUN_TAG, ROLE_TAG, RunRecord

# Saved views that an experiment retains, for its newest studies. A judgement: each view is an
# experiment tag and an item in the UI's menu.
MAX_STUDY_VIEWS = 20
# Characters of a study's or a model's name in the title of its view. Judgements, for that menu.
_MAX_STUDY_NAME_LENGTH = 40
_MAX_MODEL_NAME_LENGTH = 60
_VIEW_TAG_PREFIX = "mlflow.sharedViewState."
_APPLIED_KEYS_TAG = "regtrack.template"  # a JSON list of the template tags already applied
_STUDY_VIEW_FILE = "study_view.json"
_PACKAGE_DIRECTORY = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class Template:
    """The tags to set on an experiment, and the UI state of each study's saved view."""

    tags: dict[str, str]
    study_view: dict[str, Any]


def _find_default_template_directory() -> Path:
    """Return `mlruns_template`, which is inside the package in a wheel and beside it in Git."""
    parents = (_PACKAGE_DIRECTORY, _PACKAGE_DIRECTORY.parent)
    return next(filter(Path.is_dir, (parent / "mlruns_template" for parent in parents)))


def read_template(directory: str | os.PathLike[str] | None) -> Template:
    """Read the template in `directory`, or else in `$REGTRACK_TEMPLATE`, or else the default."""
    default_directory = _find_default_template_directory()
    directory = Path(directory or os.environ.get("REGTRACK_TEMPLATE") or default_directory)
    path = directory / "experiment.json"  # always the file being read, for the error message
    try:
        experiment = _read_json(path)
        tags = {str(key): str(value) for key, value in experiment.get("tags", {}).items()}
        if experiment.get("description"):
            tags[DESCRIPTION_TAG] = experiment["description"]
        for path in sorted(directory.glob("views/*.json")):
            view = _read_json(path)
            tags[_VIEW_TAG_PREFIX + path.stem] = _serialize_view(view["name"], view["state"])
        path = directory / _STUDY_VIEW_FILE
        default_view = _read_json(default_directory / _STUDY_VIEW_FILE)
        overrides = _read_json(path) if path.exists() else {}
        return Template(tags=tags, study_view=default_view | overrides)
    except (OSError, ValueError, KeyError, AttributeError, TypeError) as error:
        raise SettingError(f"The template file {path} cannot be used: {error!r}") from None


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def apply_template(
    store: Store, experiment: Experiment, template: Template, study: RunRecord, study_id: str
) -> None:
    """Set the template's tags on `experiment`, add the study's view and delete the oldest views.

    Each template tag is applied only once, so a user's edit or deletion of it is preserved.
    """
    applied_keys = json.loads(experiment.tags.get(_APPLIED_KEYS_TAG, "[]"))
    new_keys = [key for key in template.tags if key not in applied_keys]
    tags = {key: template.tags[key] for key in new_keys if key not in experiment.tags}
    if new_keys:
        tags[_APPLIED_KEYS_TAG] = json.dumps(applied_keys + new_keys)

    formatted_time = time.strftime("%Y-%m-%d %H:%M", time.localtime(study.start_time))
    view_title = f"{study.name[:_MAX_STUDY_NAME_LENGTH]} ({formatted_time})"
    view_state = build_study_view_state(template, study_id, read_metric_tag(study.tags))
    view_key = StudyUrls(experiment.experiment_id, study_id).view_key
    tags[_VIEW_TAG_PREFIX + view_key] = _serialize_view(view_title, view_state)
    for key, value in tags.items():
        retry_on_conflict(store.client.set_experiment_tag, experiment.experiment_id, key, value)
    _delete_oldest_study_views(store, experiment)


def _delete_oldest_study_views(store: Store, experiment: Experiment) -> None:
    """Enforce the limit on views. `experiment.tags` does not include the view just added."""
    view_tags = [key for key in experiment.tags if key.startswith(f"{_VIEW_TAG_PREFIX}study-")]
    view_tags.sort(key=lambda key: _get_creation_time(experiment.tags[key]), reverse=True)
    for key in view_tags[MAX_STUDY_VIEWS - 1 :]:
        with suppress(MlflowException):  # another study deleted it, or the user lacks permission
            store.client.delete_experiment_tag(experiment.experiment_id, key)


def _get_creation_time(serialized_view: str) -> float:
    with suppress(ValueError, KeyError, TypeError):
        return float(json.loads(serialized_view)["createdAt"])
    return 0.0


def build_study_view_state(template: Template, study_id: str, metric: Metric) -> dict[str, Any]:
    """Return the UI state of the runs table and the charts for one study.

    In a template, `cv_rmse` and `test_rmse` are placeholders for the study's ranking `metric`.
    """
    serialized = json.dumps(template.study_view)
    for prefix in ("cv", "test"):
        serialized = serialized.replace(f"{prefix}_{RMSE.name}", f"{prefix}_{metric.name}")
    state = json.loads(serialized)
    columns = list(dict.fromkeys(state["selectedColumns"]))
    return state | {
        "searchFilter": f"tags.`{PARENT_RUN_TAG}` = '{study_id}' and tags.`{ROLE_TAG}` = 'model'",
        "selectedColumns": columns,
        "columnOrder": columns,
        "orderByAsc": not metric.higher_is_better,
    }


def add_health_view(store: Store, experiment: Experiment, model_key: str, model_name: str) -> str:
    """Return the key of the saved view of a model's monitoring runs, and create it if missing."""
    view_key = f"health-{model_key}"
    view_tag = _VIEW_TAG_PREFIX + view_key
    if view_tag not in experiment.tags:
        state = _read_json(_find_default_template_directory() / "health_view.json")
        state["searchFilter"] = f"tags.`{MONITORED_MODEL_TAG}` = '{model_key}'"
        state["columnOrder"] = state["selectedColumns"]
        view = _serialize_view(f"Health of {model_name[:_MAX_MODEL_NAME_LENGTH]}", state)
        retry_on_conflict(store.client.set_experiment_tag, experiment.experiment_id, view_tag, view)
    return view_key


def _serialize_view(title: str, state: object) -> str:
    """Return a saved view as MLflow's UI stores it in an experiment tag."""
    return json.dumps(
        {"name": title, "createdAt": int(time.time() * 1000), "state": json.dumps(state)}
    )
