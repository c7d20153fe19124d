"""Regression with R's formulas and R's numbers, tracked and shipped with MLflow."""

from ._pickle_aliases import register_pickle_aliases
from .version import __version__ as __version__
lazy from .api.comparison import compare
lazy from .api.runner import run
lazy from .api.session import Run
lazy from .api.study_file import run_file

# Lazy imports keep `import regtrack` and `regtrack --help` fast.
lazy from .data.io.reader import read
lazy from .data.preprocessing.screening import find_correlation, find_linear_combos
lazy from .data.table.screen import Screen
lazy from .errors import (
    DataError,
    FormulaError,
    LimitError,
    PromotionRefused,
    RegtrackError,
    RegtrackWarning,
    SettingError,
    TrackingError,
)
lazy from .models.blend import Blend
lazy from .models.boost import Boost
lazy from .models.elastic_net.estimator import ElasticNet, Lasso, Ridge
lazy from .models.forest import Forest
lazy from .models.gam.estimator import GAM
lazy from .models.glm import GLM
lazy from .models.linear.anova import anova
lazy from .models.linear.diagnostics import alias, residual_tests, vif
lazy from .models.ols import OLS
lazy from .models.stepwise.estimator import Stepwise
lazy from .models.tree import Tree
lazy from .monitoring.api import monitor
lazy from .monitoring.health import Health
lazy from .persistence.load import load_model, upload
lazy from .promotion.api import promote, rollback

__all__ = [
    "GAM",
    "GLM",
    "OLS",
    "Blend",
    "Boost",
    "DataError",
    "ElasticNet",
    "Forest",
    "FormulaError",
    "Health",
    "Lasso",
    "LimitError",
    "PromotionRefused",
    "RegtrackError",
    "RegtrackWarning",
    "Ridge",
    "Run",
    "Screen",
    "SettingError",
    "Stepwise",
    "TrackingError",
    "Tree",
    "alias",
    "anova",
    "compare",
    "find_correlation",
    "find_linear_combos",
    "load_model",
    "monitor",
    "promote",
    "read",
    "residual_tests",
    "rollback",
    "run",
    "run_file",
    "upload",
    "vif",
]

register_pickle_aliases()
