"""The files of a study's parent run: the verdict, the report, the split and the settings."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from ...data.table.table import DROPPED, TEST
from ...evaluation.ranking import Ranking
from ...evaluation.results import merge_checks
from ...explanation.explanation import Explanation
from ...models.base.report import Check
from ...overlap.fingerprint import ROWS_FILE
from ...plot_specs import CategoryPlot
from ...report import markdown
from ...report.csv_export import to_csv
from ...report.html import PngImages, StudyReport
from ...report.plots import worker
from ...scoring.serialization import make_document
from ...tracking.runs import reader
from ...tracking.runs.writer import (
    DESCRIPTION_TAG,
    RunRecord,
    sanitize_model_name,
    write_run_record,
)
from ..results import StudyResults

_MAX_SPLIT_CSV_ROWS = 100_000  # a judgement; above it, the split is stored only in `rows.npz`
_MAX_DIRECTORY_NAME_LENGTH = 50  # of an explanation, to stay within limits on path length

type _Artifacts = dict[str, bytes | str]


def write_study_run(
    directory: Path,
    *,
    record: RunRecord,
    results: StudyResults,
    leaderboard: pd.DataFrame,
    plots: Mapping[str, PngImages],
    explanations: Mapping[str, tuple[Explanation, PngImages]],
    stored_settings: dict[str, object],
) -> None:
    """Write the study's record and artifacts to `directory`."""
    ranking = replace(results.ranking, leaderboard=leaderboard)
    checks = results.checks
    core_count = results.settings.executor.core_count
    images = worker.draw_plots(core_count, "", _build_difference_plots(ranking))
    dataset = record.datasets[0]
    report = StudyReport(
        title=record.name,
        data_name=dataset.name if dataset.path else "A frame",
        start_time=record.start_time,
        run_id=str(stored_settings["run_id"]),
        settings=record.params,
        ranking=ranking,
        results={result.name: result for result in results.model_results},
        baseline_name=results.baseline_name,
        plots=plots,
        explanations=explanations,
        difference_plot=images.get("differences"),
        checks=checks,
        notes=results.notes,
        preprocessing=results.study.preprocessing.to_frame(),
    )
    artifacts: _Artifacts = {
        "report.html": report.render_html(),
        "leaderboard.csv": to_csv(leaderboard),
        "checks.csv": to_csv(pd.DataFrame(checks, columns=Check._fields)),
        "study.json": json.dumps(make_document("study", stored_settings), indent=1, default=str),
        ROWS_FILE: results.fingerprint.to_bytes(),
        **_build_split_artifacts(pd.Series(results.fingerprint.split_ids).rename_axis("position")),
        **_build_explanation_artifacts(explanations),
    }
    if report.preprocessing is not None:
        artifacts["preparation.csv"] = to_csv(report.preprocessing)
    failure_notes = [f"{name} failed: {error}" for name, error in results.failed.items()]
    tags = {
        DESCRIPTION_TAG: markdown.format_run_description(
            ranking.verdict, merge_checks(checks), failure_notes + results.notes, leaderboard
        ),
        reader.VERDICT_TAG: ranking.verdict,
        reader.BEST_TAG: ranking.best or "",
        reader.CHECKS_TAG: ", ".join(dict.fromkeys(check.code for check in checks)),
    }
    write_run_record(directory, replace(record, tags=record.tags | tags), artifacts)


def _build_split_artifacts(split_ids: pd.Series) -> _Artifacts:
    if len(split_ids) > _MAX_SPLIT_CSV_ROWS:
        return {}
    set_names = split_ids.clip(upper=0).map({0: "train", TEST: "test", DROPPED: "dropped"})
    folds = split_ids.where(split_ids >= 0).astype("Int64")
    return {"split/split.csv": to_csv(pd.DataFrame({"set": set_names, "fold": folds}))}


def _build_explanation_artifacts(
    explanations: Mapping[str, tuple[Explanation, PngImages]],
) -> _Artifacts:
    artifacts: _Artifacts = {}
    for model_name, (explanation, images) in explanations.items():
        directory = f"explanations/{sanitize_model_name(model_name)[:_MAX_DIRECTORY_NAME_LENGTH]}"
        while f"{directory}/importance.csv" in artifacts:  # two names were sanitized to one
            directory += "_"
        for name, table in explanation.tables().items():
            artifacts[f"{directory}/{name}.csv"] = to_csv(table)
        for name, image in images.items():
            artifacts[f"{directory}/{name}.png"] = image
    return artifacts


def _build_difference_plots(ranking: Ranking) -> dict[str, CategoryPlot]:
    plot_columns = {"diff": "value", "diff_low": "low", "diff_high": "high", "tied": "faint"}
    table = ranking.leaderboard.dropna(subset="diff")[list(plot_columns)]
    if len(table) < 2:
        return {}
    label = ranking.metric.label
    direction = "below" if ranking.metric.higher_is_better else "above"
    plot = CategoryPlot(
        title=f"Cross-validated {label} {direction} the best model's, with 95% intervals",
        axis_label=f"Difference in {label} (grey: not significantly worse than the best)",
        table=table.rename(columns=plot_columns),
    )
    return {"differences": plot}
