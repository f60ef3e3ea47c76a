"""Turns shards into one rank's share of each step, in the background."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F
from torch import Tensor

from ..chance import Purpose, generator
from ..config import Config
from ..tokens import tokenize
from .order import Order
from .shards import Sample, Shards

T = TypeVar("T")
Tokenize = Callable[[Sequence[str]], Tensor]
STREAMS_AT_ONCE = 4
PICTURES_AHEAD = 256  # decoded; or one batch, if that is more


class Batch(NamedTuple):
    """Whole groups, with everything that is random about them."""

    pictures: Tensor  # (batch, 3, size, size), bytes
    tokens: Tensor  # (batch, the longest caption)
    noise: Tensor  # (batch, noise_dim)
    real_crops: Tensor  # (batch, 3): side, left, top
    fake_crops: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self))


def batches(
    shards: Shards,
    config: Config,
    start: int,
    rank: int = 0,
    world_size: int = 1,
    device: torch.device | None = None,
    tokenize: Tokenize = tokenize,
) -> Iterator[Batch]:
    """From step `start`, counted from 0, without end."""
    train = config.train
    order = Order(shards.samples, train.batch_size, train.group_size, config.seed)
    share = train.groups // world_size
    streams = range(rank * share, (rank + 1) * share)

    def pieces() -> Iterator[deque[list[list[Sample]]]]:
        """For a few streams at a time, their groups for each step of a window."""
        step = start
        while True:
            for first in range(0, share, STREAMS_AT_ONCE):
                numbers = np.stack([order.window(step, s) for s in streams[first : first + STREAMS_AT_ONCE]], axis=1)
                samples = shards.read(numbers.flat)
                yield deque([[samples[n] for n in group] for group in groups] for groups in numbers.tolist())
                del samples
            step += len(numbers)

    def decoded() -> Iterator[Batch]:
        for step, groups in enumerate(_by_step(_ahead(pieces(), 1), -(-share // STREAMS_AT_ONCE)), start):
            batch = _assemble(
                groups, [generator(config.seed, Purpose.GROUP, step, s) for s in streams], config, tokenize
            )
            if device and device.type == "cuda":
                with torch.cuda.device(device):  # this thread's own would be GPU 0, on every rank
                    batch = Batch(*(tensor.pin_memory() for tensor in batch))
            yield batch

    return _ahead(decoded(), max(1, min(3, PICTURES_AHEAD // (share * train.group_size))))


def _by_step(pieces: Iterator[deque[list[T]]], count: int) -> Iterator[list[T]]:
    """Joins each window's `count` pieces. The next window comes in as this one is used up, so about one is held."""
    window = list(islice(pieces, count))
    while True:
        steps, following = len(window[0]), list[deque[list[T]]]()
        for step in range(1, steps + 1):
            yield [group for piece in window for group in piece.popleft()]
            following += islice(pieces, count * step // steps - len(following))
        window = following


def _assemble(
    groups: list[list[Sample]], chances: list[np.random.Generator], config: Config, tokenize: Tokenize
) -> Batch:
    train, size = config.train, config.model.size
    samples = [sample for group in groups for sample in group]
    draws = np.concatenate([chance.random((train.group_size, 9)) for chance in chances])
    noise = np.concatenate([chance.standard_normal((train.group_size, config.model.noise_dim)) for chance in chances])
    pictures = torch.empty(len(samples), 3, size, size, dtype=torch.uint8, memory_format=torch.channels_last)
    captions = []
    for picture, sample, (caption, place, flip) in zip(pictures, samples, draws[:, :3], strict=True):
        captions.append(sample.captions[int(caption * len(sample.captions))])
        _square(sample.jpg, place, train.flip and flip < 0.5, out=picture)
    crops = draws[:, 3:].reshape(-1, 2, 3).astype(np.float32)
    crops[..., 0] = train.crop + (1 - train.crop) * crops[..., 0]
    crops[..., 1:] *= 1 - crops[..., :1]
    real_crops, fake_crops = (torch.from_numpy(crops[:, side].copy()) for side in range(2))
    return Batch(pictures, tokenize(captions), torch.from_numpy(noise.astype(np.float32)), real_crops, fake_crops)


def _square(jpg: bytes, place: float, flip: bool, out: Tensor) -> None:
    """The largest square, `place` of the way along the longer side."""
    picture = torch.from_numpy(simplejpeg.decode_jpeg(jpg)).permute(2, 0, 1)
    side = min(picture.shape[1:])
    top, left = (int(place * (length - side + 1)) for length in picture.shape[1:])
    picture = picture[:, top : top + side, left : left + side]
    if side != out.shape[-1]:
        picture = F.interpolate(picture[None], out.shape[-1], mode="bicubic", antialias=True)[0]
    out.copy_(picture.flip(-1) if flip else picture)


def _ahead(items: Iterator[T], depth: int) -> Iterator[T]:
    """An endless iterator, kept `depth` items ahead on its own thread. Decoding and reading release the GIL."""
    pool = ThreadPoolExecutor(1, "tiger-loader")
    try:
        coming = deque(pool.submit(next, items) for _ in range(depth))
        while True:
            item = coming.popleft().result()
            coming.append(pool.submit(next, items))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
