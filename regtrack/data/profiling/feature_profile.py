"""Computing the training distribution of each of a model's inputs."""

from dataclasses import replace

import numpy as np

from ...scoring.columns.arrays import DATE, Column, Levels, is_missing
from ...scoring.rounding import round_to_grid
from ..table.sample import RowSample
from .reference_profile import WINDOW_COUNTS, FeatureProfile, hash_levels

# These limits are judgements.
_MAX_BIN_EDGES = 20  # one at every fifth percentile
_MAX_NAMED_LEVELS = 50  # levels that are stored by name
_MIN_NAMED_LEVEL_ROWS = 5  # a rarer level may identify a person
_MAX_LEVEL_HASHES = 100_000  # bounds the size of a saved profile
_MIN_GRID_UNITS = 50  # across a column's range; bounds the rounding of a bin edge or a bound
_MIN_ROWS_PER_WINDOW = 4  # for an intraclass correlation to be estimated
_MIN_ICC_Z_SCORE = 4  # standard deviations of overdispersion, below which the ICC is set to 0
_DEFAULT_MISSING_ICC = 0.05  # assumed if it cannot be estimated: missing values often come in runs


def compute_feature_profile(sample: RowSample, name: str, column_type: str) -> FeatureProfile:
    """Return the profile of the column `name`, which is cached on `sample`."""
    return sample.cache.get_or_compute(
        (compute_feature_profile, name, column_type),
        lambda: _build_profile(sample, name, column_type),
    )


def add_dropped_missing_fraction(profile: FeatureProfile, fraction: float) -> FeatureProfile:
    """Record the `fraction` of rows that were dropped, and so not sampled, for a missing value."""
    if profile.missing_fraction or not fraction:
        return profile
    missing_icc = (_DEFAULT_MISSING_ICC,) * len(profile.missing_icc)
    return replace(profile, missing_fraction=fraction, missing_icc=missing_icc)


def compute_group_collision_probability(groups: np.ndarray) -> float:
    """Return the probability that two random rows are in the same group (Simpson's index)."""
    group_fractions = np.unique(groups, return_counts=True)[1] / len(groups)
    return float((group_fractions**2).sum())


def _build_profile(sample: RowSample, name: str, column_type: str) -> FeatureProfile:
    table = sample.rows.table
    column = sample.block.columns.get(name, column_type)
    full_column = table.source.partitions[0].get(name, column_type)[sample.rows.positions]
    profile = FeatureProfile(
        column_type=column_type,
        row_count=sample.row_count,
        missing_fraction=float(is_missing(column).mean()),
    )
    if isinstance(column, Levels):
        profile = _add_levels(profile, column, full_column)
    else:
        profile = _add_numeric_bins(profile, column, full_column)
    counts = profile.count_by_bin(column)
    groups, times = table.get_groups_and_times(sample.block.positions)
    profile = replace(
        profile,
        bin_fractions=tuple((counts / (counts.sum() or 1)).round(6).tolist()),
        novelty_rate=_estimate_novelty_rate(column, groups),
        is_time_index=column_type == DATE,
    )
    if times is not None:
        time_order = sample.cache.get_or_compute((_sort_by_time,), lambda: _sort_by_time(times))
        return _add_time_statistics(profile, column[time_order], name == table.role_columns.time)
    if groups is None:
        return profile
    return _add_iccs(profile, column, [np.unique(groups, return_inverse=True)[1]])


def _sort_by_time(times: np.ndarray) -> np.ndarray:
    """Return the indices that sort `times`."""
    return np.argsort(times, kind="stable")


def _add_levels(profile: FeatureProfile, column: Levels, full_column: Levels) -> FeatureProfile:
    """Add the frequent levels of the sampled `column`, and the level hashes of `full_column`."""
    counts = np.bincount(column.codes + 1, minlength=len(column.names) + 1)[1:]
    top_codes = np.argsort(-counts, kind="stable")[:_MAX_NAMED_LEVELS]
    levels = tuple(
        column.names[code] for code in top_codes if counts[code] >= _MIN_NAMED_LEVEL_ROWS
    )
    hashes = hash_levels(full_column)[np.unique(full_column.codes[full_column.codes >= 0])]
    return replace(profile, levels=levels, level_hashes=np.sort(hashes[:_MAX_LEVEL_HASHES]))


def _add_numeric_bins(
    profile: FeatureProfile, column: np.ndarray, full_column: np.ndarray
) -> FeatureProfile:
    """Add quantile bins of the sampled `column`, and the bounds of `full_column`.

    Edges and bounds are rounded to a grid, unless several rows share the value.
    """
    values = np.sort(column[np.isfinite(column)])
    if not values.size:
        return profile
    extremes = np.array([float(np.nanmin(full_column)), float(np.nanmax(full_column))])
    quantiles = values[np.arange(_MAX_BIN_EDGES) * len(values) // _MAX_BIN_EDGES]
    value_range = values[-1] - values[0]
    spread = quantiles[-1] - quantiles[1] or value_range or abs(values[0]) or 1.0
    bin_edges = np.unique(round_to_grid(quantiles, values, spread / _MIN_GRID_UNITS))
    # Bounds are rounded outwards, and more coarsely if an outlier widens the range.
    max_unit = max(value_range, spread) / _MIN_GRID_UNITS
    bounds = round_to_grid(extremes, values, max_unit, directions=(-1, 1))
    return replace(profile, bin_edges=tuple(bin_edges.tolist()), bounds=tuple(bounds.tolist()))


def _estimate_novelty_rate(column: Column, groups: np.ndarray | None) -> float:
    """Return the fraction of rows that would be novel if they, or their group, were held out.

    For a factor this is the Good-Turing estimate. A new number is outside the range of n
    exchangeable ones with probability 2 / (n + 1).
    """
    is_observed = ~is_missing(column)
    cluster_ids = np.flatnonzero(is_observed) if groups is None else groups[is_observed]
    if not cluster_ids.size:
        return 0.0
    if not isinstance(column, Levels):
        cluster_count = len(cluster_ids) if groups is None else len(np.unique(cluster_ids))
        return 2 / (1 + cluster_count)
    codes = column.codes[is_observed]
    cluster_by_level = np.zeros(len(column.names), dtype=int)  # any one that has the level
    cluster_by_level[codes] = cluster_ids
    is_shared_level = np.bincount(codes, cluster_ids != cluster_by_level[codes]) > 0
    return float((~is_shared_level[codes]).mean())


def _add_time_statistics(
    profile: FeatureProfile, column: Column, is_time_column: bool
) -> FeatureProfile:
    """Add how `column`, which is in time order, varied during training, as it may do again."""
    row_count = profile.row_count
    ranks = np.arange(row_count)
    is_observed = ~is_missing(column)
    values = column.codes if isinstance(column, Levels) else column

    novelty_rate = profile.novelty_rate
    window_ids = ranks * WINDOW_COUNTS[0] // row_count
    for window_id in range(2, WINDOW_COUNTS[0]):
        earlier = values[is_observed & (window_ids < window_id)]
        current = values[is_observed & (window_ids == window_id)]
        if not earlier.size or not current.size:
            continue
        if isinstance(column, Levels):
            is_seen = np.isin(current, earlier)
        else:
            is_seen = (earlier.min() <= current) & (current <= earlier.max())
        novelty_rate = max(novelty_rate, float((~is_seen).mean()))

    changes = np.diff(values[is_observed])
    if isinstance(column, Levels):  # each level is one contiguous run, as a month is in a year
        is_monotonic = np.count_nonzero(changes) == len(np.unique(values[is_observed])) - 1
    else:
        is_monotonic = (changes >= 0).all() or (changes <= 0).all()
    is_time_index = profile.is_time_index or is_time_column or bool(is_monotonic and changes.any())
    run_lengths = np.diff(np.flatnonzero(changes), prepend=-1, append=len(changes))
    profile = replace(
        profile,
        novelty_rate=novelty_rate,
        is_time_index=is_time_index,
        max_constant_run_fraction=float(run_lengths.max() / row_count),
    )
    clusterings = [
        ranks * window_count // row_count
        for window_count in WINDOW_COUNTS
        if window_count * _MIN_ROWS_PER_WINDOW <= row_count
    ]
    return _add_iccs(profile, column, clusterings)


def _add_iccs(
    profile: FeatureProfile, column: Column, clusterings: list[np.ndarray]
) -> FeatureProfile:
    """Add the intraclass correlations for each array of cluster ids in `clusterings`."""
    bin_ids = profile.assign_bins(column) + 1  # bin 0 holds the missing values
    bin_count = len(profile.bin_fractions) + 1
    iccs = []
    missing_iccs = []
    for cluster_ids in clusterings:
        cell_count = (cluster_ids.max() + 1) * bin_count
        flat_counts = np.bincount(cluster_ids * bin_count + bin_ids, minlength=cell_count)
        counts = flat_counts.reshape(-1, bin_count)
        value_counts = counts[:, 1:]
        # An indicator is a level of a factor, or a number being at most a bin edge.
        indicator_counts = value_counts if isinstance(column, Levels) else value_counts.cumsum(1)
        iccs.append(_estimate_max_icc(indicator_counts, value_counts.sum(axis=1)))
        missing_iccs.append(_estimate_max_icc(counts[:, :1], counts.sum(axis=1)))
    return replace(profile, icc=tuple(iccs), missing_icc=tuple(missing_iccs))


def _estimate_max_icc(counts: np.ndarray, cluster_sizes: np.ndarray) -> float:
    """Return the largest intraclass correlation of several binary indicators.

    This is a moment estimate from the overdispersion of Pearson's chi-squared statistic, or 0 if
    that is not statistically significant. `counts` has shape (clusters, indicators).
    """
    is_nonempty = cluster_sizes > 0
    counts = counts[is_nonempty]
    cluster_sizes = cluster_sizes[is_nonempty, None]
    fractions = counts.sum(axis=0) / (cluster_sizes.sum() or 1)
    df = len(cluster_sizes) - 1
    is_varying = (fractions > 0) & (fractions < 1)
    if df < 1 or not is_varying.any() or cluster_sizes.max() < 2:
        return 0.0
    expected = cluster_sizes * fractions[is_varying]
    variances = expected * (1 - fractions[is_varying])
    chi_squared = ((counts[:, is_varying] - expected) ** 2 / variances).sum(axis=0)
    overdispersion = chi_squared.max() / df - 1
    if overdispersion < _MIN_ICC_Z_SCORE * (2 / df) ** 0.5:
        return 0.0
    return round(min(float(overdispersion / (cluster_sizes.mean() - 1)), 1.0), 6)
