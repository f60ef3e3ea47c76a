"""Builds the trained networks from a config."""

from ...models.discriminator import AdapterA, AdapterB, Assessor, Discriminator, SubDiscriminator
from ...models.generator import Generator
from ..config import Config
from ..pretrained import Frozen


def build_generator(config: Config, sentence_dim: int, bf16: bool = False) -> Generator:
    return Generator(config.model.size, config.model.width, config.model.noise_dim, sentence_dim, bf16)


def build_discriminator(config: Config, frozen: Frozen, bf16: bool = False) -> Discriminator:
    heads, shape = {}, config.heads
    for name, settings in config.used_towers.items():
        tower = frozen.towers.tower(name)
        kind = AdapterA if settings.adapter == "A" else AdapterB
        adapter = kind(len(tower.layers), tower.grid, tower.width, shape.width, shape.kernel)
        assessor = Assessor(
            adapter.grid, shape.width, frozen.text.dim, shape.assessor_width, shape.assessor_kernel, shape.projection
        )
        heads[name] = SubDiscriminator(adapter, assessor, settings.weight)
    return Discriminator(heads, bf16)
