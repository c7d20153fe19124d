"""An in-memory sample of rows, shared by prediction intervals and explanations."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from ...scoring.columns.arrays import NUMBER, Column, Columns, Levels
from ...scoring.formula.parser import Expr, get_column_names, get_function_name
from ...scoring.rounding import is_shared, round_rare_knots
from ...scoring.runtime.scorer import Scorer
from .cache import Cache
from .rows import RowSelection
from .table import Block

# These limits are judgements.
MAX_SAMPLE_ROWS = 20_000  # bounds the time that intervals and explanations take
_MAX_BACKGROUND_ROWS = 32  # bounds the cost of contributions, and the size of a saved model
_MIN_ROWS_PER_VALUE = 5  # rows behind each background value, so that it discloses no single row
_MAX_DISCRETE_VALUES = 20  # distinct values up to which a numeric column may be discrete
_FALLBACK_LEVEL_COUNT = 3  # the most frequent levels that are used if every level is rare

_LEVEL_FUNCTIONS = ("factor", "as.factor", "relevel", "interaction")

# Synthetic rows by input column: floats for numbers and dates, and level names for factors.
BackgroundData = Mapping[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class RowSample:
    """Sampled rows, sorted by split id and in random order within a split."""

    rows: RowSelection  # `block.positions` refers to this selection's table
    block: Block
    cache: Cache = field(default_factory=Cache)

    @classmethod
    def from_rows(cls, rows: RowSelection) -> Self:
        """Return the cached sample of at most `MAX_SAMPLE_ROWS` of `rows`."""
        return rows.table.cache.get_or_compute(
            (cls.from_rows, rows.cache_key), lambda: cls._draw_sample(rows)
        )

    @classmethod
    def _draw_sample(cls, rows: RowSelection) -> Self:
        if not rows.table.source.is_in_memory:
            rows = rows.sample(MAX_SAMPLE_ROWS)
        table = rows.table
        generator = np.random.default_rng([table.seed, 3])
        positions = generator.permutation(rows.positions)[:MAX_SAMPLE_ROWS]
        positions = positions[np.argsort(table.split_ids[positions], kind="stable")]
        columns = table.source.partitions[0].take(positions)
        block = Block(
            columns=columns,
            split_ids=table.split_ids[positions],
            positions=positions,
            weights=columns.get(table.weights_column, NUMBER) if table.weights_column else None,
        )
        return cls(rows=rows, block=block)

    @property
    def row_count(self) -> int:
        """The number of sampled rows."""
        return self.block.columns.row_count

    @cached_property
    def shuffled_indices(self) -> np.ndarray:
        """A fixed random permutation of the sample's row indices."""
        return np.random.default_rng(0).permutation(self.row_count)

    def get_column(self, name: str) -> Column:
        """Return the sampled values of the column `name`."""
        return self.cache.get_or_compute(
            (RowSample.get_column, name),
            lambda: self.block.columns.get(name, self.get_column_type(name)),
        )

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value for `key` from `cache`, which all models of a study share."""
        return self.cache.get_or_compute(key, compute)

    def get_column_type(self, name: str) -> str:
        """Return the type of the column `name` in the source."""
        return self.rows.table.source.get_column_types([name])[name]

    def replace_columns(self, indices: np.ndarray, replacements: Mapping[str, Column]) -> Columns:
        """Return the sample's rows at `indices`, with the columns in `replacements` replaced."""

        def read_column(name: str, column_type: str) -> Column:
            if name in replacements:
                return replacements[name]
            if column_type == self.get_column_type(name):
                return self.get_column(name)[indices]
            return self.block.columns.get(name, column_type)[indices]

        return Columns.from_synthetic(len(indices), read_column)

    def build_background(self, scorer: Scorer) -> BackgroundData:
        """Return synthetic rows: each column's representative values, permuted independently."""
        row_count = int(np.clip(self.row_count // _MIN_ROWS_PER_VALUE, 1, _MAX_BACKGROUND_ROWS))
        design = scorer.design
        factors = [
            variable.expr for variable in design.variables.values() if variable.levels is not None
        ]
        factor_columns = set(get_column_names(*factors))
        level_columns = _find_level_columns(factors)
        generator = np.random.default_rng(0)
        background = {}
        for name in design.inputs:
            # A number must be an observed value if it is used inside factor(), or if a
            # third-party estimator may treat it as a level.
            if name in level_columns:
                max_levels = np.inf
            elif name in factor_columns or scorer.estimators:
                max_levels = _MAX_DISCRETE_VALUES
            else:
                max_levels = 0
            values = self._get_representative_values(
                name, design.column_types[name], row_count, max_levels
            )
            background[name] = generator.permutation(values)
        return background

    def _get_representative_values(
        self, name: str, column_type: str, count: int, max_levels: float
    ) -> np.ndarray:
        columns = self.block.columns
        return self.cache.get_or_compute(
            (_compute_representative_values, name, column_type, count, max_levels),
            lambda: _compute_representative_values(
                columns.get(name, column_type), count, max_levels
            ),
        )


def convert_background_to_columns(background: BackgroundData) -> Columns:
    """Return `background` as `Columns`, which a design can evaluate."""
    text_values = {name: values for name, values in background.items() if values.dtype == object}
    text_columns = Columns(pd.DataFrame(text_values))

    def read_column(name: str, column_type: str) -> Column:
        if background[name].dtype == object:
            return text_columns.get(name, column_type)
        return background[name]

    return Columns.from_synthetic(max(map(len, background.values()), default=1), read_column)


def _find_level_columns(factors: Iterable[Expr]) -> set[str]:
    """Return the columns whose values name the levels of `factors`, as in `factor(x)`."""
    names = set()
    for expr in factors:
        if expr.op == "name":
            names.add(expr.value)
        elif expr.op == "group" or get_function_name(expr) in _LEVEL_FUNCTIONS:
            names |= _find_level_columns(expr.args)
    return names


def _select_frequent_codes(column: Levels) -> np.ndarray:
    """Return the codes of the rows whose level is frequent. A rare level may identify a person."""
    codes = column.codes[column.codes >= 0]
    counts = np.bincount(codes)
    is_frequent = counts[codes] >= _MIN_ROWS_PER_VALUE
    if not is_frequent.any():
        is_frequent = np.isin(codes, np.argsort(-counts)[:_FALLBACK_LEVEL_COUNT])
    return codes[is_frequent]


def _compute_representative_values(column: Column, count: int, max_levels: float) -> np.ndarray:
    """Return the mean, or the median level, of each of `count` equal-frequency bins.

    A numeric column that repeats at most `max_levels` distinct values is treated as a factor.
    """
    values = _select_frequent_codes(column) if isinstance(column, Levels) else column
    values = np.sort(values[~np.isnan(values)])
    if not values.size:
        return np.full(count, None if isinstance(column, Levels) else np.nan)
    medians = values[((np.arange(count) + 0.5) * len(values) / count).astype(int)]
    if isinstance(column, Levels):
        return np.array(column.names, dtype=object)[medians]
    if max_levels and len(np.unique(values)) <= min(max_levels, len(values) / 2):
        shared_values = values[is_shared(values, values)]
        if shared_values.size:  # a rare value is replaced by the next one that several rows share
            return shared_values.take(shared_values.searchsorted(medians), mode="clip")
        if max_levels == np.inf:  # the model stores these values anyway, as level names
            return medians
    # A column with many missing values has fewer bins, so that no mean is one row's value.
    bin_count = int(np.clip(len(values) // _MIN_ROWS_PER_VALUE, 1, count))
    mean = values.mean()
    cumulative_sums = np.append(0, np.cumsum(values - mean))
    bin_edges = np.linspace(0, len(values), bin_count + 1)
    edge_sums = np.interp(bin_edges, np.arange(len(cumulative_sums)), cumulative_sums)
    bin_means = np.clip(mean + np.diff(edge_sums) * bin_count / len(values), values[0], values[-1])
    if len(values) < _MIN_ROWS_PER_VALUE:
        bin_means = round_rare_knots(bin_means, values)
    return bin_means[np.arange(count) * bin_count // count]
