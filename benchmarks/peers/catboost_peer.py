"""`catboost_peer TARGET`, in CatBoost's environment, on the Parquet files in its directory.

Writes the test rows' predictions, and prints the seconds that fitting took.
"""

import sys
import time

import numpy as np
import pandas as pd
from catboost import CatBoostRegressor

if __name__ == "__main__":
    train = pd.read_parquet("train.parquet")
    response = train.pop(sys.argv[1])
    features = pd.concat([train, pd.read_parquet("test.parquet")], ignore_index=True)
    text_columns = [name for name in features if features[name].dtype.kind not in "fib"]
    for name in text_columns:
        features[name] = features[name].fillna("").astype(str)
    model = CatBoostRegressor(cat_features=text_columns, verbose=False, allow_writing_files=False)
    start = time.perf_counter()
    model.fit(features[: len(train)], response)
    print(time.perf_counter() - start)
    np.save("predicted.npy", model.predict(features[len(train) :]))
