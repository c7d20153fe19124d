"""Estimability: which new rows a rank-deficient fit can predict.

In training, some columns were exact linear combinations of others. The prediction for a row that
violates one of those dependencies depends on which aliased column was dropped.
"""

import numpy as np

from ..columns.arrays import Columns, is_missing
from ..design import Design
from ..formula.parser import get_column_names
from ..serialization import stored_field, stored_record
from .linear import iter_matrix_blocks

# The rounding error allowed in an equation, relative to the sum of its terms' magnitudes.
# A judgement: a few thousand times machine epsilon.
_RELATIVE_TOLERANCE = 1e-12


@stored_record("aliasing")
class Aliasing:
    """The linear dependencies among a model's training columns.

    Attributes
    ----------
    design : Design
        The terms that are in a dependency, or that had only one level.
    equations : numpy.ndarray
        One column per dependency: `[1 x] @ equations` was 0 in training.
    slack : numpy.ndarray
        Each equation's absolute tolerance, in addition to rounding error.
    """

    design: Design = stored_field("design")
    equations: np.ndarray = stored_field("equations")
    tolerances: np.ndarray = stored_field("slack")

    def find_inestimable_rows(self, columns: Columns) -> np.ndarray:
        """Return a mask of the rows that violate an equation whose columns are all present."""
        design, equations = self._restrict_to_columns(set(columns.frame.columns))
        if not design.terms:
            return np.zeros(columns.row_count, dtype=bool)
        values = design.evaluate(columns, "average")
        violation_masks = []
        for block in iter_matrix_blocks(design, values):
            magnitudes = np.abs(block) @ np.abs(equations[1:]) + np.abs(equations[0])
            residuals = np.abs(block @ equations[1:] + equations[0])
            is_violated = residuals > self.tolerances + _RELATIVE_TOLERANCE * magnitudes
            violation_masks.append(is_violated.any(axis=1))
        # An imputed value is already an approximation, and need not satisfy the equations.
        missing_masks = [
            is_missing(columns.get(name, design.column_types[name])) for name in design.inputs
        ]
        return (np.concatenate(violation_masks) | values.is_unseen) & ~np.any(missing_masks, axis=0)

    def _restrict_to_columns(self, column_names: set[str]) -> tuple[Design, np.ndarray]:
        """Return the terms that read only `column_names`, with other terms' equations zeroed."""
        design = self.design
        terms = []
        retained_indices = [0]  # the intercept
        is_checkable = np.ones(len(self.tolerances), dtype=bool)
        for term, column_range in zip(design.terms, design.term_ranges, strict=True):
            term_indices = [column + 1 for column in column_range]
            term_inputs = get_column_names(*(design.variables[label].expr for label, _ in term))
            if column_names.issuperset(term_inputs):
                terms.append(term)
                retained_indices += term_indices
            else:
                is_checkable &= ~self.equations[term_indices].any(axis=0)
        return design.with_terms(terms), self.equations[retained_indices] * is_checkable
