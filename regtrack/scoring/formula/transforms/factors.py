"""Conversion to and from factors: `factor`, `relevel`, `interaction` and `as.numeric`."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, override

import numpy as np
import pandas as pd

from ....errors import DataError, FormulaError, suggest_name
from ...columns.arrays import Column, Levels, as_levels, as_numbers, format_level, is_missing
from ...columns.levels import encode_levels
from .base import VARIADIC, TrainingArgument, Transform, fitted_field

# With more pairs of levels than this, an interaction lists only those that occur. A judgement.
_MAX_ENUMERATED_PAIRS = 10_000


@dataclass(frozen=True)
class AsFactor(Transform):
    """`factor(x, levels, labels)`. If `levels` is passed, any other value is missing."""

    function_names = ("factor", "as.factor")
    accepts_factors = True
    levels: tuple[str, ...] | tuple[float, ...] | tuple[bool, ...] = ()
    labels: tuple[str, ...] | tuple[float, ...] = ()

    @property
    @override
    def determines_missingness(self) -> bool:
        return bool(self.levels)

    @override
    def check_arguments(self, label: str, input_count: int) -> None:
        if len(set(self.levels)) < len(self.levels):
            raise FormulaError(f"{label}: a level is listed twice in levels.")
        if self.labels and len(self.labels) != len(self.levels):
            raise FormulaError(
                f"{label}: labels needs one label for each element of levels; got "
                f"{len(self.labels)} for {len(self.levels)}."
            )

    @override
    def apply(self, x: Column) -> Levels:
        if not self.levels:
            return as_levels(x)
        level_names = tuple(map(format_level, self.levels))
        codes = encode_levels(as_levels(x), level_names, merges_spellings=False)
        codes = np.where(codes < len(self.levels), codes, -1)
        return make_labelled_factor(codes, self.labels or self.levels)


def make_labelled_factor(codes: np.ndarray, labels: tuple[object, ...]) -> Levels:
    """Return a factor from each row's index in `labels`, or -1. Equal labels form one level."""
    names = [format_level(label) for label in labels]
    code_by_name = {name: code for code, name in enumerate(dict.fromkeys(names))}
    merged_codes = np.array([*map(code_by_name.get, names), -1])
    return Levels(merged_codes[codes], tuple(code_by_name), "given")


@dataclass(frozen=True)
class Interaction(Transform):
    """`interaction(x, ...)`: a factor with one level per combination of the arguments' levels."""

    function_names = ("interaction",)
    data_parameters = ("x", VARIADIC)
    accepts_factors = True
    drop: bool = True  # ignored, since a model always drops unused levels
    sep: str = "."

    @override
    def apply(self, *inputs: Column) -> Levels:
        return reduce(self._cross_factors, map(as_levels, inputs))

    def _cross_factors(self, first: Levels, second: Levels) -> Levels:
        first_count = len(first.names)
        pair_count = first_count * len(second.names)
        has_missing = is_missing(first) | is_missing(second)
        pair_codes = first.codes.astype(int) + first_count * second.codes.astype(int)
        if pair_count <= _MAX_ENUMERATED_PAIRS:
            listed_codes = np.arange(pair_count)
        else:
            listed_codes = np.unique(pair_codes[~has_missing])
        labels = tuple(
            first.names[code % first_count] + self.sep + second.names[code // first_count]
            for code in listed_codes
        )
        codes = np.where(has_missing, -1, listed_codes.searchsorted(pair_codes))
        return make_labelled_factor(codes, labels)


@dataclass(frozen=True)
class AsNumeric(Transform):
    """`as.numeric(x)`. As in R, a factor gives its 1-based codes, and numeric text its values."""

    function_names = ("as.numeric", "as.double")
    accepts_factors = True
    training_levels: tuple[str, ...] = fitted_field("ordered", default=())

    @override
    def fit(self, label: str, *inputs: TrainingArgument) -> Self:
        factor = inputs[0].get_levels()
        if factor is None or factor.order == "logical":
            return self
        with suppress(ValueError):  # raised unless every level is numeric text
            if factor.order == "text" and np.array(factor.names, dtype=float).size:
                return self
        return replace(self, training_levels=factor.names)

    @override
    def apply(self, x: Column) -> np.ndarray:
        if self.training_levels:
            codes = encode_levels(as_levels(x), self.training_levels, merges_spellings=False)
            is_training_level = (codes >= 0) & (codes < len(self.training_levels))
            return np.where(is_training_level, codes + 1.0, np.nan)
        if (numbers := as_numbers(x)) is not None:
            return numbers
        factor = as_levels(x)
        return factor.lookup(pd.to_numeric(list(factor.names), errors="coerce"), np.nan)


@dataclass(frozen=True)
class Relevel(Transform):
    """`relevel(x, ref)`, which makes `ref` the base level."""

    function_names = ("relevel",)
    accepts_factors = True
    ref: str | float  # a level's name or, as in R, its 1-based position

    @override
    def apply(self, x: Column) -> Levels:
        return as_levels(x)

    @override
    def check_arguments(self, label: str, input_count: int) -> None:
        if isinstance(self.ref, float) and (self.ref < 1 or not self.ref.is_integer()):
            raise FormulaError(
                f"{label}: a number as ref is a position, 1, 2, 3... Put a level's name in quotes."
            )

    @override
    def order_levels(self, levels: list[str], label: str, strict: bool) -> list[str]:
        level_by_position = dict(enumerate(levels, 1))
        base_level = self.ref if isinstance(self.ref, str) else level_by_position.get(int(self.ref))
        if strict and base_level not in levels:
            raise DataError(f"{label}: there is no such level. {suggest_name(self.ref, levels)}")
        return sorted(levels, key=lambda level: level != base_level)
