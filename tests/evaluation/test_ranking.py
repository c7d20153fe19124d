"""Shared folds, cross-validated errors and model ranking, without a tracking store."""

import numpy as np
import pandas as pd
import pytest
from evaluating import evaluate_models, make_noise_data
from helpers import assert_allclose, load_dataset, make_house_data
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error

import regtrack as rt
from regtrack.evaluation.inference import FoldLosses
from regtrack.evaluation.metrics import Metric
from regtrack.evaluation.ranking import rank_models
from regtrack.evaluation.results import ModelResult

SIGNIFICANT_LEAD = "The lead is statistically significant."
NO_GAIN = "No model is significantly better than the baseline"
FOLD_NOISE = np.tile([-1, 1], 5)


def make_fold_losses(mse, digest=""):
    return FoldLosses(list(mse), [1] * len(mse), 1 / (len(mse) - 1), digest)


def make_result(name, mse, complexity=1, digest=""):
    metrics = {"cv_rmse": np.mean(mse) ** 0.5}
    return ModelResult(
        name, "", metrics=metrics, fold_losses=make_fold_losses(mse, digest), complexity=complexity
    )


@pytest.mark.parametrize(
    "model",
    [
        rt.OLS(),
        rt.Stepwise(),
        rt.Lasso("log(price) ~ poly(area, 2) + town", lambdas=0.01),
        rt.Tree(),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize("impute", [False, True])
def test_cv_error_equals_refitting_from_scratch(model, impute):
    frame = make_house_data(120).assign(w=np.linspace(0.5, 2, 120))
    frame.loc[:3, "town"] = ["Jeju", "Ulsan", "Suwon", "Pohang"]
    frame["area"] = frame["area"].mask(frame.index % 9 == 0) if impute else frame["area"]
    study, results = evaluate_models(frame, "price", {"m": model}, cv=5, impute=impute, weights="w")
    split_ids = study.table.split_ids
    errors = pd.Series(np.nan, frame.index)
    for fold in range(5):
        refit = clone(model).set_params(
            formula=model.formula or "price", unseen="average", impute=impute
        )
        refit.fit(frame[(split_ids >= 0) & (split_ids != fold)], sample_weight="w")
        errors[split_ids == fold] = (
            refit.predict(frame[split_ids == fold]) - frame["price"][split_ids == fold]
        )
    weights = frame["w"][split_ids >= 0]
    metrics = results["m"].metrics
    assert_allclose(metrics["cv_rmse"] ** 2, np.average(errors.dropna() ** 2, weights=weights))
    assert_allclose(metrics["cv_mae"], np.average(errors.dropna().abs(), weights=weights))
    assert metrics["unseen_level_rows"] == 4
    assert_allclose(results["m"].held_out.eval("predicted - actual"), errors.dropna())


@pytest.mark.parametrize("cv", [5, 4])
def test_lambda_is_reselected_in_every_fold(cv):
    frame = make_house_data(100)
    study, results = evaluate_models(frame, "price", {"m": rt.Lasso(cv=cv)}, cv=5, test_size=0)
    split_ids = study.table.split_ids
    squared_error_sum = 0
    for fold in range(5):
        inner = split_ids[split_ids != fold] if cv == 5 else cv
        refit = rt.Lasso("price", cv=inner).fit(frame[split_ids != fold])
        squared_error_sum += np.sum(
            (refit.predict(frame[split_ids == fold]) - frame["price"][split_ids == fold]) ** 2
        )
    assert_allclose(results["m"].metrics["cv_rmse"] ** 2, squared_error_sum / 100)


@pytest.mark.parametrize("seed", range(3))
def test_stepwise_does_not_look_predictive_on_noise(seed):
    _, results = evaluate_models(make_noise_data(120, 40, seed), "y", {"step": rt.Stepwise()})
    assert results["step"].metrics["train_r2"] > 0.15
    assert rank_models(list(results.values())).best == "baseline"
    assert "no_better_than_mean" in {check.code for check in results["step"].checks}


def test_best_ignores_the_test_rows_and_ties_go_to_the_simpler():
    frame = make_house_data()
    models = {"ols": rt.OLS(), "weak": rt.OLS("price ~ town")}
    biased_test_rows = frame.assign(price=rt.OLS("price ~ town").fit(frame).predict(frame))
    results = evaluate_models(frame, "price", models, test=biased_test_rows)[1]
    ranking = rank_models(list(results.values()))
    assert (ranking.best, ranking.leaderboard["test_rmse"].idxmin()) == ("ols", "weak")
    equivalent_models = {"library": LinearRegression(), "ols": rt.OLS()}
    ranking = rank_models(list(evaluate_models(frame, "price", equivalent_models)[1].values()))
    assert ranking.best == "ols"
    assert "Its difference from library is not statistically significant." in ranking.verdict


def test_a_constant_ratio_is_significant_however_unequal_the_folds():
    frame = make_noise_data(900, 1).eval("x0 = x0 * exp(index / 200)").assign(day=range(900))
    frame = frame.eval("y = x0 + y * exp(index / 200) / 3")
    results = evaluate_models(frame, "y", {"ols": rt.OLS()}, time="day", cv=5)[1]
    assert rank_models(list(results.values())).verdict.endswith(SIGNIFICANT_LEAD)


def test_models_with_an_extreme_fold_are_not_tied_and_cause_no_other_ties():
    stable_losses = np.linspace(1, 1.2, 10)
    extreme_results = [make_result(f"extreme{i}", [*stable_losses[1:], 1e60]) for i in range(4)]
    ranking = rank_models(
        [
            make_result("baseline", 9 * stable_losses, 0),
            make_result("tree", stable_losses),
            *extreme_results,
        ]
    )
    assert ranking.best == "tree"
    assert ranking.leaderboard["tied"].tolist() == [True] + [False] * 5


def test_an_exact_fit_is_significantly_better():
    ranking = rank_models([make_result("baseline", [4, 5, 6], 0), make_result("exact", [0, 0, 0])])
    assert ranking.verdict.endswith(SIGNIFICANT_LEAD)


def test_no_difference_is_significant_without_a_paired_interval():
    paired = [make_result("baseline", [9, 9.1, 9.2], 0), make_result("ols", [1, 1.1, 1.2])]
    assert SIGNIFICANT_LEAD in rank_models(paired).verdict
    verdict = rank_models(
        [*paired, make_result("other", [1.1, 1.2, 1.1], digest="other folds")]
    ).verdict
    assert SIGNIFICANT_LEAD not in verdict
    assert "no paired interval against other" in verdict


def rank_fold_losses(losses_by_model, higher_is_better=False):
    """Rank models, listed in order of complexity, by their mean loss or score in ten folds."""
    metric = Metric("custom", higher_is_better=higher_is_better)
    results = []
    for complexity, (name, values) in enumerate(losses_by_model.items()):
        losses = metric.to_reported_value(np.broadcast_to(values, 10))
        model_folds = make_fold_losses(losses)._replace(metric=metric)
        metrics = {"cv_custom": np.mean(values)}
        options = {"metric": metric, "fold_losses": model_folds, "complexity": complexity}
        results.append(ModelResult(name, "", metrics=metrics, **options))
    return rank_models(results)


@pytest.mark.parametrize(
    ("higher_is_better", "baseline", "simple", "best", "expected"),
    [
        (False, 20, 10.2 + 0.1 * FOLD_NOISE, 10, "simple"),  # significantly but slightly worse
        (False, 20, 10.2 + 3 * FOLD_NOISE, 10, "best"),  # a tie, but too uncertain
        (False, 20, 25 + 24 * FOLD_NOISE, 10, "best"),  # a tie, and worse than the baseline
        (False, 20, 10.6, 10, "best"),
        (False, 10.3, 10.25, 10, "best"),  # within 5%, but it loses most of the gain
        (False, 20, 1e-10, 0, "simple"),  # both are exact
        (False, 20, 0.01, 0, "best"),
        (True, 0, 0.795 + 0.001 * FOLD_NOISE, 0.8, "simple"),
        (True, 0, 0.97, 0.99, "best"),  # three times the unexplained variance
        (True, -20, -10.2, -10, "simple"),
        (True, -20, -11, -10, "best"),
        (True, 50, 89, 90, "simple"),
        (True, 50, 87, 90, "best"),
    ],
)
def test_simplest_must_be_non_inferior(higher_is_better, baseline, simple, best, expected):
    losses = {"baseline": baseline, "simple": simple, "best": best}
    ranking = rank_fold_losses(losses, higher_is_better)
    assert (ranking.best, ranking.simplest) == ("best", expected)
    assert ("nearly as good is simple" in ranking.verdict) == (expected == "simple")
    assert NO_GAIN not in ranking.verdict


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [(12 + 8 * FOLD_NOISE, "model"), (10.05 + 0.2 * FOLD_NOISE, "baseline"), (9, "baseline")],
)
def test_verdict_says_when_no_model_beats_the_baseline(baseline, expected):
    ranking = rank_fold_losses({"baseline": baseline, "model": 10})
    assert ranking.simplest == expected
    assert NO_GAIN in ranking.verdict
    assert SIGNIFICANT_LEAD not in ranking.verdict


@pytest.mark.parametrize(
    ("formula", "settings", "method"),
    [
        ("price", {}, "out-of-bag"),
        ("price", {"cv": 5}, "refit"),
        ("price", {"weights": "rooms"}, "refit"),
        ("price ~ poly(area, 2)", {}, "refit"),
    ],
)
def test_out_of_bag_error_replaces_cross_validation_only_if_comparable(formula, settings, method):
    results = evaluate_models(
        make_house_data(60), formula, {"rf": rt.Forest(n_estimators=50)}, **settings
    )[1]
    metrics = results["rf"].metrics
    assert results["rf"].params["cv_method"] == method
    assert np.isclose(metrics["cv_rmse"], metrics["oob_rmse"]) == (method == "out-of-bag")


def test_out_of_bag_error_is_nan_if_a_row_is_in_every_bootstrap_sample():
    forest = rt.Forest("y", 50)
    frame = make_noise_data(200, 2)
    assert np.isfinite(forest.fit(frame, sample_weight=np.linspace(1, 2, 200)).oob_rmse_)
    assert np.isnan(forest.fit(frame, sample_weight=np.where(frame.index < 10, 50, 1)).oob_rmse_)
    assert "variance explained: NA" in forest.summary()


@pytest.mark.parametrize("weights", ["rooms", None])
def test_a_metric_function_gets_the_weights_if_it_takes_them(weights):
    functions = {
        "library": mean_absolute_error,
        "weighted": lambda actual, predicted, weights: (
            weights @ np.abs(actual - predicted) / weights.sum()
        ),
        "unweighted": lambda actual, predicted: np.abs(actual - predicted).mean(),
    }
    results = evaluate_models(
        make_house_data(), "price", {}, cv=0, weights=weights, metrics=functions
    )[1]
    metrics = results["baseline"].metrics
    assert_allclose([metrics["test_library"], metrics["test_weighted"]], metrics["test_mae"])
    assert np.isclose(metrics["test_unweighted"], metrics["test_mae"]) == (weights is None)


def test_split_is_seeded_and_stratified():
    frame = pd.concat([load_dataset("boston"), load_dataset("boston", "test")])
    first, repeated, other = (
        evaluate_models(frame, "medv", {}, seed=seed)[0] for seed in (0, 0, 1)
    )
    assert np.array_equal(first.table.split_ids, repeated.table.split_ids)
    assert not np.array_equal(first.table.split_ids, other.table.split_ids)
    assert (first.train.row_count, first.test.row_count) == (407, 99)  # as caret splits it
    test_fractions = (
        pd.Series(first.table.split_ids < 0).groupby(pd.qcut(frame["medv"].to_numpy(), 4)).mean()
    )
    assert test_fractions.between(0.19, 0.2).all()


def test_no_group_is_divided_between_splits():
    frame = make_house_data().assign(street=np.arange(200) // 5)
    study, results = evaluate_models(
        frame, "price", {"rf": rt.Forest(n_estimators=50)}, group="street", cv=4
    )
    assert (
        frame.assign(subset=study.table.split_ids).groupby("street")["subset"].nunique() == 1
    ).all()
    assert "street" not in study.formula.inputs
    assert results["rf"].params["cv_method"] == "refit"
    for train, validation_rows in study.train.split_folds()[0][0].assign_folds(7, 0).split_folds():
        assert not set(frame["street"][train.positions]) & set(
            frame["street"][validation_rows.positions]
        )
    with pytest.raises(rt.DataError, match="groups have rows in both"):
        evaluate_models(frame, "price", {}, test=frame[:20], group="street")


def test_time_trains_on_the_past_only():
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(
        np.random.default_rng(0).integers(90, size=200), "D"
    )
    study, results = evaluate_models(
        make_house_data().assign(day=days), "price", {"lasso": rt.Lasso()}, time="day"
    )
    outer = study.train.split_folds()
    inner = [split for train, _ in outer for split in train.assign_folds(10, 0).split_folds()]
    assert len(outer) == len(results["lasso"].fold_losses.loss) == 10
    for train, validation_rows in [(study.train, study.test), *outer, *inner]:
        assert days[train.positions].max() < days[validation_rows.positions].min()


def test_screening_is_fitted_on_training_rows_only():
    frame = make_house_data().assign(
        twice=lambda data: 2 * data["rooms"], near=lambda data: data["area"] + data["noise"] ** 2
    )
    unrelated = make_house_data(400, 1).assign(twice=lambda data: data["noise"] ** 3, near=1.0)
    table = evaluate_models(frame, "price", {"m": rt.OLS()}, test=unrelated, screen=True)[1][
        "m"
    ].tables["screened"]
    assert table["reason"][0] == "twice = 2 * rooms"
    assert table["column"][1] in ("area", "near")
    assert table["reason"][1].startswith("correlation of 0.99")


def test_responses_must_be_comparable():
    for models, message in (
        ({"m": rt.OLS("I(price^2) ~ .")}, "cannot be inverted"),
        ({"m": rt.OLS("area")}, "must predict 'price'"),
    ):
        with pytest.raises(rt.FormulaError, match=message):
            evaluate_models(make_house_data(), "price", models)


def test_a_model_that_fails_only_in_folds_is_kept_unranked():
    results = evaluate_models(make_noise_data(30, 27), "y", {"step": rt.Stepwise()}, test_size=0)[1]
    assert [check.code for check in results["step"].checks if check.code == "not_resampled"]
    assert rank_models(list(results.values())).best == "baseline"
