"""Grouping features that are so correlated that a model may use either, and must move together."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from scipy.stats import rankdata

from ..data.table.sample import RowSample
from ..scoring.columns.arrays import DATE, Column, Levels, is_missing
from .permutation_importance import FeatureGroup, PermutationEvaluator

# These constants are judgements. Similarity is the absolute value of Spearman's correlation or, for
# unordered factors, Goodman and Kruskal's lambda.
_MIN_GROUP_SIMILARITY = 0.97  # below which two columns never move together
_MIN_DUPLICATE_SIMILARITY = 0.995  # from which only effects of opposite sign separate two columns
_MIN_COVARIATE_SIMILARITY = 0.9  # from which a sentence says that a column is held fixed
_MAX_TESTED_MERGES = 60  # the least similar; with more, each would get too few rows for a test
_MAX_COMPARED_ROWS = 2000  # on which two columns are compared
# Bounds on the pairs of columns that are compared as factors.
_MAX_COMPARED_LEVELS = 100
_MIN_ROWS_PER_LEVEL = 5
_MAX_LEVEL_COUNT_RATIO = 1.25
_MIN_LEVEL_COUNT_RATIO = 0.8


@dataclass(frozen=True, kw_only=True)
class _ClusterMerge:
    """One step of the complete-linkage clustering of columns."""

    first: FeatureGroup
    second: FeatureGroup
    similarity: float


def group_correlated_features(
    names: Sequence[str], evaluator: PermutationEvaluator
) -> list[FeatureGroup]:
    """Partition `names` into groups of correlated features whose effects cannot be separated."""
    sample = evaluator.sample
    merges = sample.get_or_compute(
        (_find_merges, frozenset(names)), lambda: _find_merges(sample, names)
    )
    separable = _select_separable(merges, evaluator)
    groups: set[FeatureGroup] = {(name,) for name in names}
    for merge in merges:
        if merge not in separable and groups >= {merge.first, merge.second}:
            groups -= {merge.first, merge.second}
            groups.add(merge.first + merge.second)
    index_by_name = {name: index for index, name in enumerate(names)}
    sorted_groups = (tuple(sorted(group, key=index_by_name.__getitem__)) for group in groups)
    return sorted(sorted_groups, key=lambda group: index_by_name[group[0]])


def match_correlated_values(
    sample: RowSample, name: str, source_name: str, source_values: np.ndarray
) -> Column:
    """Return the values of column `name` that correspond to `source_values` of `source_name`.

    Numbers are matched by quantile, which is exact if one is a monotonic function of the other.
    """
    keys, matches = _build_lookup_table(sample, name, source_name)
    if not isinstance(matches, Levels) and len(np.unique(matches)) > len(keys) / 2:
        return np.interp(source_values, keys, matches)
    midpoints = (keys[1:] + keys[:-1]) / 2
    return matches[midpoints.searchsorted(source_values)]


def find_covariate(sample: RowSample, name: str, candidates: Sequence[str]) -> str | None:
    """Return the numeric candidate that is most correlated with column `name`, if strongly so."""
    numeric_names = [
        candidate
        for candidate in candidates
        if not isinstance(sample.get_column(candidate), Levels)
    ]
    if not numeric_names or isinstance(sample.get_column(name), Levels):
        return None
    ranks = _standardize_ranks(_sample_values(sample, [name, *numeric_names]))
    correlations = np.abs(ranks[1:] @ ranks[0])
    is_strong = correlations.max() >= _MIN_COVARIATE_SIMILARITY
    return numeric_names[correlations.argmax()] if is_strong else None


def _to_floats(column: Column) -> np.ndarray:
    if isinstance(column, Levels):
        return column.lookup(np.arange(len(column.names)), np.nan)
    return column


def _get_compared_rows(sample: RowSample) -> np.ndarray:
    return sample.shuffled_indices[:_MAX_COMPARED_ROWS]


def _sample_values(sample: RowSample, names: Sequence[str]) -> np.ndarray:
    """Return a matrix with a row for each of `names`, holding its values in the compared rows."""
    rows = _get_compared_rows(sample)
    return np.array([_to_floats(sample.get_column(name)[rows]) for name in names])


def _build_lookup_table(
    sample: RowSample, name: str, source_name: str
) -> tuple[np.ndarray, Column]:
    """Return the distinct values of column `source_name`, and the matching values of `name`."""
    column = sample.get_column(name)[_get_compared_rows(sample)]
    keys, values = _sample_values(sample, [source_name, name])
    rows = np.flatnonzero(~np.isnan(keys) & ~np.isnan(values))
    if not rows.size:
        return np.zeros(1), column[:1]
    rows = rows[np.lexsort((values[rows], keys[rows]))]
    distinct_keys, starts, counts = np.unique(keys[rows], return_index=True, return_counts=True)
    if not isinstance(column, Levels) and not isinstance(sample.get_column(source_name), Levels):
        is_increasing = _compute_correlation_sign(keys[rows], values[rows]) >= 0
        rows = rows[np.argsort(values[rows] if is_increasing else -values[rows])]
    return distinct_keys, column[rows[starts + counts // 2]]


def _compute_correlation_sign(first: np.ndarray, second: np.ndarray) -> float:
    """Return the sign of the rank correlation."""
    ranks = _standardize_ranks(np.array([first, second]))
    return np.sign(ranks[0] @ ranks[1])


def _derive_columns(
    sample: RowSample, names: FeatureGroup, source_name: str, rows: np.ndarray
) -> dict[str, Column]:
    """Return the columns `names` at `rows` as functions of `source_name`.

    A row keeps its original value where either column is missing.
    """
    keys = _to_floats(sample.get_column(source_name)[rows])
    derived: dict[str, Column] = {}
    for name in names:
        original = sample.get_column(name)[rows]
        matched = match_correlated_values(sample, name, source_name, keys)
        has_missing = np.isnan(keys) | is_missing(original)
        values = np.where(has_missing, _to_floats(original), _to_floats(matched))
        if isinstance(original, Levels):
            derived[name] = replace(original, codes=np.nan_to_num(values, nan=-1).astype(int))
        else:
            derived[name] = values
    return derived


def _is_function_of(sample: RowSample, name: str, source_name: str) -> bool:
    derived = _derive_columns(sample, (name,), source_name, _get_compared_rows(sample))[name]
    return np.array_equal(_to_floats(derived), _sample_values(sample, [name])[0], equal_nan=True)


def _select_separable(
    merges: Sequence[_ClusterMerge], evaluator: PermutationEvaluator
) -> set[_ClusterMerge]:
    """Return the merges whose two sides have independent effects.

    Each side in turn is replaced by a function of the other. It has an independent effect if the
    held-out predictions then lose information. Between columns that differ by little more than
    rounding, that counts only if the effects are opposed, so that a joint one would have the wrong
    sign for one of them.
    """
    sample = evaluator.sample
    tested_merges = [
        merge
        for merge in merges
        if evaluator.used_names.intersection(merge.first + merge.second)
        and not _is_function_of(sample, merge.first[0], merge.second[0])
        and not _is_function_of(sample, merge.second[0], merge.first[0])
    ][-_MAX_TESTED_MERGES:]
    if not tested_merges:
        return set()
    sides = [
        pair
        for merge in tested_merges
        for pair in ((merge.first, merge.second), (merge.second, merge.first))
    ]
    rows = evaluator.sample_held_out(evaluator.row_budget // 2 // len(sides))
    replacements = [_derive_columns(sample, names, others[0], rows) for names, others in sides]
    full, *reduced_by_side = evaluator.predict_held_out(rows, [{}, *replacements])
    signs = []  # of each side's independent effect, or 0 if it has none
    for (names, _), replacement, reduced in zip(sides, replacements, reduced_by_side, strict=True):
        name = names[0]
        residuals = _to_floats(sample.get_column(name)[rows]) - _to_floats(replacement[name])
        sign = np.sign(np.nansum(residuals * (full - reduced)))
        signs.append(sign if evaluator.has_incremental_information(rows, full, reduced) else 0)

    separable = set()
    for merge, first_sign, second_sign in zip(tested_merges, signs[::2], signs[1::2], strict=True):
        pair_names = [merge.first[0], merge.second[0]]
        # Two dates can be close in rank and still fall on different weekdays.
        are_dates = all(sample.get_column_type(name) == DATE for name in pair_names)
        if are_dates or merge.similarity < _MIN_DUPLICATE_SIMILARITY:
            is_separable = first_sign or second_sign
        else:
            correlation_sign = _compute_correlation_sign(*_sample_values(sample, pair_names))
            is_separable = first_sign * second_sign * correlation_sign < 0
        if is_separable:
            separable.add(merge)
    return separable


def _find_merges(sample: RowSample, names: Sequence[str]) -> list[_ClusterMerge]:
    """Return the merges of clusters in which all columns are similar, the most similar first."""
    if len(names) < 2:
        return []
    distances = np.clip(1 - _compute_similarity_matrix(sample, names), 0, 1)
    tree = linkage(squareform(distances, checks=False), "complete")
    clusters: list[FeatureGroup] = [(name,) for name in names]
    merges = []
    for first_index, second_index, distance, _ in tree[tree[:, 2] <= 1 - _MIN_GROUP_SIMILARITY]:
        merge = _ClusterMerge(
            first=clusters[int(first_index)],
            second=clusters[int(second_index)],
            similarity=1 - distance,
        )
        merges.append(merge)
        clusters.append(merge.first + merge.second)
    return merges


def _compute_similarity_matrix(sample: RowSample, names: Sequence[str]) -> np.ndarray:
    values = _sample_values(sample, names)
    codes = [np.unique(np.nan_to_num(row, nan=np.inf), return_inverse=True)[1] for row in values]
    level_counts = np.array([column_codes.max() + 1 for column_codes in codes])
    is_factor = np.array([isinstance(sample.get_column(name), Levels) for name in names])
    is_unordered = is_factor & (level_counts > 2)

    ranks = _standardize_ranks(values)
    similarity = np.abs(ranks @ ranks.T)
    similarity[is_unordered] = 0
    similarity[:, is_unordered] = 0
    max_levels = min(_MAX_COMPARED_LEVELS, values.shape[1] / _MIN_ROWS_PER_LEVEL)
    discrete_indices = np.flatnonzero(level_counts <= max_levels)
    unordered_indices = discrete_indices[is_unordered[discrete_indices]]
    for first, second in itertools.product(unordered_indices, discrete_indices):
        count_ratio = level_counts[first] / level_counts[second]
        if first != second and _MIN_LEVEL_COUNT_RATIO <= count_ratio <= _MAX_LEVEL_COUNT_RATIO:
            association = _compute_goodman_kruskal_lambda(codes[first], codes[second])
            similarity[first, second] = association
            similarity[second, first] = association
    return similarity


def _standardize_ranks(values: np.ndarray) -> np.ndarray:
    """Return rows whose dot products are Spearman's correlations. NaN takes the middle rank."""
    is_nan = np.isnan(values)
    ranks = rankdata(np.where(is_nan, np.inf, values), axis=1)
    middle_ranks = ((~is_nan).sum(axis=1, keepdims=True) + 1) / 2
    ranks = np.where(is_nan, 0, ranks - middle_ranks)
    return ranks / np.maximum(np.linalg.norm(ranks, axis=1, keepdims=True), 1e-12)


def _compute_goodman_kruskal_lambda(first_codes: np.ndarray, second_codes: np.ndarray) -> float:
    """Return Goodman and Kruskal's lambda, in the direction that predicts less well."""
    contingency_table = np.zeros((first_codes.max() + 1, second_codes.max() + 1))
    np.add.at(contingency_table, (first_codes, second_codes), 1)
    lambdas = []
    for counts in (contingency_table, contingency_table.T):
        modal_count = counts.sum(axis=0).max()
        error_reduction = counts.max(axis=1).sum() - modal_count
        lambdas.append(error_reduction / max(len(first_codes) - modal_count, 1))
    return min(lambdas)
