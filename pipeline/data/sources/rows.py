"""What every kind of source comes down to: rows of an image and its captions, in parts that become one shard each."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol, TypeVar

from ... import storage

IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "avif")
MAX_BYTES = 256 * 2**20  # of one image's file
PART_ROWS = 2000

T = TypeVar("T")
Box = tuple[int, int, int, int]  # left, top, right, bottom


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Python 3.11 has none."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


class Rejected(Exception):
    """A row that cannot be a sample. The message is the reason, as the manifest counts it."""

    def __init__(self, reason: str, transient: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient  # so a later job tries the row again


@dataclass(frozen=True)
class Row:
    source: str  # where the image is, relative to the source
    captions: tuple[str, ...]
    image: str | bytes | None  # its path, or the file itself; None if it is missing
    size: int = 0  # in bytes
    box: Box | None = None  # the part to keep
    key: str | None = None  # by which a side table may know it
    url: str | None = None  # where it came from, or is to be fetched
    number: int | None = None  # in a list of URLs
    fault: str | None = None  # a reason that its reader already has to reject it
    matched: str | None = None  # the key or URL under which a side table gave its captions

    def check(self) -> None:
        if self.fault or not self.captions:
            raise Rejected(self.fault or "no caption")

    def read(self) -> bytes:
        self.check()
        if self.image is None:
            raise Rejected("missing picture")
        if self.size > MAX_BYTES:
            raise Rejected("too large")
        return self.image if isinstance(self.image, bytes) else storage.read(self.image)


class Part(Protocol):
    def rows(self) -> Iterator[Row]: ...

    def count(self) -> int: ...

    def digest(self) -> str:
        """Tells this part from another without reading all of it, and stays the same when the source is copied."""


@dataclass(frozen=True)
class Files:
    """A part whose images are files."""

    listed: Sequence[Row]

    def rows(self) -> Iterator[Row]:
        return iter(self.listed)

    def count(self) -> int:
        return len(self.listed)

    def digest(self) -> str:
        facts = [(row.source, row.captions, row.size, row.box) for row in self.listed]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


@dataclass(frozen=True)
class Source:
    layout: str
    split: str | None
    parts: Iterable[Part]  # any number of times
    downloads: bool = False

    def rows(self) -> Iterator[Row]:
        for part in self.parts:
            yield from part.rows()


@dataclass(frozen=True)
class Listing:
    """A folder, and the size of each file below it: all of them, or those that the user `named`."""

    root: str
    sizes: dict[str, int]
    named: bool = False
    query: str = ""  # what follows each name in an HTTP address

    def path(self, name: str) -> str:
        return f"{self.root}/{name}{self.query}"

    def row(self, name: str, captions: Iterable[str], box: Box | None = None) -> Row:
        """Only a listed file is ever opened, so a name in a caption file cannot lead out of the folder."""
        path = self.path(name) if name in self.sizes else None
        return Row(name, real_captions(captions), path, self.sizes.get(name, 0), box, key=name)


def real_captions(captions: Iterable[str]) -> tuple[str, ...]:
    return tuple(caption for caption in captions if caption.strip())


def short_hash(content: str | bytes) -> int:
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def suffix(name: str) -> str:
    return name.rpartition(".")[2].lower()


def in_parts(rows: Iterable[Row]) -> list[Files]:
    """In the order of their names' hashes, because folders come sorted by class."""
    mixed = sorted(rows, key=lambda row: hashlib.sha256(row.source.encode(errors="surrogatepass")).digest())
    return [Files(mixed[start : start + PART_ROWS]) for start in range(0, len(mixed), PART_ROWS)]
