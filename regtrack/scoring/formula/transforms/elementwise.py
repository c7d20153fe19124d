"""Stateless elementwise functions."""

from dataclasses import dataclass
from typing import override

import numpy as np

from ...columns.arrays import Column
from .base import ArrayFunction, Transform

_FUNCTION_BY_NAME: dict[str, ArrayFunction] = {
    "log2": np.log2,
    "log10": np.log10,
    "log1p": np.log1p,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "floor": np.floor,
    "ceiling": np.ceil,
}
_INVERSE_BY_NAME: dict[str, ArrayFunction] = {
    "log2": np.exp2,
    "log10": lambda y: 10.0**y,
    "log1p": np.expm1,
    "sqrt": lambda y: np.maximum(y, 0) ** 2,  # clipped at 0, so that it is monotonic
}


@dataclass(frozen=True)
class AsIs(Transform):
    """`I(x)`, inside which operators are arithmetic and not term algebra."""

    function_names = ("I",)
    accepts_factors = True

    @override
    def apply(self, x: Column) -> Column:
        return x

    @override
    def get_inverse(self) -> ArrayFunction:
        return np.asarray


@dataclass(frozen=True)
class Log(Transform):
    """`log(x, base)`."""

    function_names = ("log",)
    base: float = np.e

    @override
    def apply(self, x: np.ndarray) -> np.ndarray:
        return np.log(x) / np.log(self.base)

    @override
    def get_inverse(self) -> ArrayFunction:
        return lambda y: np.exp(y * np.log(self.base))


@dataclass(frozen=True)
class Elementwise(Transform):
    """A function of one number that has no constant arguments."""

    function_names = tuple(_FUNCTION_BY_NAME)

    @override
    def apply(self, x: np.ndarray) -> np.ndarray:
        return _FUNCTION_BY_NAME[self.function_name](x)

    @override
    def get_inverse(self) -> ArrayFunction | None:
        return _INVERSE_BY_NAME.get(self.function_name)


@dataclass(frozen=True)
class ElementwiseExtremum(Transform):
    """`pmin(x, y)` and `pmax(x, y)`."""

    function_names = ("pmin", "pmax")
    data_parameters = ("x", "y")

    @override
    def apply(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.minimum(x, y) if self.function_name == "pmin" else np.maximum(x, y)
