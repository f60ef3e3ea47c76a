import pytest
import torch

from tests.checks import assert_all_near, assert_near
from tests.making import randomised
from tiger_gan.models.discriminator import AdapterA, AdapterB, Assessor, Discriminator, SubDiscriminator
from tiger_gan.pipeline.bench import plain

GRIDS = {"clip": 7, "dino": 14}


def build(projection):
    adapters = {"clip": AdapterA(3, 7, 6, 8, 3), "dino": AdapterB(3, 14, 6, 8, 3)}
    heads = {
        name: SubDiscriminator(adapter, Assessor(adapter.grid, 8, 5, 4, 4, projection), weight)
        for (name, adapter), weight in zip(adapters.items(), (1.0, 0.001), strict=True)
    }
    return randomised(Discriminator(heads)).double()


def inputs():
    torch.manual_seed(0)
    real, fake = ({n: [torch.randn(4, 6, g, g).double() * 9 for _ in range(3)] for n, g in GRIDS.items()} for _ in "ab")
    return real, fake, torch.randn(4, 5).double(), torch.randn(4, 5).double()


def gradients(discriminator, loss):
    names, parameters = zip(*discriminator.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


@pytest.mark.parametrize("projection", [False, True])
def test_loss_equals_the_plain_formula_with_gradients(projection):
    discriminator = build(projection)
    for head in discriminator.heads.values():  # steep enough for the penalty to count
        head.assessor.score.weight.data *= 5
    (fast, report), slow = discriminator(*inputs()), plain.discriminator_loss(discriminator, *inputs())
    assert min(report["clip/penalty"].mean(), report["dino/penalty"].mean()) > 1e-4
    assert_near(fast := fast.mean(), slow, 1e-12)
    assert_all_near(gradients(discriminator, fast), gradients(discriminator, slow), 1e-10)


def test_the_generator_sees_the_weighted_sum_of_the_heads():
    discriminator, (_, fake, sentence, _) = build(False), inputs()
    clip, dino = (plain.score(head, fake[name], sentence) for name, head in discriminator.heads.items())
    assert_near(discriminator.score(fake, sentence), clip + 0.001 * dino, 1e-12)


def test_both_adapters_give_the_assessor_a_7x7_map():
    discriminator, (real, *_) = build(False), inputs()
    for name, head in discriminator.heads.items():
        assert head.adapter(real[name]).shape == (4, 8, 7, 7)
        assert head.assessor.joint.kernel_size == head.assessor.score.kernel_size == (4, 4)
