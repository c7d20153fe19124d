"""The terms of a GAM: their automatic selection, their order, and their bases and penalties."""

from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from scipy.linalg import block_diag

from ...data.design.builder import infer_column_types, is_factor
from ...data.design.transform_state import TransformArgument
from ...data.profiling.levels import count_levels
from ...data.table.rows import RowSelection
from ...scoring.design import CodedTerm, Design
from ...scoring.formula.calls import bind_call, get_operands
from ...scoring.formula.parser import Expr, deparse, get_function_name
from ...scoring.formula.smooth_terms import is_gam_term
from ...scoring.formula.terms import Formula, LevelGrouping
from ...scoring.formula.transforms.smooths import Smooth, select_knots
from ...scoring.rounding import round_knots
from ...solvers.gam.outer_iteration import Basis
from ...solvers.gam.penalties import diagonalize_penalties

# The thresholds of automatic term selection. All but `_DEFAULT_KNOT_COUNT` are judgements.
_MIN_DISTINCT_VALUES = 7  # for a numeric column to get a smooth
_MIN_RANDOM_INTERCEPT_LEVELS = 10  # for a factor to become a random intercept
_DEFAULT_KNOT_COUNT = 10  # the default `k` of `s()`, as in mgcv
_LARGE_TABLE_KNOT_COUNT = 20
_MIN_LARGE_TABLE_ROWS = 5000  # for a smooth to get `_LARGE_TABLE_KNOT_COUNT` knots
_MIN_KNOT_COUNT = 4  # if the column budget allows fewer, numeric columns stay linear
# The column budget of all smooths, and separately of all random intercepts but the largest.
# Fitting time is cubic in the number of columns.
_MAX_AUTOMATIC_COLUMNS = 400


def add_automatic_terms(rows: RowSelection, formula: Formula) -> Formula:
    """Use smooths for the numeric columns of `formula`, and random intercepts for large factors.

    `formula` is the result of automatic preprocessing.
    """
    source = rows.table.source
    column_types = infer_column_types(source, formula)
    exprs = list(formula.variables.values())
    factor_exprs = [expr for expr in exprs if is_factor(expr, source, column_types)]
    level_counts = {
        expr: len(counts.merged.group_infrequent(formula.level_grouping).levels)
        for expr, counts in count_levels(rows, factor_exprs, column_types).items()
    }
    group_exprs = [
        expr for expr, count in level_counts.items() if count >= _MIN_RANDOM_INTERCEPT_LEVELS
    ]
    smoothed_exprs = [
        expr
        for expr in exprs
        if expr.op == "name"
        and expr not in level_counts
        and _count_distinct_values(expr, rows, column_types) >= _MIN_DISTINCT_VALUES
    ]

    replacements = {expr: Expr("group", args=(expr,)) for expr in group_exprs}
    knot_count = _choose_knot_count(rows.row_count, len(smoothed_exprs))
    if knot_count >= _MIN_KNOT_COUNT:
        replacements |= {expr: _build_smooth_call(expr, knot_count) for expr in smoothed_exprs}
    variables = {}
    for expr in exprs:
        term_expr = replacements.get(expr, expr)
        variables[deparse(term_expr)] = _add_automatic_arguments(
            term_expr, knot_count, rows, column_types
        )

    # The largest random intercept is cheap however many levels it has, so it is not budgeted.
    budgeted_level_counts = sorted(level_counts[expr] for expr in group_exprs)[:-1]
    if sum(budgeted_level_counts) > _MAX_AUTOMATIC_COLUMNS:
        levels_per_factor = _MAX_AUTOMATIC_COLUMNS // len(budgeted_level_counts)
        max_levels = max(levels_per_factor, _MIN_RANDOM_INTERCEPT_LEVELS)
        level_grouping = LevelGrouping(max_levels=max_levels, min_frequency=2)
        formula = replace(formula, level_grouping=level_grouping)
    return replace(formula, variables=variables, terms=tuple((label,) for label in variables))


def _count_distinct_values(expr: Expr, rows: RowSelection, column_types: dict[str, str]) -> int:
    sorted_values = TransformArgument(expr, rows, column_types).get_sorted_values()
    return 1 + int(np.count_nonzero(np.diff(sorted_values)))


def _choose_knot_count(row_count: int, smooth_count: int) -> int:
    """Return the knots per smooth, limited to the column budget and to a column per two rows."""
    column_budget = min(_MAX_AUTOMATIC_COLUMNS, row_count // 2)
    is_large_table = row_count >= _MIN_LARGE_TABLE_ROWS
    preferred_count = _LARGE_TABLE_KNOT_COUNT if is_large_table else _DEFAULT_KNOT_COUNT
    return min(preferred_count, column_budget // max(smooth_count, 1))


def _build_smooth_call(expr: Expr, knot_count: int) -> Expr:
    """Build `s(expr, k = knot_count)`, omitting `k` if it is the default."""
    if knot_count == _DEFAULT_KNOT_COUNT:
        return Expr("call", "s", (expr,))
    k_argument = Expr("keyword", "k", (Expr("number", float(knot_count)),))
    return Expr("call", "s", (expr, k_argument))


def _add_automatic_arguments(
    expr: Expr, max_knots: int, rows: RowSelection, column_types: dict[str, str]
) -> Expr:
    """Add `flat = TRUE` and rounded `knots` to an automatic smooth. Return other terms unchanged.

    The user has not inspected the slope of such a smooth at its boundary knots, so it does not
    extrapolate. No comparison with R depends on its exact knots.
    """
    if get_function_name(expr) != "s":
        return expr
    sorted_values = TransformArgument(expr.args[0], rows, column_types).get_sorted_values()
    exact_knots = select_knots(np.unique(sorted_values), max_knots)
    knots = np.unique(round_knots(exact_knots, sorted_values))
    knot_vector = Expr("call", "c", tuple(Expr("number", knot) for knot in knots.tolist()))
    arguments = (
        Expr("keyword", "flat", (Expr("logical", True),)),
        Expr("keyword", "knots", (knot_vector,)),
    )
    return expr._replace(args=(*expr.args, *arguments))


def sort_terms_for_solver(design: Design) -> Design:
    """Order the terms as parametric terms, smooths, and random intercepts by ascending size."""

    def get_sort_key(term: CodedTerm) -> tuple[int, int]:
        label = _find_penalized_label(design, term)
        if label is None:
            return 0, 0
        levels = design.variables[label].levels
        return (1, 0) if levels is None else (2, len(levels))

    return replace(design, terms=tuple(sorted(design.terms, key=get_sort_key)))


def _find_penalized_label(design: Design, term: CodedTerm) -> str | None:
    """Return the label of the smooth or random intercept in `term`, or None if it has neither."""
    return next((label for label, _ in term if is_gam_term(design.variables[label].expr)), None)


def select_parametric_terms(design: Design) -> Design:
    """Return `design` without its smooths and random intercepts."""
    return design.with_terms(
        term for term in design.terms if _find_penalized_label(design, term) is None
    )


@dataclass(frozen=True, kw_only=True)
class PenalizedTerm:
    """One smooth curve or surface, or one random intercept."""

    name: str  # as mgcv prints it
    label: str  # the key of its variable in the design
    design_columns: np.ndarray  # indices in the design matrix, whose column 0 is the intercept
    basis_columns: range  # indices in the solver's basis
    lambda_indices: range  # indices of its smoothing parameters
    smooth: Smooth | None  # None for a random intercept


def build_basis(design: Design, column_means: np.ndarray) -> tuple[Basis, list[PenalizedTerm]]:
    """Build the basis in which the penalties are diagonal, and list the penalised terms.

    `column_means` are the means of the design columns over the training rows. They define the
    sum-to-zero constraint that makes each smooth identifiable, as in mgcv.
    """
    parametric_count = select_parametric_terms(design).column_count + 1
    first_column = 0 if design.intercept else 1
    parametric_transform = np.eye(parametric_count)[:, first_column:]
    basis_column_count = parametric_transform.shape[1]
    lambda_count = 0
    transforms = [parametric_transform]
    penalty_blocks = [np.zeros((0, basis_column_count))]
    penalized_terms = []

    for term, term_range in zip(design.terms, design.term_ranges, strict=True):
        label = _find_penalized_label(design, term)
        if label is None:
            continue
        columns = np.array(term_range) + 1
        expr = design.variables[label].expr
        if expr.op == "group":
            smooth = None
            # The solver uses the columns of the last random intercept without a transform.
            transform = np.eye(0 if term == design.terms[-1] else len(columns))
            penalties = np.ones((1, len(columns)))
            columns_by_name = {f"(1 | {deparse(expr.args[0])})": columns}
        else:
            smooth = cast(Smooth, bind_call(expr)[0])
            transform, penalties = diagonalize_penalties(smooth)
            columns_by_name = _group_columns_by_curve(design, term, label, columns)
            by_labels = [other_label for other_label, _ in term if other_label != label]
            # A smooth with a numeric `by` is identifiable without the constraint.
            if all(design.variables[by_label].levels for by_label in by_labels):
                curve_means = [column_means[indices] for indices in columns_by_name.values()]
                basis_means = np.sum(curve_means, axis=0)
                transform = (transform - basis_means @ transform)[:, 1:]
                penalties = penalties[:, 1:]

        penalty_count, column_count = penalties.shape
        for name, design_columns in columns_by_name.items():
            penalized_terms.append(
                PenalizedTerm(
                    name=name,
                    label=label,
                    design_columns=design_columns,
                    basis_columns=range(basis_column_count, basis_column_count + column_count),
                    lambda_indices=range(lambda_count, lambda_count + penalty_count),
                    smooth=smooth,
                )
            )
            transforms.append(transform)
            penalty_blocks.append(penalties)
            basis_column_count += column_count
            lambda_count += penalty_count

    # The rows of the joint transform are grouped by curve, and are permuted to the design's order.
    joint_transform = block_diag(*transforms)
    design_indices = np.concatenate(
        [np.arange(parametric_count), *(term.design_columns for term in penalized_terms)]
    )
    row_order = np.argsort(design_indices[: len(joint_transform)])
    return Basis(joint_transform[row_order], block_diag(*penalty_blocks)), penalized_terms


def _group_columns_by_curve(
    design: Design, term: CodedTerm, label: str, columns: np.ndarray
) -> dict[str, np.ndarray]:
    """Group the `columns` of the smooth `label` by curve name: one per level of its `by`."""
    expr = design.variables[label].expr
    smooth_name = f"{get_function_name(expr)}({','.join(map(deparse, get_operands(expr)))})"
    columns_by_name: dict[str, list[int]] = {}
    for column, key in zip(columns, design.get_column_keys(term), strict=True):
        suffix = "".join(f":{by_label}{level}" for by_label, level in key if by_label != label)
        columns_by_name.setdefault(smooth_name + suffix, []).append(column)
    return {name: np.array(indices) for name, indices in columns_by_name.items()}
