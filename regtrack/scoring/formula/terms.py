"""R's term algebra (Wilkinson-Rogers notation): from `y ~ (a + b)^2 - a` to a list of terms."""

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ...errors import FormulaError, LimitError, suggest_name
from .calls import bind_call, validate_expression
from .constants import resolve_constants
from .parser import Expr, deparse, get_column_names, get_function_name, parse, quote
from .smooth_terms import (
    expand_random_intercepts,
    is_gam_term,
    split_by_argument,
    to_parametric_variables,
)

# The terms of a formula, and the columns of its model matrix. A judgement.
MAX_COLUMNS = 50_000
# The products of terms that expansion forms, before duplicates are removed. A judgement that bounds
# the expansion time.
_MAX_PRODUCTS = 400_000
# The highest order whose terms are counted to check the size of `(...)^n`. It bounds the cost of
# the count, which is far above `MAX_COLUMNS` by then.
_MAX_COUNTED_ORDER = 60

Term = tuple[str, ...]  # the labels of the variables in a product
_TermList = list[frozenset[str]]


class LevelGrouping(NamedTuple):
    """The thresholds for grouping a factor's infrequent levels."""

    max_levels: int  # the levels that a factor retains
    min_frequency: int  # the rows that a level needs to be retained


@dataclass(frozen=True, kw_only=True)
class Formula:
    """A formula whose terms have been expanded against a table's columns.

    Attributes
    ----------
    response : Expr
        The left side.
    variables : dict of str to Expr
        The variables by label, in order of first appearance.
    terms : tuple of Term
        The terms, sorted by interaction order.
    intercept : bool
        Whether the model has an intercept.
    offsets : tuple of Expr
        The arguments of the `offset()` terms.
    dot_columns : tuple of str
        The columns that are included only through `.`.
    auto_preprocess : bool
        Whether only a target was passed, so that the table is preprocessed automatically.
    imputes : bool
        Whether a row with a missing predictor is retained.
    level_grouping : LevelGrouping or None
        The thresholds that apply under `auto_preprocess`, and to `group_factors`.
    group_factors : tuple of str
        The labels of the factors that replace random intercepts.
    """

    response: Expr
    variables: dict[str, Expr]
    terms: tuple[Term, ...]
    intercept: bool = True
    offsets: tuple[Expr, ...] = ()
    dot_columns: tuple[str, ...] = ()
    auto_preprocess: bool = False
    imputes: bool = False
    level_grouping: LevelGrouping | None = None
    group_factors: tuple[str, ...] = ()

    @cached_property
    def inputs(self) -> list[str]:
        """The columns that the right side reads."""
        return get_column_names(*self.variables.values(), *self.offsets)

    @property
    def smooth_labels(self) -> list[str]:
        """The labels of the smooths and random intercepts, which only a GAM can fit."""
        return [label for label, expr in self.variables.items() if is_gam_term(expr)]

    def with_terms(self, terms: Iterable[Term]) -> Formula:
        """Return the formula with these terms. As in R, labels follow their new order."""
        term_list = list(terms)
        labels = dict.fromkeys(label for term in term_list for label in term)
        variables = {label: self.variables[label] for label in labels}
        return replace(self, variables=variables, terms=_sort_terms(term_list, labels))

    def drop_smooths(self) -> Formula:
        """Replace each smooth with its variables, and each random intercept with a factor."""
        variables: dict[str, Expr] = {}
        terms: dict[frozenset[str], Term] = {}
        group_factors: list[str] = []
        for term in self.terms:
            exprs = [self.variables[label] for label in term]
            for product in itertools.product(*map(to_parametric_variables, exprs)):
                labels = tuple(dict.fromkeys(map(deparse, product)))
                variables |= {deparse(expr): expr for expr in product}
                terms.setdefault(frozenset(labels), labels)
                if exprs[0].op == "group":
                    group_factors += labels
        formula = replace(self, variables=variables, group_factors=tuple(group_factors))
        return formula.with_terms(terms.values())

    def __str__(self) -> str:
        smooth_labels = set(self.smooth_labels)  # these already include any `by` variable
        term_labels = [":".join(smooth_labels.intersection(term) or term) for term in self.terms]
        term_labels += [f"offset({deparse(offset)})" for offset in self.offsets]
        right_side = " + ".join(term_labels) or "1"
        if not self.intercept:
            right_side += " - 1"
        return f"{deparse(self.response)} ~ {right_side}"


def expand_formula(
    text: str,
    column_names: Sequence[str],
    excluded_columns: Collection[str] = (),
    response: Expr | None = None,
) -> Formula:
    """Parse a formula, and expand its terms against a table's columns.

    Parameters
    ----------
    text : str
        A formula, or a target column's name, which means `name ~ .` with automatic preprocessing.
    column_names : sequence of str
        The table's columns.
    excluded_columns : collection of str
        The columns that `.` omits, besides those of the response.
    response : Expr, optional
        The left side to use if `text` is one-sided.
    """
    if not isinstance(text, str):
        raise FormulaError(f"A formula is text such as 'y ~ x'; got {type(text).__name__}.")
    auto_preprocess = is_target_only(text, column_names)
    if auto_preprocess:
        target = text.strip()
        if (
            target not in column_names
            and "=" in text
            and text.split("=")[0].strip() in column_names
        ):
            raise FormulaError(f"The formula {text[:80]!r} has '=' where it needs '~'.")
        text = f"{quote(target or '?')} ~ ."
    left, right = parse(text)
    valid_names = set(column_names)
    if left is not None:
        response = _validate_response(_resolve_expression(left, valid_names))
    if response is None or not get_column_names(response):
        raise FormulaError("The formula needs a response column to the left of '~'.")
    response_columns = get_column_names(response)
    dot_candidates = [
        name
        for name in column_names
        if name not in excluded_columns and name not in response_columns
    ]
    expander = _TermExpander(dot_candidates, valid_names)
    terms = expander.expand_terms(right)

    for name in (*response_columns, *expander.named_columns):
        if name not in valid_names:
            hint = suggest_name(name, column_names)
            raise FormulaError(f"The data has no column {name!r}. {hint}")
    for label, smooth_term in expander.smooth_terms.items():
        if any(label in term and term != smooth_term for term in terms):
            raise FormulaError(
                f"{label} cannot be in an interaction. Write s(x, by = g) for a curve at each "
                "level, te(x, z) for a surface, or (1 | a:b) for crossed groups."
            )
    used_labels = frozenset().union(*terms)
    variables = {label: expr for label, expr in expander.variables.items() if label in used_labels}
    inputs = get_column_names(*variables.values(), *expander.offsets)
    if len(response_columns) == 1 and response_columns[0] in inputs:
        raise FormulaError(
            f"The response {response_columns[0]!r} is also to the right of '~'. Remove it."
        )
    return Formula(
        response=response,
        variables=variables,
        terms=_sort_terms(terms, variables),
        intercept=expander.has_intercept,
        offsets=tuple(expander.offsets),
        dot_columns=tuple(name for name in inputs if name not in expander.named_columns),
        auto_preprocess=auto_preprocess,
        imputes=auto_preprocess,
    )


def _validate_response(response: Expr) -> Expr:
    """Return `response`, or raise FormulaError with a hint that applies to the left of `~`."""
    label = deparse(response)
    function_name = get_function_name(response)
    if response.op == ".":
        raise FormulaError("'.' cannot be the response. Name a column to the left of '~'.")
    if function_name in ("cbind", "c"):
        raise FormulaError(
            f"The response must be one column; got {label}. Fit a model for each response or, for "
            "binomial counts, write the proportion of successes as the response, and the trials "
            "as the weights."
        )
    if function_name and bind_call(response)[0].is_standalone_term:
        raise FormulaError(f"{label} can be a predictor, but not the response.")
    return validate_expression(response)


def _explain_invalid_term(expr: Expr) -> str:
    """Return a hint for an `expr` that appears where a term is required."""
    if expr.op == "|":
        return "Write a random intercept as (1 | g), a fixed effect as factor(g), or I(a | b)."
    if expr.op == "text":
        return f"Write the column's name without quotes: {quote(expr.value)}."
    if expr.op in ("number", "logical"):
        return "Only 0 and 1 are valid terms, for the intercept. Put arithmetic inside I()."
    return (
        "Put arithmetic and comparisons inside I(), and a column name that has spaces or symbols "
        "in backticks."
    )


def _resolve_expression(expr: Expr, column_names: Collection[str]) -> Expr:
    deparse(expr)  # enforces the depth limit for every later traversal
    return resolve_constants(expr, column_names)


def is_target_only(text: object, column_names: Collection[str]) -> bool:
    """Return whether `text` is a target column's name and not a formula."""
    return isinstance(text, str) and (text in column_names or "~" not in text)


def _sort_terms(terms: Iterable[Collection[str]], labels: Iterable[str]) -> tuple[Term, ...]:
    """Sort `terms` by interaction order, and each term's variables by their order in `labels`."""
    rank = {label: index for index, label in enumerate(labels)}
    return tuple(tuple(sorted(term, key=rank.__getitem__)) for term in sorted(terms, key=len))


def check_column_count(count: int, noun: str) -> None:
    """Raise LimitError if `count` exceeds `MAX_COLUMNS`. `noun` says what was counted."""
    if count > MAX_COLUMNS:
        count_text = f"{count:,}" if count < 10**18 else f"about 10^{math.log10(count):.0f}"
        raise LimitError(
            f"The formula expands to {count_text} {noun}; the limit is {MAX_COLUMNS:,} columns. "
            "Use fewer columns, fewer levels or a lower order of interaction."
        )


class _TermExpander:
    """Expands a formula's right side, and collects its variables, offsets and intercept.

    In each method, `is_added` is False under an odd number of minus signs.
    """

    def __init__(self, dot_columns: list[str], column_names: Collection[str]) -> None:
        self.dot_columns = dot_columns
        self.column_names = column_names
        self.smooth_terms: dict[str, frozenset[str]] = {}  # the term of each smooth, by label
        self.variables: dict[str, Expr] = {}
        self.named_columns: dict[str, None] = {}  # an ordered set, as is `offsets`
        self.offsets: dict[Expr, None] = {}
        self.has_intercept = True
        self.product_count = 0

    def expand_terms(self, expr: Expr, is_added: bool = True) -> _TermList:
        # A long sum is a left-deep tree, so descend it iteratively.
        operations = []
        while expr.op in ("+", "-", "*", "/", ":", "%in%") and len(expr.args) == 2:
            operations.append((expr.op, expr.args[1]))
            expr = expr.args[0]
        left = dict.fromkeys(self.expand_operand(expr, is_added))
        for operator, operand in reversed(operations):
            if operator == "%in%" and get_function_name(operand) == "c":
                raise FormulaError(f"Put the test in I(), as in I(x %in% {deparse(operand)}).")
            offset_count = len(self.offsets)
            right = self.expand_terms(operand, not is_added if operator == "-" else is_added)
            if operator == "+":
                left.update(dict.fromkeys(right))
            elif operator == "-":
                for term in right:
                    left.pop(term, None)
            elif len(self.offsets) > offset_count or not right or not left:
                raise FormulaError(
                    f"Both sides of {operator!r} must be columns, not numbers or offsets."
                )
            else:
                left = dict.fromkeys(self.combine_terms(operator, list(left), right))
            check_column_count(len(left), "terms or more")
        return list(left)

    def combine_terms(self, operator: str, left: _TermList, right: _TermList) -> _TermList:
        """Apply one of the operators `:`, `*`, `/` and `%in%`."""
        if operator == ":":
            return self.cross_terms(left, right)
        if operator == "*":
            return left + right + self.cross_terms(left, right)
        if operator == "/":
            return left + self.cross_terms([frozenset().union(*left)], right)
        return self.cross_terms(left, [frozenset().union(*right)])

    def cross_terms(self, left: _TermList, right: _TermList) -> _TermList:
        self.count_products(len(left) * len(right))
        products = (left_term | right_term for left_term in left for right_term in right)
        return list(dict.fromkeys(products))

    def count_products(self, count: int) -> None:
        """Add `count` to the running total, and raise LimitError above `_MAX_PRODUCTS`."""
        self.product_count += count
        if self.product_count > _MAX_PRODUCTS:
            raise LimitError(
                f"Expanding the formula takes {self.product_count:,} products of terms or more; "
                f"the limit is {_MAX_PRODUCTS:,}. Use fewer interactions."
            )

    def expand_operand(self, expr: Expr, is_added: bool) -> _TermList:
        match expr.op:
            case "(" if expr.args[0].op == "|":
                expr = _resolve_expression(expr, self.column_names)
                self.register_columns(expr)
                return [self.register_smooth(group) for group in expand_random_intercepts(expr)]
            case "(" | "+":
                return self.expand_terms(expr.args[0], is_added)
            case "-":
                self.expand_terms(expr.args[0], not is_added)
                return []
            case ".":
                self.count_products(len(self.dot_columns))
                return [self.register_variable(Expr("name", name)) for name in self.dot_columns]
            case "^":
                return self.expand_power(expr, is_added)
            case "number" if expr.value in (0, 1):
                self.has_intercept = bool(expr.value) == is_added
                return []
            case "call" if get_function_name(expr) == "offset" and len(expr.args) == 1:
                offset = validate_expression(_resolve_expression(expr.args[0], self.column_names))
                self.register_columns(offset)
                if is_added:
                    self.offsets[offset] = None
                return []
            case "call" if is_gam_term(expr):
                expr = _resolve_expression(expr, self.column_names)
                self.register_columns(expr)
                return [self.register_smooth(expr)]
            case "name" | "call":
                expr = _resolve_expression(expr, self.column_names)
                self.register_columns(validate_expression(expr, is_term=True))
                return [self.register_variable(expr)]
        raise FormulaError(f"{deparse(expr)} is not a term. {_explain_invalid_term(expr)}")

    def register_columns(self, expr: Expr) -> None:
        """Record the columns that `expr` names, or raise FormulaError if it names none."""
        names = get_column_names(expr)
        if not names:
            raise FormulaError(f"{deparse(expr)} uses no column.")
        self.named_columns.update(dict.fromkeys(names))

    def register_smooth(self, expr: Expr) -> frozenset[str]:
        """Record a smooth and return its term. `s(x, by = g)` is the product of `s(x)` and `g`."""
        label = deparse(expr)
        smooth, by_variable = split_by_argument(expr)
        self.variables.setdefault(label, validate_expression(smooth, is_term=True))
        term = frozenset([label])
        if by_variable:
            term |= self.register_variable(validate_expression(by_variable))
        self.smooth_terms[label] = term
        return term

    def register_variable(self, expr: Expr) -> frozenset[str]:
        """Record a variable and return its main-effect term."""
        label = deparse(expr)
        self.variables.setdefault(label, expr)
        return frozenset([label])

    def expand_power(self, expr: Expr, is_added: bool) -> _TermList:
        """Expand `(...)^n` to all the interactions up to order n."""
        base, exponent = expr.args
        base_terms = self.expand_terms(base, is_added)
        if len(base_terms) == 1 and base.op != ".":
            raise FormulaError(
                f"{deparse(expr)} crosses a term with itself, so R would read it as "
                f"{deparse(base)}. For a power, write I({deparse(expr)})."
            )
        if exponent.op != "number" or exponent.value < 1 or not exponent.value.is_integer():
            raise FormulaError(f"The order after '^' must be 1, 2, 3...; got {deparse(exponent)}.")
        order = min(int(exponent.value), len(base_terms))
        counted_orders = range(1, min(order, _MAX_COUNTED_ORDER) + 1)
        combination_count = sum(math.comb(len(base_terms), size) for size in counted_orders)
        variable_count = len(frozenset().union(*base_terms))
        check_column_count(min(combination_count, 2**variable_count - 1), "terms")
        terms = base_terms
        for _ in range(order - 1):
            terms = self.cross_terms(base_terms, terms)
        return terms
