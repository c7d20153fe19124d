"""Selecting or refitting the fold models, and the held-out rows, that explain a study's model."""

import copy
from collections.abc import Mapping
from dataclasses import replace

from ..data.table.rows import RowSelection
from ..data.table.sample import RowSample
from ..evaluation.cross_validation import CrossValidatedFit
from ..evaluation.results import Study
from ..models.base.estimator import Model
from ..models.blend import Blend, build_mixture_scorer
from ..parallel import Executor
from ..scoring.runtime.scorer import Scorer
from .explanation import Explanation, build_explanation
from .permutation_importance import PermutationEvaluator, select_folds

# Both are judgements that bound the cost of refitting.
_FALLBACK_FOLD_COUNT = 5  # for a study without cross-validation
_MAX_REFITTED_TREES = 30  # in a forest that is refitted in folds


def retain_for_explanation(fit: CrossValidatedFit) -> CrossValidatedFit:
    """Return `fit` with only the fold scorers that an explanation needs.

    The model is copied, so that refitting the user's instance does not change the explanation.
    """
    fold_scorers = {
        split_id: fit.fold_scorers[split_id]
        for split_id in _select_split_ids(fit.rows)
        if split_id in fit.fold_scorers
    }
    return replace(fit, model=copy.copy(fit.model), fold_scorers=fold_scorers)


def explain_model(name: str, fits: Mapping[str, CrossValidatedFit], study: Study) -> Explanation:
    """Explain the model `name`. `fits` has each model's result of `retain_for_explanation`."""
    model = fits[name].model
    rows = fits[name].rows
    if not model.capabilities.is_refittable:
        scorers = dict.fromkeys(rows.split_ids, model.scorer_)
    elif rows.table.fold_count:
        scorers = _get_fold_scorers(name, fits, study)
    else:
        rows = rows.assign_folds(_FALLBACK_FOLD_COUNT, rows.table.seed)
        scorers = _fit_fold_scorers(model, rows, study.formula_text)
    candidate_columns = [
        column
        for column in model.get_candidate_columns(rows, study.formula_text)
        if column in study.formula.inputs
    ]
    evaluator = PermutationEvaluator(
        sample=RowSample.from_rows(rows),
        scorers=scorers,
        response=study.response,
        metric=study.metric,
    )
    return build_explanation(
        name,
        model.scorer_,
        candidate_columns,
        evaluator,
        is_held_out=model.capabilities.is_refittable,
    )


def _select_split_ids(rows: RowSelection) -> list[int]:
    row_counts = {
        validation_rows.split_ids[0]: validation_rows.row_count
        for _, validation_rows in rows.split_folds()
    }
    return select_folds(row_counts)


def _get_fold_scorers(
    name: str, fits: Mapping[str, CrossValidatedFit], study: Study
) -> dict[int, Scorer]:
    """Return the scorers of the model `name` by held-out split id, fitting them if it has none."""
    fit = fits[name]
    model = fit.model
    if isinstance(model, Blend):
        weights = model.blend_["weight"]
        member_scorers = [_get_fold_scorers(member, fits, study) for member in weights.index]
        return {
            split_id: build_mixture_scorer(
                [scorers[split_id] for scorers in member_scorers],
                tuple(weights),
                model.scorer_.link,
            )
            for split_id in member_scorers[0]
            if all(split_id in scorers for scorers in member_scorers)
        }
    if not fit.fold_scorers:  # it was ranked by its out-of-bag error
        fit.fold_scorers.update(_fit_fold_scorers(model, fit.rows, study.formula_text))
    return fit.fold_scorers


def _fit_fold_scorers(model: Model, rows: RowSelection, formula_text: str) -> dict[int, Scorer]:
    if model.bootstrap_count > _MAX_REFITTED_TREES:
        model = model.with_bootstrap_count(_MAX_REFITTED_TREES)
    training_rows_by_split = {
        validation_rows.split_ids[0]: training_rows
        for training_rows, validation_rows in rows.split_folds()
    }

    def fit_fold(split_id: int) -> Scorer:
        return model.make_scorer(training_rows_by_split[split_id], formula_text)

    split_ids = _select_split_ids(rows)
    executor = Executor.get_current() if model.capabilities.uses_executor else Executor(1)
    return dict(zip(split_ids, executor.map(fit_fold, split_ids), strict=True))
