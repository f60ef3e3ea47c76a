"""Works out what sharding a source takes, and whether a folder may hold it. Nothing is written."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import storage
from ..distributed import cluster
from ..errors import TigerError
from ..progress import Progress
from ..storage import lease
from .options import Options
from .recaption import SideTable
from .receipts import Receipt, read_receipts
from .shards import FORMAT
from .sources import open_source
from .sources.rows import Part, Source

FEW_TARS = 8  # that are counted sooner than Ray starts


@dataclass(frozen=True)
class Plan:
    source: Source
    table: SideTable | None
    out: str
    options: Options
    digests: dict[str, str]  # each shard's name -> the digest of its part and of all that changes its samples

    @cached_property
    def origin(self) -> str:
        """Names the dataset before it is written, as the fingerprint does afterwards."""
        return hashlib.sha256("".join(self.digests.values()).encode()).hexdigest()

    def so_far(self) -> tuple[dict[str, Receipt], dict[str, Any] | None]:
        """The finished shards, and the manifest if there is one. Refuses a folder that holds any other work."""
        receipts, path = read_receipts(self.out), f"{self.out}/manifest.json"
        done = {name: r for name, r in receipts.items() if r.part == self.digests.get(name, self.origin)}
        manifest = storage.read_versioned(path, FORMAT) if storage.is_file(path) else None
        if any(receipts[name].samples for name in receipts.keys() - done.keys()) or (
            manifest and (manifest["origin"] != self.origin or self.digests.keys() - done.keys())
        ):
            raise TigerError(f"{self.out} holds shards of another source, split or size. Name a new folder.")
        return done, manifest


def plan(source: str, out: str, options: Options) -> Plan:
    cluster.check_lasting(out := storage.resolve(out))
    taken = storage.is_file(out) or set(storage.names(out)) - {lease.NAME, "index"} or storage.names(f"{out}/index")
    if taken and not storage.is_file(f"{out}/index/plan.json"):
        raise TigerError(f"{out} already holds something else. Name a new or empty folder.")
    found, table = _open(source, options)
    ending = f"-{options.size}-{options.min_size}" + (f"-{table.digest()}" if table else "")
    with ThreadPoolExecutor(16) as pool:  # which would take in all of a list's parts at once
        digests = (pool.map if isinstance(found.parts, Sequence) else map)(lambda part: part.digest(), found.parts)
        work = Plan(found, table, out, options, {f"{i:06d}": digest + ending for i, digest in enumerate(digests)})
    work.so_far()
    return work


def survey(source: str, options: Options) -> dict[str, Any]:
    """What `--dry_run` prints."""
    found, _ = _open(source, options)
    if found.layout == "webdataset" and len(parts := list(found.parts)) > FEW_TARS:  # they must be read to the end
        counts = []
        with Progress("Counting", "tar", len(parts)) as progress:
            for count in cluster.TaskPool(len(parts)).each(_count, ((part,) for part in parts)):
                counts.append(count)
                progress.show(len(counts))
    else:
        counts = list(map(_count, found.parts))
    return {"layout": found.layout, "split": found.split, "rows": sum(counts), "shards": len(counts)}


def _count(part: Part) -> int:
    return part.count()


def _open(source: str, options: Options) -> tuple[Source, SideTable | None]:
    if not options.captions:
        return open_source(source, options.split, caption_column=options.caption_column), None
    found = open_source(source, options.split, needs_captions=False)
    return found, SideTable.open(options.captions, options.caption_column, found)
