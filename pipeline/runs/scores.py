"""A run's scores. Each protocol has a numbered series, within which alone checkpoints are compared."""

from dataclasses import dataclass
from functools import reduce
from itertools import count
from typing import Any, Self

from .. import storage
from ..config.metrics import METRICS
from .run import Run

# The first of these that a series has picks its best checkpoint. The sign makes lower better.
RANKING = {name: 1 if METRICS[name].lower_is_better else -1 for name in sorted(METRICS, key=lambda n: METRICS[n].rank)}
TAKE_OVER = 3  # checkpoints beyond the end of a series, after which the one that has scored them chooses the best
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
        """The best trained step, or the newest if no metric's direction is known. It is 0 only if that is all."""
        steps = [step for step in self.results if step] or [0]
        return min(steps, key=self.loss) if self.signs else max(steps)

    def direction(self, metric: str | None = None) -> str:
        sign = self.signs.get(metric or self.metric, 0)
        return {1: "lower is better", -1: "higher is better", 0: "its direction is unknown"}[sign]

    @property
    def samples(self) -> int:
        return self.results[min(self.results)].get("protocol", {}).get("samples", 0)

    def loss(self, step: int) -> float:
        """The value, with the sign that makes lower better."""
        return self.signs.get(self.metric, 0) * self.value(step)

    def value(self, step: int) -> float:
        return self.results[step]["scores"][self.metric]


def all_series(run: Run, known: dict[int, Series] | None = None) -> list[Series]:
    """Those that have a score. `known` remembers them from one call to the next, so that no result is read twice."""
    known = {} if known is None else known
    for number in (numbers := run.numbers("scores")):
        known[number] = Series.read(run, number, known[number].results if number in known else None)
    return [known[number] for number in numbers if known[number].results]


def in_use(series: list[Series]) -> Series | None:
    """The series that chooses the run's best checkpoint: the first, until a later one has earned its place."""
    following = [one for one in series if not all(result.get("final") for result in one.results.values())] or series
    return reduce(lambda old, new: new if _replaces(new, old) else old, following) if following else None


def _replaces(new: Series, old: Series) -> bool:
    """Whether the run has gone on with `new` alone, or `new` is the larger protocol and has scored the old best too."""
    beyond = sum(step > max(old.results) for step in new.results)
    if old.best in new.results and len(new.results) > 1 and (new.samples, beyond) > (old.samples, 0):
        return True
    return beyond >= TAKE_OVER or (not old.best and bool(new.best))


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
