"""Fitting a study's models, without an MLflow store."""

import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from ..data.io import loading
from ..data.preprocessing.assignment import resolve_formula
from ..errors import format_exception, format_names
from ..evaluation.analyses.duplicates import check_duplicate_rows
from ..evaluation.analyses.pipeline import evaluate_model
from ..evaluation.cross_validation import CrossValidatedFit, cross_validate_models
from ..evaluation.predictions import measure_in_one_pass
from ..evaluation.ranking import Ranking, rank_models
from ..evaluation.results import FAILED, KILLED, ModelResult, Study
from ..explanation.explanation import Explanation
from ..explanation.fold_models import explain_model, retain_for_explanation
from ..models.base.estimator import Model
from ..models.base.report import Check
from ..models.blend import Blend, BlendMember
from ..overlap.fingerprint import Fingerprint
from ..parallel import limit_blas_threads
from . import planning
from .blending import fit_blend
from .candidates import choose_models, select_default_models
from .family import apply_family_to_all
from .notes import build_data_notes
from .row_digest import compute_row_tag
from .settings import Settings


@dataclass(kw_only=True)
class ModelOutcome:
    """One model's result, and its fit unless it failed or was interrupted."""

    result: ModelResult
    start_time: float
    fitted: CrossValidatedFit | None = None


@dataclass(kw_only=True)
class StudyResults:
    """A study's rows, and the models that have been fitted on them so far."""

    settings: Settings
    study: Study
    fingerprint: Fingerprint
    row_tag: str  # identifies the rows, folds and metric by which its models are scored
    data_checks: list[Check]
    data_notes: list[str]
    outcomes: dict[str, ModelOutcome] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)  # returned to the user, who may edit them
    baseline_name: str | None = None
    blend_candidates: dict[str, BlendMember] = field(default_factory=dict)
    fits: dict[str, CrossValidatedFit] = field(default_factory=dict)  # retained for explanations
    explanations: dict[str, Explanation | str] = field(default_factory=dict)  # or error messages

    @property
    def model_results(self) -> list[ModelResult]:
        """The result of each model, in the order of fitting."""
        return [outcome.result for outcome in self.outcomes.values()]

    @property
    def ranking(self) -> Ranking:
        """The leaderboard and the verdict."""
        return rank_models(self.model_results)

    @property
    def checks(self) -> list[Check]:
        """The checks on the data, then those on each model."""
        model_checks = [check for result in self.model_results for check in result.checks]
        return self.data_checks + model_checks

    @property
    def notes(self) -> list[str]:
        """The notes on the data, then each distinct note on models, with their names."""
        names_by_note: dict[str, list[str]] = {}
        for result in self.model_results:
            for note in result.notes:
                names_by_note.setdefault(note, []).append(result.name)
        for name, error in self.explanations.items():
            if isinstance(error, str):
                names_by_note.setdefault(f"It could not be explained. {error}", []).append(name)
        model_notes = [f"{', '.join(names)}: {note}" for note, names in names_by_note.items()]
        return self.data_notes + model_notes

    @property
    def failed(self) -> dict[str, str]:
        """The error message of each model that failed."""
        return {result.name: result.error for result in self.model_results if result.error}

    def explain(self, name: str) -> Explanation:
        """Return the explanation of the model `name`, computing it only once."""
        explanation = self.explanations.get(name)
        if not isinstance(explanation, Explanation):
            with limit_blas_threads(), self.settings.executor.activate():
                explanation = explain_model(name, self.fits, self.study)
            self.explanations[name] = explanation
        return explanation

    def explain_leaders(self) -> None:
        """Explain the best model and the simplest one. A failure only adds a note."""
        ranking = self.ranking
        for name in dict.fromkeys((ranking.best, ranking.simplest)):
            if name is None or name == self.baseline_name or name in self.explanations:
                continue
            try:
                self.explain(name)
            except Exception as error:
                self.explanations[name] = format_exception(error)

    def order_with_baseline(self, models: Mapping[str, Model]) -> dict[str, Model]:
        """Return `models` in fitting order: the baseline if there is none yet, and blends last."""
        models = dict(sorted(models.items(), key=lambda item: isinstance(item[1], Blend)))
        if not models or self.baseline_name is not None:
            return models
        self.baseline_name = "baseline"
        while self.baseline_name in models:
            self.baseline_name += " (mean)"
        return {self.baseline_name: planning.build_baseline(self.study), **models}


def plan_study(
    settings: Settings, frames: list[pd.DataFrame] | None = None
) -> tuple[StudyResults, dict[str, Model]]:
    """Read and validate the data and the models. Return empty results, and the models to fit.

    `frames` are the data and any test set, if they have been loaded already.
    """
    with limit_blas_threads(), settings.executor.activate():
        frames = frames or loading.load_study_frames(
            settings.data, settings.test, settings.read, settings.formula
        )
        models = choose_models(settings.models, settings.impute)
        models, notes = apply_family_to_all(models, settings.distribution)
        study = planning.make_study(frames, settings, models)
        if settings.models is None:
            models, omission_notes = select_default_models(study, models)
            notes += omission_notes
        for name, model in models.items():
            planning.validate_model(name, model, study)
        fingerprint = Fingerprint.from_study(study)
        hashed_columns = list(fingerprint.column_types)
        checks = list(check_duplicate_rows(study, hashed_columns, fingerprint.hashes))
        if study.smooth_labels and not all(
            model.capabilities.supports_smooths for model in models.values()
        ):
            notes.append(
                f"Only a GAM fits {format_names(study.smooth_labels)}. Other models use a "
                "smooth's variables as they are, and a group as a factor."
            )
        notes += build_data_notes(study)
        results = StudyResults(
            settings=settings,
            study=study,
            fingerprint=fingerprint,
            row_tag=compute_row_tag(study),
            data_checks=checks,
            data_notes=notes,
        )
        return results, models


def fit_models(
    results: StudyResults,
    models: Mapping[str, Model],
    on_start: Callable[[str], None] = lambda name: None,
    on_end: Callable[[ModelOutcome], None] = lambda outcome: None,
) -> None:
    """Fit and evaluate each model, and add it to `results`. `on_end` also runs on an interrupt."""
    study = results.study
    models = results.order_with_baseline(models)
    single_models = {name: model for name, model in models.items() if not isinstance(model, Blend)}
    with results.settings.executor.activate():
        fits = measure_in_one_pass(cross_validate_models(single_models, study), study)
        for name, model in models.items():
            on_start(name)
            params = {"formula": model.formula or study.formula_text, "type": model.type_name}
            interrupted_result = ModelResult(
                name, model.type_name, KILLED, "Interrupted.", params, study.metric
            )
            outcome = ModelOutcome(result=interrupted_result, start_time=time.time())
            try:
                # regtrack's solvers use their own threads. Other libraries keep their BLAS threads.
                with limit_blas_threads() if model.capabilities.uses_executor else nullcontext():
                    fit = model if isinstance(model, Blend) else next(fits)[1]
                    _evaluate_fit(results, outcome, fit)
            finally:
                results.outcomes[name] = outcome
                on_end(outcome)
        next(fits, None)  # lets the generator release its resources


def _set_formula_without_smooths(model: Model, study: Study) -> None:
    """Give `model` the formula that it fitted, if it used the study's smooths as plain terms."""
    uses_study_formula = model.formula is None and model.capabilities.is_refittable
    if study.smooth_labels and uses_study_formula and not model.capabilities.supports_smooths:
        formula = resolve_formula(study.table.source, study.formula_text, study.table.role_columns)
        model.formula = str(formula.drop_smooths())


def _evaluate_fit(
    results: StudyResults, outcome: ModelOutcome, fit: CrossValidatedFit | Blend | Exception
) -> None:
    """Complete `outcome` from `fit`: a fitted model, an unfitted blend, or a fitting error."""
    study = results.study
    name = outcome.result.name
    baseline = results.outcomes.get(results.baseline_name or "")
    try:
        if isinstance(fit, Exception):
            raise fit
        if isinstance(fit, Blend):
            results_by_name = {result.name: result for result in results.model_results}
            fit = fit_blend(fit, results.blend_candidates, results_by_name, study)
        _set_formula_without_smooths(fit.model, study)
        result, model = evaluate_model(name, fit, study, baseline.result if baseline else None)
    except Exception as error:
        outcome.result = replace(outcome.result, status=FAILED, error=format_exception(error))
        return
    fit = replace(fit, model=model, block_errors=())
    outcome.result = result
    outcome.fitted = replace(fit, fold_scorers={})
    results.fits[name] = retain_for_explanation(fit)
    if result.fold_losses and not isinstance(model, Blend):
        results.blend_candidates[name] = BlendMember(model.fit_, result.complexity)
    # The user's model needs its formula to be refitted outside the study.
    model.formula = model.formula or study.formula_text
    results.models[name] = model if model.capabilities.is_refittable else model.estimator
