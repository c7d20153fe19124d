"""An MLflow client that retries rate-limited calls and validates the registry before using it."""

import itertools
import logging
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mlflow import MlflowClient

# Total time for which rate-limited calls are retried. A judgement: it covers several of the
# one-minute windows that rate limiters commonly use.
RATE_LIMIT_SECONDS = 600
# Upper bound of the exponential backoff. A judgement: logging resumes soon after a limit ends.
_MAX_BACKOFF_SECONDS = 10
# MLflow keeps only the text of a failed request: urllib3's, its own, requests' or the server's.
_RATE_LIMIT_PATTERN = re.compile(
    r"too many 429 error|error code 429|429 Client Error|REQUEST_LIMIT_EXCEEDED|RESOURCE_EXHAUSTED"
)
_REGISTRY_METHOD_PATTERN = re.compile(r"registered_model|model_version|latest_versions")


class Client:
    """A proxy for `MlflowClient` that retries calls rejected with HTTP 429.

    MLflow has one retry count for all failures, which cannot both outlast a rate limit and fail
    fast on an unreachable server. That count is therefore kept low, and this class retries.

    Parameters
    ----------
    tracking_uri, registry_uri : str
        Passed to `MlflowClient`.
    check_registry : callable
        Called before each access to a method of the model registry.
    """

    def __init__(
        self, tracking_uri: str, registry_uri: str, check_registry: Callable[[], None]
    ) -> None:
        self._mlflow_client = MlflowClient(tracking_uri, registry_uri)
        self._check_registry = check_registry
        # Shared by all calls, so that the timeout applies once and not to each call in turn.
        self._rate_limit_start: float | None = None

    def __getattr__(self, name: str) -> Any:
        if _REGISTRY_METHOD_PATTERN.search(name):
            self._check_registry()
        attribute = getattr(self._mlflow_client, name)
        return partial(self.call_with_retry, attribute) if callable(attribute) else attribute

    def call_with_retry[T, **P](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function`, and retry with exponential backoff while it is rate-limited.

        Retrying is safe, because HTTP 429 means that the server did not process the request.
        """
        delays = (min(2**attempt, _MAX_BACKOFF_SECONDS) for attempt in itertools.count())
        while True:
            try:
                result = function(*args, **kwargs)
            except Exception as error:
                if not (_RATE_LIMIT_PATTERN.search(str(error)) and self._should_retry()):
                    raise
                with self.cancel_retries_on_interrupt():
                    time.sleep(next(delays))
            else:
                self._rate_limit_start = None
                return result

    @contextmanager
    def cancel_retries_on_interrupt(self) -> Iterator[None]:
        """Stop every thread's retries if the block is interrupted, so that the process can exit."""
        try:
            yield
        except KeyboardInterrupt, SystemExit:
            self._rate_limit_start = -math.inf
            raise

    def _should_retry(self) -> bool:
        """Start the timer if needed, and return whether `RATE_LIMIT_SECONDS` have yet to elapse."""
        start_time = self._rate_limit_start
        if start_time is None:
            start_time = time.monotonic()
            self._rate_limit_start = start_time
            logging.getLogger("regtrack").warning(
                "The MLflow server is rate-limiting requests. Retrying for up to %d s.",
                RATE_LIMIT_SECONDS,
            )
        return time.monotonic() - start_time < RATE_LIMIT_SECONDS
