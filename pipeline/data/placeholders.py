"""Finds the "photo unavailable" images that dead links serve, across all the shards, and takes them out."""

from collections.abc import Iterable, Iterator

import numpy as np

from .. import storage
from .receipts import Receipt, receipt_path
from .shards import MARKS, Sample, read_shard, write_shard
from .sources.rows import Row, short_hash

COPIES = 8  # of one image under different URLs
CAPTIONS = 100  # of one image that has no URL. Fewer may be a row for each of its captions
NO_URL = 2**32  # an `origin` below this is a hash of captions
TIMES_USUAL = 4  # for sources that have a row for each of an image's captions


def origin(row: Row) -> int:
    """What tells one copy of an image from another: its URL, or else its captions."""
    return short_hash(row.url) | NO_URL if row.url else short_hash(repr(row.captions)) % NO_URL


def find(marks: Iterable[np.ndarray], downloads: bool) -> np.ndarray:
    """The hashes of the images that come far too often."""
    marks = [np.empty(0, MARKS), *marks]
    images, counts = np.unique(np.concatenate([part["picture"] for part in marks]), return_counts=True)
    # With the 1 added, a host that serves nothing but one image is no norm.
    counts_seen = np.append(counts, 1) if downloads or not len(counts) else counts
    least = max(COPIES, TIMES_USUAL * np.quantile(counts_seen, 0.5, method="lower"))
    common = images[counts >= least]
    suspects = np.concatenate([part[among(part, common)] for part in marks])
    distinct = np.unique(suspects[["picture", "origin"]])
    found = []
    for kind, fewest in ((distinct["origin"] >= NO_URL, least), (distinct["origin"] < NO_URL, max(least, CAPTIONS))):
        images, origins = np.unique(distinct["picture"][kind], return_counts=True)
        found.append(images[origins >= fewest])
    return np.unique(np.concatenate(found))


def among(marks: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Which samples' images are among the sorted `hashes`."""
    return np.searchsorted(hashes, marks["picture"], "left") < np.searchsorted(hashes, marks["picture"], "right")


def take_out(out: str, placeholders: np.ndarray, name: str) -> Receipt:
    """Copies the shard without them. Killed at any point, it can be run again."""
    record, unwanted = storage.read_json(receipt_path(out, name)), set(placeholders.tolist())

    def kept() -> Iterator[Sample]:
        dropped = []
        for sample in read_shard(out, record, verify=not record.get("stale")):
            if short_hash(sample.jpg) in unwanted:
                dropped.append({"source": sample.source, "reason": "placeholder"})
            else:
                yield sample
        if not record.get("stale"):  # before the new tar takes the old one's place, and the names are lost
            record.update(stale=True, rejected=record["rejected"] + dropped)
            storage.write_json(receipt_path(out, name), record)

    record.update(write_shard(kept(), out, name))
    del record["stale"]
    storage.write_json(receipt_path(out, name), record)
    return Receipt.of(record)
