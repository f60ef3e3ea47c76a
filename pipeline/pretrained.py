"""Loads frozen networks by name: `ARCHITECTURE.TAG`, from open_clip or timm. The tag `random` downloads nothing."""

import hashlib
import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import open_clip
import timm
import torch
from open_clip.model import CLIP
from open_clip.transformer import VisionTransformer as ClipTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from ..models.towers import ClipTower, TextTower, TimmTower, Towers, VisionTower
from .config import Config, Network
from .errors import TigerError

# Small stand-ins for the real towers: the architecture that each shrinks, and how.
TOYS: dict[str, tuple[str, dict[str, Any]]] = {
    "toy-clip": (
        "ViT-B-32",
        {
            "embed_dim": 32,
            "vision_cfg": {"image_size": 64, "patch_size": 16, "width": 32, "head_width": 16, "layers": 4},
            "text_cfg": {"width": 32, "heads": 2, "layers": 2},
        },
    ),
    "toy-vit": ("vit_tiny_patch16_224", {"img_size": 64, "embed_dim": 32, "num_heads": 2, "depth": 4}),
}

Identity = dict[str, str]  # a network's name, and a digest of its weights


@dataclass
class Frozen:
    """Everything frozen in a run."""

    text: TextTower
    towers: Towers
    identities: dict[str, Identity]


def load_frozen(config: Config) -> Frozen:
    settings = config.used_towers
    networks = {name: load_network(tower.name) for name, tower in settings.items()}
    text = text_tower(networks["clip"], settings["clip"].name)
    identities = {name: identity(network, settings[name].name) for name, network in networks.items()}
    identities["clip.text"] = identity(text, settings["clip"].name)
    towers = Towers({name: vision_tower(networks[name], tower, tower.layers) for name, tower in settings.items()})
    return Frozen(text, towers, identities)


def check_name(name: str) -> None:
    """Refuses a name that neither library knows, without loading anything."""
    architecture, _, tag = name.partition(".")
    if architecture in TOYS:
        tags = []
    elif architecture in open_clip.list_models():
        tags = open_clip.list_pretrained_tags_by_model(architecture)
    elif timm.is_model(architecture):
        tags = [known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")]
    else:
        raise TigerError(
            f"Neither open_clip nor timm has a network {architecture!r}. "
            "Names look like ViT-B-32-quickgelu.openai and vit_base_patch16_224.dino."
        )
    if tag not in [*tags, "random"]:
        raise TigerError(
            f"{name} names no weights. After `{architecture}.`, put one of: {', '.join([*tags, 'random'])}."
        )


def load_network(name: str) -> Any:
    check_name(name)
    architecture, _, tag = name.partition(".")
    architecture, shrunk = TOYS.get(architecture, (architecture, {}))
    logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns of random weights that were asked for
    try:
        if architecture in open_clip.list_models():
            # OpenAI's weights need QuickGELU, and under an architecture with plain GELU they load without an error.
            quick = open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)
            weights = None if tag == "random" else tag
            network = open_clip.create_model(architecture, weights, force_quick_gelu=quick, **shrunk)
        elif tag == "random":
            network = timm.create_model(architecture, num_classes=0, **shrunk)
        else:
            network = timm.create_model(name, pretrained=True, num_classes=0)
    except (OSError, RuntimeError) as error:
        raise TigerError(
            f"The weights of {name} cannot be had: {error}\n"
            "Run once on a machine that reaches huggingface.co, and point HF_HOME at a copy of its cache."
        ) from None
    if tag == "random":
        _randomise(network)
    return network.eval().requires_grad_(False)


def _randomise(network: nn.Module) -> None:
    """The same weights in every process and version: numpy never changes `RandomState`."""
    for name, parameter in network.named_parameters():
        values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, parameter.shape)
        if parameter.ndim > 1:
            values = values * (3 / parameter[0].numel()) ** 0.5
        else:
            values = values / 10 + name.endswith("weight")  # a norm's scale is near 1
        parameter.data.copy_(torch.as_tensor(values))


def text_tower(network: Any, name: str) -> TextTower:
    plain = type(network) is CLIP and network.text_pool_type == "argmax" and network.attn_mask is not None
    if not plain or "hf_tokenizer_name" in (open_clip.get_model_config(name.partition(".")[0]) or {}).get(
        "text_cfg", {}
    ):
        raise TigerError(f"{name} cannot encode captions here. Name a CLIP with OpenAI's text architecture.")
    return TextTower(network)


def vision_tower(network: Any, settings: Network, layers: Sequence[int] = ()) -> VisionTower:
    visual: Any = getattr(network, "visual", network)
    if not isinstance(visual, ClipTransformer | VisionTransformer):
        raise TigerError(f"{settings.name} is not a plain vision transformer, which a tower has to be.")
    from_clip = isinstance(visual, ClipTransformer)
    embedder: Any = visual if from_clip else visual.patch_embed
    patch = embedder.patch_size[0]
    if settings.size % patch:
        raise TigerError(f"{settings.name} has patches of {patch} px, so its size cannot be {settings.size}.")
    tower = (ClipTower if from_clip else TimmTower)(visual, settings.size, layers)
    if max(layers, default=0) > len(tower.blocks):
        raise TigerError(
            f"{settings.name} has blocks 1 to {len(tower.blocks)}, so its layers cannot be {list(layers)}."
        )
    return tower


def identity(network: nn.Module, name: str) -> Identity:
    """The digest is of the values alone, so that a library can rename or reorder its parameters."""
    digests = sorted(hashlib.sha256(p.contiguous().numpy().data).digest() for p in network.parameters())
    return {"name": name, "sha256": hashlib.sha256(b"".join(digests)).hexdigest()}


def check_identity(found: Identity, recorded: Identity) -> None:
    if found["sha256"] != recorded["sha256"]:
        raise TigerError(
            f"The weights of {found['name']} here are not those that the checkpoint was trained with "
            f"({found['sha256'][:12]}, not {recorded['sha256'][:12]}). Point HF_HOME at the cache that training used."
        )
