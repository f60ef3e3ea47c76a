"""The training step of a tokenizer: reconstruction, in pixels and in the towers' features."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.schema import Config
from ..data.grid import PER_PROMPT
from ..data.images import square
from ..data.loader import Batch
from ..data.shards import Shards
from ..data.sources.rows import Row
from ..distributed.backends.learner import Tensors
from ..networks.pretrained import FrozenEncoders
from ..networks.vq import build_autoencoder, trained_tokenizer
from .trainer import Trained, Trainer

GRID_STRIPS = 6


class VqvaeTrainer(Trainer):
    def build(self, frozen: FrozenEncoders) -> dict[str, Trained]:
        assert self.config.vqvae
        autoencoder, train = build_autoencoder(self.config.vqvae, self.bf16), self.config.train
        return {"generator": Trained(autoencoder, train.lr_g, train.max_grad_norm_g)}

    def encode(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        images = batch.images.to(batch.noise.dtype) / 127.5 - 1
        return images, self._features(images)

    def update(self, micro_batches: list[Any], skipped: frozenset[str]) -> Tensors:
        learner, count = self.learners["generator"], len(micro_batches)
        metrics: Tensors = defaultdict(float)  # type: ignore[arg-type]
        for i, (images, real) in enumerate(micro_batches, start=1):
            pixels, penalty = learner.forward(images, last=i == count)
            terms = {"pixels": F.l1_loss(pixels, images), "latents": penalty}
            for name, features in self._features(pixels).items():
                terms[name] = self.config.used_towers[name].weight * F.mse_loss(features, real[name])
            terms["g"] = torch.stack(list(terms.values())).sum()
            learner.backward(terms["g"] / count, last=i == count)
            for name, value in terms.items():
                metrics[f"loss/{name}"] += value.detach() / count
        return {**metrics, "grad_norm/g": learner.step()}

    def _features(self, images: Tensor) -> dict[str, Tensor]:
        """Each tower's levels side by side, standardised at each position."""
        levels = {
            name: torch.stack(maps, 1).movedim(2, -1) for name, maps in self.towers(images, None, False)[0].items()
        }
        return {name: F.layer_norm(x.to(images.dtype), x.shape[-1:]) for name, x in levels.items()}


@torch.no_grad()
def reconstructions(
    config: Config, weights: Tensors, shards: Shards, device: torch.device
) -> tuple[Sequence[str], list[np.ndarray]]:
    """A grid's captions and images: training images, each followed by what the tokenizer makes of it."""
    assert config.vqvae
    tokenizer, images = trained_tokenizer(config.vqvae, weights).to(device), []
    for sample in islice(cycle(shards.some(count := GRID_STRIPS * PER_PROMPT // 2)), count):
        real = square(Row(sample.source, ("",), sample.jpg), config.model.size)
        tokens = tokenizer.encode(torch.tensor(real, device=device).permute(2, 0, 1)[None])
        images += [real, tokenizer.decode(tokens)[0].cpu().numpy()]
    return ["images, and their reconstructions"] * GRID_STRIPS, images
