"""Generates images from a trained model."""

import copy
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ...models import kernels
from ...models.generator import BaseGenerator
from ..config.schema import Config
from ..data.tokens import padded
from ..distributed.graphs import WARM_CALLS, Replayed
from ..distributed.ranks import Ranks, best_device
from ..errors import TigerError
from ..networks.attngan import unpacked
from ..networks.build import build_generator
from ..networks.fastpath import FastPath, check_errors, compiled, randomised, relative_error, verified
from ..networks.pretrained import check_identity, load_text_encoder, text_identity
from ..rng import Purpose, make_rng
from ..runs.checkpoint import Checkpoint
from ..runs.run import find_checkpoint
from .prompts import warn_of_unread

log = logging.getLogger(__name__)
GPU_BATCH = 64
# On the fast path, batches and captions are padded to these, so that there are few shapes to compile and capture.
BATCH_SIZES, TOKENS = (1, 8, GPU_BATCH), 32
IMAGE_ERROR = 0.1  # bf16 alone puts each of the two ways about 0.03 from fp32


class NotFinite(TigerError):
    """A generator's output that, as bytes, would pass for a black image."""

    def __str__(self) -> str:
        return "The generator's output is not finite, so its training diverged. Use an earlier checkpoint."


class Sampler(nn.Module):
    """Turns tokens and noise into (batch, size, size, 3) levels from 0 to 255, and -1 where none is finite."""

    def __init__(self, generator: BaseGenerator, text: Any) -> None:
        super().__init__()
        self.generator, self.text = generator, text

    def forward(self, tokens: Tensor, noise: Tensor) -> Tensor:
        return self.from_sentences(self.text(tokens).float(), noise)

    def from_sentences(self, sentences: Tensor, noise: Tensor) -> Tensor:
        images = self.generator(noise, sentences)
        levels = torch.where(images.isfinite(), ((images + 1) * 127.5).round().clamp(0, 255), -1)
        return levels.to(torch.int16).permute(0, 2, 3, 1).contiguous()

    def on(self, path: FastPath) -> Callable[[Tensor, Tensor], Tensor]:
        """The same function on a fast path. It shares the weights, and takes its arguments from any device."""
        shared = {id(tensor): tensor for tensor in self.generator.tensors()}
        fast: Any = Sampler(copy.deepcopy(self.generator, shared).use_triton(path.triton), self.text)
        if path.compile:
            fast.from_sentences = compiled(fast.from_sentences)
        if not path.graphs:
            return lambda *inputs: fast(*(tensor.to(self.generator.device, non_blocking=True) for tensor in inputs))
        replayed = Replayed(fast, self.generator.device)
        return lambda *inputs: replayed(*inputs).clone()


@torch.no_grad()
def _check_sampler(sampler: Sampler, batch_size: int, path: FastPath) -> None:
    """Compares a fast path's images with plain torch's, after enough calls that a CUDA graph is replayed."""
    sampler = Sampler(randomised(copy.deepcopy(sampler.generator)).for_inference(), sampler.text)
    fast, plain, rng = sampler.on(path), sampler.on(FastPath()), torch.Generator().manual_seed(0)
    for call in range(1 + WARM_CALLS * path.graphs):
        tokens = _padded(sampler.text.tokenize([f"{'red ' * call}bird {i}" for i in range(batch_size)]), sampler.text)
        noise = torch.randn(batch_size, sampler.generator.noise_dim, generator=rng)
        found = fast(tokens, noise).float()
    expected = torch.cat(list(map(plain, tokens.split(8), noise.split(8)))).float()
    mean = expected.mean((1, 2), keepdim=True)
    check_errors({"a generated image": (relative_error(found - mean, expected - mean), IMAGE_ERROR)})


def _padded(tokens: Tensor, text: Any) -> Tensor:
    return padded(tokens, TOKENS if tokens.shape[1] <= TOKENS < text.context else text.context)


class Tiger:
    """A generator with the text encoder that it was trained with."""

    def __init__(self, config: Config, generator: BaseGenerator, text: Any, path: FastPath) -> None:
        self.config, self.generator, self.text, self.truncation = config, generator, text, config.eval.truncation
        self.sampler, self.device, self.path = Sampler(generator, text), generator.device, path
        self._samplers: dict[int, Callable[[Tensor, Tensor], Tensor]] = {}  # by batch size
        self._lock = threading.Lock()  # a graph has one place for its inputs

    @classmethod
    def load(
        cls, model: str | os.PathLike[str], device: str | torch.device | None = None, compile: bool = False
    ) -> "Tiger":
        """The averaged (EMA) weights of an export, a checkpoint, or a run's newest. Uses a GPU if there is one.

        `compile` pays for many thousands of images: the first call with each size of batch then takes a minute.
        """
        checkpoint, device = find_checkpoint(model), torch.device(device or best_device())
        text, path = load_text(checkpoint), sampling_path(device, compile)
        from .vq_sampler import VqSampler  # a subclass

        kind = cls if checkpoint.config.family == "gan" else VqSampler
        return kind.from_weights(checkpoint.config, checkpoint.tensors("ema"), text, device, path)

    @classmethod
    def from_weights(
        cls, config: Config, weights: dict[str, Tensor], text: Any, device: torch.device, path: FastPath | None = None
    ) -> "Tiger":
        # A user's generator may hold tensors that no checkpoint has.
        with torch.device("cpu" if config.model.generator else "meta"):
            generator = build_generator(config, text.dim, bf16=device.type == "cuda")
        generator.load_state_dict(weights, assign=True)
        path = sampling_path(device) if path is None else path
        text = text.to(device, torch.bfloat16 if path and generator.bf16 else None)  # as in training
        return cls(config, generator.to(device).for_inference(), text, path)

    def generate(
        self, prompts: str | Sequence[str], seed: int = 0, count: int = 1, truncation: float | None = None
    ) -> list[Image.Image]:
        """`count` images for each prompt in turn, with the seeds `seed`, `seed + 1`, ...

        An image depends on its prompt and seed alone. A lower `truncation` gives up variety for more typical images.
        """
        return [Image.fromarray(image) for image in self.arrays(prompts, seed, count, truncation)]

    def arrays(
        self, prompts: str | Sequence[str], seed: int, count: int, truncation: float | None = None
    ) -> Iterator[np.ndarray]:
        """The images of `generate` one by one, as (size, size, 3) bytes."""
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        if count < 1:
            raise TigerError(f"The count should be 1 or more, not {count}.")
        warn_of_unread(self.text, prompts)
        wanted = [(prompt, seed + i) for prompt in prompts for i in range(count)]
        batches = (
            zip(*wanted[at : at + self.batch_size], strict=True) for at in range(0, len(wanted), self.batch_size)
        )
        generate = self._levels if self.path else self.generate_batch  # the fast path does not wait for the check
        yield from _on_host(
            generate(texts, list(map(_image_rng, seeds)), self._or_usual(truncation)) for texts, seeds in batches
        )

    @torch.no_grad()
    def interpolate(
        self, stops: Sequence[tuple[str, int]], frames: int = 24, truncation: float | None = None
    ) -> list[Image.Image]:
        """From each (prompt, seed) to the next in `frames` steps. At a stop, it is that prompt's and seed's image."""
        if len(stops) < 2 or frames < 1:
            raise TigerError("An interpolation needs two or more prompts or seeds, and one or more frames.")
        warn_of_unread(self.text, (prompt for prompt, _ in stops))
        noise = self._noise([_image_rng(seed) for _, seed in stops], self._or_usual(truncation)).to(self.device)
        sentences = torch.cat([self.text(self.text.tokenize([prompt]).to(self.device)).float() for prompt, _ in stops])
        shares = (torch.arange(frames, device=self.device) / frames)[:, None]
        ways = [torch.cat([*(_arc(a, b, shares) for a, b in pairwise(ends)), ends[-1:]]) for ends in (sentences, noise)]
        batches = map(self.sampler.from_sentences, *(way.split(self.batch_size) for way in ways))
        return [Image.fromarray(image) for image in _on_host(batches)]

    def tokens(self, prompts: Sequence[str]) -> Tensor:
        """Tokenizes prompts and pads them to the full context, as the ONNX graph takes them."""
        return padded(self.text.tokenize(prompts), self.text.context)

    @property
    def batch_size(self) -> int:
        """A CPU generates one image at a time, which is as fast and keeps rounding independent of the batch."""
        return GPU_BATCH if self.device.type == "cuda" else 1

    def generate_batch(
        self, prompts: Sequence[str], rngs: Sequence[np.random.Generator], truncation: float | None
    ) -> Tensor:
        """One batch, as (batch, size, size, 3) bytes on the device."""
        if (levels := self._levels(prompts, rngs, truncation)).min() < 0:
            raise NotFinite
        return levels.to(torch.uint8)

    @torch.no_grad()
    def _levels(self, prompts: Sequence[str], rngs: Sequence[np.random.Generator], truncation: float | None) -> Tensor:
        """Queues a batch on the device, and does not wait for it."""
        tokens, noise = self.text.tokenize(prompts), self._noise(rngs, truncation)
        if not self.path:
            return self.sampler(tokens.to(self.device), noise.to(self.device))
        size = next((size for size in BATCH_SIZES if size >= len(noise)), len(noise))
        inputs = (F.pad(tensor, (0, 0, 0, size - len(noise))) for tensor in (_padded(tokens, self.text), noise))
        with self._lock:
            if size not in self._samplers:
                self._samplers[size] = self.sampler.on(self._checked_path(size))
            return self._samplers[size](*inputs)[: len(noise)]

    def _checked_path(self, batch_size: int) -> FastPath:
        subject = [self.config.model.model_dump(), self.config.text_name, batch_size]
        path, fallback = verified(
            self.path, [partial(_check_sampler, self.sampler, batch_size)], subject, Ranks(self.device)
        )
        if fallback:
            log.warning("%s", fallback)
        return path

    def _or_usual(self, truncation: float | None) -> float | None:
        return self.truncation if truncation is None else truncation

    def _noise(self, rngs: Sequence[np.random.Generator], truncation: float | None) -> Tensor:
        """Samples noise. Truncation is DF-GAN's: values beyond 2 are sampled again, and all are then scaled."""
        noise = np.stack([source.standard_normal(self.generator.noise_dim) for source in rngs])
        if truncation is not None:
            if not 0 < truncation <= 2:
                raise TigerError(f"The truncation should be above 0 and at most 2, not {truncation}.")
            for row, source in zip(noise, rngs, strict=True):
                while (far := np.abs(row) > 2).any():
                    row[far] = source.standard_normal(far.sum())
            noise *= truncation
        return torch.from_numpy(noise.astype(np.float32))


def sampling_path(device: torch.device, compile: bool = False) -> FastPath:
    return FastPath(device.type == "cuda", compile, kernels.available(device))


def _on_host(batches: Iterator[Tensor]) -> Iterator[np.ndarray]:
    """Yields each batch's images. It queues the next batch before it waits for one, so a GPU is never idle."""

    def copying(levels: Tensor) -> Any:
        images, lowest = (tensor.to("cpu", non_blocking=True) for tensor in (levels.to(torch.uint8), levels.min()))
        return images, lowest, levels.is_cuda and torch.cuda.current_stream(levels.device).record_event()

    for (images, lowest, copied), _ in pairwise(chain(map(copying, batches), [(torch.empty(0), 0, None)])):
        if copied:
            copied.synchronize()
        if lowest < 0:
            raise NotFinite
        yield from images.numpy()


def _image_rng(seed: int) -> np.random.Generator:
    if seed < 0:
        raise TigerError(f"The seed should be 0 or more, not {seed}.")
    return make_rng(seed, Purpose.IMAGE)


def _arc(a: Tensor, b: Tensor, shares: Tensor) -> Tensor:
    """Interpolates direction and length apart. A straight line would pass through unusually short vectors."""
    line = torch.lerp(a, b, shares)
    return line * (torch.lerp(a.norm(), b.norm(), shares) / line.norm(dim=1, keepdim=True).clamp(min=1e-12))


def load_text(checkpoint: Checkpoint) -> Any:
    config = checkpoint.config.public()  # without the paths of a text encoder, which its own files must hold
    text = unpacked(checkpoint.tensors("text")) if "text" in checkpoint.record["sha256"] else load_text_encoder(config)
    check_identity(text_identity(text, config), checkpoint.record["towers"]["clip.text"])
    return text
