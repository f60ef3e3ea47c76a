"""VQ-Diffusion's network: a transformer over image tokens, with the timestep in AdaLN and attention to the caption."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .towers import TextTower

# Not cuDNN's attention, which builds a new plan for each length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Caption(NamedTuple):
    features: Tensor  # (batch, length, width)
    present: Tensor  # (batch, length), false for padding


def encode_caption(text: TextTower, tokens: Tensor, blocks: int | None) -> Caption:
    """CLIP's features of each token, after its first `blocks`, scaled to a mean square of 1."""
    length = tokens.shape[1]
    x = text.embedding(tokens) + text.positions[:length]
    with sdpa_kernel(BACKENDS):
        for block in text.transformer.resblocks[:blocks]:
            x = block(x, attn_mask=text.mask[:length, :length].to(x.dtype))
    x = text.norm(x).to(torch.get_default_dtype())
    present = torch.arange(length, device=tokens.device) <= tokens.argmax(1, keepdim=True)  # up to the end token
    return Caption(F.rms_norm(x, x.shape[-1:]), present)


class AdaLayerNorm(nn.Module):
    def __init__(self, width: int, timesteps: int) -> None:
        super().__init__()
        self.embedding, self.linear = nn.Embedding(timesteps, width), nn.Linear(width, 2 * width)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        scale, shift = self.linear(F.silu(self.embedding(t - 1)))[:, None].chunk(2, -1)
        return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:]), 1 + scale.to(x.dtype))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, source_width: int, timesteps: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, AdaLayerNorm(width, timesteps)
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.key_value = nn.Linear(source_width, 2 * width)

    def forward(self, x: Tensor, t: Tensor, caption: Caption | None, causal: bool, cache: dict[Any, Tensor]) -> Tensor:
        """Attends to the `caption`, or else to `x`. The `cache` keeps the keys and values that a later call needs."""
        x, known = self.norm(x, t), cache.get(self)
        if caption:
            pairs = cache[self] = self.key_value(caption.features) if known is None else known
        else:
            pairs = self.key_value(x)
            if causal:  # after the first call, `x` is the one next token
                pairs = cache[self] = pairs if known is None else torch.cat([known, pairs], 1)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (self.query(x), *pairs.chunk(2, -1)))
        mask = caption.present[:, None, None] if caption else None
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal and known is None)
        return self.out(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """Two linear layers, or two 3x3 convolutions over the grid of tokens."""

    def __init__(self, width: int, hidden: int, conv: bool) -> None:
        super().__init__()
        self.conv, self.norm = conv, nn.LayerNorm(width)
        self.up, self.down = (
            nn.Conv2d(a, b, 3, padding=1) if conv else nn.Linear(a, b) for a, b in ((width, hidden), (hidden, width))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        if self.conv:
            x = x.unflatten(1, (math.isqrt(x.shape[1]), -1)).permute(0, 3, 1, 2)
        x = self.down(F.silu(1.702 * self.up(x)) / 1.702)  # QuickGELU
        return x.permute(0, 2, 3, 1).flatten(1, 2) if self.conv else x


class Block(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int, conv: bool, text_width: int, timesteps: int) -> None:
        super().__init__()
        self.attention = Attention(width, heads, width, timesteps)
        self.cross_attention = Attention(width, heads, text_width, timesteps) if text_width else None
        self.feed_forward = FeedForward(width, hidden, conv)

    def forward(self, x: Tensor, t: Tensor, caption: Caption, causal: bool, cache: dict[Any, Tensor]) -> Tensor:
        x = x + self.attention(x, t, None, causal, cache)
        if self.cross_attention:
            x = x + self.cross_attention(x, t, caption, False, cache)
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    """Predicts the clean tokens. A `causal` one predicts each from those before it, and its first input is the mask."""

    def __init__(self, codes: int, grid: int, width: int, blocks: list[Block], causal: bool, bf16: bool) -> None:
        super().__init__()
        self.grid, self.causal, self.bf16 = grid, causal, bf16
        self.tokens, self.rows, self.columns = (nn.Embedding(count, width) for count in (codes + 1, grid, grid))
        self.blocks, self.norm, self.head = nn.ModuleList(blocks), nn.LayerNorm(width), nn.Linear(width, codes)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)

    def forward(
        self, tokens: Tensor, t: Tensor, caption: Caption, cache: dict[Any, Tensor], first: int = 0, at: Any = ...
    ) -> Tensor:
        """The logits of (batch, length) tokens that begin at place `first`, or of those alone that `at` selects."""
        places = (self.rows.weight[:, None] + self.columns.weight).flatten(0, 1)
        x = self.tokens(tokens) + places[first : first + tokens.shape[1]]
        with torch.autocast(x.device.type, torch.bfloat16, self.bf16), sdpa_kernel(BACKENDS):
            for block in self.blocks:
                x = block(x, t, caption, self.causal, cache)
            return self.head(self.norm(x[at])).to(x.dtype)
