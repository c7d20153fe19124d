"""Identification of the factor levels and columns that separate a GLM's response."""

import numpy as np
import pandas as pd

from ...data.design.blocks import EncodedData
from ...scoring.design import Design
from ...solvers.glm.blocks import EncodedBlock
from ...solvers.glm.newton import DIVERGENCE_STEP_SIZE
from .scorer import INTERCEPT

_DIRECTION = 0  # a column key of the row patterns, which no factor's label can equal
# A column diverges if its standardised step exceeds this fraction of the largest. A judgement.
_MIN_RELATIVE_STEP = 1e-3


def find_separated(
    encoded: EncodedData, step: np.ndarray, column_sds: np.ndarray
) -> tuple[str, ...]:
    """Return the names of the levels, cells and columns that have no finite estimate.

    `step` is the direction in which the coefficients diverge, and `column_sds` are the columns'
    standard deviations. The coefficients alone cannot name a level: if the reference level is
    separated, those of all the other levels diverge. So the levels are found from the rows whose
    linear predictor diverges. Names are in the style of R's columns, such as `areatown:sexF`.
    """
    if not step.any():
        return ()
    design = encoded.design
    patterns = _collect_patterns(encoded, step)
    diverging_columns = _find_diverging_columns(design, step, column_sds)
    terms = [tuple(label for label, _ in term) for term in design.terms]
    diverging_terms = [
        term
        for term, columns in zip(terms, design.term_ranges, strict=True)
        if not set(design.column_names[columns.start : columns.stop]).isdisjoint(diverging_columns)
    ]
    factors = set(patterns.columns)
    groupings = [term for term in terms if factors.issuperset(term)]
    numeric_terms = [term for term in diverging_terms if term not in groupings]
    if not numeric_terms:  # additive factors can separate cells without separating any level
        groupings.append(tuple(dict.fromkeys(label for term in diverging_terms for label in term)))

    names: list[str] = []
    is_unexplained = patterns[_DIRECTION] != 0
    for term in filter(None, groupings):
        direction = patterns.groupby(list(term))[_DIRECTION].transform("mean")
        is_separated = direction.abs() == 1
        names += _format_cell_names(design, term, patterns[is_separated & is_unexplained])
        is_unexplained &= ~is_separated
    if is_unexplained.any():
        for term in numeric_terms:
            if not any(set(term) < set(other) for other in numeric_terms):
                names += _format_cell_names(design, term, patterns[is_unexplained])
    return tuple(names) or diverging_columns


def _find_diverging_columns(
    design: Design, step: np.ndarray, column_sds: np.ndarray
) -> tuple[str, ...]:
    """Return the columns whose coefficients a nonzero `step` changes, or else the intercept."""
    step_sizes = np.abs(step) * column_sds
    indices = np.flatnonzero(step_sizes > _MIN_RELATIVE_STEP * step_sizes.max())
    return tuple(design.column_names[index - 1] for index in indices) or (INTERCEPT,)


def _collect_patterns(encoded: EncodedData, step: np.ndarray) -> pd.DataFrame:
    """Return the distinct combinations of the factors' codes and the direction of divergence."""
    design = encoded.design
    factors = [label for label, variable in design.variables.items() if variable.levels]

    def collect_block(block: EncodedBlock) -> pd.DataFrame:
        values = design.evaluate(block.source_block.columns, "average").by_label
        change = block.x.multiply(step)
        direction = np.sign(change) * (np.abs(change) > DIVERGENCE_STEP_SIZE)
        codes = {label: values[label] for label in factors}
        patterns = pd.DataFrame(codes, pd.RangeIndex(len(direction)))
        patterns[_DIRECTION] = direction
        return patterns.drop_duplicates()

    return pd.concat(encoded.blocks.map_blocks(collect_block), ignore_index=True)


def _format_cell_names(design: Design, term: tuple[str, ...], patterns: pd.DataFrame) -> list[str]:
    """Return `term`'s name at each combination of its factors' levels in `patterns`."""
    factors = [label for label in term if label in patterns]
    if not factors:
        return [":".join(term)]
    names = []
    for codes in np.unique(patterns[factors].to_numpy(), axis=0):
        # The code after the last level is that of a missing value imputed as the average level.
        levels = {
            label: (*design.variables[label].column_suffixes, "NA")[code]
            for label, code in zip(factors, codes, strict=True)
        }
        names.append(":".join(label + levels.get(label, "") for label in term))
    return names
