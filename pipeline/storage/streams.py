"""Reads a long file from start to end: local, on S3 or over HTTP. A stream that breaks goes on from where it was."""

import gzip
import io
import logging
import os
import posixpath
import re
import time
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any, BinaryIO, cast
from urllib.error import HTTPError

from .. import storage
from ..errors import TigerError
from .secrets import redacted

log = logging.getLogger(__name__)
BUFFER = 8 * 2**20
TRIES = 5  # in a row that bring no byte
PAUSE_SECONDS = 1.0  # times the tries so far
SILENCE_SECONDS = 60
RATE_LIMIT_SECONDS = 1800  # the longest that one request waits, in all, for a server that asks it to


class Address(str):
    """An HTTP address that is `redacted` wherever it is formatted into a message."""

    def __format__(self, spec: str) -> str:
        return redacted(str(self), whole=True)


def is_web(path: str) -> bool:
    return path[:8].lower().startswith(("http://", "https://"))


def is_remote(path: str) -> bool:
    return is_web(path) or not storage.is_local(path)


def is_transient(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in (501, 505))


def size(path: str) -> int:
    if not is_web(path):
        return storage.size(path)
    with _Web(path) as file:
        return file.size


def modified(paths: Sequence[str]) -> dict[str, float]:
    """When each file was last written. They are all local, or all in one bucket. Over HTTP it is not known."""
    if not paths or is_web(paths[0]):
        return {}
    if storage.is_local(paths[0]):
        return {path: os.path.getmtime(path) for path in paths if os.path.exists(path)}
    folder = "s3://" + posixpath.commonpath([posixpath.dirname(path.removeprefix("s3://")) for path in paths])
    found = storage.filesystem(folder).find(folder, detail=True)
    return {f"s3://{name}": info["LastModified"].timestamp() for name, info in found.items() if "LastModified" in info}


def read(path: str) -> bytes:
    if not is_web(path):
        return storage.read(path)
    with reading(path) as file:
        return b"".join(iter(lambda: file.read(BUFFER), b""))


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


def hub_endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


class _HubToken(urllib.request.BaseHandler):
    """Adds the user's token to each request that goes to the hub. A redirect to anywhere else goes without it."""

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if request.full_url.startswith(f"{hub_endpoint()}/"):
            from huggingface_hub import get_token

            if token := get_token():
                request.add_unredirected_header("Authorization", f"Bearer {token}")
        return request

    https_request = http_request


def request(address: str, start: int = 0) -> HTTPResponse:
    """GETs from byte `start`, and waits out a rate limit for as long as the server says."""
    waited, opener = 0.0, urllib.request.build_opener(_HubToken)
    while True:
        try:
            asked = urllib.request.Request(address, headers={"Range": f"bytes={start}-"} if start else {})
            return opener.open(asked, timeout=SILENCE_SECONDS)
        except HTTPError as error:
            if not is_transient(error.code):
                gated = error.code in (401, 403, 404) and address.startswith(f"{hub_endpoint()}/")
                more = ", and for a private or gated dataset set HF_TOKEN on every node" if gated else ""
                raise TigerError(f"{Address(address)} cannot be read: {error}. Check the address{more}.") from None
            said = f"t={error.headers.get('Retry-After', '')};{error.headers.get('RateLimit', '')}"
            if not (match := re.search(r"\bt=(\d+)", said)) or waited + int(match[1]) > RATE_LIMIT_SECONDS:
                raise
            log.info("%s asks for a pause of %s s.", f"{Address(address)}", match[1])
            waited += max(1, int(match[1]))
            time.sleep(PAUSE_SECONDS * max(1, int(match[1])))


class _Object(io.RawIOBase):
    """A seekable file on S3. `storage` waits through an outage."""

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
        self.path, self.at, self.size = Address(path), 0, -1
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
                fault = error
            self._hang_up()
        raise TigerError(f"{self.path} cannot be read: {fault}. The same command again goes on from what was saved.")

    def _at_offset(self) -> HTTPResponse:
        if not self.body or self.body_at != self.at:
            self._hang_up()
            self.body = request(self.path, self.at)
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
