"""A loss term with which the last rank runs out of memory."""

import torch
import torch.distributed as dist


def greedy(generated):
    if dist.get_rank() == dist.get_world_size() - 1:
        torch.empty(2**60, dtype=torch.uint8)
    return generated.score
