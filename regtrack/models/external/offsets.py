"""Recovery of a prefitted model's offset, as an expression of the study's columns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ...data.table.rows import RowSelection
from ...data.table.source import DataSource
from ...errors import FormulaError, format_names
from ...scoring.columns.arrays import NUMBER, Columns, infer_column_type
from ...scoring.design import Design
from ...scoring.formula.evaluation import evaluate_as_numbers
from ...scoring.formula.parser import Expr, deparse, get_column_names
from ...scoring.formula.terms import Formula
from ...scoring.predictors.external import External, OffsetMode
from .boosters import detect_training_offset
from .introspection import get_final_estimator, get_library_name
from .link_inference import resolve_offset_link

_OFFSET_HINT = "Specify it in run.log's formula, as in formula='y ~ x + offset(log(years))'."
# The relative tolerance of a match with a model's stored values. It allows float32 rounding.
_MATCH_TOLERANCE = 1e-6
_MIN_MATCHED_ROWS = 3  # fewer rows could agree in the response by coincidence (a judgement)


def resolve_fitted_offset(
    fitted: Any, formula: Formula, has_model_formula: bool, rows: RowSelection
) -> tuple[Formula, OffsetMode]:
    """Return `formula` with the offsets that `fitted` was trained with, and how they apply.

    `has_model_formula` is whether the user passed `formula` for this model, not for the study.
    """
    source = rows.table.source
    is_statsmodels = get_library_name(fitted) == "statsmodels"
    if is_statsmodels and (components := _get_offset_components(fitted.model)):
        offsets = _identify_offsets(fitted, components, formula, has_model_formula, source)
        return replace(formula, offsets=offsets), "offset"
    final_estimator = get_final_estimator(fitted)

    def evaluate_sum(*exprs: Expr) -> np.ndarray:
        return rows.collect(
            lambda block: np.sum([_evaluate_expr(expr, block.columns) for expr in exprs], axis=0)
        )

    has_explicit_offset = has_model_formula and bool(formula.offsets)
    if not has_explicit_offset and detect_training_offset(
        final_estimator, evaluate_sum(formula.response)
    ):
        raise FormulaError(
            "The model appears to have been trained with an init_score or a base_margin, which it "
            f"does not store. {_OFFSET_HINT} If it had none, write offset(0 * x)."
        )
    if not (has_explicit_offset and evaluate_sum(*formula.offsets).any()):
        return replace(formula, offsets=()), "sum"
    if is_statsmodels and match_training_rows(fitted, formula.response, source):
        raise FormulaError("The formula has an offset, but the model was fitted without one.")
    if get_library_name(final_estimator) == "xgboost":
        return formula, "base_margin"
    return formula, "product" if resolve_offset_link(fitted).is_log else "sum"


def select_xgboost_offset_mode(external: External, design: Design, columns: Columns) -> External:
    """Determine whether an XGBoost offset was its `base_margin` or was removed from its target.

    The predictions of the two modes differ by the intercept, so the mode with the smaller mean
    residual on `columns` is selected. `external` has the mode "base_margin".
    """
    link = resolve_offset_link(external.estimator)
    target_adjusted = replace(external, offset_mode="product" if link.is_log else "sum")
    values = design.evaluate(columns, "average")
    y = design.evaluate_numeric(design.response, columns)

    def compute_absolute_bias(candidate: External) -> float:
        return abs(np.nanmean(y - candidate.predict(design, values)))

    return min(external, target_adjusted, key=compute_absolute_bias)


@dataclass(frozen=True, kw_only=True)
class MatchedRows:
    """A subset of the training rows of a statsmodels model."""

    frame: pd.DataFrame
    positions: np.ndarray  # the index of each row of `frame` in the model's training data


def match_training_rows(fitted: Any, response: Expr, source: DataSource) -> list[MatchedRows]:
    """Find a statsmodels model's training rows in `source`, and in the frame that it stores.

    Rows are aligned by index label or else by position, and must then agree in `response`.
    """
    model = fitted.model
    if np.ndim(model.endog) != 1:
        return []
    stored_frame = pd.DataFrame(getattr(model.data, "frame", None))
    row_labels = model.data.row_labels
    matches = []
    for frame in (source.head, stored_frame):
        # An alignment holds the position in `frame` of each training row, or -1 if it is absent.
        alignments = []
        if row_labels is not None and frame.index.is_unique:
            alignments.append(frame.index.get_indexer(row_labels))
        if len(frame) == len(model.endog):
            alignments.append(np.arange(len(frame)))
        for alignment in alignments:
            is_present = alignment >= 0
            rows = MatchedRows(
                frame=frame.iloc[alignment[is_present]], positions=np.flatnonzero(is_present)
            )
            if len(rows.frame) >= _MIN_MATCHED_ROWS and _matches_sum(
                rows, (response,), model.endog
            ):
                matches.append(rows)
                break
    return matches


def _get_offset_components(model: Any) -> dict[str, np.ndarray]:
    """Return the non-zero "exposure" and "offset" of a statsmodels model.

    statsmodels stores the log of the exposure, so the components sum to the total offset.
    """
    components = {name: getattr(model, name, None) for name in ("exposure", "offset")}
    return {name: np.asarray(values) for name, values in components.items() if np.any(values)}


def _identify_offsets(
    fitted: Any,
    components: dict[str, np.ndarray],
    formula: Formula,
    has_model_formula: bool,
    source: DataSource,
) -> tuple[Expr, ...]:
    """Return expressions of the study's columns that reproduce the offset `components`."""
    matches = match_training_rows(fitted, formula.response, source)
    has_explicit_offset = has_model_formula and bool(formula.offsets)
    if has_explicit_offset and not matches:  # without training rows, it cannot be verified
        return formula.offsets
    total_offset = sum(components.values())
    if any(_matches_sum(rows, formula.offsets, total_offset) for rows in matches):
        return formula.offsets
    if has_explicit_offset:
        offset_text = " + ".join(map(deparse, formula.offsets))
        raise FormulaError(
            f"{offset_text} is not the {' and '.join(components)} that the model was fitted with."
        )

    response_columns = get_column_names(formula.response)
    column_types = source.get_column_types(
        [name for name in source.column_names if name not in response_columns]
    )
    numeric_columns = [
        Expr("name", name) for name, column_type in column_types.items() if column_type == NUMBER
    ]
    return tuple(
        _identify_component(name, values, numeric_columns, matches)
        for name, values in components.items()
    )


def _identify_component(
    name: str, values: np.ndarray, numeric_columns: list[Expr], matches: list[MatchedRows]
) -> Expr:
    """Return the unique column, or log of a column, that equals the offset component `name`."""
    log_columns = [Expr("call", "log", (column,)) for column in numeric_columns]
    if name == "exposure":
        search_order = (log_columns, numeric_columns)
    else:
        search_order = (numeric_columns, log_columns)
    for candidates in search_order:
        matching_exprs = [
            expr
            for expr in candidates
            if any(_matches_sum(rows, (expr,), values) for rows in matches)
        ]
        if matching_exprs:
            break
    if len(matching_exprs) == 1:
        return matching_exprs[0]
    if matching_exprs:
        problem = f"could be any of {format_names(map(deparse, matching_exprs))} in"
    else:
        problem = "matches no column of"
    raise FormulaError(
        f"The model was fitted with an {name}, which {problem} the study's data, judging by the "
        f"training rows that were found. {_OFFSET_HINT}"
    )


def _matches_sum(rows: MatchedRows, exprs: tuple[Expr, ...], model_values: Any) -> bool:
    """Return whether the sum of `exprs` equals `model_values`, an array or a scalar, in `rows`."""
    if not set(get_column_names(*exprs)) <= set(rows.frame.columns):
        return False
    total = sum(_evaluate_expr(expr, Columns(rows.frame)) for expr in exprs)
    shape = np.shape(model_values) or rows.positions.max() + 1
    expected = np.broadcast_to(model_values, shape)[rows.positions]
    absolute_tolerance = _MATCH_TOLERANCE * np.abs(expected).mean()
    return np.allclose(total, expected, rtol=_MATCH_TOLERANCE, atol=absolute_tolerance)


def _evaluate_expr(expr: Expr, columns: Columns) -> np.ndarray:
    return evaluate_as_numbers(
        expr, lambda name: columns.get(name, infer_column_type(columns.frame[name]))
    )
