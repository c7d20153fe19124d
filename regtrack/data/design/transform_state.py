"""Fitting a formula's stateful transforms, such as `scale` and `poly`, on the training rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np

from ...errors import DataError
from ...scoring.columns.arrays import Levels
from ...scoring.formula.calls import bind_call, is_stateful
from ...scoring.formula.evaluation import evaluate, evaluate_as_numbers
from ...scoring.formula.parser import Expr, deparse, get_column_names
from ..table.rows import RowSelection
from ..table.table import TEST, Block


def fit_transforms(expr: Expr, rows: RowSelection, column_types: dict[str, str]) -> Expr:
    """Return `expr` with the state of each of its stateful calls fitted on `rows`."""
    if not expr.args or not is_stateful(expr):
        return expr
    return rows.table.cache.get_or_compute(
        (fit_transforms, expr, rows.split_ids, rows.is_full_fit),
        lambda: _fit_expression(expr, rows, column_types),
    )


def _fit_expression(expr: Expr, rows: RowSelection, column_types: dict[str, str]) -> Expr:
    """Fit the arguments of `expr`, and then `expr` itself if it is a stateful call."""
    fitted_arguments = tuple(
        fit_transforms(argument, rows, column_types) if get_column_names(argument) else argument
        for argument in expr.args
    )
    expr = expr._replace(args=fitted_arguments)
    if expr.op != "call" or not bind_call(expr)[0].is_stateful:
        return expr
    transform, operands = bind_call(expr)
    if not all(map(get_column_names, operands)):
        raise DataError(f"{deparse(expr)} uses no column.")
    if not transform.fits_on_complete_rows:
        rows = rows.with_dropped_rows()
    arguments = [TransformArgument(operand, rows, column_types) for operand in operands]
    return expr._replace(state=transform.fit(deparse(expr), *arguments).get_state())


@dataclass(frozen=True)
class TransformArgument:
    """A transform's data argument on the training rows, as `Transform.fit` receives it."""

    expr: Expr
    rows: RowSelection
    column_types: dict[str, str]

    def _map_finite_values(self, function: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        # The closure must not capture `self`, or the rows would be sent to the cluster.
        expr = self.expr
        column_types = self.column_types

        def map_block(block: Block) -> np.ndarray:
            values = evaluate_as_numbers(expr, block.columns.make_reader(column_types))
            return function(values[np.isfinite(values)])

        return self.rows.select_columns(get_column_names(expr)).map(map_block)

    def compute_sum(self, function: Callable[[np.ndarray], np.ndarray]) -> float:
        """Return the sum of `function` over the finite values."""
        return float(sum(self._map_finite_values(lambda values: function(values).sum())))

    def get_sorted_values(self) -> np.ndarray:
        """Return the finite values, sorted."""
        values = np.concatenate(self._map_finite_values(np.asarray))
        if not values.size:
            raise DataError(f"{deparse(self.expr)} has no values in the training rows.")
        values.sort()
        return values

    def get_levels(self) -> Levels | None:
        """Return a zero-row factor with all the levels, or None if the argument is numeric.

        Levels of the test rows are included: a level's position belongs to the column's
        definition, and is not estimated.
        """
        expr = self.expr
        column_types = self.column_types
        table = self.rows.table
        if not isinstance(evaluate(expr, table.source.empty.make_reader(column_types)), Levels):
            return None
        training_ids = RowSelection.from_training_splits(table).split_ids
        factors = RowSelection(table, (*training_ids, TEST)).map(
            lambda block: evaluate(expr, block.columns.make_reader(column_types))[:0]
        )
        names = list(dict.fromkeys(name for factor in factors for name in factor.names))
        if factors[0].order in ("text", "number"):
            names.sort(key=Decimal if factors[0].order == "number" else str)
        return replace(factors[0], names=tuple(names))
