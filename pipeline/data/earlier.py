"""Recognises the source of shards that release 0.1.0 wrote, which read some sources differently."""

import io
from itertools import islice

import numpy as np
from PIL import Image

from .. import storage
from .images import for_shard
from .options import Options
from .recaption import SideTable
from .receipts import receipt_path
from .shards import FORMAT, Shards
from .sources.rows import Files, Rejected, Row, Source

READER = 2  # in `index/plan.json`: the version of the rules by which a source is read. That release wrote none
SAMPLES, ROWS = 8, 20_000  # that are looked for, and in how many rows of a source that must be streamed


def is_earlier(out: str) -> bool:
    path = f"{out}/index/plan.json"
    return storage.is_file(path) and "reader" not in storage.read_versioned(path, FORMAT)


def has_options(shards: Shards, options: Options, table: SideTable | None) -> bool:
    """Whether the shards were made with these options. A receipt's `part` is a digest, and then the options."""
    part = storage.read_json(receipt_path(shards.root, shards.manifest["shards"][0]["name"]))["part"]
    ending = f"{options.size}-{options.min_size}" + (f"-{table.content_digest()}" if table else "")
    split, named = shards.manifest["split"] or "", (options.split or "").lower()
    same_split = ("+" in split or not split) if named == "all" else split.startswith(named)
    return (
        part.partition("-")[2] == ending and same_split and options.choices().keys() <= {"captions", "caption_column"}
    )


def came_from(shards: Shards, source: Source) -> bool:
    """Whether the shards' first samples are images of this source, under the same names."""
    wanted = {sample.source: sample.jpg for sample in shards.read(range(min(SAMPLES, shards.samples))).values()}
    if source.layout == "folder":
        rows = (row for part in source.parts if isinstance(part, Files) for row in part.listed)
    else:
        rows = (row for row in islice(source.rows(), ROWS))
    for row in rows:
        name = (row.url or "") if source.downloads else row.source
        if source.layout == "parquet" and name not in wanted:  # that release did not add the file's name
            name = row.source.rpartition("/")[0]
        if name in wanted and (source.downloads or _looks_like(row, wanted[name], shards.image_size)):
            del wanted[name]
            if not wanted:
                return True
    return False


def _looks_like(row: Row, jpg: bytes, size: int) -> bool:
    try:
        now = for_shard(Row(row.source, ("any",), row.image, row.size), size, 1, unpad=False)
    except Rejected:
        return False
    a, b = (np.asarray(Image.open(io.BytesIO(data)).resize((16, 16)), float) for data in (now, jpg))
    return np.abs(a - b).mean() < 3
