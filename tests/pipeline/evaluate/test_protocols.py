"""Each score against its protocol's steps, written out with Pillow, torchvision and open_clip."""

import json
import shutil

import numpy as np
import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.transforms.functional import center_crop, normalize, pil_to_tensor, to_tensor

from tests.checks import assert_near
from tests.making import ROOT, encoded, evaluate, put, refusal, tiger
from tiger_gan.pipeline.config.evaluation import Eval
from tiger_gan.pipeline.data.images import square
from tiger_gan.pipeline.data.sources.rows import Row
from tiger_gan.pipeline.evaluate.extractors import load_extractor
from tiger_gan.pipeline.evaluate.preprocessing import as_pillow
from tiger_gan.pipeline.networks.pretrained import load_network

OPENAI = open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD
CAPTIONS = ["a red bird", "Two trains!", "word " * 80, "a"]


def grain(seed, width=128, height=128):
    """Detail in every pixel, which each filter treats differently."""
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256 - 40 * (seed // 4), (height, width, 3), np.uint8)
    )


@pytest.fixture
def scores(tmp_path):
    """Of images 0 to 3 against images 4 to 7, at 128 px, by networks that take 64."""
    config = put(tmp_path, {"large.yaml": "base: tiny\nmodel: {size: 128}"}) / "large.yaml"
    for n in range(8):
        put(tmp_path / str(n // 4), {f"{n}.png": encoded(grain(n)), f"{n}.txt": CAPTIONS[n % 4]})
    cmmd = ("--eval.cmmd.name", "toy-clip.random", "--eval.cmmd.size", 64)
    return lambda *flags: evaluate(tmp_path / "0", "--data", tmp_path / "1", "--config", config, *cmmd, *flags)


def embedded(images):
    return F.normalize(load_network("toy-clip.random").encode_image(normalize(images, *OPENAI)))


def cosine(images, captions):
    text = load_network("toy-clip.random").encode_text(open_clip.tokenize(captions))
    return float(torch.cosine_similarity(embedded(images), text).mean())


def bicubic(images):
    return torch.stack([to_tensor(image.resize((64, 64), Image.BICUBIC)) for image in images])


def test_clip_score_is_gigagans_under_clean_and_galips_under_galip(scores):
    signed = torch.stack([normalize(to_tensor(grain(n)), 0.5, 0.5) for n in range(4)])
    cut_off = [Image.fromarray(((x + 1) * 127.5).byte().permute(1, 2, 0).numpy()) for x in signed]
    expected = {
        "clean": cosine(bicubic(cut_off), [f"A photo depicts {caption}" for caption in CAPTIONS]),
        "galip": cosine(signed[..., ::2, ::2] / 4 + 0.75, CAPTIONS),
    }
    results = {name: scores("--metrics", "clip_score", "--protocol", name) for name in expected}
    assert {name: one["scores"]["clip_score"] for name, one in results.items()} == pytest.approx(expected, abs=1e-5)
    assert [one["protocol"]["networks"]["clip_score"]["inputs"] for one in results.values()] == ["GigaGAN's", "GALIP's"]


def test_cmmd_is_the_scaled_mmd_of_unit_clip_vectors(scores):
    features = embedded(bicubic(map(grain, range(8)))).double()
    signs = torch.tensor([1.0] * 4 + [-1.0] * 4).double() / 4
    expected = 1000 * float(signs @ (-torch.cdist(features, features).square() / 200).exp() @ signs)
    assert scores("--metrics", "cmmd")["scores"]["cmmd"] == pytest.approx(expected, rel=1e-3)
    assert expected > 0.01


@pytest.mark.parametrize("size", [224, 336])
def test_the_resize_for_clip_is_pillows_to_the_bit(size):
    found = as_pillow(pil_to_tensor(image := grain(0, 256, 256))[None], size)[0]
    assert torch.equal(found, pil_to_tensor(image.resize((size, size), Image.BICUBIC)).float())


@pytest.mark.parametrize("size", [(101, 80), (80, 103), (90, 80)])
def test_a_reference_image_is_cropped_in_whole_pixels(size):
    expected = center_crop(image := grain(0, *size), 80).resize((64, 64), Image.LANCZOS)
    assert np.array_equal(square(Row("a", ("a",), encoded(image)), 64), expected)


def test_dinov2s_positions_are_resized_as_in_metas_code():
    name, images = (
        "vit_small_patch14_dinov2.lvd142m",
        torch.from_numpy(np.array(grain(0, 56, 56))).permute(2, 0, 1)[None],
    )
    theirs = timm.create_model(name, pretrained=True, img_size=56).eval()
    stored = load_network(name).pos_embed[0, 1:].T.reshape(1, 384, 37, 37)
    theirs.pos_embed.data[0, 1:] = F.interpolate(stored, scale_factor=4.1 / 37, mode="bicubic").reshape(384, 16).T
    ours = load_extractor("dino", Eval(dino={"name": name, "size": 56}), torch.device("cpu"))
    assert_near(ours(images), theirs(normalize(images / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))), 1e-4)


def test_a_score_names_its_weights_and_goes_with_no_others(images, tmp_path):
    run = shutil.copytree(ROOT / "tests/released/2/run", tmp_path / "run")
    digests = json.loads((run / "checkpoints/00000002/checkpoint.json").read_text())["sha256"]
    flags = ("--data", images, "--samples", 4)
    assert evaluate(run, *flags, "--eval.weights", "raw")["weights_sha256"] == digests["generator"]
    result = evaluate(run, *flags)
    assert result["weights_sha256"] == digests["ema"]
    tiger("export", put(run, {"scores/1/00000002.json": json.dumps(result)}), tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["scores"][0]["weights_sha256"] == digests["ema"]
    put(run, {"scores/1/00000002.json": json.dumps(result | {"weights_sha256": "0" * 64})})
    assert "are of other weights" in refusal("export", run, tmp_path / "other", "--best")
