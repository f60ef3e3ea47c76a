import os
from functools import partial

import pytest
import torch

from tests.checks import checksums
from tests.forking import on_ranks
from tests.making import SHORT, tiger
from tiger_gan import Tiger
from tiger_gan.models import kernels, objective
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.inference import sampler
from tiger_gan.pipeline.networks import fastpath
from tiger_gan.pipeline.networks.fastpath import FastPath, Mismatch, verified
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.runs.run import find_checkpoint
from tiger_gan.pipeline.train.step_check import StepCheck

ALONE = Ranks(torch.device("cpu"))
FULL = FastPath(True, True, True)


@pytest.fixture(autouse=True)
def no_verdicts_yet(monkeypatch, tmp_path):
    monkeypatch.setenv("TIGER_CACHE", str(tmp_path / "cache"))


def wrong_when_compiled(tried, fault, path):
    tried.append(path)
    if path.compile:
        raise fault("it is wrong")


@pytest.mark.parametrize(("fault", "tries"), [(Mismatch, 0), (OSError, 2)])
def test_a_verdict_is_remembered_unless_the_fault_may_be_transient(fault, tries):
    check = partial(wrong_when_compiled, tried := [], fault)
    path, message = verified(FULL, [check], "a config", ALONE)
    assert tried == [FULL, FastPath(compile=True, triton=True), path] and path == FastPath(triton=True)
    assert "to Triton kernels, which is slower" in message and "it is wrong" in message
    tried.clear()
    again, message = verified(FULL, [check], "a config", ALONE)
    assert (again, len(tried), "it is wrong" in message) == (path, tries, True)
    verified(FULL, [check], "another config", ALONE)
    assert len(tried) == tries + 3


def verified_with_one_bad_rank(ranks, folder):
    os.environ["TIGER_CACHE"] = str(folder / f"node{ranks.rank}")
    check = partial(wrong_when_compiled, [], Mismatch) if ranks.rank else lambda path: None
    return [verified(FULL, [check], "a config", ranks)[0] for _ in range(2)]


def test_all_ranks_fall_back_when_one_must(tmp_path):
    assert on_ranks(tmp_path, 2, verified_with_one_bad_rank, tmp_path) == [[FastPath(triton=True)] * 2] * 2


def assert_fell_back_and_is_right(run, trained, cause):
    (note,) = (run / "notes").iterdir()
    assert "to plain torch operations" in note.read_text() and cause in note.read_text()
    assert not any(find_checkpoint(run).record["fast_path"].values())
    assert checksums(run) == checksums(trained)


@pytest.fixture
def wrong_kernel(monkeypatch):
    """As if on a GPU, where modulation is 5% off."""
    monkeypatch.setattr(kernels, "available", lambda device: True)
    monkeypatch.setattr(kernels.modulation, "modulate", lambda *a, real=kernels.modulation.modulate: 1.05 * real(*a))


def test_a_wrong_kernel_leads_to_a_run_that_is_right_and_says_so(wrong_kernel, trained, shards, tmp_path):
    tiger("train", *SHORT, "--data", shards, "--run", tmp_path / "run")
    assert_fell_back_and_is_right(tmp_path / "run", trained, "the modulation kernel is off")


def test_a_missing_compiler_leads_to_a_run_that_is_right_and_says_so(trained, shards, tmp_path):
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "g++"),)}):
        tiger("train", *SHORT, "--data", shards, "--run", tmp_path / "run", "--train.compile", "true")
    assert_fell_back_and_is_right(tmp_path / "run", trained, "C++ compiler")


@pytest.mark.parametrize("term", ["gradient_penalty", "hinge"])
def test_a_loss_term_whose_gradient_vanishes_is_found_in_bf16(term, monkeypatch):
    config = load_config("tiny", ["--train.precision=bf16", "--train.batch_size=8"])
    (check := StepCheck(config, load_frozen(config), ALONE)).alone(FastPath())
    real = getattr(objective, term)
    monkeypatch.setattr(objective, term, lambda *a, **k: (x := real(*a, **k)).detach() + 0 * x)
    with pytest.raises(Mismatch, match="the gradient of heads"):
        check.alone(FastPath())


def test_generating_falls_back_too(trained, monkeypatch):
    expected, warnings = Tiger.load(trained).generate("a bird")[0], []
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *inputs: function(*inputs).flip(1))
    monkeypatch.setattr(sampler.log, "warning", lambda _, text: warnings.append(text))
    assert Tiger.load(trained, compile=True).generate("a bird")[0].tobytes() == expected.tobytes()
    assert "a generated image is off" in warnings[0]


def test_padded_batches_on_a_fast_path_give_each_prompts_own_image(trained, monkeypatch):
    prompts = [f"a {'very ' * 3 * i}red bird" for i in range(11)]
    expected = torch.stack([torch.tensor(image) for image in Tiger.load(trained).arrays(prompts, 3, 1)])
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(Tiger, "batch_size", 6)
    found = torch.stack([torch.tensor(image) for image in Tiger.load(trained, compile=True).arrays(prompts, 3, 1)])
    assert (found.int() - expected).abs().max() <= 1


def test_compiled_code_is_kept_in_the_users_cache_unless_they_name_a_place(monkeypatch, tmp_path):
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    cache_dir()
    fastpath.compiled(print, 3)
    assert cache_dir() == f"{os.environ['TIGER_CACHE']}/compiled/3"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    fastpath.compiled(print, 3)
    assert cache_dir() == str(tmp_path)
