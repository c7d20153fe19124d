"""The records of evaluation: a study's shared data, and each model's result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from .._typing import MetricFunction
from ..data.preprocessing.automatic import Preprocessing
from ..data.table.hashing import hash_column
from ..data.table.rows import RowSelection
from ..data.table.table import DROPPED, TEST, Block, Table
from ..models.base.report import Check as Check
from ..models.base.report import ModelReport
from ..scoring.columns.arrays import Column, Levels
from ..scoring.formula.terms import Formula
from ..solvers.families import GAUSSIAN, Family
from .inference import FoldLosses
from .metrics import RMSE, Metric

# MLflow's run statuses.
FINISHED = "FINISHED"
FAILED = "FAILED"
KILLED = "KILLED"

EXPLOSIVE_PREDICTIONS = "explosive_predictions"  # a check code

# The training rows sampled for the leakage and duplicate checks. A judgement that bounds run time.
_MAX_CHECKED_ROWS = 5000
_HASH_SHIFT = np.uint64(12)  # leaves 52 bits of a hash, which a float64 represents exactly

# Returns predictions on the response scale, and the number of rows with an unseen level.
FoldPredictor = Callable[[Block], tuple[np.ndarray, int]]


def merge_checks(checks: Iterable[Check]) -> list[Check]:
    """Merge the checks that have the same code and message, joining their model names."""
    model_names: dict[tuple[str, str], list[str | None]] = {}
    for check in checks:
        model_names.setdefault((check.code, check.message), []).append(check.model)
    return [
        Check(code, message, ", ".join(filter(None, names)) or None)
        for (code, message), names in model_names.items()
    ]


def assign_equal_blocks(keys: np.ndarray, max_blocks: int) -> np.ndarray:
    """Return each row's block index, in order of `keys`. Blocks have equally many distinct keys."""
    distinct_keys, key_indices = np.unique(keys, return_inverse=True)
    block_count = min(max_blocks, len(distinct_keys))
    return key_indices * block_count // len(distinct_keys)


def assign_clusters(
    row_count: int, groups: np.ndarray | None, times: np.ndarray | None
) -> np.ndarray:
    """Return a label for each row, shared by rows whose residuals may be correlated.

    A cluster is a group, or else a time interval of about `sqrt(row_count)` rows, or else one row.
    """
    if groups is not None:
        return groups
    if times is None:
        return np.arange(row_count)
    cluster_size = max(1, int(row_count**0.5))
    return np.sort(times).searchsorted(times) // cluster_size


@dataclass(frozen=True)
class ModelResult(ModelReport):
    """Everything that is reported and logged about one model of a study."""

    name: str
    type_name: str
    status: str = FINISHED
    error: str = ""
    params: dict[str, Any] = field(default_factory=dict)
    metric: Metric = RMSE  # the ranking metric
    fold_losses: FoldLosses | None = None
    complexity: float = np.inf
    summary: str = ""
    # Out-of-fold predictions, indexed by position: row, actual, predicted, weight and sampled. For
    # a large table it has the rows `sampled` for all models, and this model's largest residuals.
    # It is never logged.
    held_out: pd.DataFrame | None = None
    # By held-out split id: functions that reproduce all out-of-fold predictions, for blending.
    fold_predictors: Mapping[int, FoldPredictor] = field(default_factory=dict)

    @property
    def is_baseline(self) -> bool:
        """Whether this is the study's intercept-only model, with any offsets."""
        return self.name.startswith("baseline") and not self.complexity

    @property
    def is_explosive(self) -> bool:
        """Whether the model has the check `explosive_predictions`."""
        return any(check.code == EXPLOSIVE_PREDICTIONS for check in self.checks)


@dataclass(frozen=True)
class Study:
    """The data, splits, formula and metric that all models of a study share."""

    table: Table
    formula_text: str  # the formula as the user wrote it
    formula: Formula  # after preprocessing was fitted on all training rows
    response: str
    inputs: list[str]  # the columns that the study and its initial models read
    y: np.ndarray  # the response, for every row of `table`
    impute: bool = False
    sample_size: int | None = None  # the row count for models that need their rows in memory
    metrics: Mapping[str, MetricFunction] = field(default_factory=dict)  # logged for the test rows
    metric: Metric = RMSE
    # The preprocessing of `formula` for linear models.
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    family: Family = GAUSSIAN  # with the link that the default models use
    # The terms of `formula_text` that only a GAM fits. `formula` omits them.
    smooth_labels: Sequence[str] = ()

    @cached_property
    def train(self) -> RowSelection:
        """The training rows."""
        return RowSelection.from_training_splits(self.table)

    @cached_property
    def test(self) -> RowSelection:
        """The test rows."""
        return RowSelection(self.table, (TEST,))

    @cached_property
    def dropped(self) -> RowSelection:
        """The rows that were dropped before splitting."""
        return RowSelection(self.table, (DROPPED,))

    @cached_property
    def response_center(self) -> float:
        """The unweighted mean of the training response, which centers every `ErrorSums`."""
        return float(self.y[self.train.positions].mean())

    def sample_training_columns(self, column_names: Sequence[str]) -> pd.DataFrame:
        """Return `column_names` for a sample of the training rows, with levels hashed to floats."""
        column_types = self.table.source.get_column_types(column_names)

        def encode_block(block: Block) -> np.ndarray:
            columns = [
                _to_numeric(block.columns.get(name, column_type))
                for name, column_type in column_types.items()
            ]
            return np.column_stack(columns).astype(float)

        values = self.train.sample(_MAX_CHECKED_ROWS).collect(encode_block, len(column_types))
        return pd.DataFrame(values, columns=list(column_types))


def _to_numeric(column: Column) -> np.ndarray:
    return hash_column(column) >> _HASH_SHIFT if isinstance(column, Levels) else column
