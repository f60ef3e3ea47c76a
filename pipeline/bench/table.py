"""The figures that a GPU is judged by, each through the command that users run, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Any

from ..config.recipes import dump_config
from ..config.schema import Config
from ..runs.run import LogFollower, Run, find_checkpoint
from .projection import Costs, project
from .timing import Stages

SECONDS = 540  # after which whatever has not ended is reported as such
BATCH_SIZES = (64, 32, 16, 8)
WARM_STEPS, STEPS, LOG_EVERY = 4, 150, 25
TIGER = (sys.executable, "-c", "from tiger_gan.pipeline.cli import main; main()")


def fill_table(stages: Stages, recipe: Config, began: float) -> dict[str, Any]:
    """Times whole jobs. They first compile side by side, and then each is timed alone as if it were requeued."""
    shards = stages.sharded[0]
    (config := stages.folder / "config.yaml").write_text(dump_config(stages.config))

    def tiger(*words: object) -> str:
        left = max(0.1, began + SECONDS - time.monotonic())
        command = [*TIGER, *map(str, words), "--config", str(config)]
        environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
        return subprocess.run(command, capture_output=True, text=True, timeout=left, check=True, env=environment).stdout

    def train(batch_size: int, steps: int) -> dict[str, Any]:
        flags = {"batch_size": batch_size, "steps": steps, "log_every": LOG_EVERY}
        started, run = time.time(), Run(str(stages.folder / f"run-{batch_size}"))
        settings = (f"--train.{key}={value}" for key, value in flags.items())
        tiger("train", "--data", shards, "--run", run.root, *settings, "--tracking.uri=null")
        first, *rest = [record for record in LogFollower(run).new_records() if record["time"] > started]
        return {
            "pictures_per_second": 1 / fmean(1 / record["speed/pictures_per_second"] for record in rest or [first]),
            "peak_gpu_gigabytes": (rest or [first])[-1].get("gpu/peak_gigabytes"),
            f"seconds_to_step_{first['step']}_on_resuming": first["time"] - started,
            "fast_path": find_checkpoint(run.root).record["fast_path"],
        }

    def measure(batch_size: int | None, steps: int) -> dict[str, Any]:
        try:
            if batch_size:
                return train(batch_size, steps)
            return json.loads(tiger("bench", "--only", "drawing", "--compile"))["drawing"]
        except subprocess.TimeoutExpired:
            return {"failed": "it did not end in time; the same command again finds what was compiled"}
        except subprocess.CalledProcessError as error:
            return {"failed": error.stderr.strip()[-1000:]}

    rows: dict[str, int | None] = {"drawing": None, **{f"train, batch {size}": size for size in BATCH_SIZES}}
    with ThreadPoolExecutor(len(rows)) as pool:
        list(pool.map(lambda size: measure(size, WARM_STEPS), rows.values()))
    table = {name: measure(size, STEPS) for name, size in rows.items()}
    rates = {size: table[name].get("pictures_per_second") for name, size in rows.items()}
    steps = {size: size / rate for size, rate in rates.items() if size and rate}
    rows_projected = project(recipe, Costs(steps, stages.gradient_bytes)) if steps else []
    # Accumulation was not timed here.
    return {
        "table": table,
        "projection": [row for row in rows_projected if recipe.train.grad_accum_steps(row["devices"]) == 1],
    }
