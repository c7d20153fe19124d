"""Inspection of the regressor inside pipelines, hyperparameter searches and target transformers."""

from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from ...errors import SettingError


def get_library_name(estimator: object) -> str:
    """Return the top-level package that defines `estimator.predict`."""
    predict = getattr(estimator, "predict", None)
    return str(getattr(predict, "__module__", "")).split(".")[0]


def get_search_spaces(estimator: object) -> list[dict[str, object]]:
    """Return the parameter spaces of a grid, randomised or halving search, or else no spaces."""
    spaces = getattr(estimator, "param_grid", getattr(estimator, "param_distributions", []))
    return [spaces] if isinstance(spaces, dict) else list(spaces)


def list_nested_estimators(fitted: object, prefix: str = "") -> dict[str, object]:
    """Return `fitted` and the estimators to which it delegates prediction, by parameter prefix."""
    if isinstance(fitted, Pipeline):
        name, inner = fitted.steps[-1]
    elif isinstance(fitted, TransformedTargetRegressor):
        name = "regressor"
        inner = fitted.regressor_
    elif hasattr(fitted, "best_estimator_"):
        name = "estimator"
        inner = fitted.best_estimator_
    else:
        return {prefix: fitted}
    return {prefix: fitted} | list_nested_estimators(inner, f"{prefix}{name}__")


def get_final_estimator(fitted: object) -> object:
    """Return the innermost estimator to which `fitted` delegates prediction."""
    return list(list_nested_estimators(fitted).values())[-1]


def find_weight_parameter(estimator: BaseEstimator, weight_description: str) -> str:
    """Return the parameter of `estimator.fit` that routes sample weights to the final regressor.

    If there is none, raise a `SettingError` that mentions `weight_description`.
    """
    if isinstance(estimator, Pipeline):
        step_name, final_step = estimator.steps[-1]
        return f"{step_name}__{find_weight_parameter(final_step, weight_description)}"
    if get_search_spaces(estimator):
        return find_weight_parameter(estimator.estimator, weight_description)
    if isinstance(estimator, TransformedTargetRegressor):
        if estimator.regressor is None:
            return "sample_weight"
        return find_weight_parameter(estimator.regressor, weight_description)
    if not has_fit_parameter(estimator, "sample_weight"):
        raise SettingError(
            f"{type(estimator).__name__} cannot take {weight_description}: its fit method has no "
            "sample_weight parameter."
        )
    return "sample_weight"
