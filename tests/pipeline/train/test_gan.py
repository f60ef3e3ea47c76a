import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.checks import assert_all_near, assert_near
from tests.making import random_batch, random_state
from tiger_gan import Tiger
from tiger_gan.pipeline.bench import plain
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.train.gan import Gan

CPU = torch.device("cpu")
FLAGS = ["--train.crop=0.8", "--train.batch_size=8", "--train.group_size=4", "--train.ema_ramp=1"]
FLAGS += ["--train.ema_half_life=20", "--heads.projection=true"]


@pytest.fixture
def fp64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def make(*flags, device=CPU):
    config = load_config("tiny", [*FLAGS, *flags])
    frozen = load_frozen(config)
    return config, frozen, Gan(config, frozen, Ranks(device), random_state(config, frozen))


def named(module):
    return dict(module.named_parameters())


@pytest.mark.parametrize("passes", [1, 2])
def test_steps_equal_the_plain_algorithm(fp64, passes):
    config, frozen, gan = make(f"--train.micro_batch={8 // passes}")
    generator, discriminator = (
        copy.deepcopy(gan.learners["generator"].module),
        copy.deepcopy(gan.learners["heads"].module),
    )
    adams = [
        torch.optim.Adam(n.parameters(), rate, (0.0, 0.9)) for n, rate in ((generator, 1e-4), (discriminator, 4e-4))
    ]
    start, average = gan.state(), {name: p.detach().clone() for name, p in named(generator).items()}
    for step, half_life in enumerate([8, 16, 20], start=1):
        batch = random_batch(config, step, torch.float64)
        metrics = gan.step(batch, step)
        loss_d, loss_g = plain.step(generator, discriminator, *adams, frozen, batch, config.train)
        assert_near(metrics["loss/d"], loss_d, 1e-9)
        assert_near(metrics["loss/g"], loss_g, 1e-9)
        keep = 0.5 ** (8 / half_life)
        average = {name: keep * average[name] + (1 - keep) * p.detach() for name, p in named(generator).items()}
    state = gan.state()
    for part, expected in {"generator": named(generator), "heads": named(discriminator), "ema": average}.items():
        moved = [
            {k: side[k] - start[part][k] for k in side if "score.bias" not in k} for side in (state[part], expected)
        ]
        assert_all_near(*moved, 1e-6)


def first_gradients(*flags, device=CPU):
    """With beta1 = 0, Adam's first moment is the last gradient."""
    config, _, gan = make("--train.lr_d=1e-9", *flags, device=device)
    gan.step(random_batch(config, 1).to(device), 1)
    state = gan.state()
    moments = {**state["generator_adam"], **state["heads_adam"]}
    return {name: value for name, value in moments.items() if name.endswith("exp_avg") and "score.bias" not in name}


def test_compiled_bf16_follows_fp32(quick_compile):
    shallow = "--model.deep_fusions=1", "--towers.dino.layers=[1]"  # tracing is slow
    fast, exact = first_gradients(*shallow, "--train.precision=bf16", "--train.compile=true"), first_gradients(*shallow)
    assert all(value.dtype == torch.float32 for value in fast.values())
    assert_all_near(*({k: v for k, v in side.items() if v.numel() > 8} for side in (fast, exact)), 0.35)


def test_a_step_never_reads_a_value_back_from_the_device():
    """That would stall a GPU, and a CUDA graph could not hold it. An image's pass is held to the same."""
    config, frozen, gan = make("--train.micro_batch=4")
    gan.step(batch := random_batch(config, 1), 1)
    tiger, seen = Tiger.from_weights(config, gan.state()["ema"], frozen.text, CPU), set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            seen.add(operation)
            return operation(*arguments, **options or {})

    with Watching():
        gan.step(batch, 2)
        tiger.sampler(batch.tokens, batch.noise)
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing has that tag for masks, and ours is by numbers. Only a CPU packs its captions, with `nonzero`.
    allowed = {torch.ops.aten.index.Tensor, torch.ops.aten.nonzero.default}
    assert {operation for operation in seen if waiting & set(operation.tags)} == allowed
