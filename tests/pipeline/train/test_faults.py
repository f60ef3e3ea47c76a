import os
import random
import shutil
import signal
import time
from contextlib import ExitStack

import pytest
import torch

from tests.checks import checksums
from tests.forking import exit_codes, fork_launched, fork_tiger, on_ranks
from tests.making import LEAST, ROOT, SHORT, logged, put, refusal, run_process, tiger, wait_until
from tests.servers import free_ports, mlflow_server, need_root
from tests.tracked import history, only_run
from tiger_gan import TigerError
from tiger_gan.pipeline import storage
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.shards import Shards
from tiger_gan.pipeline.runs.run import LogFollower, Run, find_checkpoint
from tiger_gan.pipeline.train import gan, loop

LONG = (*LEAST, "--train.steps", 100_000, "--checkpoint.every", 100_000)


def steps_logged(run):
    return [record["step"] for record in LogFollower(Run(str(run))).new_records()]


def copy_of(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("mlflow"))


def poison(monkeypatch, steps):
    def batches(shards, config, start, *arguments, real=loop.batches, **options):
        for number, batch in enumerate(real(shards, config, start, *arguments, **options), start + 1):
            yield batch._replace(noise=batch.noise * torch.nan) if number in steps else batch

    monkeypatch.setattr(loop, "batches", batches)


def test_a_skipped_step_is_reported_and_its_checkpoint_waits(shards, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, {3})
    tiger("train", *SHORT, "--data", shards, "--run", tmp_path, "--train.log_every", 3)
    assert [(record["step"], record["skipped_steps"]) for record in logged(tmp_path)] == [(3, 1), (4, 0), (6, 0)]
    assert all(0 < record["loss/d"] < 9 for record in logged(tmp_path))
    assert Run(str(tmp_path)).numbers("checkpoints") == [0, 4, 6]
    assert "Skipped 1 step(s) up to step 3" in capsys.readouterr().err


def test_a_streak_stops_the_run_on_its_last_good_checkpoint(trained, shards, tmp_path, monkeypatch):
    poison(monkeypatch, range(5, 99))
    message = refusal("train", *SHORT, "--data", shards, "--run", tmp_path, "--train.steps", 50, "--train.rescues", 0)
    assert "diverged: the 10 steps up to step 14" in message
    assert checksums(tmp_path) == checksums(trained / "checkpoints/00000003")


def test_a_collapsed_generator_is_reported_and_a_healthy_one_is_not(trained, shards, tmp_path, monkeypatch, capsys):
    def blank(*arguments, real=gan.build_generator):
        generator = real(*arguments)
        generator.to_rgb.weight.data.zero_()
        return generator

    monkeypatch.setattr(gan, "build_generator", blank)
    tiger("train", *SHORT, "--data", shards, "--run", tmp_path, "--train.steps", 1)
    assert "has collapsed: at step 1" in capsys.readouterr().err
    assert "has collapsed" in only_run(tmp_path)[1].data.tags["mlflow.note.content"]
    assert not (trained / "notes").exists()


@pytest.mark.parametrize("file", ["heads_adam.safetensors", "checkpoint.json"])
def test_a_damaged_newest_checkpoint_falls_back_and_says_so(trained, shards, tmp_path, capsys, file):
    run = copy_of(trained, tmp_path)
    os.truncate(run / "checkpoints/00000006" / file, 100)
    tiger("train", *SHORT, "--data", shards, "--run", run)
    assert f"00000006/{file} is missing or damaged, so the run goes on from step 3" in capsys.readouterr().err
    assert checksums(run) == checksums(trained)
    find_checkpoint(run).verify()


def test_a_run_with_no_whole_checkpoint_is_not_started_over(trained, shards, tmp_path):
    run = copy_of(trained, tmp_path)
    for path in run.glob("checkpoints/*/ema.safetensors"):
        path.unlink()
    assert "is missing or damaged" in refusal("train", *SHORT, "--data", shards, "--run", run)
    assert len(list(run.glob("checkpoints/*/checkpoint.json"))) == 3


def test_the_last_few_the_best_and_one_being_scored_are_kept(trained, shards, tmp_path):
    run = copy_of(trained, tmp_path)
    result = '{"time": 1, "scores": {"fd_dinov2": %d, "clip_score": %d}}'
    put(
        run,
        {
            "scores/1/00000003.json": result % (5, 0),
            "scores/1/00000006.json": result % (9, 1),
            "scoring/00000000.1": "",
        },
    )
    few = ("--checkpoint.keep", 2, "--checkpoint.history", "false")
    tiger("train", *SHORT, "--data", shards, "--run", run, "--train.steps", 15, *few)
    assert Run(str(run)).numbers("checkpoints") == [0, 3, 12, 15]


def test_term_to_one_rank_saves_and_ends_all_and_a_second_job_is_refused_meanwhile(shards, tmp_path):
    command = ("train", *LONG, "--data", shards, "--run", tmp_path)
    ranks = fork_launched(2, *command, port=free_ports(1)[0])
    wait_until(lambda: steps_logged(tmp_path))
    assert "Another job is using" in refusal(*command)
    ranks[1].terminate()
    assert exit_codes(ranks) == [75, 0]
    assert find_checkpoint(tmp_path).step == steps_logged(tmp_path)[-1] > 0
    assert only_run(tmp_path)[1].info.status == "KILLED"


def test_a_hung_rank_times_out_with_a_message(shards, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    ranks = fork_launched(
        2, "train", *LONG, "--data", shards, "--run", run, "--parallel.timeout", 15, port=free_ports(1)[0], log=log
    )
    wait_until(lambda: steps_logged(run))
    os.kill(ranks[1].pid, signal.SIGSTOP)
    codes = exit_codes(ranks[:1], 60)
    ranks[1].kill()
    assert codes == [1]
    assert "has finished no step for 15 s (its last was" in log.read_text()


def test_a_full_disk_stops_the_run_and_loses_nothing(trained, shards, tmp_path):
    need_root()
    size = sum(path.stat().st_size for path in trained.glob("checkpoints/0000000[03]/*"))
    run_process("mount", "-t", "tmpfs", "-o", f"size={size + 3_000_000}", "tmpfs", tmp_path)
    try:
        command = ("train", *SHORT, "--data", shards, "--run", tmp_path)
        assert "No space left on device" in refusal(*command)
        assert find_checkpoint(tmp_path).step < 6
        run_process("mount", "-o", "remount,size=200m", tmp_path)
        tiger(*command)
        assert checksums(tmp_path) == checksums(trained)
        assert history(*only_run(tmp_path), "loss/d") == [(r["step"], r["loss/d"]) for r in logged(trained)]
    finally:
        run_process("umount", "--lazy", tmp_path)


@pytest.mark.long
def test_kills_and_outages_leave_the_unbroken_runs_weights_and_curves(s3_server, bucket, shards, tmp_path):
    for name in storage.sizes(str(shards)):
        storage.write(f"{bucket}/shards/{name}", (shards / name).read_bytes())
    (port,), run, rng = free_ports(1), Run(f"{bucket}/run"), random.Random(0)
    settings = ("train", *LEAST, "--checkpoint.every", 2, "--train.crop", 0.85)
    command = (*settings, "--data", f"{bucket}/shards", "--run", run.root, "--tracking.uri", f"http://127.0.0.1:{port}")
    endless, log, torn = (*command, "--train.steps", 9999), tmp_path / "log", 0

    def unfinished():
        return [number for number in run.numbers("checkpoints")[-1:] if not run.has_checkpoint(number)]

    def moves(process, steps):
        before = run.latest_step() or 0
        wait_until(lambda: (run.latest_step() or 0) >= before + steps or not process.is_alive(), every=0.2)

    with ExitStack() as mlflow:
        for kill in range(30):
            if kill >= 7 and torn:
                break
            if kill == 2:  # MLflow is down at first, comes up, and goes down again in the middle of a job
                mlflow.enter_context(mlflow_server(tmp_path, port))
            process = fork_tiger(*endless, log=log)
            if kill == 3:
                moves(process, 2)
                s3_server.restart()
                moves(process, 4)
            elif kill == 6:
                moves(process, 2)
                mlflow.close()
                moves(process, 2)
            elif kill % 3 == 1:
                moves(process, 2)
                wait_until(unfinished, every=0.01)
            else:
                time.sleep(rng.uniform(0.3, 2))
            assert process.is_alive(), log.read_text()[-3000:]
            process.kill()
            process.join()
            torn += len(unfinished())
    assert torn

    last = ("--train.steps", run.latest_step() + 3)
    with mlflow_server(tmp_path, port) as uri:
        unbroken = fork_tiger(*settings, "--data", shards, "--run", tmp_path / "whole", *last)
        assert exit_codes([fork_tiger(*command, *last, log=log), unbroken]) == [0, 0]
        assert checksums(run.root) == checksums(tmp_path / "whole")
        assert steps_logged(run.root) == steps_logged(tmp_path / "whole")
        client, tracked = only_run(uri)
        for key in tracked.data.metrics:
            found = history(client, tracked, key)
            assert [number for number, _ in found] == steps_logged(run.root)
            assert key.startswith("speed/") or found == [(r["step"], r[key]) for r in logged(tmp_path / "whole")]
        assert "loss/g" in tracked.data.metrics


def train_on_its_own_data(ranks, folders, run):
    with pytest.raises(TigerError, match="see different samples"):
        loop.train(load_config("tiny"), Shards(folders[ranks.rank]), Run(run), (), ranks)
    return True


def test_ranks_that_see_different_data_do_not_train(shards, tmp_path):
    folders = str(shards), str(ROOT / "tests/released/1/shards")
    assert (
        on_ranks(tmp_path, 2, train_on_its_own_data, folders, str(put(tmp_path / "run", {"run.json": ""})))
        == [True] * 2
    )
