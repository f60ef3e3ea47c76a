"""Measures the training data before a GAN's first step. The results are buffers, and so part of every checkpoint."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import islice

import torch
from torch import Tensor

from ...models.statistics import Standardise, Statistics, pooled
from ...models.towers import Features
from ..config.schema import Config
from ..data.loader import Batch, Tokenize, batches
from ..data.shards import Shards

log = logging.getLogger(__name__)


def first_samples(shards: Shards, config: Config, tokenize: Tokenize) -> list[Batch]:
    """The run's first `train.calibration` samples, a group at a time. They do not depend on the number of ranks."""
    train = config.train
    log.info("Measuring the captions and features of %s samples.", f"{train.calibration:,}")
    whole = batches(shards, config, 0, tokenize=tokenize)
    groups = (Batch(*part) for batch in whole for part in zip(*(t.split(train.group_size) for t in batch), strict=True))
    return list(islice(groups, -(-train.calibration // train.group_size)))


def fit(statistics: Statistics, sentences: Tensor, features: Iterable[Features]) -> None:
    """Fits `statistics`, on the CPU, to the real images' features."""
    small, squares = gathered(features)
    for name, maps in small.items():
        for level, x, square in zip(statistics.levels[name].children(), maps, squares[name], strict=True):
            assert isinstance(level, Standardise)
            level.fit(x.mean((0, 2, 3)), square)
    statistics.fit_topics(sentences)
    if statistics.to_code.numel():
        statistics.fit_code(statistics.standardised(small), statistics.topics(sentences))


def align(statistics: Statistics, sentences: Tensor, noise: Tensor, features: Iterable[Features]) -> None:
    """`features` are those of a trained generator's images for these sentences and this noise."""
    statistics.align(
        noise, statistics.code(statistics.standardised(gathered(features)[0]), statistics.topics(sentences))
    )


def gathered(features: Iterable[Features]) -> tuple[Features, Features]:
    """Each level's pooled maps for all the samples, and each channel's mean square. Whole maps would not fit."""
    small, squares = defaultdict(list), defaultdict(list)
    for some in features:
        wide = {name: [level.to(torch.get_default_dtype()) for level in maps] for name, maps in some.items()}
        for name, maps in pooled(wide).items():
            small[name].append([level.cpu() for level in maps])
            squares[name].append([level.square().mean((0, 2, 3)).cpu() for level in wide[name]])
    return _by_level(small, torch.cat), _by_level(squares, lambda parts: torch.stack(parts).mean(0))


def _by_level(groups: dict[str, list[list[Tensor]]], join: Callable[[list[Tensor]], Tensor]) -> Features:
    return {name: [join(list(level)) for level in zip(*parts, strict=True)] for name, parts in groups.items()}
