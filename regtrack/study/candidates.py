"""The candidate models of a study: regtrack's by name, and other libraries' in an adapter."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sklearn.base import clone

from .._typing import Estimator
from ..data.design.builder import fit_design
from ..errors import SettingError, check_parameter_names, suggest_name
from ..evaluation.results import Study
from ..models.base.estimator import Model
from ..models.external.adapter import Regressor
from ..models.serialization import get_model_types
from ..persistence.verification import VerifiedPrefitted

DEFAULT_MODELS = ["ols", "stepwise", "ridge", "lasso", "gam", "tree", "forest", "boost", "blend"]
_MAX_NAME_LENGTH = 200  # characters in a model's name, which MLflow uses for a run and a model
_MAX_FOREST_TREES = 500  # randomForest's default


@dataclass(frozen=True, kw_only=True)
class _ForestBudget:
    """The size of the default forest on a large table."""

    max_tree_rows: int  # trees x training rows, past which more trees barely reduce the error
    min_trees: int


# Empirical choices. With automatic preprocessing, boosting usually wins, so the forest gets less.
_FORMULA_FOREST_BUDGET = _ForestBudget(max_tree_rows=10_000_000, min_trees=100)
_AUTOMATIC_FOREST_BUDGET = _ForestBudget(max_tree_rows=1_500_000, min_trees=60)


def make_model(short_name: str, **params: object) -> Model:
    """Return a new model of the type `short_name`, such as "lasso"."""
    model_types = {name: cls for name, cls in get_model_types().items() if cls is not Regressor}
    if short_name not in model_types:
        hint = suggest_name(short_name, model_types)
        raise SettingError(f"There is no model called {short_name!r}. {hint}")
    cls = model_types[short_name]
    check_parameter_names(short_name, params, cls().get_params())
    return cls(**params)


def wrap_estimator(
    name: str,
    estimator: Estimator | str,
    impute: bool,
    formula: str | None = None,
    is_fitted: bool = False,
) -> Model:
    """Return the study's copy of `estimator`, with the `Model` interface."""
    if not isinstance(name, str) or not name.strip() or len(name) > _MAX_NAME_LENGTH:
        raise SettingError(
            f"A model's name must be text of 1 to {_MAX_NAME_LENGTH} characters; got {name!r}."
        )
    if isinstance(estimator, str) and not is_fitted:
        estimator = make_model(estimator)
    _check_regressor(name, estimator, is_fitted)
    if is_fitted:
        return VerifiedPrefitted(estimator, formula)
    if isinstance(estimator, Model):
        model: Model = clone(estimator).set_params(formula=formula or estimator.formula)
    else:
        model = Regressor(estimator, formula)
    model.impute = model.impute or impute
    return model


def _check_regressor(name: str, estimator: object, is_fitted: bool) -> None:
    message = f"Model {name!r} is not a scikit-learn regressor: {estimator!r}."
    if isinstance(estimator, type):
        raise SettingError(f"{message} Write {estimator.__name__}() to create an instance.")
    if is_fitted:
        is_regressor = hasattr(estimator, "predict")
    else:
        # An unfitted StackingRegressor, among others, has `predict` only on its class.
        is_regressor = hasattr(type(estimator), "predict") and hasattr(estimator, "get_params")
    if not is_regressor:
        raise SettingError(message)


def choose_models(models: Any, impute: bool) -> dict[str, Model]:
    """Return the models by name, from a dict, a list, one model, or None for the defaults."""
    if models is None:
        models = DEFAULT_MODELS
    if not isinstance(models, Mapping):
        estimators = models if isinstance(models, list | tuple) else [models]
        models = {_get_default_name(estimator): estimator for estimator in estimators}
        if len(models) < len(estimators):
            raise SettingError("Two models would share a name. Pass a dict of names to models.")
    return {name: wrap_estimator(name, estimator, impute) for name, estimator in models.items()}


def _get_default_name(estimator: object) -> str:
    return estimator if isinstance(estimator, str) else type(estimator).__name__.lower()


def select_default_models(
    study: Study, default_models: dict[str, Model]
) -> tuple[dict[str, Model], list[str]]:
    """Return the default models that apply to `study`, and notes on those that are omitted."""
    models = dict(default_models)
    notes = []
    if not study.table.fold_count:
        del models["blend"]
    if not study.formula.auto_preprocess and not study.smooth_labels:
        del models["gam"]  # it would equal the linear model
    if not study.table.source.is_in_memory and not study.sample_size:
        out_of_core_models = {
            name: model
            for name, model in models.items()
            if model.capabilities.supports_out_of_core or (name == "gam" and study.smooth_labels)
        }
        names = ", ".join(name for name in models if name not in (*out_of_core_models, "blend"))
        notes.append(f"These need rows in memory: {names}. Set sample to include them.")
        models = out_of_core_models
    if "forest" in models:
        models["forest"].set_params(n_estimators=_choose_tree_count(study))

    column_count = fit_design(study.train, study.formula).column_count
    omitted_names = [name for name in _list_underdetermined(study, column_count) if name in models]
    if omitted_names:
        notes.append(
            f"Left out {', '.join(omitted_names)}, as {study.train.row_count:,} rows are too few "
            f"for {column_count:,} columns."
        )
    return {name: model for name, model in models.items() if name not in omitted_names}, notes


def _choose_tree_count(study: Study) -> int:
    budget = _AUTOMATIC_FOREST_BUDGET if study.formula.auto_preprocess else _FORMULA_FOREST_BUDGET
    row_count = min(study.train.row_count, study.sample_size or study.train.row_count)
    return min(max(budget.max_tree_rows // row_count, budget.min_trees), _MAX_FOREST_TREES)


def _list_underdetermined(study: Study, column_count: int) -> list[str]:
    """Return the names of the default models that have too few rows for `column_count`."""
    row_count = study.train.row_count
    if not study.formula.auto_preprocess:
        # Least squares on the user's formula is always fitted, with aliased columns if necessary.
        return [] if column_count + study.formula.intercept < row_count else ["stepwise"]
    fold_count = study.table.fold_count
    training_fraction = 1 - 1 / fold_count if fold_count else 1
    has_enough_rows = column_count + 2 < row_count * training_fraction
    return [] if has_enough_rows else ["ols", "glm", "stepwise", "gam"]
