"""Training from Python, and the process-wide defaults that it shares with the command line."""

import os
import threading
from collections.abc import Mapping
from typing import Any

from ..config.recipes import load_config
from ..errors import TigerError
from ..runs import logs

_training = threading.Lock()


def set_environment_defaults() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # OpenMP reads it when torch is imported


def train(
    config: str | os.PathLike[str] | Mapping[str, Any], data: str | os.PathLike[str], run: str | os.PathLike[str]
) -> None:
    """Trains as `tiger train` does: in this process, as one rank of a launcher, or on Ray with `parallel.workers`.

    `config` is a recipe's name, a YAML file, or a dict of the same shape, which may have a `base`. `data` is a folder
    that `tiger shard` made, and `run` is the run's folder. The same call again resumes.

    Raises `TigerError` for a fault that the caller can mend, and `Stopped` if the job was asked to stop and has saved.
    """
    set_environment_defaults()
    if not logs.log.handlers:
        logs.log_to_stderr()
    from . import training

    if not _training.acquire(blocking=False):  # two runs would draw from torch's one RNG, and neither could be repeated
        raise TigerError("This process is training already. Wait for that run, or start this one in another process.")
    try:
        training.train(load_config(config), os.fspath(data), os.fspath(run))
    finally:
        _training.release()
