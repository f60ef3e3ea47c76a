"""Finds out what a path holds, and lists its rows."""

from ...errors import TigerError
from . import coco, cub, folders, lists, tars
from .locate import locate
from .rows import Source
from .splits import Wanted

LAYOUTS = (
    "webdataset tars, a list of URLs, Parquet files, COCO (annotations/captions_*.json), CUB (with its "
    "filenames.pickle), or a folder of images with metadata.jsonl, metadata.csv or a .txt each"
)


def open_source(
    path: str,
    split: str | None = None,
    held_out: bool = False,
    flag: str = "--split",
    caption_column: str | None = None,
    needs_captions: bool = True,
) -> Source:
    """With several splits and none named, takes the training one, or the test one if `held_out`."""
    listing, wanted = locate(path), Wanted(split, held_out, flag, caption_column, needs_captions)
    for layout in (coco, cub, folders, tars, lists):
        if source := layout.find(listing, wanted):
            if caption_column and layout not in (folders, lists):
                raise TigerError(f"{path} is {source.layout}, which has no columns. Leave --caption_column out.")
            if held_out and source.downloads:
                raise TigerError(f"{path} is a list of URLs. Fetch them with `tiger shard`, and name its output.")
            return source
    raise TigerError(f"{path} holds no images. Name {LAYOUTS}.")
