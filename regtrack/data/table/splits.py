"""Selection of the test rows and the folds: at random, by group, or by time.

A unit is a set of rows that a split cannot divide: a row, a group, a distinct time, or a time
period that shares no group with another.
"""

import math

import numpy as np

from ...errors import DataError

DEFAULT_FOLDS = 10  # the conventional choice, as in caret and glmnet
MIN_TRAINING_ROWS = 3  # an intercept, a slope and one residual degree of freedom
_STRATUM_COUNT = 4  # caret's createDataPartition cuts at five quantiles


def _assign_time_units(groups: np.ndarray | None, times: np.ndarray) -> np.ndarray:
    """Return each row's unit index, in time order. No time or group spans two units."""
    time_ranks = np.unique(times, return_inverse=True)[1]
    if groups is None:
        return time_ranks
    # A unit may end at a time only if no group that has started by then continues after it.
    last_rank_by_group = np.zeros(groups.max() + 1, dtype=int)
    np.maximum.at(last_rank_by_group, groups, time_ranks)
    last_rank_by_time = np.zeros(time_ranks.max() + 1, dtype=int)
    np.maximum.at(last_rank_by_time, time_ranks, last_rank_by_group[groups])
    is_unit_end = np.maximum.accumulate(last_rank_by_time) == np.arange(len(last_rank_by_time))
    return np.append(0, np.cumsum(is_unit_end))[time_ranks]


def _get_unit_name(groups: np.ndarray | None, times: np.ndarray | None) -> str:
    """Return the plural name of the units that a split cannot divide."""
    if times is None:
        return "rows" if groups is None else "groups"
    return "distinct times" if groups is None else "time periods that share no group"


def choose_test_rows(
    y: np.ndarray, test_size: float, seed: int, groups: np.ndarray | None, times: np.ndarray | None
) -> np.ndarray:
    """Return the mask of the test rows: the latest rows, random groups, or a stratified sample."""
    if not test_size:
        return np.zeros(len(y), dtype=bool)
    generator = np.random.default_rng([seed, 0])
    if times is not None:
        unit_ids = _assign_time_units(groups, times)
    elif groups is not None:
        group_ids = np.unique(groups, return_inverse=True)[1]
        unit_ids = generator.permutation(group_ids.max() + 1)[group_ids]
    else:
        return _choose_stratified_rows(y, test_size, generator)
    if not unit_ids.max():
        raise DataError(
            f"Too few {_get_unit_name(groups, times)} for a test set: the data has 1, and at least "
            "2 are required. Add data, or omit group= or time=."
        )
    training_row_counts = np.cumsum(np.bincount(unit_ids))[:-1]
    last_training_unit = np.abs(training_row_counts - (1 - test_size) * len(y)).argmin()
    return unit_ids > last_training_unit


def _choose_stratified_rows(
    y: np.ndarray, test_size: float, generator: np.random.Generator
) -> np.ndarray:
    """Return a mask of the fraction `test_size` of each quartile of `y`, and at least one row."""
    is_test = np.zeros(len(y), dtype=bool)
    quantiles = np.quantile(y, np.linspace(0, 1, _STRATUM_COUNT + 1)[1:-1])
    strata = np.searchsorted(quantiles, y)
    for stratum in range(_STRATUM_COUNT):
        indices = generator.permutation(np.flatnonzero(strata == stratum))
        # The tolerance keeps a rounding error from adding a training row.
        training_count = math.ceil(len(indices) * (1 - test_size) - 1e-9)
        is_test[indices[training_count:]] = True
    if not is_test.any():
        is_test[generator.integers(len(y))] = True
    return is_test


def _assign_units(
    row_count: int, groups: np.ndarray | None, times: np.ndarray | None
) -> np.ndarray:
    """Return each row's unit index. The rows of one unit are always in the same fold."""
    if times is not None:
        return _assign_time_units(groups, times)
    return np.arange(row_count) if groups is None else np.unique(groups, return_inverse=True)[1]


def count_max_folds(row_count: int, groups: np.ndarray | None, times: np.ndarray | None) -> int:
    """Return the largest possible fold count. With `times`, the first unit is never held out."""
    unit_count = int(_assign_units(row_count, groups, times).max()) + 1
    return unit_count if times is None else unit_count - 1


def _count_initial_units(unit_sizes: np.ndarray) -> int:
    """Return how many of the earliest units it takes to hold `MIN_TRAINING_ROWS` rows."""
    return int(np.searchsorted(np.cumsum(unit_sizes), MIN_TRAINING_ROWS)) + 1


def resolve_fold_count(
    cv: int | None, row_count: int, groups: np.ndarray | None, times: np.ndarray | None
) -> int:
    """Return `cv` or, if it is None, `DEFAULT_FOLDS` capped at what the training rows allow."""
    if cv is not None and not cv:
        return 0
    max_folds = count_max_folds(row_count, groups, times)
    default_limit = max_folds
    if times is not None:
        unit_sizes = np.bincount(_assign_time_units(groups, times))
        default_limit = len(unit_sizes) - _count_initial_units(unit_sizes)
    fold_count = cv or min(max(default_limit, 2), DEFAULT_FOLDS)
    if fold_count <= max_folds:
        return fold_count
    extra_units = int(times is not None)
    hint = f"Set cv to at most {max_folds}, or omit it."
    if max_folds < 2:
        hint = "Add data, lower test_size, or set cv=0 to skip cross-validation."
    raise DataError(
        f"Too few {_get_unit_name(groups, times)} for {fold_count} folds: the training data has "
        f"{max_folds + extra_units:,}, and at least {fold_count + extra_units:,} are required. "
        + hint
    )


def choose_folds(
    row_count: int, fold_count: int, seed: int, groups: np.ndarray | None, times: np.ndarray | None
) -> np.ndarray:
    """Return each row's split id, for `fold_count` folds or as many as the rows allow.

    With `times` there is one more split, the first, which is used only for training.
    """
    unit_ids = _assign_units(row_count, groups, times)
    unit_sizes = np.bincount(unit_ids)
    if times is None:
        split_count = min(fold_count, len(unit_sizes))
        return _assign_random_splits(unit_sizes, split_count, seed)[unit_ids]
    split_count = min(fold_count + 1, len(unit_sizes))
    return _assign_consecutive_splits(unit_sizes, split_count, row_count)[unit_ids]


def _assign_consecutive_splits(
    unit_sizes: np.ndarray, split_count: int, row_count: int
) -> np.ndarray:
    """Return each unit's split id, for splits of consecutive units and similar row counts."""
    unit_count = len(unit_sizes)
    split_ids = (np.cumsum(unit_sizes) - unit_sizes) * split_count // row_count
    if len(np.unique(split_ids)) < split_count:
        split_ids = np.arange(unit_count) * split_count // unit_count
    initial_count = min(_count_initial_units(unit_sizes), unit_count - (split_count - 1))
    if np.count_nonzero(split_ids == 0) < initial_count:  # the first fold would lack training rows
        later_count = unit_count - initial_count
        split_ids[:initial_count] = 0
        split_ids[initial_count:] = 1 + np.arange(later_count) * (split_count - 1) // later_count
    return split_ids


def _assign_random_splits(unit_sizes: np.ndarray, split_count: int, seed: int) -> np.ndarray:
    """Return each unit's split id. Serpentine assignment, largest first, balances row counts."""
    unit_count = len(unit_sizes)
    order = np.random.default_rng([seed, 1]).permutation(unit_count)
    order = order[np.argsort(-unit_sizes[order], kind="stable")]
    round_indices, offsets = np.divmod(np.arange(unit_count), split_count)
    split_ids = np.empty(unit_count, dtype=int)
    split_ids[order] = np.where(round_indices % 2, split_count - 1 - offsets, offsets)
    return split_ids
