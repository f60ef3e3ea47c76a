"""Loss terms that upset training, or report on the process that they run in."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist


def diverging(generated):
    """NaN until the run `$TROUBLED_RUN` has been rescued. Then it dawdles, to leave the CPU to what a test awaits."""
    if not Path(os.environ["TROUBLED_RUN"], "abandoned").exists():
        return generated.score * torch.nan
    time.sleep(0.3 * dist.is_initialized())
    return generated.score


def niceness(generated):
    return torch.full_like(generated.score, os.nice(0))


def spinning(generated):
    return torch.full_like(generated.score, os.environ.get("OMP_WAIT_POLICY") == "ACTIVE")
