"""Hashes that identify a study's rows without storing them."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..data.table.hashing import compute_digest, hash_normalized_column, hash_rows
from ..data.table.source import DataSource
from ..evaluation.results import Study
from ..scoring.columns.arrays import FACTOR, Columns
from .approximate import Binning
from .exact import iter_leave_one_out_hashes
from .scale import ResponseScale

ROWS_FILE = "split/rows.npz"
# Training rows that are sampled for the bins and the leave-one-out hashes. A judgement.
_MAX_SAMPLE_ROWS = 5000
# Stored leave-one-out hashes. A judgement of file size: they have 4 bytes each.
_MAX_LEAVE_ONE_OUT_HASHES = 100_000


def hash_groups(columns: Columns, group_column: str) -> np.ndarray:
    """Return the hash of each row's value in `group_column`."""
    return hash_normalized_column(group_column, columns.get(group_column, FACTOR))


def _hash_partition(
    partition: Columns, column_types: dict[str, str], role_types: dict[str, str]
) -> list[np.ndarray]:
    """Return the row hashes of the model's columns, and of the weight, group and time columns."""
    # A separate test set may have no weights column.
    present_role_types = {
        name: column_type
        for name, column_type in role_types.items()
        if name in partition.frame.columns
    }
    return [hash_rows(partition, column_types), hash_rows(partition, present_role_types)]


def _concatenate_partitions(partition_results: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(arrays) for arrays in zip(*partition_results, strict=True)]


@dataclass(frozen=True, kw_only=True)
class Fingerprint:
    """The contents of `ROWS_FILE`. Format 1 stored only the first three fields.

    Attributes
    ----------
    column_types : dict of str to str
        The type of each hashed column.
    hashes : numpy.ndarray
        The hash of each row.
    split_ids : numpy.ndarray
        Each row's fold, or -1 for a test row, or -2 for a dropped row.
    binning : Binning or None
        The bins with which rounded rows are matched.
    binned_hashes : numpy.ndarray or None
        The training rows' hashes under `binning`.
    group_hashes : numpy.ndarray or None
        The hashes of the training groups.
    last_training_time : float or None
        The latest time in the training rows.
    response_scale : ResponseScale or None
        The scale of the training responses.
    leave_one_out_hashes : numpy.ndarray or None
        For each predictor, the hashes of a sample of training rows without that predictor.
    role_digest : str or None
        The digest of the weight, group and time columns.
    last_time : float or None
        The latest time in the training and test rows.
    """

    column_types: dict[str, str]
    hashes: np.ndarray
    split_ids: np.ndarray
    binning: Binning | None = None
    binned_hashes: np.ndarray | None = None
    group_hashes: np.ndarray | None = None
    last_training_time: float | None = None
    response_scale: ResponseScale | None = None
    leave_one_out_hashes: np.ndarray | None = None
    role_digest: str | None = None
    last_time: float | None = None

    @classmethod
    def from_study(cls, study: Study) -> Fingerprint:
        """Compute the fingerprint of `study`'s rows."""
        table = study.table
        training_positions = study.train.positions
        column_types = table.source.get_column_types(sorted({study.response, *study.inputs}))
        sampled_rows = study.train.sample(_MAX_SAMPLE_ROWS)
        sample = sampled_rows.table.source.partitions[0].take(sampled_rows.positions)
        binning = Binning.fit(sample, column_types, len(training_positions))

        stride = 1 + sample.row_count * len(column_types) // _MAX_LEAVE_ONE_OUT_HASHES
        subsample = sample.take(np.arange(0, sample.row_count, stride))
        leave_one_out_hashes = [
            np.sort(hashes)
            for _, hashes in iter_leave_one_out_hashes(subsample, column_types, study.response)
        ]

        group_column = table.role_columns.group
        role_names = (table.weights_column, group_column, table.role_columns.time)
        role_types = table.source.get_column_types([name for name in role_names if name])

        def compute_hashes(partition: Columns) -> list[np.ndarray]:
            arrays = _hash_partition(partition, column_types, role_types)
            arrays.append(binning.hash_rows(partition))
            if group_column:
                arrays.append(hash_groups(partition, group_column))
            return arrays

        hashes, role_hashes, binned_hashes, *group_hashes = _concatenate_partitions(
            table.source.map_partitions(compute_hashes)
        )
        times = table.times
        return cls(
            column_types=column_types,
            hashes=hashes,
            split_ids=table.split_ids,
            binning=binning,
            binned_hashes=binned_hashes[training_positions],
            group_hashes=np.unique(group_hashes[0][training_positions]) if group_column else None,
            last_training_time=None if times is None else float(times[training_positions].max()),
            response_scale=ResponseScale.from_values(study.y[training_positions]),
            leave_one_out_hashes=np.array(leave_one_out_hashes),
            role_digest=compute_digest(role_hashes),
            last_time=None if times is None else float(np.nanmax(times)),
        )

    def matches_source(self, source: DataSource, role_names: Sequence[str]) -> bool:
        """Return whether `source` has exactly the study's rows, in the same order.

        `role_names` are the names of the weight, group and time columns.
        """
        if not {*self.column_types, *role_names} <= set(source.column_names):
            return False
        column_types = self.column_types
        role_types = source.get_column_types(role_names)
        partition_results = source.select_columns([*column_types, *role_names]).map_partitions(
            lambda partition: _hash_partition(partition, column_types, role_types)
        )
        hashes, role_hashes = _concatenate_partitions(partition_results)
        if not np.array_equal(hashes, self.hashes):
            return False
        return self.role_digest in (None, compute_digest(role_hashes))

    @property
    def digest(self) -> str:
        """The digest of all the row hashes."""
        return compute_digest(self.hashes)

    @property
    def training_hashes(self) -> np.ndarray:
        """The hashes of the training rows."""
        return self.hashes[self.split_ids >= 0]

    def to_bytes(self) -> bytes:
        """Serialize as an `.npz` file. Its keys are part of the storage format."""
        summary = {
            "binning": self.binning.to_dict() if self.binning else None,
            "end": self.last_training_time,
            "scale": self.response_scale.to_list() if self.response_scale else None,
            "keys": self.role_digest,
            "last": self.last_time,
        }
        arrays = {
            "kinds": json.dumps(self.column_types),
            "hashes": self.hashes,
            "cells": self.split_ids,
            "binned": self.binned_hashes,
            "groups": self.group_hashes,
            "partial": self.leave_one_out_hashes,
            "summary": json.dumps(summary),
        }
        present_arrays = {key: array for key, array in arrays.items() if array is not None}
        buffer = io.BytesIO()
        np.savez(buffer, **present_arrays)  # type: ignore[arg-type]
        return buffer.getvalue()

    @classmethod
    def load(cls, path: Path) -> Fingerprint:
        """Read a file that `to_bytes` wrote, in format 1 or 2."""
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
        summary = json.loads(str(arrays.get("summary", "{}")))
        stored_binning = summary.get("binning")
        stored_scale = summary.get("scale")
        return cls(
            column_types=json.loads(str(arrays["kinds"])),
            hashes=arrays["hashes"],
            split_ids=arrays["cells"],
            binning=Binning.from_dict(stored_binning) if stored_binning else None,
            binned_hashes=arrays.get("binned"),
            group_hashes=arrays.get("groups"),
            last_training_time=summary.get("end"),
            response_scale=ResponseScale.from_list(stored_scale) if stored_scale else None,
            leave_one_out_hashes=arrays.get("partial"),
            role_digest=summary.get("keys"),
            last_time=summary.get("last"),
        )
