"""The calendar components of a date, named and numbered as in lubridate."""

from dataclasses import dataclass
from typing import override

import numpy as np
import pandas as pd

from ....errors import FormulaError
from .base import ArrayFunction, Transform

_MILLISECONDS_PER_DAY = 86_400_000


def _count_elapsed_units(times: np.ndarray, unit: str, period: str) -> np.ndarray:
    """Return the complete `unit`s since the start of each `period`. Both are NumPy unit codes."""
    return (times.astype(f"M8[{unit}]") - times.astype(f"M8[{period}]")).astype(float)


_EXTRACTOR_BY_NAME: dict[str, ArrayFunction] = {
    "year": lambda times: times.astype("M8[Y]").astype(float) + 1970,
    "quarter": lambda times: _count_elapsed_units(times, "M", "Y") // 3 + 1,
    "week": lambda times: _count_elapsed_units(times, "D", "Y") // 7 + 1,
    "month": lambda times: _count_elapsed_units(times, "M", "Y") + 1,
    "yday": lambda times: _count_elapsed_units(times, "D", "Y") + 1,
    "mday": lambda times: _count_elapsed_units(times, "D", "M") + 1,
    "day": lambda times: _count_elapsed_units(times, "D", "M") + 1,
    # Sunday is 1, and 1970-01-01 was a Thursday.
    "wday": lambda times: (times.astype("M8[D]").astype(float) + 4) % 7 + 1,
    "hour": lambda times: _count_elapsed_units(times, "h", "D"),
    "minute": lambda times: _count_elapsed_units(times, "m", "h"),
}


@dataclass(frozen=True)
class CalendarPart(Transform):
    """A component of a date in the time zone `tz`. A naive date is represented as UTC."""

    function_names = tuple(_EXTRACTOR_BY_NAME)
    requires_dates = True
    tz: str = "UTC"

    @override
    def check_arguments(self, label: str, input_count: int) -> None:
        try:
            pd.Timestamp(0, tz=self.tz)
        except KeyError, ValueError:
            raise FormulaError(f"{label}: there is no time zone {self.tz!r}.") from None

    @override
    def apply(self, epoch_days: np.ndarray) -> np.ndarray:
        is_finite = np.isfinite(epoch_days)
        times = np.rint(np.where(is_finite, epoch_days, 0) * _MILLISECONDS_PER_DAY).astype("M8[ms]")
        if self.tz != "UTC":
            times = pd.DatetimeIndex(times, tz="UTC").tz_convert(self.tz).tz_localize(None).values
        return np.where(is_finite, _EXTRACTOR_BY_NAME[self.function_name](times), np.nan)
