"""Tests of gradient-boosted trees."""

import sys

import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models
from helpers import assert_allclose, make_house_data
from lightgbm import LGBMRegressor

import regtrack as rt


def make_friedman_data(row_count, seed=0):
    """Generate the Friedman #1 benchmark, in which the column `f` has no effect."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((row_count, 6)), columns=list("abcdef"))
    signal = frame.eval("10 * sin(3.14 * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e")
    return frame.assign(y=signal + rng.normal(size=row_count))


def compute_rmse(predicted, frame):
    return np.sqrt(np.mean((predicted - frame["y"]) ** 2))


def test_boost_outperforms_lightgbm_defaults():
    train = make_friedman_data(600)
    test = make_friedman_data(2000, 1)
    model = rt.Boost("y").fit(train)
    reference = LGBMRegressor(verbosity=-1, n_jobs=1).fit(train.drop(columns="y"), train["y"])
    reference_rmse = compute_rmse(reference.predict(test.drop(columns="y")), test)
    assert compute_rmse(model.predict(test), test) < 0.9 * reference_rmse
    assert model.importances_.index[-1] == "f"
    assert_allclose(model.importances_["importance"].sum(), train["y"].var() * 600, rtol=0.2)
    assert model.n_rounds_ == model.tuning_["rounds"][model.tuning_["weight"] > 0].sum()


def test_fit_is_invariant_to_n_jobs_and_to_response_and_weight_scale():
    frame = make_house_data(300)
    expected = rt.Boost("price", n_jobs=1).fit(frame).predict(frame)
    assert np.array_equal(rt.Boost("price", n_jobs=8).fit(frame).predict(frame), expected)
    rescaled_model = rt.Boost("price").fit(frame.assign(price=1e9 + frame["price"] / 100))
    assert_allclose((rescaled_model.predict(frame) - 1e9) * 100, expected, rtol=1e-2)
    assert_allclose(
        rt.Boost("price").fit(frame, sample_weight=np.full(300, 1e-6)).predict(frame), expected
    )


def test_fit_estimates_effects_of_thousands_of_levels():
    rng = np.random.default_rng(0)
    shop_codes = rng.integers(0, 2000, 14_000)
    effects = rng.normal(size=2000)
    frame = pd.DataFrame(
        {"shop": [f"s{code}" for code in shop_codes], "y": rng.normal(effects[shop_codes], 0.5)}
    )
    train = frame[:12_000]
    test = frame[12_000:]
    # Predicting the mean gives an RMSE of 1.12.
    assert compute_rmse(rt.Boost("y").fit(train).predict(test), test) < 0.62


def test_fit_uses_weights_and_offsets():
    frame = pd.DataFrame({"x": np.arange(400) % 4, "y": np.arange(400) // 200 * 10.0, "o": 0.0})
    model = rt.Boost("y ~ x + offset(o)").fit(frame, sample_weight=np.where(frame["y"], 9, 1))
    assert_allclose(model.predict(frame.assign(o=100.0)), 109, atol=0.3)


def test_predict_imputes_the_mean_for_a_column_that_was_complete_in_training():
    frame = make_house_data(300)
    model = rt.Boost("price ~ .").fit(frame)
    expected = model.predict(frame.assign(area=frame["area"].mean()))
    assert_allclose(model.predict(frame.assign(area=np.nan)), expected)


@pytest.mark.parametrize("c_direction", [1, -1])
def test_predictions_satisfy_monotone_constraints(c_direction):
    frame = make_friedman_data(500)
    frame["c"] = frame["c"].mask(frame.index % 10 == 0)
    model = rt.Boost("y", monotone={"c": c_direction, "d": 1}).fit(frame)
    for name, direction in (("c", c_direction), ("d", 1)):
        curves = [model.predict(frame.assign(**{name: value})) for value in np.linspace(-1, 2, 40)]
        steps = direction * np.diff(curves, axis=0)
        assert steps.min() >= -1e-12
        assert steps.sum(axis=0).mean() > 1


@pytest.mark.parametrize(
    ("formula", "monotone", "message"),
    [
        ("price ~ .", {"town": 1}, "not a single numeric column"),
        ("price ~ .", {"area": 2}, "must be 1, -1 or 0"),
        ("price ~ .", ["area"], "must be a dict"),
        ("price ~ area + I(area^2)", {"area": 1}, r"unconstrained variable I\(area\^2\)"),
    ],
)
def test_invalid_monotone_constraint_is_rejected(formula, monotone, message):
    with pytest.raises(rt.SettingError, match=message):
        rt.Boost(formula, monotone=monotone).fit(make_house_data())


def test_fold_predictions_do_not_depend_on_the_responses_in_that_fold():
    frame = make_friedman_data(200)
    study, original_results = evaluate_models(frame, "y", ["boost"], cv=4, test_size=0)
    is_held_out = study.table.split_ids == 2
    _, modified_results = evaluate_models(
        frame.assign(y=frame["y"].mask(is_held_out, 0)), "y", ["boost"], cv=4, test_size=0
    )
    predicted_before, predicted_after = (
        results["boost"].held_out["predicted"] for results in (original_results, modified_results)
    )
    assert np.array_equal(predicted_before[is_held_out], predicted_after[is_held_out])
    assert not np.allclose(predicted_before[~is_held_out], predicted_after[~is_held_out])


def test_learning_curve_is_logged_by_round_and_model_is_saved_without_pickle(client):
    run = rt.run(make_friedman_data(300), "y", models=["boost"], cv=2)
    model = run.models["boost"]
    history = client.get_metric_history(run.leaderboard["run_id"]["boost"], "learning_curve")
    curve = model.learning_curve_[model.tuning_["weight"].drop("network").idxmax()].dropna()
    assert {point.step: point.value for point in history} == pytest.approx(curve.to_dict())
    assert model.learning_curve_["deep"].min() < 0.6 * model.learning_curve_["deep"].iloc[0]
    model_directory = run.save("study") / "models/0001/model"
    assert sorted(path.name for path in (model_directory / "data").iterdir()) == [
        "arrays.npz",
        "model.json",
    ]
    assert "lightgbm==" in (model_directory / "requirements.txt").read_text()


@pytest.mark.parametrize("error", [OSError("libgomp.so.1: cannot open"), ImportError("no module")])
def test_other_models_are_fitted_when_lightgbm_cannot_be_imported(store, monkeypatch, error):
    class FailingImportFinder:
        def find_spec(self, name, *_):
            if name == "lightgbm":
                raise error

    monkeypatch.delitem(sys.modules, "lightgbm")
    monkeypatch.setattr(sys, "meta_path", [FailingImportFinder(), *sys.meta_path])
    with pytest.warns(rt.RegtrackWarning, match="libomp.*libgomp1"):
        run = rt.run(make_house_data(), "price", models=["boost", "ols", "blend"], cv=2)
    assert list(run.failed) == ["boost"]
    assert list(run.models["blend"].blend_.index) == ["ols"]
