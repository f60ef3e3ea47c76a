"""The arithmetic that scores are computed in."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..config.evaluation import Eval
from ..distributed.ranks import has_fast_bf16

HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def precision_on(device: torch.device, settings: Eval) -> str:
    """fp16 keeps three more bits than bf16, and is as fast. A CPU takes bf16 if asked, and if it gains from it."""
    if device.type == "cpu":
        return "bf16" if settings.precision == "bf16" and has_fast_bf16(device) else "fp32"
    return "fp16" if settings.precision == "auto" else settings.precision


def computing_in(precision: str, device: torch.device) -> AbstractContextManager[Any]:
    return true_fp32() if precision == "fp32" else torch.autocast(device.type, HALVES[precision])


@contextmanager
def true_fp32() -> Iterator[None]:
    """Keeps a GPU from rounding the inputs of fp32 convolutions and matrix products to TF32."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"  # which is torch's default too
    try:
        with _ExactConvolutions():
            yield
    finally:
        matmul.fp32_precision = before


class _ExactConvolutions(TorchDispatchMode):
    """Turns TF32 off call by call. cuDNN's flag is shared with every other thread, and a traced network ignores it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten, cudnn = torch.ops.aten, torch.backends.cudnn
        if func in (aten.convolution.default, aten._convolution.default):
            flags = {"benchmark": cudnn.benchmark, "deterministic": cudnn.deterministic, "cudnn_enabled": cudnn.enabled}
            return aten._convolution.default(*args[:9], **flags, allow_tf32=False)
        return func(*args, **(kwargs or {}))
