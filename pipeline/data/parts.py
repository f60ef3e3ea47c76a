"""One task's work: a part of the source becomes a shard, its marks and its receipt."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import storage
from ..distributed import cluster
from ..storage import streams
from .images import for_shard
from .options import Options
from .recaption import Lookup
from .receipts import MARKS, Receipt, marks_path, receipt_path
from .shards import Sample, write_shard
from .sources.lists import Links
from .sources.rows import Part, Rejected, Row, short_hash

REMOTE_READS = 16  # of single images on S3, at once


@dataclass(frozen=True)
class PartWriter:
    out: str
    options: Options
    threads: int
    lookup: Lookup | None

    def __call__(self, part: Part, name: str, digest: str, again: bool) -> Receipt:
        cluster.check_shared(f"{self.out}/index/plan.json")
        rejected: list[dict[str, Any]] = []
        marks = []

        def samples() -> Iterator[Sample]:
            for row, outcome in self._outcomes(part):
                if isinstance(outcome, Rejected):
                    extras = {"row": row.number, "may_pass": outcome.transient}
                    rejected.append(
                        {"source": row.source, "reason": str(outcome), **{k: v for k, v in extras.items() if v}}
                    )
                    continue
                by_key = short_hash(row.matched) if row.matched and not streams.is_web(row.matched) else 0
                marks.append(
                    (short_hash(outcome), short_hash(row.url or repr(row.captions)), by_key, bool(row.matched))
                )
                yield Sample(outcome, list(row.captions), row.source)

        record = {**write_shard(samples(), self.out, name), "rejected": rejected, "part": digest}
        if again and isinstance(part, Links):
            record["retried"] = part.numbers
        storage.write(marks_path(self.out, name), np.array(marks, MARKS).tobytes())
        storage.write_json(receipt_path(self.out, name), record)
        return Receipt.of(record)

    def _outcomes(self, part: Part) -> Iterable[tuple[Row, bytes | Rejected]]:
        rows = self.lookup.apply(part.rows()) if self.lookup else part.rows()
        if not isinstance(part, Links):
            return self._converted(rows)
        from .download import download

        listed = list(rows)
        return zip(listed, download(listed, self._convert, self.options.fetching, self.threads), strict=True)

    def _convert(self, row: Row) -> bytes:
        return for_shard(row, self.options.size, self.options.min_size)

    def _converted(self, rows: Iterator[Row]) -> Iterator[tuple[Row, bytes | Rejected]]:
        """In order. Files on S3 are fetched ahead, since a request takes longer than its image."""

        def outcome(row: Row, fetched: Future[bytes] | None) -> tuple[Row, bytes | Rejected]:
            try:
                return row, self._convert(replace(row, image=fetched.result()) if fetched else row)
            except Rejected as reason:
                return row, reason

        with ThreadPoolExecutor(REMOTE_READS) as readers, ThreadPoolExecutor(self.threads) as converters:
            coming: deque[Future[tuple[Row, bytes | Rejected]]] = deque()
            for row in rows:
                remote = isinstance(row.image, str) and not storage.is_local(row.image)
                coming.append(converters.submit(outcome, row, readers.submit(row.read) if remote else None))
                if len(coming) > REMOTE_READS + self.threads:
                    yield coming.popleft().result()
            yield from (future.result() for future in coming)
