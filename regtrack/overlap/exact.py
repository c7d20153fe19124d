"""Distinguishing copies of training rows from new rows that equal them by coincidence."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from ..data.table.hashing import hash_normalized_column, hash_rows
from ..scoring.columns.arrays import Columns
from .approximate import estimate_resolution

# Draws of the permutation test. A judgement: only their mean and standard deviation are used.
_PERMUTATION_COUNT = 50
# The fraction of keys that two samples may share before that is evidence of reuse. A judgement.
_MAX_SHARED_FRACTION = 0.05


def find_exact_copies(
    columns: Columns,
    column_types: Mapping[str, str],
    hashes: np.ndarray,
    training_hashes: np.ndarray,
) -> np.ndarray:
    """Return a mask of the rows that are copies of training rows. `hashes` hash `columns`."""
    is_equal = np.isin(hashes, training_hashes)
    if not is_equal.any():
        return is_equal
    if not _are_coincidences_likely(columns, column_types, is_equal, training_hashes):
        return is_equal
    # In discrete data, a row is a copy only as many times as it occurs in the training data.
    training_counts = pd.Series(training_hashes).value_counts().reindex(hashes, fill_value=0)
    occurrence_indices = pd.Series(hashes).groupby(hashes).cumcount()
    is_copy = occurrence_indices.to_numpy() < training_counts.to_numpy()
    has_all_training_rows = is_copy.sum() == len(training_hashes)
    # A much larger sample would contain every training row by coincidence.
    if has_all_training_rows and len(hashes) <= 2 * len(training_hashes):
        return is_copy
    if _compute_excess_overlap(training_hashes, hashes, z_score=3) > 0:
        return is_copy
    return np.zeros_like(is_equal)


def _are_coincidences_likely(
    columns: Columns,
    column_types: Mapping[str, str],
    is_equal: np.ndarray,
    training_hashes: np.ndarray,
) -> bool:
    """Return whether rows often equal training rows even after every column is shuffled."""
    rng = np.random.default_rng(0)
    shuffled_hashes = np.zeros(columns.row_count, dtype=np.uint64)
    for name, column_type in column_types.items():
        shuffled_hashes += rng.permutation(hash_rows(columns, {name: column_type}))
    shuffled_match_count = np.isin(shuffled_hashes, training_hashes).sum()
    # Real columns are correlated, so real rows coincide several times as often as shuffled rows.
    return bool(5 * shuffled_match_count >= max(is_equal.sum(), 10))


def _compute_excess_overlap(first: np.ndarray, second: np.ndarray, z_score: float) -> float:
    """Return the number of values that two samples share, minus its critical value.

    This is a permutation test: the samples are pooled and split again at random. The critical
    value is `z_score` standard deviations above the mean overlap of the random splits.
    """
    value_codes = np.unique(np.concatenate([first, second]), return_inverse=True)[1]
    pooled_counts = np.bincount(value_codes)
    is_repeated = pooled_counts > 1
    repeated_counts = pooled_counts[is_repeated]
    observed_counts = np.bincount(value_codes[: len(first)], minlength=len(pooled_counts))
    # Values that occur once cannot be shared, so they form a single, last category.
    category_counts = np.append(repeated_counts, (~is_repeated).sum())

    def count_shared(counts_in_first: np.ndarray) -> int:
        return int(np.minimum(counts_in_first, repeated_counts - counts_in_first).sum())

    rng = np.random.default_rng(0)
    null_overlaps = [
        count_shared(rng.multivariate_hypergeometric(category_counts, len(first))[:-1])
        for _ in range(_PERMUTATION_COUNT)
    ]
    observed_overlap = count_shared(observed_counts[is_repeated])
    return float(observed_overlap - np.mean(null_overlaps) - z_score * np.std(null_overlaps))


def has_significant_overlap(
    keys: np.ndarray, training_keys: np.ndarray, sample_fraction: float = 1.0
) -> bool:
    """Return whether far more `keys` are in `training_keys` than coincidence explains.

    `training_keys` come from the fraction `sample_fraction` of a model's training rows.
    """
    possible_count = min(len(keys) * sample_fraction, len(training_keys))
    allowed_count = max(_MAX_SHARED_FRACTION * possible_count, 2)
    shared_count = int(np.isin(keys, training_keys).sum())
    return (
        shared_count > allowed_count
        and _compute_excess_overlap(training_keys, keys, z_score=4) > allowed_count
    )


def has_significant_value_overlap(
    values: np.ndarray, training_values: np.ndarray, sample_fraction: float = 1.0
) -> bool:
    """Apply `has_significant_overlap` to numbers, rounded to the resolution of `values`."""
    values = values[np.isfinite(values)]
    units = {estimate_resolution(values, quantile) for quantile in (0.25, 0.5, 0.9)} - {np.inf}
    return any(
        has_significant_overlap(
            np.rint(values / unit), np.rint(training_values / unit), sample_fraction
        )
        for unit in units
    )


def iter_leave_one_out_hashes(
    columns: Columns, column_types: Mapping[str, str], response: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each predictor's name with the row hashes of all the other columns.

    Editing that predictor does not change them. Stored runs contain these hashes, so the
    arithmetic must never change.
    """
    row_hashes = hash_rows(columns, column_types)
    for name, column_type in column_types.items():
        if name == response:
            continue
        other_hashes = row_hashes - hash_rows(columns, {name: column_type})
        truncated_hashes = other_hashes >> np.uint64(12)  # 52 bits are exact in a float
        # Hash again, or the difference from the full row hash would reveal the predictor's value.
        yield name, hash_normalized_column(name, truncated_hashes.astype(float)).astype(np.uint32)
