"""Constant expressions in a formula: `pi`, `-1`, `c(2, 5)`, `1:3`, `seq(0, 50, 10)`."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ...errors import FormulaError, LimitError
from .parser import Expr, deparse

NAMED_CONSTANTS = {"pi": math.pi, "T": True, "F": False, "Inf": math.inf, "NA": math.nan}
ARITHMETIC_OPERATORS: dict[str, np.ufunc] = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power, "%%": np.mod,
    "%/%": np.floor_divide,
}  # fmt: skip
# The elements of `a:b` or `seq()`. A judgement that bounds the memory that a formula can request.
MAX_SEQUENCE_LENGTH = 10_000
# The rounding error tolerated in a sequence's step count, as in R's `seq.default`.
_STEP_COUNT_TOLERANCE = 1e-10


def resolve_constants(expr: Expr, column_names: Collection[str]) -> Expr:
    """Mark names such as `pi` and `T` as constants unless, as in R, a column has that name."""
    if expr.op == "name" and expr.value in NAMED_CONSTANTS and expr.value not in column_names:
        return Expr("constant", expr.value)
    arguments = tuple(resolve_constants(argument, column_names) for argument in expr.args)
    return expr._replace(args=arguments)


def evaluate_constant(expr: Expr) -> Any:
    """Return a float, bool or string, or a tuple of one of them. None if `expr` is not constant."""
    if expr.op in ("number", "logical", "text"):
        return expr.value
    if expr.op == "constant":
        return NAMED_CONSTANTS[expr.value]
    operands = [evaluate_constant(argument) for argument in expr.args]
    if not operands or None in operands:
        return None
    if expr.op in ("(", "keyword"):
        return operands[0]
    if (expr.op, expr.value) == ("call", "c"):
        items = [item for operand in operands for item in as_tuple(operand)]
        return tuple(items) if len(set(map(type, items))) == 1 else None
    if any(np.asarray(operand).dtype.kind != "f" for operand in operands):
        return None
    vector_count = sum(type(operand) is tuple for operand in operands)
    if expr.op in ARITHMETIC_OPERATORS and vector_count < 2:
        with np.errstate(all="ignore"):
            result = apply_arithmetic(expr.op, operands)
        return tuple(result.tolist()) if result.ndim else float(result)
    if expr.op == ":" or (expr.op, expr.value) == ("call", "seq"):
        return _evaluate_sequence(expr, operands)
    return None


def as_tuple(constant: Any) -> tuple[Any, ...]:
    """Return a vector constant unchanged, and a scalar as a vector of length 1."""
    return constant if type(constant) is tuple else (constant,)


def apply_arithmetic(operator: str, operands: list[Any]) -> Any:
    """Apply `operator` to two operands, or to zero and the single operand of a unary sign."""
    if len(operands) == 1:
        operands = [0.0, *operands]
    return ARITHMETIC_OPERATORS[operator](*operands)


def _evaluate_sequence(expr: Expr, operands: list[Any]) -> tuple[float, ...]:
    """Evaluate `from:to` or `seq(from, to, by, length.out)`, given its arguments' values."""
    pairs = list(zip(expr.args, operands, strict=True))
    arguments = {argument.value: value for argument, value in pairs if argument.op == "keyword"}
    positional_values = [value for argument, value in pairs if argument.op != "keyword"]
    unbound_names = [name for name in ("from", "to", "by") if name not in arguments]
    arguments.update(zip(unbound_names, positional_values, strict=False))

    are_all_bound = len(arguments) == len(operands)
    has_valid_names = arguments.keys() - {"by", "length.out"} == {"from", "to"}
    are_all_finite = all(type(value) is float and math.isfinite(value) for value in operands)
    if not (are_all_bound and has_valid_names and are_all_finite):
        raise FormulaError(f"{deparse(expr)} needs numbers as from and to, and by or length.out.")

    start = arguments["from"]
    distance = arguments["to"] - start
    step = arguments.get("by", math.copysign(1, distance))
    if "length.out" in arguments:
        step = distance / max(arguments["length.out"] - 1, 1)
    if not step or distance / step < 0:
        raise FormulaError(f"{deparse(expr)} never reaches its end with a step of {step:g}.")
    if distance / step >= MAX_SEQUENCE_LENGTH:
        raise LimitError(
            f"{deparse(expr)} is longer than {MAX_SEQUENCE_LENGTH:,}, which is the limit."
        )
    length = int(distance / step + _STEP_COUNT_TOLERANCE) + 1
    return tuple(start + step * index for index in range(length))
