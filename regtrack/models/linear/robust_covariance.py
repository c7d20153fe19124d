"""Sandwich covariances, as in R's `sandwich`, summed by block so that they work on a cluster."""

from functools import partial

import numpy as np
import pandas as pd

from ...data.design.blocks import encode_rows
from ...data.table.hashing import hash_column
from ...data.table.rows import RowSelection
from ...errors import DataError
from ...scoring.columns.arrays import FACTOR
from ...scoring.design import Design
from ...solvers.families import Family
from ...solvers.glm.blocks import EncodedBlock

# A leverage within this distance of 1 is treated as 1. A judgement about rounding error.
LEVERAGE_TOLERANCE = 1e-10


def compute_robust_factor(
    rows: RowSelection,
    design: Design,
    family: Family,
    beta: np.ndarray,
    inverse_factor: np.ndarray,
    *,
    se: str,
    cluster: str | None,
) -> tuple[np.ndarray | None, float | None]:
    """Compute a factor of the HC0, HC3 or cluster-robust covariance of `beta`.

    `inverse_factor` is W, with W W' the inverse of the weighted X'X.

    Returns
    -------
    covariance_factor : ndarray or None
        S, with S S' the covariance. None if `se` is "classical" and `cluster` is None.
    cluster_df : float or None
        The degrees of freedom of the tests: the number of clusters minus 1. None without `cluster`.
    """
    if cluster is None and se == "classical":
        return None, None
    blocks = encode_rows(design, rows, centered=False, single_pass=True).blocks
    compute_scores = partial(_compute_scores, family, beta, inverse_factor, is_hc3=se == "hc3")
    cluster_df = None
    if cluster is None:

        def compute_block_meat(block: EncodedBlock) -> tuple[np.ndarray]:
            scores = compute_scores(block)
            return (scores.T @ scores,)

        [meat] = blocks.sum_blocks(compute_block_meat)
    else:

        def sum_scores_by_cluster(block: EncodedBlock) -> pd.DataFrame:
            cluster_ids = hash_column(block.source_block.columns.get(cluster, FACTOR))
            return pd.DataFrame(compute_scores(block)).groupby(cluster_ids).sum()

        block_sums = pd.concat(blocks.map_blocks(sum_scores_by_cluster))
        cluster_scores = block_sums.groupby(level=0).sum().to_numpy()
        cluster_count, rank = cluster_scores.shape
        if cluster_count < 2:
            raise DataError(
                f"Clustered standard errors need two or more clusters; cluster={cluster!r} has one."
            )
        meat = cluster_count / (cluster_count - 1) * cluster_scores.T @ cluster_scores
        cluster_df = cluster_count - 1.0
        if family.is_least_squares:  # `vcovCL` uses HC1 for least squares, and otherwise HC0
            meat *= (rows.row_count - 1) / max(rows.row_count - rank, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(meat)
    return inverse_factor @ (eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))), cluster_df


def _compute_scores(
    family: Family,
    beta: np.ndarray,
    inverse_factor: np.ndarray,
    block: EncodedBlock,
    *,
    is_hc3: bool,
) -> np.ndarray:
    """Return each row's score vector, in a basis in which the weighted X'X is the identity."""
    likelihood = block.evaluate_likelihood(family, block.x.multiply(beta))
    whitened = block.x.multiply(inverse_factor)
    row_scores = likelihood.score
    if is_hc3:
        one_minus_leverage = 1 - likelihood.information * np.einsum("ij,ij->i", whitened, whitened)
        undefined_rows = np.flatnonzero(one_minus_leverage < LEVERAGE_TOLERANCE)
        if undefined_rows.size:
            row_label = block.source_block.columns.index[undefined_rows[0]]
            raise DataError(
                f"HC3 standard errors are undefined: row {row_label} has leverage 1, as the only "
                "row of a level does. Merge rare levels, or use se='classical'."
            )
        row_scores = row_scores / one_minus_leverage
    whitened *= row_scores[:, None]
    return whitened
