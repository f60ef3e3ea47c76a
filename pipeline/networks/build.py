"""Builds the trained networks from a config."""

from typing import Any

from ...models.discriminator import AdapterA, AdapterB, Assessor, Discriminator, SingleAdapter, SubDiscriminator
from ...models.generator import Generator
from ...models.objective import Term
from ...models.pixels import PixelAdapter, PixelAssessor
from ..config.schema import Config
from ..plugins import load_object
from .pretrained import FrozenEncoders

ADAPTERS: dict[str, Any] = {"A": AdapterA, "B": AdapterB, "single": SingleAdapter}


def build_generator(config: Config, sentence_dim: int, bf16: bool = False) -> Generator:
    kind = load_object(config.model.generator) if config.model.generator else Generator
    return kind(
        **config.model.model_dump(exclude={"generator"}, exclude_none=True), sentence_dim=sentence_dim, bf16=bf16
    )


def build_discriminator(
    config: Config, frozen: FrozenEncoders, bf16: bool = False, terms: dict[str, Term] | None = None
) -> Discriminator:
    heads, shape, sentence_dim = {}, config.heads, frozen.text.dim
    for name, settings in config.used_towers.items():
        if settings.weight:
            tower = frozen.towers.tower(name)
            adapter = ADAPTERS[settings.adapter](len(tower.layers), tower.grid, tower.width, shape.width, shape.kernel)
            assessor = Assessor(
                adapter.grid, shape.width, sentence_dim, shape.assessor_width, shape.assessor_kernel, shape.projection
            )
            heads[name] = SubDiscriminator(adapter, assessor, settings.weight)
    if pixels := config.pixels:
        ways = PixelAssessor(pixels.width, sentence_dim), PixelAssessor(pixels.width, 0) if pixels.two_way else None
        heads["pixels"] = SubDiscriminator(
            PixelAdapter(config.model.size, pixels.width), ways[0], pixels.weight, ways[1]
        )
    return Discriminator(heads, bf16, terms)
