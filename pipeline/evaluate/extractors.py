"""The networks that scores are taken on. Each sees pictures as bytes, real and generated alike, and works in fp32."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import Eval
from ..pretrained import identity, load_network, text_tower, vision_tower


@dataclass(frozen=True)
class Judge:
    identity: dict[str, Any]
    network: Callable[[Tensor], Tensor]
    filter: str = "bicubic"
    text: Any = None  # a CLIP's other half
    logits: Any = None  # Inception's last layer

    def __call__(self, pictures: Tensor) -> Tensor:
        return self.network(resize(pictures, self.identity["size"], self.filter))


def resize(pictures: Tensor, size: int, filter: str = "bicubic") -> Tensor:
    """With the bicubic filter it is clean-fid's resize, on the device: antialiased, clipped and not rounded."""
    x = pictures.contiguous(memory_format=torch.channels_last).float()
    return F.interpolate(x, size, mode=filter, antialias=True).clamp(0, 255)


def load_judge(role: str, settings: Eval, device: torch.device) -> Judge:
    if role == "inception":
        from .inception import SIZE, load_inception

        network, known = load_inception(settings.protocol, settings.inception)
        filter = "bicubic" if settings.protocol == "clean" else "bilinear"
        return Judge({**known, "size": SIZE}, network.to(device), filter, logits=network.logits)
    chosen = getattr(settings, role)
    network = load_network(chosen.name)
    known = {**identity(network, chosen.name), "size": chosen.size}
    text = None if role == "dino" else text_tower(network, chosen.name).to(device)
    tower = vision_tower(network, chosen).to(device)
    return Judge(known, lambda x: tower(x / 127.5 - 1, pooled=True)[1], text=text)
