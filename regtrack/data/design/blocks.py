"""Encoding rows as the blocks of a design matrix, over which the iterative solvers pass."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...scoring.columns.arrays import Columns
from ...scoring.design import CodedTerm, Design, Variable, VariableValues
from ...scoring.formula.smooth_terms import is_gam_term
from ...solvers.glm.blocks import BlockedDesignMatrix, EncodedBlock, sum_tuples
from ...solvers.linear.block_matrix import BlockMatrix, IndicatorBlock
from ..table.memory import check_memory
from ..table.rows import RowSelection
from ..table.table import Block

_MIN_INDICATOR_COLUMNS = 6  # a narrower term is faster as dense columns; an empirical choice
_MAX_CENTERING_ROWS = 1000  # rows whose means are accurate enough for centering; a judgement


@dataclass(frozen=True, kw_only=True)
class EncodedData:
    """The matrix `[1 X]` in blocks, with `center` subtracted to limit rounding error."""

    design: Design
    blocks: BlockedDesignMatrix
    center: np.ndarray

    @property
    def column_mask(self) -> np.ndarray:
        """Whether each column is in the model. The first is in it only with an intercept."""
        return np.append(self.design.intercept, np.ones(self.design.column_count, dtype=bool))

    def uncenter(self, coefficients: np.ndarray) -> np.ndarray:
        """Convert `coefficients`, or a factor of their covariance, to the uncentered columns."""
        coefficients = coefficients.copy()
        coefficients[0] -= self.center @ coefficients
        return coefficients


def encode_rows(
    design: Design, rows: RowSelection, centered: bool = True, single_pass: bool = False
) -> EncodedData:
    """Encode `rows` by `design`. With `single_pass`, or on a cluster, blocks are not retained."""
    center = np.zeros(design.column_count + 1)
    if design.intercept and centered:
        center = _estimate_center(design, rows)
    # An indicator term is stored as a single column of codes.
    stored_column_count = 1 + sum(
        1 if _is_indicator_term(design, term, column_range) else len(column_range)
        for term, column_range in zip(design.terms, design.term_ranges, strict=True)
    )
    encode_block = partial(_encode_block, design, center)
    blocks: BlockedDesignMatrix
    if single_pass or not rows.table.source.is_in_memory:
        blocks = _StreamedDesignMatrix(rows, encode_block, stored_column_count)
    else:
        check_memory(
            8.0 * rows.row_count * (2 * stored_column_count + 5),
            f"A model of {design.column_count:,} columns on {rows.row_count:,} rows",
        )
        blocks = BlockedDesignMatrix(rows.map(encode_block, stored_column_count))
    return EncodedData(design=design, blocks=blocks, center=center)


def get_first_rows(rows: RowSelection) -> Columns:
    """Return the first of `rows` that are in the source's head, without querying a cluster."""
    source = rows.table.source
    head = source.partitions[0] if source.is_in_memory else Columns(source.head)
    return head.take(rows.positions[rows.positions < len(source.head)][:_MAX_CENTERING_ROWS])


def get_indicator_ranges(design: Design) -> list[range]:
    """Return the column range of each term that has at most one nonzero value in a row."""
    return [
        column_range
        for term, column_range in zip(design.terms, design.term_ranges, strict=True)
        if len(column_range) > 1 and _is_indicator_term(design, term, column_range)
    ]


def _estimate_center(design: Design, rows: RowSelection) -> np.ndarray:
    """Return the means of the numeric parametric columns in the first rows, and 0 for others."""
    center = np.zeros(design.column_count + 1)
    first_rows = get_first_rows(rows)
    numeric_terms = {
        term: column_range
        for term, column_range in zip(design.terms, design.term_ranges, strict=True)
        if all(
            variable.levels is None and not is_gam_term(variable.expr)
            for variable in _get_term_variables(design, term)
        )
    }
    if numeric_terms and first_rows.row_count:
        numeric_design = design.with_terms(numeric_terms)
        matrix = numeric_design.build_matrix(numeric_design.evaluate(first_rows, "average"))
        indices = [1 + index for column_range in numeric_terms.values() for index in column_range]
        center[indices] = matrix.mean(axis=0)
    return center


def _get_term_variables(design: Design, term: CodedTerm) -> list[Variable]:
    return [design.variables[label] for label, _ in term]


def _is_indicator_term(design: Design, term: CodedTerm, column_range: range) -> bool:
    """Return whether `term` is stored as level codes instead of dense columns."""
    variables = _get_term_variables(design, term)
    if any(variable.expr.op == "group" for variable in variables):
        return True
    are_numerics_scalar = all(
        len(variable.column_suffixes) == 1 for variable in variables if variable.levels is None
    )
    return are_numerics_scalar and len(column_range) >= _MIN_INDICATOR_COLUMNS


def _encode_block(design: Design, center: np.ndarray, block: Block) -> EncodedBlock:
    values = design.evaluate(block.columns, "average")
    y = design.evaluate_numeric(design.response, block.columns)
    x = _build_block_matrix(design, values, center)
    return EncodedBlock(y, block.weights_or_ones, values.offset, x, block)


def select_splits(matrix: BlockedDesignMatrix, split_ids: Collection[int]) -> BlockedDesignMatrix:
    """Return the rows of an in-memory `matrix` in `split_ids`, without copying dense columns."""
    selected_blocks = []
    for block in matrix.blocks:
        is_selected = np.isin(block.source_block.split_ids, list(split_ids))
        run_boundaries = np.flatnonzero(np.diff(is_selected, prepend=False, append=False))
        for start, stop in run_boundaries.reshape(-1, 2):
            rows = slice(start, stop)
            selected_blocks.append(
                EncodedBlock(
                    block.y[rows],
                    block.weights[rows],
                    block.offset[rows],
                    block.x.take(rows),
                    block.source_block.take(rows),
                )
            )
    return BlockedDesignMatrix(selected_blocks)


def collect_by_row(
    matrix: BlockedDesignMatrix, function: Callable[[EncodedBlock], Sequence[np.ndarray]]
) -> np.ndarray:
    """Return one column for each array that `function` returns, with rows in the table's order."""
    positions, *columns = matrix.concatenate_blocks(
        lambda block: (block.source_block.positions, *function(block))
    )
    return np.column_stack(columns)[np.argsort(positions, kind="stable")]


def _build_block_matrix(design: Design, values: VariableValues, center: np.ndarray) -> BlockMatrix:
    """Return `[1 X] - center`, with indicator terms stored as level codes."""
    row_count = len(values.offset)
    indicators = []
    dense_blocks = [np.ones((1, row_count))]
    dense_indices = [0]
    for term, column_range in zip(design.terms, design.term_ranges, strict=True):
        indicator = None
        if _is_indicator_term(design, term, column_range):
            indicator = _build_indicator_block(design, term, column_range, values)
        if indicator is not None:
            indicators.append(indicator)
        else:
            dense_blocks.append(design.build_term_block(term, values))
            dense_indices += range(column_range.start + 1, column_range.stop + 1)
    dense = np.concatenate(dense_blocks, out=np.empty((len(dense_indices), row_count))).T
    if center.any():
        dense -= center[dense_indices]
    return BlockMatrix(design.column_count + 1, np.array(dense_indices), dense, tuple(indicators))


def _build_indicator_block(
    design: Design, term: CodedTerm, column_range: range, values: VariableValues
) -> IndicatorBlock | None:
    """Return `term` as level codes.

    Return None if a row has the average level, which is nonzero in several columns.
    """
    row_count = len(values.offset)
    codes = np.zeros(row_count, dtype=np.intp)
    is_zero_row = np.zeros(row_count, dtype=bool)
    scale = None
    stride = 1
    for label, dropped_level_count in term:
        variable = design.variables[label]
        column = values.by_label[label]
        if variable.levels is None:
            scale = column.reshape(row_count) * (1.0 if scale is None else scale)
            continue
        is_average_level = column == len(variable.levels)
        if any(variable.level_fractions) and is_average_level.any():
            return None
        is_zero_row |= is_average_level | (column < dropped_level_count)
        codes += (column.astype(np.intp) - dropped_level_count) * stride
        stride *= len(variable.levels) - dropped_level_count
    codes[is_zero_row] = len(column_range)
    return IndicatorBlock(column_range.start + 1, len(column_range), codes, scale)


class _StreamedDesignMatrix(BlockedDesignMatrix):
    """A design matrix whose blocks are encoded again in each pass.

    The closures in its methods must not capture `self`, as they may be sent to a cluster.
    """

    def __init__(
        self, rows: RowSelection, encode_block: Callable[[Block], EncodedBlock], column_count: int
    ) -> None:
        self._rows = rows
        self._encode_block = encode_block
        self._stored_column_count = column_count

    def map_blocks[T](self, function: Callable[[EncodedBlock], T]) -> list[T]:
        encode_block = self._encode_block
        return self._rows.map(
            lambda block: function(encode_block(block)), self._stored_column_count
        )

    def sum_blocks(self, function: Callable[[EncodedBlock], tuple[Any, ...]]) -> tuple[Any, ...]:
        encode_block = self._encode_block
        partition_sums = self._rows.table.map(
            lambda block: function(encode_block(block)),
            self._rows.split_ids,
            self._stored_column_count,
            merge=sum_tuples,
        )
        return sum_tuples(partition_sums)[0]

    def transform_blocks(
        self, transform: Callable[[EncodedBlock], EncodedBlock]
    ) -> BlockedDesignMatrix:
        encode_block = self._encode_block
        return _StreamedDesignMatrix(
            self._rows, lambda block: transform(encode_block(block)), self._stored_column_count
        )
