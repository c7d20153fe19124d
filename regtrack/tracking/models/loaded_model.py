"""A downloaded model of any flavor, loaded through `mlflow.pyfunc` as a model server loads it."""

from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
from mlflow.exceptions import MlflowException

from ...scoring.columns.arrays import FACTOR, Columns
from ...scoring.formula.parser import get_column_names
from ...scoring.runtime.pyfunc import read_model
from ...scoring.runtime.scorer import UnseenPolicy
from ...scoring.schema import InputSchema


class LoadedModel:
    """The MLflow model in `directory`, whether saved by regtrack or by another library."""

    def __init__(self, directory: Path) -> None:
        self.schema = InputSchema()
        self._pyfunc_model = mlflow.pyfunc.load_model(str(directory), suppress_warnings=True)
        self._is_regtrack_model = "regtrack" in self._pyfunc_model.metadata.flavors
        if self._is_regtrack_model:
            self._document, _, self._scorer = read_model(directory / "data")
            # The scorer validates its own input. MLflow's check is slow, and loses categoricals.
            self._pyfunc_model.metadata.signature.inputs = None
            self._design = self._scorer.design
            self.schema = self._scorer.schema

    @property
    def response(self) -> str | None:
        """The name of the response column, or None for a third-party model."""
        return get_column_names(self._design.response)[0] if self._is_regtrack_model else None

    @property
    def inputs(self) -> list[str]:
        """The names of the input columns. Empty if a third-party model does not declare them."""
        return self._design.inputs if self._is_regtrack_model else self._get_declared_inputs()

    def get_smoke_test(self) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the synthetic rows saved with the model, and their expected predictions."""
        smoke_test = self._document["probe"]
        expected = np.array(smoke_test["predictions"], dtype=float)
        return pd.DataFrame(smoke_test["columns"], index=range(len(expected))), expected

    def predict(self, frame: pd.DataFrame, response: str | None = None) -> np.ndarray:
        """Return a prediction for each row, or NaN where the model has none.

        The column `response` is withheld from a third-party model.
        """
        if not len(frame):
            return np.zeros(0)
        if self._is_regtrack_model:
            return self._predict_regtrack(frame, "average")
        frame = frame.drop(columns=[response], errors="ignore")
        frame = frame[self._get_declared_inputs() or frame.columns]
        try:
            return self._predict_third_party(frame)
        except Exception:  # many libraries reject the entire frame for one missing value
            is_complete = frame.notna().all(axis=1).to_numpy()
            if is_complete.all() or not is_complete.any():
                raise
        predictions = np.full(len(frame), np.nan)
        predictions[is_complete] = self._predict_third_party(frame[is_complete])
        return predictions

    def find_rejected_rows(self, frame: pd.DataFrame) -> np.ndarray:
        """Return a mask of rows that `predict` scores, but a server rejects or scores as NaN."""
        is_rejected = np.zeros(len(frame), dtype=bool)
        if not self._is_regtrack_model or self._scorer.unseen == "average" or not len(frame):
            return is_rejected
        columns = Columns(self.schema.conform(frame, self._scorer.input_columns))
        is_unseen = self._design.evaluate(columns, "average").is_unseen
        for component in self._scorer.components:
            if component.aliasing and not component.auto_preprocess:
                is_rejected |= ~is_unseen & component.aliasing.find_inestimable_rows(columns)
        try:  # a wrapped third-party estimator may accept unseen levels
            if is_unseen.any():
                self._predict_regtrack(frame[is_unseen], "error")
        except MlflowException:
            is_rejected |= is_unseen
        return is_rejected

    def _predict_regtrack(self, frame: pd.DataFrame, unseen: UnseenPolicy) -> np.ndarray:
        # The served model treats a missing string as ambiguous, because a CSV parser may have
        # produced it from the level "None". A missing value in a categorical is unambiguous.
        factor_names = [name for name in frame if self._design.column_types.get(name) == FACTOR]
        frame = frame.astype({name: "category" for name in factor_names if frame[name].hasnans})
        return np.asarray(self._pyfunc_model.predict(frame, {"unseen": unseen}), dtype=float)

    def _get_signature_dtypes(self) -> dict[str, np.dtype]:
        """Return the dtype of each column that the model's signature names."""
        schema = self._pyfunc_model.metadata.get_input_schema()
        if schema is None or not schema.has_input_names() or schema.is_tensor_spec():
            return {}
        return dict(zip(schema.input_names(), schema.pandas_types(), strict=True))

    def _get_declared_inputs(self) -> list[str]:
        """Return the column names in the signature, or else in `feature_names_in_`."""
        if dtypes := self._get_signature_dtypes():
            return list(dtypes)
        try:
            return list(getattr(self._pyfunc_model.get_raw_model(), "feature_names_in_", ()))
        except NotImplementedError:
            return []

    def _predict_third_party(self, frame: pd.DataFrame) -> np.ndarray:
        # Numeric columns read from a file are floats, and a signature may require integers.
        for name, dtype in self._get_signature_dtypes().items():
            values = frame[name]
            if dtype.kind == "f" or (dtype.kind == "i" and (values % 1 == 0).all()):
                frame = frame.assign(**{name: values.astype(dtype)})
        return np.asarray(self._pyfunc_model.predict(frame), dtype=float).reshape(len(frame))
