"""HTML for a study's report, for the pages added to the MLflow server, and for notebooks."""

import base64
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import pandas as pd

from ..evaluation.ranking import Ranking
from ..evaluation.results import ModelResult, merge_checks
from ..explanation.explanation import Explanation
from ..models.base.report import Check
from . import summary
from .markdown import format_cell, format_main_columns

# Rows shown of each table. A judgement, which bounds the size of a page.
_MAX_TABLE_ROWS = 120
PngImages = Mapping[str, bytes]


@dataclass(frozen=True, kw_only=True)
class StudyReport:
    """The content of a study's `report.html`."""

    title: str
    data_name: str  # the name of the data source
    start_time: float  # seconds since the epoch
    run_id: str
    settings: Mapping[str, str]  # the params of the study's run
    ranking: Ranking
    results: Mapping[str, ModelResult]  # by model name
    baseline_name: str | None  # the name of the baseline model
    plots: Mapping[str, PngImages]  # by model name
    explanations: Mapping[str, tuple[Explanation, PngImages]]  # by model name
    difference_plot: bytes | None  # a PNG of each model's difference from the best
    checks: Sequence[Check]
    notes: Sequence[str]
    preprocessing: pd.DataFrame | None  # the steps of automatic preprocessing

    def render_html(self) -> str:
        """Return the report as a self-contained HTML page."""
        best = self.results.get(self.ranking.best or "")
        baseline = self.results.get(self.baseline_name or "")
        accuracy = None
        if best:
            accuracy = summary.describe_accuracy(best, baseline, self.settings["response"])
        return render_template(
            "report.html",
            title=self.title,
            data_name=self.data_name,
            start_time=self.start_time,
            run_id=self.run_id,
            settings=self.settings,
            ranking=self.ranking,
            results=self.results,
            plots=self.plots,
            explanations=self.explanations,
            difference_plot=self.difference_plot,
            notes=self.notes,
            preprocessing=self.preprocessing,
            accuracy=accuracy,
            check_groups=summary.group_checks(self.checks, self.ranking.best),
            ranking_method=summary.describe_ranking(self.ranking, self.results, self.settings),
        )


def _to_data_uri(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _format_timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))


@cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, "templates")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["figure"] = format_cell
    environment.filters["to_data_uri"] = _to_data_uri
    environment.filters["date"] = _format_timestamp
    environment.globals["format_main_columns"] = format_main_columns
    environment.globals["max_table_rows"] = _MAX_TABLE_ROWS
    return environment


def render_template(template_name: str, **context: object) -> str:
    """Render a template of this package with the variables in `context`, which are escaped."""
    return _get_environment().get_template(template_name).render(context)


def render_notebook(ranking: Ranking, checks: Sequence[Check], footer: str) -> str:
    """Return the HTML fragment that represents a study in a notebook."""
    return render_template(
        "notebook.html", ranking=ranking, checks=merge_checks(checks), footer=footer
    )


def render_study_index(studies: Sequence[Mapping[str, Any]], max_studies: int) -> str:
    """Return the page that lists `studies`, which are the newest `max_studies` at most."""
    return render_template(
        "studies.html", title="Studies", studies=studies, max_studies=max_studies
    )


def render_study_page(
    *,
    study: Mapping[str, Any],
    ranking: Ranking,
    model_urls: Mapping[str, str],
    navigation_urls: Mapping[str, str],
    storage_key: str,
    view_state: Mapping[str, Any],
) -> str:
    """Return a study's leaderboard page.

    Parameters
    ----------
    study : mapping
        The study's `name`, `start_time`, `status`, `checks` and `report_url`.
    ranking : Ranking
        The ranking of its models.
    model_urls, navigation_urls : mapping of str to str
        Links into the MLflow UI, by model name and by label.
    storage_key : str
        The key in browser storage from which MLflow's runs table reads its layout.
    view_state : mapping
        The layout to store under `storage_key` when a navigation link is followed.
    """
    return render_template(
        "study.html",
        title=study["name"],
        study=study,
        ranking=ranking,
        model_urls=model_urls,
        navigation_urls=navigation_urls,
        storage_key=storage_key,
        view_state=view_state,
    )
