"""`is.na`."""

from dataclasses import dataclass
from typing import override

from ...columns.arrays import Column, Levels, is_missing, make_logical
from .base import Transform


@dataclass(frozen=True)
class IsMissing(Transform):
    """`is.na(x)`: a missing-value indicator."""

    function_names = ("is.na",)
    accepts_factors = True
    accepts_missing = True

    @override
    def apply(self, x: Column) -> Levels:
        return make_logical(is_missing(x))
