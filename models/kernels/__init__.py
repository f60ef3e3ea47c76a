"""Triton kernels on channels-last maps, for what neither cuDNN nor torch.compile does near the speed of memory.

All sum in fp32, and through partial sums rather than atomics, so that their results are repeatable.
"""

from importlib.util import find_spec

import torch

HAS_TRITON = find_spec("triton") is not None  # torch brings it on Linux only
if HAS_TRITON:
    from . import depthwise, modulation  # noqa: F401


def available(device: torch.device) -> bool:
    return device.type == "cuda" and HAS_TRITON
