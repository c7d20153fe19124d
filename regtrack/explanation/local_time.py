"""A date column's wall-clock time. All times are floats that count days from 1970-01-01."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
import pandas as pd

from ..data.table.sample import RowSample
from ..scoring.columns.dates import MIXED_TIME_ZONES, infer_time_zone
from ..scoring.design import Design
from ..scoring.formula.parser import Expr, get_column_names
from ..scoring.schema import InputSchema

_DAY = pd.Timedelta(days=1)
_UTC_NAMES = ("UTC", "Etc/UTC", "+00:00", "tzutc()")
_EPOCH = pd.Timestamp(0, unit="s")
ROUNDING_DAYS = 1e-8  # added before flooring, so that float error cannot put 08:00 in hour 7


@dataclass(frozen=True, kw_only=True)
class TimeConverter:
    """Converts between UTC and the time zone `zone`. With None, the two are the same."""

    zone: str | tzinfo | None = None
    is_local: bool = True  # False if the column had several UTC offsets and its zone is unknown

    def to_local(self, days: np.ndarray) -> np.ndarray:
        """Convert `days` from UTC to wall-clock time in `zone`."""
        if self.zone in (None, "UTC"):
            return days
        return _to_days(to_timestamps(days).tz_localize("UTC").tz_convert(self.zone))

    def to_utc(self, days: np.ndarray) -> np.ndarray:
        """Convert `days` from wall-clock time to UTC. An ambiguous time is read as DST."""
        if self.zone in (None, "UTC"):
            return days
        times = to_timestamps(days).tz_localize(
            self.zone, ambiguous=np.ones(len(days), bool), nonexistent="shift_forward"
        )
        return _to_days(times.tz_convert("UTC"))


def to_timestamps(days: np.ndarray) -> pd.DatetimeIndex:
    """Return naive timestamps, rounded to milliseconds."""
    return pd.DatetimeIndex(np.rint(days * 86_400_000).astype("M8[ms]")).as_unit("us")


def _to_days(times: pd.DatetimeIndex) -> np.ndarray:
    return ((times.tz_localize(None) - _EPOCH) / _DAY).to_numpy(dtype=float)


def find_time_converter(sample: RowSample, design: Design, name: str) -> TimeConverter:
    """Return the converter for the zone of column `name` or, if that is UTC, a formula's `tz=`."""
    head = sample.rows.table.source.head
    zone = getattr(head[name].dtype, "tz", None) or infer_time_zone(head[name])
    if zone is not None and str(zone) not in (*_UTC_NAMES, MIXED_TIME_ZONES):
        return TimeConverter(zone=zone)
    for variable in design.variables.values():
        formula_zone = next(_find_formula_zones(variable.expr, name), None)
        if formula_zone is not None:
            return TimeConverter(zone=formula_zone)
    schema = InputSchema.from_frame(head).columns.get(name)
    schema_zone = schema.time_zone if schema else None
    is_local = MIXED_TIME_ZONES not in (zone, schema_zone)
    return TimeConverter(zone=None if zone is None else "UTC", is_local=is_local)


def _find_formula_zones(expr: Expr, name: str) -> Iterator[str]:
    if name not in get_column_names(expr):
        return
    for argument in expr.args:
        if argument.op == "keyword" and argument.value == "tz":
            yield argument.args[0].value
        yield from _find_formula_zones(argument, name)


def to_month_index(days: np.ndarray) -> np.ndarray:
    """Return the number of complete months since January 1970. `days` must be finite."""
    return np.floor(days + ROUNDING_DAYS).astype("M8[D]").astype("M8[M]").astype(int)


def to_month_start(month_index: np.ndarray) -> np.ndarray:
    """Return the first day of each month, where `month_index` counts from January 1970."""
    return month_index.astype("M8[M]").astype("M8[D]").astype(float)


def move_to_month(days: np.ndarray, month_index: np.ndarray, keep_weekday: bool) -> np.ndarray:
    """Return the dates in `month_index` with the time of `days` and their position in the month.

    The position is the week and the weekday if `keep_weekday`. Otherwise it is proportional, so
    that a month's first and last days stay so.
    """
    original_month = to_month_index(days)
    day_index = np.floor(days + ROUNDING_DAYS) - to_month_start(original_month)
    shift = to_month_start(month_index) - to_month_start(original_month) - day_index
    if keep_weekday:
        return days + 7 * (np.ceil(shift / 7) + np.minimum(day_index // 7, 3))
    length_ratio = (_count_days(month_index) - 1) / (_count_days(original_month) - 1)
    return days + shift + np.round(day_index * length_ratio)


def _count_days(month_index: np.ndarray) -> np.ndarray:
    return to_month_start(month_index + 1) - to_month_start(month_index)
