"""`glum_peer FAMILY`, in glum's environment, on `glum.parquet`.

Prints the shortest time to fit a GLM with standard errors.
"""

import sys

import pandas as pd
from glum import GeneralizedLinearRegressor

from ..timing import time_call


def fit_glm(frame, family):
    features = frame.drop(columns="y")
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    model = GeneralizedLinearRegressor(family=family, drop_first=True, robust=False)
    return model.fit(features, frame["y"], store_covariance_matrix=True).coef_table()


if __name__ == "__main__":
    frame = pd.read_parquet("glum.parquet")
    print(time_call(lambda: fit_glm(frame, sys.argv[1])))
