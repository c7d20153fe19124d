"""Properties that all estimators share, and behaviour that is specific to one."""

import itertools
import pickle
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import ROOT, assert_allclose, load_dataset, make_house_data, start_python
from sklearn.base import clone
from sklearn.linear_model import ElasticNet as CoordinateDescent
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import regtrack as rt

ESTIMATORS = [
    rt.OLS(),
    rt.GLM(),
    rt.GAM(),
    rt.Stepwise(),
    rt.Ridge(),
    rt.Lasso(),
    rt.ElasticNet(),
    rt.Tree(),
    rt.Forest(n_estimators=20),
    rt.Boost(impute=False),
]
parametrize_estimators = pytest.mark.parametrize(
    "estimator", ESTIMATORS, ids=lambda model: type(model).__name__
)


def fit_clone(estimator, frame, formula="price ~ .", **settings):
    return clone(estimator).set_params(formula=formula, **settings).fit(frame)


def get_expected_failures(model):
    reason = {
        rt.Stepwise: "it has more columns than rows, which raises an error",
        rt.GAM: "it has more columns than rows, which raises an error",
        rt.Tree: "node sizes count rows and not weights, as in rpart",
        rt.Forest: "bootstrap samples differ, as in scikit-learn's own forest",
        rt.Boost: "bins, leaf sizes and inner folds count rows and not weights",
    }.get(type(model))
    return {"check_sample_weight_equivalence_on_dense_data": reason} if reason else {}


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=get_expected_failures)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_pipeline_and_grid_search():
    frame = make_house_data()
    x = frame[["area", "rooms"]]
    y = frame["price"]
    direct = rt.OLS("price ~ area + rooms").fit(frame).predict(frame)
    assert_allclose(make_pipeline(StandardScaler(), rt.OLS()).fit(x, y).predict(x), direct)
    search = GridSearchCV(rt.OLS(), {"formula": ["price ~ noise", "price ~ area + town"]})
    assert search.fit(frame.drop(columns="price"), y).best_params_["formula"].endswith("town")


def test_estimators_do_not_import_mlflow():
    code = """
import sys, regtrack as rt
assert not {"numpy", "pandas"} & set(sys.modules)
for model in (rt.Stepwise(), rt.Lasso(), rt.Tree(), rt.Forest(n_estimators=2)):
    model.fit([[i, i * i % 7] for i in range(30)], range(30)).summary()
print(sorted({"mlflow", "matplotlib"} & set(sys.modules)))"""
    assert start_python(code).communicate() == ("[]\n", "")


@parametrize_estimators
@pytest.mark.parametrize("seed", range(3))
def test_units_do_not_change_predictions(estimator, seed):
    frame = make_house_data(seed=seed)
    new = make_house_data(50, seed + 10)
    shift = 0 if isinstance(estimator, rt.Boost) else 1e9  # LightGBM's bins have an edge at zero

    def rescale(rows):
        return rows.assign(
            area=rows["area"] * 1e-9, noise=rows["noise"] * 1e7 + shift, price=rows["price"] * 1e-6
        )

    expected = fit_clone(estimator, frame).predict(new)
    actual = fit_clone(estimator, rescale(frame)).predict(rescale(new)) * 1e6
    assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "estimator", [rt.OLS(), rt.Stepwise(), rt.Lasso(lambdas=0.5), rt.Tree()], ids=str
)
@pytest.mark.parametrize("seed", range(3))
def test_row_and_column_order_do_not_change_predictions(estimator, seed):
    frame = make_house_data(seed=seed)
    shuffled = frame.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    assert_allclose(
        fit_clone(estimator, shuffled).predict(frame), fit_clone(estimator, frame).predict(frame)
    )


@parametrize_estimators
def test_missing_values_give_nan_or_are_imputed(estimator):
    frame = make_house_data()
    incomplete = frame.assign(
        area=frame["area"].mask(frame.index == 3), town=frame["town"].mask(frame.index == 5)
    )
    with pytest.warns(rt.RegtrackWarning, match="2 rows"):
        model = fit_clone(estimator, incomplete)
    assert list(np.flatnonzero(np.isnan(model.predict(incomplete)))) == [3, 5]
    imputing = fit_clone(estimator, incomplete, impute=True)
    assert imputing.n_rows_ == 200
    assert np.isfinite(imputing.predict(incomplete)).all()
    if not imputing.capabilities.is_tree_based:
        preprocessed = incomplete.fillna({"area": incomplete["area"].mean(), "town": "unknown"})
        preprocessed["area_is_missing"] = incomplete["area"].isna()
        assert_allclose(
            imputing.predict(incomplete), fit_clone(estimator, preprocessed).predict(preprocessed)
        )


@parametrize_estimators
def test_unseen_level_is_named(estimator):
    model = fit_clone(estimator, make_house_data())
    new = make_house_data(3).assign(town="Jeju")
    with pytest.raises(rt.DataError, match="town has the level 'Jeju' in row 0"):
        model.predict(new)
    assert np.isfinite(model.set_params(unseen="average").predict(new)).all()


def test_average_level_weights_levels_by_frequency():
    frame = make_house_data()
    model = rt.OLS("price ~ area * town", unseen="average").fit(frame)
    fractions = frame["town"].value_counts(normalize=True)
    expected = sum(
        fraction * model.predict(frame.assign(town=town)) for town, fraction in fractions.items()
    )
    assert_allclose(model.predict(frame.assign(town="Jeju")), expected)


@parametrize_estimators
def test_pickles_predict_and_contain_no_training_rows(estimator):
    frame = make_house_data()
    model = fit_clone(estimator, frame)
    saved = pickle.dumps(model)
    assert frame["noise"].to_numpy()[:4].tobytes() not in saved
    assert_allclose(pickle.loads(saved).predict(frame), model.predict(frame), rtol=0)


@parametrize_estimators
def test_polars_and_single_rows(estimator):
    frame = make_house_data()
    model = fit_clone(estimator, pl.from_pandas(frame))
    expected = fit_clone(estimator, frame).predict(frame)
    assert_allclose(model.predict(pl.from_pandas(frame)), expected)
    assert_allclose(model.predict(frame.iloc[7].to_dict()), expected[7:8])
    assert model.predict(frame[:0]).shape == (0,)


@pytest.mark.parametrize("estimator", [rt.Tree(), rt.Forest(n_estimators=60)], ids=str)
def test_trees_take_weights_and_offsets(estimator):
    frame = make_house_data().assign(w=[1e-6, 1.0] * 100)
    frame.loc[frame["w"] < 1, "price"] += 1000
    model = clone(estimator).set_params(formula="price ~ town + offset(1.5 * area)")
    predicted = model.fit(frame, sample_weight="w").predict(frame)
    assert abs((predicted - frame["price"])[frame["w"] == 1].mean()) < 3
    assert_allclose(model.predict(frame.assign(area=frame["area"] + 10)), predicted + 15)


def test_forest_does_not_depend_on_n_jobs():
    frame = make_house_data()
    serial, parallel = (rt.Forest("price", 40, n_jobs=jobs).fit(frame) for jobs in (1, 2))
    assert np.array_equal(serial.predict(frame), parallel.predict(frame))
    assert serial.oob_rmse_ == parallel.oob_rmse_
    assert np.array_equal(serial.predict(pd.concat([frame] * 50))[-200:], serial.predict(frame))


def test_out_of_bag_error_is_not_optimistic_with_many_levels():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=600), "g": rng.integers(150, size=600)})
    assert rt.Forest("y ~ factor(g)", 100).fit(frame).oob_r2_ < 0


def test_pruning_by_cross_validation_removes_noise():
    frame = make_house_data(300)
    unpruned, pruned = (
        rt.Tree("price ~ noise", 0.001, prune=rule).fit(frame) for rule in (None, "1se")
    )
    assert unpruned.n_leaves_ > 10
    assert pruned.n_leaves_ == 1


def run_naive_search(frame, scope_terms, compute_penalty, direction, start_terms):
    """Return the criterion at each step of a search that refits every candidate's formula."""

    def compute_criterion(terms):
        model = rt.OLS("y ~ " + " + ".join(["1", *map(":".join, terms)])).fit(frame)
        return len(frame) * np.log(model.rss_ / len(frame)) + compute_penalty(model.rank_)

    terms = list(start_terms)
    scores = [compute_criterion(terms)]
    while True:
        candidates = []
        if direction != "forward":
            for term in terms:
                if not any(set(term) < set(other) for other in terms):
                    candidates.append([other for other in terms if other != term])
        if direction != "backward":
            for term in scope_terms:
                marginal_terms = [other for other in scope_terms if set(other) < set(term)]
                if term not in terms and set(marginal_terms) <= set(terms):
                    candidates.append([*terms, term])
        terms = min(candidates, key=compute_criterion, default=terms)
        score = compute_criterion(terms)
        if score >= scores[-1]:
            return scores
        scores.append(score)


@pytest.mark.parametrize(("seed", "direction", "criterion"), [
    (0, "both", "aic"), (1, "backward", "bic"), (2, "forward", "aicc"), (3, "both", "aicc"),
])  # fmt: skip
def test_fast_stepwise_equals_a_naive_refit(seed, direction, criterion):
    frame = make_house_data(70, seed).drop(columns="garden").rename(columns={"price": "y"})
    names = list(frame.columns[:-1])
    row_count = len(frame)
    terms = [term for size in (1, 2) for term in itertools.combinations(names, size)]
    penalty = {
        "aic": lambda k: 2 * k,
        "bic": lambda k: np.log(row_count) * k,
        "aicc": lambda k: 2 * k + 2 * (k + 1) * (k + 2) / (row_count - k - 2),
    }[criterion]
    model = rt.Stepwise("y ~ .^2", direction=direction, criterion=criterion).fit(frame)
    start = [] if direction == "forward" else terms
    assert_allclose(model.trace_["aic"], run_naive_search(frame, terms, penalty, direction, start))
    best = model.candidates_.groupby("step").first()
    assert list(best["action"]) == [*model.trace_["action"][1:], "stay"]
    assert "optimistic" in model.summary()


def test_stepwise_needs_residual_degrees_of_freedom():
    frame = load_dataset("mtcars")
    with pytest.raises(rt.DataError, match=r"56 columns on 32 rows.*forward.*Lasso"):
        rt.Stepwise("mpg ~ .^2").fit(frame)
    assert rt.Stepwise("mpg ~ .^2", direction="forward").fit(frame).df_residual_ > 0


@pytest.mark.parametrize(
    ("row_count", "column_count", "ratio"), [(80, 10, 1), (30, 200, 1), (30, 200, 0.1)]
)
def test_coefficients_at_any_lambda_solve_the_objective(row_count, column_count, ratio):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))
    y = x[:, :3].sum(axis=1) + rng.normal(size=row_count)
    x = (x - x.mean(0)) / x.std(0)
    y = (y - y.mean()) / y.std()
    expected = CoordinateDescent(0.0312, l1_ratio=ratio, tol=1e-13, max_iter=10**6).fit(x, y).coef_
    assert_allclose(
        rt.ElasticNet(l1_ratio=ratio).fit(x, y).coefficients_at(0.0312)[1:], expected, atol=1e-7
    )


def test_one_standard_error_rule_and_end_of_grid():
    frame = load_dataset("cars")
    min_error, one_se = (rt.Ridge("Price", rule=rule).fit(frame) for rule in ("min", "1se"))
    assert one_se.lambda_ == min_error.lambda_1se_ > min_error.lambda_
    assert "end of the grid" in rt.Ridge("Price", lambdas=[1e4, 1e3]).fit(frame).summary()
    assert "end of the grid" not in min_error.summary()


@pytest.mark.parametrize("estimator_class", [rt.Ridge, rt.Lasso, rt.ElasticNet])
@pytest.mark.parametrize("row_count", [30, 300])
def test_default_grid_is_extended_while_its_last_lambda_is_best(estimator_class, row_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count, 1)) + 0.01 * rng.normal(size=(row_count, 40))
    y = 100 * (x[:, 0] - x[:, 1]) + x[:, 2] + 0.01 * rng.normal(size=row_count)
    extended = estimator_class().fit(x, y)
    grid = extended.path_["lambda"]
    # glmnet's grid is geometric, and the extension has a different ratio.
    ratios = grid.to_numpy()[1:] / grid.to_numpy()[:-1]
    default_size = 1 + np.isclose(ratios, ratios[0]).sum()
    assert extended.path_["cv_mse"][:default_size].argmin() == default_size - 1
    assert len(grid) > default_size
    assert extended.lambda_ < grid[default_size - 1]
    # The extension ends only past the minimum, or at the lower limit of lambda.
    assert extended.lambda_ > grid.iloc[-1] or grid.iloc[-1] <= 1e-11 * grid[0]
    explicit = estimator_class(lambdas=grid).fit(x, y)
    assert_allclose(extended.path_, explicit.path_, rtol=1e-5)
    wide = estimator_class(lambdas=grid[0] * np.logspace(0, -9, 200)).fit(x, y)
    assert extended.path_["cv_mse"].min() < 1.02 * wide.path_["cv_mse"].min()


def test_gram_and_qr_blocks_agree_on_poor_conditioning():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150_000, 1)) + rng.normal(size=(150_000, 4)) * [1, 1e-3, 1e-5, 1e-6]
    y = x @ [1, 2, 3, 4] + rng.normal(size=len(x)) * 1e-3
    expected = np.linalg.lstsq(np.column_stack([np.ones(len(x)), x]), y)[0]
    assert_allclose(rt.OLS().fit(x, y).coefficients_["estimate"], expected)


def test_anova_rejects_non_nested_models():
    frame = make_house_data()
    line, curve, other = (
        rt.OLS(f"price ~ {term}").fit(frame) for term in ("area", "poly(area, 2)", "rooms")
    )
    assert_allclose(
        rt.anova(curve, line)["p_value"].iloc[-1], curve.coefficients_["p_value"].iloc[-1]
    )
    with pytest.raises(rt.SettingError, match="not nested"):
        rt.anova(other, curve)
    with pytest.raises(rt.SettingError, match="same"):
        rt.anova(line, rt.OLS("price ~ area + rooms").fit(make_house_data(seed=1)))


def test_normality_test_above_5000_rows():
    frame = make_house_data(6000)
    skewed = frame.assign(price=frame["price"] + np.random.default_rng(0).exponential(20, 6000))
    p_values = [
        rt.residual_tests(rt.OLS("price").fit(data)).loc["dagostino_pearson", "p_value"]
        for data in (frame, skewed)
    ]
    assert p_values[0] > 0.01 > 1e-10 > p_values[1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (rt.Stepwise("price", direction="bakward"), "Did you mean 'backward'"),
        (rt.Stepwise("price ~ area", lower="~ rooms"), "lower has 'rooms'"),
        (rt.Lasso("price", lambdas=[-1]), "Each lambda"),
        (rt.Lasso("price", cv=[1, 2]), "2 fold labels for 200 rows"),
        (rt.OLS("price", cluster="twn"), "Did you mean 'town'"),
        (rt.Forest("price", 0), "n_estimators"),
    ],
    ids=range(6),
)
def test_invalid_parameters_raise(model, message):
    with pytest.raises(rt.RegtrackError, match=message):
        model.fit(make_house_data())


@pytest.mark.parametrize(
    "formula", ["crop ~ soil * feed", "crop ~ soil:feed", "crop ~ 0 + soil:feed"]
)
def test_unseen_level_combination_predicts_nan(formula):
    frame = pd.DataFrame(
        {"soil": ["clay"] * 2 + ["sand"] * 4, "feed": ["low"] * 4 + ["high"] * 2}
    ).assign(crop=[9, 11, 19, 21, 49, 51])
    new = pd.DataFrame({"soil": ["clay", "sand"], "feed": "high"})
    model = rt.OLS(formula).fit(frame)
    with pytest.warns(rt.RegtrackWarning, match="cannot determine row '0'"):
        assert_allclose(model.predict(new, "confidence")["fit"], [np.nan, 50])
    with pytest.warns(rt.RegtrackWarning, match="may be inaccurate"):
        assert np.isfinite(model.set_params(unseen="average").predict(new)).all()


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_row_that_violates_an_alias_predicts_nan(scale):
    frame = make_house_data().assign(total=lambda f: scale * (f["area"] + f["rooms"]), year=2024)
    model = rt.OLS("price ~ area + rooms + total + year").fit(frame, sample_weight=[scale] * 200)
    expected = rt.OLS("price ~ area + rooms").fit(frame).predict(frame)
    assert_allclose(model.predict(frame[["area", "rooms"]]), expected)
    frame.loc[3, "total"] += scale
    frame.loc[4, "year"] += 1
    expected[[3, 4]] = np.nan
    assert_allclose(model.predict(frame), expected)


def test_estimability_check_with_large_values_and_a_single_level():
    frame = pd.DataFrame(
        {"start": 1.7e9 + 5000 * np.arange(6), "duration": [10, 200, 35, 120, 60, 280]}
    )
    frame = frame.assign(end=frame["start"] + frame["duration"], y=frame["duration"], site="a")
    model = rt.OLS("y ~ start + duration + end + site").fit(frame)
    assert rt.alias(model)["equation"].tolist() == ["end = start + duration"]
    frame.loc[0, "end"] += 30
    frame.loc[1, "site"] = "b"
    assert_allclose(model.predict(frame), [np.nan, np.nan, 35, 120, 60, 280])


def test_a_number_in_relevel_is_a_position():
    frame = pd.DataFrame({"children": [0, 0, 1, 1, 2, 2], "spend": [9, 11, 19, 21, 39, 41]})

    def fit_intercept(ref):
        model = rt.OLS(f"spend ~ relevel(factor(children), ref = {ref})").fit(frame)
        return model.coefficients_["estimate"].iloc[0]

    assert_allclose([fit_intercept(2), fit_intercept("'2'")], [20, 40])
    for ref in (0, 1.5, 4):
        with pytest.raises(rt.RegtrackError, match=r"position|no such level"):
            fit_intercept(ref)


def test_few_clusters_do_not_inflate_prediction_intervals():
    frame = make_house_data(3000)
    clustered = rt.OLS("price ~ area + rooms + town", cluster="garden").fit(frame)
    bounds = clustered.predict(frame, "prediction")
    # With two clusters, the t quantile on one degree of freedom would be 12.7.
    assert_allclose((bounds["upper"] - bounds["fit"]).median() / clustered.sigma_, 2.1, atol=0.15)
    assert 0.94 < frame["price"].between(bounds["lower"], bounds["upper"]).mean() < 0.98


def test_failed_refit_preserves_the_previous_fit():
    frame = make_house_data().assign(site=["a"] + ["b"] * 199)
    model = rt.OLS("price ~ area + site").fit(frame)
    coefficients = model.coefficients_
    rss = model.rss_
    predictions = model.predict(frame)
    with pytest.raises(rt.DataError, match="leverage 1"):
        model.set_params(se="hc3").fit(frame.assign(price=frame["price"] ** 2))
    assert model.coefficients_ is coefficients
    assert model.rss_ == rss
    assert_allclose(model.predict(frame), predictions)


@pytest.mark.slow
def test_numba_kernels_work_without_a_writable_cache(tmp_path):
    # A file at each cache directory's path prevents even root from writing there.
    package = shutil.copytree(ROOT / "regtrack", "regtrack", ignore=shutil.ignore_patterns("__py*"))
    for blocked in (f"{package}/solvers/trees/__pycache__", "home"):
        (tmp_path / blocked).touch()
    code = (
        "import numpy, regtrack; x = numpy.arange(40.0)[:, None]; print(regtrack.__file__)\n"
        "print(regtrack.Forest().fit(x, x[:, 0] > 20).predict(x[-1:]))"
    )
    stdout, stderr = start_python(code, env={"HOME": str(tmp_path / "home")}).communicate()
    assert (stdout.split(), stderr) == ([str(tmp_path / "regtrack/__init__.py"), "[1.]"], "")
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("value", [0.1, 5.0, 19.99])
def test_trees_fit_a_constant_response(value):
    frame = pd.DataFrame({"x": range(100), "y": value})
    assert np.isnan(rt.Forest("y ~ x", 60).fit(frame).oob_r2_)
    assert rt.Tree("y ~ x").fit(frame).pruning_[["error", "cv_error"]].to_numpy().tolist() == [
        [0, 0]
    ]
