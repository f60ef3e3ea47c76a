"""Loads frozen networks by name: `ARCHITECTURE.TAG`, from open_clip or timm. The tag `random` downloads nothing.

`module:function` names a function of the user's that returns such a network, with whatever weights.
"""

import hashlib
import logging
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import open_clip
import timm
import torch
import torch.nn.functional as F
from open_clip.model import CLIP
from open_clip.transformer import VisionTransformer as ClipTransformer
from timm.layers import PatchEmbed
from timm.layers.activations import QuickGELU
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

log = logging.getLogger(__name__)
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
COARSEST_STRIDE = 64  # px to a cell of a network's last map

Identity = dict[str, str]  # a network's name, and a digest of its weights


@dataclass
class FrozenEncoders:
    """A run's frozen networks: the text encoder and the vision towers, with their digests."""

    text: TextTower | RecurrentText
    towers: Towers
    identities: dict[str, Identity]  # the text encoder's is `clip.text`, whatever its kind
    to_store: dict[str, dict[str, Tensor]]  # in each checkpoint


def load_frozen(
    config: Config, text: TextTower | RecurrentText | None = None, recorded: Mapping[str, Identity] | None = None
) -> FrozenEncoders:
    """`recorded` are the identities in a resumed run's checkpoint. Its towers compute what they did then."""
    settings = config.used_towers
    before = {name for name, known in (recorded or {}).items() if "activation" not in known}
    for name in filter(_needs_quick_gelu, (settings[name].name for name in before & settings.keys())):
        log.warning("This run began with GELU in %s, whose weights need QuickGELU. A new run gets that.", name)
    networks = {name: load_network(tower.name, quick_gelu=name not in before) for name, tower in settings.items()}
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
    elif architecture in open_clip.list_models() or timm.is_model(architecture):  # a few are in both
        tags = [*open_clip.list_pretrained_tags_by_model(architecture), *_timm_tags(architecture)]
    else:
        raise TigerError(
            f"Neither open_clip nor timm has a network {architecture!r}. "
            "Names look like ViT-B-32-quickgelu.openai and vit_base_patch16_224.dino."
        )
    if tag not in [*tags, "random"]:
        raise TigerError(
            f"{name} names no weights. After `{architecture}.`, put one of: {', '.join([*tags, 'random'])}."
        )


def _timm_tags(architecture: str) -> list[str]:
    return [known.partition(".")[2] for known in timm.list_pretrained(f"{architecture}.*")]


def _needs_quick_gelu(name: str) -> bool:
    """Whether timm also lists these weights with QuickGELU. Under this name it gives them GELU, without an error."""
    architecture, _, tag = name.partition(".")
    return "_clip_" in architecture and tag in _timm_tags(architecture.replace("_clip_", "_clip_quickgelu_"))


def load_network(name: str, quick_gelu: bool = True) -> Any:
    """Without `quick_gelu`, timm's CLIPs have the GELU that release 0.1.0 trained heads on."""
    check_name(name)
    if is_plugin(name):
        return load_object(name)().eval().requires_grad_(False)
    architecture, _, tag = name.partition(".")
    architecture, shrunk = TOYS.get(architecture, (architecture, {}))
    logging.getLogger("open_clip").setLevel(logging.ERROR)  # it warns of random weights that were asked for
    try:
        if architecture in open_clip.list_models() and tag not in _timm_tags(architecture):
            # OpenAI's weights need QuickGELU, and under an architecture with plain GELU they load without an error.
            quick = open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)
            weights = None if tag == "random" else tag
            network = open_clip.create_model(architecture, weights, force_quick_gelu=quick, **shrunk)
        elif tag == "random":
            network = timm.create_model(architecture, num_classes=0, **shrunk)
        else:
            activation: Any = {"act_layer": "quick_gelu"} if quick_gelu and _needs_quick_gelu(name) else {}
            network = timm.create_model(name, pretrained=True, num_classes=0, **activation)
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


def position_as_meta(dinov2: Any, size: int) -> None:
    """Resizes DINOv2's position embedding as Meta's code does: with no antialiasing, and 0.1 added to the grid."""
    grid, before = size // dinov2.patch_embed.patch_size[0], dinov2.patch_embed.grid_size[0]
    if grid not in (0, before):
        first, patches = dinov2.pos_embed[:, :1], dinov2.pos_embed[:, 1:].mT.unflatten(2, (before, before))
        patches = F.interpolate(patches, scale_factor=(grid + 0.1) / before, mode="bicubic")
        dinov2.pos_embed = nn.Parameter(torch.cat([first, patches.flatten(2).mT], dim=1), requires_grad=False)
        dinov2.patch_embed.set_input_size((size, size))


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
    from_clip = isinstance(visual, ClipTransformer)
    if not from_clip and not (isinstance(visual, VisionTransformer) and isinstance(visual.patch_embed, PatchEmbed)):
        if layers:
            raise TigerError(
                f"{settings.name} is not a plain vision transformer, so only its last map can be tapped. "
                "Set its layers to [] and its adapter to single."
            )
        return _last_map_tower(visual, settings, tapped=layers is not None)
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


def _last_map_tower(network: Any, settings: Network, tapped: bool) -> LastMapTower:
    try:
        tower = LastMapTower(network, settings.size, tapped)
        if tapped and tower.grid == 1 and settings.size > COARSEST_STRIDE:
            raise ValueError("it ends in one vector")
    except (AssertionError, AttributeError, RuntimeError, ValueError) as error:
        raise TigerError(
            f"{settings.name} gives no map at {settings.size} px ({error}). Change its size, or name another network."
        ) from None
    return tower


def identity(network: nn.Module, name: str) -> Identity:
    """Returns a network's name and digest. Only values count, so a library may rename or reorder its parameters."""
    digests = sorted(hashlib.sha256(p.contiguous().numpy().data).digest() for p in network.parameters())
    known = {"name": name, "sha256": hashlib.sha256(b"".join(digests)).hexdigest()}
    corrected = _needs_quick_gelu(name) and any(isinstance(module, QuickGELU) for module in network.modules())
    return known | ({"activation": "quick_gelu"} if corrected else {})


def check_identity(found: Identity, recorded: Identity) -> None:
    if found["sha256"] != recorded["sha256"]:
        raise TigerError(
            f"The weights of {found['name']} here are not those that the checkpoint was trained with "
            f"({found['sha256'][:12]}, not {recorded['sha256'][:12]}). Point HF_HOME at the cache that training used."
        )
