import pytest
import torch

from tests.checks import assert_all_near, assert_near
from tests.making import randomised
from tiger_gan.models.depthwise import Depthwise
from tiger_gan.models.generator import Generator
from tiger_gan.pipeline.bench import plain


def gradients(generator, images):
    names, parameters = zip(*generator.named_parameters(), strict=True)
    weights = torch.rand(images.shape, generator=torch.Generator().manual_seed(1)).to(images)
    return dict(zip(names, torch.autograd.grad((images * weights).sum(), parameters), strict=True))


def inputs(dtype=torch.float32):
    return torch.randn(3, 16, generator=torch.Generator().manual_seed(0)).to(dtype).split([10, 6], dim=1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_rewrites_equal_the_plain_formula_with_gradients(layout):
    generator = randomised(Generator(64, 3, 10, 6)).double().to(memory_format=layout)
    fast, slow = generator(*inputs(torch.float64)), plain.generate(generator, *inputs(torch.float64))
    assert_near(fast, slow, 1e-12)
    assert_all_near(gradients(generator, fast), gradients(generator, slow), 1e-11)


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-5), (True, 0.02)])
def test_weights_arranged_for_inference_give_the_plain_formulas_images(bf16, tolerance):
    generator = randomised(Generator(32, 32, 10, 6, bf16)).for_inference()
    assert_near(generator(*inputs()), plain.generate(generator, *inputs()), tolerance)


def test_bf16_with_channels_last_keeps_every_gradient():
    """On a CPU, torch's own dilated depthwise convolution gives garbage here."""
    generator = randomised(Generator(64, 16, 10, 6, bf16=True)).to(memory_format=torch.channels_last)
    fast, slow = generator(*inputs()), plain.generate(generator, *inputs())
    assert not torch.equal(fast, slow)
    assert_near(fast, slow, 0.02)
    assert_all_near(gradients(generator, fast), gradients(generator, slow), 0.3)


@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_images_have_the_configured_size(size):
    assert Generator(size, 2, 10, 6)(*inputs()).shape == (3, 3, size, size)


def test_widths_are_the_designed_ones():
    with torch.device("meta"):
        generator = Generator(256, 64, 100, 512)
    assert [block.fusion.mix.out_channels for block in generator.blocks] == [512, 512, 512, 256, 128, 64]
    assert generator.stem.out_features == 4 * 4 * 512


def test_affines_and_global_fusion_start_as_the_identity():
    block, x = Generator(64, 2, 10, 6).blocks[0], torch.randn(3, 16, 8, 8)
    deep, activated = block.deep[1], torch.nn.functional.leaky_relu(torch.nn.functional.leaky_relu(x, 0.2), 0.2)
    assert torch.equal(deep(x, torch.randn(3, 16)), torch.nn.functional.conv2d(activated, deep.conv.weight, padding=1))
    assert torch.equal(block.fusion(x), x)


def test_the_dilated_convolution_stays_out_of_bf16_on_a_cpu():
    """The fault above shows only on some processors. This shows on all whether it is being avoided."""
    layer, x = Depthwise(8, dilated=True), torch.randn(2, 8, 32, 32).bfloat16().to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        found = torch.autograd.grad(layer(x).sum(), layer.weight)[0]
    expected = plain.conv(layer, x.float(), padding=6, dilation=3, groups=8)
    assert_near(found, torch.autograd.grad(expected.sum(), layer.weight)[0], 1e-5)
