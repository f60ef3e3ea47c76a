"""Small heads that score each position of each level apart, on standardised features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .generator import SLOPE
from .objective import Scores
from .statistics import TOPICS

FINEST_GRID = 8  # beyond which a head halves its map


def spectral_norm(weight: Tensor) -> Tensor:
    """A bound just above the largest singular value: the Schatten 16-norm.

    Power iteration would keep a state that depends on the number of passes, and so on the number of ranks.
    """
    with torch.autocast(weight.device.type, enabled=False):
        gram = weight.flatten(1) @ weight.flatten(1).T
        scale = gram.norm()
        return (scale * torch.linalg.matrix_power(gram / scale, 4).norm() ** 0.25).sqrt()


class NormalisedConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight / spectral_norm(self.weight), self.bias)


class LevelHead(nn.Module):
    def __init__(self, width_in: int, grid: int, width: int, kernel: int) -> None:
        super().__init__()
        self.first = NormalisedConv(width_in, width, 1)
        self.second = NormalisedConv(width, width, kernel, 2 if grid > FINEST_GRID else 1, kernel // 2)
        self.realism = nn.Parameter(torch.empty(width).uniform_(-1, 1) / width**0.5)
        self.on_topics = nn.Parameter(torch.zeros(width, TOPICS))

    def forward(self, level: Tensor) -> Tensor:
        return F.leaky_relu(self.second(F.leaky_relu(self.first(level), SLOPE)), SLOPE)

    def score(self, hidden: Tensor, topics: Tensor) -> Tensor:
        """(batch, positions): the projection on a direction that is part fixed and part the caption's."""
        direction = self.realism + F.linear(topics, self.on_topics) / TOPICS**0.5
        return (hidden * direction[:, :, None, None]).sum(1).flatten(1).to(topics.dtype)


class TokenHead(nn.Module):
    """One tower's heads. It takes the caption as `Statistics.topics`, and its score is the mean of all of theirs."""

    def __init__(self, shapes: Sequence[tuple[int, int]], width: int, kernel: int, weight: float) -> None:
        super().__init__()
        self.levels, self.weight = nn.ModuleList(LevelHead(*shape, width, kernel) for shape in shapes), weight

    def forward(self, maps: list[Tensor], topics: Tensor) -> Tensor:
        return _mean([head.score(head(level), topics) for head, level in self._with(maps)])

    def pairs(self, real: list[Tensor], fake: list[Tensor], topics: Tensor, wrong: Tensor) -> Scores:
        levels = []
        for (head, real_level), fake_level in zip(self._with(real), fake, strict=True):
            on_real, on_fake = head(torch.cat([real_level, fake_level])).chunk(2)
            levels.append((head.score(on_real, topics), head.score(on_fake, topics), head.score(on_real, wrong)))

        def gradients() -> list[Tensor]:
            score, pull_back = torch.func.vjp(self.forward, real, topics)  # type: ignore[misc]
            by_maps, by_topics = pull_back(torch.ones_like(score))
            return [*by_maps, by_topics]

        real_score, fake_score, mismatched = (_mean(kind) for kind in zip(*levels, strict=True))
        return Scores(real_score, fake_score, mismatched, gradients, levels=levels)

    def _with(self, maps: list[Tensor]) -> list[tuple[LevelHead, Tensor]]:
        return list(zip(self.levels, maps, strict=True))  # type: ignore[arg-type]


def _mean(levels: Sequence[Tensor]) -> Tensor:
    return torch.stack([scores.mean(1) for scores in levels]).mean(0)
