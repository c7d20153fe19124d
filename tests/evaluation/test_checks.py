"""Each check is raised by its defect, for the affected models, and not on healthy data."""

import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models, make_noise_data
from helpers import load_dataset, make_house_data
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor, RandomForestRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import regtrack as rt
from regtrack.evaluation.analyses.duplicates import check_duplicate_rows
from regtrack.overlap.fingerprint import Fingerprint
from regtrack.study.notes import build_data_notes

JITTER = np.random.default_rng(9).normal(size=200)


def run_checks(frame, formula="price", model=None, cv=5, **settings):
    """Return the messages of the model's checks, by check code."""
    study, results = evaluate_models(
        frame, formula, {"m": rt.OLS() if model is None else model}, cv=cv, **settings
    )
    fingerprint = Fingerprint.from_study(study)
    checks = (
        *results["m"].checks,
        *check_duplicate_rows(study, list(fingerprint.column_types), fingerprint.hashes),
    )
    return {check.code: check.message for check in checks}


@pytest.mark.parametrize("seed", range(6))
def test_no_check_is_raised_on_healthy_data(seed):
    frame = make_house_data(300, seed)
    assert run_checks(frame) == {}
    assert run_checks(frame, "price ~ area * town + I(area^2) + rooms + garden") == {}
    assert run_checks(frame[:100].assign(day=range(100)), time="day") == {}
    discrete = frame.assign(price=(frame["price"] / 50).round())
    assert "duplicate_rows" not in run_checks(discrete, "price ~ town + garden")


@pytest.mark.parametrize(
    "model",
    [
        GradientBoostingRegressor(n_estimators=60),
        RandomForestRegressor(20),
        ExtraTreesRegressor(20),
        KNeighborsRegressor(weights="distance"),
    ],
    ids=lambda model: type(model).__name__,
)
def test_no_check_is_raised_for_models_that_interpolate_training_rows(model):
    assert run_checks(make_house_data(), model=model, cv=3) == {}
    assert run_checks(load_dataset("iris"), "Sepal.Length", model, cv=3) == {}


def test_every_check_is_raised_by_its_defect():
    frame = make_house_data()
    outlier = frame.copy()
    outlier.loc[0, ["area", "price"]] = 900, 0
    frame_by_code = {
        "aliased_columns": frame.assign(duplicate=frame["area"]),
        "high_vif": frame.assign(near=frame["area"] + JITTER),
        "unequal_variance": frame.assign(price=frame["price"] + 150 * JITTER * frame["garden"]),
        "influential_rows": outlier,
        "dominant_rows": outlier,
        "overfit": frame.join(make_noise_data(200, 90)),
        "no_better_than_mean": frame.assign(price=JITTER),
        "leak": frame.assign(tax=np.exp(frame["price"] / 40)),
    }
    for code, defective_frame in frame_by_code.items():
        assert code in run_checks(defective_frame, test_size=0)
    noisy = frame.assign(price=frame["price"] + 70 * JITTER)
    assert "overfit" in run_checks(noisy, model=DecisionTreeRegressor())


@pytest.mark.parametrize("settings", [{}, {"test_size": 0}, {"test": make_noise_data(50, 3, 1)}])
def test_duplicates_across_folds_are_reported(settings):
    frame = make_noise_data(150, 3)
    message = run_checks(pd.concat([frame, frame[:40]]), "y", **settings)["duplicate_rows"]
    assert "cross-validation rows duplicate a training row" in message
    assert ("test rows" in message) == (not settings)


def test_duplicates_that_do_not_bias_errors_are_not_reported():
    duplicated = pd.concat([make_house_data().assign(house=range(200))] * 2)
    assert "duplicate_rows" in run_checks(duplicated, "price ~ town + garden")
    assert "duplicate_rows" not in run_checks(duplicated, group="house")
    # Many chicks hatch at the same weight.
    assert "duplicate_rows" not in run_checks(
        load_dataset("chicks"), "weight ~ Time + factor(Diet)"
    )


def make_component_data():
    generator = np.random.default_rng(7)
    frame = pd.DataFrame(generator.uniform(5, 200, (150, 3)), columns=["a", "b", "rain"])
    return frame.assign(kind=generator.choice(["p", "q"], 150))


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (make_component_data().eval("y = a + b"), "y = a + b,"),
        (make_component_data().eval("y = a + b").round(), "y = a + "),
        (
            make_component_data().eval("y = 7 + 0.4 * a - 0.6 * b").round(2),
            "y = 0.4 * a - 0.6 * b,",
        ),
        (make_component_data().eval("y = a + b + 90 * (index < 3)"), "y = a + b,"),
        (make_component_data().eval("y = a * b").round(2), "log(y) = log(a) + log(b),"),
    ],
    ids=["sum", "rounded", "weighted", "with data-entry errors", "product"],
)
def test_a_combination_of_predictors_is_a_leak(frame, expected):
    assert expected in run_checks(frame, "y", rt.Tree(cv=0), cv=0)["leak"]


def test_a_perfect_fit_is_a_leak_whatever_its_form():
    frame = make_component_data().eval("y = a + b * (kind == 'p')")
    assert "essentially perfect" in run_checks(frame, "y ~ a + b * kind")["leak"]


def test_a_strong_signal_is_not_a_leak():
    close_fit = make_component_data().eval("y = a + b") + pd.DataFrame(
        {"y": JITTER[:150], "a": 0, "b": 0}
    )
    assert "leak" not in run_checks(close_fit, "y ~ a + b")
    with_outlier = make_house_data()
    with_outlier.loc[0, ["area", "price"]] = 1e5, 1e6
    assert "leak" not in run_checks(with_outlier, test_size=0)
    trend = make_house_data().assign(day=range(200), price=np.arange(200) + JITTER)
    assert "leak" not in run_checks(trend, "price ~ day", time="day")


def test_a_leak_is_attributed_to_the_models_that_use_it(store, client):
    models = {"ols": rt.OLS(), "tree": rt.Tree(cv=0)}
    run = rt.run(make_component_data().eval("y = a + b"), "y", models=models, cv=2, n_jobs=1)
    tags = client.get_run(run.run_id).data.tags
    assert "leak" in tags["regtrack.checks"]
    assert "`leak` ols, tree: " in tags["mlflow.note.content"]
    run.fit("sound", rt.OLS("y ~ a + rain"))
    assert [check.model for check in run.checks if check.code == "leak"] == ["ols", "tree"]
    assert run.promote("m", "sound", dry_run=True).outcome == "promoted"


def test_dominant_rows_are_listed(monkeypatch):
    frame = make_house_data(400)
    frame.loc[[17, 305], "price"] *= 10
    expected = "comes from rows 17, 305 (by position, from 0)"
    assert expected in run_checks(frame, test_size=0)["dominant_rows"]
    monkeypatch.setattr("regtrack.evaluation.predictions.MAX_COLLECTED_ROWS", 20)
    result = evaluate_models(frame, "price", {"m": rt.OLS()}, test_size=0, cv=2)[1]["m"]
    assert len(result.held_out) < 50
    assert any(expected in check.message for check in result.checks)


def test_hints_omit_options_that_are_already_set_or_inapplicable():
    heteroscedastic = make_house_data().eval("price = price + 90 * garden * tanh(@JITTER)")
    assert "family='gamma'" in run_checks(heteroscedastic)["unequal_variance"]
    assert "gamma" not in run_checks(heteroscedastic, "log(price) ~ .")["unequal_variance"]
    assert (
        "gamma" not in run_checks(heteroscedastic.eval("price = price - 300"))["unequal_variance"]
    )
    assert "unequal_variance" not in run_checks(heteroscedastic, model=rt.OLS(se="hc3"))

    duplicated = pd.concat([make_house_data()] * 2).assign(street=np.arange(400) // 5)
    assert "set group" in run_checks(duplicated, "price ~ . - street")["duplicate_rows"]
    assert "group" not in run_checks(duplicated, group="street")["duplicate_rows"]

    for column, is_suggested in (("area", True), ("price", False)):
        incomplete = make_house_data()
        incomplete.loc[:4, column] = np.nan
        [note] = build_data_notes(evaluate_models(incomplete, "price ~ .", {})[0])
        assert ("impute=True" in note) == is_suggested
