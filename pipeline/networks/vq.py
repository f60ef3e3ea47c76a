"""Builds VQ-Diffusion's networks, and loads its tokenizer.

A model's weights include its tokenizer's, so once a run has begun, nothing needs the place that it came from.
"""

import hashlib
import inspect
import json
import math
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from ...models.diffusion import MaskAndReplace
from ...models.tokenizer import Autoencoder, Tokenizer
from ...models.transformer import Block, Transformer
from ...models.vq_diffusion import VqDiffusion
from .. import storage
from ..config.schema import Config
from ..config.vq import Vq, Vqvae
from ..errors import TigerError
from ..runs.run import find_checkpoint, is_model

TOY = Vqvae(widths=(4, 4, 4, 4, 8), layers=1, levels=(3, 3, 2))
PREFIX, SETTINGS = "tokenizer.", "tokenizer_settings"


def build_vq(config: Config, tokenizer: Tokenizer, text: Any, bf16: bool = False) -> VqDiffusion:
    vq = config.vq
    assert vq
    if (vq.text_blocks or 0) > (depth := len(text.transformer.resblocks)):
        raise TigerError(f"{config.text_name} has {depth} text blocks, so vq.text_blocks cannot be {vq.text_blocks}.")
    text_width, timesteps = text.positions.shape[1] * vq.text, 1 if vq.autoregressive else vq.timesteps
    shape = vq.width, vq.heads, vq.expansion * vq.width, vq.conv, text_width, timesteps
    blocks, grid = [Block(*shape) for _ in range(vq.blocks)], config.model.size // tokenizer.patch
    transformer = Transformer(tokenizer.codes, grid, vq.width, blocks, vq.autoregressive, bf16)
    return VqDiffusion(transformer, MaskAndReplace(tokenizer.codes, vq.timesteps, vq.mask_rate), vq.aux_weight)


def build_autoencoder(settings: Vqvae, bf16: bool = False) -> Autoencoder:
    from diffusers import VQModel

    model = VQModel(
        down_block_types=("DownEncoderBlock2D",) * len(settings.widths),
        up_block_types=("UpDecoderBlock2D",) * len(settings.widths),
        block_out_channels=settings.widths,
        layers_per_block=settings.layers,
        latent_channels=len(settings.levels),
        num_vq_embeddings=math.prod(settings.levels),
        norm_num_groups=math.gcd(32, *(width // 4 for width in settings.widths)),
    )
    return Autoencoder(model, settings.levels, bf16)


def trained_tokenizer(settings: Vqvae, weights: dict[str, Tensor]) -> Tokenizer:
    (autoencoder := build_autoencoder(settings)).load_state_dict(weights)
    return Tokenizer(autoencoder.model)


def load_tokenizer(vq: Vq) -> Tokenizer:
    """A tokenizer's run or export, or a `VQModel` in a folder or on the hub."""
    assert vq.tokenizer
    if (name := vq.tokenizer) == "random":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            tokenizer = Tokenizer(build_autoencoder(TOY).model)
        tokenizer.model.quant_conv.weight.mul_(5)  # so that its latents reach many codes
    elif storage.hub_id(name) or not is_model(name):
        return Tokenizer(_from_diffusers(name, vq.subfolder), vq.zero_to_one)
    elif settings := (checkpoint := find_checkpoint(name)).config.vqvae:
        tokenizer = trained_tokenizer(settings, checkpoint.tensors("ema"))
    else:
        raise TigerError(f"{name} is not a tokenizer. As vq.tokenizer, name a run of the recipe vq_tokenizer.")
    if vq.subfolder or vq.zero_to_one:
        raise TigerError(f"vq.subfolder and vq.zero_to_one are for diffusers' models, not {name}. Leave them out.")
    return tokenizer


def _from_diffusers(name: str, subfolder: str | None) -> Any:
    from diffusers import VQModel

    try:
        model, report = VQModel.from_pretrained(
            name.removeprefix("hf://"), subfolder=subfolder, low_cpu_mem_usage=False, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise TigerError(f"The tokenizer {name} could not be loaded. Check vq.subfolder too. {error}") from None
    if odd := [*report["missing_keys"], *report["unexpected_keys"]]:  # it only warns, and leaves them random
        raise TigerError(f"{name} is not a VQModel: its weights do not fit, as {odd[0]} shows. Check vq.subfolder.")
    return model


def packed(tokenizer: Tokenizer) -> dict[str, Tensor]:
    """The tokenizer's weights and architecture as tensors, to store among the transformer's."""
    known = inspect.signature(type(tokenizer.model)).parameters
    settings = json.dumps({key: value for key, value in tokenizer.model.config.items() if key in known}, sort_keys=True)
    weights = {PREFIX + name: tensor.to("cpu").contiguous() for name, tensor in tokenizer.model.state_dict().items()}
    return weights | {SETTINGS: torch.tensor(list(settings.encode()), dtype=torch.uint8)}


def unpacked(vq: Vq, weights: dict[str, Tensor]) -> tuple[Tokenizer, dict[str, Tensor]]:
    """The tokenizer that is among a model's weights, and the others."""
    from diffusers import VQModel

    with torch.device("meta"):
        model: Any = VQModel(**json.loads(weights[SETTINGS].numpy().tobytes()))
    own = {name.removeprefix(PREFIX): tensor for name, tensor in weights.items() if name.startswith(PREFIX)}
    model.load_state_dict(own, assign=True)
    others = {name: tensor for name, tensor in weights.items() if not name.startswith((PREFIX, SETTINGS))}
    return Tokenizer(model, vq.zero_to_one), others


def tokenizer_identity(tokenizer: Tokenizer) -> dict[str, str]:
    """It has no path for a name, since exports carry it."""
    return {"name": "VQModel", "sha256": hashlib.sha256(save(packed(tokenizer))).hexdigest()}
