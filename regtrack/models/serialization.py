"""Serialization of an estimator's parameters and fit for a saved model."""

import json
import pkgutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import RegtrackError, SettingError
from ..scoring.runtime import format1
from ..scoring.runtime.scorer import Scorer
from ..scoring.serialization import Arrays, Json, decode, encode, make_table
from .base.estimator import MODEL_TYPES, Model
from .base.fit_result import get_external_estimator


@cache
def _import_model_modules() -> None:
    for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
        import_module(module.name)


def get_model_types() -> dict[str, type[Model]]:
    """Return the estimator classes by `short_name`, after importing every module in `models`."""
    _import_model_modules()
    return MODEL_TYPES


def dump_estimator(model: Model, arrays: Arrays) -> Json:
    """Return `model`'s type, parameters and fit as JSON, and add its arrays to `arrays`.

    Raises SettingError for a user-defined subclass that could not be restored.
    """
    cls = type(model)
    params = model.get_params(deep=False)
    params = {name: value for name, value in params.items() if name != "estimator"}
    is_user_defined = not _is_defined_in_regtrack(cls)
    if is_user_defined:
        _check_restorable(model)
    try:
        state = {
            "type": f"{cls.__module__}:{cls.__qualname__}" if is_user_defined else cls.short_name,
            "params": encode(params, arrays, "param"),
            "fit": encode(model.fit_, arrays),
        }
        if is_user_defined:  # verify the round trip
            restore_estimator(json.loads(json.dumps(state)), arrays, model.scorer_)
    except TypeError as error:
        raise SettingError(
            f"{cls.__name__} has a parameter or a fitted attribute that cannot be stored: {error}."
        ) from None
    return state


def restore_estimator(state: Json, arrays: Mapping[str, np.ndarray], scorer: Scorer) -> Model:
    """Rebuild a fitted estimator from the output of `dump_estimator`, or from format 1."""
    if "family" in state:  # format 1
        cls = _resolve_model_type(state["family"].lower())
        params = _decode_format1_attributes(state["params"])
        fit = cls.fit_type.from_format1(_decode_format1_attributes(state["fitted"]), scorer)
    else:
        cls = _resolve_model_type(state["type"])
        params = decode(state["params"], arrays)
        fit = decode(state["fit"], arrays, scorer=scorer)
    estimator = get_external_estimator(scorer)
    model = cls(**params) if estimator is None else cls(**params, estimator=estimator)
    model.fit_ = fit
    return model


def _is_defined_in_regtrack(definition: object) -> bool:
    return definition.__module__.split(".")[0] == "regtrack"


def _check_restorable(model: Model) -> None:
    """Raise SettingError if loading would not reproduce `model`, a user-defined subclass."""
    cls = type(model)
    for method in ("fit", "predict"):
        if not _is_defined_in_regtrack(getattr(cls, method)):
            raise SettingError(
                f"{cls.__name__} overrides {method}(), which neither a study nor a saved model "
                "would call. Make it a scikit-learn regressor that wraps the regtrack model."
            )
    if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
        raise SettingError(
            f"{cls.__name__} could not be imported to load the model. Define it at the top level "
            "of a module, and not in a script, a notebook or a function."
        )
    for name in vars(model).keys() - {"fit_"}:
        if name.endswith("_"):
            raise SettingError(
                f"{cls.__name__}.{name} cannot be stored, because it is not a field of fit_."
            )


def _resolve_model_type(name: str) -> type[Model]:
    """Return a regtrack class by its `short_name`, or a user-defined one by `module:name`."""
    if ":" not in name:
        if name not in get_model_types():
            raise RegtrackError(f"This regtrack has no model type {name!r}. Upgrade regtrack.")
        return get_model_types()[name]
    with suppress(ImportError, AttributeError, TypeError):
        if issubclass(cls := pkgutil.resolve_name(name), Model):
            return cls
    raise RegtrackError(f"The model's class, {name}, cannot be imported. Install its module.")


def _decode_format1_attributes(attributes: Json) -> dict[str, Any]:
    return {name: _decode_format1_value(value) for name, value in attributes.items()}


def _decode_format1_value(value: Json) -> Any:
    match value:
        case {"axes": axes}:
            table_values = value.get("matrix", value.get("table"))
            return make_table(*_decode_format1_value([table_values, *axes]))
        case {"design": design}:
            return format1.convert_design(design)
        case {"mapping": mapping}:
            return mapping
        case {"array": flat_values, "dtype": dtype, "shape": shape}:
            return np.array(flat_values, dtype=object).astype(dtype).reshape(shape)
        case {"float": text}:
            return float(text)
        case list():
            return [_decode_format1_value(item) for item in value]
    return value
