"""Prediction with a third-party estimator, on the model matrix or on raw columns."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, Self, override

import numpy as np
import pandas as pd

from ...errors import DataError
from ..columns.arrays import DATE, FACTOR, LOGICAL
from ..columns.levels import make_unseen_level_error
from ..design import Design, VariableValues
from ..serialization import stored_field, stored_record
from .base import Predictor

# "sum" adds the offset, and "product" multiplies by its exponential. The others name the keyword
# argument of `predict` that takes it.
OffsetMode = Literal["sum", "product", "offset", "base_margin"]


@stored_record("external")
class External(Predictor):
    """A third-party estimator, with the format of its inputs.

    Attributes
    ----------
    estimator : object
        The estimator, which its library's MLflow flavor saves separately.
    dtypes : dict or None
        Each raw column's training dtype or categories. None if the input is the model matrix.
    names : list of str or None
        The estimator's feature names. If None, the model matrix is passed as an array.
    constant_at : int or None
        The index at which a statsmodels fit expects its intercept column.
    offset_mode : OffsetMode
        How the offset is applied.
    """

    includes_offset = True  # its scale depends on the estimator

    estimator: Any = stored_field(None, default=None)
    dtypes: dict[str, Any] | None = stored_field("dtypes", default=None)
    names: list[str] | None = stored_field("names", default=None)
    intercept_index: int | None = stored_field("constant_at", default=None)
    offset_mode: OffsetMode = stored_field("offset_as", default="sum")

    @override
    def with_estimators(self, estimators: Iterator[object]) -> Self:
        return replace(self, estimator=next(estimators))

    def build_inputs(self, design: Design, values: VariableValues) -> pd.DataFrame | np.ndarray:
        """Return the rows in the format on which the estimator was trained."""
        if self.dtypes is not None:
            columns = {
                name: _restore_column(design, label, values, dtype)
                for label, (name, dtype) in zip(design.variables, self.dtypes.items(), strict=True)
            }
            frame = pd.DataFrame(columns)
            return frame if self.names is None else frame.set_axis(self.names, axis=1)
        matrix = design.build_matrix(values)
        if self.intercept_index is not None:
            matrix = np.insert(matrix, self.intercept_index, 1.0, axis=1)
        return matrix if self.names is None else pd.DataFrame(matrix, columns=self.names)

    def call_estimator(self, inputs: pd.DataFrame | np.ndarray, offset: np.ndarray) -> np.ndarray:
        """Return the estimator's predictions for `inputs`, with `offset` applied."""
        # XGBoost's Booster accepts frames and arrays only in `inplace_predict`.
        predict = getattr(self.estimator, "inplace_predict", self.estimator.predict)
        options = {} if self.offset_mode in ("sum", "product") else {self.offset_mode: offset}
        predictions = np.asarray(predict(inputs, **options), dtype=float).ravel()
        if predictions.size != len(inputs):
            raise DataError(
                f"The estimator returned {predictions.size:,} values for {len(inputs):,} rows."
            )
        if self.offset_mode == "product":
            return predictions * np.exp(offset)
        return predictions + offset if self.offset_mode == "sum" else predictions

    def predict(self, design: Design, values: VariableValues) -> np.ndarray:
        """Return predictions with their offset, and NaN for the rows in `values.is_missing`."""
        predictions = np.full(len(values.offset), np.nan)
        is_complete = ~values.is_missing
        if not is_complete.any():
            return predictions
        if not is_complete.all():
            values = values.take(np.flatnonzero(is_complete))
        unseen_rows = np.flatnonzero(values.is_unseen)
        if values.unseen_levels and not self.can_predict(design, values.take(unseen_rows)):
            values = self._mask_rejected_levels(design, values)
        inputs = self.build_inputs(design, values)
        predictions[is_complete] = self.call_estimator(inputs, values.offset)
        return predictions

    def can_predict(self, design: Design, values: VariableValues) -> bool:
        """Return whether every row gets a finite prediction, which only a trial call can show."""
        with suppress(Exception), np.errstate(all="ignore"):
            predictions = self.call_estimator(self.build_inputs(design, values), values.offset)
            return bool(np.isfinite(predictions).all())
        return False

    def _mask_rejected_levels(self, design: Design, values: VariableValues) -> VariableValues:
        """Remove the levels that the estimator rejects from `values.unseen_levels`.

        Each level is tested separately, so that no row's prediction depends on another row.
        """
        accepted_levels = {}
        for label, levels in values.unseen_levels.items():
            variable = design.variables[label]
            rejected_levels = []
            for row in np.flatnonzero(levels.notna() & ~levels.duplicated()):
                single_row = values.take(np.array([row]))
                single_row = single_row._replace(unseen_levels={label: levels.iloc[[row]]})
                if self.can_predict(design, single_row):
                    continue
                if values.raises_on_unseen and not variable.merges_spellings:
                    raise make_unseen_level_error(
                        label, levels.iloc[row], levels.index[row], variable.levels or ()
                    )
                rejected_levels.append(levels.iloc[row])
            accepted_levels[label] = levels.mask(levels.isin(rejected_levels))
        return values._replace(unseen_levels=accepted_levels)


def _restore_column(design: Design, label: str, values: VariableValues, dtype: Any) -> Any:
    """Return a raw column in its training `dtype`, whichever dtype the caller passed."""
    variable = design.variables[label]
    value = values.by_label[label]
    column_type = design.column_types[variable.expr.value]
    if column_type == DATE:
        dates = pd.to_datetime(value, unit="D", utc=True).round("ms")
        return dates.tz_convert(getattr(pd.api.types.pandas_dtype(dtype), "tz", None))
    if column_type not in (FACTOR, LOGICAL):
        is_integer = dtype == "int64" and np.array_equal(value, np.round(value))
        return value.astype(dtype) if is_integer or dtype == "float32" else value
    assert variable.levels is not None
    # A raw column cannot represent the average level, so the most frequent level approximates it.
    most_frequent_level = variable.levels[np.argmax(variable.level_fractions)]
    row_levels = np.array([*variable.levels, most_frequent_level, np.nan], dtype=object)[value]
    if label in values.unseen_levels:
        unseen_levels = values.unseen_levels[label]
        row_levels = np.where(unseen_levels.notna(), unseen_levels, row_levels)
    if column_type == LOGICAL:
        is_true = row_levels == "TRUE"
        is_missing = value < 0
        return np.where(is_missing, np.nan, is_true) if is_missing.any() else is_true
    return _build_categorical(row_levels, dtype) if isinstance(dtype, dict) else row_levels


def _build_categorical(row_levels: np.ndarray, dtype: dict[str, Any]) -> pd.Categorical:
    """Return a categorical whose unseen levels are last, so training levels keep their codes."""
    unseen_levels = pd.Index(row_levels).dropna().difference(dtype["levels"], sort=False).tolist()
    codes = pd.Index([*dtype["levels"], *unseen_levels]).get_indexer(row_levels)
    if not any(isinstance(category, str) for category in dtype["categories"]):
        with suppress(ValueError):
            unseen_levels = pd.to_numeric(unseen_levels).tolist()
    categories = [*dtype["categories"], *unseen_levels]
    return pd.Categorical.from_codes(codes, categories, dtype["ordered"])
