"""Identifying a study's training rows from their hashes."""

import io

import numpy as np
import pandas as pd
import pytest
from evaluating import make_study
from helpers import make_house_data
from hypothesis import given, settings
from hypothesis import strategies as st

from regtrack.errors import DataError
from regtrack.overlap.approximate import get_last_digit_unit
from regtrack.overlap.fingerprint import Fingerprint
from regtrack.overlap.matching import ModelRole, StudyRoles, TrainingRecord
from regtrack.scoring.columns.arrays import Columns


def make_continuous_data(row_count, predictor_count=4, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(row_count, predictor_count))).add_prefix("x")
    return frame.assign(price=2 * frame["x0"] + rng.normal(size=row_count))


def make_discrete_data(row_count, predictor_count=2, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(3, size=(row_count, predictor_count))).add_prefix("x")
    return frame.assign(price=rng.poisson(1 + frame["x0"]))


def round_trip_csv(frame, float_format):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False, float_format=float_format)))


def make_matcher(frame):
    """Return a function that finds a study's training rows, and their mask in `frame`."""
    study = make_study(frame, "price", {}, cv=3)[0]
    fingerprint = Fingerprint.load(io.BytesIO(Fingerprint.from_study(study).to_bytes()))
    training = TrainingRecord(
        model_role=ModelRole.CHALLENGER,
        roles=StudyRoles(response="price"),
        fingerprint=fingerprint,
        has_verified_rows=True,
        responses=study.y[study.train.positions],
    )
    return lambda rows: training.match_rows(Columns(rows)).is_training, fingerprint.split_ids >= 0


def test_last_digit_unit():
    values = np.array([3.25, -1200, 0.1 + 0.2, np.float32(0.7), 1e-12, np.pi, 0, np.nan, np.inf])
    expected = [0.01, 100, 0.1, 0.1, 1e-12, 1e-6, np.nan, np.nan, np.nan]
    np.testing.assert_allclose(get_last_digit_unit(values), expected)


@settings(max_examples=60)
@given(
    st.integers(0, 99),
    st.sampled_from([1, 3, 12]),
    st.sampled_from(["%.8g", "%.5g", "%.3g", "%.4f", "%.2f", "%.1f", "%.0f"]),
    st.sampled_from([0, 150]),
)
def test_rounded_training_rows_are_matched_or_rejected(
    seed, predictor_count, float_format, new_row_count
):
    frame = make_continuous_data(300, predictor_count, seed)
    find_training_rows, is_training = make_matcher(frame)
    rows = pd.concat(
        [
            round_trip_csv(frame, float_format),
            make_continuous_data(new_row_count, predictor_count, seed + 100),
        ]
    )
    order = np.random.default_rng(seed).permutation(len(rows))
    expected = np.pad(is_training, (0, new_row_count))[order]
    try:
        is_matched = find_training_rows(rows.iloc[order])
    except DataError:
        assert float_format == "%.0f" or (
            predictor_count == 1 and float_format in ("%.3g", "%.2f", "%.1f")
        )
        return
    assert is_matched[expected].mean() >= (
        0.95 if float_format == "%.3g" and predictor_count == 1 else 1
    )
    assert is_matched[~expected].mean() < 0.1


def test_rows_match_after_spreadsheet_conversion():
    frame = make_house_data(300).assign(
        code=pd.Categorical(np.resize(["007", "012", "1.10"], 300)),
        sold=pd.date_range("2024-01-01 10:11:12", periods=300, freq="13h"),
        noise=make_continuous_data(300)["x0"],
    )
    find_training_rows, is_training = make_matcher(frame)
    edited = frame.assign(code=frame["code"].astype(float), sold=frame["sold"].dt.floor("D"))
    np.testing.assert_array_equal(
        find_training_rows(edited.round({"noise": 2, "price": 0})), is_training
    )


@pytest.mark.parametrize(
    "make_data",
    [
        make_continuous_data,
        make_discrete_data,
        lambda row_count, seed=0: make_discrete_data(row_count, 5, seed),
    ],
)
def test_new_rows_are_not_matched_even_in_discrete_data(make_data):
    frame = make_data(500)
    find_training_rows, is_training = make_matcher(frame)
    for size in (30, 300, 3000):
        assert not find_training_rows(make_data(size, seed=size)).any()
    assert not find_training_rows(frame[~is_training]).any()
    assert find_training_rows(frame[is_training]).all()
    np.testing.assert_array_equal(find_training_rows(frame), is_training)
    # Equal rows are interchangeable, so only the remaining values have to match.
    remaining = frame[::-1][~find_training_rows(frame[::-1])]
    assert sorted(remaining.itertuples(index=False)) == sorted(
        frame[~is_training].itertuples(index=False)
    )


def test_duplicates_of_training_rows_are_not_treated_as_coincidental():
    frame = pd.concat([make_continuous_data(150)] * 2)
    find_training_rows, is_training = make_matcher(frame)
    equals_training_row = is_training | np.roll(is_training, 150)
    np.testing.assert_array_equal(find_training_rows(frame), equals_training_row)
    np.testing.assert_array_equal(
        find_training_rows(frame[~is_training]), equals_training_row[~is_training]
    )


def test_edited_training_rows_are_detected_by_their_responses():
    frame = make_continuous_data(300)
    find_training_rows, _ = make_matcher(frame)
    with pytest.raises(DataError, match="rounded or edited"):
        find_training_rows(round_trip_csv(frame.assign(x1=frame["x1"] * 1.1), "%.3f"))


def test_coincidentally_round_column_is_accepted():
    rates = np.random.default_rng(0).uniform(2, 2.2, 20).round(3)
    find_training_rows, _ = make_matcher(
        make_continuous_data(400).assign(rate=np.resize(rates, 400))
    )
    assert not find_training_rows(make_continuous_data(200, seed=1).assign(rate=2.0)).any()


def make_worker_data(row_count, seed=0):
    """Return integer data whose response has too few distinct values to identify a row."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        rng.integers(18, 65, size=(row_count, 3)), columns=["age", "hours", "weeks"]
    )
    return frame.assign(price=rng.integers(8, 18, size=row_count))


@pytest.mark.parametrize("row_count", [100, 500])
def test_edited_predictor_is_detected_by_the_other_columns(row_count):
    frame = make_worker_data(500)
    find_training_rows, _ = make_matcher(frame)
    with pytest.raises(DataError, match="other than 'age'"):
        find_training_rows(frame.assign(age=frame["age"] + 1)[:row_count])
    assert find_training_rows(make_worker_data(row_count, 1)).sum() <= 2


def test_edit_that_resembles_rounding_matches_every_training_row():
    frame = make_worker_data(500).assign(lot=np.random.default_rng(1).integers(2000, 9000, 500))
    find_training_rows, is_training = make_matcher(frame)
    assert find_training_rows(frame.assign(lot=frame["lot"] + 1)[:150])[is_training[:150]].all()


@pytest.mark.parametrize("transform", [lambda price: price, np.rint])
def test_coarser_rows_after_unchanged_training_rows_are_new(transform):
    frame = make_continuous_data(300)
    later = make_continuous_data(300, seed=1)
    frame["price"] = transform(frame["price"])
    later["price"] = transform(later["price"])
    find_training_rows, is_training = make_matcher(frame)
    is_matched = find_training_rows(pd.concat([frame, later.round({"x1": 0})]))
    assert is_matched[:300][is_training].all()
    assert is_matched[300:].mean() < 0.05


def test_coarser_rows_with_new_responses_are_new():
    find_training_rows, _ = make_matcher(make_continuous_data(300))
    assert find_training_rows(make_continuous_data(200, seed=1).round({"x1": 0})).mean() < 0.05


def test_zeros_are_not_treated_as_rounded():
    def make_sparse_data(seed, integer_count):
        """Of every 50 values of x1, 30 are zero and `integer_count` are non-zero integers."""
        frame = make_continuous_data(300, seed=seed)
        position = frame.index % 50
        values = 1 + frame["x1"].abs()
        values = values.mask(position < integer_count, np.ceil(2 * values)).mask(position >= 20, 0)
        return frame.assign(x1=values, price=np.rint(frame["price"]))

    find_training_rows, _ = make_matcher(make_sparse_data(0, 8))
    assert not find_training_rows(make_sparse_data(1, 11)).any()


def test_a_few_repeated_responses_are_coincidental():
    frame = make_continuous_data(400).round({"price": 2})
    find_training_rows, is_training = make_matcher(frame)
    new_rows = make_continuous_data(12, seed=1).round({"price": 2})
    new_rows.loc[:5, "price"] = frame["price"][is_training].nlargest(6).to_numpy()
    assert not find_training_rows(new_rows).any()
