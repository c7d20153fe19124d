"""Conversion of a format 1 scorer, from `model.json` or from the objects in a pickle.

Both use the same names. Unpickling gives objects of the current classes whose `vars()` have the
format 1 attribute names, so the string keys in this module must not change.
"""

from collections.abc import Mapping

from ..columns.arrays import DATE
from ..design import Design, Variable
from ..formula.parser import Expr
from ..predictors.base import Predictor
from ..predictors.external import External
from ..predictors.linear import Linear, LinearIntervals
from ..predictors.trees import Trees
from ..schema import ColumnSchema, InputSchema
from ..serialization import Json
from .scorer import Scorer


def _get_fields(stored: Json) -> Mapping[str, Json]:
    return stored if isinstance(stored, dict) else vars(stored)


def _convert_expr(stored: Json) -> Expr:
    op, value, args, fitted_values = stored
    state: dict[str, object] = {}  # by the stored keys of `Scale` and `Poly`
    if fitted_values and value == "scale":
        state = {"mean": fitted_values[0], "deviation": fitted_values[1]}
    elif fitted_values:  # `poly` interleaved its norms and centers
        state = {"centres": tuple(fitted_values[1::2]), "norms": tuple(fitted_values[::2])}
    return Expr(
        op=op, value=value, args=tuple(map(_convert_expr, args)), state=tuple(state.items())
    )


def _convert_variable(stored: Json) -> Variable:
    fields = _get_fields(stored)
    return Variable(
        expr=_convert_expr(fields["expr"]),
        levels=None if fields["levels"] is None else tuple(fields["levels"]),
        level_fractions=tuple(fields["shares"]),
        fill_values=None if fields["fill"] is None else tuple(fields["fill"]),
    )


def convert_design(stored: Json) -> Design:
    """Return the current form of a format 1 design."""
    fields = _get_fields(stored)
    return Design(
        response=_convert_expr(fields["response"]),
        column_types=fields["kinds"],
        variables={label: _convert_variable(item) for label, item in fields["variables"].items()},
        terms=tuple(tuple(map(tuple, term)) for term in fields["terms"]),
        intercept=fields["intercept"],
        offsets=tuple(map(_convert_expr, fields["offsets"])),
    )


def _build_schema(design: Design, column_order: tuple[str, ...]) -> InputSchema:
    """Return the input schema. Format 1 stored only types and levels, and read all times as UTC."""
    columns = {
        name: ColumnSchema(
            column_type=column_type, time_zone="UTC" if column_type == DATE else None
        )
        for name, column_type in design.column_types.items()
    }
    return InputSchema(columns=columns, column_order=column_order).with_levels([design])


def _convert_predictor(fields: Mapping[str, Json]) -> Predictor:
    if "coefficients" in fields:
        return Linear(coefficients=fields["coefficients"])
    if "roots" in fields:
        return Trees(
            roots=fields["roots"],
            feature=fields["feature"],
            threshold=fields["threshold"],
            child=fields["child"],
            value=fields["value"],
            factor_features=fields["scored"],
            level_scores=fields["scores"],
        )
    return External(
        estimator=fields.get("estimator"),
        dtypes=fields["dtypes"],
        names=fields["names"],
        intercept_index=fields["constant_at"],
    )


def _convert_intervals(fields: Mapping[str, Json]) -> LinearIntervals | None:
    if "coefficients" not in fields or fields["spread"] is None:
        return None
    return LinearIntervals(
        covariance_factor=fields["spread"], sigma=fields["sigma"], df=fields["df"]
    )


def convert_scorer(
    stored_scorer: Json, stored_predictor: Json, column_order: tuple[str, ...] = ()
) -> Scorer:
    """Return the current form of a format 1 scorer.

    `stored_predictor` must include its arrays, and may include a third-party estimator.
    """
    scorer_fields = _get_fields(stored_scorer)
    predictor_fields = _get_fields(stored_predictor)
    design = convert_design(scorer_fields["design"])
    return Scorer(
        design=design,
        predictor=_convert_predictor(predictor_fields),
        unseen=scorer_fields["unseen"],
        schema=_build_schema(design, column_order),
        intervals=_convert_intervals(predictor_fields),
    )
