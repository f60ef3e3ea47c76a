"""VQ-Diffusion's training step."""

from typing import NamedTuple, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ...models.towers import TextTower
from ...models.transformer import Caption, encode_caption
from ..config.schema import Config
from ..data.loader import Batch
from ..data.tokens import padded
from ..distributed.backends.learner import Tensors
from ..distributed.ranks import Ranks
from ..errors import TigerError
from ..networks.fastpath import FastPath
from ..networks.pretrained import FrozenEncoders
from ..networks.vq import build_vq, load_tokenizer, packed, tokenizer_identity, unpacked
from .trainer import State, Trained, Trainer


class Encoded(NamedTuple):
    clean: Tensor  # (batch, tokens)
    caption: Caption
    uniform: Tensor  # (batch, 1 + tokens, 2): for the timestep and the caption's dropout, and then for each token


class VqTrainer(Trainer):
    def __init__(
        self, config: Config, frozen: FrozenEncoders, ranks: Ranks, state: State | None, path: FastPath
    ) -> None:
        assert config.vq
        self.vq = config.vq
        if state:
            self.tokenizer, weights = unpacked(self.vq, state["generator"])
            state = state | {"generator": weights}
        else:
            self.tokenizer = load_tokenizer(self.vq)
        self.stored = packed(self.tokenizer)
        frozen.identities["tokenizer"] = known = tokenizer_identity(self.tokenizer)
        if any(other != known for other in ranks.gather(known)):
            raise TigerError(f"The ranks have different weights in {self.vq.tokenizer}. Give all the same tokenizer.")
        self.tokenizer.to(ranks.device)
        super().__init__(config, frozen, ranks, state, path)
        (group,) = self.learners["generator"].adam.param_groups  # AdamW, on every weight, as the authors have it
        group.update(weight_decay=self.vq.weight_decay, decoupled_weight_decay=True)

    def build(self, frozen: FrozenEncoders) -> dict[str, Trained]:
        self.model, train = build_vq(self.config, self.tokenizer, self.text, self.bf16), self.config.train
        return {"generator": Trained(self.model, train.lr_g, train.max_grad_norm_g)}

    def step(self, batch: Batch, step: int) -> Tensors:
        """The loader keys an image's noise by seed, step and position, so that noise seeds all that is random here."""
        rngs = [np.random.default_rng(row[:8].view(np.uint32)) for row in batch.noise.numpy()]
        shape = 1 + self.model.transformer.grid**2, 2
        uniform = torch.from_numpy(np.stack([rng.random(shape, np.float32) for rng in rngs])).to(batch.noise.dtype)
        empty = padded(self.text.tokenize([""]), batch.tokens.shape[1])
        tokens = batch.tokens.where(uniform[:, 0, 1:] >= self.vq.caption_dropout, empty)
        return super().step(batch._replace(tokens=tokens, noise=uniform), step)

    def encode(self, batch: Batch) -> Encoded:
        caption = encode_caption(cast(TextTower, self.text), batch.tokens, self.vq.text_blocks)
        return Encoded(self.tokenizer.encode(batch.images).flatten(1), caption, batch.noise)

    def update(self, micro_batches: list[Encoded], skipped: frozenset[str]) -> Tensors:
        learner, count, timesteps = self.learners["generator"], len(micro_batches), self.vq.timesteps
        means, seen = [], self.model.visits.new_zeros(2, timesteps)
        for i, (clean, caption, uniform) in enumerate(micro_batches, start=1):
            t, weights = self.model.timesteps(uniform[:, 0, 0])
            if self.vq.autoregressive:
                t, weights = torch.ones_like(t), torch.ones_like(weights)
            loss, kl, entropy = learner.forward(weights, t, clean, caption, uniform[:, 1:], last=i == count)
            learner.backward(loss.mean() / count, last=i == count)
            means.append(torch.stack([loss.detach(), entropy]).mean(1))
            chosen = F.one_hot(t - 1, timesteps).to(kl.dtype)
            seen += torch.stack([((kl[:, None] * clean.shape[1]).square() * chosen).sum(0), chosen.sum(0)])
        if self.ranks.size > 1:
            dist.all_reduce(seen)
        self.model.observe(*seen)
        loss, entropy = torch.stack(means).mean(0)
        return {"loss/g": loss, "loss/cross_entropy": entropy, "grad_norm/g": learner.step()}

    def state(self) -> State:
        state = super().state()
        return state and state | {part: state[part] | self.stored for part in ("generator", "ema")}
