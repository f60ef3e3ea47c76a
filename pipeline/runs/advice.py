"""Reads a run's curves, and says what to do next."""

import shlex
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ..config.schema import Config
from .run import Run
from .scores import Series

RECENT = 20  # records of the log that are looked at
PATIENCE = 3  # scores with no new best


def advice(
    run: Run, config: Config, status: str, records: Sequence[dict[str, Any]], series: Series | None
) -> Iterator[str]:
    """Sentences, with any command on a line of its own."""
    folder, records = shlex.quote(run.root), records[-RECENT:]
    if status == "RUNNING" and records:
        step, speed = records[-1]["step"], fmean(record["speed/pictures_per_second"] for record in records)
        hours = (config.train.steps - step) * config.train.batch_size / speed / 3600
        yield f"At step {step:,} of {config.train.steps:,}, with about {hours:,.1f} hours left."
    elif status in ("FAILED", "KILLED"):
        yield "The job ended early. The same command resumes it."
    if not series:
        yield f"Nothing is scored, and losses do not measure quality.\ntiger eval {folder} --watch --data HELD_OUT"
    else:
        yield from _on_scores(series, folder, status)
    if (wait := _mean(records, "speed/data_wait")) > 0.1 and len(records) == RECENT:
        yield f"{wait:.0%} of the time goes on waiting for data. Move the shards closer, or give each worker more CPU."
    for head in config.heads_used:
        real, fake, wrong = (_mean(records, f"{head}/{pair}") for pair in ("real", "fake", "mismatched"))
        if records and records[-1]["step"] >= 1000 and real - wrong < 0.05 * (real - fake):
            yield f"The {head} head ignores the captions. If the images do, try --heads.projection true."


def _on_scores(series: Series, folder: str, status: str) -> Iterator[str]:
    best, steps = series.best, list(series.results)
    score = f"{series.metric} {series.value(best):.4g}"
    if samples := series.results[best].get("protocol", {}).get("samples"):
        score += f" on {samples:,} samples"
    yield f"The best checkpoint is step {best:,}, with {score}.\ntiger export {folder} OUT --best"
    if (since := len(steps) - 1 - steps.index(best)) >= PATIENCE:
        yield f"None of the {since} scored since then is better. More training is unlikely to pay."
    elif not since and len(steps) > 1:
        action = "Keep it running." if status == "RUNNING" else "Raise train.steps, and run the same command again."
        yield f"It is still improving, from {series.value(steps[-2]):.4g} at step {steps[-2]:,}. {action}"
    spread = [series.results[step]["scores"].get("diversity") for step in steps if step]
    if spread and spread[-1] is not None and spread[-1] < max(spread) / 2:
        yield f"Diversity within a prompt has fallen from {max(spread):.2g} to {spread[-1]:.2g}. Look at the grid."


def _mean(records: Sequence[dict[str, Any]], key: str) -> float:
    return fmean([record[key] for record in records if key in record] or [0])
