"""The reference profile: training statistics that are saved with a model, for monitoring."""

import numpy as np

from ...scoring.columns.arrays import Column, Levels
from ...scoring.columns.levels import encode_levels
from ...scoring.serialization import stored_field, stored_record
from ..table.hashing import hash_normalized_column

# The numbers of windows into which the training period is divided, to estimate intraclass
# correlations at several time scales. The values are a judgement, and stored profiles depend on
# them.
WINDOW_COUNTS = (8, 32, 128, 512, 2048)
# Slightly above the float32 epsilon, so that a value on a bin edge stays in its bin after a round
# trip through single precision.
_FLOAT32_TOLERANCE = 2e-7


def hash_levels(column: Levels) -> np.ndarray:
    """Return a 32-bit hash of each normalized level name of `column`."""
    one_row_per_level = Levels(np.arange(len(column.names)), column.names, column.order)
    return hash_normalized_column("", one_row_per_level).astype(np.uint32)


@stored_record("summary")
class FeatureProfile:
    """The training distribution of one input. Numbers are rounded, and rare levels are hashed."""

    column_type: str = stored_field("kind")
    row_count: int = stored_field("rows")
    missing_fraction: float = stored_field("gaps")
    # The fraction of non-missing values up to each edge and above the last or, for a factor, at
    # each of `levels` and at any other level.
    bin_fractions: tuple[float, ...] = stored_field("shares", default=())
    bin_edges: tuple[float, ...] = stored_field("cuts", default=())
    levels: tuple[str, ...] = stored_field("levels", default=())
    # The minimum and the maximum of a numeric input.
    bounds: tuple[float, ...] = stored_field("span", default=())
    # The hashes of all levels, including the rare ones.
    level_hashes: np.ndarray | None = stored_field("seen", default=None)
    # The expected fraction of unseen levels or out-of-range values in new rows.
    novelty_rate: float = stored_field("strange", default=0.0)
    # Whether the input only encodes time, as a date or a counter does.
    is_time_index: bool = stored_field("clock", default=False)
    # The longest run of one value, as a fraction of the training period.
    max_constant_run_fraction: float = stored_field("stillest", default=1.0)
    # Intraclass correlations of the values and of their missingness: one within groups or, for a
    # time series, one for each of `WINDOW_COUNTS`. 0 means that rows are independent.
    icc: tuple[float, ...] = stored_field("wander", default=())
    missing_icc: tuple[float, ...] = stored_field("gap_wander", default=())

    @property
    def tolerant_bin_edges(self) -> np.ndarray:
        """`bin_edges`, raised by the single-precision tolerance."""
        return np.array(self.bin_edges) + _FLOAT32_TOLERANCE * np.abs(self.bin_edges)

    def assign_bins(self, column: Column) -> np.ndarray:
        """Return each row's index in `bin_fractions`, or -1 for a missing value."""
        if isinstance(column, Levels):
            return encode_levels(column, self.levels, merges_spellings=True)
        return np.where(np.isnan(column), -1, self.tolerant_bin_edges.searchsorted(column))

    def count_by_bin(self, column: Column) -> np.ndarray:
        """Return the number of non-missing values in each bin."""
        if isinstance(column, Levels):
            return np.bincount(self.assign_bins(column) + 1, minlength=len(self.levels) + 2)[1:]
        # Sorting is faster than `assign_bins`.
        cumulative_counts = np.sort(column).searchsorted(
            [*self.tolerant_bin_edges, np.inf], "right"
        )
        return np.diff(cumulative_counts, prepend=0)

    def is_novel(self, column: Column) -> np.ndarray:
        """Return whether each row has an unseen level, or a number outside the training range."""
        if isinstance(column, Levels):
            training_hashes = () if self.level_hashes is None else self.level_hashes
            is_unseen_level = ~np.isin(hash_levels(column), training_hashes)
            is_in_other_bin = self.assign_bins(column) == len(self.levels)
            return column.lookup(is_unseen_level, False) & is_in_other_bin
        low, high = self.bounds or (np.inf, -np.inf)
        is_below = column < low - _FLOAT32_TOLERANCE * abs(low)
        is_above = column > high + _FLOAT32_TOLERANCE * abs(high)
        return is_below | is_above


@stored_record("estimate")
class Estimate:
    """An estimate with its standard error and sample size."""

    value: float = stored_field("value")
    standard_error: float = stored_field("error")  # NaN if it is unknown
    row_count: int = stored_field("rows")
    cluster_count: int = stored_field("draws")  # the groups or time windows that the rows form


@stored_record("norms")
class ReferenceProfile:
    """A model's training statistics. An unknown field is left empty, and is not monitored."""

    response: str | None = stored_field("response", default=None)
    weights_column: str | None = stored_field("weights", default=None)
    group_column: str | None = stored_field("group", default=None)
    time_column: str | None = stored_field("time", default=None)
    metric: str = stored_field("metric", default="rmse")
    family: str = stored_field("family", default="gaussian")
    # The number of training rows, and their first and last times.
    row_count: int = stored_field("rows", default=0)
    period: tuple[float, ...] = stored_field("period", default=())
    # The probability that two random rows are in the same group.
    group_collision_probability: float = stored_field("crowding", default=0.0)
    inputs: dict[str, FeatureProfile] = stored_field("inputs", default_factory=dict)
    # The mean and the standard deviation of the predictions.
    prediction_moments: tuple[float, ...] = stored_field("predictions", default=())
    # On held-out rows: each metric's mean loss, the totals and the interval coverage.
    expected_metrics: dict[str, Estimate] = stored_field("expected", default_factory=dict)
    # The same without weights, if that differs.
    unweighted_metrics: dict[str, Estimate] = stored_field("unweighted", default_factory=dict)
    # For each factor, the ratio of each bin's mean loss to the overall mean loss.
    by_level: dict[str, tuple[float, ...]] = stored_field("by_level", default_factory=dict)
