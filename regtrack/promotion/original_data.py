"""Reloading a stored study's original data, for a refit."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
lazy import dask.dataframe as dd

from .._typing import Data, PathLike
from ..data.io import loading
from ..data.table.source import DataSource, is_dask
from ..errors import DataError
from ..overlap.matching import TrainingRecord
from ..scoring.schema import InputSchema
from ..scoring.serialization import Json


def load_original_frames(
    study_settings: Mapping[str, Json],
    training: TrainingRecord,
    data: Data | PathLike | None,
    read_options: Mapping[str, object] | None,
) -> list[pd.DataFrame]:
    """Load the study's data and any separate test set, from its files or else from `data`.

    Raises
    ------
    DataError
        If neither source has exactly the rows and columns that the study had.
    """
    test_path = study_settings["test"]
    sources = [
        (study_settings["data"], study_settings["read"]),
        (data, read_options or study_settings["read"]),
    ]
    cause = "Training data is not stored in MLflow, and the study's file was not found"
    for source, options in sources:
        paths = filter(loading.is_path, (source, test_path))
        if source is None or not all(Path(path).expanduser().exists() for path in paths):
            continue
        cause = "The rows have changed since the study"
        try:
            frames = loading.load_study_frames(
                source, test_path, options, study_settings["formula"]
            )
            if _is_unchanged(DataSource(*frames), study_settings, training):
                return frames
        except DataError:  # a column is missing, or the file is no longer readable
            continue
    raise DataError(
        f"A refit requires the study's original data. {cause}. Pass the original data as data=, "
        "or run the study again."
    )


def _is_unchanged(
    source: DataSource, study_settings: Mapping[str, Json], training: TrainingRecord
) -> bool:
    # A new column would enter the model through `.` without having been evaluated.
    original_names = study_settings.get("columns", source.column_names)
    if set(original_names) != set(source.column_names):
        return False
    return training.fingerprint.matches_source(source, training.roles.column_names)


def concatenate_frames(frames: list[pd.DataFrame], weights_column: str | None) -> pd.DataFrame:
    """Return the study's data, followed by its separate test set if it has one."""
    if len(frames) == 1:
        return frames[0]
    data, test = frames
    if weights_column and weights_column not in test.columns:
        raise DataError(
            f"The test set has no column {weights_column!r}, so a refit has no weights for its "
            "rows."
        )
    test = test[[name for name in data.columns if name in test.columns]]
    if is_dask(data) or is_dask(test):
        return dd.concat([data, test])
    combined = pd.concat([data, test], ignore_index=True)
    # Restore the order of the categories, which determines the reference level.
    for name in data.select_dtypes("category"):
        levels = data[name].cat.categories.union(combined[name].dropna().unique(), sort=False)
        combined[name] = combined[name].astype(pd.CategoricalDtype(levels, data[name].cat.ordered))
    return InputSchema.from_frame(data).attach(combined)
