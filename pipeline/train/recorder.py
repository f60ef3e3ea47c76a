"""Writes a run's metrics, grids and checkpoints, in order, while training goes on."""

import json
import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch

from .. import storage
from ..config.schema import Config
from ..data.grid import PER_PROMPT, captioned_grid, png
from ..data.shards import Shards
from ..distributed.backends.learner import Tensors
from ..distributed.ranks import Ranks
from ..networks.fastpath import FastPath
from ..networks.pretrained import FrozenEncoders
from ..runs.checkpoint import save_checkpoint
from ..runs.retention import prune
from ..runs.run import Run
from .family import family_of

log = logging.getLogger(__name__)
COLLAPSED = 1.0  # of 255: images whose pixels spread less than this are the same image


def grid_images(
    config: Config, weights: Tensors, text: Any, device: torch.device, prompts: Sequence[str]
) -> list[np.ndarray]:
    """With plain operations and a prompt at a time, so that it builds nothing and takes little of training's memory."""
    tiger = family_of(config).sampler(config, weights, text, device, FastPath())
    return [image for prompt in prompts for image in tiger.arrays(prompt, seed=0, count=PER_PROMPT)]


class Recorder:
    """Every rank calls it, and rank 0 does the writing. A failed write stops the run."""

    def __init__(
        self,
        run: Run,
        config: Config,
        shards: Shards,
        frozen: FrozenEncoders,
        prompts: Sequence[str],
        log: bytes,
        ranks: Ranks,
        path: FastPath,
    ) -> None:
        self.run, self.config, self.prompts, self.text, self.ranks = run, config, prompts, frozen.text, ranks
        self.record = {
            "config": config.model_dump(mode="json"),
            "towers": frozen.identities,
            "data": {"fingerprint": shards.fingerprint, "origin": shards.origin, "samples": shards.distinct},
            "fast_path": asdict(path),
        }
        self.extras = frozen.to_store
        self.frozen_parameters = sum(
            p.numel() for network in (frozen.text, frozen.towers) for p in network.parameters()
        )
        self._pool = ThreadPoolExecutor(1, "tiger-recorder")
        self._pending: deque[Future[None]] = deque()
        self._log = log
        self._later(storage.write, run.metrics_path, log)  # without what was logged after the checkpoint

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._pool:
            self._wait()

    def log(self, record: dict[str, float]) -> None:
        self._later(self._append, json.dumps(record).encode() + b"\n")

    def checkpoint(self, state: dict[str, Tensors], step: int) -> None:
        if self.ranks.rank == 0:
            self._wait()  # so that copies of the state cannot pile up
            images = grid_images(self.config, state["ema"], self.text, self.ranks.device, self.prompts)
            self._later(self._save, state, images, step)

    def _append(self, line: bytes) -> None:
        storage.append(self.run.metrics_path, self._log, line)
        self._log += line

    def _save(self, state: dict[str, Tensors], images: list[np.ndarray], step: int) -> None:
        trained = sum(tensor.numel() for part in state if f"{part}_adam" in state for tensor in state[part].values())
        record = {"step": step, "parameters": trained + self.frozen_parameters, **self.record}
        storage.write(self.run.grid_path(step), png(captioned_grid(self.prompts, images)))
        save_checkpoint(self.run.checkpoint_path(step), {**state, **self.extras}, self._log, record)
        log.debug("Saved the checkpoint of step %d.", step)
        if step and np.std(images, axis=0, dtype=np.float32).mean() < COLLAPSED:
            self.run.note(f"The generator has collapsed: at step {step} it draws one image for all captions and noise.")
        prune(self.run, self.config.checkpoint.keep)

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
