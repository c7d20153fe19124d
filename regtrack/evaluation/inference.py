"""Standard errors and confidence intervals for the errors of models.

Residuals within a fold, a group or a time interval may be correlated. Each method therefore treats
a cluster of rows (a fold, or a block) as one independent observation.

References
----------
Cochran, W. G. (1977). Sampling Techniques, 3rd edition. Wiley.
Efron, B. and Tibshirani, R. J. (1993). An Introduction to the Bootstrap. Chapman & Hall.
Nadeau, C. and Bengio, Y. (2003). Inference for the generalization error. Machine Learning 52.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from ..data.profiling.reference_profile import Estimate
from .metrics import RMSE, Metric

_UPPER_QUANTILE = 0.975  # of the t distribution, for a two-sided 95% interval


class FoldLosses(NamedTuple):
    """A model's mean loss in each cross-validation fold: the input of a paired comparison."""

    loss: list[float]
    weight: list[float]  # the sum of the row weights in each fold
    overlap: float  # validation row count over training row count, averaged over the folds
    digest: str  # of the assignment of rows to folds
    metric: Metric = RMSE

    @property
    def mean_loss(self) -> float:
        """The weighted mean of the folds' losses."""
        return float(np.average(self.loss, weights=self.weight))

    @property
    def error(self) -> float:
        """The cross-validated error in the metric's units. Lower is better."""
        return self.metric.compute_error(self.mean_loss)

    @property
    def standard_error(self) -> float:
        """The standard error of `error`, from the between-fold variance by the delta method."""
        derivative = 2 * self.error if self.metric.is_root else 1.0
        variance = estimate_variance_of_mean(np.array(self.loss), self.weight)
        return variance**0.5 / (derivative or 1.0)


def estimate_variance_of_mean(values: np.ndarray, weights: np.ndarray | list[float]) -> float:
    """Return the variance of the weighted mean of `values`, which has one element per cluster.

    This is the between-cluster estimator s²/k for k clusters, with s² weighted by `weights`. It is
    NaN for a single cluster.
    """
    deviations = values - np.average(values, weights=weights)
    degrees_of_freedom = len(values) - 1
    return float(np.average(deviations**2, weights=weights) / (degrees_of_freedom or np.nan))


def compute_t_margin(values: np.ndarray, weights: np.ndarray, quantile: float) -> float:
    """Return the margin of error of the weighted mean of `values`, one element per cluster.

    It is the standard error times the `quantile` of Student's t with k - 1 degrees of freedom.
    """
    return stdtrit(len(weights) - 1, quantile) * estimate_variance_of_mean(values, weights) ** 0.5


def estimate_error_increase(
    losses_before: np.ndarray, losses_after: np.ndarray, weights: np.ndarray, metric: Metric
) -> tuple[float, float, float]:
    """Return the increase in the error, and the bounds of its 95% paired t interval.

    Permutation importance uses this. The interval is computed on the mean losses of blocks of rows,
    and its bounds are then converted to the units of `metric`. Both sets of losses come from the
    same fitted models, so there is no correction for overlapping training sets.
    """
    differences = losses_after - losses_before
    mean_before = np.average(losses_before, weights=weights)
    mean_difference = np.average(differences, weights=weights)
    margin = compute_t_margin(differences, weights, _UPPER_QUANTILE)
    mean_losses = mean_before + mean_difference + np.array([0, -margin, margin])
    if metric.loss:
        mean_losses = np.maximum(mean_losses, 0)
    error_before = metric.compute_error(mean_before)
    increase, lower, upper = (metric.compute_error(loss) - error_before for loss in mean_losses)
    return increase, lower, upper


def estimate_difference(
    first: FoldLosses, second: FoldLosses, level: float = 0.95
) -> tuple[float, float, float]:
    """Return `first.error - second.error`, and the bounds of its confidence interval at `level`.

    This is the corrected resampled t interval of Nadeau and Bengio (2003), paired by fold.

    An interval on the folds' differences suits a difference that is constant across folds. Where
    difficult folds multiply both errors, the ratio is constant instead, and that interval would
    find no difference significant. Each bound is therefore the tighter of those from the
    difference scale and the log-ratio scale. The latter cannot imply a negative error.
    """
    first_error = first.error
    second_error = second.error
    if first_error < second_error:
        difference, lower, upper = estimate_difference(second, first, level)
        return -difference, -upper, -lower

    metric = first.metric
    losses = np.array([first.loss, second.loss])
    weights = np.array(first.weight)
    difference = first_error - second_error
    tail_probability = (1 - level) / 2
    critical_value = _compute_corrected_critical_value(
        len(weights), first.overlap, 1 - tail_probability
    )
    with np.errstate(all="ignore"):
        margin = critical_value * estimate_variance_of_mean(losses[0] - losses[1], weights) ** 0.5
        if metric.is_root:  # a - b = (a² - b²) / (a + b)
            margin /= first_error + second_error or 1.0
        if second_error < 0 or metric.higher_is_better:  # a score is not on a ratio scale
            return difference, float(difference - margin), float(difference + margin)
        ratio_margin = np.exp(critical_value * _estimate_log_ratio_variance(losses, weights) ** 0.5)
        max_error = metric.compute_error(first.mean_loss * ratio_margin)
    # By Markov's inequality, however extreme one fold is, a loss exceeds its expectation divided by
    # `tail_probability` with at most that probability.
    min_error = metric.compute_error(first.mean_loss * np.fmax(1 / ratio_margin, tail_probability))
    lower = float(np.fmax(difference - margin, min_error - second_error))
    upper = float(np.fmin(difference + margin, max_error - second_error))
    return difference, lower, upper


def _compute_corrected_critical_value(fold_count: int, overlap: float, quantile: float) -> float:
    """Return the `quantile` of Student's t, scaled by Nadeau and Bengio's correction.

    Folds share training rows, so their errors are correlated. The correction increases the variance
    from s²/k to s² (1/k + `overlap`), where `overlap` is validation rows over training rows.
    """
    return stdtrit(fold_count - 1, quantile) * (1 + fold_count * overlap) ** 0.5


def _estimate_log_ratio_variance(losses: np.ndarray, weights: np.ndarray) -> float:
    """Return the variance of the log ratio of two pooled losses. `losses` has a row per model.

    It is the larger of the leave-one-fold-out jackknife estimate (Efron and Tibshirani, 1993) and
    the variance of the mean of the folds' log ratios. The jackknife alone underestimates the
    variance where one fold dominates.
    """
    loss_sums = losses * weights
    leave_one_out = np.maximum(loss_sums.sum(axis=1, keepdims=True) - loss_sums, 0)
    jackknife_variance = np.var(np.log(leave_one_out[0] / leave_one_out[1])) * (len(weights) - 1)
    between_fold_variance = estimate_variance_of_mean(np.log(losses[0] / losses[1]), weights)
    return float(np.fmax(jackknife_variance, between_fold_variance))


def estimate_ratio(
    numerators: np.ndarray, denominators: np.ndarray, clusters: np.ndarray
) -> Estimate:
    """Return `sum(numerators) / sum(denominators)` with its cluster-robust standard error.

    This is the ratio estimator of cluster sampling, with its linearized variance (Cochran, 1977).
    `clusters` holds each row's cluster index, counted from 0.
    """
    denominator_sum = denominators.sum() or np.nan
    ratio = numerators.sum() / denominator_sum
    cluster_count = np.count_nonzero(np.bincount(clusters))
    with np.errstate(over="ignore", invalid="ignore"):
        influence = np.bincount(clusters, numerators - ratio * denominators) / denominator_sum
        variance = influence @ influence * cluster_count / (cluster_count - 1 or np.nan)
        standard_error = np.sqrt(variance)
    return Estimate(
        value=float(ratio),
        standard_error=float(standard_error),
        row_count=len(numerators),
        cluster_count=int(cluster_count),
    )
