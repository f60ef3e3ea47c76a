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
from .receipts import Receipt, last_tries, receipt_path, still_failing, totals
from .shards import FORMAT, MARKS, fingerprint, index_path, tar_path
from .sources.rows import AMBIGUOUS, BY_CHOICE, FILTERED, HELD_OUT, OTHER_SPLIT

log = logging.getLogger(__name__)
TELLING_ROWS = 200  # the fewest whose yield is judged while a job runs, or for downloads
TELLING_FILES = 10  # and at the end, for any other source
REMEDIES = {
    "no caption": "The images have no captions. Each needs a .txt or a .json with `caption` under its own name; "
    "or give --caption_column, --captions or --caption_template.",
    "missing picture": "The captions name images that are not there. Name the folder that holds both.",
    "broken picture": "The files are not images: perhaps error pages, or Git LFS pointers.",
    "unsupported format": "Convert the images to JPEG or PNG.",
    AMBIGUOUS: "Several images or caption files share a name. Choose with --caption_column, or give --captions.",
    OTHER_SPLIT: "Name a split, or `all`, with --split.",
    FILTERED: "No row meets --where.",
    HELD_OUT: "Lower --hold_out.",
    "private address": "If the addresses are your own, give --allow_private.",
    "too small": "Lower --min_size.",
}


def receipts_in(manifest: dict[str, Any]) -> float:
    return manifest.get("receipts", float("inf"))


def summary(reasons: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in Counter(reasons).most_common()) or "none"


def check_yield(work: Plan, receipts: list[Receipt], fewest: int = TELLING_ROWS) -> None:
    """Rows that the user chose to leave out do not count."""
    (rows, samples), least = totals(receipts), work.options.fetching.min_yield
    rows -= sum(receipt.by_choice for receipt in receipts)
    if rows < fewest or samples >= least * rows:
        return
    reasons = Counter(row["reason"] for row in _rejected(work.out, receipts) if row["reason"] not in BY_CHOICE)
    if work.source.downloads:
        what, remedy = "links gave an image", _remedy(reasons, "broken picture") or "Check the network."
        remedy += " If the links are that dead, lower --min_yield. The same command retries the transient failures."
    else:
        what, remedy = "rows gave a sample", f"{_remedy(reasons) or ''} If that is expected, lower --min_yield."
    raise TigerError(
        f"The yield has collapsed: {samples:,} of {rows:,} {what}, under {least:.0%} "
        f"(rejected: {summary(reasons)}). {remedy.strip()}"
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
    check_yield(work, receipts, TELLING_ROWS if work.source.downloads else TELLING_FILES)
    shards = [{"name": r.name, "samples": r.samples, "size": r.size, "sha256": r.sha256} for r in receipts if r.samples]
    former = {**before.get("earlier", {}), before["fingerprint"]: len(before["shards"])} if before else {}
    former.pop(fingerprint(shards), None)
    manifest = {
        "format": FORMAT,
        "layout": work.source.layout,
        "split": work.source.split,
        "picture_size": work.options.size,
        "min_size": work.options.min_size,
        "rows": rows,
        "samples": samples,
        "rejected": dict(sorted(reasons.items())),
        **({"left_out": work.source.left_out} if work.source.left_out else {}),
        **({"recaptioned": _recaptioned(work.table.path, marks, samples)} if work.table else {}),
        "fingerprint": fingerprint(shards),
        **({"earlier": former} if former else {}),
        "origin": work.origin,
        "receipts": len(receipts),
        "shards": shards,
    }
    storage.write_json(f"{work.out}/manifest.json", manifest)
    inside = work.source.split or (reasons[OTHER_SPLIT] and (work.options.split or "train"))  # of the tars
    split = f"split {inside}" if inside else "with no splits"
    log.info("Read the source as %s, %s. Left out: %s.", work.source.layout, split, summary(work.source.left_out))
    log.info(
        "Wrote %s samples to %s, %.1f%% of the rows. Rejected: %s.",
        f"{samples:,}",
        work.out,
        100 * samples / rows,
        summary(reasons),
    )
    if failing := len(still_failing(receipts)):
        log.info("%s links failed for transient reasons. `tiger shard` again tries only those.", f"{failing:,}")
    return manifest


def _rejected(out: str, receipts: list[Receipt]) -> Iterator[dict[str, Any]]:
    """The rejected rows, without those that a later shard tried again."""
    last = last_tries(receipts)
    for receipt in receipts:
        if receipt.rows > receipt.samples:
            for row in storage.read_json(receipt_path(out, receipt.name))["rejected"]:
                if not row.get("may_pass") or last[row["row"]] <= int(receipt.name):
                    yield row


def _remedy(reasons: Counter[str], but: str = "") -> str | None:
    """For the most common reason."""
    if not reasons:
        return "It is empty."
    reason = reasons.most_common(1)[0][0]
    return None if reason == but else REMEDIES.get(reason)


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
