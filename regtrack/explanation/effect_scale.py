"""The quantity that effects describe: the response, or the response net of the model's offset."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..scoring.columns.arrays import Columns
from ..scoring.formula.parser import Expr, deparse, get_function_name
from ..scoring.runtime.scorer import Scorer

_LOG_BASES = {"log": np.e, "log2": 2.0, "log10": 10.0}
# Both are judgements.
_MAX_PROBED_ROWS = 50  # predicted to detect how an offset enters the prediction
_OFFSET_TOLERANCE = 1e-4  # relative; allows for estimators that predict in float32


@dataclass(frozen=True)
class EffectScale:
    """Converts `scorer`'s predictions to a scale on which effects add, and back.

    With `mode="rate"` the quantity is the response divided by `base ** offset`, and with
    `mode="difference"` it is the response minus the offset.
    """

    scorer: Scorer
    mode: Literal["response", "rate", "difference"] = "response"
    offsets: tuple[Expr, ...] = ()
    base: float = np.e

    @property
    def qualifier(self) -> str:
        """The text that follows the response's name, such as "per unit of years"."""
        if self.mode == "rate":
            return "per unit of " + " * ".join(map(self._format_exposure, self.offsets))
        if self.mode == "difference":
            return " ".join(f"minus {_format_operand(offset)}" for offset in self.offsets)
        return ""

    def predict_additive(self, columns: Columns) -> np.ndarray:
        """Predict `columns` on the scale on which effects add."""
        with np.errstate(all="ignore"):
            linear_predictor = self.scorer.predict_link_from_columns(columns)
            if self.mode == "response":
                return linear_predictor
            quantity = self.remove_offset(self.scorer.to_response_scale(linear_predictor), columns)
            return np.log(quantity) if self.mode == "rate" else quantity

    def to_quantity(self, additive: np.ndarray) -> np.ndarray:
        """Convert `additive` from the additive scale to the quantity's units."""
        with np.errstate(all="ignore"):
            if self.mode == "response":
                return self.scorer.to_response_scale(additive)
            return np.exp(additive) if self.mode == "rate" else additive

    def remove_offset(self, response: np.ndarray, columns: Columns) -> np.ndarray:
        """Convert `response` to the quantity, using the offsets in `columns`."""
        if self.mode == "difference":
            return response - self._compute_offset(columns)
        with np.errstate(all="ignore"):
            return response / self.compute_exposure(columns)

    def compute_exposure(self, columns: Columns) -> np.ndarray:
        """Return each row's exposure, which is 1 unless the quantity is a rate."""
        if self.mode != "rate":
            return np.ones(columns.row_count)
        return self.base ** self._compute_offset(columns)

    def _compute_offset(self, columns: Columns) -> np.ndarray:
        return np.sum(
            [self.scorer.design.evaluate_numeric(term, columns) for term in self.offsets], axis=0
        )

    def _format_exposure(self, offset: Expr) -> str:
        if _LOG_BASES.get(get_function_name(offset) or "") == self.base and len(offset.args) == 1:
            return _format_operand(offset.args[0])
        if self.base == np.e:
            return f"exp({deparse(offset)})"
        return f"{self.base:g}^{_format_operand(offset)}"


def _format_operand(expr: Expr) -> str:
    if expr.op == "name":
        return expr.value
    return deparse(expr) if expr.op in ("call", "(") else f"({deparse(expr)})"


def detect_scale(scorer: Scorer, columns: Columns) -> EffectScale:
    """Return the scale of `scorer`'s effects, from its predictions when the offset rises by 1.

    The link does not decide this: `log(y) ~ offset(log(n))` has the identity link, and so has
    a third-party Poisson model.
    """
    members = scorer.components[1:] or (scorer,)
    member = next((member for member in members if member.design.offsets), None)
    if member is None:
        return EffectScale(scorer)
    values = member.design.evaluate(columns, "average")
    if not np.nan_to_num(values.offset).any():
        return EffectScale(scorer)
    values = values.take(np.flatnonzero(~values.is_missing)[:_MAX_PROBED_ROWS])
    with np.errstate(all="ignore"):
        original = member.to_response_scale(member.predict_link(values))
        shifted_values = values._replace(offset=values.offset + 1)
        shifted = member.to_response_scale(member.predict_link(shifted_values))
    for base in _LOG_BASES.values():
        if np.allclose(shifted, base * original, rtol=_OFFSET_TOLERANCE, atol=0):
            return EffectScale(scorer, "rate", member.design.offsets, base)
    if np.allclose(shifted - original, 1, rtol=_OFFSET_TOLERANCE):
        return EffectScale(scorer, "difference", member.design.offsets)
    return EffectScale(scorer, "response", member.design.offsets)
