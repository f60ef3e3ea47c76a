from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from tests.making import BIN, SHORT, contents, logged, put, run_process, sample_tar, shard, tiger, wait_until
from tests.servers import kill_tree, ray_head, ray_node, started
from tests.tracked import history, only_run
from tiger_gan import TigerError
from tiger_gan.pipeline import cluster
from tiger_gan.pipeline.recipes import load_config
from tiger_gan.pipeline.run import Run


@pytest.mark.parametrize(
    ("gpus", "flags", "workers"),
    [
        ([8, 8], [], 16),
        ([8, 8], ["--eval.gpus=1"], 8),
        ([8, 4], [], 8),
        ([8] * 20, [], 64),
        ([8, 8], ["--parallel.workers=32", "--parallel.min_workers=4"], 16),
        ([8, 8], ["--parallel.workers=32"], None),
        ([1], ["--eval.gpus=1"], None),
    ],
)
def test_the_largest_allowed_size_that_fits_is_taken(monkeypatch, gpus, flags, workers):
    cluster.connect()
    from tiger_gan.pipeline.train import on_ray

    nodes = [{"Alive": True, "Resources": {"CPU": 64, "GPU": count}} for count in gpus]
    nodes += [{"Alive": True, "Resources": {"CPU": 4}}, {"Alive": False, "Resources": {"CPU": 64, "GPU": 64}}]
    monkeypatch.setattr(on_ray, "ray", SimpleNamespace(nodes=lambda: nodes))
    if workers:
        assert on_ray.place(load_config("cc12m", flags)) == on_ray.Placement(workers, gpu=True, cpus=1)
    else:
        with pytest.raises(TigerError, match="can be shared by 1, 2, 4, 8, 16, 32, 64"):
            on_ray.place(load_config("cc12m", flags))


@pytest.mark.long
def test_a_job_grows_saves_on_term_and_resumed_outlives_a_worker_and_a_node(shards, tmp_path):
    folder, log = tmp_path / "run", tmp_path / "log"
    run, command = Run(str(folder)), ["train", *SHORT, "--data", shards, "--run"]
    elastic = ["--parallel.workers", 2, "--parallel.min_workers", 1, "--parallel.backend", "fsdp"]

    def sizes():
        return [int(line.split()[1]) for line in log.read_text().splitlines() if line.startswith("Starting")]

    def trains(starts):
        wait_until(lambda: len(sizes()) >= starts or job.poll() is not None, 600, 0.2)
        before = len(logged(folder)) if (folder / "metrics.jsonl").exists() else 0
        wait_until(lambda: (run.latest_step() or 0) > before or job.poll() is not None, 600)
        assert job.poll() is None, log.read_text()

    with ray_head(tmp_path, cpus=1) as (environment, address), ExitStack() as stack:
        driver, joined = [BIN / "tiger", *command, folder, *elastic], {**environment, "RAY_ADDRESS": address}
        job = stack.enter_context(started([*driver, "--train.steps", 9999], log, env=joined))
        trains(1)
        node = stack.enter_context(ray_node(tmp_path, environment, address))
        trains(2)
        job.terminate()
        assert job.wait(120) == 75
        assert run.latest_step() == logged(folder)[-1]["step"]

        tars = put(tmp_path / "tars", {f"{n}.tar": sample_tar(range(9 * n, 9 * n + 9)) for n in range(6)})
        run_process(BIN / "tiger", "shard", tars, tmp_path / "on two nodes", "--size", 64, env=joined)
        assert contents(tmp_path / "on two nodes") == contents(shard(tars, tmp_path / "on one"))

        last = ["--train.steps", run.latest_step() + 30]
        job = stack.enter_context(started([*driver, *last], log, env=joined))
        trains(3)
        (worker,) = [p for p in psutil.Process(node.pid).children(True) if "RayTrainWorker" in " ".join(p.cmdline())]
        worker.kill()
        trains(4)
        kill_tree(node)
        assert job.wait(400) == 0, log.read_text()
    assert (sizes()[:4], sizes()[-1]) == ([1, 2, 2, 2], 1)
    tiger(*command, tmp_path / "whole", "--train.steps", 10)
    found, whole = history(*only_run(folder), "loss/d"), logged(tmp_path / "whole")
    assert [step for step, _ in found] == [record["step"] for record in logged(folder)] == list(range(1, last[1] + 1))
    # A GAN magnifies rounding, so only the first steps can be held to the single process's.
    assert [loss for _, loss in found[:10]] == pytest.approx([record["loss/d"] for record in whole], rel=1e-3)
