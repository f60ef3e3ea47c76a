"""Starts processes in a moment, by forking them from one that has done the slow imports."""

import multiprocessing
import os
import pickle
import sys
from unittest import mock

import torch
import torch.distributed as dist

from tests.making import ROOT
from tiger_gan.pipeline import cli
from tiger_gan.pipeline.distributed import cluster
from tiger_gan.pipeline.distributed.ranks import Ranks

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "tests.preloaded"])


def _enter(environment, log, function, arguments):
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    if log:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    function(*arguments)


def fork(function, *arguments, log=None, **environment):
    process = CONTEXT.Process(
        target=_enter, args=({**os.environ, **environment}, log, function, arguments), daemon=True
    )
    path = f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}"
    with mock.patch.dict(os.environ, PYTHONPATH=path):  # for the server's imports, the first time
        process.start()
    return process


def fork_tiger(*words, log=None, **environment):
    return fork(cli.main, [str(word) for word in words], log=log, **environment)


def fork_launched(size, *words, port, log=None):
    """A command's ranks, with the variables that torchrun sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    places = [{**shared, **cluster.loopback_collectives(), "RANK": rank, "LOCAL_RANK": rank} for rank in range(size)]
    return [fork_tiger(*words, log=log, **{name: str(value) for name, value in place.items()}) for place in places]


def exit_codes(processes, seconds=300):
    try:
        for process in processes:
            process.join(seconds)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _rank(folder, rank, size, per_node, function, arguments):
    ranks = Ranks(torch.device("cpu"), rank, size, rank % per_node, per_node)
    ranks.join(60, dist.FileStore(str(folder / "store"), size))
    (folder / str(rank)).write_bytes(pickle.dumps(function(ranks, *arguments)))
    ranks.barrier()


def on_ranks(folder, size, function, *arguments, per_node=None):
    """What `function(ranks, *arguments)` returns on each rank."""
    folder.mkdir(exist_ok=True)
    place = cluster.loopback_collectives()
    processes = [
        fork(_rank, folder, rank, size, per_node or size, function, arguments, **place) for rank in range(size)
    ]
    assert exit_codes(processes) == [0] * size
    return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]
