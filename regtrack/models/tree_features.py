"""The feature matrix of a tree-based model, in which each factor is one column of level codes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ..data.design.builder import fit_design
from ..data.profiling.numeric import summarize_expressions
from ..data.table.memory import check_memory
from ..data.table.rows import RowSelection
from ..data.table.table import Block
from ..scoring.columns.arrays import get_weights_or_ones
from ..scoring.design import Design
from ..scoring.formula.terms import Formula
from ..scoring.predictors.trees import Trees, build_tree_features
from ..scoring.runtime.scorer import Scorer, UnseenPolicy

# Estimated peak memory per element of the feature matrix: six float64 copies (a judgement).
_BYTES_PER_ELEMENT = 48.0


def fit_tree_design(rows: RowSelection, formula: Formula) -> Design:
    """Fit a design with one term per variable, since a tree finds interactions itself.

    If `formula.imputes`, a numeric variable that has missing values in `rows` passes them
    through to the tree. Missing values of any other variable are imputed.
    """
    design = fit_design(rows, formula.with_terms((label,) for label in formula.variables))
    if not formula.imputes:
        return design
    numeric_exprs = {
        label: variable.expr
        for label, variable in design.variables.items()
        if variable.levels is None
    }
    summaries = summarize_expressions(rows, list(numeric_exprs.values()), design.column_types)
    return design.with_missing_passthrough(
        [label for label, expr in numeric_exprs.items() if summaries[expr][0].missing_count]
    )


def _list_column_labels(design: Design, duplicate_missing: bool) -> list[str]:
    """Return the variable label of each column that `build_tree_features` produces."""
    column_labels: list[str] = []
    for label, variable in design.variables.items():
        column_count = len(variable.column_suffixes) if variable.levels is None else 1
        if duplicate_missing and variable.passes_missing:
            column_count *= 2
        column_labels += [label] * column_count
    return column_labels


@dataclass(frozen=True, kw_only=True)
class TreeFeatures:
    """The in-memory training data of a tree, a forest or a boosted model."""

    design: Design
    x: np.ndarray
    response: np.ndarray
    offset: np.ndarray
    weights: np.ndarray | None
    column_labels: list[str]  # the label of the variable that each column of `x` encodes

    @classmethod
    def from_rows(
        cls, rows: RowSelection, formula: Formula, model_name: str, duplicate_missing: bool = True
    ) -> Self:
        """Encode `rows` as tree features.

        `model_name` is used in error messages. `duplicate_missing` is as in `build_tree_features`.
        """
        rows.check_in_memory(model_name)
        design = fit_tree_design(rows, formula)
        column_labels = _list_column_labels(design, duplicate_missing)
        check_memory(
            _BYTES_PER_ELEMENT * rows.row_count * len(column_labels),
            f"{model_name} on {rows.row_count:,} rows",
        )

        def encode_block(block: Block) -> np.ndarray:
            values = design.evaluate(block.columns, "average")
            response = design.evaluate_numeric(design.response, block.columns)
            x = build_tree_features(design, values, duplicate_missing)
            return np.column_stack([x, response, values.offset, block.weights_or_ones])

        matrix = rows.collect(encode_block, len(column_labels))
        response, offset, weights = matrix[:, -3:].T.copy()
        return cls(
            design=design,
            x=matrix[:, :-3],
            response=response,
            offset=offset,
            weights=weights if rows.table.weights_column else None,
            column_labels=column_labels,
        )

    @cached_property
    def y(self) -> np.ndarray:
        """The least-squares target: the response minus the offset."""
        return self.response - self.offset

    @property
    def weights_or_ones(self) -> np.ndarray:
        """The sample weights, or ones if there are none."""
        return get_weights_or_ones(self.weights, len(self.y))

    @property
    def column_count(self) -> int:
        """The number of columns of `x`."""
        return len(self.column_labels)

    @cached_property
    def level_counts(self) -> list[int]:
        """The number of levels of each column, which is 0 for a numeric column."""
        return [len(self.design.variables[label].levels or ()) for label in self.column_labels]

    def build_importance_table(self, column_gains: np.ndarray) -> pd.DataFrame:
        """Sum the decrease in loss, `column_gains`, by variable, and sort in descending order."""
        gain_by_label = dict.fromkeys(self.column_labels, 0.0)
        for label, gain in zip(self.column_labels, column_gains.tolist(), strict=True):
            gain_by_label[label] += gain
        labels = sorted(gain_by_label, key=gain_by_label.__getitem__, reverse=True)
        gains = np.array([gain_by_label[label] for label in labels])
        table = {"importance": gains, "share": gains / (gains.sum() or 1.0)}
        return pd.DataFrame(table, pd.Index(labels, name="variable"), copy=False)

    def build_scorer(self, trees: Trees, unseen: UnseenPolicy) -> Scorer:
        """Build a scorer that requires only the variables on which `trees` split."""
        # Feature indices from `column_count` upwards refer to the level scores of the factors.
        feature_count = self.column_count + len(trees.factor_features)
        split_features = trees.feature[trees.threshold < np.inf]
        is_split = np.bincount(split_features, minlength=feature_count) > 0
        numeric_columns = np.flatnonzero(is_split[: self.column_count])
        factor_columns = trees.factor_features[is_split[self.column_count :]]
        used_labels = {self.column_labels[index] for index in (*numeric_columns, *factor_columns)}

        column_mask = np.array([label in used_labels for label in self.column_labels], dtype=bool)
        if not column_mask.all():
            trees = _select_tree_columns(trees, column_mask)
        used_terms = (term for term in self.design.terms if term[0][0] in used_labels)
        return Scorer(self.design.with_terms(used_terms), trees, unseen)


def _select_tree_columns(trees: Trees, column_mask: np.ndarray) -> Trees:
    """Renumber the features of `trees` for a matrix that has only the columns in `column_mask`."""
    factor_mask = column_mask[trees.factor_features]
    feature_mask = np.append(column_mask, factor_mask)
    new_indices = np.maximum(np.cumsum(feature_mask) - 1, 0).astype(trees.feature.dtype)
    return replace(
        trees,
        feature=new_indices[trees.feature],
        factor_features=new_indices[trees.factor_features[factor_mask]],
        level_scores=trees.level_scores[:, factor_mask],
    )
