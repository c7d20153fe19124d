"""Fitting time of the linear estimators on a frame, formula handling included."""

import statsmodels.api as sm
from sklearn.linear_model import LassoCV, RidgeCV

import regtrack as rt

from . import shapes
from .timing import print_header, print_row, time_call, time_fit, time_r_call


def compare_stepwise():
    boston = shapes.load_boston()
    r_call = "stepAIC(lm(y ~ .^2, d), direction = 'both', trace = 0)"
    seconds = time_fit(rt.Stepwise("y ~ .^2"), boston)
    peers = {"`stepAIC`": time_r_call(boston, r_call, "MASS")}
    print_row("Stepwise both ways, Boston `.^2`", seconds, peers)

    r_call = "step(lm(y ~ ., d), direction = 'backward', trace = 0)"
    frames = {
        "20,000 x 40": shapes.make_numeric_data(20_000, 40),
        "20,000 rows, 12 factors": shapes.make_factor_data(20_000),
    }
    for name, frame in frames.items():
        seconds = time_fit(rt.Stepwise("y", direction="backward"), frame)
        print_row(f"Stepwise backward, {name}", seconds, {"`step`": time_r_call(frame, r_call)})

    large_frame = shapes.make_numeric_data(1_000_000, 200)
    seconds = time_fit(rt.Stepwise("y"), large_frame)
    print_row(
        "Stepwise, 1,000,000 x 200", seconds, {"`rt.OLS`": time_fit(rt.OLS("y"), large_frame)}
    )


def compare_regressions(name, frame):
    x, y = shapes.to_arrays(frame)
    peers = {
        "`lm`": time_r_call(frame, "summary(lm(y ~ ., d))"),
        "statsmodels": time_call(lambda: sm.OLS(y, sm.add_constant(x)).fit().pvalues),
    }
    print_row(f"OLS, {name}", time_fit(rt.OLS("y"), frame), peers)

    peers = {
        "`cv.glmnet`": time_r_call(frame, "cv.glmnet(x, y)", "glmnet"),
        "`LassoCV`": time_call(lambda: LassoCV(cv=10).fit(x, y)),
    }
    print_row(f"Lasso, {name}", time_fit(rt.Lasso("y"), frame), peers)

    ridge = rt.Ridge("y").fit(frame)
    alphas = ridge.path_["lambda"].to_numpy() * len(y) / y.std()
    peers = {
        "`cv.glmnet`": time_r_call(frame, "cv.glmnet(x, y, alpha = 0)", "glmnet"),
        "`RidgeCV`, same grid": time_call(lambda: RidgeCV(alphas).fit(x, y)),
    }
    print_row(f"Ridge, {name}", time_fit(ridge, frame), peers)


def main():
    print_header()
    compare_stepwise()
    compare_regressions("200,000 x 100", shapes.make_numeric_data(200_000, 100))
    compare_regressions("100,000 rows, 12 factors", shapes.make_factor_data(100_000))
    compare_regressions(
        "100,000 x 60, badly conditioned", shapes.make_numeric_data(100_000, 60, common_scale=3000)
    )
    compare_regressions("Boston", shapes.load_boston())
