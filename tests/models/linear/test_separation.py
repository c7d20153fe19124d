"""The separation warning names the levels that are separated, whatever the coding."""

import numpy as np
import pandas as pd
import pytest

import regtrack as rt

RNG = np.random.default_rng(0)
DATA = pd.DataFrame(
    {
        "g": RNG.choice(list("abc"), 600),
        "h": RNG.choice(list("uv"), 600),
        "many": RNG.choice(list("abcdefghij"), 600),
        "x": RNG.normal(size=600),
        "y": RNG.integers(0, 2, 600),
    }
)


def fit_and_get_separated(formula, family, data, estimator=rt.GLM):
    with pytest.warns(rt.RegtrackWarning, match="no finite estimate") as caught:
        model = estimator(formula, family=family).fit(data)
    assert repr(model.separated_[0]) in str(caught[0].message)
    return model.separated_


@pytest.mark.parametrize("family", ["binomial", "poisson", "tweedie"])
@pytest.mark.parametrize(
    ("terms", "zero_rows", "expected"),
    [
        ("g + x", "g == 'a'", ("ga",)),
        ("g + x", "g != 'b'", ("ga", "gc")),
        ("0 + g + h", "g == 'a'", ("ga",)),
        ("0 + g + h", "h == 'u'", ("hu",)),
        ("g + h", "g == 'a' or h == 'u'", ("ga", "hu")),
        ("g * h", "g == 'a'", ("ga",)),
        ("g * x", "g == 'a'", ("ga",)),
        ("g * h", "g == 'a' and h == 'u'", ("ga:hu",)),
        ("g * h", "g == 'b' and h == 'u'", ("gb:hu",)),
        ("many + x", "many == 'a'", ("manya",)),
        ("I(x > 0)", "x <= 0", ("I(x > 0)FALSE",)),
    ],
)
def test_levels_whose_responses_are_all_zero(terms, zero_rows, expected, family):
    data = DATA.assign(y=DATA["y"] * ~DATA.eval(zero_rows))
    assert fit_and_get_separated(f"y ~ {terms}", family, data) == expected


@pytest.mark.parametrize(
    ("terms", "response", "expected"),
    [
        ("g + x", "y == 1 or g == 'a'", ("ga",)),
        ("g + x", "x > 0", ("x",)),
        ("g * x", "(g == 'a' and x > 0) or (g != 'a' and y == 1)", ("ga:x",)),
        (
            "I(g == 'a') + h",
            "(g == 'a' and h == 'v') or (y == 1 and (g == 'a' or h == 'v'))",
            ('I(g == "a")FALSE:hu', 'I(g == "a")TRUE:hv'),
        ),
    ],
)
def test_other_binomial_separations(terms, response, expected):
    assert (
        fit_and_get_separated(f"y ~ {terms}", "binomial", DATA.assign(y=DATA.eval(response)))
        == expected
    )


def test_stepwise_names_the_reference_level():
    data = DATA.assign(y=DATA["y"] * (DATA["g"] != "a"))
    assert fit_and_get_separated("y ~ g + x", "binomial", data, rt.Stepwise) == ("ga",)
