"""Writes a run's metrics, grids and checkpoints, in order, while training goes on."""

import io
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from .. import storage
from ..config import Config
from ..data.shards import Shards
from ..drawing import Tiger
from ..grid import PER_PROMPT, captioned_grid
from ..pretrained import Frozen
from ..run import Run
from .checkpoint import save_checkpoint
from .learner import Tensors
from .step import Gan


class Recorder:
    """Every rank calls it, and the one that `writes` does the writing. A failed write stops the run."""

    def __init__(
        self, run: Run, config: Config, shards: Shards, frozen: Frozen, prompts: Sequence[str], start: int, writes: bool
    ) -> None:
        self.run, self.prompts, self.writes = run, prompts, writes
        self.record = {
            "config": config.model_dump(mode="json"),
            "towers": frozen.identities,
            "data": {"fingerprint": shards.fingerprint, "origin": shards.origin, "samples": shards.samples},
        }
        self._pool = ThreadPoolExecutor(1, "tiger-recorder")
        self._pending: deque[Future[None]] = deque()
        self._later(run.rewind_log, start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._pool:
            self._wait()

    def log(self, record: dict[str, float]) -> None:
        self._later(self.run.log, record)

    def checkpoint(self, gan: Gan, step: int) -> None:
        if self.writes:
            self._wait()  # so that at most one copy of the state is held
            pictures = Tiger(gan.ema, gan.text).pixels(self.prompts, seed=0, count=PER_PROMPT)
            self._later(self._save, gan.state(), list(pictures), step)

    def _save(self, state: dict[str, Tensors], pictures: list[np.ndarray], step: int) -> None:
        png = io.BytesIO()
        captioned_grid(self.prompts, pictures).save(png, "PNG")
        storage.write(self.run.grid_path(step), png.getvalue())
        save_checkpoint(self.run.checkpoint_path(step), state, {"step": step, **self.record})

    def _later(self, work: Callable[..., None], *arguments: Any) -> None:
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        if self.writes:
            self._pending.append(self._pool.submit(work, *arguments))

    def _wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()
