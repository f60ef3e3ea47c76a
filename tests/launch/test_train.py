import re

import pytest

from tests.making import BIN, PLUGIN, ROOT, SHORT, logged, refusal, run_process, tiger, wait_until
from tests.servers import free_ports
from tests.slurm import slurm
from tests.tracked import history, only_run
from tests.wheel import install
from tiger_gan.pipeline.distributed import cluster
from tiger_gan.pipeline.runs.run import Run


def losses(run):
    return [record["loss/d"] for record in logged(run)]


def test_torchrun_gives_the_single_processs_losses_with_a_plugin(shards, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", cluster.loopback_collectives()["GLOO_SOCKET_IFNAME"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")  # a dependency installs a package named `tests`
    launcher = [BIN / "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", *free_ports(1)]
    flags = (*SHORT, PLUGIN, "--train.steps", 3, "--data", shards, "--run")
    # Without the `--`, torchrun takes `--run` for its own `--run-path`.
    done = run_process(*launcher, "--", "launch/train.py", *flags, tmp_path / "run", cwd=ROOT)
    assert "in a world of 2" in done.stderr
    tiger("train", *flags, tmp_path / "alone")
    for key in ("loss/d", "loss/smooth", "grad_norm/g"):
        found, alone = ([record[key] for record in logged(tmp_path / run)] for run in ("run", "alone"))
        assert found == pytest.approx(alone, rel=1e-4)


TWO = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_SIZE": "2", "CROSS_SIZE": "1"}


@pytest.mark.parametrize(
    ("environment", "flags", "message"),
    [
        ({**TWO, "SLURM_JOB_NUM_NODES": "2"}, [], "allocated 2 node(s), but the world is 2 rank(s) on 1"),
        ({"SLURM_JOB_NUM_NODES": "2"}, [], "can be shared by 1, 2 ranks"),
        ({**TWO, "SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "8"}, [], "with 8 GPUs"),
        ({**TWO, "WORLD_SIZE": "3"}, [], "Use 1, 2 workers"),
        (TWO, ["--parallel.workers", 1], "the launcher started 2"),
    ],
)
def test_a_world_other_than_the_allocated_one_is_refused(shards, tmp_path, monkeypatch, environment, flags, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert message in refusal("train", *SHORT, "--data", shards, "--run", tmp_path, *flags)
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_wheels_sbatch_job_on_two_nodes_is_signalled_requeues_and_is_scored(shards, images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    run, log = folder / "my run", folder / "job.log"
    command = ("--config", "tiny", "--train.steps", 40, "--checkpoint.every", 99, "--data", shards, "--run")
    with slurm(folder, install(folder)) as do:
        do("tiger", "scripts")

        def state(job):
            return re.search(r"JobState=(\w+)", do("scontrol", "show", "job", job))[1]

        def ends_well(job):
            wait_until(lambda: state(job) in ("COMPLETED", "FAILED"), 300, 0.5)
            assert state(job) == "COMPLETED", log.read_text()

        submit = ("sbatch", "--parsable", "--output", log)
        job = do(*submit, "--nodes", 2, "launch/train.sbatch", *command, run, "--parallel.backend", "deepspeed")
        wait_until(lambda: Run(str(run)).has_checkpoint(0) or state(job) == "FAILED", 300, 0.2)
        do("scancel", "--batch", "--signal", "USR1", job)
        wait_until(lambda: state(job) in ("PENDING", "FAILED", "COMPLETED"), 300, 0.5)
        assert state(job) == "PENDING", log.read_text()
        assert 0 < (stopped := Run(str(run)).latest_step()) < 40
        # slurmd refuses a credential from the very second in which it revoked the job's last one.
        do("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        ends_well(job)
        ends_well(do(*submit, "launch/eval.sbatch", run, "--data", images))
    assert log.read_text().count("in a world of 2") == 2
    assert "commit" not in Run(str(run)).facts()["code"]  # as a checkout's code would
    assert [step for step, _ in history(*only_run(run), "eval/fd_dinov2")] == [0, stopped, 40]
    assert [record["step"] for record in logged(run)] == list(range(1, 41))
    tiger("train", *command, folder / "whole", "--train.steps", 10)  # later, the GAN has magnified the rounding
    assert losses(run)[:10] == pytest.approx(losses(folder / "whole"), rel=1e-3)


def test_the_sbatch_jobs_get_memory_and_cpus(tmp_path_factory):
    with slurm(folder := tmp_path_factory.mktemp("slurm")) as do:
        for script, cpus, memory in (("train", 8, "64G"), ("eval", 8, "32G")):
            job = do("sbatch", "--parsable", "--output", folder / "job.log", f"launch/{script}.sbatch", "--help")
            wait_until(lambda job=job: "JobState=PENDING" not in do("scontrol", "show", "job", job), 60, 0.2)
            assert f"TRES=cpu={cpus},mem={memory}," in do("scontrol", "show", "job", job)
