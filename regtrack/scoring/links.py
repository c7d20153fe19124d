"""Link functions, which map a mean to the scale of the linear predictor `eta`, and back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

_ArrayFunction = Callable[[np.ndarray], np.ndarray]
_Derivative = Callable[[np.ndarray, np.ndarray], np.ndarray | float]  # of `eta` and the mean

# The least distance of a probability from 0 or 1: machine epsilon, as in R's `make.link`.
_EPSILON = float(np.finfo(float).eps)
_PROBABILITY_BOUNDS = (_EPSILON, 1 - _EPSILON)
# A positive mean's floor and its approximate log, chosen so that the square does not underflow.
_POSITIVE_BOUNDS = (1e-100, np.inf)
_MIN_LOG_ETA = -230
# These prevent overflow in `exp`. Beyond them, the probability is clipped in any case.
_MIN_LOGIT_ETA = -40
_MAX_CLOGLOG_ETA = 4


@dataclass(frozen=True, kw_only=True)
class Link:
    """A link function, with its inverse and the derivatives of that inverse.

    Attributes
    ----------
    apply : callable
        Maps the mean to `eta`.
    mean : callable
        Maps `eta` to the mean.
    slope : callable
        The first derivative of the mean with respect to `eta`, given `(eta, mean)`.
    curvature : callable
        The second derivative divided by the first, given `(eta, mean)`.
    mean_bounds : tuple of float
        The domain of `apply`.
    """

    apply: _ArrayFunction
    mean: _ArrayFunction
    slope: _Derivative
    curvature: _Derivative
    mean_bounds: tuple[float, float] = (-np.inf, np.inf)

    def apply_clipped(self, mean: np.ndarray) -> np.ndarray:
        """Apply the link to another model's predictions, first clipped to `mean_bounds`."""
        return self.apply(np.clip(mean, *self.mean_bounds))


def _clip_probability(values: np.ndarray) -> np.ndarray:
    return np.clip(values, *_PROBABILITY_BOUNDS)


def _compute_normal_cdf(values: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return ndtr(values)


def _compute_normal_quantile(probabilities: np.ndarray) -> np.ndarray:
    from scipy.special import ndtri

    return ndtri(probabilities)


LINKS = {
    "identity": Link(
        apply=np.asarray,
        mean=np.asarray,
        slope=lambda eta, mean: 1.0,
        curvature=lambda eta, mean: 0.0,
    ),
    "log": Link(
        apply=np.log,
        mean=lambda eta: np.exp(np.maximum(eta, _MIN_LOG_ETA)),
        slope=lambda eta, mean: mean,
        curvature=lambda eta, mean: 1.0,
        mean_bounds=_POSITIVE_BOUNDS,
    ),
    "inverse": Link(
        apply=np.reciprocal,
        mean=np.reciprocal,
        slope=lambda eta, mean: -(mean**2),
        curvature=lambda eta, mean: -2 * mean,
        mean_bounds=_POSITIVE_BOUNDS,
    ),
    "sqrt": Link(
        apply=np.sqrt,
        mean=np.square,
        slope=lambda eta, mean: 2 * eta,
        curvature=lambda eta, mean: 1 / eta,
        mean_bounds=_POSITIVE_BOUNDS,
    ),
    "logit": Link(
        apply=lambda mean: np.log(mean / (1 - mean)),
        mean=lambda eta: _clip_probability(1 / (1 + np.exp(-np.maximum(eta, _MIN_LOGIT_ETA)))),
        slope=lambda eta, mean: mean * (1 - mean),
        curvature=lambda eta, mean: 1 - 2 * mean,
        mean_bounds=_PROBABILITY_BOUNDS,
    ),
    "probit": Link(
        apply=_compute_normal_quantile,
        mean=lambda eta: _clip_probability(_compute_normal_cdf(eta)),
        slope=lambda eta, mean: np.maximum(np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi), _EPSILON),
        curvature=lambda eta, mean: -eta,
        mean_bounds=_PROBABILITY_BOUNDS,
    ),
    "cloglog": Link(
        apply=lambda mean: np.log(-np.log1p(-mean)),
        mean=lambda eta: _clip_probability(-np.expm1(-np.exp(np.minimum(eta, _MAX_CLOGLOG_ETA)))),
        slope=lambda eta, mean: -(1 - mean) * np.log1p(-mean),
        curvature=lambda eta, mean: 1 + np.log1p(-mean),
        mean_bounds=_PROBABILITY_BOUNDS,
    ),
}
