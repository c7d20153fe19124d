"""Additive decomposition of predictions by input column, relative to background data."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pandas as pd

from ...data.table.sample import BackgroundData, convert_background_to_columns
from ...scoring.columns.arrays import Column, Columns, Levels
from ...scoring.design import Design
from ...scoring.formula.parser import Expr, get_column_names
from ...scoring.links import LINKS
from ...scoring.predictors.base_learners import AdditiveLearner, BaseLearner
from ...scoring.predictors.boosted import BoostedTrees
from ...scoring.predictors.linear import Linear
from ...scoring.predictors.trees import build_tree_features, predict_in_blocks
from ...scoring.runtime.scorer import Mixture, Scorer, UnseenPolicy

# Up to this many columns, Shapley values enumerate all permutations and are exact. The cost is
# factorial in the count; the limit is a judgement.
_MAX_EXACT_COLUMNS = 3
# Bounds the synthetic values in one prediction call to about 16 MiB of float64. A judgement.
_MAX_BATCH_ELEMENTS = 2**21
# Rows in a block for TreeSHAP, which costs far more for each row than prediction. A judgement.
_TREE_BLOCK_ROWS = 64


@dataclass(kw_only=True)
class _Decomposition:
    """Predictions as a base value plus a contribution from each input column."""

    base: float = 0.0
    contributions: dict[str, np.ndarray] = field(default_factory=dict)
    is_exact: bool = True

    def add(
        self, other: _Decomposition, weight: float | np.ndarray = 1.0, base_weight: float = 1.0
    ) -> None:
        """Add `other` in place: its contributions times `weight`, its base times `base_weight`."""
        self.base += base_weight * other.base
        self.is_exact &= other.is_exact
        for name, contribution in other.contributions.items():
            self.contributions[name] = self.contributions.get(name, 0.0) + weight * contribution


def compute_contributions(
    scorer: Scorer, data: object, background: BackgroundData, unseen: UnseenPolicy | None
) -> pd.DataFrame:
    """Return the table of `Model.contributions`. A row with no finite prediction is all NaN."""
    columns = scorer.read_columns(data)
    names = scorer.design.inputs
    is_scored = np.isfinite(scorer.predict(columns, unseen=unseen))
    scored_rows = slice(None) if is_scored.all() else np.flatnonzero(is_scored)
    table = np.empty((len(names) + 1, columns.row_count))
    table[:, ~is_scored] = np.nan
    decomposition = _Decomposition()
    if is_scored.any():
        scored_columns = columns.take(np.flatnonzero(is_scored))
        decomposition = _decompose(
            scorer, scored_columns, convert_background_to_columns(background)
        )
        for index, name in enumerate(names):
            table[index, scored_rows] = decomposition.contributions.get(name, 0.0)
        table[-1, scored_rows] = decomposition.base
    base_name = "(base)" if "base" in names else "base"
    frame = pd.DataFrame(table.T, columns.index, [*names, base_name], copy=False)
    frame.attrs["method"] = "exact" if decomposition.is_exact else "approximate"
    return frame


def _decompose(scorer: Scorer, rows: Columns, background: Columns) -> _Decomposition:
    design = scorer.design
    predictor = scorer.predictor
    total = _Decomposition()
    if isinstance(predictor, Mixture):
        for member, weight in zip(predictor.scorers, predictor.weights, strict=True):
            total.add(_decompose_member(member, predictor.link, rows, background), weight, weight)
        return total
    if isinstance(predictor, Linear):
        total.base = float(predictor.coefficients[0])
        for component in _split_by_input_columns(design, predictor.coefficients):
            total.add(_decompose_linear_component(component, rows, background))
    elif isinstance(predictor, BoostedTrees):
        total.add(_decompose_boosted_trees(design, predictor, rows, background))
    else:
        predict = scorer.predict_link_from_columns
        return _compute_shapley_values(predict, design.inputs, rows, background)
    for offset in design.offsets:
        evaluate = partial(design.evaluate_numeric, offset)
        total.add(_compute_shapley_values(evaluate, get_column_names(offset), rows, background))
    return total


def _decompose_member(
    member: Scorer, link: str, rows: Columns, background: Columns
) -> _Decomposition:
    """Decompose a blend member's predictions on the scale of the blend's `link`.

    If the member has another scale, its contributions are rescaled in proportion.
    """
    original = _decompose(member, rows, background)
    if member.link == link and member.design.response.op == "name":
        return original
    change = sum(original.contributions.values(), np.zeros(rows.row_count))
    # The predictions, followed by the base value.
    on_response_scale = member.to_response_scale(np.append(original.base + change, original.base))
    on_blend_scale = LINKS[link].apply_clipped(on_response_scale)
    scale = (on_blend_scale[:-1] - on_blend_scale[-1]) / np.where(change, change, 1)
    rescaled = _Decomposition(base=float(on_blend_scale[-1]), is_exact=False)
    rescaled.add(original, scale, base_weight=0)
    return rescaled


def _split_by_input_columns(design: Design, beta: np.ndarray) -> Iterator[Scorer]:
    """Yield a scorer for each group of terms that read the same set of input columns."""
    terms_by_inputs: dict[frozenset[str], list[int]] = {}
    for index, term in enumerate(design.terms):
        names = get_column_names(*(design.variables[label].expr for label, _ in term))
        terms_by_inputs.setdefault(frozenset(names), []).append(index)
    for term_indices in terms_by_inputs.values():
        subdesign = design.with_terms(design.terms[index] for index in term_indices)
        columns = [column + 1 for index in term_indices for column in design.term_ranges[index]]
        yield Scorer(replace(subdesign, offsets=()), Linear(np.append(0.0, beta[columns])))


def _decompose_linear_component(
    component: Scorer, rows: Columns, background: Columns
) -> _Decomposition:
    """Decompose one scorer from `_split_by_input_columns`.

    The base value of a single factor comes from its training level frequencies, which the
    background data has too few rows to represent.
    """
    design = component.design
    predict = component.predict_link_from_columns
    [(label, drops_first_level), *other_variables] = itertools.chain.from_iterable(design.terms)
    level_fractions = design.variables[label].level_fractions
    if other_variables or len(design.inputs) > 1 or not level_fractions:
        return _compute_shapley_values(predict, design.inputs, rows, background)
    assert isinstance(component.predictor, Linear)
    coded_fractions = np.array(level_fractions[drops_first_level:])
    base = float(coded_fractions @ component.predictor.coefficients[1:])
    return _Decomposition(base=base, contributions={design.inputs[0]: predict(rows) - base})


def _compute_shapley_values(
    predict: Callable[[Columns], np.ndarray],
    names: Sequence[str],
    rows: Columns,
    background: Columns,
) -> _Decomposition:
    """Compute interventional Shapley values of the columns `names`, by permutation.

    A path starts at a background row, and replaces one column at a time with the value in the row
    to explain. A column's Shapley value is the mean change in the prediction at its step.
    """
    background_predictions = predict(background)
    predictions = predict(rows)
    column_count = len(names)
    valid_indices = np.flatnonzero(np.isfinite(background_predictions))
    base = float(background_predictions[valid_indices].mean()) if valid_indices.size else np.nan
    if column_count < 2 or not valid_indices.size:
        return _Decomposition(base=base, contributions=dict.fromkeys(names, predictions - base))
    start_indices, column_steps = _choose_paths(valid_indices, column_count)
    path_count = len(start_indices)
    values = np.empty((rows.row_count, column_count))
    batch_size = max(1, _MAX_BATCH_ELEMENTS // (path_count * column_count * column_count))
    for batch_start in range(0, rows.row_count, batch_size):
        batch = np.arange(batch_start, min(batch_start + batch_size, rows.row_count))
        # The predictions by row, path and step.
        paths = np.empty((len(batch), path_count, column_count + 1))
        paths[..., 0] = background_predictions[start_indices]
        paths[..., -1] = predictions[batch, None]
        intermediate_rows = _build_intermediate_rows(
            rows.take(batch), background, names, start_indices, column_steps
        )
        paths[..., 1:-1] = predict(intermediate_rows).reshape(paths[..., 1:-1].shape)
        for step in range(1, column_count):
            # A step to a row with no finite prediction contributes zero.
            is_finite = np.isfinite(paths[..., step])
            paths[..., step] = np.where(is_finite, paths[..., step], paths[..., step - 1])
        values[batch] = np.take_along_axis(np.diff(paths), column_steps[None], axis=2).mean(axis=1)
    return _Decomposition(
        base=base,
        contributions=dict(zip(names, values.T, strict=True)),
        is_exact=column_count <= _MAX_EXACT_COLUMNS,
    )


def _choose_paths(row_indices: np.ndarray, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each path's background row index, and the step at which it replaces each column.

    With few columns, each row gets every permutation. Otherwise it gets one, by antithetic
    sampling: half of the permutations are random, and the other half are their reverses.
    """
    row_count = len(row_indices)
    if column_count <= _MAX_EXACT_COLUMNS:
        permutations = np.array(list(itertools.permutations(range(column_count))))
        return row_indices.repeat(len(permutations)), np.tile(permutations, (row_count, 1))
    permutations = np.random.default_rng(0).random((row_count, column_count)).argsort(axis=1)[::2]
    return row_indices, np.concatenate([permutations, column_count - 1 - permutations])[:row_count]


def _build_intermediate_rows(
    rows: Columns,
    background: Columns,
    names: Sequence[str],
    start_indices: np.ndarray,
    column_steps: np.ndarray,
) -> Columns:
    """Return the synthetic rows between the ends of each path, ordered by row, path and step."""
    steps = np.arange(1, len(names))

    def build_column(name: str, column_type: str) -> Column:
        is_replaced = column_steps[:, names.index(name), None] < steps
        row_indices = np.arange(rows.row_count)[:, None, None]
        indices = np.where(is_replaced, row_indices, rows.row_count + start_indices[:, None])
        values = _concatenate(rows.get(name, column_type), background.get(name, column_type))
        return values[indices.ravel()]

    return Columns.from_synthetic(rows.row_count * len(start_indices) * len(steps), build_column)


def _concatenate(first: Column, second: Column) -> Column:
    if not (isinstance(first, Levels) and isinstance(second, Levels)):
        return np.append(np.asarray(first), np.asarray(second))
    level_names = tuple(dict.fromkeys(first.names + second.names))
    code_by_name = {name: code for code, name in enumerate(level_names)}
    new_codes = np.array([code_by_name[name] for name in second.names], dtype=int)
    return Levels(np.append(first.codes, second.lookup(new_codes, -1)), level_names, first.order)


def _decompose_boosted_trees(
    design: Design, predictor: BoostedTrees, rows: Columns, background: Columns
) -> _Decomposition:
    """Decompose the base learners relative to `background`, and the trees by LightGBM's TreeSHAP.

    TreeSHAP is relative to the rows that the trees were trained on.
    """
    values = design.evaluate(rows, "average")
    background_values = design.evaluate(background, "average")
    features = build_tree_features(design, values, duplicate_missing=False)
    background_features = build_tree_features(design, background_values, duplicate_missing=False)

    def decompose_block(block: np.ndarray) -> np.ndarray:
        block = np.ascontiguousarray(block)
        table = np.zeros((len(block), block.shape[1] + 1))
        for learner, weight in zip(predictor.base_learners, predictor.weights, strict=True):
            table += weight * _decompose_base_learner(learner, block, background_features)
        for booster, scale in zip(predictor.boosters, predictor.scales, strict=True):
            table += scale * booster.predict(block, pred_contrib=True, num_threads=1)
        return table

    table = predict_in_blocks(decompose_block, features, _TREE_BLOCK_ROWS)
    feature_expressions: list[Expr] = [
        variable.expr
        for label, variable in design.variables.items()
        for _ in np.atleast_2d(values.by_label[label])
    ]
    total = _Decomposition(base=float(table[0, -1]))
    for expr, contribution in zip(feature_expressions, table.T, strict=False):
        # A feature that reads several input columns divides its contribution equally among them.
        names = get_column_names(expr)
        by_column = dict.fromkeys(names, contribution / len(names))
        total.add(_Decomposition(contributions=by_column, is_exact=len(names) == 1))
    return total


def _decompose_base_learner(
    learner: BaseLearner, features: np.ndarray, background_features: np.ndarray
) -> np.ndarray:
    """Return a column of contributions for each feature, followed by the base value."""
    additive = learner if isinstance(learner, AdditiveLearner) else learner.inputs
    mean_effects = additive.compute_effects(background_features).mean(axis=1)
    centered_effects = additive.compute_effects(features).T - mean_effects
    table = np.zeros((len(features), features.shape[1] + 1))
    if isinstance(learner, AdditiveLearner):
        table[:, additive.columns] = centered_effects
        table[:, -1] = learner.constant + mean_effects.sum()
        return table
    # DeepLIFT's rescale rule: the change in a ReLU's output is divided in proportion to the
    # changes in its input.
    linear_slopes, relu_slopes = np.split(learner.slopes, [len(mean_effects)])
    base_input = mean_effects @ learner.directions + learner.offsets
    base_output = np.maximum(base_input, 0)
    input_change = centered_effects @ learner.directions
    output_change = np.maximum(base_input + input_change, 0) - base_output
    multipliers = output_change / np.where(input_change, input_change, 1)
    total_slopes = linear_slopes + (multipliers * relu_slopes) @ learner.directions.T
    table[:, additive.columns] = centered_effects * total_slopes
    table[:, -1] = additive.constant + mean_effects @ linear_slopes + base_output @ relu_slopes
    return table
