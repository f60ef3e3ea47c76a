"""Averages a step's metrics between logged steps, and measures the speed."""

import time
from collections import Counter, defaultdict, deque
from contextlib import suppress

import torch

from ..distributed.backends.learner import Tensors
from ..distributed.ranks import Ranks

STEPS_AHEAD = 2  # that the host may have queued on the GPU


class Meter:
    """Sums metrics on the device, so that only a logged step waits for it. Skipped steps are counted apart."""

    def __init__(self, batch_size: int, ranks: Ranks) -> None:
        self.batch_size, self.ranks = batch_size, ranks
        self.streak = torch.zeros((), device=ranks.device)
        self.queued: deque[torch.cuda.Event] = deque()
        self._restart()

    def _restart(self) -> None:
        self.began, self.steps, self.waited = time.perf_counter(), 0, 0.0
        self.totals: dict[tuple[str, ...], torch.Tensor] = {}  # by the metrics' names, since some come on few steps

    def add(self, metrics: Tensors) -> None:
        taken = metrics["grad_norm/g"].isfinite()
        values = torch.stack([*metrics.values(), torch.ones_like(self.streak)]).where(taken, 0)
        self.totals[tuple(metrics)] = values + self.totals.get(tuple(metrics), 0)
        self.streak = (self.streak + 1) * ~taken
        self.steps += 1
        if taken.is_cuda:  # or the host would drain the loader into pinned memory, and then seem to wait for data
            self.queued.append(torch.cuda.current_stream().record_event())
            if len(self.queued) > STEPS_AHEAD:
                self.queued.popleft().synchronize()

    def _gpu_use(self) -> dict[str, float]:
        if (device := self.ranks.device).type != "cuda":
            return {}
        # Reserved, since what a CUDA graph uses as it replays does not count as allocated.
        use = {"gpu/peak_gigabytes": torch.cuda.max_memory_reserved(device) / 1e9}
        torch.cuda.reset_peak_memory_stats(device)  # or what cuDNN took to try its algorithms would stand for ever
        with suppress(Exception):  # the driver does not tell it everywhere, as under MIG
            use["gpu/busy"] = torch.cuda.utilization(device) / 100
        return use

    def read(self, step: int) -> dict[str, float]:
        sums, counts = defaultdict[str, float](float), Counter[str]()
        for names, totals in self.totals.items():
            *values, count = self.ranks.mean(totals)
            for name, value in zip(names, values, strict=True):
                sums[name] += value
                counts[name] += round(count)
        taken, seconds = counts["grad_norm/g"], time.perf_counter() - self.began
        record = {
            "step": step,
            "time": time.time(),
            **{name: total / counts[name] for name, total in sums.items() if counts[name]},
            "skipped_steps": self.steps - taken,
            "speed/pictures_per_second": self.steps * self.batch_size / seconds,
            "speed/data_wait": self.waited / seconds,
            **self._gpu_use(),
        }
        self._restart()
        return record
