"""A run's scores. Each protocol has a numbered series, within which alone checkpoints are compared."""

from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from . import storage
from .run import Run

# The first of these that a series has picks its best checkpoint. The sign makes lower better.
RANKING = {"fid": 1, "fd_dinov2": 1, "kid": 1, "r_precision": -1, "clip_score": -1, "inception_score": -1}
RANKING |= {"precision": -1, "recall": -1, "diversity": -1}


def series_for(run: Run, protocol: dict[str, Any]) -> int:
    for number in count(1):
        path = f"{run.root}/scores/{number}/protocol.json"
        if not storage.is_file(path):
            storage.write_json(path, protocol)
        if storage.read_json(path) == protocol:
            break
    return number


def numbered(name: str, series: int) -> str:
    return name if series == 1 else f"{name}{series}"


@dataclass(frozen=True)
class Series:
    number: int
    results: dict[int, dict[str, Any]]  # by rising step

    @classmethod
    def read(cls, run: Run, number: int, known: dict[int, dict[str, Any]] | None = None) -> Self:
        """Results never change, so those that are `known` are not read again."""
        steps = run.numbers(f"scores/{number}")
        return cls(number, {s: (known or {}).get(s) or storage.read_json(run.score_path(number, s)) for s in steps})

    @property
    def metric(self) -> str:
        return next(name for name in RANKING if name in self.results[min(self.results)]["scores"])

    @property
    def best(self) -> int:
        return min(self.results, key=lambda step: RANKING[self.metric] * self.value(step))

    def value(self, step: int) -> float:
        return self.results[step]["scores"][self.metric]


def all_series(run: Run) -> list[Series]:
    """Those that have a score."""
    return [series for number in run.numbers("scores") if (series := Series.read(run, number)).results]


def in_use(series: list[Series]) -> Series | None:
    """The one that was last added to."""
    return max(series, key=lambda one: max(result["time"] for result in one.results.values()), default=None)
