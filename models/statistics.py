"""Statistics of the training data, measured once before the first step: for the token heads, and for coupled noise.

Coupling gives each real image the noise that should generate it. The image's code is its features' main components,
less what its caption predicts, at unit variance. Over the dataset that is close to Gaussian noise, so the generator
can be trained to match each real image, and still be sampled with plain noise.
"""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .towers import Features

TOPICS = 32  # main directions of the sentence vectors
GRID = 4  # to which each level is pooled for the code


def pooled(features: Features) -> Features:
    return {name: [F.adaptive_avg_pool2d(level, GRID) for level in maps] for name, maps in features.items()}


def sentence_std(sentences: Tensor) -> Tensor:
    """One spread for all values. It has a floor, since a dataset may have a single caption."""
    return sentences.var(0).mean().sqrt().clamp(min=0.05 * sentences.square().mean().sqrt())


class Standardise(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.zeros(width, 1, 1)), nn.Buffer(torch.ones(width, 1, 1))

    def forward(self, level: Tensor) -> Tensor:
        return ((level - self.mean) / self.std).to(level.dtype)

    def fit(self, mean: Tensor, mean_square: Tensor) -> None:
        std = (mean_square - mean.square()).clamp(min=0).sqrt()
        self.mean.copy_(mean[:, None, None])
        self.std.copy_((std + 0.2 * std.mean() + 1e-6)[:, None, None])  # a nearly dead channel is not blown up


class Statistics(nn.Module):
    def __init__(self, widths: Mapping[str, Sequence[int]], sentence_dim: int, noise_dim: int, code_dim: int) -> None:
        """`widths` has those of each tower's levels."""
        super().__init__()
        self.levels = nn.ModuleDict({name: nn.ModuleList(map(Standardise, levels)) for name, levels in widths.items()})
        self.sentence_mean = nn.Buffer(torch.zeros(sentence_dim))
        self.to_topics = nn.Buffer(torch.eye(sentence_dim, TOPICS))
        self.to_code = nn.Buffer(torch.zeros(GRID**2 * sum(map(sum, widths.values())), code_dim))
        self.mean_code = nn.Buffer(torch.zeros(code_dim))
        self.expected_code = nn.Buffer(torch.zeros(TOPICS, code_dim))  # from the topics
        self.to_noise = nn.Buffer(torch.eye(code_dim, noise_dim))  # orthonormal rows, or zeros where there is no code

    def standardised(self, features: Features) -> Features:
        return {
            name: [level(x) for level, x in zip(cast(nn.ModuleList, levels), features[name], strict=True)]
            for name, levels in self.levels.items()
        }

    def topics(self, sentences: Tensor) -> Tensor:
        """The sentences along their main directions, at unit variance."""
        return (sentences - self.sentence_mean) @ self.to_topics

    def code(self, standardised: Features, topics: Tensor) -> Tensor:
        code = _flat(pooled(standardised)).to(topics.dtype) @ self.to_code
        return code - self.mean_code - topics @ self.expected_code

    def coupled(self, noise: Tensor, code: Tensor, correlation: float) -> Tensor:
        """Noise of the same variance, which has that `correlation` with the code."""
        replaced = noise @ self.to_noise.T
        return noise + (correlation * code + ((1 - correlation**2) ** 0.5 - 1) * replaced) @ self.to_noise

    def fit_topics(self, sentences: Tensor) -> None:
        self.sentence_mean.copy_(sentences.mean(0))
        directions, spreads = _components(sentences - self.sentence_mean, TOPICS)
        self.to_topics.copy_(directions / spreads.clamp(min=0.01 * sentences.norm(dim=1).mean()))

    def fit_code(self, standardised: Features, topics: Tensor) -> None:
        """The scale comes from a quarter of the samples that is set aside: components flatter their own samples."""
        rows, most = _flat(standardised), len(topics) * 3 // 4
        rows -= (mean := rows.mean(0))  # each position has a mean of its own
        explained = topics.T @ rows / len(rows)
        rows -= topics @ explained
        directions, _ = _components(rows[:most], self.to_code.shape[1])
        spreads = (rows[most:] @ directions).square().mean(0).sqrt()
        varied = spreads > 1e-2  # a few images have few components, and the rest of the noise stays as it is
        self.to_code.copy_(directions * (1 / spreads).where(varied, 0))
        self.mean_code.copy_(mean @ self.to_code)
        self.expected_code.copy_(explained @ self.to_code)
        self.to_noise.copy_(torch.eye(*self.to_noise.shape) * varied[:, None])

    def align(self, noise: Tensor, code: Tensor) -> None:
        """Turns the code to where a trained generator expects it, given the `code` of its images for that `noise`."""
        varied = self.to_noise.any(1)
        left, _, right = torch.linalg.svd((code - code.mean(0)).T[varied] @ noise, full_matrices=False)
        self.to_noise[varied] = left @ right


def _flat(features: Features) -> Tensor:
    return torch.cat([level.flatten(1) / level.shape[1] ** 0.5 for maps in features.values() for level in maps], dim=1)


def _components(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The main directions of centred rows, as unit columns, and the spread along each. Any beyond the rank are 0."""
    values, vectors = (side.flip(-1)[..., :count] for side in torch.linalg.eigh((rows @ rows.T).double()))
    lengths = values.clamp(min=0).sqrt() * (values > 1e-5 * values[0])
    vectors = vectors * vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()  # the same on every machine
    directions = rows.T @ (vectors * (1 / lengths).where(lengths > 0, 0)).to(rows.dtype)
    missing = 0, count - len(values)
    return F.pad(directions, missing), F.pad(lengths / len(rows) ** 0.5, missing).to(rows.dtype)
