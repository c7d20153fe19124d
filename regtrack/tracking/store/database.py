"""Atomic creation of SQLite stores, and the schema check that prevents implicit migrations."""

import gzip
import os
import shutil
import sqlite3
import tempfile
import zlib
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import mlflow
import sqlalchemy
from filelock import FileLock

from ...errors import TrackingError
from ...parallel import SharedContext
from .connectivity import call_with_timeout
from .environment import override_environment

# MLflow never closes a pooled connection, and Windows cannot delete a file that is open.
_NO_POOL_VARIABLES = {
    "MLFLOW_SQLALCHEMYSTORE_POOLCLASS": "NullPool",
    "MLFLOW_SQLALCHEMYSTORE_POOL_SIZE": None,
    "MLFLOW_SQLALCHEMYSTORE_MAX_OVERFLOW": None,
}
_pooling_disabled = SharedContext(lambda: override_environment(_NO_POOL_VARIABLES))


def is_database_uri(uri: str) -> bool:
    """Return whether `uri` is a SQLAlchemy URL in a dialect that MLflow supports."""
    dialect = uri.split(":")[0].split("+")[0]
    return dialect in ("sqlite", "postgresql", "mysql", "mssql")


def get_sqlite_path(uri: str) -> Path | None:
    """Return the database file of a SQLite URI, or None for any other URI."""
    return Path(str(sqlalchemy.make_url(uri).database)) if uri.startswith("sqlite:") else None


def is_nonempty_file(path: Path) -> bool:
    """Return whether `path` exists and has at least one byte."""
    return path.exists() and path.stat().st_size > 0


def _to_sqlite_uri(path: Path) -> str:
    return f"sqlite:///{path.as_posix()}"


def _get_ssl_arguments(uri: str) -> dict[str, str]:
    """Return the driver arguments that MLflow takes from `MLFLOW_MYSQL_SSL_*` for `uri`."""
    if not uri.startswith("mysql"):
        return {}
    paths = {
        name: os.environ.get(f"MLFLOW_MYSQL_{name.upper()}")
        for name in ("ssl_ca", "ssl_cert", "ssl_key")
    }
    return {name: path for name, path in paths.items() if path}


@dataclass(frozen=True, kw_only=True)
class _DatabaseSchema:
    """The Alembic revision and the tables of a database."""

    revision: str | None
    table_names: list[str]


def _read_schema(uri: str) -> _DatabaseSchema:
    engine = sqlalchemy.create_engine(
        uri, poolclass=sqlalchemy.NullPool, connect_args=_get_ssl_arguments(uri)
    )
    with engine.connect() as connection:
        table_names = sqlalchemy.inspect(connection).get_table_names()
        revision = None
        if "alembic_version" in table_names:
            revision = connection.scalar(sqlalchemy.text("SELECT version_num FROM alembic_version"))
    return _DatabaseSchema(revision=revision, table_names=table_names)


def _build_empty_database() -> bytes:
    """Run the installed MLflow's migrations on a new SQLite file, and return its content."""
    with tempfile.TemporaryDirectory() as directory, _pooling_disabled:
        path = Path(directory, "new.db")
        mlflow.MlflowClient(_to_sqlite_uri(path)).search_experiments(max_results=1)
        # The default experiment records this process's directory. MLflow recreates it on opening.
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("PRAGMA secure_delete = ON")
            connection.execute("DELETE FROM experiments")
        return path.read_bytes()


def _get_empty_database() -> bytes:
    """Return an empty SQLite store from the user's cache, as building one takes over a second."""
    content = b""
    with suppress(OSError, RuntimeError):  # the home directory is missing or read-only
        cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        cache_path = Path(cache_directory, "regtrack", f"mlflow-{mlflow.__version__}.db.gz")
        with suppress(OSError, EOFError, zlib.error):  # the cache file is missing or truncated
            if content := gzip.decompress(cache_path.read_bytes()):
                return content
        content = _build_empty_database()
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_bytes(gzip.compress(content))
    return content or _build_empty_database()


def create_sqlite_store(path: Path) -> None:
    """Create a SQLite store at `path`, unless one exists.

    It is built elsewhere and renamed into position, so no process can open a partial store.
    """
    if is_nonempty_file(path):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"), tempfile.TemporaryDirectory() as directory:
        if is_nonempty_file(path):
            return
        build_path = Path(directory, "new.db")
        build_path.write_bytes(_get_empty_database())
        with _pooling_disabled:
            mlflow.MlflowClient(_to_sqlite_uri(build_path)).search_experiments(max_results=1)
        staging_path = Path(f"{path}.new")  # on the same file system, so the rename is atomic
        shutil.copyfile(build_path, staging_path)
        with staging_path.open("rb+") as staging_file:
            os.fsync(staging_file.fileno())
        staging_path.replace(path)


@cache
def _get_current_schema() -> _DatabaseSchema:
    """Return the installed MLflow's schema, which can only be read from a store that it built."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "new.db")
        path.write_bytes(_get_empty_database())
        return _read_schema(_to_sqlite_uri(path))


def check_schema_revision(uri: str, redacted_uri: str) -> None:
    """Raise TrackingError if the database at `uri` has another MLflow version's schema.

    MLflow migrates an older database when it opens it, after which the older MLflow cannot use it.
    """
    actual = call_with_timeout(lambda: _read_schema(uri))
    if not {"experiments", "registered_models"} & set(actual.table_names):
        return
    expected = _get_current_schema()
    if actual.revision == expected.revision:
        return
    is_older = not set(expected.table_names) <= set(actual.table_names)
    raise TrackingError(
        f"{redacted_uri} is from {'an older' if is_older else 'another'} MLflow than "
        f"{mlflow.__version__}, and regtrack does not migrate databases. Use another store, or the "
        "MLflow version that created it. To upgrade an older store, back it up and run: "
        f"mlflow db upgrade {redacted_uri}"
    )
