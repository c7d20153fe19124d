"""`autogluon_peer TARGET`, in AutoGluon's environment, on the Parquet files in its directory.

Writes the test rows' predictions, and prints the seconds that fitting took.
"""

import sys
import time

import numpy as np
import pandas as pd
from autogluon.tabular import TabularPredictor

if __name__ == "__main__":
    train = pd.read_parquet("train.parquet")
    test = pd.read_parquet("test.parquet")
    start = time.perf_counter()
    predictor = TabularPredictor(sys.argv[1], "regression", "rmse", verbosity=0)
    predictor.fit(
        train, num_bag_folds=5, time_limit=60, excluded_model_types=["NN_TORCH", "FASTAI"]
    )
    seconds = time.perf_counter() - start
    np.save("predicted.npy", predictor.predict(test).to_numpy())
    print(seconds)
