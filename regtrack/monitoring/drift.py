"""Tests of whether a batch's inputs and predictions differ from those of the training data.

Every test of an input compares a proportion of the batch with a proportion of the training rows.
A change is drift only if it is both large and statistically significant, so that neither large nor
small batches cause false alarms.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import chdtri, rel_entr

from ..data.profiling.reference_profile import WINDOW_COUNTS, FeatureProfile, ReferenceProfile
from ..data.table.sample import BackgroundData, convert_background_to_columns
from ..evaluation.estimates import format_percent
from ..formatting import format_significant
from ..parallel import Executor
from ..scoring.columns.arrays import Column, Columns, Levels, is_missing
from ..scoring.runtime.scorer import Scorer

# The smallest Cohen's h that is drift. It is Cohen's "small" effect, and corresponds to a shift of
# a quarter of a standard deviation at the median of a normal variable.
_MIN_EFFECT_SIZE = 0.2
# The smallest absolute change in a proportion that is drift. A judgement.
_MIN_PROPORTION_CHANGE = 0.03
# The smallest shift of the mean prediction that is drift, in standard deviations. A judgement.
_MIN_PREDICTION_SHIFT = 0.25
# The family-wise significance level over all of a batch's columns. A judgement.
_ALPHA = 0.005
# A column with more proportions than this gets a further Bonferroni correction. A judgement.
_MAX_UNCORRECTED_BINS = 20
# The fewest equal values that show that a column has become constant. A judgement.
_MIN_CONSTANT_ROWS = 30
# Significant digits of a bin edge in a message: enough to print it as it is stored.
_EDGE_DIGITS = 12
# The synthetic values in one prediction call of `compute_dependence`, and its permutations of each
# input. Both are judgements of memory and time.
_MAX_SYNTHETIC_VALUES = 8_000_000
_MAX_PERMUTATIONS = 8

DRIFT_COLUMNS = [
    "dependence",
    "distance",
    "gaps",
    "new_levels",
    "out_of_range",
    "drifted",
    "change",
]

# The effective sample sizes of the batch and of the training data.
type _SampleSizes = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class BatchStructure:
    """The dependence between a batch's rows, which determines its effective sample size."""

    group_collision_probability: float  # that two of its rows are in the same group
    relative_duration: float  # the length of its period, divided by that of the training period


@dataclass(frozen=True, kw_only=True)
class _DriftResult:
    """The result of one test of one column."""

    effect_size: float  # Cohen's h
    is_drift: bool
    description: str | None  # None if another result already describes the change


def _compute_cohens_h(first: np.ndarray | float, second: np.ndarray | float) -> np.ndarray:
    """Return the absolute value of Cohen's h between proportions."""
    angles = np.arcsin(np.sqrt(np.clip([first, second], 0, 1)))
    return 2 * np.abs(angles.T @ [1, -1])


def _compute_log_likelihood_ratio(
    batch_fractions: np.ndarray, train_fractions: np.ndarray, sample_sizes: _SampleSizes
) -> np.ndarray:
    """Return half the G statistic of two distributions, whose categories are the first axis."""
    batch_size, train_size = sample_sizes
    pooled_fractions = np.average([batch_fractions, train_fractions], axis=0, weights=sample_sizes)
    batch_terms = batch_size * rel_entr(batch_fractions, pooled_fractions)
    train_terms = train_size * rel_entr(train_fractions, pooled_fractions)
    return (batch_terms + train_terms).sum(axis=0)


def _compare_proportions(
    batch_fractions: np.ndarray,
    train_fractions: np.ndarray,
    sample_sizes: _SampleSizes,
    critical_value: float,
) -> tuple[int, float, bool]:
    """Apply a G test to each pair of proportions, and report the pair that changed most.

    Return its index, its Cohen's h and whether it has drifted. A drifted pair takes precedence.
    """
    batch_fractions = np.clip(batch_fractions, 0, 1)
    train_fractions = np.clip(train_fractions, 0, 1)
    effect_sizes = _compute_cohens_h(batch_fractions, train_fractions)
    statistics = _compute_log_likelihood_ratio(
        np.array([batch_fractions, 1 - batch_fractions]),
        np.array([train_fractions, 1 - train_fractions]),
        sample_sizes,
    )
    changes = np.abs(batch_fractions - train_fractions)
    is_large = (effect_sizes >= _MIN_EFFECT_SIZE) & (changes >= _MIN_PROPORTION_CHANGE)
    is_drift = is_large & (statistics > critical_value)
    index = int(np.argmax(changes + is_drift))
    return index, float(effect_sizes[index]), bool(is_drift[index])


def compute_effective_sample_sizes(
    batch_rows: float,
    train_rows: float,
    icc: tuple[float, ...],
    profile: ReferenceProfile,
    structure: BatchStructure,
) -> _SampleSizes:
    """Return the effective sample sizes of the batch and of the training data.

    `icc` holds a feature's intraclass correlations: one within groups or, for a time series,
    one for each window count in `WINDOW_COUNTS`. If it is empty, rows are independent.
    """
    if not icc:
        return batch_rows, train_rows
    if profile.time_column:
        # Treat the batch as one window of the largest size that fits in its duration.
        window_index = sum(1 / count > structure.relative_duration for count in WINDOW_COUNTS)
        batch_variance = icc[min(window_index, len(icc) - 1)]
        train_variance = icc[0] / WINDOW_COUNTS[0]
    else:
        batch_variance = icc[0] * structure.group_collision_probability
        train_variance = icc[0] * profile.group_collision_probability
    return 1 / (1 / batch_rows + batch_variance), 1 / (1 / train_rows + train_variance)


def _compute_critical_value(test_count: int) -> float:
    """Return the log-likelihood ratio that gives `test_count` tests the joint level `_ALPHA`.

    It is the two-sided Chernoff bound, with a Bonferroni correction.
    """
    return math.log(2 * max(test_count, 1) / _ALPHA)


def _detect_distribution_shift(
    feature: FeatureProfile,
    bin_counts: np.ndarray,
    sample_sizes: _SampleSizes,
    critical_value: float,
) -> _DriftResult:
    """Test the fraction of values above each bin edge or, for a factor, at each level."""
    batch_fractions = bin_counts / bin_counts.sum()
    train_fractions = np.array(feature.bin_fractions)
    if feature.bin_edges:
        batch_fractions = 1 - batch_fractions.cumsum()[:-1]
        train_fractions = 1 - train_fractions.cumsum()[:-1]
    bin_count = len(batch_fractions)
    correction = math.log(max(bin_count / _MAX_UNCORRECTED_BINS, 1))
    index, effect_size, is_drift = _compare_proportions(
        batch_fractions, train_fractions, sample_sizes, critical_value + correction
    )
    if not is_drift and not feature.bin_edges:
        # Many levels may have changed slightly, so apply one G test to all of them.
        has_increased = batch_fractions > train_fractions
        joint_effect_size = float(
            _compute_cohens_h(
                batch_fractions[has_increased].sum(), train_fractions[has_increased].sum()
            )
        )
        if joint_effect_size >= _MIN_EFFECT_SIZE:
            g_statistic = 2 * _compute_log_likelihood_ratio(
                batch_fractions, train_fractions, sample_sizes
            )
            if g_statistic > chdtri(bin_count - 1, math.exp(-critical_value)):
                return _DriftResult(
                    effect_size=joint_effect_size,
                    is_drift=True,
                    description="the distribution of its levels has changed",
                )

    if feature.bin_edges:
        bin_label = f"above {format_significant(feature.bin_edges[index], _EDGE_DIGITS)}"
    elif index < len(feature.levels):
        bin_label = repr(feature.levels[index])
    else:
        bin_label = "rare or new levels"
    batch_percent = format_percent(np.clip(batch_fractions[index], 0, 1))
    train_percent = format_percent(np.clip(train_fractions[index], 0, 1))
    description = (
        f"{batch_percent} of the values are {bin_label}, against {train_percent} in training"
    )
    return _DriftResult(effect_size=effect_size, is_drift=is_drift, description=description)


def _detect_increase(
    batch_fraction: float,
    train_fraction: float,
    sample_sizes: _SampleSizes,
    critical_value: float,
    label: str,
) -> _DriftResult:
    """Test whether a proportion has increased. In the description, `label` follows its value."""
    _, effect_size, is_drift = _compare_proportions(
        np.array([max(batch_fraction, train_fraction)]),
        np.array([train_fraction]),
        sample_sizes,
        critical_value,
    )
    description = f"{format_percent(batch_fraction)} {label}"
    return _DriftResult(effect_size=effect_size, is_drift=is_drift, description=description)


def _detect_value_drift(
    feature: FeatureProfile, column: Column, profile: ReferenceProfile, structure: BatchStructure
) -> tuple[float, list[_DriftResult]]:
    """Return the fraction of `column`'s non-missing values that are novel, and their test results.

    A novel value is an unseen level, or a number outside the training range.
    """
    bin_counts = feature.count_by_bin(column)
    batch_count = int(bin_counts.sum())
    train_count = feature.row_count * (1 - feature.missing_fraction)
    if feature.is_time_index or not batch_count or not train_count:
        return 0.0, []
    sample_sizes = compute_effective_sample_sizes(
        batch_count, train_count, feature.icc, profile, structure
    )
    critical_value = _compute_critical_value(len(profile.inputs))

    novelty_rate = np.count_nonzero(feature.is_novel(column)) / batch_count
    if isinstance(column, Levels):
        novelty_label = "of the values are new levels"
    else:
        bounds = " to ".join(format_significant(bound, _EDGE_DIGITS) for bound in feature.bounds)
        novelty_label = f"of the values are outside the range {bounds}"
    # For a time series, the training rate is already the maximum over the training windows.
    novelty_sizes = (batch_count, train_count) if profile.time_column else sample_sizes
    novelty = _detect_increase(
        novelty_rate, feature.novelty_rate, novelty_sizes, critical_value, novelty_label
    )
    shift = _detect_distribution_shift(feature, bin_counts, sample_sizes, critical_value)
    if novelty.is_drift and novelty_rate > 0.5:
        shift = replace(shift, description=None)
    results = [novelty, shift]

    is_constant = not isinstance(column, Levels) and np.nanmin(column) == np.nanmax(column)
    varied_in_training = max(feature.bin_fractions) < 1
    if (
        is_constant
        and varied_in_training
        and batch_count >= _MIN_CONSTANT_ROWS
        and structure.relative_duration > 2 * feature.max_constant_run_fraction
    ):
        results.append(
            _DriftResult(
                effect_size=shift.effect_size, is_drift=True, description="every value is the same"
            )
        )
    return novelty_rate, results


def compute_input_drift(
    columns: Columns,
    is_scored: np.ndarray,
    profile: ReferenceProfile,
    structure: BatchStructure,
    dependence: dict[str, float],
) -> pd.DataFrame:
    """Return a table with `DRIFT_COLUMNS` and one row per input, by descending `dependence`."""
    # Rows that a missing value makes unscorable were dropped from the training data too, so they
    # count only towards the fractions of missing values.
    unscored_rows = np.flatnonzero(~is_scored)
    unscored_columns = columns.take(unscored_rows)
    missing_masks = [
        is_missing(unscored_columns.get(name, feature.column_type))
        for name, feature in profile.inputs.items()
    ]
    is_compared = is_scored.copy()
    is_compared[unscored_rows] = ~np.any(missing_masks, axis=0)
    compared_columns = columns if is_compared.all() else columns.take(np.flatnonzero(is_compared))

    def build_table_row(name: str) -> list[object]:
        feature = profile.inputs[name]
        column = compared_columns.get(name, feature.column_type)
        novelty_rate, value_results = _detect_value_drift(feature, column, profile, structure)

        missing_count = np.count_nonzero(is_missing(columns.get(name, feature.column_type)))
        missing_fraction = missing_count / columns.row_count
        sample_sizes = compute_effective_sample_sizes(
            columns.row_count, feature.row_count, feature.missing_icc, profile, structure
        )
        missing_result = _detect_increase(
            missing_fraction,
            feature.missing_fraction,
            sample_sizes,
            _compute_critical_value(len(profile.inputs)),
            "of the rows have a missing value, against "
            f"{format_percent(feature.missing_fraction)} in training",
        )

        results = [missing_result, *value_results]
        descriptions = [
            result.description for result in results if result.is_drift and result.description
        ]
        is_factor = isinstance(column, Levels)
        return [
            dependence.get(name, np.nan),
            max(result.effect_size for result in results),
            missing_fraction,
            novelty_rate if is_factor else 0.0,
            0.0 if is_factor else novelty_rate,
            any(result.is_drift for result in results),
            "; ".join(descriptions),
        ]

    names = list(profile.inputs)
    rows = Executor.get_current().map(build_table_row, names, columns.row_count)
    table = pd.DataFrame(rows, index=pd.Index(names, name="column"), columns=DRIFT_COLUMNS)
    return table.astype({"drifted": bool}).sort_values("dependence", ascending=False, kind="stable")


def detect_prediction_shift(
    predicted: np.ndarray, weights: np.ndarray, profile: ReferenceProfile, structure: BatchStructure
) -> tuple[float, bool]:
    """Return the shift of the mean prediction in standard deviations, and whether it is drift."""
    train_mean, train_std = profile.prediction_moments
    if train_std <= 1e-6 * abs(train_mean):  # the predictions are constant
        return 0.0, False
    shift = float(np.average(predicted, weights=weights) - train_mean) / train_std
    features = profile.inputs.values()
    if any(feature.is_time_index for feature in features):
        return shift, False  # the model may only be extrapolating its trend
    max_icc = tuple(np.max([feature.icc for feature in features], axis=0)) if features else ()
    # Kish's effective sample size, whose design effect is applied to the training rows too.
    batch_rows = weights.sum() ** 2 / (weights @ weights)
    train_rows = profile.row_count * batch_rows / len(weights)
    batch_size, train_size = compute_effective_sample_sizes(
        batch_rows, train_rows, max_icc, profile, structure
    )
    variance_ratio = max(float(predicted.var()) / train_std**2, 1)
    shift_variance = variance_ratio * (1 / batch_size + 1 / train_size)
    is_drift = abs(shift) >= _MIN_PREDICTION_SHIFT and (
        shift**2 / shift_variance / 2 > _compute_critical_value(1)
    )
    return shift, bool(is_drift)


def compute_dependence(scorer: Scorer, background: BackgroundData) -> dict[str, float]:
    """Return each input's permutation importance on `background`, as a fraction of the total.

    An input's importance is the mean absolute change of the prediction, on the link scale, when
    that input is cyclically shifted between rows.
    """
    names = scorer.design.inputs
    input_count = max(len(names), 1)
    background_columns = convert_background_to_columns(background)
    row_count = background_columns.row_count
    affordable_permutations = _MAX_SYNTHETIC_VALUES // (row_count * input_count**2)
    permutation_count = int(np.clip(affordable_permutations, 1, _MAX_PERMUTATIONS))
    base_rows = np.tile(np.arange(row_count), permutation_count)
    shifted_rows = (base_rows + 1 + np.arange(permutation_count).repeat(row_count)) % row_count

    def predict_permuted(permuted_names: list[str | None]) -> np.ndarray:
        """Predict one copy of `base_rows` per name, with that input permuted (None: no input)."""

        def make_column(name: str, column_type: str) -> Column:
            rows = np.tile(base_rows, (len(permuted_names), 1))
            if name in permuted_names:
                rows[permuted_names.index(name)] = shifted_rows
            return background_columns.get(name, column_type)[rows.ravel()]

        with np.errstate(all="ignore"):
            return scorer.predict_link_from_columns(
                Columns.from_synthetic(len(permuted_names) * len(base_rows), make_column)
            )

    variants = [None, *names]
    chunk_size = max(_MAX_SYNTHETIC_VALUES // (len(base_rows) * input_count), 1)
    chunks = [
        predict_permuted(variants[start : start + chunk_size])
        for start in range(0, len(variants), chunk_size)
    ]
    original, *permuted = np.concatenate(chunks).reshape(len(variants), len(base_rows))
    mean_changes = np.array(
        [np.nan_to_num(np.abs(predicted - original), posinf=0).mean() for predicted in permuted]
    )
    fractions = mean_changes / (mean_changes.sum() or 1)
    return dict(zip(names, fractions.tolist(), strict=True))
