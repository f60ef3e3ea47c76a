"""The GAN's objective (section 3.4 of the paper): each network minimises a weighted sum of terms."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Term:
    """`function` takes `Generated` or `Scores`, and gives one value for each image, or their mean."""

    function: Callable[[Any], Tensor]
    weight: float = 1.0


class Scores(NamedTuple):
    """What the discriminator's terms see: one head's score for each kind of pair of an image and a caption."""

    real: Tensor
    fake: Tensor
    mismatched: Tensor
    gradients: Callable[[], list[Tensor]]  # of the real pairs' scores, by the tower's features and by the sentence
    unconditional: tuple[Tensor, Tensor] | None = None  # a two-way head's other scores, real and fake
    levels: Sequence[tuple[Tensor, Tensor, Tensor]] = ()  # token heads' three kinds of scores, as (batch, positions)


class Generated(NamedTuple):
    """What the generator's terms see."""

    images: Tensor  # (batch, 3, size, size), in about [-1, 1]
    noise: Tensor
    sentence: Tensor
    features: Mapping[str, list[Tensor]]  # each tower's maps
    embedding: Any  # CLIP's, where CLIP encodes the captions
    score: Tensor  # the heads' weighted sum
    real_features: Mapping[str, list[Tensor]] = MappingProxyType(
        {}
    )  # those of the real images whose captions these are


def weighted_sum(terms: Mapping[str, Term], seen: Scores | Generated) -> tuple[Any, dict[str, Tensor]]:
    """The loss, and each term before its weight."""
    values = {name: term.function(seen) for name, term in terms.items()}
    return sum(terms[name].weight * value for name, value in values.items()), values


def hinge(scores: Scores) -> Tensor:
    """Equation 2."""
    loss = F.relu(1 - scores.real) + (F.relu(1 + scores.fake) + F.relu(1 + scores.mismatched)) / 2
    if scores.unconditional:
        loss = loss + F.relu(1 - scores.unconditional[0]) + F.relu(1 + scores.unconditional[1])
    return loss


def gradient_penalty(scores: Scores) -> Tensor:
    """MA-GP: 2 norm^6, the gradient's norm being joint over all the inputs, in fp32 at least."""
    wide = [gradient.to(torch.promote_types(gradient.dtype, torch.float32)) for gradient in scores.gradients()]
    squared_norm = torch.stack([gradient.square().sum(tuple(range(1, gradient.ndim))) for gradient in wide]).sum(0)
    return 2 * squared_norm.pow(3)


def ranking(scores: Scores) -> Tensor:
    """The token heads' loss: a real image outscores the generated one at each position, and a wrong caption overall."""
    losses = [
        F.softplus(fake - real).mean(1) + F.softplus((wrong - real).mean(1)) for real, fake, wrong in scores.levels
    ]
    return torch.stack(losses).mean(0)


def matching(generated: Generated) -> Tensor:
    """With coupled noise: the cosine distance from the real image's features, for each tower the mean of its levels.

    A squared error would draw all that the code leaves open towards the mean, and so fade the image.
    """
    distances = []
    for name, maps in generated.features.items():
        fake, real = (
            [level.permute(0, 2, 3, 1).flatten(1).to(generated.noise.dtype) for level in side]
            for side in (maps, generated.real_features[name])
        )
        distances.append(1 - torch.stack(list(map(F.cosine_similarity, fake, real))).mean(0))
    return torch.stack(distances).sum(0)


def adversarial(generated: Generated) -> Tensor:
    return -generated.score


def clip_cosine(generated: Generated) -> Tensor:
    """Equation 1."""
    return F.cosine_similarity(generated.embedding.to(generated.sentence.dtype), generated.sentence)


def mutual_information(generated: Generated, group_size: int, temperature: float) -> Tensor:
    """InfoNCE's lower bound on the mutual information of image and caption, in both directions.

    The negatives come from within a group, so that it does not depend on how a batch is shared out.
    """
    sides = generated.embedding.to(generated.sentence.dtype), generated.sentence
    images, texts = (F.normalize(side).unflatten(0, (-1, group_size)) for side in sides)
    logits = images @ texts.mT / temperature  # (groups, images, captions)
    matched = (logits.log_softmax(1) + logits.log_softmax(2)).diagonal(dim1=1, dim2=2) / 2
    return matched.flatten() + math.log(group_size)


def discriminator_terms(per_token: bool = False) -> dict[str, Term]:
    """Each head's loss. Equation 3 sums them with the heads' own weights."""
    return {"ranking": Term(ranking)} if per_token else {"hinge": Term(hinge), "penalty": Term(gradient_penalty)}


def generator_terms(
    clip_weight: float | None, infonce: Callable[[Generated], Tensor] | None, matching_weight: float | None = None
) -> dict[str, Term]:
    """Equation 4, but with the cosine subtracted: added, as printed, it would push image and text apart."""
    terms = {"adversarial": Term(adversarial)}
    if clip_weight is not None:
        terms["clip_cosine"] = Term(clip_cosine, 0 if infonce else -clip_weight)
        if infonce:
            terms["infonce"] = Term(infonce, -clip_weight)
    if matching_weight is not None:
        terms["matching"] = Term(matching, matching_weight)
    return terms
