"""The stored form of a model's records, and the format version of each type of document.

A record declares a stored key for each field, so renaming an attribute does not change the stored
form. To change a key or its meaning, increment the document's version and migrate the old format.
"""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, dataclass_transform

import numpy as np
import pandas as pd

from ..errors import RegtrackError
from .formula.parser import Expr

Json = Any
Arrays = dict[str, np.ndarray]
DocumentType = Literal["model", "study", "entry", "training"]
FORMAT_VERSIONS: dict[DocumentType, int] = {"model": 2, "study": 2, "entry": 3, "training": 1}

_RECORD_CLASSES: dict[str, type] = {}  # by stored name


def make_document(document_type: DocumentType, content: Mapping[str, Json]) -> dict[str, Json]:
    """Return `content` with the current format version of `document_type`."""
    return {"format": FORMAT_VERSIONS[document_type], **content}


def check_format_version(document_type: DocumentType, version: int, description: str) -> None:
    """Raise RegtrackError if `version` is too new. `description` names the document."""
    if version > FORMAT_VERSIONS[document_type]:
        raise RegtrackError(
            f"{description} is in format {version}, which is newer than this regtrack reads "
            f"(format {FORMAT_VERSIONS[document_type]}). Upgrade regtrack."
        )


def read_document(path: Path, document_type: DocumentType) -> dict[str, Json]:
    """Read a JSON document, and check its format version."""
    content = json.loads(path.read_text(encoding="utf-8"))
    check_format_version(document_type, content["format"], path.name)
    return content


def stored_field(key: str | None, **options: Any) -> Any:
    """Declare a field that is stored under `key`, or not stored if `key` is None.

    `options` are passed to `dataclasses.field`.
    """
    return field(metadata={"key": key}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(stored_field,))
def stored_record[T](name: str, kw_only: bool = False) -> Callable[[type[T]], type[T]]:
    """Return a decorator that makes a frozen dataclass, and registers it for storage as `name`.

    Each field of the class must be a `stored_field`.
    """

    def register_class(cls: type[T]) -> type[T]:
        _RECORD_CLASSES[name] = dataclass(frozen=True, kw_only=kw_only)(cls)
        cls._stored_as = name  # type: ignore[attr-defined]
        return cls

    return register_class


def get_stored_keys(cls: type) -> dict[str, str]:
    """Return the attribute name of each stored field, by its key."""
    return {
        declared.metadata["key"]: declared.name
        for declared in fields(cls)
        if declared.metadata["key"]
    }


def encode(value: Any, arrays: Arrays, name: str = "array") -> Json:
    """Return `value` as strict JSON, adding its numeric arrays to `arrays`.

    An array is named after the field that holds it or, outside a record, after `name`.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Expr):
        # `_decode_expr` depends on this order.
        return {"expr": encode((value.op, value.value, value.args, value.state), arrays)}
    if isinstance(value, tuple | list):
        are_finite_floats = all(type(item) is float for item in value) and math.isfinite(sum(value))
        items = list(value) if are_finite_floats else [encode(item, arrays, name) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    if isinstance(value, dict):
        return {"dict": {key: encode(item, arrays, name) for key, item in value.items()}}
    if isinstance(value, pd.DataFrame):
        return _encode_table(value, arrays, name)
    if isinstance(value, np.ndarray | pd.Series | pd.Index | range):
        array = np.asarray(value)
        if array.dtype.kind not in "fiub":
            return {"objects": encode(tuple(array.tolist()), arrays)}
        unique_name = f"{name}.{len(arrays)}" if name in arrays else name
        arrays[unique_name] = array
        return {"array": unique_name}
    if "_stored_as" not in vars(type(value)):
        raise TypeError(f"a {type(value).__name__} has no stored form")
    stored_fields = {
        key: encode(getattr(value, attribute), arrays, key)
        for key, attribute in get_stored_keys(type(value)).items()
    }
    return {"record": value._stored_as, "fields": stored_fields}


def _encode_table(table: pd.DataFrame, arrays: Arrays, name: str) -> Json:
    is_all_float = all(dtype.kind == "f" for dtype in table.dtypes)
    values = table.to_numpy(float) if is_all_float else tuple(column for _, column in table.items())
    axes = tuple((axis.name, axis) for axis in (table.index, table.columns))
    return {"table": encode((values, *axes), arrays, f"{name}.table")}


def decode(value: Json, arrays: Mapping[str, np.ndarray], **unstored_fields: object) -> Any:
    """Invert `encode`. `unstored_fields` are the outermost record's fields that have no key."""
    match value:
        case list():
            return tuple(decode(item, arrays) for item in value)
        case {"record": name, "fields": stored_fields}:
            if name not in _RECORD_CLASSES:
                raise RegtrackError(
                    f"The model has a record of the unknown type {name!r}. Upgrade regtrack."
                )
            record_class = _RECORD_CLASSES[name]
            attribute_by_key = get_stored_keys(record_class)
            field_values = {
                attribute_by_key[key]: decode(item, arrays) for key, item in stored_fields.items()
            }
            return record_class(**field_values, **unstored_fields)
        case {"expr": items}:
            return _decode_expr(items, arrays)
        case {"list": items}:
            return list(decode(items, arrays))
        case {"dict": items}:
            return {key: decode(item, arrays) for key, item in items.items()}
        case {"array": name}:
            return arrays[name]
        case {"objects": items}:
            return np.array(decode(items, arrays), dtype=object)
        case {"table": items}:
            return make_table(*decode(items, arrays))
        case {"float": text}:
            return float(text)
    return value


def _decode_expr(items: Json, arrays: Mapping[str, np.ndarray]) -> Expr:
    op, value, args, state = decode(items, arrays)
    return Expr(op=op, value=value, args=args, state=state)


def make_table(values: Any, *axes: tuple[str | None, np.ndarray]) -> pd.DataFrame:
    """Build a frame from a matrix or a sequence of columns, and each axis's name and labels."""
    index, columns = (pd.Index(labels, name=name) for name, labels in axes)
    content = values if isinstance(values, np.ndarray) else dict(enumerate(values))
    return pd.DataFrame(content, index).set_axis(columns, axis=1)
