"""Loading a saved model's scorer.

For a local directory of a built-in model, this imports neither MLflow nor the estimators.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from .._typing import PathLike
from ..errors import RegtrackError, TrackingError, format_exception
from ..scoring.runtime import pyfunc
from ..scoring.runtime.scorer import Scorer
from ..tracking.store.dependencies import translate_import_errors
lazy from ..tracking.runs.reader import download_model
lazy from ..tracking.store.environment import quiet_mlflow
lazy from ..tracking.store.store import Store


def is_directory_uri(uri: PathLike) -> bool:
    """Return whether `uri` is a local path, as opposed to a URI that a store must resolve."""
    return ":/" not in str(uri) or Path(uri).is_dir()


@contextmanager
def open_model_directory(uri: PathLike, tracking_uri: str | None) -> Iterator[Path]:
    """Yield the local directory of the model at `uri`. A download is deleted on exit."""
    if is_directory_uri(uri):
        yield Path(uri)
        return
    with tempfile.TemporaryDirectory() as directory:
        yield download_model(Store(tracking_uri), str(uri), directory)


@contextmanager
def translate_load_errors(directory: Path, display_name: str) -> Iterator[None]:
    """Check that `directory` is a regtrack model, and raise RegtrackError if the block fails."""
    if not (directory / "data" / "model.json").is_file():
        raise TrackingError(
            f"{display_name} is not a regtrack model. "
            "Pass a model directory, or a models:/ or runs:/ URI."
        )
    try:
        with translate_import_errors(f"The model {display_name}"):
            yield
    except RegtrackError:
        raise
    except Exception as error:
        raise RegtrackError(
            f"The model {display_name} cannot be loaded. {format_exception(error)}"
        ) from error


def load_scorer(uri: str, tracking_uri: str | None) -> Scorer:
    """Load only the scorer of the model at `uri`, which is all that prediction needs."""
    with (
        open_model_directory(uri, tracking_uri) as directory,
        translate_load_errors(directory, uri),
    ):
        data_directory = directory / "data"
        # Only a third-party estimator is loaded through MLflow.
        uses_mlflow = pyfunc.get_estimator_directory(data_directory, 0).exists()
        with quiet_mlflow if uses_mlflow else nullcontext():
            _, _, scorer = pyfunc.load_model(data_directory)
        return scorer
