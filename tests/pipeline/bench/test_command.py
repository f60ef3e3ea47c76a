import json

import pytest
import torch

from tests.forking import exit_codes, fork_tiger
from tests.making import refusal, tiger
from tiger_gan.models import depthwise
from tiger_gan.pipeline.bench import checks, table, timing
from tiger_gan.pipeline.bench.projection import project
from tiger_gan.pipeline.recipes import load_config


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.05)
    monkeypatch.setattr(timing, "PHOTOGRAPHS", 20)
    monkeypatch.setattr(checks, "SHAPES", checks.SHAPES[-1:])


def test_every_stage_is_timed_and_the_recipe_projected(capsys):
    tiger("bench", "--config", "tiny", "--steps", 2, "--train.micro_batch", 8, "--plain", "--profile")
    report = json.loads(capsys.readouterr().out)
    assert (report["batch_size"], report["micro_batches"], report["steps"]) == (16, 2, 2)
    assert report["pictures_per_second"] == pytest.approx(16 / report["seconds_per_step"], rel=0.02)
    assert report["projection"][0]["hours"] == pytest.approx(20 * report["seconds_per_step"] / 3600, rel=0.02)
    assert report["scoring"]["pictures_per_second"].keys() == {"dino", "clip"}
    assert report["milliseconds"]["all"] > report["milliseconds"]["aten::convolution_backward"] > 0
    assert all(value > 0 for stage in ("drawing", "sharding", "loading") for value in report[stage].values())


def test_too_few_devices_for_the_batch_pay_for_drawing_twice(capsys):
    one, node, *_ = project(load_config("cc12m"), 0.05, 64, 0, seconds_to_draw=0.014)
    assert (one["pictures_per_second"], node["pictures_per_second"]) == pytest.approx((1000, 8 * 1280))
    tiger("bench", "--config", "tiny", "--only", "training")
    report = json.loads(capsys.readouterr().out)
    assert report["micro_batches"] == 1
    assert report["seconds_to_draw_again"] > 0


def test_a_projection_adds_the_exchange_to_the_step():
    one, node, many, _ = project(load_config("cc12m"), 0.05, 64, 400_000_000)
    assert (one["pictures_per_second"], one["global_batch"], many["global_batch"]) == (1280, 512, 4096)
    assert node["pictures_per_second"] == pytest.approx(512 / (0.05 + 1.75 * 0.002))
    assert many["hours"] == pytest.approx(642_688 * 512 / 4096 * (0.05 + 126 / 64 * 0.01) / 3600)


def test_the_table_comes_from_whole_jobs_and_says_what_did_not_end(capsys, monkeypatch):
    ran = []

    def forked(command, timeout, **_):
        """The command's own process, without its slow imports."""
        ran.append(command)
        if "drawing" in command:
            raise table.subprocess.TimeoutExpired(command, timeout)
        assert exit_codes([fork_tiger(*command[3:])]) == [0]
        return table.subprocess.CompletedProcess(command, 0, "")

    for name, value in {"WARM_STEPS": 1, "STEPS": 3, "LOG_EVERY": 1}.items():
        monkeypatch.setattr(table, name, value)
    monkeypatch.setattr(table.subprocess, "run", forked)
    monkeypatch.setattr(table, "ThreadPoolExecutor", lambda _, real=table.ThreadPoolExecutor: real(1))
    tiger("bench", "--config", "tiny", "--table")
    report = json.loads(capsys.readouterr().out)
    assert len(report["errors"]) == 5
    assert report["table"]["train, batch 64"]["pictures_per_second"] > 0 < report["table"]["train, batch 16"]["loss/d"]
    assert "did not end in time" in report["table"]["drawing"]["failed"]


def test_a_wrong_kernel_stops_it(monkeypatch):
    monkeypatch.setattr(
        depthwise, "_by_phases", lambda x, w, b, real=depthwise._by_phases: real(x, torch.flip(w, [2]), b)
    )
    assert "wrong on this machine: dilated in float32" in refusal("bench", "--config", "tiny", "--table")
