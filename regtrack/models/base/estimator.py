"""The base class of all estimators: scikit-learn's estimator API over a formula and a table."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self, overload

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..._typing import Data
from ...data.io.training_schema import WEIGHTS_COLUMN, build_input_schema
from ...data.preprocessing.assignment import (
    build_complete_case_table,
    check_role_columns,
    resolve_formula,
)
from ...data.preprocessing.automatic import Preprocessing, fit_preprocessing
from ...data.preprocessing.response import check_response_support
from ...data.preprocessing.screening import drop_variables, find_screened_variables
from ...data.profiling.validation import profile_columns
from ...data.table.rows import RowSelection
from ...data.table.sample import BackgroundData, RowSample
from ...data.table.source import DataSource, is_dask
from ...data.table.table import RoleColumns
from ...errors import FormulaError, RegtrackWarning, SettingError, check_choice
from ...parallel import limit_blas_threads
from ...scoring.columns.arrays import FACTOR
from ...scoring.design import Design, Interval
from ...scoring.formula.evaluation import find_required_expressions
from ...scoring.formula.parser import quote
from ...scoring.formula.terms import Formula, is_target_only
from ...scoring.runtime.scorer import Scorer, UnseenPolicy
from ...solvers.families import Family, make_family
from . import inputs, pickling
from .capabilities import Capabilities
from .contributions import compute_contributions
from .fit_result import FitResult
from .report import ModelReport

# Each estimator class by its `short_name`.
MODEL_TYPES: dict[str, type[Model]] = {}


class Model(RegressorMixin, BaseEstimator):
    """Base class of regtrack's estimators.

    The members are in four groups: the public estimator API, the hooks that a subclass implements,
    the methods that a study calls, and Python's and scikit-learn's protocols.

    A subclass must set `short_name` and implement `_fit`. Each field and property of the
    `FitResult` that `_fit` returns is a fitted attribute, with a trailing underscore.
    """

    # The name in `run(models=...)` and in a saved model. Setting it registers the class.
    short_name: ClassVar[str]
    fit_type: ClassVar[type[FitResult]] = FitResult

    # The response distribution. A subclass that supports others has these as parameters.
    family: str = "gaussian"
    link: str | None = None
    power: float | None = None
    theta: float | None = None

    formula: str | None
    impute: bool
    unseen: UnseenPolicy

    fit_: FitResult
    scorer_: Scorer
    formula_: str
    n_parameters_: float
    n_rows_: int

    # The public estimator API.

    def fit(
        self,
        X: Data | ArrayLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | str | None = None,
    ) -> Self:
        """Fit the model. If fitting fails, the previous fit is unchanged.

        Parameters
        ----------
        X : DataFrame or array-like
            A frame with the formula's columns, or an array of predictors.
        y : array-like, optional
            The response, if it is not a column of `X`.
        sample_weight : array-like or str, optional
            A weight for each row, or the name of the column of weights.

        Returns
        -------
        Model
            The fitted estimator.
        """
        self.check_settings()
        rows, formula_text = self._build_rows(X, y, sample_weight)
        if rows.row_count != rows.table.source.row_count:
            formula = _resolve_widest_formula(self, rows, formula_text)
            message = _describe_dropped_rows(rows, formula, is_weighted=sample_weight is not None)
            warnings.warn(message, RegtrackWarning, stacklevel=2)
        fit = replace(self.make_fit(rows, formula_text), named=inputs.has_column_names(X))
        for check in fit.iter_warnings():
            warnings.warn(check.message, RegtrackWarning, stacklevel=2)
        return self.set_fit(fit, rows)

    @overload
    def predict(self, X: Data | ArrayLike) -> np.ndarray: ...
    @overload
    def predict(
        self, X: Data | ArrayLike, interval: Interval, level: float = 0.95
    ) -> pd.DataFrame: ...
    def predict(
        self, X: Data | ArrayLike, interval: Interval | None = None, level: float = 0.95
    ) -> np.ndarray | pd.DataFrame:
        """Predict the response on its original scale.

        Parameters
        ----------
        X : DataFrame or array-like
            The rows to predict.
        interval : {"confidence", "prediction"}, optional
            The type of interval to return with the predictions.
        level : float, default 0.95
            The interval's coverage probability.

        Returns
        -------
        ndarray or DataFrame
            A prediction for each row or, with `interval`, the columns `fit`, `lower` and `upper`.
        """
        check_is_fitted(self, "fit_")
        if not is_dask(X):
            data = inputs.assign_column_names(X, self.fit_, type(self).__name__)
            return self.scorer_.predict(data, interval, level, self.unseen)
        predict_partition = partial(Model.predict, self, interval=interval, level=level)
        predictions = inputs.map_partitions(predict_partition, X, self.scorer_.input_columns)
        return pd.concat(predictions) if interval else np.concatenate(predictions)

    def contributions(self, X: Data | ArrayLike, data: Data | None = None) -> pd.DataFrame:
        """Decompose each prediction into additive contributions on the link scale.

        Parameters
        ----------
        X : DataFrame or array-like
            The rows whose predictions to decompose.
        data : DataFrame, optional
            The training frame. Only a model that was saved without background data needs it.

        Returns
        -------
        DataFrame
            A column for each input variable, and `base`. Each row sums to the prediction on the
            link scale. `attrs["method"]` is "exact" or "approximate".
        """
        background = self.get_background(data)
        decompose = partial(
            compute_contributions, self.scorer_, background=background, unseen=self.unseen
        )
        if is_dask(X):
            return pd.concat(inputs.map_partitions(decompose, X, self.scorer_.input_columns))
        return decompose(inputs.assign_column_names(X, self.fit_, type(self).__name__))

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the fitted attributes that are non-empty tables.

        Returns
        -------
        dict of str to DataFrame
            Each table by its attribute's name, without the trailing underscore.
        """
        values = {field.name: getattr(self.fit_, field.name) for field in fields(self.fit_)}
        return {
            name: value
            for name, value in sorted(values.items())
            if isinstance(value, pd.DataFrame) and len(value)
        }

    def summary(self) -> str:
        """Describe the fit as text.

        Returns
        -------
        str
            The model type and the fitted formula. Subclasses add their own results.
        """
        return f"{self.type_name}: {self.formula_}"

    # Hooks that a subclass implements. Only `_fit` is required. `formula_text` is the study's
    # formula, which applies if the model has none.

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> FitResult:
        """Fit `formulas`, which are those of `resolve_formulas` after preprocessing, on `rows`."""
        raise NotImplementedError

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        """Fit only the scorer. Override this if a fold can skip much of `_fit`'s work."""
        return self._fit(rows, formulas).scorer

    def _build_rows(
        self, X: object, y: ArrayLike | None, sample_weight: ArrayLike | str | None
    ) -> tuple[RowSelection, str]:
        """Convert the arguments of `fit` to the training rows and the formula text."""
        frame, formula_text, weights_column = inputs.combine_fit_arguments(
            X, y, sample_weight, self.formula
        )
        if formula_text is None:
            raise SettingError(
                f"{type(self).__name__} requires y to be passed, but the target y is None. "
                "Give it a formula such as 'y ~ .', or call fit(X, y)."
            )
        source = DataSource(frame)
        model_roles = check_role_columns(source, **self.get_role_columns())
        role_columns = RoleColumns(
            other_columns=check_role_columns(source, sample_weight=weights_column)
        )
        formulas = self.resolve_formulas(source, formula_text, role_columns)
        table = build_complete_case_table(
            source, formulas, role_columns, weights_column, model_roles
        )
        return RowSelection.from_training_splits(table), formula_text

    def _get_required_variables(self, formulas: list[Formula]) -> list[str]:
        """Return the variables that preprocessing and screening must not remove."""
        return []

    def check_settings(self) -> None:
        """Raise SettingError if a constructor parameter is invalid."""
        check_choice("unseen", self.unseen, ("error", "average"))
        check_choice("impute", self.impute, (True, False))
        _ = self.distribution  # validates family, link, power and theta

    def validate_design(self, design: Design, rows: RowSelection) -> None:
        """Raise if `design` is too large or conflicts with a parameter, before any fitting."""

    def get_role_columns(self) -> dict[str, str | None]:
        """Return the columns that the model uses other than as predictors, by parameter name."""
        return {}

    def resolve_formulas(
        self, source: DataSource, formula_text: str, role_columns: RoleColumns
    ) -> list[Formula]:
        """Return every formula that the fit reads, the one with the most terms first."""
        role_columns = add_model_roles(self, role_columns)
        response = None
        if str(self.formula).lstrip().startswith("~"):  # one-sided: use the study's response
            response = resolve_formula(source, formula_text, role_columns).response
        model_text = formula_text if self.formula is None else self.formula
        formula = resolve_formula(source, model_text, role_columns, response, self.impute)
        return [adapt_formula(self, formula, is_model_parameter=self.formula is not None)]

    def get_candidate_columns(self, rows: RowSelection, formula_text: str) -> list[str]:
        """Return the input columns that the model can select from."""
        return _resolve_widest_formula(self, rows, formula_text).inputs

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Return the model's tables, metrics, plots and checks.

        `rows` are the training rows, or None if they are unavailable.
        """
        return ModelReport(tables=self.tables())

    def get_resolved_params(self) -> dict[str, object]:
        """Return the parameters to log, including the values that fitting selected."""
        return self.get_params(deep=False)

    def with_bootstrap_count(self, count: int) -> Self:
        """Return a copy of the model that averages `count` bootstrap samples."""
        raise NotImplementedError

    @property
    def bootstrap_count(self) -> int:
        """The number of bootstrap samples, if the fit has `out_of_bag` predictions, or else 0."""
        return 0

    @property
    def capabilities(self) -> Capabilities:
        """What the model supports with its current parameters."""
        return Capabilities()

    @property
    def unwrapped(self) -> Model:
        """The model whose summary and state are logged: itself, or a regtrack model it wraps."""
        return self

    @property
    def type_name(self) -> str:
        """The model type's name in summaries and messages."""
        return type(self).__name__

    @property
    def complexity(self) -> float:
        """The tie-breaker between models with equal errors. Lower is simpler."""
        return self.n_parameters_

    # Methods that a study calls.

    def make_fit(self, rows: RowSelection, formula_text: str) -> FitResult:
        """Return a fit on `rows`, without modifying the estimator."""
        self.check_response(rows, formula_text)
        with _limit_threads(self):
            formulas, preprocessing, screening_reasons = _preprocess(self, rows, formula_text)
            fit = self._fit(rows, formulas)
        scorer = fit.scorer
        if not scorer.schema.columns:  # a prefitted model already has its schema
            candidate_columns = self.get_candidate_columns(rows, formula_text)
            schema = build_input_schema(rows.table, scorer, candidate_columns)
            scorer = replace(scorer, schema=schema, link=self.distribution.link_name)
            if formulas[0].imputes:
                scorer = replace(
                    scorer,
                    candidate_columns=_find_imputable_columns(rows, formulas[0]),
                    auto_preprocess=formulas[0].auto_preprocess,
                )
        screened = None
        if screening_reasons:
            screened = pd.DataFrame(screening_reasons.items(), columns=["column", "reason"])
        return replace(
            fit,
            scorer=scorer,
            n_rows=rows.row_count,
            weights=rows.table.weights_column,
            screened=screened,
            preparation=preprocessing.to_frame(),
        )

    def make_scorer(self, rows: RowSelection, formula_text: str) -> Scorer:
        """Return only the scorer of a fit on `rows`, for a cross-validation fold."""
        with _limit_threads(self):
            formulas, _, _ = _preprocess(self, rows, formula_text)
            scorer = self._fit_scorer(rows, formulas)
        return replace(scorer, link=self.distribution.link_name)

    def set_fit(self, fit: FitResult, rows: RowSelection) -> Self:
        """Store `fit` and its training `rows` on the estimator, and return the estimator."""
        self.fit_ = fit
        self._rows = rows
        return self

    def with_fit(self, **changes: Any) -> Self:
        """Return a shallow copy of the fitted estimator, whose fit has the fields in `changes`."""
        model = object.__new__(type(self))  # `copy.copy` would serialize the fit and drop the rows
        model.__dict__.update(self.__dict__, fit_=replace(self.fit_, **changes))
        return model

    def check_response(self, rows: RowSelection, formula_text: str) -> None:
        """Raise if the response or an offset is invalid for the model's family."""
        if self.family == "gaussian":
            return
        formula = _resolve_widest_formula(self, rows, formula_text)
        if formula.offsets and self.link is None and self.distribution.link_name == "inverse":
            raise SettingError(
                "As in R, the gamma family's default link is the inverse, under which an offset "
                "does not multiply the mean. Set link='log', or set link='inverse' explicitly."
            )
        check_response_support(rows, formula, self.distribution)

    def get_training_rows(self, data: Data | None = None) -> RowSelection:
        """Return the training rows. A saved or pickled model rebuilds them from `data`."""
        check_is_fitted(self, "fit_")
        if data is None:
            if "_rows" not in vars(self):
                raise SettingError(
                    "A saved model does not store training data. Pass its training frame as data=."
                )
            return self._rows
        if self.fit_.weights == WEIGHTS_COLUMN:
            raise SettingError(
                "This model's sample_weight was an array, so data= cannot supply the weights."
            )
        model = self
        if is_target_only(self.formula, ()) and not self.scorer_.auto_preprocess:
            # Format 1 had no automatic preprocessing: a target alone meant `target ~ .`.
            model = clone(self).set_params(formula=f"{quote(str(self.formula))} ~ .")
        rows, _ = model._build_rows(data, None, self.fit_.weights)
        return rows

    def get_background(self, data: Data | None = None) -> BackgroundData:
        """Return the synthetic rows whose mean prediction is the `base` of `contributions`.

        `data` is as in `contributions`.
        """
        check_is_fitted(self, "fit_")
        if self.fit_.background is not None:
            return self.fit_.background
        return RowSample.from_rows(self.get_training_rows(data)).build_background(self.scorer_)

    @property
    def distribution(self) -> Family:
        """The response distribution that `family`, `link`, `power` and `theta` specify."""
        return make_family(self.family, self.link, self.power, self.theta)

    # Python's and scikit-learn's protocols.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "short_name" in vars(cls):
            MODEL_TYPES[cls.short_name] = cls

    if not TYPE_CHECKING:  # a type checker would otherwise accept every attribute name

        def __getattr__(self, name: str) -> object:
            fit = vars(self).get("fit_")
            is_fitted_name = name.endswith("_") and not name.startswith("_")
            field_name = name.removesuffix("_")
            if fit is None or not is_fitted_name or not hasattr(fit, field_name):
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(fit, field_name)

    def __dir__(self) -> list[str]:
        fit = vars(self).get("fit_")
        fitted_names = [
            f"{name}_"
            for name in dir(fit)
            if not name.startswith("_") and not callable(getattr(type(fit), name, None))
        ]
        return [*super().__dir__(), *fitted_names]

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        if "_rows" in state and self._rows.table.source.is_in_memory:
            state = state | {"fit_": replace(self.fit_, background=self.get_background())}
        return pickling.pack_state(state)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(pickling.unpack_state(state, self.fit_type))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def add_model_roles(model: Model, role_columns: RoleColumns) -> RoleColumns:
    """Return `role_columns` plus the columns that `model` uses other than as predictors."""
    model_columns = [name for name in model.get_role_columns().values() if name]
    return replace(role_columns, other_columns=(*role_columns.other_columns, *model_columns))


def adapt_formula(model: Model, formula: Formula, *, is_model_parameter: bool) -> Formula:
    """Return `formula` with `model`'s level grouping, and without smooths that it cannot fit.

    Unsupported smooths in a study's formula become parametric terms. If the formula is one of the
    model's parameters (`is_model_parameter`), they raise FormulaError.
    """
    if formula.smooth_labels and not model.capabilities.supports_smooths:
        if is_model_parameter:
            raise FormulaError(
                f"{model.type_name} cannot fit {formula.smooth_labels[0]}. Use GAM, or write a "
                "smooth as ns(x, df = 4) and a random effect as factor(g)."
            )
        formula = formula.drop_smooths()
    if formula.auto_preprocess or formula.group_factors:
        return replace(formula, level_grouping=model.capabilities.level_grouping)
    return formula


def _resolve_widest_formula(model: Model, rows: RowSelection, formula_text: str) -> Formula:
    return model.resolve_formulas(rows.table.source, formula_text, rows.table.role_columns)[0]


def _limit_threads(model: Model) -> AbstractContextManager[object]:
    return limit_blas_threads() if model.capabilities.uses_executor else nullcontext()


def _preprocess(
    model: Model, rows: RowSelection, formula_text: str
) -> tuple[list[Formula], Preprocessing, dict[str, str]]:
    """Return the formulas to fit, their preprocessing, and why each variable was screened out."""
    formulas = model.resolve_formulas(rows.table.source, formula_text, rows.table.role_columns)
    required_variables = model._get_required_variables(formulas)
    preprocessing = fit_preprocessing(
        rows, formulas[0], model.capabilities.is_tree_based, required_variables
    )
    formulas = [preprocessing.apply(formula) for formula in formulas]
    screening_reasons = find_screened_variables(rows, formulas[0], required_variables)
    formulas = [drop_variables(formula, screening_reasons) for formula in formulas]
    return formulas, preprocessing, screening_reasons


def _describe_dropped_rows(rows: RowSelection, formula: Formula, *, is_weighted: bool) -> str:
    source = rows.table.source
    cause = "missing values or zero weights" if is_weighted else "missing values"
    message = f"{source.row_count - rows.row_count:,} rows with {cause} were dropped."
    profiles = profile_columns(source, formula.inputs).values()
    if not formula.imputes and any(profile.missing_count for profile in profiles):
        message += " impute=True keeps rows with missing values in predictors."
    return message


def _find_imputable_columns(rows: RowSelection, formula: Formula) -> tuple[str, ...]:
    """Return the columns of which a row needs at least one non-missing value to be predicted.

    There are none if the only input is a factor with a level for missing values, or if the
    formula itself handles missing values in every input.
    """
    names = tuple(formula.inputs)
    source = rows.table.source
    is_single_factor = list(source.get_column_types(names).values()) == [FACTOR]
    if is_single_factor and profile_columns(source, names)[names[0]].missing_count:
        return ()
    required_expressions = find_required_expressions(*formula.variables.values())
    requires_raw_column = any(not expr.args for expr in required_expressions)
    return names if requires_raw_column else ()
