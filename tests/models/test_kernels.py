"""In Triton's interpreter, or on the GPU under `make test-gpu`."""

import os
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_near
from tests.making import randomised, run_process
from tiger_gan.models import kernels
from tiger_gan.models.generator import SLOPE, Generator, modulate
from tiger_gan.pipeline.bench import plain
from tiger_gan.pipeline.networks import kernel_check

tiles = pytest.importorskip("tiger_gan.models.kernels.tiles", reason="Triton is not installed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Maps smaller than the reach, not square, with part-filled tiles of channels, and with several partial sums.
SHAPES = [(2, 8, 8, 8), (3, 5, 4, 17), (1, 70, 9, 7), (2, 64, 14, 13), (1, 1, 13, 13)]


@pytest.fixture(autouse=True)
def as_on_large_maps_on_a_gpu(monkeypatch):
    monkeypatch.setattr(tiles, "PROGRAMS", 3)  # so that each takes several tiles


def operands(shape, *others, dtype=torch.float32, layout=torch.channels_last):
    torch.manual_seed(0)
    x, upstream = (torch.randn(shape).to(DEVICE, dtype, memory_format=layout) for _ in range(2))
    return [tensor.requires_grad_() for tensor in (x, *(torch.randn(s, device=DEVICE) for s in others))], upstream


def assert_equal_with_gradients(function, formula, inputs, upstream, tolerance):
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found, expected = function(*inputs), formula(*wide)
    assert found.dtype == upstream.dtype
    assert_near(found, expected, tolerance)
    pairs = zip(
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, wide, upstream.double()),
        strict=True,
    )
    for gradient, wanted in pairs:
        assert_near(gradient, wanted, tolerance)


def assert_equals_conv2d(shape, size=5, dilation=3, tolerance=1e-6, wrap=lambda function: function, **options):
    assert_equal_with_gradients(
        wrap(partial(kernels.depthwise.convolve, dilation=dilation)),
        partial(F.conv2d, padding="same", dilation=dilation, groups=shape[1]),
        *operands(shape, (shape[1], 1, size, size), shape[1], **options),
        tolerance,
    )


@pytest.mark.parametrize(("size", "dilation"), [(3, 1), (5, 3)])
@pytest.mark.parametrize("shape", SHAPES)
def test_depthwise_equals_conv2d_with_gradients(shape, size, dilation):
    assert_equals_conv2d(shape, size, dilation)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", SHAPES)
def test_modulation_equals_the_formula_with_gradients(shape, layout):
    assert_equal_with_gradients(
        partial(modulate, triton=True), plain.modulate, *operands(shape, (4, *shape[:2]), layout=layout), 1e-6
    )


def test_depthwise_takes_the_default_layout_too():
    assert_equals_conv2d((2, 6, 9, 8), layout=torch.contiguous_format)


def test_bf16_loses_only_its_rounding():
    errors = kernel_check.kernel_errors((2, 16, 12, 12), torch.bfloat16, torch.device(DEVICE))
    assert errors.keys() == {"modulation", "local", "dilated"}
    assert 0 < errors["modulation"] < 1e-2
    assert_equals_conv2d((2, 16, 12, 12), tolerance=5e-3, dtype=torch.bfloat16)


def test_depthwise_compiles_into_one_graph():
    def compiled(function):
        return torch.compile(lambda x, w, b: function(x * 2, w, b * 2) / 2, fullgraph=True)

    assert_equals_conv2d((2, 8, 9, 8), wrap=compiled)


def test_a_whole_traced_generator_on_them_equals_the_plain_formula(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    generator = randomised(Generator(16, 3, 10, 6)).use_triton(True).to(DEVICE)
    (_, noise, sentence), upstream = operands((2, 3, 16, 16), (2, 10), (2, 6))
    found = torch.compile(generator, backend="aot_eager", fullgraph=True)(noise, sentence)
    expected = plain.generate(generator, noise, sentence)
    assert_near(found, expected, 1e-5)
    gradients = (torch.autograd.grad(side, list(generator.parameters()), upstream) for side in (found, expected))
    for gradient, wanted in zip(*gradients, strict=True):
        assert_near(gradient, wanted, 1e-4)


def test_they_are_well_formed_operators():
    (x, weight, bias, values), upstream = operands((1, 4, 7, 8), (4, 1, 5, 5), 4, (4, 1, 4))
    for operator, arguments in (
        (kernels.depthwise.convolve, (x, weight, bias, 3)),
        (kernels.modulation.modulate, (x, values, SLOPE)),
        (kernels.modulation.gradients, (x.detach(), values.detach(), upstream, SLOPE)),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


FOR_HOPPER = """
from types import SimpleNamespace
import torch, triton
from triton.backends.compiler import GPUTarget
from tiger_gan.models import kernels

target = GPUTarget("cuda", 90, 32)
driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
triton.runtime.driver.set_active(driver)
launch = triton.JITFunction.run

def build(kernel, *arguments, warmup, **options):
    built = launch(kernel, *arguments, warmup=True, **options)
    print(len(built.asm["cubin"]) > 0 and any(f"ld.global.v{n}.b32" in built.asm["ptx"] for n in (2, 4)))

triton.JITFunction.run = build
for shape in [(16, 64, 256, 256), (64, 512, 8, 8), (16, 32, 256, 256)]:
    x = torch.empty(shape, dtype=torch.bfloat16, memory_format=torch.channels_last)
    kernels.modulation.modulate(x, x.new_empty(4, *shape[:2]), 0.2)
    kernels.modulation.gradients(x, x.new_empty(4, *shape[:2]), x, 0.2)
    for size, dilation in [(3, 1), (5, 3)]:
        kernels.depthwise.convolve(x, torch.empty(shape[1], 1, size, size), torch.empty(shape[1]), dilation)
        kernels.depthwise.weight_gradient(x, x, size, dilation)
"""


def test_builds_for_an_h100_with_wide_loads(tmp_path):
    """The interpreter accepts code that the compiler does not. Compiling needs no GPU."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert run_process(sys.executable, "-c", FOR_HOPPER, env=environment).stdout.split() == ["True"] * 18
