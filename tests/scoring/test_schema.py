"""A model parses new data in the formats of its training data."""

import io
import tempfile
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, make_house_data, remove_input_schema
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow.exceptions import MlflowException

import regtrack as rt
from regtrack.cli.predict import predict_file
from regtrack.data.io.loading import load_study_frames
from regtrack.persistence.save import save_model

ROW_COUNT = 48
LEVEL_SETS = [
    ["1.10", "1.1", "2b"],
    ["01", "1", "x"],
    ["None", "Some", "-"],
    ["NA", "EU", "Total"],
    ["true", "false", "maybe"],
    ["남", "여", "기타"],
    ["a, b", 'say "hi"', "c;d"],
    ["2024-01-01", "soon", "late"],
]


def save_to_directory(model, model_directory="model"):
    save_model(Path(model_directory), model)
    return str(model_directory)


def predict_from_file(model_directory, path, **read_options):
    output = predict_file(model_directory, Path(path), read_options, [], None)
    return pd.read_csv(io.StringIO("".join(output)))["prediction"].to_numpy()


def fit_on_csv(text, formula="y ~ x", read_options=(), **params):
    Path("train.csv").write_text(text)
    return rt.OLS(formula, **params).fit(rt.read("train.csv", **dict(read_options)))


def predict_from_csv(model, text, **read_options):
    model_directory = save_to_directory(model, tempfile.mkdtemp(dir="."))
    Path("new.csv").write_text(text)
    return predict_from_file(model_directory, "new.csv", **read_options)


@st.composite
def generate_tables(draw):
    """Draw a table's values, their formatted cells, and the options to write and read those."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    separators = draw(st.sampled_from([",.", ".,"]))  # thousands, then decimal
    unit_template = draw(st.sampled_from(["{}", "${}", "{} €"]))
    missing_code = draw(st.sampled_from(["", "-999", "n/a"]))
    date_format = draw(st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%Y%m%d", "%Y-%m-%d %H:%M+09:00"]))
    values = pd.DataFrame(
        {
            "plot": rng.integers(900, 3000, ROW_COUNT).astype(float),
            "share": rng.integers(0, 1000, ROW_COUNT) / 1000,
            "kind": np.resize(draw(st.sampled_from(LEVEL_SETS)), ROW_COUNT),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(ROW_COUNT) * 5, "D"),
            "sku": 9_100_000_000_000_001 + rng.integers(0, 2, ROW_COUNT),
            "y": rng.normal(size=ROW_COUNT).round(2),
        }
    )
    values.loc[::7, "plot"] = np.nan

    def format_numbers(numbers, template):
        text = numbers.map(template.format).str.translate(str.maketrans(",.", separators))
        return text.where(numbers.notna(), missing_code)

    cells = values.astype(str).assign(
        plot=format_numbers(values["plot"], unit_template.format("{:,.0f}")),
        share=format_numbers(100 * values["share"], "{:.1f}%"),
        day=values["day"].dt.strftime(date_format),
        y=format_numbers(values["y"], "{:.2f}"),
    )
    sep = draw(st.sampled_from(";\t|" if separators == ".," else ",;\t"))
    encoding = draw(st.sampled_from(["utf-8", "utf-16", "cp949"]))
    read_options = {"encoding": encoding}
    if missing_code == "-999":
        read_options["missing"] = missing_code
    return values, cells, {"sep": sep, "encoding": encoding, "index": False}, read_options


@settings(max_examples=25)
@given(
    table=generate_tables(),
    row_selections=st.lists(
        st.lists(st.integers(0, ROW_COUNT - 1), min_size=1, max_size=4), min_size=2, max_size=2
    ),
    impute=st.booleans(),
)
def test_rows_of_training_file_predict_as_in_memory(table, row_selections, impute):
    values, cells, write_options, read_options = table
    formula = "y ~ plot + share + factor(kind) + day + factor(sku)"
    cells.to_csv("train.csv", **write_options)
    frame = rt.read("train.csv", **read_options)
    model = rt.OLS(formula, impute=impute).fit(frame)
    in_memory_predictions = model.predict(frame)
    assert_allclose(
        in_memory_predictions, rt.OLS(formula, impute=impute).fit(values).predict(values)
    )
    model_directory = save_to_directory(model, tempfile.mkdtemp(dir="."))
    pyfunc_model = mlflow.pyfunc.load_model(model_directory)
    for rows in row_selections:
        selected_cells = cells.iloc[rows]
        expected = in_memory_predictions[rows]
        selected_cells.drop(columns="y").to_csv("selection.csv", **write_options)
        test_frame = load_study_frames("train.csv", "selection.csv", read_options, formula)[1]
        for predictions in (
            predict_from_file(model_directory, "selection.csv"),
            model.predict(test_frame),
            pyfunc_model.predict(selected_cells.to_dict("records")),
            pyfunc_model.predict(frame.iloc[rows]),
        ):
            # Every selected row may have a missing predictor.
            assert_allclose(predictions, expected, allow_all_nan=True)


GERMAN_CSV = "x;y\n1.000;1000,0\n2.000;2000,0\n3.500;3500,0\n"
PLAIN_CSV = "x,y\n1.5,1.5\n2,2\n4,4\n"
PERCENT_CSV = "x,y\n10%,0.1\n20%,0.2\n40%,0.4\n"
DOLLAR_CSV = "x,y\n$1,1\n$2,2\n$4,4\n"
DAY_FIRST_CSV = "x,y\n01/01/2024,0\n13/01/2024,12\n01/02/2024,31\n"


@pytest.mark.parametrize(
    ("training_csv", "new_csv", "expected"),
    [
        (GERMAN_CSV, "lot;x\nA;1.250\n", [1250]),
        (GERMAN_CSV, "x\n1.250\n2,5\n", [1250, 2.5]),
        (GERMAN_CSV, "x,lot\n1.250,A\n12.5,B\n", [1.25, 12.5]),
        (GERMAN_CSV, "x,lot\n1.250,A\n", "'x' has '1.250' in row 2.*Set decimal"),
        (GERMAN_CSV, "x;lot\n1.250;A\n12.5;B\n", "'x' has '1.250' in row 2.*Set decimal"),
        (GERMAN_CSV, "x;lot\n1,5;A\n12.5;B\n", "'12.5' in row 3.*decimal separator ','"),
        (PLAIN_CSV, "x;lot\n1,250;A\n2,5;B\n", [1.25, 2.5]),
        (PLAIN_CSV, "x;lot\n1,250;A\n", "Set decimal"),
        (PLAIN_CSV, "lot,x\nA,$3\nB,NA\n", [3, np.nan]),
        (PLAIN_CSV, "x\n12%\n", "'x' has '12%' in row 2.*no unit"),
        (PLAIN_CSV, "x\n1\nabout 2\n", "'x' has 'about 2' in row 3"),
        (PERCENT_CSV, "x\n12%\n0\n", [0.12, 0]),
        (PERCENT_CSV, "x\n12\n", "'x' has '12' in row 2.*'%'"),
        (DOLLAR_CSV, "x\n3\n", [3]),
        (DOLLAR_CSV, "x\n€3\n", "'x' has '€3' in row 2"),
        (DAY_FIRST_CSV, "x\n02/01/2024\n2024-01-05\n03.01.2024\n", [1, 4, 2]),
        (DAY_FIRST_CSV, "x\n02/01/2024\n01/13/2024\n", "'01/13/2024' in row 3.*date_format"),
        (DAY_FIRST_CSV, "x\n2024\n", "'2024' in row 2"),
        ("x,y\n01/01/2024,0\n02/02/2024,32\n03/03/2024,62\n", "x\n01/02/2024\n", "date_format"),
    ],
    ids=range(19),
)
def test_file_is_parsed_correctly_or_error_names_the_cell(training_csv, new_csv, expected):
    model = fit_on_csv(training_csv)
    if isinstance(expected, str):
        with pytest.raises(rt.DataError, match=expected):
            predict_from_csv(model, new_csv)
    else:
        assert_allclose(predict_from_csv(model, new_csv), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("training_csv", "new_csv"),
    [(GERMAN_CSV, "x\n1.250\n"), (PLAIN_CSV, "x\n20%\n"), (DOLLAR_CSV, "x\n€20\n")],
)
def test_frame_parsed_in_conflict_with_schema_is_rejected(training_csv, new_csv):
    Path("new.csv").write_text(new_csv)
    with pytest.raises(rt.DataError, match="Column 'x'"):
        fit_on_csv(training_csv).predict(rt.read("new.csv"))


def test_number_stringified_by_server_is_not_parsed_as_thousands():
    pyfunc_model = mlflow.pyfunc.load_model(
        remove_input_schema(save_to_directory(fit_on_csv(GERMAN_CSV)))
    )
    assert_allclose(pyfunc_model.predict(pd.DataFrame({"x": ["2.125"]})), [2125])
    for request in (np.array([[2.125], ["NA"]]), pd.read_csv(io.StringIO("x\n2.125\n-\n"))):
        with pytest.raises(MlflowException, match=r"'x' has '2\.125'"):
            pyfunc_model.predict(request)


def test_passthrough_columns_retain_every_digit():
    Path("new.jsonl").write_text('{"at": 1700000000.123456, "x": 1}')
    [output] = predict_file(
        save_to_directory(fit_on_csv(PERCENT_CSV)), Path("new.jsonl"), {}, ["at"], None
    )
    assert output.split()[1].startswith("1,1700000000.123456,")


def test_read_option_overrides_schema():
    assert_allclose(
        predict_from_csv(fit_on_csv(GERMAN_CSV), "x;lot\n1.250;A\n", decimal="."), [1.25]
    )
    assert_allclose(
        predict_from_csv(fit_on_csv(DAY_FIRST_CSV), "x\n01/02/2024\n", date_format="%m/%d/%Y"),
        [1],
        atol=1e-6,
    )
    assert_allclose(
        predict_from_csv(fit_on_csv(PLAIN_CSV), "x\n-1\n3\n", missing="-1"), [np.nan, 3]
    )


def test_all_invalid_columns_are_reported_in_one_error():
    model = rt.OLS("price ~ area + rooms").fit(make_house_data())
    with pytest.raises(rt.DataError, match=r"(?s)2 problems.*'area' has 'big'.*'rooms' has 'few'"):
        predict_from_csv(model, "area,rooms,noise\nbig,few,unused\n")


def test_missing_code_is_masked_in_every_interface(store):
    frame = make_house_data(60)
    frame.loc[::10, "area"] = -200
    frame[:40].to_csv("train.csv", index=False)
    for data in ("train.csv", frame[:40]):
        run = rt.run(
            data, "price ~ area", test=frame[40:], models=["ols"], cv=0, read={"missing": -200}
        )
        assert run.notes[0].startswith("6 of 60 rows were dropped")
        loaded = rt.load_model(run.leaderboard["model_uri"]["ols"])
        assert np.isnan(loaded.predict(frame)).tolist() == (frame["area"] == -200).tolist()


def test_test_file_is_parsed_with_training_schema(store):
    rows = "".join(f"{lot};{lot}.000;{lot}000,0\n" for lot in range(1, 9))
    Path("train.csv").write_text("lot;x;y\n" + rows)
    Path("test.csv").write_text("lot;x;y\nA;1.250;1.250\nB;2.500;2.510\n")
    run = rt.run("train.csv", "y ~ x", test="test.csv", models=["ols"], cv=0)
    assert_allclose(run.leaderboard["test_mae"]["ols"], 5)
    with pytest.raises(rt.DataError, match="'lot' has 'A' in row 2"):
        run.fit("more", rt.OLS("y ~ x + log(lot)"))


@pytest.mark.parametrize("zone", ["Asia/Seoul", "+05:30", "Europe/Berlin"])
def test_naive_time_is_interpreted_in_training_time_zone(zone):
    times = pd.Series(pd.date_range("2024-01-01", periods=200, freq="h", tz=zone))
    model = rt.OLS("y ~ t").fit(pd.DataFrame({"t": times, "y": range(200)}))
    timestamp = times[100]
    timestamps = [timestamp, timestamp.tz_localize(None), timestamp.tz_convert("UTC")]
    assert_allclose(
        model.predict({"t": f"{timestamp.tz_convert('+01:00'):%Y-%m-%d %H:%M}+1"}), [100]
    )
    for time_value in [*timestamps, *map(pd.Timestamp.isoformat, timestamps)]:
        assert_allclose(
            rt.load_model(save_to_directory(model, tempfile.mkdtemp(dir="."))).predict(
                {"t": time_value}
            ),
            [100],
        )


def test_time_with_ambiguous_offset_is_rejected():
    times = pd.Series(pd.date_range("2024-01-01", periods=9, freq="30D", tz="Europe/Berlin"))
    frame = pd.DataFrame({"x": times, "y": range(9)})
    with pytest.raises(rt.DataError, match="nonexistent or ambiguous in Europe/Berlin"):
        rt.OLS("y").fit(frame).predict({"x": "2024-10-27 02:30"})
    with pytest.raises(rt.DataError, match="no offset from UTC"):
        fit_on_csv(frame.to_csv(index=False)).predict({"x": "2024-05-01 12:00"})
    with pytest.raises(rt.DataError, match="training times had no time zone"):
        rt.OLS("y").fit(frame.assign(x=times.dt.tz_localize(None))).predict(frame)


def test_array_columns_follow_training_column_order(store):
    frame = make_house_data(60)[["area", "price", "rooms", "noise"]]
    run = rt.run(frame, "price ~ rooms + area", models=["ols"], cv=0)
    model = run.models["ols"]
    array = frame.drop(columns="price").to_numpy()
    loaded = rt.load_model(run.leaderboard["model_uri"]["ols"])
    pyfunc_model = mlflow.pyfunc.load_model(remove_input_schema(save_to_directory(model)))
    for predictor in (model, loaded, pyfunc_model):
        assert_allclose(predictor.predict(array), model.predict(frame))
        with pytest.raises((rt.DataError, MlflowException), match="'area', 'rooms', 'noise'"):
            predictor.predict(array[:, :2])


def test_level_altered_by_csv_parser_is_not_matched_to_another_level():
    levels = ["1.10", "1.1", "None", "Garage", "Garage", "7", None]
    frame = pd.DataFrame({"x": levels * 2, "y": [1, 2, 3, 4, 4, 5, 6] * 2})
    pyfunc_model = mlflow.pyfunc.load_model(
        save_to_directory(rt.OLS("y ~ factor(x)", impute=True).fit(frame))
    )

    def predict_as_server(text):
        return pyfunc_model.predict(pd.read_csv(io.StringIO(text)))

    assert_allclose(predict_as_server("x\n7\n"), [5])
    with pytest.raises(MlflowException, match=r"'x' has '1\.1'.*may be '1\.1', '1\.10'"):
        predict_as_server("x\n1.10\n")
    with pytest.raises(MlflowException, match=r"'x' has a missing value in row 1.*level 'None'"):
        predict_as_server("x\nGarage\nNone\n")
    assert_allclose(pyfunc_model.predict(pd.DataFrame({"x": ["1.10", "None", ""]})), [1, 3, 6])
    # The level "None" shows that this frame was not parsed from CSV.
    assert_allclose(pyfunc_model.predict(pd.DataFrame({"x": ["None", None]})), [3, 6])
    assert_allclose(pyfunc_model.predict([{"x": None}]), [6])


def test_unseen_level_does_not_match_numerically_equal_level():
    model = fit_on_csv("x,y\n1.1,1\n2b,2\n1.1,1\n2b,2\n", "y ~ factor(x)")
    assert_allclose(model.predict({"x": 1.1}), [1])
    with pytest.raises(rt.DataError, match=r"the level '1\.10' in row 2"):
        predict_from_csv(model, "x\n1.10\n")


def test_promotion_parses_data_with_training_schema(store):
    rng = np.random.default_rng(0)
    for path in ("train.csv", "new.csv"):
        plots = rng.integers(1000, 9000, 40)
        prices = 3 * plots + rng.integers(0, 3000, 40)
        rows = "".join(f"{x:,};{y:,}\n" for x, y in zip(plots, prices, strict=True))
        Path(path).write_text("x;y\n" + rows.replace(",", "."))
    run = rt.run("train.csv", "y ~ x", models=["ols"], cv=0, read={"decimal": ","})
    run.promote("m", "baseline", force=True)
    comparison = run.promote("m", "ols", data="new.csv", dry_run=True).comparison
    new_data = rt.read("new.csv", decimal=",")
    assert_allclose(
        comparison.challenger_rmse**2,
        np.mean((run.models["ols"].predict(new_data) - new_data["y"]) ** 2),
    )


def test_model_trained_on_compact_dates_as_numbers_receives_numbers(store, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "day": rng.integers(1, 29, 300)})
    frame["y"] = frame["x"] + frame["day"] + rng.normal(0, 0.1, 300)
    frame["day"] += 20240100
    path = tmp_path / "days.csv"
    frame.to_csv(path, index=False)
    champion = rt.run(frame, "y ~ day", models={"ols": rt.OLS()}, cv=3)
    model = champion.models["ols"]
    np.testing.assert_allclose(model.predict(rt.read(path)), model.predict(frame))

    champion.promote("days")
    challenger = rt.run(path, "y ~ x + day", models={"ols": rt.OLS()}, cv=3)
    comparison = rt.promote(challenger.run_id, "days").comparison
    assert comparison.champion_rmse == pytest.approx(champion.leaderboard.loc["ols", "test_rmse"])
    assert comparison.challenger_rmse == pytest.approx(
        challenger.leaderboard.loc["ols", "test_rmse"]
    )
