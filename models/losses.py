"""The adversarial mathematics (section 3.4). Scores have one value per picture."""

import torch
import torch.nn.functional as F
from torch import Tensor


def hinge(real: Tensor, fake: Tensor, mismatched: Tensor) -> Tensor:
    """Equation 2."""
    return F.relu(1 - real).mean() + (F.relu(1 + fake).mean() + F.relu(1 + mismatched).mean()) / 2


def gradient_penalty(gradients: list[Tensor]) -> Tensor:
    """MA-GP: 2 E[norm^6], where the norm of each picture's gradient is joint over all the inputs, in fp32 at least."""
    wide = [gradient.to(torch.promote_types(gradient.dtype, torch.float32)) for gradient in gradients]
    squared_norm = torch.stack([gradient.square().sum(tuple(range(1, gradient.ndim))) for gradient in wide]).sum(0)
    return 2 * squared_norm.pow(3).mean()


def clip_cosine(embedding: Tensor, sentence: Tensor) -> Tensor:
    """Equation 1."""
    return F.cosine_similarity(embedding.to(sentence.dtype), sentence).mean()


def generator_loss(score: Tensor, cosine: Tensor, clip_weight: float) -> Tensor:
    """Equation 4, but with the cosine subtracted: added, as printed, it would push picture and text apart."""
    return -score.mean() - clip_weight * cosine
