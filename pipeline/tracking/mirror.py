"""Mirrors a run's folder into MLflow. Training never waits for it, and what it missed is sent later."""

import hashlib
import logging
import os
import tempfile
import textwrap
import time
from collections import deque
from contextlib import AbstractContextManager
from functools import cached_property
from importlib.metadata import version
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import quote

from PIL import Image

from .. import storage
from ..config.schema import Config
from ..progress import repeating
from ..runs.advice import RECENT, advice
from ..runs.run import LogFollower, Run
from ..runs.scores import Series, in_use, numbered
from .registry import model_name, register

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default, a call to a server that is down blocks for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",  # for artifacts on S3, as in `storage.filesystem`
}
for _name, _value in QUIET.items():
    os.environ.setdefault(_name, _value)

from mlflow import MlflowClient  # noqa: E402
from mlflow.entities import Metric, Param, RunTag  # noqa: E402

log = logging.getLogger(__name__)
SYNC_SECONDS = 5
LAST_SYNC_SECONDS = 120
ARTIFACT_PAUSE_SECONDS = 300  # after a failure: a try at a store that is down can take a minute
REGISTER_SECONDS = 3600  # between new best models while a job runs: each is a copy of the generator


def embedded_folder(root: str) -> Path:
    """SQLite needs a local disk, so a run on S3 has its database in the user's cache."""
    if storage.is_local(root):
        return Path(root, "mlflow")
    return Path(storage.user_cache(), "mlflow", hashlib.sha256(root.encode()).hexdigest()[:16])


def _sqlite(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


class Mirror:
    def __init__(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        named = config.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.sweep = run.sweep()  # whose runs share one store
        store = embedded_folder(self.sweep[0] if self.sweep else run.root)
        self.folder, self.uri = None if named else store, named or _sqlite(store / "mlflow.db")
        self.behind = False
        self._sent: _Sent | None = None
        self._artifacts_failed_at: float | None = None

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
        sent.recent.extend(records := sent.follower.new_records())
        self._send(
            sent, [p for r in records for p in _points(r, r["step"], r["time"]) if p.key not in ("step", "time")]
        )
        self._send_scores(sent)
        self._describe(sent, status)
        if status != sent.status:
            if status == "RUNNING":
                self.client.update_run(sent.info.run_id, status)
            else:
                self.client.set_terminated(sent.info.run_id, status)
            sent.status = status
        self._try_artifacts(sent, status)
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
        for number in self.run.numbers("scores"):
            known, prefix = sent.series.get(number), numbered("eval", number)
            if (series := Series.read(self.run, number, known.results if known else None)).results:
                sent.series[number] = series
            for step, result in series.results.items():
                scores = {f"{prefix}/{name}": value for name, value in result["scores"].items()}
                self._send(sent, _points(scores, step, result["time"]))

    def _try_artifacts(self, sent: "_Sent", status: str) -> None:
        """Artifacts and models may live on other servers than the metrics, and their trouble holds no metric back."""
        failed_at = self._artifacts_failed_at
        if status == "RUNNING" and failed_at is not None and time.monotonic() < failed_at + ARTIFACT_PAUSE_SECONDS:
            return
        try:
            self._send_records(sent)
            self._send_grids(sent)
            self._register_best(sent, status)
            self._artifacts_failed_at = None
        except Exception as error:  # each store's client raises its own kinds
            if failed_at is None:
                log.warning(
                    "MLflow has the metrics, but did not take an artifact or a model: %s\n"
                    "All is kept in the run, and `tiger dashboard` sends it later.",
                    error,
                )
            self._artifacts_failed_at = time.monotonic()

    def _send_records(self, sent: "_Sent") -> None:
        """The config, and each score with its protocol."""
        if not sent.config:
            self.client.log_text(sent.info.run_id, storage.read_text(self.run.config_path), "config.yaml")
            sent.config = True
        for number, series in sent.series.items():
            prefix = numbered("eval", number)
            if number not in sent.results:
                sent.results[number] = {file.path for file in self.client.list_artifacts(sent.info.run_id, prefix)}
            for step, result in series.results.items():
                if (path := f"{prefix}/{step:08d}.json") not in sent.results[number]:
                    self.client.log_dict(sent.info.run_id, result, path)
                    sent.results[number].add(path)

    def _send_grids(self, sent: "_Sent") -> None:
        for step in self.run.numbers("samples"):
            if step > sent.grid:
                png = storage.read(self.run.grid_path(step))
                self.client.log_image(
                    sent.info.run_id, Image.open(BytesIO(png)), key="samples", step=step, synchronous=True
                )
                with tempfile.TemporaryDirectory(prefix="tiger-") as folder:  # `log_image` would encode each anew
                    for name in (f"grids/{step:08d}.png", "samples.png"):  # the newest, where it is easy to find
                        storage.write(f"{folder}/{name}", png)
                    self.client.log_artifacts(sent.info.run_id, folder)
                self.client.set_tag(sent.info.run_id, "tiger.sent_grid", step)
                sent.grid = step

    def _describe(self, sent: "_Sent", status: str) -> None:
        """The run's description, in Markdown. What is indented, such as a note or a path, stays plain text."""
        series = in_use(list(sent.series.values()))
        lines = [
            text.replace("\n", "\n\n    ") for text in advice(self.run, self.config, status, list(sent.recent), series)
        ]
        if series and (alias := numbered("best", series.number)) in sent.registered:
            lines.append(
                f'`mlflow.pyfunc.load_model("models:/{model_name(self.run)}@{alias}").predict(["a red bird"])`'
            )
        lines.append(
            "Curves are under **Model metrics**, and the grid of each checkpoint under **Artifacts**, in `grids`."
        )
        for number in self.run.numbers("notes")[-10:]:
            sent.notes[number] = sent.notes.get(number) or textwrap.indent(self.run.read_note(number), "    ")
        if why := self.run.facts().get("reason", "")[:2000]:
            lines.insert(0, f"The job ended because:\n\n{textwrap.indent(why, '    ')}")
        tags = {"tiger.reason": why} if why or "tiger.reason" in sent.tags else {}
        tags |= {"mlflow.note.content": "\n\n".join([*lines, *list(sent.notes.values())[:-11:-1]])[:5000]}
        if "tiger.data_fingerprint" not in sent.tags and (latest := self.run.latest()):
            tags["tiger.data_fingerprint"] = latest.record["data"]["fingerprint"]
        tags |= {f"tiger.code_{key}": value for key, value in self.run.facts().get("code", {}).items()}
        if changed := [RunTag(key, value) for key, value in tags.items() if sent.tags.get(key) != value]:
            self.client.log_batch(sent.info.run_id, tags=changed)
            sent.tags |= tags

    def _register_best(self, sent: "_Sent", status: str) -> None:
        if status == "RUNNING" and time.monotonic() < sent.next_registration:
            return
        for series in sent.series.values():
            alias, step = numbered("best", series.number), series.best
            if sent.registered.get(alias) != step and self.run.has_checkpoint(step):
                register(
                    self.client,
                    sent.info,
                    self.run,
                    step,
                    alias,
                    f"Step {step}: {series.metric} {series.value(step):.4g}",
                )
                sent.registered[alias], sent.next_registration = step, time.monotonic() + REGISTER_SECONDS
                self._describe(sent, status)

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
        tags = {}
        if self.sweep:
            tags["mlflow.parentRunId"] = self._find_or_make(experiment_id, *self.sweep, {}).info.run_id
            client.set_terminated(tags["mlflow.parentRunId"])  # it only groups the others
        tracked = self._find_or_make(experiment_id, self.run.root, self.run.facts()["id"], tags)
        # A parameter cannot be changed, so a value that changed on resuming becomes a tag.
        values, had = {key: str(value)[:6000] for key, value in self.config.flat().items()}, tracked.data.params
        values.pop("tracking.uri")  # it may hold a password
        client.log_batch(
            tracked.info.run_id,
            params=[Param(key, value) for key, value in values.items() if key not in had],
            tags=[RunTag(f"resumed.{key}", value) for key, value in values.items() if had.get(key, value) != value],
        )
        histories = (client.get_metric_history(tracked.info.run_id, key) for key in tracked.data.metrics)
        return _Sent(tracked, {(p.key, p.step) for history in histories for p in history}, LogFollower(self.run))

    def _find_or_make(self, experiment_id: str, folder: str, id: str, tags: dict[str, str]) -> Any:
        if found := self.client.search_runs([experiment_id], f"tags.`tiger.id` = '{id}'"):
            return found[0]
        tags = {**tags, "tiger.id": id, "tiger.folder": folder, "tiger.version": version("tiger-gan")}
        return self.client.create_run(experiment_id, tags=tags, run_name=os.path.basename(folder))


class _Sent:
    """What MLflow has."""

    def __init__(self, tracked: Any, points: set[tuple[str, int]], follower: LogFollower) -> None:
        self.info, self.status, self.points, self.follower = tracked.info, tracked.info.status, points, follower
        self.grid = int(tracked.data.tags.get("tiger.sent_grid", -1))
        self.tags: dict[str, str] = dict(tracked.data.tags)
        self.config = False  # since this process attached
        self.results: dict[int, set[str]] = {}  # each series' artifacts
        self.notes: dict[int, str] = {}
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT)
        self.series: dict[int, Series] = {}
        self.registered: dict[str, int] = {}  # the step under each alias
        self.next_registration = time.monotonic() + REGISTER_SECONDS


def _points(values: dict[str, float], step: int, seconds: float) -> list[Metric]:
    return [Metric(key, value, int(seconds * 1000), step) for key, value in values.items()]


def tracked(run: Run, config: Config) -> AbstractContextManager[None]:
    """Keeps MLflow up to date during a job."""
    return repeating(Mirror(run, config).try_sync, SYNC_SECONDS, LAST_SYNC_SECONDS)
