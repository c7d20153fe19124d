"""The cars study, from screening to the lasso. `regtrack run cars.toml` is the same as a file."""

from pathlib import Path

import numpy as np
import pandas as pd

import regtrack as rt

data_directory = Path(__file__).parent / "data"
train = rt.read(data_directory / "cars_train.csv")
test = rt.read(data_directory / "cars_test.csv")

# Screening. The published study used all 804 rows; run(screen=True) uses the training rows only.
cars = pd.concat([train, test])
print("Correlated over 0.90:", rt.find_correlation(cars, 0.9))
print("Correlated over 0.75:", rt.find_correlation(cars, 0.75))
print("Linear combinations:", rt.find_linear_combos(cars).remove)

# One more column is a combination once there is an intercept.
print(rt.alias(rt.OLS("Price ~ . - coupe - wagon").fit(train)).to_string(), end="\n\n")

models = {
    "ols": rt.OLS(),
    "stepwise": rt.Stepwise(),
    "ridge": rt.Ridge(),
    # The published ridge stopped at the end of glmnet's grid, which the one above goes beyond.
    "ridge_glmnet_grid": rt.Ridge(lambdas=np.geomspace(6_823_419, 682.3419, 100)),
    "ridge_wide_grid": rt.Ridge(lambdas=np.logspace(8, -4, 250)),
    "lasso": rt.Lasso(),
    "lasso_all_columns": rt.Lasso("Price ~ ."),
}
formula = "Price ~ . - coupe - wagon - Saturn"
run = rt.run(train, formula, test=test, models=models, experiment="cars", name="Cars", verbose=True)

ols = run.models["ols"]
for table in (ols.summary(), rt.residual_tests(ols), rt.anova(ols), run.models["stepwise"].trace_):
    print(f"\n{table}")
