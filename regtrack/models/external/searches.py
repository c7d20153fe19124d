"""The selected parameters and the candidates of a fitted search or self-tuning estimator."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import ElasticNetCV, LarsCV, LassoCV

from .introspection import list_nested_estimators

# The parameters that estimators such as `LassoCV` and `LassoLarsIC` select and expose as `name_`.
_SELF_TUNED_PARAMETERS = ("alpha", "l1_ratio", "n_nonzero_coefs", "n_features")
# The prefixes of the keys of `cv_results_` that the candidate table includes.
_RESULT_PREFIXES = ("iter", "n_resources", "n_features", "mean_test_", "std_test_", "rank_test_")


def get_selected_params(fitted: object) -> dict[str, object]:
    """Return each value that tuning selected, under its parameter's name in `get_params`."""
    selected_params: dict[str, object] = {}
    for prefix, estimator in list_nested_estimators(fitted).items():
        for name, value in getattr(estimator, "best_params_", {}).items():
            selected_params[f"{prefix}estimator__{name}"] = value
        if type(estimator).__name__.endswith(("CV", "IC")):
            for name in _SELF_TUNED_PARAMETERS:
                if hasattr(estimator, f"{name}_"):
                    selected_params[prefix + name] = getattr(estimator, f"{name}_")
    return selected_params


def build_candidate_table(fitted: object) -> pd.DataFrame | None:
    """Tabulate the parameters and scores of the outermost search. Return None if there is none."""
    for estimator in list_nested_estimators(fitted).values():
        if hasattr(estimator, "cv_results_") and isinstance(estimator.cv_results_, dict):
            return _build_search_table(estimator.cv_results_).rename_axis("candidate")
        if isinstance(estimator, LassoCV | ElasticNetCV | LarsCV):
            return _build_path_table(estimator).rename_axis("candidate")
    return None


def _to_number_or_text(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    return value if isinstance(value, int | float) else str(value)


def _build_search_table(cv_results: dict[str, Any]) -> pd.DataFrame:
    param_table = pd.DataFrame(
        [
            {name: _to_number_or_text(value) for name, value in params.items()}
            for params in cv_results.get("params", ())
        ]
    )
    # A parameter that is not always numeric, or not always set, is converted to text.
    text_columns = param_table.select_dtypes(exclude=["number", "bool"]).columns
    param_table[text_columns] = param_table[text_columns].fillna("").astype(str)
    scores = {key: column for key, column in cv_results.items() if key.startswith(_RESULT_PREFIXES)}
    return pd.DataFrame(dict(param_table) | scores)


def _build_path_table(fitted: LassoCV | ElasticNetCV | LarsCV) -> pd.DataFrame:
    errors = fitted.mse_path_  # its axes are l1_ratio (if there are several), alpha and fold
    alphas = fitted.cv_alphas_ if isinstance(fitted, LarsCV) else fitted.alphas_
    table = pd.DataFrame(
        {
            "alpha": np.broadcast_to(alphas, errors.shape[:-1]).ravel(),
            "mean_test_mse": errors.mean(axis=-1).ravel(),
            "std_test_mse": errors.std(axis=-1).ravel(),
        }
    )
    if isinstance(fitted, ElasticNetCV):
        l1_ratios = np.atleast_1d(fitted.l1_ratio)
        table.insert(0, "l1_ratio", np.repeat(l1_ratios, len(table) // len(l1_ratios)))
    return table
