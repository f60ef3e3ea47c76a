"""Settings that change in the course of a run.

A config's sections hold the newest values, and its `changes` say at which step each took over from what. So the config
alone repeats the run.
"""

import re
from collections.abc import Collection
from typing import Any

from ..errors import TigerError
from .recipes import with_values
from .schema import STEERABLE, Change, Config


def at(config: Config, step: int) -> Config:
    """The config with which `step` is taken: without the changes that come after it. Step 0 has none."""
    if not (later := [change for change in config.changes if change.step >= step]):
        return config
    earlier = [change for change in config.changes if change.step < step]
    return with_values(config, {change.key: change.old for change in reversed(later)} | {"changes": earlier})


def stretches(config: Config, step: int) -> list[Config]:
    """Each of the configs with which the run goes on after `step`."""
    steps = sorted({step, *(change.step for change in config.changes if change.step > step)})
    return [at(config, one + 1) for one in steps]


def images_seen(config: Config, step: int) -> int:
    resized = [c for c in config.changes if c.key == "train.batch_size"]
    extra = sum((int(c.old or 0) - int(c.new or 0)) * min(c.step, step) for c in resized)
    return step * config.train.batch_size + extra


def steered(config: Config, past: Config, step: int, forced: Collection[str] = ()) -> Config:
    """Records how `config` differs from the `past` config of the checkpoint at `step`, as changes after that step.

    Changes that are on record for later steps stay, but for the keys that now have another value or are `forced`.
    """
    old, coming = past.flat(), [change for change in config.changes if change.step >= step]
    for key, value in config.flat().items():
        if key not in old or not re.fullmatch(STEERABLE, key) or (key == "seed" and key not in forced):
            continue
        if key in forced or value != next((c.new for c in reversed(coming) if c.key == key), old[key]):
            coming = [change for change in coming if change.key != key]
            coming += [Change(step=step, key=key, old=old[key], new=value)] * (value != old[key])
    return with_values(config, {"changes": [*past.changes, *coming]})


def with_rescues(config: Config, stored: Config) -> Config:
    """The config with the rescues that the run has made by itself since it began with that config."""
    rescues = [change for change in stored.changes if change.key == "train.reseed"]
    others = [change for change in config.changes if change.key != "train.reseed"]
    if not rescues:
        return config
    return with_values(config, {"train.reseed": stored.train.reseed, "changes": others + rescues})


def check_changes(config: Config) -> None:
    """Refuses a record that does not lead to the config's values, or on whose way a network comes or goes."""
    values: dict[str, Any] = config.flat()
    for change in reversed(config.changes):
        if values.get(change.key, ...) != change.new:
            raise TigerError(
                f"The config's changes set {change.key} to {change.new} after step {change.step}, but it then has "
                f"{values.get(change.key)}. For a new run with the newest values throughout, add --changes []."
            )
        values[change.key] = change.old
        before = at(config, change.step)
        if (before.used_towers.keys(), before.heads_used) != (config.used_towers.keys(), config.heads_used):
            raise TigerError("A weight that goes to or from 0 would add or remove a network. Start a new run for that.")


def describe(change: Change) -> str:
    return f"{change.key} changed from {change.old} to {change.new}"
