"""Reads a file of prompts."""

import io

from .. import storage
from ..errors import TigerError
from .sources.columns import CAPTION, Columns
from .sources.rows import real_captions, suffix
from .sources.tables import TABLE_SUFFIXES, captions_in, read_pairs


def read_prompts(path: str) -> list[str]:
    """One a line; or a table's column of captions. Blank ones are left out."""
    if not storage.is_file(path := storage.resolve(path)):
        raise TigerError(f"There is no file {path}. Name a file with one prompt a line.")
    if suffix(path) not in TABLE_SUFFIXES:
        prompts = [line.strip() for line in io.StringIO(storage.read_text(path), newline=None)]
    else:
        prompts = []
        for line, _, cell in read_pairs(path, Columns(CAPTION, "text")):
            if (texts := captions_in(cell)) is None:
                raise TigerError(f"{path}, line {line}, should hold one cell of text for its prompt. Quote it.")
            prompts += texts
    if not real_captions(prompts):
        raise TigerError(f"{path} has no prompts. Write one a line.")
    return list(real_captions(prompts))
