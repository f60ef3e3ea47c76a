"""The seam between the loop and a kind of model. The loop, checkpoints and scoring know a model only through this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..config.schema import Config
from ..distributed.ranks import Ranks
from ..inference.sampler import Tiger
from ..inference.vq_sampler import VqSampler
from ..networks.fastpath import FastPath
from ..networks.pretrained import FrozenEncoders
from .gan import Gan
from .step_check import checked_path
from .trainer import Trainer
from .vq import VqTrainer
from .vqvae import VqvaeTrainer, reconstructions


@dataclass(frozen=True)
class Family:
    trainer: type[Trainer]
    checked_path: Callable[[Config, FrozenEncoders, Ranks], tuple[FastPath, str | None]]
    sampler: Callable[..., Any]  # as `Tiger.from_weights`
    can_collapse: bool = False  # to one image for a caption, which each checkpoint then looks for
    grid: Callable[..., Any] | None = None  # as `reconstructions`, for a model that does not generate from prompts


def family_of(config: Config) -> Family:
    """TIGER and DF-GAN are one family."""
    return {
        "gan": Family(Gan, checked_path, Tiger.from_weights, can_collapse=True),
        "vq": Family(VqTrainer, _plain_path, VqSampler.from_weights),
        "vqvae": Family(VqvaeTrainer, _plain_path, VqSampler.from_weights, grid=reconstructions),
    }[config.family]


def _plain_path(*_: object) -> tuple[FastPath, None]:
    return FastPath(), None
