"""A random-feature base learner: ridge regression on ReLU functions of random projections.

It models smooth interactions, for which trees need more rows than a small table has. Only the
output layer is fitted, so this is one linear solve: a kernel approximation that stores no rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...scoring.predictors.base_learners import AdditiveLearner, RandomFeatureLearner
from ..glm.working_response import BoostingTarget
from .additive import Split, fit_ridge_cv

# The constants in this module are empirical choices.
# The number of ReLU features, and the upper bound on the columns that they combine.
_FEATURE_COUNT = 300
_MAX_INPUTS = 100
# Upper bound on the rows, above which they are subsampled. Trees are more accurate there anyway.
_MAX_ROWS = 6000
# Inputs are clipped at this many standard deviations from their mean.
_MAX_Z_SCORE = 4
# An input is scaled by the standard deviation of its additive effect, raised to this power.
_IMPORTANCE_EXPONENT = 0.35
# The scale of the linear terms relative to the ReLU features, so that they are shrunk less.
_LINEAR_SCALE = 4
# The standard deviation of the features' random biases.
_BIAS_SCALE = 0.7


def fit_random_feature_learners(
    x: np.ndarray,
    target: BoostingTarget,
    level_counts: Sequence[int],
    additive_learners: Sequence[AdditiveLearner],
    splits: Sequence[Split],
    seed: int,
) -> list[RandomFeatureLearner]:
    """Fit a learner on each split's training rows, then one on all rows.

    `additive_learners` are fits on the same rows, in the same order. They scale the inputs.
    """
    sample = slice(None, None, 1 + len(x) // _MAX_ROWS)
    x = x[sample]
    learners = [_draw_features(x, level_counts, additive, seed) for additive in additive_learners]
    sample_splits = [(train[sample], validation[sample]) for train, validation in splits]
    matrices = [learner.compute_features(x) for learner in learners]
    betas = fit_ridge_cv(matrices, target.take(sample), sample_splits)
    return [
        replace(learner, inputs=replace(learner.inputs, constant=float(beta[0])), slopes=beta[1:])
        for learner, beta in zip(learners, betas, strict=True)
    ]


def _draw_features(
    x: np.ndarray, level_counts: Sequence[int], additive: AdditiveLearner, seed: int
) -> RandomFeatureLearner:
    """Return a learner with random features and no coefficients.

    A numeric column's input is its z-score, and a factor's is the z-score of its additive effect.
    """
    effects = additive.compute_effects(x)
    importances = effects.std(axis=1)
    input_count = min(_MAX_INPUTS, (importances > 0).sum())
    selected = np.sort(np.argsort(-importances, kind="stable")[:input_count])
    scales = (importances[selected] / importances.max(initial=0)) ** _IMPORTANCE_EXPONENT
    scales *= _LINEAR_SCALE / (np.linalg.norm(scales) or 1.0)
    curves = {}
    for index, scale in zip(selected, scales, strict=True):
        column = additive.columns[index]
        knots, knot_values = additive.get_curve(index)
        values = effects[index] if level_counts[column] else x[:, column]
        mean = np.nanmean(values)
        deviation = np.nanstd(values) or 1.0
        lower = mean - _MAX_Z_SCORE * deviation
        upper = mean + _MAX_Z_SCORE * deviation
        if not level_counts[column]:
            knots = np.clip(knots[[0, -1]], lower, upper)
            knot_values = knots
        input_values = scale * (np.clip(knot_values, lower, upper) - mean) / deviation
        curves[column] = (knots, np.append(input_values, 0.0))  # a missing value's input is 0
    rng = np.random.default_rng(seed)
    biases = _BIAS_SCALE * rng.normal(size=_FEATURE_COUNT)
    directions = rng.normal(size=(len(curves), _FEATURE_COUNT)) / _LINEAR_SCALE
    inputs = AdditiveLearner.from_curves(0.0, curves)
    return RandomFeatureLearner(inputs, directions, biases, np.zeros(0))
