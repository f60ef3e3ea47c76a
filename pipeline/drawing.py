"""Draws pictures from a trained model."""

import os
import threading
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ..models.generator import Generator
from . import chance
from .attngan import unpacked
from .config import Config
from .errors import TigerError
from .launching import Replayed, keep_compiled
from .pretrained import check_identity, load_text_encoder, text_identity
from .run import find_checkpoint
from .tokens import padded
from .train.checkpoint import Checkpoint
from .train.networks import build_generator
from .train.ranks import best_device

GPU_BATCH = 64


class Painter(nn.Module):
    """Tokens and noise to pictures, as (batch, size, size, 3) bytes."""

    def __init__(self, generator: Generator, text: Any) -> None:
        super().__init__()
        self.generator, self.text = generator, text

    def forward(self, tokens: Tensor, noise: Tensor) -> Tensor:
        return self.paint(self.text(tokens).float(), noise)

    def paint(self, sentences: Tensor, noise: Tensor) -> Tensor:
        return (
            ((self.generator(noise, sentences) + 1) * 127.5).round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)
        )


class Tiger:
    """A generator with the text encoder that it was trained with."""

    def __init__(self, generator: Generator, text: Any, truncation: float | None = None) -> None:
        self.generator, self.text, self.truncation = generator, text, truncation
        self.painter, self.device = Painter(generator, text), generator.stem.weight.device
        self._replayed, self._lock = Replayed(self.painter), threading.Lock()  # a graph has one place for its inputs

    @classmethod
    def load(
        cls, model: str | os.PathLike[str], device: str | torch.device | None = None, compile: bool = False
    ) -> "Tiger":
        """The averaged (EMA) weights of an export, a checkpoint, or a run's newest. Uses a GPU if there is one.

        `compile` pays for many thousands of pictures: the first call with each size of batch then takes a minute.
        """
        checkpoint = find_checkpoint(model)
        text = load_text(checkpoint)
        return cls.from_weights(
            checkpoint.config, checkpoint.tensors("ema"), text, torch.device(device or best_device()), compile
        )

    @classmethod
    def from_weights(
        cls, config: Config, weights: dict[str, Tensor], text: Any, device: torch.device, compile: bool = False
    ) -> "Tiger":
        with torch.device("meta"):
            generator = build_generator(config, text.dim, bf16=device.type == "cuda")
        generator.load_state_dict(weights, assign=True)
        generator = generator.to(device).for_drawing()
        if compile:
            keep_compiled()
            generator.compile()
        return cls(generator, text.to(device), config.eval.truncation)

    def generate(
        self, prompts: str | Sequence[str], seed: int = 0, count: int = 1, truncation: float | None = None
    ) -> list[Image.Image]:
        """`count` pictures for each prompt in turn, with the seeds `seed`, `seed + 1`, ...

        A picture depends on its prompt and seed alone. A lower `truncation` gives up variety for more typical pictures.
        """
        return [Image.fromarray(picture) for picture in self.pixels(prompts, seed, count, truncation)]

    def pixels(
        self, prompts: str | Sequence[str], seed: int, count: int, truncation: float | None = None
    ) -> Iterator[np.ndarray]:
        """The pictures of `generate` one by one, as (size, size, 3) bytes."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if count < 1:
            raise TigerError(f"The count should be 1 or more, not {count}.")
        wanted = [(prompt, seed + i) for prompt in prompts for i in range(count)]
        for start in range(0, len(wanted), self.batch_size):
            texts, seeds = zip(*wanted[start : start + self.batch_size], strict=True)
            yield from self.draw(texts, list(map(_chance, seeds)), self._or_usual(truncation)).cpu().numpy()

    @torch.no_grad()
    def interpolate(
        self, stops: Sequence[tuple[str, int]], frames: int = 24, truncation: float | None = None
    ) -> list[Image.Image]:
        """From each (prompt, seed) to the next in `frames` steps. At a stop, it is that prompt's and seed's picture."""
        if len(stops) < 2 or frames < 1:
            raise TigerError("An interpolation needs two or more prompts or seeds, and one or more frames.")
        noise = self._noise([_chance(seed) for _, seed in stops], self._or_usual(truncation))
        sentences = torch.cat([self.text(self.text.tokenize([prompt]).to(self.device)).float() for prompt, _ in stops])
        shares = (torch.arange(frames, device=self.device) / frames)[:, None]
        ways = [torch.cat([*(_arc(a, b, shares) for a, b in pairwise(ends)), ends[-1:]]) for ends in (sentences, noise)]
        batches = map(self.painter.paint, *(way.split(self.batch_size) for way in ways))
        return [Image.fromarray(picture) for batch in batches for picture in batch.cpu().numpy()]

    def tokens(self, prompts: Sequence[str]) -> Tensor:
        """At their full length, as the ONNX graph takes them."""
        return padded(self.text.tokenize(prompts), self.text.context)

    @property
    def batch_size(self) -> int:
        """One at a time, a CPU is as fast, and no picture is rounded differently for its neighbours."""
        return GPU_BATCH if self.device.type == "cuda" else 1

    @torch.no_grad()
    def draw(self, prompts: Sequence[str], chances: Sequence[np.random.Generator], truncation: float | None) -> Tensor:
        """One batch, as (batch, size, size, 3) bytes on the device."""
        return self.paint(self.text.tokenize(prompts).to(self.device), self._noise(chances, truncation))

    def paint(self, tokens: Tensor, noise: Tensor) -> Tensor:
        """For one picture, a GPU mostly waits for its several hundred kernels to be launched, so those are replayed."""
        if not tokens.is_cuda or len(tokens) > 1:
            return self.painter(tokens, noise)
        with self._lock:
            return self._replayed(padded(tokens, self.text.context), noise)

    def _or_usual(self, truncation: float | None) -> float | None:
        return self.truncation if truncation is None else truncation

    def _noise(self, chances: Sequence[np.random.Generator], truncation: float | None) -> Tensor:
        """Truncated as DF-GAN does it: values beyond 2 are drawn again, and all are scaled."""
        noise = np.stack([source.standard_normal(self.generator.noise_dim) for source in chances])
        if truncation is not None:
            if not 0 < truncation <= 2:
                raise TigerError(f"The truncation should be above 0 and at most 2, not {truncation}.")
            for row, source in zip(noise, chances, strict=True):
                while (far := np.abs(row) > 2).any():
                    row[far] = source.standard_normal(far.sum())
            noise *= truncation
        return torch.from_numpy(noise.astype(np.float32)).to(self.device)


def _chance(seed: int) -> np.random.Generator:
    if seed < 0:
        raise TigerError(f"The seed should be 0 or more, not {seed}.")
    return chance.generator(seed, chance.Purpose.PICTURE)


def _arc(a: Tensor, b: Tensor, shares: Tensor) -> Tensor:
    """A straight line would pass through vectors shorter than any that the generator has met."""
    line = torch.lerp(a, b, shares)
    return line * (torch.lerp(a.norm(), b.norm(), shares) / line.norm(dim=1, keepdim=True).clamp(min=1e-12))


def load_text(checkpoint: Checkpoint) -> Any:
    config = checkpoint.config
    text = unpacked(checkpoint.tensors("text")) if "text" in checkpoint.record["sha256"] else load_text_encoder(config)
    check_identity(text_identity(text, config), checkpoint.record["towers"]["clip.text"])
    return text
