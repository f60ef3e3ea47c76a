"""All of a run's randomness, keyed by what it is for and never by who draws it or when."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """The RNG streams. Changing a number here changes every run and every seed's image."""

    EPOCH = 0
    WINDOW = 1
    GROUP = 2
    IMAGE = 3
    SCORE_CAPTIONS = 4
    SCORE_NOISE = 5
    PROMPTS = 6
    SCORE_AGAIN = 7
    SCORE_SUBSETS = 8
    SCORE_DISTRACTORS = 9
    TORCH = 10


def make_rng(seed: int, purpose: Purpose, *position: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(purpose, *position))))
