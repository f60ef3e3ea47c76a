"""Reads JSON as a table: JSON Lines, an array of objects, COCO's and Karpathy's files, or a map from file names."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ...errors import TigerError
from .columns import Columns, Record, among, plain

Numbered = Iterable[tuple[int, Any]]
MAX_DEPTH = 100  # Python's own limit depends on the thread's stack, and is more than can be sent to a worker


def parsed(text: str) -> Any:
    """Raises ValueError for anything that is not JSON, or is nested too deep."""
    try:
        document = json.loads(text)
        if text.count("[") + text.count("{") <= MAX_DEPTH or not _too_deep(document):
            return document
    except RecursionError:
        pass
    raise ValueError("it is nested too deep")


def _too_deep(document: Any) -> bool:
    level: list[Any] = [[document]]
    for _ in range(1 + MAX_DEPTH):
        inside = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for values in inside for inner in values if isinstance(inner, (dict, list))]
    return bool(level)


def in_lines(lines: Iterable[str], path: str) -> Numbered:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                yield number, parsed(line)
            except ValueError:
                yield number, None


def in_document(text: str, path: str, columns: Columns) -> Numbered:
    try:
        return enumerate(_objects(parsed(text), columns), start=1)
    except ValueError as error:
        raise TigerError(f"{path} is not valid JSON: {error}.") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise TigerError(f"{path} is not in COCO's caption format ({error!r}). Correct it.") from None


def _objects(document: Any, columns: Columns) -> list[Any]:
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    tables = {key: v for key, v in document.items() if v and isinstance(v, list) and isinstance(v[0], dict)}
    if {"images", "annotations"} <= tables.keys():
        images = {image["id"]: image for image in tables["images"]}
        return [note | images[note["image_id"]] for note in tables["annotations"]]
    if among(document, columns.names) and not tables.keys() & among(document, columns.names):
        return [document]
    if len(tables) == 1:
        return next(iter(tables.values()))
    if not columns.names:
        return [item for key in columns.captions_in(list(document)) for item in [{"text": document[key]}]] or [document]
    name = columns.names[0][0] if columns.usual != "url" else "filename"
    return [{name: key, **(value if isinstance(value, dict) else {"text": value})} for key, value in document.items()]


def records(objects: Numbered, path: str, columns: Columns) -> Iterator[Record]:
    """Objects may differ in their keys, since a caption that is null is often left out. Some object must have one."""
    lenient, captioned = replace(columns, needs_captions=False), False
    keys, name, caption, kept = None, "", None, list[str]()
    for number, record in objects:
        if isinstance(record, str) and not columns.names:
            record = {"text": record}
        if not isinstance(record, dict):
            raise TigerError(f"{path}, line {number}, is not one whole JSON object. Write one object for each row.")
        if record.keys() != keys:
            keys, kept = record.keys(), columns.kept(record)
            name, caption = lenient.pick(list(record), f"{path}, line {number},")
            captioned = captioned or caption is not None
        yield number, record.get(name), record.get(caption), {plain(key): record[key] for key in kept}
    if keys is not None and not captioned:
        columns.caption_in(list(keys), path)
