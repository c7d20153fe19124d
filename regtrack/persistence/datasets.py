"""The datasets that a study, a refit or a monitoring run logs as its inputs."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pandas as pd

from ..data.table.hashing import compute_digest, hash_rows
from ..data.table.table import TEST
from ..errors import DataError
from ..overlap.fingerprint import Fingerprint
from ..scoring.columns.arrays import Columns, infer_column_type
from ..tracking.runs.datasets import DatasetContext, DatasetRecord, get_dataset_name


def describe_study_datasets(
    fingerprint: Fingerprint, data_path: str | None, test_path: str | None
) -> list[DatasetRecord]:
    """Describe the study's table and, if it has test rows, those rows.

    The first digest is the `data_digest` param. A path is None for a DataFrame.
    """

    def build_record(
        context: DatasetContext, path: str | None, hashes: np.ndarray
    ) -> DatasetRecord:
        return DatasetRecord(
            name=get_dataset_name(path),
            digest=compute_digest(hashes),
            context=context,
            path=path,
            column_types=fingerprint.column_types,
        )

    datasets = [build_record("training", data_path, fingerprint.hashes)]
    test_hashes = fingerprint.hashes[fingerprint.split_ids == TEST]
    if test_hashes.size:
        datasets.append(build_record("testing", test_path, test_hashes))
    return datasets


def describe_monitoring_dataset(
    frame: pd.DataFrame, column_names: Iterable[str], path: str | None
) -> DatasetRecord:
    """Describe those of `column_names` that `frame` has."""
    columns = Columns(frame)
    column_types = {}
    for name in frame.columns.intersection(list(column_names)):
        with suppress(DataError, TypeError):  # a third-party model may accept an unsupported dtype
            column_type = infer_column_type(frame[name])
            columns.get(name, column_type)
            column_types[name] = column_type
    return DatasetRecord(
        name=get_dataset_name(path),
        digest=compute_digest(hash_rows(columns, column_types)),
        context="monitoring",
        path=path,
        column_types=column_types,
    )
