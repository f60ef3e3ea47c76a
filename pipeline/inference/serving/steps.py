"""The model that is served: one export or checkpoint, or all of a run's checkpoints as they come and go."""

import posixpath
import time

from ... import storage
from ...errors import TigerError
from ...runs.checkpoint import Checkpoint
from ...runs.run import Run, find_checkpoint
from ..sampler import Tiger, load_text

FRESH_SECONDS = 1.0  # for which a checkpoint that was looked up is taken to be unchanged
LOADED = 3  # samplers that stay in memory


class NoSuchStep(TigerError):
    """A checkpoint that was never written, or has been pruned."""


class Steps:
    """`listed` may be called from any thread, and `sampler` from one."""

    def __init__(self, model: str) -> None:
        self.first = find_checkpoint(model)
        tiger, where = Tiger.load(self.first.path), storage.resolve_model(model)
        self.run = Run(where) if self.first.path.startswith(f"{where}/checkpoints/") else None
        self.name, self.size = posixpath.basename(where), tiger.config.model.size
        self.truncation, self.batch_size, self._first_tiger = tiger.truncation, tiger.batch_size, tiger
        self._loaded = {self.first.record["sha256"]["ema"]: tiger}  # by digest: a rescued run takes a step again
        self._found: dict[int | None, tuple[float, Checkpoint]] = {}

    def listed(self) -> list[int]:
        return list(filter(self.run.has_checkpoint, self.run.numbers("checkpoints"))) if self.run else [self.first.step]

    def sampler(self, step: int | None) -> tuple[int, Tiger]:
        """The sampler of that step, or of the newest, with its step."""
        self._found = {key: found for key, found in self._found.items() if time.monotonic() < found[0]}
        if step not in self._found:
            self._found[step] = time.monotonic() + FRESH_SECONDS, self._find(step)
        digest = (checkpoint := self._found[step][1]).record["sha256"]["ema"]
        self._loaded[digest] = tiger = self._loaded.pop(digest, None) or self._load(checkpoint)
        self._loaded = dict(list(self._loaded.items())[-LOADED:])
        return checkpoint.step, tiger

    def _find(self, step: int | None) -> Checkpoint:
        steps = self.listed()
        if (step := max(steps, default=0) if step is None else step) not in steps:
            raise NoSuchStep(f"There is no checkpoint at step {step}. GET /api/model lists those that are kept.")
        return Checkpoint(self.run.checkpoint_path(step)) if self.run else self.first

    def _load(self, checkpoint: Checkpoint) -> Tiger:
        known = self._first_tiger
        same_text = checkpoint.record["towers"]["clip.text"] == self.first.record["towers"]["clip.text"]
        text = known.text if same_text else load_text(checkpoint)
        return known.from_weights(checkpoint.config, checkpoint.tensors("ema"), text, known.device)
