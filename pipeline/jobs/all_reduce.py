"""Times an all-reduce among a job's ranks, under a launcher or on Ray."""

import ipaddress
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ..config.schema import Config
from ..distributed import cluster
from ..distributed.launcher import launched_device
from ..distributed.ranks import Ranks
from ..errors import TigerError
from .findings import Degraded
from .nodes import on_nodes, ray_nodes

BYTES = {"cuda": 2**28, "cpu": 2**24}
ROUNDS = 5
SLOW_BYTES_PER_SECOND = 10e9  # at which exchanging the gradients of `cc12m` takes about as long as its step


def under_launcher(config: Config, ranks: Ranks) -> str:
    return _measure(ranks, launched_device(config))


def on_ray(workers: int, gpu: bool) -> str:
    """A rank for each worker. They take the nodes in turns, so that the links between the nodes are used."""
    nodes = ray_nodes()
    slots = [(node, local) for local in range(workers) for node in nodes if local < node.slots(gpu)][:workers]
    address = cluster.connect().util.get_node_ip_address()
    with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
        store: Callable[[], dist.Store] = partial(_file_store, f"{folder}/store")
        if not ipaddress.ip_address(address).is_loopback:  # a TCP store listens on every address
            server = dist.TCPStore(address, 0, is_master=True, wait_for_workers=False)
            store = partial(_tcp_store, address, server.port)
        devices = [f"cuda:{local}" if gpu else "cpu" for _, local in slots]
        calls = [partial(_ray_rank, store, rank, workers, device) for rank, device in enumerate(devices)]
        found, slow = on_nodes(zip((node for node, _ in slots), calls, strict=True))[0]
    if slow:
        raise Degraded(found)
    return found


def _file_store(path: str) -> dist.Store:
    return dist.FileStore(path)


def _tcp_store(address: str, port: int) -> dist.Store:
    return dist.TCPStore(address, port)


def _ray_rank(store: Callable[[], dist.Store], rank: int, size: int, device: str) -> tuple[str, bool]:
    ranks = Ranks(torch.device("cpu"), rank, size)
    ranks.join(0, store())
    try:
        return _measure(ranks, torch.device(device)), False
    except Degraded as warning:
        return str(warning), True
    finally:
        ranks.leave()


def _measure(ranks: Ranks, device: torch.device) -> str:
    """The ranks have met on their CPUs. The figure is the bus bandwidth, which does not depend on their number."""
    backend = "nccl" if device.type == "cuda" else "gloo"
    if backend == "nccl":
        torch.cuda.set_device(device)
    group: Any = dist.new_group(backend=backend)
    values = torch.ones(BYTES[device.type] // 4, device=device)
    dist.all_reduce(values, group=group)  # the first makes the connections
    if not (values == ranks.size).all() and ranks.size > 1:
        raise TigerError(f"A sum over {ranks.size} ranks came out wrong.")
    began = time.perf_counter()
    for _ in range(ROUNDS):
        dist.all_reduce(values, group=group)
    values[0].item()  # waits for the device
    rate = 2 * (ranks.size - 1) / ranks.size * values.nbytes * ROUNDS / (time.perf_counter() - began)
    if ranks.size == 1:
        return f"{backend} starts, with one rank"
    found = f"{rate / 1e9:.2f} GB/s among {ranks.size} ranks, over {backend}"
    if backend == "nccl" and rate < SLOW_BYTES_PER_SECOND:
        raise Degraded(
            f"{found}, so the GPUs will wait for gradients. With NCCL_DEBUG=INFO, `NET/Socket` means that NCCL uses "
            "TCP: install libibverbs, and give the job its RDMA devices."
        )
    return found
