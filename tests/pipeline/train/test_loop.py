import json
import shutil

import pytest

from tests.checks import checksums
from tests.forking import exit_codes, fork_tiger
from tests.making import LEAST, SHORT, logged, put, refusal, tiger, wait_until
from tiger_gan.pipeline.runs.run import find_checkpoint


def losses(run):
    return [(record["step"], record["loss/d"], record["loss/g"]) for record in logged(run)]


def test_a_killed_run_that_accumulates_ends_bit_for_bit_as_an_unbroken_one(shards, tmp_path):
    command = ["train", *LEAST, "--train.steps", 16, "--checkpoint.every", 4, "--train.crop", 0.85]
    command += ["--train.micro_batch", 2, "--data", shards, "--run"]
    broken, metrics = tmp_path / "broken", tmp_path / "broken/metrics.jsonl"
    process = fork_tiger(*command, broken)
    wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") >= 5)
    process.kill()
    process.join()
    assert 0 < find_checkpoint(broken).step < 16
    assert exit_codes([fork_tiger(*command, run) for run in (broken, tmp_path / "whole")]) == [0, 0]
    assert checksums(broken) == checksums(tmp_path / "whole")
    assert losses(broken) == losses(tmp_path / "whole")


def test_half_written_files_are_not_resumed_from(trained, shards, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("mlflow"))
    (run / "checkpoints/00000006/checkpoint.json").unlink()
    put(
        run,
        {"checkpoints/00000006/ema.safetensors": "half", "metrics.jsonl": (run / "metrics.jsonl").read_text()[:700]},
    )
    assert find_checkpoint(run).step == 3
    tiger("train", *SHORT, "--data", shards, "--run", run)
    assert checksums(run) == checksums(trained)
    assert losses(run) == losses(trained)


def test_a_finished_run_can_be_made_longer(trained, shards, tmp_path):
    tiger("train", *SHORT, "--data", shards, "--run", tmp_path, "--train.steps", 2, "--train.log_every", 2)
    tiger("train", "--config", tmp_path / "config.yaml", "--data", shards, "--run", tmp_path, "--train.steps", 6)
    assert checksums(tmp_path) == checksums(trained)
    assert [record["step"] for record in logged(tmp_path)] == [2, 3, 4, 6]
    assert logged(tmp_path)[-1]["loss/d"] == pytest.approx(sum(r["loss/d"] for r in logged(trained)[4:]) / 2)


def test_another_tower_of_the_same_shape_is_refused(trained, shards, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("mlflow"))
    marker = run / "checkpoints/00000006/checkpoint.json"
    record = json.loads(marker.read_text())
    record["towers"]["dino"]["sha256"] = "0" * 64
    marker.write_text(json.dumps(record))
    assert "toy-vit.random here are not those" in refusal(
        "train", *SHORT, "--data", shards, "--run", run, "--train.steps", 7
    )


def test_progress_shows_speed_and_time_left(shards, tmp_path, capsys):
    tiger("train", *SHORT, "--data", shards, "--run", tmp_path)
    shown = capsys.readouterr()
    assert shown.out == ""
    assert all(part in shown.err for part in ("6/6", "<00:00", "images/s"))
