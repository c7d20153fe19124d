"""The metrics that rank models: built-in losses, and user-defined functions."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from .._typing import MetricFunction
from ..errors import SettingError, check_choice, format_exception
from ..scoring.columns.arrays import get_weights_or_ones
from ..solvers.families import GAUSSIAN, Family

METRICS: dict[str, Metric] = {}
LOGGED_METRIC_NAMES = ("rmse", "mae", "mse", "r2", "cor")  # as test_<name>, for every model

# The relative difference between a function's values for accurate and inaccurate predictions, below
# which it cannot rank models. A judgement: well above float64 rounding error.
_MIN_RELATIVE_DIFFERENCE = 1e-9


@dataclass(frozen=True)
class Metric:
    """The mean of a per-row `loss`, or a user-defined `function` of all rows.

    A metric that was read from a tracking store may have neither, and can then only interpret the
    losses stored with it. MLflow tags store the first four fields by position, so their order must
    not change.
    """

    name: str  # as in cv_<name>
    is_root: bool = False  # whether it is the square root of the mean loss
    higher_is_better: bool = False
    fingerprint: str = ""  # distinguishes functions that share a name
    loss: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    function: MetricFunction | None = None
    family: Family | None = None  # set if the metric is this family's deviance

    @property
    def label(self) -> str:
        """The name for display, such as "RMSE" or "deviance"."""
        return self.name.upper() if self.name in METRICS and not self.family else self.name

    def compute_error(self, mean_loss: float) -> float:
        """Convert `mean_loss` to an error in the metric's units. Lower is always better."""
        return float(np.sqrt(mean_loss) if self.is_root else mean_loss)

    def to_reported_value(self, error: float) -> float:
        """Negate `error` if higher is better. The conversion is its own inverse."""
        return 0.0 - error if self.higher_is_better else error

    def compute_block_losses(
        self,
        actual: np.ndarray,
        predicted: np.ndarray,
        weights: np.ndarray | None,
        blocks: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each block's mean loss and weight sum. `blocks` has each row's index, from 0.

        A user-defined function has no per-row loss. Its blocks get jackknife pseudo-values, whose
        mean is its value on all rows, and whose variance reflects its sampling error.
        """
        if self.function and not _find_weights_parameter(self.function):
            weights = None
        row_weights = get_weights_or_ones(weights, len(actual))
        block_weights = np.bincount(blocks, row_weights)
        if self.loss:
            with np.errstate(over="ignore"):
                loss_sums = np.bincount(blocks, row_weights * self.loss(actual, predicted))
                return loss_sums / block_weights, block_weights

        def compute_subset_error(is_selected: np.ndarray) -> float:
            assert self.function is not None
            selected_weights = None if weights is None else weights[is_selected]
            value = call_metric_function(
                self.function, actual[is_selected], predicted[is_selected], selected_weights
            )
            return self.to_reported_value(value)

        full_error = compute_subset_error(blocks >= 0)
        block_count = len(block_weights)
        if block_count == 1:
            return np.array([full_error]), block_weights
        leave_one_out_errors = np.array(
            [compute_subset_error(blocks != block) for block in range(block_count)]
        )
        remaining_weights = block_weights.sum() - block_weights
        influence = (full_error - leave_one_out_errors) * remaining_weights / block_weights
        pseudo_values = full_error + influence - np.average(influence, weights=block_weights)
        return pseudo_values, block_weights


def register(metric: Metric) -> Metric:
    """Add `metric` to `METRICS`, so that `metric=` accepts its name, and return it."""
    if metric.higher_is_better:
        raise SettingError(
            f"Cannot register the metric {metric.name} with higher_is_better=True. Define it by "
            "a loss, for which lower is better."
        )
    METRICS[metric.name] = metric
    return metric


def make_deviance_metric(family: Family) -> Metric:
    """Return the mean deviance of `family` as a metric."""
    return Metric("deviance", fingerprint=str(family), loss=family.compute_loss, family=family)


RMSE = register(Metric("rmse", is_root=True, loss=GAUSSIAN.compute_deviance))
MAE = register(Metric("mae", loss=lambda actual, predicted: np.abs(actual - predicted)))
DEVIANCE = register(make_deviance_metric(GAUSSIAN))


def choose_metric(
    metric: str | MetricFunction | None,
    y: np.ndarray,
    named_functions: Mapping[str, MetricFunction] | None = None,
    family: Family = GAUSSIAN,
) -> Metric:
    """Resolve the user's `metric=` argument.

    Parameters
    ----------
    metric
        A registered name, a function, or None for the default of `family`.
    y
        A sample of the response, on which a function is tested.
    named_functions
        The user's `metrics=`. A function that is among them takes its name from there.
    family
        The study's family, which defines "deviance".
    """
    if metric == DEVIANCE.name or (metric is None and family.name != "gaussian"):
        return make_deviance_metric(family)
    if metric is None:
        return RMSE
    if not callable(metric):
        check_choice("metric", metric, METRICS)
        return METRICS[metric]
    name = _derive_metric_name(metric, named_functions or {})
    if name in (*METRICS, *LOGGED_METRIC_NAMES):
        name = f"own_{name}"
    return _make_function_metric(metric, name, y)


def _derive_metric_name(
    function: MetricFunction, named_functions: Mapping[str, MetricFunction]
) -> str:
    for name, named_function in named_functions.items():
        if named_function is function:
            return name
    unwrapped = getattr(function, "func", function)  # of a functools.partial
    function_name = getattr(unwrapped, "__name__", "<lambda>").replace("<lambda>", "metric")
    return re.sub(r"\W", "_", function_name)


def _make_function_metric(function: MetricFunction, name: str, y: np.ndarray) -> Metric:
    """Wrap `function`, inferring its direction so that a score such as R² is never minimized."""
    y = np.sort(y[np.isfinite(y)])
    # Every synthetic prediction is inside the range of `y`, since a deviance may reject a zero. The
    # coefficients are arbitrary, but stored fingerprints depend on them.
    accurate = y + 1e-9 * (y.mean() - y)
    inaccurate = 0.9 * y[::-1] + 0.1 * y.mean()
    overestimated = 0.7 * inaccurate + 0.3 * y.max()
    try:
        accurate_value, inaccurate_value, overestimated_value = (
            call_metric_function(function, y.copy(), predicted, None)
            for predicted in (accurate, inaccurate, overestimated)
        )
    except Exception as error:
        raise SettingError(
            f"The metric {name} must return a number when called with the actual and predicted "
            f"values. {format_exception(error)}"
        ) from error
    # The last term is a floor for a function whose two values are both rounding error.
    magnitude = max(abs(accurate_value), abs(inaccurate_value), np.abs(y).mean() * 1e-3)
    if not abs(accurate_value - inaccurate_value) > _MIN_RELATIVE_DIFFERENCE * magnitude:
        raise SettingError(
            f"The metric {name} cannot rank models: it returns {accurate_value:.4g} for accurate "
            f"predictions and {inaccurate_value:.4g} for inaccurate ones. To log it without "
            "ranking by it, pass it in metrics=."
        )
    return Metric(
        name,
        higher_is_better=accurate_value > inaccurate_value,
        fingerprint=f"{inaccurate_value:.9g} {overestimated_value:.9g}",
        function=function,
    )


def _find_weights_parameter(function: MetricFunction) -> inspect.Parameter | None:
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # some compiled functions have no signature
        return None
    return parameters.get("sample_weight", parameters.get("weights"))


def call_metric_function(
    function: MetricFunction, actual: np.ndarray, predicted: np.ndarray, weights: np.ndarray | None
) -> float:
    """Call a user-defined metric, passing `weights` if it has `sample_weight` or `weights`."""
    parameter = _find_weights_parameter(function)
    if parameter is None or (weights is None and parameter.default is not parameter.empty):
        return float(function(actual, predicted))
    keywords = {parameter.name: get_weights_or_ones(weights, len(actual))}
    return float(function(actual, predicted, **keywords))
