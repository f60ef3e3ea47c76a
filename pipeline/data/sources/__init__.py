"""Finds out what a path holds, and lists its rows."""

from dataclasses import replace

from ...errors import TigerError
from . import coco, cub, flowers, folders, lists, tars
from .locate import locate
from .rows import Listing, Source
from .splits import Splitter
from .wanted import Wanted

LAYOUTS = (
    "a folder, zip or tars of images with their captions, a table of URLs or of paths, Parquet or Arrow files, "
    "COCO (annotations/captions_*.json), CUB (with its filenames.pickle) or Oxford's flowers"
)


def open_source(
    path: str, split: str | None = None, held_out: bool = False, flag: str = "--split", needs_captions: bool = True
) -> Source:
    """With several splits and none named, takes the training one, or the test one if `held_out`."""
    source = read_listing(locate(path), Wanted(Splitter(split, held_out, flag), needs_captions=needs_captions))
    if held_out and source.downloads:
        raise TigerError(f"{source.root} holds a list of URLs. Fetch them with `tiger shard`, and name its output.")
    return source


def read_listing(listing: Listing, wanted: Wanted) -> Source:
    for layout in (coco, cub, flowers, folders, tars, lists):
        if source := layout.find(listing, wanted):
            if wanted.caption_column and layout in (coco, cub, flowers):
                raise TigerError(
                    f"{listing.root} is {source.layout}, which has no columns. Leave --caption_column out."
                )
            return replace(source, root=listing.root)
    raise TigerError(f"{listing.root} holds no images. Name {LAYOUTS}.")
