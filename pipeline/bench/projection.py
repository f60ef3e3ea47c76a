"""What a recipe would take on more devices. These are projections: nothing here is measured across devices."""

from typing import Any

from ..config import Config

DEVICES = (1, 8, 64, 256)
NODE = 8  # devices
# Bytes a second that an all-reduce is assumed to get: NVLink within a node, and 400 Gbit/s for each between them.
WITHIN_NODE, BETWEEN_NODES = 200e9, 40e9


def project(
    recipe: Config, seconds_per_step: float, batch_size: int, gradient_bytes: int, seconds_to_draw: float = 0
) -> list[dict[str, Any]]:
    """Each device takes the timed batch, and a step waits for a ring all-reduce of both gradients, with no overlap.

    Too few devices for the recipe's batch accumulate, and so draw each picture once more.
    """
    pictures, rows = recipe.train.steps * recipe.train.batch_size, []
    for devices in DEVICES:
        exchange = 2 * (devices - 1) / devices * gradient_bytes / (WITHIN_NODE if devices <= NODE else BETWEEN_NODES)
        least_batch = max(recipe.train.batch_size, devices * batch_size)
        passes = least_batch / (devices * batch_size)
        rate = least_batch / (passes * (seconds_per_step + seconds_to_draw * (passes > 1)) + exchange)
        hours = pictures / rate / 3600
        rows.append(
            {
                "devices": devices,
                "global_batch": least_batch,
                "pictures_per_second": rate,
                "hours": hours,
                "device_hours": hours * devices,
            }
        )
    return rows
