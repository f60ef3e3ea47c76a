"""CUDA graphs and streams: launching a step's kernels in one call, and running work beside the gradient exchange."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

WARM_CALLS = 2  # in which compiling and tuning happen, and Adam makes its state
_thread = threading.local()


def between_graphs(work: Callable[[], object]) -> None:
    """Calls `work`. In a function that is being captured, `work` is kept out of the graphs and called at each replay.

    Collectives go through here, so NCCL runs as it does in any job, under its own timeout.
    """
    if capture := getattr(_thread, "capture", None):
        capture.end_graph()
        capture.parts.append(work)
        capture.begin_graph()
    else:
        work()


@dataclass
class _Capture:
    """A function's graphs for inputs of one shape."""

    pool: Any
    inputs: list[Any]
    outputs: Any = None
    calls: int = 0
    parts: list[Callable[[], object]] = field(default_factory=list)

    def begin_graph(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin(self.pool, capture_error_mode="thread_local")  # the loader's thread pins memory

    def end_graph(self) -> None:
        self.graph.capture_end()
        self.parts.append(self.graph.replay)

    def record(self, function: Callable[[], Any]) -> None:
        """Records the function's kernels, and runs none of them."""
        torch.cuda.synchronize()
        gc.collect()  # an old graph must not be freed during a capture
        torch.cuda.empty_cache()
        self.begin_graph()
        _thread.capture = self
        try:
            self.outputs = function()
        finally:
            _thread.capture = None
            self.end_graph()


class Replayed:
    """A function that runs as CUDA graphs, once it has been called with the same shapes a few times.

    The function must not wait for the GPU, and what it reads besides its arguments must stay in place. Tensors may
    come from the host, and other arguments count as shapes. Each call overwrites the results of the one before.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function, self.device = function, device
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.captures: dict[Any, _Capture] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        if (key := tuple(leaf.shape if torch.is_tensor(leaf) else leaf for leaf in leaves)) not in self.captures:
            places = tree_map_only(Tensor, partial(torch.empty_like, device=self.device), leaves)
            self.captures[key] = _Capture(self.pool, places)
        capture = self.captures[key]
        for place, leaf in zip(capture.inputs, leaves, strict=True):
            if torch.is_tensor(leaf):
                place.copy_(leaf, non_blocking=True)
        if capture.parts:
            for part in capture.parts:
                part()
            return capture.outputs
        arguments, capture.calls = structure.unflatten(capture.inputs), capture.calls + 1
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with _joined(self.stream):
            outputs = self.function(*arguments)
            # Straight after a call, since cuBLAS cannot make this thread's handle or stream's workspace in a capture.
            if capture.calls == WARM_CALLS:
                capture.record(lambda: self.function(*arguments))
        return outputs


class SideStream:
    """Runs the start of the next step while the GPU is still in this one, from where this one calls `release`.

    The host is ahead of the GPU, so it has queued that work by then. On a CPU, everything simply runs in turn.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self.stream:
            self.released = torch.cuda.current_stream(device).record_event()

    def release(self) -> None:
        if self.stream:
            between_graphs(self.released.record)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if not self.stream:
            return function(*arguments)
        if any(tensor.is_cuda for tensor in tree_leaves(arguments)):  # they may not have been computed yet
            self.released.record()
        self.stream.wait_event(self.released)
        with _joined(self.stream):
            outputs = function(*arguments)
        for tensor in tree_leaves(outputs):
            tensor.record_stream(torch.cuda.current_stream())
        return outputs


@contextmanager
def _joined(stream: torch.cuda.Stream) -> Iterator[None]:
    """Runs the block on `stream`, for which the caller's stream then waits."""
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream(stream.device).wait_stream(stream)
