"""Conformal prediction intervals, from a model's residuals on held-out rows."""

import math
from collections.abc import Mapping

import numpy as np

from ...errors import SettingError
from ..columns.arrays import Column, Columns, Levels
from ..columns.levels import encode_levels
from ..serialization import stored_field, stored_record
from .base_learners import AdditiveLearner

NO_PREDICTION_INTERVALS_MESSAGE = (
    "This model's prediction intervals come from held-out errors, and it has none. Fit it in a "
    "study that has folds, with run()."
)
# With fewer residuals than this in any bin's tail, the bins are pooled and the interval is
# symmetric. A judgement.
_MIN_TAIL_RESIDUALS = 5
# The rounding error allowed in a rank: in floating point, 1 - 0.9 is slightly below 0.1.
_RANK_TOLERANCE = 1e-9


def as_feature(column: Column, levels: tuple[str, ...]) -> np.ndarray:
    """Return numbers unchanged, or a factor's indices in `levels`, with NaN for missing values."""
    if not isinstance(column, Levels):
        return column
    codes = encode_levels(column, levels, merges_spellings=True)
    return np.where(codes < 0, np.nan, codes)


@stored_record("ranges")
class ConformalIntervals:
    """Normalized conformal intervals, calibrated within bins of the prediction (Mondrian).

    A row's bounds are its prediction plus its scale times quantiles of the scaled residuals.

    Attributes
    ----------
    log_scale : AdditiveLearner
        The model of the log scale. Its features are the prediction, followed by `inputs`.
    inputs : dict of str to tuple of str
        The raw columns that `log_scale` reads, each with its levels if it is a factor.
    edges : numpy.ndarray
        The edges between the bins of predictions.
    errors : tuple of numpy.ndarray
        Each bin's held-out residuals, divided by their scales and sorted.
    span : tuple of float
        The bounds of the response.
    whole : bool
        Whether the response is an integer, such as a count or a rating. Its bounds are then
        rounded, since a fractional bound would exclude the nearest integer.
    """

    log_scale: AdditiveLearner = stored_field("log_scale")
    inputs: dict[str, tuple[str, ...]] = stored_field("inputs")
    bin_edges: np.ndarray = stored_field("edges")
    scaled_residuals: tuple[np.ndarray, ...] = stored_field("errors")
    response_bounds: tuple[float, float] = stored_field("span")
    is_integer: bool = stored_field("whole")

    def compute_bounds(
        self,
        predictions: np.ndarray,
        columns: Columns,
        column_types: Mapping[str, str],
        level: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's lower and upper bounds, in the response's units as `predictions` is."""
        features = [
            as_feature(columns.get(name, column_types[name]), levels)
            for name, levels in self.inputs.items()
        ]
        scale = np.exp(self.log_scale.predict(np.column_stack([predictions, *features])))
        bin_indices = self.bin_edges.searchsorted(predictions)
        lower_quantiles, upper_quantiles = self._compute_quantiles(level)[bin_indices].T
        lower = np.clip(predictions + scale * lower_quantiles, *self.response_bounds)
        upper = np.clip(predictions + scale * upper_quantiles, *self.response_bounds)
        if self.is_integer:
            lower = np.round(lower)
            upper = np.round(upper)
        return np.minimum(lower, predictions), np.maximum(upper, predictions)

    def _compute_quantiles(self, level: float) -> np.ndarray:
        """Return each bin's lower and upper quantiles, as an array of shape (bin count, 2).

        Ranks are out of n + 1, which is the conformal correction for the new row's residual.
        """
        tail_counts = [
            _round_rank_down((len(residuals) + 1) * (1 - level) / 2)
            for residuals in self.scaled_residuals
        ]
        if min(tail_counts) >= _MIN_TAIL_RESIDUALS:
            quantiles = [
                (residuals[tail_count - 1], residuals[-tail_count])
                for residuals, tail_count in zip(self.scaled_residuals, tail_counts, strict=True)
            ]
            return np.array(quantiles)
        absolute_residuals = np.sort(np.abs(np.concatenate(self.scaled_residuals)))
        residual_count = len(absolute_residuals)
        tail_count = _round_rank_down((residual_count + 1) * (1 - level))
        if not tail_count:
            max_level = math.floor(1e4 * residual_count / (residual_count + 1)) / 1e4
            raise SettingError(
                f"The model has {residual_count:,} held-out errors, which are too few for a "
                f"prediction interval at level {level:g}. Choose a level of at most {max_level:g}."
            )
        half_width = absolute_residuals[-tail_count]
        return np.tile([-half_width, half_width], (len(self.scaled_residuals), 1))


def _round_rank_down(rank: float) -> int:
    return math.floor(rank + _RANK_TOLERANCE)
