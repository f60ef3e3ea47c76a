"""A side table that replaces captions by URL or key.

It can be far larger than a worker's memory, so its rows go into one file, and the workers share only an index of it.
"""

import hashlib
import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from .. import storage
from ..errors import TigerError
from ..storage import streams
from ..storage.ranges import read_ranges
from .sources.columns import KEY, URL, Columns
from .sources.rows import IMAGE_SUFFIXES, Row, Source, batched, real_captions, short_hash, suffix
from .sources.tables import read_captions


@dataclass(frozen=True)
class SideTable:
    path: str
    columns: Columns

    @classmethod
    def open(cls, path: str, column: str | None, source: Source) -> "SideTable":
        """URLs are matched if both sides have them, because keys differ from one download to the next."""
        if not streams.is_web(path) and not storage.is_file(path := storage.resolve(path)):
            raise TigerError(f"There is no file {path}. Check --captions.")
        has_urls = source.downloads or any(row.url for row in islice(source.rows(), 20))
        names = URL if source.downloads else URL + KEY if has_urls else KEY
        table = cls(path, Columns(names, "url" if has_urls else "key", column, any_caption=True))
        if not next(read_captions(path, table.columns), None):
            raise TigerError(f"{path} has no rows. Check --captions.")
        return table

    def digest(self) -> str:
        with streams.reading(self.path) as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()}-{self.columns.caption}"  # type: ignore[call-overload]

    def build(self, path: str) -> "Lookup":
        hashes, ends = array("Q"), array("Q", [0])
        with storage.writing(path) as file:
            for name, captions in read_captions(self.path, self.columns):
                if texts := real_captions(captions):
                    hashes.append(short_hash(name := _normal(name)))
                    ends.append(ends[-1] + file.write(json.dumps([name, texts]).encode()))
        order = np.argsort(hashes, kind="stable")
        return Lookup(path, np.asarray(hashes)[order], order.astype(np.uint32), np.asarray(ends))


@dataclass(frozen=True)
class Lookup:
    path: str
    hashes: np.ndarray  # sorted
    entries: np.ndarray  # each one's place in the file
    ends: np.ndarray

    def apply(self, rows: Iterable[Row]) -> Iterator[Row]:
        """A row that the table lacks keeps its captions. Several entries for one row are its several captions."""
        for batch in batched(rows, 64):
            found = self._find({name for row in batch for name in _names(row)})
            for row in batch:
                name = next((name for name in _names(row) if name in found), None)
                yield replace(row, captions=tuple(found[name]), matched=name) if name else row

    def _find(self, names: set[str]) -> dict[str, list[str]]:
        wanted = np.array([short_hash(name) for name in names], np.uint64)
        spans = zip(*(np.searchsorted(self.hashes, wanted, side) for side in ("left", "right")), strict=True)
        entries = [entry for first, last in spans for entry in self.entries[first:last].tolist()]
        ranges = [(self.path, int(self.ends[entry]), int(self.ends[entry + 1])) for entry in entries]
        found: dict[str, list[str]] = defaultdict(list)
        for name, captions in map(json.loads, read_ranges(ranges) if ranges else ()):
            found[name] += captions
        return found


def _names(row: Row) -> list[str]:
    key = _normal(row.key) if row.key else ""
    return [name for name in (row.url and row.url.strip(), key, _normal(key.rpartition("/")[2])) if name]


def _normal(name: str) -> str:
    """A key may come with its suffix or without, and a spreadsheet drops the zeros before a number."""
    if streams.is_web(name := name.strip()):
        return name
    name = name.replace("\\", "/").removeprefix("./")
    name = name.rpartition(".")[0] if "." in name and suffix(name) in IMAGE_SUFFIXES else name
    return name.lstrip("0") or "0" if name.isdecimal() else name
