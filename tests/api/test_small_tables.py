"""A small table runs under the default settings, with as many folds as it allows."""

import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models

import regtrack as rt
from regtrack.study.results import plan_study
from regtrack.study.settings import Settings


def make_dose_data(row_count):
    random = np.random.default_rng(0)
    dose = random.uniform(0, 10, row_count).round(2)
    index = np.arange(row_count)
    effect = (3 * dose + random.normal(size=row_count)).round(2)
    return pd.DataFrame({"dose": dose, "effect": effect, "site": index % 3, "day": index})


def make_study(row_count, **options):
    settings = Settings(make_dose_data(row_count), "effect ~ dose", ["ols"], **options)
    results, _ = plan_study(settings)
    return results.study


@pytest.mark.parametrize(
    ("row_count", "options", "fold_count"),
    [
        (3, {"test_size": 0}, 3),
        (4, {}, 3),
        (8, {}, 7),
        (30, {}, 10),
        (30, {"group": "site"}, 2),
        (8, {"time": "day"}, 3),
        (8, {"time": "day", "cv": 5}, 5),
        (16, {"time": "day"}, 10),
        (8, {"cv": 0}, 0),
    ],
)
def test_the_fold_count(row_count, options, fold_count):
    study = make_study(row_count, **options)
    assert study.table.fold_count == len(study.train.split_folds()) == fold_count


@pytest.mark.parametrize("row_count", [7, 10, 16, 25])
def test_the_first_fold_by_time_trains_on_three_rows(row_count):
    training, _ = make_study(row_count, time="day").train.split_folds()[0]
    assert list(training.positions) == [0, 1, 2]


@pytest.mark.parametrize(
    ("row_count", "options"), [(4, {}), (8, {"time": "day"}), (12, {"group": "site"})]
)
def test_models_that_tune_themselves_are_cross_validated(row_count, options):
    models = ["ols", "lasso", "tree", "boost", "blend"]
    results = evaluate_models(
        make_dose_data(row_count), "effect ~ dose", models, n_jobs=1, **options
    )[1]
    assert all(np.isfinite(results[name].metrics["cv_rmse"]) for name in models)


def test_stepwise_is_omitted_from_the_defaults_if_it_cannot_start():
    results, models = plan_study(Settings(make_dose_data(4), "effect ~ dose + I(dose^2)"))
    assert "ols" in models
    assert "stepwise" not in models
    assert "Left out stepwise, as 3 rows are too few for 2 columns." in results.notes


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (8, {"cv": 10}, "rows for 10 folds: the training data has 7, .* at most 7"),
        (30, {"cv": 3, "group": "site"}, "groups for 3 folds: the training data has 2"),
        (8, {"cv": 6, "time": "day"}, "times for 6 folds: .* has 6, and at least 7 .* at most 5"),
        (30, {"group": "site", "test_size": 0.7}, "groups for 2 folds: .* has 1, .* cv=0"),
        (30, {"group": "site", "time": "day"}, "periods that share no group for a test set"),
        (3, {}, "2 of 3 usable rows .* set test_size=0"),
    ],
)
def test_an_impossible_split_names_its_cause(row_count, options, message):
    with pytest.raises(rt.DataError, match=message):
        make_study(row_count, **options)
