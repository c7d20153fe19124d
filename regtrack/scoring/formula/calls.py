"""Binding of a formula's calls to their transforms, and validation of expressions."""

from dataclasses import MISSING
from functools import lru_cache
from types import UnionType
from typing import Any, get_args, get_origin

from ...errors import FormulaError, suggest_name
from .constants import as_tuple, evaluate_constant
from .parser import Expr, deparse, get_column_names, get_function_name
from .transforms.base import TRANSFORMS, VARIADIC, Transform

_DESCRIPTION_BY_TYPE = {float: "numbers", str: "text", bool: "TRUE or FALSE"}
# What to write in place of a function of patsy, formulaic or R that is not supported.
_REPLACEMENT_BY_FUNCTION = {
    "C": "factor(x), or relevel(factor(x), ref = 'a') to choose the base level",
    "Q": "the column's name in backticks",
    "center": "scale(x, scale = FALSE)",
    "standardize": "scale(x)",
    "cr": "ns(x, df = 4), or s(x) in a GAM",
    "cc": "s(x, bs = 'cc') in a GAM",
    "power": "I(x^2)",
    "square": "I(x^2)",
    "where": "ifelse(test, yes, no)",
    "minimum": "pmin(x, y)",
    "maximum": "pmax(x, y)",
    "ceil": "ceiling(x)",
    "isnan": "is.na(x)",
    "std": "sd(x)",
    "cbind": "each column as its own term: x + z, x + I(x^2) or poly(x, 2, raw = TRUE)",
    "c": "each column as its own term, as in x + z; c() only lists constants",
    "offset": "offset(x) as a term of its own, with one argument, as in y ~ z + offset(x)",
    "ti": "te(x, z), which includes the main effects",
}


@lru_cache(maxsize=4096)
def bind_call(call: Expr) -> tuple[Transform, tuple[Expr, ...]]:
    """Return a call's transform, with its constants and fitted state, and its data arguments.

    As in R, keyword arguments are bound first, and positional ones fill the remaining parameters.
    """
    function_name = str(get_function_name(call))
    if function_name not in TRANSFORMS:
        hint = _suggest_replacement(function_name)
        raise FormulaError(f"{call.value}() is not allowed here. {hint}")
    transform_class = TRANSFORMS[function_name]
    constant_fields = transform_class.get_constant_fields()
    signature = [*transform_class.data_parameters, *constant_fields]

    arguments = {node.value: node.args[0] for node in call.args if node.op == "keyword"}
    if unknown_names := [name for name in arguments if name not in signature]:
        hint = suggest_name(unknown_names[0], signature)
        raise FormulaError(f"{function_name}() has no argument {unknown_names[0]!r}. {hint}")
    positional = [node for node in call.args if node.op != "keyword"]
    variadic = []
    if VARIADIC in transform_class.data_parameters:
        variadic = [node for node in positional[1:] if get_column_names(node)]
    positional = positional[:1] + [node for node in positional[1:] if node not in variadic]
    unbound_names = [name for name in signature if name not in arguments and name != VARIADIC]
    arguments.update(zip(unbound_names, positional, strict=False))

    constants = {
        name: evaluate_constant(node) for name, node in arguments.items() if name in constant_fields
    }
    field_values = {}
    for name, constant in constants.items():
        field = constant_fields[name]
        field_values[field.name] = _coerce_constant(constant, field.type)
        if field_values[field.name] is None:
            raise FormulaError(
                f"{deparse(call)}: {name} cannot be {deparse(arguments[name])}. It takes "
                f"{_describe_type(field.type)}, written as a constant in the formula."
            )

    data_names = [name for name in transform_class.data_parameters if name != VARIADIC]
    required_names = {name for name, field in constant_fields.items() if field.default is MISSING}
    required_names.update(data_names)
    are_all_bound = len(arguments) + len(variadic) == len(call.args)
    if not are_all_bound or not arguments.keys() >= required_names:
        raise FormulaError(
            f"{deparse(call)} does not match the signature {function_name}({', '.join(signature)})."
        )

    field_name_by_key = transform_class.get_fitted_field_names()
    field_values.update({field_name_by_key[key]: value for key, value in call.state})
    data_arguments = (*(arguments[name] for name in data_names), *variadic)
    return transform_class(function_name, **field_values), data_arguments


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)


def _describe_type(annotation: Any) -> str:
    members = _get_union_members(annotation)
    scalar_types = ((get_args(member) or (member,))[0] for member in members)
    descriptions = (_DESCRIPTION_BY_TYPE[scalar_type] for scalar_type in scalar_types)
    return " or ".join(dict.fromkeys(descriptions))


def _coerce_constant(value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, or None. As in R, a scalar is a valid vector."""
    members = _get_union_members(annotation)
    if type(value) in members:
        return value
    items = as_tuple(value)
    item_types = [get_args(member)[0] for member in members if get_origin(member) is tuple]
    return items if type(items[0]) in item_types else None


def _suggest_replacement(function_name: str) -> str:
    name = function_name.removeprefix("np.").removeprefix("numpy.").removeprefix("math.")
    if name in _REPLACEMENT_BY_FUNCTION:
        return f"Write {_REPLACEMENT_BY_FUNCTION[name]}."
    if name in TRANSFORMS:
        return f"Write {name}()."
    for supported_name in TRANSFORMS:
        if supported_name.lower() == name.lower():
            return f"Write {supported_name}()."
    return (
        f"A formula may use {', '.join(TRANSFORMS)}, and offset() as a term of its own. "
        "Compute anything else as a column first."
    )


def validate_expression(expr: Expr, is_term: bool = False) -> Expr:
    """Return `expr`, or raise FormulaError if it has an unsupported operator, call or argument."""
    _check_node(expr, deparse(expr), is_term)
    return expr


def _check_node(expr: Expr, label: str, is_term: bool = False) -> None:
    if expr.op in (":", ".") or (expr.op == "%in%" and evaluate_constant(expr.args[1]) is None):
        raise FormulaError(f"{expr.op!r} cannot be used in that way inside {label}.")
    operands = get_operands(expr)
    if expr.op == "call":
        transform, _ = bind_call(expr)
        if transform.is_standalone_term and not is_term:
            raise FormulaError(f"{expr.value}() can only be a term of its own, unlike in {label}.")
        transform.check_arguments(label, len(operands))
    for operand in operands:
        _check_node(operand, label)


def get_operands(expr: Expr) -> tuple[Expr, ...]:
    """Return the arguments of `expr` that have a value in each row."""
    if expr.op == "call":
        return bind_call(expr)[1]
    return expr.args[:1] if expr.op == "%in%" else expr.args


def is_stateful(expr: Expr) -> bool:
    """Return whether the values of `expr` depend on the training rows."""
    if expr.op == "call" and bind_call(expr)[0].is_stateful:
        return True
    return any(map(is_stateful, get_operands(expr)))
