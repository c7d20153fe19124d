"""Row hashes that still match after a file is saved again with fewer digits.

Numeric values are binned before they are hashed. The bins are as wide as possible while the
training rows stay distinct, and a rounded value is looked up in each bin that its original value
may have been in. A second hash, of narrower bins, rejects new rows that are only close to a
training row. Stored runs contain these hashes, so the arithmetic of `Binning.hash_rows` must
never change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..data.table.hashing import hash_normalized_column, hash_rows
from ..scoring.columns.arrays import DATE, NUMBER, Columns
from ..scoring.serialization import Json

# Binned columns per table. Each can double a row's candidate hashes, so a row has at most 64.
_MAX_BINNED_COLUMNS = 6
# The fraction of training rows that may have the same bins as another row. A judgement.
_MAX_COLLISION_RATE = 0.01
# Halvings of the bin widths. After 24, the bins are finer than single precision.
_MAX_HALVINGS = 24
# The width of the second hash's bins, relative to the first's. Part of the storage format.
_NARROW_WIDTH_RATIO = 1 / 16
# Rows in which distinct values are counted, to choose the binned columns. A judgement.
_CARDINALITY_SAMPLE_ROWS = 500
# Significant digits that are examined, and the relative error allowed: those of single precision.
_MAX_SIGNIFICANT_DIGITS = 7
_RELATIVE_TOLERANCE = 1e-7
# Integers below this magnitude are assumed to survive any rounding. A judgement.
_SMALL_INTEGER_LIMIT = 100


def get_last_digit_unit(values: np.ndarray) -> np.ndarray:
    """Return the unit of each value's last digit: 0.01 for 3.25, 100 for 1200, NaN for zero."""
    magnitudes = np.where(np.isfinite(values) & (np.abs(values) > 1e-300), np.abs(values), np.nan)
    first_digit_units = 10.0 ** np.floor(np.log10(magnitudes))
    last_digit_units = first_digit_units / 10 ** (_MAX_SIGNIFICANT_DIGITS - 1)
    for digit_index in reversed(range(_MAX_SIGNIFICANT_DIGITS - 1)):
        units = first_digit_units / 10**digit_index
        rounding_errors = np.abs(magnitudes - np.rint(magnitudes / units) * units)
        is_multiple = rounding_errors <= _RELATIVE_TOLERANCE * magnitudes
        last_digit_units = np.where(is_multiple, units, last_digit_units)
    return last_digit_units


def estimate_resolution(values: np.ndarray, quantile: float = 0.5) -> float:
    """Return a quantile of `get_last_digit_unit(values)`, or infinity if all units are NaN."""
    units = get_last_digit_unit(values)
    units = units[~np.isnan(units)]
    return float(np.quantile(units, quantile, method="lower")) if len(units) else np.inf


def estimate_collision_rate(exact_hashes: np.ndarray, binned_hashes: np.ndarray) -> float:
    """Estimate the fraction of distinct rows whose binned hash equals that of another row."""
    return 2 * (1 - len(np.unique(binned_hashes)) / len(np.unique(exact_hashes)))


@dataclass(frozen=True, kw_only=True)
class Bins:
    """The equal-width bins of one numeric column.

    Attributes
    ----------
    width : float
        The width of a bin.
    resolution : float
        The finest last-digit unit that is common in the training data.
    is_continuous : bool
        Whether over half of the training values are distinct.
    coarse_fraction : float
        The fraction of training values whose last-digit unit exceeds `width`.
    """

    width: float
    resolution: float
    is_continuous: bool
    coarse_fraction: float = 0.0

    @classmethod
    def from_list(cls, stored: Sequence[Json]) -> Bins:
        """Read the list that `to_list` returns. Its last item is optional."""
        return cls(
            width=stored[0],
            resolution=stored[1],
            is_continuous=stored[2],
            coarse_fraction=stored[3] if len(stored) > 3 else 0.0,
        )

    def to_list(self) -> list[Json]:
        """Return the stored form. Its order is part of the storage format."""
        return [self.width, self.resolution, self.is_continuous, self.coarse_fraction]


@dataclass(frozen=True, kw_only=True)
class Binning:
    """How a table's columns are binned before its rows are hashed.

    Attributes
    ----------
    unbinned_types : dict of str to str
        The column type of each column that rounding does not change.
    bins : dict of str to Bins
        The bins of each binned column.
    """

    unbinned_types: dict[str, str]
    bins: dict[str, Bins]

    @classmethod
    def fit(
        cls, sample: Columns, column_types: Mapping[str, str], training_row_count: int
    ) -> Binning:
        """Choose the bins from a `sample` of a study's `training_row_count` training rows."""
        unbinned_types = {}
        cardinalities = {}
        for name, column_type in column_types.items():
            column = sample.get(name, column_type)
            if column_type != NUMBER or _are_small_integers(column):
                unbinned_types[name] = column_type
            else:
                cardinalities[name] = len(np.unique(column[:_CARDINALITY_SAMPLE_ROWS]))

        ranked_names = sorted(cardinalities, key=cardinalities.__getitem__, reverse=True)
        initial_bins = {}
        for name in ranked_names[:_MAX_BINNED_COLUMNS]:
            values = sample.get(name, NUMBER)
            values = values[np.isfinite(values)]
            distinct_count = len(np.unique(values))
            if distinct_count > 1:
                initial_bins[name] = Bins(
                    width=float(np.abs(values - values.mean()).mean()) / 3,
                    resolution=estimate_resolution(values, 0.05),
                    is_continuous=distinct_count > sample.row_count / 2,
                )
        binning = cls(unbinned_types=unbinned_types, bins=initial_bins)
        if not initial_bins:
            return binning

        unbinned_hashes = binning._hash_unbinned_columns(sample)
        exact_hashes = unbinned_hashes + hash_rows(sample, dict.fromkeys(initial_bins, NUMBER))
        for _ in range(_MAX_HALVINGS):
            binned_hashes = unbinned_hashes + binning._hash_binned_columns(sample)
            if estimate_collision_rate(exact_hashes, binned_hashes) <= _MAX_COLLISION_RATE:
                break
            binning = binning._scale_widths(1 / 2)
        # The full training set is denser than the sample, so a bin's volume shrinks in proportion.
        sample_fraction = sample.row_count / training_row_count
        binning = binning._scale_widths(sample_fraction ** (1 / len(initial_bins)))

        final_bins = {}
        for name, bins in binning.bins.items():
            coarse_fraction = _compute_coarse_fraction(sample.get(name, NUMBER), bins.width)
            final_bins[name] = replace(bins, coarse_fraction=coarse_fraction)
        return replace(binning, bins=final_bins)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Json]) -> Binning:
        """Read the dictionary that `to_dict` returns."""
        return cls(
            unbinned_types=stored["whole"],
            bins={name: Bins.from_list(values) for name, values in stored["bins"].items()},
        )

    def to_dict(self) -> dict[str, Json]:
        """Return the stored form. Its keys are part of the storage format."""
        return {
            "whole": self.unbinned_types,
            "bins": {name: bins.to_list() for name, bins in self.bins.items()},
        }

    def hash_rows(self, columns: Columns) -> np.ndarray:
        """Return two 32-bit hashes per row: one of the wide bins and one of the narrow bins."""
        unbinned_hashes = self._hash_unbinned_columns(columns)
        narrow_binning = self._scale_widths(_NARROW_WIDTH_RATIO)
        wide_hashes = unbinned_hashes + self._hash_binned_columns(columns)
        narrow_hashes = unbinned_hashes + narrow_binning._hash_binned_columns(columns)
        return np.column_stack([wide_hashes, narrow_hashes]).astype(np.uint32)

    def match_rows(self, columns: Columns, hashes: np.ndarray) -> np.ndarray:
        """Return a mask of the rows that may have had one of `hashes` before being rounded."""
        narrow_binning = self._scale_widths(_NARROW_WIDTH_RATIO)
        is_wide_match, _ = self._look_up_rows(columns, hashes[:, 0])
        is_narrow_match, is_too_coarse = narrow_binning._look_up_rows(columns, hashes[:, 1])
        return is_wide_match & (is_narrow_match | is_too_coarse)

    def find_coarse_columns(self, columns: Columns) -> list[str]:
        """Return the columns that have lost so many digits that `match_rows` would miss rows."""
        coarse_names = []
        for name, bins in self.bins.items():
            values = columns.get(name, NUMBER)
            values = values[np.isfinite(values) & (values != 0)]
            # A column of few values, such as one month's interest rate, can be round at random.
            if not len(values) or (not bins.is_continuous and len(np.unique(values)) <= 3):
                continue
            # The last term is four standard errors of a proportion, at their maximum.
            max_fraction = bins.coarse_fraction + 0.1 + 2 / len(values) ** 0.5
            if _compute_coarse_fraction(values, bins.width) > max_fraction:
                coarse_names.append(name)
        return coarse_names

    def _scale_widths(self, factor: float) -> Binning:
        scaled_bins = {
            name: replace(bins, width=bins.width * factor) for name, bins in self.bins.items()
        }
        return replace(self, bins=scaled_bins)

    def _hash_unbinned_columns(self, columns: Columns) -> np.ndarray:
        hashes = np.zeros(columns.row_count, dtype=np.uint64)
        for name, column_type in self.unbinned_types.items():
            column = columns.get(name, column_type)
            if column_type == DATE:
                # Keep only the day: a spreadsheet often drops the seconds, or the time of day.
                column = np.floor(column + 1e-6)
            hashes += hash_normalized_column(name, column)
        return hashes

    def _hash_bin_indices(self, name: str, values: np.ndarray) -> np.ndarray:
        return hash_normalized_column(name, np.rint(values / self.bins[name].width))

    def _hash_binned_columns(self, columns: Columns) -> np.ndarray:
        hashes = np.zeros(columns.row_count, dtype=np.uint64)
        for name in self.bins:
            hashes += self._hash_bin_indices(name, columns.get(name, NUMBER))
        return hashes

    def _look_up_rows(self, columns: Columns, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the rows that match, and of those too coarse to rule out a match."""
        # A row has one candidate hash per combination of bins that its values may have been in.
        candidate_rows = np.arange(columns.row_count)
        candidate_hashes = self._hash_unbinned_columns(columns)
        is_too_coarse = np.zeros(columns.row_count, dtype=bool)
        for name, bins in self.bins.items():
            values = columns.get(name, NUMBER)
            # A zero has no last digit, so it is assumed to have its column's resolution.
            units = np.where(values == 0, estimate_resolution(values), get_last_digit_unit(values))
            rounding_errors = np.where(units > bins.resolution, units / 2, 0)
            max_errors = rounding_errors + _RELATIVE_TOLERANCE * np.abs(values)
            is_too_coarse |= max_errors > bins.width / 2
            tolerances = np.fmin(max_errors, bins.width / 2)
            lower_hashes = self._hash_bin_indices(name, values - tolerances)[candidate_rows]
            upper_hashes = self._hash_bin_indices(name, values + tolerances)[candidate_rows]
            spans_two_bins = lower_hashes != upper_hashes
            candidate_hashes = np.concatenate(
                [candidate_hashes + lower_hashes, (candidate_hashes + upper_hashes)[spans_two_bins]]
            )
            candidate_rows = np.concatenate([candidate_rows, candidate_rows[spans_two_bins]])
        matched_rows = candidate_rows[np.isin(candidate_hashes.astype(np.uint32), hashes)]
        return np.isin(np.arange(columns.row_count), matched_rows), is_too_coarse


def _compute_coarse_fraction(values: np.ndarray, bin_width: float) -> float:
    """Return the fraction of non-zero values whose last-digit unit exceeds `bin_width`."""
    units = get_last_digit_unit(values)
    return float((units > bin_width).sum() / max(np.isfinite(units).sum(), 1))


def _are_small_integers(values: np.ndarray) -> bool:
    return not ((np.abs(values) >= _SMALL_INTEGER_LIMIT) | (values % 1 > 0)).any()
