"""90% prediction intervals on the accuracy tables against MAPIE's, and the time of explanations."""

import time
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pandas as pd
from mapie.regression import CrossConformalRegressor
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.model_selection import KFold

import regtrack as rt
from regtrack.evaluation.analyses import pipeline
from regtrack.study.publishing.publisher import Publisher

from . import tables

LEVEL = 0.9
# The functions that explain the best models and calibrate their intervals.
TIMED_FUNCTIONS = [(Publisher, "explain_leaders"), (pipeline, "_attach_intervals_and_background")]


def wrap_for_mapie(model, frame):
    """Wrap `model` for MAPIE, which requires a matrix: `X` holds row indices into `frame`."""

    class RowIndexRegressor(RegressorMixin, BaseEstimator):
        def fit(self, X, y):
            self.model_ = clone(model).fit(frame.iloc[X[:, 0]])
            return self

        def predict(self, X):
            self.model_.set_params(unseen="average")
            return np.nan_to_num(self.model_.predict(frame.iloc[X[:, 0]]))

    return RowIndexRegressor()


def compute_interval_score(actual, lower, upper):
    """Return the mean interval (Winkler) score. Lower is better."""
    distance_outside = np.maximum(lower - actual, 0) + np.maximum(actual - upper, 0)
    return np.mean(upper - lower + 2 / (1 - LEVEL) * distance_outside)


def run_timed_study(train, target):
    """Return the study, the seconds spent in `TIMED_FUNCTIONS`, and the remaining seconds."""
    durations = []

    def wrap_with_timer(function):
        def call_and_time(*arguments):
            start = time.perf_counter()
            function(*arguments)
            durations.append(time.perf_counter() - start)

        return call_and_time

    with ExitStack() as patches:
        for owner, name in TIMED_FUNCTIONS:
            patches.enter_context(patch.object(owner, name, wrap_with_timer(getattr(owner, name))))
        start = time.perf_counter()
        run = rt.run(train, target, test_size=0)
    total_seconds = time.perf_counter() - start
    return run, sum(durations), total_seconds - sum(durations)


def compute_score_ratio(run, train, test, target):
    """Return regtrack's interval score divided by MAPIE's, for the best model but the blend."""
    # MAPIE must refit the model, and only a study can fit a blend.
    model = run.models[next(name for name in run.leaderboard.index if name != "blend")]
    intervals = model.predict(test, "prediction", LEVEL)
    row_indices = np.arange(len(train) + len(test))[:, None]
    peer = CrossConformalRegressor(
        wrap_for_mapie(model, pd.concat([train, test], ignore_index=True)),
        confidence_level=LEVEL,
        cv=KFold(10, shuffle=True, random_state=0),
    )
    peer.fit_conformalize(row_indices[: len(train)], train[target].to_numpy(float))
    peer_lower, peer_upper = peer.predict_interval(row_indices[len(train) :])[1][:, :, 0].T
    actual = test[target].to_numpy()
    score = compute_interval_score(actual, intervals["lower"], intervals["upper"])
    return score / compute_interval_score(actual, peer_lower, peer_upper)


def compare_on_table(table):
    """Print and return the coverage, the score ratio and the times on `table`."""
    train, test = table.load_train_test()
    run, added_seconds, other_seconds = run_timed_study(train, table.target)
    actual = test[table.target].to_numpy()
    predicted, lower, upper = run.models[run.best].predict(test, "prediction", LEVEL).to_numpy().T
    is_covered = (lower <= actual) & (actual <= upper)
    quarters = np.array_split(is_covered[np.argsort(predicted, kind="stable")], 4)
    quarter_coverage = [quarter.mean() for quarter in quarters]
    score_ratio = compute_score_ratio(run, train, test, table.target)
    print(
        f"| {table.name} | {len(test):,} | {is_covered.mean():.1%} | {min(quarter_coverage):.0%} | "
        f"{score_ratio:.3f} | {added_seconds / other_seconds:.0%} |",
        flush=True,
    )
    return {
        "coverage": is_covered.mean(),
        "quarter_coverage": quarter_coverage,
        "score_ratio": score_ratio,
        "added_seconds": added_seconds,
        "other_seconds": other_seconds,
    }


def main():
    print(
        "| Table | Test rows | Coverage | Its worst quarter | Interval score over MAPIE's | "
        f"Time added |\n{'| --- ' * 6}|"
    )
    all_tables = (*tables.DEVELOPMENT_TABLES, *tables.HELD_OUT_TABLES)
    results = pd.DataFrame([compare_on_table(table) for table in all_tables])
    quarter_coverage = np.mean(results["quarter_coverage"].tolist(), axis=0)
    quarter_text = ", ".join(f"{coverage:.1%}" for coverage in quarter_coverage)
    ratios = results["score_ratio"].to_numpy()
    print(
        f"\nMean coverage is {results['coverage'].mean():.1%}, and by quarter of the predictions "
        f"{quarter_text}. The score is better than MAPIE's on {(ratios < 1).sum()} of "
        f"{len(results)} tables, with a median ratio of {np.median(ratios):.3f}. In all, "
        f"{results['added_seconds'].sum():.0f} s is added to "
        f"{results['other_seconds'].sum():.0f} s."
    )
