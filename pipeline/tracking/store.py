"""Finds the MLflow store that a run is mirrored into, and opens it."""

import hashlib
import os
import re
import sqlite3
import tempfile
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

from filelock import FileLock

from .. import storage
from ..config.schema import Config
from ..runs.run import Run
from ..storage.secrets import HIDDEN, redacted

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default, a call to a server that is down blocks for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",  # for artifacts on S3, as in `storage.filesystem`
}
for _name, _value in QUIET.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient  # noqa: E402

# Where MLflow's tables hold an artifact's absolute address.
ADDRESSES = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "model_versions": ["source", "storage_location"],
}


def _sqlite(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def without_credentials(uri: str) -> str:
    return re.sub(rf"[^?&]*={re.escape(HIDDEN)}&?", "", redacted(uri).replace(f"{HIDDEN}@", "")).rstrip("?&")


@dataclass(frozen=True)
class Store:
    uri: str
    folder: Path | None = None  # of a store that is embedded

    @classmethod
    def of(cls, run: Run, config: Config, local: bool = False) -> Self:
        """The server that the config or the environment names, or else the store in the run or in its sweep."""
        named, variable = config.tracking.uri, os.environ.get("MLFLOW_TRACKING_URI")
        if named and HIDDEN in named:  # as it was stored. MLflow's own variables may have the credentials
            named = variable if variable and redacted(variable) == named else without_credentials(named)
        if not local and (uri := named or variable):
            return cls(uri)
        root = sweep[0] if (sweep := run.sweep()) else run.root
        return cls.embedded(Path(root, "mlflow")) if storage.is_local(root) else cls.cached(root)

    @classmethod
    def embedded(cls, folder: Path) -> Self:
        return cls(_sqlite(folder / "mlflow.db"), folder)

    @classmethod
    def cached(cls, key: str) -> Self:
        """A store in the user's cache: for several runs together, or for one on S3, since SQLite needs a disk."""
        return cls.embedded(Path(storage.user_cache(), "mlflow", hashlib.sha256(key.encode()).hexdigest()[:16]))

    @property
    def artifacts(self) -> str | None:
        return (self.folder / "artifacts").as_uri() if self.folder else None

    def locked(self) -> AbstractContextManager[Any]:
        """Keeps a job and a dashboard from both making the database, or a run in it."""
        if not self.folder:
            return nullcontext()
        self.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder / ".lock")

    def open(self) -> MlflowClient:
        if self.folder:
            with self.locked():
                if not (database := self.folder / "mlflow.db").exists():
                    with tempfile.TemporaryDirectory(dir=self.folder) as scratch:  # MLflow cannot open a half-made one
                        MlflowClient(_sqlite(Path(scratch, "mlflow.db")))
                        os.replace(Path(scratch, "mlflow.db"), database)
                self._relocate(database)
        return MlflowClient(self.uri)

    def _relocate(self, database: Path) -> None:
        """Points a store that was moved or copied at its own folder. MLflow's API cannot change these addresses."""
        with closing(sqlite3.connect(database, timeout=60)) as connection, connection:
            query = "SELECT DISTINCT artifact_location FROM experiments WHERE artifact_location LIKE ?"
            for (old,) in connection.execute(query, ["file:%/mlflow/artifacts"]).fetchall():
                if (before := Path(unquote(old.removeprefix("file://"))).parents[1]) == database.parents[1]:
                    continue
                places = [
                    (table, column, "1", old, self.artifacts) for table in ADDRESSES for column in ADDRESSES[table]
                ]
                places.append(("tags", "value", "key = 'tiger.folder'", str(before), str(database.parents[1])))
                names = before.name, database.parents[1].name
                places += [("runs", "name", "1", *names), ("tags", "value", "key = 'mlflow.runName'", *names)]
                for table, column, rows, was, now in places:
                    connection.execute(
                        f"UPDATE {table} SET {column} = :now || substr({column}, length(:was) + 1) "
                        f"WHERE {rows} AND instr({column} || '/', :was || '/') = 1",
                        {"was": was, "now": now},
                    )
