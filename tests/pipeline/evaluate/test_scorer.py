import json
import shutil
import weakref

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageFilter

from tests.making import encoded, evaluate, image, image_folder, put, refusal, tiger, wait_until
from tiger_gan import Tiger
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.data.sources import open_source
from tiger_gan.pipeline.evaluate import reading, scorer, worker
from tiger_gan.pipeline.evaluate.pool import Pool, working
from tiger_gan.pipeline.runs.run import find_checkpoint

ALL = ("--metrics", "fd_dinov2,precision,recall,diversity,clip_score")


def test_scores_carry_their_protocol_and_ignore_the_batch_size(trained, images, monkeypatch):
    result = evaluate(trained, "--data", images, "--samples", 25, *ALL)
    protocol = result["protocol"]
    assert [protocol[key] for key in ("samples", "step", "weights", "truncation", "seed")] == [25, 6, "ema", None, 0]
    assert (protocol["reference"]["split"], protocol["reference"]["pictures"]) == ("test", 10)
    monkeypatch.setitem(worker.BATCH, "cpu", 7)
    monkeypatch.setattr(scorer, "CHUNK", 9)
    again = evaluate(trained, "--data", images, "--samples", 25, *ALL)
    assert again["protocol"] == protocol
    assert again["scores"] == pytest.approx(result["scores"], rel=1e-3)
    for key, value in (("weights", "raw"), ("truncation", 0.5), ("seed", 1)):
        other = evaluate(trained, "--data", images, "--samples", 25, f"--eval.{key}", value)
        assert other["protocol"][key] == value
        assert other["scores"]["fd_dinov2"] != again["scores"]["fd_dinov2"]


@pytest.mark.ray
def test_a_pool_gives_one_workers_result_though_one_of_it_dies(trained, images, tmp_path, monkeypatch):
    monkeypatch.setattr(scorer, "CHUNK", 16)
    config = load_config("tiny", ["--eval.samples=200", "--eval.workers=2", f"--eval.metrics={ALL[1]}"])
    source, checkpoint = open_source(str(images), "test"), find_checkpoint(trained)
    expected = scorer.Scorer(config, source, Pool(config), str(tmp_path / "a")).score(checkpoint)
    with working(config) as pool:
        judge = scorer.Scorer(config, source, pool, str(tmp_path / "b"))
        actors = wait_until(lambda: [p for p in psutil.Process().children(True) if p.name().startswith("ray::Worker")])
        assert len(actors) == 2
        monkeypatch.setattr(scorer.Progress, "show", lambda _, done: done == 32 and actors[0].kill())
        found = judge.score(checkpoint)
    assert not actors[0].is_running() or actors[0].status() == "zombie"
    assert (found["protocol"], found["scores"]) == (expected["protocol"], pytest.approx(expected["scores"], rel=1e-3))


def test_a_generator_that_generates_the_reference_scores_zero(trained, images, monkeypatch, tmp_path):
    def real(prompts):
        squares = (image(int(prompt.split()[-1])).crop((12, 0, 84, 72)) for prompt in prompts)
        return torch.tensor(np.stack([square.resize((64, 64), Image.LANCZOS) for square in squares]))

    monkeypatch.setattr(Tiger, "generate_batch", lambda self, prompts, *_: real(prompts))
    config = load_config("tiny", ["--eval.samples=null", f"--eval.metrics={ALL[1]}"])
    judge = scorer.Scorer(config, open_source(str(images), "test"), Pool(config), str(tmp_path))
    scores = judge.score(find_checkpoint(trained))["scores"]
    assert len(set(judge.captions.texts)) == 20
    assert (scores["precision"], scores["recall"], scores["diversity"]) == pytest.approx((1, 1, 0), abs=1e-9)
    # Each image is drawn twice, which changes the covariance by its n - 1 alone.
    spread = float(judge.reference.features["dino"].var(0).sum())
    assert scores["fd_dinov2"] == pytest.approx((1 - (18 / 19) ** 0.5) ** 2 * spread, rel=1e-2)


def test_noise_that_matters_gives_diversity_and_no_image_is_kept(trained, images, monkeypatch):
    alive, most = weakref.WeakSet(), []

    def generate_batch(*arguments, real=Tiger.generate_batch):
        alive.add(batch := real(*arguments))
        most.append(len(alive))
        return batch

    monkeypatch.setattr(Tiger, "generate_batch", generate_batch)
    assert evaluate(trained, "--data", images, "--samples", 128, "--metrics", "diversity")["scores"]["diversity"] > 1e-6
    assert (len(most), max(most)) == (8 + 2, 2)


def test_the_reference_is_embedded_once_and_found_again_by_its_content(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("TIGER_CACHE", str(tmp_path / "cache"))
    decoded, files = (
        [],
        {f"{n}.bmp": encoded(image(n), "BMP") for n in range(4)} | {f"{n}.txt": "a" for n in range(4)},
    )
    monkeypatch.setattr(reading, "square", lambda *a, real=reading.square: decoded.append(1) or real(*a))
    first = evaluate(trained, "--data", put(tmp_path / "a", files))
    assert (evaluate(trained, "--data", put(tmp_path / "copy", files)), len(decoded)) == (first, 4)
    for file in (tmp_path / "cache/features").iterdir():
        file.write_bytes(file.read_bytes()[:-3])
    assert (evaluate(trained, "--data", tmp_path / "a"), len(decoded)) == (first, 8)
    changed = evaluate(trained, "--data", put(tmp_path / "a", {"0.bmp": encoded(image(9), "BMP")}))
    assert changed["protocol"]["reference"]["sha256"] != first["protocol"]["reference"]["sha256"]
    assert changed["scores"]["fd_dinov2"] != first["scores"]["fd_dinov2"]
    assert evaluate(trained, "--data", tmp_path / "copy", "--eval.dino.size", 32)["scores"] != first["scores"]


def test_unreadable_reference_images_are_counted(trained, tmp_path):
    source = put(image_folder(tmp_path, 3), {"0.png": "broken"})
    reference = evaluate(trained, "--data", source)["protocol"]["reference"]
    assert (reference["pictures"], reference["rejected"]) == (2, 1)
    assert "2 or more" in refusal("eval", trained, "--data", put(source, {"1.png": "broken"}))


@pytest.mark.parametrize(
    "files",
    [{"p.txt": "\ufeffa, b\r\n\r\n c\r\n"}, {"p.csv": 'id;Caption\n1;a, b\n2;"c"\n'}, {"p.csv": 'prompt\n"a, b"\nc\n'}],
)
def test_a_prompt_file_replaces_the_captions(trained, tmp_path, monkeypatch, files):
    asked = []
    monkeypatch.setattr(
        Tiger,
        "generate_batch",
        lambda s, prompts, *a, real=Tiger.generate_batch: asked.extend(prompts) or real(s, prompts, *a),
    )
    real = put(tmp_path / "real", {f"{n}.png": encoded(image(n)) for n in range(3)})
    evaluate(trained, "--data", real, "--prompts", put(tmp_path, files) / next(iter(files)), "--eval.samples", "null")
    assert sorted(asked) == ["a, b", "c"]


def test_another_models_images_are_scored_with_their_prompts(images, tmp_path):
    def scores(name, change, *flags):
        folder = put(tmp_path / name, {f"{n - 39}.png": encoded(change(image(n))) for n in range(40, 50)})
        return evaluate(folder, "--config", "tiny", "--data", images, *flags)["scores"]

    distances = [scores(f"{r}", lambda p, r=r: p.filter(ImageFilter.GaussianBlur(r))) for r in (0, 4, 16)]
    assert list(distances[0]) == ["fd_dinov2"]
    assert distances[0]["fd_dinov2"] < 1e-6 < distances[1]["fd_dinov2"] < distances[2]["fd_dinov2"]
    prompts = put(tmp_path, {"prompts": "".join(f"image {n}\n" for n in range(40, 50))}) / "prompts"
    captioned = evaluate(images / "test", "--config", "tiny", "--data", images)
    assert scores("0", lambda p: p, "--prompts", prompts) == pytest.approx(captioned["scores"], abs=1e-5)
    (tmp_path / "0/3.png").unlink()
    command = ("eval", tmp_path / "0", "--config", "tiny", "--data", images)
    assert "named by their prompts' numbers" in refusal(*command, "--prompts", prompts)
    assert "needs each image's prompt" in refusal(*command, "--metrics", "clip_score")


def test_r_precision_refuses_the_clip_that_trained(trained, images, tmp_path):
    prompts = put(tmp_path, {"p": "".join(f"{n}\n" for n in range(100))}) / "p"
    flags = (
        "--data",
        images,
        "--metrics",
        "r_precision",
        "--prompts",
        prompts,
        "--samples",
        100,
        "--eval.retrieval.size",
        64,
    )
    assert "did not use" in refusal("eval", trained, *flags, "--eval.retrieval.name", "toy-clip.random")
    assert evaluate(trained, *flags, "--eval.retrieval.name", "deep-toy-clip.random")["scores"]["r_precision"] < 0.1


def test_watching_scores_each_checkpoint_once_and_keeps_protocols_apart(trained, images, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("mlflow"))
    for samples in (4, 4, 6):
        tiger("eval", run, "--data", images, "--watch", "--samples", samples)
    printed = [json.loads(line)["protocol"] for line in capsys.readouterr().out.splitlines()]
    assert [(p["samples"], p["step"]) for p in printed] == [(samples, step) for samples in (4, 6) for step in (6, 3, 0)]
    assert sorted(path.parent.name for path in run.glob("scores/*/00000003.json")) == ["1", "2"]
