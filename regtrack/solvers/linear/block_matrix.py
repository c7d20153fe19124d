"""A block of rows of a model matrix, with its indicator columns stored as integer codes.

The cross-products of a factor's indicator columns are weighted counts, which take one pass over
its codes regardless of the number of levels.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

# A variance below this fraction of the mean square is rounding error. A judgement: 450 times eps.
_MIN_RELATIVE_VARIANCE = 1e-13


class IndicatorBlock(NamedTuple):
    """Adjacent columns with at most one nonzero value per row."""

    start: int
    column_count: int
    codes: np.ndarray  # each row's nonzero column, or `column_count` if it has none
    values: np.ndarray | None = None  # each row's nonzero value; None means 1

    @property
    def columns(self) -> slice:
        """The indices of these columns in the model matrix."""
        return slice(self.start, self.start + self.column_count)

    def multiply_by_values(self, weights: np.ndarray) -> np.ndarray:
        """Return `weights` times each row's nonzero value."""
        return weights if self.values is None else weights * self.values

    def compute_gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        """Return the weighted sum of squares of each column."""
        weighted_squares = self.multiply_by_values(self.multiply_by_values(weights))
        return np.bincount(self.codes, weighted_squares, self.column_count + 1)[:-1]


@dataclass(frozen=True)
class BlockMatrix:
    """A matrix X of dense columns and indicator blocks."""

    column_count: int
    dense_indices: np.ndarray  # the indices of the dense columns, ascending
    dense: np.ndarray  # rows x dense columns, column-major
    indicators: tuple[IndicatorBlock, ...] = ()

    @cached_property
    def _sparse(self) -> csr_array:
        """X without its dense columns' values. Every row stores one entry per indicator block."""
        row_count = len(self.dense)
        block_count = len(self.indicators)
        values = np.empty((row_count, block_count))
        columns = np.empty((row_count, block_count), dtype=np.int32)
        for index, indicator in enumerate(self.indicators):
            codes = indicator.codes
            values[:, index] = indicator.multiply_by_values(codes < indicator.column_count)
            columns[:, index] = indicator.start + np.minimum(codes, indicator.column_count - 1)
        indptr = np.arange(row_count + 1, dtype=np.int32) * np.int32(block_count)
        return csr_array((values.ravel(), columns.ravel(), indptr), (row_count, self.column_count))

    @cached_property
    def _sparse_transposed(self) -> csr_array:
        return self._sparse.T

    def multiply(self, beta: np.ndarray) -> np.ndarray:
        """Return X β, for a coefficient vector or a matrix with one such vector per column."""
        product = self.dense @ beta[self.dense_indices]
        if self.indicators:
            product += self._sparse @ beta
        return product

    def compute_column_sums(self, weights: np.ndarray) -> np.ndarray:
        """Return the weighted column sums, X'w."""
        sums = self._sparse_transposed @ weights if self.indicators else np.empty(self.column_count)
        sums[self.dense_indices] = weights @ self.dense
        return sums

    def compute_gram_diagonal(self, weights: np.ndarray) -> np.ndarray:
        """Return the diagonal of X'WX."""
        diagonal = np.empty(self.column_count)
        diagonal[self.dense_indices] = weights @ self.dense**2
        for indicator in self.indicators:
            diagonal[indicator.columns] = indicator.compute_gram_diagonal(weights)
        return diagonal

    def compute_gram(self, weights: np.ndarray, column_count: int | None = None) -> np.ndarray:
        """Return X'WX, or its first `column_count` columns.

        The omitted columns must be complete indicator blocks.
        """
        if column_count is None:
            column_count = self.column_count
        gram = np.zeros((self.column_count, column_count))
        dense_indices = self.dense_indices
        if self.indicators:
            weighted = np.multiply(self.dense, weights[:, None], order="C")
            cross_products = self._sparse_transposed @ weighted
            gram[:, dense_indices] = cross_products
            gram[dense_indices] = cross_products[:column_count].T
            gram[np.ix_(dense_indices, dense_indices)] = self.dense.T @ weighted
        else:  # BLAS does half the work for the product of a matrix with itself
            scaled = self.dense if (weights == 1).all() else self.dense * np.sqrt(weights)[:, None]
            gram[:] = scaled.T @ scaled
        for indicator in self.indicators:
            if indicator.start < column_count:
                diagonal = indicator.compute_gram_diagonal(weights)
                np.fill_diagonal(gram[indicator.columns, indicator.columns], diagonal)
        for first, second in itertools.combinations(self.indicators, 2):
            shape = (second.column_count + 1, first.column_count + 1)
            pair_codes = second.codes * shape[1] + first.codes
            pair_weights = first.multiply_by_values(second.multiply_by_values(weights))
            counts = np.bincount(pair_codes, pair_weights, shape[0] * shape[1])
            contingency_table = counts.reshape(shape)[:-1, :-1]
            gram[second.columns, first.columns] = contingency_table
            if second.start < column_count:
                gram[first.columns, second.columns] = contingency_table.T
        return gram

    def compute_sparse_gram(self, weights: np.ndarray) -> csr_array:
        """Return X'WX as a sparse matrix, for factors with so many levels that it is mostly 0."""
        dense_count = len(self.dense_indices)
        selector = csr_array(
            (np.ones(dense_count), self.dense_indices, np.arange(dense_count + 1)),
            (dense_count, self.column_count),
        )
        weighted = self.dense * weights[:, None]
        half = selector.T @ csr_array(self.dense.T @ weighted / 2)
        if not self.indicators:
            return csr_array(2 * half @ selector)
        half = (half + csr_array(self._sparse_transposed @ weighted)) @ selector
        indicator_gram = self._sparse_transposed @ self._sparse.multiply(weights[:, None])
        return csr_array(half + half.T + indicator_gram)

    def select_columns(self, column_mask: np.ndarray) -> BlockMatrix:
        """Return the matrix of the columns where `column_mask` is true."""
        if column_mask.all():
            return self
        new_indices = np.cumsum(column_mask) - column_mask
        indicators = []
        for indicator in self.indicators:
            is_selected = column_mask[indicator.columns]
            selected_count = int(is_selected.sum())
            if not selected_count:
                continue
            codes = indicator.codes
            if not is_selected.all():
                new_codes = np.where(is_selected, np.cumsum(is_selected) - 1, selected_count)
                codes = np.append(new_codes, selected_count)[codes]
            start = int(new_indices[indicator.start])
            indicators.append(IndicatorBlock(start, selected_count, codes, indicator.values))
        dense_mask = column_mask[self.dense_indices]
        return BlockMatrix(
            column_count=int(column_mask.sum()),
            dense_indices=new_indices[self.dense_indices[dense_mask]],
            dense=self.dense.T[dense_mask].T,
            indicators=tuple(indicators),
        )

    def take(self, rows: slice) -> BlockMatrix:
        """Return the matrix of the selected `rows`."""
        indicators = []
        for indicator in self.indicators:
            values = None if indicator.values is None else indicator.values[rows]
            indicators.append(indicator._replace(codes=indicator.codes[rows], values=values))
        return BlockMatrix(
            self.column_count, self.dense_indices, self.dense[rows], tuple(indicators)
        )

    def to_dense(self) -> np.ndarray:
        """Return X as a dense array."""
        matrix = self._sparse.toarray() if self.indicators else np.empty(self.dense.shape)
        matrix[:, self.dense_indices] = self.dense
        return matrix


def compute_standard_deviations(
    weight_sum: float, sums: np.ndarray, sums_of_squares: np.ndarray
) -> np.ndarray:
    """Return standard deviations with divisor n, or 0 where the variation is rounding error."""
    variances = (sums_of_squares - sums**2 / weight_sum) / weight_sum
    is_nonconstant = variances > _MIN_RELATIVE_VARIANCE * sums_of_squares / weight_sum
    return np.sqrt(np.where(is_nonconstant, variances, 0))
