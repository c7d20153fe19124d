"""Saving third-party estimators through MLflow's built-in flavors."""

import copy
import io
import pickle
import re
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import skops.io

from ...errors import SettingError

_get_distributions = cache(packages_distributions)
_SKOPS_MODULES = {"sklearn", "numpy", "scipy", "builtins", "collections"}  # skops can store these
_ARRAY_TYPES = (np.ndarray, pd.Index, pd.Series, pd.DataFrame)


class _ModuleCollector(pickle.Pickler):
    """A pickler that records the top-level modules that an object depends on."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: set[str] = set()
        self.is_importable = True  # whether every class and function can be imported by name

    def persistent_id(self, value: object) -> int | None:
        """Record the module of `value`, and skip classes, functions and numeric arrays."""
        # Among callables, only a class or a function has a qualified name.
        qualified_name = getattr(value, "__qualname__", "") if callable(value) else ""
        definition = value if qualified_name else type(value)
        module = str(getattr(definition, "__module__", None) or "builtins")
        self.modules.add(module.split(".")[0])
        if qualified_name and (module == "__main__" or "<" in qualified_name):
            self.is_importable = False
        if qualified_name or (isinstance(value, np.ndarray) and value.dtype != object):
            return 0
        return None


def save_estimator(estimator: object, directory: Path) -> tuple[str, list[str]]:
    """Save `estimator`, and return the flavor's name and the packages required to load it."""
    library = type(estimator).__module__.split(".")[0]
    options: dict[str, object] = {"pip_requirements": []}
    if library == "statsmodels":
        flavor_module = import_module("mlflow.statsmodels")
        flavor_module.save_model(_strip_training_data(estimator), directory, **options)
        formula_engines = [name for name in ("patsy", "formulaic") if name in _get_distributions()]
        return library, [library, *formula_engines]

    collector = _ModuleCollector()
    collector.dump(estimator)
    # regtrack is not on PyPI, so as a requirement its name could install an unrelated package.
    modules = (collector.modules - {"regtrack"}) & _get_distributions().keys()
    packages = [_get_distributions()[module][0] for module in sorted(modules)]
    if library in ("lightgbm", "xgboost") and not hasattr(estimator, "get_params"):
        import_module(f"mlflow.{library}").save_model(estimator, directory, **options)
        return library, packages
    options["serialization_format"] = "cloudpickle"
    if collector.is_importable and collector.modules <= _SKOPS_MODULES:
        with suppress(RecursionError):  # raised for the distributions of a randomized search
            # These types belong to the user's estimator, which has already run in this process.
            trusted_types = skops.io.get_untrusted_types(data=skops.io.dumps(estimator))
            options["serialization_format"] = "skops"
            options["skops_trusted_types"] = trusted_types or None
    import_module("mlflow.sklearn").save_model(estimator, directory, **options)
    return "sklearn", ["scikit-learn", str(options["serialization_format"]), *packages]


def _strip_training_data(results: Any) -> Any:
    """Return a copy of statsmodels `results` without the training data that its pickle holds."""
    stripped = copy.deepcopy(results)
    data = stripped.model.data
    training_frame = getattr(data, "frame", None)
    original_endog = data.orig_endog
    original_exog = data.orig_exog
    try:
        stripped.remove_data()
    except AttributeError:
        raise SettingError(
            "statsmodels cannot remove the training rows from a mixed model or a regularised fit, "
            "and regtrack does not upload training data."
        ) from None
    # `remove_data` leaves exposures, offsets, groups and row labels.
    endog = results.model.endog
    if endog is not None and len(endog) > np.size(results.params):
        _clear_row_attributes(vars(stripped), len(endog), set())
    if training_frame is None:
        return stripped
    data.orig_endog = pd.DataFrame(columns=original_endog.columns)
    data.orig_exog = pd.DataFrame(columns=original_exog.columns)
    data.missing_row_idx = None
    training_frame = pd.DataFrame(training_frame)
    data.frame = _build_placeholder_frame(training_frame, data.formula)
    try:
        reloaded = copy.deepcopy(stripped)
        np.testing.assert_allclose(
            reloaded.predict(training_frame), results.predict(training_frame)
        )
    except Exception:
        raise SettingError(
            f"statsmodels can reload {data.formula!r} only with its training rows, which regtrack "
            "does not upload. Compute terms such as center() or bs() as columns first."
        ) from None
    return stripped


def _build_placeholder_frame(training_frame: pd.DataFrame, formula: str) -> pd.DataFrame:
    """Return a frame with every level of `formula`'s factors, and the mean of its numeric columns.

    On loading, statsmodels refits the formula's encoding on this frame.
    """
    columns = {}
    for name in training_frame.columns:
        if str(name) not in formula:
            continue
        values = training_frame[name].dropna()
        is_declared_factor = re.search(rf"C\(\s*(Q\(.)?{re.escape(str(name))}", formula)
        if values.dtype.kind in "iuf" and not is_declared_factor:
            columns[name] = pd.Series([values.mean()]).array
        else:
            columns[name] = values.drop_duplicates().sort_values().array
    row_indices = np.arange(max(map(len, columns.values())))
    return pd.DataFrame({name: array[row_indices % len(array)] for name, array in columns.items()})


def _clear_row_attributes(
    attributes: dict[str, object], row_count: int, visited_ids: set[int]
) -> None:
    """Recursively set to None each array, or list of per-group arrays, with `row_count` rows."""
    visited_ids.add(id(attributes))
    for name, value in attributes.items():
        nested = vars(value) if type(value).__module__.startswith("statsmodels.") else value
        if isinstance(nested, dict) and id(nested) not in visited_ids:
            _clear_row_attributes(nested, row_count, visited_ids)
        items = value if isinstance(value, list) else [value]
        lengths = [len(item) for item in items if isinstance(item, _ARRAY_TYPES) and item.ndim]
        if sum(lengths) == row_count:
            attributes[name] = None
