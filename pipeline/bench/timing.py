"""Times each stage on this machine, on made-up pictures and random towers: they cost as much as real ones."""

import copy
import io
import platform
import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..config import Config
from ..data.loader import Batch, batches
from ..data.options import Options
from ..data.plan import plan
from ..data.sharding import shard
from ..data.shards import Shards
from ..drawing import Tiger
from ..evaluate.extractors import load_extractor
from ..evaluate.inception import random_inception
from ..evaluate.selection import load_metrics
from ..grid import PER_PROMPT
from ..job import GRID_PROMPTS
from ..pretrained import Frozen, load_frozen
from ..recipes import with_flags
from ..train.launcher import join_world
from ..train.networks import build_discriminator, build_generator
from ..train.ranks import best_device
from ..train.step import Gan
from . import plain

WARM_UP = {"cpu": 1, "cuda": 5}
SECONDS = 2.0  # for which a quick thing is repeated
TURNS, COSTS = 3, 25
PHOTOGRAPHS = 1000
CAPTION = "a red and blue train leaves a small station on a sunny day while two people wait on the platform"


def with_random_networks(config: Config) -> Config:
    names = {f"towers.{key}": tower.name for key, tower in config.towers.items() if tower}
    names |= {f"eval.{role}": getattr(config.eval, role).name for role in ("dino", "clip", "retrieval")}
    flags = [f"--{key}.name={name.partition('.')[0]}.random" for key, name in names.items()]
    return with_flags(config, [*flags, "--train.start_from=null"])


def write_photographs(folder: Path, count: int) -> None:
    """640 x 480, with enough detail to be as large as photographs are."""
    folder.mkdir()
    chance, files = np.random.default_rng(0), []
    for _ in range(20):
        layers = [
            Image.fromarray(chance.integers(0, 256, (n * 3, n * 4, 3), np.uint8)).resize((640, 480)) for n in (4, 40)
        ]
        Image.blend(layers[0], layers[1], 0.25).save(file := io.BytesIO(), "JPEG", quality=95)
        files.append(file.getvalue())
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(files[number % len(files)])
        (folder / f"{number}.txt").write_text(CAPTION)


class Stages:
    def __init__(self, config: Config, folder: Path) -> None:
        self.config, self.folder, self.device = with_random_networks(config), folder, best_device()
        self.on_gpu = self.device.type == "cuda"

    def seconds(self, work: Callable[[], object], times: int | None = None, warm_up: int | None = None) -> float:
        """For one call, once it is warm."""

        def total(times: int) -> float:
            began = time.perf_counter()
            for _ in range(times):
                work()
            if self.on_gpu:
                torch.cuda.synchronize()
            return time.perf_counter() - began

        total(WARM_UP[self.device.type] if warm_up is None else warm_up)
        if not times and (once := total(1)) > SECONDS / 2:
            return once
        times = times or int(SECONDS / once)
        return total(times) / times

    def times_as_fast(self, ours: Callable[[], object], slow: Callable[[], object], times: int | None = None) -> float:
        """The median of some turns each, since a machine's speed drifts."""
        self.seconds(slow, 1, 0)
        return median(self.seconds(slow, times, 0) / self.seconds(ours, times, 0) for _ in range(TURNS))

    def largest_costs(self, work: Callable[[], object]) -> dict[str, float]:
        """Milliseconds in one call: of a GPU's kernels, or a CPU's operators."""
        with torch.profiler.profile() as profile:
            self.seconds(work, 1, 0)
        costs = Counter[str]()
        for event in profile.key_averages():
            if event.device_type.name == self.device.type.upper():
                own = event.self_device_time_total if self.on_gpu else event.self_cpu_time_total
                costs[event.key[:100]] += own / 1000
        return {"all": costs.total(), **dict(costs.most_common(COSTS))}

    @cached_property
    def frozen(self) -> Frozen:
        return load_frozen(self.config)

    @cached_property
    def batch(self) -> Batch:
        size, train = self.config.model.size, self.config.train
        pictures = torch.randint(256, (train.batch_size, size, size, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
        crops = torch.tensor([train.crop, 0.0, 0.0]).repeat(train.batch_size, 1)
        noise = torch.randn(train.batch_size, self.config.model.noise_dim)
        return Batch(pictures, self.frozen.text.tokenize([CAPTION] * train.batch_size), noise, crops, crops).to(
            self.device
        )

    def training(self, steps: int | None, with_plain: bool, with_profile: bool) -> dict[str, Any]:
        """Whole steps on one device, text tower included, with the batch already there."""
        config, numbers = self.config, count(1)
        # In bf16 it converts its towers, and the other stages and the plain formula take them in fp32.
        gan = Gan(config, copy.deepcopy(self.frozen), join_world(config))

        def step() -> None:
            gan.step(self.batch, next(numbers))

        warm_up = self.seconds(step, WARM_UP[self.device.type], 0)
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = self.seconds(step, steps, 0)
        report: dict[str, Any] = {
            "pictures_per_second": config.train.batch_size / seconds,
            "seconds_per_step": seconds,
            "peak_gpu_gigabytes": torch.cuda.max_memory_allocated() / 1e9 if self.on_gpu else None,
            "warm_up_seconds": warm_up * WARM_UP[self.device.type],
            "steps": steps or next(numbers) - 1 - WARM_UP[self.device.type],
            "batch_size": config.train.batch_size,
            "backend": config.parallel.backend,
            "micro_batches": gan.passes,
            "gradient_bytes": 4 * sum(p.numel() for net in (gan.g, gan.d) for p in net.pieces().values()),
            "seconds_waiting_for_a_checkpoint": self.seconds(lambda: self._snapshot(gan), 1, 0),
        }
        redraw = partial(gan.draw, self.batch, gan.text(self.batch.tokens).float(), last=True, to_learn=False)
        report["seconds_to_draw_again"] = self.seconds(redraw) if gan.passes == 1 else 0.0  # or the step has it
        if with_profile:
            report["milliseconds"] = self.largest_costs(step)
        if with_plain:
            networks = build_generator(config, self.frozen.text.dim), build_discriminator(config, self.frozen)
            for network in (*networks, self.frozen.text, self.frozen.towers):
                network.to(self.device)
            adam_g, adam_d = (torch.optim.Adam(network.parameters(), 1e-4, (0.0, 0.9)) for network in networks)
            slow = partial(plain.step, *networks, adam_g, adam_d, self.frozen, self.batch, config.train)
            report["times_the_plain_formula"] = self.times_as_fast(step, slow, steps)
        return report

    def _snapshot(self, gan: Gan) -> None:
        """What training waits for. The rest of a checkpoint is written meanwhile."""
        tiger = Tiger.from_weights(self.config, gan.state()["ema"], gan.text, self.device)
        list(tiger.pixels([CAPTION] * GRID_PROMPTS, 0, PER_PROMPT))

    def drawing(self, with_plain: bool, compile: bool = False) -> dict[str, Any]:
        """From the prompt to the bytes on the host."""
        generator, text = build_generator(self.config, self.frozen.text.dim), self.frozen.text
        tiger = Tiger.from_weights(self.config, generator.state_dict(), text, self.device, compile)
        one = self.seconds(lambda: tiger.generate(CAPTION))
        many = self.seconds(lambda: list(tiger.pixels(CAPTION, 0, tiger.batch_size))) if tiger.batch_size > 1 else one
        report = {"milliseconds_for_one": 1000 * one, "pictures_per_second": tiger.batch_size / many}
        if with_plain:
            generator, noise = generator.to(self.device), self.batch.noise[:1]
            slow = torch.no_grad()(lambda: plain.generate(generator, noise, plain.encode(text, self.batch.tokens[:1])))
            report["times_the_plain_formula"] = self.times_as_fast(lambda: tiger.generate(CAPTION), slow)
        return report

    @cached_property
    def sharded(self) -> tuple[str, float]:
        """The shards, and the CPU seconds that they took, from files on the local disk."""
        write_photographs(self.folder / "photographs", PHOTOGRAPHS)
        began, out = time.process_time(), str(self.folder / "shards")
        shard(plan(str(self.folder / "photographs"), out, Options(size=self.config.model.size)))
        return out, time.process_time() - began

    def sharding(self) -> dict[str, Any]:
        return {"pictures_per_cpu_second": PHOTOGRAPHS / self.sharded[1]}

    def loading(self) -> dict[str, Any]:
        loader, size = batches(Shards(self.sharded[0]), self.config, 0), self.config.train.batch_size
        next(loader)
        began, steps = time.process_time(), -(-4 * PHOTOGRAPHS // size)
        return {"pictures_per_cpu_second": size * sum(1 for _ in islice(loader, steps)) / (time.process_time() - began)}

    @torch.no_grad()
    def scoring(self) -> dict[str, Any]:
        images, rates = self.batch.pictures[: 64 if self.on_gpu else 4], {}
        for key in load_metrics(self.config.eval.without_plugins().metrics).extractors():
            extractor = (
                random_inception(self.device)
                if key == "inception"
                else load_extractor(key, self.config.eval, self.device)
            )
            rates[key] = len(images) / self.seconds(partial(extractor, images))
        return {"pictures_per_second": rates}

    def machine(self) -> dict[str, str]:
        cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        return {"device": torch.cuda.get_device_name() if self.on_gpu else cpu, "torch": torch.__version__}
