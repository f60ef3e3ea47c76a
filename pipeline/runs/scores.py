"""A run's scores. Each protocol has a numbered series, within which alone checkpoints are compared."""

from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from .. import storage
from ..config.metrics import METRICS
from .run import Run

# The first of these that a series has picks its best checkpoint. The sign makes lower better.
RANKING = {name: 1 if METRICS[name].lower_is_better else -1 for name in sorted(METRICS, key=lambda n: METRICS[n].rank)}
ROLES = "scores/roles.json"  # which series were the interim and the full one, when the run was last scored


def series_for(run: Run, protocol: dict[str, Any]) -> int:
    for number in count(1):
        path = f"{run.root}/scores/{number}/protocol.json"
        if not storage.is_file(path):
            storage.write_json(path, protocol)
        if storage.read_json(path) == protocol:
            break
    return number


def begin_series(run: Run, interim: dict[str, Any], full: dict[str, Any]) -> tuple[int, int]:
    """The series of the two protocols. The interim one comes first, and so has a new run's `eval/` and `best`."""
    roles = {"interim": series_for(run, interim), "full": series_for(run, full)}
    storage.write_json(f"{run.root}/{ROLES}", roles)
    return roles["interim"], roles["full"]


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
    def signs(self) -> dict[str, int]:
        """For each metric whose direction is known, the sign that makes lower better, in the order of preference."""
        first = self.results[min(self.results)]
        recorded = first.get("protocol", {}).get("networks", {})  # a user's metric has its direction there
        own = {name: 1 if one["lower_is_better"] else -1 for name, one in recorded.items() if "lower_is_better" in one}
        return {name: sign for name, sign in (RANKING | own).items() if name in first["scores"]}

    @property
    def metric(self) -> str:
        return next(iter(self.signs or self.results[min(self.results)]["scores"]))

    @property
    def best(self) -> int:
        """The newest step stands in where no metric's direction is known."""
        return min(self.results, key=self.loss) if self.signs else max(self.results)

    def loss(self, step: int) -> float:
        """The value, with the sign that makes lower better."""
        return self.signs.get(self.metric, 0) * self.value(step)

    def value(self, step: int) -> float:
        return self.results[step]["scores"][self.metric]


def all_series(run: Run) -> list[Series]:
    """Those that have a score."""
    return [series for number in run.numbers("scores") if (series := Series.read(run, number)).results]


def in_use(series: list[Series]) -> Series | None:
    """The series that chooses the run's best checkpoint: the one last added to, not counting a job's final scores."""

    def added(one: Series) -> float:
        return max((result["time"] for result in one.results.values() if not result.get("final")), default=0)

    return max(series, key=added, default=None)


def reported(run: Run) -> Series | None:
    """The best checkpoint's score on the full protocol, as a series of one. Runs are compared by this."""
    series = {one.number: one for one in all_series(run)}
    if storage.is_file(path := f"{run.root}/{ROLES}"):
        roles = storage.read_json(path)
        interim, full = series.get(roles["interim"]), series.get(roles["full"])
    else:
        interim = full = in_use(list(series.values()))
    if not (interim and full and interim.best in full.results):
        return None
    return Series(full.number, {interim.best: full.results[interim.best]})
