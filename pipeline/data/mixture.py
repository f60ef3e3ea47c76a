"""Several sharded datasets as one, mixed by their sizes or by weights."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import TigerError
from .shards import Sample, Shards

TOLERANCE = 0.01  # by which a dataset's share may miss its weight, relative to that weight
MAX_SAMPLES = 2**31  # in one epoch of a weighted mixture


@dataclass(frozen=True)
class Mix:
    """What the user named: several folders of shards, and perhaps a weight for each."""

    paths: tuple[str, ...]
    weights: tuple[float, ...] | None = None


def open_data(data: str | Mix, as_of: str | None = None) -> Shards:
    return Shards(data, as_of) if isinstance(data, str) else Mixture(data, as_of)


class Mixture(Shards):
    """Numbers the datasets' samples one after another, each dataset a whole number of times.

    The loader's order shuffles those numbers like any others, so a mixed run resumes exactly, on any number of ranks.
    """

    def __init__(self, mix: Mix, as_of: str | None = None) -> None:
        earlier = dict(enumerate(part.partition("*")[0] for part in (as_of or "").split("+")))
        self.datasets = datasets = [Shards(path, earlier.get(i)) for i, path in enumerate(mix.paths)]
        if len({dataset.fingerprint for dataset in datasets}) < len(datasets):
            raise TigerError("Two of the --data folders hold the same samples. Name one, and use --data_weights.")
        sizes = [dataset.samples for dataset in datasets]
        repeats = _repeats(sizes, mix.weights) if mix.weights else [1] * len(sizes)
        self._starts = np.cumsum([0, *(size * times for size, times in zip(sizes, repeats, strict=True))])
        self.samples = int(self._starts[-1])
        self.root = " + ".join(dataset.root for dataset in datasets)
        self.image_size = min(dataset.image_size for dataset in datasets)
        self.fingerprint = "+".join(f"{d.fingerprint}*{times}" for d, times in zip(datasets, repeats, strict=True))
        self.origin = hashlib.sha256("".join(dataset.origin for dataset in datasets).encode()).hexdigest()

    @property
    def distinct(self) -> int:
        return sum(dataset.samples for dataset in self.datasets)

    def check_files(self) -> None:
        for dataset in self.datasets:
            dataset.check_files()

    def image_hashes(self) -> np.ndarray:
        return np.concatenate([dataset.image_hashes() for dataset in self.datasets])

    def read(self, numbers: Iterable[int]) -> dict[int, Sample]:
        wanted, samples = np.fromiter(numbers, np.int64), dict[int, Sample]()
        owners = np.searchsorted(self._starts, wanted, side="right") - 1
        for owner in np.unique(owners).tolist():
            dataset, outer = self.datasets[owner], wanted[owners == owner]
            inner = ((outer - self._starts[owner]) % dataset.samples).tolist()
            samples.update(zip(outer.tolist(), map(dataset.read(inner).__getitem__, inner), strict=True))
        return samples


def _repeats(sizes: Sequence[int], weights: Sequence[float]) -> list[int]:
    """The fewest whole passes over each dataset that give the weights. Whole passes favour no sample."""
    shares, counts = np.array(weights) / sum(weights), np.array(sizes)
    passes = shares / counts / (shares / counts).min()
    for scale in range(1, 2 + int(1 / TOLERANCE)):
        repeats = np.round(scale * passes)
        if (total := (repeats * counts).sum()) > MAX_SAMPLES:
            break
        if np.abs(repeats * counts / total / shares - 1).max() <= TOLERANCE:
            return [int(times) for times in repeats]
    raise TigerError(f"With those --data_weights, an epoch has over {MAX_SAMPLES:,} samples. Give less extreme ones.")
