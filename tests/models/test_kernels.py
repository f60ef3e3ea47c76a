"""In Triton's interpreter, or on the GPU under `make test-gpu`."""

import os
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.checks import assert_near
from tests.making import run_process

kernels = pytest.importorskip("tiger_gan.models.kernels", reason="Triton is not installed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def operands(shape, dtype=torch.float32, layout=torch.channels_last):
    torch.manual_seed(0)
    x, upstream = (torch.randn(shape).to(DEVICE, dtype, memory_format=layout) for _ in range(2))
    weight, bias = torch.randn(shape[1], 1, 5, 5, device=DEVICE), torch.randn(shape[1], device=DEVICE)
    return [tensor.requires_grad_() for tensor in (x, weight, bias)], upstream


def assert_equals_conv2d(function, inputs, upstream, tolerance):
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found, expected = function(*inputs), F.conv2d(*wide, padding=6, dilation=3, groups=len(inputs[2]))
    assert found.dtype == upstream.dtype
    assert_near(found, expected, tolerance)
    pairs = zip(
        torch.autograd.grad(found, inputs, upstream),
        torch.autograd.grad(expected, wide, upstream.double()),
        strict=True,
    )
    for gradient, wanted in pairs:
        assert_near(gradient, wanted, tolerance)


# Maps smaller than the reach, not square, with part-filled tiles of channels, and with several partial sums.
@pytest.mark.parametrize("shape", [(2, 8, 8, 8), (3, 5, 4, 17), (1, 70, 9, 7), (2, 64, 26, 17), (1, 1, 13, 13)])
def test_equals_conv2d_with_gradients(shape):
    assert_equals_conv2d(kernels.dilated_depthwise, *operands(shape), 1e-6)


def test_takes_the_default_layout_too():
    assert_equals_conv2d(kernels.dilated_depthwise, *operands((2, 6, 9, 8), layout=torch.contiguous_format), 1e-6)


def test_bf16_loses_only_its_rounding():
    assert_equals_conv2d(kernels.dilated_depthwise, *operands((2, 16, 12, 12), torch.bfloat16), 5e-3)


def test_compiles_into_one_graph():
    compiled = torch.compile(lambda x, w, b: kernels.dilated_depthwise(x * 2, w, b * 2) / 2, fullgraph=True)
    assert_equals_conv2d(compiled, *operands((2, 8, 9, 8)), 1e-6)


def test_is_a_well_formed_operator():
    results = torch.library.opcheck(kernels.dilated_depthwise, tuple(operands((1, 4, 7, 8))[0]))
    assert set(results.values()) == {"SUCCESS"}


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
    print(len(built.asm["cubin"]) > 0 and "ld.global.v4" in built.asm["ptx"])

triton.JITFunction.run = build
for shape in [(16, 64, 256, 256), (64, 512, 8, 8), (16, 32, 256, 256)]:
    x = torch.empty(shape, dtype=torch.bfloat16, memory_format=torch.channels_last)
    kernels.dilated_depthwise(x, torch.empty(shape[1], 1, 5, 5), torch.empty(shape[1]))
    kernels._weight_gradient(x, x)
"""


def test_builds_for_an_h100_with_wide_loads(tmp_path):
    """The interpreter accepts code that the compiler does not. Compiling needs no GPU."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    assert run_process(sys.executable, "-c", FOR_HOPPER, env=environment).stdout.split() == ["True"] * 6
