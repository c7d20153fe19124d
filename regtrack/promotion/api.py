"""Promotion and rollback.

A promotion verifies the stored model, compares it with the champion, registers a version with the
evidence, and moves the alias last.
"""

import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Never, Unpack

import pandas as pd

from .._typing import Data, MetricChoice, PathLike, PromotionOptions
from ..data.io import loading
from ..errors import (
    DataError,
    PromotionRefused,
    RegtrackWarning,
    SettingError,
    TrackingError,
    check_choice,
    check_number,
    check_parameter_names,
)
from ..evaluation.metrics import METRICS
from ..persistence import training_record
from ..signals import raise_on_sigterm
from ..tracking.models.loaded_model import LoadedModel
from ..tracking.runs.registry import ModelVersion, RegistryAlias
from ..tracking.store.store import Store
from . import candidates, gate, holdout, version_metadata
from .candidates import Challenger
from .candidates import choose_model_name as choose_model_name
from .gate import Decision
from .refit import get_or_create_refit, load_refit_rows

_OUTCOME_PHRASES = {"promoted": "promoted to", "forced": "forced to", "refused": "refused as"}


@dataclass(frozen=True, kw_only=True)
class _PromotionSettings:
    """The validated arguments of `promote`, other than the run id and the store."""

    name: str
    model: str | None
    alias: str
    data: Data | PathLike | None
    read: Mapping[str, object] | None
    metric: MetricChoice | None
    margin: float
    at_most: Mapping[str, float] | None
    at_least: Mapping[str, float] | None
    refit: bool | None
    dry_run: bool
    force: bool

    def __post_init__(self) -> None:
        check_choice("refit", self.refit, (None, True, False))
        check_number("margin", self.margin, -10, 1)
        if self.metric is not None and not callable(self.metric):
            check_choice("metric", self.metric, METRICS)


@dataclass(frozen=True, kw_only=True)
class _PromotionPlan:
    """What `_decide_promotion` found, before anything is written to the store."""

    outcome: gate.Outcome
    challenger: Challenger
    challenger_model: LoadedModel
    champion_version: ModelVersion | None
    objections: list[str]
    holdout_result: holdout.HoldoutResult | None = None  # None if nothing was compared
    beats_champion: bool = False
    is_refit: bool = False  # whether the alias is to name a refit
    refit_rows: pd.DataFrame | None = None
    refit_warning: str | None = None  # why a default refit is not possible


def promote(
    run_id: str,
    name: str,
    model: str | None = None,
    alias: str = "champion",
    *,
    tracking_uri: str | None = None,
    **rules: Unpack[PromotionOptions],
) -> Decision:
    """Assign an alias to a stored model, if it passes the checks and is no worse than the champion.

    Parameters
    ----------
    run_id : str
        The id of a study's run, or of one of its model runs.
    name : str
        The name of the registered model.
    model : str, optional
        The name of one of the study's models. The default is the best.
    alias : str, default "champion"
        The alias to assign. The version that has it now is the champion.
    tracking_uri : str, optional
        The MLflow store, as for `run`.
    **rules
        The options under Other Parameters.

    Returns
    -------
    Decision
        The outcome and its evidence.

    Other Parameters
    ----------------
    data : DataFrame or path, optional
        The rows on which the two models are compared. The default is the study's data file.
    read : mapping, optional
        Options for reading `data`, as for `read`.
    metric : str or callable, optional
        The metric of the comparison. The default is the study's. If that was a function, pass it
        again, because functions are not stored.
    margin : float, default 0
        The fraction by which the metric must improve. A negative value allows it to be worse.
    at_most, at_least : mapping of str to float, optional
        Upper and lower limits on the model's logged metrics.
    refit : bool, optional
        Whether to refit the model on all of the study's rows and register that refit, once the
        held-out model has passed. The default is True for a study with `time`.
    dry_run : bool, default False
        Whether to return the decision without changing the store.
    force : bool, default False
        Whether to promote the model despite any objections.

    Raises
    ------
    PromotionRefused
        If there is an objection, and neither `force` nor `dry_run` is set.
    """
    return promote_in_store(Store(tracking_uri), None, run_id, name, model, alias, **rules)


def promote_in_store(
    store: Store,
    frames: list[pd.DataFrame] | None,
    run_id: str,
    name: str,
    model: str | None = None,
    alias: str = "champion",
    *,
    data: Data | PathLike | None = None,
    read: Mapping[str, object] | None = None,
    metric: MetricChoice | None = None,
    margin: float = 0.0,
    at_most: Mapping[str, float] | None = None,
    at_least: Mapping[str, float] | None = None,
    refit: bool | None = None,
    dry_run: bool = False,
    force: bool = False,
    **unknown_options: Never,
) -> Decision:
    """Run `promote` in an open `store`. `frames` is the study's data, if it is in memory."""
    option_names = [field.name for field in fields(_PromotionSettings) if field.name != "name"]
    check_parameter_names("promote()", unknown_options, option_names)
    settings = _PromotionSettings(
        name=name,
        model=model,
        alias=alias,
        data=data,
        read=read,
        metric=metric,
        margin=margin,
        at_most=at_most,
        at_least=at_least,
        refit=refit,
        dry_run=dry_run,
        force=force,
    )
    registry_alias = RegistryAlias(store, name, alias)
    with (
        raise_on_sigterm(),
        store.translate_errors("failed during promotion; the alias is unchanged"),
        registry_alias.get_lock(),
        tempfile.TemporaryDirectory() as download_directory,
    ):
        plan = _decide_promotion(registry_alias, settings, run_id, frames, download_directory)
        decision, summary = _format_decision(registry_alias, settings, plan)
        if dry_run or plan.outcome == "unchanged":
            return decision
        if plan.outcome == "refused":
            raise PromotionRefused(decision.message, decision)
        version = _apply_promotion(registry_alias, settings, plan, decision, summary)
    message = f"{decision.message} It is version {version}."
    return replace(decision, version=version, message=message)


def _decide_promotion(
    registry_alias: RegistryAlias,
    settings: _PromotionSettings,
    run_id: str,
    frames: list[pd.DataFrame] | None,
    download_directory: str,
) -> _PromotionPlan:
    """Verify the challenger, apply the gate and return the plan. The store is only read."""
    store = registry_alias.store
    challenger = candidates.find_challenger(store, run_id, settings.model)
    model_id = str(challenger.model.model_id)
    challenger_model = candidates.download_and_verify(store, challenger.model, download_directory)
    frame = None
    if settings.data is not None:
        frame = loading.load_in_memory(settings.data, settings.read, challenger_model.schema)
    champion_version = registry_alias.get_current_version()
    study_settings = training_record.read_study_settings(store, challenger.model)

    should_refit = bool(study_settings["time"]) if settings.refit is None else settings.refit
    champion_is_its_refit = _is_refit_of(champion_version, model_id)
    refit_rows = None
    refit_warning = None
    if should_refit and not champion_is_its_refit:
        try:
            refit_rows = load_refit_rows(
                store, challenger.model, frames, settings.data, settings.read
            )
        except (DataError, SettingError) as error:
            if settings.refit:
                raise
            refit_warning = f"The model is not refitted. {error}"
            warnings.warn(refit_warning, RegtrackWarning, stacklevel=4)
            should_refit = False

    plan = _PromotionPlan(
        outcome="unchanged",
        challenger=challenger,
        challenger_model=challenger_model,
        champion_version=champion_version,
        objections=[],
        is_refit=should_refit,
        refit_rows=refit_rows,
        refit_warning=refit_warning,
    )
    if should_refit:
        is_already_champion = champion_is_its_refit
    else:
        is_already_champion = champion_version is not None and registry_alias.is_version_of(
            champion_version, model_id
        )
    if is_already_champion:
        return plan

    result = challenger.model.result
    baseline_result = challenger.baseline.result if challenger.baseline else None
    objections = [
        *gate.find_limit_violations(
            result.metrics, settings.at_most or {}, settings.at_least or {}
        ),
        *gate.find_model_objections(result, baseline_result, challenger.check_codes),
    ]
    if champion_version:
        holdout_result = holdout.compare_with_champion(
            store,
            champion_version,
            challenger,
            challenger_model,
            frame=frame,
            metric_choice=settings.metric,
            will_refit=should_refit,
        )
        rejection_reason = gate.find_rejection_reason(
            holdout_result.comparison, settings.margin, holdout_result.metric
        )
        if rejection_reason is not None:
            objections.append(rejection_reason)
        plan = replace(plan, holdout_result=holdout_result, beats_champion=rejection_reason is None)

    if not objections:
        return replace(plan, outcome="promoted")
    if settings.force:
        return replace(plan, outcome="forced", objections=objections)
    return replace(plan, outcome="refused", objections=objections, is_refit=False)


def _is_refit_of(version: ModelVersion | None, model_id: str) -> bool:
    """Return whether `version` is a refit of the logged model `model_id`."""
    if version is None or version.holdout_model is None:
        return False
    return version.holdout_model.uri == f"models:/{model_id}"


def _format_decision(
    registry_alias: RegistryAlias, settings: _PromotionSettings, plan: _PromotionPlan
) -> tuple[Decision, str]:
    """Return the decision for `plan`, and the summary to store on the version.

    The summary is the decision's message without any error text, which may quote a row.
    """
    model_name = plan.challenger.model.result.name
    target = f"{settings.name}@{settings.alias}"
    champion_number = plan.champion_version.number if plan.champion_version else None
    if plan.outcome == "unchanged":
        summary = f"{model_name!r} is already {target}, as version {champion_number}."
        decision = Decision(
            outcome=plan.outcome,
            name=settings.name,
            alias=settings.alias,
            message=summary,
            version=champion_number,
            dry_run=settings.dry_run,
            refit=plan.is_refit,
        )
        return decision, summary

    verb = "would be" if settings.dry_run else "was"
    refit_clause = ", as a refit on all the rows" if plan.is_refit else ""
    sentences = [f"{model_name!r} {verb} {_OUTCOME_PHRASES[plan.outcome]} {target}{refit_clause}."]
    sentences += plan.objections
    if plan.refit_warning:
        sentences.append(plan.refit_warning)
    comparison = None
    error_detail = None
    if plan.holdout_result:
        comparison = plan.holdout_result.comparison
        error_detail = plan.holdout_result.error_detail
        if plan.beats_champion:
            values = gate.format_comparison(comparison, plan.holdout_result.metric)
            sentences.append(f"Compared with version {champion_number}, it has {values}")
        sentences += comparison.caveats
    elif settings.dry_run and registry_alias.is_forbidden:
        sentences.append(
            f"The registered model {settings.name!r} is assumed to be new, but it may exist "
            "without your having permission to read it."
        )
    summary = " ".join(sentences)
    decision = Decision(
        outcome=plan.outcome,
        name=settings.name,
        alias=settings.alias,
        message=f"{summary} {error_detail or ''}".rstrip(),
        replaced=champion_number,
        dry_run=settings.dry_run,
        comparison=comparison,
        objections=plan.objections,
        refit=plan.is_refit,
    )
    return decision, summary


def _apply_promotion(
    registry_alias: RegistryAlias,
    settings: _PromotionSettings,
    plan: _PromotionPlan,
    decision: Decision,
    summary: str,
) -> str:
    """Register the challenger or its refit, move the alias, and return the version number."""
    store = registry_alias.store
    history = []
    if plan.champion_version:
        history = [plan.champion_version.number, *registry_alias.get_history(plan.champion_version)]

    evaluated_model = plan.challenger.model
    if plan.refit_rows is None:
        promoted_model = evaluated_model
        recorded_models = [evaluated_model]
        input_names = plan.challenger_model.inputs
        refit_note = ""
    else:
        promoted_model = get_or_create_refit(store, evaluated_model, plan.refit_rows)
        recorded_models = [promoted_model, evaluated_model]
        with tempfile.TemporaryDirectory() as directory:
            input_names = candidates.download_and_verify(store, promoted_model, directory).inputs
        refit_note = f"\n\n{version_metadata.format_holdout_link(store, evaluated_model)}"
    with suppress(Exception):  # permission to promote a model does not imply write access to it
        for model in recorded_models:
            training_record.store_training_record(store, model)

    description = version_metadata.format_description(summary, evaluated_model.result, input_names)
    tags = version_metadata.build_tags(plan.challenger, decision, settings.force)
    version = registry_alias.register(
        str(promoted_model.model_id), promoted_model.run_id, tags, description + refit_note
    )
    registry_alias.move(version, plan.champion_version, history)
    return version


def rollback(name: str, alias: str = "champion", *, tracking_uri: str | None = None) -> Decision:
    """Undo the last promotion to an alias. Call it again to undo the one before.

    Parameters
    ----------
    name : str
        The name of the registered model.
    alias : str, default "champion"
        The alias to move back to its previous version. Deleted versions are skipped.
    tracking_uri : str, optional
        The MLflow store, as for `run`.

    Returns
    -------
    Decision
        A decision with the outcome "rolled_back" and the restored `version`.

    Raises
    ------
    TrackingError
        If no version has the alias, or there is no earlier version to restore.
    """
    store = Store(tracking_uri)
    registry_alias = RegistryAlias(store, name, alias)
    with (
        store.translate_errors("failed during rollback; the alias is unchanged"),
        registry_alias.get_lock(),
    ):
        current = registry_alias.get_current_version()
        if current is None:
            hint = ", or you have no permission to read it" if registry_alias.is_forbidden else ""
            raise TrackingError(f"No version of {name!r} has the alias {alias!r}{hint}.")
        history = registry_alias.get_history(current)
        # Skip deleted versions, and the current version if it also preceded a deleted one.
        while history and (
            history[0] == current.number or registry_alias.get_version(history[0]) is None
        ):
            del history[0]
        if not history:
            raise TrackingError(
                f"Version {current.number} of {name!r} replaced no version that still exists, or "
                f"was assigned the alias {alias!r} outside regtrack, so there is no version to "
                "roll back to."
            )
        previous_number, *earlier_numbers = history
        registry_alias.move(previous_number, current, earlier_numbers)
        timestamp = version_metadata.format_current_time()
        registry_alias.set_tags(current.number, {"rolled_back": timestamp})
    return Decision(
        outcome="rolled_back",
        name=name,
        alias=alias,
        message=(
            f"{name}@{alias} was rolled back from version {current.number} to version "
            f"{previous_number}."
        ),
        version=previous_number,
        replaced=current.number,
    )
