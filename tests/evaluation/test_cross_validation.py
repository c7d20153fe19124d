"""Changing held-out rows does not change any fitted state."""

import numpy as np
import pandas as pd
import pytest
from evaluating import make_study
from helpers import assert_allclose, make_house_data
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import regtrack as rt
from regtrack.data.table.table import DROPPED, TEST
from regtrack.evaluation.cross_validation import cross_validate_models

FORMULA = "log(price) ~ scale(area):town + poly(noise, 2) + rooms + near + garden"
ENCODER = make_column_transformer((OneHotEncoder(), ["town"]), remainder=StandardScaler())
MODELS = {
    "ols": rt.OLS(),
    "stepwise": rt.Stepwise(),
    "ridge": rt.Ridge(cv=3, lambdas=[0.01, 0.1, 1]),
    "lasso": rt.Lasso(cv=4, lambdas=[0.001, 0.01, 0.1]),
    "elasticnet": rt.ElasticNet(lambdas=0.01),
    "tree": rt.Tree(cv=2, prune="min", min_samples_split=8),
    "forest": rt.Forest(n_estimators=3),
    "library": Ridge(),
    "pipeline": make_pipeline(ENCODER, Ridge()),
}
SPLIT_SETTINGS = [
    {"separate": True},
    {"time": "day"},
    {"group": "street"},
    {"time": "day", "separate": True},
    {"group": "street", "separate": True},
    {"time": "day", "group": "street"},
]
NUMERIC_COLUMNS = ["area", "noise", "rooms", "near", "price", "w"]


def make_incomplete_data(row_count, seed):
    """Return data with missing values in the response and a predictor, and some zero weights."""
    generator = np.random.default_rng(seed)
    frame = make_house_data(row_count, seed)
    frame = frame.assign(
        near=frame["rooms"] + generator.normal(0, 0.3, row_count),
        w=generator.choice([0, 1, 2, 3.0], row_count, p=[0.04, 0.32, 0.32, 0.32]),
        day=np.arange(row_count) // 2,
        street=np.arange(row_count) // 6,
    )
    for name in ("price", "area"):
        frame[name] = frame[name].mask(generator.random(row_count) < 0.08)
    return frame.astype({"rooms": float})


def corrupt_rows(frame, is_selected, generator):
    """Return `frame` with different values and new levels in the rows where `is_selected`.

    Missing values are preserved, because they determine the split boundaries.
    """
    frame = frame.copy()
    row_count = is_selected.sum()
    frame.loc[is_selected, NUMERIC_COLUMNS] *= generator.uniform(
        1.5, 3, (row_count, len(NUMERIC_COLUMNS))
    )
    frame.loc[is_selected, "town"] = generator.choice(["Andong", "Seoul", "Ulsan"], row_count)
    frame.loc[is_selected, "garden"] = generator.random(row_count) < 0.9
    return frame


def fit_all_models(frame, test, settings):
    study, models = make_study(frame, FORMULA, MODELS, test=test, cv=3, **settings)
    fits = dict(cross_validate_models(models, study))
    for fit in fits.values():
        assert not isinstance(fit, Exception) and not fit.fold_error, fit
    return study.table.split_ids[: len(frame)], fits


def get_fitted_state(scorer):
    """Return the scorer's design, and its predictions for unrelated rows."""
    return scorer.design, scorer.predict(
        make_incomplete_data(30, 99).dropna(), unseen="average"
    ).tolist()


@pytest.mark.parametrize("seed", range(2 * len(SPLIT_SETTINGS)))
def test_held_out_rows_change_nothing(seed):
    generator = np.random.default_rng(seed)
    settings = dict(SPLIT_SETTINGS[seed // 2], seed=seed)
    options = {"impute": True, "screen": True, "sample": 100, "weights": "w"}
    # Each option is enabled for exactly one of a split's two seeds.
    parities = np.random.default_rng(seed // 2).random(len(options)) < 0.5
    settings |= {
        name: value
        for (name, value), parity in zip(options.items(), parities, strict=True)
        if parity == seed % 2
    }
    frame = make_incomplete_data(240, seed)
    test = None
    has_separate_test_set = settings.pop("separate", False)
    if has_separate_test_set:
        test = frame[180:]
        frame = frame[:180].copy()
        if settings.keys() & {"time", "group"}:  # rows of the test's period and groups, dropped
            frame.loc[:5, ["day", "street", "price"]] = 110, 35, np.nan
    split_ids, original_fits = fit_all_models(frame, test, settings)

    is_held_out = split_ids == TEST
    test_rows = test if has_separate_test_set else frame[is_held_out]
    if "time" in settings:
        is_held_out |= (frame["day"] >= test_rows["day"].min()).to_numpy()
    if "group" in settings:
        is_held_out |= frame["street"].isin(test_rows["street"]).to_numpy()
    if has_separate_test_set:
        test = corrupt_rows(make_incomplete_data(90, seed + 50), np.ones(90, dtype=bool), generator)
        test[["day", "street"]] += 500
    assert (split_ids[is_held_out] == DROPPED).any() or test["price"].isna().any()
    corrupted_fits = fit_all_models(corrupt_rows(frame, is_held_out, generator), test, settings)[1]
    for name, fit in original_fits.items():
        assert get_fitted_state(corrupted_fits[name].model.scorer_) == get_fitted_state(
            fit.model.scorer_
        )
        for key, fitted_table in fit.model.tables().items():
            pd.testing.assert_frame_equal(corrupted_fits[name].model.tables()[key], fitted_table)
        for split_id, scorer in fit.fold_scorers.items():
            assert get_fitted_state(
                corrupted_fits[name].fold_scorers[split_id]
            ) == get_fitted_state(scorer)

    fold = generator.choice(list(original_fits["ols"].fold_scorers))
    is_held_out = (split_ids >= fold if "time" in settings else split_ids == fold) | (split_ids < 0)
    corrupted_fits = fit_all_models(corrupt_rows(frame, is_held_out, generator), test, settings)[1]
    for name, fit in original_fits.items():
        assert get_fitted_state(corrupted_fits[name].fold_scorers[fold]) == get_fitted_state(
            fit.fold_scorers[fold]
        )
        assert get_fitted_state(corrupted_fits[name].model.scorer_) != get_fitted_state(
            fit.model.scorer_
        )


@pytest.mark.parametrize("settings", [{"test": make_incomplete_data(60, 1)}, {"test_size": 0}, {}])
def test_dropped_rows_affect_transforms_as_in_r_only_if_known_to_be_training_rows(settings):
    frame = make_incomplete_data(150, 0)
    study, models = make_study(frame, FORMULA, {"ols": rt.OLS()}, cv=0, **settings)
    training = frame if settings else frame[study.table.split_ids >= 0]
    [(_, fit)] = cross_validate_models(models, study)
    assert_allclose(fit.model.coefficients_, rt.OLS(FORMULA).fit(training).coefficients_)
