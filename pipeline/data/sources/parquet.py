"""Parquet and Arrow files with the images in them, as Hugging Face stores datasets."""

import hashlib
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ...errors import TigerError
from ...storage import streams
from . import columnar
from .columns import KEY, URL, Columns, among, captions_in, plain
from .rows import PART_ROWS, Row, original_size, real_captions
from .splits import OUTSIDE, split_in

IMAGE = (("image",), ("jpg", "png", "webp", "img", "picture"))


@contextmanager
def _opened(path: str) -> Iterator[columnar.Parquet | columnar.Arrow]:
    with streams.reading(path, 2**16) as file, columnar.opened(file, path) as table:
        yield table


@dataclass(frozen=True)
class Embedded:
    """One file of images, before a split is chosen."""

    path: str
    name: str
    size: int
    columns: tuple[str, str | None, str | None, str | None]  # the image, its captions, its key and its URL
    kept: list[str]  # the columns that become fields
    all_fields: bool
    groups: list[int]  # each row group's length

    def splits(self, of_file: str) -> list[str]:
        """Each row's."""
        if not (columns := Columns((), "").kept(self.kept)):
            return [of_file] * sum(self.groups)
        with _opened(self.path) as table:
            records = (record for batch in table.batches(columns, 2**13) for record in batch.to_pylist())
            return [split_in({plain(k): v for k, v in record.items()}, of_file) or OUTSIDE for record in records]

    def parts(self, taken: list[bool]) -> "list[RowGroups]":
        parts, first, start, rows = [], 0, 0, 0
        for group, length in enumerate(self.groups):
            rows += length
            if rows >= PART_ROWS or group + 1 == len(self.groups):
                if any(mask := bytes(taken[start : start + rows])):
                    parts.append(RowGroups(self, range(first, group + 1), start, mask))
                first, start, rows = group + 1, start + rows, 0
        return parts


def embedded(path: str, name: str, size: int, columns: Columns) -> Embedded | None:
    """None if the file holds no images."""
    if not streams.head(path, 8).startswith(columnar.MAGICS):
        return None
    with _opened(path) as table:
        holders = [field.name for field in table.schema if _holds_bytes(field.type)]
        if not holders:
            return None
        if len(images := among(holders, columns.names[:1]) or among(holders, IMAGE) or holders) > 1:
            raise TigerError(f"{path} has images in the columns {', '.join(images)}. Give one as --file_column.")
        others = [column for column in table.schema.names if column not in holders]
        key, url = (next(iter(among(others, known)), None) for known in (KEY, URL))
        chosen = (images[0], columns.caption_in(others, path), key, url)
        return Embedded(path, name, size, chosen, columns.kept(others), columns.all_fields, table.group_sizes())


def _holds_bytes(kind: Any) -> bool:
    return str(kind).endswith("binary") or "bytes: binary" in str(kind).replace("large_", "").partition("struct<")[2]


@dataclass(frozen=True)
class RowGroups:
    file: Embedded
    groups: range
    start: int  # the number of rows before them
    taken: bytes  # for each row, whether it is in the chosen split

    def count(self) -> int:
        return sum(self.taken)

    def files(self) -> list[str]:
        return [self.file.path]

    def digest(self) -> str:
        facts = f"{self.file.name}\0{self.file.size}\0{self.file.columns}\0{self.groups}\0".encode()
        mask = b"" if all(self.taken) else self.taken
        return hashlib.sha256(facts + streams.head(self.file.path, 2**16) + mask).hexdigest()

    def rows(self) -> Iterator[Row]:
        file = self.file
        with _opened(file.path) as table:
            batches = table.batches(list({*filter(None, file.columns), *file.kept}), 32, self.groups)
            records = (record for batch in batches for record in batch.to_pylist())
            for number, (record, taken) in enumerate(zip(records, self.taken, strict=True), self.start + 1):
                if not taken:
                    continue
                image, cell, key, url = map(record.get, file.columns)
                source = f"{file.name}/{number}"
                if isinstance(image, dict):
                    source += f"/{posixpath.basename(image['path'])}" if image.get("path") else ""
                    image, key = image["bytes"], image.get("path") if key is None else key
                captions, fields = captions_in(cell), {plain(column): record[column] for column in file.kept}
                yield Row(
                    source,
                    real_captions(captions or ()),
                    image,
                    len(image or b""),
                    key=None if key is None else str(key),
                    url=url,
                    fault="malformed row" if captions is None else None,
                    fields=fields if file.all_fields else None,
                    original=original_size(fields),
                )
