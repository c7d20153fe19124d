"""Fitting time of trees and forests. Each forest uses all cores and computes its OOB error."""

from pathlib import Path

from sklearn.ensemble import RandomForestRegressor

import regtrack as rt

from . import shapes
from .timing import print_header, print_row, time_call, time_fit, time_r_call


def make_sklearn_forest(column_count, tree_count, **options):
    """Build a scikit-learn forest that grows trees of the same size as `rt.Forest`."""
    return RandomForestRegressor(
        tree_count, max_features=column_count // 3, min_samples_split=4, random_state=0, **options
    )


def compare_tree_models(name, frame, tree_count, r_repeats):
    x, y = shapes.to_arrays(frame)
    r_call = f"for (i in 1:{r_repeats}) rpart(y ~ ., d)"
    peers = {"`rpart`": time_r_call(frame, r_call, "rpart", r_repeats)}
    seconds = time_call(lambda: rt.Tree("y ~ .").fit(frame))
    print_row(f"Tree with its pruning table, {name}", seconds, peers)

    forest = rt.Forest("y ~ .", tree_count)
    sklearn_forest = make_sklearn_forest(x.shape[1], tree_count, oob_score=True, n_jobs=-1)
    r_fit = f"ranger(y ~ ., d, num.trees = {tree_count}, mtry = {x.shape[1] // 3}, verbose = FALSE)"
    peers = {
        "ranger": time_r_call(
            frame, f"cat({r_fit}$prediction.error, file = 'error.txt')", "ranger"
        ),
        "scikit-learn": time_call(lambda: sklearn_forest.fit(x, y)),
    }
    seconds = time_fit(forest, frame)
    ranger_rmse = float(Path("error.txt").read_text()) ** 0.5 if peers["ranger"] else float("nan")
    rmse_text = f"out-of-bag RMSE {forest.oob_rmse_:.3f}, and ranger's {ranger_rmse:.3f}"
    print_row(f"Forest of {tree_count}, {name} ({rmse_text})", seconds, peers)


def main():
    print_header()
    compare_tree_models("Boston", shapes.load_boston(), tree_count=500, r_repeats=20)
    compare_tree_models(
        "50,000 x 30", shapes.make_numeric_data(50_000, 30), tree_count=50, r_repeats=1
    )
