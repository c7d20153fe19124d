"""Evaluation of a formula's expressions: its operators, and its calls to `transforms`."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ...errors import DataError
from ..columns.arrays import (
    Column,
    Levels,
    as_levels,
    as_numbers,
    format_level,
    is_missing,
    make_logical,
)
from .calls import bind_call, get_operands, is_stateful
from .constants import ARITHMETIC_OPERATORS, apply_arithmetic, as_tuple, evaluate_constant
from .parser import Expr, deparse, get_column_names
from .transforms.base import ArrayFunction

ColumnReader = Callable[[str], Column]

_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_COMPARISON_OPERATORS: dict[str, np.ufunc] = {
    "<": np.less, ">": np.greater, "<=": np.less_equal, ">=": np.greater_equal,
    "==": np.equal, "!=": np.not_equal,
}  # fmt: skip
_INVERSE_OPERATORS = {"+": "-", "-": "+", "*": "/", "/": "*"}


def find_required_expressions(*exprs: Expr) -> list[Expr]:
    """Return the subexpressions in which a missing value makes one of `exprs` missing.

    These are columns, and the expressions that determine their own missing values, such as
    `ifelse` and `cut`.
    """
    required: list[Expr] = []
    for expr in filter(get_column_names, exprs):
        if expr.op == "call":
            transform, _ = bind_call(expr)
            determines_missingness = transform.determines_missingness
            accepts_missing = transform.accepts_missing
        else:
            determines_missingness = expr.op in ("&", "|")
            accepts_missing = expr.op == "%in%"
        if expr.op == "name" or (determines_missingness and not is_stateful(expr)):
            required.append(expr)
        elif not accepts_missing:
            required += find_required_expressions(*get_operands(expr))
    return list(dict.fromkeys(required))


def evaluate(expr: Expr, read_column: ColumnReader) -> Any:
    """Return the value of `expr`: a scalar, an array or a factor."""
    if expr.op == "name":
        return read_column(expr.value)
    if not expr.args:
        return expr.value if expr.op == "text" else np.float64(evaluate_constant(expr))
    with np.errstate(all="ignore"):  # `Design` reports the values that are not finite
        if expr.op != "call":
            return _evaluate_operator(expr, read_column)
        transform, arguments = bind_call(expr)
        evaluate_argument = evaluate if transform.accepts_factors else evaluate_as_numbers
        return transform.apply(*(evaluate_argument(node, read_column) for node in arguments))


def evaluate_as_numbers(expr: Expr, read_column: ColumnReader) -> np.ndarray:
    """Return the value of `expr` as floats, or raise DataError if it is text or a factor."""
    return _convert_to_numbers(evaluate(expr, read_column), expr)


def _convert_to_numbers(value: Column | str, expr: Expr) -> np.ndarray:
    if (numbers := as_numbers(value)) is None:
        raise DataError(f"{deparse(expr)} is text or a factor, but the formula needs a number.")
    return numbers


def _evaluate_operator(expr: Expr, read_column: ColumnReader) -> Column:
    values = [evaluate(operand, read_column) for operand in get_operands(expr)]
    if expr.op == "(":
        return values[0]
    if expr.op == "group":
        return as_levels(values[0])
    if expr.op == "%in%":
        return _match_levels(as_levels(values[0]), evaluate_constant(expr.args[1]))
    if expr.op in _COMPARISON_OPERATORS and (side := _find_constant_side(expr)) is not None:
        column = values[1 - side]
        is_date_literal = isinstance(values[side], str) and _ISO_DATE_PATTERN.fullmatch(
            values[side]
        )
        if is_date_literal and not isinstance(column, Levels):
            values[side] = _parse_epoch_days(values[side])
        compares_level_names = isinstance(values[side], str) or as_numbers(column) is None
        if compares_level_names and expr.op in ("==", "!="):
            factor = as_levels(column)
            is_equal = _match_levels(factor, evaluate_constant(expr.args[side])).codes == 1
            return make_logical(is_equal == (expr.op == "=="), is_missing(factor))

    values = [_convert_to_numbers(*pair) for pair in zip(values, expr.args, strict=True)]
    has_missing = reduce(np.logical_or, map(np.isnan, values))
    if expr.op == "!":
        return make_logical(values[0] == 0, has_missing)
    # Three-valued logic, as in R: the result is missing only if the missing value could change it.
    if expr.op == "&":
        is_false = (values[0] == 0) | (values[1] == 0)
        return make_logical(~is_false, has_missing & ~is_false)
    if expr.op == "|":
        is_true = (abs(values[0]) > 0) | (abs(values[1]) > 0)
        return make_logical(is_true, has_missing & ~is_true)
    if expr.op in _COMPARISON_OPERATORS:
        return make_logical(_COMPARISON_OPERATORS[expr.op](*values), has_missing)
    result = apply_arithmetic(expr.op, values)
    return np.where(has_missing, np.nan, result) if expr.op == "^" else result  # NaN^0 would be 1


def _find_constant_side(comparison: Expr) -> int | None:
    """Return the index of the constant operand, or None unless exactly one is constant."""
    indices = [
        index
        for index, operand in enumerate(comparison.args)
        if evaluate_constant(operand) is not None
    ]
    return indices[0] if len(indices) == 1 else None


def _parse_epoch_days(text: str) -> np.float64:
    try:
        return np.datetime64(text, "D").astype(np.float64)
    except ValueError:
        raise DataError(f"{text!r} is not a valid date.") from None


def _match_levels(factor: Levels, choices: Any) -> Levels:
    """Evaluate `factor %in% choices`. A missing value matches only `NA`."""
    chosen_levels = set(map(format_level, as_tuple(choices)))
    is_chosen = [level in chosen_levels for level in factor.names]
    return make_logical(factor.lookup(is_chosen, "nan" in chosen_levels))


def get_response_inverse(response: Expr) -> ArrayFunction | None:
    """Return the function that maps a transformed `response` back to its column, if one exists."""
    if response.op == "name":
        return lambda y: y
    operand, outer_inverse = _invert_outer_operation(response)
    if outer_inverse is None:
        return None
    inner_inverse = get_response_inverse(operand)
    if inner_inverse is None:
        return None
    return lambda y: inner_inverse(outer_inverse(y))


def _invert_outer_operation(expr: Expr) -> tuple[Expr, ArrayFunction | None]:
    """Return the operand of the outermost operation, and that operation's inverse or None."""
    if expr.op == "(":
        return expr.args[0], np.asarray
    if expr.op == "call":
        transform, arguments = bind_call(expr)
        return arguments[0], transform.get_inverse()
    inverse_operator = _INVERSE_OPERATORS.get(expr.op)
    if inverse_operator and len(expr.args) == 2:
        operand, constant = expr.args
        if operand.op == "number" and expr.op in "+*":  # commutative
            constant, operand = expr.args
        if constant.op == "number" and constant.value:
            return operand, lambda y: ARITHMETIC_OPERATORS[inverse_operator](y, constant.value)
    return expr, None
