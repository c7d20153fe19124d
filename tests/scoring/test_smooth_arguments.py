"""The arguments of `s` and `te`, which follow mgcv and not gam::gam."""

import pickle

import pytest
from helpers import make_house_data
from numpy.testing import assert_array_equal

import regtrack as rt


@pytest.mark.parametrize(
    "term",
    [
        "s(area, 4)",
        "s(area, df = 4)",
        "s(area, 2 + 2, by = town)",
        "s(area, k = 5, 'cc')",
        "te(area, noise, 4)",
        "te(area, noise, c(4, 5))",
    ],
)
def test_unnamed_constant_or_df_is_rejected(term):
    with pytest.raises(rt.FormulaError, match=r"Write k=.*gam::gam"):
        rt.GAM(f"price ~ {term}").fit(make_house_data())


def test_model_saved_with_unnamed_k_still_predicts(monkeypatch):
    frame = make_house_data()
    with monkeypatch.context() as patch:  # earlier releases had no such check
        patch.setattr(
            "regtrack.scoring.formula.smooth_terms._check_smooth_arguments", lambda expr: None
        )
        pickled_model = pickle.dumps(rt.GAM("price ~ s(area, 4)").fit(frame))
    expected = rt.GAM("price ~ s(area, k = 4)").fit(frame).predict(frame)
    assert_array_equal(pickle.loads(pickled_model).predict(frame), expected)
