"""MLflow's pyfunc loader for regtrack models. Each saved model bundles it with `scoring`."""

import io
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ...errors import DataError
from ..columns.arrays import to_frame
from ..serialization import Arrays, Json, decode, read_document
from . import format1
from .scorer import Scorer
from .spark import check_spark_input

# Predictions within this relative tolerance differ only by rounding error. A judgement.
_PREDICTION_TOLERANCE = 1e-12


class _JsonSafeArray(np.ndarray):
    """Floats whose `tolist` gives None for NaN, which the server would write as invalid JSON."""

    def tolist(self) -> Any:
        values = np.asarray(self)
        return np.where(np.isfinite(values), values, None).tolist()  # type: ignore[call-overload]


def _find_csv_na_strings(strings: Sequence[str]) -> list[str]:
    """Return the non-empty `strings` that `pd.read_csv` parses as missing, such as "None"."""
    csv_text = pd.Series(strings, name="level").to_csv(index=False)
    parsed = pd.read_csv(io.StringIO(csv_text), dtype=str, skip_blank_lines=False)["level"]
    return [text for text, is_na in zip(strings, parsed.isna(), strict=True) if is_na and text]


def _may_be_stringified(data: object, frame: pd.DataFrame, name: str) -> bool:
    """Return whether "2.125" may have been sent as a number, in a column later coerced to text."""
    if isinstance(data, list) or name not in frame.columns or frame[name].dtype.kind not in "OU":
        return False
    if isinstance(data, np.ndarray):
        return True
    strings = frame[name].dropna().astype(str)
    non_numeric = strings[strings.str.fullmatch(r"\D*")].unique().tolist()
    # `pd.read_csv` converts an empty field or "n/a" to NaN, so data that has one was not CSV.
    return bool(non_numeric) and "" not in non_numeric and not _find_csv_na_strings(non_numeric)


def _find_nan_values(values: pd.Series) -> np.ndarray:
    """Return a mask of the missing values that `pd.read_csv` could have produced."""
    if values.dtype == object:
        return np.array([isinstance(value, float) and np.isnan(value) for value in values], bool)
    return values.isna().to_numpy() & (values.dtype != "category")


def _expand_list_cells(data: object) -> object:
    """Undo MLflow's conversion of a dict of lists of strings into one row of lists."""
    if isinstance(data, pd.DataFrame) and len(data) == 1:
        (row,) = data.to_numpy(dtype=object)
        if any(isinstance(value, list) for value in row):
            return dict(zip(data.columns, row, strict=True))
    return data


class PyfuncModel:
    """A scorer with MLflow's pyfunc interface, and checks for what the server's parsing loses."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        columns = scorer.schema.columns
        self._decimal_comma_columns = [
            name for name in scorer.input_columns if columns[name].decimal == ","
        ]
        # The training levels that `pd.read_csv` parses as missing, by column.
        self._na_like_levels = {
            name: levels
            for name, column in columns.items()
            if column.levels
            and name in scorer.design.inputs
            and (levels := _find_csv_na_strings(column.levels))
        }

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        """Return the predictions for `data`. `params` are options of `Scorer.predict`."""
        options = {key: value for key, value in (params or {}).items() if value != "none"}
        try:
            check_spark_input(data, self.scorer)
            predictions = self._predict_validated(_expand_list_cells(data), options)
        except ValueError as error:
            from mlflow.exceptions import MlflowException

            # The server reports only an MlflowException as a client error, with its message.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if np.isfinite(np.asarray(predictions)).all():
            return predictions
        if predictions.ndim == 1:
            return predictions.view(_JsonSafeArray)
        return predictions.where(np.isfinite(predictions)).astype("Float64")

    def _predict_validated(self, data: Any, options: dict[str, Any]) -> Any:
        """Predict, rejecting values that the server's parsing has made ambiguous.

        The server parses CSV with `pd.read_csv`, which converts a level such as "None" to a missing
        value. That row must not get an imputed value's prediction. An empty string is
        unambiguously missing.
        """
        schema = self.scorer.schema
        request = schema.assign_column_names(to_frame(data), self.scorer.design.inputs)
        stringified_names = [
            name for name in self._decimal_comma_columns if _may_be_stringified(data, request, name)
        ]
        if stringified_names:
            request = schema.conform(request, stringified_names, sep=",")
        if not self._na_like_levels:
            return self.scorer.predict(request, **options)

        names = [name for name in self._na_like_levels if name in request.columns]
        masked_columns = {name: request[name].mask(request[name].isin([""])) for name in names}
        frame = request.assign(**masked_columns)
        predictions = self.scorer.predict(frame, **options)
        # A level such as "None" in the request shows that it was not parsed from CSV.
        has_na_like_level = (request[name].isin(self._na_like_levels[name]).any() for name in names)
        if not isinstance(data, pd.DataFrame) or any(has_na_like_level):
            return predictions
        for name in names:
            is_ambiguous = _find_nan_values(request[name])
            if is_ambiguous.any():
                missing_predictions = np.asarray(predictions)[is_ambiguous]
                self._check_ambiguous_rows(frame[is_ambiguous], name, missing_predictions, options)
        return predictions

    def _check_ambiguous_rows(
        self,
        rows: pd.DataFrame,
        name: str,
        missing_predictions: np.ndarray,
        options: dict[str, Any],
    ) -> None:
        """Raise DataError if a level that CSV loses in column `name` would change a prediction."""
        for level in self._na_like_levels[name]:
            level_predictions = self.scorer.predict(rows.assign(**{name: level}), **options)
            is_equal = np.isclose(
                missing_predictions, level_predictions, rtol=_PREDICTION_TOLERANCE, atol=0
            )
            if (np.isfinite(missing_predictions) & ~is_equal).any():
                raise DataError(
                    f"Column {name!r} has a missing value in row {rows.index[0]}, which may have "
                    f"been the level {level!r}: CSV parsing does not distinguish them. Send JSON "
                    'or a frame, with "" for a missing value in that column.'
                )


def read_model(data_directory: Path) -> tuple[dict[str, Json], Arrays, Scorer]:
    """Return a saved model's document, arrays and scorer, without third-party estimators."""
    document = read_document(data_directory / "model.json", "model")
    with np.load(data_directory / "arrays.npz", allow_pickle=False) as archive:
        arrays = dict(archive)
    if document["format"] == 1:
        return document, arrays, format1.convert_scorer(document, document["predictor"] | arrays)
    return document, arrays, decode(document["scorer"], arrays)


def load_model(data_directory: Path) -> tuple[dict[str, Json], Arrays, Scorer]:
    """Return the result of `read_model`, with the scorer's third-party estimators loaded."""
    document, arrays, scorer = read_model(data_directory)
    flavors = document.get("flavors", [document.get("flavor")])  # format 1 has a single "flavor"

    def load_estimator(index: int, flavor: str) -> object:
        directory = get_estimator_directory(data_directory, index)
        return import_module(f"mlflow.{flavor}").load_model(str(directory))

    estimators = (load_estimator(index, flavor) for index, flavor in enumerate(flavors))
    return document, arrays, scorer.with_estimators(estimators)


def get_estimator_directory(data_directory: Path, index: int) -> Path:
    """Return the directory of the element of `Scorer.estimators` at `index`."""
    return data_directory / (f"estimator.{index}" if index else "estimator")


def _load_pyfunc(path: str) -> PyfuncModel:
    """Load the model at `path`. MLflow calls this function by name."""
    _, _, scorer = load_model(Path(path))
    return PyfuncModel(scorer)
