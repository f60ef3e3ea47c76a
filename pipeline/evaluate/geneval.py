"""Writes images for GenEval's prompts, in the layout that its `evaluate_images.py` reads."""

import io
import json
from typing import Any

from .. import storage
from ..data.sources import text
from ..errors import TigerError
from ..progress import Progress

MAX_IMAGES = 1_000_000


def read_metadata(path: str) -> list[dict[str, Any]]:
    if not storage.is_file(path := storage.resolve(path)):
        raise TigerError(f"There is no file {path}. Name GenEval's prompts/evaluation_metadata.jsonl.")
    rows = []
    for number, line in enumerate(io.StringIO(text.decoded(storage.read(path), path), newline=None), start=1):
        try:
            rows += [_row(line)] if line.strip() else []
        except (ValueError, RecursionError):
            raise TigerError(
                f"{path}, line {number}, should be one JSON object with a `prompt`, a `tag` and a list to `include`, "
                "as in GenEval's evaluation_metadata.jsonl."
            ) from None
    if not rows:
        raise TigerError(f"{path} has no prompts. Name GenEval's evaluation_metadata.jsonl.")
    return rows


def _row(line: str) -> dict[str, Any]:
    match row := json.loads(line):
        case {"prompt": str(prompt), "tag": str(), "include": list()} if prompt.strip():
            return row
    raise ValueError


def write_geneval(model: str, prompts: str, out: str, seed: int, count: int, truncation: float | None) -> int:
    """Returns the number of images. A folder gets its `metadata.jsonl` last, so the scorer refuses half of one."""
    rows = read_metadata(prompts)
    if storage.is_file(out := storage.resolve(out)) or storage.names(out):  # the scorer would count what is there
        raise TigerError(f"{out} already holds something. Name a new or empty folder.")
    if (total := len(rows) * count) > MAX_IMAGES:
        raise TigerError(f"One command can write {MAX_IMAGES:,} images, not {total:,}. Ask for fewer.")
    from PIL import Image

    from ..data.grid import png
    from ..inference.sampler import Tiger

    images = Tiger.load(model).arrays([row["prompt"] for row in rows], seed, count, truncation)
    with Progress("GenEval", "image", total) as progress:
        for done, pixels in enumerate(images):
            index, sample = divmod(done, count)
            storage.write(f"{out}/{index:05d}/samples/{sample:05d}.png", png(Image.fromarray(pixels)))
            progress.show(done + 1)
    for index, row in enumerate(rows):
        storage.write(f"{out}/{index:05d}/metadata.jsonl", json.dumps(row).encode())
    return total
