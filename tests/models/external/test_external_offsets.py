"""Tests of offsets in third-party models, and of the inference of their links."""

import lightgbm
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from external_helpers import (
    BOOSTER,
    NEW_POLICIES,
    POLICIES,
    load_pyfunc,
    make_policy_data,
    run_study,
)
from helpers import assert_allclose
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, VotingRegressor
from sklearn.linear_model import (
    GammaRegressor,
    LinearRegression,
    PoissonRegressor,
    TweedieRegressor,
)
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import regtrack as rt
from regtrack.models.external.adapter import Regressor

COUNT_FORMULA = "claims ~ x + offset(log(years))"
COST_FORMULA = "cost ~ x + offset(log(years))"
POISSON = sm.families.Poisson()


def test_statsmodels_exposure_and_offset_are_recovered(store, tmp_path):
    data = POLICIES.set_axis([f"customer{index}@example.org" for index in range(400)])
    subset = data.iloc[::2]
    x = sm.add_constant(data[["x"]])
    years = data["years"]
    offset_arguments = {"exposure": years, "offset": data["load"]}
    fitted = {
        "exposure": smf.glm("claims ~ x", subset, family=POISSON, exposure=subset["years"]).fit(),
        "offset": smf.poisson("claims ~ x", data, offset=np.log(years)).fit(disp=0),
        "both": sm.GLM(data["claims"], x, POISSON, **offset_arguments).fit(),
        "gee": smf.gee(
            "claims ~ x", np.arange(400) // 4, data, family=POISSON, exposure=years
        ).fit(),
    }
    other_data = make_policy_data(300, 2)
    arrays = sm.add_constant(other_data[["x"]].to_numpy())
    other_data_model = sm.GLM(
        other_data["claims"], arrays, POISSON, exposure=other_data["years"]
    ).fit()
    with run_study(data, "claims ~ x") as run:
        for name, model in fitted.items():
            run.log(name, model)
        run.log("explicit", other_data_model, COUNT_FORMULA)
        run.log("unknown", other_data_model)
        run.log("no column", smf.glm("claims ~ x", data, family=POISSON, exposure=years * 12).fit())
        run.log("wrong", fitted["exposure"], "claims ~ x + offset(years)")
        run.log("none", smf.glm("claims ~ x", data, family=POISSON).fit(), COUNT_FORMULA)
    assert run.failed.keys() == {"unknown", "no column", "wrong", "none"}
    assert "fitted with an exposure, which matches no column" in run.failed["no column"]
    assert "years is not the exposure" in run.failed["wrong"]
    for name, model in {**fitted, "explicit": other_data_model}.items():
        inputs = sm.add_constant(NEW_POLICIES[["x"]])
        offset = np.log(NEW_POLICIES["years"])
        if name == "both":
            offset += NEW_POLICIES["load"]
        assert_allclose(
            load_pyfunc(run, name).predict(NEW_POLICIES), model.predict(inputs, offset=offset)
        )
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("model.statsmodels"))
    assert stored
    assert b"@example.org" not in stored
    for value in (*np.log(years), *data["load"], *data["x"]):
        assert np.float64(value).tobytes() not in stored


@pytest.mark.parametrize("objective", ["poisson", "regression"])
def test_lightgbm_init_score_requires_an_offset_in_the_formula(store, objective):
    x = POLICIES[["x"]]
    y = POLICIES["claims"]
    init_score = np.log(POLICIES["years"])
    settings = {"objective": objective, "verbose": -1, "num_threads": 1}
    fitted = {
        "wrapper": lightgbm.LGBMRegressor(n_estimators=5, **settings).fit(
            x, y, init_score=init_score
        ),
        "booster": lightgbm.train(settings, lightgbm.Dataset(x, y, init_score=init_score), 5),
    }
    with run_study(POLICIES, "claims ~ x") as run:
        for name, model in fitted.items():
            run.log(name, model, COUNT_FORMULA)
            run.log(f"{name} without formula", model)
        run.log("zero offset", fitted["wrapper"], "claims ~ x + offset(0 * x)")
    assert_allclose(
        load_pyfunc(run, "zero offset").predict(NEW_POLICIES),
        fitted["wrapper"].predict(NEW_POLICIES[["x"]]),
    )
    for name, model in fitted.items():
        raw_score = model.predict(NEW_POLICIES[["x"]], raw_score=True) + np.log(
            NEW_POLICIES["years"]
        )
        assert_allclose(
            load_pyfunc(run, name).predict(NEW_POLICIES),
            np.exp(raw_score) if objective == "poisson" else raw_score,
        )
        assert "trained with an init_score" in run.failed[f"{name} without formula"]


def test_xgboost_base_margin_requires_an_offset_in_the_formula(store):
    xgboost = pytest.importorskip("xgboost")
    x = POLICIES[["x"]]
    y = POLICIES["claims"]
    years = POLICIES["years"]
    unfitted = xgboost.XGBRegressor(objective="count:poisson", n_estimators=20, n_jobs=1)
    margin = clone(unfitted).fit(x, y, base_margin=np.log(years))
    rates = clone(unfitted).fit(x, y / years, sample_weight=years)
    with run_study(POLICIES, "claims ~ x") as run:
        run.log("margin", margin, COUNT_FORMULA)
        run.log("booster", margin.get_booster(), COUNT_FORMULA)
        run.log("rates", rates, COUNT_FORMULA)
        run.log("no offset", clone(unfitted).set_params(subsample=0.5).fit(x, y))
        run.log("without formula", margin)
    assert list(run.failed) == ["without formula"]
    assert "base_margin" in run.failed["without formula"]
    expected = margin.predict(NEW_POLICIES[["x"]], base_margin=np.log(NEW_POLICIES["years"]))
    assert_allclose(load_pyfunc(run, "margin").predict(NEW_POLICIES), expected)
    assert_allclose(load_pyfunc(run, "booster").predict(NEW_POLICIES), expected)
    assert_allclose(
        load_pyfunc(run, "rates").predict(NEW_POLICIES),
        rates.predict(NEW_POLICIES[["x"]]) * NEW_POLICIES["years"],
    )


UNPENALIZED_PARAMS = {"alpha": 0, "tol": 1e-12, "solver": "newton-cholesky"}
LOG_LINK = sm.families.links.Log()
POISSON_PIPELINE = make_pipeline(StandardScaler(), PoissonRegressor(**UNPENALIZED_PARAMS))


@pytest.mark.parametrize(
    ("estimator", "family"),
    [
        (PoissonRegressor(**UNPENALIZED_PARAMS), POISSON),
        (GammaRegressor(**UNPENALIZED_PARAMS), sm.families.Gamma(LOG_LINK)),
        (
            TweedieRegressor(power=1.5, **UNPENALIZED_PARAMS),
            sm.families.Tweedie(LOG_LINK, var_power=1.5),
        ),
        (POISSON_PIPELINE, POISSON),
        (GridSearchCV(POISSON_PIPELINE, {"poissonregressor__max_iter": [99, 100]}, cv=2), POISSON),
        (TransformedTargetRegressor(POISSON_PIPELINE), POISSON),
        (LinearRegression(), sm.families.Gaussian()),
        (TransformedTargetRegressor(transformer=StandardScaler()), sm.families.Gaussian()),
    ],
)
def test_offset_is_applied_on_the_link_scale(estimator, family):
    weights = 1 + POLICIES.index % 3
    offset = np.log(POLICIES["years"])
    glm = smf.glm("cost ~ x", POLICIES, family=family, offset=offset, var_weights=weights)
    expected = glm.fit(tol=1e-13).predict(NEW_POLICIES, offset=np.log(NEW_POLICIES["years"]))
    assert_allclose(
        Regressor(estimator, COST_FORMULA)
        .fit(POLICIES, sample_weight=weights)
        .predict(NEW_POLICIES),
        expected,
    )


def test_offset_is_multiplicative_for_a_log_target_or_a_log_link_booster(store):
    models = {
        "target": TransformedTargetRegressor(func=np.log, inverse_func=np.exp),
        "sklearn": HistGradientBoostingRegressor(loss="gamma", max_iter=5),
        "lightgbm": lightgbm.LGBMRegressor(objective="tweedie", n_estimators=5, verbose=-1),
    }
    run = run_study(POLICIES, COST_FORMULA, models=models, cv=2, test_size=0)
    log_model = rt.OLS("log(cost) ~ x + offset(log(years))").fit(POLICIES)
    assert_allclose(run.models["target"].predict(NEW_POLICIES), log_model.predict(NEW_POLICIES))
    for name in models:
        doubled = load_pyfunc(run, name).predict(
            NEW_POLICIES.assign(years=2 * NEW_POLICIES["years"])
        )
        assert_allclose(doubled, 2 * run.models[name].predict(NEW_POLICIES))


class UnknownLinkRegressor(RegressorMixin, BaseEstimator):
    def predict(self, X):
        raise NotImplementedError


@pytest.mark.parametrize(
    "estimator",
    [
        UnknownLinkRegressor(),
        TransformedTargetRegressor(func=np.log1p, inverse_func=np.expm1),
        GridSearchCV(BOOSTER, {"loss": ["poisson", "squared_error"]}),
        GridSearchCV(
            POISSON_PIPELINE, {"poissonregressor": [PoissonRegressor(), LinearRegression()]}
        ),
        VotingRegressor([("a", PoissonRegressor()), ("b", LinearRegression())]),
        lightgbm.LGBMRegressor(objective="cross_entropy"),
    ],
)
def test_offset_is_rejected_if_the_link_is_unknown(estimator):
    with pytest.raises(rt.SettingError, match="cannot take the formula's offset"):
        Regressor(estimator, COUNT_FORMULA).fit(POLICIES)
