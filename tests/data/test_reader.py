"""Each file dialect parses to the clean frame, or raises an error that names the cause."""

import gzip
import zipfile

import pandas as pd
import pyarrow.parquet
import pytest
from helpers import assert_allclose, make_house_data

import regtrack as rt

CLEAN = make_house_data(60).assign(
    price=lambda frame: frame["price"] * 100 - 30_000.5,
    town=lambda frame: frame["town"].map({"Busan": "부산", "Daegu": "대구", "Seoul": "서울"}),
)
CLEAN.loc[4, "area"] = None
TEXT = CLEAN.to_csv(index=False)
LINES = TEXT.splitlines()


def to_csv_text(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


def format_prices(formatter, **options):
    return to_csv_text(CLEAN.assign(price=CLEAN["price"].map(formatter)), **options)


def format_european(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


DIALECTS = {
    "semicolons and decimal commas": to_csv_text(sep=";", decimal=","),
    "tabs": to_csv_text(sep="\t"),
    "byte-order mark": "\ufeff" + TEXT,
    "utf-16": to_csv_text(sep="\t").encode("utf-16"),
    "korean windows": TEXT.encode("cp949"),
    "crlf": TEXT.replace("\n", "\r\n"),
    "old mac": TEXT.replace("\n", "\r"),
    "titles": "Sales, by town\nExported:,2024-05-01\n\n" + TEXT,
    "padded title": "Sales,,,,,\n,,,,,\n" + TEXT,
    "sep line": "sep=;\n" + to_csv_text(sep=";"),
    "blank rows": "\n".join([*LINES[:9], "", ",,,,,", "  ", *LINES[9:], "", ""]),
    "padding": TEXT.replace(",", " , "),
    "space before quotes": to_csv_text(quoting=1).replace('","', '", "'),
    "trailing separators": TEXT.replace("\n", ",\n"),
    "thousands commas": format_prices("{:,.2f}".format),
    "thousands points": format_prices(format_european, sep=";", decimal=","),
    "thousands spaces": format_prices(
        lambda value: format_european(value).replace(".", "\u00a0"), sep=";", decimal=","
    ),
    "accountants' negatives": format_prices(
        lambda value: f"({-value:.2f})" if value < 0 else f"{value:.2f}"
    ),
    "typographic minus": TEXT.replace("-", "\u2212"),
    "dollars": format_prices(lambda value: f"-${-value:,.2f}" if value < 0 else f"${value:,.2f}"),
    "accountants' pounds": format_prices(
        lambda value: f"(£{-value:,.2f})" if value < 0 else f"£ {value:,.2f}"
    ),
    "euros": format_prices(lambda value: format_european(value) + "\u00a0€", sep=";", decimal=","),
    "percents": format_prices(lambda value: f"{100 * value:.0f}%"),
    "comments": "# made by hand, in May\n" + "\n".join([*LINES[:9], "# half way", *LINES[9:]]),
    "single spaces": to_csv_text(sep=" ", na_rep="NA"),
    "aligned by spaces": CLEAN.to_string(index=False, float_format="{:.6f}".format),
    "spaces and decimal commas": to_csv_text(sep=" ", na_rep="NA", decimal=","),
    "total row": TEXT + "Total,1,2,,,3\n",
    **{
        f"missing as {token}": to_csv_text(na_rep=token)
        for token in ("NA", "n/a", "NaN", "NULL", "-", "#N/A", "?")
    },
}


def assert_clean(frame):
    pd.testing.assert_frame_equal(frame.reset_index(drop=True), CLEAN, check_dtype=False)
    assert frame["price"].dtype.kind == frame["area"].dtype.kind == "f"


def write_file(tmp_path, content, name="data.csv"):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_parses_to_the_clean_frame(tmp_path, dialect):
    assert_clean(rt.read(write_file(tmp_path, DIALECTS[dialect])))


def test_western_windows_encoding(tmp_path):
    frame = rt.read(
        write_file(tmp_path, "Größe;Stadt;Preis €\n1,5;Zürich;3\n2;Genève;4\n".encode("cp1252"))
    )
    assert frame.to_dict("list") == {
        "Größe": [1.5, 2],
        "Stadt": ["Zürich", "Genève"],
        "Preis €": [3, 4],
    }


def test_binary_and_compressed_formats_are_read(tmp_path):
    CLEAN.to_parquet("a.parquet")
    CLEAN.to_json("a.jsonl.xz", orient="records", lines=True)
    CLEAN.to_csv("a.TSV.bz2", sep="\t", index=False)
    write_file(tmp_path, gzip.compress(TEXT.encode("cp949")), "a.csv.gz")
    with pd.ExcelWriter("a.xlsx") as workbook:
        pd.DataFrame({"Notes": ["Prices in won"]}).to_excel(
            workbook, sheet_name="Read me", index=False
        )
        CLEAN.astype({"rooms": str}).to_excel(
            workbook, sheet_name="Data", index=False, startrow=2, startcol=1
        )
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.xlsx")
    for path in tmp_path.iterdir():
        assert_clean(rt.read(path))


def test_a_messy_file_gives_the_same_leaderboard(tmp_path, store):
    messy = "Sales\n\n" + CLEAN.to_csv(sep=";", decimal=",", na_rep="n/a")
    messy_path = write_file(tmp_path, messy.encode("cp949"), "messy.csv")
    expected = rt.run(write_file(tmp_path, TEXT), "price ~ .", models=["ols"])
    actual = rt.run(messy_path, "price ~ .", models=["ols"])
    pd.testing.assert_frame_equal(
        actual.leaderboard.iloc[:, :12], expected.leaderboard.iloc[:, :12]
    )
    assert actual.notes[0].startswith("1 of 60 rows were dropped for missing values (in 'area')")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("y,x\n", "no rows"),
        ("1,2\n3,4\n", "Add a header"),
        ("y,x,x\n1,2,3\n", "More than one column is named 'x'"),
        ("y,x\n1,2\n3,4\n5,6\n7,8\n3,4,5\n", "row 6 has 3 fields"),
        ("y,x\n1,2\n\n3,about 4\n5,6\n", "'x' has 'about 4' in row 4"),
        ("y,x\n$,m\n1,2\n3,4\n5,6\n", r"'y' has '\$' in row 2, but its other values"),
        ("y,x\nkg,m\n1,2\n3,4\n5,6\n", "'y' has 'kg' in row 2"),
        ("y,x\n1,2\n3,#DIV/0!\n5,6\n", "'#DIV/0!' in row 3"),
        ("y,x\n1 kg,2\n3 kg,4\n5 kg,7\n", "'1 kg' in row 2: numbers with a unit"),
        ("y,x\n1,$2\n3,€4\n5,$7\n", "'€4' in row 3, but not all its numbers have that unit"),
        ("y,x\n1,2%\n3,4\n5,7%\n", "'2%' in row 2, but not all its numbers have that unit"),
        ('y,x,z\n1,"1,5",1.250\n3,"2,5",2.500\n', "'1.250' in row 2.*Set decimal"),
        ('g,y\n"a,$1\n\nb,NA\nc",3\nd,4\n', "row 2 opens a quote"),
        ("y,g\n1,a\n2,#REF!\n3,a\n4,b\n", "'g' has the error '#REF!' in row 3"),
        ("1990,a\n1991,b\n1995,c\n", "Add a header"),
        ("id,y,x\n#1,1,0\n#2,2\n#3,2,0\n", "row 3 has 2 fields"),
        ("y;x\n1;1,234\n2;5,678\n4;2,500\n", "'1,234' in row 2.*Set decimal"),
        ("y;x\n1;1,5\n2;5.25\n4;2,5\n", "'x' has '1,5' in row 2"),
        ("y,x\n1,01/02/2024\n2,03/02/2024\n4,05/04/2024\n", "date_format"),
        (b"PK\x03\x04\x00\x00\xff\xfe\x00\x01" * 50, "data.csv"),
    ],
    ids=range(21),
)
@pytest.mark.parametrize("formula", ["y", "y ~ ."])
def test_data_errors_are_reported_before_any_run(tmp_path, content, message, formula):
    with pytest.raises(rt.DataError, match=message):
        rt.run(write_file(tmp_path, content), formula)
    assert not (tmp_path / "mlflow.db").exists()


def test_options_resolve_ambiguous_files(tmp_path):
    path = write_file(tmp_path, "x;day\n1,234;01/02/2024\n5,678;03/02/2024\n")
    assert list(rt.read(path, decimal=",")["x"]) == [1.234, 5.678]
    assert list(rt.read(path, decimal=".")["x"]) == [1234, 5678]
    assert list(rt.read(path, date_format="%d/%m/%Y")["day"].dt.day) == [1, 3]
    assert list(
        rt.read(write_file(tmp_path, "x,y\n-999,1\n2,3\n"), missing="-999")["x"].isna()
    ) == [
        True,
        False,
    ]
    with pytest.raises(rt.SettingError, match="Did you mean 'decimal'"):
        rt.read(path, decimals=",")
    with pd.ExcelWriter("two.xlsx") as workbook:
        for name in ("2023", "2024"):
            CLEAN.to_excel(workbook, sheet_name=name, index=False)
    with pytest.raises(rt.DataError, match="Set sheet"):
        rt.read("two.xlsx")
    assert_clean(rt.read("two.xlsx", sheet="2024"))


@pytest.mark.parametrize(
    ("content", "options", "levels", "expected_warning"),
    [
        ("y,g\n1,NA\n2,EU\n", {}, ["NA", "EU"], "read as a level"),
        ("y,g\n1,NA\nNA,EU\n", {}, ["<missing>", "EU"], "read as missing"),
        ('"y","g"\n1,NA\n2,"EU"\n', {}, ["<missing>", "EU"], "read as missing"),
        ('"y","g"\n1,"NA"\nNA,"EU"\n', {}, ["NA", "EU"], "read as a level"),
        ("y,g\n1,NA\nNA,EU\n", {"missing": ""}, ["NA", "EU"], None),
        ("y,g\n1,None\nNone,Some\n", {}, ["None", "Some"], None),
    ],
    ids=range(6),
)
def test_level_that_equals_a_missing_token(
    tmp_path, recwarn, content, options, levels, expected_warning
):
    assert (
        list(rt.read(write_file(tmp_path, content), **options)["g"].fillna("<missing>")) == levels
    )
    if expected_warning is None:
        assert not recwarn.list
    else:
        [warning] = recwarn
        assert expected_warning in str(warning.message)


def test_r_write_table_output_with_row_names(tmp_path):
    text = '"y" "x" "car"\n"a" 1.5 NA "Fiat 128"\n"b" 2  3.\t"say ""hi"""\n'
    for options in ({}, {"sep": " "}, {"sep": r"\s+"}):
        frame = rt.read(write_file(tmp_path, text, "cars.txt"), **options)
        assert frame.fillna(0).to_dict("list") == {
            "Unnamed: 0": ["a", "b"],
            "y": [1.5, 2],
            "x": [0, 3],
            "car": ["Fiat 128", 'say "hi"'],
        }


@pytest.mark.parametrize("sep", "\t;|")
@pytest.mark.parametrize("row_count", [3, 150])
def test_commas_and_spaces_inside_text_are_not_delimiters(tmp_path, sep, row_count):
    text = "x y address\n".replace(" ", sep) + f"1.5{sep}2{sep}Lyon, ARA, FR\n" * row_count
    frame = rt.read(write_file(tmp_path, text))
    assert frame.iloc[-1].to_dict() == {"x": 1.5, "y": 2, "address": "Lyon, ARA, FR"}


@pytest.mark.parametrize(
    "notes",
    [{200: '"big'}, {200: '"big', 300: '"small'}, {200: '"big', 203: '5"'}, {998: '"big'}],
    ids=["once", "twice", "closed by an inch", "near the end"],
)
@pytest.mark.parametrize("layout", ["{i},{i},{note}", "{i},{note},{i}"])
def test_unclosed_quote_error_names_the_row(tmp_path, notes, layout):
    notes = {5: '"two\n\nlines, really"', **notes}
    rows = [layout.format(i=i, note=notes.get(i, "ok")) for i in range(1000)]
    with pytest.raises(rt.DataError, match=f"row {sorted(notes)[1] + 2} opens a quote"):
        rt.read(write_file(tmp_path, "a,b,c\n" + "\n".join(rows)))


def test_cell_may_contain_line_breaks_and_quotes(tmp_path):
    notes = ["12 High St\n\nLondon, UK", 'a 5" pipe', "1 Low Rd\nLeeds, UK"]
    frame = pd.DataFrame({"y": [1, 2, 3], "note": notes})
    text = to_csv_text(frame).replace('"a 5"" pipe"', 'a 5" pipe')
    assert rt.read(write_file(tmp_path, text))["note"].to_dict() == dict(enumerate(notes, 2))


@pytest.mark.parametrize(
    ("text", "last_row"),
    [
        ('"x" "g"\n"1" 1 "a"\n"2" 2 "b, c"\n"3" 3 "b, \\"c"\n', {"x": 3, "g": 'b, "c'}),
        ('"g" "h"\n"a" "b"\n"c d" "e"\n', {"g": "c d", "h": "e"}),
        ('"floor\narea",y,"price\n(EUR)"\n1,2,3\n', {"floor\narea": 1, "price\n(EUR)": 3}),
        ("Date of sale,1stFlrSF\n31 Jan 2024,2\n1 Feb 2024,3\n", {"1stFlrSF": 3}),
        ("Country Name,2020,2021\nRegion 1,2,3\nRegion 2,4,5\n", {"Country Name": "Region 2"}),
        ("name\nRoute 66\nRoute 12\n", {"name": "Route 12"}),
        ("sale date\n31 Jan 2024\n1 Feb 2024\n", {"sale date": pd.Timestamp("2024-02-01")}),
    ],
    ids=range(7),
)
def test_the_separator_and_the_header_are_found(tmp_path, text, last_row):
    frame = rt.read(write_file(tmp_path, text))
    assert frame.iloc[-1][list(last_row)].to_dict() == last_row
    assert frame.index[0] == 2


def test_years_may_name_columns(tmp_path):
    frame = rt.read(write_file(tmp_path, "Region,2001,2002,2003\nNorth,1,2,3\nSouth,4,5,6\n"))
    assert frame["2002"].tolist() == [2, 5]
    pd.DataFrame({"Region": ["North"], 2001: [1], 2002: [2]}).to_excel("a.xlsx", index=False)
    assert list(rt.read("a.xlsx")) == ["Region", "2001", "2002"]


@pytest.mark.parametrize(
    "date_format", ["%Y%m%d", "%Y%m%dT%H%M%S", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d-%b-%Y"]
)
def test_date_format_is_inferred(tmp_path, date_format):
    days = pd.Series(pd.to_datetime(["2031-03-01", None, "2031-03-25", "2032-12-31"]))
    text = to_csv_text(pd.DataFrame({"day": days.dt.strftime(date_format), "y": range(4)}))
    assert rt.read(write_file(tmp_path, text))["day"].tolist() == days.tolist()


def test_numbers_that_are_not_all_dates_stay_numbers(tmp_path):
    for numbers in ([20310301, 20310325, 20310399], [20310301, 20310301, 20310302]):
        text = to_csv_text(pd.DataFrame({"n": numbers, "y": range(3)}))
        assert rt.read(write_file(tmp_path, text))["n"].tolist() == numbers


@pytest.mark.parametrize("code", ["-999", "-999.0", -999])
def test_missing_code_matches_by_numeric_value(tmp_path, code):
    frame = pd.DataFrame({"x": [-999, 1.5, -999.5], "g": ["-999.00", "a", "b"], "y": [1, 2, 3]})
    frame.to_csv("points.csv", index=False)
    frame.to_csv("commas.csv", index=False, sep=";", decimal=",")
    frame.to_excel("a.xlsx", index=False)
    frame.to_parquet("a.parquet")
    for path in tmp_path.iterdir():
        parsed = rt.read(path, missing=[code])
        assert parsed["x"].fillna(0).tolist() == [0, 1.5, -999.5]
        assert parsed["g"].isna().tolist() == [True, False, False]


def test_missing_code_matches_no_other_value(tmp_path):
    path = write_file(tmp_path, "share,code\n-999%,099\n-100%,99\n-1,1\n")
    parsed = rt.read(path, missing=["-999", "-1", "99"], text="code")
    assert parsed.fillna({"share": 0, "code": "<missing>"}).to_dict("list") == {
        "share": [0, -1, 0],
        "code": ["099", "<missing>", "1"],
    }
    pd.DataFrame({"x": [-999.9, 1]}, dtype="float32").to_parquet("a.parquet")
    assert rt.read("a.parquet", missing="-999.9")["x"].isna().tolist() == [True, False]


def test_parquet_long_codes_stay_exact_with_missing_values():
    codes = [9_100_000_000_000_001, None, 9_100_000_000_000_000]
    pyarrow.parquet.write_table(pyarrow.table({"c": codes, "y": [1, 2, 5]}), "a.parquet")
    frame = rt.read("a.parquet")
    assert_allclose(rt.OLS("y ~ factor(c)").fit(frame).predict(frame), [1, float("nan"), 5])


def test_zip_with_several_tables_requires_sheet(tmp_path):
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in ("README.txt", "__MACOSX/._train.csv", "data/", "data/train.csv"):
            archive.writestr(name, TEXT if name == "data/train.csv" else "")
    assert_clean(rt.read("a.zip"))
    with zipfile.ZipFile("a.zip", "a") as archive:
        archive.writestr("test.csv", "x,y\n1,2\n")
    with pytest.raises(rt.DataError, match=r"'data/train\.csv', 'test\.csv'.*sheet"):
        rt.read("a.zip")
    assert_clean(rt.read("a.zip", sheet="data/train.csv"))


def test_workbook_error_cells_are_read_as_in_csv():
    frame = make_house_data(20).astype({"area": object, "rooms": object})
    frame.loc[3, ["area", "rooms"]] = "#DIV/0!", "#N/A"
    frame.to_excel("a.xlsx", index=False)  # which stores these as errors
    assert rt.read("a.xlsx")["rooms"].isna().sum() == 1
    with pytest.raises(rt.DataError, match="'area' has '#DIV/0!' in row 5"):
        rt.OLS("price").fit(rt.read("a.xlsx"))


@pytest.mark.parametrize(
    ("levels", "encoding"),
    [("남여", "cp949"), (["東京", "大阪"], "shift_jis"), (["Москва", "Киев"], "cp1251")],
)
def test_uncertain_encoding_is_rejected(tmp_path, levels, encoding):
    frame = pd.DataFrame({"x": range(60), "g": list(levels) * 30})
    path = write_file(tmp_path, to_csv_text(frame).encode(encoding))
    with pytest.raises(rt.DataError, match=r"[sS]et encoding"):
        rt.read(path)
    assert rt.read(path, encoding=encoding)["g"].tolist() == frame["g"].tolist()


def test_missing_token_gives_one_warning_for_all_columns(tmp_path):
    with pytest.warns(rt.RegtrackWarning, match="columns 'a', 'b', 'c', 'NA' is read") as caught:
        rt.read(write_file(tmp_path, "y,a,b,c\nNA,NA,NA,NA\n1,p,q,r\n"))
    assert len(caught) == 1


def test_file_over_the_memory_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("REGTRACK_MEMORY_GB", "0.02")
    content = b"y,x\n" + b"1,2\n" * 2_000_000
    for path in (
        write_file(tmp_path, content),
        write_file(tmp_path, gzip.compress(content), "data.csv.gz"),
    ):
        with pytest.raises(rt.LimitError, match=r"the limit is 0\.02 GB"):
            rt.read(path)


def test_url_error_omits_the_password():
    with pytest.raises(rt.DataError, match="not URLs") as caught:
        rt.read("http://me:hunter2@127.0.0.1/data.csv")
    assert "hunter2" not in str(caught.value)


def test_checks_report_spreadsheet_row_numbers(store):
    frame = make_house_data(60)
    frame.loc[10, ["area", "price"]] = 900, 0
    frame.to_csv("a.csv", index=False)
    run = rt.run("a.csv", "price", models=["ols"], test_size=0, cv=0)
    [message] = [check.message for check in run.checks if check.code == "influential_rows"]
    assert message.endswith("in row 12.")
    assert rt.read("a.csv").index.name is None


@pytest.mark.parametrize(
    ("name", "hint"), [("Date.csv", " Did you mean 'data.csv'?"), ("quarterly.xlsx", "")]
)
def test_missing_file_error_suggests_only_a_similar_name(tmp_path, name, hint):
    write_file(tmp_path, TEXT)
    with pytest.raises(rt.DataError) as caught:
        rt.read(name)
    assert str(caught.value) == f"There is no file {name}.{hint}"
