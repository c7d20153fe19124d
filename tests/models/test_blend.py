"""Tests of the blend of a study's models, and of its weights."""

import pickle
from pathlib import Path

import mlflow
import numpy as np
import pytest
from evaluating import evaluate_models
from helpers import assert_allclose, make_house_data
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from sklearn.neighbors import KNeighborsRegressor

import regtrack as rt
from regtrack.solvers.ensemble.blend_weights import MIN_RELATIVE_GAIN, fit_blend_weights


@settings(max_examples=30)
@given(st.integers(0, 10**6), st.integers(1, 6))
def test_blend_weights_are_nearly_optimal_on_the_simplex(seed, member_count):
    rng = np.random.default_rng(seed)
    errors = rng.normal(size=(50, 1)) + rng.normal(size=(50, member_count)) * rng.random(
        member_count
    )
    error_products = errors.T @ errors
    weights = fit_blend_weights(error_products)
    assert weights.min() >= 0
    assert_allclose(weights.sum(), 1)
    optimum = minimize(
        lambda candidate: candidate @ error_products @ candidate,
        np.full(member_count, 1 / member_count),
        bounds=[(0, 1)] * member_count,
        constraints={"type": "eq", "fun": lambda candidate: candidate.sum() - 1},
    )
    assert (
        weights @ error_products @ weights <= optimum.fun * (1 + MIN_RELATIVE_GAIN) ** member_count
    )


def test_blend_weights_handle_duplicate_divergent_and_exact_members():
    first, second = np.random.default_rng(0).normal(size=(2, 1000))
    errors = np.array([first, first, second, 1e30 * (first + second)])
    weights = fit_blend_weights(errors @ errors.T)
    assert_allclose(sorted(weights), [0, 0, 0.5, 0.5], atol=0.05)
    assert np.count_nonzero(weights) == 2
    assert_allclose(fit_blend_weights(np.diag([1.0, 0.0])), [0, 1])


BLEND_MODELS = {
    "blend": rt.Blend(),
    "left": rt.OLS("log(price) ~ area + noise"),
    "right": rt.Tree("price ~ town + rooms + garden"),
    "useless": rt.OLS("price ~ noise"),
}


@pytest.mark.parametrize("time", [None, "day"])
def test_blend_weights_of_a_fold_are_fitted_on_other_folds(time):
    frame = make_house_data(400).assign(day=np.arange(400), w=np.linspace(1, 3, 400))
    study, results = evaluate_models(
        frame, "price", BLEND_MODELS, cv=4, test_size=0, time=time, weights="w"
    )
    blend = results.pop("blend").held_out
    predicted = np.column_stack([result.held_out["predicted"] for result in results.values()])
    errors = (predicted - blend[["actual"]].to_numpy()) * blend[["weight"]].to_numpy() ** 0.5
    folds = study.table.split_ids[blend.index]
    for fold in np.unique(folds):
        # A time fold uses only earlier folds, except for the first, which has none.
        uses_earlier_folds = time and fold > folds.min()
        training_errors = errors[folds < fold if uses_earlier_folds else folds != fold]
        expected = predicted[folds == fold] @ fit_blend_weights(training_errors.T @ training_errors)
        assert_allclose(blend["predicted"][folds == fold], expected)


def test_blend_is_saved_as_one_model_without_zero_weight_members(store):
    useful_models = {
        "near": KNeighborsRegressor(20),
        "right": rt.OLS("price ~ town + rooms + garden"),
    }
    frame = make_house_data(400).eval("area = area * 100")
    new_rows = make_house_data(30, 1).eval("area = area * 100")
    run = rt.run(
        frame, "price ~ area", models={**useful_models, "useless": BLEND_MODELS["useless"]}, cv=3
    )
    blend = run.fit("blend", rt.Blend())
    weights = blend.blend_["weight"]
    assert (run.best, set(weights.index)) == ("blend", {"near", "right"})
    expected = sum(weight * run.models[name].predict(new_rows) for name, weight in weights.items())
    model_directory = sorted(run.save("study").glob("models/*"))[-1] / "model"
    copies = blend, rt.load_model(model_directory), pickle.loads(pickle.dumps(blend))
    for model in (*copies, mlflow.pyfunc.load_model(model_directory)):
        assert_allclose(model.predict(new_rows.drop(columns="noise")), expected)
    assert "scikit-learn" in Path(model_directory, "requirements.txt").read_text()
    with pytest.raises(rt.DataError, match="'Jeju'"):
        blend.predict(new_rows.assign(town="Jeju"))
    assert run.promote("homes").outcome == "promoted"
    with pytest.raises(rt.SettingError, match="only a study"):
        rt.Blend().fit(frame)
