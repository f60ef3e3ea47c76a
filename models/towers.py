"""The frozen networks: CLIP's text encoder, and the vision towers whose features the discriminator judges."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

Features = dict[str, list[Tensor]]  # a tower's name -> one map (batch, width, grid, grid) for each tapped block
PACKED = 8  # captions in one sequence. With more, attention costs what the padding would


def _attention_for(x: Tensor) -> AbstractContextManager[None]:
    """On a CPU in bf16, plain attention is 2 to 4 times as fast as the fused kernel for short sequences."""
    short = x.device.type == "cpu" and x.dtype == torch.bfloat16 and x.shape[1] < 192
    return sdpa_kernel(SDPBackend.MATH) if short else nullcontext()


class TextTower(nn.Module):
    """CLIP's sentence vector, not normalised."""

    def __init__(self, clip: Any, tokenize: Callable[[Sequence[str]], Tensor]) -> None:
        super().__init__()
        self.tokenize, self.context = tokenize, len(clip.positional_embedding)
        self.embedding, self.positions = clip.token_embedding, clip.positional_embedding
        self.transformer, self.norm, self.projection = clip.transformer, clip.ln_final, clip.text_projection
        self.mask = nn.Buffer(clip.attn_mask, persistent=False)
        self.dim: int = self.projection.shape[1]

    def forward(self, tokens: Tensor) -> Tensor:
        """`tokens` may be cut after the longest caption: attention is causal, so padding changes nothing."""
        if tokens.device.type == "cpu" and not torch.compiler.is_compiling() and len(tokens) > 1:
            return torch.cat([self._packed(some) for some in tokens.split(PACKED)])
        length = tokens.shape[1]
        x = self.embedding(tokens) + self.positions[:length]
        # Not cuDNN's attention, which builds a new plan for each length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            x = self.transformer(x, attn_mask=self.mask[:length, :length])
        ends = x[
            torch.arange(x.shape[0], device=x.device), tokens.argmax(dim=1)
        ]  # the end token has the highest number
        return self.norm(ends) @ self.projection

    def _packed(self, tokens: Tensor) -> Tensor:
        """Encodes the captions as one sequence with no padding, which would be a third of a CPU's work."""
        lengths = tokens.argmax(dim=1) + 1
        rows, places = (torch.arange(tokens.shape[1]) < lengths[:, None]).nonzero(as_tuple=True)
        mask = self.mask[places][:, places].masked_fill(rows[:, None] != rows, -math.inf)
        x = (self.embedding(tokens[rows, places]) + self.positions[places])[None]
        with _attention_for(x):
            x = self.transformer(x, attn_mask=mask)
        return self.norm(x[0, lengths.cumsum(0) - 1]) @ self.projection


class Patches(nn.Module):
    """A patch embedding as one matrix product, whose gradient is several times faster than the convolution's."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias, self.patch = conv.weight, conv.bias, conv.kernel_size[0]

    def forward(self, x: Tensor) -> Tensor:
        x = x.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))  # (batch, 3, grid, patch, grid, patch)
        return F.linear(x.permute(0, 2, 4, 1, 3, 5).flatten(3), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


def resized(images: Tensor, size: int) -> Tensor:
    if images.shape[-1] == size:
        return images
    # Shrinking by 2 or more, plain bilinear skips pixels, and the generator would never learn those.
    return F.interpolate(images, size, mode="bilinear", antialias=images.shape[-1] >= 2 * size)


def prepared(images: Tensor, size: int, normalisation: Mapping[str, Any]) -> Tensor:
    """Resizes and normalises images in [-1, 1] as a tower was trained to take them."""
    channels = zip(resized(images, size).unbind(1), normalisation["mean"], normalisation["std"], strict=True)
    return torch.stack([((channel + 1) / 2 - mean) / std for channel, mean, std in channels], dim=1)


class VisionTower(nn.Module):
    """A vision transformer. Blocks are counted from 1."""

    blocks: nn.ModuleList

    def __init__(self, size: int, patch: int, width: int, layers: Sequence[int], normalisation: dict[str, Any]) -> None:
        super().__init__()
        self.size, self.grid, self.width, self.layers = size, size // patch, width, tuple(layers)
        self.normalisation = {key: tuple(normalisation[key]) for key in ("mean", "std")}
        self.shapes = [(width, self.grid)] * len(layers)  # each level's width and grid

    def embed(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def pool(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, images: Tensor, pooled: bool = False) -> tuple[list[Tensor], Tensor | None]:
        """The tapped blocks' patch tokens as maps and, if `pooled`, the embedding, which takes every block."""
        x = self.embed(prepared(images, self.size, self.normalisation).to(next(self.parameters()).dtype))
        maps: list[Tensor] = []
        for number, block in enumerate(self.blocks, start=1):
            if not pooled and len(maps) == len(self.layers):
                break
            with _attention_for(x):
                x = block(x)
            if number in self.layers:
                maps.append(x[:, -(self.grid**2) :].unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2))
        return maps, self.pool(x) if pooled else None


class ClipTower(VisionTower):
    """The `visual` half of an open_clip model."""

    def __init__(self, visual: Any, size: int, layers: Sequence[int]) -> None:
        super().__init__(size, visual.patch_size[0], visual.transformer.width, layers, visual.preprocess_cfg)
        positions = resample_abs_pos_embed(visual.positional_embedding[None], [self.grid, self.grid])[0]
        visual.positional_embedding = nn.Parameter(positions, requires_grad=False)
        visual.conv1 = Patches(visual.conv1)
        self.visual, self.blocks = visual, visual.transformer.resblocks

    def embed(self, x: Tensor) -> Tensor:
        return self.visual._embeds(x)

    def pool(self, tokens: Tensor) -> Tensor:
        return self.visual._pool(tokens)[0] @ self.visual.proj


class TimmTower(VisionTower):
    """One of timm's vision transformers, such as DINO."""

    def __init__(self, vit: Any, size: int, layers: Sequence[int]) -> None:
        super().__init__(size, vit.patch_embed.patch_size[0], vit.embed_dim, layers, vit.pretrained_cfg)
        vit.set_input_size((size, size))
        vit.patch_embed.proj = Patches(vit.patch_embed.proj)
        self.vit, self.blocks = vit.requires_grad_(False), vit.blocks

    def embed(self, x: Tensor) -> Tensor:
        return self.vit.norm_pre(self.vit._pos_embed(self.vit.patch_embed(x)))

    def pool(self, tokens: Tensor) -> Tensor:
        return self.vit.forward_head(self.vit.norm(tokens), pre_logits=True)


class LastMapTower(nn.Module):
    """Any other of timm's or open_clip's vision networks, such as VGG or Swin. Its one level is its last map."""

    def __init__(self, network: Any, size: int, tapped: bool) -> None:
        super().__init__()
        known = getattr(network, "preprocess_cfg", None) or network.pretrained_cfg
        self.normalisation = {key: tuple(known[key]) for key in ("mean", "std")}
        self.network, self.size, self.layers = network, size, (1,) * tapped
        _, self.width, self.grid, _ = self._last_map(torch.zeros(1, 3, size, size)).shape
        self.shapes = [(self.width, self.grid)] * tapped

    def _last_map(self, x: Tensor) -> Tensor:
        trunk = getattr(self.network, "trunk", self.network)
        if not hasattr(trunk, "forward_features"):  # open_clip's ResNet
            return trunk.forward_intermediates(x, indices=1, intermediates_only=True)["image_intermediates"][-1]
        x = trunk.forward_features(x)
        if x.ndim == 3:  # tokens, of which the patches come last
            grid = math.isqrt(x.shape[1])
            return x[:, -(grid**2) :].unflatten(1, (grid, grid)).permute(0, 3, 1, 2)
        return x if x.shape[2] == x.shape[3] else x.permute(0, 3, 1, 2)

    def forward(self, images: Tensor, pooled: bool = False) -> tuple[list[Tensor], Tensor | None]:
        x = prepared(images, self.size, self.normalisation).to(next(self.parameters()).dtype)
        return [self._last_map(x) for _ in self.layers], self.network(x) if pooled else None


class ResNetTower(nn.Module):
    """One of timm's ResNets, tapped after some of its four stages."""

    def __init__(self, resnet: Any, size: int, layers: Sequence[int]) -> None:
        super().__init__()
        self.size, self.layers = size, tuple(layers)
        self.normalisation = {key: tuple(resnet.pretrained_cfg[key]) for key in ("mean", "std")}
        for module in resnet.modules():  # a frozen BatchNorm goes into the convolution before it
            for (first, conv), (second, norm) in pairwise(list(module.named_children())):
                if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                    setattr(module, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                    setattr(module, second, nn.Identity())
        stages = [getattr(resnet, f"layer{number}") for number in range(1, max(layers) + 1)]
        self.stages = nn.ModuleList([nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool), *stages])
        self.to(memory_format=torch.channels_last)
        self.shapes = [(level.shape[1], level.shape[2]) for level in self(torch.zeros(1, 3, size, size))[0]]

    def forward(self, images: Tensor, pooled: bool = False) -> tuple[list[Tensor], None]:
        x = prepared(images, self.size, self.normalisation)
        x, maps = x.to(next(self.parameters()).dtype, memory_format=torch.channels_last), []
        for number, stage in enumerate(self.stages):
            x = stage(x)
            maps += [x] * (number in self.layers)
        return maps, None


class Towers(nn.ModuleDict):
    """Every vision tower by name. The one named `clip` also gives the embedding for the CLIP loss.

    With `pixels`, the images themselves are one more level, for DF-GAN's head.
    """

    def __init__(self, towers: Mapping[str, nn.Module], pixels: bool = False) -> None:
        super().__init__(towers)
        self.pixels = pixels

    def tower(self, name: str) -> VisionTower:
        return cast(VisionTower, self[name])

    def forward(self, images: Tensor, crops: Tensor | None, pooled: bool) -> tuple[Features, Tensor | None]:
        if crops is not None:
            images = crop(images, crops)
        features, embedding = {"pixels": [images]} if self.pixels else {}, None
        sizes = {self.tower(name).size: None for name in self}
        by_size = {size: resized(images, size) for size in sizes}
        for name in self:
            tower = self.tower(name)
            if name == "clip" and pooled:
                maps, embedding = tower(by_size[tower.size], True)
            else:
                maps = tower(by_size[tower.size])[0] if tower.layers else []
            if maps:
                features[name] = [level.contiguous(memory_format=torch.channels_last) for level in maps]
        return features, embedding


def crop(images: Tensor, crops: Tensor) -> Tensor:
    """A differentiable square crop, stretched back. `crops` is (batch, 3): side, left and top, as shares."""
    size = images.shape[-1]
    centres = (torch.arange(size, device=images.device, dtype=images.dtype) + 0.5) / size
    x, y = (2 * (crops[:, 1:, None] + crops[:, :1, None] * centres) - 1).unbind(1)  # each (batch, size)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)
