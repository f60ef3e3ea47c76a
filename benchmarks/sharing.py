"""What is left of the speed when two cores have to be shared. Run it on a quiet Linux machine.

    python benchmarks/sharing.py loader SHARDS    four ranks under `deepspeed`, against the same with one torch thread
    python benchmarks/sharing.py demo             `tiger demo` beside one busy process, against the same alone

SHARDS holds images of 256 px. Each comparison is made in turns, within one job.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

BIN = Path(sys.executable).parent
RANKS, BATCH, TURNS = 4, 16, 3
LOADER_SECONDS, DEMO_STEPS = 3, 6  # in each turn


def loader(shards: str, folder: Path) -> None:
    (folder / "hosts").write_text(f"localhost slots={RANKS}\n")
    place = ["--hostfile", f"{folder}/hosts", "--no_ssh", "--node_rank", "0", "--master_addr", "127.0.0.1"]
    command = [f"{BIN}/deepspeed", *place, "--no_local_rank", __file__, "rank", shards, str(folder)]
    subprocess.run(command, stdout=sys.stderr, check=True)
    print((folder / "result.json").read_text())


def rank(shards: str, folder: Path) -> None:
    import torch
    import torch.distributed as dist

    from tiger_gan.pipeline.config.recipes import load_config
    from tiger_gan.pipeline.data.loader import batches
    from tiger_gan.pipeline.data.shards import Shards
    from tiger_gan.pipeline.distributed.cluster import loopback_collectives

    os.environ.update(loopback_collectives())
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(os.environ["RANK"]), world_size=RANKS)
    config = load_config("cc12m", ["--train.batch_size", str(RANKS * BATCH)])
    threads, rates = (torch.get_num_threads(), 1), torch.zeros(2)
    for turn in range(2 * TURNS):
        torch.set_num_threads(threads[turn % 2])  # which the threads of a new loader inherit
        running = batches(Shards(shards), config, 0, dist.get_rank(), RANKS)
        next(running)
        dist.barrier()
        began, images = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < LOADER_SECONDS:
            images += len(next(running)[0])
        rates[turn % 2] += images / seconds / TURNS / RANKS
    dist.all_reduce(rates)
    if dist.get_rank() == 0:
        launched, single = rates.tolist()
        found = {f"torch's {threads[0]} threads": round(launched), "one thread": round(single)}
        result = {"images_per_second_per_rank": found, "kept": round(launched / single, 2)}
        (folder / "result.json").write_text(json.dumps(result))
    dist.destroy_process_group()


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            yield process
        finally:
            process.terminate()


def demo(folder: Path) -> None:
    """Times training once the first score is in, so that scoring takes no part."""
    os.environ["OMP_NUM_THREADS"] = "2"  # Ray counts the machine's cores, and not those that it may use
    flags = ["--train.steps=9999", "--train.log_every=1", "--eval.samples=8", "--eval.metrics=fd_dinov2"]
    with running([f"{BIN}/tiger", "demo", "--out", str(folder), *flags]) as job:

        def lines(name: str, count: int) -> list[str]:
            path = folder / "run" / name
            while not path.exists() or path.read_text().count("\n") < count:
                if job.poll() is not None:
                    sys.exit("The demo ended early.")
                time.sleep(0.1)
            return path.read_text().split("\n")[:-1]

        lines("scores/1/00000000.json", 1)
        seconds = {"alone": 0.0, "beside a busy process": 0.0}
        for name in list(seconds) * 2:
            with nullcontext() if name == "alone" else running([sys.executable, "-c", "while True: pass"]):
                first = len(lines("metrics.jsonl", 1))  # the step that is under way
                records = lines("metrics.jsonl", first + DEMO_STEPS + 1)
            seconds[name] += json.loads(records[first + DEMO_STEPS])["time"] - json.loads(records[first])["time"]
    rates = {name: round(2 * DEMO_STEPS * BATCH / total, 1) for name, total in seconds.items()}
    kept = round(seconds["alone"] / seconds["beside a busy process"], 2)
    print(json.dumps({"images_per_second": rates, "kept": kept}))


def main() -> None:
    if sys.argv[1:2] == ["rank"]:
        return rank(sys.argv[2], Path(sys.argv[3]))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in ("OMP_NUM_THREADS", "OMP_WAIT_POLICY"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="tiger-") as folder:
        match sys.argv[1:]:
            case ["loader", shards]:
                loader(shards, Path(folder))
            case ["demo"]:
                demo(Path(folder))
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main()
