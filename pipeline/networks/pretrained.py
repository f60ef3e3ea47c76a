"""Loads frozen networks by name: `ARCHITECTURE.TAG`, from open_clip or timm. The tag `random` downloads nothing.

`module:function` names a function of the user's that returns such a network, with whatever weights.
"""

import hashlib
import logging
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import open_clip
import timm
import torch
from open_clip.model import CLIP
from open_clip.transformer import VisionTransformer as ClipTransformer
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from ...models.recurrent import RecurrentText
from ...models.towers import ClipTower, LastMapTower, ResNetTower, TextTower, TimmTower, Towers, VisionTower
from ..config.schema import Config
from ..config.sections import Network
from ..data.tokens import tokenize
from ..errors import TigerError
from ..plugins import is_plugin, load_object
from .attngan import load_recurrent, packed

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
_clip, _vit = TOYS.values()
TOYS["deep-toy-clip"] = _clip[0], {**_clip[1], "vision_cfg": {**_clip[1]["vision_cfg"], "layers": 12}, "embed_dim": 48}
TOYS["deep-toy-vit"] = _vit[0], {**_vit[1], "depth": 12}

Identity = dict[str, str]  # a network's name, and a digest of its weights


@dataclass
class FrozenEncoders:
    """A run's frozen networks: the text encoder and the vision towers, with their digests."""

    text: TextTower | RecurrentText
    towers: Towers
    identities: dict[str, Identity]  # the text encoder's is `clip.text`, whatever its kind
    to_store: dict[str, dict[str, Tensor]]  # in each checkpoint


def load_frozen(config: Config, text: TextTower | RecurrentText | None = None) -> FrozenEncoders:
    settings = config.used_towers
    networks = {name: load_network(tower.name) for name, tower in settings.items()}
    text = text or load_text_encoder(config, networks.get("clip"))
    identities = {name: identity(network, settings[name].name) for name, network in networks.items()}
    identities["clip.text"] = text_identity(text, config)
    towers = {name: vision_tower(networks[name], t, t.layers if t.weight else None) for name, t in settings.items()}
    to_store = {"text": packed(text)} if isinstance(text, RecurrentText) else {}
    return FrozenEncoders(text, Towers(towers, pixels=bool(config.pixels)), identities, to_store)


def load_text_encoder(config: Config, clip: Any = None) -> TextTower | RecurrentText:
    if config.text:
        return load_recurrent(config.text)
    return text_tower(clip or load_network(config.text_name), config.text_name)


def text_identity(text: TextTower | RecurrentText, config: Config) -> Identity:
    known = identity(text, config.text_name)
    if isinstance(text, RecurrentText):
        known["sha256"] = hashlib.sha256(repr([known["sha256"], text.words]).encode()).hexdigest()
    return known


def check_name(name: str) -> None:
    """Refuses a name that neither library knows, without loading anything."""
    if is_plugin(name):
        load_object(name)
        return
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
    if is_plugin(name):
        return load_object(name)().eval().requires_grad_(False)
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
            f"The weights of {name} could not be downloaded: {error}\n"
            "Run `tiger doctor --download` with this config on a machine that reaches huggingface.co, "
            "and point HF_HOME at a copy of its cache."
        ) from None
    if tag == "random":
        _randomise(network)
    return network.eval().requires_grad_(False)


def _randomise(network: nn.Module) -> None:
    """Sets random weights that are the same in every process and version: numpy never changes `RandomState`."""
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
    return TextTower(network, tokenize)


def vision_tower(
    network: Any, settings: Network, layers: Sequence[int] | None = None
) -> VisionTower | ResNetTower | LastMapTower:
    """Wraps a network as a tower that taps `layers`: its last map if that is empty, and nothing if it is None."""
    visual: Any = getattr(network, "visual", network)
    if isinstance(visual, ResNet) and layers:
        if max(layers) > 4:
            raise TigerError(f"{settings.name} has stages 1 to 4, so its layers cannot be {list(layers)}.")
        return ResNetTower(visual, settings.size, layers)
    if not isinstance(visual, ClipTransformer | VisionTransformer):
        if layers:
            raise TigerError(
                f"{settings.name} is not a plain vision transformer, so only its last map can be tapped. "
                "Set its layers to [] and its adapter to single."
            )
        try:
            return LastMapTower(visual, settings.size, tapped=layers is not None)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise TigerError(
                f"{settings.name} gives no map at {settings.size} px ({error}). Change its size."
            ) from None
    from_clip = isinstance(visual, ClipTransformer)
    embedder: Any = visual if from_clip else visual.patch_embed
    patch, depth = (
        embedder.patch_size[0],
        len(embedder.transformer.resblocks if from_clip else cast(Any, visual).blocks),
    )
    if settings.size % patch:
        raise TigerError(f"{settings.name} has patches of {patch} px, so its size cannot be {settings.size}.")
    if max(layers or [0]) > depth:
        raise TigerError(f"{settings.name} has blocks 1 to {depth}, so its layers cannot be {list(layers or ())}.")
    return (ClipTower if from_clip else TimmTower)(visual, settings.size, () if layers is None else layers or (depth,))


def identity(network: nn.Module, name: str) -> Identity:
    """Returns a network's name and digest. Only values count, so a library may rename or reorder its parameters."""
    digests = sorted(hashlib.sha256(p.contiguous().numpy().data).digest() for p in network.parameters())
    return {"name": name, "sha256": hashlib.sha256(b"".join(digests)).hexdigest()}


def check_identity(found: Identity, recorded: Identity) -> None:
    if found["sha256"] != recorded["sha256"]:
        raise TigerError(
            f"The weights of {found['name']} here are not those that the checkpoint was trained with "
            f"({found['sha256'][:12]}, not {recorded['sha256'][:12]}). Point HF_HOME at the cache that training used."
        )
