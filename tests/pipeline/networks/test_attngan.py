import pickle
import re

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.checks import assert_near, checksums
from tests.making import DFGAN, SHORT, put, randomised, refusal, tiger
from tiger_gan import Tiger
from tiger_gan.pipeline.bench import plain
from tiger_gan.pipeline.config.recipes import load_config
from tiger_gan.pipeline.config.sections import Text
from tiger_gan.pipeline.networks.attngan import load_recurrent
from tiger_gan.pipeline.networks.build import build_generator

WORDS = ["<end>", "a", "red", "bird", "image", *map(str, range(50))]


@pytest.fixture
def encoder(tmp_path):
    """In the form that AttnGAN saves."""
    theirs = nn.ModuleDict({"encoder": nn.Embedding(len(WORDS), 12), "rnn": nn.LSTM(12, 8, bidirectional=True)})
    torch.save(theirs.state_dict(), tmp_path / "text_encoder.pth")
    numbers = dict(enumerate(WORDS))
    put(tmp_path, {"captions.pickle": pickle.dumps([[], [], numbers, {w: n for n, w in numbers.items()}], 2)})
    return theirs, str(tmp_path / "text_encoder.pth"), str(tmp_path / "captions.pickle")


def test_a_sentence_is_the_last_state_of_both_directions(encoder):
    theirs, weights, vocabulary = encoder
    text = load_recurrent(Text(weights=weights, vocabulary=vocabulary))
    found = text(text.tokenize(["A RED, unknown bird!", "bird " * 30, "?"]))
    for sentence, numbers in zip(found, ([1, 2, 3], [3] * 18, [0]), strict=True):
        assert_near(sentence, theirs["rnn"](theirs["encoder"](torch.tensor(numbers)))[1][0].flatten(), 1e-5)


def test_a_run_on_it_resumes_and_generates_without_the_files(encoder, shards, tmp_path):
    flags = (*SHORT, *DFGAN, "--text.weights", encoder[1], "--text.vocabulary", encoder[2], "--data", shards)
    tiger("train", *flags, "--run", tmp_path / "whole", "--train.steps", 2)
    tiger("train", *flags, "--run", tmp_path / "run", "--train.steps", 1)
    assert "set train.clip_weight to 0" in refusal("train", *flags, "--run", tmp_path / "x", "--train.clip_weight", 1)
    (tmp_path / "text_encoder.pth").unlink()
    tiger("train", *flags, "--run", tmp_path / "run", "--train.steps", 2)
    assert checksums(tmp_path / "run") == checksums(tmp_path / "whole")
    assert Tiger.load(tmp_path / "run").generate("a red bird")[0].size == (64, 64)


def as_dfgan_saves(generator):
    names = {"stem": "fc", "to_rgb": "to_rgb.1", "blocks": "GBlocks", "shortcut": "c_sc", "deep.0.conv": "c1"}
    names |= {"deep.1.conv": "c2", "deep.0.affines.": "fuse1.affine", "deep.1.affines.": "fuse2.affine"}
    names |= {
        f"{a}.{i}": f"{b}.linear{j}"
        for a, b in (("scale", "fc_gamma"), ("shift", "fc_beta"))
        for i, j in ((0, 1), (2, 2))
    }
    state = generator.state_dict()
    for key in ("stem.weight", "stem.bias"):
        state[key] = state[key].unflatten(0, (4, 4, -1)).movedim(2, 0).flatten(0, 2)
    renamed = {"module." + re.sub("|".join(names), lambda found: names[found[0]], key): v for key, v in state.items()}
    return {"model": {"netG": renamed}, "optimizers": {}, "epoch": 3}


def test_a_generator_of_dfgans_imports_and_exports(encoder, tmp_path):
    generator = randomised(build_generator(load_config("dfgan_coco", ["--model.width=2", "--model.size=64"]), 16))
    torch.save(as_dfgan_saves(generator), tmp_path / "state.pth")
    flags = ("--text_encoder", encoder[1], "--vocabulary", encoder[2])
    tiger("import", tmp_path / "state.pth", tmp_path / "imported", *flags)
    tiger("export", tmp_path / "imported", tmp_path / "out", "--onnx")
    model, noise = Tiger.load(tmp_path / "out"), torch.randn(3, 100)
    tokens = model.tokens(["a red bird", "a", "image 7 8 9"])
    expected = (plain.generate(generator, noise, model.text(tokens)).permute(0, 2, 3, 1).detach().numpy() + 1) * 127.5
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    for found in (
        model.sampler(tokens, noise),
        session.run(None, {"tokens": tokens.numpy(), "noise": noise.numpy()})[0],
    ):
        assert abs(np.asarray(found) - expected).max() < 0.51
    assert model.truncation == 0.88
    assert "holds no generator" in refusal("import", encoder[1], tmp_path / "x", *flags)
    assert "plain weights" in refusal("import", encoder[2], tmp_path / "x", *flags)
