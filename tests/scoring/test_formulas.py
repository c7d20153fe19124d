"""Parsing, expansion, evaluation and limits of formulas."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, make_house_data
from hypothesis import given, settings
from hypothesis import strategies as st

import regtrack as rt
from regtrack.scoring.formula.terms import expand_formula


@pytest.mark.parametrize(
    ("formula", "expected_terms"),
    [
        ("y", "a b c"),
        ("y ~ . - b", "a c"),
        ("y ~ .^2 - a:c", "a b c a:b b:c"),
        ("y ~ c:a + a*b", "a b c:a a:b"),
        ("y ~ (a + b)/c", "a b a:b:c"),
        ("y ~ a + b %in% a", "a a:b"),
        ("y ~ (a + b):c - 1", "a:c b:c"),
        ("log(y) ~ .**9", "a b c a:b a:c b:c a:b:c"),
        ("y ~ I(a^2/b) +\n  log( a+1 ) # a comment", "I(a^2/b) log(a+1)"),
    ],
)
def test_formula_expands_to_terms(formula, expected_terms):
    terms = expand_formula(formula, ["y", "a", "b", "c"]).terms
    assert [":".join(term).replace(" ", "") for term in terms] == expected_terms.split()


@pytest.mark.parametrize(
    ("right_side", "has_intercept"),
    [("a", True), ("a - 1", False), ("0 + a", False), ("-1 + a + 1", True), ("a - 0", True)],
)
def test_intercept(right_side, has_intercept):
    assert expand_formula(f"y ~ {right_side}", ["y", "a"]).intercept is has_intercept


def test_non_syntactic_and_unicode_names_work_inside_functions():
    names = {"area": "floor area", "rooms": "class", "noise": "소음", "price": "Sale.Price"}
    frame = make_house_data().rename(columns=names)
    model = rt.OLS("log(Sale.Price) ~ log(`floor area`) + I(class^2) + exp(소음):town").fit(frame)
    reference = rt.OLS("log(price) ~ log(area) + I(rooms^2) + exp(noise):town").fit(
        make_house_data()
    )
    assert_allclose(model.predict(frame), reference.predict(make_house_data()))
    assert model.terms_ == ["log(`floor area`)", "I(class^2)", "exp(소음):town"]


@pytest.mark.parametrize(
    ("term", "equivalent_term"),
    [
        ("I(factor(rooms) == 3)", "I(rooms == 3)"),
        ("I(rooms != '3')", "I(rooms != 3)"),
        ("I(rooms %/% 2)", "floor(rooms / 2)"),
        ("I(sold > '2024-03-31')", "I(quarter(sold) > 1)"),
        ("I(area * T)", "I(area * noise)"),  # a column takes precedence over a constant
        ("ifelse(rooms > 1, area, NA)", "I(area + 0 * area_with_missing)"),
    ],
)
def test_equivalent_terms_give_equal_predictions(term, equivalent_term):
    frame = make_house_data().assign(
        sold=pd.date_range("2024-01-01", periods=200), T=make_house_data()["noise"]
    )
    frame["area_with_missing"] = frame["area"].where(frame["rooms"] > 1)
    predictions = rt.OLS(f"price ~ {term}").fit(frame).predict(frame)
    expected = rt.OLS(f"price ~ {equivalent_term}").fit(frame).predict(frame)
    assert_allclose(predictions, expected)


def test_formula_that_handles_missing_values_predicts_their_rows():
    frame = make_house_data()
    frame["area"] = frame["area"].mask(frame.index < 20)
    for impute in (False, True):
        model = rt.OLS("price ~ ifelse(is.na(area), 0, area) + is.na(area)", impute=impute)
        assert_allclose(model.fit(frame).predict(frame[:1]), frame["price"][:20].mean())


@pytest.mark.parametrize("seed", range(8))
def test_natural_spline_basis_does_not_depend_on_rounding_error(seed):
    """As in R, the columns are invariant to an affine transformation of the variable."""
    frame = make_house_data(60, seed)
    fits = [rt.OLS(f"price ~ ns({x}, 3)").fit(frame) for x in ("area", "I(area * 3.7 + 1402.3)")]
    assert_allclose(*(fit.coefficients_["estimate"] for fit in fits))


def test_integer_columns_use_floating_point_arithmetic():
    frame = pd.DataFrame({"x": np.arange(1, 30, dtype=np.int8)})
    frame["y"] = 3 * frame["x"].astype(float) ** 2 - 2.0 ** -frame["x"]
    model = rt.OLS("y ~ I(x^2) + I(-2^-x) - 1").fit(frame)
    assert_allclose(model.coefficients_["estimate"], [3, 1])


@pytest.mark.parametrize(
    ("right_side", "expected_message"),
    [
        ("open('made', 'w')", r"open\(\) is not allowed"),
        ("I(__import__('os'))", r"__import__\(\) is not allowed"),
        ("I(area[0])", r"Unexpected '\['"),
        ("area^2", r"write I\(area\^2\)"),
        ("aera", "no column 'aera'. Did you mean 'area'"),
        (". - twon", "Did you mean 'town'"),
        ("area +", "ends too early"),
        ("price + area", "also to the right"),
        ("log(town)", "town is text"),
        ("poly(rooms, 6)", "more distinct values"),
        ("poly(area, degre = 2)", "Did you mean 'degree'"),
        ("area * 2", "not a term"),
        ("area + (1 | town)", "OLS cannot fit .1 | town.. Use GAM"),
        ("area + (area | town)", "Only random intercepts"),
        ("offset(rooms):area", "offsets"),
        ("C(town)", r"Write factor\(x\)"),
        ("np.log(area)", r"Write log\(\)"),
        ("bs(area, knots=[1, 2])", r"Write a list as c\("),
        ("town %in% c('Seoul')", r"Put the test in I\(\)"),
        ("ns(area, knots = mean(area))", "knots cannot be mean.area.. It takes numbers"),
        ("ns(area, knots = 9)", "knot outside"),
        ("ns(area, df = 1e6)", "the limit on df"),
        ("cut(area, 1:1e9)", "which is the limit"),
        ("cut(area, c(1, 1))", "different numbers"),
        ("factor(month(rooms))", "needs a date"),
        ("(1 || town)", "Only random intercepts"),
    ],
)
def test_invalid_formula_error_names_the_cause(right_side, expected_message):
    with pytest.raises(rt.RegtrackError, match=expected_message):
        rt.OLS(f"price ~ {right_side}").fit(make_house_data())


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("y ~ .^5", "2,601,668,490 terms"),
        ("y ~ .*.*.*.", "products"),
        ("y ~ .^200", r"about 10\^"),
        ("y ~ " + "(" * 500 + "x0" + ")" * 500, "nests"),
        ("y ~ I(" + "+".join(["x0"] * 5000) + ")", "nests"),
        ("y ~ " + "x0 + " * 50_000 + "x1", "250,006 characters"),
        ("y ~ factor(x0):factor(x1):factor(x2)", "125,000 columns"),
        ("y ~ .^2", "20,100 columns; the limit for least squares"),
    ],
    ids=range(8),
)
def test_limit_error_states_the_requested_size(formula, expected_message):
    values = np.random.default_rng(0).normal(size=(50, 201))
    frame = pd.DataFrame(values, columns=[*(f"x{index}" for index in range(200)), "y"])
    with pytest.raises(rt.LimitError, match=expected_message):
        rt.OLS(formula).fit(frame)


def test_memory_limit(monkeypatch):
    monkeypatch.setenv("REGTRACK_MEMORY_GB", "0.02")
    with pytest.raises(rt.LimitError, match=r"500 trees on 5,000 rows needs about 0\.08 GB"):
        rt.Forest("price").fit(make_house_data(5000))


def test_long_sum_does_not_exceed_the_depth_limit():
    names = [f"x{index}" for index in range(5000)]
    assert len(expand_formula("y ~ " + " + ".join(names), ["y", *names]).terms) == 5000


ATOMS = st.sampled_from(
    [
        "area",
        "rooms",
        "town",
        "garden",
        "noise",
        ".",
        "0",
        "1",
        "2",
        "'a'",
        "TRUE",
        "pi",
        "NA",
        "c(1, 3)",
    ]
)
FUNCTIONS = "I log sqrt exp poly scale factor offset relevel pmin abs ns bs cut ifelse".split()  # noqa: SIM905
FUNCTIONS += "interaction as.numeric mean sd s te c seq".split()  # noqa: SIM905
OPERATORS = "+ - * / : ^ %in% > == & | , , =".split()  # noqa: SIM905
EXPRESSIONS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(OPERATORS), inner).map(" ".join),
        st.tuples(st.sampled_from([*FUNCTIONS, "", "-", "!"]), inner).map(
            lambda call: "{}({})".format(*call)
        ),
    ),
    max_leaves=6,
)
HOUSE_DATA = make_house_data(40)
FORMULAS = st.one_of(
    EXPRESSIONS.map("price ~ {}".format),
    st.tuples(EXPRESSIONS, EXPRESSIONS).map(" ~ ".join),
    st.text(max_size=20).map("price ~ {}".format),
    st.text(max_size=10),
)
MODELS = [rt.OLS(), rt.Stepwise(), rt.Lasso(lambdas=0.1), rt.Tree(cv=0), rt.GAM()]
# The distinct formulas that each model must fit. It is well below the observed counts.
MIN_FITTED_FORMULAS = 5


def test_random_formula_fits_or_raises_regtrack_error():
    fitted_formulas = defaultdict(set)

    @settings(max_examples=1200)
    @given(FORMULAS, st.sampled_from(MODELS))
    def check_formula(formula, model):
        try:
            model.set_params(formula=formula).fit(HOUSE_DATA)
        except rt.RegtrackError:
            return
        assert np.isfinite(model.predict(HOUSE_DATA)).sum() >= model.n_rows_
        fitted_formulas[type(model)].add(formula)

    check_formula()
    # The property alone would hold if every formula were rejected.
    for model in MODELS:
        assert len(fitted_formulas[type(model)]) >= MIN_FITTED_FORMULAS, type(model).__name__
