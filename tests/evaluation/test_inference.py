"""The paired confidence interval for a difference in cross-validated error."""

import numpy as np
import pytest
from helpers import assert_allclose
from scipy import stats

from regtrack.evaluation.inference import FoldLosses, estimate_difference


def make_fold_losses(mse):
    return FoldLosses(loss=list(mse), weight=[1] * len(mse), overlap=1 / (len(mse) - 1), digest="")


def test_a_constant_difference_has_the_corrected_paired_t_interval():
    generator = np.random.default_rng(0)
    better_losses = generator.uniform(1, 30, 10)
    worse_losses = better_losses + generator.normal(2, 0.5, 10)
    difference, low, high = estimate_difference(
        make_fold_losses(worse_losses), make_fold_losses(better_losses)
    )
    uncorrected = stats.ttest_rel(worse_losses, better_losses).confidence_interval()
    rmses = np.sqrt([worse_losses.mean(), better_losses.mean()])
    assert_allclose(difference, rmses[0] - rmses[1])
    assert_allclose(
        (high - low) * rmses.sum(), (uncorrected.high - uncorrected.low) * np.sqrt(1 + 10 / 9)
    )
    assert_allclose(
        estimate_difference(make_fold_losses(better_losses), make_fold_losses(worse_losses)),
        [-difference, -high, -low],
    )


def test_a_constant_ratio_has_a_zero_width_interval():
    better_losses = 10.0 ** np.arange(5)
    assert_allclose(
        estimate_difference(make_fold_losses(4 * better_losses), make_fold_losses(better_losses)),
        better_losses.mean() ** 0.5,
    )


@pytest.mark.parametrize("fold_count", [2, 3, 10])
def test_no_interval_implies_a_negative_error(fold_count):
    for pair in np.random.default_rng(fold_count).lognormal(0, 4, (200, 2, fold_count)):
        worse, better = sorted(pair, key=np.mean, reverse=True)
        difference, low, high = estimate_difference(
            make_fold_losses(worse), make_fold_losses(better)
        )
        assert -(better.mean() ** 0.5) < low <= difference <= high < np.inf
