"""Tables as a source: lists of URLs, and Parquet files that hold the images themselves."""

import hashlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice

from ...errors import TigerError
from ...storage import streams
from . import parquet
from .columns import URL, Columns
from .delimited import Pair
from .rows import IMAGE_SUFFIXES, Listing, Row, Source, batched, real_captions, suffix
from .splits import Wanted, label
from .tables import TABLE_SUFFIXES, captions_in, read_pairs

PART_ROWS = 5000  # enough that waiting for a part's slowest host is a small share of its time


def find(listing: Listing, wanted: Wanted) -> Source | None:
    kinds = {name: suffix(name.removesuffix(".gz")) for name in listing.sizes}
    names = [name for name in kinds if kinds[name] in TABLE_SUFFIXES]
    if listing.named:
        names = names or [name for name in kinds if kinds[name] not in IMAGE_SUFFIXES]
    if not names:
        return None
    if rivals := [name for name in names if kinds[name] in TABLE_SUFFIXES and kinds[name] != kinds[names[0]]]:
        raise TigerError(f"{listing.root} holds tables of several kinds ({names[0]}, {rivals[0]}). Name the files.")
    chosen, names = wanted.choose_files(names, listing.root)
    columns = Columns(URL, "url", wanted.caption_column)

    def embedded(name: str) -> list[parquet.RowGroups] | None:
        if streams.head(listing.path(name), len(parquet.MAGIC)) != parquet.MAGIC:
            return None
        return parquet.embedded(listing.path(name), name, listing.sizes[name], columns)

    with ThreadPoolExecutor(16) as pool:
        files = dict(zip(names, pool.map(embedded, names), strict=True))
    if not (bare := [name for name, parts in files.items() if parts is None]):
        return Source("parquet", label(chosen), [part for parts in files.values() for part in parts or ()])
    if len(bare) < len(files):
        raise TigerError(f"{listing.path(bare[0])} holds no images, as the files beside it do. Leave it out.")
    return Source("urls", label(chosen), UrlList([listing.path(name) for name in names], columns), downloads=True)


@dataclass(frozen=True)
class Links:
    """A part whose images are still to be fetched. Rows are numbered from 1, through all of the list."""

    numbers: range | list[int]
    pairs: list[Pair]

    def count(self) -> int:
        return len(self.pairs)

    def digest(self) -> str:
        """Of the URLs and captions alone, however the file was saved."""
        text = "\0".join([f"{url}\0{captions}" for _, url, captions in self.pairs])
        return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def rows(self) -> Iterator[Row]:
        for number, (_, url, cell) in zip(self.numbers, self.pairs, strict=True):
            url, captions = url.strip() if isinstance(url, str) else "", captions_in(cell)
            fault = "malformed row" if captions is None else None
            yield Row(url, real_captions(captions or ()), None, url=url, number=number, fault=fault)


@dataclass(frozen=True)
class UrlList:
    """Is read again each time that its parts are wanted, so that it is never all in memory."""

    paths: list[str]
    columns: Columns

    def __iter__(self) -> Iterator[Links]:
        start = 1
        for batch in batched(self._pairs(), PART_ROWS):
            yield Links(range(start, start + len(batch)), batch)
            start += len(batch)

    def only(self, numbers: Iterable[int]) -> Iterator[Links]:
        """Some of the rows, by rising numbers, in parts of their own."""
        pairs, at = self._pairs(), 0
        for batch in batched(numbers, PART_ROWS):
            gaps = (number - before - 1 for before, number in zip([at, *batch], batch, strict=False))
            yield Links(batch, [next(islice(pairs, gap, None)) for gap in gaps])
            at = batch[-1]

    def _pairs(self) -> Iterator[Pair]:
        return chain.from_iterable(read_pairs(path, self.columns) for path in self.paths)
