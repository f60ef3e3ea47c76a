"""Accounts for every row, and writes the manifest that says the shards are finished."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .. import storage
from ..errors import TigerError
from .plan import Plan
from .receipts import MARKS, Receipt, last_tries, receipt_path, still_failing, totals
from .shards import FORMAT, fingerprint, index_path, tar_path

log = logging.getLogger(__name__)
TELLING_ROWS = 200  # the fewest whose yield is judged
REMEDIES = {
    "no caption": "The images have no captions. In a tar, each needs a .txt, or a .json with `caption`.",
    "private address": "If the addresses are your own, give --allow_private.",
    "too small": "Lower --min_size.",
}


def receipts_in(manifest: dict[str, Any]) -> float:
    return manifest.get("receipts", float("inf"))


def summary(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in Counter(reasons).most_common()) or "none"


def check_yield(work: Plan, receipts: list[Receipt]) -> None:
    (rows, samples), least = totals(receipts), work.options.fetching.min_yield
    if work.source.downloads and rows >= TELLING_ROWS and samples < least * rows:
        reasons = Counter(row["reason"] for row in _rejected(work.out, receipts))
        remedy = _remedy(reasons) or "Check the network; or, if the links are that dead, lower --min_yield."
        raise TigerError(
            f"The yield has collapsed: {samples:,} of {rows:,} links gave an image, under {least:.0%} "
            f"(rejected: {summary(reasons)}). {remedy} The same command goes on, and tries again what may have passed."
        )


def finish(
    work: Plan, done: dict[str, Receipt], marks: list[np.ndarray], before: dict[str, Any] | None
) -> dict[str, Any]:
    receipts, reasons = [done[name] for name in sorted(done)], Counter[str]()
    rows, samples = totals(receipts)
    with storage.writing(f"{work.out}/rejected.jsonl") as file:
        for row in _rejected(work.out, receipts):
            reasons[row["reason"]] += 1
            file.write(json.dumps(row).encode() + b"\n")
    assert rows == samples + reasons.total()
    for name in [receipt.name for receipt in receipts if not receipt.samples]:
        storage.remove(tar_path(work.out, name))
        storage.remove(index_path(work.out, name))
    storage.remove(f"{work.out}/index/captions")
    if not samples:
        remedy = _remedy(reasons) or f"See {work.out}/rejected.jsonl."
        raise TigerError(f"The source has no usable row (rejected: {summary(reasons)}). {remedy}")
    check_yield(work, receipts)
    shards = [{"name": r.name, "samples": r.samples, "size": r.size, "sha256": r.sha256} for r in receipts if r.samples]
    manifest = {
        "format": FORMAT,
        "layout": work.source.layout,
        "split": work.source.split,
        "picture_size": work.options.size,
        "min_size": work.options.min_size,
        "rows": rows,
        "samples": samples,
        "rejected": dict(sorted(reasons.items())),
        **({"recaptioned": _recaptioned(work.table.path, marks, samples)} if work.table else {}),
        "fingerprint": fingerprint(shards),
        **({"earlier": {**before.get("earlier", {}), before["fingerprint"]: len(before["shards"])}} if before else {}),
        "origin": work.origin,
        "receipts": len(receipts),
        "shards": shards,
    }
    storage.write_json(f"{work.out}/manifest.json", manifest)
    log.info(
        "Wrote %s samples to %s, %.1f%% of the rows. Rejected: %s.",
        f"{samples:,}",
        work.out,
        100 * samples / rows,
        summary(reasons),
    )
    if failing := len(still_failing(receipts)):
        log.info("%s links failed for reasons that may pass. `tiger shard` again tries only those.", f"{failing:,}")
    return manifest


def _rejected(out: str, receipts: list[Receipt]) -> Iterator[dict[str, Any]]:
    """Without the rows that a later shard tried again."""
    last = last_tries(receipts)
    for receipt in receipts:
        if receipt.rows > receipt.samples:
            for row in storage.read_json(receipt_path(out, receipt.name))["rejected"]:
                if not row.get("may_pass") or last[row["row"]] <= int(receipt.name):
                    yield row


def _remedy(reasons: Counter[str]) -> str | None:
    return REMEDIES.get(reasons.most_common(1)[0][0]) if reasons else "It is empty."


def _recaptioned(table: str, marks: list[np.ndarray], samples: int) -> int:
    marks = [np.empty(0, MARKS), *marks]
    keys = np.concatenate([part["by_key"][part["by_key"] > 0] for part in marks])
    if shared := len(keys) - len(np.unique(keys)):
        raise TigerError(
            f"{shared:,} images share their key with another, so {table} cannot say whose its captions are. "
            "Give it URLs or whole file names, and name a new folder."
        )
    if not (count := sum(int(part["recaptioned"].sum()) for part in marks)):
        raise TigerError(f"No key or URL in {table} is an image's. Correct the table, and name a new folder.")
    log.info("%s samples have the table's captions, and %s keep their own.", f"{count:,}", f"{samples - count:,}")
    return count
