"""Inspection of the objective and the training offset of a LightGBM or XGBoost model."""

import json
from typing import Any

import numpy as np

from .introspection import get_library_name

# A first root node further from zero than this many standard errors indicates a `base_margin`.
# The value is a judgement that makes a false detection very unlikely.
_MAX_ROOT_Z_SCORE = 6
_DEFAULT_TWEEDIE_POWER = 1.5  # the default of both libraries
_OBJECTIVE_ALIASES = ("objective", "objective_type", "app", "application", "loss")  # LightGBM's
LOG_LINK_OBJECTIVES = ("poisson", "gamma", "tweedie")
_QUANTILE_OBJECTIVES = ("quantile", "regression_l1", "l1", "mae", "mean_absolute_error", "mape")


def get_objective(estimator: Any) -> tuple[str, float]:
    """Return the objective's name, without a prefix such as `reg:`, and the Tweedie power."""
    if hasattr(estimator, "get_params"):
        params = estimator.get_params()
    elif get_library_name(estimator) == "lightgbm":
        params = estimator.params
    else:
        params = {"objective": _dump_first_round(estimator)["objective"]["name"]}
    name = next((params[key] for key in _OBJECTIVE_ALIASES if params.get(key)), "regression")
    tweedie_power = float(params.get("tweedie_variance_power") or _DEFAULT_TWEEDIE_POWER)
    return str(name).rpartition(":")[2], tweedie_power


def detect_training_offset(fitted: object, y: np.ndarray) -> bool:
    """Return whether the first tree indicates training with an `init_score` or a `base_margin`.

    Neither library stores the offset. `y` is the response in rows similar to the training rows.
    """
    library_name = get_library_name(fitted)
    if library_name == "lightgbm":
        return _detect_init_score(fitted, y)
    return library_name == "xgboost" and _detect_base_margin(fitted, y)


def _detect_init_score(fitted: Any, y: np.ndarray) -> bool:
    """Detect an `init_score` in a LightGBM model.

    Without one, LightGBM adds the average response to the first tree and sets its shrinkage to 1.
    """
    booster = getattr(fitted, "booster_", fitted)
    lines = booster.model_to_string(num_iteration=1).splitlines()
    boosts_from_average = {"[boosting: gbdt]", "[boost_from_average: 1]"} <= set(lines)
    objective_name, _ = get_objective(fitted)
    if not boosts_from_average or "[objective: custom]" in lines:
        return False
    # An average of exactly zero on the link scale is not added, and a quantile of a response that
    # contains zeros may be zero.
    if objective_name in _QUANTILE_OBJECTIVES and (y == 0).any():
        return False
    mean_at_zero_score = 1 if objective_name in LOG_LINK_OBJECTIVES else 0
    return "shrinkage=1" not in lines and y.mean() != mean_at_zero_score


def _detect_base_margin(fitted: Any, y: np.ndarray) -> bool:
    """Detect a `base_margin` in an XGBoost model.

    Without one, training starts at the mean, so the root weight of the first tree is about zero.
    """
    learner = _dump_first_round(fitted)
    objective_name = learner["objective"]["name"].rpartition(":")[2]
    has_log_link = objective_name in LOG_LINK_OBJECTIVES
    trees = learner["gradient_booster"].get("model", {}).get("trees")
    boosts_from_average = learner["learner_model_param"].get("boost_from_average") == "1"
    if not (trees and boosts_from_average and (has_log_link or objective_name == "squarederror")):
        return False
    # Row subsampling adds noise to the root weight, and a model loaded from a file does not
    # record whether it was used.
    row_count = min(len(y), trees[0]["sum_hessian"][0])
    standard_error = y.std() / (y.mean() if has_log_link else 1) / np.sqrt(row_count)
    return bool(abs(trees[0]["base_weights"][0]) > _MAX_ROOT_Z_SCORE * standard_error)


def _dump_first_round(fitted: Any) -> dict[str, Any]:
    """Return the JSON "learner" object of an XGBoost model, truncated to its first round."""
    booster = fitted.get_booster() if hasattr(fitted, "get_booster") else fitted
    config = json.loads(booster.save_config())
    if config["learner"]["gradient_booster"]["name"] != "gblinear":  # which cannot be sliced
        booster = booster[:1]
    return json.loads(booster.save_raw("json"))["learner"]
