"""What commit 6b8d69c stored: every transform's state, a `Regressor` and a promoted model."""

import pickle

import pandas as pd
import pytest
from helpers import ROOT, assert_allclose

import regtrack as rt

DIRECTORY = ROOT / "tests/fixtures/extras_format2"
EXPECTED = pd.read_csv(DIRECTORY / "expected.csv", parse_dates=["sold"])


@pytest.mark.parametrize(
    "name", ["poly", "splines", "cut", "statistics", "factors", "numeric", "smooths", "regressor"]
)
def test_pickled_model_reproduces_its_predictions(name):
    model = pickle.loads((DIRECTORY / "models.pickle").read_bytes())[name]
    # A few rows alone show that each transform uses its stored state.
    assert_allclose(model.predict(EXPECTED[:5]), EXPECTED[name][:5], rtol=1e-9)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(EXPECTED), EXPECTED[name], rtol=1e-9)


@pytest.mark.parametrize("decimals", [4, 3])
def test_promoted_model_identifies_its_training_rows(store, decimals):
    health = rt.monitor(DIRECTORY / "champion", EXPECTED.round({"noise": decimals}))
    assert health.metrics["rows_left_out"] == 96
