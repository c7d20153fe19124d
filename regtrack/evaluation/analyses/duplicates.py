"""Detecting held-out rows that duplicate training rows.

The thresholds are judgements, set so that the check is not raised on healthy data.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ...models.base.report import Check
from ..results import Study

# Lower bounds on the duplicates that raise the check.
_MIN_DUPLICATE_FRACTION = 0.01  # of the held-out rows
_MIN_DUPLICATE_COUNT = 3
_MIN_EXCESS_RATIO = 3  # over the count that is expected from coincidental matches

# The resolution of the response is this quantile of the spacings of its distinct values.
_RESOLUTION_QUANTILE = 0.1
_MAX_ADJACENT_SPACING = 1.5  # as a multiple of the resolution, for two values to be adjacent


def check_duplicate_rows(
    study: Study, columns: Sequence[str], hashes: np.ndarray
) -> Iterator[Check]:
    """Yield a check if more held-out rows duplicate a training row than coincidence explains.

    `hashes` has a hash of `columns` for each row of `study.table`.
    """
    train_hashes = hashes[study.train.positions]
    test_hashes = hashes[study.test.positions]
    counts_by_stage = {"test": (int(np.isin(test_hashes, train_hashes).sum()), len(test_hashes))}
    if study.table.fold_count:
        counts_by_stage["cross-validation"] = _count_duplicates_across_folds(study, train_hashes)
    suspect_stages = {
        stage: (duplicate_count, row_count)
        for stage, (duplicate_count, row_count) in counts_by_stage.items()
        if duplicate_count >= max(_MIN_DUPLICATE_COUNT, _MIN_DUPLICATE_FRACTION * row_count)
    }
    if not suspect_stages:
        return
    sample = study.sample_training_columns(columns)
    pair_probability = _estimate_collision_probability(sample, study.response)
    match_probability = 1 - (1 - pair_probability) ** len(train_hashes)
    descriptions = [
        f"{duplicate_count:,} of {row_count:,} {stage} rows"
        for stage, (duplicate_count, row_count) in suspect_stages.items()
        if duplicate_count > _MIN_EXCESS_RATIO * match_probability * row_count
    ]
    if not descriptions:
        return
    hint = "Drop the duplicates"
    # In a time series, grouping would join all the rows between two duplicates.
    if study.table.groups is None and study.table.times is None:
        hint += ", or set group"
    yield Check(
        "duplicate_rows",
        f"{' and '.join(descriptions)} duplicate a training row, so the errors of flexible models "
        f"are underestimated. {hint}.",
    )


def _count_duplicates_across_folds(study: Study, train_hashes: np.ndarray) -> tuple[int, int]:
    """Return how many validation rows duplicate a training row of their fold, out of how many."""
    split_ids = study.table.split_ids[study.train.positions]
    is_repeated = pd.Series(train_hashes).duplicated(keep=False).to_numpy()
    folds = pd.Series(split_ids[is_repeated])
    folds_by_hash = folds.groupby(train_hashes[is_repeated])
    is_in_training = folds > folds_by_hash.transform("min")
    if study.table.times is None:  # later folds are training rows too
        is_in_training |= folds < folds_by_hash.transform("max")
    row_count = sum(validation_rows.row_count for _, validation_rows in study.train.split_folds())
    return int(is_in_training.sum()), row_count


def _estimate_collision_probability(sample: pd.DataFrame, response: str) -> float:
    """Return the probability that two independent rows are equal, as with a few discrete columns.

    It is estimated from the pairs that nearly match, because true duplicates do not add to those.
    """
    predictors = sample.drop(columns=response)
    if not predictors.shape[1]:
        return 1.0
    x_codes = pd.factorize(pd.util.hash_pandas_object(predictors, index=False))[0]
    y_codes = _encode_adjacency(sample[response].to_numpy())
    row_codes = x_codes * (y_codes.max() + 2) + y_codes
    # The probabilities that a pair of rows matches in the predictors, the response, or both.
    x_match = _compute_match_probability(x_codes, x_codes)
    y_match = _compute_match_probability(y_codes, y_codes)
    full_match = _compute_match_probability(row_codes, row_codes)
    no_match = 1 - x_match - y_match + full_match
    independent_match = 1.0
    if no_match > 0:
        independent_match = (x_match - full_match) * (y_match - full_match) / no_match
    # If the predictors constrain the response, an adjacent value is as likely as the same value.
    adjacent_match = _compute_match_probability(row_codes, row_codes + 1)
    return min(1.0, max(independent_match, adjacent_match))


def _encode_adjacency(values: np.ndarray) -> np.ndarray:
    """Return integers in the order of `values`, which differ by 1 only for adjacent values."""
    distinct_values, indices = np.unique(values, return_inverse=True)
    spacings = np.diff(distinct_values)
    resolution = np.quantile(spacings, _RESOLUTION_QUANTILE) if spacings.size else 0
    increments = np.where(spacings > _MAX_ADJACENT_SPACING * resolution, 2, 1)
    return np.append(0, np.cumsum(increments))[indices]


def _compute_match_probability(first: np.ndarray, second: np.ndarray) -> float:
    """Return the probability that random elements of `first` and `second` are equal."""
    first_frequencies = pd.Series(first).value_counts(normalize=True)
    second_frequencies = pd.Series(second).value_counts(normalize=True)
    return float((first_frequencies * second_frequencies).sum())
