"""URLs of a study's pages in the MLflow UI."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote, urlencode

# Without this query, an experiment opens on its GenAI overview.
_WORKFLOW_QUERY = {"workflowType": "machine_learning"}


class StudyUrls(NamedTuple):
    """A builder of URLs for one study, relative to the root of the MLflow UI."""

    experiment_id: str
    study_id: str

    @property
    def view_key(self) -> str:
        """The key of the study's saved view."""
        return f"study-{self.study_id}"

    @property
    def study_page_url(self) -> str:
        """A URL that opens regtrack's study page if the server has it, or else the study's run."""
        return f"/?study={self.study_id}{self.get_run_url(self.study_id)}"

    def get_run_url(self, run_id: str, subpath: str = "") -> str:
        """Return the URL of a run's page, or of `subpath` under it."""
        query = urlencode(_WORKFLOW_QUERY)
        return f"#/experiments/{self.experiment_id}/runs/{run_id}{subpath}?{query}"

    def get_table_url(self, query: Mapping[str, str]) -> str:
        """Return the URL of the experiment's runs table, with the parameters in `query`."""
        encoded_query = urlencode({**_WORKFLOW_QUERY, **query}, quote_via=quote)
        return f"#/experiments/{self.experiment_id}/runs?{encoded_query}"

    def get_comparison_url(self, run_ids: Sequence[str]) -> str:
        """Return the URL of the page that compares `run_ids` side by side."""
        query = {"runs": json.dumps(run_ids), "experiments": json.dumps([self.experiment_id])}
        return f"#/compare-runs?{urlencode(query, quote_via=quote)}"

    def prepend_links(self, description: str) -> str:
        """Return `description` after the study's links, as the UI shows only its first lines."""
        return f"{self._format_links(self.view_key, 'Table of runs', {})}\n\n{description}"

    def format_health_links(self, view_key: str, name: str | None, version: str | None) -> str:
        """Return the Markdown links for a monitoring run, whose run ID is `study_id`.

        `name` and `version` identify the monitored model in the registry, if it is registered.
        """
        extra_links = {}
        if name:
            quoted_name = quote(name, safe="")
            extra_links[f"Version {version}"] = f"#/models/{quoted_name}/versions/{version}"
        return self._format_links(view_key, "All monitoring runs", extra_links)

    def _format_links(self, view_key: str, table_label: str, extra_links: Mapping[str, str]) -> str:
        query = {"viewStateShareKey": view_key}
        links = {
            "Report": self.get_run_url(self.study_id, "/artifacts/report.html"),
            table_label: self.get_table_url(query),
            "Charts": self.get_table_url(query | {"compareRunsMode": "CHART"}),
            **extra_links,
        }
        return " · ".join(f"[{label}]({url})" for label, url in links.items())
