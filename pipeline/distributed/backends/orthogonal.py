"""Orthogonalises Adam's steps, as Muon does with the momentum: a weight then moves as far in its weak directions as
in its strong ones. Working on the step needs no state of its own, so it is the same under every backend."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .learner import Learner

NARROWEST = 16  # rows or columns, below which a weight keeps Adam's own step
NEWTON_SCHULZ, ITERATIONS = (3.4445, -4.775, 2.0315), 5  # Jordan et al.'s quintic


def convolution_weights(module: nn.Module) -> list[str]:
    """The names of the weights that gain from it."""
    convolutions = [
        (name, m.weight) for name, m in module.named_modules() if isinstance(m, nn.Conv2d) and m.groups == 1
    ]
    return [f"{name}.weight" for name, w in convolutions if w.requires_grad and min(w.flatten(1).shape) >= NARROWEST]


def orthogonal(step: Tensor) -> Tensor:
    """Brings a matrix's singular values near to one value, at which its entries have a mean square of about 1."""
    wide = step.flatten(1)
    wide = wide.T if (tall := len(wide) > wide.shape[1]) else wide
    wide = wide / wide.norm().clamp(min=1e-20)
    # The iteration needs only the small Gram matrix, so the wide one is multiplied twice and not ten times.
    gram, (a, b, c) = wide @ wide.T, NEWTON_SCHULZ
    total = identity = torch.eye(len(wide), dtype=wide.dtype, device=wide.device)
    for left in reversed(range(ITERATIONS)):
        factor = torch.addmm(a * identity + b * gram, gram, gram, alpha=c)
        total, gram = factor @ total, factor @ gram @ factor if left else gram
    wide = (total * wide.shape[1] ** 0.5) @ wide
    return (wide.T if tall else wide).reshape(step.shape)


@contextmanager
def orthogonalised(learner: Learner, names: Sequence[str], size: float) -> Iterator[None]:
    """Replaces the step that the block takes on the named weights by one of `size` times the learning rate."""
    before = {name: learner.shard(name).clone() for name in names}
    yield
    for name, old in before.items():
        step = orthogonal(learner.full_tensor(name, learner.shard(name) - old))  # zeros, if the step was skipped
        learner.assign(name, old + learner.local_shard(name, step) * (size * learner.adam.param_groups[0]["lr"]))
