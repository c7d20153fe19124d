"""The state that prediction needs: a model's design, predictor, link and intervals."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal, Self, overload, override

import numpy as np
import pandas as pd

from ...errors import RegtrackWarning, SettingError, check_choice, check_number, format_names
from ..columns.arrays import Columns, to_frame
from ..design import Design, Interval, VariableValues
from ..formula.evaluation import get_response_inverse
from ..links import LINKS
from ..predictors import boosted  # noqa: F401  (registers its records for `decode`)
from ..predictors.base import Intervals, Predictor
from ..predictors.conformal import NO_PREDICTION_INTERVALS_MESSAGE, ConformalIntervals
from ..predictors.estimability import Aliasing
from ..predictors.external import External
from ..schema import InputSchema, check_columns_parsed
from ..serialization import stored_field, stored_record

UnseenPolicy = Literal["error", "average"]

# The accepted interval levels. Judgements that exclude 0 and 1, whose intervals are degenerate.
_MIN_LEVEL = 1e-6
_MAX_LEVEL = 1 - 1e-12


@stored_record("scorer")
class Scorer:
    """A fitted model's prediction pipeline, from raw data to the response's scale.

    Attributes
    ----------
    design : Design
        The encoding of the raw columns.
    predictor : Predictor
        The fitted function of the design's variables.
    unseen : {"error", "average"}
        The default handling of an unseen level.
    schema : InputSchema
        The formats of the training columns.
    link : str
        The name of the link function.
    intervals : Intervals or None
        The parametric intervals.
    conformal_intervals : ConformalIntervals or None
        The conformal prediction intervals, which take precedence over parametric ones.
    aliasing : Aliasing or None
        The linear dependencies of a rank-deficient fit.
    candidate_columns : tuple of str
        For a model that accepts missing values, the columns from which it selected. A row needs a
        value in at least one of them.
    auto_preprocess : bool
        Whether the training data was preprocessed automatically, for a target without a formula.
    """

    design: Design = stored_field("design")
    predictor: Predictor = stored_field("predictor")
    unseen: UnseenPolicy = stored_field("unseen", default="error")
    schema: InputSchema = stored_field("contract", default_factory=InputSchema)
    link: str = stored_field("link", default="identity")
    intervals: Intervals | None = stored_field("intervals", default=None)
    conformal_intervals: ConformalIntervals | None = stored_field("ranges", default=None)
    aliasing: Aliasing | None = stored_field("aliasing", default=None)
    candidate_columns: tuple[str, ...] = stored_field("any_of", default=())
    auto_preprocess: bool = stored_field("bare", default=False)

    @overload
    def predict(self, data: object, *, unseen: UnseenPolicy | None = None) -> np.ndarray: ...
    @overload
    def predict(
        self, data: object, interval: Interval | None, level: float, unseen: UnseenPolicy | None
    ) -> np.ndarray | pd.DataFrame: ...
    def predict(
        self,
        data: object,
        interval: Interval | None = None,
        level: float = 0.95,
        unseen: UnseenPolicy | None = None,
    ) -> np.ndarray | pd.DataFrame:
        """Return one prediction per row, on the response's original scale.

        With `interval`, return a frame with the columns `fit`, `lower` and `upper`.
        """
        check_choice("interval", interval, (None, "confidence", "prediction"))
        check_choice("unseen", unseen, (None, "error", "average"))
        unseen = unseen or self.unseen
        columns = self.read_columns(data)
        frame = columns.frame
        values = self.design.evaluate(columns, unseen)
        link_predictions = self.predict_link(values)
        for component in self.components:
            if component.aliasing is None:
                continue
            is_inestimable = component.aliasing.find_inestimable_rows(columns)
            is_inestimable = is_inestimable & ~values.is_unseen & ~values.is_missing
            policy = "average" if component.auto_preprocess else unseen
            _handle_inestimable_rows(link_predictions, is_inestimable, frame.index, policy)
        if self.candidate_columns:
            link_predictions[self.find_blank_rows(frame)] = np.nan
        if self.link == "inverse" and (is_negative := link_predictions < 0).any():
            message = (
                f"Row {format_names(frame.index[is_negative])} is outside the region where the "
                "inverse link gives a positive mean. With link='log', every prediction is positive."
            )
            warnings.warn(message, RegtrackWarning, stacklevel=4)
        if interval is None:
            return self.to_response_scale(link_predictions)
        check_number("level", level, _MIN_LEVEL, _MAX_LEVEL)
        lower, upper = self.compute_bounds(values, link_predictions, interval, level)
        predictions = self.to_response_scale(link_predictions)
        return pd.DataFrame({"fit": predictions, "lower": lower, "upper": upper}, frame.index)

    def read_columns(self, data: object) -> Columns:
        """Return the columns of `data`, parsed as they were in training."""
        if isinstance(data, Columns):
            return data
        frame = self.schema.assign_column_names(to_frame(data), self.design.inputs)
        frame = self.schema.conform(frame, self.input_columns)
        check_columns_parsed(frame, self.design.inputs)
        columns = Columns(frame)
        columns.preload(self.design.inputs)
        return columns

    def compute_bounds(
        self, values: VariableValues, link_predictions: np.ndarray, interval: Interval, level: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's lower and upper bounds, in the response's units."""
        if interval == "prediction" and self.conformal_intervals:
            predictions = self.to_response_scale(link_predictions)
            return self.conformal_intervals.compute_bounds(
                predictions, values.columns, self.design.column_types, level
            )
        if self.intervals is None:
            if interval == "confidence":
                raise SettingError(
                    "Confidence intervals come only from OLS, GLM, Stepwise and GAM."
                )
            raise SettingError(NO_PREDICTION_INTERVALS_MESSAGE)
        lower, upper = self.intervals.compute_bounds(
            self.design, values, link_predictions, interval, level
        )
        if self.link in ("inverse", "sqrt"):  # their inverses are not monotonic across zero
            is_positive = link_predictions > 0
            lower = np.where(is_positive, np.maximum(lower, 0), np.nan)
            upper = np.where(is_positive, np.maximum(upper, 0), np.nan)
        if self.link == "inverse":  # a decreasing link reverses the bounds
            return self.to_response_scale(upper), self.to_response_scale(lower)
        return self.to_response_scale(lower), self.to_response_scale(upper)

    @cached_property
    def input_columns(self) -> list[str]:
        """The columns that prediction requires, followed by those that it reads if present."""
        aliasing_inputs = [
            name
            for component in self.components
            if component.aliasing
            for name in component.aliasing.design.inputs
        ]
        return list(dict.fromkeys([*self.design.inputs, *aliasing_inputs, *self.candidate_columns]))

    @cached_property
    def table_columns(self) -> list[str]:
        """The training table's columns in their order, without the response."""
        return list(dict.fromkeys([*self.schema.column_order, *self.input_columns]))

    @property
    def components(self) -> tuple[Scorer, ...]:
        """The scorer itself, followed by its members if it is a blend."""
        members = self.predictor.scorers if isinstance(self.predictor, Mixture) else ()
        return self, *members

    @property
    def estimators(self) -> list[object]:
        """The third-party estimators that prediction calls."""
        return [
            component.predictor.estimator
            for component in self.components
            if isinstance(component.predictor, External)
        ]

    def with_estimators(self, estimators: Iterator[object]) -> Scorer:
        """Return a copy that holds these third-party estimators, ordered as `Scorer.estimators`."""
        return replace(self, predictor=self.predictor.with_estimators(estimators))

    def find_blank_rows(self, frame: pd.DataFrame) -> np.ndarray:
        """Return the positions of the rows that are blank in all of `frame`'s candidate columns."""
        names = [name for name in self.candidate_columns if name in frame.columns]
        rows = np.arange(len(frame) if names else 0)
        for name in names:
            if not rows.size:
                break
            cells = frame[name].array.take(rows)
            is_blank = pd.isna(cells)
            if cells.dtype.kind in "OU":
                is_blank = is_blank | cells.isin([""])
            rows = rows[is_blank]
        return rows

    def predict_link(self, values: VariableValues) -> np.ndarray:
        """Return the predictions on the link scale, including the offset."""
        offset = 0.0 if self.predictor.includes_offset else values.offset
        link_predictions = self.predictor.predict(self.design, values) + offset
        link_predictions[values.is_missing] = np.nan
        return link_predictions

    def predict_link_from_columns(self, columns: Columns) -> np.ndarray:
        """Return `predict_link` for `columns`, treating an unseen level as the average level."""
        return self.predict_link(self.design.evaluate(columns, "average"))

    def to_response_scale(self, link_predictions: np.ndarray) -> np.ndarray:
        """Apply the inverse link, and then invert any invertible transform of the response."""
        with np.errstate(divide="ignore"):
            mean = LINKS[self.link].mean(link_predictions)
        invert_response = get_response_inverse(self.design.response)
        return invert_response(mean) if invert_response else mean


@stored_record("mixture")
class Mixture(Predictor):
    """A weighted mean, on the link scale, of scorers that each encode the raw columns."""

    includes_offset = True

    scorers: tuple[Scorer, ...] = stored_field("scorers")
    weights: tuple[float, ...] = stored_field("weights")
    link: str = stored_field("link", default="identity")

    @override
    def predict(self, design: Design, values: VariableValues) -> np.ndarray:
        total = np.zeros(len(values.offset))
        unseen = "error" if values.raises_on_unseen else "average"
        for member, weight in zip(self.scorers, self.weights, strict=True):
            member_values = member.design.evaluate(values.columns, unseen)
            predictions = member.to_response_scale(member.predict_link(member_values))
            total += weight * LINKS[self.link].apply_clipped(predictions)
        return total

    @override
    def with_estimators(self, estimators: Iterator[object]) -> Self:
        scorers = tuple(member.with_estimators(estimators) for member in self.scorers)
        return replace(self, scorers=scorers)


def _handle_inestimable_rows(
    predictions: np.ndarray, is_inestimable: np.ndarray, row_labels: pd.Index, unseen: UnseenPolicy
) -> None:
    """Warn about any inestimable rows and, if `unseen` is "error", set their predictions to NaN."""
    if not is_inestimable.any():
        return
    if unseen == "error":
        predictions[is_inestimable] = np.nan
        outcome = "It gets no prediction; unseen='average' sets the aliased coefficients to zero."
    else:
        outcome = "The aliased coefficients were set to zero, so the prediction may be inaccurate."
    message = (
        f"The fit cannot determine row {format_names(row_labels[is_inestimable])}: it violates a "
        f"linear dependency among the training columns. {outcome}"
    )
    warnings.warn(message, RegtrackWarning, stacklevel=5)
