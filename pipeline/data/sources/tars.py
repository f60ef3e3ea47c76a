"""Webdataset tars: neighbouring files with one stem are one sample."""

import hashlib
import json
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from ... import storage
from ...errors import TigerError
from .rows import MAX_BYTES, PICTURE_SUFFIXES, Listing, Row, Source, real_captions, suffix
from .splits import Wanted, label, split_in

MAX_PADDING = 2**20  # zeros after the last file; more is the hole that an unfinished download leaves


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def find(listing: Listing, wanted: Wanted) -> Source | None:
    splits = {name: split_in(re.split(r"[/_.-]", name)) for name in listing.sizes if is_tar(name)}
    if not splits:
        return None
    chosen = wanted.choose(splits.values(), listing.root)
    parts = [Tar(listing.path(name), name, listing.sizes[name]) for name, split in splits.items() if split in chosen]
    return Source("webdataset", label(chosen), parts)


class _StrictHeader(tarfile.TarInfo):
    """tarfile, and so webdataset, takes a cut or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


@dataclass(frozen=True)
class Tar:
    path: str
    name: str
    size: int

    def digest(self) -> str:
        return hashlib.sha256(f"{self.name}\0{self.size}\0".encode() + storage.read(self.path, 0, 2**16)).hexdigest()

    def rows(self) -> Iterator[Row]:
        for stem, members in groupby(self._members(), key=lambda member: member[0]):
            files = list(members)
            pictures = [file for file in files if suffix(file[1]) in PICTURE_SUFFIXES]
            captions = _captions({kind: data for _, kind, _, data in files})
            for _, kind, size, data in pictures:
                yield Row(f"{self.name}/{stem}.{kind}", captions, data, size)
            if captions and not pictures:
                yield Row(f"{self.name}/{stem}", captions, None)

    def _members(self) -> Iterator[tuple[str, str, int, bytes]]:
        """Each file's stem, lower-case suffix, size and bytes."""
        try:
            with (
                storage.filesystem(self.path).open(self.path, "rb") as file,
                tarfile.open(fileobj=file, mode="r|*", tarinfo=_StrictHeader, bufsize=2**16) as tar,
            ):
                archive: Any = tar
                while member := archive.next():
                    archive.members.clear()
                    stem, _, kind = member.name.rpartition(".")
                    if member.isfile() and stem and not member.name.rpartition("/")[2].startswith("."):
                        data = archive.extractfile(member).read() if member.size <= MAX_BYTES else b""
                        yield stem, kind.lower(), member.size, data
                rest = archive.fileobj.read(MAX_PADDING)
                if len(rest) == MAX_PADDING or rest.strip(b"\0"):
                    raise tarfile.ReadError("there is more after its end")
        except tarfile.TarError as error:
            raise TigerError(f"{self.path} is cut short or damaged ({error}). Fetch it again, or remove it.") from None


def _captions(files: dict[str, bytes]) -> tuple[str, ...]:
    """The JSON's `captions`, as our own shards have them; else the `.txt`; else the JSON's `caption` or `text`."""
    try:
        record = json.loads(files.get("json", b"{}"))
    except ValueError:
        record = {}
    record = record if isinstance(record, dict) else {}
    try:
        text = files.get("txt", b"").decode("utf-8-sig")
    except UnicodeDecodeError:
        text = ""
    for found in (record.get("captions"), [text], [record.get("caption")], [record.get("text")]):
        if isinstance(found, list) and (captions := real_captions(c for c in found if isinstance(c, str))):
            return captions
    return ()
