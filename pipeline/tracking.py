"""Mirrors a run's folder into MLflow. Training never waits for it, and what it missed is sent later."""

import hashlib
import logging
import os
import tempfile
from contextlib import AbstractContextManager
from functools import cached_property
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import Image

from . import storage
from .config import METRICS, Config
from .progress import repeating
from .run import LogFollower, Run

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default, a call to a server that is down blocks for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
for _name, _value in QUIET.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param, RunTag  # noqa: E402

log = logging.getLogger(__name__)
SYNC_SECONDS = 5
LAST_SYNC_SECONDS = 120


def embedded_folder(run: Run) -> Path:
    """SQLite needs a local disk, so a run on S3 has its database in the user's cache."""
    if storage.is_local(run.root):
        return Path(run.root, "mlflow")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "tiger-gan" / "mlflow" / hashlib.sha256(run.root.encode()).hexdigest()[:16]


def _sqlite(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


class Mirror:
    def __init__(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        named = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.folder = None if named else embedded_folder(run)
        self.uri = named or _sqlite(embedded_folder(run) / "mlflow.db")
        self.behind = False
        self._sent: _Sent | None = None

    @cached_property
    def client(self) -> MlflowClient:
        if self.folder and not (self.folder / "mlflow.db").exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:  # MLflow cannot open a half-made database
                MlflowClient(_sqlite(Path(scratch, "mlflow.db")))
                os.replace(Path(scratch, "mlflow.db"), self.folder / "mlflow.db")
        return MlflowClient(self.uri)

    def sync(self) -> Any:
        """Sends what MLflow lacks, and returns its run's `info`."""
        # After a failure, ask MLflow again what it has.
        sent, self._sent = self._sent or self._attach(), None
        status = self.run.facts()["status"]
        records = sent.follower.new_records()
        self._send(
            sent, [p for r in records for p in _points(r, r["step"], r["time"]) if p.key not in ("step", "time")]
        )
        self._send_scores(sent)
        if (notes := self.run.numbers("notes")[-20:]) != sent.notes:
            text = "\n\n".join(f"    {self.run.read_note(number)}" for number in notes)  # indented, so not Markdown
            self.client.set_tag(sent.info.run_id, "mlflow.note.content", text[:5000])
            sent.notes = notes
        for step in self.run.numbers("samples"):
            if step > sent.grid:
                grid = Image.open(BytesIO(storage.read(self.run.grid_path(step))))
                self.client.log_image(sent.info.run_id, grid, key="samples", step=step, synchronous=True)
                self.client.log_image(sent.info.run_id, grid, "samples.png")  # the newest, where it is easy to find
                self.client.set_tag(sent.info.run_id, "tiger.sent_grid", step)
                sent.grid = step
        if status != sent.status:
            if status == "RUNNING":
                self.client.update_run(sent.info.run_id, status)
            else:
                self.client.set_terminated(sent.info.run_id, status)
            sent.status = status
        self._sent = sent
        return sent.info

    def try_sync(self) -> None:
        try:
            self.sync()
            self.behind = False
        except Exception as error:  # whatever MLflow's trouble is, the run goes on
            if not self.behind:
                log.warning(
                    "MLflow is falling behind: %s\nAll is kept in the run, and `tiger dashboard` sends it later.", error
                )
            self.behind = True

    def _send(self, sent: "_Sent", points: list[Metric]) -> None:
        """A step that is taken again after a crash is not drawn twice."""
        if points := [point for point in points if (point.key, point.step) not in sent.points]:
            self.client.log_batch(sent.info.run_id, points)
            sent.points.update((point.key, point.step) for point in points)

    def _send_scores(self, sent: "_Sent") -> None:
        for series in self.run.numbers("scores"):
            prefix = "eval" if series == 1 else f"eval{series}"
            for step in self.run.numbers(f"scores/{series}"):
                if not any((f"{prefix}/{name}", step) in sent.points for name in METRICS):
                    result = storage.read_json(self.run.score_path(series, step))
                    self.client.log_dict(sent.info.run_id, result, f"{prefix}/{step:08d}.json")
                    scores = {f"{prefix}/{name}": value for name, value in result["scores"].items()}
                    self._send(sent, _points(scores, step, result["time"]))

    def _attach(self) -> "_Sent":
        """Finds this run's MLflow run, or makes it."""
        client, name = self.client, self.config.tracking.experiment
        if experiment := client.get_experiment_by_name(name):
            experiment_id = experiment.experiment_id
        else:
            artifacts = (self.folder / "artifacts").as_uri() if self.folder else None
            experiment_id = client.create_experiment(
                name, artifacts, {"mlflow.experimentKind": "custom_model_development"}
            )
        tags = {
            "tiger.id": self.run.facts()["id"],
            "tiger.folder": self.run.root,
            "tiger.version": version("tiger-gan"),
        }
        found = client.search_runs([experiment_id], f"tags.`tiger.id` = '{tags['tiger.id']}'")
        tracked = (
            found[0] if found else client.create_run(experiment_id, tags=tags, run_name=os.path.basename(self.run.root))
        )
        # A parameter cannot be changed, so a value that changed on resuming becomes a tag.
        values, had = {key: str(value)[:6000] for key, value in self.config.flat().items()}, tracked.data.params
        values.pop("tracking.uri")  # it may hold a password
        client.log_batch(
            tracked.info.run_id,
            params=[Param(key, value) for key, value in values.items() if key not in had],
            tags=[RunTag(f"resumed.{key}", value) for key, value in values.items() if had.get(key, value) != value],
        )
        client.log_text(tracked.info.run_id, storage.read_text(self.run.config_path), "config.yaml")
        histories = (client.get_metric_history(tracked.info.run_id, key) for key in tracked.data.metrics)
        return _Sent(tracked, {(p.key, p.step) for history in histories for p in history}, LogFollower(self.run))


class _Sent:
    """What MLflow has."""

    def __init__(self, tracked: Any, points: set[tuple[str, int]], follower: LogFollower) -> None:
        self.info, self.status, self.points, self.follower = tracked.info, tracked.info.status, points, follower
        self.grid = int(tracked.data.tags.get("tiger.sent_grid", -1))
        self.notes: list[int] = []


def _points(values: dict[str, float], step: int, seconds: float) -> list[Metric]:
    return [Metric(key, value, int(seconds * 1000), step) for key, value in values.items()]


def tracked(run: Run, config: Config) -> AbstractContextManager[None]:
    """Keeps MLflow up to date during a job."""
    return repeating(Mirror(run, config).try_sync, SYNC_SECONDS, LAST_SYNC_SECONDS)
