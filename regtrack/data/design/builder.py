"""Fitting a design on training rows, and reducing rows to its Gram factor.

Per-split statistics are cached on the table, so all folds and all linear models share one pass.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from ...errors import DataError
from ...scoring.columns.arrays import (
    DATE,
    FACTOR,
    LOGICAL,
    MAX_EXACT_INTEGER,
    NUMBER,
    Columns,
    Levels,
)
from ...scoring.columns.levels import MISSING_LEVEL
from ...scoring.design import Design, Variable, encode_terms
from ...scoring.formula.calls import bind_call
from ...scoring.formula.evaluation import evaluate
from ...scoring.formula.parser import Expr, deparse, get_column_names
from ...scoring.formula.smooth_terms import is_gam_term
from ...scoring.formula.terms import Formula, check_column_count
from ...solvers.linear.gram_factor import GramFactor
from ..profiling.levels import LevelCounts, count_levels
from ..profiling.numeric import summarize_expressions
from ..profiling.validation import find_columns_in_factor_calls, profile_columns
from ..table.memory import check_memory
from ..table.rows import RowSelection
from ..table.source import DataSource
from ..table.table import Block
from .transform_state import fit_transforms

type _SplitFactors = list[tuple[int, GramFactor]]  # each Gram factor with its split id


def fit_design(rows: RowSelection, formula: Formula) -> Design:
    """Fit the transforms, factor levels and imputed values of `formula` on `rows`."""
    source = rows.table.source
    column_types = infer_column_types(source, formula)
    exprs = {
        label: fit_transforms(expr, rows, column_types) for label, expr in formula.variables.items()
    }
    factors = [expr for expr in exprs.values() if is_factor(expr, source, column_types)]
    level_counts = count_levels(rows, factors, column_types)
    fill_values = {}
    if formula.imputes:
        numeric_exprs = [expr for expr in exprs.values() if expr not in level_counts]
        fill_values = _compute_fill_values(rows, numeric_exprs, column_types)
    variables = {}
    for label, expr in exprs.items():
        if expr in level_counts:
            variables[label] = _build_factor_variable(
                label, expr, level_counts[expr], formula, column_types, rows.is_full_fit
            )
        else:
            variables[label] = Variable(expr, fill_values=fill_values.get(expr))
    design = Design(
        fit_transforms(formula.response, rows, column_types),
        column_types,
        variables,
        encode_terms(formula.terms, variables, formula.intercept),
        formula.intercept,
        tuple(fit_transforms(offset, rows, column_types) for offset in formula.offsets),
    )
    check_column_count(design.column_count, "columns")
    return design


def _compute_fill_values(
    rows: RowSelection, exprs: Sequence[Expr], column_types: dict[str, str]
) -> dict[Expr, tuple[float, ...]]:
    """Return the value that is imputed in each column of the numeric `exprs`."""
    parametric_exprs = [expr for expr in exprs if not is_gam_term(expr)]
    fill_values = {
        expr: tuple(summary.mean for summary in summaries)
        for expr, summaries in summarize_expressions(rows, parametric_exprs, column_types).items()
    }
    for expr in filter(is_gam_term, exprs):
        # A missing value gets the mean of the smooth's values at its knots.
        basis_size = len(bind_call(expr)[0].get_column_suffixes())
        fill_values[expr] = (1 / basis_size,) * basis_size
    return fill_values


def infer_column_types(source: DataSource, formula: Formula) -> dict[str, str]:
    """Return the type as which `formula` reads each of its columns."""
    column_types = source.get_column_types(get_column_names(formula.response) + formula.inputs)
    long_code_columns = _find_long_code_columns(source, formula, column_types)
    return column_types | dict.fromkeys(long_code_columns, FACTOR)


def _find_long_code_columns(
    source: DataSource, formula: Formula, column_types: dict[str, str]
) -> list[str]:
    """Return the integer columns inside `factor()` whose values float64 would merge."""
    names = []
    for name in find_columns_in_factor_calls(formula.variables.values()):
        if column_types[name] == NUMBER and source.head[name].dtype.kind in "iuO":
            magnitudes = source.head[name].dropna().astype(float).abs()
            if (magnitudes >= MAX_EXACT_INTEGER).any():
                names.append(name)
    return names


def is_factor(expr: Expr, source: DataSource, column_types: dict[str, str]) -> bool:
    """Return whether `expr` evaluates to a factor or a logical."""
    if expr.op == "name":
        return column_types[expr.value] in (FACTOR, LOGICAL)
    return isinstance(evaluate(expr, source.empty.make_reader(column_types)), Levels)


def _build_factor_variable(
    label: str,
    expr: Expr,
    counts: LevelCounts,
    formula: Formula,
    column_types: dict[str, str],
    is_full_fit: bool,
) -> Variable:
    merges_spellings = formula.auto_preprocess or label in formula.group_factors
    if merges_spellings:
        counts = counts.merged.group_infrequent(formula.level_grouping)
    may_be_empty = formula.imputes and not is_full_fit
    if not any(counts.levels.values()) and not may_be_empty:
        raise DataError(f"{deparse(expr)} has no values in the training rows.")
    # A missing date has one indicator, and no missing level in each of its calendar parts.
    if formula.imputes and all(column_types[name] != DATE for name in get_column_names(expr)):
        counts = counts.with_missing_level()
    levels = list(counts.levels)
    if expr.op == "call":
        levels = bind_call(expr)[0].order_levels(levels, deparse(expr), strict=is_full_fit)
    row_count = sum(counts.levels.values())
    level_fractions = tuple(counts.levels[level] / row_count for level in levels)
    if expr.op == "group":  # random intercepts have mean zero, which is what a new group gets
        level_fractions = (0.0,) * len(levels)
    missing_code = next(
        (code for code, level in enumerate(levels) if level.lower() == MISSING_LEVEL), len(levels)
    )
    fill_values = (missing_code,) if formula.imputes else None
    return Variable(expr, tuple(levels), level_fractions, fill_values, merges_spellings)


def build_model_matrix(design: Design, columns: Columns) -> np.ndarray:
    """Return `[X y]`, with any offset subtracted from y."""
    values = design.evaluate(columns, "average")
    matrix = design.build_matrix(values, extra_columns=1)
    matrix[:, -1] = design.compute_target(columns, values)
    return matrix


def check_design_size(design: Design, rows: RowSelection) -> None:
    """Raise LimitError if the Gram factors and the solver's workspace exceed the memory limit."""
    factor_rows = min(rows.row_count, design.column_count * (len(rows.split_ids) + 1))
    workspace_rows = 4 * min(rows.row_count, design.column_count)
    check_memory(
        8.0 * design.column_count * (factor_rows + workspace_rows),
        f"A linear model of {design.column_count:,} columns on {rows.row_count:,} rows",
    )


def _build_encoding_key(design: Design, source: DataSource) -> Hashable:
    """Return a key that is equal for designs that give the same model matrix on `source`.

    Folds impute different values, but can share Gram factors if no value is actually imputed.
    """
    profiles = profile_columns(source, design.inputs)
    incomplete_columns = {name for name, profile in profiles.items() if profile.missing_count}

    def uses_fill_values(variable: Variable) -> bool:
        if not incomplete_columns or not variable.fill_values:
            return False
        if variable.levels is not None and variable.fill_values != (len(variable.levels),):
            return False  # missing values have a separate level
        return not incomplete_columns.isdisjoint(get_column_names(variable.expr))

    variable_keys = []
    for variable in design.variables.values():
        fill_key = None
        if uses_fill_values(variable):
            fill_key = (variable.fill_values, variable.level_fractions)
        variable_keys.append((variable.expr, variable.levels, variable.merges_spellings, fill_key))
    return tuple(variable_keys), design.terms, design.response, design.offsets


def compute_gram_factors_by_split(design: Design, rows: RowSelection) -> dict[int, GramFactor]:
    """Return the Gram factor of `[X y]` in each non-empty split of `rows`."""

    def factorize_block(block: Block) -> _SplitFactors:
        matrix = build_model_matrix(design, block.columns)
        factors = []
        for split_id, split_rows in block.iter_splits():
            weights = None if block.weights is None else block.weights[split_rows]
            factors.append((split_id, GramFactor.from_matrix(matrix[split_rows], weights)))
        return factors

    def factorize_splits(split_ids: list[int]) -> dict[int, GramFactor]:
        check_design_size(design, rows)
        table = rows.table.select_columns(design.column_types)
        partition_factors = table.map(
            factorize_block, split_ids, design.column_count, merge=_merge_by_split
        )
        return dict(_merge_by_split(partition_factors)[0])

    return rows.table.cache.get_or_compute_many(
        (compute_gram_factors_by_split, _build_encoding_key(design, rows.table.source)),
        rows.split_ids,
        factorize_splits,
    )


def _merge_by_split(results: Sequence[_SplitFactors]) -> list[_SplitFactors]:
    """Reduce `results` to a single result that has one Gram factor for each split."""
    factors_by_split: dict[int, list[GramFactor]] = {}
    for result in results:
        for split_id, factor in result:
            factors_by_split.setdefault(split_id, []).append(factor)
    merged = [
        (split_id, GramFactor.merge(factors)) for split_id, factors in factors_by_split.items()
    ]
    return [merged]


def compute_gram_factor(design: Design, rows: RowSelection) -> GramFactor:
    """Return the Gram factor of `[X y]` over all of `rows`."""
    return GramFactor.merge(list(compute_gram_factors_by_split(design, rows).values()))
