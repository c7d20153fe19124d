"""A CART regression tree with cost-complexity pruning and rpart's defaults."""

from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like

from .._typing import FoldSpec
from ..data.table.rows import RowSelection
from ..errors import SettingError, check_choice, check_number
from ..parallel import Executor
from ..plot_specs import TreeDiagram, build_importance_plots
from ..scoring.columns.arrays import DATE
from ..scoring.formula.terms import Formula, LevelGrouping
from ..scoring.predictors.trees import MISSING_SENTINEL
from ..scoring.runtime.scorer import Scorer, UnseenPolicy
from ..scoring.serialization import stored_field, stored_record
from ..solvers.glm.blocks import sum_tuples
from ..solvers.trees.cart import TreeBuilder
from ..solvers.trees.cart_arrays import TreeNodes
from .base.capabilities import Capabilities
from .base.estimator import Model
from .base.fit_result import FitResult
from .base.report import ModelReport
from .base.summary_text import SummaryText, align_columns, format_number
from .tree_features import TreeFeatures

# Relative errors are rounded to just under float64 precision, so that rounding noise is zero.
_ERROR_DECIMALS = 14


@stored_record("tree", kw_only=True)
class TreeFit(FitResult):
    """The fit result of a `Tree`."""

    cp: float = stored_field("cp")  # the complexity parameter at which the tree was pruned
    n_leaves: int = stored_field("n_leaves")
    nodes: pd.DataFrame = stored_field("nodes")
    pruning: pd.DataFrame = stored_field("pruning")
    importances: pd.DataFrame = stored_field("importances")


class Tree(Model):
    """A regression tree (CART), which splits factors on subsets of their levels.

    Parameters
    ----------
    formula : str, optional
        As in `OLS`.
    cp : float, default 0.01
        The complexity parameter. A split is retained if it reduces the residual sum of squares
        (RSS) by more than this fraction of the total sum of squares.
    min_samples_split : int, default 20
        The minimum number of rows in a node that is split.
    min_samples_leaf : int, optional
        The minimum number of rows in a leaf. The default is a third of `min_samples_split`.
    max_depth : int, default 30
        The maximum depth of a node.
    cv : int, array-like or iterable of (train, test) pairs, default 10
        The folds that estimate the error of each subtree, as in `Lasso`. 0 disables
        cross-validation.
    prune : {"min", "1se"}, optional
        Select the subtree with the minimum cross-validation error, or the smallest subtree within
        one standard error of that minimum. By default, the tree is pruned at `cp`.
    random_state : int or None, default 0
        The seed of the fold assignment.
    impute : bool, default False
        As in `OLS`.
    unseen : str, default "error"
        As in `OLS`.

    Attributes
    ----------
    pruning_ : pandas.DataFrame
        rpart's `cptable`: the number of splits and the relative errors of each subtree.
    nodes_ : pandas.DataFrame
        One row per node.
    n_leaves_ : int
        The number of leaves.
    importances_ : pandas.DataFrame
        The decrease in the RSS that is due to each variable.
    """

    short_name = "tree"
    fit_type = TreeFit

    fit_: TreeFit
    pruning_: pd.DataFrame
    nodes_: pd.DataFrame
    n_leaves_: int
    importances_: pd.DataFrame

    def __init__(
        self,
        formula: str | None = None,
        cp: float = 0.01,
        *,
        min_samples_split: int = 20,
        min_samples_leaf: int | None = None,
        max_depth: int = 30,
        cv: FoldSpec = 10,
        prune: Literal["min", "1se"] | None = None,
        random_state: int | None = 0,
        impute: bool = False,
        unseen: UnseenPolicy = "error",
    ) -> None:
        self.formula = formula
        self.cp = cp
        self.min_samples_split = min_samples_split
        self.min_samples_leaf = min_samples_leaf
        self.max_depth = max_depth
        self.cv = cv
        self.prune = prune
        self.random_state = random_state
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
        check_number("cp", self.cp, 0)
        check_number("min_samples_split", self.min_samples_split, 2, integer=True)
        check_number("min_samples_leaf", self._resolved_min_samples_leaf, 1, integer=True)
        check_number("max_depth", self.max_depth, 1, integer=True)
        check_choice("prune", self.prune, (None, "min", "1se"))
        if not is_list_like(self.cv):
            check_number("cv", self.cv, 0, integer=True)
        if self.prune and not self._uses_cross_validation:
            raise SettingError(f"prune={self.prune!r} requires cross-validation, but cv is 0.")

    @property
    def _uses_cross_validation(self) -> bool:
        return is_list_like(self.cv) or self.cv != 0

    @property
    def _resolved_min_samples_leaf(self) -> int:
        if self.min_samples_leaf is None:
            return max(1, round(self.min_samples_split / 3))
        return self.min_samples_leaf

    def _make_builder(self, features: TreeFeatures) -> TreeBuilder:
        return TreeBuilder(
            features.x,
            features.y,
            features.weights,
            features.level_counts,
            min_leaf=self._resolved_min_samples_leaf,
            min_split=self.min_samples_split,
            max_depth=self.max_depth,
        )

    def _fit_scorer(self, rows: RowSelection, formulas: list[Formula]) -> Scorer:
        if self.prune:
            return self._fit(rows, formulas).scorer
        features = TreeFeatures.from_rows(rows, formulas[0], "Tree")
        nodes = self._make_builder(features).grow(self.cp).prune(self.cp)
        return features.build_scorer(nodes.to_predictor(features.level_counts), self.unseen)

    def _fit(self, rows: RowSelection, formulas: list[Formula]) -> TreeFit:
        features = TreeFeatures.from_rows(rows, formulas[0], "Tree")
        builder = self._make_builder(features)
        cp = float(self.cp)
        nodes = builder.grow(cp).prune(cp)
        pruning_table = self._build_pruning_table(rows, builder, nodes)
        if self.prune:
            cp = self._select_cp(pruning_table)
            nodes = nodes.prune(cp)

        is_split = nodes.child > 0
        left_children = nodes.child[is_split]
        split_gains = (
            nodes.deviance[is_split]
            - nodes.deviance[left_children]
            - nodes.deviance[left_children + 1]
        )
        column_gains = np.bincount(nodes.feature[is_split], split_gains, features.column_count)
        return TreeFit(
            scorer=features.build_scorer(nodes.to_predictor(features.level_counts), self.unseen),
            formula=str(formulas[0]),
            n_parameters=float(len(features.design.variables)),
            cp=cp,
            n_leaves=len(left_children) + 1,
            nodes=_build_node_table(nodes, features),
            pruning=pruning_table,
            importances=features.build_importance_table(column_gains),
        )

    def _select_cp(self, pruning_table: pd.DataFrame) -> float:
        """Return the `cp` of the smallest subtree that satisfies the `prune` rule."""
        best_subtree = pruning_table.loc[pruning_table["cv_error"].idxmin()]
        margin = best_subtree["cv_se"] if self.prune == "1se" else 0
        is_eligible = pruning_table["cv_error"] <= best_subtree["cv_error"] + margin
        return float(pruning_table["cp"][is_eligible].iloc[0])

    def _build_pruning_table(
        self, rows: RowSelection, builder: TreeBuilder, nodes: TreeNodes
    ) -> pd.DataFrame:
        """Build rpart's `cptable`, whose errors are relative to the error of the root node."""
        cp_values = np.append(np.unique(nodes.strength[nodes.child > 0])[::-1], self.cp)
        root_deviance = nodes.deviance[0] if np.ptp(builder.data.y) else 1.0
        if self._uses_cross_validation:
            estimates = self._cross_validate_subtrees(rows, builder, cp_values, root_deviance)
            cv_error, cv_se = estimates.round(_ERROR_DECIMALS)
        else:
            cv_error, cv_se = np.full((2, len(cp_values)), np.nan)
        leaf_counts = nodes.sum_over_leaves(np.ones(len(nodes.rows), int), cp_values)
        relative_errors = nodes.sum_over_leaves(nodes.deviance, cp_values) / root_deviance
        table = {
            "cp": cp_values,
            "splits": leaf_counts - 1,
            "error": relative_errors.round(_ERROR_DECIMALS).clip(0),
            "cv_error": cv_error,
            "cv_se": cv_se,
        }
        return pd.DataFrame(table, copy=False)

    def _cross_validate_subtrees(
        self, rows: RowSelection, builder: TreeBuilder, cp_values: np.ndarray, root_deviance: float
    ) -> np.ndarray:
        """Return two rows: the relative error at each of `cp_values`, and its standard error."""
        folded_rows = rows.assign_folds(self.cv, self.random_state or 0)
        split_ids = folded_rows.table.split_ids[folded_rows.positions]
        y = builder.data.y
        weights = builder.data.weights
        # Each subtree is optimal over an interval of cp, and is evaluated at its geometric mean.
        cp_midpoints = np.append(np.inf, np.sqrt(cp_values[1:] * cp_values[:-1]))
        variance = root_deviance / weights.sum()

        def score_fold(fold: tuple[RowSelection, RowSelection]) -> tuple[np.ndarray, float, int]:
            train_mask, held_out_mask = (selection.contains(split_ids) for selection in fold)
            train_weights = weights * train_mask / (weights @ train_mask)
            train_variance = train_weights @ (y - train_weights @ y) ** 2
            # A cp is a cost per unit of weight, so it is rescaled to the root node of this fold.
            cp_scale = variance / (train_variance or 1.0)
            tree = builder.grow(self.cp * cp_scale, train_mask, held_out_mask)
            loss_sums = tree.sum_over_leaves(tree.losses, cp_midpoints * cp_scale)
            return loss_sums, weights @ held_out_mask, held_out_mask.sum()

        fold_scores = Executor.get_current().map(
            score_fold, folded_rows.split_folds(), builder.data.columns.size
        )
        [(loss_sums, weight_sum, row_count)] = sum_tuples(fold_scores)
        losses, squared_losses = loss_sums.clip(0).T
        standard_errors = np.sqrt(np.maximum(squared_losses - losses**2 / row_count, 0))
        return np.array([losses, standard_errors]) / variance / weight_sum

    @property
    def complexity(self) -> float:
        """The number of nodes below the root."""
        return 2 * (self.n_leaves_ - 1)

    def build_report(self, rows: RowSelection | None) -> ModelReport:
        """Build the metrics, tables and plots that a study logs for this model.

        Parameters
        ----------
        rows : RowSelection or None
            The training rows. Unused.

        Returns
        -------
        ModelReport
            The number of leaves, the tables, a tree diagram and an importance plot.
        """
        diagram = TreeDiagram("splits and leaf means", self.nodes_)
        return ModelReport(
            metrics={"n_leaves": self.n_leaves_},
            tables=self.tables(),
            long_tables=("nodes",),
            plots={"tree": diagram, **build_importance_plots(self.importances_)},
        )

    def get_resolved_params(self) -> dict[str, object]:
        """Return the parameters that a study logs.

        Returns
        -------
        dict
            The parameters, with the values of `cp` and `min_samples_leaf` that the fit used.
        """
        return {
            **super().get_resolved_params(),
            "cp": self.fit_.cp,
            "min_samples_leaf": self._resolved_min_samples_leaf,
        }

    def summary(self) -> SummaryText:
        """Summarise the fit in the style of rpart's `print` and `printcp`.

        Returns
        -------
        SummaryText
            One line per node, followed by the pruning table.
        """
        pruning_rows = [list(map(format_number, row)) for row in self.pruning_.to_numpy()]
        return SummaryText.from_lines(
            f"Regression tree: {self.formula_}",
            "\nsplit, n, deviance, mean (* marks a leaf)",
            *_format_nodes(self.nodes_),
            "\n" + align_columns([["CP", "nsplit", "rel error", "xerror", "xstd"], *pruning_rows]),
        )


def _format_nodes(node_table: pd.DataFrame) -> list[str]:
    """Format one indented line per node, in depth-first order."""
    children_by_parent: dict[int, list[Any]] = {}
    for node in node_table.itertuples():
        children_by_parent.setdefault(node.parent, []).append(node)
    lines = []
    stack = list(children_by_parent[-1])
    while stack:
        node = stack.pop()
        stack += reversed(children_by_parent.get(node.Index, []))
        indent = "  " * node.depth
        statistics = f"{node.rows} {format_number(node.deviance, 5)} {format_number(node.value, 5)}"
        leaf_marker = " *" if node.leaf else ""
        lines.append(f"{indent}{node.rule} {statistics}{leaf_marker}")
    return lines


def _format_split_rules(nodes: TreeNodes, node_index: int, features: TreeFeatures) -> list[str]:
    """Format the conditions that lead to the left child and to the right child of a node."""
    column_index = nodes.feature[node_index]
    threshold = nodes.threshold[node_index]
    label = features.column_labels[column_index]
    variable = features.design.variables[label]
    if variable.levels is not None:
        level_sides = nodes.sides[node_index, : len(variable.levels)]
        levels_by_side = (compress(variable.levels, level_sides == side) for side in (0, 1))
        return [f"{label} = {', '.join(levels)}" for levels in levels_by_side]

    # Missing values go left in the first copy of a variable's columns, and right in the second.
    index_in_variable = column_index - features.column_labels.index(label)
    missing_side, suffix_index = divmod(index_in_variable, len(variable.column_suffixes))
    column_name = label + variable.column_suffixes[suffix_index]
    if abs(threshold) > MISSING_SENTINEL / 4:
        rules = [f"{column_name} is missing", f"{column_name} is not missing"]
        return rules[::-1] if missing_side else rules

    expr = variable.expr
    if expr.op == "name" and features.design.column_types.get(expr.value) == DATE:
        threshold_text = f"{pd.Timestamp(threshold, unit='D').round('min'):%Y-%m-%d %H:%M}"
    else:
        threshold_text = format_number(threshold, 6)
    rules = [f"{column_name} < {threshold_text}", f"{column_name} >= {threshold_text}"]
    if variable.passes_missing:
        rules[missing_side] += " or missing"
    return rules


def _build_node_table(nodes: TreeNodes, features: TreeFeatures) -> pd.DataFrame:
    """Build one row per node, with the rule that leads to the node from its parent."""
    rules = ["root"]
    for node_index in np.flatnonzero(nodes.child).tolist():
        rules += _format_split_rules(nodes, node_index, features)
    table = {
        "parent": nodes.parent,
        "rule": rules,
        "depth": nodes.depth,
        "rows": nodes.rows,
        "deviance": nodes.deviance,
        "value": nodes.value,
        "leaf": nodes.child == 0,
    }
    return pd.DataFrame(table, pd.RangeIndex(len(nodes.rows), name="node"))
