"""Iterative refinement of least-squares coefficients, where it is needed or costs little."""

import numpy as np

from ...data.design.builder import build_model_matrix
from ...data.table.rows import RowSelection
from ...data.table.table import Block
from ...scoring.design import Design
from ...solvers.linear.refinement import compute_gradient_terms, sum_gradient_terms

# Up to this VIF, solving through the Gram matrix loses at most about three significant digits.
_MAX_UNREFINED_VIF = 1e3
# An in-memory model matrix with at most this many elements is always refined, because the extra
# pass is cheap. A judgement.
_MAX_ALWAYS_REFINED_ELEMENTS = 100_000


def refine_coefficients(
    design: Design,
    rows: RowSelection,
    beta: np.ndarray,
    inverse_factor: np.ndarray,
    column_norms: np.ndarray,
) -> np.ndarray:
    """Return `beta` after one refinement step, which a large, well-conditioned fit skips.

    `inverse_factor` is W, with W W' the inverse of the weighted X'X. `column_norms` are the
    weighted norms of the design's columns, about their means if it has an intercept.
    """
    root_vifs = np.linalg.norm(inverse_factor[1:], axis=1) * column_norms
    max_vif = np.max(root_vifs, initial=0.0) ** 2
    is_small = (
        rows.table.source.is_in_memory
        and rows.row_count * design.column_count <= _MAX_ALWAYS_REFINED_ELEMENTS
    )
    if max_vif <= _MAX_UNREFINED_VIF and not is_small:
        return beta

    def compute_block_terms(block: Block) -> np.ndarray:
        matrix = build_model_matrix(design, block.columns)
        x = np.column_stack([np.ones(len(matrix)), matrix[:, :-1]])
        return compute_gradient_terms(x, matrix[:, -1], block.weights_or_ones, beta)

    terms = rows.select_columns(design.column_types).map(compute_block_terms, design.column_count)
    return beta + inverse_factor @ (sum_gradient_terms(terms) @ inverse_factor)
