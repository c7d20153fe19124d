"""An example transform: `relu(x)` is max(x - mean, 0), with the mean of the training rows."""

from dataclasses import dataclass, replace

import numpy as np

from .base import Transform, fitted_field


@dataclass(frozen=True)
class ReLU(Transform):
    function_names = ("relu",)
    power: float = 1.0
    knot: float = fitted_field("knot", default=0.0)

    def fit(self, label, x):
        return replace(self, knot=x.compute_sum(np.asarray) / x.compute_sum(np.ones_like))

    def apply(self, x):
        return np.maximum(x - self.knot, 0) ** self.power
