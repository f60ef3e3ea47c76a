"""Which samples each group of each step gets. It depends on the seed and the sizes, and never on the cluster.

An epoch is a seeded permutation of blocks of neighbouring samples. It is cut into one run for each group of the
batch (that group's stream), and each stream is shuffled within windows. So reads are long, each byte goes to one
rank, and any step can be reached without replaying those before it.
"""

from functools import lru_cache

import numpy as np

from ..rng import Purpose, make_rng

BLOCK = 16  # samples; smaller where the data would have fewer than MIN_BLOCKS
MIN_BLOCKS = 4096
WINDOW = 128  # samples that a stream holds at once


class Order:
    def __init__(self, samples: int, batch_size: int, group_size: int, seed: int) -> None:
        self.samples, self.batch_size, self.group_size, self.seed = samples, batch_size, group_size, seed
        self.block = min(BLOCK, max(1, samples // MIN_BLOCKS))
        # An epoch leaves out `samples % batch_size`, others each time. Data smaller than a batch wraps instead.
        self.epoch_steps = max(1, samples // batch_size)
        self.window_steps = max(1, WINDOW // group_size)
        self._epoch = lru_cache(maxsize=2)(self._shuffle_epoch)

    def window(self, step: int, stream: int) -> np.ndarray:
        """Sample numbers, (steps, group_size), from `step` (counted from 0) to the end of the window that holds it."""
        lap, into_lap = divmod(step, self.epoch_steps)
        window, into_window = divmod(into_lap, self.window_steps)
        first = window * self.window_steps
        steps = min(self.window_steps, self.epoch_steps - first)
        start = lap * max(self.samples, self.batch_size) + (stream * self.epoch_steps + first) * self.group_size
        places = start + make_rng(self.seed, Purpose.WINDOW, lap, stream, window).permutation(steps * self.group_size)
        return self._samples_at(places).reshape(steps, self.group_size)[into_window:]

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
