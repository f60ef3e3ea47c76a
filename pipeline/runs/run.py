"""A run's folder. It is the record of the run: the progress bar, the evaluator and MLflow all follow it."""

import json
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .. import storage
from ..config.changes import at, check_changes
from ..config.recipes import dump_config
from ..config.schema import MAY_CHANGE, Config
from ..errors import Damaged, TigerError
from ..storage import journal, lease, streams
from ..storage.secrets import redacted
from .checkpoint import EXPORT_MARKER, MARKER, Checkpoint

FORMAT = 1
SWEEP_MARKER = "tiger-sweep.json"
ENTRIES = {  # the names that a run gives to what it puts in each of its folders
    "checkpoints": r"\d{8,}",
    "history": r"\d{8,}\.jsonl",
    "notes": r"\d{19,}\.txt",
    "samples": r"\d{8,}\.png",
    "scores": r"\d+",
    "scores/": r"\d{8,}\.json",
    "scoring": r"\d{8,}\.\d+",
}


class Run:
    def __init__(self, root: str) -> None:
        self.root = storage.resolve(root)
        self.marker = f"{self.root}/run.json"
        self.config_path = f"{self.root}/config.yaml"
        self.cache = f"{self.root}/cache"
        self.metrics_path = f"{self.root}/metrics.jsonl"

    @classmethod
    def existing(cls, root: str) -> "Run":
        run = cls(root)
        if not storage.is_file(run.marker):
            raise TigerError(f"{run.root} is not a run. Name the folder that was given as --run.")
        return run

    def facts(self) -> dict[str, Any]:
        """The run's `id`, the `status` of its last job as MLflow names it, and the `reason` if that ended early."""
        return storage.read_versioned(self.marker, FORMAT)

    def state(self) -> str:
        """The last job's status, or `SILENT` if that job has gone without recording its end."""
        if (status := self.facts()["status"]) != "RUNNING" or lease.is_held(self.root):
            return status
        return status if (status := self.facts()["status"]) != "RUNNING" else "SILENT"  # it may have ended just now

    def inputs(self) -> dict[str, Any]:
        """The data that its jobs were given, and the last one's `command`."""
        return self.facts().get("inputs", {}) if storage.is_file(self.marker) else {}

    def sweep(self) -> tuple[str, str] | None:
        """The folder and the id of the sweep that it is a row of."""
        above = self.root.rpartition("/")[0]
        with suppress(PermissionError):
            if above != "s3:/" and storage.is_file(marker := f"{above}/{SWEEP_MARKER}"):
                return above, storage.read_versioned(marker, FORMAT)["id"]
        return None

    def checkpoint_path(self, step: int) -> str:
        return f"{self.root}/checkpoints/{step:08d}"

    def grid_path(self, step: int) -> str:
        return f"{self.root}/samples/{step:08d}.png"

    def score_path(self, series: int, step: int) -> str:
        return f"{self.root}/scores/{series}/{step:08d}.json"

    def numbers(self, folder: str) -> list[int]:
        """The steps, or series, that name the entries of one of the run's folders. A user's own files are left out."""
        pattern = ENTRIES["scores/" if folder.startswith("scores/") else folder]
        names = (name for name in storage.names(f"{self.root}/{folder}") if re.fullmatch(pattern, name, re.ASCII))
        return sorted(int(name.partition(".")[0]) for name in names)

    def has_checkpoint(self, step: int) -> bool:
        return storage.is_file(f"{self.checkpoint_path(step)}/{MARKER}")

    def latest_step(self) -> int | None:
        return next(filter(self.has_checkpoint, reversed(self.numbers("checkpoints"))), None)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint whose marker can be read."""
        damaged = None
        for step in filter(self.has_checkpoint, reversed(self.numbers("checkpoints"))):
            try:
                return Checkpoint(self.checkpoint_path(step))
            except Damaged as error:
                damaged = error
        if damaged:
            raise damaged
        return None

    def check(self, config: Config, **data: str) -> None:
        """Refuses a folder that holds anything but this same run. `data` is what is known of the data so far."""
        check_changes(config)
        taken = storage.is_file(self.root) or set(storage.names(self.root)) - {lease.NAME}
        if taken and not storage.is_file(self.marker):
            raise TigerError(f"{self.root} already holds something that is not a run. Name a new or empty folder.")
        if not (latest := self.latest()):
            return
        self.check_same(latest.config, at(config, latest.step))
        if any(latest.record["data"][key] != value for key, value in data.items()):
            raise TigerError(f"{self.root} was trained on another dataset. Name that data, or a new folder.")
        if latest.step > config.train.steps:
            raise TigerError(f"{self.root} is at step {latest.step}, past train.steps. Raise train.steps to go on.")

    def check_same(self, theirs: Config, ours: Config, ignored: tuple[str, ...] = ()) -> None:
        """Refuses a config that differs from the run's in more than the settings that are free to change."""
        old, new = ({**side.flat(), "the text encoder": side.text_name} for side in (theirs, ours))
        keys = sorted(k for k in old | new if old.get(k) != new.get(k) and not k.startswith(MAY_CHANGE + ignored))
        if keys:
            changes = "; ".join(f"{key} is {old.get(key)} there and {new.get(key)} here" for key in keys[:4])
            raise TigerError(
                f"{self.root} belongs to another config: {changes}{'; and more' if keys[4:] else ''}. "
                "Resume it with --run alone, or name a new folder. Flags can change its learning rates, loss weights "
                "and batch size, and `tiger branch` its seed."
            )

    def write_config(self, config: Config) -> None:
        storage.write(self.config_path, dump_config(config).encode())

    def update(self, **facts: Any) -> None:
        storage.write_json(self.marker, self.facts() | facts)

    def end(self, status: str, why: str | None = None) -> None:
        """Records how the job ended. The first rank to fail has the cause, so a later report changes nothing."""
        with suppress(OSError):  # a full disk must not hide why the job ended
            if (facts := self.facts())["status"] == "RUNNING":
                *earlier, job = facts.get("jobs", [{}])
                ending = {"status": status, **({"reason": why} if why else {})}
                self.update(**ending, jobs=[*earlier, job | ending | {"ended": time.time(), "to": self.latest_step()}])

    def ask_to_stop(self, ask: bool = True) -> None:
        """Reaches rank 0 wherever it runs."""
        storage.write(f"{self.root}/stop", b"") if ask else storage.remove(f"{self.root}/stop")

    def stop_is_asked(self) -> bool:
        return storage.is_file(f"{self.root}/stop")

    def note(self, text: str) -> None:
        """Something that the user should know, from any process. The job prints it, and MLflow shows it."""
        storage.write(f"{self.root}/notes/{time.time_ns()}.txt", f"{redacted(text)}\n".encode())

    def read_note(self, number: int) -> str:
        return storage.read_text(f"{self.root}/notes/{number}.txt").strip()


class LogFollower:
    """Reads `metrics.jsonl` as it grows, and from the top again if it was rewound."""

    def __init__(self, run: Run) -> None:
        self.path, self.at, self.last = run.metrics_path, 0, b""

    def new_records(self) -> list[dict[str, Any]]:
        start = self.at - len(self.last)
        data = journal.read(self.path, start)
        if not data.startswith(self.last):
            self.at, self.last = 0, b""
            return self.new_records()
        lines = data[len(self.last) : data.rfind(b"\n") + 1].splitlines(keepends=True)
        if lines:
            self.at, self.last = self.at + sum(map(len, lines)), lines[-1]
        return [json.loads(line) for line in lines]


def find_runs(paths: Sequence[str]) -> list[Run]:
    """The runs that the paths name. A folder of runs, such as a sweep, stands for those that are directly in it."""
    found: dict[str, Run] = {}
    for run in map(Run, paths):
        alone = storage.is_file(run.marker) or storage.is_file(run.root)
        inside = [] if alone else [Run(f"{run.root}/{name}") for name in storage.names(run.root)]
        runs = [one for one in inside if storage.is_file(one.marker)] or [Run.existing(run.root)]
        found |= {one.root: one for one in runs}
    return list(found.values())


def is_model(path: str) -> bool:
    """A run, a checkpoint, an export, or what may be one on the Hugging Face hub."""
    if streams.is_web(path):
        return False
    root = "" if storage.hub_id(path) else storage.resolve(path)
    if not root or any(storage.exists(f"{root}/{name}") for name in ("run.json", "checkpoints", "ema.safetensors")):
        return True
    return not (storage.exists(root) or re.search(r"[*?[{]", root))  # so that a wrong path is reported as a model's


def find_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """The export or checkpoint that `model` names, or a run's newest."""
    model = os.fspath(model)
    run = Run(_download(name) if (name := storage.hub_id(model)) else model)
    for marker in (MARKER, EXPORT_MARKER):
        if storage.is_file(f"{run.root}/{marker}") and not storage.is_file(run.marker):
            return Checkpoint(run.root, marker)
    if (step := run.latest_step()) is not None:
        return Checkpoint(run.checkpoint_path(step))
    what = "holds no complete checkpoint" if storage.exists(run.root) else "does not exist"
    raise TigerError(f"{run.root} {what}. Name a run, a folder in its checkpoints/, or an export.")


def _download(name: str) -> str:
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, allow_patterns=[EXPORT_MARKER, "ema.safetensors", "text.safetensors"])
    except Exception as error:  # the hub's client raises many kinds
        raise TigerError(f"{name} does not exist here, and the Hugging Face hub did not give it: {error}") from None
