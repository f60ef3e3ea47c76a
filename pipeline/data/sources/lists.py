"""Tables as a source: lists of URLs or of paths, and Parquet or Arrow files that hold the images themselves."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import batched, islice

from ...errors import TigerError
from ...storage.secrets import redacted
from . import folders, parquet
from .columns import Columns, Record, captions_in
from .pairing import is_image
from .rows import Listing, Row, Source, real_captions
from .splits import OUTSIDE, split_in, splits_by_name
from .tables import read_records, table_kind
from .wanted import Wanted

PART_ROWS = 5000  # enough that waiting for a part's slowest host is a small share of its time
FIRST_ROWS = 100  # from which a table's kind is judged


def find(listing: Listing, wanted: Wanted) -> Source | None:
    if not (names := _tables(listing)):
        return None
    splits, _ = splits_by_name(names, images=False)
    # A split column may overrule the names. One file of each split tells whether there is one.
    firsts = {split: name for name, split in reversed(splits.items())}.values()
    by_column = any(_has_splits(listing, name, wanted) for name in firsts)
    left_out = listing.loose_images()
    if not by_column:
        files, names = wanted.splitter.choose_files(names, listing.root)
        left_out |= files.left_out
    columns = wanted.list_columns

    def embedded(name: str) -> parquet.Embedded | None:
        return parquet.embedded(listing.path(name), name, listing.sizes[name], columns)

    with ThreadPoolExecutor(16) as pool:
        found = dict(zip(names, pool.map(embedded, names), strict=True))
    if holders := [file for file in found.values() if file]:
        if bare := [name for name, file in found.items() if not file]:
            raise TigerError(f"{listing.path(bare[0])} holds no images, as the files beside it do. Leave it out.")
        rows = [file.splits(splits[file.name]) for file in holders]
        choice = wanted.splitter.choose((s for of_file in rows for s in of_file), listing.root, "rows")
        masks = ([split in choice.taken for split in of_file] for of_file in rows)
        parts = [part for file, mask in zip(holders, masks, strict=True) for part in file.parts(mask)]
        return Source("parquet", choice.label, parts, left_out=left_out | choice.left_out)
    if _lists_paths(listing.path(names[0]), wanted):
        source = folders.from_tables(listing, names, wanted)
        return replace(source, left_out=left_out | source.left_out)
    urls = UrlList({listing.path(name): splits[name] for name in names}, columns)
    counts = Counter(split for split, _ in urls.with_splits()) if by_column else Counter(urls.paths.values())
    choice = wanted.splitter.choose(counts, listing.root, "rows")
    urls = replace(urls, taken=choice.taken if by_column else None)
    return Source("urls", choice.label, urls, downloads=True, left_out=left_out | choice.left_out)


def _tables(listing: Listing) -> list[str]:
    """In a folder, JSON files and the `cache-` files of `datasets` count only if there is no other table."""
    kinds = {name: kind for name in listing.sizes if (kind := table_kind(name))}
    main = [name for name, kind in kinds.items() if kind != "json" and "/cache-" not in f"/{name}"]
    names = list(kinds) if listing.named else main or list(kinds)
    if rivals := [name for name in names if kinds[name] != kinds[names[0]]]:
        raise TigerError(f"{listing.root} holds tables of several kinds ({names[0]}, {rivals[0]}). Name the files.")
    return names or [name for name in listing.sizes if listing.named and not is_image(name)]


def _has_splits(listing: Listing, name: str, wanted: Wanted) -> bool:
    path, columns = listing.path(name), replace(wanted.list_columns, needs_captions=False)
    if file := parquet.embedded(path, name, 0, columns):
        return bool(set(file.splits(OUTSIDE)) - {OUTSIDE})
    return any(split_in(fields) for *_, fields in islice(read_records(path, columns), FIRST_ROWS))


def _lists_paths(path: str, wanted: Wanted) -> bool:
    names = [name for _, name, *_ in islice(read_records(path, wanted.list_columns), FIRST_ROWS)]
    names = [name.strip() for name in names if isinstance(name, str)]
    return not any("://" in name for name in names) and (bool(wanted.file_column) or any(map(is_image, names)))


@dataclass(frozen=True)
class Links:
    """A part whose images are still to be fetched. Rows are numbered from 1, through all of the list."""

    numbers: Sequence[int]
    records: Sequence[Record]
    all_fields: bool

    def count(self) -> int:
        return len(self.records)

    def files(self) -> list[str]:
        return []

    def digest(self) -> str:
        """Covers the cells alone, so it is the same however the file was saved."""
        text = "\0".join([f"{url}\0{cell}{fields if self.all_fields else ''}" for _, url, cell, fields in self.records])
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def rows(self) -> Iterator[Row]:
        for number, (_, url, cell, fields) in zip(self.numbers, self.records, strict=True):
            url, captions = url.strip() if isinstance(url, str) else "", captions_in(cell)
            fault = "malformed row" if captions is None else None
            source, texts = redacted(url, whole=True), real_captions(captions or ())
            yield Row(source, texts, None, url=url, number=number, fault=fault, fields=fields)


@dataclass(frozen=True)
class UrlList:
    """A list of URLs. It is read again each time that its parts are wanted, so it is never all in memory."""

    paths: dict[str, str]  # each with the split that its name gives
    columns: Columns
    taken: tuple[str, ...] | None = None  # the chosen splits, if a column has them

    def __iter__(self) -> Iterator[Links]:
        start = 1
        for batch in batched(self._records(), PART_ROWS):
            yield Links(range(start, start + len(batch)), batch, self.columns.all_fields)
            start += len(batch)

    def only(self, numbers: Iterable[int]) -> Iterator[Links]:
        """Some of the rows, by rising numbers, in parts of their own."""
        records, at = self._records(), 0
        for batch in batched(numbers, PART_ROWS):
            gaps = (number - before - 1 for before, number in zip([at, *batch], batch, strict=False))
            yield Links(batch, [next(islice(records, gap, None)) for gap in gaps], self.columns.all_fields)
            at = batch[-1]

    def with_splits(self) -> Iterator[tuple[str, Record]]:
        for path, of_file in self.paths.items():
            yield from ((split_in(r[3], of_file) or OUTSIDE, r) for r in read_records(path, self.columns))

    def _records(self) -> Iterator[Record]:
        if self.taken is None:
            return (record for path in self.paths for record in read_records(path, self.columns))
        return (record for split, record in self.with_splits() if split in self.taken)
