"""The paired comparison of two models' predictions."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_allclose

from regtrack.evaluation.metrics import MAE, RMSE, Metric
from regtrack.promotion.comparison import PairedPredictions, compare_predictions


def test_infinite_prediction_loses_and_rows_without_a_champion_prediction_are_excluded():
    actual = np.arange(100.0)
    predictions = PairedPredictions(
        actual=actual,
        champion=actual + 1,
        challenger=np.where(actual, actual, np.inf),
        weights=np.ones(100),
        clusters=actual,
    )
    assert "infinite prediction for 1 of" in compare_predictions("1", predictions, 0, []).obstacle
    predictions = replace(predictions, champion=np.where(actual < 30, np.nan, actual + 1))
    comparison = compare_predictions("1", predictions, 0, [])
    assert_allclose([comparison.rows, comparison.diff], [70, -1])
    assert "champion cannot score" in comparison.caveats[0]


def compute_rmse(actual, predicted):
    return np.mean((actual - predicted) ** 2) ** 0.5


@pytest.mark.parametrize("metric", [RMSE, MAE, Metric("f", function=compute_rmse)])
@pytest.mark.parametrize("group_size", [1, 10])
def test_interval_has_nominal_coverage_for_equally_accurate_models(metric, group_size):
    rng = np.random.default_rng(0)
    clusters = np.arange(300) // group_size
    covered_count = 0
    for _ in range(400):
        errors = rng.normal(size=(2, 300))[:, clusters] + 0.3 * rng.normal(size=(2, 300))
        predictions = PairedPredictions(
            actual=np.zeros(300),
            champion=errors[0],
            challenger=errors[1],
            weights=rng.uniform(1, 2, 300),
            clusters=clusters,
        )
        comparison = compare_predictions("1", predictions, 0, [], metric)
        covered_count += comparison.diff_low < 0 < comparison.diff_high
    assert 0.92 < covered_count / 400 < 0.98
