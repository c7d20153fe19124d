"""End-to-end time of processes, each with a new store."""

import os
from pathlib import Path

from .timing import ROOT, print_header, print_row, run_python

DATA_PATH = ROOT / "examples/data/boston_train.csv"
STUDY_TOML = f"""
data = "{DATA_PATH.as_posix()}"
target = "medv"
models = {{ols = {{}}, ridge = {{}}, lasso = {{}}, tree = {{}}, forest = {{n_estimators = 100}}}}
"""
AUTOLOG_SCRIPT = f"""
import mlflow, pandas
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LassoCV, LinearRegression, RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeRegressor

frame = pandas.read_csv("{DATA_PATH.as_posix()}")
train, test = train_test_split(frame, test_size=0.2, random_state=0)
mlflow.set_tracking_uri("sqlite:///mlflow.db")
mlflow.sklearn.autolog()
trees = DecisionTreeRegressor(), RandomForestRegressor(100)
for model in (LinearRegression(), RidgeCV(), LassoCV(), *trees):
    with mlflow.start_run():
        model.fit(train.drop(columns="medv"), train["medv"])
        uri = mlflow.last_logged_model().model_uri
        mlflow.models.evaluate(uri, test, targets="medv", model_type="regressor")
"""


def time_process(directory_prefix, *arguments):
    """Return the minimum number of seconds over three runs, each in a new directory."""
    return min(
        run_python(*arguments, directory=f"{directory_prefix}{index}").seconds for index in range(3)
    )


def main():
    Path("study.toml").write_text(STUDY_TOML)
    print_header()
    peers = {"autolog and `evaluate`": time_process("peer", "-c", AUTOLOG_SCRIPT)}
    cli_arguments = ("-m", "regtrack", "run", "../study.toml")
    print_row("Boston, five models, `regtrack run`", time_process("cli", *cli_arguments), peers)
    seconds = time_process("api", "-c", "import regtrack; regtrack.run_file('../study.toml')")
    print_row("The same from Python", seconds, peers)

    cache_variables = ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    for variable in cache_variables:
        os.environ[variable] = str(Path("caches").absolute())
    cold_cache_seconds = run_python(*cli_arguments, directory="first").seconds
    for variable in cache_variables:
        del os.environ[variable]
    print_row("`regtrack run` for the first time on a machine", cold_cache_seconds, peers)

    import_seconds = time_process("import", "-c", "import regtrack")
    help_seconds = time_process("help", "-m", "regtrack", "--help")
    print(
        f"\n`import regtrack` takes {import_seconds:.2f} s, and `regtrack --help` "
        f"{help_seconds:.2f} s."
    )
