"""The base class of formula functions: their arguments, fitted state and output columns."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from ....errors import FormulaError, LimitError
from ...columns.arrays import Column, Levels

TRANSFORMS: dict[str, type[Transform]] = {}  # by function name
VARIADIC = "..."  # in `data_parameters`: any number of further data arguments
ArrayFunction = Callable[[np.ndarray], np.ndarray]


class TrainingArgument(Protocol):
    """A call's data argument in the training rows, which may be in memory or on a cluster."""

    def compute_sum(self, function: ArrayFunction, /) -> float:
        """Return the sum of `function` over the finite values."""

    def get_sorted_values(self) -> np.ndarray:
        """Return the finite values, sorted."""

    def get_levels(self) -> Levels | None:
        """Return an empty factor that has all the argument's levels, or None if it is numeric."""


def fitted_field(key: str, *, default: Any) -> Any:
    """Declare a field that `Transform.fit` sets, and that a saved model stores under `key`."""
    return field(default=default, metadata={"stored_key": key})


def argument_field(formula_name: str, *, default: Any) -> Any:
    """Declare a constant argument that a formula calls `formula_name`, such as `na.rm`."""
    return field(default=default, metadata={"formula_name": formula_name})


@dataclass(frozen=True)
class Transform:
    """One call in a formula.

    A subclass is a frozen dataclass, and is registered under its `function_names`. Its fields are
    the call's constant arguments, in positional order, followed by each `fitted_field`. Saved
    formulas use the constant arguments' names, so those must not change.

    Attributes
    ----------
    function_names : tuple of str
        The formula functions that the class implements.
    data_parameters : tuple of str
        The parameters that take a value for each row.
    accepts_factors : bool
        Whether a data argument may be a factor. Otherwise it must be numeric.
    takes_dates : bool
        Whether the data arguments must be dates.
    accepts_missing : bool
        Whether the result has a value where an argument is missing.
    is_standalone_term : bool
        Whether the call cannot be nested in an expression, because it has several columns.
    fits_on_complete_rows : bool
        Whether `fit` excludes the rows that the model drops for missing values.
    function_name : str
        The one of `function_names` that the formula called.
    """

    function_names: ClassVar[tuple[str, ...]]
    data_parameters: ClassVar[tuple[str, ...]] = ("x",)
    accepts_factors: ClassVar[bool] = False
    requires_dates: ClassVar[bool] = False
    accepts_missing: ClassVar[bool] = False
    is_standalone_term: ClassVar[bool] = False
    fits_on_complete_rows: ClassVar[bool] = False

    function_name: str

    def __init_subclass__(cls) -> None:
        TRANSFORMS.update(dict.fromkeys(cls.function_names, cls))

    @classmethod
    def get_constant_fields(cls) -> dict[str, Field[Any]]:
        """Return the fields of the constant arguments, in order, by their names in a formula."""
        return {
            declared.metadata.get("formula_name", declared.name): declared
            for declared in fields(cls)
            if declared.name != "function_name" and "stored_key" not in declared.metadata
        }

    @classmethod
    def get_fitted_field_names(cls) -> dict[str, str]:
        """Return the attribute name of each `fitted_field`, by its stored key."""
        return {
            declared.metadata["stored_key"]: declared.name
            for declared in fields(cls)
            if "stored_key" in declared.metadata
        }

    @property
    def is_stateful(self) -> bool:
        """Whether the result depends on the training rows."""
        return bool(self.get_fitted_field_names())

    @property
    def determines_missingness(self) -> bool:
        """Whether the result's missing values may differ from those of the arguments."""
        return False

    def check_arguments(self, label: str, input_count: int) -> None:
        """Raise an error for invalid constants in the term `label`, of `input_count` inputs."""

    def fit(self, label: str, *inputs: TrainingArgument) -> Self:
        """Return a copy whose fitted fields are estimated from `inputs`."""
        return self

    def apply(self, *inputs: Any) -> Column:
        """Return one value per row, or an array of shape (column count, row count)."""
        raise NotImplementedError

    def get_column_suffixes(self) -> tuple[str, ...]:
        """Return the suffix that each output column appends to the term's label."""
        return ("",)

    def order_levels(self, levels: list[str], label: str, strict: bool) -> list[str]:
        """Return a factor's `levels` with the base level first.

        `strict` is False in a cross-validation fold, which may lack some levels.
        """
        return levels

    def get_inverse(self) -> ArrayFunction | None:
        """Return the function that back-transforms a response, or None if there is none."""
        return None

    def get_state(self) -> tuple[tuple[str, Any], ...]:
        """Return the fitted state as (stored key, value) pairs, for `Expr.state`."""
        field_names = self.get_fitted_field_names()
        return tuple((key, getattr(self, name)) for key, name in field_names.items())


def check_integer_argument(label: str, name: str, value: float, minimum: int, maximum: int) -> None:
    """Raise an error unless the argument `name` of the term `label` is an integer in range."""
    if value > maximum:
        raise LimitError(f"{label}: the limit on {name} is {maximum}; got {value:g}.")
    if not value >= minimum or not value.is_integer():  # NaN fails too
        raise FormulaError(
            f"{label}: {name} must be {minimum}, {minimum + 1}, {minimum + 2}...; got {value:g}."
        )
