"""Turns shards into one rank's share of each step, in the background."""

import ctypes
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

import numpy as np
import simplejpeg
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.changes import at
from ..config.schema import Config
from ..distributed.cluster import cores
from ..rng import Purpose, make_rng
from .order import order_of
from .shards import Sample, Shards
from .tokens import tokenize

Tokenize = Callable[[Sequence[str]], Tensor]
STREAMS_AT_ONCE = 4
IMAGES_AHEAD = 256  # decoded; or one batch, if that is more
MAX_DECODERS = 4  # threads for each rank
NODE_RANKS = 8  # that are taken to share a node's cores


class Batch(NamedTuple):
    """Whole groups, with everything that is random about them."""

    images: Tensor  # (batch, 3, size, size), bytes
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
    """From step `start`, counted from 0, without end, and with the settings of that step."""
    config = at(config, start + 1)
    train, order = config.train, order_of(shards.samples, config)
    share = train.groups // world_size
    streams = range(rank * share, (rank + 1) * share)
    decoders = max(1, min(MAX_DECODERS, cores() // min(world_size, NODE_RANKS)))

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
        pool = _threads(decoders)  # whose threads end when it is dropped
        for step, groups in enumerate(_by_step(_ahead(pieces(), 1), -(-share // STREAMS_AT_ONCE)), start):
            rngs = [make_rng(config.step_seed, Purpose.GROUP, step, s) for s in streams]
            batch = _assemble(groups, rngs, config, tokenize, pool, decoders)
            if device and device.type == "cuda":
                with torch.cuda.device(device):  # this thread's own would be GPU 0, on every rank
                    batch = Batch(*(tensor.pin_memory() for tensor in batch))
            yield batch

    return _ahead(decoded(), max(1, min(3, IMAGES_AHEAD // (share * train.group_size))))


def _by_step[T](pieces: Iterator[deque[list[T]]], count: int) -> Iterator[list[T]]:
    """Joins each window's `count` pieces. The next window comes in as this one is used up, so about one is held."""
    window = list(islice(pieces, count))
    while True:
        steps, following = len(window[0]), list[deque[list[T]]]()
        for step in range(1, steps + 1):
            yield [group for piece in window for group in piece.popleft()]
            following += islice(pieces, count * step // steps - len(following))
        window = following


def _assemble(
    groups: list[list[Sample]],
    rngs: list[np.random.Generator],
    config: Config,
    tokenize: Tokenize,
    pool: Executor,
    decoders: int,
) -> Batch:
    train, size = config.train, config.model.size
    samples = [sample for group in groups for sample in group]
    uniforms = np.concatenate([rng.random((train.group_size, 9)) for rng in rngs])
    noise = np.concatenate([rng.standard_normal((train.group_size, config.model.noise_dim)) for rng in rngs])
    images = torch.empty(len(samples), 3, size, size, dtype=torch.uint8, memory_format=torch.channels_last)
    arrays, (choices, places, flips) = images.permute(0, 2, 3, 1).numpy(), uniforms[:, :3].T.tolist()

    def decode(first: int) -> None:
        for i in range(first, len(samples), decoders):
            arrays[i] = _square(samples[i].jpg, size, places[i], train.flip and flips[i] < 0.5)

    decoding = [pool.submit(decode, first) for first in range(decoders)]
    tokens = tokenize([s.captions[int(choice * len(s.captions))] for s, choice in zip(samples, choices, strict=True)])
    crops = uniforms[:, 3:].reshape(-1, 2, 3).astype(np.float32)
    crops[..., 0] = train.crop + (1 - train.crop) * crops[..., 0]
    crops[..., 1:] *= 1 - crops[..., :1]
    real_crops, fake_crops = (torch.from_numpy(crops[:, side].copy()) for side in range(2))
    for part in decoding:
        part.result()
    return Batch(images, tokens, torch.from_numpy(noise.astype(np.float32)), real_crops, fake_crops)


def _square(jpg: bytes, size: int, place: float, flip: bool) -> np.ndarray:
    """The largest square, `place` of the way along the longer side, as (size, size, 3) bytes.

    Views are numpy's, since each torch call hands the GIL over and has to win it back from the training loop.
    """
    image = simplejpeg.decode_jpeg(jpg)
    side = min(image.shape[:2])
    top, left = (int(place * (length - side + 1)) for length in image.shape[:2])
    image = image[top : top + side, left : left + side]
    if side != size:
        planes = torch.from_numpy(image.transpose(2, 0, 1)[None])
        image = F.interpolate(planes, size, mode="bicubic", antialias=True).numpy()[0].transpose(1, 2, 0)
    return torch.from_numpy(image).flip(1).numpy() if flip else image


def _threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "tiger-loader", initializer=_without_openmp)


def _without_openmp() -> None:
    """Keeps torch's operations on this thread, where each would otherwise wake a team as wide as the node.

    OpenMP's own setting holds for the calling thread alone. `torch.set_num_threads` would reach later threads too.
    """
    torch.get_num_threads()  # a thread's first call applies the process's setting, which would undo ours
    ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


def _ahead[T](items: Iterator[T], depth: int) -> Iterator[T]:
    """An endless iterator, kept `depth` items ahead on its own thread. Decoding and reading release the GIL."""
    pool = _threads(1)
    try:
        coming = deque(pool.submit(next, items) for _ in range(depth))
        while True:
            item = coming.popleft().result()
            coming.append(pool.submit(next, items))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
