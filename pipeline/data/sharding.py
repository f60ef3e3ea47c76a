"""Shards a whole source: one task a part, resumably, with the manifest written last."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .. import storage
from ..distributed import cluster
from ..errors import TigerError
from ..progress import Progress
from ..storage import lease
from . import changes, earlier, manifest, placeholders
from .parts import PartWriter
from .plan import Plan
from .receipts import Receipt, read_marks, remove_shard, still_failing, totals
from .selection import Selection
from .shards import FORMAT
from .sources import lists
from .sources.rows import Part

log = logging.getLogger(__name__)
FEW_PARTS = 4  # that are downloaded, or copied without their placeholders, on threads sooner than on a new Ray


def shard(work: Plan, retry: bool = True) -> dict[str, Any]:
    """Does what is left, and returns the manifest. With `retry`, a list's transient failures are tried again.

    What they bring goes into further shards. One that a manifest names never changes: a run may be reading it.
    """
    done, finished = work.so_far()
    if finished and (lost := next(changes.lost_shards(work.out, done.values()), None)):
        raise TigerError(
            f"{work.out}/{lost}.tar or its index is missing or cut short. Restore it; or delete manifest.json there, "
            "and the same command makes that shard again."
        )
    more = finished and (len(still_failing(done.values())) or len(done) > manifest.receipts_in(finished))
    if finished and (work.adopted or not (retry and more)):
        log.info("%s already holds these %s samples.", work.out, f"{finished['samples']:,}")
        return finished
    with lease.leased(work.out):
        done, finished = work.so_far()  # the folder's last holder may have gone on meanwhile
        for name in list(changes.lost_shards(work.out, done.values())):
            del done[name]
        _write_parts(work, done)
        marks = read_marks(work.out, done)
        unwanted = placeholders.find(marks.values(), work.source.downloads)
        published = {entry["name"] for entry in finished["shards"]} if finished else set()
        _take_out(work.out, unwanted, {name: marks[name] for name in marks.keys() - published}, done)
        kept = [part[~placeholders.among(part, unwanted)] for part in marks.values()] if work.table else []
        return manifest.finish(work, done, kept, finished)


def _write_parts(work: Plan, done: dict[str, Receipt]) -> None:
    failing = still_failing(done.values())
    first = 1 + max(map(int, [*work.digests, *done]), default=0)
    retries = [f"{first + i:06d}" for i in range(-(-len(failing) // lists.PART_ROWS))]
    _clear_unfinished(work, done, [*work.digests, *retries])
    if not (left := len(work.digests.keys() - done.keys()) + len(retries)):
        return
    fetching = work.options.fetching
    pool = _download_pool(left, fetching.per_host) if work.source.downloads else cluster.TaskPool(left)
    options = replace(work.options, fetching=replace(fetching, per_host=max(1, fetching.per_host // pool.size)))
    lookup = work.table.build(f"{work.out}/index/captions") if work.table else None
    if retries:
        log.info("%s links failed before for transient reasons, and are tried again.", f"{len(failing):,}")
    jobs = _jobs(work, set(done), retries, failing)
    with (
        Progress("Sharding", "shard", len(done) + left, len(done)) as progress,
        closing(
            pool.each(PartWriter(work.out, Selection(options, work.source.root), pool.threads, lookup), jobs)
        ) as receipts,
    ):
        rows, samples = totals(done.values())
        progress.show(len(done))
        for receipt in receipts:
            done[receipt.name] = receipt
            rows, samples = rows + receipt.new_rows, samples + receipt.samples
            progress.show(len(done), note=f"{samples:,} samples, {samples / max(rows, 1):.0%} of the rows")
            if receipt.name in work.digests and work.source.downloads:  # an outage shows in the newest shard
                manifest.check_yield(work, [receipt])
            elif receipt.name in work.digests and samples < fetching.min_yield * rows:
                manifest.check_yield(work, list(done.values()))


def _download_pool(parts: int, per_host: int) -> cluster.TaskPool:
    """A download mostly waits, so two share a processor. Each needs a connection to a host, which limits them."""
    pool = cluster.TaskPool(parts, cpus=0.5, small=parts <= FEW_PARTS, most=per_host)
    if pool.size < pool.room:
        log.warning(
            "%d tasks download at once, so that no host gets more connections than --per_host. "
            "If the hosts can bear it, --per_host %d uses all the CPUs.",
            pool.size,
            pool.room,
        )
    return pool


def _jobs(work: Plan, done: set[str], retries: list[str], failing: np.ndarray) -> Iterator[tuple[Part, str, str, bool]]:
    parts = work.source.parts
    if work.digests.keys() - done:
        unread = iter(parts)
        for name, digest in work.digests.items():
            part = next(unread, None)
            if not part or (
                isinstance(part, lists.Links) and name not in done and not digest.startswith(part.digest())
            ):
                raise TigerError("The source has changed since the job began. Run the command again.")
            if name not in done:
                yield part, name, digest, False
    if retries and isinstance(parts, lists.UrlList):
        for name, links in zip(retries, parts.only(map(int, failing)), strict=True):
            yield links, name, work.origin, True


def _clear_unfinished(work: Plan, done: dict[str, Receipt], names: list[str]) -> None:
    """Marks the folder as ours, and removes what an earlier try began and did not finish."""
    marker = f"{work.out}/index/plan.json"
    if storage.is_file(marker):
        storage.remove_partial(work.out)
        begun = {file.partition(".")[0] for folder in (work.out, f"{work.out}/index") for file in storage.names(folder)}
        for name in begun.intersection(storage.read_versioned(marker, FORMAT)["shards"]) - done.keys():
            remove_shard(work.out, name)
    reader = {} if earlier.is_earlier(work.out) else {"reader": earlier.READER}
    storage.write_json(marker, {"format": FORMAT, **reader, "shards": sorted({*names, *done})})


def _take_out(out: str, unwanted: np.ndarray, marks: dict[str, np.ndarray], done: dict[str, Receipt]) -> None:
    kept = {name: len(part) - placeholders.among(part, unwanted).sum() for name, part in marks.items()}
    if names := [(name,) for name in marks if done[name].stale or done[name].samples > kept[name]]:
        pool = cluster.TaskPool(len(names), small=len(names) <= FEW_PARTS)
        receipts = pool.each(partial(placeholders.take_out, out, unwanted), names)
        with Progress("Taking placeholders out", "shard", len(names)) as progress:
            for count, receipt in enumerate(receipts, start=1):
                done[receipt.name] = receipt
                progress.show(count)
