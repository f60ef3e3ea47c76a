"""Shards a whole source on Ray: one task a part, resumably, with the manifest written last."""

import hashlib
import json
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from .. import cluster, storage
from ..errors import TigerError
from ..progress import Progress
from .shards import FORMAT, index_path, tar_path, write_shard
from .sources.rows import Part, Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sharding:
    source: Source
    out: str
    size: int
    min_size: int
    digests: dict[str, str]  # each shard's name -> the digest of its part and the sizes
    done: dict[str, dict[str, Any]]  # receipts of the shards that are finished already
    manifest: dict[str, Any] | None  # if all of them are

    @property
    def origin(self) -> str:
        """Names the data set before it is written, as the fingerprint does afterwards."""
        return hashlib.sha256("".join(self.digests.values()).encode()).hexdigest()


def plan(source: Source, out: str, size: int, min_size: int) -> Sharding:
    """Works out what is left to do. Refuses a folder that holds anything but this same work, and changes nothing."""
    out = storage.resolve(out)
    if storage.is_file(out) or (storage.names(out) and not storage.is_file(f"{out}/index/plan.json")):
        raise TigerError(f"{out} already holds something else. Name a new or empty folder.")
    with ThreadPoolExecutor(16) as pool:
        parts = pool.map(lambda part: f"{part.digest()}-{size}-{min_size}", source.parts)
        digests = {f"{number:06d}": digest for number, digest in enumerate(parts)}
        names = [name for file in storage.names(f"{out}/index") if (name := file.removesuffix(".json")).isdigit()]
        receipts = dict(zip(names, pool.map(lambda name: storage.read_json(_receipt(out, name)), names), strict=True))
    done = {name: receipt for name, receipt in receipts.items() if receipt["part"] == digests.get(name)}
    finished = storage.is_file(f"{out}/manifest.json")
    if any(receipts[name]["samples"] for name in receipts.keys() - done.keys()) or (
        finished and not receipts.keys() == done.keys() == digests.keys()
    ):
        raise TigerError(f"{out} holds shards of another source, split or size. Name a new folder.")
    manifest = storage.read_versioned(f"{out}/manifest.json", FORMAT) if finished else None
    return Sharding(source, out, size, min_size, digests, done, manifest)


def shard(work: Sharding) -> dict[str, Any]:
    """Does what the plan has left, and returns the manifest."""
    if work.manifest:
        log.info("%s already holds these %s samples.", work.out, f"{work.manifest['samples']:,}")
        return work.manifest
    ray = cluster.connect()
    _clear_unfinished(work)
    task = ray.remote(_write_part)
    pending = [
        task.remote(part, digest, work.out, name, work.size, work.min_size)
        for part, (name, digest) in zip(work.source.parts, work.digests.items(), strict=True)
        if name not in work.done
    ]
    receipts = dict(work.done)
    with Progress("Sharding", "shard", len(work.digests), len(receipts)) as progress:
        while pending:
            ready, pending = ray.wait(pending)
            receipt = cluster.get(ready[0])
            receipts[receipt["name"]] = receipt
            progress.show(len(receipts))
    return _finish(work, [receipts[name] for name in work.digests])


def _receipt(out: str, name: str) -> str:
    return f"{out}/index/{name}.json"


def _clear_unfinished(work: Sharding) -> None:
    """Marks the folder as ours, and removes what an earlier try began and did not finish."""
    marker = f"{work.out}/index/plan.json"
    if storage.is_file(marker):
        storage.remove_partial(work.out)
        for name in storage.read_versioned(marker, FORMAT)["shards"]:
            if name not in work.done:
                for path in (_receipt, tar_path, index_path):
                    storage.remove(path(work.out, name))
    storage.write_json(marker, {"format": FORMAT, "shards": list(work.digests)})


def _write_part(part: Part, digest: str, out: str, name: str, size: int, min_size: int) -> dict[str, Any]:
    cluster.check_shared(f"{out}/index/plan.json")
    receipt = {**write_shard(part.rows(), out, name, size, min_size), "part": digest}
    if not receipt["samples"]:
        storage.remove(tar_path(out, name))
        storage.remove(index_path(out, name))
    storage.write_json(_receipt(out, name), receipt)
    return receipt


def _finish(work: Sharding, receipts: list[dict[str, Any]]) -> dict[str, Any]:
    rejected = [row for receipt in receipts for row in receipt["rejected"]]
    reasons = dict(sorted(Counter(row["reason"] for row in rejected).items()))
    summary = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items()) or "none"
    shards = [{key: r[key] for key in ("name", "samples", "size", "sha256")} for r in receipts if r["samples"]]
    storage.write(f"{work.out}/rejected.jsonl", "".join(json.dumps(row) + "\n" for row in rejected).encode())
    if not shards:
        if reasons.keys() == {"no caption"}:
            raise TigerError("The source has pictures but no captions. Each needs a .txt, or a .json with `caption`.")
        raise TigerError(f"The source has no usable row (rejected: {summary}). See {work.out}/rejected.jsonl.")
    samples = sum(shard["samples"] for shard in shards)
    manifest = {
        "format": FORMAT,
        "layout": work.source.layout,
        "split": work.source.split,
        "picture_size": work.size,
        "min_size": work.min_size,
        "rows": samples + len(rejected),
        "samples": samples,
        "rejected": reasons,
        "fingerprint": hashlib.sha256("".join(shard["sha256"] for shard in shards).encode()).hexdigest(),
        "origin": work.origin,
        "shards": shards,
    }
    storage.write_json(f"{work.out}/manifest.json", manifest)
    log.info("Wrote %s samples to %s. Rejected: %s.", f"{samples:,}", work.out, summary)
    return manifest
