"""A frame's index labels are never logged."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models
from helpers import make_house_data

import regtrack as rt
from regtrack.data.table.row_labels import FILE_ROW_INDEX_NAME

pytestmark = pytest.mark.plots
EMAILS = pd.Index([f"user{i}@example.org" for i in range(80)])
CUSTOMERS = pd.RangeIndex(7_654_300_000, 7_654_300_080)


def make_influential_data():
    """Return house data in which row 5 is an outlier, and row 9 has a unique level."""
    frame = make_house_data(80)
    frame.loc[5, ["area", "price"]] = 900, 1
    frame.loc[9, "town"] = "Jeju"
    return frame


@pytest.mark.parametrize(
    "index",
    [EMAILS, CUSTOMERS, pd.MultiIndex.from_arrays([EMAILS, CUSTOMERS])],
    ids=["text", "numbers", "levels"],
)
def test_no_label_is_logged(store, index):
    frame = make_influential_data().set_axis(index)
    models = {
        "ols": rt.OLS(),
        "robust": rt.OLS(se="hc3"),
        # Row 5 is within 9.5 standard deviations of the mean only if scale() is fitted on it.
        "log_scaled": rt.OLS("price ~ log(9.5 - scale(area))"),
    }
    run = rt.run(frame, "price", models=models, test_size=0, cv=2, n_jobs=1)
    assert "row 9 has leverage 1" in run.failed["robust"]
    assert "in row 5" in run.failed["log_scaled"]
    check_codes = {check.code for check in run.checks if "row 5 (by position" in check.message}
    assert check_codes == {"influential_rows", "dominant_rows", "explosive_predictions"}
    for path in Path().rglob("*.*"):
        content = path.read_bytes() if path.is_file() else b""
        assert b"example.org" not in content and b"76543000" not in content, path
    for path in Path().rglob("observations.csv"):
        assert pd.read_csv(path)["row"].tolist() == list(range(80))
    assert run.models["ols"].augment().index.tolist() == index.tolist()


def test_unlogged_error_names_the_index_label(store):
    frame = make_house_data(80).set_axis(EMAILS)
    run = rt.run(frame, "price", models=[], n_jobs=1)
    with pytest.raises(rt.DataError, match=r"in row user\d+@example.org"):
        run.fit("logged", rt.OLS("price ~ log(noise)"))


def test_a_file_keeps_its_row_numbers():
    frame = make_influential_data().set_axis(pd.Index(np.arange(2, 82), name=FILE_ROW_INDEX_NAME))
    result = evaluate_models(frame, "price", {"m": rt.OLS()}, test_size=0, cv=2)[1]["m"]
    assert result.tables["observations"].index.tolist() == list(range(2, 82))
    assert any("comes from row 7, so" in check.message for check in result.checks)
