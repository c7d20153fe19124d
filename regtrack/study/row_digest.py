"""The tag that identifies which studies can be ranked together."""

import numpy as np

from ..data.table.hashing import compute_digest, hash_column
from ..evaluation.results import Study


def compute_row_tag(study: Study) -> str:
    """Return a tag that two studies share only if they have the same rows, folds and metric."""
    arrays = []
    for rows in (study.train, study.test):
        arrays.append(hash_column(study.y[rows.positions]))
        if study.table.weights_column and rows.row_count:
            arrays.append(rows.get_weights())
    # With `time` the first block is never scored, and with `group` the error is on new groups.
    scheme_flags = [study.table.groups is None, study.table.times is None]
    arrays.append(np.array([study.train.row_count, *scheme_flags], dtype=np.int64))
    metric_bytes = np.frombuffer((study.metric.name + study.metric.fingerprint).encode(), np.uint8)
    fold_ids = study.table.split_ids[study.train.positions]
    fold_digest = compute_digest(*arrays, fold_ids, metric_bytes)
    return f"{fold_digest[:8]}-{compute_digest(*arrays)}"


def get_row_digest(tag: str) -> str:
    """Return the part of `tag` that identifies the rows alone. Format 1 stored only this."""
    return tag.rpartition("-")[2]
