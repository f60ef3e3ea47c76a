"""Webdataset tars: neighbouring files with one stem are one sample."""

import hashlib
import json
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from ...storage import streams
from .rows import IMAGE_SUFFIXES, MAX_BYTES, Listing, Row, Source, real_captions, suffix
from .splits import Wanted, label

MAX_PADDING = 2**20  # zeros after the last file; more is the hole that an unfinished download leaves


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def find(listing: Listing, wanted: Wanted) -> Source | None:
    names = [name for name in listing.sizes if is_tar(name)]
    if not names and listing.named and _starts_as_tar(listing.path(next(iter(listing.sizes)))):
        names = list(listing.sizes)
    if not names:
        return None
    chosen, names = wanted.choose_files(names, listing.root)
    return Source("webdataset", label(chosen), [Tar(listing.path(name), name, listing.sizes[name]) for name in names])


def _starts_as_tar(path: str) -> bool:
    with streams.unpacked(path, 2**12) as file:
        return file.read(tarfile.BLOCKSIZE)[257:].startswith(b"ustar")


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
        return hashlib.sha256(f"{self.name}\0{self.size}\0".encode() + streams.head(self.path, 2**16)).hexdigest()

    def count(self) -> int:
        return sum(1 for _ in self.rows())

    def rows(self) -> Iterator[Row]:
        for stem, members in groupby(self._members(), key=lambda member: member[0]):
            files = list(members)
            images = [file for file in files if suffix(file[1]) in IMAGE_SUFFIXES]
            captions, url = _described({kind: data for _, kind, _, data in files})
            for _, kind, size, data in images:
                yield Row(f"{self.name}/{stem}.{kind}", captions, data, size, key=stem, url=url)
            if captions and not images:
                yield Row(f"{self.name}/{stem}", captions, None, key=stem, url=url)

    def _members(self) -> Iterator[tuple[str, str, int, bytes]]:
        """Each file's stem, lower-case suffix, size and bytes."""
        try:
            with (
                streams.unpacked(self.path) as file,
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
            raise streams.cut_short(self.path, error) from None


def _described(files: dict[str, bytes]) -> tuple[tuple[str, ...], str | None]:
    """The captions, and the URL if the JSON has one.

    Captions are the JSON's `captions`, as in our own shards; else the `.txt`; else the JSON's `caption` or `text`.
    """
    try:
        record = json.loads(files.get("json", b"{}"))
    except ValueError:
        record = {}
    record = record if isinstance(record, dict) else {}
    try:
        text = files.get("txt", b"").decode("utf-8-sig")
    except UnicodeDecodeError:
        text = ""
    url = next(
        (url for url in map(record.get, ("url", "source")) if isinstance(url, str) and streams.is_web(url)), None
    )
    for found in (record.get("captions"), [text], [record.get("caption")], [record.get("text")]):
        if isinstance(found, list) and (captions := real_captions(c for c in found if isinstance(c, str))):
            return captions, url
    return (), url
