"""Checks, made before any fitting, that a server responds and supports logged models."""

import threading
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from http.client import HTTPException

from mlflow.exceptions import MlflowException

from ...errors import TrackingError
from .client import Client

# Timeout of the first request to a store. A judgement: enough for a slow network, and short
# enough to report a wrong address promptly.
CONNECT_TIMEOUT_SECONDS = 6


def check_server_responds(server_url: str) -> None:
    """Raise TimeoutError for an unresponsive server, which would block MLflow for minutes."""
    url = f"{server_url.rstrip('/')}/api/2.0/mlflow/experiments/search?max_results=1"
    try:
        urllib.request.urlopen(url, timeout=CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, HTTPException, ValueError) as error:
        # Any other failure is immediate, and is left to the client, which has the credentials.
        if isinstance(getattr(error, "reason", error), TimeoutError):
            raise TimeoutError from None


def call_with_timeout[T](function: Callable[[], T]) -> T:
    """Return `function()`, or raise TimeoutError after `CONNECT_TIMEOUT_SECONDS`.

    Database drivers and the Databricks client have no common timeout option. The call runs in a
    daemon thread, which is abandoned on timeout.
    """
    future: Future[T] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_function, daemon=True)
    thread.start()
    thread.join(CONNECT_TIMEOUT_SECONDS)
    return future.result(timeout=0)


def check_logged_model_support(client: Client, redacted_uri: str) -> None:
    """Raise TrackingError if the server is older than MLflow 3.

    A nonexistent model is requested: MLflow 3 reports it missing, and MLflow 2 has no endpoint.
    """
    try:
        client.get_logged_model("m-" + "0" * 32)
    except MlflowException as error:
        if error.error_code == "ENDPOINT_NOT_FOUND":
            raise TrackingError(
                f"The server at {redacted_uri} does not support logged models, so it is older "
                "than MLflow 3. Upgrade the server, or use another tracking_uri."
            ) from None
