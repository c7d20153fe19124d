"""What `run()` logs, and how it works inside users' own MLflow code."""

import io
import json
import os
import re
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import assert_allclose, make_house_data
from mlflow import MlflowClient
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression

import regtrack as rt

pytestmark = pytest.mark.plots
METRIC_KEYS = """train_r2 train_adj_r2 train_cor2 train_rmse test_rmse test_mae test_mse test_r2
test_cor cv_rmse cv_rmse_se cv_mae""".split()  # noqa: SIM905
OLS = {"ols": rt.OLS()}
TRAIN = make_house_data()
TEST = make_house_data(60, 1)


def read_artifacts(client, run_id):
    root = Path(client.get_run(run_id).info.artifact_uri.removeprefix("file://"))
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.*")}


@pytest.fixture(scope="module")
def study(create_store):
    uri = create_store()
    run = rt.run(
        TRAIN,
        "price",
        test=TEST,
        tracking_uri=uri,
        params={"owner": "pricing"},
        tags={"team": "homes"},
        metrics={"worst": lambda a, p: np.abs(a - p).max(), "budget": 3},
    )
    return run, MlflowClient(uri)


def test_every_model_has_the_common_metrics_and_its_specific_plots(study):
    run, client = study
    model_artifacts = {
        "baseline": [],
        "ols": [
            "plots/coefficients.png",
            "tables/vif.csv",
            "tables/observations.csv",
            "tables/anova.csv",
        ],
        "stepwise": ["plots/aic_trace.png", "tables/trace.csv", "tables/candidates.csv"],
        "ridge": ["plots/coefficient_path.png", "plots/cv_curve.png", "tables/path.csv"],
        "lasso": ["plots/coefficient_path.png", "plots/cv_curve.png", "tables/path.csv"],
        "tree": ["plots/tree.png", "plots/importances.png", "tables/pruning.csv"],
        "forest": ["plots/importances.png"],
        "boost": ["plots/importances.png", "plots/learning_curve.png", "tables/tuning.csv"],
        "gam": ["plots/smooths.png", "tables/smooths.csv", "tables/curves.csv"],
        "blend": ["plots/weights.png", "tables/blend.csv"],
    }
    common_artifacts = [
        "summary.txt",
        "plots/residuals.png",
        "plots/predicted_vs_actual.png",
        "plots/actual_and_predicted.png",
        "plots/totals_by_decile.png",
    ]
    assert set(run.leaderboard.index) == set(model_artifacts)
    for name, row in run.leaderboard.iterrows():
        model_run = client.get_run(row["run_id"])
        assert (model_run.info.status, model_run.info.run_name) == ("FINISHED", name)
        assert model_run.info.end_time >= model_run.info.start_time
        assert model_run.data.tags["mlflow.parentRunId"] == run.run_id
        assert (model_run.data.tags["team"], model_run.data.params["owner"]) == ("homes", "pricing")
        digests = {
            item.tags[0].value: item.dataset.digest for item in model_run.inputs.dataset_inputs
        }
        assert digests["training"] == model_run.data.params["data_digest"]
        assert_allclose(
            [model_run.data.metrics[key] for key in METRIC_KEYS], row[METRIC_KEYS].astype(float)
        )
        assert set(common_artifacts + model_artifacts[name]) <= set(
            read_artifacts(client, row["run_id"])
        )
        model = client.get_logged_model(row["model_uri"].removeprefix("models:/"))
        assert str(model.status) == "READY"
        assert set(METRIC_KEYS) <= {metric.key for metric in model.metrics}


def test_metrics_are_those_of_the_predictions(study):
    run, _ = study
    for name, model in run.models.items():
        row, error = run.leaderboard.loc[name], TEST["price"] - model.predict(TEST)
        assert_allclose(
            [row["test_mse"], row["test_mae"], row["test_worst"]],
            [(error**2).mean(), error.abs().mean(), error.abs().max()],
        )
        assert_allclose(row["test_r2"], 1 - (error**2).mean() / TEST["price"].var(ddof=0))
    ols, row = run.models["ols"], run.leaderboard.loc["ols"]
    assert_allclose(
        [row["train_r2"], row["train_cor2"], row["train_adj_r2"]], [ols.r2_, ols.r2_, ols.adj_r2_]
    )
    assert_allclose(row["test_cor"], np.corrcoef(ols.predict(TEST), TEST["price"])[0, 1])


def test_trace_lambda_and_small_p_values_keep_their_precision(study):
    run, client = study
    ids = run.leaderboard["run_id"]
    history = sorted(client.get_metric_history(ids["stepwise"], "step_aic"), key=lambda m: m.step)
    assert_allclose([point.value for point in history], run.models["stepwise"].trace_["aic"])
    assert float(client.get_run(ids["lasso"]).data.params["lambda"]) == run.models["lasso"].lambda_
    assert client.get_run(ids["forest"]).data.params["cv_method"] == "out-of-bag"
    table = pd.read_csv(io.BytesIO(read_artifacts(client, ids["ols"])["tables/coefficients.csv"]))
    assert_allclose(table["p_value"], run.models["ols"].coefficients_["p_value"], atol=0)


def test_parent_has_the_verdict_first(study):
    run, client = study
    parent, files = client.get_run(run.run_id), read_artifacts(client, run.run_id)
    assert (parent.info.status, parent.data.metrics) == ("FINISHED", {"budget": 3})
    assert run.verdict in parent.data.tags["mlflow.note.content"]
    page = files["report.html"].decode()
    offsets = [
        page.index(text)
        for text in (
            run.verdict,
            "are off by",
            "What drives",
            "Caveats<",
            "Leaderboard<",
            "Models<",
        )
    ]
    assert offsets == sorted(offsets)
    assert set(re.findall(r"""(?:\bsrc=|\bhref=|url\()["']?(\w*[:#/])""", page)) <= {"data:", "#"}
    assert not re.search("<script|<link|@import", page)
    assert list(pd.read_csv(io.BytesIO(files["leaderboard.csv"]))["model"]) == list(
        run.leaderboard.index
    )
    assert run.verdict in run._repr_html_()
    assert "<table>" in run._repr_html_()


def test_no_predictor_value_is_stored(store, tmp_path):
    frame = TRAIN.assign(noise=TRAIN["noise"] + 777.000123)
    with rt.run(frame, "price", models={"ols": rt.OLS(), "tree": rt.Tree()}, cv=0) as run:
        run.log("sm", smf.ols("price ~ noise + town + C(rooms)", frame).fit())
    assert not run.failed
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    for value in frame["noise"]:
        assert repr(value).encode() not in stored
        assert np.float64(value).tobytes() not in stored


class FailingRegressor(DummyRegressor):
    def fit(self, X, y):
        raise RuntimeError("simulated failure")


def test_a_failed_model_is_recorded_and_the_others_continue(store, client):
    with pytest.warns(rt.RegtrackWarning, match="'bad' failed: RuntimeError: simulated failure"):
        run = rt.run(TRAIN, "price", models={"bad": FailingRegressor(), **OLS})
    assert run.best == "ols"
    runs = {r.info.run_name: r for r in client.search_runs([run.experiment_id])}
    assert {r.info.status for name, r in runs.items() if name != "bad"} == {"FINISHED"}
    assert runs["bad"].info.status == "FAILED"
    assert "simulated failure" in runs["bad"].data.tags["regtrack.error"]
    with pytest.raises(rt.TrackingError, match="FAILED"):
        run.promote("homes", "bad")


def test_an_error_in_the_with_block_closes_the_study(store, client):
    with pytest.raises(ZeroDivisionError), rt.run(TRAIN, "price", models={}) as run:
        assert run.leaderboard.empty
        run.fit("ols", rt.OLS())
        raise ZeroDivisionError
    assert client.get_run(run.run_id).info.status == "FAILED"
    assert client.get_run(run.leaderboard["run_id"]["ols"]).info.status == "FINISHED"


def test_nests_under_the_active_run_and_changes_nothing(store, client, set_tracking_uri):
    set_tracking_uri(store)
    experiment_id = client.create_experiment("mine")
    mlflow.sklearn.autolog(log_models=False, log_datasets=False, silent=True)
    try:
        with mlflow.start_run(experiment_id=experiment_id) as user_run:
            before = dict(os.environ)
            run = rt.run(
                TRAIN,
                "price",
                models={"linear": LinearRegression(), "rf": rt.Forest(n_estimators=5)},
                cv=3,
            )
            assert dict(os.environ) == before
            assert (mlflow.active_run().info.run_id, mlflow.get_tracking_uri()) == (
                user_run.info.run_id,
                store,
            )
            assert client.get_run(user_run.info.run_id).data.params == {}
            LinearRegression().fit(TRAIN[["area"]], TRAIN["price"])
    finally:
        mlflow.sklearn.autolog(disable=True)
    assert "fit_intercept" in client.get_run(user_run.info.run_id).data.params
    assert client.get_run(run.run_id).data.tags["mlflow.parentRunId"] == user_run.info.run_id
    assert len(client.search_runs([e.experiment_id for e in client.search_experiments()])) == 5


def test_template_keeps_edits_and_can_be_replaced(store, client, tmp_path):
    experiment_id = rt.run(TRAIN, "price", models={}).experiment_id
    client.set_experiment_tag(experiment_id, "mlflow.note.content", "ours")
    client.delete_experiment_tag(experiment_id, "mlflow.sharedViewState.studies")
    rt.run(TRAIN, "price", models={})
    tags = client.get_experiment(experiment_id).tags
    assert tags["mlflow.note.content"] == "ours"
    assert "mlflow.sharedViewState.studies" not in tags
    (tmp_path / "experiment.json").write_text(
        json.dumps({"description": "Team", "tags": {"a": "b"}})
    )
    team_id = rt.run(TRAIN, "price", models={}, experiment="team", template=tmp_path).experiment_id
    assert (
        client.get_experiment(team_id).tags.items()
        >= {"a": "b", "mlflow.note.content": "Team"}.items()
    )


def test_only_the_newest_studies_keep_a_view(store, client, monkeypatch):
    monkeypatch.setattr("regtrack.tracking.runs.views.MAX_STUDY_VIEWS", 2)
    runs = [rt.run(TRAIN, "price", models={}) for _ in range(3)]
    views = {key for key in client.get_experiment(runs[0].experiment_id).tags if ".study-" in key}
    assert views == {f"mlflow.sharedViewState.study-{run.run_id}" for run in runs[1:]}


@pytest.mark.parametrize(
    ("settings", "expected_text", "absent_text"),
    [({"cv": 0}, "No model was cross-validated", "shared folds"), ({}, "out of bag", "unranked")],
)
def test_the_report_says_how_models_were_ranked(
    store, client, settings, expected_text, absent_text
):
    run = rt.run(TRAIN, "price", models={"rf": rt.Forest(n_estimators=50)}, **settings)
    page = Path(client.download_artifacts(run.run_id, "report.html")).read_text("utf-8")
    assert (expected_text in page, absent_text in page, run.run_id in page) == (True, False, True)


def test_a_time_study_shows_its_errors_in_order(store, client):
    frame = TRAIN.assign(day=pd.date_range("2024-01-01", periods=len(TRAIN)))
    run = rt.run(frame, "price", models=["ols"], time="day", cv=4)
    leaderboard_row = run.leaderboard.loc["ols"]
    assert "plots/over_time.png" in {
        a.path for a in client.list_artifacts(leaderboard_row["run_id"], "plots")
    }
    folds = pd.read_csv(client.download_artifacts(leaderboard_row["run_id"], "tables/by_fold.csv"))
    assert (folds["from"].to_numpy()[1:] > folds["to"].to_numpy()[:-1]).all()
    assert np.average(folds["rmse"] ** 2, weights=folds["rows"]) == pytest.approx(
        leaderboard_row["cv_rmse"] ** 2
    )


def test_evaluator_plugin_is_opt_in(store, client, set_tracking_uri):
    set_tracking_uri(store)
    data = TEST[["price"]].assign(guess=TEST["price"] + np.resize([1.0, -3.0], len(TEST)))
    options = {"data": data, "targets": "price", "predictions": "guess", "model_type": "regressor"}
    with mlflow.start_run(experiment_id=client.create_experiment("mine")) as user_run:
        assert "test_rmse" not in mlflow.models.evaluate(**options).metrics
        evaluation = mlflow.models.evaluate(
            **options, evaluator_config={"regtrack": {"enabled": True}}
        )
    assert (evaluation.metrics["test_mse"], evaluation.metrics["test_mae"]) == pytest.approx((5, 2))
    assert evaluation.metrics["mean_squared_error"] == pytest.approx(5)
    assert evaluation.artifacts["residuals"].content.size[0] > 500
    assert client.get_run(user_run.info.run_id).data.metrics["test_mse"] == pytest.approx(5)


def test_users_text_stays_text(store, client, tmp_path):
    script, spreadsheet_formula, mathtext = (
        "<script>alert(1)</script>",
        "=HYPERLINK(A1)",
        r"$\frac{$ 가격",
    )
    frame = TRAIN.rename(columns={"area": script, "rooms": mathtext})
    frame["town"] = frame["town"].replace(
        {"Seoul": spreadsheet_formula, "Daegu": "[x](http://a.example)"}
    )
    frame["@copy"] = frame[script]
    names = ["../../up: 100%'\"", "=1+1", script]
    run = rt.run(
        frame,
        "price",
        models=dict(zip(names, [rt.OLS(), rt.Lasso(), rt.Tree()], strict=True)),
        name=script,
    )
    assert not run.failed
    assert not [note for note in run.notes if "plots failed" in note]
    files = read_artifacts(client, run.run_id)
    for text in (
        files["report.html"].decode(),
        run._repr_html_(),
        client.get_run(run.run_id).data.tags["mlflow.note.content"],
    ):
        assert "<script" not in text
    for path in tmp_path.rglob("*.csv"):
        fields = pd.read_csv(path, header=None, dtype=str).stack().dropna()
        assert not fields.str.match(r"[=@+]|-[^\di]").any(), path
    assert set(rt.compare().index) == {*names, "baseline"}
    assert run.promote("it's mine", names[0]).version == "1"
    assert {path.name for path in tmp_path.iterdir()} == {"mlflow.db", "mlartifacts"}


def test_a_formula_over_mlflows_limit_is_stored_in_full(store, client):
    frame = TRAIN.rename(columns={"area": "a" * 7000})
    formula = f"price ~ {'a' * 7000} + town"
    model_run = rt.run(frame, formula, models=OLS, cv=0).leaderboard["run_id"]["ols"]
    assert client.get_run(model_run).data.params["formula"].endswith("(cut at MLflow's limit)")
    assert read_artifacts(client, model_run)["params/formula.txt"].decode() == formula


def test_results_do_not_depend_on_the_workers(store):
    models = {"lasso": rt.Lasso(), "tree": rt.Tree(), "rf": rt.Forest(n_estimators=12)}
    serial, parallel = (
        rt.run(TRAIN, "price", models=models, cv=3, n_jobs=n).leaderboard[METRIC_KEYS]
        for n in (1, 2)
    )
    pd.testing.assert_frame_equal(serial, parallel, check_exact=True)


def test_a_plot_does_not_depend_on_those_drawn_before_it(study):
    from regtrack.report.plots import canvas, renderers

    for name, model_run in study[0]._publisher.model_runs.items():
        plots = model_run.result.plots
        canvas._get_figure.cache_clear()
        first_plot = renderers.render_plots(name, {"alone": plots["predicted_vs_actual"]})
        assert first_plot["alone"] == model_run.plots["predicted_vs_actual"]
        assert renderers.render_plots(name, plots) == model_run.plots


def test_new_stores_have_separate_default_experiments(tmp_path, monkeypatch):
    from regtrack.tracking.store.store import Store

    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        location = Store(create=True).client.get_experiment("0").artifact_location
        assert str(tmp_path / name) in location
    assert b"first" not in (tmp_path / "second/mlflow.db").read_bytes().replace(b"first_", b"")
