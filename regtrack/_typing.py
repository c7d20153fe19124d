"""The types in the public signatures. Importing this module loads no large library."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict

FoldSpec = int | Iterable[Any]  # a number of folds, a label for each row, or (train, test) pairs
PathLike = str | os.PathLike[str]
MetricFunction = Callable[..., float]  # of the actual values, the predictions and optional weights
MetricChoice = Literal["rmse", "mae", "deviance"] | MetricFunction
FamilyName = Literal[
    "gaussian", "poisson", "quasipoisson", "negative_binomial", "gamma", "tweedie", "binomial"
]
ModelName = Literal[
    "ols",
    "glm",
    "gam",
    "stepwise",
    "ridge",
    "lasso",
    "elasticnet",
    "tree",
    "forest",
    "boost",
    "blend",
]


class Frame(Protocol):
    """A pandas, polars or Dask frame."""

    @property
    def columns(self) -> Any:
        """The column names."""


class Estimator(Protocol):
    """A regtrack model, or another library's regressor."""

    def predict(self, X: Any, /) -> Any:
        """Return a prediction for each row of `X`."""


Record = Mapping[str, Any]
Data = Frame | Record | Sequence[Record]
Models = Mapping[str, Estimator | ModelName] | Sequence[Estimator | ModelName] | ModelName


class RunMetadata(TypedDict, total=False):
    """The params, metrics and tags that a user adds to a run."""

    params: Mapping[str, object] | None
    metrics: Mapping[str, float] | None
    tags: Mapping[str, object] | None


class PromotionOptions(TypedDict, total=False):
    """The options of a promotion, which `regtrack.promote` describes."""

    data: Data | PathLike | None
    read: Mapping[str, object] | None
    metric: MetricChoice | None
    margin: float
    at_most: Mapping[str, float] | None
    at_least: Mapping[str, float] | None
    refit: bool | None
    dry_run: bool
    force: bool
