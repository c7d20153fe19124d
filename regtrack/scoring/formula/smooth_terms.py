"""The terms that only a GAM fits: smooths and random intercepts."""

from ...errors import FormulaError
from .calls import get_operands
from .parser import Expr, deparse, get_column_names, get_function_name

SMOOTH_FUNCTIONS = ("s", "te")


def is_gam_term(expr: Expr) -> bool:
    """Return whether `expr` is a smooth or a random intercept."""
    return expr.op == "group" or get_function_name(expr) in SMOOTH_FUNCTIONS


def to_parametric_variables(expr: Expr) -> tuple[Expr, ...]:
    """Return a smooth's variables, a random intercept as a factor, or any other `expr` itself."""
    if expr.op == "group":
        return (Expr("call", "factor", expr.args),)
    return get_operands(expr) if is_gam_term(expr) else (expr,)


def expand_random_intercepts(expr: Expr) -> list[Expr]:
    """Return the random intercepts of `(1 | g)`, `(1 | a:b)` or `(1 | a/b)`, as in lme4."""
    effect, grouping = expr.args[0].args
    if effect != Expr("number", 1.0):
        raise FormulaError(
            f"{deparse(expr)} is not a term. Only random intercepts are fitted, as in (1 | g). "
            "For a logical or, write I(a | b)."
        )
    return [Expr("group", args=(_cross_factors(factors),)) for factors in _expand_nesting(grouping)]


def _expand_nesting(grouping: Expr) -> list[list[Expr]]:
    """Return the factors of each grouping: `a/b` gives `[[a], [a, b]]`."""
    if grouping.op not in ("/", ":"):
        return [[grouping]]
    outer_groupings, inner_groupings = map(_expand_nesting, grouping.args)
    crossed_groupings = [outer_groupings[-1] + factors for factors in inner_groupings]
    return outer_groupings + crossed_groupings if grouping.op == "/" else crossed_groupings


def _cross_factors(factors: list[Expr]) -> Expr:
    if len(factors) == 1:
        return factors[0]
    separator = Expr("keyword", "sep", (Expr("text", ":"),))
    return Expr("call", "interaction", (*factors, separator))


def _check_smooth_arguments(expr: Expr) -> None:
    """Reject gam::gam's `s(x, 4)` and `s(x, df = 4)`, and any other unnamed constant.

    Only parsing checks this, so a saved model that bound such a constant to `k` still predicts.
    """
    if get_function_name(expr) not in SMOOTH_FUNCTIONS:
        return
    has_df = any(node.op == "keyword" and node.value == "df" for node in expr.args)
    has_unnamed_constant = any(
        node.op != "keyword" and not get_column_names(node) for node in expr.args
    )
    if has_df or has_unnamed_constant:
        raise FormulaError(
            f"{deparse(expr)}: {expr.value}() takes variables and then named arguments, as in "
            "mgcv. Write k= for the number of knots, as in s(x, k = 10). It is an upper limit, "
            "within which REML chooses the smoothness. The df of gam::gam's s(x, 4) is a fixed "
            "number of degrees of freedom instead; the nearest term here is ns(x, df = 4)."
        )


def split_by_argument(expr: Expr) -> tuple[Expr, Expr | None]:
    """Return a smooth without its `by` argument, and that argument or None.

    mgcv's `s(g, bs = "re")` is converted to the random intercept `(1 | g)`.
    """
    _check_smooth_arguments(expr)
    keywords = {node.value: node.args[0] for node in expr.args if node.op == "keyword"}
    if keywords == {"bs": Expr("text", "re")} and len(expr.args) == 2:
        return Expr("group", args=tuple(node for node in expr.args if node.op != "keyword")), None
    arguments = tuple(node for node in expr.args if (node.op, node.value) != ("keyword", "by"))
    return expr._replace(args=arguments), keywords.get("by")
