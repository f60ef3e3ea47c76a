"""Draws pictures from a trained model."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..models.generator import Generator
from ..models.towers import TextTower
from . import chance
from .config import Config
from .errors import TigerError
from .pretrained import check_identity, identity, load_network, text_tower
from .run import find_checkpoint
from .tokens import tokenize
from .train.checkpoint import Checkpoint
from .train.networks import build_generator
from .train.ranks import best_device


class Tiger:
    """A generator with the text encoder that it was trained with."""

    def __init__(self, generator: Generator, text: TextTower) -> None:
        self.generator, self.text = generator, text
        self.device = generator.stem.weight.device

    @classmethod
    def load(cls, model: str | os.PathLike[str], device: str | torch.device | None = None) -> "Tiger":
        """The averaged (EMA) weights of a checkpoint, or of a run's newest. Uses a GPU if there is one."""
        checkpoint = find_checkpoint(model)
        text = load_text(checkpoint)
        return cls.from_weights(
            checkpoint.config, checkpoint.tensors("ema"), text, torch.device(device or best_device())
        )

    @classmethod
    def from_weights(cls, config: Config, weights: dict[str, Tensor], text: TextTower, device: torch.device) -> "Tiger":
        with torch.device("meta"):
            generator = build_generator(config, text.dim, bf16=device.type == "cuda")
        generator.load_state_dict(weights, assign=True)
        return cls(generator.to(device).requires_grad_(False), text.to(device))

    def generate(self, prompts: str | Sequence[str], seed: int = 0, count: int = 1) -> list[Image.Image]:
        """`count` pictures for each prompt in turn, with the seeds `seed`, `seed + 1`, ...

        A picture depends on its prompt and seed alone.
        """
        return [Image.fromarray(picture) for picture in self.pixels(prompts, seed, count)]

    def pixels(self, prompts: str | Sequence[str], seed: int, count: int) -> Iterator[np.ndarray]:
        """The pictures of `generate` one by one, as (size, size, 3) bytes."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if seed < 0 or count < 1:
            raise TigerError(f"The seed should be 0 or more and the count 1 or more, not {seed} and {count}.")
        wanted = [(prompt, seed + i) for prompt in prompts for i in range(count)]
        for start in range(0, len(wanted), self.batch_size):
            texts, seeds = zip(*wanted[start : start + self.batch_size], strict=True)
            chances = [chance.generator(seed, chance.Purpose.PICTURE) for seed in seeds]
            yield from self.draw(texts, chances).permute(0, 2, 3, 1).cpu().numpy()

    @property
    def batch_size(self) -> int:
        return 32 if self.device.type == "cuda" else 8

    @torch.no_grad()
    def draw(self, prompts: Sequence[str], chances: Sequence[np.random.Generator]) -> Tensor:
        """One batch, as (batch, 3, size, size) bytes on the device."""
        noise = np.stack([c.standard_normal(self.generator.noise_dim) for c in chances]).astype(np.float32)
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(prompts))}
        sentences = self.text(tokenize(list(distinct)).to(self.device)).float()[[distinct[p] for p in prompts]]
        pictures = self.generator(torch.from_numpy(noise).to(self.device), sentences)
        return ((pictures + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)


def load_text(checkpoint: Checkpoint) -> TextTower:
    recorded = checkpoint.record["towers"]["clip.text"]
    text = text_tower(load_network(recorded["name"]), recorded["name"])
    check_identity(identity(text, recorded["name"]), recorded)
    return text
