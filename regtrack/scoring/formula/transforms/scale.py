"""`scale`, and summary statistics such as `mean` and `sd`, fitted on the training rows."""

from dataclasses import dataclass, replace
from typing import Self, override

import numpy as np

from .base import TrainingArgument, Transform, argument_field, fitted_field


@dataclass(frozen=True)
class Scale(Transform):
    """`scale(x, center, scale)`: standardization. A constant column is not divided."""

    function_names = ("scale",)
    center: bool = True
    scale: bool = True
    mean: float = fitted_field("mean", default=0.0)
    standard_deviation: float = fitted_field("deviation", default=1.0)

    @override
    def fit(self, label: str, *inputs: TrainingArgument) -> Self:
        mean, standard_deviation = _compute_mean_and_sd(inputs[0], is_centered=self.center)
        if not self.scale or not standard_deviation:
            standard_deviation = 1.0
        return replace(self, mean=mean, standard_deviation=standard_deviation)

    @override
    def apply(self, x: np.ndarray) -> np.ndarray:
        return (x - self.mean) / self.standard_deviation


@dataclass(frozen=True)
class SummaryStatistic(Transform):
    """A statistic of the training rows, repeated in every row."""

    function_names = ("mean", "sd", "median", "min", "max")
    accepts_missing = True
    # Ignored, since missing values are always removed.
    removes_missing: bool = argument_field("na.rm", default=True)
    statistic: float = fitted_field("value", default=0.0)

    @override
    def fit(self, label: str, *inputs: TrainingArgument) -> Self:
        if self.function_name in ("mean", "sd"):
            mean, standard_deviation = _compute_mean_and_sd(inputs[0], is_centered=True)
            statistic = mean if self.function_name == "mean" else standard_deviation
        else:
            statistic = float(getattr(np, self.function_name)(inputs[0].get_sorted_values()))
        return replace(self, statistic=statistic)

    @override
    def apply(self, x: np.ndarray) -> np.ndarray:
        return np.full_like(x, self.statistic)


def _compute_mean_and_sd(argument: TrainingArgument, is_centered: bool) -> tuple[float, float]:
    """Return the mean (0 unless `is_centered`) and the sample standard deviation about it."""
    row_count = max(argument.compute_sum(np.ones_like), 1.0)
    mean = argument.compute_sum(np.asarray) / row_count if is_centered else 0.0
    sum_of_squares = argument.compute_sum(lambda values: (values - mean) ** 2)
    return mean, (sum_of_squares / max(row_count - 1, 1)) ** 0.5
