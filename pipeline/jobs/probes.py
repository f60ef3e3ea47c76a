"""What `tiger doctor` tries on a node, beyond a job's own checks. Each returns a line on what it found."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from .. import storage
from ..config.evaluation import Eval
from ..config.schema import Config
from ..data.images import for_shard
from ..data.loader import batches
from ..data.options import Options
from ..data.prompts import read_prompts
from ..data.shards import Sample, Shards
from ..data.sources.rows import Rejected, Source
from ..distributed.launcher import launched_device, launched_rank
from ..errors import TigerError
from ..evaluate.captions import Captions
from ..runs.run import Run
from .devices import check_gpu, driver_version, why_no_gpu
from .findings import Degraded

SAMPLE_IMAGES, SAMPLE_ROWS = 64, 2000  # the usable images that are looked for, and in how many rows
LOADER_SECONDS = 3.0
GPU_IMAGES_PER_SECOND = 1000  # about what one GPU takes at 256 px


def gpus(config: Config, run: Run, expected: bool) -> str:
    """A GPU is `expected` if the job has taken itself to have them."""
    check_gpu(config, run)
    if config.train.device == "cpu":
        return "not used, as train.device is cpu"
    if not torch.cuda.is_available():
        if expected:
            raise TigerError(f"The job is placed on GPUs, and this node has none to use. {why_no_gpu()}")
        return f"none, and this job is small enough for a CPU. {why_no_gpu()}"
    if launched_rank() is not None:
        launched_device(config)  # refuses more ranks than GPUs
    cards = []
    for index in range(torch.cuda.device_count()):
        square = torch.ones(8, 8, device=f"cuda:{index}")
        (square @ square).sum().item()  # fails if torch has no kernels for the card
        free, total = torch.cuda.mem_get_info(index)
        cards.append(f"{torch.cuda.get_device_name(index)} ({free / 1e9:.0f} of {total / 1e9:.0f} GB free)")
    stack = f"driver {driver_version() or 'unknown'}, CUDA {torch.version.cuda}, torch {torch.__version__}"
    return f"{stack}: {', '.join(cards)}"


def compiler() -> str:
    """Triton builds its launchers with this compiler, against Python's headers."""
    command = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    check = [*shlex.split(command), "-fsyntax-only", f"-I{sysconfig.get_path('include')}", "-x", "c", "-"]
    try:
        subprocess.run(check, input=b"#include <Python.h>\n", capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        fault = "is missing" if isinstance(error, OSError) else "cannot compile against Python.h"
        raise Degraded(
            f"{command} {fault}, so a GPU would train on plain torch operations, which are slower. "
            "Install gcc and Python's headers (python3-dev), or name a compiler as CC."
        ) from None
    return f"{command}, with Python.h"


@contextmanager
def probe_file(root: str) -> Iterator[str]:
    """A file in the run's folder, or in the nearest one above it that exists, so that no folder is made."""
    while storage.is_local(root) and not os.path.exists(root):
        root = str(Path(root).parent)
    path = f"{root}/.doctor-{uuid.uuid4().hex}{storage.PARTIAL}"  # a job's listings leave that ending out
    storage.write(path, b"probe")
    try:
        yield path
    finally:
        storage.remove(path)


def shared_storage(root: str, drivers_file: str) -> str:
    """The node must see the file that the driver wrote, and be able to write, read and delete its own."""
    if not storage.exists(drivers_file):
        raise TigerError(f"This node does not see what the first one writes to {root}.")
    with probe_file(root) as path:
        storage.read(path)
        room = f", with {shutil.disk_usage(path).free / 1e9:,.0f} GB free" if storage.is_local(root) else ""
    return f"{root} is writable{room}"


class Excerpt(Shards):
    """The first usable images of a source, as sharding would store them, but in memory."""

    def __init__(self, source: Source, options: Options, needs_captions: bool) -> None:
        self.held = list(islice(_usable(source, options, needs_captions), SAMPLE_IMAGES))
        self.samples = len(self.held)

    def read(self, numbers: Iterable[int]) -> dict[int, Sample]:
        return {number: self.held[number] for number in numbers}


def _usable(source: Source, options: Options, needs_captions: bool) -> Iterator[Sample]:
    reasons, found = set(), False
    for row in islice(source.rows(), SAMPLE_ROWS):
        row = row if needs_captions else replace(row, captions=row.captions or ("an image",))
        try:
            yield Sample(for_shard(row, options.size, options.min_size), list(row.captions), row.source)
            found = True
        except Rejected as reason:
            reasons.add(str(reason))
    if not found:
        raise TigerError(f"None of its first rows is usable ({', '.join(sorted(reasons))}). Check its layout.")


def reference(settings: Eval, source: Source) -> str:
    """Reads the first held-out images, and chooses captions for them as scoring will."""
    excerpt = Excerpt(source, Options(min_size=1), needs_captions=not settings.prompts)
    if settings.statistics:
        storage.read(settings.statistics, 0, 1)
    groups: list[tuple[str, ...]] = [(prompt,) for prompt in read_prompts(settings.prompts)] if settings.prompts else []
    if "r_precision" in settings.metrics:
        groups = groups or [row.captions for row in islice(source.rows(), SAMPLE_ROWS) if row.captions]
        Captions.choose(groups, settings).distractors(settings.seed)
    return f"read the first {excerpt.samples} held-out images"


def loader(config: Config, shards: Shards, workers: int, gpu: bool) -> str:
    """Times one rank's loader, after its first batch."""
    stream = batches(shards, config, 0, 0, workers)
    next(stream)
    began, images = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < LOADER_SECONDS:
        images += len(next(stream).images)
    found = f"{images / seconds:,.0f} images/s for one rank"
    found += ", from memory, as there are no shards yet" if isinstance(shards, Excerpt) else ""
    if gpu and images / seconds < GPU_IMAGES_PER_SECOND:
        raise Degraded(f"{found}, so a GPU may wait. Give each rank more CPU, or put the shards on faster storage.")
    return found
