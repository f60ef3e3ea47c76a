"""The stored form of a dataset: writes one shard, and reads samples back by number."""

import hashlib
import json
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from .. import storage
from ..errors import TigerError
from ..rng import Purpose, make_rng
from ..storage import streams
from ..storage.ranges import Range, read_ranges
from .options import Options

FORMAT = 1
BLOCK = 512  # a tar header's size, and the unit that files are padded to
BLANK = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
BLANK_SUM = sum(BLANK[136:148] + b" " * 8 + BLANK[156:])  # its checksum counts as spaces

# One record a sample in `index/NAME.idx`. The `.json` follows the `.jpg`; the checksum is of both.
INDEX = np.dtype([("jpg_at", "<u8"), ("jpg_size", "<u4"), ("json_size", "<u4"), ("crc32", "<u4")])
# One record a sample in `index/NAME.marks`, as the shard was first written. Each field is a short hash, or 0 for none.
MARKS = np.dtype([("picture", "<u8"), ("origin", "<u8"), ("by_key", "<u8"), ("recaptioned", "?")])
INDEX_HELD = 2**16  # samples. Fewer are read in short runs, where asking for the index each time would cost most


def tar_path(root: str, name: str) -> str:
    return f"{root}/{name}.tar"


def index_path(root: str, name: str) -> str:
    return f"{root}/index/{name}.idx"


def marks_path(root: str, name: str) -> str:
    return f"{root}/index/{name}.marks"


def sums_path(root: str, name: str) -> str:
    """The file with two 8-byte hashes for each row of the shard's part: of its image's file, and of its text."""
    return f"{root}/index/{name}.sums"


def files_path(root: str, name: str) -> str:
    """The file with an 8-byte hash of each sample's original file."""
    return f"{root}/index/{name}.files"


def _span(size: int) -> int:
    """From the start of one file's bytes in a tar to the next one's."""
    return -(-size // BLOCK) * BLOCK + BLOCK


@dataclass(frozen=True, slots=True)
class Sample:
    jpg: bytes
    captions: list[str]
    source: str


class _Hashing:
    """Wraps a file, and hashes all that is written to it or read from it."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.hash, self.size = file, hashlib.sha256(), 0

    def _passing(self, data: bytes) -> bytes:
        self.hash.update(data)
        self.size += len(data)
        return data

    def write(self, data: bytes) -> None:
        self.file.write(self._passing(data))

    def read(self, count: int) -> bytes:
        return self._passing(self.file.read(count))


def write_shard(samples: Iterable[Sample], root: str, name: str) -> dict[str, Any]:
    """Writes the tar and its index, the same bytes every time, and returns its entry for the manifest.

    webdataset's own writer would load torch into every worker, which costs as much as a thousand images.
    """
    records = []
    with storage.writing(tar_path(root, name)) as file:
        out = _Hashing(file)
        for number, sample in enumerate(samples):
            record = json.dumps({"captions": sample.captions, "source": sample.source}).encode()
            records.append((out.size + BLOCK, len(sample.jpg), len(record), _checksum(sample.jpg, record)))
            files = {"jpg": sample.jpg, "json": record, "txt": sample.captions[0].encode(errors="replace")}
            for kind, data in files.items():
                out.write(_header(f"{name}{number:07d}.{kind}", len(data)) + data + bytes(-len(data) % BLOCK))
        out.write(bytes(2 * BLOCK))
    storage.write(index_path(root, name), np.array(records, INDEX).tobytes())
    return {"name": name, "samples": len(records), "size": out.size, "sha256": out.hash.hexdigest()}


def _header(name: str, size: int) -> bytes:
    """The same bytes as `TarInfo.tobuf`, which would take a twentieth of a small image's time."""
    start = name.encode().ljust(100, b"\0") + BLANK[100:124] + b"%011o\0" % size
    return start + BLANK[136:148] + b"%06o\0 " % (sum(start) + BLANK_SUM) + BLANK[156:]


def read_shard(root: str, entry: dict[str, Any], verify: bool = True) -> Iterator[Sample]:
    """A whole shard, through stock webdataset. At its end, the tar is held to its `entry` and the index to the tar."""
    from webdataset.tariterators import group_by_keys, tar_file_expander

    path, index, records, at = tar_path(root, entry["name"]), index_path(root, entry["name"]), [], BLOCK
    if missing := [file for file in (path, index) if not storage.is_file(file)]:
        raise _damaged(missing[0], "it is missing")
    with streams.reading(path) as file:
        stream = _Hashing(file)
        try:
            for files in group_by_keys(tar_file_expander([{"url": path, "stream": stream}])):
                jpg, record = files["jpg"], files["json"]
                records.append((at, len(jpg), len(record), _checksum(jpg, record)))
                at += _span(len(jpg)) + _span(len(record)) + _span(len(files["txt"]))
                yield Sample(jpg, **json.loads(record))
        except (tarfile.TarError, KeyError, TypeError, ValueError):
            raise _damaged(path, f"it cannot be read past byte {at}") from None
        while stream.read(streams.BUFFER):
            pass
    if verify and (stream.hash.hexdigest(), len(records)) != (entry["sha256"], entry["samples"]):
        raise _damaged(path, "it fails its checksum")
    if verify and storage.read(index) != np.array(records, INDEX).tobytes():
        raise _damaged(index, "it is not its shard's index")


def _checksum(jpg: bytes, record: bytes) -> int:
    return zlib.crc32(record, zlib.crc32(jpg))


def fingerprint(entries: Iterable[dict[str, Any]]) -> str:
    return hashlib.sha256("".join(entry["sha256"] for entry in entries).encode()).hexdigest()


def is_sharded(source: str, options: Options) -> bool:
    """Whether `source` is finished shards. Options that would change their samples are refused."""
    if streams.is_web(source) or source.startswith("hf://"):
        return False
    root = storage.resolve(source)
    found = storage.is_file(f"{root}/manifest.json") and storage.exists(f"{root}/index")
    if found and (flags := [*options.choices(), *(["min_size"] if options.min_size else [])]):
        raise TigerError(f"{source} is sharded already, so --{flags[0]} cannot apply. Name the original source.")
    return found


class Shards:
    """A finished dataset. Samples are numbered from 0, through the shards in the manifest's order."""

    def __init__(self, root: str, as_of: str | None = None) -> None:
        """If shards were added since the dataset had the fingerprint `as_of`, they are left out."""
        self.root = root = storage.resolve(root)
        if not storage.exists(root):
            raise TigerError(f"There is no {root}. Check the path.")
        if not storage.is_file(f"{root}/manifest.json"):
            raise TigerError(f"{root} holds no finished shards. Make them with `tiger shard SOURCE OUT`, and name OUT.")
        self.manifest = manifest = storage.read_versioned(f"{root}/manifest.json", FORMAT)
        self.samples: int = manifest["samples"]
        self.image_size: int = manifest["picture_size"]
        self.fingerprint: str = manifest["fingerprint"]
        self.origin: str = manifest["origin"]
        self._shards = manifest["shards"]
        self._starts = np.cumsum([0, *(shard["samples"] for shard in self._shards)])
        if as_of and (count := manifest.get("earlier", {}).get(as_of)):
            self.fingerprint, self._shards, self.samples = as_of, self._shards[:count], int(self._starts[count])

    @property
    def distinct(self) -> int:
        """The number of different samples. In a weighted mixture, `samples` counts repeats."""
        return self.samples

    def image_hashes(self) -> np.ndarray:
        """Short hashes of the samples' original files and of their stored JPEGs, as far as the shards record them."""
        present = {f"{self.root}/index/{name}" for name in storage.names(f"{self.root}/index")}

        def hashes(path: str) -> np.ndarray:
            data = storage.read(path)
            return np.frombuffer(data, MARKS)["picture"] if path.endswith(".marks") else np.frombuffer(data, "<u8")

        paths = (path(self.root, shard["name"]) for shard in self._shards for path in (files_path, marks_path))
        with ThreadPoolExecutor(16) as pool:
            return np.concatenate([np.empty(0, np.uint64), *pool.map(hashes, filter(present.__contains__, paths))])

    def some(self, count: int) -> list[Sample]:
        """A seeded random choice of samples."""
        numbers = make_rng(0, Purpose.PROMPTS).choice(self.samples, min(count, self.samples), replace=False)
        samples = self.read(numbers)
        return [samples[number] for number in numbers.tolist()]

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
        spans = [(name, at, at + count) for name, _, at, count in runs]
        if self.samples <= INDEX_HELD:
            indexes = [self._whole_index[name][start:end].tolist() for name, start, end in spans]
        else:
            indexes = [index.tolist() for index in self._indexes(spans)]
        ranges = [
            (tar_path(self.root, run[0]), index[0][0], index[-1][0] + _span(index[-1][1]) + index[-1][2])
            for run, index in zip(runs, indexes, strict=True)
        ]
        samples = {}
        for run, index, (path, start, _), data in zip(runs, indexes, ranges, _fetch(ranges), strict=True):
            for number, (at, jpg_size, json_size, checksum) in enumerate(index, start=run[1]):
                json_at = at - start + _span(jpg_size)
                jpg, record = data[at - start : at - start + jpg_size], data[json_at : json_at + json_size]
                if not jpg or _checksum(jpg, record) != checksum:
                    raise _damaged(path, f"the sample at byte {at} fails its checksum")
                samples[number] = Sample(jpg, **json.loads(record))
        return samples

    @cached_property
    def _whole_index(self) -> dict[str, np.ndarray]:
        spans = [(shard["name"], 0, shard["samples"]) for shard in self._shards if shard["samples"]]
        return {name: index for (name, *_), index in zip(spans, self._indexes(spans), strict=True)}

    def _indexes(self, spans: list[tuple[str, int, int]]) -> list[np.ndarray]:
        width = INDEX.itemsize
        ranges = [(index_path(self.root, name), start * width, end * width) for name, start, end in spans]
        return [np.frombuffer(data, INDEX) for data in _fetch(ranges)]


def _fetch(ranges: list[Range]) -> list[bytes]:
    parts = read_ranges(ranges)
    for (path, start, end), data in zip(ranges, parts, strict=True):
        if len(data) != end - start:
            raise _damaged(path, f"it ends before byte {end}")
    return parts


def _damaged(path: str, how: str) -> TigerError:
    return TigerError(f"{path} is damaged: {how}. Restore it, or run `tiger shard` again into a new folder.")
