import json
import time
from functools import cache, partial

import pytest
import torch

from tests.checks import assert_all_near
from tests.forking import exit_codes, fork_launched, fork_tiger, on_ranks
from tests.making import DFGAN, SHORT, logged, put, random_batch, random_state
from tests.servers import free_ports
from tiger_gan import TigerError
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.loader import Batch
from tiger_gan.pipeline.distributed.backends.zero_config import engine_config
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.runs.run import find_checkpoint
from tiger_gan.pipeline.train.gan import Gan

BACKENDS = {
    "ddp": ("--parallel.backend=ddp",),
    "fsdp": ("--parallel.backend=fsdp",),
    **{f"zero{stage}": ("--parallel.backend=deepspeed", f"--parallel.zero_stage={stage}") for stage in (1, 2, 3)},
}
# Odd widths, so that weights do not divide between the ranks.
FLAGS = ("--train.batch_size=8", "--train.group_size=2", "--train.crop=0.8", "--train.ema_ramp=1", "--model.width=3")
FLAGS += ("--heads.width=7", "--heads.projection=true", "--model.deep_fusions=1")
ACCUMULATING = "--train.micro_batch=2"


def assert_aligned(module, _):
    """Compiled GPU kernels assume it."""
    assert [name for name, parameter in module.named_parameters() if parameter.data_ptr() % 16] == []


def take_steps(ranks, flags, dtype, steps=3, poisoned=None):
    """From randomised parameters. Returns the state and the two gradients' norms after each step.

    The state, which is slow to gather, is only taken after the last step and around a poisoned one.
    """
    torch.set_default_dtype(dtype)
    config = load_config("tiny", [*FLAGS, *flags])
    if config.train.compile:
        torch.compile = partial(torch.compile, backend="aot_eager")
    frozen, history = load_frozen(config), []
    gan = Gan(config, frozen, ranks, random_state(config, frozen))
    gan.learners["generator"].module.register_forward_pre_hook(assert_aligned)
    gan.learners["heads"].module.register_forward_pre_hook(assert_aligned)
    for step in range(1, steps + 1):
        batch = random_batch(config, step, dtype)
        if step == poisoned:
            batch.real_crops[-1] = batch.noise[-1] = torch.nan  # on the last rank alone
        metrics = gan.step(Batch(*(tensor.chunk(ranks.size)[ranks.rank] for tensor in batch)), step)
        history.append(
            (gan.state() if poisoned or step == steps else None, [float(metrics[f"grad_norm/{net}"]) for net in "dg"])
        )
    return history


@cache
def alone(dtype, flags=(), **options):
    try:
        return take_steps(Ranks(torch.device("cpu")), flags, dtype, **options)
    finally:
        torch.set_default_dtype(torch.float32)


def assert_same(found, expected, tolerance):
    assert_all_near(found[-1][0], expected[-1][0], tolerance)
    for (_, norms), (_, wanted) in zip(found, expected, strict=True):
        assert norms == pytest.approx(wanted, rel=max(tolerance, 1e-6), nan_ok=True)


def precision(backend):
    """ZeRO keeps its master weights in fp32, whatever it is given."""
    return (torch.float32, 1e-5) if backend.startswith("zero") else (torch.float64, 1e-9)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_ranks_equal_one_process(backend, tmp_path):
    dtype, tolerance = precision(backend)
    assert_same(on_ranks(tmp_path, 2, take_steps, BACKENDS[backend], dtype)[0], alone(dtype), tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
def test_dfgan_on_two_ranks_equals_one_process(backend, tmp_path):
    (dtype, tolerance), flags = precision(backend), (*DFGAN, "--pixels.two_way=true")
    found = on_ranks(tmp_path, 2, take_steps, (*BACKENDS[backend], ACCUMULATING, *flags), dtype, 2)[0]
    assert_same(found, alone(dtype, flags, steps=2), 10 * tolerance)  # its biases' gradients sum over every pixel


def test_infonce_does_not_depend_on_the_ranks(tmp_path):
    flags = ("--train.semantic_loss=infonce",)
    found = on_ranks(tmp_path, 2, take_steps, (ACCUMULATING, *flags), torch.float64, 1)[0]
    assert_same(found, alone(torch.float64, flags, steps=1), 1e-9)


def test_hybrid_sharding_over_two_nodes_equals_one_process(tmp_path):
    found = on_ranks(tmp_path, 4, take_steps, BACKENDS["fsdp"], torch.float64, per_node=2)[0]
    assert_same(found, alone(torch.float64), 1e-9)


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])  # `ddp` has no hooks in a pass
def test_compiled_networks_work_under_the_backend(backend, tmp_path):
    shallow = ("--model.global_fusion=[]", "--towers.dino=null", "--towers.clip.layers=[1,2]")  # tracing is slow
    dtype, tolerance = precision(backend)
    found = on_ranks(tmp_path, 2, take_steps, (*BACKENDS[backend], *shallow, "--train.compile=true"), dtype, 2)[0]
    expected = alone(dtype, shallow, steps=2)
    if dtype == torch.float32:  # in which rounding can flip a leaky ReLU, and so move a small layer's gradient by 3%
        del found[-1][0]["generator_adam"], expected[-1][0]["generator_adam"]
    assert_same(found, expected, 100 * tolerance)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_ranks_that_accumulate_equal_one_process_and_both_skip_a_step_that_is_not_finite_on_one(backend, tmp_path):
    dtype, tolerance = precision(backend)
    first, second = on_ranks(tmp_path, 2, take_steps, (*BACKENDS[backend], ACCUMULATING), dtype, 3, 2)
    assert not torch.tensor([first[1][1], second[1][1]]).isfinite().any()
    assert_all_near(first[1][0], first[0][0], 0)
    assert_same(first, alone(dtype, poisoned=2), tolerance)


@pytest.mark.long
def test_a_run_passes_through_every_backend_and_world_size(shards, tmp_path):
    command = ("train", *SHORT, "--train.batch_size", 8, "--data", shards, "--train.micro_batch", 2, "--run")
    legs = [("ddp", 2), ("zero3", 4), ("fsdp", 2), ("zero1", 1), ("zero2", 2), ("ddp", 1)]
    for leg, (backend, size) in enumerate(legs, start=1):
        words = (*command, tmp_path / "relay", *BACKENDS[backend], "--train.steps", 2 * leg, "--checkpoint.every", 99)
        ranks = fork_launched(size, *words, port=free_ports(1)[0]) if size > 1 else [fork_tiger(*words)]
        assert exit_codes(ranks) == [0] * size
    assert exit_codes([fork_tiger(*command, tmp_path / "whole", "--train.steps", 12)]) == [0]
    for key in ("loss/d", "loss/g", "clip/real", "grad_norm/d", "grad_norm/g"):
        relay, whole = ([record[key] for record in logged(tmp_path / run)] for run in ("relay", "whole"))
        assert relay == pytest.approx(whole, rel=1e-3, abs=1e-5)
    relay, whole = (find_checkpoint(tmp_path / run).state() for run in ("relay", "whole"))
    for part in ("generator_adam", "heads_adam"):
        assert {float(value) for name, value in relay[part].items() if name.endswith(".step")} == {12}
    assert_all_near(*({"to_rgb": state["ema"]["to_rgb.weight"]} for state in (relay, whole)), 1e-4)


def with_json(tmp_path, wishes, *flags):
    path = put(tmp_path, {"ds.json": json.dumps(wishes)}) / "ds.json"
    return ("--parallel.backend=deepspeed", f"--parallel.deepspeed_config={path}", *flags)


def engine_facts(ranks, flags):
    config = load_config("tiny", [*flags, "--train.precision=bf16"])
    gan = Gan(config, load_frozen(config), ranks)
    gan.step(Batch(*(tensor[:8] for tensor in random_batch(config, 0))), 1)
    kinds = {tensor.dtype for part in gan.state().values() for tensor in part.values()}
    return [
        (e.zero_optimization_stage(), e.zero_reduce_bucket_size())
        for e in (gan.learners["generator"].engine, gan.learners["heads"].engine)
    ], kinds


def test_a_users_deepspeed_json_reaches_the_engines_and_the_state_stays_fp32(tmp_path):
    zero = {"stage": 3, "reduce_bucket_size": 5000, "offload_optimizer": {"device": "none"}}
    wishes = {
        "zero_optimization": zero,
        "train_batch_size": 16,
        "gradient_clipping": "auto",
        "fp16": {"enabled": False},
    }
    assert on_ranks(tmp_path, 2, engine_facts, with_json(tmp_path, wishes))[0] == (
        [(3, 5000), (2, 5000)],
        {torch.float32},
    )


@pytest.mark.parametrize(
    ("wishes", "message"),
    [
        ({"gradient_clipping": 1.0}, "gradient_clipping in .* cannot be honoured"),
        ({"bf16": {"enabled": True}}, "bf16 in .* Set train.precision"),
        ({"train_batch_size": 64}, r"train_batch_size in .*needs 16"),
        ({"optimizer": {"type": "AdamW"}}, "optimizer in"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "zero_optimization.offload_optimizer in"),
        ({"zero_optimization": {"stage": 1}}, "the same as parallel.zero_stage"),
    ],
)
def test_a_deepspeed_key_that_cannot_be_honoured_is_named(tmp_path, wishes, message):
    with pytest.raises(TigerError, match=message):
        engine_config(load_config("tiny", with_json(tmp_path, wishes, "--parallel.zero_stage=2")), 2)


def download(ranks, folder):
    with ranks.one_per_node_first():
        cache = folder / f"node{ranks.rank // ranks.local_size}"
        if missing := not cache.exists():
            time.sleep(0.5)
            cache.touch()
    return missing


def test_one_process_a_node_downloads(tmp_path):
    assert on_ranks(tmp_path, 4, download, tmp_path, per_node=2) == [True, False, True, False]
