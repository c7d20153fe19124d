"""Splitting a study's rows and validating its models, before any MLflow run is created."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from ..data.design.builder import build_model_matrix, fit_design
from ..data.preprocessing.assignment import (
    assign_splits,
    build_complete_case_table,
    check_role_columns,
    get_required_expressions,
    resolve_formula,
)
from ..data.preprocessing.automatic import fit_preprocessing
from ..data.profiling.validation import validate_columns
from ..data.table.row_labels import PositionalSource
from ..data.table.rows import RowSelection
from ..data.table.screen import Screen
from ..data.table.source import DataSource
from ..data.table.table import Block, RoleColumns
from ..errors import DataError, FormulaError, SettingError, check_parameter_names, format_names
from ..evaluation.metrics import choose_metric
from ..evaluation.results import Study
from ..models.base.capabilities import DEFAULT_LEVEL_GROUPING
from ..models.base.estimator import Model
from ..models.blend import Blend
from ..models.glm import GLM
from ..models.ols import OLS
from ..scoring.columns.arrays import is_missing
from ..scoring.formula.evaluation import evaluate, get_response_inverse
from ..scoring.formula.parser import Expr, deparse, get_column_names, quote
from ..scoring.formula.terms import Formula
from .blending import check_blend
from .family import apply_family, is_classifier, resolve_family
from .settings import Settings


def _resolve_screen(screen: object) -> Screen | None:
    if isinstance(screen, Screen):
        return screen
    if screen is True:
        return Screen()
    if isinstance(screen, Mapping):
        check_parameter_names("screen", screen, vars(Screen()))
        return Screen(**screen)
    if screen:
        raise SettingError(f"screen must be True or a Screen(...); got {screen!r}.")
    return None


def make_study(
    frames: list[pd.DataFrame], settings: Settings, models: Mapping[str, Model]
) -> Study:
    """Return the study of `frames`: the data, and a separate test set if there is one."""
    screen = _resolve_screen(settings.screen)
    source = DataSource(*frames)
    split_columns = check_role_columns(source, group=settings.group, time=settings.time)
    weight_columns = check_role_columns(source, weights=settings.weights)
    role_columns = RoleColumns(settings.group, settings.time, weight_columns)
    formula = resolve_formula(source, settings.formula, role_columns, impute=settings.impute)
    smooth_labels = formula.smooth_labels
    if smooth_labels:
        formula = formula.drop_smooths()
    _check_invertible_response(formula)
    response = get_column_names(formula.response)[0]

    formulas = [formula]
    model_role_columns: list[str] = []
    for model in models.values():
        model_role_columns += check_role_columns(source, **model.get_role_columns())
        formulas += _resolve_model_formulas(model, source, settings.formula, role_columns, response)
    # Automatic preprocessing may exclude columns, so its formulas are checked after it.
    explicit_formulas = [candidate for candidate in formulas if not candidate.auto_preprocess]
    _check_test_columns(frames, [response, *split_columns], explicit_formulas)

    table = build_complete_case_table(
        source, formulas, role_columns, settings.weights, split_columns, model_role_columns
    )
    table, y = assign_splits(
        replace(table, seed=settings.seed, screen=screen),
        response,
        test_size=settings.test_size,
        cv=settings.cv,
        binary=settings.family == "binomial",
    )
    table = replace(table, source=PositionalSource(source))
    training_rows = RowSelection.from_training_splits(table)

    if formula.auto_preprocess or smooth_labels:
        formula = replace(formula, level_grouping=DEFAULT_LEVEL_GROUPING)
    preprocessing = fit_preprocessing(training_rows, formula, for_trees=False)
    preprocessed_formulas = [
        fit_preprocessing(training_rows, candidate, for_trees=False).apply(candidate)
        for candidate in formulas
    ]
    _check_test_columns(frames, [], preprocessed_formulas)
    study = Study(
        table,
        settings.formula,
        preprocessing.apply(formula),
        response,
        _list_input_columns(preprocessed_formulas),
        y,
        settings.impute,
        settings.sample,
        settings.metric_functions,
        preprocessing=preprocessing,
        smooth_labels=smooth_labels,
    )
    _validate_design(study, study.formula, None)
    family = resolve_family(settings.distribution, study.formula, training_rows)
    training_response = y[table.split_ids >= 0]
    metric = choose_metric(settings.metric, training_response, settings.metric_functions, family)
    return replace(study, family=family, metric=metric)


def _list_input_columns(formulas: list[Formula]) -> list[str]:
    return list(dict.fromkeys(name for formula in formulas for name in formula.inputs))


def _check_test_columns(
    frames: list[pd.DataFrame], column_names: list[str], formulas: list[Formula]
) -> None:
    if len(frames) == 1:
        return
    required_names = dict.fromkeys([*column_names, *_list_input_columns(formulas)])
    if absent_names := [name for name in required_names if name not in frames[1].columns]:
        raise DataError(f"The test set lacks the column {format_names(absent_names)}.")


def build_baseline(study: Study) -> Model:
    """Return the intercept-only model. With a family, it has the study's offsets."""
    if study.family.name == "gaussian":
        return OLS(f"{quote(study.response)} ~ 1")
    offsets = "".join(f"offset({deparse(offset)}) + " for offset in study.formula.offsets)
    baseline = apply_family(GLM(f"{quote(study.response)} ~ {offsets}1"), study.family)
    assert baseline is not None  # a GLM supports every family
    return baseline


def _check_invertible_response(formula: Formula) -> None:
    if get_response_inverse(formula.response) is None:
        raise FormulaError(
            f"The response {deparse(formula.response)} cannot be inverted, so its errors cannot be "
            "compared in the column's units. Make it a column or, for counts and costs, set family."
        )


def _resolve_model_formulas(
    model: Model, source: DataSource, study_formula: str, role_columns: RoleColumns, response: str
) -> list[Formula]:
    formulas = model.resolve_formulas(source, study_formula, role_columns)
    _check_invertible_response(formulas[0])
    if get_column_names(formulas[0].response) != [response]:
        raise FormulaError(
            f"All the models of a study must predict {response!r}; one predicts "
            f"{deparse(formulas[0].response)}."
        )
    return formulas


def validate_model(name: str, model: Model, study: Study) -> None:
    """Raise a RegtrackError if `model` cannot be fitted on the study's rows."""
    if isinstance(model, Blend):
        check_blend(name, model, study)
        return
    if study.family.name == "binomial" and is_classifier(model):
        raise SettingError(
            f"Model {name!r} is a classifier, which predicts labels. A binomial study needs "
            "probabilities: use GLM, Lasso or Boost, or a regressor with a logistic objective."
        )
    used_rows = _get_used_rows(study)
    source = used_rows.table.source
    check_role_columns(source, **model.get_role_columns())
    formula, *_ = _resolve_model_formulas(
        model, source, study.formula_text, used_rows.table.role_columns, study.response
    )
    if not model.capabilities.is_refittable:
        # The model validates its own inputs, but an error from log(x) would log a data value.
        computed_terms = [(label,) for label, expr in formula.variables.items() if expr.args]
        _validate_design(study, formula.with_terms(computed_terms), None)
        return
    validate_columns(source, formula)
    model.check_response(used_rows, study.formula_text)
    _check_no_missing_values(name, formula, study, used_rows)
    preprocessing = fit_preprocessing(study.train, formula, model.capabilities.is_tree_based)
    _validate_design(study, preprocessing.apply(formula), model)


def _check_no_missing_values(name: str, formula: Formula, study: Study, rows: RowSelection) -> None:
    """Raise DataError if `formula` would drop rows that the study's formula retains."""
    complete_expressions = set(get_required_expressions([study.formula]))
    for expr in get_required_expressions([formula]):
        if expr in complete_expressions:
            continue
        column_types = rows.table.source.get_column_types(get_column_names(expr))
        if sum(rows.map(partial(_count_missing, expr, column_types))):
            label = deparse(expr) if expr.args else expr.value
            raise DataError(
                f"Model {name!r} uses {label!r}, which has missing values in the study's rows. "
                "Pass the model to run() with the others, or set impute=True on it."
            )


def _count_missing(expr: Expr, column_types: dict[str, str], block: Block) -> int:
    return int(is_missing(evaluate(expr, block.columns.make_reader(column_types))).sum())


def _get_used_rows(study: Study) -> RowSelection:
    """Return the training and test rows with the user's index, for errors that are not logged."""
    split_ids = (*study.train.split_ids, *study.test.split_ids)
    return RowSelection(study.table, split_ids).with_user_index()


def _validate_design(study: Study, formula: Formula, model: Model | None) -> None:
    """Raise an error for a size limit or a non-finite value now, before any model is fitted."""
    used_rows = _get_used_rows(study)
    source = study.table.source
    design = fit_design(study.train.with_user_index(), formula)
    if model is not None:
        model.validate_design(design, study.train)
    variable_expressions = [variable.expr for variable in design.variables.values()]
    expressions = [design.response, *design.offsets, *variable_expressions]
    if not source.has_test and not any(expr.args for expr in expressions):
        return  # plain columns of the training data have been validated already
    design_without_terms = replace(design, terms=())

    def evaluate_block(block: Block) -> int:
        return np.size(build_model_matrix(design_without_terms, block.columns))

    key = (_validate_design, design.response, design.offsets, tuple(design.variables))
    source.cache.get_or_compute(key, lambda: used_rows.map(evaluate_block, len(design.variables)))
