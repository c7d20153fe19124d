"""The coverage and the power of the 95% confidence interval for a difference in RMSE.

The true value is the difference between the two methods' held-out RMSEs, averaged over all the
simulated studies. The noise in those rows is replaced by its known variance.
"""

from dataclasses import KW_ONLY, dataclass

import numpy as np
import pandas as pd

import regtrack as rt
from regtrack.evaluation.cross_validation import cross_validate_models
from regtrack.evaluation.inference import estimate_difference
from regtrack.evaluation.predictions import measure_errors
from regtrack.study.planning import make_study
from regtrack.study.settings import Settings

STUDY_COUNT = 400
EFFECTS = [2, 1, 0.5, 0.5]  # of x0, x1, ...; any further columns have none


@dataclass(frozen=True)
class Scenario:
    """The parameters of a simulation."""

    name: str
    _: KW_ONLY
    row_count: int = 300
    column_count: int = 6
    cv: int = 10
    heavy_tails: bool = False
    split_by: str | None = None  # "time" or "group"
    growth: float = 1.0  # of the scale of the predictors and the noise, from first row to last
    noise_growth: float = 1.0  # of the noise alone


FULL_MODEL = rt.OLS()
MODEL_PAIRS = {
    "equally good": (rt.OLS("y ~ . - x2"), rt.OLS("y ~ . - x3")),
    "a small lead": (rt.OLS("y ~ . - x2"), FULL_MODEL),
    "a large lead": (rt.OLS("y ~ . - x0"), FULL_MODEL),
}
SCENARIOS = [
    Scenario("Random folds"),
    Scenario("Heavy tails (t, 3 df)", heavy_tails=True),
    Scenario("Time folds", split_by="time"),
    Scenario("Time folds, noise grows 20-fold", split_by="time", noise_growth=20),
    Scenario("Five time folds, everything grows 90-fold", cv=5, split_by="time", growth=90),
    Scenario("Ten groups, with scales up to 20 times apart", split_by="group", growth=20),
]
METHOD_SCENARIOS = [
    (Scenario("Stepwise against OLS, 100 rows", row_count=100, column_count=12), rt.Stepwise()),
    (Scenario("Ridge against OLS, 60 rows", row_count=60, column_count=12), rt.Ridge()),
    (Scenario("A tree against OLS, 200 rows", row_count=200), rt.Tree(cv=0)),
]


def make_data(scenario, seed):
    """Return a frame, and the conditional mean and variance of the response in each row."""
    rng = np.random.default_rng(seed)
    row_count = scenario.row_count
    period = np.arange(row_count)
    if scenario.split_by == "group":
        period //= row_count // 10
    progress = period / period.max()
    scale = scenario.growth**progress
    x = rng.normal(size=(row_count, scenario.column_count)) * scale[:, None]
    if scenario.heavy_tails:
        noise = rng.standard_t(3, row_count) / 3**0.5
    else:
        noise = rng.normal(size=row_count)
    noise_sd = scenario.noise_growth**progress
    noise_sd *= scale / np.sqrt(np.mean(noise_sd**2))
    signal = x[:, : len(EFFECTS)] @ EFFECTS
    frame = pd.DataFrame(x).add_prefix("x").assign(y=signal + noise_sd * noise)
    if scenario.split_by:
        frame = frame.assign(period=period)
    return frame, signal, noise_sd**2


def simulate_studies(scenario, pairs):
    """Yield table cells for each pair of models: the ratio of true RMSEs, coverage and power."""
    models = {repr(model): model for pair in pairs for model in pair}
    fold_losses = {name: [] for name in models}
    true_mses = {name: [] for name in models}
    split_options = {scenario.split_by: "period"} if scenario.split_by else {}
    for seed in range(STUDY_COUNT):
        frame, signal, variance = make_data(scenario, seed)
        settings = Settings(frame, "y ~ .", test_size=0, cv=scenario.cv, seed=seed, **split_options)
        study = make_study([frame], settings, models)
        for name, fitted in cross_validate_models(models, study):
            measured = measure_errors(fitted, study, None)
            fold_losses[name].append(measured.fold_losses)
            indices = measured.held_out.index
            predicted = measured.held_out["predicted"]
            true_mses[name].append(np.mean((predicted - signal[indices]) ** 2 + variance[indices]))
    for pair in pairs:
        first, second = map(repr, pair)
        first_rmse = np.sqrt(np.mean(true_mses[first]))
        second_rmse = np.sqrt(np.mean(true_mses[second]))
        true_difference = first_rmse - second_rmse
        estimates = map(estimate_difference, fold_losses[first], fold_losses[second], strict=True)
        _, low, high = np.transpose(list(estimates))
        is_covered = (low <= true_difference) & (true_difference <= high)
        is_significant = (low > 0) | (high < 0)
        rmse_ratio = first_rmse / second_rmse
        yield f"{rmse_ratio:.2f} | {is_covered.mean():.1%} | {is_significant.mean():.1%}"


def main():
    print(f"| {STUDY_COUNT} studies each | Ratio of true RMSEs | Coverage | Significant |")
    print("| --- | --- | --- | --- |")
    for scenario in SCENARIOS:
        for name, cells in zip(
            MODEL_PAIRS, simulate_studies(scenario, MODEL_PAIRS.values()), strict=True
        ):
            print(f"| {scenario.name}: {name} | {cells} |", flush=True)
    for scenario, model in METHOD_SCENARIOS:
        [cells] = simulate_studies(scenario, [(model, FULL_MODEL)])
        print(f"| {scenario.name} | {cells} |", flush=True)
