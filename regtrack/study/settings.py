"""A study's settings, from `run()`, a study file or the command line."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from types import UnionType

from .._typing import Data, MetricFunction, Models, PathLike
from ..errors import SettingError, check_choice, check_number
from ..parallel import Executor
lazy from ..data.table.rows import MAX_FOLDS
lazy from ..evaluation.metrics import LOGGED_METRIC_NAMES, METRICS
lazy from ..solvers.families import Family, make_family

_MAX_TEST_SIZE = 0.95  # fraction of the rows; a judgement that leaves some for training
_MIN_SAMPLE_SIZE = 10  # rows; a judgement of the fewest that a model can be tuned on
_MAX_SEED = 2**32 - 1  # scikit-learn's limit on random_state
# The type of each setting that no later step validates, and its name in an error message.
_SETTING_TYPES: dict[str, tuple[type | UnionType, str]] = {
    "experiment": (str, "text"),
    **dict.fromkeys(("tracking_uri", "template"), (str | os.PathLike, "text or a path")),
    **dict.fromkeys(("read", "params", "tags", "metrics"), (Mapping, "a dict")),
}


@dataclass(frozen=True)
class Settings:
    """The arguments of `run()`, which describes them."""

    data: Data | PathLike
    formula: str
    models: Models | None = None
    test: Data | PathLike | None = None
    test_size: float = 0.2
    cv: int | None = None
    seed: int = 0
    metric: str | MetricFunction | None = None
    family: str = "gaussian"
    power: float | None = None
    theta: float | None = None
    experiment: str | None = None
    name: str | None = None
    tracking_uri: PathLike | None = None
    weights: str | None = None
    group: str | None = None
    time: str | None = None
    impute: bool = False
    screen: object = None
    sample: int | None = None
    read: Mapping[str, object] | None = None
    params: Mapping[str, object] | None = None
    tags: Mapping[str, object] | None = None
    metrics: Mapping[str, object] | None = None
    template: PathLike | None = None
    n_jobs: int | None = None
    verbose: bool | None = None

    def __post_init__(self) -> None:
        check_number("test_size", self.test_size, 0, _MAX_TEST_SIZE)
        check_number("seed", self.seed, 0, _MAX_SEED, integer=True)
        if self.cv:
            check_number("cv (0 skips resampling)", self.cv, 2, MAX_FOLDS, integer=True)
        if self.sample is not None:
            check_number("sample", self.sample, _MIN_SAMPLE_SIZE, integer=True)
        make_family(self.family, None, self.power, self.theta)  # validates those three
        if self.metric is not None and not callable(self.metric):
            check_choice("metric", self.metric, METRICS)
        for name, (cls, type_name) in _SETTING_TYPES.items():
            value = getattr(self, name)
            if value is not None and not isinstance(value, cls):
                raise SettingError(f"{name} must be {type_name}, not {type(value).__name__}.")
        reserved_names = [*LOGGED_METRIC_NAMES, "total_ratio", "coverage", "interval_width"]
        if self.family != "gaussian":
            reserved_names.append("deviance")
        if conflicts := self.metric_functions.keys() & reserved_names:
            raise SettingError(
                f"test_{min(conflicts)} is one of regtrack's metrics. Give yours another name."
            )

    @property
    def distribution(self) -> Family:
        """The family, with the link that the default models use."""
        return make_family(self.family, None, self.power, self.theta).with_safe_link()

    @property
    def executor(self) -> Executor:
        """The executor for `n_jobs`."""
        return Executor.from_n_jobs(self.n_jobs)

    @property
    def metric_functions(self) -> dict[str, MetricFunction]:
        """The entries of `metrics` that are computed for each model."""
        return {key: value for key, value in (self.metrics or {}).items() if callable(value)}

    @property
    def metric_values(self) -> dict[str, object]:
        """The entries of `metrics` that are logged on the study as they are."""
        return {key: value for key, value in (self.metrics or {}).items() if not callable(value)}


SETTING_NAMES = [field.name for field in fields(Settings)]
