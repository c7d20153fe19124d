"""The store holds no training value of a predictor, except those that docs/privacy.md lists."""

import io
import pickle
import pickletools
import re
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import regtrack as rt
from regtrack.scoring.formula.calls import bind_call
from regtrack.scoring.rounding import is_rare, round_knots, round_to_grid

pytestmark = pytest.mark.filterwarnings("ignore::regtrack.RegtrackWarning")
ALL_MODELS = [
    "ols", "glm", "stepwise", "ridge", "lasso", "elasticnet", "gam", "tree", "forest", "boost",
    "blend",
]  # fmt: skip
NUMBER_PATTERN = re.compile(r"(?<![\w.])\d+(?:\.\d+)?(?:e[-+]?\d+)?(?!\w)")
TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d")


def make_staff_data(row_count):
    """Return data whose values have enough digits that no statistic coincides with one."""
    generator = np.random.default_rng(0)
    seconds = generator.integers(0, 10**8, row_count)
    frame = pd.DataFrame(
        {
            "salary": generator.lognormal(11, 0.6, row_count).round(4),
            "assets": generator.lognormal(22, 1, row_count).astype(int),
            "bonus": generator.lognormal(8, 1, row_count).round(5),
            "hired": pd.Timestamp("2015-01-01") + pd.to_timedelta(seconds, "s"),
            "team": generator.choice(["a", "b", "c"], row_count),
            # Pairs of rows share a value, which is still too few.
            "rent": generator.uniform(500, 3000, row_count).round(6)[np.arange(row_count) // 2],
            "fine": np.where(
                np.arange(row_count) % 97 == 5, generator.uniform(50, 900, row_count), 0
            ),
        }
    )
    signal = 3 * np.log(frame["salary"]) + np.sin(frame["bonus"] / 2000) + seconds / 5e7
    signal += np.log(frame["assets"]) + frame["rent"] / 1000 + frame["fine"] / 100
    frame["spend"] = signal + generator.normal(0, 0.5, row_count)
    frame.loc[::7, "bonus"] = np.nan
    frame.loc[frame.index % 20 < 2, "rent"] = np.nan
    return frame


def convert_to_days(timestamps):
    return ((pd.DatetimeIndex(timestamps) - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()


def extract_numbers(name, content):
    """Yield arrays of the numbers in a file's `content`. A timestamp is a number of days."""
    if name.endswith((".npz", ".zip")):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield from extract_numbers(member, archive.read(member))
    elif name.endswith(".npy"):
        array = np.load(io.BytesIO(content))
        if array.dtype.kind == "f":
            yield array.ravel()
        elif array.dtype.kind == "U":
            yield from extract_numbers("text", str(array.tolist()).encode())
    elif name.endswith(".pkl"):
        for _, argument, _ in pickletools.genops(content):
            if isinstance(argument, bytes | bytearray):
                yield np.frombuffer(argument, count=len(argument) // 8)
            elif argument is not None:
                yield from extract_numbers("text", str(argument).encode())
    elif not name.endswith(".png"):
        text = content.decode().replace("\\n", "\n")
        yield np.array(NUMBER_PATTERN.findall(text), dtype=float)
        yield convert_to_days([time.replace("T", " ") for time in TIMESTAMP_PATTERN.findall(text)])


def read_store():
    """Yield the name and content of each artifact, and of each table in the database."""
    for path in Path("mlartifacts").rglob("*"):
        if path.is_file():
            yield path.as_posix(), path.read_bytes()
    with closing(sqlite3.connect("mlflow.db")) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
            yield table, str(database.execute(f'SELECT * FROM "{table}"').fetchall()).encode()


def find_disclosed_values(frame, files):
    """Map a file's name and a column to the values in that file that under three rows share."""
    rare_values = {}
    for column in frame.columns.drop(["spend", "team"]):
        counts = frame[column].value_counts()
        values = counts.index[counts < 3]
        rare_values[column] = convert_to_days(values) if column == "hired" else values.to_numpy()
    disclosed = {}
    for name, content in files:
        numbers = np.sort(np.concatenate([[], *extract_numbers(name, content)]))
        for column, values in rare_values.items():
            start = numbers.searchsorted(values * (1 - 1e-12))
            stop = numbers.searchsorted(values * (1 + 1e-12), "right")
            is_stored = stop > start
            if is_stored.any():
                disclosed.setdefault((Path(name).name, column), set()).update(values[is_stored])
    return disclosed


@pytest.mark.parametrize(
    ("formula", "row_count", "options"),
    [
        ("spend", 300, {}),
        ("spend", 30, {}),
        ("spend ~ log(salary) + poly(assets, 2) + bonus * team + hired + rent + fine", 200, {}),
        ("spend ~ scale(salary) + bonus + rent + factor(month(hired))", 200, {"impute": True}),
    ],
)
def test_a_study_stores_no_rare_predictor_value(store, formula, row_count, options):
    frame = make_staff_data(row_count)
    run = rt.run(frame, formula, models=ALL_MODELS, cv=2, n_jobs=1, **options)
    assert not run.failed
    pickles = [(f"{name}.pkl", pickle.dumps(model)) for name, model in run.models.items()]
    assert find_disclosed_values(frame, [*read_store(), *pickles]) == {}


def test_a_column_with_one_or_two_values_discloses_neither(store):
    frame = make_staff_data(200)[["spend", "team", "salary"]]
    frame = frame.assign(grant=pd.Series({4: 4321.987}), loan=pd.Series({9: 321.987, 15: 771.123}))
    frame.loc[4, "spend"] += 20
    run = rt.run(frame, "spend", models=["ols", "gam", "boost"], cv=2, test_size=0, n_jobs=1)
    assert run.models["ols"].coefficients_["estimate"]["is.na(grant)TRUE"] < -10
    assert find_disclosed_values(frame, read_store()) == {}


def test_explicit_smooths_store_exact_knots_and_nothing_else(store):
    frame = make_staff_data(200)
    formula = "spend ~ s(salary) + ns(assets, 3)"
    run = rt.run(frame, formula, models=["gam"], cv=2, test_size=0, n_jobs=1)
    pickles = [("gam.pkl", pickle.dumps(run.models["gam"]))]
    disclosed = find_disclosed_values(frame, [*read_store(), *pickles])
    assert set(disclosed) == {
        (name, column) for name in ("model.json", "gam.pkl") for column in ("salary", "assets")
    }
    assert disclosed["model.json", "assets"] == {frame["assets"].min(), frame["assets"].max()}
    smooth, _ = bind_call(run.models["gam"].scorer_.design.variables["s(salary)"].expr)
    assert smooth.fitted_knots[0][::9] == (frame["salary"].min(), frame["salary"].max())


def test_forest_thresholds_do_not_determine_the_training_values():
    """Both neighbours could be solved for from exact midpoints, so another pair must fit too."""
    thresholds = []
    for low, high in [(41_234.56, 97_865.43), (40_987.12, 98_654.32)]:
        frame = pd.DataFrame({"x": [low] * 10 + [high] * 10, "y": [0.0] * 10 + [1.0] * 10})
        trees = rt.Forest("y ~ x", 5).fit(frame).scorer_.predictor
        thresholds.append(np.unique(trees.threshold[np.isfinite(trees.threshold)]))
    assert_array_equal(*thresholds)
    assert_allclose(thresholds[0], [70_000])


def test_a_tree_threshold_discloses_only_the_midpoint():
    thresholds = []
    for low, high in [(30_000.0, 70_000.0), (20_000.0, 80_000.0)]:
        frame = pd.DataFrame({"x": [low] * 10 + [high] * 10, "y": [0.0] * 10 + [1.0] * 10})
        model = rt.Tree("y ~ x", cv=0).fit(frame)
        thresholds.append(model.scorer_.predictor.threshold[0])
        assert_allclose(model.predict(pd.DataFrame({"x": [49_999.99, 50_000]})), [0, 1])
    assert thresholds[0] == thresholds[1]


def test_knots_are_rounded_unless_three_rows_share_them():
    values = np.array([11_234.5, 19_876.5, 25_111.5, *[52_345.5] * 3, 91_234.5, 150_000, 453_211.5])
    knots = round_knots(values[[0, 3, 6, 8]], values)
    assert_array_equal(knots, [12_000, 52_345.5, 91_000, 450_000])


def test_a_rare_value_on_the_grid_moves_to_a_free_grid_point():
    values = np.array([1000.0, 2000, 5000])
    assert_array_equal(round_to_grid(values, values, 1000, [-1, 0, 1]), [0, 3000, 6000])


@given(
    st.lists(st.integers(-300, 300), min_size=2, max_size=60).filter(lambda x: len(set(x)) > 1),
    st.sampled_from([1e-9, 0.01, 1, 1000, 1e12]),
    st.integers(1, 5),
)
def test_rounded_knots_are_ordered_in_range_and_never_rare(integers, scale, stride):
    values = np.sort(integers) * float(scale)
    exact_knots = np.unique(np.append(values[::stride], values[-1]))
    knots = round_knots(exact_knots, values)
    assert (np.diff(knots) > 0).all()
    assert values[0] <= knots[0] < knots[-1] <= values[-1]
    assert not is_rare(knots, values).any()
