import os

import pytest
import torch

from tests.making import SHORT, put, refusal, tiger
from tiger_gan import TigerError
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.distributed import cluster
from tiger_gan.pipeline.distributed.launcher import join_world, launched_device
from tiger_gan.pipeline.distributed.ranks import Ranks
from tiger_gan.pipeline.jobs import training
from tiger_gan.pipeline.jobs.devices import needs_gpu, why_no_gpu
from tiger_gan.pipeline.runs.run import Run

LARGE = (*SHORT, "--train.steps", 10**7)
LAUNCHED = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
RAY_TRIAL = ["--model.size=64", "--model.width=8", "--train.batch_size=16", "--train.steps=4"]


def test_only_the_recipes_for_gpus_need_one(tmp_path):
    run = Run(str(tmp_path))
    for recipe in ("cc12m", "coco", "cub", "small", "dfgan_coco", "dfgan_cub"):
        assert needs_gpu(load_config(recipe), run)
        assert not needs_gpu(load_config(recipe, ["--train.device=cpu"]), run)
    for recipe, flags in (("demo", []), ("demo", ["--train.steps=2000"]), ("tiny", []), ("cc12m", RAY_TRIAL)):
        assert not needs_gpu(load_config(recipe, flags), run)


def test_only_the_steps_that_are_left_count(tmp_path):
    run = Run(str(put(tmp_path, {"checkpoints/00001990/checkpoint.json": "{}"})))
    assert not needs_gpu(load_config("small"), run)


@pytest.mark.parametrize("launched", [{}, {**LAUNCHED, "RANK": "0"}, LAUNCHED], ids=["alone", "rank 0", "rank 1"])
def test_a_large_job_refuses_a_cpu(shards, tmp_path, monkeypatch, launched):
    monkeypatch.setattr(os, "environ", {**os.environ, **launched})
    message = refusal("train", *LARGE, "--data", shards, "--run", tmp_path / "run")
    assert "sized for GPUs" in message
    assert "--train.device cpu" in message
    assert not list(tmp_path.iterdir())


@pytest.mark.ray
def test_a_large_job_or_sweep_refuses_a_ray_without_gpus_before_sharding(images, tmp_path):
    sources, table = ("--source", images, "--eval_source", images), "base: tiny\nrows: {a: {}}"
    assert "no node of the Ray cluster has one" in refusal("pretrain", *LARGE, *sources, "--run", tmp_path / "run")
    sweep = ("sweep", put(tmp_path, {"t": table}) / "t", *sources, "--out", tmp_path / "run")
    assert "sized for GPUs" in refusal(*sweep, "--train.steps", 10**7)
    assert not (tmp_path / "run").exists()


def test_a_ray_worker_whose_torch_has_no_gpu_refuses(tmp_path):
    with pytest.raises(TigerError, match="sized for GPUs"):
        training._ray_worker(
            set(),
            load_config("cc12m"),
            None,
            Run(str(put(tmp_path, {"run.json": "{}"}))),
            (),
            Ranks(torch.device("cpu")),
        )


@pytest.mark.parametrize(
    ("cuda", "driver", "visible", "cause"),
    [
        (None, "580.65.06", "0", "is a CPU build"),
        ("13.0", "570.86.15", "0", "driver is 570.86.15, and this torch's CUDA 13.0 needs 580"),
        ("12.8", "570.86.15", "", "CUDA_VISIBLE_DEVICES is ''"),
        ("13.0", "580.65.06", "9", "CUDA_VISIBLE_DEVICES is '9'"),
        ("13.0", None, "0,1", "No GPU is visible"),
    ],
)
def test_the_likely_cause_is_named(tmp_path, monkeypatch, cuda, driver, visible, cause):
    if driver:
        (put(tmp_path, {"nvidia-smi": f"#!/bin/sh\necho {driver}; echo {driver}"}) / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert cause in why_no_gpu()


def test_the_cpu_is_used_when_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, **cluster.loopback_collectives()})
    for name, answer in (("is_available", True), ("device_count", 2), ("current_device", 0)):
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    auto, cpu = load_config("tiny"), load_config("tiny", ["--train.device=cpu"])
    assert [str(join_world(config).device) for config in (auto, cpu)] == ["cuda:0", "cpu"]
    os.environ.update(LAUNCHED)
    assert [str(launched_device(config)) for config in (auto, cpu)] == ["cuda:1", "cpu"]


def test_a_fine_tune_does_not_inherit_the_cpu(shards, tmp_path):
    tiger("train", *SHORT, "--train.steps", 1, "--train.device", "cpu", "--data", shards, "--run", tmp_path / "a")
    assert "sized for GPUs" in refusal("finetune", tmp_path / "a", shards, "--run", tmp_path / "b", *LARGE[-2:])
