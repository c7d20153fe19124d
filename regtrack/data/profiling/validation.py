"""Validation of a formula's columns, for data errors that would silently give a wrong model."""

import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial, reduce

import numpy as np
import pandas as pd

from ...errors import DataError, raise_data_errors
from ...scoring.columns.arrays import (
    FACTOR,
    NUMBER,
    TEXT_DTYPE,
    Columns,
    Levels,
    is_missing,
    normalize_level,
)
from ...scoring.columns.dates import DAY_MONTH_PATTERN
from ...scoring.columns.numbers import (
    MISSING_TOKENS,
    UNIT_PATTERN,
    build_number_pattern,
    strip_units,
)
from ...scoring.formula.calls import bind_call, get_operands
from ...scoring.formula.parser import Expr, deparse, get_column_names, get_function_name, quote
from ...scoring.formula.terms import Formula
from ..table.source import DataSource
from .identifiers import (
    MAX_FEW_LEVELS,
    MIN_IDENTIFIER_ROWS,
    ROW_NUMBER_NAME,
    are_integer_codes,
    has_few_levels,
)

# These thresholds are judgements.
_MAX_DOT_COLUMN_LEVELS = 1000  # levels of a factor that `.` may add to a formula
_MAX_ERROR_SUFFIXES = 5  # distinct words or units among numbers; with more, all values are codes
_MAX_LEVELS_WITH_UNIT = 10  # levels such as "5 kg"; with more, the column is a measurement
_MAX_LETTERED_ERRORS = 2  # values such as "207a"; with more, the letters are not typing errors

_DIGIT = re.compile(r"\d")
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0|REF|VALUE|NUM|NULL|SPILL|CALC)!|#NAME\?")
_NUMBER_WITH_UNIT_PATTERN = r"[-+]?\d[\d.,]* ?[^\d]{1,8}"
_ISO_DATE_PATTERN = r"\d{4}-\d\d-\d\d.*"


@dataclass(kw_only=True)
class ColumnProfile:
    """A column's missing values, infinite values and levels."""

    missing_count: int = 0
    level_counts: dict[str, int] = field(default_factory=dict)
    first_row_by_level: dict[str, Hashable] = field(default_factory=dict)
    is_categorical: bool = False  # whether the user declared it a factor, by its dtype
    first_infinite_row: Hashable = None

    def merge(self, later: ColumnProfile) -> ColumnProfile:
        """Return the combined profile of this partition and a `later` one."""
        first_infinite_row = self.first_infinite_row
        if first_infinite_row is None:
            first_infinite_row = later.first_infinite_row
        return ColumnProfile(
            missing_count=self.missing_count + later.missing_count,
            level_counts=Counter(self.level_counts) + Counter(later.level_counts),
            first_row_by_level=later.first_row_by_level | self.first_row_by_level,
            is_categorical=self.is_categorical or later.is_categorical,
            first_infinite_row=first_infinite_row,
        )


def profile_columns(source: DataSource, names: Iterable[str]) -> dict[str, ColumnProfile]:
    """Return the profile of each column in `names`, ignoring a separate test set."""

    def profile_uncached(uncached_names: list[str]) -> dict[str, ColumnProfile]:
        column_types = source.get_column_types(uncached_names)
        results = source.select_columns(column_types).map_partitions(
            partial(_profile_partition, column_types), source.frame_indices
        )
        return {
            name: reduce(ColumnProfile.merge, (result[name] for result in results if result))
            for name in column_types
        }

    return source.cache.get_or_compute_many((profile_columns,), list(names), profile_uncached)


def _profile_partition(
    column_types: dict[str, str], columns: Columns, frame_index: int
) -> dict[str, ColumnProfile]:
    if frame_index > 0:  # a separate test set
        return {}
    columns.preload(column_types)
    profiles = {}
    for name, column_type in column_types.items():
        column = columns.get(name, column_type)
        profile = ColumnProfile()
        if isinstance(column, Levels) or not math.isfinite(column.sum()):
            profile.missing_count = int(is_missing(column).sum())
            if column_type == NUMBER:
                profile.first_infinite_row = next(iter(columns.index[np.isinf(column)]), None)
        if column_type == FACTOR:
            codes, first_indices, counts = np.unique(
                column.codes, return_index=True, return_counts=True
            )
            is_level = codes >= 0
            levels = [column.names[code] for code in codes[is_level]]
            first_rows = columns.index[first_indices[is_level]]
            profile.level_counts = dict(zip(levels, counts[is_level].tolist(), strict=True))
            profile.first_row_by_level = dict(zip(levels, first_rows, strict=True))
            profile.is_categorical = column.order == "given"
        profiles[name] = profile
    return profiles


def validate_columns(source: DataSource, formula: Formula) -> None:
    """Raise one DataError that lists every column of `formula` that would give a wrong model.

    With automatic preprocessing, only the problems that it cannot resolve are errors.
    """
    response_columns = get_column_names(formula.response)
    profiles = profile_columns(source, response_columns + formula.inputs)
    row_count = source.input_row_count
    column_types = source.get_column_types(profiles)
    dot_columns = set(formula.dot_columns)
    # By writing factor(x), the user confirms that the levels are correct as they are.
    explicit_factors = find_columns_in_factor_calls(formula.variables.values())
    untransformed_columns = {
        expr.value for expr in (formula.response, *formula.variables.values()) if not expr.args
    }
    allows_text_response = _has_comparison(formula.response)

    def check_column(name: str, profile: ColumnProfile) -> None:
        is_preprocessed = formula.auto_preprocess and name in dot_columns
        if profile.missing_count == row_count and not is_preprocessed:
            hint = "" if name in response_columns else f" Remove it with '- {quote(name)}'."
            raise DataError(f"Column {name!r} has no values.{hint}")
        if profile.first_infinite_row is not None and name in untransformed_columns:
            raise DataError(
                f"{quote(name)} is infinite or undefined in row {profile.first_infinite_row}. "
                "Correct the value or make it missing."
            )
        is_text = column_types[name] == FACTOR and name not in explicit_factors
        if is_text:
            is_numeric_response = name in response_columns and not allows_text_response
            _check_text_column(name, profile, is_numeric_response, is_preprocessed)
        if is_preprocessed:
            return
        if is_text and name in dot_columns:
            _check_not_identifier(name, profile)
        if is_text:
            _check_near_duplicate_levels(name, profile)
        if name in dot_columns and profile.missing_count > row_count / 2 and not formula.imputes:
            raise DataError(
                f"Column {name!r} is missing in {profile.missing_count:,} of {row_count:,} rows, "
                f"which would all be dropped. Remove it with '- {quote(name)}', or set impute=True."
            )
        if name in dot_columns and column_types[name] == NUMBER and len(dot_columns) > 1:
            _check_not_row_numbers(name, source)

    for expr in (formula.response, *formula.variables.values(), *formula.offsets):
        _check_date_arguments(expr, column_types)
    messages = {}
    for name, profile in profiles.items():
        try:
            check_column(name, profile)
        except DataError as error:
            messages[name] = str(error)
    removal_terms = " ".join(f"- {quote(name)}" for name in messages if name in dot_columns)
    hint = f"To exclude those predictors, add: {removal_terms}" if removal_terms else ""
    raise_data_errors(list(messages.values()), hint)


def _check_date_arguments(expr: Expr, column_types: dict[str, str]) -> None:
    """Raise DataError if a date function gets numbers, which it would read as day counts."""
    if expr.op == "call" and bind_call(expr)[0].requires_dates:
        argument_types = {column_types[name] for name in get_column_names(expr)}
        if argument_types == {NUMBER}:
            raise DataError(f"{deparse(expr)} needs a date, but its column is numeric.")
    for operand in get_operands(expr):
        _check_date_arguments(operand, column_types)


def _has_comparison(expr: Expr) -> bool:
    """Return whether `expr` may convert text to a number, as `I(answer == "yes")` does."""
    return expr.op in ("==", "!=", "%in%") or any(map(_has_comparison, expr.args))


def _check_text_column(
    name: str, profile: ColumnProfile, is_response: bool, is_preprocessed: bool
) -> None:
    """Raise DataError for unparsed numbers or dates, spreadsheet errors, or a text response."""
    if not profile.is_categorical:
        _check_unparsed_values(name, profile, is_response, is_preprocessed)
        error_level = next(filter(_SPREADSHEET_ERROR.fullmatch, profile.level_counts), None)
        if error_level is not None:
            raise DataError(
                f"Column {name!r} has the error {error_level!r} in row "
                f"{profile.first_row_by_level[error_level]}. Correct it, or list it under missing."
            )
    if is_response:
        raise DataError(
            f"The response {name!r} is text, such as {next(iter(profile.level_counts))!r}. "
            "Regression needs a numeric response. For family='binomial', make it 0 and 1, or TRUE "
            "and FALSE."
        )


def find_columns_in_factor_calls(exprs: Collection[Expr]) -> set[str]:
    """Return the columns that `exprs` use inside `factor()`, `as.factor()` or a grouping term."""
    names: set[str] = set()
    for expr in exprs:
        if expr.op == "group" or get_function_name(expr) in ("factor", "as.factor"):
            names.update(get_column_names(expr))
        else:
            names.update(find_columns_in_factor_calls(expr.args))
    return names


def _check_unparsed_values(
    name: str, profile: ColumnProfile, is_response: bool, is_preprocessed: bool
) -> None:
    """Raise DataError if a text column consists mostly of numbers or dates."""
    if not any(map(_DIGIT.search, profile.level_counts)):
        return
    levels = pd.Series(list(profile.level_counts), dtype=TEXT_DTYPE)
    counts = np.array(list(profile.level_counts.values()))
    stripped_levels = strip_units(levels.str.strip())
    first_rows = profile.first_row_by_level

    def match_levels(pattern: str) -> np.ndarray:
        return stripped_levels.str.fullmatch(pattern).to_numpy(dtype=bool)

    def describe_first(mask: np.ndarray) -> str:
        # Zero-padding sorts row numbers numerically, and accepts any other index label.
        level = min(levels[mask], key=lambda level: str(first_rows[level]).zfill(20))
        return f"Column {name!r} has {level!r} in row {first_rows[level]}"

    is_point_number = match_levels(build_number_pattern("."))
    is_comma_number = match_levels(build_number_pattern(","))
    is_number = is_point_number | is_comma_number
    is_missing_token = levels.str.strip().str.lower().isin(["", *MISSING_TOKENS]).to_numpy()
    is_value = ~is_missing_token
    half_count = counts[is_value].sum() / 2
    factor_hint = "" if is_response else f" If it is a factor, write factor({quote(name)})."

    is_date = match_levels(f"{DAY_MONTH_PATTERN}(?: .*)?|{_ISO_DATE_PATTERN}")
    if counts[is_date].sum() > half_count and len(levels) > 2:
        is_irregular = ~match_levels(f"{DAY_MONTH_PATTERN}|{_ISO_DATE_PATTERN}") & is_value
        raise DataError(
            f"{describe_first(is_irregular if is_irregular.any() else is_value)}: it holds dates "
            "as text, in an ambiguous or inconsistent format. Convert it, or set date_format, "
            f"such as '%d/%m/%Y'.{factor_hint}"
        )
    if is_preprocessed and _are_codes(levels[is_value], counts[is_value], is_number[is_value]):
        return
    if counts[is_number].sum() < half_count:
        has_unit = match_levels(_NUMBER_WITH_UNIT_PATTERN)
        is_mostly_numeric = counts[has_unit | is_number].sum() > half_count
        if is_mostly_numeric and (has_unit.sum() > _MAX_LEVELS_WITH_UNIT or is_response):
            raise DataError(
                f"{describe_first(has_unit)}: numbers with a unit. Remove the unit.{factor_hint}"
            )
        return
    is_non_numeric = ~is_number & is_value
    if is_non_numeric.any():
        raise DataError(
            f"{describe_first(is_non_numeric)}, but its other values are numbers. Correct it, or "
            f"list it under missing.{factor_hint}"
        )
    units = set(levels[is_number].str.extract(f"({UNIT_PATTERN})")[0].fillna(""))
    if len(units) > 1:
        has_unit = levels.str.contains(max(units), regex=False).to_numpy(dtype=bool)
        raise DataError(
            f"{describe_first(has_unit)}, but not all its numbers have that unit.{factor_hint}"
        )
    has_separator = match_levels(r".*[.,].*") & is_number
    if has_separator.any() and (is_point_number & is_comma_number)[has_separator].all():
        raise DataError(
            f"{describe_first(has_separator)}, which may have a decimal or a thousands separator. "
            f"Set decimal to '.' or ','.{factor_hint}"
        )
    # A few integers that are written as text are accepted as codes.
    has_many_numbers = is_number.sum() > MAX_FEW_LEVELS
    if has_separator.any() or is_missing_token.any() or has_many_numbers or is_response:
        likely_causes = (is_missing_token, is_number & ~is_point_number, has_separator, is_number)
        is_cause = next(mask for mask in likely_causes if mask.any())
        raise DataError(
            f"{describe_first(is_cause)}: it holds numbers as text. Convert it to numbers; in a "
            f"file, use one decimal separator throughout.{factor_hint}"
        )


def _are_codes(levels: pd.Series, counts: np.ndarray, is_number: np.ndarray) -> bool:
    """Return whether `levels` with digits are codes, not measurements with data-entry errors."""
    if has_few_levels(counts):
        return True
    if is_number.all():
        return are_integer_codes(levels, counts)
    are_lettered = levels.str.fullmatch(r"[A-Za-z]?\d+[a-jA-J]?").all()  # such as 207 and 207a
    if are_lettered and counts[~is_number].sum() > _MAX_LETTERED_ERRORS:
        return True
    suffixes = levels[~is_number].str.replace(r"^[-+]?\d[\d.,]*", "", regex=True)
    return suffixes.nunique() > _MAX_ERROR_SUFFIXES


def _check_not_identifier(name: str, profile: ColumnProfile) -> None:
    """Raise DataError if a factor has so many levels that it is an identifier or free text."""
    level_count = len(profile.level_counts)
    row_count = sum(profile.level_counts.values())
    are_all_unique = level_count == row_count and row_count >= MIN_IDENTIFIER_ROWS
    are_mostly_unique = level_count > row_count / 2 and level_count > MAX_FEW_LEVELS
    if level_count > _MAX_DOT_COLUMN_LEVELS or are_all_unique or are_mostly_unique:
        raise DataError(
            f"Column {name!r} has {level_count:,} different values in {row_count:,} rows, like an "
            f"identifier or free text. Remove it with '- {quote(name)}', or name it in the formula "
            "to keep it."
        )


def _check_near_duplicate_levels(name: str, profile: ColumnProfile) -> None:
    """Raise DataError if two levels in `profile.level_counts` are equal once normalized."""
    level_by_key: dict[str, str] = {}
    for level in profile.level_counts:
        key = normalize_level(level).removesuffix(".")
        first_level = level_by_key.setdefault(key, level)
        if first_level == level:
            continue
        rare_level, common_level = sorted(
            (first_level, level), key=profile.level_counts.__getitem__
        )
        raise DataError(
            f"Column {name!r} has {rare_level!r} in row {profile.first_row_by_level[rare_level]} "
            f"and {common_level!r} elsewhere, which differ only in case, whitespace, number format "
            f"or a trailing period. Merge them, or write factor({quote(name)}) in the formula to "
            "keep both."
        )


def _check_not_row_numbers(name: str, source: DataSource) -> None:
    """Raise DataError if a column is named like row numbers and holds unique integers."""
    if not ROW_NUMBER_NAME.fullmatch(name):
        return
    values = Columns(source.head).get(name, NUMBER)
    if len(values) < MIN_IDENTIFIER_ROWS or not np.array_equal(values, np.round(values)):
        return
    if len(np.unique(values)) == len(values) and (name != "X" or values.min() == 1):
        raise DataError(
            f"Column {name!r} numbers the rows, so it is not a predictor. Remove it with "
            f"'- {quote(name)}', or name it in the formula to keep it."
        )
