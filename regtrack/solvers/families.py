"""GLM families: the variance function, deviance and likelihood of a response distribution.

Defining a subclass of `Family` registers it in `FAMILIES` under its `name`.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.special import digamma, gammaln, softmax

from ..errors import SettingError, check_choice, check_number, suggest_name
from ..scoring.links import LINKS, Link

FAMILIES: dict[str, type[Family]] = {}
# The midpoint between the Poisson (1) and gamma (2) variance powers.
_DEFAULT_TWEEDIE_POWER = 1.5
# Lower bound on a row's observed information, relative to its expected information. A judgement.
_MIN_INFORMATION_RATIO = 1e-3
# Upper bound on the gamma shape k, above which log(k) - digamma(k) is lost to rounding.
_MAX_GAMMA_SHAPE = 1e6


@dataclass(frozen=True)
class Family:
    """A response distribution with a link function.

    Attributes
    ----------
    link_name
        A key of `LINKS`.
    shape
        The Tweedie variance power, or the negative binomial theta once it is known.
    """

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]  # the supported links; the first is R's default
    # The link with which the observed information equals the expected (Fisher) information.
    canonical_link: ClassVar[str | None] = None
    support_description: ClassVar[str] = "zero or more"  # `is_valid_response`, for messages
    support: ClassVar[tuple[float, float]] = (0, np.inf)  # the bounds of the mean
    has_fixed_dispersion: ClassVar[bool] = False  # whether the dispersion is fixed at 1
    has_likelihood: ClassVar[bool] = True

    link_name: str
    shape: float | None = None

    def __init_subclass__(cls) -> None:
        """Register the subclass in `FAMILIES`."""
        FAMILIES[cls.name] = cls

    @property
    def link(self) -> Link:
        """The link function."""
        return LINKS[self.link_name]

    @property
    def is_least_squares(self) -> bool:
        """Whether this is the Gaussian family with the identity link."""
        return self.name == "gaussian" and self.link_name == "identity"

    @property
    def needs_shape(self) -> bool:
        """Whether `shape` has yet to be estimated."""
        return False

    def with_safe_link(self) -> Family:
        """Return the family with a link that maps every linear predictor into `support`.

        With that link, an offset has an additive or a multiplicative effect.
        """
        lower, upper = self.support
        if upper == 1:
            return replace(self, link_name="logit")
        if lower == 0:
            return replace(self, link_name="log")
        return replace(self, link_name="identity")

    @property
    def allows_separation(self) -> bool:
        """Whether the optimal mean can be 0 or 1, which needs an infinite linear predictor."""
        return self.link_name in ("log", "logit", "probit", "cloglog")

    def __str__(self) -> str:
        return self.name if self.shape is None else f"{self.name}({self.shape:.6g})"

    @property
    def description(self) -> str:
        """The line that names the family and the link in a model summary."""
        return f"Family: {self}, with the {self.link_name} link"

    def is_valid_response(self, y: np.ndarray) -> np.ndarray:
        """Return a mask of the values of `y` that the distribution can produce."""
        return (y >= self.support[0]) & (y <= self.support[1])

    def compute_variance(self, mean: np.ndarray) -> np.ndarray | float:
        """Return the variance function: the variance at `mean` for a dispersion of 1."""
        raise NotImplementedError

    def compute_variance_derivative(self, mean: np.ndarray) -> np.ndarray | float:
        """Return the derivative of the variance function with respect to `mean`."""
        raise NotImplementedError

    def compute_deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the unit deviance of each response from its mean."""
        raise NotImplementedError

    def compute_loss(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the unit deviances of any model's predictions, clipped to `support`."""
        lower, upper = self.support
        return self.compute_deviance(y, np.clip(predicted, lower + 1e-100, upper - 1e-16))

    def compute_residuals(self, y: np.ndarray, predicted: np.ndarray) -> pd.DataFrame:
        """Return a table of the fitted values and the deviance residuals.

        Leverages are not available, so `std_residual` is scaled by the root mean square residual.
        """
        residual = np.sign(y - predicted) * np.sqrt(np.maximum(self.compute_loss(y, predicted), 0))
        standardized = residual / (np.sqrt(np.mean(residual**2)) or 1.0)
        return pd.DataFrame(
            {"fitted": predicted, "residual": residual, "std_residual": standardized}
        )

    def compute_saturated_loglik(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the log-likelihood of the saturated model, with `weights` interpreted as in R."""
        raise NotImplementedError

    def compute_aic_dispersion(self, deviance: float, row_count: int, weight_sum: float) -> float:
        """Return the dispersion at which R's `AIC` evaluates the likelihood."""
        return 1.0

    def compute_effective_row_count(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the effective number of rows for estimating a dispersion near `dispersion`.

        This is -2 d(saturated log-likelihood) / d(log dispersion): 1 per row for a Gaussian.
        """
        return len(y)

    def compute_score_and_information(
        self, y: np.ndarray, eta: np.ndarray, mean: np.ndarray, observed: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's score and information with respect to its linear predictor `eta`.

        The information is the observed one if `observed` is true, and otherwise the expected one.
        """
        mean_derivative = self.link.slope(eta, mean)
        ratio = mean_derivative / self.compute_variance(mean)
        score = (y - mean) * ratio
        information = np.broadcast_to(mean_derivative * ratio, y.shape)
        if observed and self.link_name != self.canonical_link:
            observed_information = information - score * (
                self.link.curvature(eta, mean) - self.compute_variance_derivative(mean) * ratio
            )
            # The observed information can be negative. Any positive weights give the same fit.
            information = np.maximum(observed_information, _MIN_INFORMATION_RATIO * information)
        return score, information


def _compute_relative_entropy(y: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return y log(y / mean), which is 0 where `y` is 0."""
    return y * np.log(np.where(y > 0, y, 1.0) / mean)


class Gaussian(Family):
    """The normal distribution, with constant variance."""

    name = "gaussian"
    links = ("identity", "log", "inverse")
    canonical_link = "identity"
    support_description = "any number"
    support = (-np.inf, np.inf)

    def compute_variance(self, mean: np.ndarray) -> float:
        """Return the variance function, 1."""
        return 1.0

    def compute_variance_derivative(self, mean: np.ndarray) -> float:
        """Return the derivative of the variance function."""
        return 0.0

    def compute_deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the squared errors."""
        return (y - mean) ** 2

    def compute_loss(self, y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        """Return the squared errors. The support is unbounded, so nothing is clipped."""
        return self.compute_deviance(y, predicted)

    def compute_saturated_loglik(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the saturated log-likelihood, with `weights` as inverse variances."""
        return float(np.log(weights / (2 * np.pi * dispersion)).sum() / 2)

    def compute_aic_dispersion(self, deviance: float, row_count: int, weight_sum: float) -> float:
        """Return the maximum likelihood estimate of the variance."""
        return deviance / row_count


class Poisson(Family):
    """The Poisson distribution, whose variance equals its mean."""

    name = "poisson"
    links = ("log", "identity", "sqrt")
    canonical_link = "log"
    has_fixed_dispersion: ClassVar[bool] = True

    def compute_variance(self, mean: np.ndarray) -> np.ndarray:
        """Return the variance function, `mean`."""
        return mean

    def compute_variance_derivative(self, mean: np.ndarray) -> float:
        """Return the derivative of the variance function."""
        return 1.0

    def compute_deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the Poisson unit deviances."""
        return 2 * (_compute_relative_entropy(y, mean) - y + mean)

    def compute_saturated_loglik(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the saturated log-likelihood, to which zero counts contribute 0."""
        is_positive = y > 0
        counts = y[is_positive]
        loglik = counts * np.log(counts) - counts - gammaln(counts + 1)
        return float(weights[is_positive] @ loglik)


class QuasiPoisson(Poisson):
    """The Poisson variance function with an estimated dispersion, and no likelihood."""

    name = "quasipoisson"
    has_fixed_dispersion = False
    has_likelihood = False


class NegativeBinomial(Family):
    """The negative binomial distribution, with variance mean + mean² / theta.

    Until theta is estimated it is `MAX_THETA`, which approximates the Poisson distribution.
    """

    name = "negative_binomial"
    links = ("log", "identity", "sqrt")
    has_fixed_dispersion = True
    # Upper bound on theta, which represents the Poisson limit. A judgement.
    MAX_THETA: ClassVar[float] = 1e7

    @property
    def needs_shape(self) -> bool:
        """Whether theta has yet to be estimated."""
        return self.shape is None

    @property
    def theta(self) -> float:
        """The shape parameter, or `MAX_THETA` if it is unknown."""
        return self.shape or self.MAX_THETA

    def compute_variance(self, mean: np.ndarray) -> np.ndarray:
        """Return the variance function, mean + mean² / theta."""
        return mean + mean**2 / self.theta

    def compute_variance_derivative(self, mean: np.ndarray) -> np.ndarray:
        """Return the derivative of the variance function."""
        return 1 + 2 * mean / self.theta

    def compute_deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the negative binomial unit deviances."""
        theta = self.theta
        entropy = _compute_relative_entropy(y, mean)
        return 2 * (entropy - (y + theta) * np.log1p((y - mean) / (mean + theta)))

    def compute_saturated_loglik(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the saturated log-likelihood, to which zero counts contribute 0."""
        theta = self.theta
        is_positive = y > 0
        counts = y[is_positive]
        log_binomial = gammaln(counts + theta) - gammaln(theta) - gammaln(counts + 1)
        loglik = log_binomial - theta * np.log1p(counts / theta) - counts * np.log1p(theta / counts)
        return float(weights[is_positive] @ loglik)


class Gamma(Family):
    """The gamma distribution, with a constant coefficient of variation."""

    name = "gamma"
    links = ("inverse", "log", "identity")
    canonical_link = "inverse"
    support_description = "greater than 0"

    def is_valid_response(self, y: np.ndarray) -> np.ndarray:
        """Return a mask of the positive values of `y`."""
        return y > 0

    def compute_variance(self, mean: np.ndarray) -> np.ndarray:
        """Return the variance function, mean²."""
        return mean**2

    def compute_variance_derivative(self, mean: np.ndarray) -> np.ndarray:
        """Return the derivative of the variance function."""
        return 2 * mean

    def compute_deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the gamma unit deviances."""
        ratio = y / mean
        return 2 * (ratio - 1 - np.log(ratio))

    def compute_saturated_loglik(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the saturated log-likelihood, with `weights` as frequencies."""
        shape = 1 / dispersion
        return float(weights @ (shape * math.log(shape) - shape - gammaln(shape) - np.log(y)))

    def compute_aic_dispersion(self, deviance: float, row_count: int, weight_sum: float) -> float:
        """Return the mean deviance."""
        return deviance / weight_sum

    def compute_effective_row_count(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the effective number of rows for estimating the dispersion."""
        shapes = np.minimum(weights / dispersion, _MAX_GAMMA_SHAPE)
        return float(2 * shapes @ (np.log(shapes) - digamma(shapes)))


class Tweedie(Family):
    """The compound Poisson-gamma distribution, with variance mean ** power."""

    name = "tweedie"
    links = ("log", "identity", "sqrt")
    has_likelihood = False

    @property
    def power(self) -> float:
        """The variance power, between 1 and 2."""
        return self.shape or _DEFAULT_TWEEDIE_POWER

    def compute_variance(self, mean: np.ndarray) -> np.ndarray:
        """Return the variance function, mean ** power."""
        return mean**self.power

    def compute_variance_derivative(self, mean: np.ndarray) -> np.ndarray:
        """Return the derivative of the variance function."""
        return self.power * mean ** (self.power - 1)

    def compute_deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the Tweedie unit deviances."""
        one_minus_power = 1 - self.power
        two_minus_power = 2 - self.power
        response_term = y**two_minus_power / (one_minus_power * two_minus_power)
        mean_term = mean**one_minus_power * (y / one_minus_power - mean / two_minus_power)
        return 2 * (response_term - mean_term)

    def compute_effective_row_count(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the effective number of rows for estimating the dispersion.

        A row's contribution depends only on the Poisson rate of gamma summands that its mean
        implies, so it is tabulated on a grid of rates and interpolated.
        """
        two_minus_power = 2 - self.power
        gamma_shape = two_minus_power / (self.power - 1)
        rate_grid = np.geomspace(1e-4, 100, 150)
        summand_counts = np.arange(1, 300)[:, None]
        log_terms = summand_counts * (
            np.log(rate_grid) + gamma_shape * np.log(gamma_shape * rate_grid)
        )
        probabilities = softmax(
            log_terms - gammaln(summand_counts + 1) - gammaln(summand_counts * gamma_shape), axis=0
        )
        expected_counts = (summand_counts * probabilities).sum(axis=0)
        contributions = 2 * (1 + gamma_shape) * (expected_counts - rate_grid)
        row_rates = weights[y > 0] * y[y > 0] ** two_minus_power / (two_minus_power * dispersion)
        return float(np.interp(np.log(row_rates), np.log(rate_grid), contributions).sum())


class Binomial(Family):
    """The binomial distribution of a proportion of successes, weighted by the number of trials."""

    name = "binomial"
    links = ("logit", "probit", "cloglog", "log")
    canonical_link = "logit"
    support_description = "from 0 to 1"
    support = (0, 1)
    has_fixed_dispersion = True

    def compute_variance(self, mean: np.ndarray) -> np.ndarray:
        """Return the variance function, mean (1 - mean)."""
        return mean * (1 - mean)

    def compute_variance_derivative(self, mean: np.ndarray) -> np.ndarray:
        """Return the derivative of the variance function."""
        return 1 - 2 * mean

    def compute_deviance(self, y: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """Return the binomial unit deviances."""
        return 2 * (_compute_relative_entropy(y, mean) + _compute_relative_entropy(1 - y, 1 - mean))

    def compute_saturated_loglik(
        self, y: np.ndarray, weights: np.ndarray, dispersion: float
    ) -> float:
        """Return the saturated log-likelihood, to which proportions of 0 and 1 contribute 0."""
        is_interior = (y > 0) & (y < 1)
        y = y[is_interior]
        trials = weights[is_interior]
        log_binomial = gammaln(trials + 1) - gammaln(trials * y + 1) - gammaln(trials * (1 - y) + 1)
        return float(np.sum(log_binomial + trials * (y * np.log(y) + (1 - y) * np.log1p(-y))))


GAUSSIAN = Gaussian("identity")


def parse_family(text: str) -> Family:
    """Return the family whose `str` is `text`, with the link of `Family.with_safe_link`."""
    name, _, shape = text.removesuffix(")").partition("(")
    check_choice("family", name, FAMILIES)
    return FAMILIES[name]("identity", float(shape) if shape else None).with_safe_link()


def make_family(
    name: str, link: str | None = None, power: float | None = None, theta: float | None = None
) -> Family:
    """Return the family for an estimator's parameters, or raise SettingError if one is invalid."""
    if name == "quasibinomial":
        raise SettingError(
            "family='quasibinomial' is not supported. Use family='binomial' with se='hc0'."
        )
    check_choice("family", name, FAMILIES)
    cls = FAMILIES[name]
    if link is not None and link not in cls.links:
        raise SettingError(f"The {name} family has no link {link!r}. {suggest_name('', cls.links)}")
    shape_parameters = (("power", power, Tweedie), ("theta", theta, NegativeBinomial))
    for parameter, value, required_cls in shape_parameters:
        if value is not None and cls is not required_cls:
            raise SettingError(
                f"{parameter} is for family={required_cls.name!r} only; "
                f"got {parameter}={value!r} with family={name!r}."
            )
    if cls is Tweedie:
        power = _DEFAULT_TWEEDIE_POWER if power is None else power
        check_number("power (1 is 'quasipoisson', and 2 'gamma')", power, 1.001, 1.999)
    if theta is not None:
        check_number("theta", theta, 1e-6, NegativeBinomial.MAX_THETA)
    shape = theta if power is None else power
    return cls(link or cls.links[0], None if shape is None else float(shape))
