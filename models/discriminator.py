"""The vision-empowered discriminator (section 3.3): one trained head on each frozen tower's features."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .generator import SLOPE
from .objective import Scores, Term, discriminator_terms, weighted_sum
from .statistics import Statistics
from .token_heads import TokenHead
from .towers import Features


class ResidualBlock(nn.Module):
    def __init__(self, width_in: int, width_out: int, kernel: int) -> None:
        super().__init__()
        self.shortcut = nn.Conv2d(width_in, width_out, 1) if width_in != width_out else nn.Identity()
        self.first = nn.Conv2d(width_in, width_out, kernel, padding=kernel // 2)
        self.second = nn.Conv2d(width_out, width_out, kernel, padding=kernel // 2)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        branch = F.leaky_relu(self.second(F.leaky_relu(self.first(x), SLOPE)), SLOPE)
        return self.shortcut(x) + self.gain.to(branch.dtype) * branch


class AdapterA(nn.Module):
    """Takes the levels in sequence: a block, then the next level is added."""

    def __init__(self, levels: int, grid: int, width_in: int, width: int, kernel: int) -> None:
        super().__init__()
        self.grid = grid
        self.blocks = nn.ModuleList(ResidualBlock(width_in, width_in, kernel) for _ in range(levels - 1))
        self.gains = nn.ParameterList(torch.zeros(1) for _ in range(levels - 1))
        self.last = ResidualBlock(width_in, width, kernel)

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = maps[0]
        for i, block in enumerate(self.blocks):
            x = block(x) + self.gains[i].to(x.dtype) * maps[i + 1]
        return self.last(x)


class AdapterB(nn.Module):
    """Takes the levels in parallel: a convolution each, summed. It halves a grid of 14 or more."""

    def __init__(self, levels: int, grid: int, width_in: int, width: int, kernel: int) -> None:
        super().__init__()
        stride, self.grid = _halved(grid)
        self.convs = nn.ModuleList(nn.Conv2d(width_in, width, kernel, stride, kernel // 2) for _ in range(levels))
        self.last = ResidualBlock(width, width, kernel)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.last(sum(F.leaky_relu(conv(x), SLOPE) for conv, x in zip(self.convs, maps, strict=True)))


class SingleAdapter(nn.Module):
    """For a tower with one level: two convolutions. The first halves a grid of 14 or more."""

    def __init__(self, levels: int, grid: int, width_in: int, width: int, kernel: int) -> None:
        super().__init__()
        stride, self.grid = _halved(grid)
        self.first = nn.Conv2d(width_in, width, kernel, stride, kernel // 2)
        self.second = nn.Conv2d(width, width, kernel, padding=kernel // 2)

    def forward(self, maps: list[Tensor]) -> Tensor:
        return F.leaky_relu(self.second(F.leaky_relu(self.first(maps[0]), SLOPE)), SLOPE)


def _halved(grid: int) -> tuple[int, int]:
    """Returns a first convolution's stride, which halves a grid of 14 or more, and its output's grid."""
    return (2, (grid + 1) // 2) if grid >= 14 else (1, grid)


class Assessor(nn.Module):
    """Scores a map with the sentence tiled and joined to it. Two 4x4 convolutions take a 7x7 map to one number;
    on another grid, what they leave is averaged."""

    def __init__(self, grid: int, width_in: int, sentence_dim: int, width: int, kernel: int, projection: bool) -> None:
        super().__init__()
        kernel = min(kernel, (grid + 1) // 2)
        self.joint = nn.Conv2d(width_in + sentence_dim, width, kernel)
        self.score = nn.Conv2d(width, 1, kernel)
        self.projection = nn.Parameter(torch.zeros(width_in, sentence_dim)) if projection else None

    def forward(self, x: Tensor, sentence: Tensor) -> Tensor:
        # With no padding, the tiled sentence adds the same to every position: one product with the kernel's sum.
        on_map, on_sentence = self.joint.weight.split([x.shape[1], sentence.shape[1]], dim=1)
        joint = F.conv2d(x, on_map) + F.linear(sentence, on_sentence.sum((2, 3)), self.joint.bias)[:, :, None, None]
        score = self.score(F.leaky_relu(joint, SLOPE)).to(sentence.dtype).mean((1, 2, 3))
        if self.projection is not None:
            score = score + (F.linear(sentence, self.projection) * x.mean((2, 3))).sum(1)
        return score


class SubDiscriminator(nn.Module):
    """One head. `weight` is its lambda in equations 3 and 4.

    With `unconditional`, it has the two-way output that DF-GAN argues against: a second score that ignores the
    sentence, with a hinge loss of its own. The generator and the penalty see the sum of the two.
    """

    def __init__(
        self, adapter: nn.Module, assessor: nn.Module, weight: float, unconditional: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.adapter, self.assessor, self.weight, self.unconditional = adapter, assessor, weight, unconditional

    def forward(self, maps: list[Tensor], sentence: Tensor) -> Tensor:
        return self._scores(maps, sentence)[0]

    def _scores(self, maps: list[Tensor], sentence: Tensor) -> tuple[Tensor, tuple[Tensor, list[Tensor]]]:
        adapted = self.adapter(maps)
        ways = [self.assessor(adapted, sentence), *([self.unconditional(adapted)] if self.unconditional else [])]
        return sum(ways[1:], ways[0]), (adapted, ways)

    def pairs(self, real: list[Tensor], fake: list[Tensor], sentence: Tensor, wrong: Tensor) -> Scores:
        # Unlike `autograd.grad`, `vjp` compiles as one graph with the rest.
        score, pull_back, (adapted, reals) = torch.func.vjp(self._scores, real, sentence, has_aux=True)  # type: ignore[misc]

        def gradients() -> list[Tensor]:
            by_maps, by_sentence = pull_back(torch.ones_like(score))
            return [*by_maps, by_sentence]

        _, (_, fakes) = self._scores(fake, sentence)
        unconditional = (reals[1], fakes[1]) if self.unconditional else None
        return Scores(reals[0], fakes[0], self.assessor(adapted, wrong), gradients, unconditional)


class Discriminator(nn.Module):
    """The heads together. `forward` returns the whole loss, with the penalty.

    A data-parallel wrapper must see one forward and one backward pass, or ZeRO silently gets the gradient wrong.
    """

    def __init__(
        self,
        heads: Mapping[str, SubDiscriminator | TokenHead],
        bf16: bool = False,
        terms: Mapping[str, Term] | None = None,
        statistics: Statistics | None = None,
    ) -> None:
        """Token heads take their features and captions as the `statistics` give them."""
        super().__init__()
        self.heads, self.statistics = nn.ModuleDict(heads), statistics
        self.bf16, self.terms = bf16, terms or discriminator_terms(statistics is not None)

    def forward(
        self, real: Features, fake: Features, sentence: Tensor, wrong: Tensor, skipped: tuple[str, ...] = ()
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Equation 3 without the `skipped` terms, and each head's scores and terms, all for each image.

        The means are the caller's. Compiled here they fuse into one kernel, which crashes Triton 3.6 at small batches.
        """
        loss, report = sentence.new_zeros(()), {}
        terms = {name: term for name, term in self.terms.items() if name not in skipped}
        with torch.autocast(sentence.device.type, torch.bfloat16, enabled=self.bf16):
            for name, head in self.heads.items():
                assert isinstance(head, SubDiscriminator | TokenHead)
                own, values = weighted_sum(terms, scores := head.pairs(real[name], fake[name], sentence, wrong))
                values = {"real": scores.real, "fake": scores.fake, "mismatched": scores.mismatched, **values}
                loss = loss + head.weight * own
                report.update({f"{name}/{term}": value.detach() for term, value in values.items()})
        return loss, report

    def score(self, features: Features, sentence: Tensor) -> Tensor:
        """The heads' weighted sum for each image."""
        with torch.autocast(sentence.device.type, torch.bfloat16, enabled=self.bf16):
            return sum(head.weight * head(features[name], sentence) for name, head in self.heads.items())  # type: ignore[return-value]
