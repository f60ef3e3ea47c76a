"""Fetches a part's images: concurrently, politely, and from public addresses only."""

import asyncio
import ipaddress
import re
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from ..storage.streams import is_transient
from .options import Fetching
from .sources.rows import Rejected, Row

AGENT = "tiger-gan"
CONNECTIONS = 128  # of one task
MAX_BYTES = 32 * 2**20
QUICK_BYTES = 2**16  # a smaller image is converted sooner than it is handed to another thread
MAX_REDIRECTS = 5
MAX_HEADER = 2**17  # bytes of one line. Some sites' security policies are longer than aiohttp's 8,190
PAUSES = (0.5, 2.0)  # seconds before each further try, unless the server asks for longer
OPT_OUTS = {"noai", "noimageai", "noindex", "noimageindex", "none"}
RULES_WITH_VALUES = {"unavailable_after", "max-snippet", "max-image-preview", "max-video-preview"}
NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Transient(Rejected):
    def __init__(self, reason: str, pause: float = 0) -> None:
        super().__init__(reason, transient=True)
        self.pause = pause


def download[T](
    rows: Sequence[Row], convert: Callable[[Row], T], options: Fetching, threads: int
) -> list[T | Rejected]:
    """Each row's image, converted as soon as it has come, so that only the small results wait for the slowest."""

    async def all_rows() -> list[T | Rejected]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(CONNECTIONS))  # for looking names up
        connector = aiohttp.TCPConnector(
            limit=0, happy_eyeballs_delay=None, socket_factory=None if options.allow_private else _public_socket
        )
        headers = {"User-Agent": f"{AGENT}/{version('tiger-gan')}", "Accept-Encoding": "identity"}
        async with aiohttp.ClientSession(
            connector=connector,
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            max_line_size=MAX_HEADER,
            max_field_size=MAX_HEADER,
            read_bufsize=2**20,
            response_class=_Response,
        ) as session:
            with ThreadPoolExecutor(threads) as pool:
                return await asyncio.gather(*map(_Client(session, pool, convert, options).outcome, rows))

    return asyncio.run(all_rows())


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[12:]) if address in NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        if address.is_site_local:
            return False
    return address.is_global and not (address.is_multicast or address.is_reserved)


def _public_socket(found: Any) -> socket.socket:
    """Judges the very address that is about to be connected to, so no spelling, name or redirect gets round it."""
    family, kind, protocol, _, (address, *_) = found
    try:
        allowed = is_public(address)
    except ValueError:
        allowed = False
    if not allowed:
        raise Rejected("private address", transient=True)  # with --allow_private
    return socket.socket(family, kind, protocol)


def opts_out(headers: Iterable[str]) -> bool:
    """`X-Robots-Tag` rules are for everyone, until an `AGENT:` before one says whom those from there on are for."""
    for header in headers:
        agent = "*"
        for rule in header.lower().split(","):
            if (named := re.fullmatch(r"\s*([a-z*][\w-]*)\s*:(.*)", rule)) and named[1] not in RULES_WITH_VALUES:
                agent, rule = named.groups()
            if agent in ("*", AGENT) and ":" not in rule and OPT_OUTS.intersection(rule.split()):
                return True
    return False


def _address(text: str, base: str = "") -> URL:
    """With its escapes as they are written, since signed addresses depend on them."""
    try:
        parts = urlsplit(urljoin(base, text) if base else text)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError(text)
        rest = quote(f"{parts.path}?{parts.query}" if parts.query else parts.path, safe="%/:=&?~+!$,;'@()*[]|")
        return URL(f"{parts.scheme}://{URL(f'//{parts.netloc}').raw_authority}{rest}", encoded=True)
    except ValueError:
        raise Rejected("bad URL") from None


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: Any) -> aiohttp.ClientResponse:
        """Unless the server repeats our `close`, aiohttp would keep the connection, and another try be lost on it."""
        if self.request_info.headers.get("Connection") == "close":
            connection.protocol.force_close()
        return await super().start(connection)


class _Host:
    def __init__(self, connections: int) -> None:
        self.slots = asyncio.Semaphore(connections)
        self.waiting, self.answered = 0, False
        self.patience = max(8, 4 * connections)  # failures after which one that has never answered is given up
        self.fault = ""


@dataclass
class _Try:
    row: Row
    url: URL
    seconds: float  # left of its deadline, which runs only while it has a connection


class _Client[T]:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        pool: ThreadPoolExecutor,
        convert: Callable[[Row], T],
        options: Fetching,
    ) -> None:
        self.session, self.pool, self.convert, self.deadline = session, pool, convert, options.deadline
        self.slots = asyncio.Semaphore(CONNECTIONS)
        self.hosts: dict[str | None, _Host] = defaultdict(lambda: _Host(options.per_host))

    async def outcome(self, row: Row) -> T | Rejected:
        try:
            row.check()
            attempt = _Try(row, _address(row.url or ""), self.deadline)
            for pause in PAUSES:
                try:
                    return await self._follow(attempt)
                except Transient as failure:
                    if attempt.seconds < self.deadline / 10 or failure.pause > self.deadline:
                        raise
                    pause = max(pause, failure.pause)
                await asyncio.sleep(pause)
            return await self._follow(attempt)
        except Rejected as reason:
            return Rejected(str(reason), reason.transient)  # without the traceback, which holds the image

    async def _follow(self, attempt: _Try) -> T:
        for _ in range(MAX_REDIRECTS + 1):
            host = self.hosts[attempt.url.raw_host]
            host.waiting += 1
            async with host.slots, self.slots:  # held while converting too, which bounds the memory
                host.waiting -= 1
                if isinstance(answer := await self._ask(host, attempt), bytes):
                    row = replace(attempt.row, image=answer)
                    if len(answer) < QUICK_BYTES:
                        return self.convert(row)
                    return await asyncio.get_running_loop().run_in_executor(self.pool, self.convert, row)
            attempt.url = _address(answer, str(attempt.url))
        raise Rejected("too many redirects")

    async def _ask(self, host: _Host, attempt: _Try) -> bytes | str:
        """The body, or where it has moved to."""
        if not host.answered and host.patience <= 0:
            raise Rejected(host.fault, transient=True)
        began, silence = time.monotonic(), self.deadline / 3
        limits = aiohttp.ClientTimeout(max(attempt.seconds, 0.001), sock_connect=silence, sock_read=silence)
        headers = None if host.waiting else {"Connection": "close"}  # or idle sockets would pile up
        try:
            async with self.session.get(
                attempt.url, headers=headers, timeout=limits, allow_redirects=False
            ) as response:
                host.answered = True
                return await _body(response)
        except aiohttp.ClientSSLError:
            raise Rejected("bad certificate") from None
        except (aiohttp.InvalidURL, ValueError):
            raise Rejected("bad URL") from None
        except (aiohttp.ClientError, OSError) as error:
            unknown = isinstance(error, aiohttp.ClientConnectorDNSError) and error.errno != socket.EAI_AGAIN
            timed_out = isinstance(error, TimeoutError)
            host.fault = "unknown host" if unknown else "timed out" if timed_out else "connection failed"
            host.patience -= 1
            # A resolver that is down can also say that a name is unknown, so a later job asks again.
            raise (Rejected(host.fault, transient=True) if unknown else Transient(host.fault)) from None
        finally:
            attempt.seconds -= time.monotonic() - began


async def _body(response: aiohttp.ClientResponse) -> bytes | str:
    if is_transient(response.status):
        asked = response.headers.get("Retry-After", "")
        raise Transient(f"HTTP {response.status}", float(asked) if asked.isdecimal() else 0)
    if response.status in (301, 302, 303, 307, 308) and "Location" in response.headers:
        return response.headers["Location"]
    if response.status != 200:
        raise Rejected(f"HTTP {response.status}")
    if opts_out(response.headers.getall("X-Robots-Tag", ())):
        raise Rejected("opted out")
    chunks, size = list[bytes](), 0
    while max(size, response.content_length or 0) <= MAX_BYTES:
        if not (chunk := await response.content.readany()):
            return b"".join(chunks)
        chunks.append(chunk)
        size += len(chunk)
    raise Rejected("too large")
