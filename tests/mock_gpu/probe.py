"""Takes steps under each backend on the mock, and prints as JSON what the last one cost the host."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser
from pathlib import Path

import torch
import torch.distributed as dist
from torch._prims_common import suggest_memory_format

from tests.mock_gpu import mock_environment
from tiger_gan import Tiger
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.loader import Batch
from tiger_gan.pipeline.data.tokens import padded
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.inference import sampler
from tiger_gan.pipeline.networks.fastpath import FastPath
from tiger_gan.pipeline.networks.pretrained import load_frozen
from tiger_gan.pipeline.train.gan import Gan
from tiger_gan.pipeline.train.step_check import made_up_batch

BACKENDS = {"ddp": [], "fsdp": ["--parallel.backend=fsdp"]}
BACKENDS |= {f"zero{stage}": ["--parallel.backend=deepspeed", f"--parallel.zero_stage={stage}"] for stage in (1, 2, 3)}
COUNTS = ("launches", "syncs", "collectives")
TIMEOUT = 4000
SIZE = int(os.environ.get("MOCK_RANKS", 2))
cudnn_attention_lengths = set()


def count(name):
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), name).value


def replace_cudnn():
    """Its operators give empty tensors of the right shapes and layouts."""

    def by_meta(name):
        def meta(value):
            is_tensor = isinstance(value, torch.Tensor)
            return (
                torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
                if is_tensor
                else value
            )

        def empty(result, arguments):
            like = arguments[0]
            if not isinstance(result, torch.Tensor):
                return result
            if "convolution" in name and result.ndim == 4:
                layouts = set(map(suggest_memory_format, arguments[1:3] if "backward" in name else arguments[:2]))
                layout = torch.channels_last if torch.channels_last in layouts else torch.contiguous_format
                return torch.empty(result.shape, dtype=result.dtype, device=like.device, memory_format=layout)
            return torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=like.device)

        def operator(*arguments, **options):
            if name.endswith("attention"):
                cudnn_attention_lengths.add(arguments[0].shape[2])
            results = getattr(torch.ops.aten, name)(*map(meta, arguments), **options)
            if isinstance(results, torch.Tensor):
                return empty(results, arguments)
            return tuple(empty(result, arguments) for result in results)

        return operator

    library = torch.library.Library("aten", "IMPL")
    for name in ("convolution", "_scaled_dot_product_cudnn_attention"):
        for direction in (name, f"{name}_backward"):
            library.impl(direction, by_meta(direction), "CUDA")
    return library


def take_steps(config, ranks):
    frozen, unaligned = load_frozen(config), set()
    gan = Gan(config, frozen, ranks)
    for network in (gan.learners["generator"].module, gan.learners["heads"].module):
        network.register_forward_pre_hook(
            lambda module, _: unaligned.update(name for name, p in module.named_parameters() if p.data_ptr() % 16)
        )
    seconds, encoded, read = [], [], []
    gan.encode = lambda batch, real=gan.encode: encoded.append(real(batch)) or encoded[-1]
    gan.update = lambda parts, skipped, real=gan.update: read.append(parts[0]) or real(parts, skipped)
    for step in range(1, 7):
        batch = made_up_batch(config, config.train.batch_size // ranks.size, frozen.text)
        batch = Batch(*(t.pin_memory() for t in batch._replace(tokens=padded(batch.tokens, 40 + step))))
        before, began = list(map(count, COUNTS)), time.process_time()
        with torch._dynamo.config.patch(error_on_recompile=step > 1):
            gan.step(batch, step)
        seconds.append(time.process_time() - began)
    report = {name: count(name) - earlier for name, earlier in zip(COUNTS, before, strict=True)}
    report["reads_the_encoders_own_output"] = read[-1].sentence.data_ptr() == encoded[-1].sentence.data_ptr()
    gan.state()
    gan.close()
    return {**report, "host_milliseconds": 1000 * min(seconds), "unaligned": sorted(unaligned)}


def generate_from_threads(config, device):
    frozen = load_frozen(config)
    weights = Gan(config, frozen, Ranks(device), path=FastPath()).state()["ema"]
    sampler.verified = lambda path, *_: (path, None)  # the mock has no values to compare
    tiger = Tiger.from_weights(config, weights, frozen.text, device, FastPath(graphs=True))
    tiger.generate("a bird")
    (thread := threading.Thread(target=tiger.generate, args=["a bird"])).start()
    thread.join()
    before = count("launches")
    tiger.generate("a train")
    return count("launches") - before


def main():
    parser = ArgumentParser()
    parser.add_argument("--config", default="tiny")
    parser.add_argument("--backends", default=",".join(BACKENDS))
    args, flags = parser.parse_known_args()
    from deepspeed.runtime.zero import partitioned_param_coordinator

    partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda *_: None
    _library, rank = replace_cudnn(), int(os.environ["RANK"])
    ranks = Ranks(torch.device("cuda", 0), rank, SIZE, local_size=SIZE)  # one node: every mock group is the world
    ranks.join(TIMEOUT, dist.FileStore(os.environ["MOCK_STORE"], SIZE))
    report = {
        name: take_steps(load_config(args.config, flags + BACKENDS[name]), ranks) for name in args.backends.split(",")
    }
    report["launches_for_an_image"] = generate_from_threads(load_config("tiny"), ranks.device)
    groups = [group for group in dist.distributed_c10d._world.pg_map if dist.get_backend(group) == "nccl"]
    report["timeouts"] = [group._get_backend(ranks.device).options._timeout.total_seconds() for group in groups]
    report |= {name: count(name) for name in ("captured_collectives", "handles_made_in_capture")}
    if not ranks.rank:
        print(json.dumps({**report, "cudnn_attention_lengths": sorted(cudnn_attention_lengths)}), flush=True)
    ranks.barrier()
    os._exit(0)


if __name__ == "__main__":
    if "libcuda" in os.environ.get("LD_PRELOAD", ""):
        main()
    with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        environment = {**mock_environment(Path(folder)), "MOCK_STORE": f"{folder}/store"}
        ranks = [subprocess.Popen(command, env={**environment, "RANK": str(rank)}) for rank in range(SIZE)]
        status = os.wait()[1]
        for rank in ranks:
            rank.kill()
        sys.exit(bool(status))
