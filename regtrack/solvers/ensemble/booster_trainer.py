"""Training of one LightGBM booster, on its built-in squared error or on a family's deviance."""

from typing import Any

import numpy as np

from ..glm.working_response import BoostingTarget


class BoosterTrainer:
    """A booster whose raw score, times `response_scale`, is added to `base_prediction`.

    `base_prediction` is on the link scale.
    """

    def __init__(
        self,
        booster: Any,
        target: BoostingTarget,
        base_prediction: np.ndarray,
        response_scale: float,
    ) -> None:
        self.booster = booster
        self.target = target
        self.base_prediction = base_prediction
        self.response_scale = response_scale
        self.is_least_squares = target.family.is_least_squares

    def set_validation_data(
        self, dataset: Any, target: BoostingTarget, base_prediction: np.ndarray
    ) -> None:
        """Set the rows that `compute_validation_deviance` scores."""
        self.booster.add_valid(dataset, "validation")
        self.validation_target = target
        self.validation_base_prediction = base_prediction

    def train_rounds(self, round_count: int) -> None:
        """Add `round_count` trees."""
        objective = None if self.is_least_squares else self._compute_gradient_and_hessian
        for _ in range(round_count):
            self.booster.update(fobj=objective)

    def _compute_gradient_and_hessian(
        self, raw_score: np.ndarray, dataset: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        residuals, weights = self.target.compute_working_response(self.base_prediction + raw_score)
        return -residuals * weights, weights

    def compute_validation_deviance(self) -> float:
        """Return the weighted deviance of the validation rows, with the current trees."""
        target = self.validation_target
        if self.is_least_squares:
            mean_squared_error = self.booster.eval_valid()[0][2]
            return mean_squared_error * self.response_scale**2 * target.weights.sum()

        def evaluate_metric(raw_score: np.ndarray, dataset: Any) -> tuple[str, float, bool]:
            deviance = target.compute_deviance(self.validation_base_prediction + raw_score)
            return "deviance", float(deviance), False

        return self.booster.eval_valid(evaluate_metric)[0][2]
