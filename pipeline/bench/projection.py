"""What a recipe would take on more devices. These are projections: nothing here is measured across devices."""

from typing import Any

from ..config import Config

DEVICES = (1, 8, 64, 256)
NODE = 8  # devices
# Bytes a second that an all-reduce is assumed to get: NVLink within a node, and 400 Gbit/s for each between them.
WITHIN_NODE, BETWEEN_NODES = 200e9, 40e9


def project(recipe: Config, seconds_per_step: float, batch_size: int, gradient_bytes: int) -> list[dict[str, Any]]:
    """Each device takes the timed batch, and waits for a ring all-reduce of both gradients, with no overlap."""
    pictures, rows = recipe.train.steps * recipe.train.batch_size, []
    for devices in DEVICES:
        exchange = 2 * (devices - 1) / devices * gradient_bytes / (WITHIN_NODE if devices <= NODE else BETWEEN_NODES)
        rate = devices * batch_size / (seconds_per_step + exchange)
        hours = pictures / rate / 3600
        least_batch = max(recipe.train.batch_size, devices * batch_size)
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
