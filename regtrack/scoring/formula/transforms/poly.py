"""`poly`: polynomials that are orthonormal on the training rows.

They follow the three-term recurrence p[k+1] = ((x - center[k]) p[k] - norm[k] p[k-1]) / norm[k+1].
Its coefficients are fitted by the Stieltjes procedure, which needs only sums over the rows, and so
works on a cluster.
"""

import itertools
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, override

import numpy as np

from ....errors import DataError, LimitError
from .base import VARIADIC, TrainingArgument, Transform, check_integer_argument, fitted_field

# The degree of a polynomial. A judgement.
MAX_DEGREE = 25
# The combinations of exponents that a multivariate polynomial enumerates. A judgement.
MAX_PRODUCTS = 100_000
# Caps the exponent in the count of those combinations: 2**20 already exceeds `MAX_PRODUCTS`.
_MAX_COUNTED_VARIABLES = 20
# A norm below this fraction of the variable's scale is rounding error. An empirical choice.
_RANK_TOLERANCE = 1e-9
# At degree 1 the standard deviation is not yet known, so this fraction of the absolute mean is the
# scale. An empirical choice.
_MEAN_SCALE_FRACTION = 1e-4


@dataclass(frozen=True, kw_only=True)
class _Recurrence:
    """The recurrence coefficients of one variable."""

    centers: tuple[float, ...]
    norms: tuple[float, ...]  # from degree 0, so there is one more than there are centers

    def evaluate_basis(self, x: np.ndarray) -> list[np.ndarray]:
        """Return the polynomials at `x`, from degree 0."""
        basis = [np.full_like(x, 1 / self.norms[0])]
        for degree, center in enumerate(self.centers):
            previous_term = self.norms[degree] * basis[-2] if degree else 0.0
            basis.append(((x - center) * basis[-1] - previous_term) / self.norms[degree + 1])
        return basis

    def fit_next_degree(self, argument: TrainingArgument, label: str) -> _Recurrence:
        center = argument.compute_sum(lambda x: x * self.evaluate_basis(x)[-1] ** 2)
        unnormalized = _Recurrence(centers=(*self.centers, center), norms=(*self.norms, 1.0))
        norm = argument.compute_sum(lambda x: unnormalized.evaluate_basis(x)[-1] ** 2) ** 0.5
        scale = self.norms[1] if self.centers else abs(center) * _MEAN_SCALE_FRACTION
        if norm <= _RANK_TOLERANCE * scale:
            raise DataError(f"{label} needs more distinct values than its degree.")
        return replace(unnormalized, norms=(*self.norms, norm))


@dataclass(frozen=True)
class Poly(Transform):
    """`poly(x, ..., degree, raw)`.

    With several variables, the columns are the products of their polynomials whose total degree is
    at most `degree`.
    """

    function_names = ("poly", "polym")
    data_parameters = ("x", VARIADIC)
    is_standalone_term = True
    degree: float = 1.0
    raw: bool = False
    # The recurrence coefficients, concatenated over the variables.
    centers: tuple[float, ...] = fitted_field("centres", default=())
    norms: tuple[float, ...] = fitted_field("norms", default=())
    variable_count: int = fitted_field("variables", default=1)

    @override
    def check_arguments(self, label: str, input_count: int) -> None:
        check_integer_argument(label, "the degree", self.degree, 1, MAX_DEGREE)
        if (self.degree + 1) ** min(input_count, _MAX_COUNTED_VARIABLES) > MAX_PRODUCTS:
            raise LimitError(f"{label} has over {MAX_PRODUCTS:,} products, which is the limit.")

    def _list_column_degrees(self) -> list[tuple[int, ...]]:
        """Return each column's degree in each variable. The first variable varies fastest."""
        combinations = itertools.product(range(int(self.degree) + 1), repeat=self.variable_count)
        return [degrees[::-1] for degrees in combinations if 0 < sum(degrees) <= self.degree]

    @override
    def get_column_suffixes(self) -> tuple[str, ...]:
        suffixes = tuple(".".join(map(str, degrees)) for degrees in self._list_column_degrees())
        return suffixes if len(suffixes) > 1 else ("",)

    @override
    def fit(self, label: str, *inputs: TrainingArgument) -> Self:
        centers: tuple[float, ...] = ()
        norms: tuple[float, ...] = ()
        if not self.raw:
            for argument in inputs:
                row_count = max(argument.compute_sum(np.ones_like), 1.0)
                recurrence = _Recurrence(centers=(), norms=(row_count**0.5,))
                for _ in range(int(self.degree)):
                    recurrence = recurrence.fit_next_degree(argument, label)
                centers += recurrence.centers
                norms += recurrence.norms
        return replace(self, centers=centers, norms=norms, variable_count=len(inputs))

    @override
    def apply(self, *inputs: np.ndarray) -> np.ndarray:
        bases = [self._evaluate_univariate_basis(index, x) for index, x in enumerate(inputs)]
        columns = []
        for degrees in self._list_column_degrees():
            factors = [bases[index][degree - 1] for index, degree in enumerate(degrees) if degree]
            columns.append(reduce(np.multiply, factors))
        return np.array(columns)

    def _evaluate_univariate_basis(self, variable_index: int, x: np.ndarray) -> list[np.ndarray]:
        """Return one variable's polynomials at `x`, from degree 1."""
        degree = int(self.degree)
        if self.raw:
            return [x**power for power in range(1, degree + 1)]
        recurrence = _Recurrence(
            centers=self.centers[variable_index * degree :][:degree],
            norms=self.norms[variable_index * (degree + 1) :][: degree + 1],
        )
        return recurrence.evaluate_basis(x)[1:]
