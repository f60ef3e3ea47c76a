"""The adversarial mathematics (section 3.4). Scores have one value per picture."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def hinge(real: Tensor, fake: Tensor, mismatched: Tensor) -> Tensor:
    """Equation 2, for each picture."""
    return F.relu(1 - real) + (F.relu(1 + fake) + F.relu(1 + mismatched)) / 2


def gradient_penalty(gradients: list[Tensor]) -> Tensor:
    """MA-GP for each picture: 2 norm^6, its gradient's norm being joint over all the inputs, in fp32 at least."""
    wide = [gradient.to(torch.promote_types(gradient.dtype, torch.float32)) for gradient in gradients]
    squared_norm = torch.stack([gradient.square().sum(tuple(range(1, gradient.ndim))) for gradient in wide]).sum(0)
    return 2 * squared_norm.pow(3)


def clip_cosine(embedding: Tensor, sentence: Tensor) -> Tensor:
    """Equation 1."""
    return F.cosine_similarity(embedding.to(sentence.dtype), sentence).mean()


def mutual_information(embedding: Tensor, sentence: Tensor, group_size: int, temperature: float) -> Tensor:
    """InfoNCE's lower bound on it, between picture and caption, in both directions.

    The negatives come from within a group, so that it does not depend on how a batch is shared out.
    """
    pictures, texts = (F.normalize(x.to(sentence.dtype)).unflatten(0, (-1, group_size)) for x in (embedding, sentence))
    logits = pictures @ texts.mT / temperature  # (groups, pictures, captions)
    matched = (logits.log_softmax(1) + logits.log_softmax(2)).diagonal(dim1=1, dim2=2) / 2
    return matched.mean() + math.log(group_size)


def generator_loss(score: Tensor, agreement: Tensor, clip_weight: float) -> Tensor:
    """Equation 4, but with the cosine subtracted: added, as printed, it would push picture and text apart."""
    return -score.mean() - clip_weight * agreement
