"""The scale of a response, which is used to detect a change of units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, kw_only=True)
class ResponseScale:
    """Two measures of a response's scale. A change of units multiplies both.

    Attributes
    ----------
    magnitude : float
        The mean absolute value.
    spread : float
        The mean absolute deviation from the mean.
    """

    magnitude: float
    spread: float

    @classmethod
    def from_values(cls, values: np.ndarray) -> ResponseScale:
        """Compute the scale of `values`."""
        return cls(
            magnitude=float(np.abs(values).mean()),
            spread=float(np.abs(values - values.mean()).mean()),
        )

    @classmethod
    def from_list(cls, stored: Sequence[float]) -> ResponseScale:
        """Read the list that `to_list` returns."""
        magnitude, spread = stored
        return cls(magnitude=magnitude, spread=spread)

    def to_list(self) -> list[float]:
        """Return the stored form. Its order is part of the storage format."""
        return [self.magnitude, self.spread]

    def is_different_from(self, other: ResponseScale, factor: float) -> bool:
        """Return whether both measures of one scale exceed the other's by more than `factor`.

        A response that has only shifted keeps its spread, so it is not different.
        """
        first = np.array(self.to_list())
        second = np.array(other.to_list())
        return bool((first > factor * second).all() or (second > factor * first).all())
