"""Chooses what to time, and prints it as one JSON object."""

import json
import logging
import os
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..bench.projection import Costs, project
from ..config.recipes import load_config, with_flags
from ..config.schema import Config
from ..distributed.launcher import launched_rank
from ..errors import TigerError

log = logging.getLogger(__name__)
STAGES = ("training", "drawing", "scoring", "sharding", "loading")
CPU_BATCH = 16  # a recipe's larger batch is timed on one group


def bench(args: Namespace) -> None:
    began, recipe = time.monotonic(), load_config(args.config, args.settings)
    wanted = [name.strip().lower() for name in args.only.split(",")] if args.only else STAGES
    if unknown := [name for name in wanted if name not in STAGES]:
        raise TigerError(f"There is no stage {unknown[0]!r}. Choose from {', '.join(STAGES)}.")
    if launched_rank() is not None or (recipe.parallel.workers or 1) > 1:
        raise TigerError("`tiger bench` times one device. Run it with no launcher and no parallel.workers.")
    adapters = {tower.adapter if tower.weight else None for tower in recipe.used_towers.values()}
    departs = recipe.heads.per_token or recipe.model.blocks != "hf" or recipe.train.orthogonal_step
    if args.plain and (
        departs or recipe.pixels or recipe.text or adapters - {"A", "B"} or recipe.parallel.backend != "ddp"
    ):
        raise TigerError("The plain formula is of TIGER as the paper has it, under ddp. Leave --plain out.")
    os.environ.pop("RAY_ADDRESS", None)  # it is this machine that is timed
    with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
        from ..bench.timing import Stages

        stages = Stages(_one_devices_share(recipe, args.settings), Path(folder))
        if args.table:
            from ..bench.table import fill_table

            report = fill_table(stages, recipe, began)
        else:
            report = _time(stages, wanted, recipe, args)
    print(json.dumps(_rounded({**report, **stages.machine()})))


def _one_devices_share(recipe: Config, flags: list[str]) -> Config:
    import torch

    train = recipe.train
    most = train.micro_batch // train.group_size * train.group_size if torch.cuda.is_available() else train.group_size
    if train.batch_size <= max(most, CPU_BATCH) or any(flag.startswith("--train.batch_size") for flag in flags):
        return recipe
    return with_flags(recipe, [f"--train.batch_size={most}"])


def _time(stages: Any, wanted: Any, recipe: Config, args: Namespace) -> dict[str, Any]:
    timers = {
        "drawing": lambda: stages.generating(args.plain, args.compile),
        "scoring": stages.scoring,
        "sharding": stages.sharding,
        "loading": stages.loading,
        "training": lambda: stages.training(args.steps, args.plain, args.profile),
    }
    report = {}
    for name, timer in timers.items():
        if name in wanted:
            log.info("Timing %s.", name)
            report[name] = timer()
    if "drawing" in report and "scoring" in report:
        rates = report["drawing"]["pictures_per_second"], *report["scoring"]["pictures_per_second"].values()
        report["scoring"]["seconds_for_30000"] = sum(30_000 / rate for rate in rates)
    if step := report.pop("training", None):
        between = recipe.checkpoint.every * step["seconds_per_step"]
        step["share_waiting_for_checkpoints"] = step["seconds_waiting_for_a_checkpoint"] / between
        size = step["batch_size"] // step["micro_batches"]
        steps, host = {size: step["seconds_per_step"] / step["micro_batches"]}, step["host_seconds_per_step"]
        costs = Costs(steps, step["gradient_bytes"], host / step["micro_batches"], step["seconds_to_draw_again"] / size)
        projection = project(recipe, costs)
        report = {**step, **report, "projection": projection}
    return report


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value
