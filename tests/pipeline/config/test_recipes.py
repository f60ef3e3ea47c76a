import re

import pytest

from tests.making import ROOT, put
from tiger_gan import TigerError
from tiger_gan.pipeline.config.recipes import RECIPES, all_keys, dump_config, load_config


@pytest.mark.parametrize("name", [name for name in RECIPES if not name.startswith("vq_")])
def test_a_stored_config_reads_back_the_same(name, tmp_path):
    config = load_config(name, ["--towers.dino", "null", "--tracking.prompts", "['1e3', 'a: ${b}', 'no']"])
    assert config.heads_used == [head for head in load_config(name).heads_used if head != "dino"]
    assert load_config(str(put(tmp_path, {"config.yaml": dump_config(config)}) / "config.yaml")) == config


def test_flags_beat_the_file_and_the_file_beats_its_base(tmp_path):
    put(tmp_path, {"a.yaml": "base: small\nseed: 1\ntrain: {lr_g: 2e-4}"})
    put(tmp_path, {"b.yaml": "\ufeffbase: a.yaml\r\n\r\nseed: 2\r\ntrain:\r\n  steps: 5\r\n"})
    config = load_config(
        str(tmp_path / "b.yaml"), ["--train.steps=7", "--towers.dino.layers", "[1, 2]", "--tracking.experiment", "007"]
    )
    assert (config.seed, config.train.steps, config.train.lr_g, config.model.width) == (2, 7, 2e-4, 32)
    assert (config.towers["dino"].name, config.towers["dino"].layers) == ("vit_small_patch16_224.dino", (1, 2))
    assert config.tracking.experiment == "007"


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("train:\n  step: 5", [], r"Unknown setting train.step in .*c.yaml. Did you mean train.steps\?"),
        ("Train:\n  steps: 5", [], r"Did you mean train.steps\?"),
        ("train.steps: 5", [], "indented under its section"),
        ("train:\n  steps: 5\ntrain:\n  crop: 1", [], "line 3, .*duplicate key"),
        ("train:\n\tsteps: 5", [], "line 2, is not valid YAML"),
        ("train:\n  steps: true", [], "train.steps"),
        ("", [], "should hold `key: value`"),
        ("base:", [], "should name a recipe"),
        ("- a", [], "should hold `key: value`"),
        ("base: c.yaml", [], "its own base"),
        ("base: smal", [], "There is no config"),
        ("seed: 0", ["--batch_size", "8"], r"Did you mean train.batch_size\?"),
        ("seed: 0", ["--train.steps", "many"], "train.steps in the command line: .*integer.*'many'"),
        ("seed: 0", ["--train.lr_g", "nan"], "finite"),
        ("seed: 0", ["--train.steps"], "lacks its value"),
        ("seed: 0", ["train.steps=5"], "Unexpected argument 'train.steps=5'"),
        ("seed: 0", ["--train", "5"], "is a section"),
        ("seed: 0", ["--train.batch_size", "12"], "multiple of group_size 8"),
        ("seed: 0", ["--model.size", "224"], "64, 128, 256 or 512"),
        ("seed: 0", ["--towers.dnio.weight", "1"], "check the tower's spelling"),
        ("seed: 0", ["--towers.clip", "null"], "should include `clip`"),
        ("seed: 0", ["--towers.clip.layers", "[5, 2]"], "should rise"),
        ("seed: 0", ["--tracking.uri", "file:./mlruns"], "tracking.uri"),
    ],
)
def test_mistakes_are_named(tmp_path, text, flags, message):
    with pytest.raises(TigerError, match=message):
        load_config(str(put(tmp_path, {"c.yaml": text}) / "c.yaml"), flags)


def test_micro_batches_are_equal_and_of_whole_groups():
    train = load_config("cc12m", ["--train.batch_size=96", "--train.micro_batch=40"]).train
    assert [train.grad_accum_steps(size) for size in train.world_sizes] == [3, 2, 1, 1, 1, 1]
    with pytest.raises(TigerError, match="Use 1, 2, 3, 4, 6, 12 workers"):
        train.check_world_size(8)


def test_the_manual_lists_every_setting():
    page = (ROOT / "docs/configuration.md").read_text()
    keys = {re.sub(r"^towers\.\w+", "towers.NAME", key) for key in all_keys()}
    assert [key for key in sorted(keys) if f"`{key}`" not in page] == []
