"""Makes a new run that goes on from a checkpoint of another."""

import hashlib
import uuid
from collections.abc import Sequence
from typing import Any

from .. import storage
from ..config import recipes
from ..config.changes import at, check_changes, steered
from ..config.schema import Config, flatten
from ..errors import TigerError
from .checkpoint import MARKER, Checkpoint, save_parts
from .history import history_until, piece_path
from .resuming import stored_input
from .run import FORMAT, Run


def parent_record(checkpoint: Checkpoint, kind: str) -> dict[str, Any]:
    """What a run keeps of the checkpoint that it began with, which may be pruned or moved later."""
    record = {"kind": kind, "path": checkpoint.path, "step": checkpoint.step, "sha256": checkpoint.record["sha256"]}
    run = Run(checkpoint.path.rpartition("/checkpoints/")[0] or checkpoint.path)
    return record | ({"id": run.facts()["id"]} if storage.is_file(run.marker) else {})


def branch(parent: Run, new: Run, step: int | None, flags: Sequence[str]) -> tuple[int, Config]:
    """Copies the whole state at `step`, by default the newest, and returns that step and the new run's config."""
    kept = list(filter(parent.has_checkpoint, parent.numbers("checkpoints")))
    if (step := max(kept, default=0) if step is None else step) not in kept:
        raise TigerError(
            f"{parent.root} has no checkpoint at step {step}. It has: {', '.join(map(str, kept)) or 'none'}."
        )
    if storage.is_file(new.root) or storage.names(new.root):
        raise TigerError(f"{new.root} already holds something. Name a new or empty folder.")
    checkpoint, layers = Checkpoint(parent.checkpoint_path(step)), recipes.parse_flags(flags)
    config = recipes.build(recipes.stored_config(parent.config_path), layers)
    config = steered(config, checkpoint.config, step, forced=flatten(recipes.merged(layers)))
    check_changes(config)
    parent.check_same(checkpoint.config, at(config, step))
    if config.train.steps < step:
        raise TigerError(
            f"train.steps is {config.train.steps}, before step {step}. Raise it, or give an earlier --step."
        )
    checkpoint.verify()

    lines, origin = history_until(parent, checkpoint), parent_record(checkpoint, "branch")
    record = {key: value for key, value in checkpoint.record.items() if key not in ("format", "metrics_sha256")}
    record |= {"config": checkpoint.config.model_dump(mode="json"), "parent": origin}
    record["history"] = {"bytes": len(lines), "sha256": hashlib.sha256(lines).hexdigest()}
    save_parts(new.checkpoint_path(step), ((part, checkpoint.part(part)) for part in record["sha256"]), record, MARKER)
    for path in (new.metrics_path, piece_path(new, step)):
        storage.write(path, lines)
    for path in (parent.grid_path(step), f"{parent.root}/given.json"):
        if storage.is_file(path):
            storage.write(new.root + path.removeprefix(parent.root), storage.read(path))
    new.write_config(config)
    inputs = parent.inputs() | {"shards": stored_input(parent, "shards", "--data")}
    if not inputs["shards"] and storage.is_file(f"{parent.root}/shards/manifest.json"):
        inputs["shards"] = f"{parent.root}/shards"
    facts = {"format": FORMAT, "id": uuid.uuid4().hex, "status": "SCHEDULED", "parent": origin, "inputs": inputs}
    storage.write_json(new.marker, facts)  # last, so that half a copy is not taken for a run
    return step, config
