"""What only a real GPU can show. `make test-gpu` runs these, with the kernels' tests."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.checks import assert_near
from tests.making import random_batch, random_state
from tests.mock_gpu.probe import BACKENDS
from tiger_gan import Tiger
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.loader import Batch
from tiger_gan.pipeline.distributed import cluster
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.networks.fastpath import FastPath
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.train.gan import Gan
from tiger_gan.pipeline.train.step_check import checked_path

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it takes a GPU, and `make test-gpu`")
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
FLAGS = ["--train.crop=0.8", "--train.ema_ramp=1", "--train.compile=false", "--train.precision=fp32"]


def movement(ranks, *flags):
    """How far six steps take the weights. No step waits for the one before, and the fourth is not finite."""
    torch.backends.cudnn.allow_tf32 = False
    config = load_config("tiny", [*FLAGS, *flags])
    start = random_state(config, frozen := load_frozen(config))
    gan, batches = Gan(config, frozen, ranks, start), [random_batch(config, step) for step in range(1, 7)]
    batches[3].noise[-1] = torch.nan
    for step, batch in enumerate(batches, start=1):
        if ranks.device == GPU:
            torch.cuda._sleep(10**8)  # so that the host is well ahead, as in a large model's run
        gan.step(Batch(*(tensor.chunk(ranks.size)[ranks.rank].pin_memory() for tensor in batch)), step)
    end = gan.state()
    parts = ("generator", "heads", "ema") if end else ()
    return {part: torch.cat([(end[part][k] - start[part][k]).flatten() for k in end[part]]) for part in parts}


def assert_follows_the_cpu(found):
    for part, expected in movement(Ranks(CPU)).items():
        assert_near(found[part], expected, 0.05, part)


def with_a_group(rank, size, folder, flags):
    if size > 1:  # NCCL refuses two ranks on one GPU
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    (ranks := Ranks(GPU, rank, size)).join(120, dist.HashStore())
    found = movement(ranks, *flags)
    config = load_config("tiny", ["--train.compile=false", *flags])
    assert checked_path(config, load_frozen(config), ranks) == (FastPath(graphs=True, triton=True), None)
    if not rank:
        assert_follows_the_cpu(found)
    ranks.leave()


@pytest.mark.parametrize(("backend", "size"), [*((name, 1) for name in BACKENDS), ("ddp", 2), ("zero3", 2)])
def test_steps_under_a_backend_follow_the_cpu(backend, size, tmp_path, monkeypatch):
    for name, value in cluster.loopback_collectives().items():
        monkeypatch.setenv(name, value)
    torch.multiprocessing.spawn(with_a_group, (size, tmp_path, BACKENDS[backend]), size)


@pytest.mark.parametrize("flag", ["--train.cuda_graphs=false", "--train.micro_batch=8", "--train.compile=true"])
def test_steps_in_one_process_follow_the_cpu(flag):
    assert_follows_the_cpu(movement(Ranks(GPU), flag))


def test_images_generated_from_threads_follow_the_cpu():
    weights = random_state(config := load_config("tiny"), load_frozen(config))["ema"]
    fast, exact = (Tiger.from_weights(config, weights, load_frozen(config).text, device) for device in (GPU, CPU))
    jobs = [(f"a {'very ' * 8 * (i % 5)}red bird", i, (1, 5, 130)[i % 3]) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for job, images in zip(jobs, pool.map(lambda job: fast.generate(*job), jobs), strict=True):
            (last,) = exact.generate(job[0], job[1] + job[2] - 1)
            assert np.abs(np.asarray(images[-1]).astype(int) - last).mean() < 1.5
