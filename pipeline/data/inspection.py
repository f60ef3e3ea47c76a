"""Reads every byte of a dataset as stock webdataset does, and says what is in it."""

import io
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .. import storage
from ..distributed import cluster
from ..errors import TigerError
from ..progress import Progress
from .grid import captioned_grid, png
from .manifest import summary
from .shards import Shards, fingerprint, read_shard

SHEET_IMAGES = 24
TOKENIZED = 2000  # samples whose captions are measured in tokens
SMALL_BYTES = 2**30  # of shards that are read sooner than Ray starts


def inspect_shards(shards: Shards, sheet: str) -> Iterator[str]:
    """The report's lines. Damage is an error, after them."""
    manifest, entries = shards.manifest, shards.manifest["shards"]
    size, faults, words = sum(entry["size"] for entry in entries), [], Counter[int]()
    yield f"Shards      {len(entries):,} in {shards.root}, {size / 1e6:,.1f} MB, at {shards.image_size} px"
    yield f"Source      {manifest['layout']}" + (f", split {manifest['split']}" if manifest["split"] else "")
    yield f"Rows        {manifest['rows']:,}"
    yield f"Samples     {shards.samples:,} ({shards.samples / manifest['rows']:.1%})"
    yield f"Rejected    {summary(manifest['rejected'])}"
    if manifest.get("left_out"):
        yield f"Left out    {summary(manifest['left_out'])}"
    if "recaptioned" in manifest:
        yield f"Recaptioned {manifest['recaptioned']:,}"
    counted = sum(entry["samples"] for entry in entries), manifest["rows"] - sum(manifest["rejected"].values())
    if fingerprint(entries) != shards.fingerprint or counted != (shards.samples, shards.samples):
        faults.append(f"{shards.root}/manifest.json does not add up. Restore it.")
    pool = cluster.TaskPool(len(entries), small=size < SMALL_BYTES)
    with Progress("Verifying", "shard", len(entries)) as progress:
        for done, found in enumerate(pool.each(partial(_verify, shards.root), ((e,) for e in entries)), start=1):
            faults.append(found) if isinstance(found, str) else words.update(found)
            progress.show(done)
    if faults:
        more = [f"And {len(faults) - 20:,} more."] if faults[20:] else []
        raise TigerError("\n".join(sorted(faults)[:20] + more))
    spread = np.quantile(list(words), [0, 0.5, 0.95, 1], method="inverted_cdf", weights=list(words.values()))
    yield f"Captions    {words.total():,}; words: least {{}}, median {{}}, 95% within {{}}, most {{}}".format(*spread)
    yield from _sampled(shards, sheet)
    yield "Verified    every shard's checksum, and every sample's"


def _verify(root: str, entry: dict[str, Any]) -> Counter[int] | str:
    """How many captions have each number of words, or what is wrong."""
    try:
        return Counter(len(caption.split()) for sample in read_shard(root, entry) for caption in sample.captions)
    except TigerError as error:
        return str(error)


def _sampled(shards: Shards, sheet: str) -> Iterator[str]:
    from .tokens import CONTEXT, token_numbers

    samples = shards.some(TOKENIZED)
    captions = [caption for sample in samples for caption in sample.captions]
    cut = sum(len(token_numbers(caption)) + 2 > CONTEXT for caption in captions)
    yield f"            {cut / len(captions):.1%} run past CLIP's {CONTEXT} tokens (in {len(samples):,} samples)"
    shown = samples[:SHEET_IMAGES]
    images = [np.asarray(ImageOps.fit(Image.open(io.BytesIO(sample.jpg)), (256, 256))) for sample in shown]
    storage.write(sheet, png(captioned_grid([sample.captions[0] for sample in shown], images, columns=6)))
    yield f"Images      {sheet}"
