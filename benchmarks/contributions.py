"""The time to compute per-variable contributions, against SHAP on a comparable model."""

from functools import partial

import shap
from lightgbm import LGBMRegressor
from sklearn.linear_model import LinearRegression

import regtrack as rt

from . import shapes
from .timing import format_row_count, print_header, print_row, time_call
from .trees import make_sklearn_forest


def main():
    frame = shapes.load_boston()
    x = frame.drop(columns="y").astype(float)
    y = frame["y"]
    boost = rt.Boost("y ~ .").fit(frame)
    peer_linear = LinearRegression().fit(x, y)
    peer_booster = LGBMRegressor(n_estimators=boost.n_rounds_, num_leaves=12, verbosity=-1).fit(
        x, y
    )
    forest_explainer = shap.TreeExplainer(make_sklearn_forest(x.shape[1], 500).fit(x, y))
    cases = {
        "OLS": (rt.OLS("y ~ .").fit(frame), shap.LinearExplainer(peer_linear, x), 100_000),
        "Boost": (boost, shap.TreeExplainer(peer_booster), 1000),
        "Forest": (rt.Forest("y ~ .").fit(frame), forest_explainer, 100),
    }
    print_header()
    for name, (model, explainer, batch_size) in cases.items():
        for row_count in (1, batch_size):
            batch = x.sample(row_count, replace=True, random_state=0, ignore_index=True)
            seconds = time_call(partial(model.contributions, batch))
            peers = {
                f"`{type(explainer).__name__}`": time_call(partial(explainer.shap_values, batch))
            }
            print_row(f"{name}, {format_row_count(row_count)}", seconds, peers)
