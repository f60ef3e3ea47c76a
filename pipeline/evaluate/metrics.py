"""Scores from features, one row an image."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 2048  # rows at a time, where all pairs would not fit in memory
NEIGHBOURS = 3
CANDIDATES = 100
CMMD_BANDWIDTH, CMMD_SCALE = 10, 1000


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor
    root: Tensor  # the covariance is root' root

    @classmethod
    def fit(cls, rows: Tensor) -> Self:
        mean = rows.mean(0, dtype=torch.float64)
        blocks = ((block - mean) / (len(rows) - 1) ** 0.5 for block in rows.split(BLOCK))
        if len(rows) <= rows.shape[1]:
            return cls(mean, torch.cat(list(blocks)))
        return cls.of_moments(mean, sum(block.T @ block for block in blocks))  # type: ignore[arg-type]

    @classmethod
    def of_moments(cls, mean: Tensor, covariance: Tensor) -> Self:
        values, vectors = torch.linalg.eigh(covariance.double())
        real = values > values[-1] * len(values) * torch.finfo(torch.float64).eps  # the root would magnify rounding
        return cls(mean.double(), (vectors[:, real] * values[real].sqrt()).T)


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    """Real, and right, on rank-deficient covariances too."""
    # With covariances X'X and Y'Y, the trace of their product's root is the sum of the singular values of XY'.
    shared = _nuclear_norm(a.root @ b.root.T)
    spread = a.root.square().sum() + b.root.square().sum()
    return max(0.0, float((a.mean - b.mean).square().sum() + spread - 2 * shared))


def _nuclear_norm(matrix: Tensor) -> Tensor:
    """[[0, M'], [M, 0]] has M's singular values, with both signs, as eigenvalues. A GPU's SVD iterates far longer."""
    rows, columns = matrix.shape
    return torch.linalg.eigvalsh(F.pad(matrix, (0, rows, columns, 0)), UPLO="L").abs().sum() / 2


def kernel_distance(real: Tensor, generated: Tensor, rng: np.random.Generator, subsets: int = 100) -> float:
    """KID: the unbiased squared MMD under a cubic kernel, averaged over subsets of up to 1,000 of each side."""
    size, total = min(len(real), len(generated), 1000), 0.0

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b.T / a.shape[1] + 1) ** 3

    for _ in range(subsets := 1 if len(real) == len(generated) == size else subsets):
        x, y = (rows[rng.choice(len(rows), size, replace=False).tolist()].double() for rows in (generated, real))
        within = kernel(x, x) + kernel(y, y)
        total += float((within.sum() - within.trace()) / (size * (size - 1)) - 2 * kernel(x, y).mean())
    return total / subsets


def cmmd(real: Tensor, generated: Tensor) -> float:
    """The squared MMD of unit vectors under a Gaussian kernel (Jayasumana et al.), biased as in the paper's code."""
    x, y = F.normalize(real.double()), F.normalize(generated.double())  # every kernel value is above 0.98

    def mean_kernel(a: Tensor, b: Tensor) -> Tensor | float:
        sums = (((block @ b.T - 1) / CMMD_BANDWIDTH**2).exp().sum() for block in a.split(BLOCK // 4))
        return sum(sums) / (len(a) * len(b))

    return CMMD_SCALE * float(mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y))


def inception_score(logits: Tensor, splits: int = 10) -> float:
    """exp(KL(p(class | image) || p(class))), averaged over splits of at least two images."""
    scores = []
    for part in logits.tensor_split(min(splits, len(logits) // 2)):
        probabilities = part.double().softmax(1)
        scores.append(
            (torch.special.entr(probabilities.mean(0)).sum() - torch.special.entr(probabilities).sum(1).mean()).exp()
        )
    return float(torch.stack(scores).mean())


def coverage(centres: Tensor, points: Tensor) -> float:
    """The share of `points` that lie within some centre's distance to its third neighbour (Kynkäänniemi et al.).

    With real centres it is precision, and with generated ones recall.
    """
    mean = centres.mean(0)  # far from the origin, fp32 would lose the distances
    centres, points = centres - mean, points - mean
    nearest = (torch.cdist(block, centres).topk(NEIGHBOURS + 1, largest=False).values for block in centres.split(BLOCK))
    radii = torch.cat([distances[:, -1] for distances in nearest])  # the nearest is the centre itself
    return sum(int((torch.cdist(block, centres) < radii).any(1).sum()) for block in points.split(BLOCK)) / len(points)


def mean_cosine(a: Tensor, b: Tensor) -> float:
    return float(torch.cosine_similarity(a.double(), b.double()).mean())


def r_precision(images: Tensor, text: Tensor, distractors: np.ndarray) -> float:
    """The share of images that are closer to their own caption than to all their `distractors`, given as rows."""
    text, hits = F.normalize(text), 0
    candidates = torch.from_numpy(np.c_[np.arange(len(distractors)), distractors]).to(text.device)
    for block, numbers in zip(images.split(256), candidates.split(256), strict=True):
        cosines = (text[numbers] * block[:, None]).sum(2)
        hits += int((cosines[:, 0] > cosines[:, 1:].amax(1)).sum())
    return hits / len(images)
