"""Reads what an image's own text and JSON files say about it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ...errors import TigerError
from ...storage import streams
from . import json_tables, text
from .columns import CAPTION, Fields, among, captions_in, plain
from .pairing import TEXT_SUFFIXES, is_image, stem
from .rows import AMBIGUOUS, real_captions, suffix
from .wanted import Wanted

MAX_BYTES = 2**24  # of one such file
# A blank line, a heading, a bullet or a line that leads into the next: the text is not a list of captions.
PROSE = re.compile(r"\n[ \t]*\n|^(#+|[-*•]) |^\*\*|[:,][ \t]*\n", re.MULTILINE)


class Described(NamedTuple):
    captions: tuple[str, ...] = ()
    fields: Fields = {}  # noqa: RUF012
    url: str | None = None
    fault: str | None = None


def describe(files: Sequence[tuple[str, bytes | None]], wanted: Wanted) -> Described:
    """From each file's name and content, which is None if it is too large."""
    texts, record, fault = {}, Fields(), None
    for name, data in files:
        if data is None:
            return Described(fault="caption too long")
        try:
            if suffix(name) != "json":
                texts[name] = text.decoded(data, name)
            elif data and isinstance(found := json_tables.parsed(text.decoded(data, name)), dict):
                record |= found
        except (ValueError, TigerError):
            fault = "malformed row"
    fields = {plain(key): value for key, value in record.items()}
    urls = (url for url in map(fields.get, ("url", "source")) if isinstance(url, str) and streams.is_web(url))
    captions = _captions(texts, fields, wanted)
    fault = AMBIGUOUS if captions is None else None if captions else fault
    return Described(captions or (), fields, next(urls, None), fault)


def _captions(texts: dict[str, str], fields: Fields, wanted: Wanted) -> tuple[str, ...] | None:
    """The named field or file; else the JSON's `captions`, as in our own shards; else the text; else the JSON's.

    None if several text files have an equal claim.
    """
    if wanted.caption_column:
        if (column := plain(wanted.caption_column)) in fields:
            return real_captions(captions_in(fields[column]) or ())
        texts = {name: t for name, t in texts.items() if column in map(plain, name.rpartition("/")[2].split(".")[1:])}
        fields = {}
    if isinstance(fields.get("captions"), list) and (found := real_captions(captions_in(fields["captions"]) or ())):
        return found
    for kind in TEXT_SUFFIXES if texts else ():
        names = [name for name in texts if suffix(name) == kind and texts[name].strip()]
        names = [name for name in names if is_image(stem(name))] or names
        if len({texts[name] for name in names}) > 1:
            return None
        if names:  # img2dataset writes one caption twice: as the text, and in the JSON
            return split_text(texts[names[0]], wanted.whole_captions or texts[names[0]] == fields.get("caption"))
    keys = ("caption", "text", *among(fields, CAPTION[:-1]))
    return next(filter(None, (real_captions(captions_in(fields.get(key)) or ()) for key in keys)), ())


def split_text(content: str, whole: bool) -> tuple[str, ...]:
    """A caption file has one caption a line, unless it is laid out as prose."""
    content = re.sub(r"\r+\n?", "\n", content)
    return (
        (content.strip(),)
        if whole or PROSE.search(content.strip())
        else real_captions(map(str.strip, content.split("\n")))
    )
