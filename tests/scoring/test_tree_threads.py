"""Tree predictions use no more threads than `n_jobs` allows."""

import threading
import time

import numpy as np
import pytest

from regtrack.parallel import Executor
from regtrack.scoring.predictors.trees import predict_in_blocks


@pytest.mark.parametrize("core_count", [1, 2])
def test_the_active_executor_limits_the_threads(core_count):
    thread_ids = set()

    def predict_block(block):
        thread_ids.add(threading.get_ident())
        time.sleep(0.05)  # so that the pool starts every thread that it may
        return block

    with Executor(core_count).activate():
        predictions = predict_in_blocks(predict_block, np.arange(6), block_rows=1)
    assert predictions.tolist() == list(range(6))
    assert len(thread_ids) <= core_count
