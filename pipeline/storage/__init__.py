"""Files by path, local or `s3://`. Whatever is written here is complete or absent."""

import json
import os
import re
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO, Concatenate

import fsspec

from ..errors import TigerError

OUTAGE_SECONDS = 600
S3_CONNECTIONS = 32  # as many ranges as the loader asks for at once
_answered = threading.Event()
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


def hub_id(model: str) -> str | None:
    """`OWNER/NAME`, unless there is a folder OWNER here: a mistyped `runs/first` is not sent to the hub."""
    match = re.fullmatch(r"(hf://)?((\w[\w.-]*)/\w[\w.-]*)", model)
    return match[2] if match and (match[1] or not os.path.exists(match[3])) else None


def resolve_model(model: str) -> str:
    return f"hf://{name}" if (name := hub_id(model)) else resolve(model)


def user_cache() -> str:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tiger-gan")
    return os.path.abspath(os.environ.get("TIGER_CACHE") or usual)


def filesystem(path: str, region: str | None = None) -> Any:
    if is_local(path):
        return fsspec.filesystem("file", auto_mkdir=True)
    given = fsspec.config.conf.get("s3", {})
    config = {
        "signature_version": "s3v4",  # or botocore signs addresses in a way that AWS's newer buckets refuse
        "max_pool_connections": S3_CONNECTIONS,
        # Over TLS, botocore's default puts a checksum after each upload, which GCS and some other stores refuse.
        "request_checksum_calculation": os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required"),
        **given.get("config_kwargs", {}),
    }
    client = given.get("client_kwargs", {}) | ({"region_name": region} if region else {})
    # Other processes write where this one lists, so a cached listing would be stale.
    return fsspec.filesystem("s3", use_listings_cache=False, config_kwargs=config, client_kwargs=client)


def _patient[**P, T](operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    """Tries again through an outage of S3, once it has answered at all: a wrong address fails at once."""

    @wraps(operation)
    def patiently(path: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if is_local(path):
            return operation(path, *args, **kwargs)
        from aiohttp import ClientError
        from botocore.exceptions import BotoCoreError, NoCredentialsError

        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            try:
                result = operation(path, *args, **kwargs)
            except (FileNotFoundError, PermissionError) as error:
                raise type(error)(f"{path}: {error}") from None
            except (OSError, BotoCoreError, ClientError) as error:
                if not _answered.is_set() or time.monotonic() > deadline:
                    remedy = (
                        "Set the AWS_ variables, or FSSPEC_S3_ANON=true for a public bucket."
                        if isinstance(error, NoCredentialsError)
                        else "Check the server and the AWS_ variables."
                    )
                    raise OSError(f"{path} cannot be reached: {error}. {remedy}") from None
                time.sleep(1)
            else:
                _answered.set()
                return result

    return patiently


@_patient
def _info(path: str) -> dict[str, Any]:
    """fsspec's own `isfile` and `exists` take any error for "no", and a run would then start over."""
    try:
        return filesystem(path).info(path)
    except (FileNotFoundError, NotADirectoryError):
        return {}


@_patient
def region(bucket: str) -> str | None:
    """The region of `s3://BUCKET`, if its server names one. AWS does so even while it refuses the request."""
    try:
        response = filesystem(bucket).call_s3("head_bucket", Bucket=bucket.removeprefix("s3://"))
    except OSError as error:
        response = getattr(error.__cause__, "response", {})
    return response.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")


def exists(path: str) -> bool:
    return bool(_info(path))


def is_file(path: str) -> bool:
    info = _info(path)
    return os.path.isfile(path) if info.get("islink") else info.get("type") == "file"


def is_link(path: str) -> bool:
    return is_local(path) and os.path.islink(path)


def size(path: str) -> int:
    """0 if there is no such file."""
    return _info(path).get("size", 0)


@_patient
def names(folder: str, unfinished: bool = False) -> list[str]:
    """What is directly in `folder`, sorted, with `unfinished` files only if asked. Empty if there is no such folder."""
    try:
        entries = os.listdir(folder) if is_local(folder) else filesystem(folder).ls(folder, detail=False)
    except FileNotFoundError:
        return []
    found = (entry.rpartition("/")[2] for entry in entries)
    return sorted(name for name in found if name and (unfinished or not name.endswith(PARTIAL)))


@_patient
def sizes(folder: str, depth: int | None = None) -> dict[str, int]:
    """Every file below `folder`, through links too, by its relative path. Hidden files and folders are left out."""
    if not is_local(folder):
        start = len(folder.removeprefix("s3://")) + 1
        found = {info["name"][start:]: info["size"] for info in _objects(folder, depth)}
        return {name: size for name, size in sorted(found.items()) if "/." not in f"/{name}"}

    def walk(path: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, int]]:
        if (real := os.path.realpath(path)) in above or len(above) == depth:  # the first: a link back to a folder above
            return
        for entry in list(os.scandir(path)):
            if entry.name.startswith("."):
                continue
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            else:
                yield prefix + entry.name, entry.stat().st_size if entry.is_file() else 0

    return dict(sorted(walk(folder, "", frozenset())))


def _objects(folder: str, depth: int | None) -> Iterator[dict[str, Any]]:
    """The S3 objects below `folder`. Given a depth, fsspec's `find` would take a prefix that fails for an empty one."""
    if depth is None:
        yield from filesystem(folder).find(folder, detail=True).values()
        return
    try:
        entries = filesystem(folder).ls(folder, detail=True)
    except FileNotFoundError:
        return
    for info in entries:
        if info["type"] != "directory":
            yield info
        elif depth > 1 and not info["name"].rpartition("/")[2].startswith("."):
            yield from _objects(f"s3://{info['name']}", depth - 1)


@_patient
def read(path: str, start: int | None = None, end: int | None = None) -> bytes:
    if not is_local(path):
        return filesystem(path).cat_file(path, start=start, end=end)
    # Through fsspec, this would be a quarter of the time for which the loader holds the GIL.
    with open(os.path.expanduser(path), "rb") as file:
        if start:
            file.seek(start)
        return file.read(-1 if end is None else end - (start or 0))


def read_text(path: str) -> str:
    try:
        return read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise not_utf8(path, error) from None


def not_utf8(path: str, error: UnicodeDecodeError) -> TigerError:
    near = bytes(error.object[max(0, error.start - 30) : error.start + 10])
    return TigerError(f"{path} is not UTF-8 text, at {near!r}. Save it as UTF-8.")


def read_json(path: str) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise TigerError(f"{path} is not valid JSON: {error}.") from None


def read_versioned(path: str, newest: int) -> dict[str, Any]:
    return versioned(read_json(path), path, newest)


def versioned(record: Any, path: str, newest: int) -> dict[str, Any]:
    """One of our own JSON files, refused if a later release wrote it."""
    if not isinstance(record, dict) or not isinstance(record.get("format"), int):
        raise TigerError(f"{path} was not written by tiger-gan. Check the path.")
    if record["format"] > newest:
        raise TigerError(f"{path} has format {record['format']}, and this release reads up to {newest}. Upgrade it.")
    return record


@contextmanager
def writing(path: str) -> Iterator[BinaryIO]:
    """A file that takes its name only if the block ends well."""
    if not is_local(path):  # by way of the local disk, so that a broken upload can be repeated
        with tempfile.NamedTemporaryFile(prefix="tiger-") as spool:
            yield spool  # type: ignore[misc]
            spool.flush()
            _upload(path, spool.name)
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = Path(f"{path}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or path  # a full disk's error does not say which
        raise
    finally:
        partial.unlink(missing_ok=True)


@_patient
def _upload(path: str, local: str) -> None:
    filesystem(path).put_file(local, path)


@_patient
def write(path: str, data: bytes) -> None:
    if is_local(path):
        with writing(path) as file:
            file.write(data)
    else:
        filesystem(path).pipe_file(path, data)


def write_json(path: str, value: Any) -> None:
    write(path, json.dumps(value, indent=1).encode() + b"\n")


@_patient
def remove(path: str) -> None:
    """A file, or a folder with all that is in it. (fsspec's `rm` would read brackets in a name as a pattern.)"""
    if not is_local(path):
        for file in filesystem(path).find(path):
            filesystem(path).rm_file(file)
    elif os.path.isdir(path) and not is_link(path):
        shutil.rmtree(path)
    else:
        Path(path).unlink(missing_ok=True)


def remove_if_empty(folder: str) -> None:
    if is_local(folder) and os.path.isdir(folder) and not os.listdir(folder):
        os.rmdir(folder)


def move(path: str, to: str) -> None:
    """Gives a small file, or a link, another name on the same storage."""
    if is_link(path):
        os.makedirs(os.path.dirname(to), exist_ok=True)
        os.replace(path, to)
    else:
        write(to, read(path))
        remove(path)


def unused_name(taken: Container[str], stem: str, ending: str) -> str:
    """`STEM.png`, or else `STEM_2.png` and so on."""
    names = (f"{stem}{f'_{copy}' if copy > 1 else ''}{ending}" for copy in count(1))
    return next(name for name in names if name not in taken)


def remove_partial(folder: str) -> None:
    """The unfinished files that a killed writer left in `folder`."""
    if is_local(folder):
        for file in Path(folder).rglob(f"*{PARTIAL}"):
            file.unlink()
