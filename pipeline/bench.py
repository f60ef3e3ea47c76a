"""Times the training step on this machine."""

import platform
import time
from typing import Any

import torch

from .config import Config
from .data.loader import Batch
from .errors import TigerError
from .pretrained import load_frozen
from .tokens import tokenize
from .train.launcher import join_world, launched_rank
from .train.step import Gan

WARM_UP = 3
CAPTION = "a red and blue train leaves a small station on a sunny day while two people wait on the platform"


def bench(config: Config, steps: int) -> dict[str, Any]:
    """Whole steps on one device, text tower included, with the batch already there. Random towers cost as much as
    real ones, so nothing is downloaded."""
    towers = {
        key: t.model_copy(update={"name": f"{t.name.partition('.')[0]}.random"})
        for key, t in config.used_towers.items()
    }
    if launched_rank() is not None or (config.parallel.workers or 1) > 1:
        raise TigerError("`tiger bench` times one device. Run it with no launcher and no parallel.workers.")
    ranks, count, size = join_world(config), config.train.batch_size, config.model.size
    device, on_gpu = ranks.device, ranks.device.type == "cuda"
    gan = Gan(config, load_frozen(config.model_copy(update={"towers": towers})), ranks)
    pictures = torch.randint(256, (count, size, size, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    crops = torch.tensor([config.train.crop, 0.0, 0.0]).repeat(count, 1)
    batch = Batch(pictures, tokenize([CAPTION] * count), torch.randn(count, config.model.noise_dim), crops, crops).to(
        device
    )

    def seconds_for(numbers: range) -> float:
        began = time.perf_counter()
        losses = [gan.step(batch, number)["grad_norm/g"] for number in numbers]
        float(losses[-1])  # waits for the device
        return time.perf_counter() - began

    warm_up = seconds_for(range(1, WARM_UP + 1))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = seconds_for(range(WARM_UP + 1, WARM_UP + steps + 1)) / steps
    return {
        "pictures_per_second": round(count / seconds, 2),
        "seconds_per_step": round(seconds, 4),
        "peak_gpu_gigabytes": round(torch.cuda.max_memory_allocated() / 1e9, 2) if on_gpu else None,
        "warm_up_seconds": round(warm_up, 1),
        "steps": steps,
        "batch_size": count,
        "backend": config.parallel.backend,
        "micro_batches": gan.passes,
        "device": torch.cuda.get_device_name()
        if on_gpu
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
    }
