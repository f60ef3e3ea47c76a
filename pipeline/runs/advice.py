"""Reads a run's curves, and says what to do next."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from .. import storage
from ..config.schema import Config
from .run import Run
from .scores import Series
from .timeline import when

RECENT = 20  # records of the log that are looked at
PATIENCE = 3  # scores with no new best
FLAGS_FOR_DATA = {"train": " --data SHARDS", "pretrain": " --source SOURCE"}
NEXT = {
    "SCHEDULED": "Start it.",
    "KILLED": "Resume it.",
    "FAILED": "Mend the cause, and resume it.",
    "SILENT": "Its job is gone without a word, so it was probably killed.{heard} Resume it.",
}


def resume_command(run: Run) -> str:
    """Where the run does not know its data, as one of the first release does not, the command has a blank for that."""
    inputs, has_own = run.inputs(), storage.is_file(f"{run.root}/shards/manifest.json")
    command = inputs.get("command", "train")
    blank = (
        ""
        if has_own or inputs.get("mix") or (inputs.get("shards") or "shards") != "shards"
        else FLAGS_FOR_DATA[command]
    )
    return f"tiger {command} --run {shlex.quote(run.root)}{blank}"


def advice(
    run: Run, config: Config, state: str, records: Sequence[dict[str, Any]], series: Series | None
) -> Iterator[str]:
    """Sentences, with any command on a line of its own."""
    folder, records, resume = shlex.quote(run.root), records[-RECENT:], resume_command(run)
    heard = f" Its last metrics are from {when(records[-1]['time'])}." if records and "time" in records[-1] else ""
    if state == "RUNNING" and records:
        step, speed = records[-1]["step"], fmean(record["speed/pictures_per_second"] for record in records)
        hours = (config.train.steps - step) * config.train.batch_size / speed / 3600
        yield f"About {hours:,.1f} hours are left.{heard} If no more come, the job was killed: resume it.\n{resume}"
    elif state in NEXT:
        yield f"{NEXT[state].format(heard=heard)}\n{resume}"
    if not series:
        yield f"Nothing is scored, and losses do not measure quality.\ntiger eval {folder} --watch --data HELD_OUT"
    elif series.best:
        longer = f" Raise train.steps to go on.\n{resume} --train.steps {2 * config.train.steps}"
        yield from _on_scores(series, folder, {"RUNNING": " Keep it running.", "FINISHED": longer}.get(state, ""))
    if (wait := _mean(records, "speed/data_wait")) > 0.1 and len(records) == RECENT:
        yield f"{wait:.0%} of the time goes on waiting for data. Move the shards closer, or give each worker more CPU."
    for head in config.heads_used:
        real, fake, wrong = (_mean(records, f"{head}/{pair}") for pair in ("real", "fake", "mismatched"))
        if records and records[-1]["step"] >= 1000 and real - wrong < 0.05 * (real - fake):
            remedy = "check the captions" if config.heads.per_token else "try --heads.projection true"
            yield f"The {head} head ignores the captions. If the images do, {remedy}."


def _on_scores(series: Series, folder: str, action: str) -> Iterator[str]:
    best, steps = series.best, list(series.results)
    score = f"{series.metric} {series.value(best):.4g}"
    if samples := series.results[best].get("protocol", {}).get("samples"):
        score += f" on {samples:,} samples"
    yield f"The best checkpoint is step {best:,}, with {score}.\ntiger export {folder} OUT --best"
    if (since := len(steps) - 1 - steps.index(best)) >= PATIENCE:
        yield f"None of the {since} scored since then is better. More training is unlikely to pay."
    elif 0 in series.results and series.signs and series.loss(0) <= series.loss(best):
        yield f"That is no better than before training, when it was {series.value(0):.4g}."
    elif not since and len(steps) > 1:
        yield f"It is still improving, from {series.value(steps[-2]):.4g} at step {steps[-2]:,}.{action}"
    spread = [series.results[step]["scores"].get("diversity") for step in steps if step]
    if spread and spread[-1] is not None and spread[-1] < max(spread) / 2:
        yield f"Diversity within a prompt has fallen from {max(spread):.2g} to {spread[-1]:.2g}. Look at the grid."


def _mean(records: Sequence[dict[str, Any]], key: str) -> float:
    return fmean([record[key] for record in records if key in record] or [0])
