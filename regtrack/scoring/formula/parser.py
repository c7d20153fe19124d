"""Conversion between formula text and syntax trees, with R's precedence. No text is executed."""

import re
import unicodedata
from typing import Any, NamedTuple

from ...errors import FormulaError, LimitError

# The characters in a formula. A judgement that bounds the parsing time.
MAX_FORMULA_LENGTH = 200_000
# The nesting of a syntax tree. A judgement that keeps traversals within Python's recursion limit.
MAX_DEPTH = 100
# The characters quoted on each side of a syntax error.
_ERROR_CONTEXT_LENGTH = 30


class Expr(NamedTuple):
    """A node of a formula's syntax tree. Format 1 pickles store its four fields by position.

    Attributes
    ----------
    op : str
        An operator, or one of "name", "number", "text", "logical", "call", "keyword" and "(".
        Resolving a formula against a table adds "constant", such as `pi`, and "group", the random
        intercept `(1 | g)`. These strings are stored in saved models.
    value : object
        A literal's value, or the name of a column, function, keyword or constant.
    args : tuple of Expr
        The operands or arguments.
    state : tuple of (str, object)
        A call's fitted state, by stored key.
    """

    op: str
    value: Any = None
    args: tuple[Expr, ...] = ()
    state: tuple[tuple[str, Any], ...] = ()


class _Token(NamedTuple):
    category: str  # a group name in `_TOKEN_PATTERN`, or "end"
    text: str
    position: int


_TOKEN_PATTERN = re.compile(
    r"""(?P<space>\s+|\#[^\n]*)
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)L?
      | (?P<name>(?:(?:base|stats|splines|mgcv|lubridate)::)?(?:[^\W\d]|\.)[\w.]*)
      | `(?P<quoted>(?:[^`\\]|\\.)+)`
      | (?P<text>"[^"]*"|'[^']*')
      | (?P<symbol>\*\*|%in%|%%|%/%|[<>=!]=|[-+*/^:~(),<>=&|!])
    """,
    re.VERBOSE | re.DOTALL,
)
_SYNTACTIC_NAME_PATTERN = re.compile(r"(?:[^\W\d_]|\.(?!\d|$))[\w.]*")
_BINARY_PRECEDENCE = {
    "|": 1, "&": 2, "<": 4, ">": 4, "<=": 4, ">=": 4, "==": 4, "!=": 4,
    "+": 5, "-": 5, "*": 6, "/": 6, "%in%": 7, "%%": 7, "%/%": 7, ":": 8, "^": 10,
}  # fmt: skip
_PREFIX_PRECEDENCE = {"!": 3, "+": 9, "-": 9}
_UNSPACED_OPERATORS = {"/", "^", ":", "%%", "%/%"}
_DEFAULT_HINT = "Join terms with +, and put a name that has spaces or symbols in backticks."
_HINT_BY_TOKEN = {
    "|": "Only random intercepts are fitted, as in (1 | g). A logical or is a single |.",
    "&": "A logical and is a single &.",
    "[": "Write a list as c(1, 2, 3), and a name that has brackets in backticks.",
    "{": "Write arithmetic as I(x + z), and a name that has braces in backticks.",
    "~": "A formula has one '~'. Put a column name that contains one in backticks.",
    ")": "Check for an unmatched parenthesis, or for a missing term or argument before it.",
    ",": "Join terms with +, and put a column name that has a comma in backticks.",
    "=": "Write ~ after the response, and == for a comparison inside I().",
    "$": "Write a column without its table, as x for d$x, and a name that has $ in backticks.",
    "`": "A name in backticks needs a closing backtick, and cannot be empty.",
    **dict.fromkeys("'\"", "Close the string, or put a name that has this character in backticks."),
    **dict.fromkeys("+*/^:", "A term or an operand is missing before it."),
    **dict.fromkeys(("and", "or"), "Write & and | for logic, and a name with spaces in backticks."),
    "if": "Write ifelse(test, yes, no), and a name with spaces in backticks.",
}


class _Parser:
    """A recursive-descent parser that handles binary operators by precedence climbing."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = self.tokenize()
        self.token_index = 0

    def tokenize(self) -> list[_Token]:
        tokens = []
        position = 0
        while position < len(self.text):
            match = _TOKEN_PATTERN.match(self.text, position)
            if not match or not match.lastgroup:
                raise self.make_syntax_error(self.text[position], position)
            if match.lastgroup != "space":
                text = match[match.lastgroup]
                tokens.append(_Token(match.lastgroup, "^" if text == "**" else text, position))
            position = match.end()
        end_token = _Token("end", "", position)
        return [*tokens, end_token, end_token]  # the second keeps a lookahead in range

    def make_syntax_error(self, token_text: str, position: int) -> FormulaError:
        start = max(0, position - _ERROR_CONTEXT_LENGTH)
        context = self.text[start : position + _ERROR_CONTEXT_LENGTH]
        if not token_text:
            return FormulaError(f"The formula ends too early: {context!r}.")
        hint = _HINT_BY_TOKEN.get(token_text, _DEFAULT_HINT)
        return FormulaError(
            f"Unexpected {token_text!r} at character {position + 1} of the formula, "
            f"near {context!r}. {hint}"
        )

    def get_next_symbol(self, lookahead: int = 0) -> str:
        """Return the next token's text if it is a symbol, and otherwise its category."""
        token = self.tokens[self.token_index + lookahead]
        return token.text if token.category == "symbol" else token.category

    def accept_symbol(self, symbol: str) -> bool:
        """Consume the next token if it is `symbol`, and return whether it was."""
        if self.get_next_symbol() != symbol:
            return False
        self.token_index += 1
        return True

    def require_symbol(self, symbol: str) -> None:
        if not self.accept_symbol(symbol):
            token = self.tokens[self.token_index]
            raise self.make_syntax_error(token.text, token.position)

    def parse_expression(self, outer_precedence: int, depth: int) -> Expr:
        """Parse operands joined by operators whose precedence exceeds `outer_precedence`."""
        _check_depth(depth)
        left = self.parse_operand(depth)
        while _BINARY_PRECEDENCE.get(operator := self.get_next_symbol(), 0) > outer_precedence:
            self.token_index += 1
            precedence = _BINARY_PRECEDENCE[operator]
            if operator == "^":  # right-associative
                precedence -= 1
            right = self.parse_expression(precedence, depth + 1)
            left = Expr(operator, args=(left, right))
        return left

    def parse_operand(self, depth: int) -> Expr:
        token = self.tokens[self.token_index]
        self.token_index += 1
        text = token.text
        if token.category == "number":
            return Expr("number", float(text))
        if token.category == "text":
            return Expr("text", text[1:-1])
        if token.category == "quoted":
            return Expr("name", re.sub(r"\\(.)", r"\1", text, flags=re.DOTALL))
        if token.category == "name":
            if self.accept_symbol("("):
                return Expr("call", text, self.parse_arguments(depth + 1))
            if text in ("TRUE", "FALSE"):
                return Expr("logical", text == "TRUE")
            return Expr(".") if text == "." else Expr("name", text)
        if text == "(":
            inner = self.parse_expression(0, depth + 1)
            self.require_symbol(")")
            return Expr("(", args=(inner,))
        if text in _PREFIX_PRECEDENCE:
            return Expr(text, args=(self.parse_expression(_PREFIX_PRECEDENCE[text], depth + 1),))
        raise self.make_syntax_error(text, token.position)

    def parse_arguments(self, depth: int) -> tuple[Expr, ...]:
        arguments: list[Expr] = []
        while not self.accept_symbol(")"):
            if arguments:
                self.require_symbol(",")
            if self.get_next_symbol() == "name" and self.get_next_symbol(lookahead=1) == "=":
                keyword = self.tokens[self.token_index].text
                self.token_index += 2
                arguments.append(Expr("keyword", keyword, (self.parse_expression(0, depth),)))
            else:
                arguments.append(self.parse_expression(0, depth))
        return tuple(arguments)


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"The formula nests more than {MAX_DEPTH} deep, which is the limit.")


def parse(text: str) -> tuple[Expr | None, Expr]:
    """Return the two sides of `left ~ right`. The left is None in a one-sided formula."""
    if len(text) > MAX_FORMULA_LENGTH:
        raise LimitError(
            f"The formula has {len(text):,} characters; the limit is {MAX_FORMULA_LENGTH:,}."
        )
    parser = _Parser(unicodedata.normalize("NFC", text))
    left = None if parser.get_next_symbol() == "~" else parser.parse_expression(0, 0)
    if parser.get_next_symbol() == "end":
        raise FormulaError(f"The formula {text[:80]!r} has no '~'. Write it as 'y ~ x1 + x2'.")
    parser.require_symbol("~")
    right = parser.parse_expression(0, 0)
    parser.require_symbol("end")
    return left, right


def quote(name: str) -> str:
    """Return a column's name as written in a formula: in backticks unless it is syntactic."""
    if _SYNTACTIC_NAME_PATTERN.fullmatch(name) and name not in ("TRUE", "FALSE"):
        return name
    return "`" + re.sub(r"([`\\])", r"\\\1", name) + "`"


def deparse(expr: Expr, depth: int = 0) -> str:
    """Return the label that R gives `expr`."""
    _check_depth(depth)
    if expr.op == "name":
        return quote(expr.value)
    operands = [deparse(argument, depth + 1) for argument in expr.args]
    match expr.op:
        case "number":
            return f"{expr.value:.15g}"
        case "text":
            return f"'{expr.value}'" if '"' in expr.value else f'"{expr.value}"'
        case "logical":
            return str(expr.value).upper()
        case "call":
            return f"{expr.value}({', '.join(operands)})"
        case "keyword":
            return f"{expr.value} = {operands[0]}"
        case "(":
            return f"({operands[0]})"
        case "constant":
            return expr.value
        case "group":
            return f"(1 | {operands[0]})"
    if len(operands) < 2:
        return expr.op + "".join(operands)
    separator = expr.op if expr.op in _UNSPACED_OPERATORS else f" {expr.op} "
    return separator.join(operands)


def get_function_name(expr: Expr) -> str | None:
    """Return a call's function name without any `package::` prefix, or None for another node."""
    return expr.value.rpartition("::")[2] if expr.op == "call" else None


def get_column_names(*exprs: Expr) -> list[str]:
    """Return the distinct columns that `exprs` read, in order of first appearance."""
    names: dict[str, None] = {}
    for expr in exprs:
        if expr.op == "name":
            names[expr.value] = None
        else:
            names.update(dict.fromkeys(get_column_names(*expr.args)))
    return list(names)
