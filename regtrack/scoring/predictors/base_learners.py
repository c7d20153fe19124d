"""The smooth models that initialize boosting. Each takes the same feature matrix as the trees."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from ..serialization import stored_field, stored_record


@stored_record("additive")
class AdditiveLearner:
    """An additive model of piecewise-linear curves, each constant beyond its outer knots.

    Attributes
    ----------
    constant : float
        The intercept.
    columns : numpy.ndarray
        The index of each curve's feature.
    edges : numpy.ndarray
        Curve i occupies `edges[i]:edges[i + 1]` of `knots` and `knot_values`.
    knots : numpy.ndarray
        The curves' knots, concatenated. A factor's knots are its codes.
    knot_values : numpy.ndarray
        The curves' values at `knots`.
    missing_effects : numpy.ndarray
        Each curve's value where its feature is missing.
    """

    constant: float = stored_field("constant")
    columns: np.ndarray = stored_field("columns")
    edges: np.ndarray = stored_field("edges")
    knots: np.ndarray = stored_field("knots")
    knot_values: np.ndarray = stored_field("heights")
    missing_effects: np.ndarray = stored_field("at_gaps")

    @classmethod
    def from_curves(
        cls, constant: float, curves: Mapping[int, tuple[np.ndarray, np.ndarray]]
    ) -> Self:
        """Build the model from each feature's `(knots, values)`.

        `values` has one element per knot, followed by the effect of a missing value.
        """
        return cls(
            constant=constant,
            columns=np.array(list(curves), dtype=int),
            edges=np.cumsum([0, *(len(knots) for knots, _ in curves.values())]),
            knots=np.concatenate([[], *(knots for knots, _ in curves.values())]),
            knot_values=np.concatenate([[], *(values[:-1] for _, values in curves.values())]),
            missing_effects=np.array([values[-1] for _, values in curves.values()], dtype=float),
        )

    def get_curve(self, curve_index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a curve's knots, and its values at them."""
        knot_slice = slice(self.edges[curve_index], self.edges[curve_index + 1])
        return self.knots[knot_slice], self.knot_values[knot_slice]

    def compute_effects(self, x: np.ndarray) -> np.ndarray:
        """Return the curves' values at `x`, as an array of shape (curve count, row count)."""
        effects = np.empty((len(self.columns), len(x)))
        for curve_index, column in enumerate(self.columns.tolist()):
            effects[curve_index] = np.interp(x[:, column], *self.get_curve(curve_index))
        return np.where(np.isnan(effects), self.missing_effects[:, None], effects)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return one prediction per row of the feature matrix `x`."""
        return self.constant + self.compute_effects(x).sum(axis=0)

    @property
    def parameter_count(self) -> int:
        """The number of fitted values."""
        return self.knots.size


@stored_record("network")
class RandomFeatureLearner:
    """A linear model of transformed inputs, and of random ReLU features of those inputs.

    Attributes
    ----------
    inputs : AdditiveLearner
        The curves that transform the features, and the intercept.
    directions : numpy.ndarray
        The ReLU features' weights, of shape (input count, ReLU count).
    offsets : numpy.ndarray
        The ReLU features' biases.
    slopes : numpy.ndarray
        The coefficients of the inputs, followed by those of the ReLU features.
    """

    inputs: AdditiveLearner = stored_field("inputs")
    directions: np.ndarray = stored_field("directions")
    offsets: np.ndarray = stored_field("offsets")
    slopes: np.ndarray = stored_field("slopes")

    def compute_features(self, x: np.ndarray) -> np.ndarray:
        """Return a matrix of the transformed inputs, followed by the ReLU features."""
        inputs = self.inputs.compute_effects(x).T
        return np.hstack([inputs, np.maximum(inputs @ self.directions + self.offsets, 0)])

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return one prediction per row of the feature matrix `x`."""
        return self.inputs.constant + self.compute_features(x) @ self.slopes

    @property
    def parameter_count(self) -> int:
        """The number of fitted coefficients."""
        return self.slopes.size


BaseLearner = AdditiveLearner | RandomFeatureLearner
