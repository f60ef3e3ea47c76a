"""The TIGER text-to-image GAN: `Tiger.load(model).generate(["a red bird"], seed=0)`."""

from typing import TYPE_CHECKING, Any

from .pipeline.errors import TigerError

if TYPE_CHECKING:
    from .pipeline.inference.sampler import Tiger

__all__ = ["Tiger", "TigerError"]


def __getattr__(name: str) -> Any:
    if name == "Tiger":  # on first use, so that the command line starts without torch
        from .pipeline.inference.sampler import Tiger

        return Tiger
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
