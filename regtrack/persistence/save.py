"""Saving a fitted estimator as an MLflow model directory."""

from pathlib import Path

from ..models import serialization
from ..models.base.estimator import Model
from ..scoring.serialization import Arrays, Json
from ..tracking.models.model_writer import write_model
from .smoke_test import build_smoke_test


def save_model(directory: Path, model: Model) -> None:
    """Write `model` to `directory`, with its background data and a smoke test."""
    background = model.get_background()
    estimator = model.unwrapped.with_fit(
        background=background, reference_profile=model.fit_.reference_profile
    )
    smoke_test = build_smoke_test(model.scorer_, background)

    def encode_extra_fields(arrays: Arrays) -> dict[str, Json]:
        return {"estimator": serialization.dump_estimator(estimator, arrays), "probe": smoke_test}

    write_model(directory, model.scorer_, encode_extra_fields, smoke_test["columns"])
