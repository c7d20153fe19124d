"""Validation of an elastic net's `penalty_factor` and bounds, and their expansion by column."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ...errors import SettingError, suggest_name
from ...scoring.design import Design
from ...scoring.formula.parser import quote
from ...scoring.formula.terms import Formula
from ...solvers.elastic_net.constrained import Constraints

# One number for all columns, one number per column, or numbers by term or column name.
ColumnValues = ArrayLike | Mapping[str, float] | None


@dataclass(frozen=True, kw_only=True)
class _ParameterSpec:
    """The default and the valid interval of a per-column parameter."""

    default: float
    minimum: float
    maximum: float


CONSTRAINT_PARAMETERS = {
    "penalty_factor": _ParameterSpec(default=1.0, minimum=0.0, maximum=np.inf),
    "lower_limits": _ParameterSpec(default=-np.inf, minimum=-np.inf, maximum=0.0),
    "upper_limits": _ParameterSpec(default=np.inf, minimum=0.0, maximum=np.inf),
}


def has_constraints(params: Mapping[str, ColumnValues]) -> bool:
    """Return whether `params` sets a penalty factor or a bound."""
    return any(value is not None for value in params.values())


def check_constraint_params(params: Mapping[str, ColumnValues]) -> None:
    """Raise `SettingError` if a value in `params` is not numeric or is outside its interval."""
    for parameter, value in params.items():
        if value is None:
            continue
        spec = CONSTRAINT_PARAMETERS[parameter]
        values = np.asarray(list(value.values()) if isinstance(value, Mapping) else value)
        is_numeric = values.dtype.kind in "iuf"
        if not (is_numeric and ((values >= spec.minimum) & (values <= spec.maximum)).all()):
            valid_interval = "zero or less" if spec.maximum == 0 else "zero or more"
            raise SettingError(
                f"{parameter} must be {valid_interval}: one number, one number per column, or a "
                f"dict of numbers by term; got {value!r}."
            )


def find_constrained_variables(params: Mapping[str, ColumnValues], formula: Formula) -> list[str]:
    """Return the labels of the variables of `formula` that a dict in `params` names."""
    names = [str(key) for value in params.values() if isinstance(value, Mapping) for key in value]
    labels = {*names, *map(quote, names)}
    return [label for label in formula.variables if label in labels]


def build_constraints(
    params: Mapping[str, ColumnValues], design: Design, check_names: bool
) -> Constraints | None:
    """Expand `params` to one value per column of `design`. Return None if none is set.

    If `check_names` is false, unknown names are ignored, since a fold may lack a named column.
    """
    if not has_constraints(params):
        return None
    penalty_factors, lower_limits, upper_limits = (
        _expand_to_columns(parameter, params[parameter], design, check_names)
        for parameter in CONSTRAINT_PARAMETERS
    )
    # An infinite penalty factor excludes a column, which is implemented as bounds of zero.
    is_excluded = np.isinf(penalty_factors)
    penalty_factors[is_excluded] = 1.0
    lower_limits[is_excluded] = 0.0
    upper_limits[is_excluded] = 0.0
    if design.column_count and not penalty_factors.any():
        raise SettingError("penalty_factor is 0 for every column. Use OLS or GLM.")
    # As in glmnet, the penalty factors are rescaled to sum to the number of columns.
    scaled_factors = penalty_factors * len(penalty_factors) / (penalty_factors.sum() or 1)
    return Constraints(scaled_factors, lower_limits, upper_limits)


def _expand_to_columns(
    parameter: str, value: ColumnValues, design: Design, check_names: bool
) -> np.ndarray:
    """Return the value of `parameter` for each column of `design`."""
    column_values = np.full(design.column_count, CONSTRAINT_PARAMETERS[parameter].default)
    if value is None:
        return column_values
    if not isinstance(value, Mapping):
        if np.size(value) not in (1, design.column_count):
            raise SettingError(
                f"{parameter} has {np.size(value):,} values for {design.column_count:,} columns. "
                "Pass a dict by term, which is also valid in a fold that lacks a level."
            )
        column_values[:] = value
        return column_values

    indices_by_name: dict[str, Collection[int]] = {
        name: [index] for index, name in enumerate(design.column_names)
    }
    indices_by_name |= dict(zip(design.term_labels, design.term_ranges, strict=True))
    # Terms are applied first, so that the value of a named column overrides that of its term.
    for name in sorted(value, key=lambda name: name in design.column_names):
        indices = indices_by_name.get(name, indices_by_name.get(quote(str(name))))
        if indices is None and check_names:
            raise SettingError(
                f"{parameter} names {name!r}, which is not a term or a column of the model. "
                + suggest_name(name, indices_by_name)
            )
        column_values[list(indices or ())] = value[name]
    return column_values
