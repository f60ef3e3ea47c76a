"""The learning rate's warm-up and decay."""

import math

from ..config.sections import Train


def rate_factor(train: Train, step: int) -> float:
    """What both learning rates are multiplied by in `step`, counted from 1."""
    factor = min(1, step / train.warmup_steps) if train.warmup_steps else 1
    if train.decay_steps:
        done = min(1, max(0, step - train.decay_start) / train.decay_steps)
        left = (1 + math.cos(math.pi * done)) / 2 if train.decay == "cosine" else 1 - done
        factor *= train.decay_to + (1 - train.decay_to) * left
    return factor
