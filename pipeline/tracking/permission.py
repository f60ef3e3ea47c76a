"""Keeps a run that may be someone else's from choosing the server that gets the user's MLflow credentials."""

import os
from collections.abc import Sequence

from ..config.recipes import stored_config
from ..errors import TigerError
from ..runs.run import Run
from .store import without_credentials


def check_server(runs: Sequence[Run]) -> None:
    """Refuses the server or database that all the runs name, unless the user names it too."""
    named = {_plain(stored_config(run.config_path).tracking.uri) for run in runs}
    if len(named) == 1 and (uri := named.pop()) not in ("", _plain(os.environ.get("MLFLOW_TRACKING_URI"))):
        raise TigerError(
            f"The run's config names the MLflow store {uri}, which is not contacted unless you ask. "
            "If you trust it, set MLFLOW_TRACKING_URI to it. `tiger dashboard --local` needs no server."
        )


def _plain(uri: str | None) -> str:
    return without_credentials(uri or "").rstrip("/")
