"""Estimates of a model's metrics on a set of rows, with cluster-robust standard errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.profiling.reference_profile import Estimate
from ..solvers.families import Family
from .inference import estimate_ratio
from .metrics import DEVIANCE, MAE, METRICS, RMSE, Metric, make_deviance_metric

# The keys of the estimates that are not metrics. Reference profiles store them.
TOTALS = "totals"
COVERAGE = "coverage"

# For `format_percent`. Both are judgements.
_MAX_PERCENT_DECIMALS = 8  # exclusive
_FRACTION_TOLERANCE = 1e-9  # a fraction this close to 0 or 1 differs only by rounding error


class ScoredRows(NamedTuple):
    """Actual and predicted values, with each row's weight and cluster index."""

    actual: np.ndarray
    predicted: np.ndarray
    weights: np.ndarray
    clusters: np.ndarray  # residuals within a cluster may be correlated

    def take(self, rows: np.ndarray) -> ScoredRows:
        """Return the subset that the indices or mask `rows` select."""
        return ScoredRows(*(values[rows] for values in self))

    def compute_losses(self, metric: Metric) -> np.ndarray:
        """Return each row's loss. `metric` must have a per-row loss."""
        assert metric.loss is not None
        with np.errstate(over="ignore"):
            return metric.loss(self.actual, self.predicted)


def get_monitored_metrics(study_metric_name: str, family: Family) -> list[Metric]:
    """Return the metrics to monitor, starting with the study's.

    A user-defined metric function is omitted, because it is not saved with the model.
    """
    metric_by_name = METRICS | {DEVIANCE.name: make_deviance_metric(family)}
    names = [study_metric_name, RMSE.name, MAE.name]
    if family.name != "gaussian":
        names.insert(1, DEVIANCE.name)
    return [metric_by_name[name] for name in dict.fromkeys(names) if name in metric_by_name]


def estimate_metrics(scored: ScoredRows, metrics: Sequence[Metric]) -> dict[str, Estimate]:
    """Estimate each metric's mean loss and, for a one-signed response, the ratio of totals.

    That ratio is the actual total over the predicted total, under the key `TOTALS`.
    """
    weights = scored.weights
    estimates = {
        metric.name: estimate_ratio(
            weights * scored.compute_losses(metric), weights, scored.clusters
        )
        for metric in metrics
    }
    if scored.actual.min() >= 0 or scored.actual.max() <= 0:
        estimates[TOTALS] = estimate_ratio(
            weights * scored.actual, weights * scored.predicted, scored.clusters
        )
    return estimates


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage that reads 0% or 100% only if it is exactly that."""
    if not np.isclose(fraction, (0, 1), rtol=0, atol=_FRACTION_TOLERANCE).any():
        for decimals in range(_MAX_PERCENT_DECIMALS):
            if round(100 * fraction, decimals) not in (0, 100):
                return f"{fraction:,.{decimals}%}"
    return f"{abs(fraction):.0%}"


def encode_clusters(clusters: np.ndarray) -> np.ndarray:
    """Convert cluster labels to consecutive indices from 0."""
    return np.unique(clusters, return_inverse=True)[1]
