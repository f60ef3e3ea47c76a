"""The one reader of tables: delimited text, JSON, Parquet or Arrow, told apart by their content."""

import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import count, islice
from typing import BinaryIO

from ...errors import TigerError
from ...storage import streams
from . import columnar, delimited, json_tables, text
from .columns import Columns, Fields, Record, captions_in, plain
from .delimited import OVERFULL
from .rows import suffix

TABLE_SUFFIXES = ("tsv", "csv", "jsonl", "ndjson", "parquet", "arrow", "json")
MAX_DOCUMENT = 2**30  # bytes of a JSON file that has to be parsed whole
JSON_START = re.compile(r'\s*(\{\s*"|\[\s*\{\s*")')
BOMS_AND_NULS = b"\xef\xbb\xbf\xff\xfe\0"


def table_kind(name: str) -> str | None:
    kind = suffix(name.removesuffix(".gz"))
    return kind if kind in TABLE_SUFFIXES else None


def read_records(path: str, columns: Columns, content: bytes | None = None) -> Iterator[Record]:
    """Streams a table's rows, with the cells as they are. A table from inside an archive is given as `content`."""
    with _opened(path, content) as file:
        start = file.read(2**12)
        file.seek(0)
        if start.startswith(columnar.MAGICS):
            yield from _columnar(file, path, columns)
        elif start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise TigerError(f"{path} is a zip archive or a workbook. Unpack it, or save it as CSV.")
        elif table_kind(path) in ("jsonl", "ndjson") and not _ascii(start).lstrip().startswith("["):
            yield from json_tables.records(json_tables.in_lines(text.lines(file, path), path), path, columns)
        elif table_kind(path) == "json" or JSON_START.match(_ascii(start)):
            yield from json_tables.records(_json(file, path, columns), path, columns)
        else:
            yield from delimited.records(text.lines(file, path), path, columns)


def read_captions(path: str, columns: Columns, content: bytes | None = None) -> Iterator[tuple[str, list[str], Fields]]:
    """Each row's image name, captions and other cells. A row that does not have that form is an error."""
    for line, name, cell, fields in read_records(path, columns, content):
        if cell == OVERFULL:
            raise TigerError(f"{path}, line {line}, has more cells than the header. Quote the caption.")
        name, captions = str(name) if type(name) is int else name, captions_in(cell)
        if captions is None or not isinstance(name, str) or not name.strip():
            raise TigerError(f"{path}, line {line}, should hold a {columns.usual}, and text or a list of texts.")
        yield name, captions, fields


def _opened(path: str, content: bytes | None) -> AbstractContextManager[BinaryIO]:
    return streams.unpacked(path, 2**16) if content is None else nullcontext(io.BytesIO(content))


def _ascii(start: bytes) -> str:
    """The punctuation that a file starts with, whatever its encoding."""
    return start.translate(None, BOMS_AND_NULS).decode("latin-1")


def _json(file: BinaryIO, path: str, columns: Columns) -> json_tables.Numbered:
    """Whatever its name, a file is JSON Lines if its first two lines are each an object."""
    first = list(islice(filter(str.strip, _ascii(file.read(2 * text.MAX_LINE)).split("\n")), 2))
    file.seek(0)
    if len(first) == 2 and first[0].startswith("{") and first[0].rstrip().endswith("}") and first[1].startswith("{"):
        return json_tables.in_lines(text.lines(file, path), path)
    data = bytearray()
    while chunk := file.read(streams.BUFFER):
        if len(data) > MAX_DOCUMENT:
            raise TigerError(f"{path} is over {MAX_DOCUMENT // 2**30} GiB of JSON. Save it as JSON Lines or Parquet.")
        data += chunk
    return json_tables.in_document(text.decoded(bytes(data), path), path, columns)


def _columnar(file: BinaryIO, path: str, columns: Columns) -> Iterator[Record]:
    with columnar.opened(file, path) as table:
        numbers, (name, caption) = count(1), columns.pick(table.schema.names, path)
        kept = columns.kept(table.schema.names)
        for batch in table.batches(list({name, caption or name, *kept}), 2**13):
            cells = batch.to_pydict()
            for i, named in enumerate(cells[name]):
                yield next(numbers), named, caption and cells[caption][i], {plain(key): cells[key][i] for key in kept}
