"""Mirrors a run's folder into MLflow. Training never waits for it, and what it missed is sent later."""

import logging
import tempfile
import time
from collections import deque
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from itertools import batched
from typing import Any

from PIL import Image

from .. import storage
from ..config.changes import with_rescues
from ..config.recipes import dump_config, stored_config
from ..config.schema import Config
from ..runs.advice import RECENT
from ..runs.run import LogFollower, Run
from ..runs.scores import Series, all_series, in_use, numbered
from .store import MlflowClient, Store, without_credentials  # before MLflow, whose defaults it sets

# isort: split
from mlflow.entities import Metric, RunTag

from .attaching import DESCRIPTION, OUR_PART, attach
from .description import FROM_FOLDER, FROM_REGISTRY, describe, users_part
from .grid_view import IMAGE_KEY, save_view, view_link
from .registry import model_name, register

log = logging.getLogger(__name__)
SYNC_SECONDS = 5
LISTED_PER_SYNC = 100  # files, on average
ARTIFACT_PAUSE_SECONDS = 300  # after a failure: a try at a store that is down can take a minute
REGISTER_SECONDS = 3600  # between new best models while a job runs: each is a copy of the generator
POINTS_AT_ONCE = 1000  # the most that MLflow takes in one request
EVERY_RECORD = "skipped_steps"  # the metric that tells how far MLflow has got
PREVIEW, PREVIEW_SIZE = "mlflow.note.preview", (720, 1440)  # the overview would widen to fit a whole grid
MAIN_SCORE = "1 main score"  # MLflow orders its groups of charts by name


class Mirror:
    def __init__(self, run: Run, config: Config, store: Store | None = None, models: bool = True) -> None:
        self.run, self.config, self.models = run, config, models
        self.store = store or Store.of(run, config)
        self.uri, self.behind, self.progressed = self.store.uri, False, time.monotonic()
        self._sent: _Sent | None = None
        self._artifacts_failed_at: float | None = None

    @cached_property
    def client(self) -> MlflowClient:
        return self.store.open()

    def sync(self, polling: bool = False) -> Any:
        """Sends what MLflow lacks, and returns its run's `info`.

        While `polling`, the scores and grids are listed the more seldom, the more there are, so that a long run's
        traffic is no denser than a short one's.
        """
        state, facts = self.run.state(), self.run.facts()
        sent, self._sent = self._sent, None  # after a failure, ask MLflow again what it has
        if not sent or sent.attempt != _attempt(facts):
            sent = self._attach(facts)
        self._send_metrics(sent)
        sent.allowance += LISTED_PER_SYNC
        if listing := not polling or sent.allowance >= sent.listed:
            sent.allowance = 0
            self._send_scores(sent)
        self._describe(sent, state)
        self._send_status(sent, state, facts)
        if listing:
            self._try_artifacts(sent, state)
        self._sent = sent
        return sent.info

    def try_sync(self, polling: bool = False) -> None:
        try:
            self.sync(polling)
            self.behind = False
        except Exception as error:  # whatever MLflow's trouble is, the run goes on
            if not self.behind:
                log.warning(
                    "MLflow is falling behind: %s\nAll is kept in the run, and `tiger dashboard` sends it later.", error
                )
            self.behind = True

    def sync_unless_mirrored(self) -> None:
        """For a dashboard. It leaves a live job's own store to that job, whose config may be newer than this one."""
        with suppress(OSError):
            config = stored_config(self.run.config_path)
            if self.run.state() == "RUNNING" and self.store == Store.of(self.run, config):
                self._sent = None
            else:
                self.config = config.model_copy(update={"tracking": self.config.tracking})
                self.try_sync(polling=True)

    def _attach(self, facts: dict[str, Any]) -> "_Sent":
        follower = LogFollower(self.run)
        records = follower.new_records()
        times = [record["time"] for record in records[:1]] + [job.get("began") for job in facts.get("jobs", [])[:1]]
        began = min(filter(None, times), default=None)
        tracked = attach(self.client, self.store, self.run, self.config, facts, began)
        keys = [key for key in tracked.data.metrics if key == EVERY_RECORD or key.startswith(("eval", MAIN_SCORE))]
        points = {(p.key, p.step) for key in keys for p in self.client.get_metric_history(tracked.info.run_id, key)}
        return _Sent(tracked, _attempt(facts), points, follower, records)

    def _send_metrics(self, sent: "_Sent") -> None:
        """Whole records in each request. A step that is taken again after a crash is not drawn twice."""
        records, sent.unsent = sent.unsent + sent.follower.new_records(), []
        sent.recent.extend(records)
        if not (records := [record for record in records if record["step"] > sent.step]):
            return
        for some in batched(records, max(1, POINTS_AT_ONCE // max(map(len, records)))):
            points = [p for r in some for p in _points(r, r["step"], r["time"]) if p.key not in ("step", "time")]
            self.client.log_batch(sent.info.run_id, points)
            sent.step, self.progressed = some[-1]["step"], time.monotonic()

    def _send_scores(self, sent: "_Sent") -> None:
        sent.series = all_series(self.run, sent.known)
        main, points = in_use(sent.series), []
        for series in sent.series:
            prefix = numbered("eval", series.number)
            for step, result in series.results.items():
                scores = {f"{prefix}/{name}": value for name, value in result["scores"].items()}
                if series is main:
                    scores[f"{MAIN_SCORE}/{prefix} {series.metric} - {series.direction()}"] = series.value(step)
                points += [p for p in _points(scores, step, result["time"]) if (p.key, step) not in sent.points]
        if points:
            self.client.log_batch(sent.info.run_id, points)
            sent.points.update((point.key, point.step) for point in points)

    def _send_status(self, sent: "_Sent", state: str, facts: dict[str, Any]) -> None:
        job = facts.get("jobs", [{}])[-1]
        ended = job.get("ended") or max([job.get("began", 0), *(record["time"] for record in sent.recent)])
        if state in ("RUNNING", "SCHEDULED"):
            if sent.status != (state, None):
                self.client.update_run(sent.info.run_id, state)
            sent.status = state, None
        elif sent.status != (status := ("KILLED" if state == "SILENT" else state, int(ended * 1000) or None)):
            self.client.set_terminated(sent.info.run_id, *status)
            sent.status = status

    def _try_artifacts(self, sent: "_Sent", status: str) -> None:
        """Artifacts and models may live on other servers than the metrics, and their trouble holds no metric back."""
        failed_at = self._artifacts_failed_at
        if status == "RUNNING" and failed_at is not None and time.monotonic() < failed_at + ARTIFACT_PAUSE_SECONDS:
            return
        try:
            before = sent.grid, dict(sent.registered)
            self._send_records(sent)
            self._send_grids(sent)
            if self.models:
                self._register_best(sent, status)
            if before != (sent.grid, sent.registered):
                self._describe(sent, status)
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
        if sent.config != self.config:
            self.client.log_text(sent.info.run_id, dump_config(self.config), "config.yaml")
            sent.config = self.config
        for series in sent.series:
            prefix = numbered("eval", number := series.number)
            if number not in sent.results:
                sent.results[number] = {file.path for file in self.client.list_artifacts(sent.info.run_id, prefix)}
            for step, result in series.results.items():
                if (path := f"{prefix}/{step:08d}.json") not in sent.results[number]:
                    self.client.log_dict(sent.info.run_id, result, path)
                    sent.results[number].add(path)
                    self.progressed = time.monotonic()

    def _send_grids(self, sent: "_Sent") -> None:
        steps = self.run.numbers("samples")
        sent.grids, new = len(steps), [step for step in steps if step > sent.grid]
        saved = (self.run.latest_step() or 0) if new else 0  # a grid without a checkpoint may yet be abandoned
        for step in (step for step in new if step <= saved):
            png = storage.read(path := self.run.grid_path(step))
            try:
                image = Image.open(BytesIO(png)).convert("RGB")
            except OSError as error:
                log.warning("%s is damaged, and is left out of MLflow: %s", path, error)
            else:
                self.client.log_image(sent.info.run_id, image, key=IMAGE_KEY, step=step, synchronous=True)
                with tempfile.TemporaryDirectory(prefix="tiger-") as folder:  # `log_image` would encode each anew
                    for name in (f"grids/{step:08d}.png", "samples.png"):  # the newest, where it is easy to find
                        storage.write(f"{folder}/{name}", png)
                    image.thumbnail(PREVIEW_SIZE)
                    image.save(f"{folder}/preview.png")
                    self.client.log_artifacts(sent.info.run_id, folder)
                save_view(self.client, sent.info, step)
                self.client.set_tag(sent.info.run_id, PREVIEW, step)
                sent.tags[PREVIEW] = str(step)
            self.client.set_tag(sent.info.run_id, "tiger.sent_grid", step)
            sent.grid, self.progressed = step, time.monotonic()

    def _describe(self, sent: "_Sent", state: str) -> None:
        run, series = self.run, in_use(sent.series)
        if new := {number: run.read_note(number) for number in run.numbers("notes") if number not in sent.notes}:
            sent.notes |= new
            self.config = with_rescues(self.config, stored_config(run.config_path))  # each comes with a note
        facts, tags = run.facts(), {}
        if "tiger.data_fingerprint" not in sent.tags and (latest := run.latest()):
            tags["tiger.data_fingerprint"] = latest.record["data"]["fingerprint"]
        snippet = grid = None
        if step := sent.tags.get(PREVIEW):  # with the step in its address, so that no browser shows an old one
            grid = f"get-artifact?path=preview.png&run_uuid={sent.info.run_id}&step={step}", view_link(sent.info)
        if series and sent.registered.get("best") == series.best:
            snippet = FROM_REGISTRY.format(uri=without_credentials(self.uri), model=sent.model(run))
        elif "tiger.data_fingerprint" in sent.tags | tags:
            snippet = FROM_FOLDER.format(root=run.root)
        tags[OUR_PART] = describe(run, self.config, state, list(sent.recent), series, sent.notes, snippet, grid)
        tags |= {f"tiger.code_{key}": value for key, value in facts.get("code", {}).items()}
        tags |= {f"tiger.parent_{key}": str(value) for key, value in facts.get("parent", {}).items() if key != "sha256"}
        if "reason" in facts or "tiger.reason" in sent.tags:
            tags["tiger.reason"] = facts.get("reason", "")[:2000]
        if not (changed := {key: value for key, value in tags.items() if sent.tags.get(key) != value}):
            return
        if OUR_PART in changed:
            now = self.client.get_run(sent.info.run_id).data.tags
            theirs = users_part(now.get(DESCRIPTION, ""), now.get(OUR_PART))
            changed[DESCRIPTION] = f"{theirs}\n\n{tags[OUR_PART]}".strip()
        self.client.log_batch(sent.info.run_id, tags=[RunTag(*tag) for tag in changed.items()])
        sent.tags |= tags

    def _register_best(self, sent: "_Sent", status: str) -> None:
        if status == "RUNNING" and time.monotonic() < sent.next_registration:
            return
        for series in sent.series:
            alias, step = "best" if series is in_use(sent.series) else f"best{series.number}", series.best
            if step and sent.registered.get(alias) != step and self.run.has_checkpoint(step):
                text = f"Step {step}: {series.metric} {series.value(step):.4g}"
                register(self.client, sent.info, sent.model(self.run), self.run.checkpoint_path(step), alias, text)
                sent.registered[alias], sent.next_registration = step, time.monotonic() + REGISTER_SECONDS


class _Sent:
    """What MLflow has."""

    def __init__(
        self, tracked: Any, attempt: Any, points: set[tuple[str, int]], follower: LogFollower, unsent: list[Any]
    ) -> None:
        self.info, self.attempt, self.points, self.follower, self.unsent = (
            tracked.info,
            attempt,
            points,
            follower,
            unsent,
        )
        self.status: tuple[str, int | None] = tracked.info.status, tracked.info.end_time
        self.step = max((step for key, step in points if key == EVERY_RECORD), default=0)
        self.grid = int(tracked.data.tags.get("tiger.sent_grid", -1))
        self.tags: dict[str, str] = dict(tracked.data.tags)
        self.config: Config | None = None  # since this process attached
        self.results: dict[int, set[str]] = {}  # each series' artifacts
        self.notes: dict[int, str] = {}
        self.recent: deque[dict[str, Any]] = deque(maxlen=RECENT)
        self.known: dict[int, Series] = {}
        self.series: list[Series] = []
        self.registered: dict[str, int] = {}  # the step under each alias
        self.next_registration = time.monotonic() + REGISTER_SECONDS
        self.grids = self.allowance = 0

    @property
    def listed(self) -> int:
        """How many files the last listing of the grids and scores had."""
        return self.grids + sum(len(series.results) for series in self.series)

    def model(self, run: Run) -> str:
        return self.tags.get("tiger.model") or model_name(run)


def _attempt(facts: dict[str, Any]) -> tuple[str, int]:
    return facts["id"], facts.get("attempt", 0)


def _points(values: dict[str, float], step: int, seconds: float) -> list[Metric]:
    return [Metric(key, value, int(seconds * 1000), step) for key, value in values.items()]
