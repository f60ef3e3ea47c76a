"""The one reader of tables of captions: delimited text, JSON Lines or Parquet, told apart by their content."""

import io
import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

from ... import storage
from ...errors import TigerError
from ...storage import streams
from . import delimited, parquet
from .columns import Columns
from .delimited import OVERFULL, Pair
from .rows import suffix

TABLE_SUFFIXES = ("tsv", "csv", "jsonl", "parquet")
MAX_LINE = 2**20  # characters
JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')


def read_pairs(path: str, columns: Columns) -> Iterator[Pair]:
    """The cells as they are, in constant memory."""
    with streams.unpacked(path, 2**12) as file:
        start = file.read(2**12)
    if start.startswith(parquet.MAGIC):
        return _parquet(path, columns)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TigerError(f"{path} is a zip archive or a workbook. Unpack it, or save it as CSV in UTF-8.")
    if JSON_START.match(start) or suffix(path) == "jsonl":
        return _json_lines(path, columns)
    return delimited.pairs(_lines(path), path, columns)


def read_captions(path: str, columns: Columns) -> Iterator[tuple[str, list[str]]]:
    """A row that is not a name with its captions is an error."""
    for line, name, cell in read_pairs(path, columns):
        if cell == OVERFULL:
            raise TigerError(f"{path}, line {line}, has more cells than the header. Quote the caption.")
        name, captions = str(name) if type(name) is int else name, captions_in(cell)
        if captions is None or not isinstance(name, str) or not name.strip():
            raise TigerError(f"{path}, line {line}, should hold a {columns.usual}, and text or a list of texts.")
        yield name, captions


def captions_in(cell: Any) -> list[str] | None:
    """None if the cell holds something else than text."""
    captions = cell if isinstance(cell, list) else [] if cell is None else [cell]
    return captions if all(isinstance(caption, str) for caption in captions) else None


def _lines(path: str) -> Iterator[str]:
    with streams.unpacked(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", newline="")
        try:
            while line := text.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise TigerError(f"{path} has a line of over {MAX_LINE:,} characters. Write one row a line.")
                yield line
        except UnicodeDecodeError as error:
            raise storage.not_utf8(path, error) from None


def _json_lines(path: str, columns: Columns) -> Iterator[Pair]:
    keys, name, caption, decode = None, "", "", json.JSONDecoder().raw_decode
    for number, line in enumerate(_lines(path), start=1):
        if not (line := line.strip()):
            continue
        try:
            record, end = decode(line)
        except json.JSONDecodeError:
            record, end = None, 0
        if not isinstance(record, dict) or end != len(line):
            raise TigerError(f"{path}, line {number}, is not one whole JSON object. Write one object a line.")
        if record.keys() != keys:
            if keys and record.keys() < keys and name in record:  # a caption that is null is often left out
                yield number, record[name], record.get(caption)
                continue
            keys, (name, caption) = record.keys(), columns.pick(list(record), f"{path}, line {number},")
        yield number, record[name], record[caption]


def _parquet(path: str, columns: Columns) -> Iterator[Pair]:
    with parquet.opened(path) as file:
        numbers, picked = count(1), columns.pick(file.schema_arrow.names, path)
        for batch in file.iter_batches(2**13, columns=list(set(picked)), use_threads=False):
            names, captions = (batch[column].to_pylist() for column in picked)
            yield from zip((next(numbers) for _ in names), names, captions, strict=True)
