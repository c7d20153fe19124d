"""MLflow datasets that describe a table by its source, schema and digest, and hold no rows."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlflow.entities import Dataset, DatasetInput, InputTag

from ...scoring.columns.arrays import DATE, FACTOR, LOGICAL, NUMBER
from ...scoring.serialization import Json

type DatasetContext = Literal["training", "testing", "monitoring"]

_MLFLOW_TYPES = {NUMBER: "double", FACTOR: "string", DATE: "datetime", LOGICAL: "boolean"}
_MAX_NAME_LENGTH = 250  # of a dataset's name, chosen to be within MLflow's limit
_MAX_SCHEMA_LENGTH = 2**20 - 1  # MLflow rejects a longer schema


@dataclass(frozen=True, kw_only=True)
class DatasetRecord:
    """A description of a table that a run read."""

    name: str
    digest: str
    context: DatasetContext
    path: str | None = None  # None for a DataFrame
    column_types: Mapping[str, str] | None = None

    def to_dict(self) -> dict[str, Json]:
        """Return the record under the keys that `entry.json` stores."""
        return {
            "name": self.name,
            "digest": self.digest,
            "context": self.context,
            "path": self.path,
            "column_types": None if self.column_types is None else dict(self.column_types),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Json]) -> DatasetRecord:
        """Return the record that `to_dict` stored. Formats 1 and 2 have no path or column types."""
        return cls(
            name=stored["name"],
            digest=stored["digest"],
            context=stored["context"],
            path=stored.get("path"),
            column_types=stored.get("column_types"),
        )

    def to_mlflow(self) -> DatasetInput:
        """Return the record as an input for `MlflowClient.log_inputs`."""
        source: dict[str, object] = {"uri": self.path} if self.path else {"tags": {}}
        dataset = Dataset(
            name=self.name[:_MAX_NAME_LENGTH],
            digest=self.digest,
            source_type="local" if self.path else "code",
            source=json.dumps(source),
            schema=self._serialize_schema(),
        )
        return DatasetInput(dataset, [InputTag("mlflow.data.context", self.context)])

    def _serialize_schema(self) -> str | None:
        """Return the schema as `mlflow.data.from_pandas` writes it, if it is within the limit."""
        if not self.column_types:
            return None
        columns = [
            {"type": _MLFLOW_TYPES[column_type], "name": name, "required": True}
            for name, column_type in self.column_types.items()
        ]
        schema = json.dumps({"mlflow_colspec": columns})
        return schema if len(schema) <= _MAX_SCHEMA_LENGTH else None


def get_dataset_name(path: str | None) -> str:
    """Return the file name of `path`, or the name that MLflow shows for a DataFrame."""
    return Path(path).name if path else "data"
