"""Scores from features."""

import torch
from torch import Tensor


def frechet_distance(a: Tensor, b: Tensor) -> float:
    """Between Gaussians fitted to two sets of rows. Real, and right, on rank-deficient covariances too."""
    a, b = a.double(), b.double()
    x, y = _covariance_root(a), _covariance_root(b)
    # With covariances X'X and Y'Y, the trace of their product's root is the sum of the singular values of XY'.
    shared = torch.linalg.svdvals(x @ y.T).sum()
    return max(0.0, float((a.mean(0) - b.mean(0)).square().sum() + x.square().sum() + y.square().sum() - 2 * shared))


def _covariance_root(rows: Tensor) -> Tensor:
    return torch.linalg.qr((rows - rows.mean(0)) / (len(rows) - 1) ** 0.5, mode="r").R


def clip_score(pictures: Tensor, sentences: Tensor) -> float:
    """The mean cosine between each picture and its caption, which the paper calls R-precision."""
    return float(torch.cosine_similarity(pictures.double(), sentences.double()).mean())
