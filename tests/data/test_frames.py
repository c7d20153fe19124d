"""Frames of every column type give the correct fit, or one clear error before any run exists."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_allclose, make_house_data

import regtrack as rt

FRAME = make_house_data(80)
DAYS = pd.Timestamp("1970-01-01") + pd.to_timedelta(FRAME["rooms"], "D")
DECIMALS = FRAME["area"].map(lambda value: Decimal(str(value)))
EQUIVALENT_FRAMES = {
    "nullable": FRAME.convert_dtypes(),
    "arrow": FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "objects": FRAME.astype(object),
    "decimal": FRAME.assign(area=DECIMALS),
    "arrow decimal": FRAME.assign(area=DECIMALS.astype(pd.ArrowDtype(pa.decimal128(9, 2)))),
    "arrow dictionary": FRAME.astype(
        {"town": pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))}
    ),
    "unused category": FRAME.assign(
        town=pd.Categorical(FRAME["town"], ["Busan", "Daegu", "Jeju", "Seoul"])
    ),
    "timestamps": FRAME.assign(rooms=DAYS),
    "time zone": FRAME.assign(rooms=DAYS.dt.tz_localize("UTC").dt.tz_convert("Asia/Seoul")),
    "dates": FRAME.assign(rooms=DAYS.dt.date),
    "arrow dates": FRAME.assign(rooms=DAYS.astype(pd.ArrowDtype(pa.date32()))),
    "durations": FRAME.assign(rooms=pd.to_timedelta(FRAME["rooms"], "D")),
    "names that are not text": FRAME.rename(columns={"area": 0, "rooms": 1.5}),
    "repeated index": FRAME.set_axis([7] * 80),
    "two-level index": FRAME.set_index([FRAME["town"], FRAME["rooms"]]),
    "constant": FRAME.assign(constant=0.1),
    "one level": FRAME.assign(country="KR"),
    "saved row numbers": FRAME.reset_index(names="Unnamed: 0"),
}


@pytest.mark.parametrize("variant", EQUIVALENT_FRAMES)
def test_equivalent_frame_gives_the_same_fit(variant):
    frame = EQUIVALENT_FRAMES[variant]
    for model in (rt.OLS("price"), rt.Lasso("price"), rt.Tree("price")):
        expected = model.fit(FRAME).predict(FRAME)
        assert_allclose(model.fit(frame).predict(frame), expected)


@pytest.mark.parametrize(
    "variant", ["arrow", "time zone", "repeated index", "two-level index", "one level"]
)
def test_equivalent_frame_gives_the_same_study(store, variant):
    run = rt.run(EQUIVALENT_FRAMES[variant], "price", models=["stepwise"], test_size=0, cv=0)
    assert_allclose(
        run.leaderboard.loc["stepwise", "train_r2"], rt.Stepwise("price").fit(FRAME).r2_
    )


def replace_cell(column, value, row=5):
    dtype = float if isinstance(value, float) else object
    values = FRAME[column].astype(dtype).mask(FRAME.index == row, value)
    return FRAME.assign(**{column: values})


INVALID_INPUTS = [
    (replace_cell("area", np.inf), {}, "area is infinite or undefined in row 5"),
    (replace_cell("price", -np.inf), {}, "price is infinite or undefined in row 5"),
    (replace_cell("area", 0.0), {"formula": "price ~ log(area)"}, "row 5, where 'area' is 0"),
    (replace_cell("price", -1.0), {"formula": "sqrt(price) ~ ."}, "row 5, where 'price' is -1"),
    (replace_cell("area", "12 sq m"), {}, "'area' has '12 sq m' in row 5"),
    (FRAME.astype({"area": str}), {}, "numbers as text"),
    (replace_cell("town", "Seoul "), {}, "'Seoul ' in row 5"),
    (replace_cell("town", "Seoul."), {}, "'Seoul.' in row 5"),
    (FRAME, {"formula": "town"}, "response 'town' is text"),
    (FRAME.assign(price=3), {}, "constant"),
    (FRAME.assign(price=np.nan), {}, "'price' has no values"),
    (FRAME, {"formula": "prize"}, "Did you mean 'price'"),
    (FRAME[:9], {"cv": 10}, "Too few rows for 10 folds"),
    (FRAME[:0], {}, "no rows"),
    (FRAME.assign(spare=None), {}, "'spare' has no values. Remove it with '- spare'"),
    (FRAME.assign(code=[f"h{i}" for i in range(80)]), {}, "'code' has 80 different values"),
    (FRAME.reset_index(), {}, "'index' numbers the rows"),
    (FRAME.assign(pool=FRAME["area"][:9]), {}, "'pool' is missing in 71 of 80 rows"),
    (FRAME.assign(tags=[[1]] * 80), {}, "'tags' holds lists"),
    (FRAME.rename(columns={"noise": "area"}), {}, "More than one column is named 'area'"),
    (FRAME, {"test": FRAME.drop(columns="rooms")}, "test set lacks the column 'rooms'"),
    (FRAME, {"formula": "price", "test": FRAME[["price", "area"]]}, "lacks the column 'rooms', "),
    (replace_cell("area", "n.d."), {"formula": "price"}, "'area' has 'n.d.' in row 5"),
    (FRAME, {"models": ["ols", "blend"], "cv": 0}, "so it needs cv"),
    (FRAME, {"models": {"m": rt.Boost(monotone={"are": 1})}}, "Did you mean 'area'"),
    (FRAME, {"test": replace_cell("area", "big")}, "'area' has 'big' in row 5"),
    (FRAME, {"weights": "noise"}, "Weights must be"),
    (FRAME, {"group": "twn"}, "Did you mean 'town'"),
    (FRAME, {"time": "town"}, "numbers or dates"),
    (FRAME, {"test_sise": 0.1}, "Did you mean 'test_size'"),
    (FRAME, {"test_size": 20}, "from 0 to 0.95"),
    (FRAME, {"cv": 1}, "from 2"),
    (FRAME, {"screen": {"corelation": 0.8}}, "Did you mean 'correlation'"),
    (FRAME, {"models": ["laso"]}, "Did you mean 'lasso'"),
    (FRAME, {"models": {"m": rt.OLS}}, r"Write OLS\(\)"),
    (FRAME, {"models": {"m": rt.OLS("price ~ area^2")}}, r"I\(area\^2\)"),
    (FRAME, {"models": {"m": rt.Stepwise(criterion="aci")}}, "criterion"),
    (FRAME, {"params": {"a=b": 1}}, "cannot store a param named 'a=b'"),
    (FRAME, {"tracking_uri": "./mlruns"}, "file store"),
]


@pytest.mark.parametrize(
    ("frame", "settings", "message"),
    INVALID_INPUTS,
    ids=[message for _, _, message in INVALID_INPUTS],
)
def test_invalid_input_is_rejected_before_any_run(tmp_path, frame, settings, message):
    with pytest.raises(rt.RegtrackError, match=message):
        rt.run(frame, **{"formula": "price ~ .", **settings})
    assert not list(tmp_path.iterdir())


def test_all_column_errors_are_reported_in_one_message():
    frame = replace_cell("area", np.inf).reset_index(names="Id").assign(spare=None)
    frame["pool"] = ["small", "large"] * 3 + [None] * 74
    with pytest.raises(rt.DataError, match="4 problems") as caught:
        rt.OLS("price ~ .").fit(frame)
    removal_terms = str(caught.value).rpartition("add: ")[2]
    assert removal_terms == "- Id - area - spare - pool"
    assert rt.OLS(f"price ~ . {removal_terms}").fit(frame).n_rows_ == 80


def test_explicitly_named_column_passes_validation():
    frame = replace_cell("town", "seoul").reset_index().assign(size=["1", "2", "3", "4+"] * 20)
    model = rt.OLS("price ~ index + factor(town) + factor(size)").fit(frame)
    assert model.rank_ == 8


@pytest.mark.parametrize("order", "CF")
def test_mutating_input_arrays_does_not_affect_the_fit(order):
    x = np.array(FRAME[["area", "noise"]], order=order)
    y = np.array(FRAME["price"], dtype=float)
    weights = np.ones(80)
    model = rt.OLS().fit(x, y, weights)
    expected = model.augment()
    for array in (x, y, weights):
        array *= 10
    pd.testing.assert_frame_equal(model.augment(), expected)


@pytest.mark.parametrize("first_code", [9_000_000_000_000_001, 9_100_000_000_000_001, 10**20])
def test_long_integer_codes_remain_distinct(first_code):
    codes = [first_code + int(rooms) for rooms in FRAME["rooms"]]
    frame = FRAME.assign(rooms=codes)
    frame.to_csv("codes.csv", index=False)
    expected = rt.OLS("price ~ factor(rooms)").fit(FRAME).predict(FRAME)
    for data in (frame, rt.read("codes.csv")):
        model = rt.OLS("price ~ factor(rooms)").fit(data)
        assert model.coefficients_.index[1] == f"factor(rooms){first_code + 2}"
        assert_allclose(model.predict(frame), expected)


def test_mutating_input_frame_does_not_affect_the_fit():
    frame = FRAME.copy()
    model = rt.OLS("price").fit(frame)
    expected = model.augment()
    frame.loc[:, "area"] = 0.0
    frame.loc[:9, "town"] = "Jeju"
    pd.testing.assert_frame_equal(model.augment(), expected)
