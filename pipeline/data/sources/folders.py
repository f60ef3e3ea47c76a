"""Folders of images, captioned by Hugging Face's metadata files or by a `.txt` beside each."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ... import storage
from ...errors import TigerError
from ...storage import streams
from .columns import FILE, Columns
from .rows import IMAGE_SUFFIXES, Listing, Source, in_parts, suffix
from .splits import Wanted, label, split_in
from .tables import read_captions
from .tars import is_tar

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "metadata.parquet")


def find(listing: Listing, wanted: Wanted) -> Source | None:
    images = [name for name in listing.sizes if suffix(name) in IMAGE_SUFFIXES]
    if not images or streams.is_web(listing.root):
        return None
    tables = [name for name in listing.sizes if posixpath.basename(name).lower() in METADATA]
    tables = [name for name in tables if suffix(name) != "parquet"] or tables  # beside text, it is a copy
    texts = {_stem(name): name for name in listing.sizes if suffix(name) == "txt"}
    captioned = bool(tables) or any(_stem(name) in texts for name in images)
    archives = [name for name in listing.sizes if is_tar(name)]
    if not captioned and (archives or any(suffix(name) == "parquet" for name in listing.sizes)):
        return None  # a stray preview among them
    if archives:
        raise TigerError(
            f"{listing.root} holds both tars ({archives[0]}) and captioned images ({images[0]}). "
            "Name a folder that holds only one of the two."
        )
    if not captioned and wanted.needs_captions:
        raise TigerError(
            f"The images in {listing.root} have no captions. "
            "Put a .txt beside each, or a metadata.jsonl or metadata.csv with `file_name` and `text`."
        )
    captions = _from_tables(listing, tables, Columns(FILE, "file_name", wanted.caption_column))
    splits = {name: split_in(name.split("/")[:-1]) for name in [*images, *captions]}
    chosen = wanted.choose(splits.values(), listing.root)
    names = [name for name, split in splits.items() if split in chosen]
    beside = [name for name in names if name not in captions and _stem(name) in texts]
    captions.update(zip(beside, lines_of(listing, [texts[_stem(name)] for name in beside]), strict=True))
    return Source("folder", label(chosen), in_parts(listing.row(name, captions.get(name, ())) for name in names))


def lines_of(listing: Listing, names: Sequence[str]) -> list[list[str]]:
    """Each text file's lines; none for a file that is missing."""

    def lines(name: str) -> list[str]:
        return storage.read_text(listing.path(name)).splitlines() if name in listing.sizes else []

    if storage.is_local(listing.root):
        return list(map(lines, names))
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(lines, names))


def _stem(name: str) -> str:
    return name.rpartition(".")[0]


def _from_tables(listing: Listing, tables: list[str], columns: Columns) -> dict[str, list[str]]:
    """An image's captions from all the rows that name it. Windows users' names may differ in case and slashes."""
    by_lower_case = {name.lower(): name for name in listing.sizes}
    captions: dict[str, list[str]] = defaultdict(list)
    for table in tables:
        for file_name, texts in read_captions(listing.path(table), columns):
            name = posixpath.normpath(posixpath.join(posixpath.dirname(table), file_name.strip().replace("\\", "/")))
            captions[name if name in listing.sizes else by_lower_case.get(name.lower(), name)] += texts
    return dict(captions)
