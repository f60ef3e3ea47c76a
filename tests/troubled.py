"""Loss terms that upset training, or report on the process that they run in."""

import os
import sys
import time
from pathlib import Path

import torch


def diverging(generated):
    """NaN until the run `$TROUBLED_RUN` has been rescued. Then it dawdles on Ray, to spare the CPU."""
    if not Path(os.environ["TROUBLED_RUN"], "abandoned").exists():
        return generated.score * torch.nan
    time.sleep(0.3 * ("ray" in sys.modules))
    return generated.score


def niceness(generated):
    return torch.full_like(generated.score, os.nice(0))


def spinning(generated):
    return torch.full_like(generated.score, os.environ.get("OMP_WAIT_POLICY") == "ACTIVE")
