"""Fitting each model on the training rows, and refitting it from scratch in every fold."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..data.table.rows import RowSelection
from ..data.table.source import DataSource
from ..data.table.table import Cache
from ..errors import format_exception
from ..models.base.estimator import Model
from ..models.base.fit_result import FitResult
from ..parallel import Executor
from ..scoring.formula.calls import is_stateful
from ..scoring.runtime.scorer import Scorer
from .results import FoldPredictor, Study

OUT_OF_BAG = "out-of-bag"
# Lower bounds for the out-of-bag error to replace cross-validation. Both are judgements.
_MIN_OUT_OF_BAG_TREES = 50  # a row is out of bag in about 37% of the trees
_MIN_OUT_OF_BAG_FOLDS = 10  # other models then train on 90% of the forest's rows


@dataclass(frozen=True)
class CrossValidatedFit:
    """A model that was fitted on the training rows, with the scorers of its folds."""

    model: Model
    rows: RowSelection  # its training rows, which may be a sample
    method: str  # of resampling: "refit", "out-of-bag" or "none"
    fold_scorers: dict[int, Scorer] = field(default_factory=dict)  # by held-out split id
    fold_error: str = ""  # the exception, if fitting failed in a fold
    # If not empty, these are used instead of `fold_scorers`.
    fold_predictors: dict[int, FoldPredictor] = field(default_factory=dict)
    block_errors: Sequence[Any] = ()  # by block, if `measure_in_one_pass` has computed them


@dataclass(frozen=True, kw_only=True)
class _FitTask:
    model: Model
    rows: RowSelection
    formula_text: str
    is_full_fit: bool  # False for a fold, of which only the scorer is needed


@dataclass(frozen=True, kw_only=True)
class _ResamplingPlan:
    rows: RowSelection
    method: str
    folds: Sequence[tuple[RowSelection, RowSelection]]  # training and validation rows

    def build_tasks(self, model: Model, formula_text: str) -> list[_FitTask]:
        """Return the task for the full fit, followed by one for each fold."""
        full_task = _FitTask(
            model=model, rows=self.rows, formula_text=formula_text, is_full_fit=True
        )
        fold_tasks = [
            replace(full_task, rows=training_rows, is_full_fit=False)
            for training_rows, _ in self.folds
        ]
        return [full_task, *fold_tasks]


def _run_task(task: _FitTask) -> FitResult | Scorer | Exception:
    """Return the task's result or its exception, so that one failure does not abort a batch."""
    fit = task.model.make_fit if task.is_full_fit else task.model.make_scorer
    try:
        return fit(task.rows, task.formula_text)
    except Exception as error:
        return error


def _plan_resampling(model: Model, study: Study) -> _ResamplingPlan:
    rows = study.train
    if study.sample_size and not model.capabilities.supports_out_of_core:
        rows = rows.sample(study.sample_size)
    if not study.table.fold_count or not model.capabilities.is_refittable:
        return _ResamplingPlan(rows=rows, method="none", folds=[])
    if rows is study.train and _can_use_out_of_bag(model, study):
        return _ResamplingPlan(rows=rows, method=OUT_OF_BAG, folds=[])
    return _ResamplingPlan(rows=rows, method="refit", folds=rows.split_folds())


def is_out_of_bag_comparable(fold_count: int, is_weighted: bool) -> bool:
    """Return whether an out-of-bag error is comparable with cross-validated errors.

    The forest trains on all rows, so the other models' folds must train on nearly all. With
    weights, a heavily weighted row is in every bootstrap sample, and would never be scored.
    """
    return fold_count >= _MIN_OUT_OF_BAG_FOLDS and not is_weighted


def _can_use_out_of_bag(model: Model, study: Study) -> bool:
    """Return whether the out-of-bag predictions of `model` can replace cross-validation.

    The rows must be exchangeable, and no preprocessing may be fitted on all of them.
    """
    table = study.table
    if model.bootstrap_count < _MIN_OUT_OF_BAG_TREES:
        return False
    formula = model.resolve_formulas(table.source, study.formula_text, table.role_columns)[0]
    return (
        is_out_of_bag_comparable(table.fold_count, table.weights_column is not None)
        and all(setting is None for setting in (table.groups, table.times, table.screen))
        and not any(map(is_stateful, (*formula.variables.values(), *formula.offsets)))
    )


def _detach_caches(rows: RowSelection) -> RowSelection:
    """Return `rows` with new, empty caches, for sending to a cluster.

    joblib pickles a task on another thread while this one keeps filling the study's caches, and
    hangs if pickling fails.
    """
    source = DataSource(*(partition.frame for partition in rows.table.source.partitions))
    return replace(rows, table=replace(rows.table, source=source, cache=Cache()))


def cross_validate_models(
    models: Mapping[str, Model], study: Study
) -> Iterator[tuple[str, CrossValidatedFit | Exception]]:
    """Yield each model's name with its fit, or with the exception that fitting raised.

    Under joblib's Dask backend, all fits that need their rows in memory are submitted at once.
    """
    plans = {name: _plan_resampling(model, study) for name, model in models.items()}
    tasks = {
        name: plans[name].build_tasks(model, study.formula_text) for name, model in models.items()
    }
    executor = Executor.get_current()
    remote_names = []
    if executor.has_cluster():
        remote_names = [
            name
            for name, model in models.items()
            if not model.capabilities.supports_out_of_core
            and plans[name].rows.table.source.is_in_memory
        ]
    remote_tasks = [
        replace(task, rows=_detach_caches(task.rows))
        for name in remote_names
        for task in tasks[name]
    ]
    remote_results = executor.map_on_cluster(_run_task, remote_tasks) if remote_tasks else iter(())

    for name, model in models.items():
        if name in remote_names:
            results = [next(remote_results) for _ in tasks[name]]
        else:
            results = _run_tasks_locally(tasks[name], executor)
        yield name, _assemble_fit(model, plans[name], results)
    next(remote_results, None)  # exhaust the generator, so that it finishes


def _run_tasks_locally(
    tasks: Sequence[_FitTask], executor: Executor
) -> list[FitResult | Scorer | Exception]:
    """Run one model's full fit and, if that succeeds, its folds."""
    full_task, *fold_tasks = tasks
    full_fit = _run_task(full_task)
    if not isinstance(full_fit, FitResult):
        return [full_fit]
    # Linear folds reuse the Gram factors of the full fit, and gain nothing from threads. A
    # third-party estimator keeps its own parallelism.
    if (
        not full_task.model.capabilities.uses_executor
        or full_task.model.capabilities.supports_out_of_core
    ):
        executor = Executor(1)
    return [full_fit, *executor.map(_run_task, fold_tasks)]


def _assemble_fit(
    model: Model, plan: _ResamplingPlan, results: Sequence[FitResult | Scorer | Exception]
) -> CrossValidatedFit | Exception:
    """Combine `results`, which are in the order of `plan.build_tasks`."""
    full_fit, *fold_results = results
    if not isinstance(full_fit, FitResult):
        assert isinstance(full_fit, Exception)
        return full_fit
    fitted_model = copy.copy(model).set_fit(full_fit, plan.rows)
    fold_error = next((result for result in fold_results if isinstance(result, Exception)), None)
    if fold_error:
        return CrossValidatedFit(
            fitted_model, plan.rows, "none", fold_error=format_exception(fold_error)
        )
    fold_scorers = {
        validation_rows.split_ids[0]: scorer
        for (_, validation_rows), scorer in zip(plan.folds, fold_results, strict=True)
        if isinstance(scorer, Scorer)
    }
    return CrossValidatedFit(fitted_model, plan.rows, plan.method, fold_scorers)
