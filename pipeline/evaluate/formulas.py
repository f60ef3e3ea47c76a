"""The formula of each built-in metric, under the metric's name."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..rng import Purpose, make_rng
from . import metrics
from .metrics import Gaussian


@dataclass(frozen=True)
class MetricInputs:
    """What a formula takes. Features are those of the metric's network, one row an image or a caption.

    `real`, `text`, `distractors` and `pairs` are None unless the metric needs them.
    """

    generated: Tensor
    real: Tensor
    text: Tensor  # of each generated image's caption
    distractors: np.ndarray  # for each row of `text`, 99 other rows
    pairs: tuple[Tensor, Tensor]  # two generated images for each of some prompts
    seed: int
    moments: tuple[Tensor, Tensor] | None = None  # published ones, which stand for the real images in FID
    logits: Callable[[Tensor], Tensor] = field(default_factory=torch.nn.Identity)  # Inception's last layer

    def to(self, device: torch.device) -> Self:
        moved = {
            key: tuple(part.to(device) for part in value) if isinstance(value, tuple) else value.to(device)
            for key, value in vars(self).items()
            if isinstance(value, Tensor | tuple)
        }
        return replace(self, **moved)  # type: ignore[arg-type]


def fid(inputs: MetricInputs) -> float:
    real = Gaussian.of_moments(*inputs.moments) if inputs.moments else Gaussian.fit(inputs.real)
    return metrics.frechet_distance(real, Gaussian.fit(inputs.generated))


def kid(inputs: MetricInputs) -> float:
    return metrics.kernel_distance(inputs.real, inputs.generated, make_rng(inputs.seed, Purpose.SCORE_SUBSETS))


def inception_score(inputs: MetricInputs) -> float:
    return metrics.inception_score(inputs.logits(inputs.generated))


def fd_dinov2(inputs: MetricInputs) -> float:
    return metrics.frechet_distance(Gaussian.fit(inputs.real), Gaussian.fit(inputs.generated))


def cmmd(inputs: MetricInputs) -> float:
    return metrics.cmmd(inputs.real, inputs.generated)


def precision(inputs: MetricInputs) -> float:
    return metrics.coverage(inputs.real, inputs.generated)


def recall(inputs: MetricInputs) -> float:
    return metrics.coverage(inputs.generated, inputs.real)


def diversity(inputs: MetricInputs) -> float:
    return 1 - metrics.mean_cosine(*inputs.pairs)


def clip_score(inputs: MetricInputs) -> float:
    return metrics.mean_cosine(inputs.generated, inputs.text)


def r_precision(inputs: MetricInputs) -> float:
    return metrics.r_precision(inputs.generated, inputs.text, inputs.distractors)
