"""Parquet files, and those with the images in them as Hugging Face writes them."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...errors import TigerError
from ...storage import streams
from .columns import KEY, URL, Columns, among
from .rows import PART_ROWS, Row, real_captions

MAGIC = b"PAR1"
IMAGE = (("image",), ("jpg", "png", "webp", "img", "picture"))


@contextmanager
def opened(path: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    with streams.reading(path, 2**16) as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=streams.BUFFER, pre_buffer=False)
        except (pyarrow.ArrowInvalid, pyarrow.ArrowIOError) as error:
            raise streams.cut_short(path, error) from None


def embedded(path: str, name: str, size: int, columns: Columns) -> "list[RowGroups] | None":
    """The file in parts, or None if it holds no images."""
    with opened(path) as file:
        header = file.schema_arrow.names
        holders = [field.name for field in file.schema_arrow if _holds_bytes(field.type)]
        if not holders:
            return None
        if len(images := among(holders, IMAGE) or holders) > 1:
            raise TigerError(f"{path} has images in the columns {', '.join(images)}. Name one of them `image`.")
        others = [column for column in header if column not in holders]
        key, url = (next(iter(among(others, known)), None) for known in (KEY, URL))
        chosen = (images[0], columns.caption_in(others, path), key, url)
        parts, first, start, rows = [], 0, 0, 0
        for group in range(file.num_row_groups):
            rows += file.metadata.row_group(group).num_rows
            if rows >= PART_ROWS or group + 1 == file.num_row_groups:
                parts.append(RowGroups(path, name, size, chosen, range(first, group + 1), start, rows))
                first, start, rows = group + 1, start + rows, 0
        return parts


def _holds_bytes(kind: Any) -> bool:
    return str(kind).endswith("binary") or "bytes: binary" in str(kind).replace("large_", "").partition("struct<")[2]


@dataclass(frozen=True)
class RowGroups:
    path: str
    name: str
    size: int
    columns: tuple[str, str, str | None, str | None]  # the image, its captions, its key and its URL
    groups: range
    start: int
    length: int

    def count(self) -> int:
        return self.length

    def digest(self) -> str:
        facts = f"{self.name}\0{self.size}\0{self.columns}\0{self.groups}\0"
        return hashlib.sha256(facts.encode() + streams.head(self.path, 2**16)).hexdigest()

    def rows(self) -> Iterator[Row]:
        with opened(self.path) as file:
            batches = file.iter_batches(32, self.groups, list(filter(None, self.columns)), use_threads=False)
            for number, record in enumerate((r for batch in batches for r in batch.to_pylist()), self.start + 1):
                image, cell, key, url = map(record.get, self.columns)
                if isinstance(image, dict):
                    image, key = image["bytes"], image.get("path") if key is None else key
                texts = cell if isinstance(cell, list) else [cell]
                captions = real_captions(text for text in texts if isinstance(text, str))
                key = None if key is None else str(key)
                yield Row(f"{self.name}/{number}", captions, image, len(image or b""), key=key, url=url)
