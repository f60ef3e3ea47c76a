"""The config's sections for VQ-Diffusion and for training its tokenizer, and which other settings apply to them."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from .. import storage
from .sections import Section, Width

# Any other setting must keep its default, so one that is added for the GAN is refused until it is listed here.
SHARED = (
    r"seed|changes|model\.size|(checkpoint|parallel|eval|tracking)\..*|train\.(steps|batch_size|group_size|micro_batch"
    r"|lr_g|max_grad_norm_g|warmup_steps|decay.*|beta[12]|reseed|rescues|start_from|flip|ema_.*|precision|device|log_every)"
)
OWN = {"vq": r"vq\..*|towers\.clip\.name", "vqvae": r"vqvae\..*|towers\..*"}
NAMES = {"vq": "VQ-Diffusion", "vqvae": "a tokenizer"}
SWITCHES = ("train.compile", "train.cuda_graphs")  # which are off, and may be said to be


class Vq(Section):
    """The defaults are the paper's B."""

    tokenizer: Literal["random"] | Annotated[str, AfterValidator(storage.resolve_model)] | None = None
    subfolder: Annotated[str, Field(pattern=r"^\w[\w-]*$")] | None = None
    zero_to_one: bool = False
    blocks: int = Field(default=19, gt=0, le=128)
    width: Width = 1024
    heads: PositiveInt = 16
    expansion: int = Field(default=4, gt=0, le=16)
    conv: bool = False
    autoregressive: bool = False
    text: bool = True
    text_blocks: PositiveInt | None = None
    caption_dropout: float = Field(default=0.1, ge=0, lt=1)
    timesteps: int = Field(default=100, ge=2, le=4000)
    mask_rate: float = Field(default=0.99999, ge=0, le=0.99999)
    aux_weight: NonNegativeFloat = 5e-4
    weight_decay: NonNegativeFloat = 0.045

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} should be a multiple of heads {self.heads}")
        for key in ("conv", "timesteps", "mask_rate", "aux_weight") if self.autoregressive else ():
            if getattr(self, key) != (usual := Vq.model_fields[key].default):
                raise ValueError(f"{key} does not apply to the autoregressive decoder, so set it to {usual}")
        return self

    def check_sampling(self, truncation: float | None, steps: int | None) -> None:
        if truncation is not None and not 0 < truncation <= 1:
            raise ValueError(f"VQ-Diffusion's truncation is a share of the probability, up to 1, and not {truncation}")
        if steps is not None and self.autoregressive:
            raise ValueError("sampling steps do not apply to the autoregressive decoder, which takes one a token")
        if steps is not None and not 1 <= steps <= self.timesteps:
            raise ValueError(f"the sampling steps should be from 1 to vq.timesteps, {self.timesteps}, and not {steps}")


class Vqvae(Section):
    """Each width after the first halves the grid. The codebook has a code for each mix of the `levels`."""

    widths: tuple[Annotated[int, Field(gt=0, le=2048, multiple_of=4)], ...] = Field(
        default=(128, 256, 256, 512), min_length=2, max_length=6
    )
    layers: int = Field(default=2, gt=0, le=8)
    levels: tuple[Annotated[int, Field(ge=2)], ...] = Field(default=(7, 5, 5, 5, 5), min_length=3)

    @model_validator(mode="after")
    def _few_codes(self) -> Self:
        if math.prod(self.levels) > 2**16:
            raise ValueError("the product of levels, which is the number of codes, should be at most 65,536")
        return self


def applies(key: str, section: str) -> bool:
    return bool(re.fullmatch(f"{SHARED}|{OWN[section]}", key))


def check_applicable(section: str, values: dict[str, Any], defaults: dict[str, Any]) -> None:
    """Refuses a setting that the family of that `section` would ignore."""
    for key, value in values.items():
        switched_off = value is False and key in SWITCHES
        if value != defaults.get(key) and not applies(key, section) and not switched_off:
            raise ValueError(f"{key} does not apply to {NAMES[section]}, so leave it out")
