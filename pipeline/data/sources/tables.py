"""Reads tables of file names and captions, as JSON Lines or as spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ... import storage
from ...errors import TigerError
from .rows import suffix

FILE_COLUMNS = ("filename", "file", "image")
CAPTION_COLUMNS = ("text", "caption", "captions", "prompt")
HEADER_LINES = 20  # how far below a title the header may be
# Most TSV files have no quoting, and to a CSV reader a caption that opens with a quote swallows the rows below it.
# So quotes count only around a whole cell, and never around both a tab and a line break.
TSV_CELL = re.compile(
    r"""(?:"(?P<quoted>(?:[^"\t]|"")*+|(?:[^"\r\n]|"")*+)"|(?P<bare>[^\t\r\n]*))(?P<end>\t|\r\n?|\n|\Z)"""
)

Record = tuple[int, dict[str, Any]]  # a line's number, and its cells by column


def read_captions(path: str) -> Iterator[tuple[str, list[str]]]:
    text = storage.read_text(path)
    for line, record in _json_lines(text, path) if suffix(path) == "jsonl" else _delimited(text, path):
        name = _cell(record, FILE_COLUMNS, "file_name", f"{path}, line {line},")
        captions = _cell(record, CAPTION_COLUMNS, "text", f"{path}, line {line},")
        captions = captions if isinstance(captions, list) else [] if captions is None else [captions]
        if not all(isinstance(cell, str) for cell in [name, *captions]) or not name.strip():
            raise TigerError(f"{path}, line {line}, should hold a file's name, and text or a list of texts.")
        yield name, captions


def _plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def _among(columns: Iterable[str], known: tuple[str, ...]) -> list[str]:
    return [column for column in columns if _plain(column) in known]


def _cell(record: dict[str, Any], known: tuple[str, ...], usual: str, where: str) -> Any:
    columns = _among(record, known[:1]) or _among(record, known)
    if len(columns) != 1:
        raise TigerError(f"{where} has the columns {', '.join(record)}. Name exactly one of them `{usual}`.")
    return record[columns[0]]


def _json_lines(text: str, path: str) -> Iterator[Record]:
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError:
            record = None
        if not isinstance(record, dict):
            raise TigerError(f"{path}, line {number}, is not one whole JSON object. Write one object a line.")
        yield number, record


def _delimited(text: str, path: str) -> Iterator[Record]:
    lines = io.StringIO(text, newline="").readlines()
    top, separator, header = _header(lines, path)
    number = top + 1
    try:
        for end, cells in _split(lines[top + 1 :], separator):
            start, number = number + 1, top + 1 + end
            if not any(cell.strip() for cell in cells) or cells == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise TigerError(f"{path}, line {start}, has more cells than the header. Quote the caption.")
            yield start, dict(zip(header, cells + [""] * len(header), strict=False))
    except csv.Error as error:
        raise TigerError(
            f"{path}, line {number + 1}, has a stray quote ({error}). Double the quotes in a caption."
        ) from None


def _split(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's last line and its cells."""
    if separator == "\t":
        cells, number = [], 1
        for cell in TSV_CELL.finditer("".join(lines)):
            cells.append(cell["bare"] if cell["quoted"] is None else cell["quoted"].replace('""', '"'))
            number += cells[-1].count("\n")
            if cell["end"] != "\t":
                yield number, cells
                cells, number = [], number + 1
    else:
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
        for cells in reader:
            yield reader.line_num, cells


def _header(lines: list[str], path: str) -> tuple[int, str, list[str]]:
    for top, line in enumerate(lines[:HEADER_LINES]):
        for separator in ",;\t|":
            cells = line.rstrip("\r\n").split(separator)
            if _among(cells, FILE_COLUMNS) and _among(cells, CAPTION_COLUMNS):
                header = next(_split([line], separator))[1]
                while not header[-1].strip():
                    header.pop()
                if len(set(known := _among(header, FILE_COLUMNS + CAPTION_COLUMNS))) < len(known):
                    raise TigerError(f"{path} has two columns of the same name. Rename one.")
                return top, separator, header
    raise TigerError(f"{path} has no header with the columns `file_name` and `text`. Add one.")
