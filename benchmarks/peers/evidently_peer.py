"""`evidently_peer`, in Evidently's environment, on the Parquet files in its directory.

Prints the seconds that its drift and regression reports took. The files hold the predictions,
which `rt.monitor` computes itself.
"""

import time

import pandas as pd
from evidently import DataDefinition, Dataset, Regression, Report
from evidently.presets import DataDriftPreset, RegressionPreset

if __name__ == "__main__":
    frames = [pd.read_parquet(f"{name}.parquet") for name in ("scored", "reference")]
    start = time.perf_counter()
    definition = DataDefinition(regression=[Regression(target="y", prediction="prediction")])
    datasets = [Dataset.from_pandas(frame, definition) for frame in frames]
    Report([DataDriftPreset(), RegressionPreset()]).run(*datasets)
    print(time.perf_counter() - start)
