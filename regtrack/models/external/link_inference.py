"""Inference of a third-party regressor's link function, which determines how offsets apply."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import GammaRegressor, PoissonRegressor, TweedieRegressor
from sklearn.model_selection import ParameterGrid
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler

from ...errors import SettingError
from .boosters import LOG_LINK_OBJECTIVES, get_objective
from .introspection import get_library_name, get_search_spaces


@dataclass(frozen=True, kw_only=True)
class EstimatorLink:
    """The link of an estimator, which is the identity or the log, and its variance function.

    With a log link, a response y with an offset is fitted as y / exp(offset), with the weights
    exp(offset) ** (2 - variance_power). This leaves a Tweedie deviance of that power unchanged.
    """

    is_log: bool
    variance_power: float = 2.0  # the variance is proportional to the mean to this power


IDENTITY = EstimatorLink(is_log=False)
_VARIANCE_POWERS = {"poisson": 1.0, "gamma": 2.0}
# The objectives of LightGBM and XGBoost that have the identity link.
_IDENTITY_OBJECTIVES = {
    "regression", "regression_l2", "l2", "mean_squared_error", "mse", "l2_root", "rmse",
    "root_mean_squared_error", "regression_l1", "l1", "mean_absolute_error", "mae", "huber", "fair",
    "quantile", "squarederror", "absoluteerror", "pseudohubererror", "quantileerror",
}  # fmt: skip
# The hyperparameters that can change an estimator's link.
_LINK_PARAMETERS = {
    "loss", "criterion", "objective", "link", "power", "tweedie_variance_power", "func",
    "transformer",
}  # fmt: skip
_AFFINE_SCALERS = (MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler)


def resolve_offset_link(estimator: object) -> EstimatorLink:
    """Return the link of a fitted or unfitted estimator, or raise `SettingError` if unsupported."""
    link = detect_link(estimator)
    if link is None:
        raise SettingError(
            f"{type(estimator).__name__} cannot take the formula's offset: regtrack cannot verify "
            "that it uses a single link, either the identity or the log. Use a formula without "
            "offset(), with the offset's column as a predictor."
        )
    return link


def detect_link(estimator: Any) -> EstimatorLink | None:
    """Return the link of `estimator`, or None if it is not known to be the identity or the log."""
    match get_library_name(estimator):
        case "lightgbm" | "xgboost":
            return _detect_booster_link(estimator)
        case "statsmodels":
            is_least_squares = hasattr(estimator.model, "whiten")
            return IDENTITY if is_least_squares else None
        case "regtrack":
            return _detect_regtrack_link(estimator)
        case "sklearn":
            return _detect_sklearn_link(estimator)
        case _:
            return None


def _make_log_link(variance_power: float) -> EstimatorLink:
    return EstimatorLink(is_log=True, variance_power=variance_power)


def _detect_booster_link(estimator: object) -> EstimatorLink | None:
    objective_name, tweedie_power = get_objective(estimator)
    if objective_name in _IDENTITY_OBJECTIVES:
        return IDENTITY
    if objective_name in LOG_LINK_OBJECTIVES:
        return _make_log_link(_VARIANCE_POWERS.get(objective_name, tweedie_power))
    return None


def _detect_regtrack_link(estimator: Any) -> EstimatorLink | None:
    family = estimator.distribution
    if family.link_name == "identity":
        return IDENTITY
    if family.link_name != "log":
        return None
    if family.name == "tweedie":
        return _make_log_link(family.shape or 1.0)
    return _make_log_link(_VARIANCE_POWERS.get(family.name, 1.0))


def _detect_sklearn_link(estimator: Any) -> EstimatorLink | None:
    if isinstance(estimator, Pipeline):
        return detect_link(estimator.steps[-1][1])
    if hasattr(estimator, "best_estimator_"):
        return detect_link(estimator.best_estimator_)
    if get_search_spaces(estimator):
        return _detect_common_link(_build_link_candidates(estimator))
    if isinstance(estimator, TransformedTargetRegressor):
        return _detect_transformed_target_link(estimator)
    if isinstance(estimator, TweedieRegressor):
        if estimator.link == "log" or (estimator.link == "auto" and estimator.power > 0):
            return _make_log_link(estimator.power)
        return IDENTITY if estimator.power == 0 else None
    if isinstance(estimator, PoissonRegressor):
        return _make_log_link(_VARIANCE_POWERS["poisson"])
    if isinstance(estimator, GammaRegressor):
        return _make_log_link(_VARIANCE_POWERS["gamma"])
    params = estimator.get_params(deep=False)
    loss_name = str(params.get("loss", params.get("criterion")))
    if loss_name in _VARIANCE_POWERS:
        return _make_log_link(_VARIANCE_POWERS[loss_name])
    members = [member for _, member in params.get("estimators", ()) if member != "drop"]
    if params.get("estimator") is not None:
        members.append(params["estimator"])
    return _detect_common_link(members) if members else IDENTITY


def _detect_transformed_target_link(estimator: TransformedTargetRegressor) -> EstimatorLink | None:
    inner_link = IDENTITY if estimator.regressor is None else detect_link(estimator.regressor)
    target_function = getattr(estimator.transformer, "func", estimator.func)
    if estimator.transformer is None and target_function is None:
        return inner_link
    if inner_link != IDENTITY:
        return None
    if target_function is np.log:
        return EstimatorLink(is_log=True)
    return IDENTITY if isinstance(estimator.transformer, _AFFINE_SCALERS) else None


def _build_link_candidates(search: Any) -> list[object]:
    """Build the candidates of `search`, varying only the parameters that can change the link."""
    candidates = []
    for space in get_search_spaces(search):
        # Two draws from a distribution suffice to show that a parameter varies.
        grid = {
            key: values.rvs(2, random_state=0) if hasattr(values, "rvs") else values
            for key, values in space.items()
            if key.rpartition("__")[2] in _LINK_PARAMETERS or _contains_regressors(values)
        }
        for params in ParameterGrid(grid):
            candidates.append(clone(search.estimator).set_params(**clone(params, safe=False)))
    return candidates


def _contains_regressors(values: object) -> bool:
    return isinstance(values, list | tuple) and any(hasattr(value, "predict") for value in values)


def _detect_common_link(estimators: list[object]) -> EstimatorLink | None:
    """Return the link that all `estimators` share, or None if their links differ."""
    links = set(map(detect_link, estimators))
    return links.pop() if len(links) == 1 else None
