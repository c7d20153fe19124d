"""Working residuals and weights, as in iteratively reweighted least squares (IRLS).

With them, a solver that minimizes squared error can minimize a family's deviance.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..families import Family
from .blocks import Response

# Upper bound on the magnitude of a weighted error, so that sums of its squares are finite.
_MAX_ERROR = 1e140


@dataclass(frozen=True)
class BoostingTarget:
    """A response in memory, with the family whose deviance is the loss.

    Every `linear_predictor` argument is on the link scale, and excludes the offset.
    """

    response: Response
    family: Family
    weight_scale: float = 1.0  # a typical row's information, which divides the working weights

    @property
    def weights(self) -> np.ndarray:
        """The sample weights."""
        return self.response.weights

    def take(self, rows: np.ndarray | slice) -> BoostingTarget:
        """Return the target of the selected `rows`."""
        return replace(self, response=self.response.take(rows))

    def estimate_constant(self) -> float:
        """Return an approximation of the optimal constant linear predictor, as an initial value."""
        y = self.response.y
        weights = self.weights
        offset = self.response.offset
        if self.family.link_name == "log":
            mean = weights @ y / (weights @ np.exp(offset))
            return float(np.log(max(mean, 1e-10)))
        eta = self.family.link.apply_clipped(np.average(y, weights=weights))
        return float(eta - np.average(offset, weights=weights))

    def normalize_weights(self) -> BoostingTarget:
        """Return the target scaled so that its working weights average 1 at the constant model."""
        _, working_weights = self.compute_working_response(self.estimate_constant())
        return replace(self, weight_scale=self.weight_scale * float(working_weights.mean()))

    def compute_working_response(
        self, linear_predictor: np.ndarray | float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return working residuals and weights, whose least-squares fit is a scoring step."""
        response = self.response
        if self.family.is_least_squares:
            residuals = response.y - response.offset - linear_predictor
            return residuals, response.weights / self.weight_scale
        terms = response.evaluate_likelihood(self.family, linear_predictor)
        return terms.score / terms.information, terms.information / self.weight_scale

    def compute_deviance(self, linear_predictor: np.ndarray) -> np.ndarray:
        """Return the weighted deviance of one prediction vector, or of each row of a matrix."""
        with np.errstate(all="ignore"):
            mean = self.family.link.mean(linear_predictor + self.response.offset)
            deviance = self.family.compute_loss(self.response.y, mean) @ self.weights
            return np.nan_to_num(deviance, nan=np.inf)

    def compute_error_products(self, linear_predictors: np.ndarray) -> np.ndarray:
        """Return the weighted Gram matrix of several models' errors, for `fit_blend_weights`.

        `linear_predictors` has one row per model. The deviance is approximated by a quadratic at
        their median.
        """
        if self.family.is_least_squares:
            errors, weights = self.compute_working_response(linear_predictors)
        else:
            median = np.median(linear_predictors, axis=0)
            residuals, weights = self.compute_working_response(median)
            errors = median + residuals - linear_predictors
        errors = np.clip(errors * np.sqrt(weights), -_MAX_ERROR, _MAX_ERROR)
        return errors @ errors.T
