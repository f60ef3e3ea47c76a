"""Turns images into grids of tokens and back, with one of diffusers' `VQModel`s, and trains such a model."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Tokenizer(nn.Module):
    """A frozen model. It takes pixels in [-1, 1], or with `zero_to_one` in [0, 1]."""

    def __init__(self, model: Any, zero_to_one: bool = False) -> None:
        super().__init__()
        self.model, self.black = model.eval().requires_grad_(False), 0 if zero_to_one else -1
        self.codes: int = model.config.num_vq_embeddings
        self.patch: int = 2 ** (len(model.config.block_out_channels) - 1)  # pixels to a token's side

    def encode(self, images: Tensor) -> Tensor:
        """From (batch, 3, size, size) bytes to (batch, grid, grid) tokens."""
        latents = self.model.encode(images.to(self.model.dtype) / 255 * (1 - self.black) + self.black).latents
        return self.model.quantize(latents)[2][2].view_as(latents[:, 0])

    def decode(self, tokens: Tensor) -> Tensor:
        """From (batch, grid, grid) tokens to (batch, size, size, 3) bytes."""
        pixels = self.model.decode(self.model.quantize.embedding(tokens).permute(0, 3, 1, 2)).sample
        levels = ((pixels - self.black) / (1 - self.black) * 255).round().clamp(0, 255)
        return levels.to(torch.uint8).permute(0, 2, 3, 1).contiguous()


class Autoencoder(nn.Module):
    """A model in training. Its codebook is a fixed lattice (finite scalar quantisation), so no code can die."""

    def __init__(self, model: Any, levels: Sequence[int], bf16: bool = False) -> None:
        super().__init__()
        self.model, self.bf16 = model, bf16
        del model.quantize.embedding.weight
        lattice = torch.cartesian_prod(*(torch.linspace(-1, 1, count) for count in levels))
        model.quantize.embedding.weight = nn.Buffer(lattice)
        self.spacing = nn.Buffer(2 / (torch.tensor(levels)[:, None, None] - 1), persistent=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstructions of images in [-1, 1], and a penalty on the latents.

        It keeps them inside the lattice, and the first three near their patch's mean colour. Without that, a small
        model stays for long with two axes of colour, and gives orange for both red and yellow.
        """
        with torch.autocast(images.device.type, torch.bfloat16, self.bf16):
            latents = self.model.encode(images).latents.to(images.dtype)
            inside = latents.clamp(-1, 1)
            nearest = ((inside + 1) / self.spacing).round() * self.spacing - 1
            rounded = latents + (nearest - latents).detach()  # the straight-through gradient
            pixels = self.model.decoder(self.model.post_quant_conv(rounded))
        red, green, blue = F.adaptive_avg_pool2d(images, latents.shape[-1]).unbind(1)
        colour = torch.stack([(red + green + blue) / 2, 1.5 * (red - green), green - blue], 1).tanh()
        return pixels.to(images.dtype), F.mse_loss(latents, inside.detach()) + F.mse_loss(latents[:, :3], colour)
