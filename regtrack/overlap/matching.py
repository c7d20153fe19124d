"""Finding a stored model's training rows and groups, on which its errors would be optimistic."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from ..data.table.hashing import hash_rows
from ..data.table.table import DROPPED, EXCLUDED, TEST
from ..errors import DataError, format_names
from ..evaluation.results import assign_clusters
from ..scoring.columns.arrays import DATE, FACTOR, NUMBER, Columns, infer_column_type, is_missing
from ..scoring.serialization import Json
from .approximate import estimate_collision_rate, estimate_resolution
from .exact import (
    find_exact_copies,
    has_significant_overlap,
    has_significant_value_overlap,
    iter_leave_one_out_hashes,
)
from .fingerprint import Fingerprint, hash_groups
from .scale import ResponseScale

# The fraction of training rows that counts as all of them. A judgement, to allow isolated edits.
_MIN_COMPLETE_FRACTION = 0.99
# The fraction of distinct training responses above which they identify rows. A judgement.
_MIN_DISTINCT_RESPONSE_FRACTION = 2 / 3


class ComparisonError(DataError):
    """Two models cannot be compared. The message quotes no row values, so it may be stored."""


class ModelRole(StrEnum):
    """A model's role in a comparison. The values are used in messages."""

    CHALLENGER = "challenger"
    CHAMPION = "champion"
    STANDALONE = "model"  # monitored or refitted, and not compared


@dataclass(frozen=True, kw_only=True)
class StudyRoles:
    """The names of a study's columns that are not predictors."""

    response: str
    weights_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None

    @classmethod
    def from_dict(cls, stored: Mapping[str, Json]) -> StudyRoles:
        """Read the roles from the contents of `study.json` or `training.json`."""
        return cls(
            response=stored["response"],
            weights_column=stored["weights"],
            group_column=stored["group"],
            time_column=stored["time"],
        )

    def to_dict(self) -> dict[str, Json]:
        """Return the stored form. Its keys are part of the storage format."""
        return {
            "response": self.response,
            "weights": self.weights_column,
            "group": self.group_column,
            "time": self.time_column,
        }

    @property
    def column_names(self) -> list[str]:
        """The names of the weight, group and time columns that the study has."""
        return [name for name in (self.weights_column, self.group_column, self.time_column) if name]

    def get_weights(self, columns: Columns) -> np.ndarray:
        """Return the rows' weights, or ones if `columns` has no weights column."""
        if self.weights_column is None or self.weights_column not in columns.frame.columns:
            return np.ones(columns.row_count)
        return columns.get(self.weights_column, NUMBER)

    def assign_clusters(self, columns: Columns) -> np.ndarray:
        """Return each row's cluster label, for cluster-robust standard errors."""
        groups = hash_groups(columns, self.group_column) if self.group_column else None
        times = get_times(columns, self.time_column) if self.time_column else None
        return assign_clusters(columns.row_count, groups, times)


def get_times(columns: Columns, time_column: str) -> np.ndarray:
    """Return the values of `time_column`, which is read as dates unless it is numeric."""
    frame = columns.frame
    is_numeric = time_column in frame.columns and infer_column_type(frame[time_column]) == NUMBER
    return columns.get(time_column, NUMBER if is_numeric else DATE)


@dataclass(frozen=True, kw_only=True)
class RowMatches:
    """Masks that relate the rows of a table to the rows of a study.

    Attributes
    ----------
    is_training : numpy.ndarray
        The row is a training row, possibly rounded or edited.
    is_test : numpy.ndarray
        The row equals a test row.
    is_coincidental : numpy.ndarray
        The row equals a training row, presumably by coincidence.
    is_excess_dropped : numpy.ndarray
        The row is selected by `find_excess_dropped_rows`.
    """

    is_training: np.ndarray
    is_test: np.ndarray
    is_coincidental: np.ndarray
    is_excess_dropped: np.ndarray


def find_excess_dropped_rows(split_ids: np.ndarray) -> np.ndarray:
    """Return a mask of the dropped rows beyond the number that a random test set would contain.

    If all dropped rows were compared along with the test rows, missing values would appear several
    times as frequent as they are. The retained rows are a systematic sample.
    """
    is_dropped = split_ids == DROPPED
    test_fraction = (split_ids == TEST).sum() / (split_ids >= TEST).sum()
    retained_counts = np.floor(is_dropped.cumsum() * test_fraction)
    return is_dropped & (np.diff(retained_counts, prepend=0) == 0)


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """What is stored about the rows that a model was trained on.

    Attributes
    ----------
    model_role : ModelRole
        Whether the model is the challenger, the champion or neither.
    roles : StudyRoles
        The study's response, weight, group and time columns.
    fingerprint : Fingerprint
        The hashes of the study's rows.
    has_verified_rows : bool
        False if the model was fitted outside regtrack, so that its training rows are unknown.
    responses : numpy.ndarray
        The training responses that were logged, which may be a sample or empty.
    """

    model_role: ModelRole
    roles: StudyRoles
    fingerprint: Fingerprint
    has_verified_rows: bool
    responses: np.ndarray = field(default_factory=lambda: np.zeros(0))

    @property
    def response_scale(self) -> ResponseScale | None:
        """The scale of the training responses, if it is known."""
        if self.fingerprint.response_scale:
            return self.fingerprint.response_scale
        return ResponseScale.from_values(self.responses) if len(self.responses) else None

    def match_rows(self, columns: Columns) -> RowMatches:
        """Find the study's training and test rows in `columns`.

        Raises
        ------
        ComparisonError
            If `columns` appears to contain training rows that cannot be identified.
        """
        fingerprint = self.fingerprint
        hashes = hash_rows(columns, fingerprint.column_types)
        split_ids = self._match_splits_by_position(hashes)
        is_held_out = split_ids == TEST
        is_exact = split_ids >= 0
        # The rows of a held-out group are new, even if they equal training rows.
        is_in_held_out_group = is_held_out & bool(self.roles.group_column)
        undecided_rows = np.flatnonzero(~is_exact & ~is_in_held_out_group)
        is_exact[undecided_rows] = find_exact_copies(
            columns.take(undecided_rows),
            fingerprint.column_types,
            hashes[undecided_rows],
            fingerprint.training_hashes,
        )
        is_novel = ~np.isin(hashes, fingerprint.hashes)
        is_training = is_exact | self._find_rounded_rows(columns, is_novel, is_exact)

        # If all training rows are present unchanged, the other rows are not altered copies.
        if is_novel.any() and not self.has_all_training_rows(is_exact):
            # Coarse rounding can hide training rows, unless distinct responses would reveal them.
            if (is_training != is_exact).any() or not self._are_responses_distinct(columns):
                self._check_resolution(columns)
            is_training |= self._find_edited_rows(
                columns,
                is_inexact=~is_exact & ~is_held_out,
                is_unmatched=~is_training & ~is_held_out,
            )
            unmatched_rows = np.flatnonzero(~is_training & ~is_held_out)
            if self.has_response_overlap(columns.get(self.roles.response, NUMBER)[unmatched_rows]):
                raise self._make_altered_rows_error(f"the values of {self.roles.response!r}")

        is_random_split = not (self.roles.group_column or self.roles.time_column)
        if is_random_split and (split_ids >= 0).any():
            is_excess_dropped = find_excess_dropped_rows(split_ids)
        else:
            is_excess_dropped = np.zeros_like(is_training)
        equals_training_row = np.isin(hashes, fingerprint.training_hashes)
        return RowMatches(
            is_training=is_training,
            is_test=np.isin(hashes, fingerprint.hashes[fingerprint.split_ids == TEST]),
            is_coincidental=equals_training_row & ~is_training & ~is_held_out,
            is_excess_dropped=is_excess_dropped,
        )

    def match_groups(
        self, columns: Columns, group_column: str, matches: RowMatches
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the rows in a training group, and of those for which that is unknown."""
        group_hashes = hash_groups(columns, group_column)
        is_unknown = is_missing(columns.get(group_column, FACTOR))
        if self.fingerprint.group_hashes is not None:
            return np.isin(group_hashes, self.fingerprint.group_hashes), is_unknown
        # No groups were stored, so they are inferred from the matched rows.
        training_groups = group_hashes[matches.is_training & ~matches.is_test]
        is_in_training_group = np.isin(group_hashes, training_groups)
        if not self.has_all_training_rows(matches.is_training):
            is_only_test = matches.is_test & ~matches.is_training & ~matches.is_coincidental
            is_in_test_group = np.isin(group_hashes, group_hashes[is_only_test])
            was_split_by_group = group_column == self.roles.group_column
            is_unknown |= ~(is_in_test_group & was_split_by_group)
        return is_in_training_group, is_unknown & ~is_in_training_group

    def has_all_training_rows(self, is_training: np.ndarray) -> bool:
        """Return whether the mask selects as many rows as were trained on, up to a few edits."""
        training_row_count = len(self.fingerprint.training_hashes)
        return bool(is_training.sum() >= _MIN_COMPLETE_FRACTION * training_row_count)

    def has_response_overlap(self, values: np.ndarray) -> bool:
        """Return whether far more `values` equal training responses than coincidence explains."""
        sample_fraction = len(self.responses) / len(self.fingerprint.training_hashes)
        return has_significant_value_overlap(values, self.responses, sample_fraction)

    def _match_splits_by_position(self, hashes: np.ndarray) -> np.ndarray:
        """Return each row's split id, if the rows are the study's table or test set in order.

        Every other row is labelled `EXCLUDED`.
        """
        study_hashes = self.fingerprint.hashes
        study_split_ids = self.fingerprint.split_ids
        split_ids = np.full(len(hashes), EXCLUDED)
        tail = slice(-len(hashes), None)  # a separate test set is last, with its dropped rows
        if np.array_equal(hashes[: len(study_hashes)], study_hashes):
            split_ids[: len(study_split_ids)] = study_split_ids
        elif np.array_equal(hashes, study_hashes[study_split_ids == TEST]):
            split_ids[:] = TEST
        elif np.array_equal(hashes, study_hashes[tail]):
            split_ids[:] = study_split_ids[tail]
        return split_ids

    def _find_rounded_rows(
        self, columns: Columns, is_novel: np.ndarray, is_exact: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the rows in `is_novel` that are training rows with fewer digits."""
        binning = self.fingerprint.binning
        binned_hashes = self.fingerprint.binned_hashes
        is_close = np.zeros(columns.row_count, dtype=bool)
        if binning is None or binned_hashes is None or not is_novel.any():
            return is_close
        novel_rows = columns.take(np.flatnonzero(is_novel))
        is_close[is_novel] = binning.match_rows(novel_rows, binned_hashes)
        # New rows collide with training rows about as often as training rows do with one another.
        training_row_count = len(binned_hashes)
        collision_rate = (
            estimate_collision_rate(self.fingerprint.training_hashes, binned_hashes[:, 0])
            + 1 / training_row_count
        )
        max_collisions = min(3 * collision_rate * columns.row_count + 2, training_row_count / 2)
        if (is_close | is_exact).sum() <= max_collisions:
            return np.zeros_like(is_close)
        return is_close

    def _are_responses_distinct(self, columns: Columns) -> bool:
        """Return whether most training responses are distinct at the resolution of `columns`."""
        resolution = estimate_resolution(columns.get(self.roles.response, NUMBER))
        distinct_count = len(np.unique(np.rint(self.responses / resolution)))
        training_row_count = len(self.fingerprint.training_hashes)
        return distinct_count > _MIN_DISTINCT_RESPONSE_FRACTION * training_row_count

    def _check_resolution(self, columns: Columns) -> None:
        """Raise ComparisonError if `columns` is rounded too coarsely to match training rows."""
        binning = self.fingerprint.binning
        coarse_names = binning.find_coarse_columns(columns) if binning else []
        if coarse_names:
            raise ComparisonError(
                f"the values of {format_names(coarse_names)} have too few digits to distinguish "
                f"the {self.model_role}'s training rows from new rows. Pass rows at full "
                "precision in the data argument"
            )

    def _find_edited_rows(
        self, columns: Columns, is_inexact: np.ndarray, is_unmatched: np.ndarray
    ) -> np.ndarray:
        """Return a mask of the unmatched rows that are training rows with one predictor edited.

        This applies when most edited rows were already matched as rounded rows. If many are still
        unmatched, the stored sample cannot identify them all, and ComparisonError is raised.
        """
        fingerprint = self.fingerprint
        is_edited = np.zeros(columns.row_count, dtype=bool)
        if fingerprint.leave_one_out_hashes is None:
            return is_edited
        hashes_by_predictor = iter_leave_one_out_hashes(
            columns, fingerprint.column_types, self.roles.response
        )
        for (name, hashes), stored_hashes in zip(
            hashes_by_predictor, fingerprint.leave_one_out_hashes, strict=True
        ):
            sample_fraction = len(stored_hashes) / len(fingerprint.training_hashes)
            if has_significant_overlap(hashes[is_unmatched], stored_hashes, sample_fraction):
                raise self._make_altered_rows_error(f"the columns other than {name!r}")
            if has_significant_overlap(hashes[is_inexact], stored_hashes, sample_fraction):
                is_edited |= is_unmatched & np.isin(hashes, stored_hashes)
        return is_edited

    def _make_altered_rows_error(self, evidence: str) -> ComparisonError:
        return ComparisonError(
            f"{evidence} show that the {self.model_role} was trained on many of the rows, but "
            "those rows have been rounded or edited and cannot be identified. Pass the original "
            "rows, or new rows, in the data argument"
        )
