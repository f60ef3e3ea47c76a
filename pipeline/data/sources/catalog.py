"""Finds the tables among a folder's or archive's files, and gives their rows to the images that they name."""

import posixpath
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

from ...errors import TigerError
from . import text
from .columns import Fields
from .pairing import Pairs, is_image, normal, stem
from .rows import AMBIGUOUS, Tree, suffix
from .splits import OUTSIDE, is_held_out, split_in, splits_by_name
from .tables import read_captions, table_kind
from .wanted import Wanted

MAX_TRIED = 200  # files that are tried as tables
FIRST_ROWS = 1000  # in which such a file must name an image
Line = tuple[str, list[str], Fields]


def is_metadata(name: str) -> bool:
    return bool(re.fullmatch(r"(.*/)?metadata\.(jsonl|csv|tsv|parquet)", name.lower()))


@dataclass
class Entry:
    """What the tables say about one image."""

    captions: list[str] = field(default_factory=list)
    fields: Fields = field(default_factory=dict)
    split: str | None = None
    fault: str | None = None
    table: str | None = None  # that gave its captions
    spelling: str | None = None  # of its path in a table that does not give the path exactly


class Finder:
    """Finds the image that a table means by a path, which may be from another system or lack folders or a suffix."""

    def __init__(self, images: Iterable[str]) -> None:
        self.exact = {normal(name): name for name in images}
        self.tails: dict[str, list[str]] = defaultdict(list)
        self.folders = {""}

    def find(self, given: str, folder: str) -> tuple[list[str], bool]:
        """The images that fit, and whether the path was exact. `folder` is the table's."""
        if name := self.exact.get(normal(posixpath.join(folder, given))):
            return [name], True
        if not self.tails:
            self._index()
        below = f"{folder}/" if folder and folder in self.folders else ""  # a table among images names only those
        parts = given.casefold().split("/")
        keys = [f"/{posixpath.join(folder, given).casefold()}", "/".join(parts)]
        keys += ["/" + "/".join(parts[start:]) for start in range(1, len(parts))]
        fits = ([name for name in self.tails.get(key, ()) if normal(name).startswith(below)] for key in keys)
        return next(filter(None, fits), []), False

    def _index(self) -> None:
        """Lists each image under every ending of its path. A whole path starts with a slash."""
        for path, name in self.exact.items():
            parts = path.casefold().split("/")
            self.folders.update(path.rsplit("/", up)[0] for up in range(1, len(parts)))
            for tail in ["/" + "/".join(parts), *("/".join(parts[start:]) for start in range(len(parts)))]:
                self.tails[tail].append(name)
                self.tails[stem(tail)].append(name)


class Catalog:
    """`entries` are by the image's name, or by the name in the table where there is no such image."""

    def __init__(self, tree: Tree, pairs: Pairs, splits: dict[str, str], wanted: Wanted, named: Sequence[str]) -> None:
        """`splits` are the images' by their paths. The `named` tables are the user's choice, and overrule those."""
        self.tree, self.wanted, self.splits = tree, wanted, {} if named else splits
        self.doubtful = False  # whether the tables' names are a doubtful sign of their splits
        self.entries: dict[str, Entry] = defaultdict(Entry)
        self.tables: list[str] = []
        metadata = [file.name for file in tree.files if is_metadata(file.name)]
        # Beside a text table, a Parquet file is a copy.
        certain = list(named) or [name for name in metadata if suffix(name) != "parquet"] or metadata
        self.others = others = [] if named else _candidates(tree, pairs)
        if not certain and not others:
            return
        self.files = {file.name: file for file in tree.files}
        self.finder = Finder(tree.files[i].name for i in pairs.images)
        of_tables, _ = splits_by_name([*certain, *others], images=False)
        for name in certain:
            self._add(name, self._lines(name), of_tables[name] if named else OUTSIDE, True)
        # The other tables caption images only if nothing else does. Their splits always count.
        captioned = any(entry.captions for entry in self.entries.values()) or wanted.side_table
        captioned = captioned or 2 * len(pairs.sidecars.keys() - pairs.distant) > len(pairs.images)
        for name in others:
            if lines := self._tried(name, of_tables[name]):
                self._add(name, lines, of_tables[name], not captioned)
        used = [name for name in self.tables if not is_metadata(name)]
        self.doubtful = len(used) > 1 and splits_by_name(used, images=False)[1]

    def _lines(self, name: str, needs_captions: bool = True) -> Iterator[Line]:
        columns, path = self.wanted.file_columns, self.tree.path(name)
        columns = columns if needs_captions else replace(columns, needs_captions=False)
        return read_captions(path, columns, self.tree.read(self.files[name]) if self.tree.packed(name) else None)

    def _tried(self, name: str, split: str) -> Iterable[Line] | None:
        """The file's rows, if it is a table of these images or a split's list of them."""
        first: list[Line] = []
        lines = self._lines(name, needs_captions=False)
        try:
            for line in islice(lines, FIRST_ROWS):
                first.append(line)
                if self._names_images(name, [line]):
                    return chain(first, lines)
        except TigerError:
            if split != OUTSIDE and suffix(name) == "txt" and not first:
                content = text.decoded(self.tree.read(self.files[name]), name)
                listed: list[Line] = [(re.sub(r"\s+\d+$", "", line), [], {}) for line in content.splitlines() if line]
                return listed if self._names_images(name, listed[:FIRST_ROWS]) else None
        return None

    def refusals(self) -> Iterator[str]:
        """Why each file that looks like a table gave no captions."""
        for name in filter(table_kind, self.others):
            try:
                deque(islice(self._lines(name), FIRST_ROWS), 0)
            except TigerError as error:
                yield str(error)

    def _names_images(self, table: str, lines: list[Line]) -> bool:
        return any(self.finder.find(_path(given), posixpath.dirname(table))[0] for given, _, _ in lines)

    def _add(self, table: str, lines: Iterable[Line], of_table: str, with_captions: bool) -> None:
        self.tables.append(table)
        folder = normal(table).rpartition("/")[0]
        for given, captions, fields in lines:
            found, exact = self.finder.find(given := _path(given), folder)
            if len(found) > 1 and of_table != OUTSIDE:  # `1.jpg` in test.csv is test/1.jpg
                found = [name for name in found if self.splits.get(name) == of_table] or found
            captions = captions if with_captions else []
            for name in found or ([normal(posixpath.join(folder, given))] if with_captions else []):
                entry = self.entries[name]
                if captions and entry.table not in (None, table) and not (of_table != OUTSIDE or is_metadata(table)):
                    raise TigerError(
                        f"{self.tree.path(entry.table or '')} and {table} both have captions for {name}. "
                        "Name the one to use with --captions."
                    )
                if captions and not exact:
                    if len(found) > 1 or entry.spelling not in (None, given.casefold()):
                        entry.fault = AMBIGUOUS
                    entry.spelling = given.casefold()
                entry.captions += captions
                entry.table, entry.fields = table if captions else entry.table, fields | entry.fields
                if not is_held_out(entry.split or ""):  # an image that is in both splits is held out
                    by_name = OUTSIDE if is_held_out(self.splits.get(name, OUTSIDE)) else of_table
                    entry.split = split_in(fields, by_name) or entry.split


def _candidates(tree: Tree, pairs: Pairs) -> list[str]:
    claimed = {i for found in pairs.sidecars.values() for i in found}
    names = [file.name for i, file in enumerate(tree.files) if i not in claimed and file.size]
    names = [name for name in names if (table_kind(name) or suffix(name) == "txt") and not is_metadata(name)]
    return sorted(names, key=lambda name: (suffix(name) in ("txt", "json"), name.count("/"), name))[:MAX_TRIED]


def _path(given: str) -> str:
    """Flickr8k numbers an image's captions as `a.jpg#0`."""
    name, mark, number = given.strip().rpartition("#")
    return normal(name if mark and number.isdecimal() and is_image(name) else given.strip())
