"""The types that all layouts are read into: rows of an image and its captions, in parts that become one shard each."""

import hashlib
import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol
from urllib.parse import quote

from ...storage import streams
from .columns import Fields
from .splits import OUTSIDE
from .zips import Zips

IMAGE_SUFFIXES = frozenset(
    ["jpg", "jpeg", "jpe", "jfif", "pjpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "avif", "heic", "heif", "hif"]
)
# Images that are counted, as rejected.
UNREAD_SUFFIXES = frozenset(
    ["jxl", "jp2", "svg", "psd", "tga", "ppm", "pgm", "exr", "hdr", "dcm", "dng", "cr2", "cr3", "nef", "arw", "raf"]
)
MAX_BYTES = 256 * 2**20  # of one image's file
MAX_CAPTION = 50_000  # characters
PART_ROWS = 2000
AMBIGUOUS = "ambiguous caption"
OTHER_SPLIT, FILTERED, HELD_OUT = BY_CHOICE = ("other split", "filtered", "held out")  # reasons that are no faults

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Rejected(Exception):
    """A row that cannot be a sample. The message is the reason, as the manifest counts it."""

    def __init__(self, reason: str, transient: bool = False) -> None:
        super().__init__(reason)
        self.transient = transient  # so a later job tries the row again


class Zipped(NamedTuple):
    archive: str
    name: str


@dataclass(frozen=True)
class Row:
    source: str  # where the image is, relative to the source
    captions: tuple[str, ...]
    image: str | Zipped | bytes | None  # where it is, or the file itself; None if it is missing
    size: int = 0  # in bytes
    box: Box | None = None  # the part to keep
    key: str | None = None  # by which a side table may know it
    url: str | None = None  # where it came from, or is to be fetched
    number: int | None = None  # in a list of URLs
    fault: str | None = None  # a reason that its reader already has to reject it
    matched: str | None = None  # the key or URL under which a side table gave its captions
    split: str = OUTSIDE
    fields: Fields | None = None  # its other columns, if a filter or a template needs them
    original: tuple[int, int] | None = None  # the image's size before a downloader resized it

    def check(self) -> None:
        if self.fault or not self.captions:
            raise Rejected(self.fault or "no caption")
        if any(len(caption) > MAX_CAPTION for caption in self.captions):
            raise Rejected("caption too long")

    def loaded(self) -> "Row":
        """The row with its image's file in memory, if it has one that is not too large."""
        if not isinstance(self.image, str) or self.size > MAX_BYTES:
            return self
        if not self.size and os.path.islink(self.image) and not os.path.exists(self.image):
            return replace(self, image=None)
        return replace(self, image=streams.read(self.image))

    def read(self) -> bytes:
        self.check()
        if self.size > MAX_BYTES:
            raise Rejected("too large")
        if not isinstance(data := self.loaded().image, bytes):
            raise Rejected("missing picture")
        return data


class Part(Protocol):
    def rows(self) -> Iterator[Row]: ...

    def count(self) -> int: ...

    def files(self) -> list[str]:
        """The paths whose content the digest does not cover in full."""

    def digest(self) -> str:
        """Tells this part from another without reading all of it, and stays the same when the source is copied."""


@dataclass(frozen=True)
class Files:
    """A part whose images are files."""

    listed: Sequence[Row]

    def rows(self) -> Iterator[Row]:
        with Zips() as zips:
            for row in self.listed:
                packed = row.image if isinstance(row.image, Zipped) and row.size <= MAX_BYTES else None
                yield replace(row, image=zips.read(*packed)) if packed else row

    def files(self) -> list[str]:
        paths = (row.image.archive if isinstance(row.image, Zipped) else row.image for row in self.listed)
        return list({path for path in paths if isinstance(path, str)})

    def count(self) -> int:
        return len(self.listed)

    def digest(self) -> str:
        facts = [(row.source, row.captions, row.size, row.box) for row in self.listed]
        fields = [row.fields for row in self.listed if row.fields]
        return hashlib.sha256(json.dumps(facts + fields, default=str).encode()).hexdigest()


@dataclass(frozen=True)
class Source:
    layout: str
    split: str | None
    parts: Iterable[Part]  # any number of times
    downloads: bool = False
    left_out: dict[str, int] = field(default_factory=dict)  # what it holds besides its rows, such as other splits
    root: str = ""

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
    ids: dict[str, str] = field(default_factory=dict)  # the hub's digest of each file

    def path(self, name: str) -> str:
        if streams.is_web(self.root):
            return streams.Address(f"{self.root}/{quote(name) if self.ids else name}{self.query}")
        return name if name.startswith("/") else f"{self.root}/{name}"

    def loose_images(self) -> dict[str, int]:
        """For `Source.left_out`, where the samples are in tars or tables."""
        count = sum(suffix(name) in IMAGE_SUFFIXES or suffix(name) == "zip" for name in self.sizes)
        return {"loose images or zips": count} if count else {}

    def row(self, name: str, captions: Iterable[str], box: Box | None = None) -> Row:
        """Only a listed file is ever opened, so a name in a caption file cannot lead out of the folder."""
        path = self.path(name) if name in self.sizes else None
        return Row(name, real_captions(captions), path, self.sizes.get(name, 0), box, key=name)


class File(NamedTuple):
    name: str
    size: int
    at: int = 0  # its offset in a tar


@dataclass(frozen=True)
class Tree:
    """The files of a folder or an archive, and how to read them."""

    files: Sequence[File]
    read: Callable[[File], bytes]
    path: Callable[[str], str]
    packed: Callable[[str], bool]  # whether a file is inside an archive, so that its path cannot be opened
    remote: bool  # reads are slow, and may be made side by side


def visible(names: Collection[str]) -> Callable[[str], bool]:
    """Tells which of an archive's files are not hidden. The folders above them all may have any name."""
    top = len(posixpath.commonprefix(list(names)).rpartition("/")[0])
    return lambda name: not any(part[:1] == "." and part.strip(".") for part in name[top:].split("/"))


def original_size(fields: Fields) -> tuple[int, int] | None:
    """As img2dataset records it."""
    width, height = fields.get("originalwidth"), fields.get("originalheight")
    return (width, height) if isinstance(width, int) and isinstance(height, int) and min(width, height) > 0 else None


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
