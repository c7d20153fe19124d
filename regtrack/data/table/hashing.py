"""Row hashes, which show whether a model was trained on a row without storing the row.

Stored runs hold these hashes, so the arithmetic here must never change.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ...scoring.columns.arrays import DATE, Column, Columns, Levels, normalize_level

_SECONDS_PER_DAY = 86_400


def _hash_text(text: str) -> np.uint64:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def _mix_bits(bits: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finalizer to `bits` in place, and return them."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(31)
    return bits


def hash_column(column: Column) -> np.ndarray:
    """Return a 64-bit code for each value: a level's hash, or a number's float32 bits."""
    if isinstance(column, Levels):
        level_hashes = np.array(list(map(_hash_text, column.names)), np.uint64)
        return column.lookup(level_hashes, np.uint64(0))
    # Rounding to single precision lets a row match itself after a round trip through CSV or Excel.
    with np.errstate(over="ignore"):
        rounded = (column + 0.0).astype(np.float32)  # adding 0.0 turns -0.0 into 0.0
    rounded[np.isnan(rounded)] = np.inf
    return rounded.view(np.uint32).astype(np.uint64)


def hash_rows(columns: Columns, column_types: Mapping[str, str]) -> np.ndarray:
    """Return one hash for each row. It does not depend on the order of the columns."""
    hashes = np.zeros(columns.row_count, dtype=np.uint64)
    for name, column_type in column_types.items():
        column = columns.get(name, column_type)
        if column_type == DATE:  # single precision cannot resolve minutes
            seconds = np.round(np.nan_to_num(column) * _SECONDS_PER_DAY)
            bits = seconds.astype(np.int64).view(np.uint64)
        else:
            bits = hash_column(column)
        hashes += _mix_bits(bits + _hash_text(name))
    return hashes


def hash_normalized_column(name: str, column: Column) -> np.ndarray:
    """Return a column's term in a row hash. Levels are normalized, so that 7 matches "007"."""
    if isinstance(column, Levels):
        bits = hash_column(replace(column, names=tuple(map(normalize_level, column.names))))
    else:
        bits = np.where(np.isnan(column), np.inf, column + 0.0).view(np.uint64)
    return _mix_bits(bits + _hash_text(name))


def compute_digest(*arrays: np.ndarray) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 digest of `arrays`."""
    hasher = hashlib.sha256()
    for array in arrays:
        hasher.update(np.ascontiguousarray(array).data)
    return hasher.hexdigest()[:16]
