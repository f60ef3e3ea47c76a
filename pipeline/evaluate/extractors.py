"""The networks whose features are scored. Each takes images as bytes, real and generated alike."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..config.evaluation import Eval
from ..errors import TigerError
from ..networks.pretrained import identity, load_network, position_as_meta, text_tower, vision_tower
from .precision import computing_in, precision_on
from .preprocessing import CAPTION_PREFIX, as_galip, as_gigagan, as_pillow, resize

Features = dict[str, Tensor]  # an extractor's key -> one row for each image or caption


@dataclass(frozen=True)
class FeatureExtractor:
    """`identity` is all that its features depend on. It goes into the protocol and the feature cache's key."""

    identity: dict[str, Any]
    network: Callable[[Tensor], Tensor]
    text: Any = None  # a CLIP's text encoder
    logits: Callable[[Tensor], Tensor] = field(default_factory=torch.nn.Identity)  # Inception's last layer
    prefix: str = ""  # of each caption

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
    prepare: Callable[[Tensor, int], Tensor] = as_pillow if key == "cmmd" else resize
    prefix = ""
    if key == "clip" and settings.protocol == "galip":
        prepare, known["inputs"] = as_galip, "GALIP's"
    elif key == "clip":
        prepare, prefix, known["inputs"] = as_gigagan, CAPTION_PREFIX, "GigaGAN's"
    if re.fullmatch(r"vit_[a-z]+_patch14_dinov2\.\w+", chosen.name):  # those with registers are Meta's in timm too
        position_as_meta(network, chosen.size)
        known["positions"] = "Meta's"
    text = text_tower(network, chosen.name).to(device) if key in ("clip", "retrieval") else None
    tower = vision_tower(network, chosen).to(device)
    return FeatureExtractor(
        known, lambda x: tower(prepare(x, chosen.size) / 127.5 - 1, pooled=True)[1], text, prefix=prefix
    )


def joined(parts: Iterable[Features]) -> Features:
    rows: dict[str, list[Tensor]] = {}
    for part in parts:
        for key, tensor in part.items():
            rows.setdefault(key, []).append(tensor)
    return {key: torch.cat(tensors) for key, tensors in rows.items()}
