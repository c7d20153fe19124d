"""The commands, their output and their exit codes."""

import errno
import io
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import EXAMPLES, ROOT, assert_allclose, make_house_data

import regtrack as rt
from regtrack.cli.commands import main


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """A function that runs a command line, and returns its exit code, stdout and stderr."""
    make_house_data().to_csv("houses.csv", index=False)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["regtrack", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


def test_from_a_file_to_promotion_and_predictions(run_cli, store):
    exit_code, stdout, stderr = run_cli(
        "run", "houses.csv", "--target", "price", "--model", "ols", "--model", "tree"
    )
    assert exit_code == 0
    assert "ols is best" in stdout
    assert "Compare the runs with: regtrack ui\n" in stdout
    assert "3/3" in stderr
    run_id = stdout.split()[-1]
    leaderboard = json.loads(run_cli("compare", "--json")[1])
    assert [row["model"] for row in leaderboard] == ["ols", "tree", "baseline"]
    assert "ols is best" in run_cli("compare", run_id)[1]

    def promote_model(*options):
        exit_code, stdout, _ = run_cli("promote", run_id, "homes", "--json", *options)
        return exit_code, json.loads(stdout)["outcome"]

    assert promote_model("--at-most", "test_rmse=1") == (3, "refused")
    assert promote_model() == (0, "promoted")
    assert promote_model("--model", "tree", "--dry-run") == (3, "refused")
    assert promote_model("--model", "tre") == (2, "error")
    assert promote_model("--model", "tree", "--force") == (0, "forced")
    assert "from version 2 to version 1" in run_cli("rollback", "homes")[1]

    new_rows = make_house_data(5, 1).assign(id=["007", "008", "12345678901234567890", "10", "11"])
    new_rows.loc[1, "area"] = None
    new_rows.to_csv("new.csv", index=False, sep=";", decimal=",")
    stdout = run_cli(
        "predict", "models:/homes@champion", "new.csv", "--keep", "id", "--interval", "prediction"
    )[1]
    scored = pd.read_csv(io.StringIO(stdout), dtype={"id": str})
    assert_allclose(
        scored[["prediction", "lower", "upper"]],
        rt.load_model(leaderboard[0]["model_uri"]).predict(new_rows, "prediction"),
    )
    assert (list(scored["row"]), list(scored["id"])) == ([2, 3, 4, 5, 6], list(new_rows["id"]))


@pytest.fixture
def model_uri(store):
    run = rt.run(make_house_data(), "price ~ area + rooms", models=["ols"], cv=0)
    return run.leaderboard.loc["ols", "model_uri"]


@pytest.mark.filterwarnings("always")
def test_predict_gives_a_line_a_row_and_keeps_values_as_written(run_cli, model_uri, tmp_path):
    identifiers = ["+4412", "", "-3.5", "-1,250.00", "007", "NA", "=A1", "-2+A1", "Total"]
    new_rows = pd.DataFrame({"id": identifiers, "area": "50.0", "rooms": "2"})
    new_rows.loc[1] = ""
    (tmp_path / "new.csv").write_text(new_rows.to_csv(index=False).replace("007", "\n007") + "\n\n")
    exit_code, stdout, stderr = run_cli(
        "predict", model_uri, "new.csv", "--keep", "id", "--keep", "area"
    )
    scored = pd.read_csv(io.StringIO(stdout), dtype=str, keep_default_na=False)
    assert exit_code == 0
    assert scored["row"].tolist() == ["2", "3", "4", "5", "7", "8", "9", "10", "11"]
    assert scored["id"].tolist() == [*identifiers[:6], "'=A1", "'-2+A1", "Total"]
    assert scored["area"].tolist() == new_rows["area"].tolist()
    assert (scored["prediction"] == "").tolist() == [False, True, *[False] * 6, True]
    assert "warning: Row 11 is labelled 'Total'" in stderr
    new_rows.assign(id=range(1001, 1010)).to_excel("new.xlsx", index=False)
    assert (
        run_cli("predict", model_uri, "new.xlsx", "--keep", "id")[1]
        .split()[1]
        .startswith("2,1001,")
    )


def test_a_failed_predict_leaves_existing_files_unchanged(
    run_cli, model_uri, tmp_path, monkeypatch
):
    def read_files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}

    (tmp_path / "old.csv").write_text("old")
    before = read_files()
    for options, message in (
        (["-o", "mlflow.db"], "--force"),
        (["-o", "houses.csv", "--force"], "overwrite the input"),
        (["-o", "nowhere/out.csv"], "cannot be written"),
        (["-o", "old.csv", "--force", "--keep", "id"], "no column 'id'"),
    ):
        exit_code, _, stderr = run_cli("predict", model_uri, "houses.csv", *options)
        assert (exit_code, message in stderr, read_files()) == (2, True, before)

    def fail_with_disk_full(*_, **__):
        yield "row,prediction\n"
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("regtrack.cli.commands.predict_file", fail_with_disk_full)
        assert run_cli("predict", model_uri, "houses.csv", "-o", "old.csv", "--force")[0] == 2
    assert read_files() == before
    assert run_cli("predict", model_uri, "houses.csv", "-o", "old.csv", "--force")[0] == 0
    assert len(pd.read_csv("old.csv")) == 200


def test_a_failed_model_exits_with_1(run_cli, store, tmp_path):
    make_house_data(14).to_csv("few.csv", index=False)
    (tmp_path / "study.toml").write_text(
        'data = "few.csv"\ntarget = "price"\ncv = 3\n[models.ols]\n'
        '[models.stepwise]\nformula = "price ~ .^2"\n'
    )
    exit_code, stdout, _ = run_cli("run", "study.toml")
    assert exit_code == 1
    assert "stepwise failed: Stepwise cannot start from 21 columns" in stdout


@pytest.mark.parametrize(
    ("arguments", "study", "message"),
    [
        ("run houses.csv", "", "Say what to predict"),
        ("run house.csv --target price", "", "Did you mean 'houses.csv'"),
        ("run houses.csv --target prize", "", "Did you mean 'price'"),
        ("run houses.csv --target price --model rf", "", "no model called 'rf'"),
        ("run houses.csv --target price --read decimal", "", "KEY=VALUE"),
        ("run s.toml", 'data = "houses.csv"\nformla = "price"', "Did you mean 'formula'"),
        ("run s.toml", 'data = "houses.csv"\ntarget = "price"\ncv = "ten"', "setting 'cv'"),
        (
            "run s.toml",
            'data = "x"\ntarget = "y"\n[models.lasso]\nlambda = 1',
            "Did you mean 'lambdas'",
        ),
        ("run s.toml", "data = ", "TOML"),
        ("compare", "", "no MLflow store"),
        ("predict nowhere houses.csv", "", "not a regtrack model"),
    ],
)
def test_invalid_input_gets_one_error_message(run_cli, tmp_path, arguments, study, message):
    (tmp_path / "s.toml").write_text(study)
    exit_code, stdout, stderr = run_cli(*arguments.split())
    assert exit_code == (4 if arguments.startswith(("compare", "predict")) else 2)
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert stderr.startswith("error: ")
    assert message in stderr


@pytest.mark.slow
def test_a_wheel_and_a_git_url_both_install_and_run_the_main_job(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    uv, venv = [sys.executable, "-m", "uv", "-q"], tmp_path / "venv"
    subprocess.run([*uv, "build", "--wheel", "--out-dir", "dist", ROOT], check=True)
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    install = [
        *uv,
        "pip",
        "install",
        "--python",
        venv / "bin/python",
        "--reinstall-package",
        "regtrack",
    ]
    targets = [*tmp_path.glob("dist/*.whl"), f"regtrack @ git+{ROOT.as_uri()}"]
    for target in targets:
        subprocess.run([*install, target], check=True)
        stdout = subprocess.check_output([venv / "bin/regtrack", "run", EXAMPLES / "cars.toml"])
        assert b"forest is best" in stdout
    assert len(list(tmp_path.glob("mlartifacts/*/*/artifacts/report.html"))) == 2


def test_retraining_and_monitoring_as_a_scheduled_job(run_cli, store):
    Path("study.toml").write_text('target = "price"\ncv = 3\n[models.ols]\n')
    exit_code, stdout, _ = run_cli(
        "run", "study.toml", "--data", "houses.csv", "--promote", "homes", "--refit"
    )
    assert (exit_code, "as a refit on all the rows" in stdout) == (0, True)
    worse_study = ["--data", "houses.csv", "--formula", "price ~ area", "--promote", "homes"]
    assert run_cli("run", "study.toml", *worse_study)[0] == 3
    assert run_cli("run", "study.toml", "--data", "houses.csv", "--promote", "a/b")[:2] == (2, "")
    assert run_cli("run", "houses.csv", "--target", "price", "--refit")[0] == 2

    def monitor_rows(rows):
        rows.to_csv("new.csv", index=False)
        exit_code, stdout, _ = run_cli("monitor", "models:/homes@champion", "new.csv", "--json")
        record = json.loads(stdout, parse_constant=pytest.fail)
        return (
            exit_code,
            record["status"],
            [row["column"] for row in record["drift"] if row["drifted"]],
        )

    new_rows = make_house_data(500, seed=1)
    assert monitor_rows(new_rows) == (0, "ok", [])
    assert monitor_rows(new_rows.drop(columns="price").assign(rooms=6)) == (5, "drifted", ["rooms"])
    assert monitor_rows(new_rows.assign(price=new_rows["price"] + 30)) == (6, "degraded", [])
    assert run_cli("monitor", "models:/homes@champion", "new.csv")[1].startswith(
        "degraded: Its RMSE"
    )
