"""Seeded data sets of several shapes. The response is always `y`."""

import numpy as np
import pandas as pd

from .timing import ROOT


def load_boston():
    return pd.read_csv(ROOT / "examples/data/boston_train.csv").rename(columns={"medv": "y"})


def make_numeric_data(row_count, column_count, common_scale=0.0, seed=0):
    """Generate normal columns, of which half (at most 20) have a linear effect.

    `common_scale` is the standard deviation of a component that all columns share.
    """
    rng = np.random.default_rng(seed)
    values = np.empty((column_count + 1, row_count))
    common_component = common_scale * rng.normal(size=row_count)
    for column in values:  # one at a time, so that generation does not set the peak memory
        column[:] = rng.normal(size=row_count) + common_component
    informative_count = min(20, column_count // 2)
    coefficients = np.random.default_rng(1).normal(size=informative_count)
    values[-1] += coefficients @ values[:informative_count] - common_component
    names = [f"x{index}" for index in range(column_count)]
    return pd.DataFrame(values.T, columns=[*names, "y"], copy=False)


def _make_level_names(level_count):
    return np.array([f"level{code}" for code in range(level_count)])


def make_factor_data(row_count, factor_count=12, level_count=10):
    """Generate five numeric columns and `factor_count` factors, of which half have an effect."""
    rng = np.random.default_rng(2)
    frame = make_numeric_data(row_count, 5)
    for index in range(factor_count):
        codes = rng.integers(level_count, size=row_count)
        frame[f"g{index}"] = _make_level_names(level_count)[codes]
        effects = rng.normal(size=level_count)
        if index % 2:
            frame["y"] += effects[codes]
    return frame


def make_count_data(row_count):
    """Generate ten numeric columns, five factors of 100 levels in all, and counts of mean 0.6."""
    rng = np.random.default_rng(2)
    frame = make_numeric_data(row_count, 10)
    linear_predictor = -1 + 0.2 * frame["y"]  # includes noise, so the counts are overdispersed
    for index, level_count in enumerate((5, 10, 15, 30, 40)):
        codes = rng.integers(level_count, size=row_count)
        frame[f"g{index}"] = _make_level_names(level_count)[codes]
        linear_predictor += 0.3 * rng.normal(size=level_count)[codes]
    return frame.assign(y=rng.poisson(np.exp(linear_predictor)))


def make_smooth_data(row_count, column_count, family):
    """Generate uniform columns with sinusoidal effects on a Gaussian or Poisson response."""
    rng = np.random.default_rng(4)
    frame = pd.DataFrame(rng.random((row_count, column_count))).add_prefix("x")
    linear_predictor = sum(
        np.sin((1 + index) * frame[f"x{index}"]) * (index % 4) / 3 for index in range(column_count)
    )
    gaussian_response = linear_predictor + rng.normal(size=row_count)
    if family == "gaussian":
        return frame.assign(y=gaussian_response)
    return frame.assign(y=rng.poisson(np.exp(linear_predictor - 1)))


def to_arrays(frame):
    """Return the model matrix and the response, for peers that take no formula."""
    x = pd.get_dummies(frame.drop(columns="y"), drop_first=True).to_numpy(float)
    return x, frame["y"].to_numpy()


def make_high_cardinality_data(row_count, level_count):
    """Generate five numeric columns and one factor, a fifth of whose levels have an effect."""
    rng = np.random.default_rng(5)
    frame = make_numeric_data(row_count, 5)
    codes = rng.integers(level_count, size=row_count)
    effects = 2 * rng.normal(size=level_count) * (rng.random(level_count) < 0.2)
    return frame.assign(g=[f"level{code}" for code in codes], y=frame["y"] + effects[codes])


def make_nonlinear_data(row_count, column_count):
    """Add a sinusoid and an interaction, which trees can fit, to `make_numeric_data`."""
    frame = make_numeric_data(row_count, column_count)
    return frame.assign(y=frame["y"] + 2 * np.sin(2 * frame["x0"]) + frame["x1"] * frame["x2"])


def make_incomplete_data(row_count, missing_fraction):
    """Generate 22 numeric columns and 6 factors, each with `missing_fraction` missing values."""
    rng = np.random.default_rng(6)
    frame = make_nonlinear_data(row_count, 22)
    factor_data = make_factor_data(row_count, 6, 8)
    frame = frame.join(factor_data.filter(like="g")).assign(y=frame["y"] + factor_data["y"])
    masked_columns = {
        name: frame[name].mask(rng.random(row_count) < missing_fraction)
        for name in frame.columns.drop("y")
    }
    return frame.assign(**masked_columns)
