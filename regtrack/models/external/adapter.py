"""An adapter that gives a scikit-learn-compatible regressor the interface of `Model`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from ...data.design.builder import fit_design
from ...data.table.memory import check_memory
from ...data.table.rows import RowSelection
from ...data.table.source import DataSource
from ...errors import DataError
from ...plot_specs import build_importance_plots
from ...scoring.columns.arrays import Columns, format_level, is_missing
from ...scoring.design import Design, VariableValues
from ...scoring.formula.parser import Expr, get_column_names, quote
from ...scoring.formula.terms import Formula
from ...scoring.predictors.external import External
from ...scoring.runtime.scorer import Scorer, UnseenPolicy
from ...scoring.serialization import stored_field, stored_record
from ..base.capabilities import Capabilities
from ..base.estimator import Model
from ..base.fit_result import FitResult, get_external_estimator
from ..base.report import ModelReport
from ..base.summary_text import SummaryText
from .introspection import find_weight_parameter, get_final_estimator, get_library_name
from .link_inference import IDENTITY, resolve_offset_link
from .searches import build_candidate_table, get_selected_params

# Estimated peak memory per element of the model matrix: three float64 copies (a judgement).
_BYTES_PER_ELEMENT = 24.0


def _uses_raw_columns(estimator: Any) -> bool:
    """Return whether `estimator` is, or wraps, an estimator that encodes its inputs itself."""
    if isinstance(estimator, Pipeline | Model):
        return True
    inner = getattr(estimator, "estimator", getattr(estimator, "regressor", None))
    return inner is not None and _uses_raw_columns(inner)


def replace_terms_with_columns(formula: Formula, column_names: list[str]) -> Formula:
    """Return `formula` with one untransformed term for each of `column_names`."""
    variables = {quote(name): Expr("name", name) for name in column_names}
    return replace(formula, variables=variables, terms=tuple((label,) for label in variables))


def describe_raw_dtypes(source: DataSource, design: Design, estimator: Any) -> dict[str, Any]:
    """Describe the dtype of each raw input column, so that `External` can restore it."""
    # These libraries accept text only as categoricals, so they were trained on categoricals.
    requires_categoricals = get_library_name(estimator) in ("lightgbm", "xgboost")
    dtypes: dict[str, Any] = {}
    for variable in design.variables.values():
        column_name = variable.expr.value
        dtype = source.head[column_name].dtype
        if requires_categoricals and dtype.kind != "b" and variable.levels and dtype != "category":
            dtype = pd.CategoricalDtype(variable.levels)
        dtypes[column_name] = _serialize_dtype(dtype)
    return dtypes


def _serialize_dtype(dtype: Any) -> str | dict[str, Any]:
    if dtype == np.float32:
        # In float64, a scaler rounds differently, which can move a value across a tree's split.
        return "float32"
    if isinstance(dtype, pd.DatetimeTZDtype):
        return str(dtype)
    if isinstance(dtype, pd.CategoricalDtype):
        categories = [
            category if isinstance(category, int | float) else str(category)
            for category in dtype.categories.tolist()
        ]
        return {
            "levels": list(map(format_level, categories)),
            "categories": categories,
            "ordered": dtype.ordered,
        }
    return "int64" if dtype.kind in "iu" else "object"


def find_incomplete_variables(design: Design, columns: Columns) -> set[str]:
    """Return the labels of the variables that read a column with a missing value in `columns`."""
    incomplete_columns = {
        name
        for name in design.inputs
        if is_missing(columns.get(name, design.column_types[name])).any()
    }
    return {
        label
        for label, variable in design.variables.items()
        if incomplete_columns & set(get_column_names(variable.expr))
    }


def find_nan_tolerant_variables(external: External, design: Design, columns: Columns) -> set[str]:
    """Return the labels of the variables in which the fitted estimator accepts missing values.

    They are found by predicting one row of `columns` with those variables set to missing.
    """
    values = design.with_missing_passthrough(()).evaluate(columns, "average")
    row_index = np.argmin(values.is_missing, keepdims=True)  # a complete row, if there is one
    row = values.take(row_index)._replace(unseen_levels={})

    def can_predict_missing(labels: set[str]) -> bool:
        return external.can_predict(
            design.with_missing_passthrough(labels), _set_missing(row, labels)
        )

    all_labels = set(design.variables)
    if can_predict_missing(all_labels):
        return all_labels
    # An estimator treats the columns of a model matrix alike, but a pipeline on raw columns may
    # process each column differently.
    if external.dtypes is None:
        return set()
    return {label for label in all_labels if can_predict_missing({label})}


def _set_missing(values: VariableValues, labels: set[str]) -> VariableValues:
    """Return a copy of `values` in which the variables `labels` are NaN or the level code -1."""
    missing_by_label = {
        label: np.full_like(array, np.nan if array.dtype.kind == "f" else -1)
        for label, array in values.by_label.items()
        if label in labels
    }
    return values._replace(by_label=values.by_label | missing_by_label)


@dataclass(frozen=True, kw_only=True)
class _TrainingData:
    """The training rows of a third-party estimator, with their formula and design."""

    rows: RowSelection
    columns: Columns
    formula: Formula
    design: Design
    uses_raw_columns: bool  # if false, the estimator receives the model matrix


@stored_record("regressor", kw_only=True)
class RegressorFit(FitResult):
    """The fit result of a `Regressor`."""

    importances: pd.DataFrame | None = stored_field("importances", default=None)
    search: pd.DataFrame | None = stored_field("search", default=None)

    @property
    def estimator(self) -> object:
        """The fitted third-party estimator."""
        return get_external_estimator(self.scorer)


class Regressor(Model):
    """A scikit-learn regressor on the formula's model matrix or, for a `Pipeline`, on raw columns.

    Parameters
    ----------
    estimator : estimator
        The unfitted regressor, which is cloned for each fit.
    formula, impute, unseen
        As in `OLS`.
    """

    short_name = "regressor"
    fit_type = RegressorFit
    fit_: RegressorFit

    def __init__(
        self,
        estimator: Any = None,
        formula: str | None = None,
        *,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.estimator = estimator
        self.formula = formula
        self.impute = impute
        self.unseen = unseen

    @property
    def capabilities(self) -> Capabilities:
        """The wrapped estimator uses its configured number of threads."""
        return Capabilities(uses_executor=False)

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> FitResult:
        data = self._prepare_training_data(rows, formulas[0])
        external, design = self._fit_with_missing_values(data)
        return self._build_fit_result(data.formula, external, design)

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        if formulas[0].imputes:
            return self._fit(rows, formulas).scorer
        # Without imputation, the rows of every fold are complete.
        data = self._prepare_training_data(rows, formulas[0])
        return Scorer(data.design, self._fit_clone(data, data.design), self.unseen)

    def _prepare_training_data(self, rows: RowSelection, formula: Formula) -> _TrainingData:
        rows.check_in_memory(self.type_name)
        uses_raw_columns = _uses_raw_columns(self.estimator)
        if uses_raw_columns:
            column_names = get_column_names(*formula.variables.values())
            formula = replace_terms_with_columns(formula, column_names)
            design = fit_design(rows, replace(formula, level_grouping=None))
            design = design.with_unseen_passthrough()
        else:
            design = fit_design(rows, formula)
            check_memory(
                _BYTES_PER_ELEMENT * rows.row_count * design.column_count,
                f"{self.type_name} on {design.column_count:,} columns",
            )
        return _TrainingData(
            rows=rows,
            columns=rows.table.source.partitions[0].take(rows.positions),
            formula=formula,
            design=design,
            uses_raw_columns=uses_raw_columns,
        )

    def _fit_with_missing_values(self, data: _TrainingData) -> tuple[External, Design]:
        """Fit the estimator, imputing only the variables in which it rejects missing values.

        These are found by trial fits. The returned design passes through the missing values of
        every variable in which the fitted estimator accepts them.
        """
        design = data.design
        columns = data.columns
        # In a model matrix, the missing values of a factor are encoded as an ordinary level.
        encoded_labels = set()
        if not data.uses_raw_columns:
            encoded_labels = {
                label
                for label, variable in design.variables.items()
                if variable.levels and variable.fill_values
            }
        incomplete_labels = find_incomplete_variables(design, columns) - encoded_labels

        def fit_with_passthrough(labels: set[str]) -> tuple[External, Design]:
            external = self._fit_clone(data, design.with_missing_passthrough(labels))
            imputed_labels = incomplete_labels - labels
            tolerant_labels = find_nan_tolerant_variables(external, design, columns)
            passthrough_labels = tolerant_labels - imputed_labels - encoded_labels
            # A regtrack model at the end of a pipeline drops incomplete rows and does not raise.
            final_estimator = get_final_estimator(external.estimator)
            used_row_count = getattr(final_estimator, "n_rows_", columns.row_count)
            if labels and (used_row_count < columns.row_count or not labels <= passthrough_labels):
                raise DataError(f"{self.type_name} cannot use rows with missing values.")
            return external, design.with_missing_passthrough(passthrough_labels)

        inner = getattr(self.estimator, "estimator", None)
        drops_incomplete_rows = isinstance(inner, Model) and not inner.impute
        if not incomplete_labels or drops_incomplete_rows:
            return fit_with_passthrough(set())
        with suppress(Exception):
            return fit_with_passthrough(incomplete_labels)
        imputed_external, imputed_design = fit_with_passthrough(set())
        tolerant_labels = find_nan_tolerant_variables(imputed_external, design, columns)
        if retry_labels := incomplete_labels & tolerant_labels:
            with suppress(Exception):
                return fit_with_passthrough(retry_labels)
        return imputed_external, imputed_design

    def _fit_clone(self, data: _TrainingData, design: Design) -> External:
        """Fit a clone of `estimator` on the rows of `data`, encoded by `design`."""
        table = data.rows.table
        columns = data.columns
        estimator = clone(self.estimator)
        # An unseeded estimator would make a seeded study irreproducible.
        seed_params = {
            name: table.seed
            for name, value in estimator.get_params().items()
            if name.endswith("random_state") and value is None
        }
        estimator.set_params(**seed_params)
        link = resolve_offset_link(estimator) if design.offsets else IDENTITY
        dtypes = None
        if data.uses_raw_columns:
            dtypes = describe_raw_dtypes(table.source, design, estimator)
        external = External(estimator, dtypes, offset_mode="product" if link.is_log else "sum")

        values = design.evaluate(columns, "average")
        y = design.compute_target(columns, values)
        weights = columns.get(table.weights_column, "number") if table.weights_column else None
        if link.is_log:  # `EstimatorLink` explains this transformation
            y = design.evaluate_numeric(design.response, columns) / np.exp(values.offset)
            if link.variance_power != 2:
                offset_weights = np.exp(values.offset * (2 - link.variance_power))
                weights = offset_weights if weights is None else weights * offset_weights
        fit_params = {}
        if weights is not None:
            if table.weights_column:
                weight_description = "the study's weights"
            else:
                weight_description = "the weights that its offset requires"
            fit_params[find_weight_parameter(estimator, weight_description)] = weights
        estimator.fit(external.build_inputs(design, values), y, **fit_params)
        return external

    def _build_fit_result(self, formula: Formula, external: External, design: Design) -> FitResult:
        return RegressorFit(
            scorer=Scorer(design, external, self.unseen),
            formula=str(formula),
            n_parameters=float(len(design.variables)),
            importances=_build_importance_table(external, design),
            search=build_candidate_table(external.estimator),
        )

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Build a report of the importances and the search results, where they exist."""
        plots = build_importance_plots(self.fit_.importances)
        return ModelReport(tables=self.tables(), plots=plots)

    @property
    def complexity(self) -> float:
        """Infinity, since the complexity of a third-party estimator is unknown."""
        return np.inf

    def get_resolved_params(self) -> dict[str, object]:
        """Return the fitted estimator's parameters, including those that tuning selected."""
        params = self.estimator_.get_params() if hasattr(self.estimator_, "get_params") else {}
        # The parameters of nested estimators are already listed under prefixed keys.
        leaf_params = {
            name: value
            for name, value in params.items()
            if name != "steps" and not hasattr(value, "get_params")
        }
        return {**leaf_params, **get_selected_params(self.estimator_), "impute": self.impute}

    def summary(self) -> SummaryText:
        """Summarise the formula, the estimator and any parameters that tuning selected."""
        selected_params = get_selected_params(self.estimator_)
        assignments = ", ".join(f"{name}={value}" for name, value in selected_params.items())
        return SummaryText.from_lines(
            f"{self.type_name}: {self.formula_}",
            "",
            self.description,
            f"\nIt chose {assignments}." if selected_params else None,
        )

    @property
    def type_name(self) -> str:
        """The class name of `estimator`."""
        return type(self.estimator).__name__

    @property
    def description(self) -> str:
        """The `repr` of `estimator`, or its class name if that contains a memory address."""
        representation = repr(self.estimator)
        return self.type_name if " at 0x" in representation else representation


def _build_importance_table(external: External, design: Design) -> pd.DataFrame | None:
    """Tabulate `feature_importances_`. Return None unless there is one for each input."""
    input_names = design.column_names if external.dtypes is None else list(external.dtypes)
    estimator = getattr(external.estimator, "best_estimator_", external.estimator)
    importances = np.asarray(getattr(estimator, "feature_importances_", []), dtype=float)
    if len(importances) != len(input_names):
        return None
    table = pd.DataFrame({"importance": importances}, pd.Index(input_names, name="variable"))
    return table.sort_values("importance", ascending=False)
