import re

import pytest

from tests.making import SHORT, put, refusal
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.jobs import preflight
from tiger_gan.pipeline.jobs.weights import tower_names
from tiger_gan.pipeline.runs.run import Run


def missing(folder):
    return (f"--text.weights={folder}/none.pth", f"--text.vocabulary={folder}/none.pickle", "--train.clip_weight=0")


def test_missing_weights_are_found_before_sharding(trained, images, tmp_path):
    assert "none.pth" in refusal("finetune", trained, images, "--run", tmp_path / "run", *missing(tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.ray
def test_a_ray_nodes_missing_weights_are_found_before_sharding(images, tmp_path):
    flags = ("--source", images, "--eval_source", images, "--run", tmp_path / "run", *missing(tmp_path))
    assert re.match(r"tiger: On \S+: .*none.pth", refusal("pretrain", *SHORT, *flags))
    assert not list(tmp_path.iterdir())


@pytest.mark.ray
def test_a_later_rows_missing_scoring_weights_stop_a_sweep_before_sharding(images, tmp_path):
    table = f"base: tiny\nrows: {{a: {{}}, b: {{eval: {{metrics: [fid], inception: {tmp_path}/none.pt}}}}}}"
    flags = ("--source", images, "--eval_source", images, "--out", tmp_path / "out")
    message = refusal("sweep", put(tmp_path, {"t": table}) / "t", *flags)
    assert message.startswith("tiger: On ")
    assert "none.pt" in message
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("sharded", [True, False], ids=["finished shards", "random towers"])
def test_no_network_is_loaded_twice_for_nothing(shards, images, tmp_path, monkeypatch, sharded):
    loads = []
    monkeypatch.setattr(preflight, "_check_node", lambda *arguments: loads.append(arguments))
    config = load_config("demo" if sharded else "tiny")
    inputs = preflight.Inputs(source=str(shards if sharded else images))
    preflight.Preflight(config, Run(str(tmp_path)), inputs, on_ray=False).check()
    assert loads == []


def test_a_clip_that_only_encodes_captions_is_among_the_weights():
    assert tower_names(load_config("dfgan_coco")) == {"ViT-B-32-quickgelu.openai"}
