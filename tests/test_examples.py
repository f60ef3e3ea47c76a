"""The examples of docs/extending.md, used as a user would."""

import os
import shutil
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

from tests.checks import assert_all_near, checksums
from tests.forking import on_ranks
from tests.making import PLUGIN, ROOT, SHORT, SMALLER, logged, random_batch, refusal, tiger
from tiger_gan import Tiger, TigerError
from tiger_gan.pipeline import plugins
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.runs.run import find_checkpoint
from tiger_gan.pipeline.train.gan import Gan

EXAMPLES = {path.stem: path.read_text() for path in (ROOT / "tests/examples").glob("*.py")}
SMOOTH = (PLUGIN, "--losses.smooth.weight=1000")
DRIFT = ("--losses.drift.function=tests.examples.loss:drift", "--losses.drift.network=discriminator")
REGULARISED = "--model.generator=tests.examples.generator:Regularised"


@pytest.fixture(autouse=True)
def nothing_allowed_yet(monkeypatch):
    monkeypatch.setattr(plugins, "_allowed", set())


@pytest.mark.parametrize("name", ["loss", "metric", "tower", "generator"])
def test_the_page_shows_each_example_whole(name):
    assert len(EXAMPLES[name].splitlines()) < 25
    assert EXAMPLES[name] in (ROOT / "docs/extending.md").read_text()


def test_loss_terms_act_on_their_own_steps_and_are_averaged_over_those(trained, shards, tmp_path):
    command = ("train", *SHORT, "--data", shards, *SMOOTH, *DRIFT, "--losses.drift.every=3", "--losses.smooth.every=2")
    tiger(*command, "--run", tmp_path / "each")
    found, plain = logged(tmp_path / "each"), logged(trained)
    assert [[r["step"] for r in found if key in r] for key in ("loss/smooth", "clip/drift")] == [[2, 4, 6], [3, 6]]
    assert found[0]["loss/g"] == plain[0]["loss/g"]
    assert found[1]["loss/g"] == pytest.approx(plain[1]["loss/g"] + 1000 * found[1]["loss/smooth"])
    assert found[1]["grad_norm/g"] > 10 * plain[1]["grad_norm/g"]
    drift = found[2]["clip/drift"] + 0.001 * found[2]["dino/drift"]
    paper = [found[2][f"{head}/hinge"] + found[2][f"{head}/penalty"] for head in ("clip", "dino")]
    assert found[2]["loss/d"] - paper[0] - 0.001 * paper[1] == pytest.approx(drift, abs=1e-5)
    tiger(*command, "--run", tmp_path / "mean", "--train.log_every", 3, "--train.steps", 3)
    assert logged(tmp_path / "mean")[0]["loss/smooth"] == found[1]["loss/smooth"]


def test_a_generator_with_batchnorm_and_dropout_resumes_bit_for_bit_and_loads_only_if_trusted(
    shards, tmp_path, monkeypatch
):
    command = ("train", *SHORT, "--data", shards, REGULARISED, "--run")
    tiger(*command, tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", run := tmp_path / "resumed", ignore=shutil.ignore_patterns("*6*", "mlflow"))
    tiger(*command, run)
    assert checksums(run) == checksums(tmp_path / "whole")
    first, last = (find_checkpoint(run / f"checkpoints/0000000{step}").tensors("ema") for step in (0, 6))
    assert last["to_rgb.0.num_batches_tracked"] == 6 and torch.equal(first["stem.weight"], last["stem.weight"])

    plugins._allowed.clear()
    monkeypatch.delitem(sys.modules, "tests.examples.generator")
    with pytest.raises(TigerError, match=r"TIGER_PLUGINS=tests\.examples\.generator"):
        Tiger.load(run)
    assert "TIGER_PLUGINS" in refusal("finetune", run, shards, "--run", tmp_path / "tuned")
    tiger("inspect", run)
    assert "tests.examples.generator" not in sys.modules
    monkeypatch.setenv("TIGER_PLUGINS", "tests.examples.generator")
    assert len({image.tobytes() for image in Tiger.load(run).generate(["a bird"] * 9)}) == 1


def resumed_and_unbroken(ranks, flags):
    """Three steps, of which the first is not finite."""
    config = load_config("tiny", [*SMALLER, REGULARISED, *DRIFT, *flags])
    frozen, batches = load_frozen(config), [random_batch(config, step) for step in range(3)]
    batches[0].noise[:] = torch.nan
    batches = [type(batch)(*(tensor.chunk(ranks.size)[ranks.rank] for tensor in batch)) for batch in batches]
    whole = Gan(config, frozen, ranks)
    whole.step(batches[0], 1), whole.step(batches[1], 2)
    resumed = Gan(config, frozen, ranks, ranks.gather(whole.state())[0])
    whole.step(batches[2], 3), resumed.step(batches[2], 3)
    return resumed.state(), whole.state()


def under_each_backend(ranks):
    zero = [["--parallel.backend=deepspeed", f"--parallel.zero_stage={stage}"] for stage in (2, 3)]
    return [resumed_and_unbroken(ranks, flags) for flags in ([], ["--parallel.backend=fsdp"], *zero)]


def test_that_generator_resumes_under_every_backend_and_a_skipped_step_spares_its_statistics(tmp_path):
    (_, expected), *_ = results = on_ranks(tmp_path, 2, under_each_backend)[0]
    assert expected["generator"]["to_rgb.0.num_batches_tracked"] == 2
    for resumed, whole in results:
        assert "stem.weight.step" not in whole["generator_adam"]
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
        assert_all_near(*({"mean": s["ema"]["to_rgb.0.running_mean"]} for s in (whole, expected)), 1e-2)


def test_a_tower_takes_local_weights_and_other_weights_are_refused(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOWER_WEIGHTS", str(tmp_path / "tower.safetensors"))
    flags = ("--towers.mine.name=tests.examples.tower:resnet", "--towers.mine.size=64", "--run", tmp_path / "run")

    def new_weights():
        save_file(weights := timm.create_model("resnet10t", num_classes=0).state_dict(), os.environ["MY_TOWER_WEIGHTS"])
        return weights

    weights = new_weights()
    tower = load_frozen(load_config("tiny", flags[:2])).towers["mine"]
    assert torch.equal(tower.network.conv1[0].weight, weights["conv1.0.weight"])
    tiger("train", *SHORT, "--data", shards, *flags, "--train.steps", 1)
    assert "mine/real" in logged(tmp_path / "run")[0]
    new_weights()
    assert "not those that the checkpoint was trained with" in refusal("train", *SHORT, "--data", shards, *flags)
