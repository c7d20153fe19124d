"""Encoding of a factor's values with the codes of its training levels."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ...errors import DataError, format_names
from .arrays import Levels, normalize_level

MISSING_LEVEL = "(missing)"
OTHER_LEVEL = "(other)"  # groups the infrequent levels
_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def fold_case_and_whitespace(level: str) -> str:
    """Return a key that is equal for levels that differ only in case or whitespace."""
    return " ".join(unicodedata.normalize("NFKC", level).casefold().split())


def encode_levels(
    factor: Levels, training_levels: tuple[str, ...], merges_spellings: bool
) -> np.ndarray:
    """Return each row's index in `training_levels`.

    An unseen level has the code `len(training_levels)`, and a missing value has -1. With
    `merges_spellings`, case and whitespace are ignored, a blank is missing, and an unseen level is
    `OTHER_LEVEL` if that is a training level.
    """
    if factor.names == training_levels:
        return factor.codes
    level_codes = _map_levels(factor.names, factor.order, training_levels, merges_spellings)
    return factor.lookup(level_codes, -1)


@lru_cache(maxsize=256)  # every block of every fold repeats the call
def _map_levels(
    levels: tuple[str, ...], order: str, training_levels: tuple[str, ...], merges_spellings: bool
) -> np.ndarray:
    """Return the training code of each of `levels`."""
    make_key = fold_case_and_whitespace if merges_spellings else str
    unseen_code = len(training_levels)
    code_by_key = {make_key(level): code for code, level in enumerate(training_levels)}
    if merges_spellings:
        code_by_key[""] = -1
    codes = np.array([code_by_key.get(make_key(level), unseen_code) for level in levels], dtype=int)
    unmatched_indices = np.flatnonzero(codes == unseen_code)
    if unmatched_indices.size:
        unmatched_levels = [levels[index] for index in unmatched_indices]
        codes[unmatched_indices] = _match_normalized_levels(
            unmatched_levels, order, training_levels
        )
    if merges_spellings:
        codes[codes == unseen_code] = code_by_key.get(OTHER_LEVEL, unseen_code)
    return codes


def _match_normalized_levels(
    levels: list[str], order: str, training_levels: tuple[str, ...]
) -> list[int]:
    """Return the codes of levels sent in another format, such as 1 for "01" or true for "TRUE".

    A level that matches no training level, or more than one, is unseen.
    """
    data_levels = [level for level in training_levels if level not in (MISSING_LEVEL, OTHER_LEVEL)]
    is_numeric = order == "number" or all(map(_NUMBER_PATTERN.fullmatch, data_levels))
    # Long numbers were rounded to 15 significant digits in training.
    is_rounded = is_numeric and any("e+" in level for level in data_levels)

    def make_key(level: str) -> str:
        if not _NUMBER_PATTERN.fullmatch(level.strip()):
            return normalize_level(level)
        if is_rounded:
            return f"{float(level):.15g}"
        if is_numeric or float(level).is_integer():
            return normalize_level(level)
        return level.strip()  # among text levels, "1.10" differs from "1.1"

    unseen_code = len(training_levels)
    code_by_key: dict[str, int] = {}
    for code, level in enumerate(training_levels):
        key = make_key(level)
        code_by_key[key] = unseen_code if key in code_by_key else code
    return [code_by_key.get(make_key(level), unseen_code) for level in levels]


def make_unseen_level_error(
    label: str, level: str, row_label: object, training_levels: Sequence[str]
) -> DataError:
    """Return the error for a `level` of the variable `label` that is not in `training_levels`."""
    return DataError(
        f"{label} has the level {level!r} in row {row_label}, which is not in the training data "
        f"(its levels are {format_names(training_levels, 8)}). Pass unseen='average' to treat it "
        "as the average level."
    )
