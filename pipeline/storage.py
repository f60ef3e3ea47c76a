"""Files by path, local or `s3://`. Whatever is written here is complete or absent."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from .errors import TigerError

PARTIAL = ".partial"  # ends the name of a local file that is still being written


def is_local(path: str) -> bool:
    return not path.startswith("s3://")


def resolve(path: str | os.PathLike[str]) -> str:
    """The path as a worker in another folder will also understand it."""
    path = os.fspath(path)
    if not is_local(path):
        return path.rstrip("/")
    if not path or "://" in path:
        raise TigerError(f"{path!r} is neither a local path nor an s3:// one.")
    return os.path.abspath(os.path.expanduser(path))


def filesystem(path: str) -> Any:
    # Other processes write where this one lists, so a cached listing would be stale.
    options = {"auto_mkdir": True} if is_local(path) else {"use_listings_cache": False}
    return fsspec.filesystem("file" if is_local(path) else "s3", **options)


def exists(path: str) -> bool:
    return filesystem(path).exists(path)


def is_file(path: str) -> bool:
    return filesystem(path).isfile(path)


def names(folder: str) -> list[str]:
    """What is directly in `folder`, sorted, without unfinished files. Empty if there is no such folder."""
    try:
        entries = os.listdir(folder) if is_local(folder) else filesystem(folder).ls(folder, detail=False)
    except FileNotFoundError:
        return []
    return sorted(name for entry in entries if (name := entry.rpartition("/")[2]) and not name.endswith(PARTIAL))


def sizes(folder: str) -> dict[str, int]:
    """Every file below `folder`, through links too, by its relative path. Hidden files and folders are left out."""
    if not is_local(folder):
        start = len(folder.removeprefix("s3://")) + 1
        found = {path[start:]: info["size"] for path, info in filesystem(folder).find(folder, detail=True).items()}
        return {name: size for name, size in sorted(found.items()) if "/." not in f"/{name}"}

    def walk(path: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, int]]:
        if (real := os.path.realpath(path)) in above:  # a link back to a folder above
            return
        for entry in list(os.scandir(path)):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                yield prefix + entry.name, entry.stat().st_size if entry.is_file() else 0

    return dict(sorted(walk(folder, "", frozenset())))


def read(path: str, start: int | None = None, end: int | None = None) -> bytes:
    return filesystem(path).cat_file(path, start=start, end=end)


def read_ranges(ranges: list[tuple[str, int, int]]) -> list[bytes]:
    """Many (path, start, end) at once, which S3 serves concurrently."""
    paths, starts, ends = map(list, zip(*ranges, strict=True))
    parts = filesystem(ranges[0][0]).cat_ranges(paths, starts, ends)
    for part in parts:
        if isinstance(part, Exception):
            raise part
    return parts


def read_text(path: str) -> str:
    try:
        return read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise TigerError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from None


def read_json(path: str) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise TigerError(f"{path} is not valid JSON: {error}.") from None


def read_versioned(path: str, newest: int) -> dict[str, Any]:
    """One of our own JSON files, refused if a later release wrote it."""
    record = read_json(path)
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise TigerError(f"{path} was not written by tiger-gan. Check the path.")
    if record["format"] > newest:
        raise TigerError(f"{path} has format {record['format']}, and this release reads up to {newest}. Upgrade it.")
    return record


@contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file that takes its name only if the block ends well."""
    if not is_local(path):
        upload = filesystem(path).open(path, "wb", autocommit=False)  # autocommit would publish half a file
        try:
            with upload:
                yield upload
        except BaseException:
            upload.discard()
            raise
        upload.commit()
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = Path(f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: str, data: bytes) -> None:
    with writing(path) as file:
        file.write(data)


def write_json(path: str, value: Any) -> None:
    write(path, json.dumps(value, indent=1).encode() + b"\n")


def append(path: str, data: bytes) -> None:
    with filesystem(path).open(path, "ab") as file:
        file.write(data)


def remove(path: str) -> None:
    """A file, or a folder with all that is in it. (fsspec's `rm` would read brackets in a name as a pattern.)"""
    if is_local(path) and os.path.isdir(path):
        shutil.rmtree(path)
    else:
        for file in filesystem(path).find(path):
            filesystem(path).rm_file(file)


def remove_partial(folder: str) -> None:
    """The unfinished files that a killed writer left in `folder`."""
    if is_local(folder):
        for file in Path(folder).glob(f"*{PARTIAL}"):
            file.unlink()
