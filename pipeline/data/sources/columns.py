"""Decides which of a table's columns names the image and which holds its captions, and reads a cell of captions."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ...errors import TigerError

# Names that a column may have, in lower case and without punctuation. An earlier tier wins over a later one.
Tiers = tuple[tuple[str, ...], ...]
FILE: Tiers = (
    ("filename",),
    ("file", "image"),
    ("filepath", "imagepath", "imgpath", "path", "imagefile", "imagefilename", "imagename", "imgname", "img"),
)
ID: Tiers = (("id", "imageid"),)
URL: Tiers = (("url",), ("imageurl", "imgurl", "cocourl", "contenturl", "photoimageurl"), ("link", "imagelink", "urls"))
KEY: Tiers = (("key",), *FILE, *ID)
CAPTION: Tiers = (
    ("text",),
    ("caption", "captions", "prompt"),
    ("txt", "alt", "alttext", "description", "sentence"),
    ("sentences", "prompts", "texts", "raw", "comment"),
    ("title",),
)
SPLIT = ("split", "partition", "subset", "set")
ALWAYS_KEPT = (*SPLIT, "originalwidth", "originalheight")
QUOTED = re.compile(r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'""")
LIST = re.compile(rf"\s*\[\s*(?:(?:{QUOTED.pattern})\s*+,?\s*+)*+\]\s*")

Fields = dict[str, Any]  # a row's other cells, by their columns' `plain` names
Record = tuple[int, Any, Any, Fields]  # a row's line, what names its image, its captions, and its other cells


@lru_cache(4096)
def plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def among(columns: Iterable[str], known: Tiers) -> list[str]:
    """The columns of the first tier that has any."""
    columns = list(columns)
    return next(filter(None, ([column for column in columns if plain(column) in tier] for tier in known)), [])


@dataclass(frozen=True)
class Columns:
    names: Tiers  # of the column that names the image; empty for a table of prompts
    usual: str  # what messages call that column
    caption: str | None = None  # as the user named it
    any_caption: bool = False  # every column that may hold captions counts, so that none is chosen unasked
    needs_captions: bool = True
    all_fields: bool = False

    def pick(self, header: Sequence[str], where: str) -> tuple[str, str | None]:
        """The column that names the image, and the one with its captions."""
        if not self.names:
            return (caption := self.caption_in(header, where)) or "", caption
        if len(names := among(header, self.names)) != 1:
            flag = "--url_column or --file_column" if self.usual == "url" else "--file_column"
            raise TigerError(
                f"{where} has the columns {listed(header)}. Name exactly one of them `{self.usual}`, "
                f"or give the images' column as {flag}."
            )
        return names[0], self.caption_in(header, where)

    def caption_in(self, header: Sequence[str], where: str) -> str | None:
        captions = self.captions_in(header)
        if len(captions) > 1 or (not captions and self.needs_captions):
            flag = ", or give the captions' column as --caption_column" if self.names else ""
            raise TigerError(f"{where} has the columns {listed(header)}. Name exactly one of them `text`{flag}.")
        return captions[0] if captions else None

    def captions_in(self, header: Sequence[str]) -> list[str]:
        if self.caption:
            return [self.caption] if self.caption in header else among(header, ((plain(self.caption),),))
        if self.any_caption:
            likely = [c for c in header if among([c], CAPTION[:3]) or re.search("caption|text", c, re.IGNORECASE)]
            return likely or among(header, CAPTION)
        return among(header, CAPTION)

    def kept(self, header: Iterable[str]) -> list[str]:
        """The columns that become a row's `Fields`."""
        return [column for column in header if self.all_fields or plain(column) in ALWAYS_KEPT]


def listed(header: Iterable[str]) -> str:
    return ", ".join(header)[:1000] or "(none)"


def captions_in(cell: Any) -> list[str] | None:
    """A cell's captions: text, a list, or a list written out as text. None if it holds anything else."""
    if isinstance(cell, str):
        return _written_list(cell) if cell.lstrip()[:1] == "[" and LIST.fullmatch(cell) else [cell]
    items = cell if isinstance(cell, list) else [cell]
    items = [item[key[0]] if isinstance(item, dict) and (key := among(item, CAPTION)) else item for item in items]
    items = [item for item in items if item is not None]
    return items if all(isinstance(item, str) for item in items) else None


def _written_list(cell: str) -> list[str]:
    """Reads a list as JSON, Python or numpy print it. The last has no commas."""
    try:
        return json.loads(cell)
    except ValueError:
        try:
            return [ast.literal_eval(item) for item in QUOTED.findall(cell)]
        except (ValueError, SyntaxError):
            return [cell]
