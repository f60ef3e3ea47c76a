"""The seam between the loop and a kind of model. The loop, checkpoints and scoring know a model only through this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..config.schema import Config
from ..distributed.ranks import Ranks
from ..inference.sampler import Tiger
from ..networks.fastpath import FastPath
from ..networks.pretrained import FrozenEncoders
from .gan import Gan
from .step_check import checked_path
from .trainer import Trainer


@dataclass(frozen=True)
class Family:
    trainer: type[Trainer]
    checked_path: Callable[[Config, FrozenEncoders, Ranks], tuple[FastPath, str | None]]
    sampler: Callable[..., Any]  # as `Tiger.from_weights`


def family_of(config: Config) -> Family:
    """TIGER and DF-GAN are one family, and so far the only one."""
    return Family(Gan, checked_path, Tiger.from_weights)
