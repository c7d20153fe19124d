"""One model's run as a directory: its plots, tables, saved model and record."""

import copy
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...errors import format_exception
from ...evaluation.cross_validation import CrossValidatedFit
from ...evaluation.results import FAILED, FINISHED, ModelResult
from ...persistence.save import save_model
from ...report import markdown
from ...report.csv_export import to_csv
from ...report.plots import worker
from ...tracking.runs import reader, writer
from ...tracking.runs.writer import DESCRIPTION_TAG, MODEL_DIRECTORY, LoggedRun, RunRecord
from ...tracking.store.store import Store, redact
from ..results import ModelOutcome

_MAX_DESCRIPTION_FORMULA_LENGTH = 300  # characters; the whole formula is a param


@dataclass
class ModelRun:
    """One model's run, before and after it is logged.

    Its files are written once, before the model is returned to the user, and kept in memory. A
    later save or upload therefore holds the model that was evaluated, even if the user edits it.
    """

    outcome: ModelOutcome
    base_record: RunRecord  # the user's params, metrics and tags, and those shared with the study
    plots: dict[str, bytes] | None = None
    files: dict[Path, bytes] | None = None
    logged_run: LoggedRun | None = None

    @property
    def result(self) -> ModelResult:
        """The model's metrics, tables and status."""
        return self.outcome.result

    def draw(self, core_count: int) -> None:
        """Render the model's plots. A failure only adds a note."""
        result = self.result
        if result.status != FINISHED:
            return
        try:
            self.plots = worker.draw_plots(core_count, result.name, result.plots)
        except Exception as error:
            note = f"Its plots failed: {format_exception(error)}"
            self.outcome.result = replace(result, notes=(*result.notes, note))

    def write(self, directory: Path, store: Store) -> None:
        """Write the run's files to `directory`."""
        if self.files is not None:
            writer.write_files(directory, self.files)
            return
        if self.outcome.fitted and self.result.status == FINISHED:
            self._write_model(directory / MODEL_DIRECTORY, self.outcome.fitted, store)
        writer.write_run_record(directory, self._build_record(), self._build_artifacts())
        self.files = writer.read_files(directory)

    def copy_model(self) -> None:
        """Keep a private copy of the model, from which unwritten files can be written later."""
        if fitted := self.outcome.fitted:
            with suppress(Exception):  # saving it will then fail too, and report the cause
                self.outcome.fitted = replace(fitted, model=copy.deepcopy(fitted.model))

    def _build_artifacts(self) -> dict[str, bytes | str]:
        artifacts: dict[str, bytes | str] = {}
        for name, image in (self.plots or {}).items():
            artifacts[f"plots/{name}.png"] = image
        for name, table in self.result.tables.items():
            artifacts[f"tables/{name}.csv"] = to_csv(table)
        if self.result.summary:
            artifacts["summary.txt"] = self.result.summary
        return artifacts

    def _build_record(self) -> RunRecord:
        result = self.result
        params = writer.to_mlflow_strings(result.params)
        metrics = {key: float(value) for key, value in result.metrics.items()}
        formula = params["formula"][:_MAX_DESCRIPTION_FORMULA_LENGTH]
        heading = result.error or f"{result.type_name}: {formula}"
        description = markdown.format_run_description(heading, result.checks, result.notes)
        tags = reader.build_result_tags(result) | {DESCRIPTION_TAG: description}
        return replace(
            self.base_record,
            name=result.name,
            status=result.status,
            start_time=self.outcome.start_time,
            params=self.base_record.params | params,
            metrics=self.base_record.metrics | metrics,
            series=result.series,
            strides=result.strides,
            tags=self.base_record.tags | tags,
        )

    def _write_model(self, directory: Path, fitted: CrossValidatedFit, store: Store) -> None:
        try:
            save_model(directory, fitted.model)
        except OSError:
            raise
        except Exception as error:  # fail this model, and not the study
            shutil.rmtree(directory, ignore_errors=True)
            message = redact(f"The model cannot be saved. {format_exception(error)}", store.uri)
            self.outcome.result = replace(self.result, status=FAILED, error=message)
