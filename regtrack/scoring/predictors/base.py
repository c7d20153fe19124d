"""The interfaces of fitted predictors and their intervals."""

from collections.abc import Iterator
from typing import ClassVar, Protocol, Self

import numpy as np

from ..design import Design, Interval, VariableValues


class Predictor:
    """The fitted function from a design's variables to predictions.

    A subclass is a `stored_record`.

    Attributes
    ----------
    includes_offset : bool
        Whether `predict` applies the offset. Otherwise the scorer adds it.
    packages : tuple of str
        The packages that `predict` needs, besides NumPy and pandas.
    """

    includes_offset: ClassVar[bool] = False
    packages: ClassVar[tuple[str, ...]] = ()

    def predict(self, design: Design, values: VariableValues) -> np.ndarray:
        """Return one prediction per row, on the link scale."""
        raise NotImplementedError

    def with_estimators(self, estimators: Iterator[object]) -> Self:
        """Return a copy that holds its third-party estimators, consumed from `estimators`.

        These are stored separately, in the order of `Scorer.estimators`.
        """
        return self


class Intervals(Protocol):
    """Parametric confidence and prediction intervals."""

    def compute_bounds(
        self,
        design: Design,
        values: VariableValues,
        predictions: np.ndarray,
        interval: Interval,
        level: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's lower and upper bounds, on the link scale as `predictions` is."""
