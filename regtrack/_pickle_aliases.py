"""The module paths by which pickles of formats 1 and 2 name classes that have since moved."""

import sys
from importlib import import_module
from types import ModuleType

# The current module of each class, by the path in a pickle. All are relative to this package.
_MOVED_CLASSES = {
    "models.net": ("models.elastic_net.estimator", ("ElasticNet", "Lasso", "Ridge")),
    "models.regressor": ("models.external.adapter", ("Regressor",)),
    "scoring.external": ("scoring.predictors.external", ("External",)),
    "scoring.linear": ("scoring.predictors.linear", ("Linear",)),
    "scoring.scorer": ("scoring.runtime.scorer", ("Scorer",)),
    "scoring.syntax": ("scoring.formula.parser", ("Expr",)),
    "scoring.trees": ("scoring.predictors.trees", ("Trees",)),
}


class _AliasModule(ModuleType):
    """A module that imports its classes from their current module on first access."""

    def __getattr__(self, name: str) -> type:
        module_path, class_names = _MOVED_CLASSES[self.__name__.removeprefix(f"{__package__}.")]
        if name not in class_names:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__package__}.{module_path}"), name)


def register_pickle_aliases() -> None:
    """Make each former module path importable."""
    for path in _MOVED_CLASSES:
        module_name = f"{__package__}.{path}"
        sys.modules[module_name] = _AliasModule(module_name)
