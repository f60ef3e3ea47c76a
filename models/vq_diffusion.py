"""VQ-Diffusion's objective and its sampling loop, and those of the autoregressive decoder that it is compared with."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .diffusion import MaskAndReplace, cross_entropy, sample_truncated
from .transformer import Caption, Transformer

Uniform = Callable[..., Tensor]  # from a shape to uniform numbers, (batch, *shape), each row from its image's own RNG
WARM_VISITS = 10  # that every timestep must exceed before they are sampled by importance


class VqDiffusion(nn.Module):
    def __init__(self, transformer: Transformer, process: MaskAndReplace, aux_weight: float) -> None:
        super().__init__()
        self.transformer, self.process, self.aux_weight = transformer, process, aux_weight
        self.kl_squares, self.visits = (nn.Buffer(torch.zeros(process.timesteps)) for _ in range(2))

    def timesteps(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """Samples timesteps in proportion to the root mean square of their recent KL. Returns their weights too."""
        sizes = (self.kl_squares + 1e-10).sqrt() + 1e-4
        sizes = torch.cat([sizes[1:2], sizes[1:]]).where((self.visits > WARM_VISITS).all(), 1)
        chances = sizes / sizes.sum()
        index = (chances.cumsum(0)[:-1] <= uniform[:, None]).sum(1)
        return index + 1, 1 / chances[index]

    def observe(self, squares: Tensor, counts: Tensor) -> None:
        """Takes in a whole batch: for each timestep, the sum of its images' squared KL, and their number."""
        self.kl_squares.lerp_(squares / counts.clamp(min=1), 0.1 * counts.clamp(max=1))
        self.visits.add_(counts)

    def forward(
        self, weights: Tensor, t: Tensor, clean: Tensor, caption: Caption, uniform: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each image's loss, KL and cross-entropy. ZeRO-3 needs a gradient to reach the first argument."""
        if self.transformer.causal:
            before = F.pad(clean[:, :-1], (1, 0), value=self.process.codes)
            loss = cross_entropy(self.transformer(before, t, caption, {}), clean)
            return weights * loss, loss.detach(), loss.detach()
        noisy = self.process.corrupt(clean, t, uniform)
        kl, entropy = self.process.losses(self.transformer(noisy, t, caption, {}), clean, noisy, t)
        auxiliary = self.aux_weight * (2 - (t - 1) / self.process.timesteps) * entropy
        return weights * (kl + auxiliary), kl.detach(), entropy.detach()

    def denoise(
        self, caption: Caption, uniform: Uniform, truncation: float, steps: int, known: Tensor | None = None
    ) -> Tensor:
        """Samples (batch, tokens) in `steps` even strides. Of the `known` tokens, only the masks are sampled."""
        process, length, cache = self.process, self.transformer.grid**2, dict[Any, Tensor]()
        tokens = process.prior(uniform(length, 2))
        free = torch.ones_like(tokens, dtype=torch.bool) if known is None else known == process.codes
        tokens = tokens if known is None else tokens.where(free, known)

        def predict(noisy: Tensor, t: int, choices: Tensor, at: Tensor) -> Tensor:
            logits = self.transformer(noisy, noisy.new_full((1,), t), caption, cache, at=at)
            return sample_truncated(logits, truncation, choices[at])

        for t, s in pairwise(process.timesteps * left // steps for left in range(steps, -1, -1)):
            numbers = uniform(length, 4)
            tokens = process.reverse(tokens, free, t, s, partial(predict, tokens, t, numbers[..., 3]), numbers[..., :3])
        return tokens

    def continue_in_order(self, caption: Caption, uniform: Uniform, truncation: float) -> Tensor:
        """Samples (batch, tokens) from a causal transformer, one token at a time."""
        numbers, cache = uniform(self.transformer.grid**2), dict[Any, Tensor]()
        tokens = [torch.full_like(numbers[:, 0], self.process.codes, dtype=torch.long)]
        for place, choices in enumerate(numbers.T):
            logits = self.transformer(tokens[-1][:, None], tokens[0].new_ones(1), caption, cache, place)
            tokens.append(sample_truncated(logits[:, 0], truncation, choices))
        return torch.stack(tokens[1:], 1)
