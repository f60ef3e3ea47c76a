"""Reads TSV and CSV as programs and spreadsheets save them, a line at a time."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from ...errors import TigerError
from ...storage.secrets import redacted
from .columns import CAPTION, FILE, URL, Columns, Record, among, listed, plain
from .rows import IMAGE_SUFFIXES

SEPARATORS = "\t,;|"
HEADER_LINES = 20  # how far below a title the header may be
SAMPLE_LINES = 2000  # from which the form of the file is judged
CELL_LINES = 200  # that one quoted cell of a TSV file may take
OVERFULL = {"more cells than the header": True}  # stands in for such a row's caption
ADDRESS = re.compile(r"\s*https?://", re.IGNORECASE)
FENCE = re.compile(r"\s*(`{3,}|~{3,})\w*\s*")  # around a table that was copied from Markdown
IMAGE_NAME = re.compile(rf"[^\t]*\.({'|'.join(sorted(IMAGE_SUFFIXES))})(#\d+)?\s*$", re.IGNORECASE)
# To a CSV reader, a caption that opens with a quote swallows the rows below it. So in a TSV file, quotes count only
# around a whole cell, and never around both a tab and a line break.
TSV_CELL = re.compile(
    r"""(?:"(?P<quoted>(?:[^"\t]|"")*+|(?:[^"\r\n]|"")*+)"|(?P<bare>[^\t\r\n]*))(?P<end>\t|\r\n?|\n|\Z)"""
)


@dataclass(frozen=True)
class _Form:
    start: int  # lines before the first row
    separator: str
    header: list[str] | None
    name: int
    caption: int | None


def records(lines: Iterator[str], path: str, columns: Columns) -> Iterator[Record]:
    sample = list(islice(lines, SAMPLE_LINES))
    form = _with_header(sample, path, columns) or _without_header(sample, path, columns)
    name, caption, header, number = form.name, form.caption, form.header, form.start
    width = len(header) if header else 2
    kept = [(plain(column), header.index(column)) for column in columns.kept(header)] if header else []
    try:
        for end, cells in _split(sample[form.start :], lines, form.separator):
            start, number = number + 1, form.start + end
            if len(cells) == 1 and FENCE.fullmatch(cells[0]):
                continue
            if len(cells) != width:
                if any(cell.strip() for cell in cells[width:]):
                    yield start, cells[name], OVERFULL, {key: cells[place] for key, place in kept}
                    continue
                cells = (cells + [""] * width)[:width]
            if cells != header and (cells[name].strip() or any(cell.strip() for cell in cells)):
                fields = {key: cells[place] for key, place in kept} if kept else {}
                yield start, cells[name], None if caption is None else cells[caption], fields
    except csv.Error as error:
        raise TigerError(
            f"{path}, line {number + 1}, has a stray quote ({error}). Double the quotes in a caption."
        ) from None


def _split(sample: list[str], rest: Iterator[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's last line and its cells."""
    lines = chain(sample, rest)
    if separator != "\t":
        reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True)
        return ((reader.line_num, cells) for cells in reader)
    if _has_no_quoting(sample):
        return enumerate((line.rstrip("\r\n").split("\t") for line in lines), start=1)
    return _quoted_tsv(lines)


def _has_no_quoting(sample: list[str]) -> bool:
    """A program that quotes leaves no bare quote. Without quoting, as in CC12M, a caption's own quotes are kept."""
    cells = list(TSV_CELL.finditer("".join(sample)))
    bare = sum('"' in (cell["bare"] or "") for cell in cells)
    return bare > sum(bool(re.search(r'["\t\r\n]', cell["quoted"] or "")) for cell in cells)


def _quoted_tsv(lines: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
    ahead: deque[str] = deque()
    number = 0
    while line := ahead.popleft() if ahead else next(lines, ""):
        number += 1
        if '"' not in line:
            yield number, line.rstrip("\r\n").split("\t")
            continue
        text, cells = line, []
        if line.count('"') % 2:  # a cell may go on below
            ahead.extend(islice(lines, CELL_LINES - len(ahead)))
            text += "".join(ahead)
        for cell in TSV_CELL.finditer(text):
            cells.append(cell["bare"] if cell["quoted"] is None else cell["quoted"].replace('""', '"'))
            if cell["end"] != "\t":
                break
        taken = len(line)
        while taken < cell.end():
            taken, number = taken + len(ahead.popleft()), number + 1
        yield number, cells


def _cells(line: str, separator: str) -> list[str]:
    """Of one line by itself, without the empty ones at its end."""
    quoting: Any = csv.QUOTE_NONE if separator == "\t" and line.count('"') % 2 else csv.QUOTE_MINIMAL
    cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True, quoting=quoting), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _with_header(sample: list[str], path: str, columns: Columns) -> _Form | None:
    found = [
        (not columns.captions_in(cells), len(cells) < 2, top, separator, cells)
        for top, line in enumerate(sample[:HEADER_LINES])
        for separator in SEPARATORS
        if among(cells := _cells(line, separator), columns.names or CAPTION) and not any(map(ADDRESS.match, cells))
    ]
    if not found:
        return None
    *_, top, separator, header = min(found)
    name, caption = columns.pick(header, path)
    return _Form(top + 1, separator, header, header.index(name), header.index(caption) if caption else None)


def _without_header(sample: list[str], path: str, columns: Columns) -> _Form:
    """Two columns in either order: a caption, and a URL or an image's file name."""
    shapes: Counter[tuple[str, int, int]] = Counter()  # the separator, the name's column, and the number of cells
    urls = sum("://" in line for line in sample)
    by_url = set(URL) <= set(columns.names) and urls
    is_name = (ADDRESS if by_url else IMAGE_NAME).match
    for separator in SEPARATORS if (by_url or set(FILE) <= set(columns.names)) and not columns.caption else "":
        for line in sample:
            cells = _cells(line, separator)
            places = [place for place, cell in enumerate(cells) if is_name(cell)]
            if len(cells) > 1 and len(places) == 1 and "\t" not in cells[places[0]]:
                shapes[separator, places[0], len(cells)] += 1
    # In a list of bare URLs, the few with a comma are not a URL and a caption.
    if not shapes or 2 * max(shapes.values()) < (urls if by_url else sum(bool(line.strip()) for line in sample)):
        raise _no_header(sample, path, columns)
    # Only a tab cannot be part of a URL.
    (best, count), *others = sorted(shapes.items(), key=lambda item: (-item[1], item[0][0] != "\t"))
    separator, place, width = best
    tied = separator != "\t" and any(n == count and shape[2] == 2 for shape, n in others)
    other_header = not by_url and not any(map(is_name, _cells(sample[0], separator)))
    if width > 2 or tied or other_header:
        raise _no_header(sample, path, columns)
    rows = (_cells(line, separator) for line in sample)
    start = next(i for i, cells in enumerate(rows) if sum(map(bool, cells)) > 1 or any(map(is_name, cells)))
    return _Form(start, separator, None, place, 1 - place)


def _no_header(sample: list[str], path: str, columns: Columns) -> TigerError:
    first = max((_cells(line, separator) for line in sample[:1] for separator in SEPARATORS), key=len, default=[])
    found = f"Its first row has: {listed(redacted(cell, whole=True) for cell in first)}."
    if not columns.names:
        return TigerError(f"{path} has no header with the column `text` or `prompt`. {found} Add a header.")
    flag = "--url_column" if columns.usual == "url" else "--file_column"
    return TigerError(
        f"{path} has no header with the columns `{columns.usual}` and `text`. {found} "
        f"Add a header, or name its columns with {flag} and --caption_column."
    )
