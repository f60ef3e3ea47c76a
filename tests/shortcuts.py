"""Costs that would otherwise be paid in hundreds of tests. Commands run as subprocesses still pay them."""

import sqlite3
from contextlib import closing

from mlflow.store.db import utils

import tests.site.sitecustomize  # noqa: F401
from tiger_gan.pipeline.jobs import training

_migrate = utils._initialize_tables
_empty_store = []


def _copy_empty_store(engine):
    """MLflow's migrations run once in a process, and further SQLite stores are copies of their result."""
    if not _empty_store:
        _migrate(engine)
    with closing(engine.raw_connection()) as connection:
        if _empty_store:
            with closing(sqlite3.connect(":memory:")) as empty:
                empty.deserialize(_empty_store[0])
                empty.backup(connection.driver_connection)
        else:
            _empty_store.append(connection.driver_connection.serialize())


utils._initialize_tables = _copy_empty_store
training.GRID_PROMPTS = 1  # a whole grid takes as long as five of `tiny`'s steps
