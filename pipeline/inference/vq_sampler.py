"""Generates and inpaints images with VQ-Diffusion, or with its autoregressive counterpart."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from ...models.tokenizer import Tokenizer
from ...models.transformer import encode_caption
from ...models.vq_diffusion import VqDiffusion
from ..config.schema import Config
from ..errors import TigerError
from ..networks.fastpath import FastPath
from ..networks.vq import build_vq, unpacked
from .sampler import Tiger, _image_rng


class VqSampler(Tiger):
    """What `Tiger.load` returns for these models. `steps` may be set, to sample in fewer than `vq.timesteps`."""

    def __init__(self, config: Config, model: VqDiffusion, tokenizer: Tokenizer, text: Any) -> None:
        assert config.vq
        self.config, self.vq, self.model, self.tokenizer, self.text = config, config.vq, model, tokenizer, text
        self.truncation, self.steps = config.eval.truncation, config.eval.sampling_steps
        self.device, self.path = model.visits.device, FastPath()

    @classmethod
    def from_weights(
        cls, config: Config, weights: dict[str, Tensor], text: Any, device: torch.device, path: FastPath | None = None
    ) -> "VqSampler":
        if not config.vq:
            raise TigerError("This model is a tokenizer, which generates nothing. Give it to a run as vq.tokenizer.")
        if path and path.compile:
            raise TigerError("`compile` does not apply to VQ-Diffusion. Leave it out.")
        if not all(tensor.isfinite().all() for tensor in weights.values()):  # they would still give tokens
            raise TigerError("This model's weights are not finite. Use an earlier checkpoint.")
        tokenizer, weights = unpacked(config.vq, weights)
        with torch.random.fork_rng(devices=[]):
            model = build_vq(config, tokenizer, text, bf16=device.type == "cuda")
        model.load_state_dict(weights, assign=True)
        model.requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return cls(config, model, tokenizer.to(device), text.to(device))

    @torch.no_grad()
    def generate_batch(
        self, prompts: Sequence[str], rngs: Sequence[np.random.Generator], truncation: float | None
    ) -> Tensor:
        return self.tokenizer.decode(self.sample_tokens(prompts, rngs, truncation))

    @torch.no_grad()
    def inpaint(
        self, image: Image.Image, mask: Image.Image, prompt: str = "", seed: int = 0, truncation: float | None = None
    ) -> Image.Image:
        """Generates the image's central square anew where the mask is white, and keeps every other token."""
        if self.vq.autoregressive:
            raise TigerError("Inpainting does not apply to the autoregressive decoder, which generates in one order.")
        if image.size != mask.size:
            raise TigerError(f"The image is {image.size} and the mask is {mask.size}. Make them the same size.")
        square = ImageOps.fit(image.convert("RGB"), (self.config.model.size,) * 2, Image.Resampling.LANCZOS)
        pixels = torch.tensor(np.asarray(square), device=self.device).permute(2, 0, 1)[None]
        grey = torch.tensor(np.asarray(ImageOps.fit(mask.convert("L"), (min(mask.size),) * 2))).float()
        hole = (F.adaptive_max_pool2d(grey[None], self.model.transformer.grid) > 127).to(self.device)
        if hole.all() or not hole.any() or (grey - 127.5).abs().median() < 100:
            raise TigerError("The mask should be white where to generate and black where to keep, with some of each.")
        known = self.tokenizer.encode(pixels).masked_fill(hole, self.tokenizer.codes)
        tokens = self.sample_tokens([prompt], [_image_rng(seed)], self._or_usual(truncation), known)
        return Image.fromarray(self.tokenizer.decode(tokens)[0].cpu().numpy())

    @torch.no_grad()
    def sample_tokens(
        self,
        prompts: Sequence[str],
        rngs: Sequence[np.random.Generator],
        truncation: float | None,
        known: Tensor | None = None,
    ) -> Tensor:
        """Samples (batch, grid, grid) tokens. Of the `known` ones, only the masks are sampled."""
        try:
            self.vq.check_sampling(truncation, self.steps)
        except ValueError as error:
            raise TigerError(f"Cannot sample: {error}.") from None
        if self.vq.text and not self.vq.caption_dropout and not all(map(str.strip, prompts)):
            raise TigerError("This model has never seen an empty caption, as vq.caption_dropout is 0. Give a prompt.")

        def uniform(*shape: int) -> Tensor:
            return torch.from_numpy(np.stack([rng.random(shape, np.float32) for rng in rngs])).to(self.device)

        caption = encode_caption(self.text, self.text.tokenize(prompts).to(self.device), self.vq.text_blocks)
        if self.vq.autoregressive:
            tokens = self.model.continue_in_order(caption, uniform, truncation or 1)
        else:
            steps, known = self.steps or self.vq.timesteps, None if known is None else known.flatten(1)
            tokens = self.model.denoise(caption, uniform, truncation or 1, steps, known)
        return tokens.unflatten(1, (self.model.transformer.grid, -1))

    def interpolate(self, *_: Any, **__: Any) -> NoReturn:
        raise TigerError("Interpolation does not apply to VQ-Diffusion, whose tokens have nothing between them.")
