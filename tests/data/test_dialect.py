"""A file scored in chunks gives the result, or the error, that it gives unchunked."""

import io
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import regtrack as rt
from regtrack.cli import predict
from regtrack.data.io import batches, delimited, reader

ROW_COUNT = 120
# By column: formats that leave the dialect open, then formats that decide or contradict it.
FORMATS = {
    "kg": (
        ["{d}", "{d},{d}25", "{d}.{d}25", "{d}.5", "{d},5", "0", ""],
        [
            "{d},5",
            "{d}.5",
            "1.234,5",
            "1,234.5",
            "${d}",
            "€{d}",
            "{d}%",
            "NA",
            "-999",
            "x",
            "1 234",
        ],
    ),
    "km": (["{d}", "{d}.{d}25", "{d},{d}25", "{d}.25"], ["0,5", "0.5", "NA", "null", "(3)"]),
    "day": (
        ["2024-0{d}-11", "0{d}/11/2024", "0{d}/0{d}/2024", "{d} Jan 2024"],
        ["25/01/2024", "01/25/2024", "01/02/2024", "2024-01-25", "NA", "2024-01-25T10:00+02:00"],
    ),
    "town": (["Busan", "Seoul", "NA"], ["NA", "null", "Total", "Besançon", "부산"]),
}


@pytest.fixture(scope="module")
def scorers(tmp_path_factory):
    """Models trained on a frame, on a decimal-point file and on a decimal-comma file."""
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.uniform(0, 9, (60, 3)).round(2), columns=["kg", "km", "cost"])
    frame["day"] = pd.date_range("2024-01-01", periods=60)
    frame["town"] = generator.choice(["Busan", "Seoul"], 60)
    directory = tmp_path_factory.mktemp("training")
    frame.to_csv(directory / "point.csv", index=False)
    frame.to_csv(directory / "comma.csv", index=False, sep=";", decimal=",", date_format="%d/%m/%Y")
    frames = {name: rt.read(directory / f"{name}.csv") for name in ("point", "comma")}
    return {
        name: rt.OLS("cost ~ kg + km + day + town", unseen="average").fit(rows).scorer_
        for name, rows in (frames | {"frame": frame}).items()
    }


@pytest.fixture
def score_file(scorers, monkeypatch):
    """Return the predictions or the error message, and the warnings."""
    monkeypatch.setattr(predict, "load_scorer", lambda name, tracking_uri: scorers[name])

    def score(model, path, chunk_bytes=2**24, **options):
        monkeypatch.setattr(batches, "_CHUNK_BYTES", chunk_bytes)
        monkeypatch.setattr(batches, "_CHUNK_CELLS", chunk_bytes // 8)
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                text = "".join(predict.predict_file(model, Path(path), options, [], None))
            except rt.DataError as error:
                return str(error), set()
        predictions = pd.read_csv(io.StringIO(text), index_col="row")["prediction"]
        return predictions, {str(warning.message) for warning in caught}

    return score


def make_random_rows(generator):
    """Return text columns that each have one common format, and a few values in others."""
    columns = {}
    for name, (common_formats, rare_formats) in FORMATS.items():
        formats = np.full(ROW_COUNT, generator.choice(common_formats), dtype=object)
        if generator.random() < 0.2:
            formats[generator.integers(ROW_COUNT) :] = generator.choice(common_formats)
        for _ in range(generator.choice([0, 0, 1, 1, 2])):
            formats[generator.integers(ROW_COUNT)] = generator.choice(rare_formats)
        columns[name] = [text.format(d=generator.integers(1, 10)) for text in formats]
    return pd.DataFrame(columns)


def make_rows(**columns):
    defaults = {"kg": "2", "km": "3", "day": "2024-01-05", "town": "Seoul"}
    return pd.DataFrame(defaults | columns, index=range(ROW_COUNT))


def assert_same_result(actual, expected):
    assert type(actual[0]) is type(expected[0]), (actual[0], expected[0])
    if isinstance(expected[0], str):
        assert actual[0] == expected[0]
    else:
        pd.testing.assert_series_equal(actual[0], expected[0], rtol=1e-12)
    assert actual[1] == expected[1]


@pytest.mark.parametrize("seed", range(60))
def test_chunk_size_does_not_change_the_result(seed, score_file, monkeypatch):
    generator = np.random.default_rng(seed)
    rows = make_random_rows(generator)
    model = generator.choice(["frame", "point", "comma"])
    options = [{}, {}, {}, {"decimal": ","}, {"missing": "-999"}, {"date_format": "%m/%d/%Y"}]
    read_options = generator.choice(options)
    path = "rows.parquet" if generator.random() < 0.2 else "rows.csv"
    if path == "rows.parquet":
        rows.to_parquet(path)
    else:
        if generator.random() < 0.2:
            rows.loc[ROW_COUNT] = ["1,234.5", "", "", "Total"]
        text = rows.to_csv(index=False, sep=generator.choice([",", ";", "\t"]))
        encoding = generator.choice(["utf-8", "utf-8", "utf-16", "cp1252"])
        Path(path).write_text(text, encoding=encoding, errors="replace")
    expected = score_file(model, path, **read_options)
    monkeypatch.setattr(delimited, "_MIN_FAST_PATH_BYTES", generator.choice([0, 100_000]))
    chunk_bytes = int(generator.integers(400, 1200))
    assert_same_result(score_file(model, path, chunk_bytes, **read_options), expected)


@pytest.mark.parametrize("evidence_row", [0, 60, ROW_COUNT - 1])
@pytest.mark.parametrize(
    ("column", "ambiguous_text", "evidence_text", "value"),
    [
        ("kg", "3,346", "0,500", 3.346),
        ("kg", "3.346", "0,500", 3346),
        ("day", "01/02/2024", "25/02/2024", "2024-02-01"),
        ("day", "01/02/2024", "02/25/2024", "2024-01-02"),
    ],
)
def test_one_row_decides_the_dialect_of_every_chunk(
    column, ambiguous_text, evidence_text, value, evidence_row, score_file, scorers
):
    rows = make_rows(**{column: ambiguous_text})
    rows.loc[evidence_row, column] = evidence_text
    rows.to_csv("rows.tsv", sep="\t", index=False)
    predictions, _ = score_file("point", "rows.tsv", 500)
    expected = scorers["point"].predict(make_rows(**{column: value})[1:])
    assert_allclose(predictions.drop(evidence_row + 2), expected)


@pytest.mark.parametrize(
    "text",
    [
        '"kg","km","day","town"\n1,2,2024-01-05,NA\n{rows}1,2,2024-01-05,"NA"\n',
        '"kg","km","day","town"\n1,2,2024-01-05,"NA"\n{rows}NA,2,2024-01-05,"Seoul"\n',
        "kg,km,day,town\n1,2,2024-01-05,Total\n{rows}1,2,2024-01-05,Total\n",
        "kg,km,day,town\n{rows}1,2,2024-01-05,Total\n" + "# a closing comment\n" * 40,
    ],
    ids=["unquoted NA first", "quoted NA first", "total is a level", "comments after the total"],
)
def test_quoting_and_totals_are_inferred_across_chunks(text, score_file):
    Path("rows.csv").write_text(text.format(rows='1,2,2024-01-05,"Seoul"\n' * 40))
    expected = score_file("point", "rows.csv")
    for chunk_bytes in range(300, 500, 23):
        assert_same_result(score_file("point", "rows.csv", chunk_bytes), expected)


def test_row_names_are_detected_once(score_file):
    towns = ["Seoul" if row < 5 else "" for row in range(ROW_COUNT)]
    lines = [f'"{row}",1,2,2024-01-05,{town}' for row, town in enumerate(towns)]
    Path("rows.csv").write_text("\n".join(['"kg","km","day","town"', *lines]))
    predictions, _ = score_file("point", "rows.csv", 500)
    assert (len(predictions), predictions.count()) == (ROW_COUNT, 5)


@pytest.mark.parametrize("encoding", ["cp949", "cp1252", "utf-8"])
def test_encoding_is_inferred_from_late_rows(encoding, score_file, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_ENCODING_SAMPLE_BYTES", 1000)
    town = "Besançon près de Genève" if encoding == "cp1252" else "부산광역시 해운대구"
    rows = make_rows()
    rows.loc[100:, "town"] = town
    rows.to_csv("rows.csv", index=False, encoding=encoding)
    assert rt.read("rows.csv")["town"].iloc[-1] == town
    assert_same_result(score_file("point", "rows.csv", 500), score_file("point", "rows.csv"))


def test_decoding_error_gives_the_offset_in_the_file(score_file, monkeypatch):
    monkeypatch.setattr(batches, "_LAYOUT_CHARACTERS", 500)
    data = pd.concat([make_rows()] * 10).to_csv(index=False).encode()
    Path("rows.csv").write_bytes(data + b"1,2,2024-01-05,\xff\n")
    for chunk_bytes in (500, 2**24):
        message, _ = score_file("point", "rows.csv", chunk_bytes, encoding="utf-8")
        assert f"byte 0xff at offset {len(data) + 15:,}" in message


@pytest.mark.parametrize("model", ["frame", "point"])
@pytest.mark.parametrize("sep", [",", "\t"])
def test_plain_file_is_read_once(model, sep, score_file, monkeypatch):
    monkeypatch.delattr(predict, "collect_evidence")
    make_rows(kg=["1.25", "NA", "1.125"] * 40).to_csv("rows.csv", sep=sep, index=False)
    assert score_file(model, "rows.csv", 500)[0].count() == 80


def test_evidence_does_not_grow_with_the_file(score_file, monkeypatch):
    evidence_sizes = []
    add_evidence = predict.add_evidence

    def record_size(chunk, evidence):
        evidence_sizes.append(len(evidence.cells))
        return add_evidence(chunk, evidence)

    monkeypatch.setattr(predict, "add_evidence", record_size)
    rows = pd.concat([make_rows()] * 50).assign(kg=np.linspace(9, 0.5, 50 * ROW_COUNT))
    rows.to_csv("rows.tsv", sep="\t", decimal=",", float_format="%.3f", index=False)
    assert score_file("point", "rows.tsv", 30_000)[0].count() == len(rows)
    assert max(evidence_sizes) <= 5
