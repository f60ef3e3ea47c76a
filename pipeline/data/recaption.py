"""A side table that replaces captions by URL or key.

It can be far larger than a worker's memory, so its rows go into one file, and the workers share only an index of it.
"""

import hashlib
import io
import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import batched, islice
from typing import Any

import numpy as np

from .. import storage
from ..errors import TigerError
from ..storage import streams
from ..storage.ranges import read_ranges
from .sources.columns import KEY, URL, Columns, Tiers
from .sources.locate import locate
from .sources.pairing import is_image, normal, stem
from .sources.rows import AMBIGUOUS, OTHER_SPLIT, Row, Source, real_captions, short_hash
from .sources.splits import OUTSIDE, Choice, split_in
from .sources.tables import read_captions
from .sources.wanted import Wanted

FIRST_ROWS = 100  # in which a column must appear


@dataclass(frozen=True)
class SideTable:
    path: str
    columns: Columns
    taken: tuple[str, ...] | None  # the chosen splits, if it has a column of them
    root: str  # of the source

    @staticmethod
    def choose_split(path: str, wanted: Wanted) -> Choice | None:
        """None if the table has no column of splits."""
        path, columns = _located(path), _columns(wanted, KEY + URL, "key")
        if not any(split_in(fields) for *_, fields in islice(read_captions(path, columns), FIRST_ROWS)):
            return None
        counts = Counter(split_in(fields) or OUTSIDE for *_, fields in read_captions(path, columns))
        return wanted.splitter.choose(counts, path, "rows")

    @classmethod
    def open(cls, path: str, wanted: Wanted, source: Source, choice: Choice | None) -> "SideTable":
        """URLs are matched if both sides have them, because keys differ from one download to the next."""
        has_urls = source.downloads or any(row.url for row in islice(source.rows(), 20))
        names = URL if source.downloads else URL + KEY if has_urls else KEY
        columns = _columns(wanted, names, "url" if has_urls else "key")
        if not next(read_captions(path := _located(path), columns), None):
            raise TigerError(f"{path} has no rows. Check --captions.")
        return cls(path, columns, choice.taken if choice else None, source.root)

    def digest(self) -> str:
        return self.content_digest() + (f"-{'+'.join(self.taken)}" if self.taken else "")

    def content_digest(self) -> str:
        with streams.reading(self.path) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        return f"{digest}-{self.columns.caption}"

    def with_columns(self, rows: Iterable[Row]) -> Iterator[Row]:
        """The table's first rows and then the source's, for a check of their columns' names."""
        for name, _, fields in islice(read_captions(self.path, self.columns), FIRST_ROWS):
            yield Row(name, (), None, fields=fields)
        yield from rows

    def build(self, path: str | None) -> "Lookup":
        """Writes the rows to `path`. With None, the lookup holds them in memory."""
        hashes, ends, memory = array("Q"), array("Q", [0]), io.BytesIO()
        with storage.writing(path) if path else nullcontext(memory) as file:
            for name, captions, fields in read_captions(self.path, self.columns):
                if (texts := real_captions(captions)) or fields:
                    hashes.append(short_hash(name := _normal(name)))
                    ends.append(ends[-1] + file.write(json.dumps([name, texts, fields], default=str).encode()))
        order = np.argsort(hashes, kind="stable")
        sorted_hashes = np.asarray(hashes)[order]
        return Lookup(self, path or memory.getvalue(), sorted_hashes, order.astype(np.uint32), np.asarray(ends))


def _located(path: str) -> str:
    if path.startswith("hf://"):
        if len((listing := locate(path)).sizes) != 1:
            raise TigerError(f"{path} is not one file. Check --captions.")
        return listing.path(*listing.sizes)
    if streams.is_web(path):
        return streams.Address(path)
    if not storage.is_file(path := storage.resolve(path)):
        raise TigerError(f"There is no file {path}. Check --captions.")
    return path


def _columns(wanted: Wanted, names: Tiers, usual: str) -> Columns:
    return replace(wanted.columns(names, usual), any_caption=True)


@dataclass(frozen=True)
class Lookup:
    table: SideTable
    store: str | bytes  # the file of the table's rows, or its content
    hashes: np.ndarray  # sorted
    entries: np.ndarray  # each one's place in the file
    ends: np.ndarray

    def apply(self, rows: Iterable[Row]) -> Iterator[Row]:
        """A row that the table lacks keeps its captions, unless the table has splits: then its split is unknown."""
        for batch in batched(rows, 64):
            names = [_names(row, self.table.root) for row in batch]
            found = self._find({name for of_row in names for name in of_row})
            for row, of_row in zip(batch, names, strict=True):
                name = next((name for name in of_row if name in found), None)
                entries = found[name] if name else []
                if captions := tuple(caption for texts, _ in entries for caption in texts):
                    fault = None if row.fault == AMBIGUOUS else row.fault
                    row = replace(row, captions=captions, matched=name, fault=fault)
                if entries and self.table.columns.all_fields:
                    row = replace(row, fields=(row.fields or {}) | entries[0][1])
                splits = {split_in(fields) or OUTSIDE for _, fields in entries} or {OUTSIDE}
                left_out = self.table.taken and not splits <= set(self.table.taken)
                yield replace(row, fault=OTHER_SPLIT) if left_out else row

    def _find(self, names: set[str]) -> dict[str, list[Any]]:
        wanted = np.array([short_hash(name) for name in names], np.uint64)
        spans = zip(*(np.searchsorted(self.hashes, wanted, side) for side in ("left", "right")), strict=True)
        entries = [entry for first, last in spans for entry in self.entries[first:last].tolist()]
        places = [(int(self.ends[entry]), int(self.ends[entry + 1])) for entry in entries]
        if isinstance(self.store, bytes):
            records = [self.store[start:end] for start, end in places]
        else:
            records = read_ranges([(self.store, start, end) for start, end in places]) if places else []
        found: dict[str, list[Any]] = defaultdict(list)
        for name, *entry in map(json.loads, records):
            found[name].append(entry)
        return found


def _names(row: Row, root: str) -> list[str]:
    """What a table may call the row, the surest first: its URL, its key, and longer or shorter paths."""
    names = [row.url.strip()] if row.url else []
    if row.key:
        inner, outer = normal(row.key).split("/"), root.split("/")
        paths = [outer[start:] + inner for start in range(len(outer), -1, -1)]
        names += [_normal("/".join(path)) for path in paths + [inner[start:] for start in range(1, len(inner))]]
    return names


def _normal(name: str) -> str:
    """A key may come with its suffix or without, and a spreadsheet drops the zeros before a number."""
    if streams.is_web(name := name.strip()):
        return name
    name = normal(re.sub(r"(\.\w+)#\d+$", r"\1", name))
    name = stem(name) if "." in name and is_image(name) else name
    return name.lstrip("0") or "0" if name.isdecimal() else name
