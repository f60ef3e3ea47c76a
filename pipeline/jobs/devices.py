"""Refuses a CPU for a job that is sized for GPUs, and says why torch has no GPU."""

import os
import socket
import subprocess
from contextlib import suppress

from ..config.schema import Config
from ..errors import TigerError
from ..runs.run import Run

# Images x the generator's (size x width) squared. It is 3,700 images of `cc12m`, or two hours on two cores.
MAX_CPU_WORK = 10**12
MIN_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


def steps_left(config: Config, run: Run) -> int:
    return config.train.steps - (run.latest_step() or 0)


def needs_gpu(config: Config, run: Run) -> bool:
    square = config.model.width**2  # of the generator that costs about as much
    if config.vq:
        square = config.vq.blocks * config.vq.width**2 // 500
    elif config.vqvae:
        square = 3 * config.vqvae.widths[0] ** 2
    work = steps_left(config, run) * config.train.batch_size * config.model.size**2 * square
    return config.train.device != "cpu" and work > MAX_CPU_WORK


def check_gpu(config: Config, run: Run) -> None:
    """Refuses this node if the job needs a GPU and torch can use none."""
    import torch

    if needs_gpu(config, run) and not torch.cuda.is_available():
        raise cpu_refusal(config, run, f"{socket.gethostname()} has none to use. {why_no_gpu()}")


def cpu_refusal(config: Config, run: Run, cause: str) -> TigerError:
    return TigerError(
        f"This job is sized for GPUs ({steps_left(config, run):,} steps of {config.train.batch_size} images at "
        f"{config.model.size} px), and {cause} To train on the CPU even so, give --train.device cpu."
    )


def why_no_gpu() -> str:
    """The likeliest cause, with its remedy."""
    import torch

    if not (cuda := torch.version.cuda):
        return f"torch {torch.__version__} is a CPU build. Install a CUDA build."
    driver, least = driver_version(), MIN_DRIVER.get(cuda.partition(".")[0], 0)
    if driver and int(driver.partition(".")[0]) < least:
        return (
            f"The NVIDIA driver is {driver}, and this torch's CUDA {cuda} needs {least} or newer. "
            "Upgrade the driver, or install a torch that was built for an older CUDA."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or (visible and driver):  # launchers set it even where there is no driver
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which shows torch no GPU. Correct or unset it."
    return (
        f"No GPU is visible. Check that `nvidia-smi` lists one, with driver {least} or newer for CUDA {cuda}, "
        "and that the container or the allocation asks for it."
    )


def driver_version() -> str | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.partition("\n")[0]
    return None
