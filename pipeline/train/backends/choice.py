"""Wraps the two networks in the configured back end, and loads no other."""

from torch import nn

from ...config import Config
from ..ranks import Ranks
from .ddp import Ddp
from .learner import Learner


def make_learners(
    generator: nn.Module, discriminator: nn.Module, config: Config, ranks: Ranks
) -> tuple[Learner, Learner]:
    """The networks must hold their weights already, the same on every rank: ZeRO would ignore a later load."""
    train, parallel = config.train, config.parallel
    if parallel.backend == "deepspeed":
        from .zero import Zero, Zero3
        from .zero_config import engine_config

        settings = engine_config(config, ranks.size)
        zero = settings["zero_optimization"]
        # The penalty's second backward pass crashes under stage 3, so the discriminator stays on stage 2. So does a
        # lone rank, which has nothing to shard and whose weights stage 3 would leave unaligned.
        unsharded = {**settings, "zero_optimization": {**zero, "stage": min(zero["stage"], 2)}}
        kind, settings = (Zero3, settings) if zero["stage"] == 3 and ranks.size > 1 else (Zero, unsharded)
        return kind(generator, train.lr_g, ranks, settings), Zero(discriminator, train.lr_d, ranks, unsharded)
    if parallel.backend == "fsdp":
        from .fsdp import Fsdp, make_mesh

        mesh = make_mesh(ranks, parallel.hybrid)
        return Fsdp(generator, train.lr_g, mesh), Fsdp(discriminator, train.lr_d, mesh)
    alike = Ddp if ranks.joined else Learner
    return alike(generator, train.lr_g), alike(discriminator, train.lr_d)
