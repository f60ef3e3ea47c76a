"""Training from Python, and the process-wide defaults that it shares with the command line."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from ..errors import TigerError
from ..runs import logs
from ..runs.resuming import resolve
from ..runs.run import Run

_training = threading.Lock()


def set_environment_defaults() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # OpenMP reads it when torch is imported


def train(
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    data: str | os.PathLike[str] | None = None,
    run: str | os.PathLike[str] = "",
) -> None:
    """Trains as `tiger train` does: in this process, as one rank of a launcher, or on Ray with `parallel.workers`.

    `config` is a recipe's name, a YAML file, or a dict of the same shape, which may have a `base`. `data` is a folder
    that `tiger shard` made, and `run` is the run's folder. The same call again resumes, and so does `train(run=...)`.

    Raises `TigerError` for a fault that the caller can mend, and `Stopped` if the job was asked to stop and has saved.
    """
    if not run:
        raise TypeError("train() needs the run's folder, as `run`")
    set_environment_defaults()
    if not logs.log.handlers:
        logs.log_to_stderr()
    from . import training

    if not _training.acquire(blocking=False):  # two runs would draw from torch's one RNG, and neither could be repeated
        raise TigerError("This process is training already. Wait for that run, or start this one in another process.")
    try:
        settings, given = resolve(folder := Run(os.fspath(run)), config)
        training.train(settings, os.fspath(data) if data else None, folder.root, given)
    finally:
        _training.release()
