"""Automatic preprocessing and imputation, fitted on training rows and applied to a formula."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace

import pandas as pd

from ...errors import format_names
from ...scoring.columns.arrays import DATE, FACTOR, LOGICAL, NUMBER
from ...scoring.columns.dates import MIXED_TIME_ZONES, infer_time_zone
from ...scoring.formula.parser import Expr, deparse, get_column_names, quote
from ...scoring.formula.terms import Formula
from ...scoring.rounding import MIN_SHARED_ROWS
from ...scoring.schema import InputSchema
from ..design.builder import infer_column_types, is_factor
from ..design.transform_state import fit_transforms
from ..profiling.identifiers import is_categorical_code, is_numeric_identifier, is_text_identifier
from ..profiling.levels import LevelCounts, count_levels
from ..profiling.numeric import NumericSummary, summarize_columns
from ..table.rows import RowSelection
from .screening import drop_variables

# The values of the column `action` in the public table `preparation_`.
EXCLUDED_COLUMN = "left out"
MERGED_LEVELS = "merged"
GROUPED_LEVELS = "pooled"
MISSING_VALUES = "gaps"
AS_DATE = "date"
AS_FACTOR = "factor"

_CYCLE_DAYS = {"month": 365.25, "yday": 365.25, "mday": 30.4, "wday": 7, "hour": 1}
_DAY_PARTS = ("yday", "mday", "wday")
_TREE_ONLY_PARTS = ("yday", "mday")
_DATE_PATTERN = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b")

# These thresholds are judgements.
_MIN_CYCLES = 1.5  # with fewer cycles, a calendar part is confounded with the trend
_MIN_ROWS_PER_LEVEL = 4  # of a calendar part, on average
_MIN_DAYS_OF_MONTH = 15  # fewer distinct days indicate monthly data, whose weekdays are arbitrary
_MAX_IDENTIFIER_WORDS = 5  # mean words per level, above which a column is reported as free text
_MAX_INSPECTED_LEVELS = 200  # levels that are read to name the reason for an exclusion


@dataclass
class Preprocessing:
    """The variables to remove from a formula and to add to it, with a log of the steps."""

    removed_labels: set[str] = field(default_factory=set)
    added_variables: dict[str, list[Expr]] = field(default_factory=dict)  # by input column
    steps: list[tuple[str, str, str]] = field(default_factory=list)  # column, action, detail

    def apply(self, formula: Formula) -> Formula:
        """Return `formula` without the removed variables, and with a term for each added one."""
        new_variables = {}
        for name in formula.inputs:
            for expr in self.added_variables.get(name, ()):
                label = deparse(expr)
                if label not in formula.variables:
                    new_variables[label] = expr
        formula = drop_variables(formula, self.removed_labels)
        if not new_variables:
            return formula
        formula = replace(formula, variables=formula.variables | new_variables)
        return formula.with_terms([*formula.terms, *((label,) for label in new_variables)])

    def to_frame(self) -> pd.DataFrame | None:
        """Return the steps as a table, or None if there are none."""
        columns = ["column", "action", "detail"]
        return pd.DataFrame(self.steps, columns=columns) if self.steps else None


def fit_preprocessing(
    rows: RowSelection, formula: Formula, for_trees: bool, protected_labels: Collection[str] = ()
) -> Preprocessing:
    """Fit the preprocessing of `formula` on `rows`. It is empty unless the formula imputes.

    With `for_trees`, missing values get no indicator, as trees route them, and calendar parts are
    numeric. The variables in `protected_labels` are never removed.
    """
    if not formula.imputes:
        return Preprocessing()
    key = (
        fit_preprocessing,
        rows.split_ids,
        tuple(formula.variables),
        formula.dot_columns,
        formula.auto_preprocess,
        formula.level_grouping,
        for_trees,
        tuple(protected_labels),
    )
    return rows.table.cache.get_or_compute(
        key, lambda: _PreprocessingBuilder(rows, formula, for_trees, protected_labels).build()
    )


def _make_call(function: str, *args: Expr) -> Expr:
    return Expr("call", function, args)


def _describe_unique_levels(levels: list[str]) -> str:
    """Return the reason for excluding a factor whose `levels` rarely repeat."""
    if all(map(_DATE_PATTERN.match, levels)):
        return "dates that need date_format"
    word_count = sum(len(level.split()) for level in levels)
    return "free text" if word_count > _MAX_IDENTIFIER_WORDS * len(levels) else "identifier"


def _build_indicator_sum(names: list[str]) -> Expr:
    """Return the sum of `is.na(name)` over `names`, as a balanced tree to limit its depth."""
    if len(names) == 1:
        return _make_call("is.na", Expr("name", names[0]))
    middle = len(names) // 2
    left_sum = _build_indicator_sum(names[:middle])
    right_sum = _build_indicator_sum(names[middle:])
    return Expr("+", args=(left_sum, right_sum))


def _build_missing_indicator(names: list[str]) -> Expr:
    """Return the missing indicator of one column, or the mean of several columns' indicators."""
    indicator_sum = _build_indicator_sum(names)
    if len(names) == 1:
        return indicator_sum
    mean = Expr("/", args=(Expr("(", args=(indicator_sum,)), Expr("number", float(len(names)))))
    return _make_call("I", mean)


class _PreprocessingBuilder:
    """Chooses the preprocessing of each column from its statistics in the training rows."""

    def __init__(
        self,
        rows: RowSelection,
        formula: Formula,
        for_trees: bool,
        protected_labels: Collection[str],
    ) -> None:
        self.rows = rows
        self.source = rows.table.source
        self.formula = formula
        self.for_trees = for_trees
        self.result = Preprocessing()
        self.column_types = self.source.get_column_types(
            get_column_names(*formula.variables.values())
        )
        self.numeric_summaries = summarize_columns(rows, self._select_names(NUMBER, DATE))
        # Only the columns that come from `.` may be excluded or converted.
        self.automatic_columns = [
            name
            for name in formula.dot_columns
            if formula.auto_preprocess and quote(name) not in protected_labels
        ]

    def build(self) -> Preprocessing:
        factors = [Expr("name", name) for name in self._select_names(FACTOR, LOGICAL)]
        level_counts = count_levels(self.rows, factors, self.column_types)
        for name in self.automatic_columns:
            if name in self.numeric_summaries:
                self._preprocess_numeric(name, self.numeric_summaries[name])
            else:
                self._preprocess_factor(name, level_counts[Expr("name", name)])
        for expr in factors:
            missing_count = level_counts[expr].missing_count
            if missing_count and expr.value not in self.automatic_columns:
                self._log_missing_values(expr.value, missing_count, "a level")
        self._add_missing_indicators()
        return self.result

    def _select_names(self, *selected_types: str) -> list[str]:
        return [
            name for name, column_type in self.column_types.items() if column_type in selected_types
        ]

    def _log_step(self, name: str, action: str, detail: str) -> None:
        self.result.steps.append((name, action, detail))

    def _exclude_column(self, name: str, reason: str) -> None:
        self.result.removed_labels.add(quote(name))
        self._log_step(name, EXCLUDED_COLUMN, reason)

    def _add_variables(self, name: str, exprs: Iterable[Expr]) -> None:
        self.result.added_variables.setdefault(name, []).extend(exprs)

    def _replace_column(self, name: str, expr: Expr) -> None:
        self.result.removed_labels.add(quote(name))
        self._add_variables(name, [expr])

    def _count_levels(self, expr: Expr) -> LevelCounts:
        formula = replace(self.formula, variables={"": expr})
        column_types = infer_column_types(self.source, formula)
        return count_levels(self.rows, [expr], column_types)[expr]

    def _preprocess_factor(self, name: str, counts: LevelCounts) -> bool:
        """Exclude the factor `name`, or log how its levels change. Return whether it is kept."""
        merged = counts.merged
        grouped = merged.group_infrequent(self.formula.level_grouping)
        observed_level_count = sum(map(bool, grouped.levels.values()))
        are_all_levels_rare = observed_level_count == 1 and len(merged.levels) > 2
        reason = None
        if not observed_level_count:
            reason = "empty"
        elif is_text_identifier(merged) or are_all_levels_rare:
            reason = _describe_unique_levels(list(merged.levels)[:_MAX_INSPECTED_LEVELS])
        elif observed_level_count == 1 and not merged.missing_count:
            reason = "constant"
        if reason is not None:
            self._exclude_column(name, reason)
            return False
        merged_count = len(counts.levels) - len(merged.levels)
        if merged.missing_count > counts.missing_count:
            merged_count -= 1  # a blank level became a missing value
        if merged_count:
            detail = f"{merged_count:,} of {len(counts.levels):,} spellings"
            self._log_step(name, MERGED_LEVELS, detail)
        if grouped is not merged:
            rare_count = len(merged.levels) - len(grouped.levels) + 1
            detail = f"the rarest {rare_count:,} of {len(merged.levels):,} levels"
            self._log_step(name, GROUPED_LEVELS, detail)
        if merged.missing_count:
            self._log_missing_values(name, merged.missing_count, "a level")
        return True

    def _preprocess_numeric(self, name: str, summary: NumericSummary) -> None:
        """Exclude, convert or expand the numeric or date column `name`, if it needs that."""
        column = Expr("name", name)
        is_only_input = len(self.formula.inputs) == 1
        if summary.missing_count == self.rows.row_count:
            self._exclude_column(name, "empty")
        elif summary.low == summary.high and summary.missing_count:  # a flag: one value or missing
            # A level's name would disclose a value that few rows share, and is.na() stores none.
            is_shared = self.rows.row_count - summary.missing_count >= MIN_SHARED_ROWS
            self._replace_column(name, _make_call("factor" if is_shared else "is.na", column))
            self._log_missing_values(name, summary.missing_count, "a level")
        elif summary.low == summary.high:
            self._exclude_column(name, "constant")
        elif self.column_types[name] == DATE:
            calendar_parts = dict(self._select_calendar_parts(name, summary))
            self._add_variables(name, calendar_parts.values())
            self._log_step(name, AS_DATE, ", ".join(["trend", *calendar_parts]))
        elif not is_only_input and is_numeric_identifier(self.rows, name, summary):
            self._exclude_column(name, "identifier")
        elif is_categorical_code(self.rows, name, summary):
            factor = _make_call("factor", column)
            is_retained = self._preprocess_factor(name, self._count_levels(factor))
            if is_retained:
                self._replace_column(name, factor)
                self._log_step(name, AS_FACTOR, "its numbers are codes")

    def _get_zone_arguments(self, name: str) -> list[Expr]:
        """Return the `tz` argument for the date column `name`, unless it is to be read in UTC."""
        schema = InputSchema.from_frame(self.source.head).columns.get(name)
        zone = infer_time_zone(self.source.head[name])
        if zone in (None, "UTC", MIXED_TIME_ZONES) or (
            schema and schema.time_zone == MIXED_TIME_ZONES
        ):
            return []
        return [Expr("keyword", "tz", (Expr("text", zone),))]

    def _select_calendar_parts(
        self, name: str, summary: NumericSummary
    ) -> Iterator[tuple[str, Expr]]:
        """Yield the name and the expression of each calendar part that the dates can support."""
        zone_arguments = self._get_zone_arguments(name)

        def make_part_call(part: str) -> Expr:
            return _make_call(part, Expr("name", name), *zone_arguments)

        def count_distinct(part: str) -> int:
            return len(self._count_levels(_make_call("factor", make_part_call(part))).levels)

        duration_days = summary.high - summary.low
        is_daily = count_distinct("mday") >= min(_MIN_DAYS_OF_MONTH, duration_days)
        for part, cycle_days in _CYCLE_DAYS.items():
            if part in _TREE_ONLY_PARTS and not self.for_trees:
                continue
            if duration_days < _MIN_CYCLES * cycle_days or (part in _DAY_PARTS and not is_daily):
                continue
            level_count = count_distinct("month" if part == "yday" else part)
            if 1 < level_count <= self.rows.row_count / _MIN_ROWS_PER_LEVEL:
                call = make_part_call(part)
                yield part, call if self.for_trees else _make_call("factor", call)

    def _add_missing_indicators(self) -> None:
        """Add one indicator for each set of numeric columns that are missing in the same rows."""
        incomplete_columns = {
            name for name, summary in self.numeric_summaries.items() if summary.missing_count
        }
        if not incomplete_columns:
            return
        incomplete_exprs = [
            fit_transforms(expr, self.rows, self.column_types)
            for label, expr in self.formula.variables.items()
            if label not in self.result.removed_labels
            and incomplete_columns.intersection(get_column_names(expr))
        ]
        numeric_exprs = [
            expr for expr in incomplete_exprs if not is_factor(expr, self.source, self.column_types)
        ]
        treatment = "routed" if self.for_trees else "filled and marked"
        names_by_pattern = defaultdict(list)
        for name in get_column_names(*numeric_exprs):
            if name in incomplete_columns:
                summary = self.numeric_summaries[name]
                self._log_missing_values(name, summary.missing_count, treatment)
                names_by_pattern[summary.missing_pattern].append(name)
        if not self.for_trees:
            for names in names_by_pattern.values():
                self._add_variables(names[0], [_build_missing_indicator(names)])

    def _log_missing_values(self, name: str, missing_count: int, treatment: str) -> None:
        schema = InputSchema.from_frame(self.source.head).columns.get(name)
        detail = f"{missing_count:,} of {self.rows.row_count:,} rows"
        if schema and schema.missing_codes:
            detail += f", with {format_names(schema.missing_codes)}"
        self._log_step(name, MISSING_VALUES, f"{detail}: {treatment}")
