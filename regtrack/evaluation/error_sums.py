"""Sufficient statistics of prediction errors, which add across blocks and partitions."""

from typing import NamedTuple

import numpy as np

from ..scoring.columns.arrays import get_weights_or_ones
from ..solvers.families import GAUSSIAN, Family
from .metrics import LOGGED_METRIC_NAMES, MAE, RMSE, Metric

# Both tolerances are judgements, a few orders of magnitude above float64 rounding error.
_CANCELLATION_TOLERANCE = 1e-11  # a centered sum below this fraction of the raw sum is zero
_R2_TOLERANCE = 1e-12  # an R² of smaller magnitude is zero


class ErrorSums(NamedTuple):
    """Weighted sums over rows. Actual and predicted values are relative to a common center.

    This is a tuple so that NumPy can add instances field by field.
    """

    row_count: float
    unseen_row_count: float  # rows with a level that was not seen in training
    weight_sum: float
    squared_error: float
    absolute_error: float
    loss: float  # under the study's metric, if that has a per-row loss
    deviance: float  # under the study's family
    actual: float
    predicted: float
    actual_squared: float
    predicted_squared: float
    cross_product: float

    @classmethod
    def from_predictions(
        cls,
        actual: np.ndarray,
        predicted: np.ndarray,
        weights: np.ndarray | None = None,
        center: float | None = None,
        unseen_row_count: int = 0,
        metric: Metric = RMSE,
        family: Family = GAUSSIAN,
    ) -> ErrorSums:
        """Compute the sums for one block of rows. `center` defaults to the mean of `actual`."""
        weights = get_weights_or_ones(weights, len(actual))
        if center is None:
            center = float(actual.mean())
        centered_actual = actual - center
        centered_predicted = predicted - center
        residuals = actual - predicted
        with np.errstate(over="ignore"):
            squared_errors = residuals * residuals
            losses = squared_errors
            if metric.loss and metric is not RMSE:
                losses = metric.loss(actual, predicted)
            if metric.family:
                deviances = losses
            elif family.name == "gaussian":
                deviances = squared_errors
            else:
                deviances = family.compute_loss(actual, predicted)
            return cls(
                row_count=len(actual),
                unseen_row_count=unseen_row_count,
                weight_sum=weights.sum(),
                squared_error=weights @ squared_errors,
                absolute_error=weights @ np.abs(residuals),
                loss=weights @ losses,
                deviance=weights @ deviances,
                actual=weights @ centered_actual,
                predicted=weights @ centered_predicted,
                actual_squared=weights @ (centered_actual * centered_actual),
                predicted_squared=weights @ (centered_predicted * centered_predicted),
                cross_product=weights @ (centered_actual * centered_predicted),
            )

    @classmethod
    def from_blocks(cls, block_sums: list[ErrorSums]) -> ErrorSums:
        """Add the sums of disjoint blocks of rows, which must share a center."""
        return cls(*np.sum(block_sums, axis=0))

    @property
    def mse(self) -> float:
        """The mean squared error."""
        return float(self.squared_error / self.weight_sum)

    @property
    def rmse(self) -> float:
        """The root mean squared error."""
        return self.mse**0.5

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return float(self.absolute_error / self.weight_sum)

    def compute_mean_loss(self, metric: Metric) -> float:
        """Return the mean loss under `metric`: RMSE, MAE, or the study's deviance or metric."""
        if metric == RMSE:
            return self.mse
        if metric == MAE:
            return self.mae
        loss_sum = self.deviance if metric.family else self.loss
        return float(loss_sum / self.weight_sum)

    @property
    def bias(self) -> float:
        """The mean of predicted minus actual values."""
        return float((self.predicted - self.actual) / self.weight_sum)

    def compute_total_ratio(self, center: float) -> float:
        """Return the predicted total over the actual total. `center` is that of the sums."""
        actual_mean = float(self.actual / self.weight_sum + center)
        return 1 + self.bias / (actual_mean or np.nan)

    def _compute_centered_sums(self) -> list[float]:
        """Return the actual and predicted sums of squares, and their cross product, about means."""
        raw_sums = (self.actual_squared, self.predicted_squared, self.cross_product)
        products_of_sums = np.array(
            [
                self.actual * self.actual,
                self.predicted * self.predicted,
                self.actual * self.predicted,
            ]
        )
        centered_sums = np.subtract(raw_sums, products_of_sums / self.weight_sum)
        is_nonzero = np.abs(centered_sums) > _CANCELLATION_TOLERANCE * np.abs(raw_sums)
        return np.where(is_nonzero, centered_sums, 0.0).tolist()

    @property
    def r2(self) -> float:
        """The coefficient of determination. It is NaN if the actual values are constant."""
        total_squares = self._compute_centered_sums()[0]
        r2 = 1 - self.squared_error / (total_squares or np.nan)
        return 0.0 if abs(r2) < _R2_TOLERANCE else float(r2)

    @property
    def cor(self) -> float:
        """Pearson's correlation of actual and predicted values, or 0 if either is constant."""
        actual_squares, predicted_squares, cross_product = self._compute_centered_sums()
        squared_norm = actual_squares * predicted_squares
        return cross_product / squared_norm**0.5 if squared_norm > 0 else 0.0

    @property
    def recalibrated_rmse(self) -> float:
        """The RMSE after the optimal linear shrinkage of the predictions towards their mean."""
        _, predicted_squares, cross_product = self._compute_centered_sums()
        excess_squares = np.clip(predicted_squares - cross_product, 0, predicted_squares)
        reduction = excess_squares**2 / (predicted_squares or 1.0)
        return float(max(self.squared_error - reduction, 0) / self.weight_sum) ** 0.5

    def to_train_metrics(self, parameter_count: float) -> dict[str, float]:
        """Return the `train_*` metrics. `parameter_count` excludes the intercept."""
        residual_df = self.row_count - parameter_count - 1
        adjusted_r2 = np.nan
        if residual_df > 0:
            adjusted_r2 = float(1 - (1 - self.r2) * (self.row_count - 1) / residual_df)
        return {
            "train_r2": self.r2,
            "train_adj_r2": adjusted_r2,
            "train_cor2": self.cor**2,
            "train_rmse": self.rmse,
        }

    def to_test_metrics(self) -> dict[str, float]:
        """Return the `test_*` metrics that are logged for every model."""
        return {f"test_{name}": getattr(self, name) for name in LOGGED_METRIC_NAMES}
