"""Reads a long file from start to end: local, on S3 or over HTTP. A stream that breaks goes on from where it was."""

import gzip
import io
import time
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any, BinaryIO, cast
from urllib.error import HTTPError

from .. import storage
from ..errors import TigerError

BUFFER = 8 * 2**20
TRIES = 5  # in a row that bring no byte
PAUSE_SECONDS = 1.0  # times the tries so far
SILENCE_SECONDS = 60


def is_web(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


def is_transient(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


def size(path: str) -> int:
    if not is_web(path):
        return storage.size(path)
    with _Web(path) as file:
        return file.size


def head(path: str, count: int) -> bytes:
    with reading(path, count) as file:
        return file.read(count)


def reading(path: str, buffer: int = BUFFER) -> BinaryIO:
    if is_web(path):
        return io.BufferedReader(_Web(path), buffer)
    return open(path, "rb") if storage.is_local(path) else io.BufferedReader(_Object(path), buffer)


@contextmanager
def unpacked(path: str, buffer: int = BUFFER) -> Iterator[BinaryIO]:
    """`reading`, through gzip if the file starts as one."""
    with reading(path, buffer) as file:
        packed = cast(io.BufferedReader, file).peek(2).startswith(b"\x1f\x8b")
        try:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if packed else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise cut_short(path, error) from None


def cut_short(path: str, error: object) -> TigerError:
    return TigerError(f"{path} is cut short or damaged ({error}). Fetch it again, or remove it.")


class _Object(io.RawIOBase):
    """On S3, where `storage` waits through an outage."""

    def __init__(self, path: str) -> None:
        self.path, self.at, self.size = path, 0, storage.size(path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.at = offset + (0, self.at, self.size)[whence]
        return self.at

    def readinto(self, buffer: Any) -> int:
        end = min(self.at + len(buffer), self.size)
        data = storage.read(self.path, self.at, end) if self.at < end else b""
        buffer[: len(data)] = data
        self.at += len(data)
        return len(data)


class _Web(_Object):
    def __init__(self, path: str) -> None:
        self.path, self.at, self.size = path, 0, -1
        self.body: HTTPResponse | None = None
        self.body_at = 0
        self.readinto(bytearray())  # which learns the size

    def readinto(self, buffer: Any) -> int:
        for tries in range(TRIES):
            if 0 <= self.size <= self.at:
                return 0
            time.sleep(PAUSE_SECONDS * tries)
            try:
                count = self._at_offset().readinto(buffer)
                self.at = self.body_at = self.at + count
                if count or not len(buffer) or self.size < 0:  # without a length, a cut stream raises
                    return count
                fault: object = f"it ends at byte {self.at} of {self.size}"
            except (OSError, HTTPException) as error:
                if isinstance(error, HTTPError) and not is_transient(error.code):
                    raise TigerError(f"{self.path} cannot be read: {error}. Check the address.") from None
                fault = error
            self._hang_up()
        raise TigerError(f"{self.path} cannot be read: {fault}. The same command again goes on from what was saved.")

    def _at_offset(self) -> HTTPResponse:
        if not self.body or self.body_at != self.at:
            self._hang_up()
            request = urllib.request.Request(self.path, headers={"Range": f"bytes={self.at}-"} if self.at else {})
            self.body = urllib.request.urlopen(request, timeout=SILENCE_SECONDS)
            assert self.body
            self.body_at = self.at if self.body.status == 206 else 0
            if self.size < 0 and not self.body_at and self.body.length is not None:
                self.size = self.body.length
            while self.body_at < self.at:  # the server takes no ranges
                if not (skipped := len(self.body.read(min(BUFFER, self.at - self.body_at)))):
                    raise OSError(f"it ends at byte {self.body_at}")
                self.body_at += skipped
        return self.body

    def _hang_up(self) -> None:
        if self.body:
            self.body.close()
        self.body = None

    def close(self) -> None:
        self._hang_up()
        super().close()
