"""COCO: `annotations/captions_SPLIT.json`, and the images in a folder `SPLIT`."""

import re
from collections import defaultdict

from ...errors import TigerError
from ...storage import streams
from . import json_tables, text
from .rows import Listing, Source, in_parts
from .wanted import Wanted


def find(listing: Listing, wanted: Wanted) -> Source | None:
    matches = (re.fullmatch(r"(?:.*/)?captions_([a-z]+\d{4})\.json", name) for name in listing.sizes)
    files = {match[1]: match[0] for match in matches if match}
    if not files:
        return None
    # The annotations come in one archive for all splits, of which users often fetch only one's images.
    folders = {folder.rpartition("/")[2]: folder for folder in sorted({n.rpartition("/")[0] for n in listing.sizes})}
    if not files.keys() & folders.keys():
        raise TigerError(
            f"{listing.root} has COCO's captions but no folder {' or '.join(files)}. Name the folder with both."
        )
    choice = wanted.splitter.choose(files.keys() & folders.keys(), listing.root, "folder")
    rows = []
    for split in choice.taken:
        path = listing.path(files[split])
        data, captions = streams.read(path), defaultdict(list)
        try:
            document = json_tables.parsed(text.decoded(data, path))
            for annotation in document["annotations"]:
                captions[annotation["image_id"]].append(annotation["caption"])
            rows += [listing.row(f"{folders[split]}/{i['file_name']}", captions[i["id"]]) for i in document["images"]]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise TigerError(f"{path} is not in COCO's caption format ({error!r}). Download it again.") from None
    return Source("coco", choice.label, in_parts(rows), left_out=choice.left_out)
