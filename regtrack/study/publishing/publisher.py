"""Logging a study's results as they arrive, or saving them to disk if the store fails."""

import os
import shlex
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import pandas as pd

from ...data.io import loading
from ...errors import RegtrackError, SettingError, StudyOutcomeWarning
from ...evaluation.results import FAILED, FINISHED
from ...explanation.explanation import Explanation
from ...persistence.datasets import describe_study_datasets
from ...persistence.load import upload_directory
from ...report.plots import worker
from ...signals import raise_on_sigterm
from ...tracking.plugins.ui_server import get_ui_address
from ...tracking.runs import reader, writer
from ...tracking.runs.active_run import activate_run
from ...tracking.runs.urls import StudyUrls
from ...tracking.runs.views import Template, apply_template
from ...tracking.runs.writer import LoggedRun, RunRecord
from ...tracking.store.environment import quiet_mlflow
from ...tracking.store.store import Store, redact
from ...version import __version__
from ..results import ModelOutcome, StudyResults
from .model_run import ModelRun
from .study_run import write_study_run
from .user_metadata import merge_records

_MAX_CONCURRENT_UPLOADS = 8  # enough to hide a server's latency for the default models
_MIN_MODELS_FOR_WORKERS = 3  # fewer are plotted in less time than a worker takes to start
_MAX_DEFAULT_NAME_LENGTH = 80  # characters, so that a study's name fits MLflow's table
_LOGGED_SETTINGS = ("seed", "weights", "group", "time", "impute", "sample")
_PARAMS_SHARED_WITH_MODELS = ("seed", "rows_dropped", "rows_test", "data_digest")


class Publisher:
    """The MLflow runs of one study. Creating it creates the parent run.

    Attributes
    ----------
    is_stale
        Whether the parent run lacks some of the results.
    status
        The status with which the parent run was last ended.
    store_error
        The message of the store's first failure, after which it is not called again.
    fallback_directory
        Where the results were saved after that failure.
    """

    def __init__(
        self, results: StudyResults, user_record: RunRecord, template: Template, start_time: float
    ) -> None:
        settings = results.settings
        self.results = results
        self.model_runs: dict[str, ModelRun] = {}
        self.is_stale = True
        self.status = FINISHED
        self.store_error = ""
        self.fallback_directory: Path | None = None
        self._core_count = settings.executor.core_count
        self._explanations: dict[str, tuple[Explanation, dict[str, bytes]]] = {}
        self._write_lock = threading.Lock()
        self._user_params = user_record.params
        self._record = merge_records(_build_study_record(results, start_time), user_record)
        self.store = Store(settings.tracking_uri, create=True)
        with self.store.translate_errors("cannot start a run"):
            experiment = self.store.get_experiment(settings.experiment)
            self.experiment_id: str = experiment.experiment_id
            parent_run_id = self._find_enclosing_run_id()
            self.run_id = writer.create_run(
                self.store, self.experiment_id, self._record, parent_run_id
            )
            with writer.end_run_on_error(self.store, self.run_id):
                apply_template(self.store, experiment, template, self._record, self.run_id)
        self._stored_settings = _resolve_settings(results) | {
            "data": loading.get_absolute_path(settings.data),
            "test": loading.get_absolute_path(settings.test),
            "read": dict(settings.read or {}),
            "columns": results.study.table.source.column_names,
            "experiment": experiment.name,
            "params": user_record.params,
        }

    def _find_enclosing_run_id(self) -> str | None:
        """Return the id of the user's active run, if it is in the study's experiment."""
        active_run = self.store.get_active_run()
        if active_run and active_run.info.experiment_id == self.experiment_id:
            return active_run.info.run_id
        return None

    @contextmanager
    def finish_on_exit(self) -> Iterator[None]:
        """End the parent run when the block exits, with a status that reflects any exception."""
        with raise_on_sigterm():
            try:
                yield
                if self.is_stale:
                    self.finish()
            except BaseException as error:
                is_clean_exit = isinstance(error, SystemExit) and not error.code
                self.finish(FINISHED if is_clean_exit else writer.get_status_after(error))
                raise

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make the parent run MLflow's active run inside the block, and end it on exit."""
        self.status = FAILED if self.store_error else FINISHED
        with (
            activate_run(self.store, self.experiment_id, self.run_id, lambda: self.status),
            self.finish_on_exit(),
        ):
            yield

    @contextmanager
    def log_in_background(
        self, model_count: int, user_record: RunRecord
    ) -> Iterator[Callable[[ModelOutcome], None]]:
        """Yield a function that logs a model in another thread. Wait for all of them on exit."""
        futures: list[Future[None]] = []
        thread_pool = ThreadPoolExecutor(_MAX_CONCURRENT_UPLOADS)

        def submit(outcome: ModelOutcome) -> None:
            model_run = self._add_model_run(outcome, user_record)
            futures.append(thread_pool.submit(self._publish_model_run, model_run))

        plot_core_count = self._core_count if model_count >= _MIN_MODELS_FOR_WORKERS else 1
        with (
            quiet_mlflow,
            worker.use_workers(plot_core_count),
            thread_pool,
            self.store.client.cancel_retries_on_interrupt(),
        ):
            yield submit
            for future in futures:
                future.result()

    def _add_model_run(self, outcome: ModelOutcome, user_record: RunRecord) -> ModelRun:
        name = outcome.result.name
        outcome.result = replace(outcome.result, error=redact(outcome.result.error, self.store.uri))
        shared_params = {key: self._record.params[key] for key in _PARAMS_SHARED_WITH_MODELS}
        record = replace(
            self._record,
            params=self._user_params | shared_params,
            metrics={},
            tags=self._record.tags | {writer.STUDY_TAG: self._record.name},
        )
        if name != self.results.baseline_name:
            record = merge_records(record, user_record)
        self.model_runs[name] = ModelRun(outcome, record)
        self.is_stale = True
        return self.model_runs[name]

    def _publish_model_run(self, model_run: ModelRun) -> None:
        model_run.draw(self._core_count)
        model_run.logged_run = self._log_run(
            lambda directory: model_run.write(directory, self.store), parent_run_id=self.run_id
        )
        if model_run.files is None:  # the disk failed
            model_run.copy_model()

    def _log_run(
        self,
        write_files: Callable[[Path], None],
        *,
        parent_run_id: str | None = None,
        run_id: str | None = None,
    ) -> LoggedRun | None:
        """Write a run's directory and log it. Return None if the store has failed."""
        try:
            with (
                self.store.translate_errors("failed during the study"),
                tempfile.TemporaryDirectory() as directory,
            ):
                write_files(Path(directory))
                # SQLite allows one writer at a time.
                with nullcontext() if self.store.is_remote else self._write_lock:
                    if not self.store_error:
                        return writer.log_run_directory(
                            self.store, self.experiment_id, Path(directory), parent_run_id, run_id
                        )
        except RegtrackError as error:
            self.store_error = self.store_error or str(error)
        return None

    def explain_leaders(self) -> None:
        """Explain the best and the simplest model, and render their plots."""
        self.results.explain_leaders()
        self.draw_explanations()

    def draw_explanations(self) -> None:
        """Render the plots of each explanation that has none yet."""
        for name, explanation in self.results.explanations.items():
            if not isinstance(explanation, Explanation) or name in self._explanations:
                continue
            images = {}
            with suppress(Exception):  # the logged tables hold the same values
                images = worker.draw_plots(self._core_count, name, explanation.build_plots())
            self._explanations[name] = (explanation, images)
            self.is_stale = True

    def annotate(self, user_record: RunRecord) -> None:
        """Add the params, metrics and tags of `user_record` to the parent run."""
        if conflicts := user_record.params.keys() & self._record.params.keys():
            raise SettingError(
                f"The param {min(conflicts)!r} is logged already, and MLflow cannot change one."
            )
        self._record = merge_records(self._record, user_record)
        self.is_stale = True

    def finish(self, status: str = FINISHED) -> None:
        """Update the parent run and end it. If the store has failed, save the results to disk."""
        if not self.store_error:
            self._log_run(
                lambda directory: self._write_study_run(directory, status, self.leaderboard),
                run_id=self.run_id,
            )
        self.is_stale = False
        self.status = FAILED if self.store_error else status
        if self.store_error:
            with suppress(Exception), quiet_mlflow:  # the store may be unreachable
                self.store.client.set_terminated(self.run_id, FAILED)
            self.fallback_directory = self._save_to_fallback_directory()
            warnings.warn(self.location_message, StudyOutcomeWarning, stacklevel=2)

    def _save_to_fallback_directory(self) -> Path | None:
        milliseconds = time.time_ns() // 10**6
        name = f"{self.run_id[:8]}-{milliseconds}"
        for get_parent_directory in (Path.cwd, tempfile.gettempdir):
            with suppress(OSError):
                return self.save(Path(get_parent_directory(), "regtrack-unlogged", name))
        return None

    def save(self, output_directory: str | os.PathLike[str]) -> Path:
        """Write all the runs to `output_directory`, which must be new or empty."""
        directory = Path(output_directory).absolute()
        if directory.exists() and any(directory.iterdir()):
            raise SettingError(f"{directory} is not empty. Choose a new directory.")
        with quiet_mlflow:
            for index, model_run in enumerate(self.model_runs.values()):
                model_run.write(directory / "models" / f"{index:04}", self.store)
            # This leaderboard has no run ids: they are assigned when the directory is uploaded.
            self._write_study_run(directory, FINISHED, self.results.ranking.leaderboard)
        return directory

    def upload(self, tracking_uri: str | None) -> None:
        """Log the study as new runs in `tracking_uri`, by default the current store."""
        with tempfile.TemporaryDirectory() as directory:
            self.store, self.experiment_id, self.run_id, logged_runs = upload_directory(
                self.save(directory), tracking_uri or self.store.uri
            )
        for model_run, logged_run in zip(self.model_runs.values(), logged_runs, strict=True):
            model_run.logged_run = logged_run
        self.store_error = ""
        self.fallback_directory = None

    def _write_study_run(self, directory: Path, status: str, leaderboard: pd.DataFrame) -> None:
        write_study_run(
            directory,
            record=replace(self._record, status=status),
            results=self.results,
            leaderboard=leaderboard,
            plots={name: model_run.plots or {} for name, model_run in self.model_runs.items()},
            explanations=self._explanations,
            stored_settings={"run_id": self.run_id, **self._stored_settings},
        )

    @property
    def leaderboard(self) -> pd.DataFrame:
        """The leaderboard, with each model's `run_id` and `model_uri`."""
        leaderboard = self.results.ranking.leaderboard
        logged_runs = [self.model_runs[name].logged_run for name in leaderboard.index]
        return leaderboard.assign(
            run_id=[run.run_id if run else None for run in logged_runs],
            model_uri=[run.model_uri if run else None for run in logged_runs],
        )

    @property
    def url(self) -> str:
        """The URL of the study's page."""
        return (
            get_ui_address(self.store) + StudyUrls(self.experiment_id, self.run_id).study_page_url
        )

    @property
    def location_message(self) -> str:
        """How to open the study in the UI or, if the store failed, how to log it later."""
        if not self.store_error:
            if self.store.is_remote:
                return f"Compare the runs at {self.url}"
            return f"Compare the runs with: {self.store.format_command('ui')}"
        opening = f"{self.store_error}\nThe fitted models and the leaderboard are safe"
        if self.fallback_directory is None:
            return f"{opening}, in memory only. Call run.upload() or run.save(folder)."
        command = self.store.format_command(f"upload {shlex.quote(str(self.fallback_directory))}")
        return f"{opening}. Log them later with run.upload(), or: {command}"


def _resolve_settings(results: StudyResults) -> dict[str, object]:
    """Return the resolved settings and the row counts. The keys are stored in `study.json`."""
    settings = results.settings
    study = results.study
    return {
        "formula": settings.formula,
        "response": study.response,
        "cv": study.table.fold_count,
        **{name: getattr(settings, name) for name in _LOGGED_SETTINGS},
        "metric": study.metric.name,
        "family": str(study.family),
        "test_size": settings.test_size if settings.test is None else None,
        "screen": study.table.screen and asdict(study.table.screen),
        "rows_used": study.train.row_count,
        "rows_test": study.test.row_count,
        "rows_dropped": study.dropped.row_count,
        "data_digest": results.fingerprint.digest,
    }


def _build_study_record(results: StudyResults, start_time: float) -> RunRecord:
    settings = results.settings
    data_path = loading.get_absolute_path(settings.data)
    test_path = data_path if settings.test is None else loading.get_absolute_path(settings.test)
    datasets = describe_study_datasets(results.fingerprint, data_path, test_path)
    default_name = f"{datasets[0].name}: {settings.formula}"[:_MAX_DEFAULT_NAME_LENGTH]
    params = {key: value for key, value in _resolve_settings(results).items() if value is not None}
    tags = {
        writer.ROLE_TAG: "study",
        writer.ROW_DIGEST_TAG: results.row_tag,
        "regtrack.version": __version__,
    }
    return RunRecord(
        name=str(settings.name or default_name),
        status="RUNNING",
        start_time=start_time,
        params=writer.to_mlflow_strings(params),
        tags=tags | reader.build_metric_tags(results.study.metric),
        datasets=datasets,
        provenance_tags=writer.get_provenance_tags(),
    )
