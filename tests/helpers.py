"""Data and helper functions that the tests share."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
ANSWERS = json.loads((ROOT / "tests/reference/answers.json").read_text())


def assert_allclose(actual, expected, rtol=1e-6, atol=1e-9, *, allow_all_nan=False, **options):
    """As NumPy's, but two results that are entirely NaN fail unless `allow_all_nan` is set."""
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, **options)
    is_nan = np.asarray(pd.isna(actual))
    assert allow_all_nan or not (is_nan.size and is_nan.all()), "both results are entirely NaN"


def load_dataset(name, part="train"):
    """A data set as R's script reads it."""
    if name not in ("boston", "cars"):
        path = ROOT / f"tests/reference/data/{name}.csv"
        return pd.read_csv(path, keep_default_na=False, na_values=["NA"])
    frame = pd.read_csv(EXAMPLES / f"data/{name}_{part}.csv")
    return frame.astype({"chas": "category"}) if name == "boston" else frame


def to_float_array(values):
    return np.array(values, dtype=float)


def make_house_data(rows=200, seed=0):
    """Synthetic data: a linear response, with a factor and a logical."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": random.uniform(40, 160, rows).round(2),
            "rooms": random.integers(1, 7, rows),
            "noise": random.normal(size=rows).round(4),
            "town": random.choice(["Busan", "Daegu", "Seoul"], rows),
            "garden": random.random(rows) < 0.4,
        }
    )
    premium = frame["town"].map({"Busan": 0, "Daegu": -15, "Seoul": 40})
    price = 100 + 1.5 * frame["area"] + 6 * frame["rooms"] + premium + 12 * frame["garden"]
    return frame.assign(price=(price + random.normal(0, 12, rows)).round(2))


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_python(code, *arguments, **options):
    """Start a script in a process of its own."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, **pipes, **options)


def make_hourly_data(days=120, start=0, seed=0):
    """Synthetic hourly data, with weekly and annual seasonality and a trend."""
    random, hours = np.random.default_rng([seed, start]), np.arange(24 * start, 24 * (start + days))
    when = pd.Timestamp("2025-01-01") + pd.to_timedelta(hours, "h")
    frame = pd.DataFrame(
        {
            "when": when,
            "counter": hours,
            "month": when.month_name(),
            "weekday": when.day_name(),
            "warmth": (10 - 8 * np.cos(hours / 1400) + random.normal(0, 2, len(hours))).round(1),
            "price": random.normal(5, 1, len(hours)).round(2),
        }
    )
    mean = (
        200 + hours / 100 + 3 * frame["warmth"] - 12 * frame["price"] + 9 * (when.day_of_week > 4)
    )
    return frame.assign(demand=random.normal(mean, 10).round(1))


def remove_input_schema(model_uri):
    """Apply the documented step that lets a served model take unnamed arrays."""
    from mlflow.models import Model, set_signature

    signature = Model.load(model_uri).signature
    signature.inputs = None
    set_signature(str(model_uri), signature)
    return model_uri
