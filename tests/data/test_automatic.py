"""Automatic preprocessing of a raw table, for a target without a formula."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models, make_noise_data
from helpers import assert_allclose, make_house_data
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

import regtrack as rt
from regtrack.scoring.formula.transforms.calendar import CalendarPart
from regtrack.study.results import fit_models, plan_study
from regtrack.study.settings import Settings

MODELS = [rt.OLS(), rt.Stepwise(), rt.Lasso(), rt.Tree(), rt.Forest(n_estimators=10), rt.Boost()]
parametrize_models = pytest.mark.parametrize(
    "estimator", MODELS, ids=lambda model: type(model).__name__
)


def make_raw_data(row_count=600, seed=0):
    """Return house data with columns that need each preprocessing action."""
    generator = np.random.default_rng(seed)
    frame = make_house_data(row_count, seed)
    sold = pd.Timestamp("2021-01-01") + pd.to_timedelta(generator.integers(0, 1095, row_count), "D")
    pool = np.where(
        generator.random(row_count) < 0.1, generator.choice(["fair", "excellent"], row_count), None
    )
    words = ["bright", "quiet", "near", "the", "park", "with", "new", "roof"]
    return frame.assign(
        price=frame["price"] + 60 * pd.notna(pool) + 30 * (sold.day_of_week == 5),
        area=frame["area"].mask(generator.random(row_count) < 0.05),
        town=np.where(
            generator.random(row_count) < 0.2, frame["town"].str.upper() + " ", frame["town"]
        ),
        street=[f"street {n}" for n in generator.zipf(1.6, row_count) + 100 * seed],
        pool=pool,
        sold=sold.strftime("%Y-%m-%d"),
        record=np.arange(1, row_count + 1),
        listing_id=generator.permutation(10**6)[:row_count],
        code=[f"H{seed}-{i}" for i in range(row_count)],
        remarks=[" ".join(generator.choice(words, 9)) for _ in range(row_count)],
        country="Korea",
        version=2,
        spare=np.nan,
    )


def get_steps(model):
    return {(name, action): detail for name, action, detail in model.preparation_.to_numpy()}


def get_excluded_columns(frame):
    model = rt.OLS("price").fit(frame)
    table = model.preparation_
    return [] if table is None else list(table["column"][table["action"] == "left out"])


def test_automatic_preprocessing_matches_manual_preprocessing():
    frame = make_raw_data().drop(columns="street")
    sold = pd.to_datetime(frame["sold"])
    manual = frame[["price", "rooms", "noise", "garden"]].assign(
        area=frame["area"].fillna(frame["area"].mean()),
        area_is_missing=frame["area"].isna(),
        town=frame["town"].str.strip().str.lower(),
        pool=frame["pool"].fillna("no"),
        sold=sold,
        month=sold.dt.month_name(),
        weekday=sold.dt.day_name(),
    )
    model = rt.OLS("price").fit(frame)
    assert_allclose(model.predict(frame), rt.OLS("price ~ .").fit(manual).predict(manual))
    assert {
        name: detail for (name, action), detail in get_steps(model).items() if action == "left out"
    } == {
        **dict.fromkeys(["record", "listing_id", "code"], "identifier"),
        **{"remarks": "free text", "country": "constant", "version": "constant", "spare": "empty"},
    }
    assert get_steps(model)["sold", "date"] == "trend, month, wday"
    assert "townSeoul" in model.coefficients_.index


def test_study_reports_preprocessing_and_scores_every_new_row(store):
    make_raw_data().to_csv("raw.csv", index=False)
    run = rt.run("raw.csv", "price", cv=3, test_size=0)
    new_rows = make_raw_data(200, 1)
    [note] = [note for note in run.notes if note.startswith("Prepared")]
    assert "left out 'record', 'listing_id', 'code' (identifier), 'remarks' (free text)" in note
    assert "pooled rare levels of 'street'" in note
    assert not run.failed
    assert len(note) < 400
    report = (run.save("saved") / "artifacts/report.html").read_text()
    assert report.count("<td>free text</td>") == 1
    for name, directory in zip(run.models, sorted(Path("saved/models").iterdir()), strict=True):
        served = mlflow.pyfunc.load_model(directory / "model").predict(
            new_rows.drop(columns="code")
        )
        assert np.isfinite(served).all()
        assert_allclose(served, run.models[name].predict(new_rows))
    errors = run.models[run.best].predict(new_rows) - new_rows["price"]
    assert np.sqrt(np.mean(errors**2)) < 20


@parametrize_models
def test_preprocessing_is_fitted_per_fold(estimator):
    frame = make_raw_data(200)
    frame["flag"] = frame.index == 7  # constant in the fold that holds that row out
    study, results = evaluate_models(frame, "price", {"m": estimator}, cv=3, test_size=0)
    for fold in range(3):
        is_held_out = study.table.split_ids == fold
        refit = clone(estimator).set_params(formula="price").fit(frame[~is_held_out])
        assert_allclose(
            results["m"].held_out["predicted"][is_held_out], refit.predict(frame[is_held_out])
        )


@parametrize_models
def test_unseen_levels_and_missing_values_are_scored_but_not_empty_rows(estimator):
    frame = make_raw_data(300)
    model = clone(estimator).set_params(formula="price").fit(frame)
    new_rows = frame[:5].astype(object)
    new_rows.loc[0, ["town", "street", "pool"]] = "never seen"
    new_rows.loc[1, ["town", "rooms", "garden", "sold"]] = None
    new_rows.loc[2, new_rows.columns.drop("noise")] = None
    new_rows.loc[3, :] = None
    new_rows.loc[4, new_rows.columns.drop(["record", "code"])] = None  # which are not inputs
    assert list(np.isfinite(model.predict(new_rows))) == [True, True, True, False, False]
    respelled = frame.assign(town=" " + frame["town"].str.lower())
    assert_allclose(model.predict(respelled), model.predict(frame))


@parametrize_models
@pytest.mark.parametrize("formula", ["price ~ pool", "price ~ rooms + pool"])
def test_missing_level_is_not_imputed_with_the_mode(estimator, formula):
    frame = make_house_data(400).assign(pool=["excellent"] * 40 + ["fair"] * 30 + [None] * 330)
    frame["price"] += 300 * frame["pool"].notna()
    model = clone(estimator).set_params(formula=formula, impute=True).fit(frame)
    errors = (model.predict(frame) - frame["price"]).groupby(frame["pool"].isna()).mean()
    assert errors.abs().max() < 40  # of the 300 that a pool is worth


@pytest.mark.parametrize("missing_side", ["low", "high"])
@pytest.mark.parametrize("estimator", MODELS[3:], ids=lambda model: type(model).__name__)
def test_trees_route_missing_values_to_the_similar_side(estimator, missing_side):
    x = np.tile([1, 2, 3, 4, np.nan], 60)
    y = np.where(np.isnan(x), 10 * (missing_side == "high"), 10 * (x > 2))
    model = clone(estimator).set_params(formula="y ~ x + same", impute=True)
    if isinstance(model, rt.Forest):
        model.set_params(max_features=3)
    model.fit(pd.DataFrame({"x": x, "same": 1, "y": y}))
    assert_allclose(
        model.predict(pd.DataFrame({"x": [-99, np.nan, 99], "same": 1})), [0, y[4], 10], atol=0.1
    )
    if isinstance(model, rt.Tree):
        expected_rules = {
            "low": ["x < 2.5 or missing", "x >= 2.5"],
            "high": ["x < 2.5", "x >= 2.5 or missing"],
        }
        assert list(model.nodes_["rule"][1:]) == expected_rules[missing_side]


def test_numbers_that_are_missing_together_share_an_indicator():
    frame = make_house_data()
    frame.loc[:19, ["area", "noise"]] = np.nan
    model = rt.OLS("price").fit(frame)
    assert [term for term in model.terms_ if "is.na" in term] == [
        "I((is.na(area) + is.na(noise))/2)"
    ]
    partly_missing = frame[30:35].assign(area=np.nan)
    assert_allclose(
        model.predict(partly_missing),
        rt.OLS("price").fit(frame.iloc[:, ::-1]).predict(partly_missing),
    )
    assert model.coefficients_["estimate"].notna().all()


ROW_NUMBERS = np.arange(1, 201)
SHUFFLED = np.random.default_rng(0).permutation(ROW_NUMBERS)


@pytest.mark.parametrize(
    ("name", "values", "is_identifier"),
    [
        ("Unnamed: 0", ROW_NUMBERS - 1, True),
        ("rownames", SHUFFLED, True),
        ("X", ROW_NUMBERS, True),
        ("temperature", 8 + 2 * ROW_NUMBERS, False),
        ("BID", SHUFFLED * 977, False),
        ("entry", ROW_NUMBERS * 4 // 3, True),  # a row sequence, after a filter
        ("CustomerID", SHUFFLED * 977, True),
        ("order_no", SHUFFLED + 10**6, True),
        ("paid", SHUFFLED * 977, False),
        ("rank", SHUFFLED, False),
        ("day", ROW_NUMBERS, False),
        ("built", ROW_NUMBERS + 1800, False),
        ("population", ROW_NUMBERS**2, False),  # by which the table is sorted
        ("index", ROW_NUMBERS / 7, False),
        ("X", SHUFFLED * 31, False),
        ("floor_no", SHUFFLED % 9, False),
    ],
)
def test_numeric_identifiers_are_excluded(name, values, is_identifier):
    expected = [name] if is_identifier else []
    assert get_excluded_columns(make_house_data().assign(**{name: values})) == expected


def test_a_repeated_id_is_a_factor():
    frame = make_house_data(300).assign(store_id=np.arange(300) % 6 * 1000)
    frame["price"] += 50 * (frame["store_id"] == 2000)
    assert_allclose(
        rt.OLS("price").fit(frame).coefficients_["estimate"]["factor(store_id)2000"], 50, atol=8
    )


def test_text_with_digits_is_read_or_kept_as_levels():
    frame = make_house_data(300)
    text = frame.assign(
        area=frame["area"].map("${:.2f}".format),
        rooms=frame["rooms"].clip(upper=4).astype(str).replace("4", "4+"),
        postcode=[f"{n % 30:05}" for n in range(300)],
        release=["1.1", "1.10", "2.0"] * 100,
        baths=["1.0", "1.5", "2.5", "3.5", "1.0"] * 60,
        salary=(50_000 + 37 * np.random.default_rng(0).permutation(300)).astype(str),
        price=(frame["price"] // 100).astype(int).astype(str),
    )
    model = rt.OLS("price").fit(text)
    terms = {"area", "rooms4+", "postcode00007", "release1.10", "baths", "salary"}
    assert terms <= set(model.coefficients_.index)
    assert_allclose(model.predict(text), model.predict(text.assign(area=frame["area"])))


@pytest.mark.parametrize("from_file", [False, True])
def test_recurring_word_among_numbers_is_a_missing_code(from_file):
    frame = make_house_data(100)
    with_missing = frame.assign(area=frame["area"].mask(frame.index < 6))
    with_words = frame.assign(area=["T"] * 3 + ["<40"] * 3 + list(frame["area"][6:].astype(str)))
    with_words.to_csv("worded.csv", index=False)
    with pytest.warns(rt.RegtrackWarning, match="'<40', 'T' is read as a missing value"):
        results, default_models = plan_study(
            Settings("worded.csv" if from_file else with_words, "price", test_size=0)
        )
    fit_models(results, {"ols": default_models["ols"]})
    assert_allclose(
        results.models["ols"].predict(with_words),
        rt.OLS("price").fit(with_missing).predict(with_missing),
    )
    assert "with '<40', 'T'" in get_steps(results.models["ols"])["area", "gaps"]


@pytest.mark.parametrize(
    "date_format", ["%m/%d/%y", "%d/%m/%y %H:%M", "%m/%d/%Y %I:%M %p", "%d-%b-%y", "%Y-%m", "%b %Y"]
)
def test_spreadsheet_date_formats_are_parsed(date_format):
    dates = pd.date_range("2001-01-01", periods=400, freq="37D" if "%d" in date_format else "MS")
    typed = make_house_data(400).assign(at=dates)
    text = make_house_data(400).assign(at=dates.strftime(date_format))
    model = rt.OLS("price").fit(text)
    assert_allclose(model.predict(text), rt.OLS("price").fit(typed).predict(typed))
    assert_allclose(model.predict(text[:1]), model.predict(typed[:1]))


def test_birthdays_with_two_digit_years_are_not_put_in_the_future():
    born = pd.date_range("1950-01-13", periods=200, freq="83D").strftime("%m/%d/%y")
    assert get_excluded_columns(make_house_data().assign(born=born)) == ["born"]


@parametrize_models
def test_table_without_usable_predictors_predicts_the_mean(estimator):
    frame = make_house_data()[["price"]].assign(id=np.arange(200), kind="house")
    model = clone(estimator).set_params(formula="price").fit(frame)
    assert_allclose(model.predict(frame), frame["price"].mean(), rtol=0.01)


def test_row_missing_its_only_input_is_not_scored():
    frame = make_house_data()[["area", "price"]].assign(
        area=lambda frame: frame["area"].where(frame.index > 9)
    )
    model = rt.OLS("price").fit(frame)
    assert (model.n_rows_, np.isnan(model.predict(frame)).sum()) == (200, 10)


def test_thousands_of_levels_make_a_small_model():
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": generator.integers(0, 4000, 20_000).astype(str)})
    frame = frame.assign(shop="s" + frame["shop"], y=generator.normal(size=20_000))
    model = rt.OLS("y").fit(frame)
    assert len(model.coefficients_) == 51
    rarest = frame["shop"].value_counts().index[-1]
    assert np.ptp(model.predict(pd.DataFrame({"shop": [rarest, "new"]}))) == 0


@pytest.mark.parametrize(
    ("frequency", "row_count", "expected_parts"),
    [
        ("h", 30, "trend"),
        ("h", 24 * 5, "trend, hour"),
        ("h", 24 * 30, "trend, wday, hour"),
        ("D", 300, "trend, wday"),
        ("D", 800, "trend, month, wday"),
        ("W", 150, "trend, month"),
        ("MS", 100, "trend, month"),
        ("ME", 100, "trend, month"),
        ("YS", 100, "trend"),
    ],
)
def test_calendar_parts_depend_on_the_date_range(frequency, row_count, expected_parts):
    frame = make_house_data(row_count).assign(
        at=pd.date_range("2001-01-01", periods=row_count, freq=frequency)
    )
    assert get_steps(rt.OLS("price").fit(frame))["at", "date"] == expected_parts


def test_hour_is_local_and_is_derived_from_the_time_column():
    at = pd.date_range("2024-03-01", periods=24 * 60, freq="h", tz="Europe/Paris")
    frame = pd.DataFrame({"at": at, "y": 10.0 * (at.hour == 9), "x": np.sin(np.arange(len(at)))})
    model = rt.OLS("y").fit(frame)
    assert_allclose(
        model.predict(frame.assign(at=at.tz_convert("Asia/Seoul"))), frame["y"], atol=1e-6
    )
    assert evaluate_models(frame, "y", ["ols"], time="at", cv=3)[1]["ols"].metrics["cv_rmse"] < 1e-6


@settings(max_examples=30)
@given(
    st.lists(st.integers(-(10**9), 4 * 10**9), min_size=1),
    st.sampled_from(["UTC", "Asia/Kathmandu"]),
)
def test_calendar_parts_match_pandas(seconds, zone):
    times = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone)
    expected = {
        "year": times.year,
        "month": times.month,
        "yday": times.day_of_year,
        "mday": times.day,
        "wday": (times.day_of_week + 1) % 7 + 1,
        "hour": times.hour,
    }
    for name, values in expected.items():
        assert_allclose(CalendarPart(name, zone).apply(np.array(seconds) / 86_400), values)


def test_a_numeric_time_gives_a_trend():
    frame = make_house_data(200).assign(turn=np.arange(200)).eval("price = price + 5 * turn")
    assert (
        evaluate_models(frame, "price", ["ols"], time="turn", cv=3)[1]["ols"].metrics["test_rmse"]
        < 15
    )


def test_periods_are_dates_and_ambiguous_dates_need_date_format():
    months = pd.period_range("2001-01", periods=100, freq="M")
    frame = make_house_data(100).assign(month=months, day=months.strftime("01/%m/%y"))
    model = rt.OLS("price").fit(frame)
    assert get_steps(model)["month", "date"] == "trend, month"
    assert get_steps(model)["day", "left out"] == "dates that need date_format"
    assert np.isfinite(model.predict(frame)).all()


def test_constant_with_missing_values_is_a_factor():
    frame = (
        make_house_data().assign(promo=[1, np.nan] * 100).eval("price = price + 100 * (promo == 1)")
    )
    flagged, missing, unseen = (
        rt.OLS("price").fit(frame).predict(frame.loc[[0] * 3].assign(promo=[1, None, 0]))
    )
    assert_allclose([flagged - missing, unseen - missing], [100, 50], atol=5)


def test_spellings_of_one_group_stay_in_one_fold():
    sites = pd.Series([f"S{n % 20}" for n in range(200)])
    inconsistent_sites = sites.mask(sites.index % 3 == 2, sites.str.lower() + " ")
    for labels in (sites, inconsistent_sites):
        study = evaluate_models(
            make_house_data().assign(site=labels), "price", {}, group="site", cv=4
        )[0]
        assert (pd.Series(study.table.split_ids).groupby(sites).nunique() == 1).all()


def test_explicit_formula_follows_r_semantics():
    frame = make_raw_data(200)
    with pytest.raises(rt.DataError, match="like an identifier"):
        rt.OLS("price ~ .").fit(frame)
    with pytest.warns(rt.RegtrackWarning, match="dropped"):
        assert rt.OLS("price ~ area").fit(frame).n_rows_ == frame["area"].count()
    assert (
        "`Unnamed: 0`"
        in rt.OLS("price ~ .").fit(make_house_data().assign(**{"Unnamed: 0": ROW_NUMBERS})).terms_
    )
    assert rt.OLS("price ~ is.na(area)").fit(frame).n_rows_ == 200
    models = {"automatic": rt.OLS(), "explicit": rt.OLS("price ~ area")}
    assert (
        evaluate_models(frame, "price", models, cv=2)[0].dropped.row_count
        == frame["area"].isna().sum()
    )


def test_default_models_omit_ols_if_columns_outnumber_rows():
    results, default_models = plan_study(Settings(make_noise_data(40, 60), "y"))
    assert list(default_models) == ["ridge", "lasso", "tree", "forest", "boost", "blend"]
    assert "too few for 60 columns" in results.notes[0]


@pytest.mark.filterwarnings("ignore:Insufficient elements")
def test_dask_preprocessing_matches_in_memory():
    frame = make_raw_data(300)
    dask_frame = pytest.importorskip("dask.dataframe").from_pandas(frame, npartitions=3)
    in_memory = rt.OLS("price").fit(frame)
    streamed = rt.OLS("price").fit(dask_frame)
    pd.testing.assert_frame_equal(in_memory.preparation_, streamed.preparation_)
    assert_allclose(streamed.predict(frame), in_memory.predict(frame))
