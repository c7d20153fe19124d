"""The signature and the input example of a saved model."""

import json
from collections.abc import Mapping
from pathlib import Path

from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from ...scoring.runtime.scorer import Scorer
from ...scoring.serialization import Json

# Rows in the input example. A judgement: enough to show the format of a request.
_EXAMPLE_ROW_COUNT = 3


def build_signature(scorer: Scorer) -> ModelSignature:
    """Return a signature that names the columns, and leaves their validation to `scorer`.

    MLflow's typed columns reject integers for floats, and categoricals, so each is `AnyType`.
    The columns that the model does not need are optional. They are listed because MLflow drops
    unlisted columns, and names a Spark UDF's arguments by their positions in the signature.
    """
    required_names = set(scorer.design.inputs)
    inputs = [
        ColSpec(AnyType(), name, required=name in required_names) for name in scorer.table_columns
    ]
    params = [
        ParamSpec("unseen", "string", scorer.unseen),
        ParamSpec("interval", "string", "none"),
        ParamSpec("level", "double", 0.95),
    ]
    return ModelSignature(
        # With no required column, MLflow could drop every column, and the row count with them.
        inputs=Schema(inputs) if required_names else None,
        outputs=Schema([ColSpec("double")]),
        params=ParamSchema(params),
    )


def write_input_example(
    model: Model, model_directory: Path, synthetic_columns: Mapping[str, list[Json]]
) -> None:
    """Save the first rows of `synthetic_columns` as `model`'s input example, in MLflow's layout."""
    rows = list(zip(*synthetic_columns.values(), strict=True))[:_EXAMPLE_ROW_COUNT]
    example = {"columns": list(synthetic_columns), "data": rows or [()]}
    documents = {
        "input_example.json": example,
        "serving_input_example.json": {"dataframe_split": example},
    }
    for name, document in documents.items():
        (model_directory / name).write_text(json.dumps(document), encoding="utf-8")
    model.saved_input_example_info = {
        "artifact_path": "input_example.json",
        "serving_input_path": "serving_input_example.json",
        "type": "dataframe",
        "pandas_orient": "split",
    }
