"""Level counts of factors, with merging of spellings and grouping of infrequent levels."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property

import numpy as np

from ...scoring.columns.levels import MISSING_LEVEL, OTHER_LEVEL, fold_case_and_whitespace
from ...scoring.columns.numbers import MISSING_TOKENS
from ...scoring.formula.evaluation import evaluate
from ...scoring.formula.parser import Expr, get_column_names
from ...scoring.formula.terms import LevelGrouping
from ..table.rows import RowSelection
from ..table.table import Block, Table

# A level with this fraction of the rows is never infrequent, so that a small table keeps its
# levels. The value is a judgement.
_MAX_INFREQUENT_FRACTION = 0.01


@dataclass(frozen=True, kw_only=True)
class _PartialCounts:
    """A factor's level counts in one split of one block."""

    split_id: int
    names: tuple[str, ...]
    order: str  # as in `Levels`
    counts: np.ndarray  # of missing values, and then of each level in `names`


@dataclass(frozen=True, kw_only=True)
class LevelCounts:
    """The row count of each level, in level order, and the count of missing values."""

    levels: dict[str, int]
    missing_count: int

    @cached_property
    def merged(self) -> LevelCounts:
        """The counts after merging levels that differ only in case or whitespace.

        A merged level is named by its most frequent spelling. A blank level counts as missing.
        """
        spellings_by_key: dict[str, list[str]] = {}
        for name in self.levels:
            spellings_by_key.setdefault(fold_case_and_whitespace(name), []).append(name)
        blank_count = sum(self.levels[name] for name in spellings_by_key.pop("", ()))
        levels = {
            max(names, key=self.levels.__getitem__): sum(self.levels[name] for name in names)
            for names in spellings_by_key.values()
        }
        return LevelCounts(levels=levels, missing_count=self.missing_count + blank_count)

    def group_infrequent(self, grouping: LevelGrouping | None) -> LevelCounts:
        """Combine infrequent levels, and those beyond `grouping.max_levels`, into one level."""
        if grouping is None:
            return self
        row_count = sum(self.levels.values())
        min_count = min(grouping.min_frequency, _MAX_INFREQUENT_FRACTION * row_count)
        levels_by_frequency = sorted(self.levels, key=lambda name: -self.levels[name])
        top_levels = set(levels_by_frequency[: grouping.max_levels])
        # The model server must know of a level such as None, which CSV turns into a missing value.
        retained = {
            name: count
            for name, count in self.levels.items()
            if (count >= min_count and name in top_levels) or name.lower() in MISSING_TOKENS
        }
        other_count = row_count - sum(retained.values())
        if len(self.levels) - len(retained) < 2 or other_count < grouping.min_frequency:
            return self
        return replace(self, levels=retained)._with_reserved_level(OTHER_LEVEL, other_count)

    def with_missing_level(self) -> LevelCounts:
        """Return the counts with a level for the missing values, if there are any."""
        if not self.missing_count:
            return self
        return self._with_reserved_level(MISSING_LEVEL, self.missing_count)

    def _with_reserved_level(self, name: str, count: int) -> LevelCounts:
        """Add `count` rows to the level `name`, which the data may already have in any case."""
        name = next((level for level in self.levels if level.lower() == name), name)
        return replace(self, levels=self.levels | {name: self.levels.get(name, 0) + count})


def count_levels(
    rows: RowSelection, exprs: Sequence[Expr], column_types: dict[str, str]
) -> dict[Expr, LevelCounts]:
    """Return the level counts in `rows` of each factor in `exprs`. All folds share one pass."""
    table = rows.table

    def count_uncached(uncached_exprs: list[Expr]) -> dict[Expr, LevelCounts]:
        partials_by_expr = table.cache.get_or_compute_many(
            (_count_levels_by_split,),
            uncached_exprs,
            lambda unscanned_exprs: _count_levels_by_split(table, unscanned_exprs, column_types),
        )
        return {
            expr: _sum_partial_counts(partials, rows.split_ids)
            for expr, partials in partials_by_expr.items()
        }

    return table.cache.get_or_compute_many((count_levels, rows.split_ids), exprs, count_uncached)


def _count_levels_by_split(
    table: Table, exprs: list[Expr], column_types: dict[str, str]
) -> dict[Expr, list[_PartialCounts]]:
    """Count the levels of `exprs` in each training split of each block."""

    def count_block(expr: Expr, block: Block) -> Iterator[_PartialCounts]:
        levels = evaluate(expr, block.columns.make_reader(column_types))
        for split_id, split_rows in block.iter_splits():
            counts = np.bincount(levels.codes[split_rows] + 1, minlength=len(levels.names) + 1)
            yield _PartialCounts(
                split_id=split_id, names=levels.names, order=levels.order, counts=counts
            )

    rows = RowSelection.from_training_splits(table.select_columns(get_column_names(*exprs)))
    results = rows.map(lambda block: [list(count_block(expr, block)) for expr in exprs], len(exprs))
    return {
        expr: [partial for result in results for partial in result[index]]
        for index, expr in enumerate(exprs)
    }


def _sum_partial_counts(partials: list[_PartialCounts], split_ids: tuple[int, ...]) -> LevelCounts:
    """Sum the elements of `partials` that belong to `split_ids`."""
    counts: Counter[str] = Counter()
    missing_count = 0
    for partial in partials:
        if partial.split_id in split_ids:
            missing_count += int(partial.counts[0])
            codes = partial.counts[1:].nonzero()[0].tolist()
            counts.update({partial.names[code]: int(partial.counts[code + 1]) for code in codes})
    largest = max(partials, key=lambda partial: len(partial.names))
    names = [name for name in largest.names if name in counts]
    if len(names) < len(counts):  # partitions hold different levels
        names = sorted(counts, key=Decimal if largest.order == "number" else str)
    if largest.order == "logical":  # as in R, both levels are retained even if one is absent
        names = list(largest.names)
    return LevelCounts(levels={name: counts[name] for name in names}, missing_count=missing_count)
