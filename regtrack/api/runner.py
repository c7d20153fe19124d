"""`run()`, and the start-up that precedes it. Importing this module loads no large library."""

import sys
import time as time_module
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Never

from .._typing import Data, FamilyName, MetricChoice, MetricFunction, Models, PathLike
from ..errors import check_parameter_names
from ..parallel import Executor
from ..report.plots import worker
from ..study.settings import SETTING_NAMES, Settings
lazy from ..data.table.screen import Screen
lazy from .session import Run, run_study


@contextmanager
def start_plot_workers(n_jobs: int | None) -> Iterator[None]:
    """Start the plot workers early, so that they import Matplotlib while we import MLflow.

    They stop when the block exits. Once the study's modules are imported, nothing is gained.
    """
    with worker.use_workers(1):
        core_count = Executor.from_n_jobs(n_jobs).core_count
        if f"{__package__}.session" not in sys.modules:
            worker.start_workers(core_count)
        yield


def run(
    data: Data | PathLike,
    formula: str,
    *,
    models: Models | None = None,
    test: Data | PathLike | None = None,
    test_size: float = Settings.test_size,
    cv: int | None = Settings.cv,
    seed: int = Settings.seed,
    metric: MetricChoice | None = None,
    family: FamilyName = "gaussian",
    power: float | None = None,
    theta: float | None = None,
    experiment: str | None = None,
    name: str | None = None,
    tracking_uri: PathLike | None = None,
    weights: str | None = None,
    group: str | None = None,
    time: str | None = None,
    impute: bool = Settings.impute,
    screen: bool | Screen | None = None,
    sample: int | None = None,
    read: Mapping[str, object] | None = None,
    params: Mapping[str, object] | None = None,
    tags: Mapping[str, object] | None = None,
    metrics: Mapping[str, float | MetricFunction] | None = None,
    template: PathLike | None = None,
    n_jobs: int | None = None,
    verbose: bool | None = None,
    **unknown_options: Never,
) -> Run:
    """Fit each model on the same rows and folds, and log the study to MLflow.

    Parameters
    ----------
    data, test
        A pandas, polars or Dask DataFrame, or a file. Without `test`, rows of `data` are held out.
    formula
        An R formula, or the name of the target column, which turns on automatic preprocessing.
    models
        A dict of names to estimators, or a list of model names. None selects the default models.
    test_size
        The fraction of the rows to hold out.
    cv
        The number of folds, where 0 skips cross-validation. None means 10, or as many as the data
        allows.
    seed
        Seeds the split, the folds, and other libraries' estimators that have no seed.
    metric
        The metric for ranking and promotion: "rmse", "mae", "deviance", or a function of the actual
        and predicted values, whose direction is detected. None means "rmse" or, with a family,
        "deviance".
    family, power, theta
        The distribution of the response, as in `GLM`, with the log or the logit link. A model that
        does not support it is omitted.
    experiment, name, tracking_uri
        The MLflow experiment, the study's run name, and the store.
    template
        A directory with the experiment's description and saved views.
    weights, group, time
        The columns of case weights, of groups that are never split, and of the rows' time order.
    impute
        Whether a formula keeps the rows with missing predictors, as automatic preprocessing does.
    screen
        True or a `Screen`: each model first drops its redundant numeric columns.
    sample
        The number of training rows for the models that need their rows in memory.
    read
        Options for an ambiguous file, as `regtrack.read` takes them.
    params, tags
        Logged on the study and on each model.
    metrics
        Numbers are logged on the study. A function of the actual and predicted values is logged
        for each model as `test_<name>`.
    n_jobs
        The number of cores to use. None means all.
    verbose
        Whether to print progress and the leaderboard. None means only in a terminal.

    Returns
    -------
    Run
        The fitted and logged study.
    """
    arguments = dict(locals())
    start_time = time_module.time()
    check_parameter_names("run()", unknown_options, SETTING_NAMES)
    with start_plot_workers(n_jobs):
        return run_study(Settings(**{key: arguments[key] for key in SETTING_NAMES}), start_time)
