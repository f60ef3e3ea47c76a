"""Receipts: a record of each finished shard, written after it, from which sharding resumes."""

from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .. import storage
from .shards import MARKS, files_path, index_path, marks_path, sums_path, tar_path
from .sources.rows import BY_CHOICE


def receipt_path(out: str, name: str) -> str:
    return f"{out}/index/{name}.json"


def remove_shard(out: str, name: str) -> None:
    for path in (receipt_path, marks_path, sums_path, files_path, tar_path, index_path):
        storage.remove(path(out, name))


@dataclass(frozen=True)
class Receipt:
    """A receipt in memory. It leaves out the rejected rows, of which a long list has millions."""

    name: str
    part: str  # the digest of its part; of the whole source, if it tried rows again
    samples: int
    rows: int
    size: int
    sha256: str
    transient: np.ndarray  # the numbers of rows that failed for a reason that may pass
    retried: np.ndarray  # the numbers of the rows that it tried again
    stale: bool  # its placeholders are being taken out
    by_choice: int  # rows that the user's split, filter or held-out share left out

    @property
    def new_rows(self) -> int:
        return self.rows - len(self.retried)

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        return cls(
            **{key: record[key] for key in ("name", "part", "samples", "size", "sha256")},
            rows=record["samples"] + len(record["rejected"]),
            transient=np.array([row["row"] for row in record["rejected"] if row.get("may_pass")], np.int64),
            retried=np.array(record.get("retried", ()), np.int64),
            stale=record.get("stale", False),
            by_choice=sum(row["reason"] in BY_CHOICE for row in record["rejected"]),
        )


def totals(receipts: Collection[Receipt]) -> tuple[int, int]:
    """Rows and samples."""
    return sum(receipt.new_rows for receipt in receipts), sum(receipt.samples for receipt in receipts)


def read_receipts(out: str) -> dict[str, Receipt]:
    names = [name for file in storage.names(f"{out}/index") if (name := file.removesuffix(".json")).isdigit()]
    with ThreadPoolExecutor(16) as pool:
        receipts = pool.map(lambda name: Receipt.of(storage.read_json(receipt_path(out, name))), names)
        return dict(zip(names, receipts, strict=True))


def read_marks(out: str, names: Iterable[str]) -> dict[str, np.ndarray]:
    """Shards from before there were marks have none."""
    present = set(storage.names(f"{out}/index"))
    names = [name for name in names if f"{name}.marks" in present]
    with ThreadPoolExecutor(16) as pool:
        files = pool.map(lambda name: np.frombuffer(storage.read(marks_path(out, name)), MARKS), names)
        return dict(zip(names, files, strict=True))


def last_tries(receipts: Iterable[Receipt]) -> np.ndarray:
    """By row number: the last shard that tried the row again, or -1. A row's last try is the one that counts."""
    receipts = sorted(receipts, key=lambda receipt: receipt.name)
    last = np.full(1 + max((r.transient.max(initial=0) for r in receipts), default=0), -1, np.int32)
    for receipt in receipts:
        last[receipt.retried] = int(receipt.name)
    return last


def still_failing(receipts: Iterable[Receipt]) -> np.ndarray:
    """The rising numbers of the rows that are worth another try."""
    last = last_tries(receipts := list(receipts))
    rows = [receipt.transient[last[receipt.transient] <= int(receipt.name)] for receipt in receipts]
    return np.sort(np.concatenate([np.empty(0, np.int64), *rows]))
