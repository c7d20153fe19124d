"""Prediction from boosted trees, stored in LightGBM's text format, and their base learners."""

import re
from functools import cached_property
from typing import Any, override

import numpy as np

from ..design import Design, VariableValues
from ..serialization import stored_field, stored_record
from .base import Predictor
from .base_learners import BaseLearner
from .lightgbm_runtime import load_lightgbm
from .trees import build_tree_features, predict_in_blocks


def serialize_booster(booster: Any) -> str:
    """Return LightGBM's model text without `feature_infos`' minimum and maximum of each column.

    Prediction does not read them, and "none" is what LightGBM writes for an unused column.
    """
    feature_infos = "feature_infos=" + " ".join(["none"] * booster.num_feature())
    return re.sub(r"(?m)^feature_infos=.*", feature_infos, booster.model_to_string(), count=1)


@stored_record("boosted")
class BoostedTrees(Predictor):
    """The sum of each base learner times its weight, and each LightGBM booster times its scale."""

    packages = ("lightgbm",)

    base_learners: tuple[BaseLearner, ...] = stored_field("starts")
    weights: tuple[float, ...] = stored_field("weights")
    scales: tuple[float, ...] = stored_field("scales", default=())
    model_texts: tuple[str, ...] = stored_field("texts", default=())
    # Replaces `model_texts` in a cross-validation fold, to avoid the cost of serialization.
    trained_boosters: tuple[Any, ...] = stored_field(None, default=())

    @cached_property
    def boosters(self) -> tuple[Any, ...]:
        """The LightGBM `Booster` objects."""
        if self.trained_boosters:
            return self.trained_boosters
        return tuple(load_lightgbm().Booster(model_str=text) for text in self.model_texts)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle the boosters as text: another process cannot import their private module."""
        model_texts = self.model_texts or tuple(map(serialize_booster, self.trained_boosters))
        return type(self), (self.base_learners, self.weights, self.scales, model_texts)

    @override
    def predict(self, design: Design, values: VariableValues) -> np.ndarray:
        boosters = self.boosters  # loaded once, before the threads start

        def predict_block(x: np.ndarray) -> np.ndarray:
            x = np.ascontiguousarray(x)
            predictions = np.zeros(len(x))
            for base_learner, weight in zip(self.base_learners, self.weights, strict=True):
                predictions += weight * base_learner.predict(x)
            if len(x):
                for booster, scale in zip(boosters, self.scales, strict=True):
                    predictions += scale * booster.predict(x, num_threads=1)
            return predictions

        features = build_tree_features(design, values, duplicate_missing=False)
        return predict_in_blocks(predict_block, features)
