"""`bs` and `ns`: B-splines and natural cubic splines, with the columns of R's `splines` package."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, override

import numpy as np

from ....errors import DataError, FormulaError
from .base import TrainingArgument, Transform, argument_field, check_integer_argument, fitted_field

if TYPE_CHECKING:
    from scipy.interpolate import PPoly

# The degrees of freedom or knots of a spline, and its polynomial degree. Both are judgements.
MAX_DF = 500
_MAX_DEGREE = 10
# A second derivative below this fraction of the largest is rounding error. An empirical choice.
_CURVATURE_TOLERANCE = 1e-10


def to_piecewise_polynomial(spline: Any, breakpoints: np.ndarray, degree: int) -> PPoly:
    """Convert a SciPy spline to its Taylor expansion at each breakpoint, which evaluates faster."""
    from scipy.interpolate import PPoly

    coefficients = [
        spline(breakpoints[:-1], order) / math.factorial(order) for order in range(degree, -1, -1)
    ]
    return PPoly(coefficients, breakpoints)


def extend_linearly(cubic: PPoly) -> PPoly:
    """Return `cubic` with a linear segment at each end, so that it extrapolates linearly."""
    from scipy.interpolate import PPoly

    lower, upper = cubic.x[[0, -1]]
    width = upper - lower
    # A segment's coefficients are in descending powers: index 2 is its slope, and 3 its intercept.
    left_segment, right_segment = np.zeros((2, 4, 1, cubic.c.shape[2]))
    left_segment[2, 0] = cubic(lower, 1)
    left_segment[3, 0] = cubic(lower) - width * cubic(lower, 1)
    right_segment[2, 0] = cubic(upper, 1)
    right_segment[3, 0] = cubic(upper)
    coefficients = np.hstack([left_segment, cubic.c, right_segment])
    return PPoly(coefficients, [lower - width, *cubic.x, upper + width])


class _SplineMixin:
    """The methods that `bs` and `ns` share. Each declares its fields in R's argument order."""

    df: float
    knots: tuple[float, ...]
    intercept: bool
    boundary_knots: tuple[float, ...]
    fitted_knots: tuple[float, ...]  # the boundary knots, with the interior knots between them
    degree: float

    @property
    def _min_column_count(self) -> int:
        """The number of columns if there is no interior knot."""
        raise NotImplementedError

    def check_arguments(self, label: str, input_count: int) -> None:
        check_integer_argument(label, "the degree", self.degree, 1, _MAX_DEGREE)
        check_integer_argument(label, "df", self.df or 1.0, 1, MAX_DF)
        check_integer_argument(label, "the number of knots", float(len(self.knots)), 0, MAX_DF)
        boundary = self.boundary_knots
        if boundary and (len(boundary) != 2 or len(set(boundary)) != 2):
            raise FormulaError(f"{label}: Boundary.knots must be two different numbers.")
        if not np.isfinite([*self.knots, *boundary]).all():
            raise FormulaError(f"{label}: the knots must be finite.")

    def fit(self, label: str, *inputs: TrainingArgument) -> Self:
        x = inputs[0].get_sorted_values()
        lower, upper = sorted(self.boundary_knots) or x[[0, -1]].tolist()
        x = x[(x >= lower) & (x <= upper)]
        if lower == upper or not x.size:
            raise DataError(f"{label} needs two distinct values or more, inside its boundary.")
        interior_knots = sorted(self.knots)
        if not interior_knots and self.df > self._min_column_count:
            interior_count = int(self.df) - self._min_column_count
            probabilities = np.linspace(0, 1, interior_count + 2)[1:-1]
            interior_knots = np.quantile(x, probabilities).tolist()
        if interior_knots and (interior_knots[0] < lower or interior_knots[-1] > upper):
            raise DataError(
                f"{label} has a knot outside {lower:g} to {upper:g}, the range of its training "
                "rows. Move the knot, or set Boundary.knots."
            )
        fitted_knots = (lower, *interior_knots, upper)
        return replace(self, fitted_knots=fitted_knots)  # type: ignore[type-var]

    def get_column_suffixes(self) -> tuple[str, ...]:
        column_count = len(self.fitted_knots) - 2 + self._min_column_count
        if column_count <= 1:
            return ("",)
        return tuple(str(index + 1) for index in range(column_count))

    def _build_b_spline_basis(self) -> PPoly:
        from scipy.interpolate import BSpline

        degree = int(self.degree)
        knots = np.pad(self.fitted_knots, degree, "edge")
        first_column = 0 if self.intercept else 1
        coefficients = np.eye(len(knots) - degree - 1)[:, first_column:]
        spline = BSpline(knots, coefficients, degree)
        return to_piecewise_polynomial(spline, np.unique(knots), degree)


@dataclass(frozen=True)
class BSplines(_SplineMixin, Transform):
    """`bs(x)`: a B-spline basis. The outermost polynomials extrapolate beyond the boundary."""

    function_names = ("bs",)
    is_standalone_term = True
    df: float = 0.0
    knots: tuple[float, ...] = ()
    degree: float = 3.0
    intercept: bool = False
    boundary_knots: tuple[float, ...] = argument_field("Boundary.knots", default=())
    fitted_knots: tuple[float, ...] = fitted_field("placed", default=())

    @property
    def _min_column_count(self) -> int:
        return int(self.degree) + int(self.intercept)

    @cached_property
    def _basis(self) -> PPoly:
        return self._build_b_spline_basis()

    @override
    def apply(self, x: np.ndarray) -> np.ndarray:
        return self._basis(x).T


@dataclass(frozen=True)
class NaturalSplines(_SplineMixin, Transform):
    """`ns(x)`: cubic B-splines constrained to be linear at and beyond the boundary knots."""

    function_names = ("ns",)
    is_standalone_term = True
    degree = 3.0
    df: float = 0.0
    knots: tuple[float, ...] = ()
    intercept: bool = False
    boundary_knots: tuple[float, ...] = argument_field("Boundary.knots", default=())
    fitted_knots: tuple[float, ...] = fitted_field("placed", default=())

    @property
    def _min_column_count(self) -> int:
        return 1 + int(self.intercept)

    @cached_property
    def _basis(self) -> PPoly:
        """The B-splines projected by QR onto the null space of the boundary constraints."""
        cubic = self._build_b_spline_basis()
        curvatures = cubic(cubic.x[[0, -1]], 2)
        # The sign of a rounding error in a zero would select another basis of the same space.
        max_curvatures = np.abs(curvatures).max(axis=1)[:, None]
        curvatures[np.abs(curvatures) < _CURVATURE_TOLERANCE * max_curvatures] = 0.0
        null_space = np.linalg.qr(curvatures.T, "complete")[0][:, 2:]
        cubic.c = np.ascontiguousarray(cubic.c @ null_space)
        return extend_linearly(cubic)

    @override
    def apply(self, x: np.ndarray) -> np.ndarray:
        return self._basis(x).T
