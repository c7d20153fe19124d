"""The fast path and chunked reading give the same result as the general path."""

import gzip
import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import assert_allclose, make_house_data

import regtrack as rt
from regtrack.cli.predict import predict_file
from regtrack.data.io import batches, delimited
from regtrack.scoring.columns import cells
from regtrack.scoring.schema import InputSchema

FRAME = make_house_data(400).assign(
    day=lambda frame: pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["rooms"], "D")
)
LINES = FRAME.to_csv(index=False).splitlines()
LATE_ROW = 350  # beyond the rows from which the layout and the column types are detected


def replace_cell(column, cell, row=LATE_ROW, lines=LINES):
    fields = lines[row].split(",")
    fields[FRAME.columns.get_loc(column)] = cell
    return [*lines[:row], ",".join(fields), *lines[row + 1 :]]


IRREGULAR_CELLS = [
    "",
    " 7 ",
    "NA",
    "nan",
    "inf",
    "1.000",
    "2.5",
    "0x1F",
    "$3",
    '"1,234"',
    "9007199254740993",
    "x",
]
FILES = {
    "clean": LINES,
    **{
        f"{name} is {cell}": replace_cell(name, cell)
        for name in ("area", "rooms", "town")
        for cell in IRREGULAR_CELLS
    },
    "two lines in a cell": replace_cell("town", '"Bu\nsan"'),
    "an inch mark, then cells of two lines": [
        *replace_cell("town", 'Bu"san', 2)[:9],
        *(line.replace("Seoul", '"Se\n' + "o" * 300 + 'ul"') for line in LINES[9:]),
    ],
    "an open quote": replace_cell("town", '"Busan'),
    "a long row": replace_cell("town", "Busan,Seoul"),
    "an invalid date": replace_cell("day", "2024-13-01"),
    "blank lines": [*LINES[:LATE_ROW], "", "", *LINES[LATE_ROW:], ""],
    "blank fields": [*LINES[:LATE_ROW], ",,,,,,", *LINES[LATE_ROW:]],
    "a comment": [*LINES[:LATE_ROW], "# checked by hand", *LINES[LATE_ROW:]],
    "a title and a total": ["Houses, 2024", "", *LINES, "1,2,3,Total,,4,"],
    "NA early in text, late in numbers": replace_cell("town", "NA", 3, replace_cell("area", "NA")),
    "Korean late": replace_cell("town", "부산"),
    "tabs": [line.replace(",", "\t") for line in LINES],
    "CRLF line endings": [f"{line}\r" for line in LINES],
}


# The files that the fast path must decline. It must parse all others.
GENERAL_PATH_FILES = {
    "two lines in a cell",
    "an inch mark, then cells of two lines",
    "an open quote",
    "a long row",
    "blank lines",
    "a comment",
}


def capture_result(function):
    """Return the result of `function` or its error message, and the warning messages."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            return function(), {str(warning.message) for warning in caught}
        except rt.DataError as error:
            return str(error), set()


@pytest.fixture
def fast_path_results(monkeypatch):
    """Record the result of each attempt at the fast path: the cells, or None if it declined."""
    results = []
    try_fast_parse = delimited.try_fast_parse

    def record_result(*args):
        results.append(try_fast_parse(*args))
        return results[-1]

    monkeypatch.setattr(delimited, "try_fast_parse", record_result)
    return results


@pytest.mark.parametrize("name", FILES)
def test_fast_path_matches_general_path(name, fast_path_results, monkeypatch):
    Path("houses.csv").write_bytes("\n".join(FILES[name]).encode())
    expected, expected_warnings = capture_result(lambda: rt.read("houses.csv"))
    assert not fast_path_results

    monkeypatch.setattr(delimited, "_MIN_FAST_PATH_BYTES", 0)
    monkeypatch.setattr(cells, "_MAX_UNFACTORIZED_CELLS", 50)
    actual, actual_warnings = capture_result(lambda: rt.read("houses.csv"))
    assert fast_path_results
    assert (fast_path_results[-1] is None) == (name in GENERAL_PATH_FILES)
    if name == "clean":
        # The columns price, area, rooms and noise are parsed directly as numbers.
        assert fast_path_results[-1].select_dtypes("float64").shape == (len(FRAME), 4)

    assert actual_warnings == expected_warnings
    if isinstance(expected, str):
        assert actual == expected
    else:
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
        assert InputSchema.from_frame(actual) == InputSchema.from_frame(expected)


@pytest.fixture(scope="module")
def score_file(create_store, tmp_path_factory):
    """Return a function that scores a file with a saved model, and returns the CSV output."""
    models = {"lm": rt.OLS(unseen="average")}
    directory = tmp_path_factory.mktemp("model") / "study"
    rt.run(FRAME, "price ~ .", models=models, cv=0, tracking_uri=create_store()).save(directory)
    model_path = str(directory / "models/0001/model")
    return lambda path: "".join(predict_file(model_path, Path(path), {}, ["town", "noise"], None))


@pytest.mark.parametrize("name", FILES)
def test_chunked_scoring_matches_unchunked(name, score_file, monkeypatch):
    Path("houses.csv.gz").write_bytes(gzip.compress("\n".join(FILES[name]).encode()))
    expected, expected_warnings = capture_result(lambda: score_file("houses.csv.gz"))
    monkeypatch.setattr(delimited, "_MIN_FAST_PATH_BYTES", 0)
    monkeypatch.setattr(batches, "_CHUNK_BYTES", len("\n".join(LINES[:LATE_ROW])) // 3 + 9)
    actual, actual_warnings = capture_result(lambda: score_file("houses.csv.gz"))
    assert actual_warnings == expected_warnings
    if expected.startswith("row,"):
        pd.testing.assert_frame_equal(
            pd.read_csv(io.StringIO(actual)), pd.read_csv(io.StringIO(expected))
        )
    else:
        assert actual == expected


@pytest.mark.parametrize("file_format", ["utf-16", "utf-8-sig", "parquet"])
def test_other_formats_are_scored_in_chunks(file_format, score_file, monkeypatch):
    frame = FRAME.assign(town=FRAME["town"].replace("Daegu", "=대구"))
    frame = pd.concat([frame] * 5, ignore_index=True)
    if file_format == "parquet":
        path = "houses.parquet"
        frame.to_parquet(path)
    else:
        path = "houses.csv"
        frame.to_csv(path, index=False, encoding=file_format)
    expected = pd.read_csv(io.StringIO(score_file(path)))
    monkeypatch.setattr(batches, "_CHUNK_BYTES", 9000)
    monkeypatch.setattr(batches, "_CHUNK_CELLS", 900)
    actual = pd.read_csv(io.StringIO(score_file(path)))
    numeric_columns = ["row", "noise", "prediction"]
    assert_allclose(actual[numeric_columns], expected[numeric_columns], rtol=1e-14)
    assert np.array_equal(actual["town"], expected["town"])
    assert "'=대구" in set(expected["town"])
