"""Every shipped config takes two steps, shrunk in width and with toy towers of the real depth."""

from functools import cache

import pytest
import torch

from tests.making import random_batch
from tiger_gan.pipeline.config.recipes import RECIPES, load_config, read_table, with_flags
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.train.gan import Gan

TABLE = read_table("table3")
RANKED = [f"cc12m_changes/{row}" for row in read_table("cc12m_changes").rows]
FULL = {
    "fusion": ["local", "dilated", "mix"],
    "deep": 2,
    "clip": ("AdapterA", (2, 5, 9)),
    "dino": ("AdapterB", (1, 5, 9)),
}
FULL |= {"pixels": None, "clip loss": True}
PIXELS = {"clip": None, "dino": None, "pixels": ("PixelAdapter", None)}
CHANGES = {
    "baseline": {**PIXELS, "fusion": [], "clip loss": False},
    "hfblock": {**PIXELS, "clip loss": False},
    "semantic_loss": PIXELS,
    "clip_only": {"dino": None},
    "tiger": {},
    "no_gfm": {"fusion": []},
    "gfm_no_local": {"fusion": ["dilated", "mix"]},
    "gfm_no_mix": {"fusion": ["local", "dilated"]},
    "gfm_no_dilated": {"fusion": ["local", "mix"]},
    "gfm_dilated_only": {"fusion": ["dilated"]},
    "deep_fusions_1": {"deep": 1},
    "deep_fusions_3": {"deep": 3},
    "adapters_aa": {"dino": ("AdapterA", (1, 5, 9))},
    "adapters_bb": {"clip": ("AdapterB", (2, 5, 9))},
    "adapters_ba": {"clip": ("AdapterB", (2, 5, 9)), "dino": ("AdapterA", (1, 5, 9))},
    **{f"clip_{'_'.join(map(str, at))}": {"clip": ("AdapterA", at)} for at in ((2, 5), (1, 5, 9), (2, 5, 9, 12))},
    **{f"dino_{'_'.join(map(str, at))}": {"dino": ("AdapterB", at)} for at in ((1, 5), (2, 5), (1, 5, 9, 12))},
}


def shrunk(name, *flags):
    config = load_config(name)
    small = ["--model.size=64", "--model.width=2", "--heads.width=8", "--train.batch_size=4", "--train.group_size=2"]
    small += ["--pixels.width=2"] * bool(config.pixels)
    for key, toy in (("clip", "deep-toy-clip"), ("dino", "deep-toy-vit")):
        small += [f"--towers.{key}.name={toy}.random", f"--towers.{key}.size=64"] * bool(config.towers[key])
    small += ["--towers.resnet.name=resnet10t.random", "--towers.resnet.size=32"] * ("resnet" in config.towers)
    return with_flags(config, [*small, *flags])


@cache
def two_steps(name, *flags):
    config = shrunk(name, *flags)
    gan = Gan(config, load_frozen(config), Ranks(torch.device("cpu")))
    before = gan.state()
    for step in (1, 2):
        metrics = gan.step(random_batch(config, step), step)
        assert all(value.isfinite() for value in metrics.values())
    after = gan.state()
    assert all(
        not torch.equal(before[part][key], after[part][key])
        for part in ("generator", "heads")
        for key in list(gan.learners[part].parameters)[-2:-1]
    )
    return gan, before, metrics


@pytest.mark.parametrize("name", [*(name for name in RECIPES if not name.startswith("vq_")), *RANKED])
def test_every_recipe_trains(name):
    assert two_steps(name)[2]["grad_norm/g"] > 0


@pytest.mark.parametrize("row", TABLE.rows)
def test_each_row_of_table_3_trains_and_changes_what_it_names_and_nothing_else(row):
    gan, start, metrics = two_steps(f"table3/{row}")
    block, heads = gan.learners["generator"].module.blocks[0], gan.learners["heads"].module.heads
    found = {"fusion": [name for name, _ in block.fusion.named_children()], "deep": len(block.deep)}
    for name in ("clip", "dino", "pixels"):
        layers = gan.towers[name].layers if name in gan.towers else None
        found[name] = (type(heads[name].adapter).__name__, layers) if name in heads else None
    assert {**found, "clip loss": "loss/clip_cosine" in metrics} == FULL | CHANGES[row]
    zero = [name for name in found["fusion"] if not start["generator"][f"blocks.0.fusion.{name}.weight"].any()]
    assert zero == found["fusion"][-1:]
    assert (metrics["loss/g"] == two_steps("coco")[2]["loss/g"]) == (row == "tiger")


@pytest.mark.parametrize(
    ("name", "flag"), [("dfgan_coco", "--pixels.two_way=true"), ("coco", "--train.semantic_loss=infonce")]
)
def test_an_option_changes_the_generators_gradient(name, flag):
    assert two_steps(name, flag)[2]["grad_norm/g"] != two_steps(name)[2]["grad_norm/g"]


@pytest.mark.parametrize(
    ("name", "size", "width", "grid"),
    [
        ("vgg11", 64, 512, 2),
        ("swin_tiny_patch4_window7_224", 224, 768, 7),
        ("test_convnext", 64, 64, 2),
        ("eva02_tiny_patch14_224", 224, 192, 16),
        ("RN50", 64, 2048, 2),
        ("toy-vit", 64, 32, 4),
    ],
)
def test_any_network_can_be_a_tower_of_one_level(name, size, width, grid):
    gan, _, metrics = two_steps("tiny", f"--towers.net.name={name}.random", f"--towers.net.size={size}")
    assert (gan.towers["net"].width, gan.towers["net"].grid) == (width, grid)
    assert [name for name, _ in gan.learners["heads"].module.heads["net"].adapter.named_children()] == [
        "first",
        "second",
    ]
    assert metrics["net/real"] != metrics["net/fake"]
    two_steps.cache_clear()
