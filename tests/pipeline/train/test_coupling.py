"""The `flowers` recipe's parts together: calibration, token heads, coupled noise and orthogonal steps."""

import numpy as np
import pytest
import torch

from tests.checks import assert_all_near, assert_near, checksums
from tests.forking import on_ranks
from tests.making import SHORT, logged, random_batch, refusal, tiger
from tests.pipeline.distributed.test_backends import BACKENDS
from tiger_gan import Tiger
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.loader import Batch
from tiger_gan.pipeline.data.shards import Shards
from tiger_gan.pipeline.distributed.backends.orthogonal import orthogonal
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.networks.fastpath import FastPath
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.runs.run import find_checkpoint
from tiger_gan.pipeline.train.gan import Gan
from tiger_gan.pipeline.train.step_check import StepCheck

COUPLED = ("--model.blocks=light", "--heads.per_token=true", "--train.coupling=0.9", "--train.orthogonal_step=0.5")
COUPLED += ("--train.calibration=32", "--train.code_dim=8", "--train.lr_g=1e-3", "--train.batch_size=8")
COUPLED += ("--train.group_size=4", "--train.warmup_steps=3")
LIGHT = ("--config", "tiny", "--train.steps=6", "--checkpoint.every=3", *COUPLED)


def take_steps(ranks, flags, shards):
    """Returns what two steps add to the convolutions, and the calibrated code. A third step is poisoned."""
    config = load_config("tiny", [*COUPLED, "--model.width=3", "--heads.width=7", *flags])
    gan, states = Gan(config, load_frozen(config), ranks), []
    gan.prepare(Shards(shards), {})
    first = gan.state()
    for step in (1, 2, 3):
        batch = random_batch(config, step)
        if step == 3:
            batch.noise[-1] = torch.nan
        gan.step(Batch(*(tensor.chunk(ranks.size)[ranks.rank] for tensor in batch)), step)
        states.append(gan.state() if step > 1 else None)
    if not ranks.rank:
        assert all(torch.equal(states[1]["generator"][k], v) for k, v in states[2]["generator"].items())
        moved = {name: value - first["generator"][name] for name, value in states[1]["generator"].items()}
        return {k: v for k, v in moved.items() if "conv" in k} | {"code": first["heads"]["statistics.to_code"]}


@pytest.fixture(scope="module")
def alone(shards):
    return take_steps(Ranks(torch.device("cpu")), (), str(shards))


@pytest.mark.parametrize("backend", ["ddp", "fsdp", "zero2", "zero3"])  # stage 1 has stage 2's code
def test_two_ranks_equal_one_process(backend, alone, shards, tmp_path):
    found = on_ranks(tmp_path, 2, take_steps, BACKENDS[backend], str(shards))[0]
    assert_all_near(found, alone, 0.02)


@pytest.mark.parametrize("shape", [(24, 16, 3, 3), (64, 20, 1, 1)])
def test_an_orthogonal_step_keeps_the_directions_and_levels_their_sizes(shape):
    step = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.logspace(-5, -4, shape[1])[:, None, None]
    )
    left, _, right = torch.linalg.svd(step.flatten(1), full_matrices=False)
    sizes = left.T @ orthogonal(step).flatten(1) @ right.T / max(step.flatten(1).shape) ** 0.5
    assert_near(sizes, sizes.diag().diag(), 1e-3)
    assert 0.65 < sizes.diag().min() < sizes.diag().max() < 1.25
    assert not orthogonal(torch.zeros(shape)).any()


@pytest.fixture(scope="module")
def coupled(shards, tmp_path_factory):
    run = tmp_path_factory.mktemp("coupled") / "run"
    tiger("train", *LIGHT, "--data", shards, "--run", run)
    return run


def test_a_run_is_calibrated_once_and_resumes_bit_for_bit(coupled, shards, tmp_path):
    for steps in (3, 6):
        tiger("train", *LIGHT, "--data", shards, "--run", tmp_path, "--train.steps", steps)
    assert checksums(tmp_path) == checksums(coupled)
    state = find_checkpoint(coupled).state()
    assert state["ema"]["sentence_mean"].any() and state["heads"]["statistics.to_code"].any()
    assert 0 < logged(coupled)[-1]["loss/matching"] < 4


def test_fine_tuning_grows_a_model_keeps_its_captions_scale_and_aligns_a_new_code(coupled, images, tmp_path):
    flags = ("--train.steps=1", "--model.size=128", "--min_size=64")
    tiger("finetune", coupled, images, "--run", tmp_path / "run", *flags)
    first = find_checkpoint(tmp_path / "run/checkpoints/00000000")
    assert torch.equal(first.tensors("ema")["sentence_mean"], find_checkpoint(coupled).tensors("ema")["sentence_mean"])
    turn = first.tensors("heads")["statistics.to_noise"]
    assert turn[:, 8:].any()
    assert_near(turn @ turn.T, torch.eye(8), 1e-4)
    small, large = (Tiger.load(model).generate("a bird")[0] for model in (coupled, first.path))
    assert np.corrcoef(np.ravel(small.reduce(4)), np.ravel(large.reduce(8)))[0, 1] > 0.9


def test_the_compiled_step_passes_the_self_check(quick_compile):
    config = load_config("tiny", [*COUPLED, "--train.precision=bf16", "--towers.clip.layers=[1]", "--towers.dino=null"])
    StepCheck(config, load_frozen(config), Ranks(torch.device("cpu"))).alone(FastPath(compile=True))


def test_settings_that_do_not_go_together_are_refused(shards, tmp_path):
    command = ("train", *SHORT, "--data", shards, "--run", tmp_path)
    assert "needs heads.per_token" in refusal(*command, "--train.coupling=0.5")
    assert "paper's generator" in refusal(*command, "--model.blocks=light", "--model.deep_fusions=3")


@pytest.mark.parametrize("recipe", ["demo", "small"])
def test_a_run_of_a_former_recipe_resumes_under_its_old_name(recipe, shards, tmp_path):
    toys = [f"--towers.{key}.name=deep-toy-{kind}.random" for key, kind in (("clip", "clip"), ("dino", "vit"))]
    toys += ["--model.size=64", "--model.width=2", "--heads.width=4", "--train.batch_size=8"]
    toys += ["--towers.clip.size=32", "--towers.dino.size=32", "--data", shards, "--run", tmp_path]
    tiger("train", "--config", f"paper_{recipe}", *toys, "--train.steps=1")
    (tmp_path / "given.json").unlink()  # which release 0.1.0 did not write
    before = find_checkpoint(tmp_path).config.flat()
    tiger("train", "--config", recipe, *toys, "--train.steps=2")
    assert find_checkpoint(tmp_path).config.flat() == before | {"train.steps": 2}
