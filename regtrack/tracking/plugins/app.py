"""regtrack's pages in the MLflow server, registered through the `mlflow.app` entry point.

MLflow's runs table loses a saved view on back navigation and on reload, so `regtrack ui` serves a
study's leaderboard from here.
"""

import os
from http import HTTPStatus
from itertools import islice
from typing import Any

import flask
from mlflow.entities import Run
lazy from mlflow.server import BACKEND_STORE_URI_ENV_VAR, app
lazy from mlflow.server.fastapi_app import create_fastapi_app
lazy from mlflow.server.handlers import STATIC_PREFIX_ENV_VAR

from ...errors import TrackingError
from ...evaluation.ranking import rank_models
from ...report import html
from ..runs import reader
from ..runs.urls import StudyUrls
from ..runs.views import build_study_view_state, read_template
from ..runs.writer import ROLE_TAG
from ..store.store import Store, iter_search_results

# Studies on the index page. A judgement, which keeps the page fast in a large store.
_MAX_LISTED_STUDIES = 200
# A report is an uploaded file and so untrusted: it may run no script and make no request.
_REPORT_SECURITY_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def create_app() -> Any:
    """Add regtrack's routes to MLflow's Flask application, and return it as an ASGI application."""
    # `mlflow server` passes its options to the workers in these environment variables.
    store = Store(os.environ[BACKEND_STORE_URI_ENV_VAR])
    # Every page with links is directly under the prefix, so the links can be relative.
    prefix = os.environ.get(STATIC_PREFIX_ENV_VAR, "").rstrip("/")

    @app.before_request
    def serve_study_page() -> str | None:
        if flask.request.path != f"{prefix}/":
            return None
        study_id = flask.request.args.get("study")
        return _render_study_page(store, _get_study_or_404(store, study_id)) if study_id else None

    @app.get(f"{prefix}/regtrack")
    def serve_study_index() -> str:
        experiments = iter_search_results(store.client.search_experiments)
        name_by_id = {experiment.experiment_id: experiment.name for experiment in experiments}
        runs = islice(reader.search_studies(store, list(name_by_id)), _MAX_LISTED_STUDIES)
        studies = [
            _summarize_study(run) | {"experiment": name_by_id[run.info.experiment_id]}
            for run in runs
        ]
        return html.render_study_index(studies, _MAX_LISTED_STUDIES)

    @app.get(f"{prefix}/regtrack/<run_id>/report")
    def serve_report(run_id: str) -> flask.Response:
        # MLflow's endpoint can also read the artifacts that the server proxies.
        query = {"run_uuid": _get_study_or_404(store, run_id).info.run_id, "path": "report.html"}
        with app.test_request_context(f"{prefix}/get-artifact", query_string=query):
            response = app.make_response(app.dispatch_request())
        if response.status_code != HTTPStatus.OK:
            flask.abort(HTTPStatus.NOT_FOUND, "The study has no report yet.")
        response.content_type = "text/html; charset=utf-8"
        response.headers["Content-Disposition"] = "inline"
        response.headers["Content-Security-Policy"] = _REPORT_SECURITY_POLICY
        return response

    return create_fastapi_app(app)


def _get_study_or_404(store: Store, run_id: str) -> Run:
    try:
        run = reader.get_run(store, run_id)
    except TrackingError:
        flask.abort(HTTPStatus.NOT_FOUND, "There is no such study in this store.")
    if run.data.tags[ROLE_TAG] != "study":
        flask.abort(HTTPStatus.NOT_FOUND, "This run is not a study.")
    return run


def _summarize_study(run: Run) -> dict[str, Any]:
    """Return the fields that the page templates show for a study's run."""
    tags = run.data.tags
    verdict = tags.get(reader.VERDICT_TAG)
    if not verdict and tags.get(reader.BEST_TAG):
        verdict = f"{tags[reader.BEST_TAG]} is best."
    urls = StudyUrls(run.info.experiment_id, run.info.run_id)
    return {
        "name": run.info.run_name,
        "start_time": run.info.start_time / 1000,
        "status": run.info.status,
        "verdict": verdict,
        "checks": tags.get(reader.CHECKS_TAG),
        "study_page_url": f".{urls.study_page_url}",
        "report_url": f"regtrack/{run.info.run_id}/report",
    }


def _render_study_page(store: Store, run: Run) -> str:
    urls = StudyUrls(run.info.experiment_id, run.info.run_id)
    models = reader.list_models(store, run)
    ranking = rank_models([model.result for model in models])
    metric = reader.read_metric_tag(run.data.tags)
    view_state = build_study_view_state(read_template(None), urls.study_id, metric)
    query = {key: str(view_state[key]) for key in ("searchFilter", "orderByKey")}
    query["orderByAsc"] = str(view_state["orderByAsc"]).lower()
    run_ids = {model.result.name: model.run_id for model in models}
    ranked_run_ids = [run_ids[name] for name in ranking.leaderboard.index]
    return html.render_study_page(
        study=_summarize_study(run),
        ranking=ranking,
        model_urls={name: f"./{urls.get_run_url(run_id)}" for name, run_id in run_ids.items()},
        navigation_urls={
            "Table of runs": urls.get_table_url(query),
            "Charts": urls.get_table_url(query | {"compareRunsMode": "CHART"}),
            "Side by side": urls.get_comparison_url(ranked_run_ids),
            "Parent run": urls.get_run_url(urls.study_id),
        },
        # MLflow's table reads its layout from this key in browser storage, which survives a reload.
        storage_key=(
            f'MLflowLocalStorage-1.1-ExperimentPage-["{urls.experiment_id}"]-ReactComponentState'
        ),
        view_state=view_state,
    )
