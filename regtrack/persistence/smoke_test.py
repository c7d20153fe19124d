"""Synthetic rows and their predictions, which verify a reloaded model without training data."""

from contextlib import suppress

import numpy as np
import pandas as pd

from ..data.table.sample import BackgroundData
from ..errors import DataError
from ..scoring.columns.arrays import DATE
from ..scoring.runtime.scorer import Scorer
from ..scoring.serialization import Json

# Rows in a smoke test. A judgement: they vary every column, and add little to `model.json`.
_ROW_COUNT = 12


def build_smoke_test(scorer: Scorer, background: BackgroundData) -> dict[str, Json]:
    """Return the `columns` of a few rows of `background`, and the `predictions` for them.

    Its columns are shuffled independently, so a row can be outside the domain of a term such as
    `log(price - cost)`. Such rows are omitted. Rows with an estimable prediction come first.
    """
    rows = _build_candidate_rows(scorer, background)
    try:
        predictions = _predict_rows(scorer, rows)
    except DataError:
        predictions = np.full(len(rows), np.nan)
        for index in range(len(rows)):
            with suppress(DataError):
                predictions[index] = _predict_rows(scorer, rows.iloc[[index]])[0]
    is_valid = np.isfinite(predictions)
    rows = rows[is_valid]
    is_inestimable = np.zeros(len(rows), dtype=bool)
    for component in scorer.components:
        if component.aliasing:
            is_inestimable |= component.aliasing.find_inestimable_rows(scorer.read_columns(rows))
    selected_indices = np.argsort(is_inestimable, kind="stable")[:_ROW_COUNT]
    rows = rows.iloc[selected_indices]
    return {
        "columns": {
            name: [None if pd.isna(value) else value for value in rows[name].tolist()]
            for name in rows
        },
        "predictions": predictions[is_valid][selected_indices].tolist(),
    }


def _build_candidate_rows(scorer: Scorer, background: BackgroundData) -> pd.DataFrame:
    """Return rows of `background`, then rows in which every column is at the same quantile."""
    columns = {}
    for name in scorer.design.inputs:
        shuffled = np.resize(background[name], _ROW_COUNT)
        ordered = pd.Series(background[name]).sort_values().to_numpy()
        quantiles = ordered[np.arange(_ROW_COUNT) * len(ordered) // _ROW_COUNT]
        values = np.concatenate([shuffled, quantiles]).tolist()
        if scorer.design.column_types[name] == DATE and not pd.isna(values).any():
            # Without a UTC offset, a timestamp would be parsed as local time.
            times = (pd.Timestamp(day, unit="D", tz="UTC") for day in values)
            values = [time.round("s").isoformat() for time in times]
        columns[name] = values
    return pd.DataFrame(columns, index=range(2 * _ROW_COUNT))


def _predict_rows(scorer: Scorer, rows: pd.DataFrame) -> np.ndarray:
    """Predict as `scorer.predict` does with `unseen="average"`, without its warnings."""
    return scorer.to_response_scale(scorer.predict_link_from_columns(scorer.read_columns(rows)))
