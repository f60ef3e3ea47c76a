import json
import os
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests.making import ROOT, contents, evaluate, put, refusal, run_process, tiger
from tiger_gan import Tiger
from tiger_gan.pipeline.train.starting import tuning_config

DRAW = """
import sys
from tiger_gan import Tiger
from tiger_gan.pipeline.train.starting import tuning_config
Tiger.load("someone/birds").generate("a red bird", seed=4)[0].save("bird.png")
print(*{"ray", "deepspeed", "mlflow"} & set(sys.modules))
"""


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    tiger("export", trained, out := tmp_path_factory.mktemp("export") / "model", "--onnx")
    return out


def test_a_fresh_process_generates_the_runs_image_from_a_hub_id_with_no_cluster_library(trained, exported, tmp_path):
    repository = put(tmp_path / "hub/models--someone--birds", {"refs/main": "0" * 40})
    shutil.copytree(exported, repository / "snapshots" / ("0" * 40))
    environment = {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert run_process(sys.executable, "-c", DRAW, cwd=tmp_path, env=environment).stdout.strip() == ""
    expected = Tiger.load(trained).generate("a red bird", seed=4)[0]
    assert abs(np.asarray(Image.open(tmp_path / "bird.png")).astype(int) - expected).max() <= 1


@pytest.mark.parametrize("count", [1, 3])
def test_onnxruntime_generates_the_runs_image_as_the_card_says(trained, exported, count):
    model, card = Tiger.load(trained), (exported / "README.md").read_text()
    formula = card.partition("`numpy.random")[2].partition("`")[0]
    noise = [eval(f"numpy.random{formula}", {"numpy": np, "seed": seed}) for seed in range(count)]
    inputs = {"tokens": model.tokens(["a red bird"] * count).numpy(), "noise": np.array(noise, np.float32)}
    (found,) = onnxruntime.InferenceSession(exported / "model.onnx").run(["pictures"], inputs)
    assert abs(found.astype(int) - np.stack(model.generate("a red bird", count=count))).max() <= 1


def test_the_best_checkpoint_goes_with_its_scores_and_without_private_paths(trained, images, tmp_path):
    run, out = shutil.copytree(trained, tmp_path / "run"), tmp_path / "out"
    assert "has no scores" in refusal("export", run, out, "--best")
    protocol = {"samples": 77, "checkpoint": str(run)}
    results = {step: {"time": 1, "scores": {"fid": fid}, "protocol": protocol} for step, fid in ((3, 12.5), (6, 20))}
    tiger("export", put(run, {f"scores/1/{s:08d}.json": json.dumps(r) for s, r in results.items()}), out, "--best")
    card = (out / "README.md").read_text()
    assert all(part in card for part in ("after 3 steps", "| fid | 12.5 |", '"samples": 77'))
    assert not any(str(tmp_path).encode() in data for data in contents(out).values())
    assert (
        evaluate(out, "--data", images)["scores"] == evaluate(run / "checkpoints/00000003", "--data", images)["scores"]
    )
    assert "already holds something" in refusal("export", run, out)
    assert "only the averaged" in refusal("eval", out, "--data", images, "--eval.weights", "raw")


def test_a_mistyped_local_path_is_not_taken_for_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(put(tmp_path, {"runs/first/x": ""}))
    assert f"{tmp_path}/runs/frist does not exist" in refusal("export", "runs/frist", "out")


def test_a_released_run_exports(tmp_path):
    tiger("export", ROOT / "tests/released/1/run", tmp_path)
    found, expected = (
        Tiger.load(tmp_path).generate("a red bird", 1)[0],
        Image.open(ROOT / "tests/released/1/a-red-bird_seed1.png"),
    )
    assert abs(np.asarray(found).astype(int) - expected).max() <= 1


def test_an_export_names_no_file_to_run_and_no_folder_to_write_in(images, tmp_path):
    export = shutil.copytree(ROOT / "tests/released/1/export", tmp_path / "export")
    record = json.loads((export / "config.json").read_text())
    record["config"]["eval"] |= {"cache": str(tmp_path / "theirs"), "inception": str(export / "ema.safetensors")}
    put(export, {"config.json": json.dumps(record)})
    assert evaluate(export, "--data", images)["scores"]
    assert not (tmp_path / "theirs").exists()
    assert tuning_config(str(export), []).eval.inception is None
