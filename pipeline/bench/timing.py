"""Times each stage on this machine, on made-up images and random towers: they cost as much as real ones."""

import copy
import io
import platform
import time
import timeit
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from itertools import count, islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..config.recipes import with_flags
from ..config.schema import Config
from ..data.loader import Batch, batches
from ..data.options import Options
from ..data.plan import plan
from ..data.sharding import shard
from ..data.shards import Shards
from ..distributed.launcher import join_world
from ..distributed.ranks import best_device
from ..errors import TigerError
from ..evaluate.extractors import load_extractor
from ..evaluate.inception import random_inception
from ..evaluate.selection import load_metrics
from ..inference.sampler import Tiger, sampling_path
from ..jobs.training import GRID_PROMPTS
from ..networks.build import build_discriminator, build_generator
from ..networks.pretrained import FrozenEncoders, load_frozen
from ..train.gan import Gan
from ..train.recorder import grid_images
from ..train.step_check import checked_path, made_up_batch
from . import plain

WARM_UP = {"cpu": 1, "cuda": 5}
SECONDS = 2.0  # for which a quick thing is repeated
TURNS, COSTS = 3, 25
PHOTOGRAPHS = 1000
CAPTION = "a red and blue train leaves a small station on a sunny day while two people wait on the platform"


def with_random_networks(config: Config) -> Config:
    names = {f"towers.{key}": tower.name for key, tower in config.towers.items() if tower}
    names |= {f"eval.{role}": getattr(config.eval, role).name for role in ("dino", "clip", "retrieval", "cmmd")}
    flags = [f"--{key}.name={name.partition('.')[0]}.random" for key, name in names.items()]
    return with_flags(config, [*flags, "--train.start_from=null"])


def write_photographs(folder: Path, count: int) -> None:
    """Writes captioned 640 x 480 JPEGs, with enough detail to be as large as photographs are."""
    folder.mkdir()
    rng, files = np.random.default_rng(0), []
    for _ in range(20):
        layers = [
            Image.fromarray(rng.integers(0, 256, (n * 3, n * 4, 3), np.uint8)).resize((640, 480)) for n in (4, 40)
        ]
        Image.blend(layers[0], layers[1], 0.25).save(file := io.BytesIO(), "JPEG", quality=95)
        files.append(file.getvalue())
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(files[number % len(files)])
        (folder / f"{number}.txt").write_text(CAPTION)


class Stages:
    def __init__(self, config: Config, folder: Path) -> None:
        if config.family != "gan":
            raise TigerError("`tiger bench` times GANs only. A short run logs any model's speed.")
        self.config, self.folder, self.device = with_random_networks(config), folder, best_device()
        self.on_gpu = self.device.type == "cuda"

    def seconds(self, work: Callable[[], object], times: int | None = None, warm_up: int | None = None) -> float:
        """Returns the seconds that one call of `work` takes after warm-up."""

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
        """Returns the median speed-up over a few alternating turns, since a machine's speed drifts."""
        self.seconds(slow, 1, 0)
        return median(self.seconds(slow, times, 0) / self.seconds(ours, times, 0) for _ in range(TURNS))

    def largest_costs(self, work: Callable[[], object]) -> dict[str, float]:
        """Profiles one call, and returns the milliseconds of its largest GPU kernels or CPU operators."""
        with torch.profiler.profile() as profile:
            self.seconds(work, 1, 0)
        costs = Counter[str]()
        for event in profile.key_averages():
            if event.device_type.name == self.device.type.upper():
                own = event.self_device_time_total if self.on_gpu else event.self_cpu_time_total
                costs[event.key[:100]] += own / 1000
        return {"all": costs.total(), **dict(costs.most_common(COSTS))}

    @cached_property
    def frozen(self) -> FrozenEncoders:
        return load_frozen(self.config)

    @cached_property
    def batch(self) -> Batch:
        batch = made_up_batch(self.config, self.config.train.batch_size, self.frozen.text)
        return Batch(*(tensor.pin_memory() for tensor in batch)) if self.on_gpu else batch

    @property
    def gradient_bytes(self) -> int:
        networks = build_generator(self.config, self.frozen.text.dim), build_discriminator(self.config, self.frozen)
        return sum(parameter.nbytes for network in networks for parameter in network.parameters())

    def training(self, steps: int | None, with_plain: bool, with_profile: bool) -> dict[str, Any]:
        """Whole steps on one device, text tower and the batch's copy to the device included."""
        config, numbers = self.config, count(1)
        # In bf16 it converts its towers, and the other stages and the plain formula take them in fp32.
        frozen, ranks = copy.deepcopy(self.frozen), join_world(config)
        gan = Gan(config, frozen, ranks, path=checked_path(config, frozen, ranks)[0])

        def step() -> None:
            gan.step(self.batch, next(numbers))

        warm_up = self.seconds(step, WARM_UP[self.device.type], 0)
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        seconds = self.seconds(step, steps, 0)
        report: dict[str, Any] = {
            "pictures_per_second": config.train.batch_size / seconds,
            "seconds_per_step": seconds,
            "host_seconds_per_step": 0.0,
            "fast_path": asdict(gan.path),
            "peak_gpu_gigabytes": torch.cuda.max_memory_reserved() / 1e9 if self.on_gpu else None,
            "warm_up_seconds": warm_up * WARM_UP[self.device.type],
            "steps": steps or next(numbers) - 1 - WARM_UP[self.device.type],
            "batch_size": config.train.batch_size,
            "backend": config.parallel.backend,
            "micro_batches": gan.grad_accum_steps,
            "gradient_bytes": self.gradient_bytes,
            "seconds_waiting_for_a_checkpoint": self.seconds(lambda: self._snapshot(gan), 1, 0),
        }
        if self.on_gpu:  # which is idle each time, so that no launch waits for room in its queue
            report["host_seconds_per_step"] = median(timeit.repeat(step, torch.cuda.synchronize, number=1))
        regenerate = partial(gan.generate, gan.encode(self.batch.to(self.device)), last=True, to_learn=False)
        report["seconds_to_draw_again"] = (
            self.seconds(regenerate) if gan.grad_accum_steps == 1 else 0.0
        )  # or the step has it
        if with_profile:
            report["milliseconds"] = self.largest_costs(step)
        if with_plain:
            networks = build_generator(config, self.frozen.text.dim), build_discriminator(config, self.frozen)
            for network in (*networks, self.frozen.text, self.frozen.towers):
                network.to(self.device)
            adam_g, adam_d = (torch.optim.Adam(network.parameters(), 1e-4, (0.0, 0.9)) for network in networks)
            slow = partial(plain.step, *networks, adam_g, adam_d, self.frozen, self.batch.to(self.device), config.train)
            report["times_the_plain_formula"] = self.times_as_fast(step, slow, steps)
        return report

    def _snapshot(self, gan: Gan) -> None:
        """Does the part of a checkpoint that training waits for. The rest is written in the background."""
        grid_images(self.config, gan.state()["ema"], gan.text, self.device, [CAPTION] * GRID_PROMPTS)

    def generating(self, with_plain: bool, compile: bool = False) -> dict[str, Any]:
        """Times generation, from the prompt to the bytes on the host."""
        generator, text = build_generator(self.config, self.frozen.text.dim), self.frozen.text
        tiger = Tiger.from_weights(
            self.config, generator.state_dict(), copy.deepcopy(text), self.device, sampling_path(self.device, compile)
        )
        one = self.seconds(lambda: tiger.generate(CAPTION))
        count = 16 * tiger.batch_size
        each = (
            self.seconds(lambda: deque(tiger.arrays(CAPTION, 0, count), 0), warm_up=1) / count if self.on_gpu else one
        )
        report = {"milliseconds_for_one": 1000 * one, "pictures_per_second": 1 / each}
        if with_plain:
            generator, text, (_, tokens, noise, *_) = (
                generator.to(self.device),
                text.to(self.device),
                self.batch.to(self.device),
            )
            slow = torch.no_grad()(lambda: plain.generate(generator, noise[:1], plain.encode(text, tokens[:1])))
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
        images, rates = self.batch.images[: 64 if self.on_gpu else 4], {}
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
