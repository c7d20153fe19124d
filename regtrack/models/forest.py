"""A random forest with the defaults of R's randomForest."""

from typing import Self

import numpy as np
import pandas as pd
from sklearn.base import clone

from ..data.table.memory import check_memory
from ..data.table.rows import RowSelection
from ..errors import check_number
from ..parallel import Executor
from ..plot_specs import build_importance_plots
from ..scoring.formula.terms import Formula, LevelGrouping
from ..scoring.predictors.trees import Trees
from ..scoring.runtime.scorer import UnseenPolicy
from ..scoring.serialization import stored_field, stored_record
from ..solvers.trees.forest import ForestBuilder, concatenate_forests
from .base.capabilities import Capabilities
from .base.estimator import Model
from .base.fit_result import FitResult
from .base.report import ModelReport
from .base.summary_text import SummaryText, align_columns, format_number
from .tree_features import TreeFeatures

# The memory estimate. A tree has about 3.3 nodes per `min_node_size` rows (empirical), and no
# more than two nodes per distinct row of its bootstrap sample, which holds about 63% of the rows.
_NODES_PER_MIN_NODE_SIZE = 3.3
_MAX_NODES_PER_ROW = 1.3
_MAX_ESTIMATED_DEPTH = 60  # keeps 2 ** depth finite; any value above log2(row count) would do
_BYTES_PER_NODE = 48  # peak memory, temporary copies included (a judgement)

# Bounds the batches in memory at once, since each holds a sum for every row (a judgement).
_MAX_PENDING_BATCHES_PER_CORE = 16
# The minimum fraction of the total weight that must have out-of-bag predictions (a judgement).
_MIN_OOB_WEIGHT_FRACTION = 0.99


@stored_record("forest", kw_only=True)
class ForestFit(FitResult):
    """The fit result of a `Forest`."""

    max_features: int = stored_field("max_features")
    n_nodes: int = stored_field("n_nodes")
    importances: pd.DataFrame = stored_field("importances")
    oob_mse: float = stored_field("oob_mse")
    oob_r2: float = stored_field("oob_r2")
    # The out-of-bag prediction of each training row, on the fitted scale. It is not stored.
    out_of_bag: np.ndarray | None = stored_field(None, default=None)

    @property
    def oob_rmse(self) -> float:
        """The out-of-bag root mean squared error."""
        return self.oob_mse**0.5


class Forest(Model):
    """A random forest of regression trees.

    Each tree orders the levels of a factor by their mean response in its bootstrap sample, so the
    responses of out-of-bag rows do not leak into the out-of-bag error.

    Parameters
    ----------
    formula : str, optional
        As in `OLS`.
    n_estimators : int, default 500
        The number of trees.
    max_features : int, optional
        The number of candidate features at each split. The default is a third of the features.
    min_node_size : int, default 5
        A node with this many rows or fewer is not split.
    max_depth : int, optional
        A node at this depth is not split.
    random_state : int or None, default 0
        The seed of the bootstrap samples and of the feature sampling.
    n_jobs : int, optional
        The number of cores to use. Results do not depend on it.
    impute : bool, default False
        As in `OLS`.
    unseen : str, default "error"
        As in `OLS`.

    Attributes
    ----------
    oob_rmse_ : float
        The out-of-bag root mean squared error.
    oob_r2_ : float
        The out-of-bag R².
    importances_ : pandas.DataFrame
        The decrease in the residual sum of squares that is due to each variable.
    """

    short_name = "forest"
    fit_type = ForestFit

    fit_: ForestFit
    oob_rmse_: float
    oob_r2_: float
    importances_: pd.DataFrame

    def __init__(
        self,
        formula: str | None = None,
        n_estimators: int = 500,
        *,
        max_features: int | None = None,
        min_node_size: int = 5,
        max_depth: int | None = None,
        random_state: int | None = 0,
        n_jobs: int | None = None,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.formula = formula
        self.n_estimators = n_estimators
        self.max_features = max_features
        self.min_node_size = min_node_size
        self.max_depth = max_depth
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.impute = impute
        self.unseen = unseen

    @property
    def capabilities(self) -> Capabilities:
        """Trees route missing values, and split on sets of levels."""
        level_grouping = LevelGrouping(max_levels=250, min_frequency=2)
        return Capabilities(is_tree_based=True, level_grouping=level_grouping)

    def check_settings(self) -> None:
        """Raise `SettingError` if a parameter is invalid."""
        super().check_settings()
        for name in ("n_estimators", "min_node_size"):
            check_number(name, getattr(self, name), 1, integer=True)
        for name in ("max_features", "max_depth"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 1, integer=True)

    def _check_forest_memory(self, row_count: int) -> None:
        """Raise an error if the estimated size of the forest exceeds the memory limit."""
        nodes_per_row = min(_NODES_PER_MIN_NODE_SIZE / self.min_node_size, _MAX_NODES_PER_ROW)
        depth = min(self.max_depth or _MAX_ESTIMATED_DEPTH, _MAX_ESTIMATED_DEPTH)
        nodes_per_tree = min(nodes_per_row * row_count, 2.0**depth * 2)
        check_memory(
            _BYTES_PER_NODE * nodes_per_tree * self.n_estimators,
            f"A forest of {self.n_estimators:,} trees on {row_count:,} rows",
        )

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> ForestFit:
        self._check_forest_memory(rows.row_count)
        features = TreeFeatures.from_rows(rows, formulas[0], "Forest")
        column_count = features.column_count
        max_features = min(self.max_features or max(column_count // 3, 1), max(column_count, 1))
        trees, oob_predictions, column_gains = self._grow_trees(features, max_features)
        oob_mse, variance = _compute_oob_error(features, oob_predictions)
        mean_gains = column_gains[:column_count] / self.n_estimators
        return ForestFit(
            scorer=features.build_scorer(trees, self.unseen),
            formula=str(formulas[0]),
            n_parameters=float(len(features.design.variables)),
            max_features=max_features,
            n_nodes=len(trees.child),
            importances=features.build_importance_table(mean_gains),
            oob_mse=oob_mse,
            oob_r2=1 - oob_mse / (variance or np.nan),
            out_of_bag=oob_predictions,
        )

    def _grow_trees(
        self, features: TreeFeatures, max_features: int
    ) -> tuple[Trees, np.ndarray, np.ndarray]:
        """Return the trees, the out-of-bag prediction of each row and the gain of each column."""
        builder = ForestBuilder(
            features.x,
            features.y,
            features.weights,
            features.level_counts,
            max_features=max_features,
            node_size=self.min_node_size,
            max_depth=self.max_depth,
        )
        batch_sizes = np.bincount(np.arange(self.n_estimators) // builder.batch_size).tolist()
        generators = np.random.default_rng(self.random_state).spawn(len(batch_sizes))
        tasks = list(zip(batch_sizes, generators, strict=True))

        forests = []
        column_gains = np.zeros(max(features.column_count, 1))
        oob_sums, oob_counts = np.zeros((2, len(features.y)))
        executor = Executor.from_n_jobs(self.n_jobs)
        max_pending = _MAX_PENDING_BATCHES_PER_CORE * executor.core_count
        for start in range(0, len(tasks), max_pending):
            pending_tasks = tasks[start : start + max_pending]
            for batch in executor.map(lambda task: builder.grow(*task), pending_tasks):
                forests.append(batch.trees)
                oob_sums += batch.oob_sums
                oob_counts += batch.oob_counts
                column_gains += batch.gains
        oob_predictions = oob_sums / np.where(oob_counts, oob_counts, np.nan)
        return concatenate_forests(forests), oob_predictions, column_gains

    @property
    def bootstrap_count(self) -> int:
        """The number of bootstrap samples, which is `n_estimators`."""
        return self.n_estimators

    def with_bootstrap_count(self, count: int) -> Self:
        """Copy the estimator with a different number of trees.

        Parameters
        ----------
        count : int
            The value of `n_estimators` in the copy.

        Returns
        -------
        Forest
            An unfitted clone.
        """
        return clone(self).set_params(n_estimators=count)

    @property
    def complexity(self) -> float:
        """The number of nodes in all the trees."""
        return self.fit_.n_nodes

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Build the metrics, tables and plots that a study logs for this model.

        Parameters
        ----------
        rows : RowSelection or None
            The training rows. Unused.

        Returns
        -------
        ModelReport
            The out-of-bag metrics, and the importances as a table and a plot.
        """
        metrics = {"oob_rmse": self.oob_rmse_, "oob_r2": self.oob_r2_}
        plots = build_importance_plots(self.importances_)
        return ModelReport(metrics=metrics, tables=self.tables(), plots=plots)

    def get_resolved_params(self) -> dict[str, object]:
        """Return the parameters that a study logs.

        Returns
        -------
        dict
            The parameters, with the value of `max_features` that the fit used.
        """
        return {**super().get_resolved_params(), "max_features": self.fit_.max_features}

    def summary(self) -> SummaryText:
        """Summarise the fit in the style of randomForest's `print` and `importance`.

        Returns
        -------
        SummaryText
            The size of the forest, its out-of-bag error and the variable importances.
        """
        importance_rows = [
            [label, format_number(importance)]
            for label, importance in self.importances_["importance"].items()
        ]
        return SummaryText.from_lines(
            f"Random forest: {self.formula_}",
            f"\nNumber of trees: {self.n_estimators}",
            f"Variables tried at each split: {self.fit_.max_features}",
            f"Out-of-bag mean of squared residuals: {format_number(self.fit_.oob_mse, 5)}",
            f"Out-of-bag % variance explained: {100 * self.oob_r2_:.2f}".replace("nan", "NA"),
            "\n" + align_columns([["", "IncNodePurity"], *importance_rows]),
        )


def _compute_oob_error(features: TreeFeatures, oob_predictions: np.ndarray) -> tuple[float, float]:
    """Return the MSE and the response variance over the rows that have out-of-bag predictions."""
    has_prediction = ~np.isnan(oob_predictions)
    if not has_prediction.any():
        return np.nan, np.nan
    y = features.y[has_prediction]
    weights = features.weights_or_ones[has_prediction]
    # Rows with large weights are in every bootstrap sample, and the error on the other rows alone
    # does not estimate the error of the forest.
    if (
        features.weights is not None
        and weights.sum() < _MIN_OOB_WEIGHT_FRACTION * features.weights.sum()
    ):
        return np.nan, np.nan
    residuals = oob_predictions[has_prediction] - y
    deviations = y - np.average(y, weights=weights)
    mse = float(np.average(residuals**2, weights=weights))
    variance = float(np.average(deviations**2, weights=weights)) if np.ptp(y) else 0.0
    return mse, variance
