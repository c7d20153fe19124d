"""An additive base learner: ridge regression on linear splines and on indicators of levels.

Trees need many small steps to approximate a slope, so boosting is more accurate when it starts from
this fit. Unlike in glmnet, indicators are not standardized, so rare levels are shrunk the most.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...scoring.predictors.base_learners import AdditiveLearner
from ...scoring.rounding import round_knots
from ..elastic_net.gaussian import solve_ridge_path
from ..glm.working_response import BoostingTarget

# The constants in this module are empirical choices.
# The ridge penalties that validation selects from.
_PENALTIES = np.geomspace(1e4, 1e-6, 31)
# Upper bound on IRLS iterations, and the relative decrease in validation deviance that each needs.
_MAX_IRLS_ITERATIONS = 8
_MIN_RELATIVE_GAIN = 1e-4
# The quantiles of a numeric column at which its spline has interior knots.
_KNOT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)
# The scale of the ReLU terms relative to the linear term, so that they are shrunk more.
_RELU_SCALE = 0.7
# Upper bound on the levels of one factor that have a column in the basis.
_MAX_LEVELS = 100
# The prior weights that validation selects from, to shrink a rare level's mean residual towards 0.
_PRIOR_WEIGHTS = np.array([np.inf, 100, 30, 10, 3, 1, 0.3])
# Upper bounds on min(rows, basis columns), with and without interior knots. Time is cubic in it.
_MAX_SPLINE_RANK = 600
_MAX_LINEAR_RANK = 1100
# Upper bound on the size of the basis matrix, above which the rows are subsampled.
_MAX_ELEMENTS = 10**7

Split = tuple[np.ndarray, np.ndarray]  # masks of the training rows and of the validation rows


@dataclass(frozen=True, kw_only=True)
class _ColumnBasis:
    """The basis functions of one column. The knots of a factor are its level codes."""

    column: int
    knots: np.ndarray
    values: np.ndarray  # one row per knot, and a last row for a missing value
    level_frequencies: np.ndarray | None = None  # None for a numeric column

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """Return the basis functions at the column's values `x`."""
        if self.level_frequencies is not None:
            return self.values[x.astype(int)]
        matrix = np.column_stack(
            [np.interp(x, self.knots, knot_values) for knot_values in self.values[:-1].T]
        )
        return np.where(np.isnan(matrix), self.values[-1], matrix)


def _build_numeric_basis(
    column: int, x: np.ndarray, knot_quantiles: Sequence[float]
) -> _ColumnBasis:
    """Return a linear term, a ReLU term per interior knot and, if needed, a missing indicator."""
    observed = np.sort(x[~np.isnan(x)])
    minimum = observed.min()
    maximum = observed.max()
    mean = observed.mean()
    interior_knots = np.quantile(observed, knot_quantiles, method="lower")
    knots = np.unique(round_knots(np.unique([minimum, *interior_knots, maximum]), observed))
    # Dividing by two standard deviations makes a numeric column comparable to a 0/1 indicator.
    is_binary = ((observed == minimum) | (observed == maximum)).all()
    scale = maximum - minimum if is_binary else 2 * observed.std()
    points = np.append(knots, mean)[:, None]
    terms = [(points - mean) / scale, _RELU_SCALE * np.maximum(points - knots[1:-1], 0) / scale]
    if len(observed) < len(x):
        terms.append(np.arange(len(points))[:, None] == len(knots))
    return _ColumnBasis(column=column, knots=knots, values=np.hstack(terms))


def _build_factor_basis(column: int, codes: np.ndarray, level_count: int) -> _ColumnBasis:
    """Return indicators of the most frequent levels."""
    counts = np.bincount(codes.astype(int), minlength=level_count + 1)
    indicator_count = min(_MAX_LEVELS, np.count_nonzero(counts))
    frequent_levels = np.argsort(-counts, kind="stable")[:indicator_count]
    values = (np.arange(level_count + 2)[:, None] == frequent_levels).astype(float)
    frequencies = counts / len(codes)
    values[level_count:] = frequencies[frequent_levels]  # an unseen level gets the mean effect
    knots = np.arange(level_count + 1.0)
    return _ColumnBasis(column=column, knots=knots, values=values, level_frequencies=frequencies)


class AdditiveBasis:
    """The additive basis of the `columns` of `x`. It does not depend on the response.

    `level_counts` has each column's number of levels, or 0 for a numeric column. If there are too
    many columns, the basis is empty and every fit is a constant.
    """

    def __init__(self, x: np.ndarray, level_counts: Sequence[int], columns: Sequence[int]) -> None:
        self.x = x
        self.bases = _build_column_bases(x, level_counts, columns)
        self.boundaries = np.cumsum([0, *(basis.values.shape[1] for basis in self.bases)])
        self.row_stride = 1 + len(x) * self.boundaries[-1] // _MAX_ELEMENTS
        sample = x[:: self.row_stride]
        blocks = [basis.evaluate(sample[:, basis.column]) for basis in self.bases]
        self.matrix = np.hstack([np.empty((len(sample), 0)), *blocks])

    def fit(self, target: BoostingTarget, splits: Sequence[Split]) -> list[AdditiveLearner]:
        """Fit a learner on each split's training rows, then one on all rows, with one penalty."""
        sample = slice(None, None, self.row_stride)
        sample_splits = [(train[sample], validation[sample]) for train, validation in splits]
        matrices = [self.matrix] * (len(splits) + 1)
        betas = fit_ridge_cv(matrices, target.take(sample), sample_splits)
        learners = [self._build_learner(beta) for beta in betas]
        for basis_index, basis in enumerate(self.bases):
            frequencies = basis.level_frequencies
            if frequencies is not None and np.count_nonzero(frequencies) > _MAX_LEVELS:
                self._add_rare_level_effects(basis_index, learners, target, splits)
        return learners

    def _add_rare_level_effects(
        self,
        basis_index: int,
        learners: list[AdditiveLearner],
        target: BoostingTarget,
        splits: Sequence[Split],
    ) -> None:
        """Add the shrunken mean residual of each level without a column to `learners`, in place."""
        basis = self.bases[basis_index]
        codes = self.x[:, basis.column].astype(int)
        is_rare = ~basis.values[:-1].any(axis=1)
        all_rows = np.ones(len(codes), dtype=bool)
        all_splits = [*splits, (all_rows, ~all_rows)]
        candidate_effects = []  # for each learner, one row per prior weight
        deviances = np.zeros(len(_PRIOR_WEIGHTS))
        for learner, (train, validation) in zip(learners, all_splits, strict=True):
            linear_predictor = learner.predict(self.x)
            residuals, weights = target.compute_working_response(linear_predictor)
            train_weights = weights * train
            residual_sums = np.bincount(codes, train_weights * residuals, len(basis.knots))
            weight_sums = np.bincount(codes, train_weights, len(basis.knots))
            effects = is_rare * residual_sums / (weight_sums + _PRIOR_WEIGHTS[:, None])
            candidate_effects.append(effects)
            predictions = linear_predictor[validation] + effects[:, codes[validation]]
            deviances += target.take(validation).compute_deviance(predictions)
        for learner, effects in zip(learners, candidate_effects, strict=True):
            _, level_effects = learner.get_curve(basis_index)
            level_effects += effects[np.argmin(deviances)]

    def _build_learner(self, beta: np.ndarray) -> AdditiveLearner:
        """Convert the coefficients `beta` to each column's values at its knots."""
        column_ranges = itertools.pairwise(self.boundaries)
        curves = {
            basis.column: (basis.knots, basis.values @ beta[1 + start : 1 + stop])
            for basis, (start, stop) in zip(self.bases, column_ranges, strict=True)
        }
        return AdditiveLearner.from_curves(float(beta[0]), curves)


def _build_column_bases(
    x: np.ndarray, level_counts: Sequence[int], columns: Sequence[int]
) -> list[_ColumnBasis]:
    """Return bases for the nonconstant `columns`: splines or, if too large, linear ones or none."""
    nonconstant_columns = [j for j in columns if np.fmin.reduce(x[:, j]) < np.fmax.reduce(x[:, j])]
    for knot_quantiles, max_rank in ((_KNOT_QUANTILES, _MAX_SPLINE_RANK), ((), _MAX_LINEAR_RANK)):
        bases = [
            _build_factor_basis(j, x[:, j], level_counts[j])
            if level_counts[j]
            else _build_numeric_basis(j, x[:, j], knot_quantiles)
            for j in nonconstant_columns
        ]
        if min(len(x), sum(basis.values.shape[1] for basis in bases)) <= max_rank:
            return bases
    return []


def fit_ridge_cv(
    matrices: Sequence[np.ndarray], target: BoostingTarget, splits: Sequence[Split]
) -> list[np.ndarray]:
    """Return ridge coefficients for each split's training rows, and then for all rows.

    `matrices` has the features for each of those fits. They share the penalty with the lowest
    validation deviance. Other families than least squares are fitted by IRLS, while that deviance
    decreases. There is no step halving: a step that overshoots loses to that of a larger penalty.
    """
    training_rows: list[np.ndarray | slice] = [*(train for train, _ in splits), slice(None)]
    betas = [
        np.append(target.take(rows).estimate_constant(), np.zeros(x.shape[1]))
        for x, rows in zip(matrices, training_rows, strict=True)
    ]

    def run_irls_step(fit_index: int, penalties: np.ndarray) -> np.ndarray:
        rows = training_rows[fit_index]
        x = matrices[fit_index][rows]
        beta = betas[fit_index]
        linear_predictor = beta[0] + x @ beta[1:]
        residuals, weights = target.take(rows).compute_working_response(linear_predictor)
        return _solve_weighted_ridge(x, linear_predictor + residuals, weights, penalties)

    best_deviance = np.inf
    for _ in range(1 if target.family.is_least_squares else _MAX_IRLS_ITERATIONS):
        paths = [run_irls_step(fit_index, _PENALTIES) for fit_index in range(len(splits))]
        deviances = np.zeros(len(_PENALTIES))
        for path, x, (_, validation) in zip(paths, matrices, splits, strict=False):
            predictions = path[:, :1] + path[:, 1:] @ x[validation].T
            deviances += target.take(validation).compute_deviance(predictions)
        best_index = int(np.argmin(deviances))
        if deviances[best_index] > (1 - _MIN_RELATIVE_GAIN) * best_deviance:
            break
        best_deviance = deviances[best_index]
        [full_beta] = run_irls_step(-1, _PENALTIES[[best_index]])
        betas = [*(path[best_index] for path in paths), full_beta]
    return betas


def _solve_weighted_ridge(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, penalties: np.ndarray
) -> np.ndarray:
    """Return one row of coefficients per penalty, with the intercept first."""
    normalized_weights = weights / weights.sum()
    sqrt_weights = np.sqrt(weights)
    x_mean = normalized_weights @ x
    y_mean = normalized_weights @ y
    weighted_x = (x - x_mean) * sqrt_weights[:, None]
    slopes = solve_ridge_path(weighted_x.T, (y - y_mean) * sqrt_weights, penalties)
    return np.column_stack([y_mean - slopes @ x_mean, slopes])
