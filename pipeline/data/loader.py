"""Turns shards into one rank's share of each step, in the background."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F
from torch import Tensor

from ..chance import Purpose, generator
from ..config import Config
from ..pretrained import tokenize
from .order import Order
from .shards import Sample, Shards

T = TypeVar("T")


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
    shards: Shards, config: Config, start: int, rank: int = 0, world_size: int = 1, device: torch.device | None = None
) -> Iterator[Batch]:
    """From step `start`, counted from 0, without end."""
    train = config.train
    order = Order(shards.samples, train.batch_size, train.group_size, config.seed)
    share = train.groups // world_size
    streams = range(rank * share, (rank + 1) * share)

    def windows() -> Iterator[list[list[list[Sample]]]]:
        step = start
        while True:
            numbers = np.stack([order.window(step, stream) for stream in streams], axis=1)  # (steps, streams, group)
            samples = shards.read(numbers.flat)
            yield [[[samples[number] for number in group] for group in groups] for groups in numbers.tolist()]
            step += len(numbers)

    def decoded() -> Iterator[Batch]:
        steps = (groups for window in _ahead(windows(), 1) for groups in window)
        for step, groups in enumerate(steps, start):
            batch = _assemble(groups, [generator(config.seed, Purpose.GROUP, step, s) for s in streams], config)
            if device and device.type == "cuda":
                with torch.cuda.device(device):  # this thread's own would be GPU 0, on every rank
                    batch = Batch(*(tensor.pin_memory() for tensor in batch))
            yield batch

    return _ahead(decoded(), 3)


def _assemble(groups: list[list[Sample]], chances: list[np.random.Generator], config: Config) -> Batch:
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
