"""What a recipe would take on more devices. These are projections: nothing here is measured across devices."""

from dataclasses import dataclass
from typing import Any

from ..config.schema import Config

DEVICES = (1, 8, 16, 32, 64)
NODE = 8  # devices
# Bytes a second that each device is assumed to exchange: NVLink within a node, and its own 400 Gbit/s between them.
WITHIN_NODE, BETWEEN_NODES = 200e9, 40e9


@dataclass(frozen=True)
class Costs:
    """What was timed on one device, in seconds."""

    steps: dict[int, float]  # by batch size
    gradient_bytes: int
    host: float = 0  # to launch a step, however small its batch
    regenerating: float = 0  # for each image, which accumulation generates twice

    def step(self, share: int, passes: int) -> float:
        """A batch size that was not timed is scaled from the nearest, down to the host's time."""
        size = share // passes
        nearest = min(self.steps, key=lambda timed: max(timed / size, size / timed))
        one_pass = max(self.steps[nearest] * size / nearest, self.host)
        return passes * one_pass + (passes > 1) * share * self.regenerating

    def exchange(self, devices: int) -> float:
        """A ring all-reduce within each node, and one between nodes for each device's part of the gradient."""
        local, nodes = min(devices, NODE), -(-devices // NODE)
        rings = (local - 1) / local / WITHIN_NODE + (nodes - 1) / nodes / local / BETWEEN_NODES
        return 2 * self.gradient_bytes * rings


def project(recipe: Config, costs: Costs) -> list[dict[str, Any]]:
    """At the recipe's own batch, with no credit for overlap. Efficiency is against the best rate that was timed."""
    train, rows = recipe.train, []
    best = max(size / seconds for size, seconds in costs.steps.items())
    for devices in (count for count in DEVICES if count in train.world_sizes):
        share, passes = train.batch_size // devices, train.grad_accum_steps(devices)
        rate = train.batch_size / (costs.step(share, passes) + costs.exchange(devices))
        hours = train.steps * train.batch_size / rate / 3600
        rows.append(
            {
                "devices": devices,
                "global_batch": train.batch_size,
                "batch_was_timed": share // passes in costs.steps,
                "pictures_per_second": rate,
                "efficiency": rate / devices / best,
                "hours": hours,
                "device_hours": hours * devices,
            }
        )
    return rows
