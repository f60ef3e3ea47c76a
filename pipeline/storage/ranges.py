"""Reads many ranges of files at once.

botocore spends about 2 ms of Python on a request, which at a GPU's pace would take a third of the interpreter from the
training loop. So a file's address is signed once in some minutes, and its ranges go straight to botocore's connections,
which know the user's proxy and certificates.
"""

import asyncio
import logging
import time
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from fsspec.asyn import sync

from .. import storage

log = logging.getLogger(__name__)
Range = tuple[str, int, int]  # a path, a start and an end
SIGNED_SECONDS = 300  # botocore renews temporary credentials 10 minutes or more before they end
REFUSALS = (301, 307, 400, 401, 403)


def read_ranges(ranges: list[Range]) -> list[bytes]:
    """All are local, or in one bucket. Any that fails is tried again alone, with `storage`'s patience and messages."""
    if storage.is_local(ranges[0][0]):
        return [storage.read(*asked) for asked in ranges]
    bucket = "/".join(ranges[0][0].split("/")[:3])
    s3, period = storage.filesystem(bucket, _region(bucket)), int(time.time() / SIGNED_SECONDS)

    async def all_parts() -> list[bytes | BaseException]:
        addresses = _addresses(s3, period)
        return await asyncio.gather(*(_read(s3, addresses, *asked) for asked in ranges), return_exceptions=True)

    parts = zip(ranges, sync(s3.loop, all_parts), strict=True)
    return [storage.read(*asked) if isinstance(part, BaseException) else part for asked, part in parts]


@cache
def _region(bucket: str) -> str | None:
    """botocore follows a bucket to its region for its own requests, but signs addresses for the client's."""
    return storage.region(bucket)


@cache
def _warn_once(bucket: str, status: int) -> None:
    log.warning(
        "s3://%s refuses presigned reads (HTTP %d), so its samples load at about half the rate.", bucket, status
    )


@lru_cache(1)
def _addresses(s3: Any, period: int) -> dict[str, str]:
    return {}


async def _read(s3: Any, addresses: dict[str, str], path: str, start: int, end: int) -> bytes:
    from botocore.awsrequest import AWSPreparedRequest
    from botocore.exceptions import BotoCoreError

    if path not in addresses:
        addresses[path] = await s3._url(path)
    request = AWSPreparedRequest("GET", addresses[path], {"Range": f"bytes={start}-{end - 1}"}, None, False)
    with suppress(BotoCoreError):
        response = await (await s3.get_s3())._endpoint.http_session.send(request)
        if response.status_code == 206:
            return await response.content
        if response.status_code in REFUSALS:
            _warn_once(s3.split_path(path)[0], response.status_code)
    return await s3._cat_file(path, start=start, end=end)  # a bucket's policy may refuse signed addresses
