"""Which of a table's columns names the image, and which holds its captions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...errors import TigerError

# Names that a column may have, in lower case and without punctuation. An earlier tier wins over a later one.
Tiers = tuple[tuple[str, ...], ...]
FILE: Tiers = (("filename",), ("file", "image"))
URL: Tiers = (("url",), ("imageurl", "imgurl", "cocourl", "contenturl", "photoimageurl"), ("link", "imagelink", "urls"))
KEY: Tiers = (("key",), *FILE, ("id", "imageid"))
CAPTION: Tiers = (("text",), ("caption", "captions", "prompt"), ("txt", "alt", "alttext", "description", "sentence"))


def plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def among(columns: Iterable[str], known: Tiers) -> list[str]:
    """The columns of the first tier that has any."""
    columns = list(columns)
    return next(filter(None, ([column for column in columns if plain(column) in tier] for tier in known)), [])


@dataclass(frozen=True)
class Columns:
    names: Tiers
    usual: str  # what to call that column
    caption: str | None = None  # as the user named it
    any_caption: bool = False  # every column that may hold captions counts, so that none is chosen unasked

    def pick(self, header: Sequence[str], where: str) -> tuple[str, str]:
        names = among(header, self.names)
        if len(names) != 1:
            raise TigerError(f"{where} has the columns {', '.join(header)}. Name exactly one of them `{self.usual}`.")
        return names[0], self.caption_in(header, where)

    def caption_in(self, header: Sequence[str], where: str) -> str:
        if len(captions := self.captions_in(header)) != 1:
            remedy = "Name exactly one of them `text`, or give the captions' column as --caption_column."
            raise TigerError(f"{where} has the columns {', '.join(header)}. {remedy}")
        return captions[0]

    def captions_in(self, header: Sequence[str]) -> list[str]:
        if self.caption:
            return [self.caption] if self.caption in header else among(header, ((plain(self.caption),),))
        if self.any_caption:
            return [c for c in header if among([c], CAPTION) or re.search("caption|text", c, re.IGNORECASE)]
        return among(header, CAPTION)
