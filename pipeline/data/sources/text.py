"""Turns the bytes of users' text files into text: UTF-8, UTF-16 with a byte order mark, or Windows-1252."""

import io
from collections.abc import Iterator
from typing import BinaryIO

import ftfy

from ... import storage
from ...errors import TigerError

MAX_LINE = 2**20  # characters
HEAD_BYTES = 2**23  # of a streamed file, from which its encoding is taken


def decoded(data: bytes, path: str) -> str:
    return _guess(data, path)[0].removeprefix("\ufeff")


def lines(file: BinaryIO, path: str) -> Iterator[str]:
    """Streams a file's lines with their endings, in constant memory."""
    head = file.read(HEAD_BYTES)
    if len(head) == HEAD_BYTES:  # end on a whole character
        head = head[: head.rfind(b"\n") + 1]
        head += bytes(len(head) % 2)
    file.seek(0)
    text, start = io.TextIOWrapper(file, _guess(head, path)[1], newline=""), "\ufeff"
    del head
    try:
        while line := text.readline(MAX_LINE):
            if len(line) == MAX_LINE:
                raise TigerError(f"{path} has a line of over {MAX_LINE:,} characters. Write one row a line.")
            yield line.removeprefix(start)
            start = ""
    except UnicodeDecodeError as error:
        raise storage.not_utf8(path, error) from None


def _guess(data: bytes, path: str) -> tuple[str, str]:
    try:
        return ftfy.guess_bytes(data)
    except UnicodeDecodeError as error:
        raise storage.not_utf8(path, error) from None
