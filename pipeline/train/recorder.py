"""Writes a run's metrics, grids and checkpoints, in order, while training goes on."""

import logging
import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch

from .. import storage
from ..config.changes import at
from ..config.schema import Config
from ..data.grid import PER_PROMPT, captioned_grid, png
from ..data.shards import Shards
from ..distributed.backends.learner import Tensors
from ..distributed.ranks import Ranks
from ..inference.sampler import NotFinite
from ..networks.fastpath import FastPath
from ..networks.pretrained import FrozenEncoders
from ..runs.checkpoint import Checkpoint, save_checkpoint
from ..runs.history import History
from ..runs.retention import prune
from ..runs.run import Run
from ..runs.scores import Series
from .family import family_of
from .rescue import Setback, has_collapsed, noise_spread

log = logging.getLogger(__name__)
SPREAD_PROMPTS = 4  # on which the generator is checked for collapse


def grid_images(
    config: Config, weights: Tensors, text: Any, device: torch.device, prompts: Sequence[str]
) -> list[np.ndarray]:
    """With plain operations and a prompt at a time, so that it builds nothing and takes little of training's memory."""
    tiger = family_of(config).sampler(config, weights, text, device, FastPath())
    try:
        return [image for prompt in prompts for image in tiger.arrays(prompt, seed=0, count=PER_PROMPT)]
    except NotFinite:  # the watchdog takes a black grid for a collapse, and the run can be rescued
        return [np.zeros((config.model.size, config.model.size, 3), np.uint8)] * (len(prompts) * PER_PROMPT)


class Recorder:
    """Every rank calls it, and rank 0 does the writing. A failed write stops the run."""

    def __init__(
        self,
        run: Run,
        config: Config,
        shards: Shards,
        frozen: FrozenEncoders,
        prompts: Sequence[str],
        latest: Checkpoint | None,
        ranks: Ranks,
        path: FastPath,
    ) -> None:
        self.run, self.config, self.prompts, self.text, self.ranks = run, config, prompts, frozen.text, ranks
        self.record: dict[str, Any] = {
            "towers": frozen.identities,
            "data": {"fingerprint": shards.fingerprint, "origin": shards.origin, "samples": shards.distinct},
            "fast_path": asdict(path),
        }
        self.extras, self.shards, self.family = frozen.to_store, shards, family_of(config)
        self.frozen_parameters = sum(
            p.numel() for network in (frozen.text, frozen.towers) for p in network.parameters()
        )
        self._pool = ThreadPoolExecutor(1, "tiger-recorder")
        self._pending: deque[Future[None]] = deque()
        self._scored: dict[int, Series] = {}
        self.spread: dict[str, float] = latest.record.get("noise_spread", {}) if latest else {}  # `now` and `peak`
        if ranks.rank == 0:
            self.history = History(run, latest)
            self.record |= {"parent": parent} if (parent := run.facts().get("parent")) else {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._pool:
            self._later(lambda: self.history.journal.join())
            self._wait()

    def log(self, record: dict[str, float]) -> None:
        self._later(lambda: self.history.append(record))

    def checkpoint(self, state: dict[str, Tensors], step: int) -> None:
        """Saves the state, unless the generator has collapsed since the last checkpoint: that is a `Setback`."""
        fault = None
        if self.ranks.rank == 0:
            self._wait()  # so that copies of the state cannot pile up
            if self.family.grid:
                self.prompts, images = self.family.grid(self.config, state["ema"], self.shards, self.ranks.device)
            else:
                images = grid_images(self.config, state["ema"], self.text, self.ranks.device, self.prompts)
            if not (fault := self._collapse(state["generator"], step) if self.family.can_collapse else None):
                self._later(self._save, state, images, step, self.spread)
        if fault := self.ranks.gather(fault)[0]:
            raise Setback(fault)

    def _collapse(self, weights: Tensors, step: int) -> str | None:
        """Looks at the trained weights without truncation, since the EMA would show a collapse only later."""
        config = self.config.model_copy(update={"eval": self.config.eval.model_copy(update={"truncation": None})})
        images = grid_images(config, weights, self.text, self.ranks.device, prompts := self.prompts[:SPREAD_PROMPTS])
        before, now, peak = (
            self.spread.get("now", math.inf),
            noise_spread(images, PER_PROMPT),
            self.spread.get("peak", 0),
        )
        self.spread = {"now": now, "peak": max(now, peak)}
        if not step or not has_collapsed(now, peak):
            return None
        fault = f"The generator has collapsed: at step {step} it gives one image for a caption, whatever the noise."
        if has_collapsed(before, peak) or not config.train.rescues:  # the first: the last checkpoint is no better
            self.run.note(fault)
            return None
        self._later(storage.write, self.run.grid_path(step), png(captioned_grid(prompts, images)))
        return fault

    def _save(self, state: dict[str, Tensors], images: list[np.ndarray], step: int, spread: dict[str, float]) -> None:
        trained = sum(tensor.numel() for part in state if f"{part}_adam" in state for tensor in state[part].values())
        record = {"step": step, "parameters": trained + self.frozen_parameters, "noise_spread": spread, **self.record}
        record |= {"config": at(self.config, step).model_dump(mode="json"), "history": self.history.seal(step)}
        storage.write(self.run.grid_path(step), png(captioned_grid(self.prompts, images)))
        save_checkpoint(self.run.checkpoint_path(step), {**state, **self.extras}, record)
        log.debug("Saved the checkpoint of step %d.", step)
        prune(self.run, self.config.checkpoint, self._scored)

    def _later(self, work: Callable[..., None], *arguments: Any) -> None:
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        if self.ranks.rank == 0:
            self._pending.append(self._pool.submit(self._in_turn, list(self._pending)[-1:], work, arguments))

    @staticmethod
    def _in_turn(before: list[Future[None]], work: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Nothing is written after a failure: a checkpoint vouches for all the metrics before it."""
        while before:
            before.pop().result()
        work(*arguments)

    def _wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()
