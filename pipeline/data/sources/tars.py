"""Tars, whether webdataset or plain `tar` wrote them. Each is indexed first, so its files may come in any order."""

import gzip
import hashlib
import posixpath
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, Self

from ...storage import streams
from .contents import Contents
from .pairing import is_image, stem
from .rows import MAX_BYTES, OTHER_SPLIT, File, Listing, Row, Source, Tree, suffix, visible
from .splits import OUTSIDE, Choice, splits_by_name
from .wanted import Wanted

MAX_PADDING = 2**20  # zeros after the last file; more is the hole that an unfinished download leaves


def is_tar(name: str) -> bool:
    return name.lower().endswith((".tar", ".tar.gz", ".tgz"))


def find(listing: Listing, wanted: Wanted) -> Source | None:
    names = [name for name in listing.sizes if is_tar(name)]
    if not names and listing.named and _starts_as_tar(listing.path(next(iter(listing.sizes)))):
        names = list(listing.sizes)
    if not names:
        return None
    choice = Choice((OUTSIDE,), {})  # until the tars are read, which may have splits inside
    if set(splits_by_name(names, images=False)[0].values()) != {OUTSIDE}:
        choice, names = wanted.splitter.choose_files(names, listing.root)
        wanted = replace(wanted, splitter=wanted.splitter.inside(choice))
    parts = [Tar(listing.path(n), n, listing.sizes[n], wanted, len(names) == 1, listing.ids.get(n)) for n in names]
    return Source("webdataset", choice.label, parts, left_out=choice.left_out | listing.loose_images())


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
    wanted: Wanted
    alone: bool  # it is the source's only tar
    content_id: str | None  # the hub's digest of it, which saves a request

    def digest(self) -> str:
        start = self.content_id.encode() if self.content_id else streams.head(self.path, 2**16)
        return hashlib.sha256(f"{self.name}\0{self.size}\0".encode() + start).hexdigest()

    def files(self) -> list[str]:
        return [self.path]

    def count(self) -> int:
        return sum(row.fault != OTHER_SPLIT for row in self.rows(images=False))

    def rows(self, images: bool = True) -> Iterator[Row]:
        with self._seekable() as archive:

            def read(file: File) -> bytes:
                archive.seek(file.at)
                return archive.read(file.size) if file.size else b""

            tree = Tree(self._index(archive), read, lambda name: f"{self.path}/{name}", lambda _: True, False)
            contents = Contents(tree, self.wanted)
            taken = self._splits(contents)
            for file, row in contents.rows():
                name = f"{stem(row.source)}.{suffix(row.source)}" if is_image(row.source) else row.source
                changes: dict[str, Any] = {"source": f"{self.name}/{name}", "key": name}
                if row.split not in taken and contents.has_say(row):
                    changes["fault"] = OTHER_SPLIT
                elif images and file and file.at:
                    changes |= {"image": read(file) if file.size <= MAX_BYTES else b"", "size": file.size}
                yield replace(row, **changes)

    def _splits(self, contents: Contents) -> tuple[str, ...]:
        found = {row.split for _, row in contents.rows() if contents.has_say(row)}
        return self.wanted.splitter.choose_in_archive(found, self.path, self.alone, contents.doubtful)

    @contextmanager
    def _seekable(self) -> Iterator[BinaryIO]:
        """A remote or compressed tar is streamed once, into a temporary file."""
        with streams.unpacked(self.path) as file:
            if not streams.is_remote(self.path) and not isinstance(file, gzip.GzipFile):
                yield file
                return
            with tempfile.TemporaryFile(prefix="tiger-") as copy:
                shutil.copyfileobj(file, copy, streams.BUFFER)
                copy.seek(0)
                yield copy

    def _index(self, file: BinaryIO) -> list[File]:
        """A link gets the place of its target, or none if that is not in the tar."""
        files, links = list[File](), {}
        try:
            archive: Any = tarfile.TarFile(fileobj=file, tarinfo=_StrictHeader)
            while member := archive.next():
                archive.members.clear()
                if member.islnk() or member.issym():
                    folder = posixpath.dirname(member.name) if member.issym() else ""
                    links[len(files)] = posixpath.normpath(posixpath.join(folder, member.linkname))
                if member.isfile() or len(files) in links:
                    files.append(File(member.name, member.size, member.offset_data))
            rest = file.read(MAX_PADDING)
            if len(rest) == MAX_PADDING or rest.strip(b"\0"):
                raise tarfile.ReadError("there is more after its end")
        except tarfile.TarError as error:
            raise streams.cut_short(self.path, error) from None
        targets = {posixpath.normpath(f.name): f for i, f in enumerate(files) if i not in links} if links else {}
        for i, target in links.items():
            files[i] = targets.get(target, File("", 0))._replace(name=files[i].name)
        is_visible = visible([file.name for file in files])
        return [file for file in files if is_visible(file.name)]
