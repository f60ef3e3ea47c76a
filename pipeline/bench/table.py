"""The figures that a GPU is judged by, each through the command that users run, in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from ..recipes import dump_config
from ..run import LogFollower, Run
from .timing import Stages

SECONDS = 450  # after which whatever has not ended is reported as such
WARM_STEPS, STEPS, LOG_EVERY = 10, 150, 10
TIGER = (sys.executable, "-c", "from tiger_gan.pipeline.cli import main; main()")


def fill_table(stages: Stages, began: float) -> dict[str, Any]:
    """First all compile at once. Then each is timed alone, as a requeued job that finds the compiler's cache."""
    shards = stages.sharded[0]
    (config := stages.folder / "config.yaml").write_text(dump_config(stages.config))

    def tiger(*words: object) -> str:
        left = max(0.1, began + SECONDS - time.monotonic())
        command = [*TIGER, *map(str, words), "--config", str(config)]
        environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
        return subprocess.run(command, capture_output=True, text=True, timeout=left, check=True, env=environment).stdout

    def train(folder: Path, batch_size: int, graphs: bool, steps: int) -> dict[str, Any]:
        flags = {"batch_size": batch_size, "cuda_graphs": graphs, "steps": steps, "log_every": LOG_EVERY}
        started, settings = time.time(), (f"--train.{key}={value}" for key, value in flags.items())
        tiger("train", "--data", shards, "--run", folder, *settings, "--tracking.uri=null")
        first, *rest = [record for record in LogFollower(Run(str(folder))).new_records() if record["time"] > started]
        return {
            "pictures_per_second": 1 / fmean(1 / record["speed/pictures_per_second"] for record in rest or [first]),
            "peak_gpu_gigabytes": (rest or [first])[-1].get("gpu/peak_gigabytes"),
            f"seconds_to_{LOG_EVERY}_steps_on_resuming": first["time"] - started,
            "loss/d": first.get("loss/d"),  # with graphs and without, it should be much the same
        }

    def measure(row: tuple[int, bool] | None, steps: int) -> dict[str, Any]:
        try:
            if row:
                return train(stages.folder / f"run-{row[0]}-{row[1]}", *row, steps)
            return json.loads(tiger("bench", "--only", "drawing", "--compile"))["drawing"]
        except subprocess.TimeoutExpired:
            return {"failed": "it did not end in time; the same command again finds what was compiled"}
        except subprocess.CalledProcessError as error:
            return {"failed": error.stderr.strip()[-1000:]}

    rows: dict[str, tuple[int, bool] | None] = {
        "train, batch 64": (64, False),
        "drawing": None,
        "train, batch 16": (16, False),
    }
    with ThreadPoolExecutor(len(rows)) as pool:
        list(pool.map(lambda row: measure(row, WARM_STEPS), rows.values()))
    for size in (16, 64) if stages.on_gpu else ():  # the same kernels, from the same checkpoint
        rows[f"train, batch {size}, CUDA graphs"] = size, True
        with suppress(FileNotFoundError):  # then it fails as the first did, and says why
            warm, copy = (stages.folder / f"run-{size}-{graphs}" for graphs in (False, True))
            shutil.copytree(warm, copy, ignore=shutil.ignore_patterns("mlflow"))
    return {name: measure(row, STEPS) for name, row in rows.items()}
