"""`compare` ranks only what is comparable."""

import shutil

import pandas as pd
import pytest
from helpers import ROOT, make_house_data

import regtrack as rt
from regtrack.evaluation.ranking import LEADERBOARD_COLUMNS
from regtrack.study.row_digest import get_row_digest

TRAIN = make_house_data()
OLS = {"ols": rt.OLS()}


def test_compare_ranks_across_studies_on_the_same_rows_only(store):
    first = rt.run(TRAIN, "price ~ area", models=OLS)
    second = rt.run(TRAIN, "log(price) ~ .", models={"wide": rt.OLS()})
    single_study = rt.compare(first.run_id)
    pd.testing.assert_frame_equal(
        single_study[[*LEADERBOARD_COLUMNS, "diff_low"]],
        first.leaderboard[[*LEADERBOARD_COLUMNS, "diff_low"]],
    )
    both_studies = rt.compare()
    assert list(both_studies.index[:2]) == ["wide", "ols"]
    assert both_studies.loc["ols", "diff_low"] > 0
    other = rt.run(TRAIN, "price ~ area", models=OLS, seed=1)
    with pytest.raises(rt.DataError, match="different rows"):
        rt.compare([second, other.run_id])


def run_study(frame=TRAIN, **settings):
    return rt.run(frame, "price ~ area", **{"models": OLS, "cv": 3, "n_jobs": 1, **settings})


@pytest.mark.parametrize(
    ("first", "second"),
    [({}, {"cv": 2}), ({"time": "a"}, {"time": "a", "cv": 2}), ({"group": "a"}, {"group": "b"})],
    ids=["count", "time", "group"],
)
def test_studies_with_different_folds_are_rejected_and_have_separate_views(
    store, client, first, second
):
    frame = TRAIN.assign(a=TRAIN.index // 4, b=TRAIN.index // 25)
    runs = [run_study(frame, test_size=0, **settings) for settings in (first, second)]
    assert runs[0].url != runs[1].url
    with pytest.raises(rt.DataError, match="different folds"):
        rt.compare(runs)
    for run_id in pd.concat([run.leaderboard["run_id"] for run in runs]):
        rows = client.get_run(run_id).data.tags["regtrack.rows"]
        client.set_tag(run_id, "regtrack.rows", get_row_digest(rows))  # as format 1 has it
    with pytest.raises(rt.DataError, match="different folds"):
        rt.compare(runs)


def test_folds_from_another_seed_are_ranked_without_an_interval(store):
    leaderboard = rt.compare([run_study(test_size=0, seed=seed) for seed in (0, 1)])
    assert (leaderboard["cv_rmse"].count(), leaderboard["diff"].count()) == (4, 2)
    assert "no paired interval" in leaderboard.attrs["verdict"]
    assert "lead is statistically significant" not in leaderboard.attrs["verdict"]


def test_a_format_1_study_pairs_with_a_new_one(store):
    old_run_id = rt.upload(shutil.copytree(ROOT / "tests/fixtures/format1", "old"))
    leaderboard = rt.compare([old_run_id, run_study(make_house_data(80), models={"new": rt.OLS()})])
    assert leaderboard["diff_low"].notna().all()


@pytest.mark.parametrize("settings", [{"cv": 2}, {"cv": 10, "weights": "rooms"}])
def test_an_incomparable_out_of_bag_error_of_format_1_is_not_ranked(store, monkeypatch, settings):
    monkeypatch.setattr(
        "regtrack.evaluation.cross_validation.is_out_of_bag_comparable", lambda *_: True
    )
    run = run_study(models={"forest": rt.Forest(n_estimators=50)}, **settings)
    leaderboard = rt.compare(run)
    assert (run.best, leaderboard.attrs["best"]) == ("forest", "baseline")
    assert leaderboard["cv_rmse"].isna().tolist() == [False, True]
    assert "Not ranked: forest" in leaderboard.attrs["verdict"]
