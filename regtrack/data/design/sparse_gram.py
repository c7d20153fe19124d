"""Sparse Gram matrices, by split, of a design that consists mostly of indicator columns."""

from dataclasses import replace

import numpy as np

from ...scoring.design import Design
from ...solvers.elastic_net.sparse import SparseGram
from ...solvers.glm.blocks import EncodedBlock
from ..table.rows import RowSelection
from .blocks import encode_rows, get_first_rows, get_indicator_ranges

# Indicator columns from which the sparse solver replaces the dense one; an empirical choice.
_MIN_INDICATOR_COLUMNS = 200


def should_use_sparse_gram(design: Design) -> bool:
    """Return whether an elastic net should use a sparse Gram matrix instead of a Gram factor."""
    indicator_count = sum(map(len, get_indicator_ranges(design)))
    return indicator_count >= max(_MIN_INDICATOR_COLUMNS, design.column_count / 2)


def compute_sparse_grams_by_split(design: Design, rows: RowSelection) -> dict[int, SparseGram]:
    """Return the weighted Gram matrix of the centered `[1 X y]` in each non-empty split."""
    encoded = encode_rows(design, rows, single_pass=True)
    first_rows = get_first_rows(rows)
    response_center = 0.0
    if design.intercept and first_rows.row_count:
        response_center = design.evaluate_numeric(design.response, first_rows).mean()
    center = np.append(encoded.center, response_center)

    def compute_block_grams(block: EncodedBlock) -> list[tuple[int, SparseGram]]:
        augmented = replace(
            block.x,
            column_count=block.x.column_count + 1,
            dense_indices=np.append(block.x.dense_indices, block.x.column_count),
            dense=np.column_stack([block.x.dense, block.y - block.offset - response_center]),
        )
        grams = []
        for split_id, split_rows in block.source_block.iter_splits():
            products = augmented.take(split_rows).compute_sparse_gram(block.weights[split_rows])
            grams.append((split_id, SparseGram(len(block.y[split_rows]), products, center)))
        return grams

    grams_by_split: dict[int, list[SparseGram]] = {split_id: [] for split_id in rows.split_ids}
    for block_grams in encoded.blocks.map_blocks(compute_block_grams):
        for split_id, gram in block_grams:
            grams_by_split[split_id].append(gram)
    return {
        split_id: SparseGram.merge(grams) for split_id, grams in grams_by_split.items() if grams
    }
