"""Works out what sharding a source takes, and whether a folder may hold it. No sample is written."""

import hashlib
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from .. import storage
from ..distributed import cluster
from ..errors import TigerError
from ..progress import Progress
from ..storage import lease
from . import changes, earlier
from .opening import open_with
from .options import Options, default_min_size
from .recaption import SideTable
from .receipts import Receipt, read_receipts
from .shards import FORMAT, Shards
from .sources.rows import Part, Source

log = logging.getLogger(__name__)
FEW_TARS = 8  # that are counted sooner than Ray starts


@dataclass(frozen=True)
class Plan:
    source: Source
    table: SideTable | None
    out: str
    options: Options
    digests: dict[str, str]  # each shard's name -> the digest of its part and of all that changes its samples
    adopted: str | None = None  # the origin of finished shards that an earlier release made of this source

    @cached_property
    def origin(self) -> str:
        """Names the dataset before it is written, as the fingerprint does afterwards."""
        return self.adopted or hashlib.sha256("".join(self.digests.values()).encode()).hexdigest()

    def so_far(self) -> tuple[dict[str, Receipt], dict[str, Any] | None]:
        """The finished shards, and the manifest if there is one. Refuses a folder that holds any other work."""
        receipts, path = read_receipts(self.out), f"{self.out}/manifest.json"
        done = {name: r for name, r in receipts.items() if r.part == self.digests.get(name, self.origin)}
        manifest = storage.read_versioned(path, FORMAT) if storage.is_file(path) else None
        if self.adopted:
            return receipts, manifest
        if any(receipts[name].samples for name in receipts.keys() - done.keys()) or (
            manifest and (manifest["origin"] != self.origin or self.digests.keys() - done.keys())
        ):
            raise TigerError(f"{self.out} holds shards of another source, or of other options. Name a new folder.")
        return done, manifest


def plan(source: str, out: str, options: Options) -> Plan:
    cluster.check_lasting(out := storage.resolve(out))
    taken = storage.is_file(out) or set(storage.names(out)) - {lease.NAME, "index"} or storage.names(f"{out}/index")
    if taken and not storage.is_file(f"{out}/index/plan.json"):
        raise TigerError(f"{out} already holds something else. Name a new or empty folder.")
    if earlier.is_earlier(out):
        return _continued(source, out, options)
    work = _plan(source, out, options)
    done, _ = work.so_far()
    if isinstance(work.source.parts, Sequence):
        parts = zip(work.digests, work.source.parts, strict=True)
        changes.check_unchanged(out, ((name, part) for name, part in parts if name in done))
    return work


def _plan(source: str, out: str, options: Options, ask_hub: bool = True) -> Plan:
    options = replace(options, min_size=options.min_size or default_min_size(options.size))
    found, table = open_with(source, options, ask_hub)
    ending = f"-{options.size}-{options.min_size}" + (f"-{table.digest()}" if table else "")
    # A part's digest covers what these change, but not in a tar; and the table's digest covers the table.
    covered = {"captions", "caption_column"} if table or found.layout != "webdataset" else set()
    choices = {name: value for name, value in options.choices().items() if name not in covered}
    if found.layout == "webdataset" and options.split and not found.split:
        choices["split"] = options.split.lower()
    ending += f"-{hashlib.sha256(repr(choices).encode()).hexdigest()[:16]}" if choices else ""
    with ThreadPoolExecutor(16) as pool:  # which would take in all of a list's parts at once
        digests = (pool.map if isinstance(found.parts, Sequence) else map)(lambda part: part.digest(), found.parts)
        return Plan(found, table, out, options, {f"{i:06d}": digest + ending for i, digest in enumerate(digests)})


def _continued(source: str, out: str, options: Options) -> Plan:
    """For a folder that release 0.1.0 began. A run may have trained on its shards, so they stay as they are."""
    shards = Shards(out) if storage.is_file(f"{out}/manifest.json") else None
    options = replace(options, min_size=options.min_size or 64)
    try:
        work = _plan(source, out, options, ask_hub=False)
    except TigerError:  # this release may ask about splits that that one chose among, or did not see
        if not shards or options.split:
            raise
        work = _plan(source, out, replace(options, split=shards.manifest["split"] or "all"), ask_hub=False)
    if shards and shards.origin != work.origin and work.source.layout != "webdataset":
        whole, _ = open_with(source, replace(options, split="all"), ask_hub=False)
        if earlier.has_options(shards, options, work.table) and earlier.came_from(shards, whole):
            work = replace(work, adopted=shards.origin)
    work.so_far()
    log.warning(
        "%s was sharded by an earlier release, and is kept as it is. That release kept padding, and could miss images "
        "and split columns. For a new run, shard into a new folder.",
        out,
    )
    return work


def survey(source: str, options: Options) -> dict[str, Any]:
    """What `--dry_run` prints."""
    found, _ = open_with(source, options)
    if found.layout == "webdataset" and len(parts := list(found.parts)) > FEW_TARS:  # they must be read to the end
        counts = []
        with Progress("Counting", "tar", len(parts)) as progress:
            for count in cluster.TaskPool(len(parts)).each(_count, ((part,) for part in parts)):
                counts.append(count)
                progress.show(len(counts))
    else:
        counts = list(map(_count, found.parts))
    facts = {"layout": found.layout, "split": found.split, "rows": sum(counts), "shards": len(counts)}
    return facts | ({"left_out": found.left_out} if found.left_out else {})


def _count(part: Part) -> int:
    return part.count()
