"""Lists the files that a source's name stands for: a folder, a file, a pattern, an HTTP address or the hub."""

import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import islice

from braceexpand import braceexpand

from ... import storage
from ...errors import TigerError
from ...storage import streams
from . import hub
from .rows import Listing

MAX_NAMES = 200_000  # that braces may stand for
GLOB = re.compile(r"[*?[]")


def locate(path: str, ask_hub: bool = True) -> Listing:
    """Without `ask_hub`, an HTTP address on the hub is treated like any other."""
    if (ask_hub or not streams.is_web(path)) and (named := hub.parse(path)):
        return _on_the_hub(*named)
    if streams.is_web(path):
        return _on_the_web(path)
    path = storage.resolve(path)
    if storage.is_file(path):
        root, name = posixpath.split(path)
        return Listing(root, {name: storage.size(path)}, named=True)
    if storage.exists(path):
        return Listing(path, storage.sizes(path))
    root = _fixed_part(path, r"[*?[{]")
    if root == path or not storage.exists(root):
        raise TigerError(f"There is no {path}. Check the path.")
    patterns = _expand(path[len(root) + 1 :])
    depth = None if "**" in path else max(pattern.count("/") for pattern in patterns) + 1
    return _matching(Listing(root, storage.sizes(root, depth)), patterns)


def _on_the_hub(repo: str, revision: str, path: str) -> Listing:
    folder = _fixed_part(path, r"[*?[{]|$")
    found, rest = hub.listing(repo, revision, folder), path[len(folder) :].lstrip("/")
    if any(name.startswith(f"{rest}/") for name in found.sizes):
        return hub.listing(repo, revision, path)
    return _matching(found, _expand(rest)) if rest else found


def _matching(listing: Listing, patterns: list[str]) -> Listing:
    root, sizes, found = listing.root, listing.sizes, set[str]()
    for pattern in patterns:
        globbed = pattern not in sizes and GLOB.search(pattern)
        parts = pattern.split("/")
        names = [name for name in sizes if _matches(name.split("/"), parts)] if globbed else sizes.keys() & {pattern}
        if not names:
            raise TigerError(f"There is no {root}/{pattern}. Fetch it, or correct the pattern.")
        found.update(names)
    return replace(listing, sizes={name: sizes[name] for name in sorted(found)}, named=True)


def _on_the_web(address: str) -> Listing:
    address, mark, query = address.partition("?")
    root = _fixed_part(address, r"\{|$")
    if "*" in address or root.count("/") < 2:
        raise TigerError(f"{address} cannot be listed. Name a file, or several as in cc12m-train-{{0000..2175}}.tar.")
    names = sorted(set(_expand(address[len(root) + 1 :])))
    with ThreadPoolExecutor(16) as pool:
        sizes = pool.map(streams.size, [f"{root}/{name}{mark}{query}" for name in names])
        return Listing(root, dict(zip(names, sizes, strict=True)), named=True, query=mark + query)


def _fixed_part(path: str, special: str) -> str:
    """The folders before the first special character; all of the path if it has none."""
    match = re.search(special, path)
    return path[: match.start()].rpartition("/")[0] if match else path


def _expand(pattern: str) -> list[str]:
    try:
        spans = [abs(int(a) - int(b)) for a, b in re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)]
        names = [] if max(spans, default=0) > MAX_NAMES else list(islice(braceexpand(pattern), MAX_NAMES + 1))
    except ValueError:
        raise TigerError(f"{pattern} has a brace without its partner. Correct the pattern.") from None
    if not 0 < len(names) <= MAX_NAMES:
        raise TigerError(f"{pattern} stands for more than {MAX_NAMES:,} names. Correct the pattern.")
    return names


def _matches(name: list[str], pattern: list[str]) -> bool:
    """As a shell does: only `**` crosses folders."""
    if pattern[:1] == ["**"]:
        return any(_matches(name[i:], pattern[1:]) for i in range(len(name) + 1))
    if not name or not pattern:
        return name == pattern
    return fnmatchcase(name[0], pattern[0]) and _matches(name[1:], pattern[1:])
