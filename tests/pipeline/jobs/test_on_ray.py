import pickle
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
from mlflow import MlflowClient

from tests.forking import exit_codes, fork_tiger
from tests.making import SHORT, contents, logged, put, sample_tar, shard, wait_until
from tests.servers import kill_tree, ray_head, ray_node
from tests.tracked import history
from tiger_gan import TigerError
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.distributed import cluster
from tiger_gan.pipeline.runs.run import Run


@pytest.fixture
def on_ray():
    cluster.connect()
    from tiger_gan.pipeline.jobs import on_ray

    return on_ray


@pytest.fixture
def with_gpus(on_ray, monkeypatch):
    def pretend(gpus):
        nodes = [{"Alive": True, "Resources": {"CPU": 64, "GPU": count}} for count in gpus]
        nodes += [{"Alive": True, "Resources": {"CPU": 4}}, {"Alive": False, "Resources": {"CPU": 64, "GPU": 64}}]
        monkeypatch.setattr(on_ray, "ray", SimpleNamespace(nodes=lambda: nodes))

    return pretend


@pytest.mark.parametrize(
    ("gpus", "flags", "workers", "idle"),
    [
        ([8, 8], [], 16, 0),
        ([8, 8, 1], ["--eval.gpus=1"], 16, 0),
        ([8, 8], ["--eval.gpus=8"], 8, 0),
        ([8, 8], ["--eval.gpus=1", "--parallel.workers=8"], 8, 7),
        ([8, 4], [], 8, 4),
        ([8] * 20, [], 64, 96),
        ([8, 8], ["--parallel.workers=32", "--parallel.min_workers=4"], 16, 0),
    ],
)
@pytest.mark.ray
def test_the_largest_allowed_size_that_fits_is_taken(on_ray, with_gpus, gpus, flags, workers, idle):
    with_gpus(gpus)
    assert on_ray.place(load_config("cc12m", flags)) == on_ray.Placement(workers, gpu=True, cpus=1, idle=idle)


@pytest.mark.parametrize(
    ("gpus", "flags", "message"),
    [
        ([8, 8], ["--parallel.workers=32"], "can be shared by 1, 2, 4, 8, 16, 32, 64"),
        ([1], ["--eval.gpus=1"], "can be shared by 1, 2, 4, 8, 16, 32, 64"),
        ([8, 8], ["--eval.gpus=1"], "8 GPUs would train in place of 16, and 7 would be idle"),
        ([8, 8], ["--eval.gpus=1", "--parallel.workers=16", "--parallel.min_workers=8"], "7 would be idle"),
    ],
)
@pytest.mark.ray
def test_a_size_that_does_not_fit_or_that_scoring_would_cut_is_refused(on_ray, with_gpus, gpus, flags, message):
    with_gpus(gpus)
    with pytest.raises(TigerError, match=message):
        on_ray.place(load_config("cc12m", flags))


@pytest.mark.ray
def test_a_job_that_loses_a_gpu_goes_on_and_notes_the_idle_ones(on_ray, with_gpus, monkeypatch, tmp_path):
    run, sizes = Run(str(tmp_path)), []

    def attempt(loop, config, run, placement):
        sizes.append(placement.workers)
        with_gpus([8, 8])

    with_gpus([8, 8, 1])
    monkeypatch.setattr(on_ray, "_try", attempt)
    monkeypatch.setattr(on_ray, "stop_is_wanted", lambda: len(sizes) == 2)
    on_ray.train_on_ray(None, load_config("cc12m", ["--eval.gpus=1"]), run)
    assert sizes == [16, 8]
    (note,) = map(run.read_note, run.numbers("notes"))
    assert note.startswith("7 of the cluster's GPUs are idle, while 8 train.")


@pytest.mark.ray
def test_the_cpu_is_taken_when_asked_for_though_there_are_gpus(on_ray, with_gpus):
    with_gpus([8, 8])
    config = load_config("tiny", ["--train.device=cpu", "--parallel.workers=2"])
    assert on_ray.place(config) == on_ray.Placement(2, gpu=False, cpus=64)


@pytest.mark.ray
def test_ray_trains_folder_needs_no_right_beyond_the_runs_prefix(on_ray, bucket, s3_rule):
    prefix = bucket.rpartition("/")[2]
    s3_rule(lambda request: prefix not in request.path and (403, "AccessDenied", {}))
    filesystem = pickle.loads(pickle.dumps(on_ray.scratch_filesystem(bucket)))  # as a worker gets it
    settings = on_ray.RunConfig(name="try", storage_path=bucket.removeprefix("s3://"), storage_filesystem=filesystem)
    assert settings.storage_context.experiment_fs_path == f"tests/{prefix}/try"
    assert storage.names(f"{bucket}/try")


@pytest.mark.long
def test_a_job_is_rescued_outlives_a_worker_grows_outlives_a_node_and_saves_on_term(shards, tmp_path, monkeypatch):
    folder, log = tmp_path / "run", tmp_path / "log"
    monkeypatch.setenv("TROUBLED_RUN", str(folder))
    run, command = Run(str(folder)), ["train", *SHORT, "--data", shards, "--train.steps", 9999]
    command += ["--losses.mine.function", "tests.troubled:diverging", "--parallel.backend", "fsdp", "--run"]
    elastic = ["--parallel.workers", 2, "--parallel.min_workers", 1]

    def sizes():
        return [int(line.split()[1]) for line in log.read_text().splitlines() if line.startswith("Starting")]

    def trains(starts):
        wait_until(lambda: len(sizes()) >= starts or not job.is_alive(), 600, 0.2)
        before = run.latest_step() or 0
        wait_until(lambda: (run.latest_step() or 0) > before or not job.is_alive(), 600, 0.2)
        assert job.is_alive(), log.read_text()

    log.touch()
    with ray_head(tmp_path, cpus=1) as (environment, address), ExitStack() as stack:
        joined = {**environment, "RAY_ADDRESS": address}
        job = fork_tiger(*command, folder, *elastic, log=log, **joined)
        stack.callback(job.kill)
        trains(1)
        (worker,) = [p for p in psutil.Process().children(True) if p.name().startswith("ray::RayTrain")]
        worker.kill()
        trains(2)
        node = stack.enter_context(ray_node(tmp_path, environment, address))
        trains(3)
        kill_tree(node)
        wait_until(lambda: sizes()[-1] == 1 or not job.is_alive(), 600, 0.2)
        trains(len(sizes()))
        job.terminate()
        assert exit_codes([job]) == [75], log.read_text()
        stack.enter_context(ray_node(tmp_path, environment, address))
        tars = put(tmp_path / "tars", {f"{n}.tar": sample_tar(range(9 * n, 9 * n + 9)) for n in range(6)})
        assert exit_codes([fork_tiger("shard", tars, tmp_path / "on two nodes", "--size", 64, **joined)]) == [0]
    monkeypatch.setattr(cluster, "TaskPool", partial(cluster.TaskPool, small=True))
    assert contents(tmp_path / "on two nodes") == contents(shard(tars, tmp_path / "on one"))
    assert (sizes()[:3], sizes()[-1]) == ([1, 1, 2], 1)
    assert "The run goes back to step 0" in log.read_text()
    assert [(change.step, change.key) for change in run.latest().config.changes] == [(0, "train.reseed")]
    client = MlflowClient(f"sqlite:///{folder}/mlflow/mlflow.db")
    found = history(client, *client.search_runs(["1"], "attributes.run_name = 'run'"), "loss/d")
    steps = list(range(1, run.latest_step() + 1))
    assert [step for step, _ in found] == [record["step"] for record in logged(folder)] == steps
    assert exit_codes([fork_tiger(*command, tmp_path / "whole", "--train.steps", 10, "--train.reseed", 1)]) == [0]
    whole = [record["loss/d"] for record in logged(tmp_path / "whole")]
    assert [loss for _, loss in found[:3]] == whole[:3]  # one worker took these
    # A GAN magnifies rounding, so only the first steps can be held to the single process's.
    assert [loss for _, loss in found[:10]] == pytest.approx(whole, rel=1e-3)
