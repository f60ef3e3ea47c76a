"""Wraps a network in the configured backend, and loads no other."""

from torch import nn

from ...config.schema import Config
from ..ranks import Ranks
from .ddp import Ddp
from .learner import Adam, Learner


def make_learner(module: nn.Module, adam: Adam, second_order: bool, config: Config, ranks: Ranks) -> Learner:
    """The module must hold its weights already, the same on every rank: ZeRO would ignore a later load."""
    if config.parallel.backend == "deepspeed":
        from .zero import Zero, Zero3
        from .zero_config import engine_config

        zero = (settings := engine_config(config, ranks.size))["zero_optimization"]
        # Stage 3 crashes in a second backward pass, and leaves the weights of a lone rank unaligned.
        if second_order or ranks.size == 1:
            zero["stage"] = min(zero["stage"], 2)
        return (Zero3 if zero["stage"] == 3 else Zero)(module, adam, ranks, settings)
    if config.parallel.backend == "fsdp":
        from .fsdp import Fsdp, make_mesh

        return Fsdp(module, adam, make_mesh(ranks, config.parallel.hybrid))
    return Ddp(module, adam) if ranks.joined else Learner(module, adam)
