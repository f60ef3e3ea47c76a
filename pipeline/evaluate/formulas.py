"""Which features and which formula each named score takes."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..chance import Purpose, generator
from ..config import METRICS
from . import metrics
from .metrics import Gaussian

Features = dict[str, Tensor]  # a judge's role -> one row for each picture or caption
ON_REFERENCE = ("fid", "kid", "fd_dinov2", "precision", "recall")
ON_CAPTIONS = ("clip_score", "r_precision", "diversity")


@dataclass(frozen=True)
class Evidence:
    real: Features
    drawn: Features
    sentences: Features
    moments: tuple[Tensor, Tensor] | None  # published ones, which stand for the real pictures in FID
    rivals: np.ndarray | None
    pairs: tuple[Tensor, Tensor] | None  # two pictures for each of some prompts


def joined(parts: Iterable[Features]) -> Features:
    rows = defaultdict(list)
    for part in parts:
        for role, tensor in part.items():
            rows[role].append(tensor)
    return {role: torch.cat(tensors) for role, tensors in rows.items()}


def measure(
    name: str, evidence: Evidence, seed: int, logits: Callable[[Tensor], Tensor] | None, device: torch.device
) -> float:
    role = METRICS[name]
    drawn = evidence.drawn[role].to(device)
    if name == "fid" and evidence.moments:
        published = Gaussian.of_moments(*(moment.to(device) for moment in evidence.moments))
        return metrics.frechet_distance(published, Gaussian.fit(drawn))
    if name == "inception_score" and logits:
        return metrics.inception_score(logits(drawn))
    if name == "diversity" and evidence.pairs:
        return 1 - metrics.mean_cosine(*evidence.pairs)
    if name == "clip_score":
        return metrics.mean_cosine(drawn, evidence.sentences[role].to(device))
    if name == "r_precision" and evidence.rivals is not None:
        return metrics.r_precision(drawn, evidence.sentences[role].to(device), evidence.rivals)
    real = evidence.real[role].to(device)
    formulas = {
        "kid": lambda: metrics.kernel_distance(real, drawn, generator(seed, Purpose.SCORE_SUBSETS)),
        "precision": lambda: metrics.coverage(real, drawn),
        "recall": lambda: metrics.coverage(drawn, real),
        **dict.fromkeys(
            ("fid", "fd_dinov2"), lambda: metrics.frechet_distance(Gaussian.fit(real), Gaussian.fit(drawn))
        ),
    }
    return formulas[name]()
