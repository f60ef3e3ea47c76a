"""`tiger sweep`: trains and scores a table's rows one after another, each as a run of its own."""

import json
import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import storage
from ..config.changes import at, with_rescues
from ..config.recipes import Table, load_config, read_table, stored_config
from ..config.schema import Config
from ..data.options import Options
from ..data.plan import plan
from ..data.sharding import shard
from ..data.shards import is_sharded
from ..errors import TigerError
from ..runs.comparing import markdown_table
from ..runs.run import FORMAT, SWEEP_MARKER, Run
from ..runs.scores import Series, reported
from ..storage.secrets import redacted
from . import training
from .devices import steps_left
from .preflight import Inputs, Preflight
from .weights import weight_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    table: str
    source: str
    eval_source: str
    out: str
    config: str | None = None  # in place of the table's base
    rows: str | None = None  # with commas between them
    eval_split: str | None = None
    settings: Sequence[str] = ()


def sweep(request: Request, options: Options) -> None:
    table, out = read_table(request.table), storage.resolve(request.out)
    if storage.is_file(out) or (storage.names(out) and not storage.is_file(f"{out}/{SWEEP_MARKER}")):
        raise TigerError(f"{out} already holds something that is not a sweep. Name a new or empty folder.")
    work = Sweep(request, table, out)
    known = table.towers or table.rows
    names = [name.strip() for name in request.rows.split(",")] if request.rows else list(known)
    if unknown := [name for name in names if name not in known]:
        raise TigerError(f"{table.path} has no row {unknown[0]!r}. It has {', '.join(known)}.")
    # Every row's mistakes come now, and not days later.
    rows = {name: work.with_towers([name]) for name in names} if table.towers else table.rows
    configs = [work.config(name, rows[name]) for name in names]
    inputs = Inputs(eval_source=request.eval_source, eval_split=request.eval_split)
    _check([Preflight(c, Run(f"{out}/{name}"), inputs, on_ray=True) for name, c in zip(names, configs, strict=True)])
    work.begin(replace(options, size=max(config.model.size for config in configs)))
    if table.towers:
        work.search(names)
    else:
        for name, config in zip(names, configs, strict=True):
            work.run(name, config)
    storage.write(f"{out}/results.md", (report := work.report()).encode())
    print(report)
    if failed := [name for name, outcome in work.outcomes.items() if isinstance(outcome, str)]:
        raise TigerError(f"These rows failed: {', '.join(failed)}. The same command tries only them again.")


def _check(rows: list[Preflight]) -> None:
    """The nodes load each set of weights once, for the rows that have not begun."""
    for row in rows:
        row.check_settings()
        row.check_run()
        row.check_names()
    rows[0].check_eval_source()
    for row in rows:
        if steps_left(row.config, row.run):  # a finished sweep reports without a cluster
            row.check_devices()
    new = {weight_sources(row.config, scoring=True): row for row in rows if row.run.latest_step() is None}
    for row in new.values():
        row.check_nodes(scoring=True)


@dataclass
class Sweep:
    request: Request
    table: Table
    out: str

    def __post_init__(self) -> None:
        self.outcomes: dict[str, Series | str] = {}  # its scores, or why it failed
        self.shards, self.chosen = f"{self.out}/shards", list[str]()

    def config(self, name: str, changes: dict[str, Any]) -> Config:
        """The rows share the reference's features."""
        flags = [f"--eval.cache={self.out}/cache", *self.request.settings]
        config = load_config(self.request.config or self.table.base, flags, (f"{self.table.path}, row {name}", changes))
        run = Run(f"{self.out}/{name}")
        return config if run.latest_step() is None else with_rescues(config, stored_config(run.config_path))

    def begin(self, options: Options) -> None:
        source, work = self.request.source, None
        if is_sharded(source, options):
            self.shards = storage.resolve(source)
        else:
            work = plan(source, self.shards, options)
        if not storage.is_file(marker := f"{self.out}/{SWEEP_MARKER}"):
            storage.write_json(marker, {"format": FORMAT, "id": uuid.uuid4().hex})
        if work:
            shard(work, retry=False)

    def run(self, name: str, config: Config) -> None:
        """A row that fails, as by diverging, does not hold up the others."""
        run = Run(f"{self.out}/{name}")
        held_out = redacted(self.request.eval_source), self.request.eval_split
        asked = json.dumps([at(config, 0).model_dump(mode="json"), self.shards, *held_out])
        done = f"{run.root}/swept.json"
        try:
            if not (storage.is_file(done) and storage.read_text(done) == asked):
                log.info("Row %s", name)
                training.pretrain(
                    config, self.shards, self.request.eval_source, run.root, Options(), self.request.eval_split
                )
                storage.write(done, asked.encode())
            self.outcomes[name] = reported(run) or "it has no score"
        except TigerError as error:
            log.warning("Row %s has failed: %s", name, error)
            self.outcomes[name] = " ".join(redacted(str(error)).split())

    def with_towers(self, chosen: list[str]) -> dict[str, Any]:
        """Only the `chosen` have heads, with their rounds' weights."""
        base = self.config("", {}).towers
        towers: dict[str, Any] = {name: {"weight": 0} for name, tower in base.items() if tower}
        for name, weight in zip(chosen, self.table.weights, strict=False):
            towers[name] = {**self.table.towers[name], "weight": weight}
        return {"towers": towers}

    def search(self, candidates: list[str]) -> None:
        best = float("inf")
        for _ in self.table.weights:
            scores = {}
            for tower in [name for name in candidates if name not in self.chosen]:
                name = "+".join([*self.chosen, tower])
                self.run(name, self.config(name, self.with_towers([*self.chosen, tower])))
                if isinstance(series := self.outcomes[name], Series):
                    scores[tower] = series.loss(series.best)
            if not scores or min(scores.values()) >= best:
                return
            self.chosen.append(min(scores, key=scores.__getitem__))
            best = scores[self.chosen[-1]]

    def report(self) -> str:
        """A Markdown table of each row's best checkpoint."""
        scored = {name: s.results[s.best] for name, s in self.outcomes.items() if isinstance(s, Series)}
        ours = dict.fromkeys(metric for result in scored.values() for metric in result["scores"])
        theirs = dict.fromkeys(metric for name in self.outcomes for metric in self.table.paper.get(name, ()))
        lines = [["Row", "Step", *ours, *(f"paper's {metric}" for metric in theirs)]]
        for name in self.outcomes:
            result, paper = scored.get(name), self.table.paper.get(name, {})
            cells = [*((result["scores"] if result else {}).get(m) for m in ours), *map(paper.get, theirs)]
            lines.append(
                [
                    name,
                    str(result["protocol"]["step"]) if result else "failed",
                    *("" if v is None else f"{v:.4g}" for v in cells),
                ]
            )
        protocols = {json.dumps({**r["protocol"], "checkpoint": None, "step": None}) for r in scored.values()}
        notes = [f"{name}: {outcome}" for name, outcome in self.outcomes.items() if isinstance(outcome, str)]
        notes += [f"Chosen towers: {', '.join(self.chosen)}."] * bool(self.chosen)
        notes += ["These rows were scored under different protocols, and cannot be compared."] * (len(protocols) > 1)
        notes += ["The paper's scores are of its own, unstated protocol."] * bool(theirs)
        return "\n\n".join([markdown_table(lines), *notes])
