import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from tests.making import picture, picture_folder, put, refusal, tiger
from tiger_gan import Tiger
from tiger_gan.pipeline.data.sources import open_source
from tiger_gan.pipeline.evaluate import scorer
from tiger_gan.pipeline.pretrained import load_network
from tiger_gan.pipeline.recipes import load_config
from tiger_gan.pipeline.run import find_checkpoint
from tiger_gan.pipeline.tokens import tokenize


def evaluate(capsys, *arguments):
    capsys.readouterr()
    tiger("eval", *arguments)
    return json.loads(capsys.readouterr().out)


def test_scores_carry_their_protocol_and_ignore_the_batch_size(trained, pictures, capsys, monkeypatch):
    result = evaluate(capsys, trained, "--data", pictures, "--samples", 25)
    protocol = result["protocol"]
    assert (protocol["samples"], protocol["step"], protocol["weights"]) == (25, 6, "ema")
    assert (protocol["reference"]["split"], protocol["reference"]["pictures"]) == ("test", 10)
    monkeypatch.setattr(scorer, "BATCH", 7)
    again = evaluate(capsys, trained, "--data", pictures, "--samples", 25)
    assert again["protocol"] == protocol
    assert again["scores"] == pytest.approx(result["scores"], rel=1e-4)
    assert list(evaluate(capsys, trained, "--data", pictures, "--metrics", "clip_score")["scores"]) == ["clip_score"]


def test_a_generator_that_draws_the_reference_scores_zero_and_the_references_cosine(trained, pictures, monkeypatch):
    def real(prompts):
        fitted = [ImageOps.fit(picture(int(p.split()[-1])), (64, 64), Image.Resampling.LANCZOS) for p in prompts]
        return torch.tensor(np.stack(fitted)).permute(0, 3, 1, 2)

    monkeypatch.setattr(Tiger, "draw", lambda self, prompts, chances: real(prompts))
    judge = scorer.Scorer(load_config("tiny", ["--eval.samples", "null"]), open_source(str(pictures), "test"))
    scores = judge.score(find_checkpoint(trained))["scores"]
    assert len(set(judge.captions)) == 20
    # Each picture is drawn twice, which changes the covariance by its n - 1 alone.
    spread = float(torch.cat(judge.reference.features).var(0).sum())
    assert scores["fd_dinov2"] == pytest.approx((1 - (18 / 19) ** 0.5) ** 2 * spread, rel=1e-2)
    clip = load_network("toy-clip.random")
    mean, std = (torch.tensor(clip.visual.preprocess_cfg[key])[:, None, None] for key in ("mean", "std"))
    tokens = tokenize(judge.captions)
    sentences = clip.encode_text(torch.nn.functional.pad(tokens, (0, 77 - tokens.shape[1])))
    expected = torch.cosine_similarity(clip.encode_image((real(judge.captions) / 255 - mean) / std), sentences).mean()
    assert scores["clip_score"] == pytest.approx(float(expected), abs=1e-4)


def test_unreadable_reference_pictures_are_counted(trained, tmp_path, capsys):
    source = put(picture_folder(tmp_path, 3), {"0.png": "broken"})
    reference = evaluate(capsys, trained, "--data", source)["protocol"]["reference"]
    assert (reference["pictures"], reference["rejected"]) == (2, 1)
    assert "2 or more" in refusal("eval", trained, "--data", put(source, {"1.png": "broken"}))


def test_watching_scores_each_checkpoint_once_and_keeps_protocols_apart(trained, pictures, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run", ignore=shutil.ignore_patterns("mlflow"))
    for samples in (4, 4, 6):
        tiger("eval", run, "--data", pictures, "--watch", "--samples", samples)
    printed = [json.loads(line)["protocol"] for line in capsys.readouterr().out.splitlines()]
    assert [(p["samples"], p["step"]) for p in printed] == [(samples, step) for samples in (4, 6) for step in (6, 3, 0)]
    assert sorted(path.parent.name for path in run.glob("scores/*/00000003.json")) == ["1", "2"]
