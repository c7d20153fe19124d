"""The false alarm rate and the power of `monitor`, on seeded batches of 50 columns."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import regtrack as rt
from regtrack.monitoring.api import check_health

# Studies per scenario. Several are needed, since all batches share a study's sampling error.
STUDY_COUNT = 10
BATCH_COUNTS = {30: 40, 300: 20, 1000: 20, 10_000: 3, 100_000: 1}  # per study, by batch size
FAULTY_BATCH_ROWS = 1000


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """A model and the process that generates its data."""

    model_name: str
    process: str = "normal"  # or "heavy_tails", "counts", "groups" or "time"
    row_count: int = 5000
    study_options: dict = field(default_factory=dict)


SCENARIOS = {
    "OLS, 500 rows": Scenario(model_name="ols", row_count=500),
    "Lasso, 5,000 rows": Scenario(model_name="lasso"),
    "Boost, 5,000 rows": Scenario(model_name="boost"),
    "Lasso, 5,000 rows, t(3) noise": Scenario(model_name="lasso", process="heavy_tails"),
    "Poisson GLM, 5,000 rows": Scenario(
        model_name="glm", process="counts", study_options={"family": "poisson"}
    ),
    "Lasso, 5,000 rows in groups of 10": Scenario(
        model_name="lasso", process="groups", study_options={"group": "site"}
    ),
    "Lasso, 5,000 days with a season and a trend": Scenario(
        model_name="lasso", process="time", study_options={"time": "day"}
    ),
}


def make_features(row_count, rng, process, start=0):
    """Generate normal, skewed, integer, rare, incomplete and high-cardinality columns.

    Also return each row's group effect or trend. `start` is the first site or day.
    """
    x = rng.normal(size=(row_count, 42))
    x[:, 1:] = 0.9 * x[:, 1:] + 0.4 * x[:, :-1]
    role_columns = {}
    shared_effect = 0
    if process == "groups":
        sites = np.arange(row_count) // 10
        x[:, 10:15] = x[sites, 10:15]
        role_columns = {"site": sites + start}
        shared_effect = 0.5 * rng.normal(size=row_count)[sites]
    if process == "time":
        # A batch spans at most a year. Over centuries, the error in the estimated trend would be
        # real degradation.
        day_count = min(row_count, 365) if start else row_count
        days = start + np.arange(row_count) * day_count // row_count
        x[:, 10] += 2 * np.sin(2 * np.pi * days / 365)
        role_columns = {"day": days}
        shared_effect = days / 5000
    frame = pd.DataFrame(x).add_prefix("x").assign(**role_columns)
    frame[["x20", "x21", "x22"]] = np.exp(frame[["x20", "x21", "x22"]])
    frame["x23"] = frame["x23"].mask(rng.random(row_count) < 0.1)
    frame["visits"] = rng.poisson(2, row_count)
    frame["rating"] = rng.integers(1, 6, row_count)
    frame["rare"] = rng.random(row_count) < 0.02
    frame["member"] = rng.random(row_count) < 0.5
    for name, level_count in {"size": 3, "region": 8, "brand": 30, "town": 120}.items():
        frequencies = 1 / np.arange(1, level_count + 1)
        levels = np.array([f"{name} {code}" for code in range(level_count)])
        frame[name] = rng.choice(levels, row_count, p=frequencies / frequencies.sum())
    return frame, shared_effect


def add_response(frame, shared_effect, rng, process):
    row_count = len(frame)
    mean = frame["x0"] + 0.7 * frame["x5"] + 0.5 * frame["x10"] + frame["member"] + shared_effect
    mean += frame["size"] == "size 0"
    if process == "counts":
        return frame.assign(y=rng.poisson(np.exp(0.4 * mean)))
    noise = rng.standard_t(3, row_count) if process == "heavy_tails" else rng.normal(size=row_count)
    return frame.assign(y=20 + mean + noise)


def make_monitoring_data(row_count, rng, process="normal"):
    frame, shared_effect = make_features(row_count, rng, process)
    return add_response(frame, shared_effect, rng, process)


def monitor_batch(model, row_count, rng, scenario, fault=None):
    """Generate and monitor a batch, with the `fault` "shift", "error" or None."""
    frame, shared_effect = make_features(row_count, rng, scenario.process, scenario.row_count)
    if fault == "shift":
        frame["x0"] += 0.5
    frame = add_response(frame, shared_effect, rng, scenario.process)
    if fault == "error":  # each residual grows by 25%, but a count cannot be negative
        predicted = model.predict(frame)
        frame["y"] = (predicted + 1.25 * (frame["y"] - predicted)).clip(lower=0)
    return check_health(model, frame, None, {})


def simulate_alarms(scenario):
    """Return whether each batch raised an alarm, by the size of a healthy batch or by fault."""
    alarms = {key: [] for key in (*BATCH_COUNTS, "error", "shift")}
    for seed in range(STUDY_COUNT):
        rng = np.random.default_rng([15, seed])
        frame = make_monitoring_data(scenario.row_count, rng, scenario.process)
        run = rt.run(frame, "y", models=[scenario.model_name], seed=seed, **scenario.study_options)
        model = run.models[scenario.model_name]
        model.set_params(unseen="average")
        for row_count, batch_count in BATCH_COUNTS.items():
            for _ in range(batch_count):
                health = monitor_batch(model, row_count, rng, scenario)
                alarms[row_count].append(health.status != "ok")
        for _ in range(BATCH_COUNTS[FAULTY_BATCH_ROWS]):
            health = monitor_batch(model, FAULTY_BATCH_ROWS, rng, scenario, "error")
            alarms["error"].append(health.status == "degraded")
            health = monitor_batch(model, FAULTY_BATCH_ROWS, rng, scenario, "shift")
            alarms["shift"].append(health.drift["drifted"].get("x0", False))
    return alarms


def main():
    batch_sizes = " | ".join(f"{row_count:,}" for row_count in BATCH_COUNTS)
    print(f"| Study | False alarms at {batch_sizes} rows | Error up 25% | Input shifted |")
    print("| --- " * (len(BATCH_COUNTS) + 3) + "|")
    for title, scenario in SCENARIOS.items():
        alarms = simulate_alarms(scenario)
        cells = " | ".join(f"{sum(flags)} of {len(flags)}" for flags in alarms.values())
        print(f"| {title} | {cells} |", flush=True)
