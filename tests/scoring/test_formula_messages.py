"""A formula's error message has a hint that applies to that formula."""

import re

import pytest
from helpers import load_dataset

import regtrack as rt

CARS = load_dataset("mtcars")


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("mpg ~ cbind(wt, wt^2)", "x + I(x^2) or poly("),
        ("mpg ~ c(wt, hp)", "each column as its own term"),
        ("cbind(mpg, hp) ~ wt", "The response must be one column; got cbind(mpg, hp)"),
        ("poly(mpg, 2) ~ wt", "can be a predictor, but not the response"),
        (". ~ wt", "'.' cannot be the response"),
        ("mpg = wt + hp", "has '=' where it needs '~'"),
        ("mpg ~ wt ~ hp", "A formula has one '~'"),
        ("mpg ~ wt, hp", "Join terms with +"),
        ("mpg ~ wt)", "unmatched parenthesis"),
        ("mpg ~ wt + * hp", "A term or an operand is missing"),
        ("mpg ~ `wt", "closing backtick"),
        ("mpg ~ cars$wt", "without its table"),
        ("mpg ~ 'wt'", "without quotes: wt"),
        ("mpg ~ wt + 2", "Only 0 and 1"),
        ("mpg ~ wt | cyl", "a fixed effect as factor(g)"),
        ("mpg ~ I(vs and am)", "Write & and |"),
        ("mpg ~ Log(wt)", "Write log()"),
        ("mpg ~ offset(wt, hp)", "with one argument"),
    ],
)
def test_formula_errors(formula, expected):
    with pytest.raises(rt.FormulaError, match=re.escape(expected)):
        rt.OLS(formula).fit(CARS)


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("factor(am)", "is a factor, and family='binomial' needs 0 and 1"),
        ("gear", "name the success, as in I(gear == 4)"),
        ("qsec", "Divide a percentage by 100"),
    ],
)
def test_binomial_response_errors(response, expected):
    with pytest.raises(rt.DataError, match=re.escape(expected)):
        rt.GLM(f"{response} ~ wt", "binomial").fit(CARS)
