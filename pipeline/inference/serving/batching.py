"""Generates the images of concurrent requests in shared batches, on one thread."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np

from ...errors import TigerError
from ...rng import Purpose, make_rng
from ..prompts import unread
from .steps import Steps

CPU_BATCH = 16  # the text encoder's weights are then read once for all of them
MAX_WAITING = 1024  # images


class Busy(TigerError):
    """More images are waiting than the server can make soon."""


@dataclass(frozen=True)
class Wanted:
    prompt: str
    seed: int
    step: int | None
    truncation: float | None


@dataclass(frozen=True)
class Made:
    pixels: np.ndarray
    step: int
    truncation: float | None
    warning: str | None


class Batcher:
    """A batch is whatever is waiting when the last one ends, so a lone request never waits for company."""

    def __init__(self, steps: Steps) -> None:
        self.steps, self.size = steps, max(steps.batch_size, CPU_BATCH)
        self._thread, self._frames = ThreadPoolExecutor(1), 0
        self._waiting: deque[tuple[Wanted, asyncio.Future[Made]]] = deque()
        self._working: asyncio.Task[None] | None = None

    async def images(self, wanted: list[Wanted]) -> list[Made]:
        self._check_room(len(wanted))
        futures: list[asyncio.Future[Made]] = [asyncio.Future() for _ in wanted]
        self._waiting.extend(zip(wanted, futures, strict=True))
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())
        return await asyncio.gather(*futures)

    async def between(self, wanted: Wanted, other: str, frames: int) -> list[Made]:
        """The images on the way from one prompt to the `other`, with both ends."""
        self._check_room(frames)
        self._frames += frames
        try:
            return await self._on_thread(lambda: self._interpolate(wanted, other, frames))
        finally:
            self._frames -= frames

    def _check_room(self, count: int) -> None:
        if len(self._waiting) + self._frames + count > MAX_WAITING:
            raise Busy(f"About {MAX_WAITING:,} images are waiting already. Try again later.")

    async def _on_thread[T](self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    async def _work(self) -> None:
        while self._waiting:
            first = self._waiting[0][0]
            alike = (job for job in self._waiting if (job[0].step, job[0].truncation) == (first.step, first.truncation))
            for job in (jobs := list(islice(alike, self.size))):
                self._waiting.remove(job)
            await self._answer(jobs)

    async def _answer(self, jobs: list[tuple[Wanted, asyncio.Future[Made]]]) -> None:
        try:
            results = await self._on_thread(lambda: self._generate([wanted for wanted, _ in jobs]))
        except Exception as error:
            if len(jobs) > 1:  # one request's fault is no other's
                for job in jobs:
                    await self._answer([job])
            elif not jobs[0][1].cancelled():
                jobs[0][1].set_exception(error)
            return
        for (_, future), made in zip(jobs, results, strict=True):
            if not future.cancelled():
                future.set_result(made)

    def _generate(self, batch: list[Wanted]) -> list[Made]:
        step, tiger = self.steps.sampler(batch[0].step)
        truncation = batch[0].truncation or tiger.truncation
        prompts, rngs = [one.prompt for one in batch], [make_rng(one.seed, Purpose.IMAGE) for one in batch]
        images = tiger.generate_batch(prompts, rngs, truncation).cpu().numpy()
        return [Made(x, step, truncation, unread(tiger.text, text)) for x, text in zip(images, prompts, strict=True)]

    def _interpolate(self, wanted: Wanted, other: str, frames: int) -> list[Made]:
        step, tiger = self.steps.sampler(wanted.step)
        truncation = wanted.truncation or tiger.truncation
        images = tiger.interpolate([(wanted.prompt, wanted.seed), (other, wanted.seed)], frames, truncation)
        warning = unread(tiger.text, wanted.prompt) or unread(tiger.text, other)
        return [Made(np.asarray(image), step, truncation, warning) for image in images]
