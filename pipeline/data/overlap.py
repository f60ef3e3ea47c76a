"""Counts the reference images that a run has trained on, by the hashes of their files."""

import hashlib
from collections.abc import Sequence

import numpy as np

from .. import storage
from .shards import Shards


def _path(run: str, fingerprint: str) -> str:
    return f"{run}/cache/images-{hashlib.sha256(fingerprint.encode()).hexdigest()[:16]}.u64"


def record(shards: Shards, run: str) -> None:
    """Keeps the hashes in the run's folder, so that scoring does not need the shards."""
    if not storage.is_file(path := _path(run, shards.fingerprint)):
        storage.write(path, np.unique(shards.image_hashes()).astype("<u8").tobytes())


def count(reference: Sequence[int], run: str, fingerprint: str) -> int | None:
    """None if it is not known what the run was trained on."""
    if not storage.is_file(path := _path(run, fingerprint)) or not len(
        seen := np.frombuffer(storage.read(path), "<u8")
    ):
        return None
    hashes = np.array(reference, np.uint64)
    return int((seen[np.searchsorted(seen, hashes).clip(max=len(seen) - 1)] == hashes).sum())
