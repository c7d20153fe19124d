"""Maximum likelihood estimation of the negative binomial theta, at fixed means.

The root of the score in log theta is bracketed with steps of increasing length, and then located
by Brent's method.
"""

import math
from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import digamma

from ..families import NegativeBinomial

# The bounds of the search, which are those that `make_family` accepts for `theta`.
_MIN_LOG_THETA = math.log(1e-6)
_MAX_LOG_THETA = math.log(NegativeBinomial.MAX_THETA)
# Upper bound on theta over the largest mean. Above it, the variance is the Poisson variance to one
# part in 10,000, and the score is lost to rounding.
_MAX_THETA_TO_MEAN_RATIO = 1e4


def estimate_theta(
    y: np.ndarray,
    weights: np.ndarray,
    mean: np.ndarray,
    initial_theta: float | None = None,
    leverage: np.ndarray | None = None,
) -> float:
    """Return the theta that maximizes the likelihood of the counts `y` at `mean`.

    With each row's `leverage`, the likelihood is adjusted for the estimation of the means, as in
    REML.
    """
    codes, distinct_counts = pd.factorize(y)
    weight_sums = np.bincount(codes, weights)

    @cache
    def compute_score(log_theta: float) -> float:
        theta = math.exp(log_theta)
        digamma_term = weight_sums @ (digamma(distinct_counts + theta) - digamma(theta))
        score = digamma_term + weights @ ((mean - y) / (mean + theta) - np.log1p(mean / theta))
        if leverage is not None:  # half the derivative of the log of each row's information
            score -= leverage @ (1 / theta + 1 / (y + theta) - 2 / (mean + theta)) / 2
        return float(theta * score)

    max_log_theta = min(_MAX_LOG_THETA, math.log(_MAX_THETA_TO_MEAN_RATIO * max(mean.max(), 1.0)))
    start = min(math.log(initial_theta or 1.0), max_log_theta)
    step_size = 0.05 if initial_theta else 1.0
    direction = math.copysign(1, compute_score(start))
    while True:
        end = min(max(start + direction * step_size, _MIN_LOG_THETA), max_log_theta)
        if not compute_score(end) * direction > 0:
            return math.exp(brentq(compute_score, start, end, xtol=1e-11))
        if end in (_MIN_LOG_THETA, max_log_theta):
            return math.exp(_MIN_LOG_THETA) if direction < 0 else NegativeBinomial.MAX_THETA
        start = end
        step_size = 3 * step_size
