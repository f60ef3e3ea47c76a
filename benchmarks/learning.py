"""How much a recipe learns for its compute, on Oxford's flowers or any other dataset with a test split.

    python -m benchmarks.learning train SHARDS RUN SECONDS --config RECIPE [SETTINGS]      until it has cost that much
    python -m benchmarks.learning score SHARDS RUN [SECONDS ...] [--retrieval] [SETTINGS]  the checkpoints within those

SHARDS holds `train` and `test`, made by `tiger shard`. The cost is the CPU time of the whole `tiger train` process
on one thread, start-up included; with a GPU, it is wall time. docs/learning.md has the protocol and the results.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from PIL import Image, ImageOps

from tiger_gan import Metric
from tiger_gan.pipeline.data.shards import Shards
from tiger_gan.pipeline.evaluate.formulas import MetricInputs
from tiger_gan.pipeline.runs.run import Run, find_checkpoint

TIGER = [sys.executable, "-m", "tiger_gan"]
SAMPLES, REFERENCES = 500, 2000
METRICS = "fd_dinov2,precision,recall,diversity,benchmarks.learning:variance_share,benchmarks.learning:nearest"
NETWORKS = ["--eval.dino.name=vit_small_patch14_dinov2.lvd142m", "--eval.dino.size=112", "--eval.retrieval.size=112"]


def _variance_share(inputs: MetricInputs) -> torch.Tensor:
    """The features' variance within one prompt, as a share of the real images' whole variance."""
    return (inputs.pairs[0] - inputs.pairs[1]).square().sum(1).mean() / 2 / inputs.real.var(0).sum()


def _nearest(inputs: MetricInputs) -> torch.Tensor:
    """The shortest distance from any sample to a training image, as a share of the usual one between neighbours."""
    usual = torch.cdist(inputs.real, inputs.real).kthvalue(2).values.median()
    return torch.cdist(inputs.generated, inputs.real).min() / usual


variance_share = Metric(network="dino", lower_is_better=False, needs=("real", "pairs"), formula=_variance_share)
nearest = Metric(network="dino", lower_is_better=False, needs=("real",), formula=_nearest)


def train(shards: Path, folder: Path, seconds: float, settings: list[str]) -> None:
    """Writes what each checkpoint had cost when it appeared to `RUN.json`."""
    if folder.exists():
        sys.exit(f"{folder} exists, and its cost so far is unknown. Name a new folder.")
    on_gpu, run, costs, began = torch.cuda.is_available(), Run(str(folder)), {}, time.monotonic()
    command = [*TIGER, "train", f"--data={shards}/train", f"--run={folder}", "--checkpoint.keep=null", *settings]
    job = psutil.Popen(command, env=os.environ | ({} if on_gpu else {"OMP_NUM_THREADS": "1"}))
    while job.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.5)
        cost = time.monotonic() - began if on_gpu else sum(job.cpu_times()[:4])
        if (step := run.latest_step()) and step not in costs:
            costs[step] = round(cost)
            Path(f"{folder}.json").write_text(json.dumps(costs))
        if cost >= seconds:
            job.terminate()  # it finishes its step, and saves
            seconds = float("inf")
    job.wait()


def reference(shards: Path, size: int) -> Path:
    """A folder of training images at the model's size. Larger ones would score its resolution, and hide a copy."""
    if not (folder := shards / f"reference-{size}").exists():
        (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        for number, sample in enumerate(Shards(f"{shards}/train").some(REFERENCES)):
            ImageOps.fit(Image.open(io.BytesIO(sample.jpg)), (size, size)).save(partial / f"{number}.png")
        partial.rename(folder)
    return folder


def score(shards: Path, folder: Path, budgets: list[float], retrieval: bool, settings: list[str]) -> None:
    """Prints a line of JSON for each checkpoint: held-out captions, against training images."""
    costs = {int(step): cost for step, cost in json.loads(Path(f"{folder}.json").read_text()).items()}
    steps = sorted({max(s for s in costs if costs[s] <= budget) for budget in budgets}) or costs
    captions = [sample.captions[0].strip() for sample in Shards(f"{shards}/test").some(SAMPLES)]
    (prompts := shards / "prompts.txt").write_text("\n".join(captions))
    real = reference(shards, find_checkpoint(folder).config.model.size)
    protocol = [f"--data={real}", f"--prompts={prompts}", f"--samples={len(captions)}"]
    protocol += [*NETWORKS, f"--metrics={METRICS}{',r_precision' * retrieval}", f"--eval.cache={shards}/cache"]
    protocol += settings
    for step in steps:
        result = json.loads(
            subprocess.check_output([*TIGER, "eval", Run(str(folder)).checkpoint_path(step), *protocol])
        )
        scores = {name.rpartition(":")[2]: round(value, 3) for name, value in result["scores"].items()}
        print(json.dumps({"run": folder.name, "step": step, "seconds": costs[step], **scores}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["train", "score"])
    parser.add_argument("shards", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("seconds", type=float, nargs="*")
    parser.add_argument("--retrieval", action="store_true", help="also r_precision, which triples the time")
    given, settings = parser.parse_known_args()
    if given.action == "train":
        train(given.shards.resolve(), given.run.resolve(), max(given.seconds), settings)
    else:
        score(given.shards.resolve(), given.run.resolve(), given.seconds, given.retrieval, settings)
