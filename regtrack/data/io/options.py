"""The reader's options, for a file that could be parsed in more than one way."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ...errors import check_choice, check_number, check_parameter_names


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of `regtrack.read`, which documents them."""

    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    sheet: str | None = None
    missing: tuple[str, ...] | None = None
    date_format: str | None = None
    text: tuple[str, ...] = ()  # columns to keep as text

    @classmethod
    def from_mapping(cls, mapping: Mapping[str, Any] | None) -> ReadOptions:
        """Validate the options in `mapping`. A value of None selects the default."""
        options = {key: value for key, value in (mapping or {}).items() if value is not None}
        check_parameter_names("The reader", options, [field.name for field in fields(cls)])
        check_choice("decimal", options.get("decimal"), (None, ".", ","))
        check_number("header_row", options.get("header_row", 1), 1, integer=True)
        for key in options.keys() & {"missing", "text"}:
            value = options[key]
            is_scalar = isinstance(value, str) or not isinstance(value, Iterable)
            options[key] = tuple(map(str, [value] if is_scalar else value))
        return cls(**options)
