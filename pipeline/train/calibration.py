"""Measures the training data before a GAN's first step. The results are buffers, and so part of every checkpoint."""

import copy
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
from ..distributed.backends.learner import Tensors
from ..networks.build import build_generator
from .trainer import Trainer

log = logging.getLogger(__name__)


@torch.no_grad()
def measure(
    trainer: Trainer, shards: Shards, statistics: Statistics | None, trained: Tensors | None
) -> tuple[Tensor, Tensors]:
    """Returns the first samples' sentences, and a state for `statistics` that suits a `trained` generator's noise."""
    config, device, towers = trainer.config, trainer.ranks.device, trainer.towers
    groups = [group.to(device) for group in first_samples(shards, config, trainer.text.tokenize)]
    by_group = [trainer.text(group.tokens).float() for group in groups]
    sentences = torch.cat(by_group).cpu()
    if not statistics:
        return sentences, {}
    real = (towers(g.images / 127.5 - 1, g.real_crops if config.train.crop < 1 else None, False)[0] for g in groups)
    fit(statistics := copy.deepcopy(statistics).cpu(), sentences, real)
    if trained and config.train.coupling:
        generator = build_generator(config, trainer.text.dim, trainer.bf16).eval()
        generator.load_state_dict(trained)
        noise = [group.noise for group in groups]
        generated = (towers(images, None, False)[0] for images in map(generator.to(device), noise, by_group))
        align(statistics, sentences, torch.cat(noise).cpu(), generated)
    return sentences, statistics.state_dict()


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
        wide = {name: [level.float() for level in maps] for name, maps in some.items()}
        for name, maps in pooled(wide).items():
            small[name].append([level.cpu() for level in maps])
            squares[name].append([level.square().mean((0, 2, 3)).cpu() for level in wide[name]])
    return _by_level(small, torch.cat), _by_level(squares, lambda parts: torch.stack(parts).mean(0))


def _by_level(groups: dict[str, list[list[Tensor]]], join: Callable[[list[Tensor]], Tensor]) -> Features:
    return {name: [join(list(level)) for level in zip(*parts, strict=True)] for name, parts in groups.items()}
