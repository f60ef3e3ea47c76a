"""Opens a run in MLflow."""

import os
import socket
import sys

from ..config.recipes import stored_config
from ..errors import TigerError
from ..runs.run import Run
from .mirror import Mirror


def open_dashboard(runs: list[Run], port: int) -> None:
    """Brings MLflow up to date. If the run's store is not a server, this process then becomes one, on loopback."""
    *_, mirror = mirrors = [Mirror(run, stored_config(run.config_path)) for run in runs]
    try:
        *_, info = [mirror.sync() for mirror in mirrors]
    except Exception as error:
        raise TigerError(f"MLflow cannot be reached: {error} Start the server, or correct its address.") from None
    page = (
        f"/#/experiments/{info.experiment_id}/runs{'' if runs[1:] else f'/{info.run_id}'}?workflowType=machine_learning"
    )
    if mirror.uri.startswith("http"):
        print(mirror.uri.rstrip("/") + page)
        return
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise TigerError(f"Port {port} cannot be used. Name another with --port.") from None
    print(f"In a few seconds, open http://127.0.0.1:{port}{page}\nCtrl-C ends the server.", flush=True)
    server = ["server", "--backend-store-uri", mirror.uri, "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # which takes 2 GB, for nothing here
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",  # or it fetches a list of language models
        **os.environ,
    }
    os.execve(
        sys.executable, [sys.executable, "-m", "mlflow", *server, "--uvicorn-opts", "--log-level warning"], environment
    )
