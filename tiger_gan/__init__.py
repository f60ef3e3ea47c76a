"""The TIGER text-to-image GAN.

`train("small", data=SHARDS, run=RUN)` trains one, and `Tiger.load(RUN).generate(["a red bird"], seed=0)` samples it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .pipeline.errors import Stopped, TigerError

if TYPE_CHECKING:
    from .models.generator import Generator
    from .pipeline.config.metrics import Metric
    from .pipeline.inference.sampler import Tiger
    from .pipeline.jobs.api import train

__all__ = ["Generator", "Metric", "Stopped", "Tiger", "TigerError", "train"]
_LAZY = {  # imported on first use, so that the command line starts without torch
    "Generator": ".models.generator",
    "Metric": ".pipeline.config.metrics",
    "Tiger": ".pipeline.inference.sampler",
    "train": ".pipeline.jobs.api",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
