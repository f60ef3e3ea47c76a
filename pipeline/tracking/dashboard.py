"""Opens runs in MLflow."""

import os
import socket
import subprocess
import sys
from contextlib import suppress

from ..config.recipes import stored_config
from ..distributed.stopping import stop_is_wanted, stopping_on_term
from ..errors import TigerError
from ..runs.run import Run
from .mirror import SYNC_SECONDS, Mirror
from .store import Store, without_credentials

SERVER_DEFAULTS = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # which takes 2 GB, for nothing here
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_MODEL_CATALOG_URI": "",  # or it fetches a list of language models
}


def mirrors_of(runs: list[Run], local: bool) -> list[Mirror]:
    """Runs that have no store and experiment in common are mirrored into one in the cache, without their models."""
    configs = [stored_config(run.config_path) for run in runs]
    stores = [Store.of(run, config, local) for run, config in zip(runs, configs, strict=True)]
    if len({(store, config.tracking.experiment) for store, config in zip(stores, configs, strict=True)}) == 1:
        return [Mirror(run, config, stores[0]) for run, config in zip(runs, configs, strict=True)]
    shared, tracking = Store.cached("\n".join(sorted(run.root for run in runs))), {"tracking": configs[0].tracking}
    return [
        Mirror(run, c.model_copy(update=tracking), shared, models=False) for run, c in zip(runs, configs, strict=True)
    ]


def open_dashboard(runs: list[Run], port: int, local: bool = False) -> None:
    """Brings MLflow up to date. If the store is not a server, this then serves it on loopback until it is ended."""
    mirrors = mirrors_of(runs, local)
    uri = mirrors[0].uri
    try:
        *_, info = [mirror.sync() for mirror in mirrors]
    except TigerError:
        raise
    except Exception as error:
        remedy = "Check the server and its credentials, or add --local."
        if folder := mirrors[0].store.folder:
            remedy = f"If the store is damaged, delete {folder} to have it built again."
        raise TigerError(f"MLflow at {uri} could not be brought up to date: {error} {remedy}") from None
    page = (
        f"/#/experiments/{info.experiment_id}/runs{'' if runs[1:] else f'/{info.run_id}'}?workflowType=machine_learning"
    )
    if uri.startswith("http"):
        print(without_credentials(uri).rstrip("/") + page)
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise TigerError(f"Port {port} cannot be used. Name another with --port.") from None
    print(f"In a few seconds, open http://127.0.0.1:{port}{page}\nCtrl-C ends the server.", flush=True)
    _serve(uri, port, mirrors)


def _serve(uri: str, port: int, mirrors: list[Mirror]) -> None:
    """Meanwhile it keeps up to date each run that no live job mirrors into this store."""
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = {**SERVER_DEFAULTS, **os.environ, "MLFLOW_BACKEND_STORE_URI": uri}  # `ps` would show an argument
    server = subprocess.Popen([*command, "--uvicorn-opts", "--log-level warning"], env=environment)
    try:
        with suppress(KeyboardInterrupt), stopping_on_term():
            while not stop_is_wanted():
                with suppress(subprocess.TimeoutExpired):
                    raise TigerError(f"MLflow's server ended with status {server.wait(SYNC_SECONDS)}. See above.")
                for mirror in mirrors:
                    mirror.sync_unless_mirrored()
    finally:
        server.terminate()
        server.wait()
