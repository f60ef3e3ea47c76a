"""Turns the files of a folder, a tar or a zip into rows. All three are read by the same rules."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from . import sidecars
from .catalog import Catalog, Entry
from .pairing import pair, stem
from .rows import AMBIGUOUS, UNREAD_SUFFIXES, File, Row, Tree, original_size, real_captions, suffix
from .sidecars import Described
from .splits import OUTSIDE, split_in, splits_by_name
from .wanted import Wanted

NO_ENTRY = Entry()


class Contents:
    def __init__(self, tree: Tree, wanted: Wanted, named_tables: Sequence[str] = ()) -> None:
        """With `named_tables`, the images that those do not list are not rows."""
        self.tree, self.wanted, self.only_listed = tree, wanted, bool(named_tables)
        self.pairs = pair([file.name for file in tree.files])
        images = [tree.files[i].name for i in self.pairs.images]
        self.splits, self.doubtful = splits_by_name(images, images=True)
        self.catalog = Catalog(tree, self.pairs, self.splits, wanted, named_tables)
        entries = self.catalog.entries
        self.missing = sorted(entries.keys() - set(images)) if entries else []
        tables = set(self.catalog.tables)
        self.orphans = [i for i in self.pairs.orphans if tree.files[i].name not in tables and not named_tables]
        self.splits |= splits_by_name(self.missing, images=True)[0]
        if any(entry.split for entry in entries.values()):
            self.doubtful = self.catalog.doubtful

    def rows(self) -> Iterator[tuple[File | None, Row]]:
        """Each image's file, or None if it is missing, and its row without the image."""
        files, entries = self.tree.files, self.catalog.entries
        images = [i for i in self.pairs.images if not self.only_listed or files[i].name in entries]
        for i, described in zip(images, self._described([self.pairs.sidecars.get(i, []) for i in images]), strict=True):
            if i in self.pairs.distant and not any(map(str.isalpha, "".join(described.captions))):
                described = described._replace(captions=())  # a detector's boxes, in `labels/`
            elif i in self.pairs.ambiguous:
                described = Described(fault=AMBIGUOUS)
            yield files[i], self._row(files[i].name, described)
        yield from ((None, self._row(name, Described())) for name in self.missing)
        lost: dict[str, list[int]] = {}
        for i in self.orphans:
            lost.setdefault(stem(files[i].name), []).append(i)
        folders = {name.rpartition("/")[0]: split for name, split in self.splits.items()} if lost else {}
        usual = min(self.splits.values(), key=lambda split: not split.startswith("train"), default=OUTSIDE)
        for name, described in zip(lost, self._described(list(lost.values())), strict=True):
            if described.captions:
                yield None, self._row(name, described, folders.get(name.rpartition("/")[0], usual))

    def has_say(self, row: Row) -> bool:
        """Whether the row's split counts. A stray image without a caption is rejected, and raises no question."""
        return row.split != OUTSIDE or bool(row.captions) or not self.wanted.needs_captions

    def _row(self, name: str, own: Described, split: str = OUTSIDE) -> Row:
        entry = self.catalog.entries.get(name, NO_ENTRY)
        fields, captions = own.fields | entry.fields, real_captions(entry.captions)
        return Row(
            name,
            captions or own.captions,
            None,
            key=name,
            url=own.url,
            fault="unsupported format" if suffix(name) in UNREAD_SUFFIXES else entry.fault if captions else own.fault,
            split=entry.split or split_in(own.fields) or self.splits.get(name, split),
            fields=fields if self.wanted.all_fields else None,
            original=original_size(fields),
        )

    def _described(self, groups: list[list[int]]) -> Iterator[Described]:
        def describe(group: list[int]) -> Described:
            files = [self.tree.files[i] for i in group]
            read = [(f.name, None if f.size > sidecars.MAX_BYTES else self.tree.read(f)) for f in files]
            return sidecars.describe(read, self.wanted) if read else Described()

        if not self.tree.remote:
            yield from map(describe, groups)
            return
        with ThreadPoolExecutor(32) as pool:
            for batch in batched(groups, 1024):
                yield from pool.map(describe, batch)
