"""Verifying, by a save and reload, that a saved pre-fitted model predicts as the original does."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from ..data.table.rows import RowSelection
from ..errors import DataError, format_exception
from ..models.base.estimator import Model
from ..models.base.fit_result import FitResult
from ..models.external.introspection import get_library_name
from ..models.external.offsets import match_training_rows
from ..models.external.prefitted import MAX_VERIFICATION_ROWS, Prefitted
from ..scoring.columns.arrays import Columns
from ..scoring.predictors.external import External
from ..scoring.runtime.pyfunc import load_model
from ..scoring.runtime.scorer import Scorer
from .save import save_model

# The relative difference allowed between two predictions. It is about eight times the machine
# epsilon of single precision, which the model or the data may use.
_TOLERANCE = 1e-6


class VerifiedPrefitted(Prefitted):
    """A pre-fitted model whose fit fails unless its saved form gives the same predictions."""

    def make_fit(self, rows: RowSelection, text: str) -> FitResult:
        """Wrap the fitted estimator, and verify its saved form on a sample of `rows`."""
        fit = super().make_fit(rows, text)
        copy.copy(self).set_fit(fit, rows)._verify_round_trip(rows)
        return fit

    def _verify_round_trip(self, rows: RowSelection) -> None:
        with tempfile.TemporaryDirectory() as directory:
            save_model(Path(directory), self)
            try:
                _, _, saved_scorer = load_model(Path(directory) / "data")
            except Exception as error:
                raise DataError(
                    f"The saved model does not load. {format_exception(error)}"
                ) from error
        frame = rows.sample(MAX_VERIFICATION_ROWS).to_frame()
        frame = frame[~saved_scorer.design.evaluate(Columns(frame), "average").is_missing]
        expected = self._predict_directly(frame, rows)
        _check_predictions(saved_scorer, frame, expected, "the fitted model predicts")
        if get_library_name(self.estimator) == "statsmodels":
            self._check_fitted_values(saved_scorer, rows)

    def _predict_directly(self, frame: pd.DataFrame, rows: RowSelection) -> np.ndarray:
        """Predict as the user would: from the study's columns, without regtrack's encoding."""
        if isinstance(self.estimator, Model):
            return self.estimator.predict(frame)
        scorer = self.scorer_
        predictor = scorer.predictor
        assert isinstance(predictor, External)
        values = scorer.design.evaluate(Columns(frame), "average")
        if predictor.dtypes is None:  # it takes a model matrix, which only the formula defines
            inputs = predictor.build_inputs(scorer.design, values)
        else:
            inputs = frame[list(predictor.dtypes)]
            if get_library_name(self.estimator) in ("lightgbm", "xgboost"):
                # These libraries accept strings only as categoricals.
                source_frame = rows.table.source.head
                string_columns = inputs.select_dtypes(["object", "string"])
                inputs = inputs.astype(
                    {name: source_frame[name].astype("category").dtype for name in string_columns}
                )
        return scorer.to_response_scale(predictor.call_estimator(inputs, values.offset))

    def _check_fitted_values(self, saved_scorer: Scorer, rows: RowSelection) -> None:
        """Compare with statsmodels' fitted values, which also verifies the inputs it is passed."""
        design = saved_scorer.design
        for match in match_training_rows(self.estimator, design.response, rows.table.source):
            if set(design.inputs) <= set(match.frame.columns):
                fitted_values = np.asarray(self.estimator.predict())[
                    match.positions[:MAX_VERIFICATION_ROWS]
                ]
                expected = saved_scorer.to_response_scale(fitted_values)
                frame = match.frame.iloc[:MAX_VERIFICATION_ROWS]
                _check_predictions(saved_scorer, frame, expected, "its fitted value is")


def _check_predictions(
    saved_scorer: Scorer, frame: pd.DataFrame, expected: np.ndarray, expected_label: str
) -> None:
    """Raise DataError unless `saved_scorer` predicts `expected` for `frame`.

    `expected_label` introduces the expected value in the error message.
    """
    predicted = saved_scorer.predict(frame, unseen="average")
    absolute_tolerance = _TOLERANCE * np.nanstd(expected)
    is_close = np.isclose(
        predicted, expected, rtol=_TOLERANCE, atol=absolute_tolerance, equal_nan=True
    )
    if is_close.all():
        return
    index = np.argmin(is_close)
    raise DataError(
        "The saved model would not be the model that was logged: it differs in "
        f"{(~is_close).sum():,} of {len(is_close):,} rows, and predicts {predicted[index]:.7g} "
        f"where {expected_label} {expected[index]:.7g}. Either it was fitted on columns with a "
        "different order, dtype or transformation, or its predictions are not deterministic, or "
        "part of its state is not serialised."
    )
