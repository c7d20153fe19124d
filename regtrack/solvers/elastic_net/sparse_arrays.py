"""The record of arrays that `sparse` passes to `sparse_kernels`."""

from typing import NamedTuple

import numpy as np


class SparseQuadraticForm(NamedTuple):
    """The function β'Aβ / 2 - c'β, where A = Q - u u' and Q is in compressed sparse row format."""

    indptr: np.ndarray
    indices: np.ndarray
    values: np.ndarray
    means: np.ndarray  # u
    xy: np.ndarray  # c
    diagonal: np.ndarray  # of A
