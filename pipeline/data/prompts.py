"""Reads a file of prompts."""

import io

from .. import storage
from ..errors import TigerError
from .sources import text
from .sources.columns import Columns, captions_in
from .sources.delimited import FENCE
from .sources.rows import real_captions
from .sources.tables import JSON_START, read_records, table_kind


def read_prompts(path: str) -> list[str]:
    """Reads a table's column of captions, or else one prompt a line. Blank ones are left out."""
    if not storage.is_file(path := storage.resolve(path)):
        raise TigerError(f"There is no file {path}. Name a file with one prompt a line.")
    content = "" if table_kind(path) else text.decoded(storage.read(path), path)
    if not table_kind(path) and not JSON_START.match(content):
        prompts = [line.strip() for line in io.StringIO(content, newline=None) if not FENCE.fullmatch(line)]
    else:
        prompts = []
        for line, _, cell, _ in read_records(path, Columns((), "text")):
            if (texts := captions_in(cell)) is None:
                raise TigerError(f"{path}, line {line}, should hold one cell of text for its prompt. Quote it.")
            prompts += texts
    if not real_captions(prompts):
        raise TigerError(f"{path} has no prompts. Write one a line.")
    return list(real_captions(prompts))
