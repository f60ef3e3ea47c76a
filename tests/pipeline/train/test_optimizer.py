import pytest
import torch

from tests.checks import assert_near
from tests.forking import on_ranks
from tests.making import SMALLER, random_batch, random_state
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.train.gan import Gan
from tiger_gan.pipeline.train.schedule import rate_factor
from tiger_gan.pipeline.train.step_check import StepCheck

TUNED = ["--train.beta1=0.5", "--train.beta2=0.99", "--train.max_grad_norm_g=1e-3", "--train.max_grad_norm_d=1e9"]
TUNED += ["--train.warmup_steps=4", "--train.lr_g=0.01"]
BACKENDS = [[], ["--parallel.backend=fsdp"]]
BACKENDS += [["--parallel.backend=deepspeed", f"--parallel.zero_stage={stage}"] for stage in (1, 2, 3)]


@pytest.mark.parametrize(("decay", "quarter"), [("linear", 0.775), ("cosine", 0.8682)])
def test_the_rate_warms_up_and_decays_whatever_the_runs_length(decay, quarter):
    flags = ["--train.warmup_steps=10", "--train.decay_start=100", "--train.decay_steps=40", "--train.decay_to=0.1"]
    train = load_config("tiny", [*flags, f"--train.decay={decay}"]).train
    found = [rate_factor(train, step) for step in (1, 10, 100, 110, 140, 999)]
    assert found == pytest.approx([0.1, 1, 1, quarter, 0.1, 0.1], abs=1e-4)


def one_step_on_each_backend(ranks):
    results, frozen = [], load_frozen(config := load_config("tiny", SMALLER))
    before, batch = random_state(config, frozen), random_batch(config, 0)
    batch = type(batch)(*(tensor.chunk(ranks.size)[ranks.rank] for tensor in batch))
    for flags in BACKENDS:
        gan = Gan(load_config("tiny", [*SMALLER, *TUNED, *flags]), frozen, ranks, before)
        results.append(({key: float(value) for key, value in gan.step(batch, 1).items()}, gan.state()))
    return before, results


def test_every_backend_takes_the_betas_the_clipping_and_the_schedule(tmp_path):
    before, results = on_ranks(tmp_path, 2, one_step_on_each_backend)[0]
    for metrics, after in results:
        assert metrics["grad_norm/g"] > 0.01
        for part, norm in (("generator", 1e-3), ("heads", metrics["grad_norm/d"])):
            first, second = (
                torch.cat([value.flatten() for name, value in after[f"{part}_adam"].items() if name.endswith(moment)])
                for moment in ("exp_avg", "exp_avg_sq")
            )
            assert float(first.double().norm()) == pytest.approx(0.5 * norm, rel=1e-3)
            assert_near(second, 0.01 * (first / 0.5) ** 2, 1e-3)
        moved = after["generator"]["to_rgb.bias"] - before["generator"]["to_rgb.bias"]
        assert float(moved.abs().max()) == pytest.approx(0.01 / 4, rel=0.02)  # Adam's first step is its rate


def test_the_step_check_sees_the_plain_gradient():
    found = []
    for flags in ([], TUNED):
        check = StepCheck(
            config := load_config("tiny", [*SMALLER, *flags]), load_frozen(config), Ranks(torch.device("cpu"))
        )
        found.append(check._plain(random_state(config, check.frozen), "fp32"))
    torch.testing.assert_close(*found, rtol=0, atol=0)
