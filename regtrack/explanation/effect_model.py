"""A fitted model on a sample of its training rows, for predicting with one variable changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ..data.table.sample import RowSample
from ..scoring.columns.arrays import DATE, NUMBER, Column
from ..scoring.runtime.scorer import Scorer
from .correlated_features import match_correlated_values
from .effect_scale import detect_scale
from .local_time import TimeConverter, find_time_converter

# These constants are judgements. The row counts bound the run time.
MAX_MOVED_ROWS = 500  # that are moved to estimate one curve
TAIL_FRACTION = 0.01  # of the rows at each end of a variable, too few to estimate a curve from
MAX_STEPS = 20  # between the quantiles of a curve
_MIN_WEEKS_PER_STEP = 2  # below which rounding a date to full weeks would distort a step
_MAX_AVERAGED_ROWS = 2000  # in a mean prediction


@dataclass(frozen=True, kw_only=True)
class ExcludedRows:
    """Rows beyond one end of a curve, where its variable is confounded with another."""

    is_above: bool
    confounder: str
    difference: float  # their mean prediction minus that of the other rows


@dataclass(frozen=True, kw_only=True)
class Effect:
    """The mean prediction at each value of a variable, or of one of its components."""

    table: pd.DataFrame  # with the columns value and prediction
    variance: float  # of the predictions that it accounts for, on the additive scale
    component: str = ""  # "missing", "month", "weekday" or "hour"; empty for the main effect
    excluded: ExcludedRows | None = None
    is_marginal: bool = False  # whether it compares observed rows, so other variables differ too


class EffectModel:
    """Predicts the rows of `sample` on an additive scale, with some columns replaced.

    In every method, `names` is a variable followed by the correlated features that move with it.
    """

    def __init__(self, scorer: Scorer, sample: RowSample, response: str) -> None:
        self.design = scorer.design
        self.sample = sample
        self.response = response
        self.weights = sample.block.weights_or_ones
        self.rows = sample.shuffled_indices[:_MAX_AVERAGED_ROWS]
        columns = sample.replace_columns(self.rows, {})
        self.scale = detect_scale(scorer, columns)
        self.predictions = self.scale.predict_additive(columns)
        self._exposure = self.scale.compute_exposure(columns)
        self._time_converters: dict[str, TimeConverter] = {}

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The minimum and maximum of the quantity in the training rows."""
        columns = self.sample.replace_columns(np.arange(self.sample.row_count), {})
        observed = self.scale.remove_offset(columns.get(self.response, NUMBER), columns)
        observed = observed[np.isfinite(observed)]
        return observed.min(), observed.max()

    def get_time_converter(self, name: str) -> TimeConverter:
        """Return the converter for column `name`, which is the identity unless it is a date."""
        if name not in self._time_converters:
            if self.sample.get_column_type(name) == DATE:
                self._time_converters[name] = find_time_converter(self.sample, self.design, name)
            else:
                self._time_converters[name] = TimeConverter()
        return self._time_converters[name]

    def sort_rows(self, values: np.ndarray) -> np.ndarray:
        """Return the rows where `values` is not missing, in its order, with ties shuffled."""
        shuffled = self.sample.shuffled_indices
        sorted_rows = shuffled[np.argsort(values[shuffled], kind="stable")]
        return sorted_rows[~np.isnan(values[sorted_rows])]

    def predict(self, rows: np.ndarray, replacements: Mapping[str, Column]) -> np.ndarray:
        """Predict `rows` with the columns in `replacements` instead of their original values."""
        return self.scale.predict_additive(self.sample.replace_columns(rows, replacements))

    def predict_at(self, names: Sequence[str], rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Predict `rows` with `names[0]` set to each row of `targets`. Dates are in local time."""
        sample = self.sample
        name, *correlated_names = names
        values = self.get_time_converter(name).to_utc(targets.ravel())
        repeated_rows = np.tile(rows, len(targets))
        replacements: dict[str, Column] = {name: values}
        for other_name in correlated_names:
            matched = match_correlated_values(sample, other_name, name, values)
            if sample.get_column_type(other_name) == DATE and sample.get_column_type(name) != DATE:
                matched = self._keep_weekday(other_name, repeated_rows, np.asarray(matched))
            replacements[other_name] = matched
        return self.predict(repeated_rows, replacements).reshape(targets.shape)

    def _keep_weekday(self, name: str, rows: np.ndarray, days: np.ndarray) -> np.ndarray:
        """Return the dates nearest to `days` with the weekday and time of `rows` in `name`."""
        if np.ptp(days) < _MIN_WEEKS_PER_STEP * 7 * MAX_STEPS:
            return days
        original_days = np.asarray(self.sample.get_column(name))[rows]
        return original_days + 7 * np.round((days - original_days) / 7)

    def predict_from_donors(
        self, names: Sequence[str], rows: np.ndarray, donors: np.ndarray
    ) -> np.ndarray:
        """Predict `rows` with the values that the rows `donors` have in `names`."""
        return self.predict(rows, {name: self.sample.get_column(name)[donors] for name in names})

    def compute_permutation_changes(self, names: Sequence[str], row_count: int) -> np.ndarray:
        """Return the decrease in the first `row_count` predictions when `names` are permuted."""
        rows = self.rows[:row_count]
        permuted_predictions = self.predict_from_donors(names, rows, np.roll(rows, 1))
        return self.predictions[:row_count] - permuted_predictions

    def compute_total_variance(self, names: Sequence[str]) -> float:
        """Return the variance due to `names` and their interactions (Jansen's estimator)."""
        changes = self.compute_permutation_changes(names, MAX_MOVED_ROWS)
        return self.average(changes**2, self.rows[: len(changes)]) / 2

    def average(self, values: np.ndarray, rows: np.ndarray) -> float:
        """Return the mean of the finite `values`, with the weights of `rows`."""
        return _average_finite(values, self.weights[rows])

    def compute_variance(self, values: np.ndarray) -> float:
        """Return the weighted variance of `values`, which has one element for each of `rows`."""
        return self.average((values - self.average(values, self.rows)) ** 2, self.rows)

    def average_quantity(self, additive: np.ndarray) -> float:
        """Return the mean over `rows` in the quantity's units. Rates are weighted by exposure."""
        weights = self.weights[self.rows] * self._exposure
        return _average_finite(self.scale.to_quantity(additive), weights)

    def average_subset(self, is_selected: np.ndarray) -> float:
        """Return the mean prediction for those of `rows` where `is_selected`."""
        return self.average_quantity(np.where(is_selected, self.predictions, np.nan))

    def compute_means(self, effects: np.ndarray, row_effects: np.ndarray) -> np.ndarray:
        """Return the mean prediction if every row had each of `effects` for its `row_effects`."""
        remainder = self.predictions - row_effects
        return np.array([self.average_quantity(remainder + effect) for effect in effects], float)

    def build_effect(
        self, values: object, effects: np.ndarray, row_effects: np.ndarray, component: str = ""
    ) -> Effect:
        """Build an `Effect` from the additive `effects` at `values` and `row_effects` at `rows`."""
        means = self.compute_means(effects, row_effects)
        table = pd.DataFrame({"value": values, "prediction": means})
        return Effect(table=table, variance=self.compute_variance(row_effects), component=component)


def _average_finite(values: np.ndarray, weights: np.ndarray) -> float:
    is_valid = np.isfinite(values) & (weights > 0)
    if not is_valid.any():
        return 0.0
    return float(np.average(values[is_valid], weights=weights[is_valid]))


def sample_evenly(rows: np.ndarray, max_rows: int) -> np.ndarray:
    """Return at most `max_rows` of `rows`, at equal intervals."""
    return rows[np.linspace(0, len(rows) - 1, min(max_rows, len(rows))).round().astype(int)]
