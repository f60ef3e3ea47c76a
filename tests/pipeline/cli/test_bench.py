import json

import pytest

from tests.forking import exit_codes, fork_tiger
from tests.making import tiger
from tiger_gan.pipeline.bench import table, timing
from tiger_gan.pipeline.bench.projection import Costs, project
from tiger_gan.pipeline.config.recipes import load_config


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", 0.05)
    monkeypatch.setattr(timing, "PHOTOGRAPHS", 20)


def test_every_stage_is_timed_and_the_recipe_projected(capsys):
    tiger("bench", "--config", "tiny", "--steps", 2, "--train.micro_batch", 8, "--plain", "--profile")
    report = json.loads(capsys.readouterr().out)
    assert (report["batch_size"], report["micro_batches"], report["steps"]) == (16, 2, 2)
    assert report["pictures_per_second"] == pytest.approx(16 / report["seconds_per_step"], rel=0.02)
    assert report["projection"][0]["hours"] == pytest.approx(20 * report["seconds_per_step"] / 3600, rel=0.02)
    assert report["scoring"]["pictures_per_second"].keys() == {"dino", "clip"}
    assert report["milliseconds"]["all"] > report["milliseconds"]["aten::convolution_backward"] > 0
    assert all(value > 0 for stage in ("drawing", "sharding", "loading") for value in report[stage].values())


def test_too_few_devices_for_the_batch_pay_for_generating_twice(capsys):
    one, node, *_ = project(load_config("cc12m"), Costs({64: 0.05}, 0, regenerating=0.014 / 64))
    assert (one["pictures_per_second"], node["pictures_per_second"]) == pytest.approx((1000, 8 * 1280))
    tiger("bench", "--config", "tiny", "--only", "training")
    report = json.loads(capsys.readouterr().out)
    assert report["micro_batches"] == 1
    assert report["seconds_to_draw_again"] > 0


def test_a_projection_adds_the_exchange_to_the_step_and_never_beats_the_host():
    rows = project(load_config("cc12m"), Costs({64: 0.05, 16: 0.02}, 400_000_000, host=0.015))
    _, node, _, four, eight = (512 / row["pictures_per_second"] for row in rows)
    assert (node, four, eight) == pytest.approx((0.05 + 0.0035, 0.02 + 0.0035 + 0.001875, 0.015 + 0.0035 + 0.0021875))
    assert [row["batch_was_timed"] for row in rows] == [True, True, False, True, False]
    assert (rows[3]["efficiency"], rows[3]["hours"]) == pytest.approx((0.05 / 4 / four, 642_688 * four / 3600))


def test_the_table_comes_from_whole_jobs_and_says_what_did_not_end(capsys, monkeypatch):
    ran = []

    def forked(command, timeout, **_):
        """The command's own process, without its slow imports."""
        ran.append(command)
        if "drawing" in command:
            raise table.subprocess.TimeoutExpired(command, timeout)
        assert exit_codes([fork_tiger(*command[3:])]) == [0]
        return table.subprocess.CompletedProcess(command, 0, "")

    for name, value in {"WARM_STEPS": 1, "STEPS": 3, "LOG_EVERY": 1, "BATCH_SIZES": (16,)}.items():
        monkeypatch.setattr(table, name, value)
    monkeypatch.setattr(table.subprocess, "run", forked)
    monkeypatch.setattr(table, "ThreadPoolExecutor", lambda _, real=table.ThreadPoolExecutor: real(1))
    tiger("bench", "--config", "tiny", "--table")
    report = json.loads(capsys.readouterr().out)
    assert (
        report["table"]["train, batch 16"]["pictures_per_second"] == report["projection"][0]["pictures_per_second"] > 0
    )
    assert "did not end in time" in report["table"]["drawing"]["failed"]
