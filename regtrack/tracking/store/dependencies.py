"""Errors for optional packages that are not installed, as distinct from failures of the store."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from ...errors import RegtrackError

# The module that MLflow imports to write artifacts, by the scheme of the artifact URI.
_ARTIFACT_MODULE_BY_SCHEME = {
    "s3": "boto3",
    "r2": "boto3",
    "b2": "boto3",
    "gs": "google.cloud.storage",
    "wasbs": "azure.storage.blob",
    "abfss": "azure.storage.filedatalake",
    "sftp": "pysftp",
}
# The requirement to install, for modules whose name does not make it obvious.
_REQUIREMENT_BY_MODULE = {
    "psycopg": "psycopg[binary]",
    "pymysql": "pymysql",
    "psycopg2": "psycopg2-binary",
    "MySQLdb": "mysqlclient",
    "google.cloud.storage": "google-cloud-storage",
    "azure.storage.blob": "azure-storage-blob",
    "azure.storage.filedatalake": "azure-storage-file-datalake",
}


class MissingPackageError(RegtrackError, ImportError):
    """A database driver, a cloud storage client or a saved model's library is not installed."""

    @classmethod
    def from_module(cls, module_name: str, needed_by: str) -> MissingPackageError:
        """Return the error for `module_name`, with `needed_by` as the subject of its message."""
        requirement = _REQUIREMENT_BY_MODULE.get(module_name, "its package")
        return cls(
            f"{needed_by} needs the module {module_name!r}, which is not installed. "
            f"Install {requirement}."
        )


@contextmanager
def translate_import_errors(needed_by: str) -> Iterator[None]:
    """Raise `MissingPackageError` for any exception in the block caused by a missing module."""
    try:
        yield
    except RegtrackError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:  # MLflow wraps some import errors in its own exception
            if isinstance(cause, ModuleNotFoundError) and cause.name:
                raise MissingPackageError.from_module(cause.name, needed_by) from None
            cause = cause.__cause__
        raise


def check_artifact_client(artifact_uri: str) -> None:
    """Raise `MissingPackageError` if the module that writes to `artifact_uri` is not installed.

    MLflow would fail only at the first upload, after the models have been fitted.
    """
    scheme = artifact_uri.partition(":")[0]
    if module_name := _ARTIFACT_MODULE_BY_SCHEME.get(scheme):
        try:
            import_module(module_name)
        except ModuleNotFoundError:
            needed_by = f"Writing the experiment's artifacts to {scheme}://"
            raise MissingPackageError.from_module(module_name, needed_by) from None
