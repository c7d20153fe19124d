"""Resolving and opening an MLflow store, without changing the user's global MLflow state."""

import os
import re
import shlex
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import mlflow
from mlflow.entities import Experiment, Run
from mlflow.exceptions import MlflowException

from ...errors import RegtrackError, TrackingError, format_exception
from . import connectivity, database
from .client import Client
from .dependencies import check_artifact_client, translate_import_errors
from .environment import quiet_mlflow

DEFAULT_EXPERIMENT = "regtrack"
# A shorter password is masked only inside a URI. A judgement: it would match unrelated text.
_MIN_MASKED_PASSWORD_LENGTH = 4
# Characters of the underlying error that a TrackingError quotes. A judgement, for readability.
_MAX_CAUSE_LENGTH = 600
# Attempts at a write that can conflict with another process's. A judgement: once the other
# process has created the record, the next attempt succeeds.
_MAX_WRITE_ATTEMPTS = 3


def redact(text: str, uri: str = "") -> str:
    """Remove the credentials of every URI in `text`, and mask the password of `uri` anywhere."""
    if password_match := re.match(r"[^/]*://[^/:@]*:(.+)@", uri):
        for password in (password_match[1], unquote(password_match[1])):
            text = text.replace(f":{password}@", "@")
            if len(password) >= _MIN_MASKED_PASSWORD_LENGTH:
                text = text.replace(password, "***")
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(?i)\b(password|pwd|token|secret|api_?key)=[^&;\s'\"]+", r"\1=***", text)


def _resolve_uri(location: str | os.PathLike[str] | None) -> str:
    """Return the canonical URI of `location`, in which a SQLite path is absolute.

    None means MLflow's tracking URI if one is set, and otherwise `./mlflow.db`.
    """
    if location is None:
        location = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else "mlflow.db"
    uri = os.fspath(location)
    has_scheme = "://" in uri
    if uri.startswith("sqlite:///") or (not has_scheme and uri.endswith((".db", ".sqlite"))):
        path, separator, query = uri.removeprefix("sqlite:///").partition("?")
        if has_scheme:
            path = unquote(path)
        absolute_path = Path(path).expanduser().absolute().as_posix()
        escaped_path = absolute_path.replace("%", "%25").replace("?", "%3F")
        return f"sqlite:///{escaped_path}{separator}{query}"
    if urlsplit(uri).scheme in ("", "file") and not uri.startswith("databricks"):
        raise TrackingError(
            f"The tracking URI {redact(uri)!r} is a file store, which MLflow no longer supports. "
            "Use sqlite:///mlflow.db or a server URL; 'mlflow migrate-filestore' moves old runs."
        )
    return uri


def _is_same_store(uri: str, resolved_uri: str) -> bool:
    try:
        return _resolve_uri(uri) == resolved_uri
    except TrackingError:
        return False


def _prepare_store(uri: str) -> None:
    """Create a missing SQLite store, and check that MLflow will not migrate `uri` or hang on it."""
    if sqlite_path := database.get_sqlite_path(uri):
        database.create_sqlite_store(sqlite_path)
    if database.is_database_uri(uri):
        database.check_schema_revision(uri, redact(uri, uri))
    elif uri.startswith("http"):
        connectivity.check_server_responds(redact(uri, uri))


@contextmanager
def _translate_errors(
    component: str, uri: str, failure: str, other_uri: str = ""
) -> Iterator[None]:
    """Raise TrackingError for a failure of `component`, which is "store" or "registry".

    The credentials of `uri` and `other_uri` are removed from the message.
    """
    redacted_uri = redact(uri, uri)
    try:
        with quiet_mlflow, translate_import_errors(f"The MLflow {component} at {redacted_uri}"):
            yield
    except RegtrackError:
        raise
    except Exception as error:
        if type(error) is TimeoutError:
            cause = f"No response within {connectivity.CONNECT_TIMEOUT_SECONDS} s."
        else:
            cause = format_exception(error)
        cause = redact(redact(cause, uri), other_uri).partition("\n[SQL:")[0]
        raise TrackingError(
            f"The MLflow {component} at {redacted_uri} {failure}. {cause[:_MAX_CAUSE_LENGTH]}"
        ) from None


class Store:
    """An open MLflow tracking store that is known to respond, and its model registry.

    Parameters
    ----------
    uri : str or path-like, optional
        A tracking URI or the path of a SQLite file. The default is MLflow's tracking URI if one
        is set, and otherwise `./mlflow.db`.
    create : bool, default False
        Whether the caller will log to the store. If so, a missing SQLite file is created, and a
        server must support logged models.
    """

    def __init__(self, uri: str | os.PathLike[str] | None = None, create: bool = False) -> None:
        self.uri = _resolve_uri(uri)
        self.redacted_uri = redact(self.uri, self.uri)
        self.sqlite_path = database.get_sqlite_path(self.uri)
        self.is_remote = self.uri.startswith(("http", "databricks"))
        self.registry_uri = self._select_registry_uri()
        self._is_registry_checked = self.registry_uri == self.uri
        with self.translate_errors("cannot be opened"):
            if self.sqlite_path and not create and not database.is_nonempty_file(self.sqlite_path):
                raise TrackingError(
                    f"There is no MLflow store at {self.sqlite_path}. Run a study first."
                )
            _prepare_store(self.uri)
            self.client = Client(self.uri, self.registry_uri, self.check_registry)
            if self.uri.startswith("databricks"):
                connectivity.call_with_timeout(
                    lambda: self.client.search_experiments(max_results=1)
                )
            elif self.is_remote:
                self.client.search_experiments(max_results=1)
            if self.is_remote and create:
                connectivity.check_logged_model_support(self.client, self.redacted_uri)

    def _select_registry_uri(self) -> str:
        """Return the tracking URI, as MLflow does, unless the user has set a separate registry."""
        if mlflow.is_tracking_uri_set() and self._is_global_store():
            configured_uri = mlflow.get_registry_uri()
        else:
            configured_uri = os.environ.get("MLFLOW_REGISTRY_URI")
        if configured_uri is None and self.uri.startswith("databricks"):
            return self.uri.replace("databricks", "databricks-uc", 1)  # MLflow's default
        if configured_uri and configured_uri.startswith("sqlite:///"):
            configured_uri = _resolve_uri(configured_uri)
        if configured_uri and not _is_same_store(configured_uri, self.uri):
            return configured_uri
        return self.uri

    def check_registry(self) -> None:
        """Validate a separate registry. This is deferred to first use, as a study needs none."""
        if not self._is_registry_checked:
            with _translate_errors("registry", self.registry_uri, "cannot be opened"):
                _prepare_store(self.registry_uri)
            self._is_registry_checked = True

    def translate_errors(self, failure: str) -> AbstractContextManager[None]:
        """Return a context that turns any exception into a regtrack error without credentials.

        `failure` completes the sentence "The MLflow store at <uri> ...". The original exception
        is not chained, since its message can contain credentials.
        """
        return _translate_errors("store", self.uri, failure, self.registry_uri)

    def _is_global_store(self) -> bool:
        """Return whether MLflow's global tracking URI refers to this store."""
        return _is_same_store(mlflow.get_tracking_uri(), self.uri)

    def get_active_run(self) -> Run | None:
        """Return the user's run in this store: the active run, or the one `mlflow run` created."""
        active_run = mlflow.active_run()
        if active_run and self._is_global_store():
            return active_run
        run_id = os.environ.get("MLFLOW_RUN_ID")
        run = self.find_run(run_id) if run_id else None
        if run_id and run is None and self._is_global_store():
            raise TrackingError(
                f"MLFLOW_RUN_ID is {run_id!r}, but {self.redacted_uri} has no such run."
            )
        return run

    def find_run(self, run_id: str) -> Run | None:
        """Return the run, or None if it does not exist or is deleted."""
        if not re.fullmatch(r"\w+", str(run_id)):
            return None
        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if is_not_found(error):
                return None
            raise
        return run if run and run.info.lifecycle_stage != "deleted" else None

    def get_experiment(self, name: str | None, create: bool = True) -> Experiment:
        """Return the experiment `name`, or else MLflow's current one, or `DEFAULT_EXPERIMENT`.

        `create` means that the caller will log to it: a missing experiment is created, and the
        client for its artifact store must be installed.
        """
        active_run = self.get_active_run() if name is None else None
        configured_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if active_run:
            experiment = self.client.get_experiment(active_run.info.experiment_id)
        elif name is None and configured_id and self._is_global_store():
            experiment = self.client.get_experiment(configured_id)
        else:
            name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
            experiment = self.client.get_experiment_by_name(name)
        if experiment is None and not create:
            raise TrackingError(f"There is no experiment {name!r} in {self.redacted_uri}.")
        experiment = experiment or self._create_experiment(str(name))
        if experiment.lifecycle_stage == "deleted":
            raise TrackingError(
                f"The experiment {experiment.name!r} was deleted, and its name cannot be reused. "
                "Choose another name, or restore it: "
                f"mlflow experiments restore -x {experiment.experiment_id}"
            )
        if create:
            check_artifact_client(experiment.artifact_location)
        return experiment

    def _create_experiment(self, name: str) -> Experiment:
        artifact_uri = None
        if self.sqlite_path:  # MLflow's default would depend on the working directory
            artifact_directory = self.sqlite_path.parent / "mlartifacts" / uuid.uuid4().hex[:12]
            artifact_uri = artifact_directory.as_uri()
        try:
            return self.client.get_experiment(self.client.create_experiment(name, artifact_uri))
        except MlflowException:  # another process may have just created it
            experiment = self.client.get_experiment_by_name(name)
            if experiment is None:
                raise
            return experiment

    def _resolve_artifact_uri(self, uri: str) -> str:
        """Resolve a `runs:/` or `models:/` URI in this store. MLflow would use its global store."""
        if match := re.fullmatch(r"runs:/(\w+)/(.*)", uri):
            run_id, path = match.groups()
            run = self.client.get_run(run_id)
            outputs = run.outputs.model_outputs if run.outputs else ()
            for output in outputs:
                model = self.client.get_logged_model(output.model_id)
                if model.name == path.rstrip("/"):
                    return model.artifact_location
            return f"{run.info.artifact_uri}/{path}"
        if not uri.startswith("models:/") or self.registry_uri.startswith("databricks"):
            return uri
        if name_and_version := self.resolve_registry_uri(uri):
            download_uri = self.client.get_model_version_download_uri(*name_and_version)
            return self._resolve_artifact_uri(download_uri)
        return self.client.get_logged_model(uri.removeprefix("models:/")).artifact_location

    def resolve_registry_uri(self, uri: str) -> tuple[str, str] | None:
        """Return the name and current version that a registry URI refers to, or None if not one."""
        match = re.fullmatch(r"models:/([^/@]+)(?:@(.+)|/(.+))", uri)
        if not match:
            return None
        name, alias, version = match.groups()
        if alias:
            version = self.client.get_model_version_by_alias(name, alias).version
        elif not version.isdigit():
            stage = None if version.lower() == "latest" else version
            version = self._get_latest_version(name, stage)
        return name, str(version)

    def _get_latest_version(self, name: str, stage: str | None) -> int:
        """Return the highest version of the model `name` in `stage`, or in any stage."""
        # MLflow warns that stages are deprecated.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            versions = self.client.get_latest_versions(name, [stage] if stage else None)
        if not versions:
            qualifier = f" in the stage {stage!r}" if stage else ""
            raise TrackingError(f"The registered model {name!r} has no version{qualifier}.")
        return max(int(version.version) for version in versions)

    def download(self, uri: str, output_directory: str | Path) -> Path:
        """Download the artifact or model at `uri` into `output_directory`, and return its path."""
        artifact_uri = self._resolve_artifact_uri(uri)
        if artifact_uri.startswith("models:"):
            self.check_registry()
        local_path = self.client.call_with_retry(
            mlflow.artifacts.download_artifacts,
            artifact_uri,
            dst_path=str(output_directory),
            tracking_uri=self.uri,
            registry_uri=self.registry_uri,
        )
        return Path(local_path)

    def format_command(self, arguments: str) -> str:
        """Return a `regtrack` command line that uses this store from the working directory."""
        is_default_path = self.sqlite_path == Path("mlflow.db").absolute()
        if is_default_path and "MLFLOW_TRACKING_URI" not in os.environ:
            return f"regtrack {arguments}"
        return f"regtrack {arguments} --tracking-uri {shlex.quote(self.redacted_uri)}"


def iter_search_results(
    search: Callable[..., Any], *args: object, **kwargs: object
) -> Iterator[Any]:
    """Yield the results of a paginated MLflow search, and request each page on demand."""
    page_token = None
    while True:
        page = search(*args, **kwargs, page_token=page_token)
        yield from page
        page_token = page.token
        if not page_token:
            return


def retry_on_conflict[T](write: Callable[..., T], *args: object) -> T:
    """Call the idempotent function `write`, and retry if it raises MlflowException.

    When two processes create the same record concurrently, MLflow fails the second.
    """
    for _ in range(_MAX_WRITE_ATTEMPTS - 1):
        with suppress(MlflowException):
            return write(*args)
    return write(*args)


def is_not_found(error: MlflowException) -> bool:
    """Return whether `error` reports that the requested resource does not exist."""
    error_codes = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND")  # the second is Unity Catalog's
    return error.error_code in error_codes or "not found" in error.message
