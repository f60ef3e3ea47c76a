"""The stored form of a data set: writes one shard, and reads samples back by number."""

import hashlib
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from .. import storage
from ..errors import TigerError
from .pictures import for_shard
from .sources.rows import Rejected, Row

FORMAT = 1
BLOCK = 512  # a tar header's size, and the unit that files are padded to

# One record a sample in `index/NAME.idx`. The `.json` follows the `.jpg`; the checksum is of both.
INDEX = np.dtype([("jpg_at", "<u8"), ("jpg_size", "<u4"), ("json_size", "<u4"), ("crc32", "<u4")])


def tar_path(root: str, name: str) -> str:
    return f"{root}/{name}.tar"


def index_path(root: str, name: str) -> str:
    return f"{root}/index/{name}.idx"


def _span(size: int) -> int:
    """From the start of one file's bytes in a tar to the next one's."""
    return -(-size // BLOCK) * BLOCK + BLOCK


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.hash, self.size = file, hashlib.sha256(), 0

    def write(self, data: bytes) -> None:
        self.hash.update(data)
        self.size += len(data)
        self.file.write(data)


def write_shard(rows: Iterable[Row], root: str, name: str, size: int, min_size: int) -> dict[str, Any]:
    """Writes the tar and its index, the same bytes every time. Returns its manifest entry, with the rejected rows."""
    from webdataset import TarWriter  # which loads torch

    records, rejected, at = [], [], BLOCK
    with storage.writing(tar_path(root, name)) as file, TarWriter(out := _Hashing(file), encoder=False, mtime=0) as tar:
        for number, row in enumerate(rows):
            try:
                jpg = for_shard(row, size, min_size)
            except Rejected as reason:
                rejected.append({"source": row.source, "reason": str(reason)})
                continue
            record = json.dumps({"captions": row.captions, "source": row.source}).encode()
            text = row.captions[0].encode(errors="replace")
            tar.write({"__key__": f"{name}{number:07d}", "jpg": jpg, "json": record, "txt": text})
            records.append((at, len(jpg), len(record), zlib.crc32(record, zlib.crc32(jpg))))
            at += _span(len(jpg)) + _span(len(record)) + _span(len(text))
    storage.write(index_path(root, name), np.array(records, INDEX).tobytes())
    return {
        "name": name,
        "samples": len(records),
        "size": out.size,
        "sha256": out.hash.hexdigest(),
        "rejected": rejected,
    }


@dataclass(frozen=True)
class Sample:
    jpg: bytes
    captions: list[str]
    source: str


def is_sharded(root: str) -> bool:
    return storage.is_file(f"{root}/manifest.json") and storage.exists(f"{root}/index")


class Shards:
    """A finished data set. Samples are numbered from 0, through the shards in the manifest's order."""

    def __init__(self, root: str) -> None:
        self.root = root = storage.resolve(root)
        if not storage.exists(root):
            raise TigerError(f"There is no {root}. Check the path.")
        if not storage.is_file(f"{root}/manifest.json"):
            raise TigerError(f"{root} holds no finished shards. Make them with `tiger shard SOURCE OUT`, and name OUT.")
        manifest = storage.read_versioned(f"{root}/manifest.json", FORMAT)
        self.samples: int = manifest["samples"]
        self.picture_size: int = manifest["picture_size"]
        self.fingerprint: str = manifest["fingerprint"]
        self.origin: str = manifest["origin"]
        self._shards = manifest["shards"]
        self._starts = np.cumsum([0, *(shard["samples"] for shard in self._shards)])

    def check_files(self) -> None:
        """Finds a missing or cut shard now, rather than days into a run."""
        sizes = {f"{self.root}/{name}": size for name, size in storage.sizes(self.root).items()}
        for shard in self._shards:
            self._expect(tar_path(self.root, shard["name"]), shard["size"], sizes)
            self._expect(index_path(self.root, shard["name"]), shard["samples"] * INDEX.itemsize, sizes)

    def _expect(self, path: str, size: int, sizes: dict[str, int]) -> None:
        if sizes.get(path) != size:
            raise _damaged(path, f"it has {sizes.get(path, 0)} of its {size} bytes")

    def read(self, numbers: Iterable[int]) -> dict[int, Sample]:
        """Neighbouring samples are fetched as one range, and each is checked against its checksum."""
        wanted = np.unique(np.fromiter(numbers, np.int64))
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        runs = []  # a shard's name, its first wanted sample's number and place in the shard, and how many
        for (owner, _), places in groupby(range(len(wanted)), key=lambda i: (owners[i], wanted[i] - i)):
            first, *rest = wanted[list(places)].tolist()
            runs.append((self._shards[owner]["name"], first, first - int(self._starts[owner]), 1 + len(rest)))
        width = INDEX.itemsize
        ranges = [(index_path(self.root, name), at * width, (at + count) * width) for name, _, at, count in runs]
        indexes = [np.frombuffer(data, INDEX).tolist() for data in _fetch(ranges)]
        ranges = [
            (tar_path(self.root, run[0]), index[0][0], index[-1][0] + _span(index[-1][1]) + index[-1][2])
            for run, index in zip(runs, indexes, strict=True)
        ]
        samples = {}
        for run, index, (path, start, _), data in zip(runs, indexes, ranges, _fetch(ranges), strict=True):
            for number, (at, jpg_size, json_size, checksum) in enumerate(index, start=run[1]):
                json_at = at - start + _span(jpg_size)
                jpg, record = data[at - start : at - start + jpg_size], data[json_at : json_at + json_size]
                if not jpg or zlib.crc32(record, zlib.crc32(jpg)) != checksum:
                    raise _damaged(path, f"the sample at byte {at} fails its checksum")
                samples[number] = Sample(jpg, **json.loads(record))
        return samples


def _fetch(ranges: list[tuple[str, int, int]]) -> list[bytes]:
    parts = storage.read_ranges(ranges)
    for (path, start, end), data in zip(ranges, parts, strict=True):
        if len(data) != end - start:
            raise _damaged(path, f"it ends before byte {end}")
    return parts


def _damaged(path: str, how: str) -> TigerError:
    return TigerError(f"{path} is damaged: {how}. Restore it, or run `tiger shard` again into a new folder.")
