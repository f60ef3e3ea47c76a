"""Turns running out of memory into an error that names the remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..config.schema import Config
from ..errors import TigerError

# CUDA, cuBLAS, cuDNN and the CPU's allocator each raise a plain RuntimeError of their own wording.
SIGNS = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED|_ALLOCATION_FAILED|bad_alloc", re.I)


def out_of_memory(config: Config, world_size: int, detail: str) -> TigerError:
    train = config.train
    taken = train.batch_size // world_size // train.grad_accum_steps(world_size)
    if taken > train.group_size:
        smaller = max(1, taken // 2 // train.group_size) * train.group_size
        remedy = f"Add --train.micro_batch {smaller}: gradients then accumulate, and the result is the same."
    else:
        remedy = (
            "train.micro_batch cannot go below train.group_size, so lower that or model.width, or free some memory."
        )
    return TigerError(f"Out of memory, with {taken} images at once on each worker. {remedy}\n{detail}".strip())


@contextmanager
def explaining_memory(config: Config, world_size: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or SIGNS.search(str(error)):
            raise out_of_memory(config, world_size, str(error).partition("\n")[0][:300]) from error
        raise
