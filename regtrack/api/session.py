"""Running a study, and `Run`, the user's view of its results and its MLflow runs."""

import os
import sys
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self, Unpack

import pandas as pd

from .._typing import Estimator, ModelName, PromotionOptions, RunMetadata
from ..errors import SettingError, StudyOutcomeWarning, TrackingError
from ..evaluation.results import Study
from ..explanation.explanation import Explanation
from ..models.base.estimator import Model
from ..models.base.report import Check
from ..parallel import limit_blas_threads
from ..promotion import api as promotion
from ..promotion import holdout
from ..promotion.gate import Decision
from ..report import html, markdown, terminal
from ..study import planning
from ..study.candidates import wrap_estimator
from ..study.family import apply_family
from ..study.notes import describe_dropped_rows
from ..study.publishing.publisher import Publisher
from ..study.publishing.user_metadata import build_user_record
from ..study.results import fit_models, plan_study
from ..study.settings import Settings
from ..tracking.runs.views import read_template
from ..tracking.runs.writer import RunRecord, check_mlflow_key
from ..tracking.store.environment import quiet_mlflow


def run_study(settings: Settings, start_time: float) -> Run:
    """Validate everything and open the store, then fit and log the models."""
    user_record = build_user_record(
        params=settings.params, tags=settings.tags, metrics=settings.metric_values
    )
    for key in settings.metric_functions:
        check_mlflow_key(key, "metric")
    template = read_template(settings.template)
    results, models = plan_study(settings)
    if results.study.dropped.row_count:
        warnings.warn(describe_dropped_rows(results.study), StudyOutcomeWarning, stacklevel=3)
    publisher = Publisher(results, user_record, template, start_time)
    with publisher.finish_on_exit():
        _fit_and_log(publisher, models, build_user_record())
    run = Run(publisher)
    if _is_verbose(settings) and models:
        terminal.print_leaderboard(run.leaderboard, run.verdict, run.checks, run.notes)
        print(run.where)
    return run


def _is_verbose(settings: Settings) -> bool:
    return sys.stderr.isatty() if settings.verbose is None else settings.verbose


def _fit_and_log(publisher: Publisher, models: Mapping[str, Model], user_record: RunRecord) -> None:
    results = publisher.results
    models = results.order_with_baseline(models)
    names = list(models)
    is_visible = _is_verbose(results.settings) and bool(names)
    with terminal.show_progress(len(names), is_visible) as report_progress:

        def report_start(name: str) -> None:
            report_progress(f"Fitting {name}", names.index(name))

        with publisher.log_in_background(len(names), user_record) as submit:
            fit_models(results, models, on_start=report_start, on_end=submit)
            report_progress("Explaining", len(names))
            publisher.explain_leaders()
            report_progress("Logging", len(names))
        publisher.explain_leaders()  # the best model changes if the first could not be saved
        report_progress("Done", len(names))
    for name, error in results.failed.items():
        if name in models:
            warnings.warn(f"Model {name!r} failed: {error}", StudyOutcomeWarning, stacklevel=4)


class Run:
    """A fitted and logged study, as `regtrack.run()` returns it.

    Inside a `with` block, the study's run is MLflow's active run, and its store is MLflow's
    tracking URI. On exit, the report is rebuilt and the previous run and store are restored.
    """

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._results = publisher.results
        self._study: Study = publisher.results.study
        self._open_blocks: list[AbstractContextManager[None]] = []

    @property
    def models(self) -> dict[str, Any]:
        """The fitted estimators by name. Changing one does not change what is logged or saved."""
        return self._results.models

    @property
    def run_id(self) -> str:
        """The id of the study's MLflow run, which is the parent of each model's run."""
        return self._publisher.run_id

    @property
    def experiment_id(self) -> str:
        """The id of the study's MLflow experiment."""
        return self._publisher.experiment_id

    @property
    def url(self) -> str:
        """The URL of the study's page. For a local store, `regtrack ui` serves it."""
        return self._publisher.url

    @property
    def where(self) -> str:
        """A message on how to open the study in the UI, or to log it if the store failed."""
        return self._publisher.location_message

    @property
    def unlogged(self) -> Path | None:
        """The directory that the results were saved to, if the store failed."""
        return self._publisher.fallback_directory

    @property
    def leaderboard(self) -> pd.DataFrame:
        """A row for each model, best first."""
        return self._publisher.leaderboard

    @property
    def best(self) -> str | None:
        """The name of the model with the best cross-validated metric, or None if `cv=0`."""
        return self._results.ranking.best

    @property
    def simplest(self) -> str | None:
        """The simplest model shown to be nearly as good as the best, or else the best itself."""
        return self._results.ranking.simplest

    @property
    def verdict(self) -> str:
        """The conclusion of the ranking, as text."""
        return self._results.ranking.verdict

    @property
    def checks(self) -> list[Check]:
        """The diagnostics that were raised on the data or on a model."""
        return self._results.checks

    @property
    def notes(self) -> list[str]:
        """Facts that qualify the results, such as dropped rows."""
        return self._results.notes

    @property
    def failed(self) -> dict[str, str]:
        """The error message of each model that failed."""
        return self._results.failed

    def fit(
        self,
        name: str,
        estimator: Estimator | ModelName,
        formula: str | None = None,
        **metadata: Unpack[RunMetadata],
    ) -> Any:
        """Fit one more model on the study's rows and folds, and log it.

        Parameters
        ----------
        name
            The model's name in the study.
        estimator
            An unfitted estimator, or a model name such as "lasso". If it does not support the
            study's family, it is fitted as it is, unless the formula has an offset.
        formula
            A formula to use instead of the study's.
        **metadata
            `params`, `metrics` and `tags` for the model's run.

        Returns
        -------
        estimator or None
            The fitted estimator, or None if it failed.
        """
        model = wrap_estimator(name, estimator, self._study.impute, formula)
        family = self._results.settings.distribution
        converted_model = apply_family(model, family)
        if converted_model is not None:
            return self._add_model(name, converted_model, metadata)
        table = self._study.table
        formulas = model.resolve_formulas(
            table.source, self._study.formula_text, table.role_columns
        )
        if formulas[0].offsets:
            raise SettingError(
                f"Model {name!r} cannot fit the {family.name} family, and would add the offset on "
                "the wrong scale. Use a model that has the family's link."
            )
        return self._add_model(name, model, metadata)

    def log(
        self,
        name: str,
        fitted: Estimator,
        formula: str | None = None,
        **metadata: Unpack[RunMetadata],
    ) -> Any:
        """Evaluate and log a model that you have fitted.

        Parameters
        ----------
        name
            The model's name in the study.
        fitted
            A fitted estimator. It is saved in its current state.
        formula
            The formula by which its inputs were encoded.
        **metadata
            `params`, `metrics` and `tags` for the model's run.

        Returns
        -------
        estimator or None
            `fitted`, or None if it failed.
        """
        model = wrap_estimator(name, fitted, self._study.impute, formula, is_fitted=True)
        return self._add_model(name, model, metadata)

    def explain(self, name: str | None = None) -> Explanation:
        """Compute a model's permutation importance and effects, and add them to the report.

        Parameters
        ----------
        name
            The model to explain. None means the best.

        Returns
        -------
        Explanation
            Its `importance`, `effects` and `drivers`.
        """
        name = promotion.choose_model_name(name, self.best, self._results.outcomes, "explain")
        if name not in self._results.fits:
            raise SettingError(f"Model {name!r} failed, so there is nothing to explain.")
        with quiet_mlflow:  # explaining may refit the model, which must not be autologged
            explanation = self._results.explain(name)
        self._publisher.draw_explanations()
        if self._publisher.is_stale and not self._open_blocks:
            self._publisher.finish()
        return replace(explanation, importance=explanation.importance.copy())

    def annotate(self, **metadata: Unpack[RunMetadata]) -> None:
        """Add `params`, `metrics` or `tags` to the study's run."""
        self._publisher.annotate(build_user_record(**metadata))
        if not self._open_blocks:
            self._publisher.finish()

    def promote(
        self,
        name: str,
        model: str | None = None,
        alias: str = "champion",
        **options: Unpack[PromotionOptions],
    ) -> Decision:
        """Register a model and give it an alias, if it passes the promotion gate.

        Parameters
        ----------
        name
            The registered model.
        model
            The name of one of the study's models. None means the best.
        alias
            The alias to move.
        **options
            As for `regtrack.promote`, except that `data` defaults to the study's rows.

        Returns
        -------
        Decision
            The outcome, the version and the evidence.
        """
        publisher = self._publisher
        model = promotion.choose_model_name(model, self.best, publisher.model_runs)
        logged_run = publisher.model_runs[model].logged_run
        if logged_run is None:
            raise TrackingError(f"{model!r} is not in the store. Call run.upload() first.")
        if publisher.is_stale:
            publisher.finish()
        if options.get("data") is None and self._study.test.row_count:
            options["data"] = holdout.get_comparison_rows(self._study.test.table)
        if options.get("metric") is None:
            options["metric"] = self._study.metric.function
        frames = self._study.table.source.frames
        with self._results.settings.executor.activate():
            return promotion.promote_in_store(
                publisher.store, frames, logged_run.run_id, name, alias=alias, **options
            )

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the study to the new directory `folder`, which `regtrack upload` can log."""
        return self._publisher.save(folder)

    def upload(self, tracking_uri: str | None = None) -> None:
        """Log the study again from memory: after its store has failed, or to `tracking_uri`."""
        self._publisher.upload(tracking_uri)

    def __enter__(self) -> Self:
        block = self._publisher.activate()
        block.__enter__()
        self._open_blocks.append(block)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open_blocks.pop().__exit__(error_type, error, traceback)

    def __repr__(self) -> str:
        table = markdown.format_main_columns(self._results.ranking.leaderboard)
        return f"{table.to_string()}\n\n{self.verdict}"

    def _repr_html_(self) -> str:
        return html.render_notebook(self._results.ranking, self.checks, self.where)

    def _add_model(self, name: str, model: Model, metadata: RunMetadata) -> Any:
        if name in self._results.outcomes:
            raise SettingError(f"The study already has a model named {name!r}.")
        user_record = build_user_record(**metadata)
        with limit_blas_threads(), self._results.settings.executor.activate():
            planning.validate_model(name, model, self._study)
        with nullcontext() if self._open_blocks else self._publisher.finish_on_exit():
            _fit_and_log(self._publisher, {name: model}, user_record)
        return self.models.get(name)
