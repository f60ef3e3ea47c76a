"""Chooses among CUDA graphs, torch.compile and the Triton kernels: the fastest mix that is right on this machine."""

import gc
import hashlib
import json
import logging
import os
import shutil
import socket
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib.metadata import distributions
from typing import Any

import torch
from torch import Tensor, nn

from .. import storage
from ..distributed.ranks import Ranks
from ..runs.version import code_version

log = logging.getLogger(__name__)
NAMES = {"graphs": "CUDA graphs", "compile": "torch.compile", "triton": "Triton kernels"}  # as they are given up
STACK = ("torch", "triton", "deepspeed", "timm", "open_clip_torch")


@dataclass(frozen=True)
class FastPath:
    graphs: bool = False
    compile: bool = False
    triton: bool = False

    def __bool__(self) -> bool:
        return self.graphs or self.compile or self.triton

    def __str__(self) -> str:
        return " + ".join(name for key, name in NAMES.items() if getattr(self, key)) or "plain torch operations"

    def slower(self) -> "FastPath":
        return replace(self, **{next(key for key in NAMES if getattr(self, key)): False})


class Mismatch(Exception):
    """A fast path's result is not that of plain torch operations."""


def verified(
    wanted: FastPath, checks: Sequence[Callable[[FastPath], None]], subject: object, ranks: Ranks
) -> tuple[FastPath, str | None]:
    """The fastest path up to `wanted` that passes the `checks` on every rank, and why, if it is not `wanted`.

    Verdicts are remembered for this hardware, these libraries and the `subject`, which is what the checks depend on.
    """
    path, first_fault = wanted, None
    while path and (fault := _verdict(path, checks, subject, ranks)):
        path, first_fault = path.slower(), first_fault or fault
    return path, first_fault and f"Falling back from {wanted} to {path}, which is slower. The cause: {first_fault}"


def _verdict(path: FastPath, checks: Sequence[Callable[[FastPath], None]], subject: object, ranks: Ranks) -> str:
    """Returns what is wrong with the path, or an empty string."""
    facts = json.dumps([asdict(path), subject, _machine(ranks.device)])
    file = f"{storage.user_cache()}/verdicts/{hashlib.sha256(facts.encode()).hexdigest()[:32]}.txt"
    known = ranks.gather(storage.read_text(file) if storage.is_file(file) else None)
    if any(known) or None not in known:
        return next((f"{fault} (remembered in {os.path.dirname(file)})" for fault in known if fault), "")
    if not ranks.rank:
        log.info("Checking %s against plain torch operations. This is done once.", path)
    for check in checks:
        fault = ""
        try:
            check(path)
        except torch.OutOfMemoryError:  # a slower path would need more
            raise
        except Exception as error:  # compilers raise many kinds
            fault = f"on {socket.gethostname()}, {type(error).__name__}: {' '.join(str(error).split())[:400]}"
            if isinstance(error, Mismatch | torch.AcceleratorError):  # others, such as a full disk, may be transient
                _remember(file, fault)
        gc.collect()
        if ranks.device.type == "cuda":  # after a bad access this raises, and the restarted job finds the verdict
            torch.cuda.synchronize(ranks.device)
            torch.cuda.empty_cache()
        if faults := list(filter(None, ranks.gather(fault))):
            return faults[0]
    _remember(file, "")
    return ""


def _remember(file: str, fault: str) -> None:
    with suppress(OSError):  # then the next job checks again
        storage.write(file, fault.encode())


def _machine(device: torch.device) -> list[Any]:
    versions = [found.version for name in STACK for found in distributions(name=name)]
    compilers = [shutil.which(os.environ.get(name, usual)) for name, usual in (("CC", "gcc"), ("CXX", "g++"))]
    facts = [code_version()["sha256"], versions, compilers, os.path.exists(f"{sysconfig.get_path('include')}/Python.h")]
    if device.type != "cuda":
        return [*facts, torch.backends.cpu.get_cpu_capability()]
    with suppress(OSError), open("/proc/driver/nvidia/version") as driver:
        facts.append(driver.readline())
    return [*facts, torch.cuda.get_device_name(device), torch.version.cuda, torch.backends.cudnn.version()]


def compiled(function: Callable[..., Any], rank: int = 0) -> Callable[..., Any]:
    """Compiles a function, and keeps the result in the user's cache.

    torch's own cache is in /tmp, which a requeued job does not see again. Each rank has its own folder, for NFS's sake.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        with suppress(OSError):
            os.makedirs(folder := f"{storage.user_cache()}/compiled/{rank}", exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    return torch.compile(function, dynamic=False, fullgraph=True)


def randomised(module: nn.Module, seed: int = 0) -> Any:
    """Randomises every parameter. Gains and last layers start at zero, and would hide branches from a comparison."""
    rng = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
        centre = 0.7 if "gain" in name or name.endswith("scale.2.bias") else 0
        parameter.data.copy_(centre + 0.7 * spread * torch.randn(parameter.shape, generator=rng))
    return module


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The error's norm over the expected tensor's. It is huge where either is not finite."""
    found, expected = found.detach().double(), expected.detach().double()
    return float(((found - expected).norm() / expected.norm().clamp(min=1e-300)).nan_to_num(1e9))


def check_errors(errors: dict[str, tuple[float, float]]) -> None:
    """Raises `Mismatch` unless each named error is within its limit."""
    name, (error, limit) = max(errors.items(), key=lambda item: item[1][0] / item[1][1])
    log.debug("Nearest to its limit of %.2g is %s, at %.2g.", limit, name, error)
    if error > limit:
        raise Mismatch(f"{name} is off by a relative {error:.2g}, where rounding explains {limit:.2g}")
