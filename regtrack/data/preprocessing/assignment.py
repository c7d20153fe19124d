"""Building a table from a data source: validate the columns, and assign each row to a split."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import DataError, SettingError, format_names, suggest_name
from ...scoring.columns.arrays import DATE, FACTOR, LOGICAL, NUMBER, Columns, is_missing
from ...scoring.columns.levels import fold_case_and_whitespace
from ...scoring.formula.evaluation import evaluate, find_required_expressions
from ...scoring.formula.parser import Expr, deparse, get_column_names
from ...scoring.formula.terms import Formula, expand_formula, is_target_only
from ..io.raw_table import UNNAMED_PREFIX
from ..profiling.validation import profile_columns, validate_columns
from ..table.hashing import hash_column
from ..table.rows import RowSelection
from ..table.source import DataSource
from ..table.splits import MIN_TRAINING_ROWS, choose_folds, choose_test_rows, resolve_fold_count
from ..table.table import DROPPED, TEST, Block, RoleColumns, Table


def resolve_formula(
    source: DataSource,
    text: str,
    role_columns: RoleColumns,
    response: Expr | None = None,
    impute: bool = False,
) -> Formula:
    """Parse the formula `text`, and expand its `.` to the columns of `source` without a role."""
    formula = source.cache.get_or_compute(
        (resolve_formula, str(text), role_columns, response),
        lambda: _expand_for_source(source, text, role_columns, response),
    )
    return replace(formula, imputes=True) if impute else formula


def _expand_for_source(
    source: DataSource, text: str, role_columns: RoleColumns, response: Expr | None
) -> Formula:
    # An unnamed first column holds the row numbers that R or pandas saved.
    index_columns = [
        name for name in source.column_names[:1] if not name or name.startswith(UNNAMED_PREFIX)
    ]
    trend_column = role_columns.time if is_target_only(text, source.column_names) else None
    excluded_columns = {*role_columns, *index_columns} - {trend_column}
    formula = expand_formula(text, source.column_names, excluded_columns, response)
    # A numeric trend counts as explicitly named, so that it is not mistaken for a row number.
    dot_columns = tuple(
        name
        for name in formula.dot_columns
        if name != trend_column or source.get_column_types([name])[name] == DATE
    )
    return replace(formula, dot_columns=dot_columns)


def check_role_columns(source: DataSource, **roles: str | None) -> tuple[str, ...]:
    """Return the column names in `roles`, or raise SettingError if one is not in `source`."""
    for role, name in roles.items():
        if name is not None and (not isinstance(name, str) or name not in source.column_names):
            description = repr(name) if isinstance(name, str) else f"a {type(name).__name__}"
            raise SettingError(
                f"{role} must name a column, and the data has none called {description}. "
                + suggest_name(name, source.column_names)
            )
    names = tuple(name for name in roles.values() if name is not None)
    source.used_columns.update(names)
    return names


def get_required_expressions(formulas: Sequence[Formula]) -> list[Expr]:
    """Return the expressions in which a missing value drops the row.

    Each is a column, or a call such as `ifelse` that determines which of its results are missing.
    """
    exprs = [expr for formula in formulas for expr in (formula.response, *formula.offsets)]
    for formula in formulas:
        if not formula.imputes:
            exprs.extend(formula.variables.values())
    return find_required_expressions(*exprs)


def get_required_columns(formulas: Sequence[Formula]) -> list[str]:
    """Return the columns in which a missing value drops the row."""
    return [expr.value for expr in get_required_expressions(formulas) if expr.op == "name"]


def build_complete_case_table(
    source: DataSource,
    formulas: Sequence[Formula],
    role_columns: RoleColumns,
    weights_column: str | None = None,
    required_columns: Sequence[str] = (),
    training_columns: Sequence[str] = (),
) -> Table:
    """Validate the columns, and return a table with usable rows in split 0 and others dropped.

    A usable row has a positive weight, and a value in each required expression of `formulas` and
    in `required_columns`. `training_columns` are required too, but a separate test set may omit
    them.
    """
    if not source.row_count:
        raise DataError(f"The data has no rows (0 sample(s), {len(source.column_names)} columns).")
    for formula in formulas:
        validate_columns(source, formula)
    names = [*get_required_columns(formulas), *required_columns, *training_columns]
    if not source.has_test:  # the profiles cover every row, so complete columns need no scan
        profiles = profile_columns(source, names)
        names = [name for name, profile in profiles.items() if profile.missing_count]
    calls = [expr for expr in get_required_expressions(formulas) if expr.args]
    exprs = [Expr("name", name) for name in names] + calls
    is_usable = np.ones(source.row_count, dtype=bool)
    if exprs or weights_column:
        column_types = source.get_column_types(get_column_names(*exprs))
        find_usable_rows = partial(
            _find_usable_rows, exprs, column_types, weights_column, set(training_columns)
        )
        is_usable = np.concatenate(source.map_partitions(find_usable_rows))
    if not is_usable[: source.input_row_count].any():
        labels = [*names, *map(deparse, calls)]
        raise DataError(
            "No row can be used: each has a weight of zero or a missing value in one of "
            f"{format_names(labels)}. Remove the columns with the most missing values, or set "
            "impute=True."
        )
    return Table(
        source=source,
        split_ids=np.where(is_usable, 0, DROPPED).astype(np.int16),
        weights_column=weights_column,
        role_columns=role_columns,
    )


def _find_usable_rows(
    exprs: list[Expr],
    column_types: dict[str, str],
    weights_column: str | None,
    optional_columns: set[str],
    columns: Columns,
) -> np.ndarray:
    """Return the mask of a partition's rows that have all of `exprs` and a positive weight."""
    is_usable = np.ones(columns.row_count, dtype=bool)
    for expr in exprs:
        if expr.value not in optional_columns or expr.value in columns.frame.columns:
            is_usable &= ~is_missing(evaluate(expr, columns.make_reader(column_types)))
    if weights_column is not None and weights_column in columns.frame.columns:
        weights = columns.get(weights_column, NUMBER)
        invalid_indices = np.flatnonzero((weights < 0) | np.isinf(weights))
        if invalid_indices.size:
            index = invalid_indices[0]
            raise DataError(
                f"The weight in row {columns.index[index]} of {weights_column!r} is "
                f"{weights[index]}. Weights must be finite and non-negative."
            )
        is_usable &= weights > 0
    return is_usable


def assign_splits(
    table: Table, response: str, *, test_size: float, cv: int | None, binary: bool = False
) -> tuple[Table, np.ndarray]:
    """Assign the usable rows of `table` to the test set and the folds.

    A `binary` response may be a logical. `cv=None` caps the default fold count at what is possible.

    Returns
    -------
    table : Table
        The table with its splits, groups and times.
    y : ndarray
        The response in each row of the table, or NaN in a dropped row.
    """
    source = table.source
    group_column = table.role_columns.group
    time_column = table.role_columns.time
    column_types = source.get_column_types(
        [name for name in (response, group_column, time_column) if name is not None]
    )
    rows = RowSelection(table.select_columns(column_types), (0,))
    if time_column is not None and column_types[time_column] not in (NUMBER, DATE):
        raise DataError(
            f"time={time_column!r} must be a column of numbers or dates, but it holds text such as "
            f"{source.head[time_column].iloc[0]!r}. Convert it, or set date_format."
        )
    _check_response_type(response, column_types[response], binary)
    y = rows.collect(lambda block: block.columns.get(response, NUMBER))
    groups = None
    if group_column is not None:
        groups = _encode_groups(rows, group_column)
    times = None
    if time_column is not None:
        times = rows.collect(
            lambda block: block.columns.get(time_column, column_types[time_column])
        )

    if source.has_test:
        is_test = rows.positions >= source.input_row_count
        _check_separate_test_set(is_test, groups, times)
    else:
        is_test = choose_test_rows(y, test_size, table.seed, groups, times)
    y_train = y[~is_test]
    if len(y_train) < MIN_TRAINING_ROWS:
        can_shrink_test = len(y) >= MIN_TRAINING_ROWS and not source.has_test
        hint = "Add data, or set test_size=0." if can_shrink_test else "Add data."
        raise DataError(
            f"Too few rows: {len(y_train)} of {len(y):,} usable rows would be left for training, "
            f"and at least {MIN_TRAINING_ROWS} are required. {hint}"
        )
    if y_train.min() == y_train.max():
        raise DataError(
            f"The response {response!r} is constant: always {y_train[0]:g} in training."
        )

    def expand_to_table(values: np.ndarray, fill_value: float) -> np.ndarray:
        """Expand one value for each usable row to one for each row of the table."""
        expanded = np.full(source.row_count, fill_value, dtype=values.dtype)
        expanded[rows.positions] = values
        return expanded

    table = replace(
        table,
        groups=None if groups is None else expand_to_table(groups, 0),
        times=None if times is None else expand_to_table(times, np.nan),
    )
    split_ids = np.where(is_test, TEST, 0).astype(np.int16)
    train_groups, train_times = table.get_groups_and_times(rows.positions[~is_test])
    fold_count = resolve_fold_count(cv, len(y_train), train_groups, train_times)
    if fold_count:
        split_ids[~is_test] = choose_folds(
            len(y_train), fold_count, table.seed, train_groups, train_times
        )
    table = table.with_splits(expand_to_table(split_ids, DROPPED), fold_count)
    return table, expand_to_table(y, np.nan)


def _check_response_type(response: str, column_type: str, is_binary: bool) -> None:
    """Raise DataError unless the response is numeric, or is a logical and `is_binary`."""
    if column_type == NUMBER or (is_binary and column_type == LOGICAL):
        return
    hint = ", unless family is 'binomial'" if column_type == LOGICAL else ""
    raise DataError(f"The response {response!r} is a {column_type}; it must be numeric{hint}.")


def _encode_groups(rows: RowSelection, group_column: str) -> np.ndarray:
    """Return each row's group index.

    Labels that differ only in case or whitespace form one group, so that no split divides them.
    """

    def hash_labels(block: Block) -> np.ndarray:
        levels = block.columns.get(group_column, FACTOR)
        normalized = replace(levels, names=tuple(map(fold_case_and_whitespace, levels.names)))
        return np.column_stack([hash_column(levels), hash_column(normalized)])

    exact_hashes, normalized_hashes = rows.collect(hash_labels).T
    _, first_indices, group_ids = np.unique(
        normalized_hashes, return_index=True, return_inverse=True
    )
    # Groups are ordered by the hash of their first label as it is written.
    return np.unique(exact_hashes[first_indices][group_ids], return_inverse=True)[1]


def _check_separate_test_set(
    is_test: np.ndarray, groups: np.ndarray | None, times: np.ndarray | None
) -> None:
    """Raise DataError if the test set is empty, or overlaps the training data in group or time."""
    if not is_test.any():
        raise DataError("The test set has no complete row.")
    if groups is not None:
        shared_count = np.intersect1d(groups[is_test], groups[~is_test]).size
        if shared_count:
            raise DataError(
                f"{shared_count:,} groups have rows in both the data and the test set. Put each "
                "group in only one of them, or omit test= to split the data automatically."
            )
    if times is not None and times[is_test].min() <= times[~is_test].max():
        raise DataError("The test set starts before the training data ends. It must come later.")
