"""Reads a source's images for the feature extractors, and caches their features by the files' content."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from .. import storage
from ..data.images import square
from ..data.sources.rows import OTHER_SPLIT, Rejected, Row
from .extractors import Features

BLOCK = 256  # rows whose files are in memory together, and whose features share a file of the cache
THREADS = min(16, os.cpu_count() or 1)  # Pillow and hashlib release the GIL
RECIPE = 3  # of how a file becomes features; raising it leaves the cached ones unused


@dataclass
class Block:
    digests: bytes  # of every row's file
    rejected: int
    rows: list[Row]  # the readable ones
    features: Features  # those that the cache had
    hashes: list[int]  # of the readable ones' files, by which training images are found among them
    images: Tensor | None  # (rows, size, size, 3) bytes, if some features are still to be computed


@dataclass
class Reader:
    """Every file is read once: for its digest, and to be decoded only if the cache lacks some of its features."""

    size: int
    identities: dict[str, dict[str, Any] | None]  # of the wanted extractors; None for one that is never cached
    cache: str | None

    def blocks(self, rows: Iterator[Row]) -> Iterator[Block]:
        """The next block is read and decoded while the caller works on this one."""
        with ThreadPoolExecutor(THREADS) as threads, ThreadPoolExecutor(1) as ahead:
            blocks = (
                self._block(batch, threads)
                for batch in batched((row for row in rows if row.fault != OTHER_SPLIT), BLOCK)
            )
            coming = ahead.submit(next, blocks, None)
            while block := coming.result():
                coming = ahead.submit(next, blocks, None)
                yield block

    def store(self, digests: bytes, key: str, rows: Tensor) -> None:
        if path := self._path(digests, key):
            with suppress(OSError):  # without a cache, it is only slower
                storage.write(path, save({"rows": rows.contiguous()}))

    def _block(self, rows: Sequence[Row], threads: ThreadPoolExecutor) -> Block:
        loaded = list(threads.map(_loaded, rows))
        digests, keys = b"".join(digest for _, digest in loaded), ["kept", *self.identities]
        cached = threads.map(_cached, [self._path(digests, key) for key in keys])
        found = {key: tensor for key, tensor in zip(keys, cached, strict=True) if tensor is not None}
        images = None
        if len(found) < len(keys):
            decoded = list(threads.map(self._decoded, [row for row, _ in loaded]))
            if readable := [image for image in decoded if image is not None]:
                images = torch.from_numpy(np.stack(readable))
            found["kept"] = torch.tensor([image is not None for image in decoded])
            self.store(digests, "kept", found["kept"])
        kept = [
            pair for pair, keep in zip(zip(rows, loaded, strict=True), found.pop("kept").tolist(), strict=True) if keep
        ]
        hashes = [int.from_bytes(digest[:8]) for _, (_, digest) in kept]
        return Block(digests, len(rows) - len(kept), [row for row, _ in kept], found, hashes, images)

    def _decoded(self, row: Row) -> np.ndarray | None:
        with suppress(Rejected):
            return square(row, self.size)
        return None

    def _path(self, digests: bytes, key: str) -> str | None:
        if not self.cache or (key != "kept" and not self.identities[key]):
            return None
        facts = json.dumps([RECIPE, self.size, self.identities.get(key)]).encode() + digests
        return f"{self.cache}/features/{hashlib.sha256(facts).hexdigest()}.safetensors"


def _loaded(row: Row) -> tuple[Row, bytes]:
    """The row with its file in memory, and its digest."""
    try:
        data = row.read()
    except Rejected as reason:
        return row, str(reason).encode()
    padded = repr(row.original).encode() if row.original else b""
    return replace(row, image=data), hashlib.sha256(data).digest() + repr(row.box).encode() + padded


def _cached(path: str | None) -> Tensor | None:
    with suppress(SafetensorError):
        if path and storage.is_file(path):
            return load(storage.read(path))["rows"]
    return None
