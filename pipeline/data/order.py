"""Which samples each group of each step gets. It depends on the seed and the sizes, and never on the cluster.

An epoch is a seeded permutation of blocks of neighbouring samples. It is cut into one run for each group of the
batch (that group's stream), and each stream is shuffled within windows. So reads are long, each byte goes to one
rank, and any step can be reached without replaying those before it.

When the batch size or the seed changes within an epoch, the samples that it has left are cut into streams anew.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..config.changes import at
from ..config.schema import Config
from ..rng import Purpose, make_rng

BLOCK = 16  # samples; smaller where the data would have fewer than MIN_BLOCKS
MIN_BLOCKS = 4096
WINDOW = 128  # samples that a stream holds at once


class Lap(NamedTuple):
    """The samples that are cut into streams together: an epoch, or what is left of one."""

    key: tuple[int, ...]  # for the RNG
    size: int
    samples_at: Callable[[np.ndarray], np.ndarray]  # from places in the lap to sample numbers


class Order:
    def __init__(
        self,
        samples: int,
        batch_size: int,
        group_size: int,
        seed: int,
        start: int = 0,
        first_epoch: int = 0,
        rest: Lap | None = None,
    ) -> None:
        """From step `start`, it goes through the `rest` of an epoch, and then through whole ones from `first_epoch`."""
        self.samples, self.batch_size, self.group_size, self.seed = samples, batch_size, group_size, seed
        self.start, self.first_epoch, self.rest = start, first_epoch, rest
        self.block = min(BLOCK, max(1, samples // MIN_BLOCKS))
        # An epoch leaves out `samples % batch_size`, others each time. Data smaller than a batch wraps instead.
        self.epoch_steps = max(1, samples // batch_size)
        self.window_steps = max(1, WINDOW // group_size)
        self._epoch = lru_cache(maxsize=2)(self._shuffle_epoch)

    def window(self, step: int, stream: int) -> np.ndarray:
        """Sample numbers, (steps, group_size), from `step` (counted from 0) to the end of the window that holds it."""
        lap, into_lap, _ = self._lap(step)
        places, _ = self._window_places(lap, into_lap, stream)
        return lap.samples_at(places).reshape(-1, self.group_size)

    def changed(self, step: int, batch_size: int, seed: int) -> "Order":
        """The order that takes over at `step`, and first finishes this one's epoch."""
        lap, into_lap, next_epoch = self._lap(step)
        rest = self._left_of(lap, into_lap, step, seed) if into_lap or lap is self.rest else None
        return Order(self.samples, batch_size, self.group_size, seed, step, next_epoch, rest)

    def _lap(self, step: int) -> tuple[Lap, int, int]:
        """The step's lap, how many steps of that come before it, and the first epoch that they have not touched."""
        step -= self.start
        if self.rest:
            if step < self.rest.size // self.batch_size:
                return self.rest, step, self.first_epoch
            step -= self.rest.size // self.batch_size
        number, into_lap = divmod(step, self.epoch_steps)
        size = max(self.samples, self.batch_size)
        offset = self.first_epoch * self.samples + number * size
        lap = Lap((self.first_epoch + number,), size, lambda places: self._samples_at(offset + places))
        return lap, into_lap, -(-(offset + bool(into_lap)) // self.samples)

    def _window_places(self, lap: Lap, into_lap: int, stream: int) -> tuple[np.ndarray, int]:
        """The places that the stream's window still has to give, in order, and the place where that window ends."""
        lap_steps = lap.size // self.batch_size
        window, into_window = divmod(into_lap, self.window_steps)
        first = window * self.window_steps
        count = min(self.window_steps, lap_steps - first) * self.group_size
        start = (stream * lap_steps + first) * self.group_size
        places = start + make_rng(self.seed, Purpose.WINDOW, *lap.key, stream, window).permutation(count)
        return places[into_window * self.group_size :], start + count

    def _left_of(self, lap: Lap, into_lap: int, step: int, seed: int) -> Lap:
        """The lap's unused places, held as ranges, and turned by the seed so that the new streams start elsewhere."""
        streams, stream_size = self.batch_size // self.group_size, lap.size // self.batch_size * self.group_size
        ranges = []
        for stream in range(streams):
            places, end = self._window_places(lap, into_lap, stream)
            ranges += [*((place, place + 1) for place in sorted(places.tolist())), (end, (stream + 1) * stream_size)]
        starts, stops = np.array([*ranges, (streams * stream_size, lap.size)]).T
        ends = np.cumsum(stops - starts)
        turn = int(make_rng(seed, Purpose.EPOCH, *lap.key[:1], step).integers(ends[-1]))

        def samples_at(places: np.ndarray) -> np.ndarray:
            places = (places + turn) % ends[-1]
            index = np.searchsorted(ends, places, side="right")
            return lap.samples_at(stops[index] - (ends[index] - places))

        return Lap((lap.key[0], step), int(ends[-1]), samples_at)

    def _samples_at(self, places: np.ndarray) -> np.ndarray:
        """`places` count through all epochs, laid end to end."""
        epochs, places = np.divmod(places, self.samples)
        samples = np.empty_like(places)
        for epoch in np.unique(epochs):
            blocks, turn = self._epoch(int(epoch))
            block, within = np.divmod(places[epochs == epoch], self.block)
            samples[epochs == epoch] = (blocks[block] * self.block + within + turn) % self.samples
        return samples

    def _shuffle_epoch(self, epoch: int) -> tuple[np.ndarray, int]:
        """The blocks' order, with the short one last, and a turn that moves their edges."""
        rng, whole = make_rng(self.seed, Purpose.EPOCH, epoch), self.samples // self.block
        return np.append(rng.permutation(whole), whole), int(rng.integers(self.samples))


def order_of(samples: int, config: Config) -> Order:
    """The order of a run's steps after the last of its changes."""
    first = at(config, 0)
    order = Order(samples, first.train.batch_size, first.train.group_size, first.step_seed)
    for step in sorted({change.step for change in config.changes}):
        then = at(config, step + 1)
        if (then.train.batch_size, then.step_seed) != (order.batch_size, order.seed):
            order = order.changed(step, then.train.batch_size, then.step_seed)
    return order
