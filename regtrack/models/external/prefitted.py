"""An adapter for a model that was fitted outside the study, and inference of its inputs."""

import re
from dataclasses import dataclass, replace
from typing import Any

from sklearn.utils.validation import check_is_fitted

from ...data.design.builder import fit_design
from ...data.table.rows import RowSelection
from ...data.table.source import DataSource
from ...data.table.table import TEST, RoleColumns
from ...errors import DataError, FormulaError, SettingError, format_names
from ...scoring.design import Design
from ...scoring.formula.evaluation import get_response_inverse
from ...scoring.formula.parser import Expr, deparse, get_column_names
from ...scoring.formula.terms import Formula
from ...scoring.predictors.external import External
from ..base.capabilities import Capabilities
from ..base.estimator import Model
from ..base.fit_result import FitResult
from ..base.report import Check, ModelReport
from .adapter import (
    Regressor,
    describe_raw_dtypes,
    find_incomplete_variables,
    find_nan_tolerant_variables,
    replace_terms_with_columns,
)
from .introspection import get_library_name
from .offsets import resolve_fitted_offset, select_xgboost_offset_mode

# Bounds the number of the study's rows on which a prefitted model is tested (a judgement).
MAX_VERIFICATION_ROWS = 1000
# The transformations of the response that are recognised in a statsmodels formula.
_RESPONSE_FUNCTIONS = ("log", "log1p", "log2", "log10", "sqrt")


@dataclass(frozen=True, kw_only=True)
class _ModelInputs:
    """The inputs that a prefitted model expects."""

    names: list[str] | None  # None if the model does not record them
    constant_index: int | None = None  # the position of statsmodels' "const" column
    is_formula_model: bool = False  # whether it was fitted with statsmodels' formula API


class Prefitted(Regressor):
    """A model that was fitted outside the study. Its input names determine what it receives."""

    @property
    def capabilities(self) -> Capabilities:
        """Its training procedure is unknown, so a study cannot refit it."""
        return replace(super().capabilities, is_refittable=False)

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> FitResult:
        fitted = self.estimator
        formula = formulas[0]
        if isinstance(fitted, Model):
            _check_regtrack_response(fitted, formula)
            return fitted.fit_
        has_model_formula = self.formula is not None
        formula = replace(formula, response=_infer_response(fitted, formula, has_model_formula))
        formula, offset_mode = resolve_fitted_offset(fitted, formula, has_model_formula, rows)
        formula, design, external = _bind_inputs(fitted, formula, rows)
        external = replace(external, offset_mode=offset_mode)

        sample = rows.sample(MAX_VERIFICATION_ROWS)
        columns = sample.table.source.partitions[0].take(sample.positions)
        tolerant_labels = find_nan_tolerant_variables(external, design, columns)
        design = design.with_missing_passthrough(tolerant_labels)
        if offset_mode == "base_margin":
            external = select_xgboost_offset_mode(external, design, columns)
        _check_missing_values(design, rows)
        return self._build_fit_result(formula, external, design)

    def resolve_formulas(
        self, source: DataSource, text: str, role_columns: RoleColumns
    ) -> list[Formula]:
        """Resolve the formula without automatic preprocessing or imputation.

        The inputs of a model that is already fitted cannot be changed.
        """
        [formula] = super().resolve_formulas(source, text, role_columns)
        return [replace(formula, auto_preprocess=False, imputes=False)]

    def _get_required_variables(self, formulas: list[Formula]) -> list[str]:
        return list(formulas[0].variables)  # screening cannot remove a fitted model's inputs

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Build the wrapped model's report, and add the check `unverified_rows`."""
        if self.unwrapped is self:
            report = super().build_report(None)
        else:
            report = self.unwrapped.build_report(None)
        message = (
            "The model was fitted outside the study, so its training data may include the test "
            "rows. It is not ranked."
        )
        return report + ModelReport(checks=(Check("unverified_rows", message),))

    def get_candidate_columns(self, rows: RowSelection, text: str) -> list[str]:
        """Return the model's input columns once they are inferred, or else the formula's."""
        if "fit_" in vars(self):
            return self.scorer_.design.inputs
        return super().get_candidate_columns(rows, text)

    @property
    def unwrapped(self) -> Model:
        """The wrapped model if it is a regtrack model, or else this adapter."""
        return self.estimator if isinstance(self.estimator, Model) else self


def _check_regtrack_response(fitted: Model, formula: Formula) -> None:
    """Raise an error unless `fitted` is fitted and predicts the response of `formula`."""
    check_is_fitted(fitted, "scorer_")
    response = fitted.scorer_.design.response
    # "y" is the name that `fit(X, y)` gives to an unnamed response.
    is_same_column = get_column_names(response) in (get_column_names(formula.response), ["y"])
    if not (is_same_column and get_response_inverse(response)):
        raise FormulaError(
            f"The fitted model predicts {deparse(response)}, not the study's response."
        )


def _bind_inputs(
    fitted: Any, formula: Formula, rows: RowSelection
) -> tuple[Formula, Design, External]:
    """Return the formula, design and predictor that give `fitted` the inputs that it expects."""
    source = rows.table.source
    inputs = _infer_inputs(fitted, source.column_names)
    column_names = _match_column_names(inputs.names, source.column_names)
    if column_names is not None:
        formula = replace_terms_with_columns(formula, column_names)
    if column_names is None or inputs.constant_index is not None:
        design = fit_design(rows, formula)
        return formula, design, _bind_model_matrix(fitted, inputs, design)

    if set(column_names) & set(get_column_names(formula.response)):
        raise SettingError("The fitted model takes the response as one of its inputs.")
    design = fit_design(rows, formula)
    # XGBoost may silently treat an unseen level as a training level.
    if get_library_name(fitted) != "xgboost":
        design = design.with_unseen_passthrough()
    return formula, design, External(fitted, describe_raw_dtypes(source, design, fitted))


def _match_column_names(input_names: list[str] | None, column_names: list[str]) -> list[str] | None:
    """Return the column for each of `input_names`, or None unless every input has one."""
    # LightGBM replaces the spaces in a name with underscores. An exact match takes precedence.
    column_by_input = {name.replace(" ", "_"): name for name in column_names}
    column_by_input |= {name: name for name in column_names}
    if input_names is None or not set(input_names) <= column_by_input.keys():
        return None
    return [column_by_input[name] for name in input_names]


def _bind_model_matrix(fitted: Any, inputs: _ModelInputs, design: Design) -> External:
    """Return a predictor that passes the model matrix of `design`, which must match `inputs`."""
    if inputs.names is None:
        input_count = getattr(fitted, "n_features_in_", design.column_count)
    else:
        input_count = len(inputs.names)
    has_default_names = all(re.fullmatch(r"(x|Column_)?\d+", name) for name in inputs.names or ())
    has_design_names = inputs.names in (design.column_names, design.inputs)
    is_compatible = input_count == design.column_count and (has_default_names or has_design_names)
    if inputs.is_formula_model or not is_compatible:
        raise FormulaError(
            f"The fitted model takes {input_count} inputs "
            f"({format_names(inputs.names or ['unnamed'])}), which are neither columns of the "
            f"data nor the formula's {design.column_count} ({format_names(design.column_names)}). "
            "Pass a formula that builds them, or fit the model in a Pipeline on the raw columns."
        )
    passes_names = has_design_names and inputs.constant_index is None
    return External(fitted, None, inputs.names if passes_names else None, inputs.constant_index)


def _check_missing_values(design: Design, rows: RowSelection) -> None:
    """Raise `DataError` if training or test rows have missing values that the model rejects."""
    scored_rows = RowSelection(rows.table, (*rows.split_ids, TEST))
    labels_by_block = scored_rows.map(
        lambda block: find_incomplete_variables(design, block.columns)
    )
    rejected_labels = sorted(
        label
        for label in set().union(*labels_by_block)
        if not design.variables[label].passes_missing
    )
    if rejected_labels:
        raise DataError(
            f"The study's rows have missing values in {format_names(rejected_labels)}, which the "
            "fitted model does not accept, and regtrack does not impute them for a logged model. "
            "Fit it in a Pipeline with an imputer, or run a study that drops those rows."
        )


def _get_statsmodels_formula(fitted: Any) -> str | None:
    """Return the formula of a model from statsmodels' formula API, or None for any other model."""
    formula_text = getattr(getattr(fitted, "model", None), "formula", None)
    return formula_text if isinstance(formula_text, str) else None


def _infer_inputs(fitted: Any, column_names: list[str]) -> _ModelInputs:
    """Infer the inputs of `fitted` from its formula or from the feature names that it stores."""
    formula_text = _get_statsmodels_formula(fitted)
    if formula_text is not None:
        right_hand_side = formula_text.split("~", 1)[1]
        referenced_columns = [
            name
            for name in column_names
            if re.search(rf"(?<![\w.]){re.escape(name)}(?![\w(])", right_hand_side)
        ]
        return _ModelInputs(names=referenced_columns, is_formula_model=True)

    model: Any = getattr(fitted, "model", None)
    if hasattr(model, "exog_names"):
        exog_names = list(model.exog_names)
        return _ModelInputs(
            names=[name for name in exog_names if name != "const"],
            constant_index=exog_names.index("const") if "const" in exog_names else None,
        )

    names = fitted.feature_name() if hasattr(fitted, "feature_name") else None  # LightGBM's Booster
    names = getattr(fitted, "feature_names_in_", getattr(fitted, "feature_names", names))
    return _ModelInputs(names=None if names is None else [str(name) for name in names])


def _infer_response(fitted: Any, formula: Formula, has_model_formula: bool) -> Expr:
    """Infer the expression that `fitted` predicts.

    In order of precedence, it is the response of its statsmodels formula, that of `formula` if
    `has_model_formula`, or the untransformed response column.
    """
    column = Expr("name", get_column_names(formula.response)[0])
    formula_text = _get_statsmodels_formula(fitted)
    if formula_text is None:
        return formula.response if has_model_formula else column
    response_text = formula_text.split("~")[0].strip()
    unquoted_text = re.sub(r"""Q\(['"](.*)['"]\)""", r"\1", response_text)
    normalized_text = unquoted_text.removeprefix("np.").removeprefix("numpy.")
    if normalized_text == column.value:
        return column
    for function_name in _RESPONSE_FUNCTIONS:
        if normalized_text == f"{function_name}({column.value})":
            return Expr("call", function_name, (column,))
    if has_model_formula:
        return formula.response
    raise FormulaError(
        f"The fitted model predicts {response_text}, which cannot be converted to "
        f"{deparse(column)}."
    )
