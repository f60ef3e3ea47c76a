import json
import os
import re
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from tokenizers import Tokenizer

from tests.making import ROOT, contents, evaluate, put, refusal, run_process, tiger
from tiger_gan import Tiger
from tiger_gan.models.recurrent import RecurrentText
from tiger_gan.pipeline.inference.onnx_example import Model
from tiger_gan.pipeline.inference.tokenizer_json import tokenizer_json
from tiger_gan.pipeline.train.starting import tuning_config

PROMPTS = [
    "",
    "A RED,\tunknown bird!!",
    "it's 12 caf\u00e9s, caf\u00e9",
    "word " * 99,
    "<PERSON> &amp; caf\u00c3\u00a9",
]
PROMPTS += ["\u9ce5 \U0001f426\u200d\u2b1b", "\u039f\u0394\u039f\u03a3", "\u201cas\u201d a_s <end_of_text> a"]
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


def test_the_folders_example_generates_the_runs_image_without_torch(trained, exported, tmp_path):
    blocked = put(tmp_path / "blocked", {f"{name}.py": "raise ImportError" for name in ("torch", "tiger_gan")})
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(blocked), *sys.path])}
    run_process(sys.executable, exported / "generate.py", "A red bird!", tmp_path / "a.png", 4, env=environment)
    model, light = Tiger.load(trained), Model(exported)
    assert abs(np.asarray(Image.open(tmp_path / "a.png")).astype(int) - model.generate("A red bird!", 4)[0]).max() <= 1
    light.config["eval"]["truncation"] = 0.5
    assert abs(np.asarray(light.generate("a", 1)).astype(int) - model.generate("a", 1, 1, 0.5)[0]).max() <= 1
    assert [light.tokens(prompt) for prompt in PROMPTS] == model.tokens(PROMPTS).tolist()
    assert [name for name, data in contents(exported).items() if re.search(rb"site-packages|sampler\.py", data)] == []


def test_attngans_tokenizer_is_exported_too():
    text = RecurrentText(["<end>", "a", "red", "bird", "caf", "word", "it", "s", "12"], 2, 2)
    tokenizer = Tokenizer.from_str(json.dumps(tokenizer_json(text))).compile()
    assert [tokenizer.encode(prompt).ids for prompt in PROMPTS] == text.tokenize(PROMPTS).tolist()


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
