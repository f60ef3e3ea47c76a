"""Two ways to spend less on getting kernels to a GPU: keeping what was compiled, and replaying what was launched."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from . import storage

WARM_CALLS = 3  # in which compiling, tuning and Adam's first state happen


def keep_compiled(rank: int = 0) -> None:
    """torch's own cache is in /tmp, which a requeued job does not see again. Ranks have their own, for NFS's sake."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        with suppress(OSError):
            os.makedirs(folder := f"{storage.user_cache()}/compiled/{rank}", exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder


class Replayed:
    """A function of tensors that, after its first calls with the same shapes, runs as one CUDA graph.

    It must not wait for the GPU, and what it reads besides its arguments must stay in place.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.calls = function, Counter[Any]()
        self.graphs: dict[Any, tuple[Sequence[Tensor], Callable[[], None], Any]] = {}

    def __call__(self, *arguments: Tensor) -> Any:
        shapes = tuple(argument.shape for argument in arguments)
        self.calls[shapes] += 1
        if self.calls[shapes] <= WARM_CALLS:
            return self.function(*arguments)
        if shapes not in self.graphs:
            inputs = [argument.clone() for argument in arguments]
            self.graphs[shapes] = inputs, *capture(self.function, inputs)
        places, replay, outputs = self.graphs[shapes]
        for place, argument in zip(places, arguments, strict=True):
            place.copy_(argument)
        replay()
        return tree_map(torch.clone, outputs)


def capture(function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[Callable[[], None], Any]:
    """Records the kernels, and runs none. Other threads, such as the loader's, may use the GPU meanwhile."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(inputs[0].device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
    ):
        outputs = function(*inputs)
    return graph.replay, outputs
