"""Folders and zips of images, captioned by tables or by a text file each."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from ... import storage
from ...errors import TigerError
from ...storage import streams
from .catalog import is_metadata
from .contents import Contents
from .pairing import is_image, normal
from .rows import File, Listing, Row, Source, Tree, Zipped, in_parts, suffix, visible
from .tables import read_captions, table_kind
from .tars import is_tar
from .wanted import Wanted
from .zips import Zips

HOW = "Add a .txt for each, or a table with `file_name` and `text`; or give --captions or --caption_template."


def find(listing: Listing, wanted: Wanted) -> Source | None:
    if not any(is_image(name) or suffix(name) == "zip" for name in listing.sizes):
        return None
    archives = [name for name in listing.sizes if is_tar(name)]
    with Zips() as zips:
        zipped = {} if archives else _zipped(listing, zips)
        contents = Contents(_tree(listing, zipped, zips), wanted)
        rows = _rows(contents, listing, zipped)
    if not contents.pairs.images:
        return None
    captioned = next((row for row in rows if row.image and (row.captions or row.fault)), None)
    if not captioned and (archives or _has_columnar(listing, contents)):
        return None  # a stray preview among them
    if captioned and archives:
        raise TigerError(
            f"{listing.root} holds both tars ({archives[0]}) and captioned images ({captioned.source}). "
            "Name a folder that holds only one of the two."
        )
    if not any(row.captions or row.fault for row in rows) and wanted.needs_captions:
        with zips:
            causes = list(islice(contents.catalog.refusals(), 3))
        raise TigerError(" ".join([f"The images in {listing.root} have no captions.", *causes, HOW]))
    return _source(contents, rows, listing, wanted)


def from_tables(listing: Listing, tables: Sequence[str], wanted: Wanted) -> Source:
    """The images that the user's own tables list: below the tables' folder, or wherever a local path leads."""
    if streams.is_web(listing.root):
        raise TigerError(f"{listing.path(tables[0])} lists files, not URLs. Download it with its images.")
    sizes = storage.sizes(listing.root) | {name: listing.sizes[name] for name in tables}
    for table in tables if storage.is_local(listing.root) else ():
        for given, _, _ in read_captions(listing.path(table), wanted.file_columns):
            name = normal(posixpath.join(posixpath.dirname(table), given.strip()))
            if name.startswith(("/", "../")) and is_image(name) and os.path.isfile(listing.path(name)):
                sizes[name] = os.path.getsize(listing.path(name))
    listing = replace(listing, sizes=sizes)
    with Zips() as zips:
        zipped = _zipped(listing, zips)
        contents = Contents(_tree(listing, zipped, zips), wanted, tables)
        return _source(contents, _rows(contents, listing, zipped), listing, wanted)


def _source(contents: Contents, rows: list[Row], listing: Listing, wanted: Wanted) -> Source:
    splits = (row.split for row in rows if contents.has_say(row))
    choice = wanted.splitter.choose(splits, listing.root, "rows", contents.doubtful)
    parts = in_parts(row for row in rows if row.split in choice.taken or not contents.has_say(row))
    return Source("folder", choice.label, parts, left_out=choice.left_out)


def _has_columnar(listing: Listing, contents: Contents) -> bool:
    names = set(listing.sizes) - set(contents.catalog.tables)
    return any(table_kind(name) in ("parquet", "arrow") and not is_metadata(name) for name in names)


def _zipped(listing: Listing, zips: Zips) -> dict[str, tuple[Zipped, int]]:
    """The files inside zips, named `images.zip/a.jpg`, without those that are also there unpacked."""
    archives = [name for name in listing.sizes if suffix(name) == "zip"]
    unpacked = {(posixpath.basename(name), size) for name, size in listing.sizes.items()} if archives else set()
    found = {}
    for archive in archives:
        sizes = zips.sizes(path := listing.path(archive))
        for name in filter(visible(sizes), sizes):
            if (posixpath.basename(name), sizes[name]) not in unpacked:
                found[f"{archive}/{name}"] = (Zipped(path, name), sizes[name])
    return found


def _tree(listing: Listing, zipped: dict[str, tuple[Zipped, int]], zips: Zips) -> Tree:
    def read(file: File) -> bytes:
        if file.name in zipped:
            return zips.read(*zipped[file.name][0])
        return streams.read(listing.path(file.name)) if file.size else b""

    files = [File(*item) for item in listing.sizes.items()] + [File(name, size) for name, (_, size) in zipped.items()]
    return Tree(files, read, listing.path, zipped.__contains__, streams.is_remote(listing.root) and not zipped)


def _rows(contents: Contents, listing: Listing, zipped: dict[str, tuple[Zipped, int]]) -> list[Row]:
    def image(name: str) -> Zipped | str:
        return zipped[name][0] if name in zipped else listing.path(name)

    return [replace(row, image=image(file.name), size=file.size) if file else row for file, row in contents.rows()]
