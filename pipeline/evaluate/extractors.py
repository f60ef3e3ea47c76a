"""The networks whose features are scored. Each takes images as bytes, real and generated alike."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config.evaluation import Eval
from ..errors import TigerError
from ..networks.pretrained import identity, load_network, text_tower, vision_tower
from .precision import computing_in, precision_on

Features = dict[str, Tensor]  # an extractor's key -> one row for each image or caption


@dataclass(frozen=True)
class FeatureExtractor:
    """`identity` is all that its features depend on. It goes into the protocol and the feature cache's key."""

    identity: dict[str, Any]
    network: Callable[[Tensor], Tensor]
    text: Any = None  # a CLIP's text encoder
    logits: Callable[[Tensor], Tensor] = field(default_factory=torch.nn.Identity)  # Inception's last layer

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        with computing_in(self.identity.get("precision", "fp32"), images.device):
            features = self.network(images)
        if features.shape[:1] != images.shape[:1]:
            raise TigerError(f"{self.identity['name']} should give one row of features for each image. Correct it.")
        return features.float()

    def checked(self, features: Tensor) -> Tensor:
        """Features that are not finite would give a score that looks like any other."""
        if not features.isfinite().all():
            remedy = "Set --eval.precision fp32." if "precision" in self.identity else "Check that network."
            raise TigerError(f"{self.identity['name']} gave features that are not finite. {remedy}")
        return features


def resize(images: Tensor, size: int, filter: str = "bicubic") -> Tensor:
    """With the bicubic filter it is clean-fid's resize, on the device: antialiased, clipped and not rounded."""
    # On a GPU, channels-last is for the tensor cores, which true fp32 does not use.
    layout = torch.contiguous_format if images.is_cuda else torch.channels_last
    x = images.contiguous(memory_format=layout).float()
    return F.interpolate(x, size, mode=filter, antialias=True).clamp(0, 255)


def load_extractor(key: str, settings: Eval, device: torch.device) -> FeatureExtractor:
    if key == "inception":
        from .inception import SIZE, load_inception

        inception, known = load_inception(settings.protocol, settings.inception)
        filter = "bicubic" if settings.protocol == "clean" else "bilinear"
        inception.to(device)
        return FeatureExtractor(
            {**known, "size": SIZE}, lambda x: inception(resize(x, SIZE, filter)), logits=inception.logits
        )
    chosen = getattr(settings, key)
    network = load_network(chosen.name)
    known = {**identity(network, chosen.name), "size": chosen.size}
    if (precision := precision_on(device, settings)) != "fp32":  # stored protocols of fp32 scores have no such key
        known["precision"] = precision
    text = None if key == "dino" else text_tower(network, chosen.name).to(device)
    tower = vision_tower(network, chosen).to(device)
    return FeatureExtractor(known, lambda x: tower(resize(x, chosen.size) / 127.5 - 1, pooled=True)[1], text)


def joined(parts: Iterable[Features]) -> Features:
    rows: dict[str, list[Tensor]] = {}
    for part in parts:
        for key, tensor in part.items():
            rows.setdefault(key, []).append(tensor)
    return {key: torch.cat(tensors) for key, tensors in rows.items()}
