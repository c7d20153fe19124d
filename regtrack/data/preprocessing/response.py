"""Validation of the response against the support of its family."""

import numpy as np

from ...errors import DataError
from ...scoring.columns.arrays import as_numbers
from ...scoring.formula.evaluation import evaluate, evaluate_as_numbers
from ...scoring.formula.parser import Expr, deparse, get_column_names, quote
from ...scoring.formula.terms import Formula
from ...solvers.families import Family
from ..design.transform_state import fit_transforms
from ..table.rows import RowSelection
from ..table.table import Block


def check_response_support(rows: RowSelection, formula: Formula, family: Family) -> None:
    """Raise DataError if a finite response in `rows` is outside the support of `family`."""
    column_types = rows.table.source.get_column_types(get_column_names(formula.response))
    response = fit_transforms(formula.response, rows, column_types)
    if family.name == "binomial":
        _check_not_factor(response, rows, column_types)

    def check_block(block: Block) -> None:
        y = evaluate_as_numbers(response, block.columns.make_reader(column_types))
        invalid_indices = np.flatnonzero(~family.is_valid_response(y) & np.isfinite(y))
        if invalid_indices.size:
            index = invalid_indices[0]
            raise DataError(
                f"{deparse(response)} is {y[index]:g} in row {block.columns.index[index]}, outside "
                f"the {family.name} family's range: it must be {family.support_description}."
                + _get_support_hint(family, response, y[index])
            )

    rows.map(check_block)


def _check_not_factor(response: Expr, rows: RowSelection, column_types: dict[str, str]) -> None:
    """Raise DataError if a binomial `response` is a factor, whose success level is unknown."""
    if as_numbers(evaluate(response, rows.table.source.empty.make_reader(column_types))) is None:
        column = quote(get_column_names(response)[0])
        raise DataError(
            f"The response {deparse(response)} is a factor, and family='binomial' needs 0 and 1, "
            f"or TRUE and FALSE. Write {column} if it holds those, or name the success, as in "
            f"I({column} == value)."
        )


def _get_support_hint(family: Family, response: Expr, value: float) -> str:
    """Return the hint, or "", for a `response` whose `value` is outside the family's support."""
    if family.name == "gamma" and value == 0:
        return " For amounts with zeros, use family='tweedie'."
    if family.name != "binomial":
        return ""
    if value > 1 and value.is_integer():
        return (
            " For counts, give the proportion of successes, with the trials as weights. For class "
            f"codes, name the success, as in I({deparse(response)} == {value:g})."
        )
    return " Divide a percentage by 100." if 1 < value <= 100 else ""
