"""Finds out what a path holds, and lists its rows."""

import posixpath

from ... import storage
from ...errors import TigerError
from . import coco, cub, folders, tars
from .rows import Listing, Source, suffix
from .splits import Wanted

LAYOUTS = (
    "webdataset tars, COCO (annotations/captions_*.json), CUB (with its filenames.pickle), "
    "or pictures with metadata.jsonl, metadata.csv or a .txt each"
)


def open_source(path: str, split: str | None = None, held_out: bool = False, flag: str = "--split") -> Source:
    """With several splits and none named, takes the training one, or the test one if `held_out`."""
    path = storage.resolve(path)
    if storage.is_file(path):
        root, name = posixpath.split(path)
        if not tars.is_tar(name):
            raise TigerError(f"{path} is a .{suffix(name)} file. Name a tar, or a folder of {LAYOUTS}.")
        listing = Listing(root, {name: storage.size(path)})
    elif storage.exists(path):
        listing = Listing(path, storage.sizes(path))
    else:
        raise TigerError(f"There is no {path}. Check the path.")
    for layout in (coco, cub, folders, tars):
        if source := layout.find(listing, Wanted(split, held_out, flag)):
            return source
    raise TigerError(f"{path} holds no pictures. Name a folder of {LAYOUTS}.")
