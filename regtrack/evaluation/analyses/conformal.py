"""Calibrating conformal prediction intervals on held-out residuals, and measuring their coverage.

The method is normalized (locally weighted) conformal prediction on out-of-fold residuals. The log
of the residual scale is an additive function of the prediction and of a few inputs. Quantiles of
the normalized residuals are taken within bands of the prediction (Mondrian conformal prediction).

Unless a comment says otherwise, the constants are judgements.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from ...data.table.sample import MAX_SAMPLE_ROWS, RowSample
from ...data.table.table import Block
from ...errors import SettingError
from ...models.base.report import Check, ModelReport
from ...scoring.columns.arrays import NUMBER, Levels
from ...scoring.predictors.base_learners import AdditiveLearner
from ...scoring.predictors.conformal import ConformalIntervals, as_feature
from ...scoring.rounding import round_rare_knots
from ..predictions import ModelEvaluation

LOGGED_LEVEL = 0.9  # the nominal coverage of the intervals that are evaluated on the test rows
# Test coverage may be below `LOGGED_LEVEL` by this much, plus this many binomial standard errors.
_MAX_UNDERCOVERAGE = 0.05
_COVERAGE_STANDARD_ERRORS = 3
_COVERAGE_TOLERANCE = 1e-12  # relative; the width of an exact fit's interval is rounding error

# A numeric feature has (row count / _ROWS_PER_BIN) ** _BIN_COUNT_EXPONENT bins, up to _MAX_BINS.
_ROWS_PER_BIN = 40
_BIN_COUNT_EXPONENT = 0.6
_MAX_BINS = 16
_MAX_LEVELS = 2 * _MAX_BINS  # of a factor, that have their own bin
_MIN_SMOOTHED_BINS = 5  # for adjacent bins to be averaged
_PRIOR_ROWS = 8  # pseudo-observations at the average scale, added to each bin

_ROWS_PER_BAND = 500  # the target minimum; ties may reduce a band to half of this
_MAX_BANDS = 8
_MAX_RESIDUALS_PER_BAND = 1000  # bounds the size of the saved model

_MAX_SCALE_INPUTS = 3  # inputs of the scale model, besides the prediction
_ALPHA = 0.01  # family-wise significance level for adding an input to the scale model
_BACKFITTING_PASSES = 2
_CROSS_FITTING_FOLDS = 5
# Added to each absolute residual so that its log is finite: a fraction of their mean, and a
# constant for an exact fit.
_RELATIVE_SCALE_FLOOR = 1e-3
_ABSOLUTE_SCALE_FLOOR = 1e-150
_MAX_RATING_VALUES = 12  # distinct integers, for a Gaussian response to be treated as a rating
_MIN_RECENT_ROWS = 200  # calibration rows to keep when the early folds of a time series are dropped


@dataclass(frozen=True, kw_only=True)
class _BinnedFeature:
    values: np.ndarray
    bins: np.ndarray  # each row's bin index; the last bin is for missing values
    knots: np.ndarray  # each bin's representative value
    levels: tuple[str, ...] = ()
    is_smooth: bool = False  # whether adjacent bins are expected to have similar scales

    def take(self, rows: np.ndarray) -> _BinnedFeature:
        return replace(self, values=self.values[rows], bins=self.bins[rows])


def calibrate_intervals(evaluation: ModelEvaluation) -> ConformalIntervals:
    """Fit conformal prediction intervals to the out-of-fold residuals of `evaluation`."""
    study = evaluation.study
    sample = RowSample.from_rows(study.train)
    rows, predicted = predict_calibration_rows(evaluation, sample)
    residuals = sample.block.columns.get(study.response, NUMBER)[rows] - predicted
    magnitudes = np.abs(residuals)
    magnitudes = magnitudes + _RELATIVE_SCALE_FLOOR * magnitudes.mean() + _ABSOLUTE_SCALE_FLOOR
    binned_prediction = _bin_numbers(predicted)
    candidates = {
        name: _bin_column(sample, name).take(rows)
        for name in evaluation.model.scorer_.design.inputs
    }
    scale_inputs = _select_scale_inputs(binned_prediction, candidates, magnitudes)
    features = [binned_prediction, *scale_inputs.values()]
    normalized_residuals = _normalize_residuals(residuals, magnitudes, features)

    band_edges = _compute_band_edges(predicted)
    bands = band_edges.searchsorted(predicted)
    band_residuals = tuple(
        _select_order_statistics(normalized_residuals[bands == band])
        for band in range(len(band_edges) + 1)
    )
    y = study.y[study.train.positions]
    lower_bound = 0.0 if y.min() >= 0 else -np.inf
    upper_bound = 1.0 if study.family.name == "binomial" else np.inf
    is_integer = not (y % 1).any() and (
        study.family.name != "gaussian" or len(pd.unique(y)) <= _MAX_RATING_VALUES
    )
    return ConformalIntervals(
        _fit_log_scale(features, magnitudes),
        {name: feature.levels for name, feature in scale_inputs.items()},
        band_edges,
        band_residuals,
        (lower_bound, upper_bound),
        is_integer,
    )


def _normalize_residuals(
    residuals: np.ndarray, magnitudes: np.ndarray, features: list[_BinnedFeature]
) -> np.ndarray:
    """Divide each residual by a scale estimated without it (cross-fitting), as for a new row."""
    row_count = len(residuals)
    feature_matrix = np.column_stack([feature.values for feature in features])
    normalized = np.empty(row_count)
    folds = np.arange(row_count) % _CROSS_FITTING_FOLDS
    for fold in np.unique(folds):
        is_held_out = folds == fold
        is_training = ~is_held_out if row_count > 1 else is_held_out
        training_features = [feature.take(is_training) for feature in features]
        scale_model = _fit_log_scale(training_features, magnitudes[is_training])
        scales = np.exp(scale_model.predict(feature_matrix[is_held_out]))
        normalized[is_held_out] = residuals[is_held_out] / scales
    return normalized


def predict_calibration_rows(
    evaluation: ModelEvaluation, sample: RowSample
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the held-out rows of `sample`, and their out-of-fold predictions.

    For a time series, only the later half of the folds is used, extended back if it is too small.
    """
    predictors = evaluation.fold_predictors
    folds = [
        (split_id, row_slice)
        for split_id, row_slice in sample.block.iter_splits()
        if split_id in predictors
    ]
    if evaluation.study.table.times is not None:
        valid_starts = [
            index
            for index, (_, row_slice) in enumerate(folds)
            if sample.row_count - row_slice.start >= _MIN_RECENT_ROWS
        ]
        first_fold = min(len(folds) // 2, max(valid_starts, default=0))
        folds = folds[first_fold:]
    rows = np.concatenate([np.arange(sample.row_count)[row_slice] for _, row_slice in folds])
    predictions = [
        predictors[split_id](sample.block.take(row_slice))[0] for split_id, row_slice in folds
    ]
    return rows, np.concatenate(predictions)


def _bin_column(sample: RowSample, name: str) -> _BinnedFeature:
    column = sample.get_column(name)
    cache_key = (_BinnedFeature, name)
    if isinstance(column, Levels):
        return sample.get_or_compute(cache_key, lambda: _bin_levels(column))
    return sample.get_or_compute(cache_key, lambda: _bin_numbers(column))


def _bin_levels(column: Levels) -> _BinnedFeature:
    """Give each frequent level a bin, and the other levels one bin between them."""
    counts = np.bincount(column.codes + 1, minlength=len(column.names) + 1)[1:]
    frequent_codes = np.argsort(-counts, kind="stable")[:_MAX_LEVELS]
    levels = tuple(column.names[code] for code in frequent_codes if counts[code] >= _PRIOR_ROWS)
    values = as_feature(column, levels)
    bins = np.nan_to_num(values, nan=len(levels) + 1).astype(int)
    return _BinnedFeature(
        values=values, bins=bins, knots=np.arange(len(levels) + 1.0), levels=levels
    )


def _bin_numbers(values: np.ndarray) -> _BinnedFeature:
    """Bin `values` by quantile. A value that many rows share has its own bin."""
    is_present = ~np.isnan(values)
    if not is_present.any():
        bins = np.ones(len(values), dtype=int)
        return _BinnedFeature(values=values, bins=bins, knots=np.zeros(1))
    present_values = values[is_present]
    sorted_values = np.sort(present_values)
    row_count = len(sorted_values)
    target_bin_count = (row_count / _ROWS_PER_BIN) ** _BIN_COUNT_EXPONENT
    bin_count = int(np.clip(target_bin_count, 1, _MAX_BINS).round())
    edges = np.unique(sorted_values[np.arange(1, bin_count) * row_count // bin_count])
    tie_counts = sorted_values.searchsorted(edges, "right") - sorted_values.searchsorted(edges)
    frequent_values = edges[tie_counts > row_count / bin_count / 2]

    bin_labels = edges.searchsorted(present_values, "right")
    bin_labels[np.isin(present_values, frequent_values)] += len(edges) + 1
    unsorted_bins = np.unique(bin_labels, return_inverse=True)[1]
    bin_means = np.bincount(unsorted_bins, present_values) / np.bincount(unsorted_bins)
    bins = np.full(len(values), len(bin_means))
    bins[is_present] = bin_means.argsort().argsort()[unsorted_bins]
    # The mean of a one-row bin would disclose that row's value.
    knots = round_rare_knots(np.sort(bin_means), sorted_values)
    return _BinnedFeature(values=values, bins=bins, knots=knots, is_smooth=not frequent_values.size)


def _estimate_bin_log_scales(feature: _BinnedFeature, magnitudes: np.ndarray) -> np.ndarray:
    """Return the log of each bin's relative mean magnitude, shrunk towards 0 for small bins."""
    counts = np.bincount(feature.bins, minlength=len(feature.knots) + 1)
    sums = np.bincount(feature.bins, magnitudes, len(counts))
    ratios = np.divide(sums, counts * magnitudes.mean(), np.ones(len(counts)), where=counts > 0)
    log_scales = np.log(ratios) * counts / (counts + _PRIOR_ROWS)
    if feature.is_smooth and len(feature.knots) >= _MIN_SMOOTHED_BINS:
        # A 1-2-1 moving average of the interior bins. The last element is for missing values.
        log_scales[1:-2] = (log_scales[:-3] + 2 * log_scales[1:-2] + log_scales[2:-1]) / 4
    return log_scales


def _fit_log_scale(features: list[_BinnedFeature], magnitudes: np.ndarray) -> AdditiveLearner:
    """Fit an additive model of the log of the mean of `magnitudes`, by backfitting."""
    curves = {}
    contributions = np.zeros((len(features), len(magnitudes)))
    pass_count = _BACKFITTING_PASSES if len(features) > 1 else 1
    for _ in range(pass_count):
        for index, feature in enumerate(features):
            contributions[index] = 0
            partial_magnitudes = magnitudes / np.exp(contributions.sum(axis=0))
            curves[index] = (feature.knots, _estimate_bin_log_scales(feature, partial_magnitudes))
            component = AdditiveLearner.from_curves(0.0, {0: curves[index]})
            contributions[index] = component.predict(feature.values[:, None])
    intercept = float(np.log(np.mean(magnitudes / np.exp(contributions.sum(axis=0)))))
    return AdditiveLearner.from_curves(intercept, curves)


def _select_scale_inputs(
    binned_prediction: _BinnedFeature, candidates: dict[str, _BinnedFeature], magnitudes: np.ndarray
) -> dict[str, _BinnedFeature]:
    """Return the `candidates` with which `magnitudes` vary significantly, given the prediction.

    This is forward selection by AIC, stopped by a Bonferroni-corrected chi-squared test.
    """
    selected: dict[str, _BinnedFeature] = {}
    last_feature = binned_prediction
    while len(selected) < min(_MAX_SCALE_INPUTS, len(candidates)):
        bin_scales = np.exp(_estimate_bin_log_scales(last_feature, magnitudes))
        magnitudes = magnitudes / bin_scales[last_feature.bins]
        square_roots = np.sqrt(magnitudes)  # limits the influence of one extreme residual
        z_scores = (square_roots - square_roots.mean()) / (square_roots.std() or 1.0)
        tests = {
            name: _compute_chi_squared(feature, z_scores)
            for name, feature in candidates.items()
            if name not in selected
        }
        aic_gains = {name: statistic - 2 * df for name, (df, statistic) in tests.items()}
        best_name = max(aic_gains, key=aic_gains.__getitem__)
        p_value = chdtrc(*tests[best_name])
        if not p_value < _ALPHA / len(candidates):
            break
        last_feature = candidates[best_name]
        selected[best_name] = last_feature
    return selected


def _compute_chi_squared(feature: _BinnedFeature, z_scores: np.ndarray) -> tuple[int, float]:
    """Return the degrees of freedom and the chi-squared statistic of the bins' mean `z_scores`."""
    counts = np.bincount(feature.bins)
    sums = np.bincount(feature.bins, z_scores)
    degrees_of_freedom = max(int(np.count_nonzero(counts)) - 1, 1)
    return degrees_of_freedom, float(sums**2 @ (1 / np.maximum(counts, 1)))


def _compute_band_edges(predicted: np.ndarray) -> np.ndarray:
    """Return the quantiles of `predicted` that divide it into bands."""
    sorted_predictions = np.sort(predicted)
    row_count = len(predicted)
    band_count = min(row_count // _ROWS_PER_BAND, _MAX_BANDS)
    edges = []
    band_start = 0
    for edge in sorted_predictions[np.arange(1, band_count) * row_count // max(band_count, 1)]:
        band_stop = int(sorted_predictions.searchsorted(edge, "right"))
        # Ties can leave the band on either side too small.
        if min(band_stop - band_start, row_count - band_stop) >= _ROWS_PER_BAND / 2:
            edges.append(edge)
            band_start = band_stop
    return np.array(edges, dtype=float)


def _select_order_statistics(residuals: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_RESIDUALS_PER_BAND` sorted `residuals`, at evenly spaced ranks."""
    count = min(len(residuals), _MAX_RESIDUALS_PER_BAND)
    ranks = np.arange(1, count + 1) * (len(residuals) + 1) / (count + 1)
    return np.sort(residuals)[ranks.round().astype(int) - 1]


def is_covered(actual: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return whether each of `actual` is in [`lower`, `upper`], allowing for rounding error."""
    tolerance = _COVERAGE_TOLERANCE * np.abs(actual)
    return (lower - tolerance <= actual) & (actual <= upper + tolerance)


def measure_coverage(evaluation: ModelEvaluation) -> ModelReport:
    """Report the coverage and mean width of the 90% prediction intervals on the test rows."""
    if evaluation.test_errors is None:
        return ModelReport()
    scorer = evaluation.model.scorer_
    study = evaluation.study
    test_rows = study.test.sample(MAX_SAMPLE_ROWS)

    def compute_block_bounds(block: Block) -> np.ndarray:
        values = scorer.design.evaluate(block.columns, "average")
        bounds = scorer.compute_bounds(
            values, scorer.predict_link(values), "prediction", LOGGED_LEVEL
        )
        return np.column_stack([block.columns.get(study.response, NUMBER), *bounds])

    column_count = len(scorer.design.variables)
    try:
        actual, lower, upper = test_rows.collect(compute_block_bounds, column_count).T
    except SettingError:  # the model has no intervals, or too few residuals for this level
        return ModelReport()
    coverage = float(is_covered(actual, lower, upper).mean())
    metrics = {"test_coverage": coverage, "test_interval_width": (upper - lower).mean()}
    standard_error = (LOGGED_LEVEL * (1 - LOGGED_LEVEL) / len(actual)) ** 0.5
    min_coverage = LOGGED_LEVEL - _MAX_UNDERCOVERAGE - _COVERAGE_STANDARD_ERRORS * standard_error
    if evaluation.baseline is not None and coverage < min_coverage:
        message = (
            f"Its {LOGGED_LEVEL:.0%} prediction intervals cover only {coverage:.0%} of the test "
            "rows."
        )
        return ModelReport(metrics=metrics, checks=(Check("ranges_too_narrow", message),))
    return ModelReport(metrics=metrics)
