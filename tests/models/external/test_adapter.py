"""Tests that third-party models predict the same after they are logged and served."""

import lightgbm
import mlflow
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from external_helpers import (
    BOOSTER,
    POLICIES,
    TEST,
    TRAIN,
    get_model_directory,
    load_pyfunc,
    run_study,
)
from helpers import assert_allclose
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    LinearRegression,
    RidgeCV,
)
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from threadpoolctl import threadpool_info, threadpool_limits

import regtrack as rt
from regtrack.models.external.adapter import Regressor


def test_third_party_models_are_scored_and_served(store, set_tracking_uri):
    numeric_columns = ["area", "rooms"]
    x = TRAIN[numeric_columns]
    y = TRAIN["price"]
    encoder = make_column_transformer(
        (OneHotEncoder(drop="first"), ["town"]), remainder="passthrough"
    )
    categorical_x = TRAIN.drop(columns="price").astype({"town": "category"})
    lightgbm_params = {"verbose": -1, "num_threads": 1}
    fitted = {
        "sklearn": LinearRegression().fit(x[numeric_columns[::-1]], y),
        "statsmodels": sm.OLS(y, sm.add_constant(x)).fit(),
        "formula": smf.ols("np.log(price) ~ area + town", TRAIN).fit(),
        "lightgbm": lightgbm.LGBMRegressor(n_estimators=20, **lightgbm_params).fit(
            categorical_x, y
        ),
        "regtrack": rt.Stepwise("log(price) ~ .").fit(TRAIN),
        "booster": lightgbm.train(lightgbm_params, lightgbm.Dataset(x, y), 20),
    }
    expected = {
        "sklearn": fitted["sklearn"].predict(TEST[numeric_columns[::-1]]),
        "statsmodels": fitted["statsmodels"].predict(sm.add_constant(TEST[numeric_columns])),
        "formula": np.exp(fitted["formula"].predict(TEST)),
        "lightgbm": fitted["lightgbm"].predict(
            TEST.drop(columns="price").astype({"town": "category"})
        ),
        "regtrack": fitted["regtrack"].predict(TEST),
        "booster": fitted["booster"].predict(TEST[numeric_columns]),
        "arrays": rt.OLS("price ~ area + rooms").fit(TRAIN).predict(TEST),
        "encoded": rt.OLS("log(price) ~ area * town").fit(TRAIN).predict(TEST),
        "pipeline": rt.OLS("price").fit(TRAIN).predict(TEST),
    }
    with rt.run(pl.from_pandas(TRAIN), "price", test=TEST, models={}, cv=3) as run:
        for name, model in fitted.items():
            assert run.log(name, model) is model
        run.log("arrays", LinearRegression().fit(x.to_numpy(), y), "price ~ area + rooms")
        run.fit("encoded", LinearRegression(), "log(price) ~ area * town", tags={"by": "hand"})
        run.fit("pipeline", make_pipeline(encoder, LinearRegression()))
    assert not run.failed
    assert {check.model for check in run.checks if check.code == "unverified_rows"} == {
        *fitted,
        "arrays",
    }
    assert run.best == "pipeline"
    assert (
        rt.load_model(run.leaderboard["model_uri"]["regtrack"]).summary()
        == fitted["regtrack"].summary()
    )
    set_tracking_uri(store)
    for name, predicted in expected.items():
        row = run.leaderboard.loc[name]
        assert_allclose(row["test_mse"], np.mean((TEST["price"] - predicted) ** 2))
        assert_allclose(mlflow.pyfunc.load_model(row["model_uri"]).predict(TEST), predicted)


def make_encoding_pipeline(regressor, *area_steps, **encoder_options):
    """Build a pipeline that one-hot encodes `town` and applies `area_steps` to `area`."""
    area_transformer = make_pipeline(*area_steps) if area_steps else "passthrough"
    columns = make_column_transformer(
        (OneHotEncoder(**encoder_options), ["town"]), (area_transformer, ["area"])
    )
    return make_pipeline(columns, regressor)


# Missing values and unseen levels.

INCOMPLETE_TRAIN = TRAIN.assign(
    area=TRAIN["area"].mask(TRAIN.index % 5 == 0),
    town=TRAIN["town"].mask(TRAIN.index % 7 == 0),
    price=TRAIN["price"] + 500 * (TRAIN.index % 5 == 0),
)


def test_missing_values_are_not_imputed_for_a_logged_model(store):
    x = INCOMPLETE_TRAIN[["area", "town"]]
    y = INCOMPLETE_TRAIN["price"]
    categorical_x = x.astype({"town": "category"})
    inputs = {"boosted": x[["area"]], "imputing": x, "lightgbm": categorical_x}
    fitted = {
        "boosted": clone(BOOSTER),
        "imputing": make_encoding_pipeline(LinearRegression(), SimpleImputer(strategy="constant")),
        "lightgbm": lightgbm.LGBMRegressor(n_estimators=10, verbose=-1, n_jobs=1),
    }
    strict = LinearRegression().fit(TRAIN[["area"]], y)
    with run_study(INCOMPLETE_TRAIN, "price ~ area + town", impute=True) as run:
        for name, model in fitted.items():
            run.log(name, model.fit(inputs[name], y))
        run.log("strict", strict)
    for name, model in fitted.items():
        assert_allclose(
            load_pyfunc(run, name).predict(INCOMPLETE_TRAIN), model.predict(inputs[name])
        )
    assert list(run.failed) == ["strict"]
    assert (
        "missing values in 'area', which the fitted model does not accept" in run.failed["strict"]
    )

    with run_study(INCOMPLETE_TRAIN, "price ~ area") as run:
        run.log("strict", strict)
        run.log("boosted", fitted["boosted"])
    assert np.array_equal(
        np.isnan(load_pyfunc(run, "strict").predict(INCOMPLETE_TRAIN)), x["area"].isna()
    )
    assert_allclose(
        load_pyfunc(run, "boosted").predict(INCOMPLETE_TRAIN),
        fitted["boosted"].predict(x[["area"]]),
    )


def test_study_imputes_only_for_models_that_reject_missing_values(store):
    imputing = make_encoding_pipeline(LinearRegression(), SimpleImputer(add_indicator=True))
    models = {"boosted": BOOSTER, "imputing": imputing, "linear": LinearRegression()}
    run = run_study(
        INCOMPLETE_TRAIN, "price ~ area + town", models=models, impute=True, cv=3, test_size=0
    )
    x = INCOMPLETE_TRAIN[["area", "town"]]
    y = INCOMPLETE_TRAIN["price"]
    dummies = pd.get_dummies(x, drop_first=True, dummy_na=True, dtype=float)
    dummies["area_is_missing"] = x["area"].isna()
    imputed = dummies.fillna(x["area"].mean())
    expected = {
        "boosted": clone(BOOSTER).fit(dummies, y).predict(dummies),
        "imputing": clone(imputing).fit(x, y).predict(x),
        "linear": LinearRegression().fit(imputed, y).predict(imputed),
    }
    for name, predicted in expected.items():
        predicted[x.isna().all(axis=1)] = np.nan  # every input is missing
        assert_allclose(run.models[name].predict(INCOMPLETE_TRAIN), predicted)
        assert_allclose(load_pyfunc(run, name).predict(INCOMPLETE_TRAIN), predicted)
    # A missing area adds 500 to the price, which a fold can fit only if missingness is encoded.
    assert run.leaderboard["cv_rmse"][list(models)].max() < 60


def test_pipeline_receives_missing_values_only_in_columns_that_accept_them():
    columns = make_column_transformer(
        (SimpleImputer(add_indicator=True), ["area"]), remainder="passthrough"
    )
    pipeline = make_pipeline(columns, LinearRegression())
    data = INCOMPLETE_TRAIN.assign(
        noise=INCOMPLETE_TRAIN["noise"].mask(INCOMPLETE_TRAIN.index % 3 == 0)
    )
    imputed = data[["area", "noise"]].fillna({"noise": data["noise"].mean()})
    model = Regressor(pipeline, "price ~ area + noise", impute=True).fit(data)
    expected = clone(pipeline).fit(imputed, data["price"]).predict(imputed)
    # Both inputs are missing in every 15th row.
    assert_allclose(model.predict(data), np.where(data.index % 15, expected, np.nan))


@pytest.mark.parametrize(
    "wrapper", [GridSearchCV(rt.Tree(), {"cp": [0.2, 0.3]}, cv=2), make_pipeline(rt.Tree(cp=0.2))]
)
def test_wrapped_regtrack_model_does_not_drop_incomplete_rows(wrapper):
    data = TRAIN.assign(noise=TRAIN["noise"].mask(TRAIN.index % 3 == 0))
    imputed = data[["area", "noise"]].fillna(data["noise"].mean())
    model = Regressor(wrapper, "price ~ area + noise", impute=True).fit(data)
    assert_allclose(
        model.predict(data), clone(wrapper).fit(imputed, data["price"]).predict(imputed)
    )


def test_predict_handles_missing_values_after_training_on_complete_rows():
    x = INCOMPLETE_TRAIN[["area"]]
    reference = clone(BOOSTER).fit(TRAIN[["area"]], TRAIN["price"])
    assert_allclose(Regressor(BOOSTER, "price ~ area").fit(TRAIN).predict(x), reference.predict(x))
    strict = Regressor(LinearRegression(), "price ~ area").fit(TRAIN)
    assert np.array_equal(np.isnan(strict.predict(x)), x["area"].isna())


@pytest.mark.parametrize("dtype", [object, "category"])
def test_unseen_level_is_passed_to_the_estimator(dtype):
    train = TRAIN.astype({"town": dtype})
    new_rows = TEST.assign(town=TEST["town"].mask(TEST.index % 2 == 1, "Jeju"))
    tolerant = make_encoding_pipeline(RidgeCV(), handle_unknown="ignore")
    model = Regressor(tolerant, "price ~ area + town").fit(train)
    assert_allclose(
        model.predict(new_rows), clone(tolerant).fit(train, train["price"]).predict(new_rows)
    )

    strict = Regressor(make_encoding_pipeline(RidgeCV()), "price ~ area + town").fit(train)
    with pytest.raises(rt.DataError, match="town has the level 'Jeju' in row 1,"):
        strict.predict(new_rows)
    most_frequent = new_rows.replace({"town": {"Jeju": TRAIN["town"].mode()[0]}})
    assert_allclose(
        strict.set_params(unseen="average").predict(new_rows), strict.predict(most_frequent)
    )


def test_logged_model_predicts_levels_that_are_absent_from_the_study(store):
    reference = smf.ols("price ~ area + town", TRAIN).fit()
    run = run_study(TRAIN[TRAIN["town"] != "Seoul"], "price")
    run.log("logged", reference)
    new_rows = TEST.assign(town=TEST["town"].mask(TEST.index == 0, "Jeju"))
    assert_allclose(load_pyfunc(run, "logged").predict(TEST), reference.predict(TEST))
    assert_allclose(
        load_pyfunc(run, "logged").predict(new_rows, {"unseen": "average"})[1:],
        reference.predict(TEST)[1:],
    )


# Verification.


class LossyPickleRegressor(LinearRegression):
    """A regressor that loses its intercept when it is pickled."""

    def __getstate__(self):
        return {**vars(self), "intercept_": 0.0}


class DtypeSensitiveRegressor(LinearRegression):
    """A regressor whose predictions depend on a dtype that regtrack does not preserve."""

    def predict(self, X):
        return super().predict(X) + (X["rooms"].dtype == np.int8)


def test_logging_fails_if_the_saved_model_predicts_differently(store):
    data = TRAIN.astype({"rooms": np.int8})
    x = data[["area", "rooms"]]
    y = data["price"]
    irreproducible_models = {
        "lossy": LossyPickleRegressor().fit(x, y),
        "typed": DtypeSensitiveRegressor().fit(x, y),
        "reordered": sm.OLS(y.to_numpy(), sm.add_constant(x.to_numpy()[:, ::-1])).fit(),
        "scaled": sm.OLS(y, sm.add_constant(x / x.std())).fit(),
    }
    with run_study(data, "price ~ area + rooms") as run:
        for name, model in irreproducible_models.items():
            assert run.log(name, model) is None
    for name in irreproducible_models:
        assert "would not be the model that was logged: it differs in" in run.failed[name]
        assert pd.isna(run.leaderboard["model_uri"][name])


@pytest.mark.filterwarnings("ignore")
def test_statsmodels_fit_is_rejected_if_its_training_rows_cannot_be_removed(store):
    groups = np.arange(len(POLICIES)) // 20
    with run_study(POLICIES, "claims ~ x") as run:
        run.log("mixed", smf.mixedlm("claims ~ x", POLICIES, groups=groups).fit())
        run.log("lasso", smf.ols("claims ~ x", POLICIES).fit_regularized(alpha=0.01))
    for name in ("mixed", "lasso"):
        assert "cannot remove the training rows" in run.failed[name]


# User-defined subclasses of regtrack's models.


class AnnotatedOLS(rt.OLS):
    def __init__(self, formula=None, *, remark="", impute=False):
        super().__init__(formula, impute=impute)
        self.remark = remark


class CappedOLS(rt.OLS):
    def predict(self, X):
        return np.minimum(super().predict(X), 250)


def test_subclass_is_restored_with_its_type_or_is_rejected(store):
    class LocalOLS(rt.OLS):
        pass

    rejected_models = {
        "overrides predict()": CappedOLS("price"),
        "could not be imported": LocalOLS("price"),
        "cannot be stored": AnnotatedOLS("price", remark=object),
    }
    with run_study(
        TRAIN, "price", models={"fitted": AnnotatedOLS(remark="mine"), **rejected_models}
    ) as run:
        run.log("logged", AnnotatedOLS("price", remark="mine").fit(TRAIN))
        run.log("logged capped", CappedOLS("price").fit(TRAIN))
    for name in ("fitted", "logged"):
        loaded = rt.load_model(get_model_directory(run, name))
        assert (type(loaded), loaded.remark) == (AnnotatedOLS, "mine")
        assert_allclose(loaded.predict(TEST), run.models[name].predict(TEST))
    for cause in rejected_models:
        assert cause in run.failed[cause]
    assert "overrides predict()" in run.failed["logged capped"]


class ThreadCountRecorder(LinearRegression):
    def fit(self, X, y):
        pools = threadpool_info()
        self.threads_ = {pool["num_threads"] for pool in pools if pool["user_api"] == "blas"}
        return super().fit(X, y)


def test_study_does_not_limit_blas_threads_of_a_third_party_estimator(store):
    with threadpool_limits(2, "blas"):
        run = run_study(
            TRAIN, "price", models={"ols": "ols", "first": ThreadCountRecorder()}, n_jobs=2
        )
        run.fit("later", ThreadCountRecorder())
    for name in ("first", "later"):
        assert run.models[name].estimator_.threads_ == {2}
