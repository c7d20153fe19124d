"""A regression tree by the CART algorithm: greedy splits, then cost-complexity pruning.

Each node takes the split with the largest gain: the decrease in the deviance, which is the weighted
RSS about the node means. A numeric column is split between two adjacent values. A factor's levels
are sorted by mean response and split likewise, since the best subset of levels is such a split.

Pruning at a cost keeps the subtree that minimizes deviance + cost x leaves. Those subtrees are
nested, so one number per split, its strength, describes all of them (weakest-link pruning). Costs
and strengths are fractions of the root's deviance, like rpart's `cp`.

scikit-learn's tree cannot split a factor on a subset of levels, and breaks ties at random.
"""

import numpy as np

from ...scoring.columns.arrays import get_weights_or_ones
from .cart_arrays import TreeNodes, TreeTrainingData, TreeWorkspace
lazy from .cart_kernels import grow_tree


class TreeBuilder:
    """Grows trees on subsets of one data set, which is sorted once. It is thread-safe.

    Parameters
    ----------
    x
        The predictors, with a factor as level codes.
    y
        The response.
    weights
        The sample weights, or None for equal weights.
    level_counts
        The number of levels of each column, or 0 for a numeric column.
    min_split
        The minimum number of rows in a node that is split.
    min_leaf
        The minimum number of rows in a leaf.
    max_depth
        The maximum number of splits above a leaf.
    """

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        level_counts: list[int],
        *,
        min_split: int,
        min_leaf: int,
        max_depth: int,
    ) -> None:
        # The arrays are copied, since Numba would compile a second signature for read-only ones.
        columns = np.array(x.T, order="C")
        level_count_array = np.array(level_counts, int)
        is_numeric = level_count_array == 0
        row_orders = np.vstack([np.arange(len(y)), columns[is_numeric].argsort()])
        self.data = TreeTrainingData(
            columns=columns,
            y=np.array(y),
            weights=np.array(get_weights_or_ones(weights, len(y))),
            level_counts=level_count_array,
            row_orders=row_orders.astype(np.uint32),
            order_indices=is_numeric.cumsum() * is_numeric,
            min_split=int(max(min_split, 2 * min_leaf)),
            min_leaf=int(min_leaf),
            max_depth=int(max_depth),
        )
        self.code_count = max(level_counts, default=0) + 1  # one more for unseen levels

    def grow(
        self,
        cp: float,
        train_mask: np.ndarray | None = None,
        validation_mask: np.ndarray | None = None,
    ) -> TreeNodes:
        """Grow a tree that can be pruned at any cost of at least `cp`.

        It is fitted on the rows in `train_mask`, by default all. Its `losses` are those of the
        rows in `validation_mask`, by default the other rows.
        """
        row_count = len(self.data.y)
        max_nodes = 2 * (row_count // self.data.min_leaf) + 2
        if train_mask is None:
            train_mask = np.ones(row_count, bool)
        if validation_mask is None:
            validation_mask = ~train_mask
        workspace = self._allocate_workspace(max_nodes)
        nodes = self._allocate_nodes(max_nodes)
        node_count = grow_tree(self.data, workspace, nodes, train_mask, validation_mask, float(cp))
        return TreeNodes._make(array[:node_count] for array in nodes)

    def _allocate_workspace(self, max_nodes: int) -> TreeWorkspace:
        row_count = len(self.data.y)
        return TreeWorkspace(
            node_rows=np.empty((len(self.data.row_orders), row_count + 1), np.uint32),
            node_starts=np.empty(max_nodes, int),
            partition_buffer=np.empty(row_count, np.uint32),
            residuals=np.empty(row_count),
            goes_right=np.empty(row_count, np.int8),
            level_statistics=np.empty((self.code_count, 4)),
            sorted_levels=np.empty(self.code_count, int),
            level_sides=np.zeros(self.code_count, np.int8),
        )

    def _allocate_nodes(self, max_nodes: int) -> TreeNodes:
        return TreeNodes(
            parent=np.zeros(max_nodes, int),
            child=np.zeros(max_nodes, int),
            depth=np.zeros(max_nodes, int),
            rows=np.zeros(max_nodes, int),
            feature=np.zeros(max_nodes, int),
            value=np.zeros(max_nodes),
            deviance=np.zeros(max_nodes),
            threshold=np.zeros(max_nodes),
            strength=np.zeros(max_nodes),
            losses=np.empty((max_nodes, 2)),
            sides=np.zeros((max_nodes, self.code_count), np.int8),
        )
