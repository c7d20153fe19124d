"""Fitting time of GLMs and GAMs on a frame, formula handling included."""

import numpy as np
import pandas as pd

import regtrack as rt

from . import shapes
from .peers.environments import run_peer
from .timing import print_header, print_row, time_fit, time_r_call

R_SPARSE_MATRIX = "x <- Matrix::sparse.model.matrix(y ~ ., d)[, -1]"


def time_glum(frame, family):
    frame.to_parquet("glum.parquet")
    return run_peer("glum", family)


def compare_count_models():
    claims = shapes.make_count_data(500_000)
    peers = {
        "glum": time_glum(claims, "poisson"),
        "`glm`": time_r_call(claims, "summary(glm(y ~ ., poisson, d))"),
    }
    seconds = time_fit(rt.GLM("y ~ .", "poisson"), claims)
    print_row("Poisson, 500,000 rows, 10 numbers, 5 factors", seconds, peers)

    subset = claims[:100_000]
    r_call = f"{{{R_SPARSE_MATRIX}; glmnet::cv.glmnet(x, y, family = 'poisson')}}"
    seconds = time_fit(rt.Lasso("y ~ .", family="poisson"), subset)
    peers = {"sparse `cv.glmnet`": time_r_call(subset, r_call, "Matrix")}
    print_row("Poisson lasso, 10 folds, 100,000 of those rows", seconds, peers)

    subset = claims[:20_000]
    seconds = time_fit(rt.GLM("y ~ .", "negative_binomial"), subset)
    peers = {"`glm.nb`": time_r_call(subset, "summary(glm.nb(y ~ ., d))", "MASS")}
    print_row("Negative binomial, 20,000 of them", seconds, peers)

    subset = claims[:5000]
    seconds = time_fit(rt.Stepwise("y ~ .", family="poisson"), subset)
    peers = {"`step`": time_r_call(subset, "step(glm(y ~ ., poisson, d), trace = 0)")}
    print_row("Poisson stepwise, 5,000 of them", seconds, peers)


def compare_logistic_and_gamma():
    frame = shapes.make_numeric_data(200_000, 50)
    frame["y"] = (frame["y"] > 0).astype(float)
    seconds = time_fit(rt.GLM("y ~ .", "binomial"), frame)
    print_row("Logistic, 200,000 x 50", seconds, {"glum": time_glum(frame, "binomial")})

    boston = shapes.load_boston()
    r_call = "for (i in 1:50) summary(glm(y ~ ., Gamma('log'), d))"
    peers = {"glum": time_glum(boston, "gamma"), "`glm`": time_r_call(boston, r_call, repeats=50)}
    print_row("Gamma, Boston", time_fit(rt.GLM("y ~ .", "gamma", "log"), boston), peers)


def compare_smooths():
    formula = "y ~ " + " + ".join(f"s(x{index}, bs = 'cr')" for index in range(8))
    for family, row_count in (("gaussian", 200_000), ("poisson", 200_000), ("gaussian", 1000)):
        frame = shapes.make_smooth_data(row_count, 8, family)
        seconds = time_fit(rt.GAM(formula, family), frame)
        r_arguments = f"{formula}, {family}, d"
        peers = {"`bam`": time_r_call(frame, f"bam({r_arguments})", "mgcv")}
        print_row(f"GAM, {family}, {row_count:,} rows, 8 smooths", seconds, peers)

        r_arguments += ", discrete = TRUE"
        two_thread_seconds = time_r_call(frame, f"bam({r_arguments}, nthreads = 2)", "mgcv")
        one_thread_seconds = time_r_call(frame, f"bam({r_arguments})", "mgcv")
        peers = {"discrete `bam`": one_thread_seconds, "on two threads": two_thread_seconds}
        print_row("The same", seconds, peers)


def compare_random_intercept():
    rng = np.random.default_rng(3)
    frame = shapes.make_numeric_data(200_000, 4)
    group_codes = rng.integers(2000, size=200_000)
    frame["y"] += rng.normal(size=2000)[group_codes]
    frame["g"] = pd.Series(group_codes).map("g{}".format)
    formula = "y ~ x0 + x1 + x2 + x3 + (1 | g)"
    seconds = time_fit(rt.GAM(formula), frame)
    peers = {"`lmer`": time_r_call(frame, f"lmer({formula}, d)", "lme4")}
    print_row("Random intercept, 200,000 rows, 2,000 groups", seconds, peers)


def main():
    print_header()
    compare_count_models()
    compare_logistic_and_gamma()
    compare_smooths()
    compare_random_intercept()
