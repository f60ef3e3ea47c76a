"""Builds the trained networks from a config."""

from typing import Any

from ...models.discriminator import AdapterA, AdapterB, Assessor, Discriminator, SingleAdapter, SubDiscriminator
from ...models.generator import BaseGenerator, Generator
from ...models.light import LightGenerator
from ...models.objective import Term
from ...models.pixels import PixelAdapter, PixelAssessor
from ...models.statistics import Statistics
from ...models.token_heads import TokenHead
from ...models.towers import ResNetTower
from ..config.schema import Config
from ..errors import TigerError
from ..plugins import load_object
from .pretrained import FrozenEncoders

ADAPTERS: dict[str, Any] = {"A": AdapterA, "B": AdapterB, "single": SingleAdapter}


def build_generator(config: Config, sentence_dim: int, bf16: bool = False) -> BaseGenerator:
    if (model := config.model).blocks == "light":
        return LightGenerator(
            model.size, model.width, model.noise_dim, sentence_dim, bf16, model.tanh, model.grown_from
        )
    kind = load_object(config.model.generator) if config.model.generator else Generator
    return kind(
        **config.model.model_dump(exclude={"generator", "blocks"}, exclude_none=True),
        sentence_dim=sentence_dim,
        bf16=bf16,
    )


def build_discriminator(
    config: Config, frozen: FrozenEncoders, bf16: bool = False, terms: dict[str, Term] | None = None
) -> Discriminator:
    shape, sentence_dim = config.heads, frozen.text.dim
    heads: dict[str, SubDiscriminator | TokenHead] = {}
    if shape.per_token:
        shapes = {name: frozen.towers.tower(name).shapes for name in config.heads_used}
        for name in shapes:
            heads[name] = TokenHead(shapes[name], shape.width, shape.kernel, config.used_towers[name].weight)
        widths = {name: [width for width, _ in levels] for name, levels in shapes.items()}
        code_dim = min(config.train.code_dim, config.model.noise_dim) if config.train.coupling else 0
        return Discriminator(heads, bf16, terms, Statistics(widths, sentence_dim, config.model.noise_dim, code_dim))
    for name, settings in config.used_towers.items():
        if settings.weight:
            tower = frozen.towers.tower(name)
            if isinstance(tower, ResNetTower):
                raise TigerError(
                    f"The stages of {settings.name} differ in size, which needs heads.per_token. "
                    f"Set that, or set towers.{name} to null."
                )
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
