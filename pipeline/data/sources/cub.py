"""CUB as AttnGAN, DF-GAN and GALIP lay it out: `SPLIT/filenames.pickle`, `text/` and `CUB_200_2011/`."""

import io
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from ... import storage
from ...errors import TigerError
from . import text
from .rows import Box, Listing, Source, in_parts
from .wanted import Wanted

BOXES = "CUB_200_2011/bounding_boxes.txt"


def find(listing: Listing, wanted: Wanted) -> Source | None:
    top = next((name.removesuffix(BOXES) for name in listing.sizes if name.endswith(BOXES)), None)
    if top is None:
        return None
    matches = (re.fullmatch(rf"{re.escape(top)}(\w+)/filenames\.pickle", name) for name in listing.sizes)
    pickles = {match[1].lower(): match[0] for match in matches if match}
    if not pickles:
        raise TigerError(f"{listing.path(top)} has CUB but no train/filenames.pickle. Unpack AttnGAN's `birds` there.")
    choice = wanted.splitter.choose(list(pickles), listing.root, "list")
    boxes = _boxes(listing.path(f"{top}CUB_200_2011"))
    names = [str(name) for split in choice.taken for name in read_plain_pickle(listing.path(pickles[split]))]
    if unboxed := [name for name in names if f"{name}.jpg" not in boxes]:
        raise TigerError(f"{listing.path(top + BOXES)} has no box for {unboxed[0]}. Download CUB again.")
    texts = _lines_of(listing, [f"{top}text/{name}.txt" for name in names])
    rows = (
        listing.row(f"{top}CUB_200_2011/images/{name}.jpg", captions, boxes[f"{name}.jpg"])
        for name, captions in zip(names, texts, strict=True)
    )
    return Source("cub", choice.label, in_parts(rows), left_out=choice.left_out)


def _lines_of(listing: Listing, names: list[str]) -> list[list[str]]:
    """Each text file's lines; none for a file that is missing."""

    def lines(name: str) -> list[str]:
        return text.decoded(storage.read(listing.path(name)), name).splitlines() if listing.sizes.get(name) else []

    with ThreadPoolExecutor(1 if storage.is_local(listing.root) else 32) as pool:
        return list(pool.map(lines, names))


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would call {module}.{name}")


def read_plain_pickle(path: str) -> list[Any]:
    try:
        return list(_DataOnly(io.BytesIO(storage.read(path)), encoding="latin1").load())
    except (pickle.UnpicklingError, EOFError, TypeError, ValueError, LookupError) as error:
        raise TigerError(f"{path} is not a pickle of a plain list: {error}. Download it again.") from None


def _boxes(folder: str) -> dict[str, Box]:
    """The square that the papers train and score on: around the bird, 1.5 times its box's longer side."""
    tables = [storage.read_text(f"{folder}/{name}.txt").splitlines() for name in ("images", "bounding_boxes")]
    images, measures = ({cells[0]: cells[1:] for line in table if (cells := line.split())} for table in tables)
    boxes = {}
    try:
        for number, cells in measures.items():
            left, top, width, height = (int(float(cell)) for cell in cells)
            x, y, reach = left + width // 2, top + height // 2, int(0.75 * max(width, height))
            boxes[images[number][0]] = (x - reach, y - reach, x + reach, y + reach)
    except (KeyError, IndexError, ValueError):
        raise TigerError(
            f"Row {number} of {folder}/bounding_boxes.txt is not a known image's box. Download CUB again."
        ) from None
    return boxes
