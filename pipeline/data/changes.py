"""Finds out whether a source was edited, or a shard lost, since the shards were written."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np

from .. import storage
from ..errors import TigerError
from ..storage import streams
from .parts import checksums, loaded
from .receipts import Receipt
from .shards import INDEX, index_path, sums_path, tar_path
from .sources.rows import Part


def check_unchanged(out: str, parts: Iterable[tuple[str, Part]]) -> None:
    """A part's digest misses an edit that keeps its size, so a part with a file newer than its shard is read again."""
    files = {name: (part, part.files()) for name, part in parts}
    sharded = streams.modified([sums_path(out, name) for name in files])
    edited = streams.modified([path for _, paths in files.values() for path in paths]) if sharded else {}
    for name, (part, paths) in files.items():
        path = sums_path(out, name)
        if path in sharded and (newer := [file for file in paths if edited.get(file, 0) >= sharded[path]]):
            found = np.array([checksums(row) for row in loaded(part.rows())], "<u8").tobytes()
            if found != storage.read(path):
                newest = max(newer, key=edited.__getitem__)
                raise TigerError(
                    f"The source has changed since it was sharded into {out}, as in {newest}. "
                    "Name a new folder, or to keep the old samples, name that folder as the source."
                )
            with suppress(OSError):  # so that it is not read again next time
                storage.write(path, found)


def lost_shards(out: str, receipts: Iterable[Receipt]) -> Iterator[str]:
    """The names of the shards whose tar or index is missing or cut short."""
    sizes = {f"{out}/{name}": size for name, size in storage.sizes(out).items()} if storage.exists(out) else {}
    for receipt in receipts:
        found = sizes.get(tar_path(out, receipt.name)), sizes.get(index_path(out, receipt.name))
        if receipt.samples and not receipt.stale and found != (receipt.size, receipt.samples * INDEX.itemsize):
            yield receipt.name
