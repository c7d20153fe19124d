"""The command line. Its imports are lazy, so that `--help` is fast."""

import atexit
import gc
import json
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, cast
lazy import webbrowser

import typer
from typer import Argument, Option

from .._typing import MetricChoice, PromotionOptions
from ..errors import (
    PromotionRefused,
    RegtrackError,
    SettingError,
    StudyOutcomeWarning,
    TrackingError,
)
from ..formatting import escape_control_characters
from ..signals import raise_on_sigterm
lazy from ..api import comparison
lazy from ..api.runner import run as run_study
lazy from ..api.runner import start_plot_workers
lazy from ..api.study_file import read_study_file
lazy from ..monitoring import api as monitoring
lazy from ..monitoring.health_report import health_to_dict
lazy from ..persistence import load
lazy from ..promotion import api as promotion
lazy from ..promotion.gate import Decision
lazy from ..report import terminal
lazy from ..study.settings import SETTING_NAMES
lazy from ..tracking.plugins import ui_server
lazy from ..tracking.runs.registry import check_registry_names
lazy from ..tracking.store.store import Store
lazy from .dask_cluster import use_cluster_if_needed
lazy from .predict import predict_file, print_atomically, write_atomically

EXIT_MODEL_FAILED = 1
EXIT_INVALID_INPUT = 2
EXIT_PROMOTION_REFUSED = 3
EXIT_STORE_FAILED = 4
EXIT_CODE_BY_HEALTH = {"ok": 0, "drifted": 5, "degraded": 6}

app = typer.Typer(
    help="Regression with R's formulas and R's numbers, tracked and shipped with MLflow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Text = str | None
TrackingUri = Annotated[
    Text, Option(help="The MLflow store. Default: MLFLOW_TRACKING_URI, or ./mlflow.db.")
]
Experiment = Annotated[Text, Option(help="The MLflow experiment.")]
Alias = Annotated[str, Option(help="The alias in the registry.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Refit = Annotated[
    bool | None,
    Option(help="Register a refit on all the rows. Default: only if the study has --time."),
]
ReadOptions = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE",
        help="How to read an ambiguous file: sep, decimal, encoding, header_row, sheet, "
        "date_format, and the repeatable missing and text.",
    ),
]


def _parse_pairs(items: list[str] | None, option: str) -> list[tuple[str, str]]:
    for item in items or ():
        if "=" not in item:
            raise SettingError(f"{option} takes KEY=VALUE; got {item!r}.")
    return [item.partition("=")[::2] for item in items or ()]


def _parse_read_options(items: list[str] | None) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in _parse_pairs(items, "--read"):
        if key in ("missing", "text"):
            options.setdefault(key, []).append(value)
        else:
            options[key] = int(value) if key == "header_row" and value.isdecimal() else value
    return options


def _parse_limits(items: list[str] | None, option: str) -> dict[str, float]:
    pairs = _parse_pairs(items, option)
    try:
        return {key: float(value) for key, value in pairs}
    except ValueError as error:
        raise SettingError(f"{option} takes METRIC=NUMBER: {error}.") from None


@app.command()
def run(
    source: Annotated[
        str,
        Argument(
            metavar="DATA", help="A data file, a directory of Parquet files, or a STUDY.toml."
        ),
    ],
    data: Annotated[Text, Option(help="A data file that replaces the study file's.")] = None,
    target: Annotated[
        Text, Option(help="The column to predict, with automatic preprocessing.")
    ] = None,
    formula: Annotated[Text, Option(help="An R formula, instead of --target.")] = None,
    model: Annotated[
        list[str] | None,
        Option(
            help="ols, glm, gam, stepwise, ridge, lasso, elasticnet, tree, forest, boost or "
            "blend. Repeatable."
        ),
    ] = None,
    test: Annotated[Path | None, Option(help="A separate test set.")] = None,
    test_size: Annotated[float | None, Option(help="The test fraction. Default: 0.2.")] = None,
    cv: Annotated[
        int | None,
        Option(help="Folds; 0 skips cross-validation. Default: 10, or as many as fit."),
    ] = None,
    seed: Annotated[int | None, Option(help="Seeds the split and the folds. Default: 0.")] = None,
    metric: Annotated[
        Text, Option(help="The ranking metric: rmse, mae or deviance. Default: by family.")
    ] = None,
    family: Annotated[
        Text,
        Option(
            help="gaussian (the default), poisson, quasipoisson, negative_binomial, gamma, "
            "tweedie or binomial."
        ),
    ] = None,
    power: Annotated[float | None, Option(help="The Tweedie power. Default: 1.5.")] = None,
    theta: Annotated[
        float | None, Option(help="The negative binomial's theta. Default: estimated.")
    ] = None,
    weights: Annotated[Text, Option(help="The column of case weights.")] = None,
    group: Annotated[Text, Option(help="A column whose groups are never split.")] = None,
    time: Annotated[Text, Option(help="A time column: models train on earlier rows only.")] = None,
    impute: Annotated[
        bool | None, Option("--impute", help="With a formula, keep rows with missing predictors.")
    ] = None,
    screen: Annotated[bool | None, Option("--screen", help="Remove redundant columns.")] = None,
    sample: Annotated[int | None, Option(help="Training rows for in-memory models.")] = None,
    scheduler: Annotated[Text, Option(help="The address of a Dask scheduler.")] = None,
    n_jobs: Annotated[int | None, Option(help="Cores to use. Default: all.")] = None,
    read: ReadOptions = None,
    name: Annotated[Text, Option(help="The study's name.")] = None,
    template: Annotated[Path | None, Option(help="A directory of saved MLflow views.")] = None,
    promote: Annotated[
        Text, Option(metavar="NAME", help="Then promote the best model, if it passes the gate.")
    ] = None,
    alias: Alias = "champion",
    refit: Refit = None,
    experiment: Experiment = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Fit a study and log it. Exits with 1 if a model failed, and 3 if a promotion is refused."""
    arguments = {key: value for key, value in locals().items() if value is not None}
    if target and formula:
        raise SettingError("Give --target or --formula, not both.")
    is_study = source.lower().endswith(".toml")
    if data and not is_study:
        raise SettingError("--data replaces a study file's data. Give a STUDY.toml.")
    if promote is None and (refit is not None or alias != "champion"):
        raise SettingError("--refit and --alias apply to a promotion. Add --promote NAME.")
    warnings.simplefilter("ignore", StudyOutcomeWarning)  # the printed summary reports these
    with start_plot_workers(n_jobs):
        settings: dict[str, Any] = read_study_file(source, data) if is_study else {"data": source}
        settings |= {
            key: arguments[key] for key in arguments.keys() & set(SETTING_NAMES) - {"read"}
        }
        settings |= {"formula": target} if target else {}
        settings |= {"models": model} if model else {}
        settings["read"] = settings.get("read", {}) | _parse_read_options(read)
        if "formula" not in settings:
            raise SettingError("Say what to predict, with --target COLUMN or --formula 'y ~ x'.")
        if promote is not None:
            check_registry_names(promote, alias)
        with use_cluster_if_needed(settings, scheduler) as settings:
            study = run_study(**settings, verbose=True)
            print(f"Run id: {study.run_id}")
            if study.leaderboard["run_id"].isna().any() or study.unlogged is not None:
                raise typer.Exit(EXIT_STORE_FAILED)
            if promote is not None:
                _print_decision(
                    lambda: study.promote(promote, alias=alias, refit=refit), as_json=False
                )
    raise typer.Exit(EXIT_MODEL_FAILED if study.failed else 0)


def _print_decision(decide: Callable[[], Decision], as_json: bool) -> None:
    try:
        decision = decide()
    except PromotionRefused as refusal:
        decision = refusal.decision
    print(json.dumps(asdict(decision)) if as_json else escape_control_characters(decision.message))
    if decision.outcome == "refused":
        raise typer.Exit(EXIT_PROMOTION_REFUSED)


@app.command()
def ui(
    port: Annotated[int | None, Option(help="Default: 5000, or any free port.")] = None,
    browser: Annotated[bool, Option(help="Open the page.")] = True,
    experiment: Experiment = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Start MLflow's server on loopback, and open the newest study's leaderboard."""
    store = Store(tracking_uri)
    path = ui_server.get_latest_study_path(store, experiment)
    port = 0 if store.is_remote else ui_server.find_free_port(port)
    with nullcontext() if store.is_remote else ui_server.serve_ui(store, port) as server:
        url = ui_server.get_ui_address(store, port) + path
        print(url, flush=True)
        if browser:
            webbrowser.open(url)
        if server:
            print("Press Ctrl-C to stop.", flush=True)
            server.wait()


@app.command()
def compare(
    runs: Annotated[
        list[str] | None, Argument(help="Run ids. Default: the whole experiment.")
    ] = None,
    experiment: Experiment = None,
    as_json: Json = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Rank stored runs that were scored on the same rows."""
    leaderboard = comparison.compare(runs, experiment=experiment, tracking_uri=tracking_uri)
    if as_json:
        print(leaderboard.reset_index().to_json(orient="records", double_precision=15))
    else:
        terminal.print_leaderboard(leaderboard, leaderboard.attrs["verdict"])


@app.command()
def promote(
    run_id: Annotated[str, Argument(help="A study's or a model's run id.")],
    name: Annotated[str, Argument(help="The registered model.")],
    model: Annotated[Text, Option(help="Which of the study's models. Default: the best.")] = None,
    alias: Alias = "champion",
    data: Annotated[
        Path | None, Option(help="Rows to compare on. Default: the study's file.")
    ] = None,
    metric: Annotated[Text, Option(help="rmse or mae. Default: the study's.")] = None,
    margin: Annotated[float, Option(help="The fraction by which the metric must improve.")] = 0.0,
    at_most: Annotated[list[str] | None, Option(metavar="METRIC=N", help="An upper limit.")] = None,
    at_least: Annotated[list[str] | None, Option(metavar="METRIC=N", help="A lower limit.")] = None,
    refit: Refit = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Decide, but change nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Move the alias despite objections.")] = False,
    read: ReadOptions = None,
    as_json: Json = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Give a model an alias if it passes the gate. Exits with 3 if it is refused."""
    options: PromotionOptions = {
        "data": data,
        "read": _parse_read_options(read),
        "metric": cast(MetricChoice | None, metric),
        "margin": margin,
        "at_most": _parse_limits(at_most, "--at-most"),
        "at_least": _parse_limits(at_least, "--at-least"),
        "refit": refit,
        "dry_run": dry_run,
        "force": force,
    }
    _print_decision(
        lambda: promotion.promote(run_id, name, model, alias, tracking_uri=tracking_uri, **options),
        as_json,
    )


@app.command()
def rollback(
    name: Annotated[str, Argument(help="The registered model.")],
    alias: Alias = "champion",
    as_json: Json = False,
    tracking_uri: TrackingUri = None,
) -> None:
    """Return an alias to the version that had it before."""
    decision = promotion.rollback(name, alias, tracking_uri=tracking_uri)
    print(json.dumps(asdict(decision)) if as_json else decision.message)


@app.command()
def predict(
    model: Annotated[str, Argument(help="A models:/ or runs:/ URI, or a model's directory.")],
    file: Annotated[Path, Argument(help="The rows to score.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A new CSV file. Default: print.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace the output if it exists.")] = False,
    keep: Annotated[list[str] | None, Option(help="A column to copy to the output.")] = None,
    interval: Annotated[Text, Option(help="confidence or prediction.")] = None,
    level: Annotated[float, Option(help="The interval's level.")] = 0.95,
    unseen: Annotated[Text, Option(help="error, or average to score new levels.")] = None,
    contributions: Annotated[
        bool, Option("--contributions", help="Add each variable's contribution.")
    ] = False,
    read: ReadOptions = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Score a file, one line of CSV for each of its rows."""
    options: dict[str, Any] = {"interval": interval, "level": level, "unseen": unseen}
    options["with_contributions"] = contributions
    table = predict_file(
        model, file, _parse_read_options(read), keep or [], tracking_uri, **options
    )
    if output:
        write_atomically(output, table, file, force)
    else:
        print_atomically(table)


@app.command()
def monitor(
    model: Annotated[str, Argument(help="A models:/ or runs:/ URI, or a model's directory.")],
    file: Annotated[Path, Argument(help="New rows, with or without the response.")],
    target: Annotated[
        Text, Option(help="The response, for a model that regtrack did not fit.")
    ] = None,
    read: ReadOptions = None,
    as_json: Json = False,
    experiment: Experiment = None,
    tracking_uri: TrackingUri = None,
) -> None:
    """Check a model on new rows. Exits with 5 if they have drifted, and 6 if it has degraded."""
    store_options: dict[str, Any] = {"experiment": experiment, "tracking_uri": tracking_uri}
    health = monitoring.monitor(
        model, file, target=target, read=_parse_read_options(read), **store_options
    )
    if as_json:
        print(json.dumps(health_to_dict(health)))
    else:
        print(escape_control_characters(health))
        if health.run_id:
            print(f"Run id: {health.run_id}")
    raise typer.Exit(
        EXIT_CODE_BY_HEALTH[health.status] or (0 if health.run_id else EXIT_STORE_FAILED)
    )


@app.command()
def upload(
    directory: Annotated[Path, Argument(help="A study that was saved when its store failed.")],
    tracking_uri: TrackingUri = None,
) -> None:
    """Log a study from a directory."""
    print(f"Run id: {load.upload(directory, tracking_uri=tracking_uri)}")


def _print_error(severity: str, message: object) -> None:
    print(f"{severity}: {escape_control_characters(message)}", file=sys.stderr)


def main() -> None:
    """Run the command line, and print errors and warnings without a traceback."""
    # Importing MLflow and scikit-learn creates a million long-lived objects. Garbage collection
    # over them, during the imports and at exit, was measured at a fifth of a small study's time.
    gc.set_threshold(200_000, 50)
    atexit.register(gc.freeze)
    warnings.showwarning = lambda message, *_, **__: _print_error("warning", message)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with raise_on_sigterm():
            app(prog_name="regtrack")
    except (RegtrackError, OSError) as error:
        if "--json" in sys.argv:
            print(json.dumps({"outcome": "error", "message": str(error)}))
        _print_error("error", error)
        sys.exit(EXIT_STORE_FAILED if isinstance(error, TrackingError) else EXIT_INVALID_INPUT)
