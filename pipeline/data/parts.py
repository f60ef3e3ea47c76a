"""One task's work: a part of the source becomes a shard, its marks and its receipt."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from .. import storage
from ..distributed import cluster
from ..storage import streams
from . import placeholders
from .images import for_shard
from .recaption import Lookup
from .receipts import Receipt, receipt_path
from .selection import Selection
from .shards import MARKS, Sample, files_path, marks_path, sums_path, write_shard
from .sources.lists import Links
from .sources.rows import HELD_OUT, Part, Rejected, Row, short_hash

REMOTE_READS = 16  # of single images on S3 or the hub, at once


class Converted(NamedTuple):
    jpg: bytes
    original: int  # a short hash of the file that it was made from


def loaded(rows: Iterator[Row]) -> Iterator[Row]:
    """The rows with their files in memory. Remote files are fetched ahead, since a request is slow."""
    first = list(islice(rows, REMOTE_READS))
    remote = any(isinstance(row.image, str) and streams.is_remote(row.image) for row in first)
    return _in_order(Row.loaded, chain(first, rows), REMOTE_READS if remote else 1)


def checksums(row: Row) -> tuple[int, int]:
    """Of a loaded row's file and of its text, by which a later edit of the source is found."""
    return short_hash(row.image) if isinstance(row.image, bytes) else 0, short_hash(ascii((row.captions, row.split)))


def _in_order[T](function: Callable[[Row], T], rows: Iterable[Row], threads: int) -> Iterator[T]:
    """`map` on threads, a bounded number of rows ahead."""
    if threads == 1:
        yield from map(function, rows)
        return
    with ThreadPoolExecutor(threads) as pool:
        coming: deque[Future[T]] = deque()
        for row in rows:
            coming.append(pool.submit(function, row))
            if len(coming) > 2 * threads:
                yield coming.popleft().result()
        yield from (future.result() for future in coming)


@dataclass(frozen=True)
class PartWriter:
    out: str
    selection: Selection
    threads: int
    lookup: Lookup | None

    def __call__(self, part: Part, name: str, digest: str, again: bool) -> Receipt:
        cluster.check_shared(f"{self.out}/index/plan.json")
        rejected: list[dict[str, Any]] = []
        marks, files, sums = [], [], list[tuple[int, int]]()

        def samples() -> Iterator[Sample]:
            for row, outcome in self._downloaded(part) if isinstance(part, Links) else self._converted(part, sums):
                if isinstance(outcome, Rejected):
                    extras = {"row": row.number, "may_pass": outcome.transient}
                    rejected.append(
                        {"source": row.source, "reason": str(outcome), **{k: v for k, v in extras.items() if v}}
                    )
                    continue
                by_key = short_hash(row.matched) if row.matched and not streams.is_web(row.matched) else 0
                marks.append((short_hash(outcome.jpg), placeholders.origin(row), by_key, bool(row.matched)))
                files.append(outcome.original)
                yield Sample(outcome.jpg, list(row.captions), row.source)

        record = {**write_shard(samples(), self.out, name), "rejected": rejected, "part": digest}
        if again and isinstance(part, Links):
            record["retried"] = part.numbers
        storage.write(marks_path(self.out, name), np.array(marks, MARKS).tobytes())
        storage.write(files_path(self.out, name), np.array(files, "<u8").tobytes())
        if sums:
            storage.write(sums_path(self.out, name), np.array(sums, "<u8").tobytes())
        storage.write_json(receipt_path(self.out, name), record)
        return Receipt.of(record)

    def _chosen(self, rows: Iterator[Row]) -> Iterator[Row]:
        return map(self.selection.before_reading, self.lookup.apply(rows) if self.lookup else rows)

    def _downloaded(self, part: Links) -> Iterable[tuple[Row, Converted | Rejected]]:
        from .download import download

        rows = list(self._chosen(part.rows()))
        return zip(rows, download(rows, self._convert, self.selection.options.fetching, self.threads), strict=True)

    def _converted(self, part: Part, sums: list[tuple[int, int]]) -> Iterator[tuple[Row, Converted | Rejected]]:
        def rows() -> Iterator[Row]:
            for row in loaded(part.rows()):
                sums.append(checksums(row))
                yield row

        def outcome(row: Row) -> tuple[Row, Converted | Rejected]:
            try:
                return row, self._convert(row)
            except Rejected as reason:
                return row, reason

        return _in_order(outcome, self._chosen(rows()), self.threads)

    def _convert(self, row: Row) -> Converted:
        data, options = row.read(), self.selection.options
        self.selection.check_size(row)
        if self.selection.is_held_out(data):
            raise Rejected(HELD_OUT)
        return Converted(for_shard(row, options.size, options.min_size), short_hash(data))
