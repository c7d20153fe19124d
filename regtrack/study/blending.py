"""Fitting a `Blend` on the out-of-fold predictions of a study's other models (stacking)."""

import copy
from collections.abc import Mapping
from functools import partial, reduce

import numpy as np
import pandas as pd

from ..data.table.table import Block
from ..errors import SettingError
from ..evaluation.cross_validation import CrossValidatedFit
from ..evaluation.results import FoldPredictor, ModelResult, Study
from ..models.blend import Blend, BlendMember
from ..scoring.links import LINKS
from ..solvers.ensemble.blend_weights import fit_blend_weights
from ..solvers.glm.blocks import Response
from ..solvers.glm.working_response import BoostingTarget


def check_blend(name: str, blend: Blend, study: Study) -> None:
    """Raise SettingError if `blend` cannot be fitted in `study`."""
    if not study.table.fold_count:
        raise SettingError(f"Model {name!r} blends held-out predictions, so it needs cv.")
    if blend.formula not in (None, study.formula_text):
        raise SettingError(f"Model {name!r} is a blend, whose members have their own formulas.")


def fit_blend(
    blend: Blend,
    members: Mapping[str, BlendMember],
    results: Mapping[str, ModelResult],
    study: Study,
) -> CrossValidatedFit:
    """Fit the weights of `members`, and cross-validate them.

    Each fold is scored with weights from the other folds or, with `time`, from the earlier ones.
    """
    if len(members) < 2:
        raise SettingError("No model but the baseline was cross-validated, so none can be blended.")
    link_name = study.family.link_name
    error_products = _compute_error_products([results[name] for name in members], study)
    fold_predictors: dict[int, FoldPredictor] = {}
    for fold in error_products:
        training_folds = [other for other in error_products if other != fold]
        if study.table.times is not None:
            training_folds = [other for other in training_folds if other < fold] or training_folds
        weights = fit_blend_weights(
            np.sum([error_products[other] for other in training_folds], axis=0)
        )
        weighted_predictors = [
            (weight, results[name].fold_predictors[fold])
            for name, weight in zip(members, weights, strict=True)
            if weight
        ]
        fold_predictors[fold] = partial(_predict_blend, link_name, weighted_predictors)

    weights = fit_blend_weights(np.sum(list(error_products.values()), axis=0))
    fit = blend.combine(members, pd.Series(weights, list(members)), study.train, link_name)
    fitted_blend = copy.copy(blend).set_fit(fit, study.train)
    return CrossValidatedFit(fitted_blend, study.train, "refit", fold_predictors=fold_predictors)


def _compute_error_products(results: list[ModelResult], study: Study) -> dict[int, np.ndarray]:
    """Return each fold's weighted cross-products of the models' errors, on their common rows."""
    tables = [result.held_out for result in results if result.held_out is not None]
    common_rows = reduce(pd.Index.intersection, (table.index for table in tables))
    actual, weights = tables[0].loc[common_rows, ["actual", "weight"]].to_numpy().T
    target = BoostingTarget(Response(actual, weights, np.zeros(len(common_rows))), study.family)
    predictions = np.array([table["predicted"][common_rows] for table in tables])
    linear_predictors = study.family.link.apply_clipped(predictions)
    split_ids = study.table.split_ids[common_rows]
    error_products = {}
    for fold in results[0].fold_predictors:
        fold_mask = split_ids == fold
        fold_target = target.take(fold_mask)
        error_products[fold] = fold_target.compute_error_products(linear_predictors[:, fold_mask])
    return error_products


def _predict_blend(
    link_name: str, weighted_predictors: list[tuple[float, FoldPredictor]], block: Block
) -> tuple[np.ndarray, int]:
    """Return the weighted mean on the link scale, and the number of rows with an unseen level."""
    link = LINKS[link_name]
    terms = []
    unseen_counts = []
    for weight, predict in weighted_predictors:
        predictions, unseen_count = predict(block)
        terms.append(weight * link.apply_clipped(predictions))
        unseen_counts.append(unseen_count)
    return link.mean(np.sum(terms, axis=0)), max(unseen_counts)
