"""A study written as TOML: `run()`'s arguments, and a table for each model."""

import os
import tomllib
from dataclasses import fields
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from ..errors import SettingError, check_parameter_names
from ..study.settings import Settings
from .runner import run, start_plot_workers
lazy from ..study.candidates import make_model
lazy from .session import Run

_PATH_SETTINGS = ("data", "test", "template")
# The type of each setting in TOML, which has no paths, functions or estimators.
_SETTING_TYPES: dict[str, object] = {
    **{
        field.name: field.type
        for field in fields(Settings)
        if field.name not in ("metrics", "verbose")
    },
    **dict.fromkeys((*_PATH_SETTINGS, "tracking_uri", "target", "metric"), str),
    **dict.fromkeys(("read", "params", "tags", "models"), dict),
    "screen": bool | dict,
}
_TOML_TYPE_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def _check_type(description: str, value: object, annotation: object) -> None:
    allowed_types = get_args(annotation) or (annotation,)
    if type(value) not in allowed_types and not (type(value) is int and float in allowed_types):
        names = (
            _TOML_TYPE_NAMES.get(cls, "a table") for cls in allowed_types if cls is not NoneType
        )
        raise SettingError(f"{description} must be {' or '.join(names)}; got {value!r}.")


def read_study_file(path: str | os.PathLike[str], data: object = None) -> dict[str, Any]:
    """Return the arguments for `run()`, with paths relative to the file's directory.

    The file's `data` setting is optional if `data` is passed to replace it.
    """
    path = Path(path)
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise SettingError(f"{path} cannot be read as TOML in UTF-8: {error}") from None
    check_parameter_names(path.name, settings, _SETTING_TYPES)
    for key, value in settings.items():
        _check_type(f"{path.name}, setting {key!r}", value, _SETTING_TYPES[key])
    for name, model in settings.get("models", {}).items():
        _check_type(f"{path.name}, model {name!r}", model, dict)
    if "data" not in settings and data is None:
        raise SettingError(f"{path.name} needs the setting 'data'.")
    if ("formula" in settings) == ("target" in settings):
        raise SettingError(f"{path.name} needs either a formula or a target.")
    if "target" in settings:
        settings["formula"] = settings.pop("target")
    for key in settings.keys() & _PATH_SETTINGS:
        settings[key] = path.parent / Path(settings[key]).expanduser()
    if "models" in settings:
        settings["models"] = {
            name: make_model(str(params.pop("type", name)), **params)
            for name, params in settings["models"].items()
        }
    return settings


def run_file(path: str | os.PathLike[str], **overrides: Any) -> Run:
    """Run a study file.

    Parameters
    ----------
    path
        A TOML file of the arguments of `run()`.
    **overrides
        Arguments of `run()` that replace the file's.

    Returns
    -------
    Run
        The fitted and logged study.
    """
    with start_plot_workers(overrides.get("n_jobs")):
        return run(**read_study_file(path, overrides.get("data")) | overrides)
